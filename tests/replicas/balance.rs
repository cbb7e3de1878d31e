//! Where runs go, and what works on the one handle.

use futures_util::future::{join, join_all, try_join_all};
use ringmail::testing::Fault;
use ringmail::{Batching, Device, EngineBuilder, ErrorKind, Graph, Priority, State, Tensor};

use crate::nets::*;
use crate::support::*;

/// GPUs on which a run takes 10 ms.
fn cards(count: usize) -> EngineBuilder {
    simulation(count).op_cost("work", ms(10))
}

fn rate_on(builder: EngineBuilder, replicas: &[&str], callers: usize, runs: usize) -> (f64, Vec<u64>) {
    let engine = builder.build().unwrap();
    let net = engine.load(scaled()).replicas(replicas).wait().unwrap();
    (engine.block_on(rate(&engine, &net, callers, runs)).unwrap(), shares(&net))
}

#[test]
fn the_rate_grows_with_the_gpus() {
    let (one, _) = rate_on(cards(1), &["gpus"], 8, 100);
    for (gpus, callers) in [(4, 4), (4, 16), (4, 400), (8, 8), (8, 32), (8, 400)] {
        let (all, shares) = rate_on(cards(gpus), &["gpus"], callers, 400);
        println!("{gpus} GPUs, {callers} callers: {:.2} times the rate of one, {shares:?}", all / one);
        assert!(all >= 0.95 * gpus as f64 * one);
    }
}

#[test]
fn a_slow_card_gets_less() {
    for callers in [4, 5, 8, 32, 400] {
        let (rate, shares) = rate_on(cards(4).fault(Fault::slow(gpu(0), 2.0)), &["gpus"], callers, 400);
        println!("{callers} callers: {rate:.1} of 350 runs a second, {shares:?}");
        assert!(rate >= 0.95 * 350.0 && shares[0] * 10 < shares[1] * 6);
    }
    let slows_later = cards(4).fault(Fault::slow(gpu(0), 2.0).at_time(ms(250)));
    assert!(rate_on(slows_later, &["gpus"], 16, 400).0 >= 350.0);
}

#[test]
fn a_far_slower_replica_is_used_only_when_the_wait_for_the_others_is_longer() {
    let builder = || cards(2).fault(Fault::slow(gpu(0), 20.0));
    assert!(rate_on(builder(), &["gpus"], 8, 400).1[0] <= 8);
    assert!(rate_on(builder(), &["gpus"], 100, 400).1[0] >= 15);
}

#[test]
fn gpus_the_cpu_and_other_hosts_mix_and_each_takes_what_it_can_do() {
    let builder = cards(2).workers(8).host("a", "simulated").host("b", "simulated");
    let (rate, shares) = rate_on(builder, &["gpu:1", "cpu", "a", "b/gpu:0", "gpu:1"], 64, 1800);
    // Each CPU does eight runs at once.
    assert!(rate >= 0.85 * 1800.0 && shares.len() == 4 && shares[2] > 6 * shares[3], "{rate} {shares:?}");
}

#[test]
fn runs_that_wait_for_each_other_all_get_through() {
    let (engine, barrier) = (simulation(2).build().unwrap(), std::sync::Arc::new(tokio::sync::Barrier::new(40)));
    let mut g = scaled();
    let meet = move |cx: &mut ringmail::OpContext<'_>| {
        let barrier = barrier.clone();
        cx.finish_later(async move {
            barrier.wait().await;
            Ok(Vec::new())
        });
        Ok(())
    };
    g.closure("meet", meet).add();
    let net = engine.load(g).replicas(["gpus"]).wait().unwrap();
    let run = |_| net.run().input("x", floats(&[1.0])).deadline(PATIENCE).into_future();
    engine.block_on(try_join_all((0..40).map(run))).unwrap();
}

#[test]
fn admission_batching_priorities_and_statistics_are_the_handles() {
    let engine = cards(2).build().unwrap();
    let load = || engine.load(scaled()).replicas(["gpus"]);
    let net = load().max_runs(3).max_queued(2).wait().unwrap();
    engine.block_on(join_all((0..8).map(|x| ask(&net, x as f32))));
    assert_eq!((net.stats().succeeded(), net.stats().rejected(), shares(&net).iter().sum()), (5, 3, 5));

    let net = load().batching(Batching::new(8, ms(1))).max_runs_per_replica(1).wait().unwrap();
    assert!(engine.block_on(rate(&engine, &net, 32, 320)).unwrap() > 1500.0);
    assert_eq!((net.stats().succeeded(), shares(&net)), (320, vec![20, 20]));

    let (net, start) = (load().wait().unwrap(), engine.now());
    let urgent = async {
        engine.sleep(ms(1)).await;
        assert_eq!(engine.runs_in_flight() + engine.runs_queued(), 100);
        net.run().input("x", floats(&[1.0])).priority(Priority::High).await.map(|_| engine.now() - start)
    };
    assert!(engine.block_on(join(rate(&engine, &net, 100, 100), urgent)).1.unwrap() < ms(100));
}

