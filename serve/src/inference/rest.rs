//! The protocol's routes over HTTP.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use ringmail::Tensor;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::config::{self, VERSION};
use super::infer::{self, Answer, LONGEST_ID, MOST_ITEMS, Request, Wanted, refuse_shared_memory};
use super::types::{Header, MOST_AXES, name_of};
use super::{binary, control, json};
use crate::compute::LIGHT_DATA;
use crate::error::{Kind, Result, invalid};
use crate::gate::{Access, Api, Call, guard, json_response};
use crate::parameters::Parameters;
use crate::shared::Shared;

/// How many of a body's bytes are JSON. Binary tensors follow them, in order.
const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");
/// The most bytes of JSON that are made into a tree, which takes many times their memory.
const LONGEST_PARAMETERS: usize = 64 << 10;

#[derive(Deserialize)]
struct Target {
    name: String,
    #[serde(default)]
    version: String,
}

pub(super) fn routes(server: &Arc<Shared>) -> Router {
    let mut routes = Router::new()
        .route("/v2", get(async || Json(control::server_metadata())))
        .route("/v2/models/stats", get(async |call: Call| control::statistics(&call.server, "", "").map(Json)))
        .route("/v2/repository/index", post(index))
        .route("/v2/repository/models/{name}/load", post(load))
        .route("/v2/repository/models/{name}/unload", post(unload));
    for model in ["/v2/models/{name}", "/v2/models/{name}/versions/{version}"] {
        routes = routes
            .route(model, get(metadata))
            .route(&format!("{model}/ready"), get(model_ready))
            .route(&format!("{model}/config"), get(model_config))
            .route(&format!("{model}/stats"), get(statistics))
            .route(&format!("{model}/infer"), post(run));
    }
    let health = Router::new().route("/v2/health/live", get(live)).route("/v2/health/ready", get(ready));
    guard(routes, server, Api::Inference, Access::Whole).merge(guard(health, server, Api::Inference, Access::Open))
}

async fn live(call: Call) -> Result<Json<Value>> {
    call.server.check_live().await.map(|()| Json(json!({"live": true})))
}

pub(crate) async fn ready(call: Call) -> Result<Json<Value>> {
    call.server.check_ready().await.map(|()| Json(json!({"ready": true})))
}

async fn model_ready(call: Call, Path(Target { name, version }): Path<Target>) -> Result<Json<Value>> {
    call.server.check_model(&*control::find(&call.server, &name, &version)?)?;
    call.server.check_engine().await.map(|()| Json(json!({"name": name, "ready": true})))
}

async fn metadata(call: Call, Path(Target { name, version }): Path<Target>) -> Result<Json<config::ModelMetadata>> {
    let entry = control::find(&call.server, &name, &version)?;
    Ok(Json(config::metadata(&entry, &*entry.model()?)))
}

async fn model_config(call: Call, Path(Target { name, version }): Path<Target>) -> Result<Json<config::ModelConfig>> {
    let entry = control::find(&call.server, &name, &version)?;
    Ok(Json(config::config(&entry, &*entry.model()?)))
}

async fn statistics(call: Call, Path(Target { name, version }): Path<Target>) -> Result<Json<control::Statistics>> {
    control::statistics(&call.server, &name, &version).map(Json)
}

/// No text at all is an empty object.
fn parameters(json: &[u8]) -> Result<Parameters> {
    match json.len() {
        0 => Ok(Parameters::default()),
        1..=LONGEST_PARAMETERS => Ok(serde_json::from_slice(json)?),
        _ => Err(Kind::TooLarge.error(format_args!("the parameters are over {LONGEST_PARAMETERS} bytes"))),
    }
}

async fn index(call: Call) -> Result<Json<control::Index>> {
    Ok(Json(control::index(&call.server, parameters(&call.body)?.flag("ready")?)))
}

async fn load(call: Call, Path(name): Path<String>) -> Result<()> {
    let given: Parameters = parameters(&call.body)?.take("parameters")?.unwrap_or_default();
    control::load(&call.server, &name, !given.0.is_empty()).await
}

async fn unload(call: Call, Path(name): Path<String>) -> Result<()> {
    control::unload(&call.server, &name).await
}

async fn run(call: Call, Path(Target { name, version }): Path<Target>, headers: HeaderMap) -> Result<Response> {
    let mut ticket = control::find(&call.server, &name, &version)?.admit(1)?;
    let json_len = match headers.get(JSON_LENGTH) {
        Some(len) => len.to_str().ok().and_then(|len| len.parse().ok()).filter(|&len| len <= call.body.len()),
        None => Some(call.body.len()),
    };
    let json_len = json_len.ok_or_else(|| {
        invalid(format_args!("{JSON_LENGTH} must be a number up to the body's length, which is {}", call.body.len()))
    })?;
    let (compute, body) = (&call.server.compute, call.body.clone());
    let read = move || read_request(&body[..json_len], &body[json_len..]);
    let (id, mut request) = compute.run(weight(json_len, call.body.len()) <= LIGHT_DATA, read).await?;
    let all_binary = request.parameters.flag("binary_data_output")?;

    let answer = infer::infer(&call, &mut ticket, request).await?;
    let is_binary = move |wanted: &Wanted| wanted.is_binary.unwrap_or(all_binary);
    let sizes = answer.iter().map(|(wanted, tensor)| (is_binary(wanted), binary::size(tensor)));
    let heft: usize = sizes.map(|(is_binary, size)| weight(if is_binary { 0 } else { size * 3 }, size)).sum();
    compute.run(heft <= LIGHT_DATA, move || write_response(&name, id, &answer, is_binary)).await
}

