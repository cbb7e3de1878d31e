//! Aiming faults, and what the test kit says and keeps.

use ringmail::testing::{Fault, Sim};
use ringmail::trace::Trace;
use ringmail::{Engine, Graph, Tensor};

use crate::nets::*;
use crate::support::*;

/// Which of twenty runs fail, as crosses. One starts every 10 ms.
fn failures(seed: u64, fault: Fault, device: &str, graph: Graph) -> String {
    let engine = simulation(1).host("a", "simulated").seed(seed).fault(fault).build().unwrap();
    let net = engine.load(graph).place(device.parse().unwrap()).wait().unwrap();
    let run = |index: u64| {
        engine.block_on(engine.sleep(ms(10 * index + 5) - engine.now()));
        if engine.block_on(ask(&net, 1.0)).is_ok() { '.' } else { 'x' }
    };
    (0..20).map(run).collect::<String>().trim_end_matches('.').into()
}

#[test]
fn a_fault_strikes_where_and_when_it_is_aimed() {
    let all = "x".repeat(20);
    for (device, fail) in [
        ("gpu:0", Fault::fail_launch as fn(_) -> _),
        ("gpu:0", Fault::fail_at_fence),
        ("a/gpu:0", Fault::fail_at_fence),
    ] {
        let fault = || fail(device.parse().unwrap());
        let cases = [
            (fault().at_op_named("work"), &*all),
            (fault().at_op_named("y").in_net("scaled"), &all),
            (fault().at_op_named("Mul").times(2), "xx"),
            (fault().at_op_named("x"), ""),
            (fault().in_net("other"), ""),
            (fault().at_time(ms(30)).heal_after(ms(20)), "...xx"),
            (fault().heal_after(ms(25)), "xxx"),
        ];
        for (fault, expected) in cases {
            assert_eq!(failures(1, fault.clone(), device, scaled()), expected, "{fault:?}");
        }
    }
    let mut fused = Graph::new();
    let first = fused.op("Relu").input("x").name("first").output("a");
    fused.op("Tanh").input(first).name("second").output("y");
    for name in ["first", "second"] {
        assert_eq!(failures(1, Fault::fail_at_fence(gpu(0)).at_op_named(name), "gpu:0", fused.clone()), all);
    }
}

#[test]
fn the_seed_decides_a_random_fault() {
    let fault = || Fault::fail_at_fence(gpu(0));
    for fault in [fault().at_random(0.3), fault().at_random_time(ms(0)..ms(200)).times(1)] {
        let mut patterns: Vec<_> = (0..6).map(|seed| failures(seed, fault.clone(), "gpu:0", scaled())).collect();
        assert_eq!(patterns[3], failures(3, fault.clone(), "gpu:0", scaled()));
        assert!((4..60).contains(&patterns.concat().matches('x').count()));
        patterns.dedup();
        assert!(patterns.len() >= 4, "{patterns:?}");
    }
}

#[test]
fn a_hang_that_heals_in_time_only_delays() {
    let engine = simulation(1).fault(Fault::hang(gpu(0)).heal_after(ms(700))).build().unwrap();
    let net = engine.load(scaled()).place(gpu(0)).wait().unwrap();
    assert_eq!([(); 2].map(|()| engine.block_on(ask(&net, 1.0)).map(|_| engine.now().as_millis()).unwrap()), [700; 2]);
}

#[test]
fn an_aimed_fault_that_never_strikes_fails_the_test() {
    let scenario = async |engine: Engine| {
        let net = engine.load(scaled()).place(gpu(0)).await?;
        Ok(_ = ask(&net, 1.0).await)
    };
    let explore = |fault| Sim::gpus(2).seeds(0..8).fault(fault).explore(scenario);
    let message = explore(Fault::lose(gpu(0)).at_op_named("wrok")).unwrap_err().to_string();
    assert!(
        message.starts_with("the fault Lose on gpu:0 at the op `wrok` struck under none of the 8 seeds"),
        "{message}"
    );
    assert!(explore(Fault::lose(gpu(0)).at_time(ms(500))).is_err() && explore(Fault::lose(gpu(0)).at_run(1)).is_err());
    for fault in [Fault::lose(gpu(0)).at_run(1).optional(), Fault::lose(gpu(0)).at_random(0.4), Fault::lose(gpu(1))] {
        explore(fault).unwrap();
    }
    let sim = Sim::gpus(1).seeds(0..2).fault(Fault::lose(gpu(0)).at_run(0));
    assert!(sim.explore(scenario).is_ok() && sim.explore(async |_| Ok(())).is_err());
}

#[test]
fn the_trace_of_a_failing_seed_is_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let sim = Sim::gpus(2).fault(Fault::lose(gpu(1)).at_random(0.2)).trace_failure(&path);
    let error =
        sim.explore(async |engine| Ok(_ = ask(&engine.load(scaled()).place(gpu(1)).await?, 1.0).await?)).unwrap_err();
    assert!(error.to_string().contains("its trace is in"), "{error}");
    let errors: Vec<_> = Trace::open(&path).unwrap().runs().map(|run| run.error().map(String::from)).collect();
    assert!(matches!(&errors[..], [Some(error)] if error.contains("was lost")), "{errors:?}");
}

#[test]
fn a_stub_has_the_signature_and_the_cost_of_its_net() {
    let model = Graph::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/encoder/model.onnx")).unwrap();
    let inputs = |rows: usize, len: usize| {
        ["input_ids", "attention_mask", "token_type_ids"]
            .map(|name| (name, Tensor::new([rows, len], vec![1i64; rows * len]).unwrap()))
    };
    let sim = Sim::gpus(1).seeds(0..2).op_cost("Gather", ms(20));
    let stub = sim.stub(&model, &inputs(2, 2)).unwrap();
    let scenario = async |engine: Engine| {
        let mut seen = Vec::new();
        for graph in [model.clone(), stub.graph(), stub.clone().cost_per_row(ms(1)).graph()] {
            let net = engine.load(graph).place(gpu(0)).await?;
            let (start, run) =
                (engine.now(), inputs(3, 5).into_iter().fold(net.run(), |run, (name, it)| run.input(name, it)));
            let shape = run.await?.tensor("last_hidden_state")?.shape().to_vec();
            let refusal = net.run().input("input_ids", floats(&[1.0])).await.unwrap_err().to_string();
            seen.push(((engine.now() - start).as_millis(), shape, refusal));
        }
        assert!(seen[0] == seen[1] && seen[0].0 == 40 && seen[2].0 == 43, "{seen:?}");
        Ok(())
    };
    sim.explore(scenario).unwrap();
}
