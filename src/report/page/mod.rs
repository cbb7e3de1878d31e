//! The report as one page that needs nothing else.
//!
//! Names reach it only as JSON in which `<` is escaped, and its scripts show them only as text.

use std::collections::HashMap;
use std::sync::Arc;

use ringmail_trace::{Node, Recording, RunRecord, Tracks};
use serde_json::{Value, json};

use super::nets::Nets;
use super::path::Path;
use super::requests::Requests;

pub(crate) fn html(recording: &Recording, run: &RunRecord) -> String {
    let data = json!({ "report": super::analyse(recording, run), "timeline": timeline(recording, run) });
    format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        data = data.to_string().replace('<', "\\u003c"),
        script = concat!(include_str!("words.js"), include_str!("timeline.js"), include_str!("tables.js")),
    )
}

/// Every span of the recording, by track and in order of start. Times are nanoseconds since `run` was asked for.
fn timeline(recording: &Recording, run: &RunRecord) -> Value {
    let since_request = |time: u64| time.wrapping_sub(run.asked).cast_signed();
    let nets = Nets::of(recording);
    let path = Path::of(recording, &Requests::of(recording), &nets, run).innermost;
    let critical: HashMap<_, usize> = path.into_iter().map(|(run, span)| (run.id, span.step)).zip(0..).collect();

    let tracks = Tracks::new(recording);
    let mut spans = vec![Vec::new(); tracks.all.len()];
    let (mut steps, mut first_steps) = (Vec::new(), HashMap::new());
    for (other, places) in recording.runs.iter().zip(&tracks.of) {
        let first_step = *first_steps.entry(Arc::as_ptr(&other.net)).or_insert_with(|| {
            let net = nets.name_of(other);
            let describe = |it: &Node| json!([it.op_type, it.name, it.ops, it.is_copy(), it.shard, it.branch, net]);
            steps.extend(other.net.steps.iter().map(describe));
            steps.len() - other.net.steps.len()
        });
        for (span, &track) in other.spans.iter().zip(places) {
            let on_path = critical.get(&(other.id, span.step));
            let step = first_step + span.step as usize;
            spans[track as usize].push((since_request(span.start), span.duration(), step, other.number, on_path));
        }
    }
    // A fan-out has many rows of ops that only wait, which would push the devices out of sight.
    let mut tracks: Vec<_> = tracks.all.iter().zip(spans).collect();
    tracks.sort_by_key(|(track, _)| track.is_awaited);
    let tracks = tracks.into_iter().map(|(track, mut spans)| {
        spans.sort_unstable();
        json!({ "name": format!("{} {}", track.device, track.name), "spans": spans })
    });
    json!({
        "tracks": tracks.collect::<Vec<_>>(),
        "steps": steps,
        "first": recording.runs.iter().map(|run| since_request(run.asked)).min(),
        "last": recording.runs.iter().map(|run| since_request(run.end)).max(),
    })
}
