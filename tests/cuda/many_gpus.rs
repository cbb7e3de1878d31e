//! Replicas and collectives on several CUDA GPUs.

use futures_util::future::try_join_all;
use ringmail::{Device, Engine, Graph, Health, Net, Tensor};

use crate::machine::{Machine, on_cpu, with_gpus};

/// Has a replica on each of four GPUs double many numbers at once, and checks the answers.
fn double_on_replicas() -> Net {
    let (engine, mut g) = (with_gpus(4).build().unwrap(), Graph::new());
    let two = g.state("two", Tensor::scalar(2.0f32));
    g.op("Mul").input("x").input(two).output("y");
    let net = engine.load(g).replicas(["gpus"]).wait().unwrap();
    let runs = (0..60).map(|x| net.run().input("x", Tensor::scalar(x as f32)).into_future());
    for (outputs, x) in engine.block_on(try_join_all(runs)).unwrap().iter().zip(0..) {
        assert_eq!(*outputs.tensor("y").unwrap(), Tensor::scalar(2.0 * x as f32));
    }
    net
}

#[test]
fn every_replica_takes_runs() {
    Machine::any().run(|| assert!(double_on_replicas().replicas().iter().all(|replica| replica.succeeded() > 0)));
}

#[test]
fn a_sticky_error_on_one_card_fails_no_request() {
    Machine::any().switch("DEVICES", 4).switch("FAULT_AT_LAUNCH", 10).run(|| {
        let net = double_on_replicas();
        let down = net.replicas().iter().filter(|replica| replica.why_down().is_some()).count();
        assert_eq!((net.health(), down), (Health::Degraded, 1));
    });
}

fn collectives(engine: &Engine, devices: [Device; 3]) -> Vec<Vec<Tensor>> {
    let mut g = Graph::new();
    for op_type in ["NCCLAllreduce", "NCCLReduceScatter", "NCCLAllGather", "NCCLBroadcast"] {
        let ranks = [0, 1, 2].map(|rank| {
            let part = g.op("Scale").input("x").arg("scale", [1e8, -0.7e8, 1.0][rank]).on(devices[rank]);
            part.output(format!("{op_type}{rank}"))
        });
        g.op(op_type).inputs(ranks).on(devices[0]).outputs(ranks);
    }
    let net = engine.load(g).wait().unwrap();
    // Later runs are replayed, and the last has fewer elements than chunks.
    let run = |len: usize| {
        let x = Tensor::new([3, len], (0..3 * len).map(|at| (at as f32).sin()).collect()).unwrap();
        net.run().input("x", x).wait().unwrap().iter().map(|(_, y)| y.as_tensor().unwrap().clone()).collect()
    };
    [37, 37, 37, 37, 1].map(run).into()
}

#[test]
fn collectives_give_the_bits_of_the_cpu() {
    Machine::any().run(|| {
        let got = collectives(&with_gpus(3).build().unwrap(), [0, 1, 2].map(Device::gpu));
        assert_eq!(got, collectives(&on_cpu(), [Device::CPU; 3]));
    });
}
