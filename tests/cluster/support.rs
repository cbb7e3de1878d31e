use std::time::Duration;

use rand::seq::IndexedRandom;
use rand_pcg::Pcg64Mcg;
use ringmail::testing::Sim;
use ringmail::{Device, Engine, Error, ErrorKind, Graph, Net, Run, Tensor};

use crate::cases::Case;

/// Under virtual time a deadline stands in for a hang: the clock would jump to it at once.
pub const HANG: Duration = Duration::from_secs(600);

pub fn on(device: &str) -> Device {
    device.parse().unwrap()
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The hosts `a`, `b` and `c`, with two GPUs each.
pub fn sim(seeds: u64) -> Sim {
    Sim::gpus(2).hosts(["a", "b", "c"]).seeds(0..seeds)
}

pub fn ramp(len: usize, start: f32) -> Tensor {
    (0..len).map(|at| start + at as f32).collect::<Vec<_>>().into()
}

/// Doubles `x` on each device in turn, and sleeps there beside that.
pub fn relay(devices: &[&str], sleep_ms: i64) -> Graph {
    let mut g = Graph::new();
    let mut x = g.input::<Tensor>("x");
    for (stage, device) in devices.iter().enumerate() {
        if sleep_ms > 0 {
            g.op("Sleep").input(x).arg("ms", sleep_ms).on(on(device)).output(format!("slept{stage}"));
        }
        x = g.op("Add").inputs([x, x]).after(format!("slept{stage}")).on(on(device)).output(format!("y{stage}"));
    }
    g.output("y", x);
    g
}

/// Runs a [`relay`] of this many stages, and checks any answer that it gives.
pub async fn run_relay(
    net: &Net,
    stages: u32,
    x: Tensor,
    limit: impl FnOnce(Run<'_>) -> Run<'_>,
) -> ringmail::Result<()> {
    let outputs = limit(net.run().input("x", x.clone()).deadline(HANG)).await?;
    let expected = x.as_slice::<f32>()?.iter().map(|x| x * 2f32.powi(stages as i32));
    assert!(outputs.tensor("y")?.as_slice::<f32>()?.iter().copied().eq(expected), "a wrong answer");
    Ok(())
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

/// Checks a recorded case with each op on one of `devices`.
pub fn check_scattered(case: &Case, engine: &Engine, devices: &[&str], random: &mut Pcg64Mcg) -> Result<(), String> {
    let count = std::fs::read_to_string(&case.net).unwrap().matches("\nop {").count() + 1;
    case.check(engine, |load| {
        (0..count).fold(load, |load, op| load.place_ops(op..=op, on(devices.choose(random).unwrap())))
    })
}
