//! Nets of real ops: their answers, their memory, and what is known of their costs.

use std::time::Duration;

use ringmail::{
    Device, Engine, ErrorKind, Graph, Load, Op, OpContext, OpResult, Schema, Settings, ShapeContext, Tensor,
};

use crate::cases::check_all;
use crate::{assert_close, devices, predicted, simulation, time};

pub fn filled(shape: &[usize], value: f32) -> Tensor {
    Tensor::new(shape, vec![value; shape.iter().product()]).unwrap()
}

/// A chain of square `FC` layers from `x` to `y`, which keep an input of ones as it is.
pub fn layers(count: usize, size: usize, device: Option<Device>) -> Graph {
    let mut g = Graph::new();
    let (weights, mut x) = (filled(&[size, size], 1.0 / size as f32), g.input::<Tensor>("x"));
    let bias = g.state("b", filled(&[size], 0.0));
    for layer in 0..count {
        let w = g.state(format!("w{layer}"), weights.clone());
        let op = g.op("FC").inputs([x, w, bias]);
        x = device.into_iter().fold(op, |op, device| op.on(device)).output(format!("h{layer}"));
    }
    g.output("y", x);
    g
}

fn cramped() -> Engine {
    let settings = Settings::open(concat!(env!("CARGO_MANIFEST_DIR"), "/configs/sim-cramped.toml")).unwrap();
    Engine::builder().settings(settings).workers(1).seed(1).build().unwrap()
}

#[test]
fn recorded_nets_give_their_answers_when_spread() {
    // Ops that all take long are worth spreading, whatever they are.
    let names = Engine::builder().build().unwrap().op_types();
    let slow = names.iter().fold(simulation(1, 3), |builder, op| builder.op_cost(op.name(), Duration::from_millis(1)));
    let (engines, spread) = ([slow, simulation(2, 2)].map(|builder| builder.build().unwrap()), std::cell::Cell::new(0));
    check_all("caffe2", |case| {
        let place = |load: Load| {
            case.inputs.iter().fold(load.place_auto(), |load, (name, tensor)| load.example_input(name, tensor.clone()))
        };
        let plan = place(engines[0].load(Graph::open(&case.net).unwrap())).plan();
        spread.set(spread.get() + usize::from(plan.is_ok_and(|plan| devices(&plan).len() > 1)));
        let engines = if case.name.starts_with("op-") { &engines[..1] } else { &engines[..] };
        engines.iter().try_for_each(|engine| case.check(engine, place))
    });
    assert!(spread.get() >= 20, "only {} nets were spread", spread.get());
}

#[test]
fn a_large_product_goes_to_a_gpu_and_a_small_one_stays() {
    let engine = simulation(2, 2).build().unwrap();
    let placed = |size, x: &Tensor| engine.load(layers(3, size, None)).place_auto().example_input("x", x.clone());
    assert_eq!(devices(&placed(4, &filled(&[1, 4], 1.0)).plan().unwrap()), [Device::CPU].into());

    let x = filled(&[32, 256], 1.0);
    assert_eq!(devices(&placed(256, &x).plan().unwrap()), [Device::gpu(0)].into());
    let slow = "[simulation]\ncpu_gflops = 0.1\n[simulation.gpu]\ngflops = 1.0".parse().unwrap();
    let engine = Engine::builder().settings(slow).simulate_gpus(1).virtual_time(true).seed(1).build().unwrap();
    let net = engine.load(layers(3, 256, None)).place_auto().example_input("x", x.clone()).wait().unwrap();
    net.run().input("x", x.clone()).wait().unwrap();
    assert_close(predicted(&net.plan()), time(&engine, net.run().input("x", x)));
}

#[test]
fn a_model_too_large_for_one_gpu_is_split() {
    // 384 MiB of weights, and two GPUs of 256 MiB.
    let (engine, x) = (cramped(), filled(&[1, 4096], 1.0));
    let plan = engine.load(layers(6, 4096, None)).place_auto().example_input("x", x).plan().unwrap();
    let placed: Vec<_> = plan.ops().map(|op| op.device()).collect();
    assert_eq!(placed[..6], [0, 0, 0, 1, 1, 1].map(Device::gpu));
    assert_eq!(plan.ops().nth(3).unwrap().reason(), "gpu:0 has no room for it");
    assert!(plan.notes().any(|note| note.contains("on gpu:0, too little memory")));
}

#[test]
fn a_split_model_runs_where_one_gpu_fails_and_the_cpu_takes_the_rest() {
    let small = "[simulation]\ncpu_memory_gb_per_s = 0.1\n[simulation.gpu]\nmemory_mb = 1.0".parse().unwrap();
    let engine = Engine::builder().settings(small).simulate_gpus(2).virtual_time(true).build().unwrap();
    let (graph, x) = (layers(7, 256, None), filled(&[1, 256], 1.0));
    let on_one = engine.load(graph.clone()).place(Device::gpu(0)).wait().unwrap().run().input("x", x.clone()).wait();
    assert_eq!(on_one.unwrap_err().kind(), ErrorKind::OutOfMemory);
    engine.block_on(engine.sleep(Duration::from_secs(1)));

    let net = engine.load(graph).place_auto().example_input("x", x.clone()).wait().unwrap();
    assert_eq!(net.plan().ops().filter(|op| op.device() == Device::CPU).count(), 1);
    for _ in 0..2 {
        assert_eq!(net.run().input("x", x.clone()).wait().unwrap().tensor("y").unwrap(), &x);
    }
}

#[test]
fn named_ops_that_cannot_fit_are_refused() {
    let error = cramped().load(layers(6, 4096, Some(Device::gpu(1)))).place_auto().plan().unwrap_err();
    assert_eq!((error.kind(), error.device()), (ErrorKind::OutOfMemory, Some(Device::gpu(1))));
    assert!(error.to_string().contains("it has 256.0 MiB"), "{error}");
}

/// It must not be run while a net is planned.
struct Lengthy;

impl Op for Lengthy {
    fn run(&self, _: &mut OpContext<'_>) -> OpResult {
        std::process::abort()
    }

    fn infer(&self, _: &mut ShapeContext<'_>) -> OpResult {
        Ok(())
    }

    fn expected_time(&self) -> Option<Duration> {
        Some(Duration::from_millis(50))
    }
}

#[test]
fn a_users_op_states_its_time_and_goes_only_where_it_has_a_kernel() {
    let plan = |schema: Schema| {
        let mut g = Graph::new();
        (0..3).for_each(|_| g.custom_op("Lengthy", schema.clone(), Lengthy).add());
        simulation(1, 2).build().unwrap().load(g).place_auto().plan().unwrap()
    };
    assert_close(predicted(&plan(Schema::new(0..=0, 0..=0).on_gpu())), 50.0);
    let on_cpu = plan(Schema::new(0..=0, 0..=0));
    assert_close(predicted(&on_cpu), 150.0);
    assert!(on_cpu.ops().all(|op| op.reason().contains("no GPU kernel")));
}
