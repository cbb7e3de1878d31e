//! Gives each GPU one stage of a deep net, and keeps several batches in flight so that all stages work at once.
//!
//! ```text
//! gpu:0  [batch 0][batch 1][batch 2][batch 3]
//! gpu:1           [batch 0][batch 1][batch 2][batch 3]
//! gpu:2                    [batch 0][batch 1][batch 2][batch 3]
//! ```
//!
//! No schedule is written here: runs of one net overlap, and a stage starts as soon as its input has arrived.

mod support;

use futures_util::future::try_join_all;
use ringmail::{Device, Engine, Graph, Net, Outputs, Tensor};
use support::{Result, bias, check_against_cpu, engine_with_gpus, random, showing_load, weights};

const STAGES: usize = 3;
const LAYERS_PER_STAGE: usize = 2;
const BATCHES: usize = 12;
const BATCH: usize = 8;
const WIDTH: usize = 64;

fn stages(devices: [Device; STAGES]) -> Graph {
    let mut g = Graph::new();
    let mut x = g.input::<Tensor>("x");
    for layer in 0..STAGES * LAYERS_PER_STAGE {
        let device = devices[layer / LAYERS_PER_STAGE];
        let w = g.state(format!("w{layer}"), weights(WIDTH, WIDTH, layer));
        let b = g.state(format!("b{layer}"), bias(WIDTH));
        x = g.op("FC").inputs([x, w, b]).on(device).output(format!("layer{layer}"));
        g.op("Relu").input(x).on(device).output(x);
    }
    g.output("y", x);
    g
}

/// Starts a run for every batch, and then waits for them all.
fn run_batches(engine: &Engine, net: &Net) -> ringmail::Result<Vec<Outputs>> {
    let batches = (0..BATCHES).map(|batch| random([BATCH, WIDTH], 1.0, 100 + batch));
    engine.block_on(try_join_all(batches.map(|x| net.run().input("x", x).into_future())))
}

fn main() -> Result {
    let (engine, gpus) = engine_with_gpus(None)?;
    let on_gpus = engine.load(stages(gpus)).wait()?;
    let on_cpu = engine.load(stages([Device::CPU; STAGES])).wait()?;

    let expected = run_batches(&engine, &on_cpu)?;
    // The first round compiles kernels and moves the weights.
    run_batches(&engine, &on_gpus)?;
    let outputs = showing_load(&engine, || run_batches(&engine, &on_gpus))??;

    for (outputs, expected) in outputs.iter().zip(&expected) {
        check_against_cpu(outputs.tensor("y")?, expected.tensor("y")?)?;
    }
    println!("All {BATCHES} answers match the CPU's.");
    Ok(())
}
