//! Random graphs of `Sleep` ops, against the lower bound, against one device, and against the prediction.
//!
//! `RINGMAIL_GRAPHS` sets how many graphs of each shape are tried. `--nocapture` shows the figures.

use std::collections::BTreeSet;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::GpuProfile;
use ringmail::{Device, Engine, Graph, NetType};

use crate::{assert_close, devices, predicted, simulation, time};

const SHAPES: [&str; 6] = ["sparse", "dense", "layered", "banded", "narrow", "tree"];

struct Case {
    /// Each op's milliseconds and parents.
    ops: Vec<(i64, Vec<usize>)>,
    workers: usize,
    gpus: usize,
    seed: u64,
}

impl Case {
    fn new(shape: &str, seed: u64) -> Case {
        let random = &mut Pcg64Mcg::seed_from_u64(seed);
        let (width, mix) = (random.random_range(10..60), random.random_range(0..3));
        let density = random.random_range(0.01..0.06);
        let op = |index: usize| {
            let ms = match mix {
                0 => random.random_range(1..=20),
                1 => *[1, 2, 5, 10, 20, 50].choose(random).unwrap(),
                _ if random.random_bool(0.1) => random.random_range(30..100),
                _ => random.random_range(1..=10),
            };
            let (layer, near) = (index / width * width, index.saturating_sub(width)..index);
            let (counts, among) = match shape {
                "dense" => return (ms, (0..index).filter(|_| random.random_bool(density)).collect()),
                "sparse" => (0..=3, 0..index),
                "layered" => (1..=3, layer.saturating_sub(width)..layer),
                "banded" => (0..=3, near),
                "narrow" => (1..=3, near),
                _ => (1..=1, 0..index),
            };
            let count = if among.is_empty() { 0 } else { random.random_range(counts) };
            (ms, (0..count).map(|_| random.random_range(among.clone())).collect())
        };
        let ops = (0..200 + seed as usize * 37 % 200).map(op).collect();
        Case { ops, workers: *[1, 2, 4].choose(random).unwrap(), gpus: random.random_range(2..=8), seed }
    }

    fn graph(&self) -> Graph {
        let mut g = Graph::new();
        for (index, (ms, parents)) in self.ops.iter().enumerate() {
            let inputs = parents.iter().map(|parent| format!("b{parent}"));
            g.op("Sleep").arg("ms", *ms).inputs(inputs).output(format!("b{index}"));
        }
        g
    }

    fn engine(&self, profile: GpuProfile) -> Engine {
        simulation(self.workers, self.gpus).seed(self.seed).gpu_profile(profile).build().unwrap()
    }

    /// For each op, the longest path before its start, and the longest after its end.
    fn heads_and_tails(&self) -> (Vec<i64>, Vec<i64>) {
        let (mut heads, mut tails) = (Vec::<i64>::new(), vec![0; self.ops.len()]);
        for (_, parents) in &self.ops {
            heads.push(parents.iter().map(|&parent| heads[parent] + self.ops[parent].0).max().unwrap_or(0));
        }
        for (index, (ms, parents)) in self.ops.iter().enumerate().rev() {
            parents.iter().for_each(|&parent| tails[parent] = tails[parent].max(tails[index] + ms));
        }
        (heads, tails)
    }

    /// The larger of the critical path and the work for each worker and GPU.
    fn lower_bound(&self) -> f64 {
        let path = self.heads_and_tails().0.iter().zip(&self.ops).map(|(head, (ms, _))| head + ms).max().unwrap();
        let work: i64 = self.ops.iter().map(|(ms, _)| ms).sum();
        (path as f64).max(work as f64 / (self.workers + self.gpus) as f64)
    }

    /// A tighter bound: the work that can be done neither in a first stretch nor in a last one must fit between them.
    fn tight_bound(&self) -> f64 {
        let (heads, tails) = self.heads_and_tails();
        let between = |first: i64, last: i64| {
            let ops = self.ops.iter().zip(heads.iter().zip(&tails));
            let left = ops.map(|((ms, _), (head, tail))| (ms - (first - head).max(0) - (last - tail).max(0)).max(0));
            let work = left.sum::<i64>() as f64;
            if work > 0.0 { (first + last) as f64 + work / (self.workers + self.gpus) as f64 } else { 0.0 }
        };
        let distinct = |times: &[i64]| times.iter().copied().collect::<BTreeSet<_>>();
        let (firsts, lasts) = (distinct(&heads), distinct(&tails));
        let pairs = firsts.iter().flat_map(|&first| lasts.iter().map(move |&last| (first, last)));
        pairs.map(|(first, last)| between(first, last)).fold(self.lower_bound(), f64::max)
    }
}

fn cases(shape: &str) -> impl Iterator<Item = Case> {
    let count: u64 = std::env::var("RINGMAIL_GRAPHS").map_or(2, |text| text.parse().expect("a number of graphs"));
    let first = 1000 * SHAPES.iter().position(|&other| other == shape).unwrap() as u64;
    (first..first + count).map(move |seed| Case::new(shape, seed))
}

/// The predicted time and the simulated one.
fn place_and_run(engine: &Engine, case: &Case) -> (f64, f64) {
    let net = engine.load(case.graph()).place_auto().wait().unwrap();
    (predicted(&net.plan()), time(engine, net.run()))
}

