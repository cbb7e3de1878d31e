//! Writes a trace file. What is the same in every run of a step is worded once, as files can have millions of events.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use ringmail_devices::{Device, DeviceInternals};
use serde::Serialize;
use serde_json::{Value, json};

use super::tracks::Tracks;
use super::{FORMAT, OtherData, VERSION};
use crate::record::{Member, Node, NodeKind, Recording, RunRecord, Span};

/// The process that holds runs and chains. Each device is another.
const RUNS_PID: u64 = 1;

fn pid(device: Device) -> u64 {
    let host = device.host_name().map_or(0, |host| 1_000_000 + 2000 * u64::from(host.number()));
    host + RUNS_PID + 1 + device.gpu_index().map_or(0, |index| u64::from(index) + 1)
}

/// Writes a recording as Chrome trace JSON.
pub fn write_chrome(recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
    let tracks = Tracks::new(recording);
    let mut text = Text(b"{\"traceEvents\":[\n".to_vec());
    text.names(&tracks);

    let (mut nets, mut runs, mut known) = (Vec::new(), Vec::new(), HashMap::new());
    let mut next_id = 0;
    for (place, (run, span_tracks)) in recording.runs.iter().zip(&tracks.of).enumerate() {
        let (net, openings) = known.entry(Arc::as_ptr(&run.net)).or_insert_with(|| {
            nets.push(&*run.net);
            (nets.len() - 1, run.net.steps.iter().enumerate().map(opening).collect::<Vec<_>>())
        });
        runs.push((*net, &**run));
        let mut events = RunEvents { text: &mut text, run, place, span_tracks, next_id: &mut next_id };
        events.run_and_chains();
        events.steps(openings);
        out.write_all(&text.0)?;
        text.0.clear();
    }
    out.write_all(&text.0)?;

    // Perfetto stops reading at a key that it does not know, so this comes last.
    out.write_all(b"\n],\n\"displayTimeUnit\":\"ns\",\n\"otherData\":")?;
    let engine = Recording { runs: Vec::new(), ..*recording };
    serde_json::to_writer(&mut *out, &OtherData { format: FORMAT.into(), version: VERSION, engine, nets, runs })?;
    out.write_all(b"}\n")
}

/// A step's event as far as it is the same in every run, left open inside `args`.
///
/// Only ops are complete events, as scripts count on. Other steps are pairs of a begin and an end.
fn opening((step, node): (usize, &Node)) -> Vec<u8> {
    let mut text = Text(Vec::with_capacity(192));
    text.raw(match node.kind {
        NodeKind::Op => ",\n{\"ph\":\"X\",\"cat\":\"op\"",
        _ if node.is_copy() => ",\n{\"ph\":\"B\",\"cat\":\"copy\"",
        _ => ",\n{\"ph\":\"B\",\"cat\":\"helper\"",
    });
    let sharded = node.shard.map(|shard| format!("{}:{shard}", node.op_type));
    text.field("name", Some(sharded.as_ref().unwrap_or(&node.op_type))).int(",\"pid\":", pid(node.device));
    text.int(",\"args\":{\"step\":", step as u64).field("op", node.ops.first());
    text.field("ops", Some(&node.ops).filter(|ops| ops.len() > 1)).field("shard", node.shard);
    text.field("chain", node.chain).field("branch", node.branch.as_ref()).field("name", Some(&node.name));
    text.field("device", Some(format_args!("{}", node.device)));
    text.0
}

struct Text(Vec<u8>);

impl Text {
    #[inline(always)]
    fn raw(&mut self, text: impl AsRef<[u8]>) -> &mut Text {
        self.0.extend_from_slice(text.as_ref());
        self
    }

    /// A further field of an object, if it has a value.
    fn field(&mut self, key: &str, value: Option<impl Serialize>) -> &mut Text {
        if let Some(value) = value {
            self.raw(",\"").raw(key).raw("\":");
            serde_json::to_writer(&mut self.0, &value).expect("text and numbers can always be written to memory");
        }
        self
    }

    #[inline(always)]
    fn int(&mut self, before: &str, value: u64) -> &mut Text {
        self.raw(before).raw(itoa::Buffer::new().format(value))
    }

    /// Nanoseconds as microseconds.
    #[inline(always)]
    fn micros(&mut self, before: &str, nanos: u64) -> &mut Text {
        self.int(before, nanos / 1000);
        if !nanos.is_multiple_of(1000) {
            let digit = |place: u64| b'0' + (nanos / place % 10) as u8;
            self.raw([b'.', digit(100), digit(10), digit(1)]);
        }
        self
    }

