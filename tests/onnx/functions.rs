//! A model's own functions.

use ringmail::Tensor;

use crate::support::*;
use crate::writer::*;

#[test]
fn attributes_come_from_the_call_then_the_function_then_the_op() {
    let leak = function("Leak", "x", [node("LeakyRelu x -> y").set("alpha", reference("slope"))], "y");
    let outer = function("Outer", "x", [node("local.Leak x -> y").set("slope", reference("by"))], "y");
    let calls =
        [node("local.Outer x -> a").set("by", float(0.25)), node("local.Outer x -> b"), node("local.Leak x -> c")];
    let model = model(graph("x", calls, "a b c")).all(25, [outer.with(11, float(0.5).with(1, "by")), leak]);
    assert_eq!(run(&model, &[("x", Tensor::scalar(-1f32))]), [-0.25f32, -0.5, -0.01].map(Tensor::scalar));
}

#[test]
fn a_call_may_leave_out_inputs_and_outputs_and_has_names_of_its_own() {
    let limit = function("Limit", "x low high", nodes("Neg x -> a; Clip a low high -> y"), "a y x");
    let other = function("Limit", "x", nodes("Add x x -> y"), "y").with(13, "twice");
    let mut calls = nodes("local.Limit x _ x -> _ a same; local.Limit a -> _ b");
    calls.push(node("local.Limit x -> c").with(8, "twice"));
    let model = model(graph("x", calls, "a same b c")).all(25, [limit, other]);
    assert_eq!(run(&model, &[("x", Tensor::scalar(-2f32))]), [-2f32, -2.0, 2.0, -4.0].map(Tensor::scalar));
}

#[test]
fn a_function_has_its_own_opset() {
    let old = function("Old", "x", [node("Clip x -> y").set("max", float(1.0))], "y").with(9, message().int(2, 9));
    let model = model(graph("x", nodes("local.Old x -> y"), "y")).with(25, old);
    assert_eq!(run(&model, &[("x", Tensor::scalar(5f32))]), [Tensor::scalar(1f32)]);
}

#[test]
fn recursion_and_runaway_expansion_are_refused() {
    let calling = |functions: Vec<Message>| model(graph("x", nodes("local.F0 x -> y"), "y")).all(25, functions);
    let level = |number: usize, lines: String| function(&format!("F{number}"), "x", nodes(&lines), "y");
    let cycle = (0..2).map(|number| level(number, format!("local.F{} x -> y", 1 - number)));
    assert_refused(&calling(cycle.collect()), "the function `F0` calls itself");

    let deep = (0..1000).map(|number| level(number, format!("local.F{} x -> y", number + 1)));
    assert_refused(&calling(deep.collect()), "nested more than 32 deep");

    let doubling = |depth| {
        let levels = (0..depth).map(|at| level(at, format!("local.F{0} x -> a; local.F{0} a -> y", at + 1)));
        let leaf = function(&format!("F{depth}"), "x", [node("Unheard x -> y").set("long", ints(&[0; 30_000]))], "y");
        calling(levels.chain([leaf]).collect())
    };
    assert_refused(&doubling(30), "with its functions expanded, the net has more than the limit of 4000000 ops");
    assert_refused(&doubling(15), "functions expand to more than 488 MB");
}
