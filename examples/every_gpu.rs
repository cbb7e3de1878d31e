//! Serves an ONNX model on every GPU behind one handle, and goes on when one of them is lost.
//!
//! ```sh
//! cargo run --release --example every_gpu -- model.onnx inputs.npz
//! ```
//!
//! Simulated GPUs lose one on purpose. Real ones are left alone, and the same code copes if one fails.

#[allow(dead_code)]
mod support;

use futures_util::future::try_join_all;
use ringmail::testing::Fault;
use ringmail::{DType, Device, Graph, Net, Tensor, npy};
use support::{Result, check_against_cpu, engine_with_gpus};

const CALLERS: usize = 12;
const REQUESTS_EACH: usize = 4;

async fn ask(net: &Net, inputs: &[(String, Tensor)]) -> ringmail::Result<ringmail::Outputs> {
    inputs.iter().fold(net.run(), |run, (name, tensor)| run.input(name, tensor.clone())).await
}

fn main() -> Result {
    let [model, inputs] = <[String; 2]>::try_from(Vec::from_iter(std::env::args().skip(1)))
        .map_err(|_| "expected two arguments: MODEL.onnx INPUTS.npz")?;
    let (model, inputs) = (Graph::open(model)?, npy::read_archive(inputs)?);
    let (engine, _) = engine_with_gpus::<4>(Some(Fault::lose(Device::gpu(1)).at_random(0.2)))?;
    let expected = engine.block_on(ask(&engine.load(model.clone()).wait()?, &inputs))?;

    let net = engine.load(model).replicas(["gpus"]).wait()?;
    let caller = async |_| -> Result {
        for _ in 0..REQUESTS_EACH {
            let outputs = ask(&net, &inputs).await?;
            for name in net.output_names() {
                match (outputs.tensor(name)?, expected.tensor(name)?) {
                    (got, expected) if got.dtype() == DType::F32 => check_against_cpu(got, expected)?,
                    (got, expected) => assert_eq!(got.shape(), expected.shape()),
                }
            }
        }
        Ok(())
    };
    engine.block_on(try_join_all((0..CALLERS).map(caller)))?;

    let stats = net.stats();
    println!(
        "{} requests were answered and {} failed. The net is {:?}.",
        stats.succeeded(),
        stats.failed(),
        net.health()
    );
    for replica in net.replicas() {
        let state = replica.why_down().unwrap_or("up");
        println!("  {}  answered {:2}, passed on {}: {state}", replica.name(), replica.succeeded(), replica.faults());
    }
    Ok(())
}
