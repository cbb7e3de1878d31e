//! Dynamic batching.

use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use rand::{RngExt, SeedableRng};
use ringmail::{Batching, Engine, ErrorKind, Graph, Net, OpError, Tensor};

use crate::support::*;

/// The shape of each batch that was run.
type Seen = Arc<Mutex<Vec<Vec<usize>>>>;

/// Looks up `ids`, of shape [rows, length], in a table of ten pairs.
fn lookup(engine: &Engine) -> (ringmail::Load, Seen) {
    let (seen, mut g) = (Seen::default(), Graph::new());
    let (ids, log) = (g.input::<Tensor>("ids"), seen.clone());
    let table = g.state("table", Tensor::new([10, 2], (0..20).map(|n| n as f32).collect()).unwrap());
    let logged = g.map("log", ids, move |ids| log.lock().unwrap().push(ids.shape().to_vec()));
    g.op("Gather").inputs([table, ids]).after(logged).output("pairs");
    (engine.load(g).outputs(["pairs"]), seen)
}

fn ids(rows: usize, length: usize, id: i32) -> Tensor {
    Tensor::new([rows, length], vec![id; rows * length]).unwrap()
}

fn run_together(engine: &Engine, net: &Net, requests: &[Tensor]) -> Vec<ringmail::Result<Tensor>> {
    engine.block_on(join_all(requests.iter().map(async |ids| net.run().input("ids", ids.clone()).await?.take("pairs"))))
}

#[test]
fn requests_of_mixed_sizes_get_their_unbatched_answers() {
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(1);
    for engine in [simulation(0).build().unwrap(), threads(2)] {
        let (load, seen) = lookup(&engine);
        let batched = load.batching(Batching::new(8, ms(1)).pad("ids", 1).trim("pairs", 1, "ids", 1)).wait().unwrap();
        let plain = lookup(&engine).0.wait().unwrap();
        let request = |_| {
            let (rows, length) = (random.random_range(0..4) * random.random_range(1..4), random.random_range(0..5));
            Tensor::new([rows, length], (0..rows * length).map(|_| random.random_range(0..10i32)).collect()).unwrap()
        };
        let requests: Vec<_> = (0..100).map(request).collect();
        let answers = |net| run_together(&engine, net, &requests).into_iter().map(Result::unwrap).collect::<Vec<_>>();
        assert_eq!(answers(&batched), answers(&plain));
        assert!(!engine.is_virtual() || seen.lock().unwrap().len() < 60);
        assert_eq!(batched.stats().succeeded(), 100);
    }
}

#[test]
fn a_batch_goes_when_it_is_full_or_its_time_is_up_and_holds_one_shape() {
    let engine = simulation(0).build().unwrap();
    let (load, seen) = lookup(&engine);
    let net = load.batching(Batching::new(4, ms(5))).wait().unwrap();
    run_together(&engine, &net, &[ids(1, 2, 0), ids(3, 2, 0)]);
    assert_eq!(engine.now().as_millis(), 0);
    run_together(&engine, &net, &[ids(1, 2, 0), ids(1, 3, 0), ids(2, 2, 0), ids(9, 1, 0)]);
    assert_eq!(engine.now().as_millis(), 5);
    assert_eq!(*seen.lock().unwrap(), [[4, 2], [9, 1], [3, 2], [1, 3]]);

    assert!(net.run().input("ids", ids(1, 1, 0)).into_future().now_or_never().is_none());
    engine.block_on(engine.sleep(ms(10)));
    assert_eq!(seen.lock().unwrap().len(), 4, "a request that has gone is not run");
}

#[test]
fn one_bad_request_does_not_fail_its_batch_mates() {
    let engine = simulation(0).build().unwrap();
    let net = lookup(&engine).0.batching(Batching::new(16, ms(1))).wait().unwrap();
    let requests = [
        ids(1, 1, 1),
        ids(2, 1, 99),
        ids(1, 1, 3),
        Tensor::scalar(1i32),
        Tensor::new([1, 1], vec![0.5f32]).unwrap(),
        ids(1, 1, 4),
    ];
    let answers = run_together(&engine, &net, &requests);
    let firsts: Vec<_> = answers
        .iter()
        .map(|answer| answer.as_ref().map(|pairs| pairs.as_slice::<f32>().unwrap()[0]).map_err(|error| error.kind()))
        .collect();
    assert_eq!(firsts, [Ok(2.0), Err(ErrorKind::Op), Ok(6.0), Err(ErrorKind::BadInput), Err(ErrorKind::Op), Ok(8.0)]);
}

