//! What a CPU worker, real or virtual, does for one step and at the end of a task. `frame.rs` says when a step is **due**.
//!
//! `begin` and `end` run users' code, which may panic. Their callers contain that: a guard around each step would cost
//! more than the rest of a small one.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringmail_devices::{Failure, Value};
use ringmail_graph::interpret::branch_taken;
use ringmail_graph::program::{Program, StepAction};
use ringmail_ops::exec::{Later, contain_panic};
use ringmail_ops::{Host, OpError, OpResult};

use super::Run;
use super::bodies::{start_branch, start_loop};
use super::observer::Queued;
use crate::frame::{OpRunner, Ran, StepSlots};
use crate::nesting::calls::Call;
use crate::nesting::current::{AtStep, Inside};
use crate::schedule::item::Item;

/// Why a step has not ended though the worker has done its part. An ordinary op has none of these.
pub(crate) enum StepOutcome {
    Future(Later),
    Branch(usize),
    Loop,
    OpFailed(OpError),
    CheckFailed(Box<Failure>),
}

impl StepOutcome {
    /// Whether the step has to wait, rather than having failed.
    pub fn is_wait(&self) -> bool {
        !matches!(self, StepOutcome::OpFailed(_) | StepOutcome::CheckFailed(_))
    }
}

/// Takes steps of one run on one worker. It holds what a loop over them should load only once.
pub(crate) struct Stepper<'a> {
    run: &'a Run,
    program: &'a Program,
    host: &'a dyn Host,
    worker: usize,
    is_watched: bool,
}

impl<'a> Stepper<'a> {
    /// The runner is apart, so that the stepper can stay in registers while ops borrow that.
    #[inline(always)]
    pub fn new(run: &'a Run, host: &'a dyn Host, worker: usize) -> (Stepper<'a>, OpRunner<'a>) {
        (Stepper { run, program: &run.program, host, worker, is_watched: run.is_watched }, run.frame.op_runner(host))
    }

    #[inline(always)]
    pub fn unwatched(self) -> Stepper<'a> {
        Stepper { is_watched: false, ..self }
    }

    /// Begins a step, and ends it unless it has an outcome to [`settle`].
    ///
    /// # Safety
    /// The step is due, and has not begun. The runner came with the stepper.
    #[inline(always)]
    pub unsafe fn take(&self, runner: &mut OpRunner<'a>, step: u32) -> Option<Box<StepOutcome>> {
        // SAFETY: a step that is due is one of the program's.
        match if self.is_watched { Ran::NotAnOp } else { unsafe { runner.run(self.program, step) } } {
            Ran::Ended => None,
            Ran::Waits(later) => Some(Box::new(StepOutcome::Future(later))),
            Ran::Failed(error) => Some(Box::new(StepOutcome::OpFailed(error))),
            // SAFETY: the runner has not touched the step.
            Ran::NotAnOp => unsafe { take_slowly(self.run, step, self.host, self.worker) },
        }
    }
}

/// # Safety
/// The step is due.
#[cold]
#[inline(never)]
unsafe fn take_slowly(run: &Run, step: u32, host: &dyn Host, worker: usize) -> Option<Box<StepOutcome>> {
    // SAFETY: the step stays due from its beginning to its end.
    unsafe {
        let outcome = begin(run, step, host, worker);
        if outcome.is_none() {
            end(run, step, host);
        }
        outcome.map(Box::new)
    }
}

/// Does the worker's part of a step, which stays due.
///
/// # Safety
/// The step is due.
pub(crate) unsafe fn begin(run: &Run, step: u32, host: &dyn Host, worker: usize) -> Option<StepOutcome> {
    // SAFETY: the caller's step is due, and this is gone when the call returns.
    let slots = &mut unsafe { run.frame.step(&run.program, step) };
    if !run.is_watched {
        return begin_plain(run, step, slots, host);
    }
    let _at = AtStep::enter(Some((run.id, step)));
    let mut begin_watched = || match before(run, step, slots, host, worker) {
        Ok(()) if run.schedule.is_timed() => begin_timed(run, step, slots, host),
        Ok(()) => begin_plain(run, step, slots, host),
        Err(failure) => Some(StepOutcome::CheckFailed(Box::new(failure))),
    };
    match run.watch() {
        Some(watch) => watch.in_step(step, begin_watched),
        None => begin_watched(),
    }
}