    fn names(&mut self, tracks: &Tracks) {
        let name = |of: &str, pid: u64, tid: u64, name: &str| {
            json!({ "ph": "M", "name": of, "pid": pid, "tid": tid, "ts": 0, "args": { "name": name } }).to_string()
        };
        let mut lines = vec![name("process_name", RUNS_PID, 0, "runs")];
        for (place, track) in tracks.all.iter().enumerate() {
            if place == 0 || tracks.all[place - 1].device != track.device {
                lines.push(name("process_name", pid(track.device), 0, &track.device.to_string()));
            }
            lines.push(name("thread_name", pid(track.device), tid(place as u32), &track.name));
        }
        self.raw(lines.join(",\n"));
    }
}

/// Clear of the pids, because viewers take a thread whose id is its process's for the main one.
fn tid(track: u32) -> u64 {
    u64::from(track) + 10_000
}

struct RunEvents<'a> {
    text: &'a mut Text,
    run: &'a RunRecord,
    /// Its place among the file's runs.
    place: usize,
    span_tracks: &'a [u32],
    next_id: &'a mut u64,
}

impl RunEvents<'_> {
    fn new_id(&mut self) -> u64 {
        *self.next_id += 1;
        *self.next_id
    }

    /// A pair of events that may overlap others of their name. `name` and `args` are JSON.
    fn overlapping(&mut self, category: &str, name: &str, (start, end): (u64, u64), args: &str) {
        let id = self.new_id();
        for (phase, time, args) in [("b", start, args), ("e", end, "{}")] {
            self.text.raw(",\n{\"ph\":\"").raw(phase).raw("\",\"cat\":\"").raw(category).raw("\",\"name\":").raw(name);
            self.text.int(",\"pid\":", RUNS_PID).int(",\"tid\":", RUNS_PID).int(",\"id\":", id);
            self.text.micros(",\"ts\":", time).raw(",\"args\":").raw(args).raw("}");
        }
    }

    fn run_and_chains(&mut self) {
        let run = self.run;
        let mut args = json!({ "run": run.number, "id": run.id });
        if let Some(error) = &run.error {
            args["error"] = error.as_str().into();
        }
        if let Some(parent) = &run.parent {
            args["parent"] = json!(parent.id);
        }
        if run.batch.is_some() {
            let member = |it: &Member| json!({ "rows": it.rows, "parent": it.parent.map(|parent| parent.id) });
            args["members"] = run.members().iter().map(member).collect();
        }
        let name = Value::from(format!("run {}", run.net.name).trim_end());
        self.overlapping("run", &name.to_string(), (run.asked, run.end), &args.to_string());
        for (name, times) in [("\"batch\"", (run.asked, run.closed())), ("\"admission\"", (run.closed(), run.start))] {
            if times.0 < times.1 {
                self.overlapping("queue", name, times, &format!("{{\"run\":{}}}", run.number));
            }
        }
        for (chain, (first, last)) in run.chains() {
            let args = format!("{{\"run\":{},\"chain\":{chain}}}", run.number);
            self.overlapping("chain", "\"chain\"", (first.start, last.end), &args);
        }
    }

    fn steps(&mut self, openings: &[Vec<u8>]) {
        let (run, sources) = (self.run, self.run.sources());
        for (span, &track) in run.spans.iter().zip(self.span_tracks) {
            let (node, text) = (run.node(span), &mut *self.text);
            text.raw(&openings[span.step as usize]).int(",\"run\":", run.number).int(",\"record\":", self.place as u64);
            if span.lane != Span::AWAITED {
                text.int(",\"stream\":", span.lane.into());
            }
            if run.failed_in(node) {
                text.raw(",\"failed\":true");
            }
            text.micros(",\"queued_us\":", span.start - sources.ready(span)).int("},\"tid\":", tid(track));
            text.micros(",\"ts\":", span.start).micros(",\"dur\":", span.duration()).raw("}");
            if node.kind != NodeKind::Op {
                self.on_track("\"ph\":\"E\"", span, span.end).raw("}");
            }
            run.far_sources(&sources, span).for_each(|source| self.arrow(source, span));
        }
    }

    /// Opens an event on a span's track.
    fn on_track(&mut self, fields: &str, span: &Span, time: u64) -> &mut Text {
        let track = self.span_tracks[self.run.spans.partition_point(|other| other.step < span.step)];
        let text = self.text.raw(",\n{").raw(fields).int(",\"pid\":", pid(self.run.node(span).device));
        text.int(",\"tid\":", tid(track)).micros(",\"ts\":", time)
    }

    /// Each end of an arrow binds to the slice that holds its time, so the times are well inside.
    fn arrow(&mut self, from: &Span, to: &Span) {
        let id = self.new_id();
        for (fields, span) in [("\"ph\":\"s\"", from), ("\"ph\":\"f\",\"bp\":\"e\"", to)] {
            let text = self.on_track(fields, span, span.start + span.duration() / 2);
            text.int(",\"cat\":\"wait\",\"name\":\"wait\",\"id\":", id).raw("}");
        }
    }
}
