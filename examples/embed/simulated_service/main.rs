//! Tests an HTTP service under a burst of requests while one of its four GPUs dies, all in virtual time.
//!
//! ```sh
//! cargo run --example simulated_service     # shows what the kit says of a service with a bug, and of one without
//! cargo test --example simulated_service
//! ```

mod service;

use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use ringmail::testing::{Fault, ScenarioResult, Sim, SimError, Stub};
use ringmail::{Device, Engine, Graph, Tensor};
use service::{INPUTS, Retries};
use tokio::time::sleep;
use tower::ServiceExt;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/encoder/model.onnx");
const REQUESTS: u64 = 80;
const WIDTH: usize = 8;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// One GPU dies in the middle of the burst, and now and then the ledger is slow.
fn sim() -> Sim {
    let dies = Fault::lose(Device::gpu(2)).at_random_time(ms(5)..ms(25));
    let stutters = Fault::delay(Device::gpu(0), ms(30)).in_net("ledger").at_random(0.02);
    Sim::gpus(4).seeds(0..20).with_tokio(Duration::from_secs(60)).fault(dies).fault(stutters)
}

/// Stands in for the model. Each token's vector repeats the token, so that a client can tell its own answer.
fn stub() -> Stub {
    let example = INPUTS.map(|name| (name, Tensor::new([1, 2], vec![1i64, 1]).expect("two elements")));
    let stub = sim().stub(&Graph::open(MODEL).expect("the model opens"), &example).expect("the model runs");
    stub.cost(ms(8)).cost_per_row(ms(1)).answer(|inputs| {
        let vectors = inputs[0].as_slice::<i64>()?.iter().flat_map(|&token| [token as f32; WIDTH]).collect();
        Ok(vec![Tensor::new([inputs[0].shape(), &[WIDTH]].concat(), vectors)?])
    })
}

/// Sends a request to the router, with no socket in between.
async fn call(router: Router, request: Request<Body>) -> (StatusCode, String) {
    let Ok(response) = router.oneshot(request).await;
    let (status, body) = (response.status(), to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default());
    (status, String::from_utf8_lossy(&body).into())
}

async fn burst(engine: Engine, model: &Stub, retries: Retries) -> ScenarioResult {
    let (router, ledger) = service::start(&engine, model.graph(), retries).await?;
    let mut clients = Vec::new();
    for id in 0..REQUESTS {
        let request = Request::post("/embed").header("content-type", "application/json");
        let (router, request) = (router.clone(), request.body(format!("[{id}, [{id}]]").into())?);
        clients.push(tokio::spawn(async move {
            sleep(ms(id / 3)).await;
            call(router, request).await
        }));
    }
    let mut answered = 0;
    for (id, client) in clients.into_iter().enumerate() {
        match client.await? {
            (StatusCode::OK, body) if body == format!("{:?}", [id as f32; WIDTH]).replace(' ', "") => answered += 1,
            (StatusCode::TOO_MANY_REQUESTS, _) => {}
            other => return Err(format!("request {id} got {other:?}").into()),
        }
    }
    assert!(answered >= REQUESTS / 2, "only {answered} requests were answered");
    let health = call(router, Request::get("/health").body(Body::empty())?).await;
    let is_lost = !engine.devices()[3].is_healthy();
    assert_eq!(health, (StatusCode::OK, if is_lost { "Degraded" } else { "Healthy" }.into()));

    sleep(Duration::from_secs(1)).await;
    match ledger.workspace().tensor("total")?.as_slice::<f32>()?[0] as u64 {
        charged if charged == answered => Ok(()),
        charged => Err(format!("{answered} requests were answered, but {charged} were charged").into()),
    }
}

fn explore(retries: Retries) -> Result<(), SimError> {
    let model = stub();
    sim().explore(async |engine| burst(engine, &model, retries).await)
}

fn main() -> Result<(), SimError> {
    println!("A service that retries its charges blindly:");
    assert!(explore(Retries::Blind).is_err(), "the kit has missed the bug");
    explore(Retries::Idempotent)?;
    println!("A service whose ledger knows a charge again passes under every seed.");
    Ok(())
}

#[test]
fn no_request_fails_and_each_answer_is_charged_once() {
    explore(Retries::Idempotent).unwrap();
}

#[test]
fn the_kit_finds_a_retry_that_charges_twice_and_the_seed_replays() {
    let error = explore(Retries::Blind).unwrap_err().to_string();
    assert!(error.contains("were charged") && !error.contains("does not replay"), "{error}");
}

#[test]
fn a_seed_gives_one_history() {
    let model = stub();
    let history = |seed| sim().history(seed, async |engine| burst(engine, &model, Retries::Idempotent).await).unwrap();
    assert!(history(3) == history(3) && history(3) != history(4));
}
