//! Reads a trace file, and checks all that a report relies on.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{FORMAT, OtherData, VERSION};
use crate::record::{Outline, Recording, RunRecord, Span};

/// About 146 years, so that the sum of two times fits.
const LATEST_NS: u64 = 1 << 62;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with `traceEvents`")]
struct Preview {
    #[serde(default)]
    other_data: Stamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stamp {
    format: String,
    version: serde_json::Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    trace_events: Vec<Event>,
    other_data: OtherData<Outline, RunRecord>,
}

#[derive(Deserialize)]
struct Event {
    ts: Option<f64>,
    dur: Option<f64>,
    #[serde(default)]
    args: Args,
}

#[derive(Default, Deserialize)]
struct Args {
    record: Option<usize>,
    step: Option<u32>,
    stream: Option<u32>,
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| format!("not a valid trace: {error}"))
}

/// Reads what [`write_chrome`](super::write_chrome) wrote.
pub fn read_chrome(json: &[u8]) -> Result<Recording, String> {
    let foreign = "not a trace that ringmail wrote: a report needs the waits that it keeps under `otherData`";
    if json.trim_ascii_start().starts_with(b"[") {
        return Err(foreign.into());
    }
    let stamp = parse::<Preview>(json)?.other_data;
    if stamp.format != FORMAT {
        return Err(foreign.into());
    }
    if !stamp.version.is_u64() {
        return Err(format!("not a valid trace: its `version` is {}, expected a whole number", stamp.version));
    }
    if !stamp.version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version)) {
        return Err(format!("the trace has version {}, but this ringmail reads only 1 to {VERSION}", stamp.version));
    }
    let File { trace_events, other_data: OtherData { engine, nets, runs, .. } } = parse(json)?;
    let nets: Vec<_> = each("net", nets, check_net)?;
    let mut runs = each("run", runs, |(net, run)| {
        let net = nets.get(net).ok_or(format!("its net is {net}, but the trace has {}", nets.len()))?.clone();
        let is_in_order = run.asked <= run.start && run.start <= run.end && run.end <= LATEST_NS;
        is_in_order.then_some(RunRecord { net, ..run }).ok_or("its times are out of order or out of range".into())
    })?;
    each("event", trace_events, |event| add_span(&mut runs, &event))?;
    let runs = each("run", runs, |mut run| {
        run.spans.sort_unstable_by_key(|span| span.step);
        match run.spans.windows(2).find(|pair| pair[0].step == pair[1].step) {
            Some(pair) => Err(format!("step {} has two events, expected one", pair[0].step)),
            None => Ok(Arc::new(run)),
        }
    })?;
    if engine.workers == 0 {
        return Err("`workers` is 0, expected 1 or more".into());
    }
    Ok(Recording { runs, ..engine })
}

fn each<T, U>(what: &str, items: Vec<T>, mut check: impl FnMut(T) -> Result<U, String>) -> Result<Vec<U>, String> {
    let checked = items.into_iter().enumerate();
    checked.map(|(place, item)| check(item).map_err(|why| format!("{what} {place} of the trace: {why}"))).collect()
}

fn check_net(net: Outline) -> Result<Arc<Outline>, String> {
    match net.steps.iter().enumerate().position(|(step, node)| node.waits.iter().any(|wait| wait.step >= step)) {
        Some(step) => Err(format!("step {step} waits for a step that is not earlier")),
        None if net.workers == 0 => Err("`workers` is 0, expected 1 or more".into()),
        None => Ok(Arc::new(net)),
    }
}

fn add_span(runs: &mut [RunRecord], event: &Event) -> Result<(), String> {
    let Some((record, step)) = event.args.record.zip(event.args.step) else { return Ok(()) };
    let count = runs.len();
    let run = runs.get_mut(record).ok_or(format!("`record` is {record}, but the trace has {count} runs"))?;
    if step as usize >= run.net.steps.len() {
        return Err(format!("`step` is {step}, but its net has {}", run.net.steps.len()));
    }
    let nanos = |key: &str, micros: Option<f64>| match micros.map(|micros| (micros * 1e3).round()) {
        Some(nanos) if (0.0..=LATEST_NS as f64).contains(&nanos) => Ok(nanos as u64),
        _ => Err(format!("`{key}` is missing or out of range, expected 0 or more microseconds")),
    };
    let start = nanos("ts", event.ts)?;
    let end = start + nanos("dur", event.dur)?;
    // Floats lose nanoseconds after some weeks, so the run is stretched to hold its spans.
    (run.asked, run.start, run.end) = (run.asked.min(start), run.start.min(start), run.end.max(end));
    run.spans.push(Span { step, lane: event.args.stream.unwrap_or(Span::AWAITED), start, end });
    Ok(())
}
