use ringmail::{Engine, Graph, Net, Result, Tensor};

use crate::writer::Message;

pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

pub fn load(graph: Graph) -> Net {
    Engine::builder().workers(2).build().unwrap().load(graph).wait().unwrap()
}

/// The outputs of one run, in the model's order.
pub async fn outputs_of(net: &Net, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let outputs = inputs.iter().fold(net.run(), |run, (name, tensor)| run.input(name, tensor.clone())).await?;
    net.output_names().map(|name| outputs.tensor(name).cloned()).collect()
}

pub fn try_run(model: &Message, inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
    let engine = Engine::builder().workers(2).build()?;
    let net = engine.load(Graph::from_bytes(model)?).wait()?;
    engine.block_on(outputs_of(&net, inputs))
}

#[track_caller]
pub fn run(model: &Message, inputs: &[(&str, Tensor)]) -> Vec<Tensor> {
    try_run(model, inputs).unwrap()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "expected {expected:?} in: {message}");
}

#[track_caller]
pub fn assert_refused(model: &Message, expected: &str) {
    assert_fails(Graph::from_bytes(model), expected);
}