#[test]
fn what_cannot_be_batched_says_why() {
    let engine = simulation(0).build().unwrap();
    let batching = || Batching::new(4, ms(1));
    let error = lookup(&engine).0.batching(batching().pad("id", 1)).wait().unwrap_err();
    assert_eq!(error.to_string(), "cannot batch: the net has no input `id`; the nearest is `ids`");

    let mut words = Graph::new();
    words.input::<String>("text");
    let error = engine.load(words).batching(batching()).wait().unwrap_err();
    assert_eq!(
        error.to_string(),
        "cannot batch: the input `text` is declared as alloc::string::String, expected a tensor"
    );

    let mut stateful = text(r#"op { type: "Add" input: ["total", "x"] output: "total" }"#);
    stateful.state("total", floats(&[0.0]));
    assert!(
        engine
            .load(stateful)
            .batching(batching())
            .wait()
            .unwrap_err()
            .to_string()
            .starts_with("cannot batch: the net writes `total`")
    );
}

#[test]
fn a_queued_batch_goes_on_filling() {
    let engine = simulation(0).op_cost("Gather", ms(50)).build().unwrap();
    let (load, seen) = lookup(&engine);
    let net = load.max_runs(1).batching(Batching::new(8, ms(1))).wait().unwrap();
    let request = async |number: u64| {
        engine.sleep(ms(5 * number)).await;
        let gauges = (engine.runs_in_flight(), engine.runs_queued());
        net.run().input("ids", ids(1, 1, 0)).await.unwrap();
        gauges
    };
    assert_eq!(engine.block_on(join_all((0..10).map(request)))[5], (1, 1));
    assert_eq!(*seen.lock().unwrap(), [[1, 1], [8, 1], [1, 1]]);
}

#[test]
fn requests_that_have_ended_leave_their_batch_and_the_queue() {
    let engine = simulation(0).op_cost("Gather", ms(50)).build().unwrap();
    let (load, seen) = lookup(&engine);
    let net = load.max_runs(1).max_queued(1).batching(Batching::new(4, ms(1))).wait().unwrap();
    let request = async |(start, length, rows, deadline)| {
        engine.sleep(ms(start)).await;
        let run = net.run().input("ids", ids(rows, length, 0)).deadline(ms(deadline));
        run.await.map(drop).map_err(|error| error.kind())
    };
    let requests = [(0, 1, 1, 999), (5, 2, 1, 5), (15, 3, 2, 5), (17, 3, 1, 999), (25, 3, 2, 999), (30, 4, 1, 999)];
    let (late, refused) = (Err(ErrorKind::Deadline), Err(ErrorKind::Overloaded));
    assert_eq!(engine.block_on(join_all(requests.map(request))), [Ok(()), late, late, Ok(()), Ok(()), refused]);
    assert_eq!(*seen.lock().unwrap(), [[1, 1], [3, 3]]);
}

#[test]
fn an_open_batch_goes_at_once_when_the_engine_drains_and_fails_when_it_shuts_down() {
    for is_graceful in [true, false] {
        for engine in [simulation(0).build().unwrap(), threads(1)] {
            let net = lookup(&engine).0.batching(Batching::new(8, 60 * PATIENCE)).wait().unwrap();
            let (answer, answered) = std::sync::mpsc::channel();
            std::thread::spawn(move || {
                let end = async {
                    engine.sleep(ms(1)).await;
                    if is_graceful { engine.drain(PATIENCE).await } else { engine.shutdown() }
                };
                let run = net.run().input("ids", ids(1, 1, 0)).into_future();
                answer.send(engine.block_on(join(run, end)).0.map(drop).map_err(|error| error.kind()))
            });
            let expected = if is_graceful { Ok(()) } else { Err(ErrorKind::Shutdown) };
            assert_eq!(answered.recv_timeout(PATIENCE).unwrap(), expected);
        }
    }
}

#[test]
fn a_request_that_an_op_blames_is_told_so_alone() {
    let (engine, mut g) = (simulation(0).build().unwrap(), Graph::new());
    let given = g.input::<Tensor>("ids");
    g.try_map("pairs", given, |ids| match ids.as_slice::<i32>()?.contains(&-1) {
        true => Err(OpError::bad_input("an id is negative")),
        false => Ok(ids.clone()),
    });
    let net = engine.load(g).batching(Batching::new(8, ms(1))).wait().unwrap();
    let answers = run_together(&engine, &net, &[ids(1, 1, 1), ids(1, 1, -1), ids(1, 1, 2)]);
    let kinds: Vec<_> = answers.iter().map(|answer| answer.as_ref().err().map(|error| error.kind())).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::BadInput), None]);
}

#[test]
fn a_queued_batch_outlives_hundreds_of_its_requests() {
    let (engine, blocked, mut g) = (threads(1), Meeting::default(), Graph::new());
    let (given, gate) = (g.input::<Tensor>("ids"), blocked.clone());
    g.map("pairs", given, move |ids| {
        gate.arrive();
        gate.wait_for(2);
        ids.clone()
    });
    let net = engine.load(g).max_runs(1).batching(Batching::new(300, 60 * PATIENCE)).wait().unwrap();
    let start = |rows| {
        let mut run = net.run().input("ids", ids(rows, 1, 0)).deadline(PATIENCE).into_future();
        assert!((&mut run).now_or_never().is_none());
        run
    };
    let first = start(300);
    blocked.wait_for(1);
    let last = (0..300).map(|_| start(1)).collect::<Vec<_>>().pop().unwrap();
    blocked.arrive();
    engine.block_on(join_all([first, last])).into_iter().for_each(|answer| drop(answer.unwrap()));
}

#[test]
fn the_halves_of_a_failed_batch_are_not_refused_by_a_full_queue() {
    let engine = simulation(0).op_cost("Gather", ms(50)).build().unwrap();
    let net = lookup(&engine).0.max_runs(1).max_queued(1).batching(Batching::new(2, ms(1))).wait().unwrap();
    let answers = run_together(&engine, &net, &[ids(1, 1, 99), ids(1, 1, 1), ids(2, 1, 2)]);
    let kinds: Vec<_> = answers.iter().map(|answer| answer.as_ref().err().map(|error| error.kind())).collect();
    assert_eq!(kinds, [Some(ErrorKind::Op), None, None]);
}
