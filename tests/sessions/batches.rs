//! Sessions share runs where rows stay apart, and each gets the answers that it gets alone.

use futures_util::future::join_all;
use ringmail::testing::Fault;
use ringmail::{Batching, Device, Engine, ErrorKind, Graph, Net, State, Tensor};

use crate::kit::*;
use crate::nets::*;
use crate::support::*;
use crate::writer::{BOOL, FLOAT, body, declared, graph, model, node, nodes};

/// The answers and last states of streams at these rates, over three steps.
fn listen(engine: &Engine, net: &Net, rates: &[i64]) -> Vec<f32> {
    let stream = async |(index, &rate): (usize, &i64)| {
        let (session, mut heard) = (net.session().unwrap(), Vec::<f32>::new());
        for step in 0..3 {
            let outputs = hear(&session, index as f32 / 8.0 - step as f32 / 3.0, rate).await.unwrap();
            heard.extend(outputs.tensor("output").unwrap().as_slice::<f32>().unwrap());
        }
        [heard, state(&session, "state")].concat()
    };
    finish(engine, join_all(rates.iter().enumerate().map(stream))).concat()
}

#[test]
fn an_input_with_no_rows_is_equal_within_a_batch_and_chooses_the_branch() {
    for device in [Device::CPU, gpu(0)] {
        let engine = simulation(1).build().unwrap();
        let (load, runs) = counted(detector(&engine).place(device).batching(Batching::new(64, ms(1))));
        let (batched, single) = (load.wait().unwrap(), detector(&engine).wait().unwrap());
        let rates = [16_000, 8_000, 16_000, 16_000, 8_000, 16_000];
        let (got, expected) = (listen(&engine, &batched, &rates), listen(&engine, &single, &rates));
        assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6), "{got:?}, expected {expected:?}");
        // At each step, one for the usual rate and two for the rate that mixes rows.
        assert_eq!(runs(), 9);
    }
}