#[test]
fn a_swap_reaches_all_replicas_or_none() {
    let engine = cards(2).host("a", "simulated").build().unwrap();
    let net = engine.load(scaled()).replicas(["gpus", "cpu", "a/gpu:0"]).wait().unwrap();
    let answers = |expected: f32| {
        let before = shares(&net);
        assert_eq!(engine.block_on(try_join_all((0..40).map(|_| ask(&net, 1.0)))).unwrap(), [expected; 40]);
        assert!(shares(&net).iter().zip(before).all(|(now, before)| *now > before));
    };
    answers(2.0);
    net.workspace().swap().set("w", floats(&[3.0])).wait().unwrap();
    answers(3.0);
    net.workspace().swap().set("w", floats(&[4.0])).set("v", floats(&[4.0])).wait().unwrap_err();
    answers(3.0);
}

#[test]
fn sessions_spread_and_each_stays_with_its_replica() {
    let engine = cards(2).host("a", "simulated").build().unwrap();
    let state = || State::replaced("y", "x").first(floats(&[1.0]));
    let load = |replicas: &[&str]| engine.load(scaled()).session_state(state()).outputs(["y"]).replicas(replicas);
    let net = load(&["a", "gpus"]).max_runs_per_replica(1).wait().unwrap();
    let (start, sessions) = (engine.now(), [(); 6].map(|()| net.session().unwrap()));
    let steps = |session: &ringmail::Session| try_join_all((0..5).map(|_| session.run().into_future()));
    engine.block_on(try_join_all(sessions.iter().map(steps))).unwrap();
    assert!(shares(&net) == [0, 15, 15] && engine.now() - start < ms(160), "{:?}", shares(&net));
    engine.block_on(steps(&sessions[1])).unwrap();
    assert_eq!(
        (shares(&net), sessions[1].state("x").unwrap().as_tensor()),
        (vec![0, 15, 20], Some(&floats(&[1024.0])))
    );
    assert_eq!(load(&["a"]).wait().unwrap_err().kind(), ErrorKind::BadNet);
}

#[test]
fn a_device_takes_the_place_of_the_gpu_that_a_net_names() {
    let (engine, mut g) = (simulation(2).build().unwrap(), Graph::new());
    g.op("Relu").input("x").on(gpu(0)).output("y");
    let net = engine.load(g).replicas(["gpu:1"]).wait().unwrap();
    assert_eq!(engine.block_on(ask(&net, 3.0)).unwrap(), 3.0);
    assert_eq!([1, 2].map(|at| engine.devices()[at].calls().kernels), [0, 1]);
}

#[test]
fn what_cannot_have_replicas_is_refused() {
    let engine = simulation(1).host("gpus", "simulated").build().unwrap();
    let refusal = |engine: &ringmail::Engine, g, name: &str| {
        let error = engine.load(g).replicas([name]).wait().unwrap_err();
        (error.kind(), error.to_string())
    };
    let mut writer = Graph::new();
    let total = writer.state("total", Tensor::scalar(1.0f32));
    writer.op("Add").inputs([total, total]).output(total);
    let mut far = scaled();
    far.op("Relu").input("y").on("gpus/cpu".parse::<Device>().unwrap()).output("z");
    let cases = [
        (refusal(&engine, writer, "gpu:0"), ErrorKind::BadNet, "it writes `total`"),
        (refusal(&engine, far, "gpu:0"), ErrorKind::BadNet, "name hosts of their own"),
        (refusal(&engine, scaled(), "gpu:3"), ErrorKind::NoDevice, "gpu:3"),
        (refusal(&engine, scaled(), "gpu:x"), ErrorKind::Settings, "`gpu:x` is not a device"),
        (refusal(&engine, scaled(), "tower"), ErrorKind::NoDevice, "`tower` is not known"),
        (refusal(&simulation(0).build().unwrap(), scaled(), "gpus"), ErrorKind::NoDevice, "has none"),
    ];
    for ((kind, message), expected, words) in cases {
        assert!(kind == expected && message.contains(words), "{kind:?}: {message}");
    }
    // A host wins a clash of names.
    assert_eq!(engine.load(scaled()).replicas(["gpus"]).wait().unwrap().replicas()[0].device().host(), Some("gpus"));
}
