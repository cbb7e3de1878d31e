//! Splits one wide hidden layer over several GPUs, so that none holds all the weights.
//!
//! ```text
//!      ┌─ gpu:0: FC, Relu, FC ─┐
//! x ───┼─ gpu:1: FC, Relu, FC ─┼─ gpu:0: Sum ── y
//!      └─ ...                 ─┘
//! ```
//!
//! The graph only says where each op runs. The engine adds the copies, and keeps each weight on its GPU.

mod support;

use ringmail::{Device, Graph, Net, Tensor};
use support::{Result, bias, check_against_cpu, engine_with_gpus, random, showing_load, weights};

const GPUS: usize = 4;
const BATCH: usize = 16;
const WIDTH: usize = 64;
const HIDDEN_PER_GPU: usize = 128;

/// Each device computes its share of the hidden units, and what they add to the output.
fn split_layer(devices: [Device; GPUS]) -> Graph {
    let mut g = Graph::new();
    let x = g.input::<Tensor>("x");
    let mut shares = Vec::new();
    for (part, device) in devices.into_iter().enumerate() {
        let name = |blob: &str| format!("part{part}/{blob}");
        let w1 = g.state(name("w1"), weights(WIDTH, HIDDEN_PER_GPU, 2 * part));
        let b1 = g.state(name("b1"), bias(HIDDEN_PER_GPU));
        let w2 = g.state(name("w2"), weights(HIDDEN_PER_GPU, WIDTH, 2 * part + 1));
        let b2 = g.state(name("b2"), bias(WIDTH));

        let hidden = g.op("FC").inputs([x, w1, b1]).on(device).output(name("hidden"));
        g.op("Relu").input(hidden).on(device).output(hidden);
        shares.push(g.op("FC").inputs([hidden, w2, b2]).on(device).output(name("share")));
    }
    g.op("Sum").inputs(shares).on(devices[0]).output("y");
    g
}

fn main() -> Result {
    let (engine, gpus) = engine_with_gpus(None)?;
    let on_gpus = engine.load(split_layer(gpus)).wait()?;
    let on_cpu = engine.load(split_layer([Device::CPU; GPUS])).wait()?;

    let x = random([BATCH, WIDTH], 1.0, 100);
    let run = |net: &Net| net.run().input("x", x.clone()).wait();
    let expected = run(&on_cpu)?;
    // The first run compiles kernels and moves the weights.
    run(&on_gpus)?;
    let outputs = showing_load(&engine, || run(&on_gpus))??;

    check_against_cpu(outputs.tensor("y")?, expected.tensor("y")?)?;
    println!("The answer matches the CPU's.");
    Ok(())
}
