//! Random nets over two shared weights, each with a model of what it gives. All values are small whole numbers, so they
//! are exact on any device.

use std::time::Duration;

use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_pcg::Pcg64Mcg;
use ringmail::{Batching, Device, Engine, Graph, Load, Net, State, Tensor, Workspace};

use crate::accidents::local_gpu;
use crate::tally::Tally;

/// The weights `a` and `b` after this many swaps.
pub fn weights(version: u32) -> [f32; 2] {
    [version as f32 + 1.0, version as f32 * 7.0 + 3.0]
}

pub fn row(value: f32) -> Tensor {
    Tensor::new([1, 1], vec![value]).unwrap()
}

#[derive(Clone, Copy)]
enum Layer {
    TimesA,
    /// With `b` passed through an op that is folded.
    PlusB,
    PlusInput,
    /// An all-reduce of two copies, on two GPUs.
    Doubled,
}

/// What a net keeps from run to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Keeps {
    Nothing,
    /// In each session, the sum of its answers, which is the output `sum`.
    Sum,
    /// In the workspace, the number of its runs, under its own name.
    Count,
}

pub struct Model {
    pub net: Net,
    pub name: String,
    pub keeps: Keeps,
    /// Whether it may turn a request away although that would wait.
    pub has_short_queue: bool,
    layers: Vec<Layer>,
}

fn any_device(random: &mut Pcg64Mcg, has_hosts: bool) -> Device {
    match random.random_range(0..if has_hosts { 7 } else { 4 }) {
        0 => Device::CPU,
        1..4 => local_gpu(random),
        far => ["a/cpu", "a/gpu:1", "b/gpu:0"][far - 4].parse().unwrap(),
    }
}

fn graph(name: &str, layers: &[Layer], keeps: Keeps, mut device: impl FnMut() -> Option<Device>) -> Graph {
    let mut g = Graph::new().with_name(name);
    let mut op = |g: &mut Graph, op_type: &str, inputs: &[&str], output: &str| {
        device().into_iter().fold(g.op(op_type).inputs(inputs), |op, device| op.on(device)).output(output);
    };
    g.input::<Tensor>("x");
    op(&mut g, "Relu", &["x"], "y");
    for layer in layers {
        match layer {
            Layer::TimesA => op(&mut g, "Mul", &["y", "a"], "y"),
            Layer::PlusB => {
                g.op("Relu").input("b").output("folded");
                op(&mut g, "Add", &["y", "folded"], "y");
            }
            Layer::PlusInput => op(&mut g, "Add", &["y", "x"], "y"),
            Layer::Doubled => {
                let ranks =
                    [0, 1].map(|rank| g.op("Copy").input("y").on(Device::gpu(rank)).output(format!("rank{rank}")));
                g.op("NCCLAllreduce").inputs(ranks).on(Device::gpu(0)).outputs(ranks);
                op(&mut g, "Relu", &["rank1"], "y");
            }
        }
    }
    match keeps {
        Keeps::Nothing => {}
        Keeps::Sum => op(&mut g, "Add", &["y", "total"], "sum"),
        Keeps::Count => {
            g.state(name, Tensor::scalar(0.0f32));
            g.state("one", Tensor::scalar(1.0f32));
            op(&mut g, "Add", &[name, "one"], name);
        }
    }
    // It tells whether a replaced value is still held.
    g.closure("look", |_| Ok(())).input("token").add();
    g
}

fn replicas(random: &mut Pcg64Mcg, has_hosts: bool) -> Vec<&'static str> {
    let mut places = ["gpu:0", "gpu:1", "gpu:2", "cpu", "a", "b/gpu:0"][..if has_hosts { 6 } else { 4 }].to_vec();
    places.shuffle(random);
    places.truncate(random.random_range(2..5));
    places
}

fn with_limits(load: Load, random: &mut Pcg64Mcg) -> Load {
    match random.random_range(0..4) {
        0 => load.max_runs(random.random_range(1..5)),
        1 => load.max_runs_per_replica(random.random_range(1..3)),
        _ => load,
    }
}

impl Model {
    pub async fn load(
        (engine, workspace): (&Engine, &Workspace),
        name: String,
        has_hosts: bool,
        random: &mut Pcg64Mcg,
        tally: &Tally,
    ) -> ringmail::Result<Model> {
        let note = |feature: &str| tally.add(format!("net: {feature}"), 1);
        let placing = *["on one device", "pipeline", "in stages", "replicas", "replicas"].choose(random).unwrap();
        let keeps = *[Keeps::Nothing, Keeps::Nothing, Keeps::Sum, Keeps::Count].choose(random).unwrap();
        let keeps = if keeps == Keeps::Count && placing == "replicas" { Keeps::Nothing } else { keeps };
        // Sessions stay on this host, and stages might be put on any.
        let keeps = if keeps == Keeps::Sum && placing == "in stages" && has_hosts { Keeps::Nothing } else { keeps };
        let goes_far = has_hosts && keeps != Keeps::Sum;
        let mut layers = vec![Layer::TimesA, Layer::PlusB];
        layers.extend([Layer::TimesA, Layer::PlusInput].into_iter().filter(|_| random.random_bool(0.5)));
        if placing == "pipeline" && random.random_bool(0.3) {
            note("with a collective");
            layers.push(Layer::Doubled);
        }
        layers.shuffle(random);

        let g = graph(&name, &layers, keeps, || (placing == "pipeline").then(|| any_device(random, goes_far)));
        let load = engine.load(g).workspace(workspace).outputs(["y"]);
        let mut load = match placing {
            "on one device" => load.place(any_device(random, goes_far)),
            "in stages" => load.place_for_throughput().example_input("x", row(0.0)),
            "replicas" if keeps == Keeps::Sum => load.replicas(replicas(random, has_hosts)).replicas(["gpu:0"]),
            "replicas" => load.replicas(replicas(random, has_hosts)),
            _ => load,
        };
        note(placing);
        if keeps == Keeps::Sum {
            note("with sessions");
            load = load.outputs(["sum"]).session_state(State::replaced("sum", "total").first(row(0.0)));
        }
        if keeps == Keeps::Count {
            note("writes state");
            load = load.mirror_state(true);
        } else if random.random_bool(0.4) {
            note("with batching");
            load = load.batching(Batching::new(random.random_range(2..6), Duration::from_millis(1)));
        }
        let has_short_queue = random.random_bool(0.2);
        let load = with_limits(if has_short_queue { load.max_queued(3) } else { load }, random);
        Ok(Model { net: load.await?, name, keeps, has_short_queue, layers })
    }

    /// What it makes of `x`, with the weights of this version.
    pub fn answer(&self, x: f32, version: u32) -> f32 {
        let [a, b] = weights(version);
        self.layers.iter().fold(x, |y, layer| match layer {
            Layer::TimesA => y * a,
            Layer::PlusB => y + b,
            Layer::PlusInput => y + x,
            Layer::Doubled => y + y,
        })
    }
}
