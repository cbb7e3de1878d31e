//! OpenAI's routes, and the `/rerank` of text-embeddings-inference.

mod completions;
mod encoding;
mod requests;

use std::sync::Arc;

use axum::extract::Path;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::entry::Entry;
use crate::error::Result;
use crate::gate::{Access, Api, Call, guard};
use crate::model::Model;
use crate::shared::Shared;

pub(crate) fn routes(server: &Arc<Shared>) -> Router {
    let routes = Router::new()
        .route("/v1/models", get(list))
        .route("/v1/models/{*name}", get(one))
        .route("/v1/embeddings", post(encoding::embed))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(completions::chat));
    let rerank = Router::new().route("/rerank", post(encoding::rerank));
    guard(routes, server, Api::OpenAi, Access::Whole).merge(guard(rerank, server, Api::Rerank, Access::Whole))
}

fn describe(entry: &Entry, model: &Model) -> Value {
    json!({"id": entry.name, "object": "model", "created": model.created().as_secs(), "owned_by": "ringmail"})
}

async fn list(call: Call) -> Json<Value> {
    let models: Vec<_> = call.server.repository.loaded().iter().map(|(entry, model)| describe(entry, model)).collect();
    Json(json!({"object": "list", "data": models}))
}

async fn one(call: Call, Path(name): Path<String>) -> Result<Json<Value>> {
    let entry = call.server.repository.entry(&name)?;
    Ok(Json(describe(&entry, &*entry.model()?)))
}
