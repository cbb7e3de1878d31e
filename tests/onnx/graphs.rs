//! Inputs, outputs and names, and what is said of a model that cannot run.

use ringmail::{Engine, ErrorKind, Graph, Tensor};

use crate::support::*;
use crate::writer::*;

fn add_bias() -> Message {
    let inputs = [declared("x", FLOAT, "batch 2"), declared("bias", FLOAT, "2")];
    model(graph("", nodes("Add x bias -> y"), "y").all(11, inputs).weight("bias", vec![1f32, 2.0]))
}

#[test]
fn each_run_is_checked_against_the_declared_inputs() {
    let net = load(Graph::from_bytes(add_bias()).unwrap());
    assert_eq!(net.input_names().collect::<Vec<_>>(), ["x"]);
    let run = |x: Tensor| net.run().input("x", x).wait();
    for rows in [1, 3, 0] {
        let outputs = run(floats(&[rows, 2], &vec![1.0; rows * 2])).unwrap();
        assert_eq!(*outputs.tensor("y").unwrap(), floats(&[rows, 2], &[2.0, 3.0].repeat(rows)));
    }
    assert_fails(run(Tensor::new([1, 2], vec![0f64; 2]).unwrap()), "the input `x` is float64, expected float32");
    assert_fails(run(floats(&[2], &[0.0; 2])), "the input `x` is [2], expected [batch, 2]");
    assert_eq!(run(floats(&[2, 1], &[0.0; 2])).unwrap_err().kind(), ErrorKind::BadInput);
    assert_fails(net.run().input("x", 1u8).wait(), "holds u8, expected a tensor");
}

#[test]
fn an_initializer_can_be_swapped_or_given_to_each_run() {
    let (x, bias) = (floats(&[1, 2], &[0.0; 2]), floats(&[2], &[7.0, 8.0]));
    let engine = Engine::builder().workers(1).build().unwrap();
    let load = || engine.load(Graph::from_bytes(add_bias()).unwrap());
    let (given, swapped) = (load().inputs(["x", "bias"]).wait().unwrap(), load().wait().unwrap());
    swapped.workspace().swap().set("bias", bias.clone()).wait().unwrap();
    for run in [given.run().input("bias", bias), swapped.run()] {
        assert_eq!(*run.input("x", x.clone()).wait().unwrap().tensor("y").unwrap(), floats(&[1, 2], &[7.0, 8.0]));
    }
}

#[test]
fn a_model_can_be_included_twice() {
    let part = graph("x", nodes("Clip x _ most -> y"), "y").weight("most", Tensor::scalar(3f32));
    let part = Graph::from_bytes(model(part)).unwrap();
    let mut g = Graph::new();
    let first = g.include("a", Graph::from_bytes(add_bias()).unwrap()).output("y");
    let second = g.include("b", part.clone()).bind("x", first).output("y");
    let third = g.include("c", part).bind("x", second).output("y");
    g.output("y", third);
    let net = load(g);
    let outputs = net.run().input("a/x", floats(&[1, 2], &[-5.0, 5.0])).wait().unwrap();
    assert_eq!(*outputs.tensor("y").unwrap(), floats(&[1, 2], &[-4.0, 3.0]));
    assert_fails(net.run().input("a/x", Tensor::scalar(1f32)).wait(), "the input `a/x` is [], expected [batch, 2]");
}

#[test]
fn plans_and_errors_use_the_files_own_words() {
    let ops = [node("Identity a -> c").with(3, "first"), node("Sum c b -> y").with(3, "second")];
    let model = model(graph("a b", ops, "y"));
    let plan = load(Graph::from_bytes(&model).unwrap()).plan();
    let listed: Vec<_> = plan.ops().map(|op| (op.op_type(), op.name())).collect();
    assert_eq!(listed, [("Identity", "first"), ("Sum", "second")]);
    let inputs = [("a", floats(&[2], &[0.0; 2])), ("b", floats(&[3], &[0.0; 3]))];
    assert_fails(try_run(&model, &inputs), "op 1 (Sum, `second`) on cpu: `b` is [3]");
}

#[test]
fn a_constant_may_have_any_form() {
    let forms = [
        ("value", message().int(20, 4).with(5, raw_tensor("", &floats(&[1, 1], &[4.0]))), floats(&[1, 1], &[4.0])),
        ("value_float", float(0.5), Tensor::scalar(0.5f32)),
        ("value_floats", message().int(20, 6).float(7, 1.0), floats(&[1], &[1.0])),
        ("value_int", message().int(20, 2), Tensor::scalar(0i64)),
        ("value_ints", ints(&[1, -2]), vec![1i64, -2].into()),
        ("value_string", message().int(20, 3).with(4, "a"), Tensor::scalar("a".to_string())),
        ("value_strings", message().int(20, 8).with(9, "a"), vec!["a".to_string()].into()),
    ];
    for (name, value, expected) in forms {
        assert_eq!(run(&model(graph("", [node("Constant -> y").set(name, value)], "y")), &[]), [expected]);
    }
}

