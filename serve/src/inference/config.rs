//! A model's metadata and config. The same structs are gRPC's messages and REST's JSON.

use prost::Message;
use ringmail::Dimension;
use serde::{Serialize, Serializer};

use super::types::{config_name, name_of, number_of};
use crate::entry::Entry;
use crate::model::{Model, Port};

/// A name has one version, whatever files it was last loaded from.
pub(super) const VERSION: &str = "1";
const PLATFORM: &str = "onnx_onnxv1";

#[derive(Message, Serialize)]
pub(super) struct ModelMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, repeated, tag = "2")]
    versions: Vec<String>,
    #[prost(string, tag = "3")]
    platform: String,
    #[prost(message, repeated, tag = "4")]
    inputs: Vec<TensorMetadata>,
    #[prost(message, repeated, tag = "5")]
    outputs: Vec<TensorMetadata>,
}

#[derive(Message, Serialize)]
struct TensorMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    datatype: String,
    #[prost(int64, repeated, tag = "3")]
    shape: Vec<i64>,
}

#[derive(Message)]
pub(super) struct ConfigResponse {
    #[prost(message, required, tag = "1")]
    pub config: ModelConfig,
}

#[derive(Message, Serialize)]
pub(super) struct ModelConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    platform: String,
    #[prost(string, tag = "17")]
    backend: String,
    #[prost(int32, tag = "4")]
    max_batch_size: i32,
    #[prost(message, repeated, tag = "5")]
    input: Vec<InputConfig>,
    #[prost(message, repeated, tag = "6")]
    output: Vec<OutputConfig>,
    #[prost(message, optional, tag = "11")]
    #[serde(skip_serializing_if = "Option::is_none")]
    dynamic_batching: Option<DynamicBatching>,
    #[prost(message, optional, tag = "13")]
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence_batching: Option<SequenceBatching>,
}

#[derive(Message, Serialize)]
struct InputConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "type_name")]
    data_type: i32,
    #[prost(int32, tag = "3")]
    #[serde(serialize_with = "no_format")]
    format: i32,
    #[prost(int64, repeated, tag = "4")]
    dims: Vec<i64>,
    #[prost(bool, tag = "8")]
    optional: bool,
}

#[derive(Message, Serialize)]
struct OutputConfig {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    #[serde(serialize_with = "type_name")]
    data_type: i32,
    #[prost(int64, repeated, tag = "3")]
    dims: Vec<i64>,
}

#[derive(Message, Serialize)]
struct DynamicBatching {
    #[prost(uint64, tag = "2")]
    max_queue_delay_microseconds: u64,
}

#[derive(Message, Serialize)]
struct SequenceBatching {
    #[prost(uint64, tag = "1")]
    max_sequence_idle_microseconds: u64,
}

fn type_name<S: Serializer>(number: &i32, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&config_name(*number))
}

/// An ONNX file does not say whether an input is an image, or in what order.
fn no_format<S: Serializer>(_: &i32, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str("FORMAT_NONE")
}

/// The protocol has no way to leave a rank open, so such a port is shown as a list.
fn shape(port: &Port) -> Vec<i64> {
    let size = |dimension: &Dimension| if let Dimension::Fixed(size) = dimension { *size as i64 } else { -1 };
    port.shape.as_ref().map_or(vec![-1], |shape| shape.iter().map(size).collect())
}

/// Triton has no scalars, and `perf_analyzer` cannot send one. So such an input is shown as a list of one, which it takes too.
fn input_shape(port: &Port) -> Vec<i64> {
    if port.rank() == Some(0) { vec![1] } else { shape(port) }
}

pub(super) fn metadata(entry: &Entry, model: &Model) -> ModelMetadata {
    let describe =
        |port: &Port, shape| TensorMetadata { name: port.name.clone(), datatype: name_of(port.dtype).into(), shape };
    ModelMetadata {
        name: entry.name.clone(),
        versions: vec![VERSION.into()],
        platform: PLATFORM.into(),
        inputs: model.signature.inputs.iter().map(|port| describe(port, input_shape(port))).collect(),
        outputs: model.signature.outputs.iter().map(|port| describe(port, shape(port))).collect(),
    }
}

pub(super) fn config(entry: &Entry, model: &Model) -> ModelConfig {
    let (signature, settings) = (&model.signature, &entry.settings);
    // Where there is a batch size, clients take every tensor to have its rows first, and `dims` leaves those out.
    let all_have_rows = signature.inputs.iter().chain(&signature.outputs).all(|port| port.free(0).is_some());
    let max_batch = model.max_batch.filter(|_| all_have_rows);
    let dims = |mut shape: Vec<i64>| shape.split_off(max_batch.is_some().into());
    let input = |port: &Port| InputConfig {
        name: port.name.clone(),
        data_type: number_of(port.dtype),
        dims: dims(input_shape(port)),
        ..InputConfig::default()
    };
    let output = |port: &Port| OutputConfig {
        name: port.name.clone(),
        data_type: number_of(port.dtype),
        dims: dims(shape(port)),
    };
    let has_state = !settings.state.is_empty();
    ModelConfig {
        name: entry.name.clone(),
        platform: PLATFORM.into(),
        backend: "ringmail".into(),
        max_batch_size: max_batch.map_or(0, |rows| rows.try_into().unwrap_or(i32::MAX)),
        input: signature.inputs.iter().map(input).collect(),
        output: signature.outputs.iter().map(output).collect(),
        dynamic_batching: (max_batch.is_some() && !has_state)
            .then(|| DynamicBatching { max_queue_delay_microseconds: settings.max_delay_us.into() }),
        sequence_batching: has_state.then(|| SequenceBatching {
            max_sequence_idle_microseconds: settings.sequence_idle_ms.ms().as_micros() as u64,
        }),
    }
}
