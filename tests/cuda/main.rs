//! The CUDA device, on the stand-in in `tests/standin` or, with `RINGMAIL_TEST_GPU=real`, on this machine's GPU.

#[path = "../support/cases.rs"]
mod cases;
mod counts;
#[allow(dead_code, reason = "it serves other tests too")]
#[path = "../support/decoder.rs"]
mod decoder;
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
mod pages;
mod positions;
mod recorded;
mod replay;
mod standin;
mod state;
#[path = "../support/transformer.rs"]
mod transformer;
#[allow(dead_code, reason = "it serves other tests too")]
#[path = "../onnx/writer.rs"]
mod writer;