#[test]
fn plain_runs_may_have_their_rows_on_any_axis_and_shared_inputs() {
    let engine = simulation(0).build().unwrap();
    let batching = || Batching::new(8, ms(1)).row_axis("x", 1).row_axis("y", 1).shared("k");
    let load =
        || engine.load(text(r#"op { type: "Mul" input: ["x", "k"] output: "y" arg { name: "broadcast" i: 1 } }"#));
    let (counted, runs) = counted(load().batching(batching().pad("x", 0).trim("y", 0, "x", 0)));
    let net = counted.wait().unwrap();
    let requests = [([2, 1], 2.0f32), ([3, 2], 2.0), ([0, 2], 2.0), ([1, 0], 2.0), ([2, 1], 3.0)];
    finish(
        &engine,
        join_all(requests.map(async |(shape, k)| {
            let ramp = |k: f32| Tensor::new(shape, (1..=shape[0] * shape[1]).map(|i| i as f32 * k).collect()).unwrap();
            let outputs = net.run().input("x", ramp(1.0)).input("k", Tensor::scalar(k)).await.unwrap();
            assert_eq!(*outputs.tensor("y").unwrap(), ramp(k));
        })),
    );
    assert_eq!(runs(), 2);
    assert_fails(net.run().input("x", row(1.0)).input("k", floats(&[0.0; 65])).wait(), "up to 64 numbers");
    assert_fails(load().batching(batching().row_axis("z", 1)).wait(), "no input or output `z`");
    assert_fails(load().batching(batching().pad("x", 1)).wait(), "axis 1 of `x` holds the rows");
    assert_fails(load().batching(batching().shared("x")).wait(), "must have an input with rows");
}

#[test]
fn sessions_that_step_at_once_come_to_share_a_run_and_a_lone_one_never_waits() {
    let engine = simulation(0).build().unwrap();
    let engine = &engine;
    let (load, runs) = counted(summing(engine, Device::CPU).max_runs(1).batching(Batching::new(8, ms(50))));
    let net = load.wait().unwrap();
    let stream = async |delay: u64| {
        let session = net.session().unwrap();
        engine.sleep(ms(delay) / 10).await;
        for _ in 0..10 {
            step(&session, 1.0).await.unwrap();
        }
    };
    let start = engine.now();
    finish(engine, stream(0));
    assert!(engine.now() - start < ms(11) && runs() == 10);
    finish(engine, join_all([0, 3, 6].map(stream)));
    assert_eq!(runs(), 20);
}

#[test]
fn a_member_that_fails_or_hangs_harms_no_other() {
    let engine = simulation(0).build().unwrap();
    let net = summing(&engine, Device::CPU).batching(Batching::new(8, ms(1))).wait().unwrap();
    for (bad, ending) in [(-1.0, ErrorKind::BadInput), (f32::INFINITY, ErrorKind::Deadline)] {
        let streams = [1.0, bad, 2.0].map(async |x| {
            let session = net.session().unwrap();
            (kind(step(&session, x).deadline(ms(100)).await), state(&session, "log"))
        });
        assert_eq!(
            finish(&engine, join_all(streams)),
            [(Ok(()), vec![1.0]), (Err(ending), vec![]), (Ok(()), vec![2.0])]
        );
    }
}

#[test]
fn the_proof_goes_by_the_weights_that_the_sessions_keep() {
    let mut g = Graph::open(data("detector.onnx")).unwrap();
    g.output("output", "output");
    let engine = simulation(0).build().unwrap();
    let load = engine.load(g).session_state(State::replaced("stateN", "state").row_axis(1));
    let (load, runs) = counted(load.batching(Batching::new(8, ms(1))));
    let net = load.wait().unwrap();
    let [old, new] = [(); 2].map(|()| [(); 2].map(|()| net.session().unwrap()));
    let runs_for = |sessions: &[ringmail::Session]| {
        let before = runs();
        finish(&engine, join_all(sessions.iter().map(async |session| hear(session, 1.0, 8_000).await.unwrap())));
        runs() - before
    };
    assert_eq!(runs_for(&old), 2);
    net.workspace().swap().set("usual", Tensor::scalar(8_000i64)).wait().unwrap();
    assert_eq!([runs_for(&new), runs_for(&old), runs_for(&new)], [1, 2, 1]);
}

#[test]
fn state_that_shares_runs_on_a_gpu_stays_there() {
    let mut g = Graph::new();
    g.op("Add").inputs(["total", "x"]).output("next");
    g.op("Relu").input("next").output("y");
    let first = State::replaced("next", "total").row_axis(1).first(Tensor::new([2, 1, 1], vec![0f32, 100.0]).unwrap());
    let engine = simulation(1).fault(Fault::fail_launch(gpu(0)).in_reads()).build().unwrap();
    let batching = Batching::new(8, ms(1)).row_axis("x", 1).row_axis("y", 1);
    let (load, runs) = counted(engine.load(g).outputs(["y"]).session_state(first).place(gpu(0)).batching(batching));
    let net = load.wait().unwrap();
    let sessions = [(); 4].map(|()| net.session().unwrap());
    // They meet in the same order, in another, with a newcomer, and alone.
    for members in [&[0, 1, 2][..], &[0, 1, 2], &[2, 0], &[1, 3, 2], &[3]] {
        let step = async |&member: &usize| {
            let (session, x) = (&sessions[member], member as f32 + 1.0);
            let outputs = session.run().input("x", Tensor::new([2, 1, 1], vec![x; 2]).unwrap()).await.unwrap();
            let total = x * session.steps() as f32;
            assert_eq!(outputs.tensor("y").unwrap().as_slice::<f32>().unwrap(), [total, 100.0 + total]);
        };
        finish(&engine, join_all(members.iter().map(step)));
    }
    assert_eq!(runs(), 5);
    assert_fails(sessions[0].state("total"), "the copy failed");
}

/// As in Whisper's merged decoder, the branch for later steps gives a blank with no rows for the state that the first has set.
#[test]
fn state_that_is_set_once_outlasts_the_blanks_of_a_merged_model() {
    let first = graph("", nodes("Add x x -> own; Neg x -> out"), "out own");
    let later = graph("", nodes("Add x origin -> out; Identity blank -> own"), "out own");
    let later = later.weight("blank", Tensor::new([0, 1], Vec::<f32>::new()).unwrap());
    let choice = node("If has_past -> y kept").set("then_branch", body(later)).set("else_branch", body(first));
    let inputs =
        [declared("x", FLOAT, "rows 1"), declared("origin", FLOAT, "rows len"), declared("has_past", BOOL, "1")];
    let bytes = model(graph("", [choice], "y kept").all(11, inputs));
    for device in [Device::CPU, gpu(0)] {
        let engine = simulation(1).build().unwrap();
        let load = engine.load(Graph::from_bytes(&bytes).unwrap()).session_state(State::set_once("kept", "origin"));
        let net = load.place(device).batching(Batching::new(8, ms(1))).wait().unwrap();
        let stream = async |x: f32| {
            let (session, mut answers) = (net.session().unwrap(), Vec::new());
            for has_past in [false, true, true] {
                let outputs = step(&session, x).input("has_past", Tensor::from(vec![has_past])).await.unwrap();
                answers.push(outputs.tensor("y").unwrap().as_slice::<f32>().unwrap()[0]);
            }
            assert_eq!((answers, state(&session, "origin")), (vec![-x, 3.0 * x, 3.0 * x], vec![2.0 * x]));
        };
        finish(&engine, join_all([1.0, 2.0, 5.0].map(stream)));
    }
}