/// Bytes are copied many times faster than JSON is read or written.
fn weight(json: usize, copied: usize) -> usize {
    json + copied / 16
}

/// A list that is refused as soon as it is too long, since its items take many times the memory of their JSON.
struct Short<T, const MOST: usize>(Vec<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for Short<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_seq(ShortVisitor(PhantomData))
    }
}

struct ShortVisitor<T, const MOST: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MOST: usize> Visitor<'de> for ShortVisitor<T, MOST> {
    type Value = Short<T, MOST>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut all = Vec::new();
        while let Some(item) = items.next_element()? {
            if all.len() == MOST {
                return Err(de::Error::custom(format_args!(
                    "expected up to {MOST_ITEMS} inputs and outputs, and shapes of up to {MOST_AXES} axes"
                )));
            }
            all.push(item);
        }
        Ok(Short(all))
    }
}

#[derive(Deserialize)]
struct Body<'a> {
    id: Option<String>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    inputs: Short<Input<'a>, MOST_ITEMS>,
    outputs: Option<Short<Output<'a>, MOST_ITEMS>>,
}

#[derive(Deserialize)]
struct Input<'a> {
    name: String,
    datatype: String,
    shape: Short<i64, MOST_AXES>,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Output<'a> {
    name: String,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
}

fn nested(json: Option<&RawValue>) -> Result<Parameters> {
    parameters(json.map_or("", RawValue::get).as_bytes())
}

impl Input<'_> {
    /// Takes its bytes, if it has any, off the front of `binary`.
    fn read(&self, binary: &mut &[u8]) -> Result<Tensor> {
        let (header, mut parameters) = (Header::new(&self.datatype, &self.shape.0)?, nested(self.parameters)?);
        refuse_shared_memory(&parameters)?;
        match (parameters.take::<usize>("binary_data_size")?, self.data) {
            (None, Some(data)) => json::read(&header, data),
            (Some(size), None) => match binary.split_off(..size) {
                Some(bytes) => binary::read(&header, bytes),
                None => {
                    Err(invalid(format_args!("binary_data_size is {size}, but only {} bytes are left", binary.len())))
                }
            },
            _ => Err(invalid("it must have either `data` or the parameter binary_data_size")),
        }
    }
}

/// Also gives the request's id.
pub(super) fn read_request(json: &[u8], mut binary: &[u8]) -> Result<(Option<String>, Request)> {
    let Body { id, parameters, inputs: Short(inputs), outputs } = serde_json::from_slice(json)?;
    let outputs = outputs.map_or(Vec::new(), |Short(outputs)| outputs);
    if id.as_ref().is_some_and(|id| id.len() > LONGEST_ID) {
        return Err(invalid(format_args!("expected an id of up to {LONGEST_ID} bytes")));
    }
    let read = |input: Input<'_>| match input.read(&mut binary) {
        Ok(tensor) => Ok((input.name, tensor)),
        Err(error) => Err(error.about(format_args!("the input {:?}", input.name))),
    };
    let inputs = inputs.into_iter().map(read).collect::<Result<_>>()?;
    if !binary.is_empty() {
        return Err(invalid(format_args!("the last {} bytes of the body belong to no input", binary.len())));
    }
    let outputs = outputs.into_iter().map(|output| Wanted::new(output.name, nested(output.parameters)?));
    Ok((id, Request { parameters: nested(parameters)?, inputs, outputs: outputs.collect::<Result<_>>()? }))
}

/// Writes an object and leaves it open, for a field that is too large to make a tree of.
fn open_object(out: &mut Vec<u8>, object: &Value, field: &str) -> Result<()> {
    json::write_value(out, object)?;
    out.pop();
    out.extend_from_slice(format!(",\"{field}\":").as_bytes());
    Ok(())
}

fn write_response(
    model: &str,
    id: Option<String>,
    answer: &Answer,
    is_binary: impl Fn(&Wanted) -> bool,
) -> Result<Response> {
    let (mut out, mut head) = (Vec::new(), json!({"model_name": model, "model_version": VERSION}));
    if let Some(id) = id {
        head["id"] = id.into();
    }
    open_object(&mut out, &head, "outputs")?;
    out.push(b'[');
    for (index, (wanted, tensor)) in answer.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        let head = json!({"name": wanted.name, "datatype": name_of(Some(tensor.dtype())), "shape": tensor.shape()});
        if is_binary(wanted) {
            open_object(&mut out, &head, "parameters")?;
            json::write_value(&mut out, &json!({"binary_data_size": binary::size(tensor)}))?;
        } else {
            open_object(&mut out, &head, "data")?;
            json::write(tensor, &mut out)?;
        }
        out.push(b'}');
    }
    out.extend_from_slice(b"]}");
    if !answer.iter().any(|(wanted, _)| is_binary(wanted)) {
        return Ok(json_response(out));
    }
    let headers = [(JSON_LENGTH, out.len().to_string()), (CONTENT_TYPE, "application/octet-stream".into())];
    answer
        .iter()
        .filter(|(wanted, _)| is_binary(wanted))
        .try_for_each(|(_, tensor)| binary::write(tensor, &mut out))?;
    Ok((headers, Bytes::from(out)).into_response())
}
