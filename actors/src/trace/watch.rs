//! All that looks on as one run goes: the tracer, observers, `tracing` spans and probes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringmail_devices::{ErrorKind, Failure, nanos};
use ringmail_graph::program::StepAction;
use ringmail_ops::OpError;
use ringmail_ops::exec::contain_panic;
use tracing::{Dispatch, Level, Span, dispatcher};

use super::desk::Batch;
use super::probes::{self, Probed};
use super::sheet::{Mark, Sheet};
use super::watcher::{Destinations, Subject, Watcher};
use super::{PartOutline, PartRecord, PartTrace, RunRecord};
use crate::control::Control;
use crate::hook::{Observer, OpInfo, OpStart, OpStop, Queued, RunInfo};
use crate::run::Run;
use crate::runtime::Shared;

/// The target of spans and events, for filters.
pub(super) const TARGET: &str = "ringmail";

/// What a run shares with its branches.
struct Whole {
    subject: Arc<Subject>,
    info: RunInfo,
    observers: Arc<[Arc<dyn Observer>]>,
    /// When it was asked for, when it was admitted, and where it goes.
    recorded: Option<(u64, u64, Destinations)>,
    /// Its span and its caller's subscriber, which other threads may not have as their own.
    log: Option<(Span, Dispatch)>,
    logs_ops: bool,
    fires_probes: bool,
    /// Whether there are observers or probes. A run that is only recorded skips all that is for them.
    is_told_of_ops: bool,
}

/// The watch on one run or one branch.
pub(crate) struct Watch {
    whole: Arc<Whole>,
    /// `None` if nothing looks at steps.
    sheet: Option<Arc<Sheet>>,
}

fn guarded(users_code: impl FnOnce(), fail: impl FnOnce(OpError)) {
    let called = contain_panic(|| {
        users_code();
        Ok(())
    });
    called.unwrap_or_else(|error| fail(OpError::new(format!("an observer {error}"))));
}

impl Whole {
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
    pub(super) fn start(
        watcher: &Watcher,
        shared: &Shared,
        run: u64,
        number: u64,
        recorded: Option<(Duration, Destinations)>,
        control: &Control,
    ) -> Option<Box<Watch>> {
        let (program, id) = (&watcher.subject.plan.program, shared.tracer.uuid_of(run));
        let span = tracing::info_span!(target: TARGET, "run", net = program.net.name, run = number, %id);
        let (fires_probes, is_logged) = (probes::are_attached(), !span.is_disabled());
        let logs_ops = is_logged && tracing::span_enabled!(target: TARGET, Level::DEBUG);
        let is_told_of_ops = fires_probes || !watcher.observers.is_empty();
        let sees_steps = recorded.is_some() || logs_ops || is_told_of_ops;
        if !sees_steps && !is_logged {
            return None;
        }
        if recorded.is_some() {
            shared.tracer.expect(run);
        }
        let whole = Arc::new(Whole {
            subject: watcher.subject.clone(),
            info: RunInfo { net: program.net.clone(), number, id },
            observers: watcher.observers.clone(),
            recorded: recorded.map(|(asked, destinations)| (nanos(asked), nanos(shared.clock.now()), destinations)),
            log: is_logged.then(|| (span, dispatcher::get_default(Dispatch::clone))),
            logs_ops,
            fires_probes,
            is_told_of_ops,
        });
        if is_logged {
            let logger = whole.clone();
            control.log_with(Box::new(move |event| logger.in_log(event)));
        }
        whole.in_log(|| {
            tracing::debug!(target: TARGET, "the run starts");
            whole.tell(
                |observer| observer.run_started(&whole.info),
                |error| control.fail(Failure::new(ErrorKind::Op, error)),
            );
        });
        Some(Box::new(Watch { whole, sheet: sees_steps.then(|| Sheet::new(program.steps.len())) }))
    }

    /// Whether steps must report to it.
    pub fn sees_steps(&self) -> bool {
        self.sheet.is_some()
    }

    /// Whether steps must be timed.
    pub fn is_recording(&self) -> bool {
        self.whole.recorded.is_some()
    }

    fn mark(&self, step: u32) -> Option<&Mark> {
        Some(&self.sheet.as_ref()?.marks[step as usize])
    }

    #[inline]
    fn stamp(&self, run: &Run, step: u32, stamp: impl FnOnce(&Mark, u64)) {
        if let Some(mark) = self.mark(step).filter(|_| self.is_recording()) {
            stamp(mark, nanos(run.shared.clock.now()));
        }
    }

    fn ops<'a>(&'a self, run: &'a Run, step: u32) -> impl Iterator<Item = OpInfo<'a>> {
        let program = &*run.program;
        program.details[step as usize].members.iter().map(move |&member| OpInfo {
            run: &self.whole.info,
            index: program.within.as_ref().map_or(member as usize, |(outer, _)| *outer),
            def: &program.net.ops[member as usize],
            device: program.device_of(step),
        })
    }

    /// Runs a worker's or a GPU actor's part of a step inside the step's span, so that an op's own logs nest there.
    #[inline]
    pub fn in_step<T>(&self, run: &Run, step: u32, work: impl FnOnce() -> T) -> T {
        if self.whole.logs_ops { self.in_op_span(run, step, work) } else { work() }
    }

