//! Turns the times of a drained run into its record.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ringmail_devices::Failure;
use ringmail_graph::Plan;
use ringmail_graph::program::Program;

use crate::hosts::{Joined, PartOutline, PartTrace, join};
use crate::outline::{Layout, describe};
use crate::record::{Outline, RunRecord};
use crate::step_times::StepTimes;

/// A plan as traces know it. It is described when its first run is recorded.
pub struct TracedPlan {
    plan: Arc<Plan>,
    workers: usize,
    outline: OnceLock<(Arc<Outline>, Layout)>,
    /// The outlines that it has had with its workers' parts.
    joined: Mutex<Vec<Joined>>,
}

impl TracedPlan {
    /// `workers` is how many CPU ops of one run can go at once.
    pub fn new(plan: Arc<Plan>, workers: usize) -> Arc<TracedPlan> {
        Arc::new(TracedPlan { plan, workers, outline: OnceLock::new(), joined: Mutex::default() })
    }

    /// The plan's program.
    pub fn program(&self) -> &Arc<Program> {
        &self.plan.program
    }

    fn outline(&self) -> &(Arc<Outline>, Layout) {
        self.outline.get_or_init(|| {
            let (outline, layout) = describe(&self.plan, self.workers);
            (Arc::new(outline), layout)
        })
    }

    /// Gives a record its net, its spans and its failure.
    fn complete(&self, record: RunRecord, times: &StepTimes, failure: Option<&Failure>) -> RunRecord {
        let (net, layout) = self.outline();
        let (error, failed_op) =
            (failure.map(|failure| failure.message.clone()), failure.and_then(|failure| failure.op));
        let mut run = RunRecord { net: net.clone(), error, failed_op, ..record };
        times.copy_to(&mut run, layout);
        run
    }

    /// On a worker, what to tell the client of a run that has drained.
    pub fn part_trace(&self, times: &StepTimes, failure: Option<&Failure>, with_outline: bool) -> PartTrace {
        let as_json = || serde_json::to_string(&PartOutline::new(&self.plan, self.outline())).ok();
        let spans = self.complete(RunRecord::default(), times, failure).spans;
        PartTrace {
            outline: with_outline.then(as_json).flatten(),
            spans: spans.iter().map(|span| (span.step, span.lane, span.start, span.end)).collect(),
        }
    }
}

/// A traced run as it has left things.
pub struct DrainedRun {
    /// Its plan.
    pub plan: Arc<TracedPlan>,
    /// Its record, but for the net, the spans and the failure.
    pub record: RunRecord,
    /// Why it failed.
    pub failure: Option<Box<Failure>>,
    /// The times of its steps.
    pub times: Arc<StepTimes>,
}

impl DrainedRun {
    /// Its record, with the spans of all hosts.
    pub fn into_record(self) -> RunRecord {
        let DrainedRun { plan: traced, record, failure, times } = self;
        let RunRecord { asked, start, end, .. } = record;
        let mut run = traced.complete(record, &times, failure.as_deref());
        let parts = times.take_parts();
        if traced.plan.links.is_some() || !parts.is_empty() {
            join(&mut run, &traced.plan, traced.outline(), parts, &mut traced.joined.lock());
        }
        // A GPU's clock may differ a little from the host's.
        run.start = run.spans.iter().map(|span| span.start).fold(start, u64::min);
        run.asked = asked.min(run.start);
        run.end = run.spans.iter().map(|span| span.end).fold(end, u64::max);
        run
    }
}
