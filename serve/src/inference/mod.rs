//! The Open Inference Protocol with Triton's extensions, over REST and gRPC.

mod binary;
mod config;
mod control;
#[cfg(test)]
mod fuzz;
mod grpc;
mod infer;
mod json;
mod messages;
mod proto;
mod rest;
mod types;

use std::sync::Arc;

use axum::Router;
pub(crate) use json::Floats;
pub(crate) use rest::ready;

use crate::shared::Shared;

pub(crate) fn routes(server: &Arc<Shared>) -> Router {
    rest::routes(server).merge(grpc::routes(server))
}
