//! The protocol's messages for inference over gRPC, with the fields that this server uses.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Message, Oneof};

pub(super) type ParameterMap = BTreeMap<String, InferParameter>;

#[derive(Clone, PartialEq, Message)]
pub(super) struct InferParameter {
    #[prost(oneof = "Choice", tags = "1, 2, 3, 4, 5")]
    pub choice: Option<Choice>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(super) enum Choice {
    #[prost(bool, tag = "1")]
    Bool(bool),
    #[prost(int64, tag = "2")]
    Int(i64),
    #[prost(string, tag = "3")]
    Text(String),
    #[prost(double, tag = "4")]
    Float(f64),
    #[prost(uint64, tag = "5")]
    Unsigned(u64),
}

#[derive(Message)]
pub(super) struct Contents {
    #[prost(bool, repeated, tag = "1")]
    pub bools: Vec<bool>,
    #[prost(int32, repeated, tag = "2")]
    pub ints: Vec<i32>,
    #[prost(int64, repeated, tag = "3")]
    pub int64s: Vec<i64>,
    #[prost(uint32, repeated, tag = "4")]
    pub uints: Vec<u32>,
    #[prost(uint64, repeated, tag = "5")]
    pub uint64s: Vec<u64>,
    #[prost(float, repeated, tag = "6")]
    pub fp32s: Vec<f32>,
    #[prost(double, repeated, tag = "7")]
    pub fp64s: Vec<f64>,
    #[prost(bytes = "bytes", repeated, tag = "8")]
    pub bytes: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct InferTensor {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: ParameterMap,
    #[prost(message, optional, tag = "5")]
    pub contents: Option<Contents>,
}

#[derive(Message)]
pub(super) struct RequestedOutput {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "string, message", tag = "2")]
    pub parameters: ParameterMap,
}

/// What is read of a request before it is admitted. Its lists count their messages and take no memory.
#[derive(Message)]
pub(super) struct InferOutline {
    #[prost(string, tag = "1")]
    pub model_name: String,
    #[prost(string, tag = "2")]
    pub model_version: String,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(message, repeated, tag = "4")]
    pub parameters: Vec<()>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<()>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<()>,
}

/// The rest of it.
#[derive(Message)]
pub(super) struct InferRequest {
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: ParameterMap,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<InferTensor>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<RequestedOutput>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub raw_input_contents: Vec<Bytes>,
}

#[derive(Message)]
pub(super) struct InferResponse {
    #[prost(string, tag = "1")]
    pub model_name: String,
    #[prost(string, tag = "2")]
    pub model_version: String,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: ParameterMap,
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<InferTensor>,
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub raw_output_contents: Vec<Vec<u8>>,
}

#[derive(Message)]
pub(super) struct StreamResponse {
    #[prost(string, tag = "1")]
    pub error_message: String,
    #[prost(message, optional, tag = "2")]
    pub infer_response: Option<InferResponse>,
}

/// The request for a model's readiness, metadata, config or statistics.
#[derive(Message)]
pub(super) struct ModelRequest {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Message)]
pub(super) struct IndexRequest {
    #[prost(bool, tag = "2")]
    pub ready: bool,
}

/// The request to load or to unload.
#[derive(Message)]
pub(super) struct LoadRequest {
    #[prost(string, tag = "2")]
    pub model_name: String,
    #[prost(message, repeated, tag = "3")]
    pub parameters: Vec<()>,
}
