//! The ONNX importer, through the public API.

mod control;
mod damage;
mod functions;
mod graphs;
mod support;
mod weights;
mod writer;
