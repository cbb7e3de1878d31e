//! The calls that tell of the server and change its models. The same structs are gRPC's messages and REST's JSON.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use prost::Message;
use serde::Serialize;

use super::config::VERSION;
use crate::entry::{Entry, NOT_LOADED, Total};
use crate::error::{Kind, Result};
use crate::shared::Shared;

const EXTENSIONS: [&str; 7] = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "sequence",
    "statistics",
];

#[derive(Message, Serialize)]
pub(super) struct ServerMetadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(string, repeated, tag = "3")]
    extensions: Vec<String>,
}

#[derive(Message, Serialize)]
pub(super) struct Statistics {
    #[prost(message, repeated, tag = "1")]
    model_stats: Vec<ModelStatistics>,
}

#[derive(Message, Serialize)]
struct ModelStatistics {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(uint64, tag = "3")]
    last_inference: u64,
    #[prost(uint64, tag = "4")]
    inference_count: u64,
    #[prost(uint64, tag = "5")]
    execution_count: u64,
    #[prost(message, required, tag = "6")]
    inference_stats: Stages,
    #[prost(message, repeated, tag = "7")]
    batch_stats: Vec<()>,
}

#[derive(Message, Serialize)]
struct Stages {
    #[prost(message, required, tag = "1")]
    success: Stage,
    #[prost(message, required, tag = "2")]
    fail: Stage,
    #[prost(message, required, tag = "3")]
    queue: Stage,
    #[prost(message, required, tag = "4")]
    compute_input: Stage,
    #[prost(message, required, tag = "5")]
    compute_infer: Stage,
    #[prost(message, required, tag = "6")]
    compute_output: Stage,
    #[prost(message, required, tag = "7")]
    cache_hit: Stage,
    #[prost(message, required, tag = "8")]
    cache_miss: Stage,
}

#[derive(Message, Serialize)]
struct Stage {
    #[prost(uint64, tag = "1")]
    count: u64,
    #[prost(uint64, tag = "2")]
    ns: u64,
}

#[derive(Message, Serialize)]
#[serde(transparent)]
pub(super) struct Index {
    #[prost(message, repeated, tag = "1")]
    models: Vec<IndexedModel>,
}

#[derive(Message, Serialize)]
struct IndexedModel {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
    #[prost(string, tag = "3")]
    state: String,
    #[prost(string, tag = "4")]
    reason: String,
}

/// An empty version is the latest.
pub(super) fn find(server: &Shared, name: &str, version: &str) -> Result<Arc<Entry>> {
    let entry = server.repository.entry(name)?;
    match version {
        "" | VERSION => Ok(entry),
        _ => Err(Kind::NotFound.error(format_args!("the model `{name}` has only the version {VERSION}"))),
    }
}

pub(super) fn server_metadata() -> ServerMetadata {
    let (name, version) = ("ringmail".into(), env!("CARGO_PKG_VERSION").into());
    ServerMetadata { name, version, extensions: EXTENSIONS.map(String::from).into() }
}

/// With no name, those of all loaded models.
pub(super) fn statistics(server: &Shared, name: &str, version: &str) -> Result<Statistics> {
    let entries = match name {
        "" => server.repository.loaded().into_iter().map(|(entry, _)| entry).collect(),
        _ => vec![find(server, name, version)?],
    };
    Ok(Statistics { model_stats: entries.iter().map(|entry| model_statistics(entry)).collect() })
}

/// The engine does not say how long a request was queued or whom it shared a run with. So all of its time there is
/// `compute_infer`, and each request is one execution.
fn model_statistics(entry: &Entry) -> ModelStatistics {
    let counts = *entry.counts.lock();
    let stage = |Total { count, time }| Stage { count, ns: time.as_nanos() as u64 };
    let part = |time| stage(Total { time, ..counts.succeeded });
    let latest = counts.latest.and_then(|latest| latest.duration_since(SystemTime::UNIX_EPOCH).ok());
    ModelStatistics {
        name: entry.name.clone(),
        version: VERSION.into(),
        last_inference: latest.unwrap_or_default().as_millis() as u64,
        inference_count: counts.usage.rows as u64,
        execution_count: counts.succeeded.count,
        inference_stats: Stages {
            success: stage(counts.succeeded),
            fail: stage(Total { count: counts.failed.count + counts.refused, ..counts.failed }),
            queue: part(Duration::ZERO),
            compute_input: part(counts.reading),
            compute_infer: part(counts.running),
            compute_output: part(counts.succeeded.time.saturating_sub(counts.reading + counts.running)),
            ..Stages::default()
        },
        batch_stats: Vec::new(),
    }
}

pub(super) fn index(server: &Shared, only_ready: bool) -> Index {
    let trouble = |entry: &Entry| entry.current().map_or_else(|why| Some(why.into()), |it| it.trouble(&server.engine));
    let known = server.repository.entries().into_iter().map(|entry| (entry.name.clone(), trouble(&entry)));
    let all = known.chain(server.repository.others().into_iter().map(|name| (name, Some(NOT_LOADED.into()))));
    let indexed = |(name, trouble): (String, Option<String>)| IndexedModel {
        name,
        version: VERSION.into(),
        state: if trouble.is_none() { "READY" } else { "UNAVAILABLE" }.into(),
        reason: trouble.unwrap_or_default(),
    };
    let mut models: Vec<_> = all.filter(|(_, trouble)| !only_ready || trouble.is_none()).map(indexed).collect();
    models.sort_by(|a, b| a.name.cmp(&b.name));
    Index { models }
}

fn check_may_change(server: &Shared) -> Result<()> {
    let refusal = || Kind::Forbidden.error("loading and unloading by request are off; the setting is load_by_request");
    server.settings.load_by_request.then_some(()).ok_or_else(refusal)
}

/// Triton's parameters would bring a config or files of the client's own.
pub(super) async fn load(server: &Shared, name: &str, has_parameters: bool) -> Result<()> {
    check_may_change(server)?;
    if has_parameters {
        return Err(
            Kind::Unsupported.error("a load takes no parameters; a model's files and settings are the server's own")
        );
    }
    server.repository.load(name).await
}

pub(super) async fn unload(server: &Shared, name: &str) -> Result<()> {
    check_may_change(server)?;
    server.repository.unload(name).await
}
