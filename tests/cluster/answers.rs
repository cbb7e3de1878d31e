//! A split net gives the answers, errors and traces of a whole one.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{Fault, Network, Sim};
use ringmail::trace::{EventKind, Sampling, Trace};
use ringmail::{CancelToken, Engine, EngineBuilder, ErrorKind, Graph, Settings, Tensor};
use serde::{Deserialize, Serialize};

use crate::cases::check_all;
use crate::support::*;

fn simulated() -> EngineBuilder {
    Engine::builder().workers(2).seed(1).simulate_gpus(1).host("a", "simulated").host("b", "simulated")
}

#[test]
fn the_recorded_cases_pass_scattered_over_hosts_and_their_gpus() {
    let engine = simulated().virtual_time(true).build().unwrap();
    let random = std::cell::RefCell::new(Pcg64Mcg::seed_from_u64(1));
    let devices = ["cpu", "a/cpu", "b/cpu", "a/gpu:0", "b/gpu:0"];
    check_all("caffe2", |case| check_scattered(case, &engine, &devices, &mut random.borrow_mut()));
}

#[test]
fn a_worker_fuses_and_packs_as_the_client_does() {
    let steps = |device: &str| {
        let engine = simulated().virtual_time(true).build().unwrap();
        let mut g = Graph::new();
        let (x, w) = (g.input::<Tensor>("x"), g.state("w", ramp(72, -30.0).reshape([4, 2, 3, 3]).unwrap()));
        let y = g.op("Conv").inputs([x, w]).arg("kernel", 3).output("y");
        g.op("Relu").input(y).output("z");
        let net = engine.load(g).place(on(device)).wait().unwrap();
        engine.tracer().start(Sampling::every_run()).unwrap();
        let outputs = net.run().input("x", ramp(50, 0.5).reshape([1, 2, 5, 5]).unwrap()).wait().unwrap();
        let run = engine.tracer().take().slowest().unwrap();
        let ops = run.events().into_iter().filter(|event| event.kind() == EventKind::Op);
        (ops.map(|event| event.ops().to_vec()).collect::<Vec<_>>(), outputs.tensor("z").unwrap().clone())
    };
    assert_eq!(steps("a/cpu"), steps("cpu"));
    assert_eq!(steps("a/cpu").0, [[0, 1]]);
}

#[test]
fn an_error_names_the_nets_own_op_and_its_device() {
    let sim = sim(3).fault(Fault::fail_at_fence(on("b/gpu:1")).at_run(1));
    sim.explore(async |engine| {
        let mut g = relay(&["a/cpu"], 0);
        g.op("Spin").name("doomed").input("y").arg("fail", 1).on(on("b/cpu")).add();
        let error = engine.load(g).await?.run().input("x", ramp(3, 0.0)).await.unwrap_err();
        assert!(error.to_string().starts_with("op 2 (Spin, `doomed`) on b/cpu: "), "{error}");
        assert_eq!((error.kind(), error.op(), error.device()), (ErrorKind::Op, Some(2), Some(on("b/cpu"))));

        let net = engine.load(relay(&["a/gpu:0", "b/gpu:1"], 0)).await?;
        run_relay(&net, 2, ramp(3, 0.0), |run| run).await?;
        let error = run_relay(&net, 2, ramp(3, 0.0), |run| run).await.unwrap_err();
        assert_error(&error, ErrorKind::Op, &["op 1 (Add, `y1`) on b/gpu:1", "an injected fault"]);
        Ok(run_relay(&net, 2, ramp(3, 0.0), |run| run).await?)
    })
    .unwrap();
}

