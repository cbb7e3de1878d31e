//! Placement over simulated hosts.

use std::collections::BTreeSet;

use ringmail::testing::Network;
use ringmail::{Engine, Graph, Plan, Tensor};

use crate::models::{filled, layers};
use crate::{assert_close, devices, predicted, time};

fn cluster(gpus: usize, settings: &str) -> Engine {
    let builder = Engine::builder().settings(settings.parse().unwrap()).workers(1).simulate_gpus(gpus);
    builder.virtual_time(true).seed(1).host("a", "simulated").host("b", "simulated").build().unwrap()
}

fn hosts(plan: &Plan) -> BTreeSet<Option<&'static str>> {
    devices(plan).into_iter().map(|device| device.host()).collect()
}

/// Six chains of 50 ms that one op starts and one joins.
fn chains() -> Graph {
    let mut g = Graph::new();
    let start = g.op("Sleep").arg("ms", 1).output("start");
    let mut chain = |chain| {
        (0..5).fold(start, |last, step| g.op("Sleep").arg("ms", 10).input(last).output(format!("{chain}.{step}")))
    };
    let ends: Vec<_> = (0..6).map(&mut chain).collect();
    g.op("Sleep").arg("ms", 1).inputs(ends).output("end");
    g
}

#[test]
fn work_spreads_over_hosts_unless_the_network_is_slow() {
    for (latency_us, host_count, ms) in [(50, 3, 52.0), (200_000, 1, 152.0)] {
        let engine = cluster(1, &format!("[cluster.link]\nlatency_us = {latency_us}.0"));
        let net = engine.load(chains()).place_auto().wait().unwrap();
        assert_eq!(hosts(&net.plan()).len(), host_count);
        let taken = time(&engine, net.run());
        assert_close(ms, taken);
        assert_close(predicted(&net.plan()), taken);
    }
}

#[test]
fn a_model_too_large_for_one_host_is_split_over_their_gpus() {
    let engine = cluster(1, "[simulation]\ncpu_memory_gb_per_s = 0.1\n[simulation.gpu]\nmemory_mb = 1.0");
    let x = filled(&[1, 256], 1.0);
    let net = engine.load(layers(9, 256, None)).place_auto().example_input("x", x.clone()).wait().unwrap();
    assert_eq!(hosts(&net.plan()).len(), 3);
    assert!(net.plan().ops().take(9).all(|op| op.device().gpu_index().is_some()));
    assert_eq!(net.run().input("x", x.clone()).wait().unwrap().tensor("y").unwrap(), &x);
}

#[test]
fn closures_and_their_values_stay_here() {
    let mut g = chains();
    let end = g.blob::<Tensor>("end");
    let length = g.map("length", end, |end| end.len());
    for name in ["x", "y", "z"] {
        g.op("Sleep").arg("ms", 50).input(length).output(name);
    }
    let net = cluster(0, "").load(g).place_auto().wait().unwrap();
    assert_eq!(hosts(&net.plan()).len(), 3);
    assert!(net.plan().ops().skip(32).all(|op| op.device().is_cpu()));
    net.run().wait().unwrap();
}

#[test]
fn a_host_that_is_down_is_left_out() {
    let engine = cluster(0, "");
    Network::of(&engine).kill("a");
    let net = engine.load(chains()).place_auto().wait().unwrap();
    assert_eq!(hosts(&net.plan()), [None, Some("b")].into());
    net.run().wait().unwrap();
}
