//! Trains a small classifier with one replica on each GPU, and goes on with fewer if one is lost.
//!
//! One run is one step. Each replica finds the gradients for its own batch, an all-reduce adds them up, and each
//! replica applies the sum with `Momentum`, an op defined here. Parameters and velocities are state: they last from
//! run to run, and stay on their GPUs. Simulated GPUs lose one on purpose, and training then resumes from its checkpoint.

mod momentum;
#[path = "../support/mod.rs"]
mod support;

use std::path::Path;

use momentum::Momentum;
use ringmail::testing::Fault;
use ringmail::{DType, Device, Engine, ErrorKind, Graph, Net, Tensor};
use support::{Result, bias, check_against_cpu, engine_with_gpus, random, showing_load, weights};

const REPLICAS: usize = 4;
const STEPS: usize = 30;
const STEPS_BETWEEN_CHECKPOINTS: usize = 5;
const BATCH: usize = 16;
const FEATURES: usize = 8;
const HIDDEN: usize = 16;
const CLASSES: usize = 4;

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

fn training_step(devices: &[Device]) -> Result<Graph> {
    let mut g = Graph::new();
    let on_each = |blob: &str| Vec::from_iter((0..devices.len()).map(|replica| format!("{replica}/{blob}")));
    let momentum = Momentum { rate: 0.1 / devices.len() as f32, decay: 0.9 };
    for (replica, &device) in devices.iter().enumerate() {
        g.include(&replica.to_string(), gradients()).on(device);
    }
    for (name, initial) in parameters() {
        // The planner spreads the adding, and the traffic, over the GPUs of the gradients.
        let gradients = on_each(&format!("d_{name}"));
        gradients.iter().fold(g.op("NCCLAllreduce").inputs(&gradients).on(devices[0]), |op, sum| op.writes(sum)).add();
        for ((parameter, sum), &device) in on_each(name).into_iter().zip(gradients).zip(devices) {
            let velocity = g.state(format!("{parameter}_velocity"), Tensor::zeros(DType::F32, initial.shape())?);
            let (parameter, sum) = (g.blob::<Tensor>(parameter), g.blob(sum));
            let update = g.custom_op("Momentum", Momentum::schema(), momentum).pin(device);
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

/// Takes one step, and returns the replicas' mean loss.
fn take_step(net: &Net, replicas: usize, step: usize) -> Result<f32> {
    let mut run = net.run();
    for replica in 0..replicas {
        let (x, labels) = batch(100 + step * REPLICAS + replica)?;
        run = run.input(&format!("{replica}/x"), x).input(&format!("{replica}/labels"), labels);
    }
    Ok(run.wait()?.tensor("total_loss")?.as_slice::<f32>()?[0] / replicas as f32)
}

/// Loads a step for these devices, with the state of as many replicas from the checkpoint if there is one yet.
fn resume(engine: &Engine, devices: &[Device], checkpoint: &Path) -> Result<Net> {
    let net = engine.load(training_step(devices)?).wait()?;
    if checkpoint.exists() {
        net.workspace().restore_only(checkpoint, net.workspace().names()).wait()?;
    }
    Ok(net)
}

/// Takes every step. Returns the last net, and for each step its loss and how many replicas took it.
fn train(engine: &Engine, mut devices: Vec<Device>, checkpoint: &Path) -> Result<(Net, Vec<(f32, usize)>)> {
    let (mut net, mut steps, mut saved) = (resume(engine, &devices, checkpoint)?, Vec::new(), 0);
    while steps.len() < STEPS {
        let outcome = take_step(&net, devices.len(), steps.len()).and_then(|loss| {
            steps.push((loss, devices.len()));
            if steps.len() % STEPS_BETWEEN_CHECKPOINTS == 0 {
                net.workspace().save(checkpoint).wait()?;
                saved = steps.len();
            }
            Ok(())
        });
        let Err(error) = outcome else { continue };
        let loss = error.downcast_ref::<ringmail::Error>().filter(|error| error.kind() == ErrorKind::DeviceLost);
        let Some(lost) = loss.and_then(ringmail::Error::device).filter(|_| devices.len() > 1) else {
            return Err(error);
        };
        devices.retain(|&device| device != lost);
        println!("Step {} failed: {error}\nGoing on from step {saved} with {} GPUs.", steps.len(), devices.len());
        steps.truncate(saved);
        net = resume(engine, &devices, checkpoint)?;
    }
    Ok((net, steps))
}

/// Takes the same steps on the CPU, each with as many replicas.
fn repeat_on_cpu(engine: &Engine, steps: &[(f32, usize)], checkpoint: &Path) -> Result<Net> {
    let (mut net, mut replicas) = (resume(engine, &[Device::CPU; REPLICAS], checkpoint)?, REPLICAS);
    for (step, &(_, count)) in steps.iter().enumerate() {
        if count != replicas {
            net.workspace().save(checkpoint).wait()?;
            (net, replicas) = (resume(engine, &vec![Device::CPU; count], checkpoint)?, count);
        }
        take_step(&net, replicas, step)?;
    }
    Ok(net)
}

fn main() -> Result {
    let (engine, gpus) = engine_with_gpus::<REPLICAS>(Some(Fault::lose(Device::gpu(3)).at_run(17)))?;
    let folder = tempfile::tempdir()?;
    let (on_gpus, steps) = showing_load(&engine, || train(&engine, gpus.into(), &folder.path().join("gpus")))??;
    let on_cpu = repeat_on_cpu(&engine, &steps, &folder.path().join("cpu"))?;

    let ((first, _), (last, replicas)) = (steps[0], steps[STEPS - 1]);
    println!("In {STEPS} steps the loss went from {first:.3} to {last:.3}.");
    assert!(last < first / 2.0, "the loss did not fall by half");
    for (name, _) in parameters() {
        let copy = |replica: usize| on_gpus.workspace().tensor(&format!("{replica}/{name}"));
        for replica in 1..replicas {
            assert_eq!(copy(replica)?, copy(0)?, "the replicas' `{name}` drifted apart");
        }
        check_against_cpu(&copy(0)?, &on_cpu.workspace().tensor(&format!("0/{name}"))?)?;
    }
    println!("The replicas are equal, and their parameters match the CPU's.");
    Ok(())
}
