//! The service under test: it embeds tokens on every GPU, and charges each answer to an account.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use ringmail::{Batching, Engine, ErrorKind, Graph, Health, Net, Tensor};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

pub const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
const DEADLINE: Duration = Duration::from_secs(1);
/// After this long a charge is tried again.
const LEDGER_TIMEOUT: Duration = Duration::from_millis(20);

/// What the service is started with.
#[derive(Clone, Copy, PartialEq)]
pub enum Retries {
    /// The ledger knows a charge again by its request's id.
    Idempotent,
    /// It does not, which is a bug: a charge that has timed out may still be made.
    Blind,
}

struct Service {
    net: Net,
    charges: mpsc::Sender<(u64, oneshot::Sender<()>)>,
}

/// A net that counts its runs in its workspace.
fn ledger() -> Graph {
    let mut g = Graph::new().with_name("ledger");
    let (total, one) = (g.state("total", Tensor::scalar(0.0f32)), g.state("one", Tensor::scalar(1.0f32)));
    g.op("Add").inputs([total, one]).output(total);
    g
}

/// Makes the charges one at a time, until the service is dropped.
async fn keep_ledger(ledger: Net, retries: Retries, mut charges: mpsc::Receiver<(u64, oneshot::Sender<()>)>) {
    let mut charged = std::collections::BTreeSet::new();
    while let Some((id, done)) = charges.recv().await {
        let is_known = retries == Retries::Idempotent && charged.contains(&id);
        if is_known || ledger.run().await.is_ok() {
            charged.insert(id);
            _ = done.send(());
        }
    }
}

impl Service {
    async fn charge(&self, id: u64) -> Result<(), StatusCode> {
        for _ in 0..10 {
            let (done, charged) = oneshot::channel();
            self.charges.send((id, done)).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
            if let Ok(Ok(())) = timeout(LEDGER_TIMEOUT, charged).await {
                return Ok(());
            }
            sleep(LEDGER_TIMEOUT).await;
        }
        Err(StatusCode::SERVICE_UNAVAILABLE)
    }
}

fn status(error: ringmail::Error) -> StatusCode {
    match error.kind() {
        ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Deadline => StatusCode::GATEWAY_TIMEOUT,
        ErrorKind::BadInput => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Takes a request's id and its tokens.
async fn embed(
    State(service): State<Arc<Service>>,
    Json((id, tokens)): Json<(u64, Vec<i64>)>,
) -> Result<Json<Vec<f32>>, StatusCode> {
    let (len, mut run) = (tokens.len(), service.net.run().deadline(DEADLINE));
    for (name, row) in INPUTS.into_iter().zip([tokens, vec![1; len], vec![0; len]]) {
        run = run.input(name, Tensor::new([1, len], row).map_err(|_| StatusCode::BAD_REQUEST)?);
    }
    let outputs = run.await.map_err(status)?;
    let vectors = outputs.tensor("last_hidden_state").map_err(status)?;
    let vectors = vectors.as_slice().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?.to_vec();
    service.charge(id).await.map(|()| Json(vectors))
}

async fn health(State(service): State<Arc<Service>>) -> (StatusCode, String) {
    let health = service.net.health();
    (if health == Health::Down { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }, format!("{health:?}"))
}

/// Gives the routes, and the ledger, whose blob `total` counts the charges.
pub async fn start(engine: &Engine, model: Graph, retries: Retries) -> ringmail::Result<(Router, Net)> {
    let batching = Batching::new(4, Duration::from_millis(2));
    let net = engine.load(model).replicas(["gpus"]).batching(batching).max_runs_per_replica(2).max_queued(4).await?;
    let ledger = engine.load(ledger()).place(ringmail::Device::gpu(0)).mirror_state(true).await?;
    let (charges, queue) = mpsc::channel(64);
    tokio::spawn(keep_ledger(ledger.clone(), retries, queue));
    let routes = Router::new().route("/embed", post(embed)).route("/health", get(health));
    Ok((routes.with_state(Arc::new(Service { net, charges })), ledger))
}
