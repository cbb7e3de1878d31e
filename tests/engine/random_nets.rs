//! Random programs over a few reused names, against the sequential interpreter, bit for bit.

use std::fmt::Write;
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{Fault, GpuProfile, ScenarioResult, Sim};
use ringmail::{
    Engine, EngineBuilder, ErrorKind, Net, NetType, Op, OpContext, OpResult, Outputs, SanityCheck, Schema, Tensor,
    Value,
};
use ringmail_graph::interpret::{Blobs, Interpreter};
use ringmail_ops::{Registry, mix_seed};

use crate::support::*;

const INPUTS: [&str; 2] = ["a", "b"];
const STATE: [&str; 3] = ["s", "t", "u"];
const NAMES: [&str; 5] = ["a", "b", "s", "t", "u"];

/// Passes its input on through a future.
struct Later;

impl Op for Later {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let value = cx.value(0)?.clone();
        cx.finish_later(async { Ok(vec![value]) });
        Ok(())
    }
}

fn with_later(builder: EngineBuilder) -> EngineBuilder {
    builder.register("Later", Schema::new(1..=1, 1..=1).in_place_any(), |_| Ok(Later))
}

fn random_ops(random: &mut Pcg64Mcg, count: usize, gpus: u32, depth: usize) -> String {
    let mut text = String::new();
    for _ in 0..count {
        let [x, y, z, control] = [(); 4].map(|()| *NAMES.choose(random).unwrap());
        let unary = |op_type: &str| format!(r#"type: "{op_type}" input: "{x}" output: "{z}""#);
        let binary = |op_type: &str| format!(r#"type: "{op_type}" input: ["{x}", "{y}"] output: "{z}""#);
        let mut op = match random.random_range(0..16) {
            0..3 => binary("Sub"),
            3..5 => binary("Add"),
            5 => format!(r#"type: "Mul" input: ["{x}", "factor"] output: "{z}""#),
            6 | 7 => format!(r#"{} arg {{ name: "scale" f: {} }}"#, unary("Scale"), random.random_range(-1.0..1.0f32)),
            8 => format!(r#"type: "Sum" input: ["{z}", "{x}", "{y}"] output: "{z}""#),
            9 if x != z => unary(["Alias", "Copy"].choose(random).unwrap()),
            10 => format!(r#"{} output: "old" arg {{ name: "shape" ints: -1 }}"#, unary("Reshape")),
            11 => unary("Later"),
            12 if x != z => unary("UniformFill"),
            13 => format!(r#"type: "Spin" input: "{x}" arg {{ name: "ns" i: {} }}"#, random.random_range(0..30_000)),
            14 if depth < 2 => {
                let [then, otherwise] = [(); 2].map(|()| {
                    let count = random.random_range(0..4);
                    random_ops(random, count, gpus, depth + 1)
                });
                let condition = ["yes", "no"].choose(random).unwrap();
                format!(
                    r#"type: "If" input: "{condition}" arg {{ name: "then_net" n {{ {then} }} }} arg {{ name: "else_net" n {{ {otherwise} }} }}"#
                )
            }
            _ => unary("Relu"),
        };
        if random.random_bool(0.1) {
            write!(op, r#" control_input: "{control}""#).unwrap();
        }
        match random.random_range(0..=gpus).checked_sub(1) {
            Some(index) => write!(op, " device_option {{ device_type: 1 device_id: {index} }}").unwrap(),
            None => op += " device_option { device_type: 0 }",
        }
        writeln!(text, "op {{ {op} }}").unwrap();
    }
    text
}

/// A random net, and the state that running it in order has led to.
struct Model {
    random: Pcg64Mcg,
    text: String,
    len: usize,
    state: Blobs,
    registry: Registry,
    runs: u64,
}

fn bits(value: &Value) -> Vec<u32> {
    value.as_tensor().unwrap().as_slice::<f32>().unwrap().iter().map(|value| value.to_bits()).collect()
}

impl Model {
    fn new(seed: u64, most_ops: usize, gpus: u32) -> Model {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let count = random.random_range(1..=most_ops);
        // Small tensors stay in their slots, and large ones are counted, freed and updated in place.
        let (text, len) = (random_ops(&mut random, count, gpus, 0), *[3, 300].choose(&mut random).unwrap());
        let mut registry = Registry::builtin();
        registry.add("Later", Schema::new(1..=1, 1..=1).in_place_any(), |_| Ok(Later));
        let mut model = Model { random, text, len, state: Blobs::new(), registry, runs: 0 };
        model.state = model.draw(&["s", "t", "u", "factor"]);
        model
            .state
            .extend([("yes", true), ("no", false)].map(|(name, holds)| (name.into(), Tensor::scalar(holds).into())));
        model
    }

    fn draw(&mut self, names: &[&str]) -> Blobs {
        let mut tensor =
            || Tensor::from((0..self.len).map(|_| self.random.random_range(-1.0..1.0f32)).collect::<Vec<_>>());
        names.iter().map(|&name| (name.into(), tensor().into())).collect()
    }

    fn load(&mut self, engine: &Engine) -> ringmail::Load {
        let declared = NAMES.map(|name| format!("external_input: '{name}'\n")).concat();
        let mut g = text(&(declared + &self.text));
        let mut names: Vec<_> = self.state.keys().collect();
        names.sort_unstable();
        names.into_iter().for_each(|name| _ = g.state(name, self.state[name].clone()));
        let net_type = if self.random.random_bool(0.15) { NetType::Simple } else { NetType::Parallel };
        let load =
            engine.load(g).inputs(INPUTS).outputs(["a", "b", "s"]).net_type(net_type).rename(self.random.random());
        load.max_parallel_ops(self.random.random_range(1..12))
    }

    fn start<'n>(&mut self, net: &'n Net) -> (ringmail::Run<'n>, Blobs) {
        let inputs = self.draw(&INPUTS);
        self.runs += 1;
        // A copy, so that the run is free to update its input in place.
        let own = |name: &str| Tensor::from(inputs[name].as_tensor().unwrap().as_slice::<f32>().unwrap().to_vec());
        (INPUTS.iter().fold(net.run(), |run, name| run.input(name, own(name))), inputs)
    }

    /// Runs the interpreter as the last run started, and compares its outputs.
    fn follow(&mut self, engine: &Engine, inputs: Blobs, outputs: &Outputs) {
        let net = ringmail_graph::import::read_net(self.text.as_bytes()).unwrap();
        self.state.extend(inputs);
        let wait = |later| engine.block_on(later);
        let interpreter = Interpreter::new(&self.registry, &wait);
        interpreter.run(&net, &mut self.state, mix_seed(engine.seed(), self.runs - 1)).unwrap();
        for (name, value) in outputs.iter() {
            assert!(
                bits(value) == bits(&self.state[name]),
                "`{name}` differs with seed {}:\n{}",
                engine.seed(),
                self.text
            );
        }
    }

    fn check_state(&self, net: &Net, may_be_lost: bool) {
        for name in STATE {
            match net.workspace().value(name) {
                Ok(value) => {
                    assert!(bits(&value) == bits(&self.state[name]), "the state `{name}` differs:\n{}", self.text)
                }
                Err(error) => assert!(may_be_lost && error.kind() == ErrorKind::DeviceLost, "{error}"),
            }
        }
    }
}

fn check_in_real_time(builder: EngineBuilder, seeds: std::ops::Range<u64>, gpus: u32) {
    let engine = with_later(builder).simulate_gpus(gpus as usize).seed(seeds.start).build().unwrap();
    for seed in seeds {
        let mut model = Model::new(seed, 60, gpus);
        // With the state as inputs of its own the net writes none, and a blocking caller joins in.
        let is_stateless = seed % 2 == 1;
        let load = model.load(&engine);
        let net = if is_stateless { load.inputs(STATE) } else { load }.wait().unwrap();
        for round in 0..4 {
            let (mut run, inputs) = model.start(&net);
            if is_stateless {
                run = STATE.iter().fold(run, |run, &name| run.input(name, model.state[name].clone()));
            }
            let outputs = if round % 2 == 0 { engine.block_on(run.deadline(PATIENCE)) } else { run.wait() };
            model.follow(&engine, inputs, &outputs.unwrap());
        }
        if !is_stateless {
            model.check_state(&net, false);
        }
    }
}

#[test]
fn random_programs_equal_the_interpreter_on_1_to_8_workers() {
    for workers in 1..=8 {
        check_in_real_time(Engine::builder().workers(workers), workers as u64 * 100..workers as u64 * 100 + 25, 0);
    }
}

#[test]
fn random_programs_equal_the_interpreter_on_simulated_gpus_in_real_time() {
    check_in_real_time(Engine::builder().workers(2), 0..20, 3);
}

#[test]
fn replayed_programs_equal_the_interpreter() {
    let saved_launches = std::sync::atomic::AtomicU64::new(0);
    let scenario = async |engine: Engine| -> ScenarioResult {
        let mut model = Model::new(engine.seed(), 40, 1);
        if engine.seed().is_multiple_of(2) {
            model.text = model.text.replace("device_type: 0", "device_type: 1");
        }
        let net = model.load(&engine).await?;
        for round in 0..7 {
            if round == 3 {
                let factor = model.draw(&["factor"]);
                net.workspace().swap().set("factor", factor["factor"].clone()).await?;
                model.state.extend(factor);
            }
            let (run, inputs) = model.start(&net);
            model.follow(&engine, inputs, &run.await?);
        }
        model.check_state(&net, false);
        let calls = engine.devices()[1].calls();
        saved_launches.fetch_add(calls.kernels.saturating_sub(calls.launches), std::sync::atomic::Ordering::Relaxed);
        Ok(())
    };
    let sim = Sim::gpus(1).compare(false).engine(|engine| with_later(engine).sanity_check(SanityCheck::Off));
    sim.explore(scenario).unwrap();
    assert!(saved_launches.into_inner() > 500);
}

fn random_fault(random: &mut Pcg64Mcg) -> (Fault, bool) {
    let device = gpu(random.random_range(0..3));
    let (fault, loses_device) = match random.random_range(0..8) {
        0 => (Fault::fail_launch(device), false),
        1 | 2 => (Fault::fail_at_fence(device), false),
        3 => (Fault::out_of_memory(device), false),
        4 | 5 => (Fault::delay(device, Duration::from_micros(random.random_range(0..2000))), false),
        6 => (Fault::hang(device), true),
        _ => (Fault::lose(device), true),
    };
    let fault = match random.random_range(0..4) {
        0 => fault.in_copies(),
        1 => fault,
        _ => fault.at_op(random.random_range(0..12)),
    };
    (fault.at_run(random.random_range(0..4)).optional(), loses_device)
}

/// `RINGMAIL_HISTORIES=10000` runs the full set.
#[test]
fn histories_with_faults_end_in_the_sequential_answer_or_one_clear_error() {
    let count = std::env::var("RINGMAIL_HISTORIES").map_or(300, |count| count.parse().unwrap());
    let seeds =
        std::env::var("RINGMAIL_SEED").map_or(0..count, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap());
    let endings = std::sync::Mutex::new(std::collections::HashMap::<Option<ErrorKind>, u64>::new());
    for seed in seeds.clone() {
        let mut random = Pcg64Mcg::seed_from_u64(!seed);
        let faults: Vec<_> = (0..random.random_range(0..4)).map(|_| random_fault(&mut random)).collect();
        let mut profile = GpuProfile::default();
        (profile.concurrent_kernels, profile.memory_mb) =
            (random.random_range(1..4), *[0.01, 100.0, 100.0].choose(&mut random).unwrap());
        let (workers, mirrored) = (random.random_range(1..5), random.random_bool(0.5));
        let may_be_lost = !mirrored && faults.iter().any(|(_, loses_device)| *loses_device);

        let scenario = async |engine: Engine| -> ScenarioResult {
            let mut model = Model::new(seed, 30, 3);
            let net = model.load(&engine).mirror_state(mirrored).await?;
            for round in 0..5 {
                let limit =
                    if round == 4 { Duration::from_micros(model.random.random_range(1..300)) } else { Duration::MAX };
                let (run, inputs) = model.start(&net);
                // A deadline stands in for a hang: virtual time would jump to it at once.
                let ending = run.deadline(limit.min(Duration::from_secs(3600))).await;
                *endings.lock().unwrap().entry(ending.as_ref().err().map(ringmail::Error::kind)).or_default() += 1;
                match ending {
                    Ok(outputs) => model.follow(&engine, inputs, &outputs),
                    Err(error) if error.kind() == ErrorKind::Deadline => assert_eq!(round, 4, "a hang"),
                    Err(error) => {
                        let causes = ["an injected fault", "stalled for", "out of memory"];
                        assert!(causes.iter().any(|cause| error.to_string().contains(cause)), "{error}");
                        assert!(error.to_string().contains(&error.device().unwrap().to_string()), "{error}");
                        // A run that cannot even read its state is never numbered.
                        model.runs -= u64::from(error.to_string().starts_with("cannot read the workspace"));
                    }
                }
                model.check_state(&net, may_be_lost);
            }
            Ok(())
        };
        // Only runs that are not checked are replayed.
        let check = if seed % 2 == 0 { SanityCheck::Always } else { SanityCheck::Off };
        let sim = Sim::gpus(3)
            .seeds([seed])
            .compare(false)
            .engine(|engine| with_later(engine).workers(workers).gpu_profile(profile).sanity_check(check));
        faults.into_iter().fold(sim, |sim, (fault, _)| sim.fault(fault)).explore(scenario).unwrap();
    }
    let endings = endings.into_inner().unwrap();
    println!("{endings:?}");
    assert!(seeds.count() < 100 || endings.len() == 5, "some endings never came up: {endings:?}");
}