fn before(run: &Run, step: u32, slots: &StepSlots<'_>, host: &dyn Host, worker: usize) -> Result<(), Failure> {
    let perform = |queued| match queued {
        Queued::Delay(duration) => host.sleep(duration),
        Queued::Call(work) => work(),
    };
    if let Some(watch) = run.watch() {
        watch.start_step(step, worker, |queued| queued.into_iter().for_each(perform));
    }
    run.check().map_or(Ok(()), |check| check.before(step, &Vec::from_iter(slots.inputs().cloned()), host))
}

fn begin_timed(run: &Run, step: u32, slots: &mut StepSlots<'_>, host: &dyn Host) -> Option<StepOutcome> {
    /// What a step that waits is taken to cost. It keeps the step out of groups.
    const WAIT: Duration = Duration::from_micros(100);
    let start = Instant::now();
    let outcome = begin_plain(run, step, slots, host);
    let time = start.elapsed();
    if !run.control.is_stopped() && outcome.as_ref().is_none_or(StepOutcome::is_wait) {
        run.schedule.note(step, if outcome.is_some() { time + WAIT } else { time });
    }
    outcome
}

#[inline(always)]
fn begin_plain(run: &Run, step: u32, slots: &mut StepSlots<'_>, host: &dyn Host) -> Option<StepOutcome> {
    let step = run.step(step);
    let outcome = match &step.action {
        StepAction::Op(op) => slots.run_op(op.as_ref(), step.origin, host).map(|later| later.map(StepOutcome::Future)),
        action => begin_other(run, action, slots),
    };
    outcome.unwrap_or_else(|error| Some(StepOutcome::OpFailed(error)))
}

#[inline(never)]
fn begin_other(run: &Run, action: &StepAction, slots: &StepSlots<'_>) -> OpResult<Option<StepOutcome>> {
    let first = slots.inputs().next().expect("only an op can be without inputs");
    match *action {
        StepAction::If(_) => Ok(Some(StepOutcome::Branch(branch_taken(first)?))),
        StepAction::Loop(_) => Ok(Some(StepOutcome::Loop)),
        StepAction::Notify(number) => {
            let callback = run.root().callbacks.lock().get_mut(number).and_then(Option::take);
            if let Some(callback) = callback {
                callback(first);
            }
            Ok(None)
        }
        StepAction::Op(_) | StepAction::Copy(_) => unreachable!("ops are run by `begin`, and copies by GPUs"),
    }
}

/// Deals with a step's outcome. Returns whether the step now waits, in which case its task is resumed later.
///
/// # Safety
/// The step is due, and the caller gives it up if it waits.
#[inline(never)]
pub(crate) unsafe fn settle(run: &Arc<Run>, step: u32, outcome: StepOutcome) -> bool {
    match outcome {
        StepOutcome::OpFailed(error) => run.fail_step(step, error),
        StepOutcome::CheckFailed(failure) => run.control.fail(*failure),
        // SAFETY: the step is due, and it waits exactly if this succeeds.
        StepOutcome::Branch(side) => match unsafe { start_branch(run, step, side) } {
            Ok(()) => return true,
            Err(error) => run.fail_step(step, error),
        },
        StepOutcome::Loop => {
            // SAFETY: the step is due, and waits.
            unsafe { start_loop(run, step) };
            return true;
        }
        StepOutcome::Future(later) => {
            // SAFETY: the step is due, and waits.
            unsafe { await_future(run, step, later) };
            return true;
        }
    }
    run.note_end(step);
    false
}

/// Has an op's future polled, and its step resumed with the outputs.
///
/// # Safety
/// The step is due, and the caller gives it up.
unsafe fn await_future(run: &Arc<Run>, step: u32, later: Later) {
    if let Some(watch) = run.watch() {
        watch.leave_worker(step);
    }
    let (waiting, is_crossing, services) = (run.clone(), run.step(step).crossing().is_some(), run.services());
    let start = (!is_crossing && run.root().timing.is_some()).then(|| services.clock().now());
    let wait = async move {
        let outputs = until_stopped(&waiting, step, later).await;
        if let Some((timing, start)) = waiting.root().timing.as_ref().zip(start) {
            timing.note_wait(start..waiting.services().clock().now(), outputs.is_ok());
        }
        // SAFETY: the step has passed to this future, which ends only once.
        unsafe { resume(&waiting, step, outputs) };
    };
    if is_crossing {
        services.spawn_inline(wait);
    } else if run.root().parent.as_ref().is_some_and(|parent| parent.nesting.blocks_futures) {
        let why = "finishes later, but an outer op's future is blocking the thread for that; there, `.await` the run \
                   instead of calling `wait`";
        run.fail_step(step, OpError::new(why));
        services.spawn_inline(wait);
    } else {
        run.actors().spawn_for_op(services, wait);
    }
}