    #[inline(never)]
    fn in_op_span<T>(&self, run: &Run, step: u32, work: impl FnOnce() -> T) -> T {
        let Some(OpInfo { index, def, device, .. }) = self.ops(run, step).next() else { return work() };
        self.whole.in_log(|| {
            let span =
                tracing::debug_span!(target: TARGET, "op", index, r#type = &*def.op_type, name = def.name, %device);
            let _entered = span.entered();
            tracing::trace!(target: TARGET, "the op starts");
            work()
        })
    }

    /// A step starts on a worker, or is about to be queued on a stream. `queue` gets the work that must go before it.
    #[inline]
    pub fn start_step(&self, run: &Run, step: u32, lane: usize, queue: impl FnOnce(Vec<Queued>)) {
        let queued = self.whole.is_told_of_ops.then(|| self.tell_of_start(run, step));
        self.stamp(run, step, |mark, now| mark.start(lane as u32, now));
        if let Some(queued) = queued {
            queue(queued);
        }
    }

    fn tell_of_start(&self, run: &Run, step: u32) -> Vec<Queued> {
        let (whole, mut queued) = (&*self.whole, Vec::new());
        self.mark(step).into_iter().for_each(|mark| mark.is_open.store(true, Relaxed));
        for op in self.ops(run, step) {
            let start = &mut OpStart { op, queued: &mut queued };
            whole.tell(|observer| observer.op_started(start), |error| run.fail_step(step, error));
            whole.probe(&op, probes::operator_start);
        }
        queued
    }

    /// A step has ended, or has been queued on a stream. Gives the work that must go behind it.
    pub fn stop_step(&self, run: &Run, step: u32) -> Vec<Queued> {
        let (whole, mut queued) = (&*self.whole, Vec::new());
        if let Some(mark) = self.mark(step).filter(|mark| mark.is_open.load(Relaxed)) {
            mark.is_open.store(false, Relaxed);
            let has_failed = run.control.is_stopped();
            for op in self.ops(run, step) {
                whole.probe(&op, probes::operator_done);
                let stop = &mut OpStop { op, has_failed, queued: &mut queued };
                whole.tell(|observer| observer.op_stopped(stop), |error| run.fail_step(step, error));
            }
        }
        queued
    }

    /// A step on the CPU has ended, well or not. Only the first call counts.
    #[inline]
    pub fn end_on_cpu(&self, run: &Run, step: u32) {
        self.stamp(run, step, Mark::end);
        if self.whole.is_told_of_ops {
            for queued in self.stop_step(run, step) {
                if let Queued::Call(work) = queued {
                    guarded(work, |error| run.fail_step(step, error));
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
    pub fn branch(&self, run: &Run, step: u32, side: usize, steps: usize) -> Box<Watch> {
        let sheet = self.sheet.as_ref().map(|outer| {
            let sheet = Sheet::new(steps);
            if matches!(run.step(step).action, StepAction::If(_)) {
                self.stamp(run, step, Mark::end);
                outer.branches.lock().push((step, side, sheet.clone()));
            }
            sheet
        });
        Box::new(Watch { whole: self.whole.clone(), sheet })
    }

    /// On a client, takes what a worker did in the run.
    pub fn add_part(&self, part: PartRecord) {
        if let Some(sheet) = &self.sheet {
            sheet.parts.lock().push(part);
        }
    }

    /// On a worker, what to tell the client of a run that has drained.
    pub fn part_trace(&self, run: &Run, with_outline: bool) -> Option<PartTrace> {
        let (sheet, subject) = (self.sheet.as_ref().filter(|_| self.is_recording())?, &self.whole.subject);
        let (own @ (net, layout), failure) = (subject.outline(), run.control.failure());
        let (failed_op, error) =
            (failure.as_ref().and_then(|failure| failure.op), failure.map(|failure| failure.message));
        let mut record = RunRecord { net: net.clone(), error, failed_op, ..RunRecord::default() };
        sheet.copy_to(&mut record, layout);
        Some(PartTrace {
            outline: with_outline.then(|| serde_json::to_string(&PartOutline::new(&subject.plan, own)).ok()).flatten(),
            spans: record.spans.iter().map(|span| (span.step, span.lane, span.start, span.end)).collect(),
        })
    }

    /// The outermost run has drained, and is decided.
    pub fn finish(&self, run: &Run) {
        let (whole, failure) = (&*self.whole, run.control.failure());
        let end = nanos(run.shared.clock.now());
        whole.in_log(|| {
            let error = failure.as_ref().map(|failure| &*failure.message);
            whole.tell(|observer| observer.run_stopped(&whole.info, error), drop);
            tracing::debug!(target: TARGET, error, "the run has ended");
        });
        if let Some(((asked, start, destinations), sheet)) = whole.recorded.clone().zip(self.sheet.clone()) {
            let (subject, RunInfo { number, id, .. }) = (whole.subject.clone(), whole.info.clone());
            let batch = Batch { subject, destinations, number, id, asked, start, end, failure, sheet };
            run.shared.tracer.deliver(run.id, batch);
        }
    }
}
