//! A look at how a net runs.

mod summary;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ringmail_devices::TensorInternals;
use ringmail_graph::infer::Mixing;
use ringmail_graph::plan::{self, Placement};
use ringmail_graph::{Name, OpDef};

pub use summary::{DeviceSummary, PlannedBody, PlannedStep};

use crate::{Device, Value};

/// What was decided about a net when it was loaded. Ops are given by their index in the net as it was written.
///
/// ```
/// use ringmail::{Engine, Graph};
///
/// let mut g = Graph::new();
/// let a = g.op("Spin").output("a");
/// g.op("Spin").input(a).output("b");
/// g.op("Spin").output("c");
///
/// let plan = Engine::builder().build()?.load(g).plan()?;
/// assert_eq!(plan.parents(1).collect::<Vec<_>>(), [0]);
/// assert_eq!(plan.chains().map(|chain| chain.ops()).collect::<Vec<_>>(), [&[0, 1][..], &[2]]);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone)]
pub struct Plan {
    pub(crate) inner: Arc<ringmail_graph::Plan>,
    batching_note: Option<String>,
    is_batched: bool,
    summary: Vec<DeviceSummary>,
}

impl Plan {
    /// `mixing` is what keeps requests from sharing a run, and `is_batched` whether the load asks for that.
    pub(crate) fn new(
        inner: Arc<ringmail_graph::Plan>,
        workspace: &HashMap<Arc<str>, Value>,
        mixing: Option<&Mixing>,
        is_batched: bool,
    ) -> Plan {
        let bytes = |name| Some(workspace.get(name)?.as_tensor()?.byte_len());
        let summary = inner.summary.devices.iter().map(|(&device, share)| DeviceSummary {
            device,
            ops: share.ops,
            steps: share.steps,
            weight_bytes: share.weights.iter().filter_map(bytes).fold(0, usize::saturating_add),
        });
        let summary = summary.collect();
        let batching_note = mixing.filter(|_| !inner.is_unpadded).map(|Mixing { why, is_certain }| match is_certain {
            true => format!("With batching, requests are run singly: {why}."),
            false => format!("With batching, requests of some shapes may be run singly: {why}."),
        });
        Plan { inner, batching_note, is_batched, summary }
    }

    /// The net's name, possibly empty.
    pub fn name(&self) -> &str {
        &self.inner.program.net.name
    }

    /// Whether its batches need no zeros for the axes of [`Batching::pad`](crate::Batching::pad).
    pub fn is_unpadded(&self) -> bool {
        self.inner.is_unpadded
    }

    /// Each device's part in it, this host's first.
    pub fn summary(&self) -> &[DeviceSummary] {
        &self.summary
    }

