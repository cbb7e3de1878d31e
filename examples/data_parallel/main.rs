//! Trains a small classifier with one replica on each GPU.
//!
//! One run is one step. Each replica finds the gradients for its own batch, an all-reduce adds them up, and each
//! replica applies the sum with `Momentum`, an op defined here. Parameters and velocities are state: they last from
//! run to run, and stay on their GPUs.

mod momentum;
#[path = "../support/mod.rs"]
mod support;

use momentum::Momentum;
use ringmail::{DType, Device, Graph, Net, Tensor};
use support::{Result, bias, check_against_cpu, engine_with_gpus, random, showing_load, weights};

const REPLICAS: usize = 4;
const STEPS: usize = 30;
const BATCH: usize = 16;
const FEATURES: usize = 8;
const HIDDEN: usize = 16;
const CLASSES: usize = 4;
const UPDATE: Momentum = Momentum { rate: 0.1 / REPLICAS as f32, decay: 0.9 };

/// The parameters, with the values that every replica starts from.
fn parameters() -> [(&'static str, Tensor); 4] {
    let (w1, w2) = (weights(FEATURES, HIDDEN, 1), weights(HIDDEN, CLASSES, 2));
    [("w1", w1), ("b1", bias(HIDDEN)), ("w2", w2), ("b2", bias(CLASSES))]
}

/// One replica's forward and backward pass.
fn gradients() -> Graph {
    let mut g = Graph::new();
    let (x, labels) = (g.input::<Tensor>("x"), g.input::<Tensor>("labels"));
    let [w1, b1, w2, b2] = parameters().map(|(name, initial)| g.state(name, initial));
    let one = g.state("one", Tensor::scalar(1.0f32));

    let hidden = g.op("FC").inputs([x, w1, b1]).output("hidden");
    g.op("Relu").input(hidden).output(hidden);
    let logits = g.op("FC").inputs([hidden, w2, b2]).output("logits");
    let [odds, _] = g.op("SoftmaxWithLoss").inputs([logits, labels]).outputs(["odds", "loss"]);

    let d_logits = g.op("SoftmaxWithLossGradient").inputs([logits, labels, odds, one]).output("d_logits");
    let [.., d_hidden] = g.op("FCGradient").inputs([hidden, w2, d_logits]).outputs(["d_w2", "d_b2", "d_hidden"]);
    g.op("ReluGradient").inputs([hidden, d_hidden]).output(d_hidden);
    g.op("FCGradient").inputs([x, w1, d_hidden]).outputs(["d_w1", "d_b1"]);
    g
}

fn training_step(devices: [Device; REPLICAS]) -> Result<Graph> {
    let mut g = Graph::new();
    let on_each = |blob: &str| std::array::from_fn::<_, REPLICAS, _>(|replica| format!("{replica}/{blob}"));
    for (replica, device) in devices.into_iter().enumerate() {
        g.include(&replica.to_string(), gradients()).on(device);
    }
    for (turn, (name, initial)) in parameters().into_iter().enumerate() {
        // The replicas take turns at adding, which spreads the traffic over their links.
        let gradients = on_each(&format!("d_{name}"));
        let sums = g.op("NCCLAllreduce").inputs(&gradients).on(devices[turn % REPLICAS]).outputs(gradients);
        for ((parameter, sum), device) in on_each(name).into_iter().zip(sums).zip(devices) {
            let velocity = g.state(format!("{parameter}_velocity"), Tensor::zeros(DType::F32, initial.shape())?);
            let parameter = g.blob::<Tensor>(parameter);
            let update = g.custom_op("Momentum", Momentum::schema(), UPDATE).pin(device);
            update.inputs([parameter, velocity, sum]).outputs([parameter, velocity]);
        }
    }
    let total = g.op("Sum").inputs(on_each("loss")).output("total_loss");
    g.output("total_loss", total);
    Ok(g)
}

/// Random points, each labelled with the largest of its first few features.
fn batch(seed: usize) -> Result<(Tensor, Tensor)> {
    let x = random([BATCH, FEATURES], 1.0, seed);
    let label = |point: &[f32]| (0..CLASSES).max_by(|&a, &b| point[a].total_cmp(&point[b])).unwrap_or(0) as i32;
    let labels: Vec<i32> = x.as_slice()?.chunks(FEATURES).map(label).collect();
    Ok((x, labels.into()))
}

/// Takes every step, and returns the replicas' mean loss at each.
fn train(net: &Net) -> Result<Vec<f32>> {
    let mut losses = Vec::new();
    for step in 0..STEPS {
        let mut run = net.run();
        for replica in 0..REPLICAS {
            let (x, labels) = batch(100 + step * REPLICAS + replica)?;
            run = run.input(&format!("{replica}/x"), x).input(&format!("{replica}/labels"), labels);
        }
        losses.push(run.wait()?.tensor("total_loss")?.as_slice::<f32>()?[0] / REPLICAS as f32);
    }
    Ok(losses)
}

fn main() -> Result {
    let (engine, gpus) = engine_with_gpus()?;
    let on_gpus = engine.load(training_step(gpus)?).wait()?;
    let on_cpu = engine.load(training_step([Device::CPU; REPLICAS])?).wait()?;

    train(&on_cpu)?;
    let losses = showing_load(&engine, || train(&on_gpus))??;

    let (first, last) = (losses[0], losses[STEPS - 1]);
    println!("In {STEPS} steps the loss went from {first:.3} to {last:.3}.");
    assert!(last < first / 2.0, "the loss did not fall by half");
    for (name, _) in parameters() {
        let copy = |replica: usize| on_gpus.workspace().tensor(&format!("{replica}/{name}"));
        for replica in 1..REPLICAS {
            assert_eq!(copy(replica)?, copy(0)?, "the replicas' `{name}` drifted apart");
        }
        check_against_cpu(&copy(0)?, &on_cpu.workspace().tensor(&format!("0/{name}"))?)?;
    }
    println!("The replicas are equal, and their parameters match the CPU's.");
    Ok(())
}
