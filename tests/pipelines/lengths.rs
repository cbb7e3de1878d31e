//! Batches of requests that differ in length.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng};
use ringmail::testing::Sim;
use ringmail::trace::Sampling;
use ringmail::{Batching, Device, Engine, ErrorKind, Graph, Net, Outputs, Tensor};

use crate::kit::*;
use crate::support::*;
use crate::transformer::{add_ops, block, waves};
use crate::*;

fn together(engine: &Engine, net: &Net, input: &str, requests: &[Tensor]) -> Vec<ringmail::Result<Outputs>> {
    finish(engine, join_all(requests.iter().map(|x| net.run().input(input, x.clone()).into_future())))
}

/// The shapes of the batches that requests of one row and these lengths make.
fn batches_of(batching: Batching, lengths: &[usize]) -> Vec<[usize; 2]> {
    let (engine, seen, mut g) = (simulation(0).build().unwrap(), Arc::new(Mutex::new(Vec::new())), Graph::new());
    let (x, log) = (g.input::<Tensor>("x"), seen.clone());
    g.map("y", x, move |x| {
        log.lock().unwrap().push([x.shape()[0], x.shape()[1]]);
        x.clone()
    });
    let net = engine.load(g).batching(batching.pad("x", 1).trim("y", 1, "x", 1)).wait().unwrap();
    let requests: Vec<_> = lengths.iter().map(|&length| waves(&[1, length])).collect();
    for (answer, request) in together(&engine, &net, "x", &requests).into_iter().zip(&requests) {
        assert_eq!(answer.unwrap().tensor("y").unwrap(), request);
    }
    let mut seen = seen.lock().unwrap().clone();
    seen.sort_unstable();
    seen
}

#[test]
fn one_long_request_does_not_pad_the_others() {
    assert_eq!(batches_of(Batching::new(32, ms(1)), &[10, 12, 500, 9, 400, 11]), [[2, 500], [4, 12]]);
    assert_eq!(batches_of(Batching::new(32, ms(1)), &[1, 9, 2, 5]), [[4, 9]]);
}

#[test]
fn a_budget_of_elements_counts_the_padding() {
    let batching = || Batching::new(32, ms(1)).max_elements(40);
    assert_eq!(batches_of(batching(), &[10; 9]), [[1, 10], [4, 10], [4, 10]]);
    assert_eq!(batches_of(batching(), &[5, 5, 15, 100]), [[1, 15], [1, 100], [2, 5]]);
}

#[test]
fn an_output_is_trimmed_to_a_fraction_of_the_input() {
    let (engine, mut g) = (simulation(0).build().unwrap(), Graph::new());
    let every_third = [("starts", 0), ("ends", i64::MAX), ("axes", 1), ("steps", 3)];
    every_third.iter().fold(g.op("StridedSlice").input("x"), |op, &(name, it)| op.arg(name, vec![it])).output("y");
    let load = |length: fn(usize) -> usize| {
        let batching = Batching::new(8, ms(1)).pad("x", 1).trim_with("y", 1, "x", 1, length);
        engine.load(g.clone()).batching(batching).wait().unwrap()
    };
    let requests = [1, 3, 4, 10].map(|length| waves(&[1, length]));
    for (answer, x) in together(&engine, &load(|length| length.div_ceil(3)), "x", &requests).into_iter().zip(&requests)
    {
        assert_eq!(ys(&answer.unwrap()), Vec::from_iter(numbers_in(x).into_iter().step_by(3)));
    }
    let answers = together(&engine, &load(|length| (length - 3).div_ceil(3) + 1), "x", &requests);
    assert_eq!(Vec::from_iter(answers.into_iter().map(kind)), [Err(ErrorKind::Op), Ok(()), Ok(()), Ok(())]);
}

#[test]
fn a_batch_leaves_early_for_a_deadline() {
    let engine = simulation(0).build().unwrap();
    let net = engine.load(slow_doubler("", Device::CPU, 10)).batching(Batching::new(8, ms(500))).wait().unwrap();
    let ends = |deadline: Duration| {
        let (start, run) = (engine.now(), || net.run().input("x", floats(&[1.0])));
        let answers = finish(&engine, join_all([run().into_future(), run().deadline(deadline).into_future()]));
        assert!(answers.iter().all(Result::is_ok), "{answers:?}");
        (engine.now() - start).as_millis()
    };
    assert_eq!(ends(ms(100)), 60);
    // By now it knows how long a run takes.
    assert_eq!(ends(ms(13)), 11);
    assert_eq!(ends(ms(2000)), 510);
}

/// An encoder with no mask, whose positions also see their own number and the length. Zeros would change each of its answers.
fn encoder() -> Graph {
    let mut g = block();
    add_ops(
        &mut g,
        "BatchMatMul broadcast=1 scalar_dot=1 | attended weights | wide
         Add | wide bias | biased
         Add | biased x | summed
         LayerNormalization | summed scale bias | hidden",
    );
    g
}

fn sentences(seed: u64, count: usize) -> Vec<Tensor> {
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(seed);
    let sentence = |_| {
        let (rows, length) = (random.random_range(1..3), random.random_range(1..=6));
        Tensor::new([rows, length], (0..rows * length).map(|_| random.random_range(0..10i64)).collect()).unwrap()
    };
    (0..count).map(sentence).collect()
}

fn load_encoder(engine: &Engine) -> ringmail::Load {
    let batching = Batching::new(16, ms(1)).pad("ids", 1).trim("hidden", 1, "ids", 1);
    engine.load(encoder()).outputs(["hidden", "y"]).batching(batching)
}

