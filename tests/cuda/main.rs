//! The CUDA device, on the stand-in in `tests/standin` or, with `RINGMAIL_TEST_GPU=real`, on this machine's GPU.

#[path = "../support/cases.rs"]
mod cases;
mod counts;
mod device;
mod errors;
#[path = "../support/extras.rs"]
mod extras;
mod fusions;
mod interruptions;
mod kernels;
mod layers;
mod machine;
mod many_gpus;
mod models;
mod positions;
mod recorded;
mod replay;
mod standin;
mod state;
#[path = "../support/transformer.rs"]
mod transformer;
