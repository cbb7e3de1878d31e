//! Sessions, through the public API.

mod batches;
#[path = "../support/decoder.rs"]
mod decoder;
mod decoders;
mod files;
mod histories;
#[allow(dead_code)]
#[path = "../accidents/kit.rs"]
mod kit;
mod nets;
mod runs;
#[allow(dead_code)]
#[path = "../engine/support.rs"]
mod support;
#[allow(dead_code)]
#[path = "../onnx/writer.rs"]
mod writer;
