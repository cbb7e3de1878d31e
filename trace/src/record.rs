//! What is known of recorded runs. Times are nanoseconds on the engine's clock.
//!
//! The serde forms here are part of the trace file format: a change that old readers would misread needs a new version.

use std::sync::Arc;

use ringmail_devices::Device;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Some runs of one engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recording {
    /// The size of the CPU pool.
    pub workers: usize,
    /// Whether the clock was virtual.
    pub virtual_time: bool,
    /// The GPUs that were simulated: 0 to this, less one.
    pub simulated_gpus: usize,
    /// When the clock started, in microseconds since the Unix epoch. It is zero under virtual time.
    pub unix_start_us: u64,
    /// How many events belong here but were dropped.
    pub dropped_events: u64,
    /// The runs, in the order they drained.
    #[serde(skip)]
    pub runs: Vec<Arc<RunRecord>>,
}

/// All that traces need to know of a plan.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    /// The net's name.
    pub name: String,
    /// The most CPU ops of one run that could go at once.
    pub workers: usize,
    /// The steps, those of branches included. Each waits only for earlier ones.
    pub steps: Vec<Node>,
}

/// What a step is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeKind {
    /// One of the net's ops, or several fused.
    Op,
    /// Work that a rewrite added, such as a change of layout.
    Helper,
    /// A copy to a GPU, or from another host.
    CopyIn,
    /// A copy to the host.
    CopyOut,
    /// The callback for an early output.
    Callback,
    /// The point at which an `If` and its branch have ended. It never runs.
    Join,
}

/// One step of an [`Outline`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    /// What it is.
    pub kind: NodeKind,
    /// Its op's type, or words for what it does.
    #[serde(rename = "type")]
    pub op_type: String,
    /// Its op's name, or else the blob it is for.
    pub name: String,
    /// The device that launches it.
    pub device: Device,
    /// The ops of the outermost net that it stands for. An op inside a branch has the index of its `If`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ops: Vec<usize>,
    /// Words for the branch that it is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// Its place among the plan's chains.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<usize>,
    /// Its shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<u64>,
    /// The steps that it waits for. Those that only a reused name causes come last.
    pub waits: Vec<Wait>,
}

/// Why one step waits for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// It reads what the other writes.
    Data,
    /// It has a control input that the other writes, or is in the other's branch.
    Control,
    /// The net's type runs ops in order.
    Order,
    /// It writes a name that the other reads or writes.
    Reuse,
}

/// One wait of a [`Node`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    /// The step that is waited for.
    pub step: usize,
    /// Why.
    pub kind: WaitKind,
    /// The name that is reused.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub blob: String,
}

/// The time that one step took in one run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    /// The step's place in the outline.
    pub step: u32,
    /// Its CPU worker or GPU stream, or [`Span::AWAITED`].
    pub lane: u32,
    /// When it started.
    pub start: u64,
    /// When it ended.
    pub end: u64,
}

/// The run whose op has made a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Caller {
    /// The run's identity.
    pub id: Uuid,
    /// The op's index in the outermost net. There is none for a callback or an observer.
    pub op: Option<usize>,
}

/// One request of a batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// How many of the batch's rows are its own.
    pub rows: usize,
    /// When it was made.
    #[serde(rename = "asked_ns")]
    pub asked: u64,
    /// Who made it, if that is a recorded run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Caller>,
}

/// What a run that is a batch has beyond others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// When it stopped waiting for more members.
    #[serde(rename = "closed_ns")]
    pub closed: u64,
    /// Its requests, in the order of their rows.
    pub members: Vec<Member>,
}

/// One recorded run.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    /// Its net.
    #[serde(skip)]
    pub net: Arc<Outline>,
    /// Tells its net from others of the same name. Nets that were loaded later have larger ones. It is 0 in version 1.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub net_id: u64,
    /// How many runs of the net started before it.
    #[serde(rename = "run")]
    pub number: u64,
    /// Its identity, in logs too.
    pub id: Uuid,
    /// Who asked for it, if that is a recorded run and this is no batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Caller>,
    /// It is there if the run is a batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch: Option<Batch>,
    /// When its caller asked for it, or the first of its members was made.
    #[serde(rename = "asked_ns")]
    pub asked: u64,
    /// When it was admitted.
    #[serde(rename = "start_ns")]
    pub start: u64,
    /// When it had drained.
    #[serde(rename = "end_ns")]
    pub end: u64,
    /// Why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The op at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_op: Option<usize>,
    /// The steps that ran, in the outline's order.
    #[serde(skip)]
    pub spans: Vec<Span>,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Node {
    /// Whether it is a copy between devices.
    pub fn is_copy(&self) -> bool {
        matches!(self.kind, NodeKind::CopyIn | NodeKind::CopyOut)
    }
}

impl Span {
    /// The lane of an op that waited for a future, and so held no worker.
    pub const AWAITED: u32 = u32::MAX;

    /// How long it took.
    pub fn duration(&self) -> u64 {
        self.end - self.start
    }
}

impl RunRecord {
    /// The step that a span is of.
    pub fn node(&self, span: &Span) -> &Node {
        &self.net.steps[span.step as usize]
    }

    /// Its requests, if it is a batch.
    pub fn members(&self) -> &[Member] {
        self.batch.as_ref().map_or(&[], |batch| &batch.members)
    }

    /// The recorded runs that have asked for it, each with the time of its request.
    pub fn callers(&self) -> impl Iterator<Item = (Caller, u64)> {
        let members = self.members().iter().filter_map(|member| Some((member.parent?, member.asked)));
        self.parent.map(|parent| (parent, self.asked)).into_iter().chain(members)
    }

    /// When it stopped waiting for the other members of its batch, and began to wait for admission.
    pub fn closed(&self) -> u64 {
        self.batch.as_ref().map_or(self.asked, |batch| batch.closed.min(self.start).max(self.asked))
    }

    /// Whether the run failed in this step. For a failure inside a branch, that is the `If`.
    pub fn failed_in(&self, node: &Node) -> bool {
        node.branch.is_none() && self.failed_op.is_some_and(|op| node.ops.contains(&op))
    }

    /// Finds out which spans each step waited for.
    pub fn sources(&self) -> Sources<'_> {
        let mut sources = Sources { run: self, completers: Vec::with_capacity(self.net.steps.len()) };
        let mut spans = self.spans.iter().peekable();
        for step in 0..self.net.steps.len() as u32 {
            let completer = spans.next_if(|span| span.step == step).or_else(|| Some(sources.last(step)?.1));
            sources.completers.push(completer);
        }
        sources
    }
}

/// The waits of one run, as spans. A wait for a step that had nothing to do passes on to what that step waited for.
pub struct Sources<'a> {
    run: &'a RunRecord,
    completers: Vec<Option<&'a Span>>,
}

impl<'a> Sources<'a> {
    /// Each wait of a step, with the span whose end met it.
    pub fn of(&self, step: u32) -> impl DoubleEndedIterator<Item = (&'a Wait, &'a Span)> {
        self.run.net.steps[step as usize].waits.iter().filter_map(|wait| Some((wait, self.completers[wait.step]?)))
    }

    /// The wait that was met last. Of equals it is the first, so a reused name is blamed only if nothing else is.
    pub fn last(&self, step: u32) -> Option<(&'a Wait, &'a Span)> {
        self.of(step).rev().max_by_key(|(_, span)| span.end)
    }

    /// When a span had nothing left to wait for but its device.
    pub fn ready(&self, span: &Span) -> u64 {
        self.last(span.step).map_or(self.run.start, |(_, source)| source.end).min(span.start)
    }
}
