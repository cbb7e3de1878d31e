//! What a model tells without its weights.

use ringmail::{DType, Dimension, Engine, Graph, ModelInfo, Result};

use crate::support::{assert_fails, floats};
use crate::writer::{FLOAT, HALF, INT64, Message, body, declared, graph, message, model, node, nodes, tensor};

fn inspect(model: &Message) -> Result<ModelInfo> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("m.onnx"), model).unwrap();
    Engine::builder().workers(1).build()?.inspect(folder.path().join("m.onnx")).wait()
}

#[test]
fn it_gives_the_declared_types_and_the_metadata_as_an_opened_graph_does() {
    let inputs = [declared("x", HALF, "batch 3"), declared("w", FLOAT, "3")];
    let graph = graph("", nodes("Add x w -> y"), "").all(11, inputs).with(12, declared("y", HALF, "batch 3"));
    let property = |key, value: &[u8]| message().with(1, key).with(2, value);
    let properties = [property("names", b"{0: 'cat'}"), property("author", b"Zo\xeb")];
    let model = model(graph.weight("w", floats(&[3], &[1.0; 3]))).all(14, properties);

    let (info, graph) = (inspect(&model).unwrap(), Graph::from_bytes(&model).unwrap());
    let shape = [Dimension::Free("batch".into()), Dimension::Fixed(3)];
    let expected = ["x", "y"].map(|name| (name, Some(DType::F16), Some(&shape[..])));
    let blobs = info.inputs().chain(info.outputs()).chain(graph.declared_inputs()).chain(graph.declared_outputs());
    assert_eq!(Vec::from_iter(blobs.map(|it| (it.name(), it.dtype(), it.shape()))), [expected, expected].concat());
    assert_eq!((&*info.metadata()["names"], &*info.metadata()["author"]), ("{0: 'cat'}", "Zo\u{fffd}"));
    assert_eq!(info.metadata(), graph.metadata());
    assert!(info.unsupported().is_empty());
}

#[test]
fn weights_are_not_read() {
    let elsewhere = message().with(1, "location").with(2, "absent.bin");
    let huge = tensor("w", INT64, &[1 << 40]).with(13, elsewhere).int(14, 1);
    let info = inspect(&model(graph("x", nodes("Add x w -> y"), "y").with(5, huge))).unwrap();
    assert_eq!((info.inputs().len(), info.unsupported().len()), (1, 0));
}

#[test]
fn what_is_not_supported_is_listed_and_ops_in_bodies_are_counted() {
    let branch = |line| body(graph("", nodes(line), "out"));
    let choice =
        node("If x -> a").set("then_branch", branch("Relu x -> out")).set("else_branch", branch("my.Odd x -> out"));
    let complex = tensor("w", 14, &[2]).with(9, [0]);
    let info = inspect(&model(graph("x", [choice, node("Relu a -> y")], "y").with(5, complex))).unwrap();
    assert_eq!(format!("{:?}", info.op_counts()), r#"{"If": 1, "Odd": 1, "Relu": 2}"#);
    let expected = [
        "the type complex64: once, in the initializer `w`",
        "the op `Odd` of the domain `my`: once, in node 0 (Odd, `out`)",
    ];
    assert_eq!(info.unsupported(), expected);
}

#[test]
fn a_damaged_model_is_an_error_that_names_the_file() {
    assert_fails(inspect(&model(graph("x", nodes("Relu z -> y"), "y"))), "m.onnx: node 0 (Relu, `y`): `z` is missing");
}
