//! The ONNX importer, through the public API.

mod control;
mod damage;
mod functions;
mod graphs;
mod sequences;
mod support;
mod vendor;
mod weights;
mod writer;
