use ringmail::testing::Sim;
use ringmail::{Device, Engine, Graph, Net, Result, Tensor};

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

/// Checks a model on one real worker and on two, and in virtual time with and without a simulated GPU.
#[track_caller]
pub fn assert_gives(model: &Message, inputs: &[(&str, Tensor)], expected: &[Tensor]) {
    let scenario = async |engine: Engine, device| {
        let net = engine.load(Graph::from_bytes(model)?).place(device).await?;
        for _ in 0..2 {
            assert_eq!(outputs_of(&net, inputs).await?, expected, "on {device}");
        }
        Ok(())
    };
    for device in [Device::CPU, Device::gpu(0)] {
        Sim::gpus(1).seeds(0..3).explore(async |engine| scenario(engine, device).await).unwrap();
        for workers in [1, 2] {
            let engine = Engine::builder().workers(workers).simulate_gpus(1).build().unwrap();
            engine.block_on(scenario(engine.clone(), device)).unwrap();
        }
    }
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