    /// The branches of each `If` and the body of each `Loop`, each before those inside it.
    pub fn bodies(&self) -> impl ExactSizeIterator<Item = PlannedBody<'_>> {
        self.inner.summary.bodies.iter().map(|program| PlannedBody(program))
    }

    /// The net's ops, in order.
    pub fn ops(&self) -> impl ExactSizeIterator<Item = PlannedOp<'_>> {
        let ops = self.inner.program.net.ops.iter().zip(&self.inner.placements).enumerate();
        let span = |op: usize| self.inner.forecast.as_ref().map(|forecast| &forecast.spans[op]);
        ops.map(move |(op, (def, placement))| PlannedOp { def, placement, span: span(op) })
    }

    /// The ops that one op waits for, before redundant waits are dropped and ops are fused.
    ///
    /// # Panics
    /// If the net has no op with this index.
    pub fn parents(&self, op: usize) -> impl ExactSizeIterator<Item = usize> {
        self.inner.parents.of(op).iter().map(|&parent| parent as usize)
    }

    /// The runs of ops that are dispatched as a unit. An op that is folded or dropped is in none.
    pub fn chains(&self) -> impl ExactSizeIterator<Item = PlannedChain<'_>> {
        self.inner.chains.iter().map(PlannedChain)
    }

    /// The copies between devices, not counting those inside branches.
    pub fn copies(&self) -> impl ExactSizeIterator<Item = PlannedCopy<'_>> {
        self.inner.transfers.iter().map(PlannedCopy)
    }

    /// The ops for which a GPU's results go to the CPU in mid-run, so that the run waits for that GPU. Each has its index, or that
    /// of the `If` or `Loop` that it lies in, and a sentence for people that says what it needs and why.
    pub fn bounces(&self) -> impl ExactSizeIterator<Item = (usize, &str)> {
        self.inner.summary.bounces.iter().map(|bounce| (bounce.op, bounce.words.as_str()))
    }

    /// How long one run should take once the weights are on their devices, if the ops were placed automatically.
    pub fn predicted_time(&self) -> Option<Duration> {
        self.inner.forecast.as_ref().map(|forecast| forecast.time)
    }

    /// How many runs should end in a second when they overlap, if the ops were placed for throughput.
    pub fn predicted_runs_per_s(&self) -> Option<f64> {
        Some(self.inner.forecast.as_ref()?.overlap?.interval.as_secs_f64().recip())
    }

    /// The bytes that each GPU should need for its weights and one run, if the ops were placed automatically.
    pub fn predicted_memory(&self) -> impl Iterator<Item = (Device, usize)> {
        let memory = self.inner.forecast.iter().flat_map(|forecast| &forecast.memory);
        memory.map(|memory| (memory.device, memory.needed() as usize))
    }

    /// What automatic placement compared and went by, why a [precision](crate::Load::precision) has no effect and, if the net
    /// has batching, its [`batching_note`](Self::batching_note), in sentences for people.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        let placement = self.inner.forecast.iter().flat_map(|forecast| &forecast.notes).map(String::as_str);
        placement.chain(self.inner.precision_note).chain(self.batching_note().filter(|_| self.is_batched))
    }

    /// Why ops that look like a layer which can be fused were left apart, in sentences for people, each with the op's index.
    pub fn near_misses(&self) -> impl ExactSizeIterator<Item = (usize, &str)> {
        self.inner.near_misses.iter().map(|miss| (miss.op, miss.words.as_str()))
    }

    /// Why [batching](crate::Load::batching) would run requests singly, if it would.
    ///
    /// A plan knows this if its load has batching, or if it is from [`Load::plan`](crate::Load::plan) and the net's inputs
    /// can be told from its weights.
    pub fn batching_note(&self) -> Option<&str> {
        self.batching_note.as_deref()
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("chains", &self.inner.chains)
            .field("copies", &self.inner.transfers)
            .field("notes", &Vec::from_iter(self.notes()))
            .finish_non_exhaustive()
    }
}

/// One op of a [`Plan`].
#[derive(Clone, Copy)]
pub struct PlannedOp<'a> {
    def: &'a OpDef,
    placement: &'a Placement,
    span: Option<&'a Range<Duration>>,
}

impl<'a> PlannedOp<'a> {
    /// Its type.
    pub fn op_type(&self) -> &'a str {
        &self.def.op_type
    }

    /// Its name, possibly empty.
    pub fn name(&self) -> &'a str {
        &self.def.name
    }

    /// The blobs that it lists as inputs.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = &'a str> + use<'a> {
        self.def.inputs.iter().map(Name::as_str)
    }

    /// The blobs that it lists as outputs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = &'a str> + use<'a> {
        self.def.outputs.iter().map(Name::as_str)
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.placement.device
    }

    /// Why it runs there, or why it is no part of a run, for people.
    pub fn reason(&self) -> String {
        self.placement.to_string()
    }

    /// When it should start and end within a run, if the ops were placed automatically. Fused ops share one span.
    pub fn predicted_span(&self) -> Option<Range<Duration>> {
        self.span.cloned()
    }
}

impl fmt::Debug for PlannedOp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.op_type(), self.name(), self.device())
    }
}

/// Ops of a [`Plan`] that are dispatched as a unit.
#[derive(Clone, Copy, Debug)]
pub struct PlannedChain<'a>(&'a plan::Chain);

impl<'a> PlannedChain<'a> {
    /// Where its last op runs. Ops on the CPU may lead a chain that goes on on a GPU.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Its ops, in order.
    pub fn ops(&self) -> &'a [usize] {
        &self.0.ops
    }
}

/// A copy of one blob version to one device.
#[derive(Clone, Copy, Debug)]
pub struct PlannedCopy<'a>(&'a plan::Transfer);

impl<'a> PlannedCopy<'a> {
    /// The blob's name.
    pub fn blob(&self) -> &'a str {
        &self.0.blob
    }

    /// Where it is written. An input or a workspace blob counts as on the CPU.
    pub fn from(&self) -> Device {
        self.0.from
    }

    /// Where it is needed.
    pub fn to(&self) -> Device {
        self.0.to
    }

    /// Why it is needed there, for people.
    pub fn reason(&self) -> &'a str {
        &self.0.reason
    }
}