fn summary(mut figures: Vec<f64>) -> String {
    figures.sort_by(f64::total_cmp);
    let at = |share: usize| figures.get(figures.len().saturating_sub(1) * share / 100).copied().unwrap_or(f64::NAN);
    format!("median {:.4}, 95th percentile {:.4}, worst {:.4} of {}", at(50), at(95), at(100), figures.len())
}

#[test]
fn a_run_ends_near_the_lower_bound_and_as_predicted() {
    for shape in SHAPES {
        let (mut ratios, mut beyond, mut errors) = (Vec::new(), Vec::new(), Vec::new());
        for case in cases(shape) {
            let engine = case.engine(GpuProfile::default());
            let (predicted, taken) = place_and_run(&engine, &case);
            assert_close(predicted, taken);
            if taken > 1.1 * case.lower_bound() {
                // Only where no schedule can do it, as when a tree starts with one op.
                assert!(case.tight_bound() > 1.1 * case.lower_bound(), "{shape} {}: {taken} ms", case.seed);
                let ratio = taken / case.tight_bound();
                assert!(ratio <= 1.02, "{shape} {}: {taken} ms is {ratio} times the tight bound", case.seed);
                let [taken, best] = [taken, case.tight_bound()].map(|time| time / case.lower_bound());
                println!("{shape} {}: {taken:.3} times the lower bound, and no schedule is under {best:.3}", case.seed);
                beyond.push(ratio);
            }
            ratios.push(taken / case.lower_bound());
            errors.push((predicted / taken - 1.0).abs());
        }
        println!("{shape}: over the lower bound: {}", summary(ratios));
        println!("{shape}: those above 1.1, over the tight bound: {}", summary(beyond));
        println!("{shape}: error of the prediction: {}", summary(errors));
    }
}

#[test]
fn a_net_that_starts_narrow_fills_the_devices_as_early_as_it_can() {
    for seed in [4043, 4068, 4089] {
        let case = Case::new("narrow", seed);
        let taken = place_and_run(&case.engine(GpuProfile::default()), &case).1;
        assert!(taken <= 1.1 * case.lower_bound(), "seed {seed}: {taken} ms");
    }
}

#[test]
fn with_slow_links_one_device_is_never_better() {
    let (mut ratios, mut errors) = (Vec::new(), Vec::new());
    for (case, number) in SHAPES.into_iter().flat_map(cases).zip(0..) {
        let mut profile = GpuProfile::default();
        profile.link_latency_us = [1e3, 5e3, 2e4, 1e5, 1e7][number % 5];
        profile.concurrent_kernels = [1, 1, 3][number % 3];
        let engine = case.engine(profile.clone());
        let (predicted, taken) = place_and_run(&engine, &case);
        // Each gets a new engine, so that the seed breaks ties in the same way.
        let on = |device| {
            let engine = case.engine(profile.clone());
            time(&engine, engine.load(case.graph()).place(device).wait().unwrap().run())
        };
        let best = on(Device::CPU).min(on(Device::gpu(0)));
        assert!(taken <= best, "seed {}: took {taken} ms, and one device {best} ms", case.seed);
        assert_close(predicted, taken);
        ratios.push(taken / best);
        errors.push((predicted / taken - 1.0).abs());
    }
    println!("slow links: over the best device: {}", summary(ratios));
    println!("slow links: error of the prediction: {}", summary(errors));
}

#[test]
fn gpus_that_run_several_kernels_are_predicted_too() {
    let (case, mut profile) = (Case { gpus: 2, ..Case::new("layered", 7) }, GpuProfile::default());
    profile.concurrent_kernels = 4;
    let engine = case.engine(profile);
    let (predicted, taken) = place_and_run(&engine, &case);
    assert_close(predicted, taken);
    assert!(taken <= 1.1 * Case { gpus: 8, ..case }.tight_bound());
}

#[test]
fn a_net_in_order_stays_on_one_device() {
    let case = Case::new("sparse", 3);
    let engine = case.engine(GpuProfile::default());
    for net_type in [NetType::Simple, NetType::AsyncSimple] {
        let net = engine.load(case.graph()).net_type(net_type).place_auto().wait().unwrap();
        assert_eq!(devices(&net.plan()), [Device::CPU].into());
        assert_close(predicted(&net.plan()), time(&engine, net.run()));
    }
}

#[test]
fn named_devices_are_kept_and_the_rest_goes_around_them() {
    let mut g = Graph::new();
    for name in ["a", "b"] {
        g.op("Sleep").arg("ms", 10).on(Device::gpu(1)).output(name);
    }
    g.op("Sleep").arg("ms", 20).on(Device::CPU).output("c");
    g.op("Sleep").arg("ms", 20).output("d");
    let engine = simulation(1, 2).build().unwrap();
    let net = engine.load(g).place_auto().wait().unwrap();
    let placed: Vec<_> = net.plan().ops().map(|op| op.device()).collect();
    assert_eq!(placed, [Device::gpu(1), Device::gpu(1), Device::CPU, Device::gpu(0)]);
    assert_eq!(net.plan().ops().next().unwrap().reason(), "the op names it");
    assert_close(20.0, time(&engine, net.run()));
}

#[test]
fn a_net_with_no_ops_takes_no_time() {
    let plan = simulation(1, 2).build().unwrap().load(Graph::new()).place_auto().plan().unwrap();
    assert_eq!(predicted(&plan), 0.0);
}
