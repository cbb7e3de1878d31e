//! Collectives that are spread over their GPUs.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{GpuProfile, Sim};
use ringmail::{Device, Engine, ErrorKind, Graph, Load, Tensor};

use crate::support::*;

const OPS: [&str; 4] = ["NCCLAllreduce", "NCCLReduceScatter", "NCCLAllGather", "NCCLBroadcast"];

/// Each rank's input `x` passes through its device, the collective, and its device again, to come out as `y`.
fn collective(op_type: &str, devices: &[Device]) -> Graph {
    let (mut g, ranks) = (Graph::new(), || 0..devices.len());
    ranks().for_each(|rank| _ = g.op("Copy").input(format!("x{rank}")).on(devices[rank]).output(format!("g{rank}")));
    let op = g.op(op_type).inputs(ranks().map(|rank| format!("g{rank}"))).on(devices[0]);
    let op = if op_type == "NCCLBroadcast" { op.arg("root", 1) } else { op };
    ranks().fold(op, |op, rank| op.writes(format!("g{rank}"))).add();
    ranks().for_each(|rank| _ = g.op("Copy").input(format!("g{rank}")).on(devices[rank]).output(format!("y{rank}")));
    g
}

async fn run(load: Load, inputs: &[Tensor]) -> ringmail::Result<Vec<Tensor>> {
    let net = load.await?;
    let run = inputs.iter().enumerate().fold(net.run(), |run, (rank, x)| run.input(&format!("x{rank}"), x.clone()));
    let outputs = run.await?;
    (0..inputs.len()).map(|rank| outputs.tensor(&format!("y{rank}")).cloned()).collect()
}

#[test]
fn each_gives_the_bits_of_the_op_on_one_device_for_any_sizes() {
    let scenario = async |engine: Engine| {
        let mut random = Pcg64Mcg::seed_from_u64(engine.seed());
        let (op_type, ranks) = (OPS[engine.seed() as usize % 4], random.random_range(3..6));
        let devices: Vec<_> = (0..ranks).map(|rank| gpu(rank as u32 % 4)).collect();
        let rows = if op_type == "NCCLReduceScatter" { ranks } else { random.random_range(1..4) };
        let shape = [rows, [0, 1, 3, 37][engine.seed() as usize / 4 % 4]];
        // Numbers of very different sizes, whose sum depends on its order.
        let mut number = |_| random.random_range(-1.0..1.0f32) * 10f32.powi(random.random_range(0..8));
        let inputs = (0..ranks).map(|_| Tensor::new(shape, (0..shape[0] * shape[1]).map(&mut number).collect()));
        let inputs: Vec<_> = inputs.collect::<Result<_, _>>()?;

        let spread = || engine.load(collective(op_type, &devices));
        assert!(spread().plan()?.ops().any(|op| op.reason().contains("spread over")));
        let expected = run(engine.load(collective(op_type, &vec![Device::CPU; ranks])), &inputs).await?;
        assert_eq!(run(spread(), &inputs).await?, expected, "{op_type} of {shape:?}");
        Ok(())
    };
    Sim::gpus(4).seeds(0..32).explore(scenario).unwrap();
}

#[test]
fn inputs_that_do_not_fit_are_refused_as_on_one_device() {
    let engine = simulation(3).build().unwrap();
    let shaped = |shape: [usize; 2]| Tensor::new(shape, vec![1.0f32; shape[0] * shape[1]]).unwrap();
    for (op_type, last) in [(0, [2, 3]), (0, [3, 3]), (1, [2, 3]), (2, [2, 3])].map(|(op, last)| (OPS[op], last)) {
        for devices in [[0, 1, 2].map(gpu), [Device::CPU; 3]] {
            let (load, inputs) = (engine.load(collective(op_type, &devices)), [[3, 2], [3, 2], last].map(shaped));
            let error = engine.block_on(run(load, &inputs)).unwrap_err();
            assert_eq!((error.kind(), error.op()), (ErrorKind::Op, Some(3)), "{error}");
        }
    }
}

/// The milliseconds that eight GPUs take for an all-reduce of 256 MiB that are already there, beside these further ops.
///
/// The tensors are 1,024 times smaller, and the GPUs' memory and links as many times slower, which gives the same times.
fn all_reduce_time(beside: impl Fn(&mut Graph, Device)) -> f64 {
    let mut profile = GpuProfile::default();
    (profile.peer_link_gb_per_s, profile.memory_gb_per_s) = (50.0 / 1024.0, 500.0 / 1024.0);
    let engine = simulation(8).gpu_profile(profile).build().unwrap();
    let (mut g, names) = (Graph::new(), Vec::from_iter((0..8).map(|rank| format!("g{rank}"))));
    for (name, rank) in names.iter().zip(0..) {
        let gradient = g.state(name, floats(&[1.0; 1 << 16]));
        g.op("StopGradient").input(gradient).on(gpu(rank)).output(gradient);
    }
    names.iter().fold(g.op("NCCLAllreduce").inputs(&names).on(gpu(0)), |op, name| op.writes(name)).add();
    (0..8).for_each(|rank| beside(&mut g, gpu(rank)));
    let net = engine.load(g).outputs([""; 0]).wait().unwrap();
    let time = [(); 2].map(|()| time_run(&engine, &net))[1];
    assert_eq!(net.workspace().tensor("g5").unwrap(), floats(&[64.0; 1 << 16]));
    time
}

#[test]
fn an_all_reduce_is_near_the_bound_of_its_links_and_overlaps_with_other_ops() {
    // Each GPU must receive an eighth of the tensor fourteen times, over a link of 50 GB/s and 5 microseconds.
    let (bound, alone) = (14.0 * (f64::from(32 << 20) / 50e6 + 0.005), all_reduce_time(|_, _| {}));
    let with_work = all_reduce_time(|g, device| (0..12).for_each(|_| g.op("Spin").arg("ns", 500_000).on(device).add()));
    println!("{alone:.3} ms, {:.3} times the bound; {with_work:.3} ms with 6 ms of other work", alone / bound);
    assert!(alone >= bound && alone <= 1.15 * bound && with_work < alone + 4.0);
}

#[test]
fn a_small_one_stays_on_its_gpu() {
    let (engine, mut g) = (simulation(2).build().unwrap(), Graph::new());
    let w = g.state("w", floats(&[1.0; 100]));
    let parts = [0, 1].map(|rank| g.op("Relu").input(w).on(gpu(rank)).output(format!("g{rank}")));
    g.op("NCCLAllreduce").inputs(parts).on(gpu(1)).outputs(parts);
    assert_eq!(engine.load(g).wait().unwrap().plan().ops().last().unwrap().reason(), "the op names it");
}
