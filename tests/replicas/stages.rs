//! Placement for throughput.

use futures_util::future::try_join_all;
use ringmail::testing::GpuProfile;
use ringmail::{Device, Engine, Graph, Net, Tensor};

use crate::support::*;

const WIDTH: usize = 64;

/// Layers that each have 16 KiB of weights, and take these many milliseconds.
fn layers(gpus: usize, memory_kib: f64, times: &[u64]) -> (Engine, Net) {
    let mut profile = GpuProfile::default();
    profile.memory_mb = memory_kib / 1024.0;
    let (mut builder, mut g) = (simulation(gpus).workers(1).gpu_profile(profile), Graph::new());
    let mut x = g.input::<Tensor>("x");
    for (layer, &time) in times.iter().enumerate() {
        let w = g.state(format!("w{layer}"), Tensor::new([WIDTH; 2], vec![1.0 / WIDTH as f32; WIDTH * WIDTH]).unwrap());
        x = g.op("MatMul").inputs([x, w]).name(format!("layer{layer}")).output(format!("y{layer}"));
        builder = builder.op_cost(format!("layer{layer}"), ms(time));
    }
    let engine = builder.build().unwrap();
    let net = engine.load(g).place_for_throughput().example_input("x", row()).wait().unwrap();
    (engine, net)
}

fn row() -> Tensor {
    Tensor::new([1, WIDTH], vec![3.0f32; WIDTH]).unwrap()
}

fn rate(engine: &Engine, net: &Net) -> f64 {
    let (start, run) = (engine.now(), |_| net.run().input("x", row()).into_future());
    let answers = engine.block_on(try_join_all((0..200).map(run))).unwrap();
    assert!(answers.iter().flat_map(|outputs| outputs.iter()).all(|(_, y)| y.as_tensor() == Some(&row())));
    200.0 / (engine.now() - start).as_secs_f64()
}

fn devices(net: &Net) -> Vec<Device> {
    net.plan().ops().map(|op| op.device()).collect()
}

#[test]
fn a_net_that_fits_no_gpu_is_cut_into_balanced_stages_through_which_runs_overlap() {
    let (engine, net) = layers(4, 90.0, &[6, 1, 1, 1, 3, 3, 3, 2, 2, 1, 1]);
    assert_eq!(devices(&net), [0, 1, 1, 1, 1, 2, 2, 3, 3, 3, 3].map(gpu));
    let (ideal, predicted, rate) = (4000.0 / 24.0, net.plan().predicted_runs_per_s().unwrap(), rate(&engine, &net));
    println!("{rate:.1} runs a second, of {ideal:.1}; {predicted:.1} were predicted");
    assert!(rate >= 0.9 * ideal && (predicted / rate - 1.0).abs() < 0.1, "{rate} and {predicted}");
    let memory: Vec<_> = net.plan().predicted_memory().map(|(_, bytes)| bytes >> 14).collect();
    assert_eq!(memory, [1, 4, 2, 4]);
}

#[test]
fn memory_comes_before_balance() {
    let (engine, net) = layers(2, 60.0, &[5, 1, 1, 1, 1, 1]);
    assert_eq!(devices(&net), [0, 0, 0, 1, 1, 1].map(gpu));
    assert!(rate(&engine, &net) > 0.9 * 1000.0 / 7.0);

    let (engine, net) = layers(2, 40.0, &[1; 6]);
    assert!(devices(&net).contains(&Device::CPU) && rate(&engine, &net) > 0.0);
}

#[test]
fn any_times_get_the_best_cuts() {
    use rand::{RngExt, SeedableRng};
    for seed in 0..10 {
        let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(seed);
        let times: Vec<u64> = (0..random.random_range(2..9)).map(|_| random.random_range(1..20)).collect();
        let cuts = (0..=times.len()).flat_map(|one| (one..=times.len()).map(move |other| (one, other)));
        let slowest =
            |(one, other)| [&times[..one], &times[one..other], &times[other..]].map(|it| it.iter().sum::<u64>());
        let best = cuts.filter_map(|cut| slowest(cut).into_iter().max()).min().unwrap();
        let predicted = layers(3, 1000.0, &times).1.plan().predicted_runs_per_s().unwrap();
        assert!(predicted * best as f64 > 990.0, "{times:?}: {predicted}");
    }
}

#[test]
fn weights_that_are_packed_together_count_towards_the_memory() {
    let (engine, mut g) = (simulation(2).op_cost("MatMul", ms(1)).workers(1).build().unwrap(), Graph::new());
    let mut x = g.input::<Tensor>("x");
    for layer in 0..2 {
        let products = ["q", "k", "v"].map(|name| {
            let w = g.state(format!("w{name}{layer}"), Tensor::new([WIDTH; 2], vec![0.0f32; WIDTH * WIDTH]).unwrap());
            g.op("MatMul").inputs([x, w]).output(format!("{name}{layer}"))
        });
        x = g.op("Sum").inputs(products).output(format!("y{layer}"));
    }
    let plan = engine.load(g).place_for_throughput().example_input("x", row()).plan().unwrap();
    assert_eq!(plan.predicted_memory().map(|(_, bytes)| bytes >> 14).collect::<Vec<_>>(), [3, 3]);
}