#[test]
fn what_cannot_run_elsewhere_is_refused_by_name() {
    let engine = simulated().virtual_time(true).build().unwrap();
    let refusal = |g: Graph| engine.load(g).wait().unwrap_err();
    assert_error(&refusal(relay(&["z/cpu"], 0)), ErrorKind::NoDevice, &["op 0 (Add", "`z` is not known", "--host z="]);
    assert_error(&refusal(relay(&["cpu", "a/gpu:3"], 0)), ErrorKind::NoDevice, &["worker `a`", "op 1 (Add", "gpu:3"]);
    let mut g = Graph::new();
    g.closure("local", |_| Ok(())).on(on("a/cpu")).add();
    assert_error(&refusal(g), ErrorKind::BadNet, &["`local`", "host `a`", "closure"]);

    let (mut g, mut then) = (Graph::new(), Graph::new());
    then.op("Spin").on(on("a/cpu")).add();
    then.op("Spin").on(on("b/cpu")).add();
    g.branch("flag", then, Graph::new());
    assert_error(&refusal(g), ErrorKind::BadNet, &["op 0 (If)", "a body runs on one host"]);

    let mixed = simulated().host("c", "tcp/127.0.0.1:1").build().unwrap_err();
    assert_error(&mixed, ErrorKind::Settings, &["`a` is simulated and `c` is not"]);
    let open = Engine::builder().host("c", "tcp/192.0.2.1:7447").build().unwrap_err();
    assert_error(&open, ErrorKind::Settings, &["host `c`", "not a loopback address"]);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Note(String, Vec<u16>);

#[test]
fn a_rust_value_crosses_with_a_codec_and_strings_without() {
    let pass = |builder: EngineBuilder, value: ringmail::Value| {
        let mut g = Graph::new();
        g.op("Alias").input("x").on(on("a/cpu")).output("there");
        g.op("Alias").input("there").on(on("b/cpu")).output("y");
        builder.virtual_time(true).build().unwrap().load(g).wait().unwrap().run().input("x", value).wait()
    };
    let note = || Note("ring".into(), vec![7; 20_000]);
    let outputs = pass(simulated().codec::<Note>("note"), ringmail::Value::new(note())).unwrap();
    assert_eq!(outputs.get::<Note>("y").unwrap(), &note());
    let error = pass(simulated(), ringmail::Value::new(note())).unwrap_err();
    assert_error(&error, ErrorKind::Op, &["cannot send `x` to the worker `a`", "Note, which has no codec"]);
    let words = Tensor::new([2, 1], vec!["é".to_string(), String::new()]).unwrap();
    assert_eq!(pass(simulated(), words.clone().into()).unwrap().tensor("y").unwrap(), &words);
}

#[test]
fn rules_in_the_settings_split_a_net_that_names_no_host() {
    let settings: Settings = r#"
        [[cluster.place]]
        device = "b/gpu:0"
        name = "*1"
        [[cluster.place]]
        device = "a/cpu"
        to = 2
        type = "Relu"
        [[cluster.place]]
        device = "c/cpu"
        net = "another"
    "#
    .parse()
    .unwrap();
    let mut g = Graph::new();
    (0..5).for_each(|op| _ = g.op("Relu").input(format!("x{op}")).output(format!("x{}", op + 1)));
    let plan =
        Engine::builder().settings(settings).build().unwrap().load(g).place_ops(4.., on("b/cpu")).plan().unwrap();
    let devices: Vec<_> = plan.ops().map(|op| op.device().to_string()).collect();
    assert_eq!(devices, ["b/gpu:0", "a/cpu", "a/cpu", "cpu", "b/cpu"]);
    let copies: Vec<_> = plan.copies().map(|copy| format!("{} {} {}", copy.blob(), copy.from(), copy.to())).collect();
    assert_eq!(copies, ["x0 cpu b/gpu:0", "x1 b/gpu:0 a/cpu", "x3 a/cpu cpu", "x4 cpu b/cpu", "x5 b/cpu cpu"]);
}

#[test]
fn blobs_go_straight_to_their_consumer_and_small_ones_overtake_large() {
    let scenario = async |engine: Engine| {
        let (network, big) = (Network::of(&engine), 40 << 20);
        let mut g = Graph::new();
        g.op("ConstantFill").arg("shape", [big / 4]).on(on("a/cpu")).output("big");
        g.op("Spin").input("big").on(on("b/cpu")).output("done");
        let (bulky, light) = (engine.load(g).await?, engine.load(relay(&["a/cpu", "b/cpu"], 0)).await?);
        let overtake = async {
            engine.sleep(ms(10)).await;
            let start = engine.now();
            run_relay(&light, 2, ramp(10, 0.0), |run| run).await?;
            assert!(engine.now() - start < ms(1), "a small blob waited");
            run_relay(&light, 2, ramp(100_000, 0.0), |run| run).await?;
            assert_eq!(bulky.stats().succeeded(), 0, "a medium blob waited for the whole of a large one");
            Ok(())
        };
        futures_util::future::try_join(bulky.run().into_future(), overtake).await?;
        assert!(network.bytes_sent("a", "b") > big as u64);
        assert!(network.bytes_sent("a", "") + network.bytes_sent("", "b") < 10_000);
        Ok(())
    };
    sim(1).compare(false).engine(|engine| engine.sanity_check(ringmail::SanityCheck::Off)).explore(scenario).unwrap();
}

#[test]
fn an_oversized_blob_fails_its_own_run_alone() {
    let settings: Settings = "limits.message_mb = 1".parse().unwrap();
    let engine = Engine::builder().settings(settings).host("a", "simulated").virtual_time(true).build().unwrap();
    let net = engine.load(relay(&["a/cpu"], 5)).wait().unwrap();
    let runs = [1000, 300_000, 200_000].map(|len| run_relay(&net, 1, ramp(len, 0.0), |run| run));
    let outcomes = engine.block_on(futures_util::future::join_all(runs));
    assert!(outcomes[0].is_ok() && outcomes[2].is_ok(), "{outcomes:?}");
    assert_error(
        outcomes[1].as_ref().unwrap_err(),
        ErrorKind::Op,
        &["a/cpu", "float32[300000] is over", "limits.message_mb"],
    );
}

#[test]
fn a_cancel_or_a_deadline_stops_the_workers() {
    let scenario = async |engine: Engine| {
        let (net, token) = (engine.load(relay(&["a/cpu", "b/cpu"], 60_000)).await?, CancelToken::new());
        let late = run_relay(&net, 2, ramp(3, 0.0), |run| run.deadline(ms(5))).await;
        assert_eq!(late.unwrap_err().kind(), ErrorKind::Deadline);
        let cancel = async {
            engine.sleep(ms(5)).await;
            token.cancel();
        };
        let (cancelled, ()) =
            futures_util::future::join(run_relay(&net, 2, ramp(3, 0.0), |run| run.cancel_with(&token)), cancel).await;
        assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
        engine.sleep(ms(1)).await;
        let network = Network::of(&engine);
        assert_eq!((network.usage("a").runs, network.usage("b").runs, engine.runs_in_flight()), (0, 0, 0));
        Ok(())
    };
    sim(3).explore(scenario).unwrap();
}

#[test]
fn one_trace_has_every_host_in_order() {
    let scenario = async |engine: Engine| {
        let net = engine.load(relay(&["a/cpu", "cpu", "b/gpu:1"], 10)).await?;
        engine.tracer().start(Sampling::every_run())?;
        for _ in 0..2 {
            run_relay(&net, 3, ramp(1000, 0.0), |run| run).await?;
        }
        let file = tempfile::NamedTempFile::new()?;
        engine.tracer().take().save(file.path())?;
        let trace = Trace::open(file.path())?;
        assert_eq!(trace.runs().len(), 2);
        for run in trace.runs() {
            let events = run.events();
            let ops: Vec<_> = events.iter().filter(|event| event.kind() == EventKind::Op).collect();
            let devices: BTreeSet<_> = ops.iter().filter_map(|event| event.device()).collect();
            assert_eq!(Vec::from_iter(devices), ["cpu", "a/cpu", "b/gpu:1"].map(on));
            assert_eq!(ops.iter().map(|event| event.ops()[0]).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5, 6]);
            assert!(ops.windows(2).all(|pair| pair[0].end() <= pair[1].start()));
            assert!(run.makespan() < ms(31));
        }
        assert_eq!(trace.report()?.critical_path, [0, 1, 2, 3, 4, 5, 6]);
        Ok(())
    };
    sim(2).compare(false).explore(scenario).unwrap();
}

#[test]
fn runs_overlap_as_a_pipeline() {
    let (hosts, runs, stage) = (8, 100, Duration::from_millis(1));
    let scenario = async |engine: Engine| {
        let devices: Vec<_> = (0..hosts * 2).map(|stage| format!("h{}/gpu:{}", stage / 2, stage % 2)).collect();
        let net = engine.load(relay(&devices.iter().map(String::as_str).collect::<Vec<_>>(), 0)).await?;
        let start = engine.now();
        try_join_all((0..runs).map(|_| run_relay(&net, hosts * 2, ramp(256, 0.0), |run| run))).await?;
        let ideal = stage * (runs + hosts * 2 - 1);
        assert!(ideal.div_duration_f64(engine.now() - start) > 0.95, "{:?} against {ideal:?}", engine.now() - start);
        Ok(())
    };
    Sim::gpus(2)
        .hosts((0..hosts).map(|host| format!("h{host}")))
        .op_cost("Add", stage)
        .seeds([1])
        .explore(scenario)
        .unwrap();
}
