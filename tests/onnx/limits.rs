//! Small models that ask for much.

use ringmail::{Engine, Graph, Limits, Tensor};

use crate::support::*;
use crate::writer::*;

#[test]
fn nodes_and_declarations_are_counted_as_they_are_read() {
    let read = |main, ops| Graph::from_bytes_with_limits(model(main), &Limits::new().ops(ops));
    let three = || graph("x", nodes("Neg x -> a; Neg a -> b; Neg b -> y"), "y");
    read(three(), 3).unwrap();
    assert_fails(read(three(), 2), "the net has more than the limit of 2 ops (`limits.ops`)");
    assert_fails(read(three().all(11, vec![message(); 2000]), 2000), "more than 2000 weights, inputs, outputs");
    let wordy = (0..1001).fold(node("Neg x -> y"), |node, _| node.set("a", int(1)));
    assert_refused(&model(graph("x", [wordy], "y")), "a node's argument count is over 1000");
}

#[test]
fn sparse_tensors_count_as_dense_ones() {
    let sparse = |name: &str, len: i64| {
        let values = tensor(name, FLOAT, &[1]).float(4, 1.0);
        message().with(1, values).with(2, tensor("", INT64, &[1]).int(7, 0)).int(3, len)
    };
    assert_refused(&model(graph("", [], "w").with(15, sparse("w", 1 << 40))), "over the limit of 8192 MB");
    let several = model(graph("", [], "a").all(15, ["a", "b", "c"].map(|name| sparse(name, 1 << 18))));
    let read = |size| Graph::from_bytes_with_limits(&several, &Limits::new().file_mb(size));
    read(4).unwrap();
    assert_fails(read(2), "the file unpacks to at least 3 MB, over the limit of 2 MB (`limits.file_mb`)");
}

#[test]
fn external_data_counts_only_when_it_is_read_again_and_again() {
    let folder = tempfile::tempdir().unwrap();
    let open = |names: &[&str], len: i64| {
        let place = message().with(1, "location").with(2, "données.bin");
        let weights = names.iter().map(|name| tensor(name, FLOAT, &[len]).int(14, 1).with(13, &place));
        std::fs::write(folder.path().join("model.onnx"), model(graph("", [], "a").all(5, weights))).unwrap();
        Graph::open_with_limits(folder.path().join("model.onnx"), &Limits::new().file_mb(1))
    };
    std::fs::write(folder.path().join("données.bin"), vec![0; 2 << 20]).unwrap();
    open(&["a"], 1 << 19).unwrap();
    assert_fails(open(&["a", "b"], 1 << 19), "`limits.file_mb`");

    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 9\n", 0);
    std::fs::write(folder.path().join("données.bin"), pointer).unwrap();
    [2, 1 << 19].into_iter().for_each(|len| assert_fails(open(&["a"], len), "the file is a Git LFS pointer"));
}

#[test]
fn an_endless_loop_cannot_stack_for_ever() {
    let main = graph("x", [node("Loop _ _ -> all").set("body", body(graph("i c", nodes("Neg x -> y"), "c y")))], "all");
    let engine = Engine::builder().workers(1).limits(Limits::new().tensor_mb(1)).build().unwrap();
    let net = engine.load(Graph::from_bytes(model(main)).unwrap()).wait().unwrap();
    assert_fails(net.run().input("x", Tensor::scalar(1f32)).wait(), "1025 turns of the body's `y` would take 2 MB");
}

#[test]
fn the_deepest_nesting_that_can_be_allowed_runs_on_a_usual_stack() {
    let nest = |depth| {
        let level = |inner, _| graph("i c", [node("Loop n _ -> y").set("body", body(inner))], "c y");
        let inner = (1..depth).fold(graph("i c", nodes("Neg x -> y"), "c y"), level);
        model(graph("x n", [node("Loop n _ -> y").set("body", body(inner))], "y"))
    };
    let limits = Limits::new().nesting(usize::MAX);
    assert_fails(Graph::from_bytes_with_limits(nest(65), &limits), "nested more than 64 deep (`limits.nesting`)");
    let engine = Engine::builder().workers(1).limits(limits.clone()).host("far", "simulated").build().unwrap();
    for device in ["cpu", "far/cpu"] {
        let load = engine.load(Graph::from_bytes_with_limits(nest(64), &limits).unwrap());
        let net = load.place_ops(.., device.parse().unwrap()).wait().unwrap();
        let outputs = net.run().input("x", Tensor::scalar(1f32)).input("n", Tensor::scalar(1i64)).wait().unwrap();
        assert_eq!(*outputs.tensor("y").unwrap(), floats(&[1; 64], &[-1.0]));
    }
}

#[test]
fn a_tensor_of_strings_is_held_to_the_limit_and_to_its_shape() {
    const STRING: i64 = 8;
    let strings = |len, given| model(graph("", [], "w").with(5, tensor("w", STRING, &[len]).all(6, vec![""; given])));
    let read = |model| Graph::from_bytes_with_limits(model, &Limits::new().tensor_mb(1));
    read(strings(100, 100)).unwrap();
    assert_fails(read(strings(100_000, 100_000)), "over the limit of 1 MB (`limits.tensor_mb`)");
    assert_fails(read(strings(2, 100_000)), "has 100000 strings, expected 2");
}
