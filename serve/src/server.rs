//! The server, as its owner sees it.

use std::fmt;
use std::sync::Arc;

use axum::Router;
use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{any, get};
use prometheus_client::registry::Registry;
use ringmail::Engine;

use crate::error::{Kind, Result};
use crate::gate::{Access, Api, guard};
use crate::listener::{Listener, check_address};
use crate::metrics::{EngineMetrics, ServerMetrics};
use crate::settings::Settings;
use crate::shared::Shared;
use crate::{inference, openai};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Some models on one engine, and the routes that serve them. Clones share them. It needs a tokio runtime.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

impl Server {
    /// Loads every model that the settings name, and fails if one cannot be loaded.
    pub async fn new(engine: &Engine, settings: Settings) -> Result<Server> {
        let server = Server(Arc::new(Shared::new(engine, settings.complete()?).await?));
        for name in server.0.settings.models.keys() {
            server.load(name).await?;
        }
        Ok(server)
    }

    /// The names of the models that are loaded.
    pub fn models(&self) -> Vec<String> {
        self.0.repository.loaded().iter().map(|(entry, _)| entry.name.clone()).collect()
    }

    /// Loads a model of the settings or of their repository, from its files as they are now.
    ///
    /// Any version that it replaces serves until then, finishes its requests and sequences, and stays if the load fails.
    pub async fn load(&self, name: &str) -> Result<()> {
        self.0.repository.load(name).await
    }

    /// Refuses new requests for a model and ends its sequences. Its memory is freed once those under way are answered.
    pub async fn unload(&self, name: &str) -> Result<()> {
        self.0.repository.unload(name).await
    }

    /// Adds the metrics of the server and its engine to a registry of your own.
    pub fn register_metrics(&self, registry: &mut Registry) {
        let (repository, responses) = (self.0.repository.clone(), self.0.responses.clone());
        registry.register_collector(Box::new(ServerMetrics { repository: repository.clone(), responses }));
        let nets =
            move || repository.loaded().iter().map(|(entry, model)| (entry.name.clone(), model.net.clone())).collect();
        registry.register_collector(Box::new(EngineMetrics::new(&self.0.engine, nets)));
    }

    /// The routes under `/v1` and `/v2`, `/rerank` and those of gRPC, to merge into or nest in a router of your own.
    ///
    /// They check keys and limit bodies and queues. The address, TLS and the limits on connections are then yours to see to.
    pub fn router(&self) -> Router {
        inference::routes(&self.0).merge(openai::routes(&self.0))
    }

    /// Answers those routes, `/health` and `/metrics` until `stop` ends, and then lets the requests under way finish.
    ///
    /// It leaves the engine running. A server that has stopped is never ready again.
    pub async fn serve(&self, listener: Listener, stop: impl Future<Output = ()>) -> Result<()> {
        check_address(listener.address(), &self.0.settings)?;
        let mut registry = Registry::default();
        self.register_metrics(&mut registry);
        let registry = Arc::new(registry);
        let metrics = move || async move {
            let mut page = String::new();
            let written = prometheus_client::encoding::text::encode(&mut page, &registry);
            written.map(|()| ([(CONTENT_TYPE, OPEN_METRICS)], page)).map_err(|why| Kind::Internal.error(why))
        };
        let unknown = async |uri: Uri| Kind::NotFound.error(format_args!("there is no route {}", uri.path()));
        let others = Router::new().route("/metrics", get(metrics)).route("/{*path}", any(unknown));
        let health = Router::new().route("/health", get(inference::ready));
        let routes = self.router().merge(guard(others, &self.0, Api::Inference, Access::Whole)).merge(guard(
            health,
            &self.0,
            Api::Inference,
            Access::Open,
        ));
        listener.serve(&self.0, routes, stop).await;
        Ok(())
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("models", &self.models()).finish_non_exhaustive()
    }
}
