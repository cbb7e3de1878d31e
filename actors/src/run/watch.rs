//! All that looks on as one run goes: the tracer, observers, `tracing` spans and probes.

use std::sync::Arc;
use std::time::Duration;

use ringmail_devices::{Clock, ErrorKind, Failure, nanos};
use ringmail_graph::program::{Program, StepAction};
use ringmail_ops::OpError;
use ringmail_ops::exec::contain_panic;
use ringmail_trace::{Batch, Caller, DrainedRun, Mark, PartRecord, PartTrace, RunRecord, StepTimes, TracedPlan};
use tracing::{Dispatch, Level, Span, dispatcher};

use super::observer::{Observer, OpInfo, OpStart, OpStop, Queued, RunInfo};
use super::probes::{Probed, are_attached, operator_done, operator_start};
use crate::actor::tracer::handle::Tracer;
use crate::actor::tracer::messages::RecordedRun;
use crate::control::decision::Control;
use crate::destinations::{Destinations, TracedNet};
use crate::nesting::sampling::RecordedCall;

/// The target of spans and events, for filters.
pub(super) const TARGET: &str = "ringmail";

/// What is known of a recorded run as it is admitted.
#[derive(Clone)]
pub(super) struct Recorded {
    pub asked: Duration,
    pub destinations: Destinations,
    pub parent: Option<Caller>,
    pub batch: Option<Batch>,
}

/// What a run shares with its branches.
struct Common {
    /// The engine's id for the run.
    run: u64,
    net: Arc<TracedNet>,
    plan: Arc<TracedPlan>,
    clock: Clock,
    info: RunInfo,
    observers: Arc<[Arc<dyn Observer>]>,
    /// With the time at which it was admitted.
    recorded: Option<(Recorded, u64)>,
    /// Its span and its caller's subscriber, which other threads may not have as their own.
    log: Option<(Span, Dispatch)>,
    logs_ops: bool,
    fires_probes: bool,
    /// Whether there are observers or probes. A run that is only recorded skips all that is for them.
    is_told_of_ops: bool,
}

/// The watch on one run or one branch.
pub(crate) struct Watch {
    common: Arc<Common>,
    program: Arc<Program>,
    control: Arc<Control>,
    /// `None` if nothing looks at steps.
    times: Option<Arc<StepTimes>>,
}

/// A run that is about to start.
#[derive(Clone, Copy)]
pub(crate) struct WatchedRun<'a> {
    pub id: u64,
    pub number: u64,
    pub plan: &'a Arc<TracedPlan>,
    pub control: &'a Arc<Control>,
}

fn guarded(users_code: impl FnOnce(), fail: impl FnOnce(OpError)) {
    let called = contain_panic(|| {
        users_code();
        Ok(())
    });
    called.unwrap_or_else(|error| fail(OpError::new(format!("an observer {error}"))));
}

impl Common {
    fn in_log<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.log {
            Some((span, subscriber)) => dispatcher::with_default(subscriber, || span.in_scope(work)),
            None => work(),
        }
    }

    /// Calls every observer, whatever the others do, so that starts and stops stay paired. A panic fails the run.
    fn tell(&self, mut call: impl FnMut(&dyn Observer), fail: impl Fn(OpError)) {
        self.observers.iter().for_each(|observer| guarded(|| call(observer.as_ref()), &fail));
    }

    fn probe(&self, op: &OpInfo<'_>, fire: fn(Option<&Probed>) -> bool) {
        if self.fires_probes {
            fire(Some(&Probed::new(self.info.net_name(), &op.def.name, &op.def.op_type, op.index)));
        }
    }
}

