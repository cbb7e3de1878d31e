//! Files that are cut off, garbled or written in an unusual way.

use rand::{RngExt, SeedableRng};
use ringmail::{Engine, Graph, Tensor};

use crate::support::*;
use crate::writer::*;

/// A model with one of each kind of message, and its opset last.
fn sample() -> Message {
    let turn = graph("i c v", nodes("local.Twice v -> w"), "c w v");
    let sides = [("then_branch", "x"), ("else_branch", "bias")];
    let pick =
        sides.iter().fold(node("If go -> z"), |pick, (side, output)| pick.set(side, body(graph("", [], output))));
    let ops =
        [node("Loop n _ x -> y all").set("body", body(turn)), pick, node("LeakyRelu z -> r").set("alpha", float(0.5))];
    let main = graph("n go", ops, "y all r").with(11, declared("x", FLOAT, "rows 2")).weight("bias", vec![1f32, 2.0]);
    let main = main.with(5, tensor("listed", INT64, &[2]).ints(7, &[1, 2]));
    Message([message().with(25, function("Twice", "a", nodes("Add a a -> b"), "b")).0, model(main).0].concat())
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused() {
    let whole = model(graph("x", nodes("Add x w -> y"), "y").weight("w", vec![1f32; 50]));
    for len in 2..whole.0.len() {
        assert_fails(Graph::from_bytes(&whole.0[..len]), "cut off");
    }
}

#[test]
fn fields_may_come_in_any_order_among_unknown_ones() {
    let unusual = sample().with(99, "from the future").int(100, 1).float(101, 0.0);
    let inputs = [("n", Tensor::scalar(2i64)), ("go", Tensor::scalar(false)), ("x", floats(&[1, 2], &[1.0, -1.0]))];
    assert_eq!(run(&unusual, &inputs)[0], floats(&[1, 2], &[4.0, -4.0]));
}

#[test]
fn a_garbled_file_is_refused_or_planned_without_a_panic() {
    let (engine, sample) = (Engine::builder().workers(1).build().unwrap(), sample());
    let mut random = rand_pcg::Pcg64::seed_from_u64(7);
    let mut planned = 0;
    for _ in 0..2000 {
        let mut bytes = sample.0.clone();
        for _ in 0..random.random_range(1..3) {
            let (at, other) = (random.random_range(0..bytes.len()), bytes[random.random_range(0..bytes.len())]);
            bytes[at] = if random.random() { other } else { random.random() };
        }
        planned += usize::from(Graph::from_bytes(bytes).and_then(|graph| engine.load(graph).plan()).is_ok());
    }
    assert!((20..1000).contains(&planned), "{planned} were planned");
}