/// Waits for an op's future, or drops it when the run fails.
async fn until_stopped(run: &Run, step: u32, later: Later) -> OpResult<Vec<Value>> {
    let waker = Arc::new(Mutex::new(None::<Waker>));
    let to_wake = waker.clone();
    run.control.on_stop(move || {
        // Waking may poll on this thread, so the lock is given up first.
        let waker = to_wake.lock().take();
        waker.into_iter().for_each(Waker::wake);
    });
    let mut later = Some(later);
    poll_fn(|cx: &mut Context<'_>| {
        let _inside = (Inside::future_of(run), AtStep::enter(Some((run.id, step))));
        *waker.lock() = Some(cx.waker().clone());
        // The future is moved into the guard, as dropping it may panic too.
        let polled = contain_panic(|| match later.take().filter(|_| !run.control.is_stopped()) {
            None => Err(OpError::new("its run had stopped")),
            Some(mut future) => {
                let polled = future.as_mut().poll(cx);
                later = polled.is_pending().then_some(future);
                Ok(polled)
            }
        });
        polled.unwrap_or_else(|error| Poll::Ready(Err(error)))
    })
    .await
}

/// Gives a waiting step its outputs or its error, and lets its task go on.
///
/// # Safety
/// The step has passed to the caller, who gives it up.
pub(super) unsafe fn resume(run: &Arc<Run>, step: u32, outputs: OpResult<Vec<Value>>) {
    // SAFETY: a waiting step is still due, and this is gone before a worker gets it.
    if let Err(error) = contain_panic(|| unsafe { run.frame.step(&run.program, step) }.set_outputs(outputs?)) {
        run.fail_step(step, error);
    }
    run.note_end(step);
    let workers = run.actors().workers();
    // SAFETY: the step has its outputs, and is handed on only once: here, or else in the queue.
    if run.step(step).crossing().is_none() || !unsafe { workers.go_on_in_passing(run, step) } {
        workers.submit(run, [Item::resume(step)]);
    }
}

/// Ends a step that has its outputs.
///
/// # Safety
/// The step is due. It is so no longer.
#[inline(always)]
pub(crate) unsafe fn end(run: &Run, step: u32, host: &dyn Host) {
    // SAFETY: the caller's step is due, and its op has returned.
    let slots = unsafe { run.frame.step(&run.program, step) };
    if run.is_watched {
        after(run, step, &slots, host);
    }
    slots.end();
}

#[cold]
fn after(run: &Run, step: u32, slots: &StepSlots<'_>, host: &dyn Host) {
    run.note_end(step);
    let values = || Call { inputs: slots.inputs().cloned().collect(), outputs: slots.outputs().cloned().collect() };
    // A copy or a change of layout has the origin of the op that it works for.
    if let Some(calls) = run.root().calls.as_ref().filter(|_| !run.program.details[step as usize].members.is_empty()) {
        calls.note_end(run.op_key(step), values);
    }
    let Some(check) = run.check() else { return };
    let Call { inputs, outputs } = values();
    if let Err(failure) = check.after(step, &inputs, &outputs, host) {
        run.control.fail(failure);
    }
}

/// Ends a task. Its children on the CPU are released as the iterator is used up, and it gives those that became ready.
#[inline(always)]
pub(crate) fn end_task(run: &Arc<Run>, task: u32) -> impl Iterator<Item = Item> {
    if !run.program.cpu_only {
        run.actors().tell_other_devices(run, task);
    }
    let edges = run.schedule().edges(task);
    if edges.is_empty() {
        run.end_task();
    }
    edges.iter().filter(|edge| run.frame.counter(edge.task).arrive(edge.waits)).map(|edge| edge.item)
}