impl Watch {
    /// It gives `None` if nothing is looking.
    pub(super) fn start(
        WatchedRun { id: run, number, plan, control }: WatchedRun<'_>,
        net: &Arc<TracedNet>,
        observers: &Arc<[Arc<dyn Observer>]>,
        tracer: &Tracer,
        recorded: Option<Recorded>,
    ) -> Option<Box<Watch>> {
        let (program, id, clock) = (plan.program(), tracer.uuid_of(run), tracer.clock());
        let span = tracing::info_span!(target: TARGET, "run", net = program.net.name, run = number, %id);
        let (fires_probes, is_logged) = (are_attached(), !span.is_disabled());
        let logs_ops = is_logged && tracing::span_enabled!(target: TARGET, Level::DEBUG);
        let is_told_of_ops = fires_probes || !observers.is_empty();
        let sees_steps = recorded.is_some() || logs_ops || is_told_of_ops;
        if !sees_steps && !is_logged {
            return None;
        }
        if recorded.is_some() {
            tracer.expect(run);
        }
        let common = Arc::new(Common {
            run,
            net: net.clone(),
            plan: plan.clone(),
            clock: clock.clone(),
            info: RunInfo { net: program.net.clone(), number, id },
            observers: observers.clone(),
            recorded: recorded.map(|recorded| (recorded, nanos(clock.now()))),
            log: is_logged.then(|| (span, dispatcher::get_default(Dispatch::clone))),
            logs_ops,
            fires_probes,
            is_told_of_ops,
        });
        if is_logged {
            let logger = common.clone();
            control.log_with(Box::new(move |event| logger.in_log(event)));
        }
        common.in_log(|| {
            tracing::debug!(target: TARGET, "the run starts");
            common.tell(
                |observer| observer.run_started(&common.info),
                |error| control.fail(Failure::new(ErrorKind::Op, error)),
            );
        });
        let times = sees_steps.then(|| StepTimes::new(program.steps.len()));
        Some(Box::new(Watch { common, program: program.clone(), control: control.clone(), times }))
    }

    /// Whether steps must report to it.
    pub fn sees_steps(&self) -> bool {
        self.times.is_some()
    }

    /// Whether steps must be timed.
    pub fn is_recording(&self) -> bool {
        self.common.recorded.is_some()
    }

    /// If the run is recorded, what a request that this step makes now must know of that.
    pub fn call_from(&self, step: Option<u32>) -> Option<RecordedCall> {
        let (common, (recorded, _)) = (&*self.common, self.common.recorded.as_ref()?);
        let op = step.and_then(|step| self.ops(step).next()).map(|op| op.index);
        let (caller, destinations) = (Caller { id: common.info.id, op }, recorded.destinations.clone());
        Some(RecordedCall { caller, asked: common.clock.now(), destinations, has_record: Arc::default() })
    }

    fn fail_step(&self, step: u32, error: OpError) {
        self.control.fail(self.program.explain(step, error));
    }

    fn mark(&self, step: u32) -> Option<&Mark> {
        Some(self.times.as_ref()?.mark(step))
    }

    #[inline]
    fn stamp(&self, step: u32, stamp: impl FnOnce(&Mark, u64)) {
        if let Some(mark) = self.mark(step).filter(|_| self.is_recording()) {
            stamp(mark, nanos(self.common.clock.now()));
        }
    }