#[test]
fn nodes_may_be_listed_out_of_order() {
    let model = model(graph("x", nodes("Mul b a -> y; Add a x -> b; Relu x -> a"), "y x"));
    assert_eq!(run(&model, &[("x", Tensor::scalar(3f32))]), [18f32, 3.0].map(Tensor::scalar));
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    const LEN: usize = 20_000;
    let chain = (0..LEN).rev().map(|index| node(&format!("Neg v{index} -> v{}", index + 1)));
    let model = model(graph("v0", chain, &format!("v{LEN}")));
    assert_eq!(run(&model, &[("v0", Tensor::scalar(2f32))]), [Tensor::scalar(2f32)]);
}

#[test]
fn all_that_is_missing_is_listed_once() {
    let branch = || body(graph("", nodes("Unheard x -> inner"), "inner"));
    let ops = [
        node("Unheard x -> a").with(3, "first"),
        node("example.Other a -> b"),
        node("Relu b -> c").set("slope", float(1.0)),
        node("Cast c -> d").set("to", int(14)),
        node("If x -> y").set("then_branch", branch()).set("else_branch", branch()),
    ];
    let sparse = message().with(1, "few").with(2, message().with(8, message()));
    let graph = graph("x", ops, "y").with(11, sparse).with(5, tensor("w", 15, &[2]).with(9, [0]));
    let expected = "the model needs what is not supported:
  - sparse inputs and outputs: once, in the input `few`
  - the type complex128: once, in the initializer `w`
  - the op `Unheard`: 3 times, first in node 0 (Unheard, `first`)
  - the op `Other` of the domain `example`: once, in node 1 (Other, `b`)
  - `Relu` with the attribute `slope`: once, in node 2 (Relu, `c`)
  - the type complex64: once, in node 3 (Cast, `d`)";
    assert_eq!(Graph::from_bytes(model(graph)).unwrap_err().to_string(), expected);
}

#[test]
fn an_opset_must_be_known() {
    let at = |opset| model_at(opset, graph("x", nodes("Add x x -> y"), "y"));
    assert_eq!(run(&at(7), &[("x", Tensor::scalar(1f32))]), [Tensor::scalar(2f32)]);
    assert_refused(&at(6), "`Add` of opset 6 (it runs from 7 on)");
    assert_refused(&at(1000), "opset 1000 (the newest known is");
}

#[test]
fn a_malformed_graph_names_the_node() {
    for (lines, expected) in [
        ("Relu z -> y", "node 0 (Relu, `y`): `z` is missing"),
        ("Relu b -> y; Relu y -> b", "node 0 (Relu, `y`): `b` is missing"),
        ("Relu x -> y; Neg x -> y", "node 1 (Neg, `y`): `y` is given a value twice"),
        ("Relu x -> z", "the output `y` is missing"),
        ("Add x -> y", "has 1 input, expected 2"),
    ] {
        assert_refused(&model(graph("x", nodes(lines), "y")), expected);
    }
}

#[test]
fn an_input_that_is_bound_to_a_model_is_checked_as_the_model_declares() {
    let mut g = Graph::new();
    let rows = g.input::<Tensor>("rows");
    g.include("model", Graph::from_bytes(add_bias()).unwrap()).bind("x", rows);
    let error = load(g).run().input("rows", floats(&[2], &[0.0; 2])).wait().unwrap_err();
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::BadInput, "the input `rows` is [2], expected [batch, 2]")
    );
}

#[test]
fn an_input_that_is_changed_before_a_model_reads_it_is_not_held_to_its_type() {
    let (mut g, mut then) = (Graph::new(), Graph::new());
    let (rows, yes) = (g.input::<Tensor>("rows"), g.state("yes", Tensor::scalar(true)));
    then.op("Alias").input("fitting").output("rows");
    g.state("fitting", floats(&[1, 2], &[0.0; 2]));
    g.branch(yes, then, Graph::new());
    g.include("model", Graph::from_bytes(add_bias()).unwrap()).bind("x", rows);
    load(g).run().input("rows", floats(&[2], &[0.0; 2])).wait().unwrap();
}

#[test]
fn nodes_that_differ_in_the_sign_of_a_zero_are_not_merged() {
    let of_float = |output: &str, zero: f32| {
        node(&format!("Pad x -> {output}")).set("pads", ints(&[0, 1])).set("value", float(zero))
    };
    let of_tensor = |output: &str, zero: f32| {
        let value = message().int(20, 4).with(5, raw_tensor("", &floats(&[1], &[zero])));
        node(&format!("ConstantOfShape shape -> {output}")).set("value", value)
    };
    for (make, input) in [
        (&of_float as &dyn Fn(&str, f32) -> Message, ("x", floats(&[0], &[]))),
        (&of_tensor, ("shape", vec![1i64].into())),
    ] {
        let all = [vec![make("a", 0.0), make("b", -0.0)], nodes("Reciprocal a -> y; Reciprocal b -> z")].concat();
        let expected = [f32::INFINITY, f32::NEG_INFINITY].map(|value| floats(&[1], &[value]));
        assert_gives(&model_at(10, graph(input.0, all, "y z")), &[input], &expected);
    }
}
