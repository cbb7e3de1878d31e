//! Automatic placement and cost profiles, in virtual time.

#[path = "../support/cases.rs"]
mod cases;
mod hosts;
mod models;
mod profiles;
mod sleeps;

use std::collections::BTreeSet;

use ringmail::{Device, Engine, EngineBuilder, Plan, Run};

fn simulation(workers: usize, gpus: usize) -> EngineBuilder {
    Engine::builder().workers(workers).simulate_gpus(gpus).virtual_time(true).seed(1)
}

/// In milliseconds.
fn time(engine: &Engine, run: Run<'_>) -> f64 {
    let start = engine.now();
    run.wait().unwrap();
    (engine.now() - start).as_secs_f64() * 1e3
}

/// In milliseconds.
fn predicted(plan: &Plan) -> f64 {
    plan.predicted_time().unwrap().as_secs_f64() * 1e3
}

fn devices(plan: &Plan) -> BTreeSet<Device> {
    plan.ops().map(|op| op.device()).collect()
}

#[track_caller]
fn assert_close(predicted: f64, taken: f64) {
    assert!((predicted / taken - 1.0).abs() <= 0.05, "predicted {predicted} ms, and took {taken} ms");
}