    fn ops<'a>(&'a self, step: u32) -> impl Iterator<Item = OpInfo<'a>> {
        let program = &*self.program;
        program.details[step as usize].members.iter().map(move |&member| OpInfo {
            run: &self.common.info,
            index: program.within.as_ref().map_or(member as usize, |(outer, _)| *outer),
            def: &program.net.ops[member as usize],
            device: program.device_of(step),
        })
    }

    /// Runs a worker's or a GPU actor's part of a step inside the step's span, so that an op's own logs nest there.
    #[inline]
    pub fn in_step<T>(&self, step: u32, work: impl FnOnce() -> T) -> T {
        if self.common.logs_ops { self.in_op_span(step, work) } else { work() }
    }

    #[inline(never)]
    fn in_op_span<T>(&self, step: u32, work: impl FnOnce() -> T) -> T {
        let Some(OpInfo { index, def, device, .. }) = self.ops(step).next() else { return work() };
        self.common.in_log(|| {
            let span =
                tracing::debug_span!(target: TARGET, "op", index, r#type = &*def.op_type, name = def.name, %device);
            let _entered = span.entered();
            tracing::trace!(target: TARGET, "the op starts");
            work()
        })
    }

    /// A step starts on a worker, or is about to be queued on a stream. `queue` gets the work that must go before it.
    #[inline]
    pub fn start_step(&self, step: u32, lane: usize, queue: impl FnOnce(Vec<Queued>)) {
        let queued = self.common.is_told_of_ops.then(|| self.tell_of_start(step));
        self.stamp(step, |mark, now| mark.start(lane as u32, now));
        if let Some(queued) = queued {
            queue(queued);
        }
    }

    fn tell_of_start(&self, step: u32) -> Vec<Queued> {
        let (common, mut queued) = (&*self.common, Vec::new());
        if let Some(mark) = self.mark(step) {
            mark.open();
        }
        for op in self.ops(step) {
            let start = &mut OpStart { op, queued: &mut queued };
            common.tell(|observer| observer.op_started(start), |error| self.fail_step(step, error));
            common.probe(&op, operator_start);
        }
        queued
    }

    /// A step has ended, or has been queued on a stream. Gives the work that must go behind it.
    pub fn stop_step(&self, step: u32) -> Vec<Queued> {
        let (common, mut queued) = (&*self.common, Vec::new());
        if self.mark(step).is_some_and(Mark::close) {
            let has_failed = self.control.is_stopped();
            for op in self.ops(step) {
                common.probe(&op, operator_done);
                let stop = &mut OpStop { op, has_failed, queued: &mut queued };
                common.tell(|observer| observer.op_stopped(stop), |error| self.fail_step(step, error));
            }
        }
        queued
    }

    /// A step on the CPU has ended, well or not. Only the first call counts.
    #[inline]
    pub fn end_on_cpu(&self, step: u32) {
        self.stamp(step, Mark::end);
        if self.common.is_told_of_ops {
            for queued in self.stop_step(step) {
                if let Queued::Call(work) = queued {
                    guarded(work, |error| self.fail_step(step, error));
                }
            }
        }
    }

    /// A step's op has given its worker back, and waits for a future.
    pub fn leave_worker(&self, step: u32) {
        self.mark(step).into_iter().for_each(Mark::leave_lane);
    }

    /// A GPU has done a step's work.
    pub fn ran(&self, step: u32, stream: usize, start: Duration, end: Duration) {
        if let Some(mark) = self.mark(step) {
            mark.start(stream as u32, nanos(start));
            mark.end(nanos(end));
        }
    }

    /// The watch on the branch that an `If` has chosen. In a trace the `If` ends here, and its branch's ops follow.
    ///
    /// A `Loop` is one span for all its turns, whose number has no bound. Observers still hear of its body's ops.
    pub fn branch(&self, step: u32, side: usize, program: &Arc<Program>) -> Box<Watch> {
        let times = self.times.as_ref().map(|outer| {
            let times = StepTimes::new(program.steps.len());
            if matches!(self.program.steps[step as usize].action, StepAction::If(_)) {
                self.stamp(step, Mark::end);
                outer.add_branch(step, side, times.clone());
            }
            times
        });
        Box::new(Watch { common: self.common.clone(), program: program.clone(), control: self.control.clone(), times })
    }

    /// On a client, takes what a worker did in the run.
    pub fn add_part(&self, part: PartRecord) {
        if let Some(times) = &self.times {
            times.add_part(part);
        }
    }

    /// On a worker, what to tell the client of a run that has drained.
    pub fn part_trace(&self, with_outline: bool) -> Option<PartTrace> {
        let times = self.times.as_ref().filter(|_| self.is_recording())?;
        Some(self.common.plan.part_trace(times, self.control.failure().as_deref(), with_outline))
    }

    /// The root run has drained, and is decided.
    pub fn finish(&self, tracer: &Tracer) {
        let (common, failure) = (&*self.common, self.control.failure());
        let end = nanos(self.common.clock.now());
        common.in_log(|| {
            let error = failure.as_ref().map(|failure| &*failure.message);
            common.tell(|observer| observer.run_stopped(&common.info, error), drop);
            tracing::debug!(target: TARGET, error, "the run has ended");
        });
        if let Some(((recorded, start), times)) = common.recorded.clone().zip(self.times.clone()) {
            let (Recorded { asked, destinations, parent, batch }, RunInfo { number, id, .. }) =
                (recorded, &common.info);
            let (net_id, number, id, asked) = (common.net.id(), *number, *id, nanos(asked));
            let record = RunRecord { net_id, number, id, parent, batch, asked, start, end, ..RunRecord::default() };
            let run = DrainedRun { plan: common.plan.clone(), record, failure, times };
            tracer.deliver(common.run, RecordedRun { destinations, run });
        }
    }
}
