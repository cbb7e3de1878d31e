//! The ONNX importer, through the public API.

mod control;
mod damage;
mod decoders;
mod edges;
mod functions;
mod graphs;
mod halves;
mod inspect;
mod limits;
mod own_ops;
mod positions;
mod recurrent;
mod sequences;
mod support;
mod swaps;
mod types;
mod vendor;
mod weights;
mod writer;
