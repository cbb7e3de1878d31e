//! What the multi-GPU examples share: finding GPUs, making up numbers, checking answers and showing the load.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg32;
use ringmail::testing::Fault;
use ringmail::trace::Sampling;
use ringmail::{Device, Engine, EngineBuilder, Tensor};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// An engine and `N` of its GPUs: real ones if the machine has any, and simulated ones if not.
///
/// Only simulated ones suffer the `fault`.
pub fn engine_with_gpus<const N: usize>(fault: Option<Fault>) -> Result<(Engine, [Device; N])> {
    let probe = Engine::builder().build()?;
    let engine = if let Some(why) = probe.why_no_cuda() {
        println!("Running on simulated GPUs, because {why}:");
        fault.into_iter().fold(Engine::builder().simulate_gpus(N), EngineBuilder::fault).build()?
    } else {
        println!("Running on CUDA GPUs:");
        // Where there are too few cards, several GPUs share one.
        let cards = 0..probe.devices().len() as u32 - 1;
        Engine::builder().cuda_cards(cards.cycle().take(N)).build()?
    };
    let gpus = &engine.devices()[1..];
    for gpu in gpus {
        println!("  {}  {}", gpu.device(), gpu.description());
    }
    Ok((engine, std::array::from_fn(|index| gpus[index].device())))
}

/// Does `work`, and prints how busy its runs kept each device.
pub fn showing_load<T>(engine: &Engine, work: impl FnOnce() -> T) -> Result<T> {
    engine.tracer().start(Sampling::every_run())?;
    let outcome = work();
    engine.tracer().stop();
    let overview = engine.tracer().take().report()?.trace;
    let note = if overview.simulated { " (the GPUs' figures are simulated)" } else { "" };
    println!("How busy each device was{note}:");
    for load in overview.devices {
        let (device, percent) = (load.device.to_string(), 100.0 * load.load);
        println!("  {device:9}  busy {:>9.1?} ({percent:4.1}%), copying {:.1?}", load.busy, load.copying);
    }
    Ok(outcome)
}

/// A matrix of numbers between `-limit` and `limit`. The same seed gives the same one.
pub fn random(shape: [usize; 2], limit: f32, seed: usize) -> Tensor {
    let mut rng = Pcg32::seed_from_u64(seed as u64);
    let elements = (0..shape[0] * shape[1]).map(|_| rng.random_range(-limit..limit)).collect();
    Tensor::new(shape, elements).expect("the elements fill the shape")
}

/// First weights for a fully connected layer, scaled so that values keep their size through it and a `Relu`.
pub fn weights(inputs: usize, outputs: usize, seed: usize) -> Tensor {
    random([outputs, inputs], (6.0 / inputs as f32).sqrt(), seed)
}

/// A first bias for a fully connected layer.
pub fn bias(outputs: usize) -> Tensor {
    Tensor::from(vec![0.01f32; outputs])
}

/// Fails unless the GPUs' answer is the CPU's, up to the rounding of sums.
pub fn check_against_cpu(on_gpus: &Tensor, on_cpu: &Tensor) -> Result {
    let (got, expected) = (on_gpus.as_slice::<f32>()?, on_cpu.as_slice::<f32>()?);
    let tolerance = 1e-3 * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    if on_gpus.shape() == on_cpu.shape() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance) {
        return Ok(());
    }
    Err(format!("the GPUs gave {on_gpus:?}, but the CPU gave {on_cpu:?}").into())
}
