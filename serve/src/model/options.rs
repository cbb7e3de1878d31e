//! Where a model runs and how it is batched, so that it is quick with no tuning.

use std::time::Duration;

use ringmail::{Batching, Device, Engine, Load, State};

use super::signature::{Port, Signature};
use crate::compute::cores;
use crate::error::{Result, invalid};
use crate::settings::{Count, ModelSettings, StateSettings};

/// Batching allows an input with no rows this many numbers.
const MOST_SHARED: usize = 64;
/// One run computes while the next is copied in.
const RUNS_ON_A_GPU: usize = 2;
/// A CPU's products are at full speed with so many tokens, and more would only make each request wait longer.
const TOKENS_ON_A_CPU: usize = 512;
const TOKENS_ON_A_GPU: usize = 16_384;

/// Where a model runs: where its settings say, or else on every GPU that works, or else on the CPU.
fn devices(engine: &Engine, settings: &ModelSettings) -> Vec<Device> {
    if let Some(device) = settings.place {
        return vec![device];
    }
    let healthy = engine.devices().into_iter().filter(|info| info.is_healthy()).map(|info| info.device());
    let gpus: Vec<_> = healthy.filter(|device| device.gpu_index().is_some()).collect();
    if gpus.is_empty() { vec![Device::CPU] } else { gpus }
}

/// Also says whether that is on GPUs.
fn place(engine: &Engine, load: Load, settings: &ModelSettings) -> (Load, bool) {
    let devices = devices(engine, settings);
    let load = match devices[..] {
        [device] => load.place(device),
        _ => load.replicas(devices.iter().map(Device::to_string)),
    };
    (settings.precision.into_iter().fold(load, Load::precision), devices[0].gpu_index().is_some())
}

pub(super) fn decoder(engine: &Engine, load: Load, settings: &ModelSettings) -> Load {
    let (load, _) = place(engine, load.pages(settings.pages_mb.mb()), settings);
    settings.max_runs.map(Count::get).into_iter().fold(load, Load::max_runs_per_replica)
}

/// The most tokens in a batch of texts.
pub(super) fn batch_tokens(engine: &Engine, settings: &ModelSettings) -> usize {
    let usual = if devices(engine, settings)[0].gpu_index().is_some() { TOKENS_ON_A_GPU } else { TOKENS_ON_A_CPU };
    settings.max_batch_tokens.map_or(usual, Count::get)
}

pub(super) fn tensors(
    engine: &Engine,
    load: Load,
    declared: &Signature,
    settings: &ModelSettings,
    batching: Option<Batching>,
) -> Result<Load> {
    let (mut load, is_on_gpus) = place(engine, load, settings);
    let runs = if is_on_gpus { RUNS_ON_A_GPU } else { cores() };
    // Requests beyond these wait, and that is when batches fill. So a lone request waits for nobody.
    load = load.max_runs_per_replica(settings.max_runs.map_or(runs, Count::get));
    for state in &settings.state {
        load = load.session_state(pair(state, declared)?);
    }
    Ok(batching.into_iter().fold(load, Load::batching))
}

fn pair(state: &StateSettings, declared: &Signature) -> Result<State> {
    let StateSettings { input, output, append_axis, set_once, .. } = state;
    let pair = match (*append_axis, set_once) {
        (None, false) => State::replaced(output, input),
        (Some(axis), false) => State::appended(output, input, axis),
        (None, true) => State::set_once(output, input),
        (Some(_), true) => return Err(invalid(format_args!("the state `{input}` has both append_axis and set_once"))),
    };
    let first_free =
        |port: &Port| (0..port.rank()?).find(|&axis| port.free(axis).is_some() && Some(axis) != *append_axis);
    let row_axis = state.row_axis.or_else(|| first_free(declared.input(input)?));
    Ok(row_axis.into_iter().fold(pair, State::row_axis))
}

/// The engine proves whether rows stay apart. But it refuses a request whose inputs do not have equally many, so only
/// a model that declares them so is batched.
pub(super) fn batching(declared: &Signature, settings: &ModelSettings) -> Option<Batching> {
    let is_state = |port: &Port| settings.state.iter().any(|state| state.input == port.name);
    let is_shared = |port: &Port| port.fixed_len().is_some_and(|len| len <= MOST_SHARED);
    let with_rows = declared.inputs.iter().filter(|port| !is_state(port) && !is_shared(port));
    let rows: Vec<&str> = with_rows.map(|port| port.free(0)).collect::<Option<_>>()?;
    let (first, others) = rows.split_first()?;
    let is_named = first.chars().any(char::is_alphabetic);
    if settings.max_batch.get() == 1 || !others.iter().all(|name| is_named && name == first) {
        return None;
    }
    Some(Batching::new(settings.max_batch.get(), Duration::from_micros(settings.max_delay_us.into())))
}