#[track_caller]
fn assert_alike(got: &Outputs, expected: &Outputs) {
    for (name, expected) in expected.iter() {
        let (got, expected) = (got.tensor(name).unwrap(), expected.as_tensor().unwrap());
        let is_close =
            numbers_in(got).iter().zip(numbers_in(expected)).all(|(a, b)| (a - b).abs() <= 1e-3 * b.abs().max(1.0));
        assert!(got.shape() == expected.shape() && is_close, "{name} is {got:?}, expected {expected:?}");
    }
}

#[test]
fn an_encoder_gives_each_request_of_an_unpadded_batch_its_own_answer() {
    for engine in [simulation(0).build().unwrap(), threads(2)] {
        let (net, alone) = (load_encoder(&engine).wait().unwrap(), engine.load(encoder()).outputs(["hidden", "y"]));
        let (alone, mut requests) = (alone.wait().unwrap(), sentences(1, 100));
        requests[40] = Tensor::new([1, 1], vec![10i64]).unwrap();
        requests[70] = Tensor::new([0, 2], Vec::<i64>::new()).unwrap();
        assert_eq!(net.plan().notes().count(), 0);
        engine.tracer().start(Sampling::every_run()).unwrap();
        let answers = together(&engine, &net, "ids", &requests);
        assert!(!engine.is_virtual() || engine.tracer().take().runs().len() < 30);
        for pair in answers.into_iter().zip(together(&engine, &alone, "ids", &requests)) {
            match pair {
                (Ok(got), Ok(expected)) => assert_alike(&got, &expected),
                (got, expected) => assert_eq!(got.unwrap_err().to_string(), expected.unwrap_err().to_string()),
            }
        }
    }
}

#[test]
fn the_test_kit_compares_each_request_of_an_unpadded_batch() {
    let scenario = Sim::gpus(0).seeds(0..3).explore(async |engine| {
        let net = load_encoder(&engine).await?;
        let runs = sentences(2, 20).into_iter().map(|ids| net.run().input("ids", ids).into_future());
        join_all(runs).await.into_iter().try_for_each(|answer| answer.map(drop))?;
        Ok(())
    });
    scenario.unwrap();
}

#[test]
fn a_constant_with_several_rows_is_not_spread_over_the_requests() {
    let engine = simulation(0).build().unwrap();
    // As a residual of the product, in a norm, and by itself.
    for ops in ["Add | product table | y", "LayerNormalization | product table | y", "Mul | product table | y"] {
        let mut g = Graph::new();
        g.state("weights", waves(&[4, 4]));
        g.state("table", waves(&[3, 4]));
        add_ops(&mut g, &format!("BatchMatMul broadcast=1 scalar_dot=1 | x weights | product\n{ops}"));
        let alone = engine.load(g.clone()).wait().unwrap();
        let net = engine.load(g).batching(Batching::new(8, ms(1)).pad("x", 1)).wait().unwrap();
        // Together they have as many rows as the table.
        let requests = [1.0, 2.0, 3.0].map(|first| Tensor::new([1, 1, 4], vec![first, 0.0, 1.0, 0.5f32]).unwrap());
        for pair in together(&engine, &net, "x", &requests).into_iter().zip(together(&engine, &alone, "x", &requests)) {
            match pair {
                (Ok(got), Ok(expected)) => assert_alike(&got, &expected),
                (got, expected) => assert_eq!(kind(got), kind(expected)),
            }
        }
    }
}

#[test]
fn an_unpadded_batch_does_no_work_for_padding() {
    let engine = simulation(0).build().unwrap();
    let mut g = Graph::new();
    g.state("weights", waves(&[64, 64]));
    add_ops(&mut g, "BatchMatMul broadcast=1 scalar_dot=1 | x weights | y");
    let net = engine.load(g).batching(Batching::new(8, ms(1)).pad("x", 1).trim("y", 1, "x", 1)).wait().unwrap();
    engine.tracer().start(Sampling::every_run()).unwrap();
    let work = |lengths: &[usize]| {
        together(&engine, &net, "x", &Vec::from_iter(lengths.iter().map(|&length| waves(&[1, length, 64]))));
        let trace = engine.tracer().take();
        assert_eq!(trace.runs().len(), 1);
        trace.report().unwrap().working
    };
    assert_eq!(work(&[197, 1, 1, 1]), work(&[200]));
    assert!(work(&[200]) > work(&[100]));
}

#[test]
fn an_unpadded_batch_stays_right_where_ops_do_not_go_by_rows() {
    let engine = simulation(0).build().unwrap();
    for (ops, weights) in
        [("Relu | product | y", &[3, 4, 4][..]), ("QuantizeLinear axis=1 | product scales | y", &[4, 4])]
    {
        let mut g = Graph::new();
        g.state("weights", waves(&[4, 4]));
        g.state("scales", floats(&[0.5, 0.25]));
        add_ops(&mut g, &format!("BatchMatMul broadcast=1 scalar_dot=1 | x weights | product\n{ops}"));
        let net = engine.load(g.clone()).batching(Batching::new(8, ms(1)).pad("x", 1)).wait().unwrap();
        let alone = engine.load(g).workspace(net.workspace()).wait().unwrap();
        assert!(net.plan().is_unpadded());
        net.workspace().swap().insert("weights", waves(weights)).wait().unwrap();
        let requests = [waves(&[1, 1, 4]), waves(&[1, 1, 4])];
        let shapes = |net| -> Vec<_> {
            let answers = together(&engine, net, "x", &requests).into_iter();
            answers.map(|answer| answer.ok().map(|outputs| outputs.tensor("y").unwrap().shape().to_vec())).collect()
        };
        assert_eq!(shapes(&net), shapes(&alone));
    }
}
