//! The back end, through the `ort` crate.

mod options;
mod runs;
mod values;
#[allow(dead_code, reason = "the ONNX tests use the rest")]
#[path = "../../../tests/onnx/writer.rs"]
mod writer;

use std::sync::LazyLock;

use ort::environment::Environment;
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use ort::value::{DynValue, Tensor};
use writer::{FLOAT, Message, declared, message, model, nodes};

fn builder() -> SessionBuilder {
    static ENVIRONMENT: LazyLock<Environment> = LazyLock::new(|| {
        ringmail_ort::set_engine(ringmail::Engine::builder().workers(2).simulate_gpus(1).build().unwrap());
        assert!(ort::set_api(ringmail_ort::api()));
        ort::init().build().unwrap()
    });
    Session::builder(&ENVIRONMENT).unwrap()
}

/// `y` is `x * w`, and `negated` is `-z`.
fn two_heads_graph() -> Message {
    let vectors = |names: [&'static str; 2]| names.map(|name| declared(name, FLOAT, "n"));
    let graph = message().all(1, nodes("Mul x w -> y; Neg z -> negated"));
    graph.all(11, vectors(["x", "z"])).all(12, vectors(["y", "negated"]))
}

fn two_heads() -> Vec<u8> {
    model(two_heads_graph().weight("w", vec![2f32])).0
}

fn open(model: &[u8]) -> Session {
    builder().commit_from_memory(model).unwrap()
}

fn vector(elements: &[f32]) -> Tensor<f32> {
    Tensor::from_array(([elements.len()], elements.to_vec())).unwrap()
}

fn floats(value: &DynValue) -> Vec<f32> {
    value.try_extract_tensor().unwrap().1.to_vec()
}

/// What a session of [`two_heads`] makes of 1 and 2.
fn y(session: &mut Session) -> Vec<f32> {
    floats(&session.run(ort::inputs![vector(&[1.0, 2.0]), vector(&[0.0])]).unwrap()["y"])
}
