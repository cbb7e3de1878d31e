//! Whether this thread is in the middle of an engine's work. Waiting for that engine could then be waiting for itself.

use std::cell::Cell;
use std::marker::PhantomData;
use std::task::Waker;

use ringmail_devices::pool::StandIn;

use super::lineage::EngineId;
use super::parent::{Nesting, Parent};
use crate::control::priority::Priority;

/// A run, as the requests that its ops make see it.
pub(crate) trait EnclosingRun: Sync + 'static {
    fn engine(&self) -> EngineId;

    fn priority(&self) -> Priority;

    /// The run as a parent in its own engine, whose op takes up nothing.
    fn as_parent(&self) -> Parent;

    /// Starts a thread that does the work which a blocked op may be waiting for.
    ///
    /// If no thread can be had, it does a little of that itself, and wakes `waker` to be called again.
    fn start_stand_in(&self, waker: &Waker) -> Option<StandIn>;
}

#[derive(Clone, Copy)]
enum Place {
    Outside,
    /// In work that is no op.
    Engine,
    /// In an op of this run, on a worker.
    Op(*const dyn EnclosingRun),
    /// In the future of an op of this run that finishes later.
    OpFuture(*const dyn EnclosingRun),
}

thread_local! {
    static PLACE: Cell<Place> = const { Cell::new(Place::Outside) };
    static STEP: Cell<Option<StepId>> = const { Cell::new(None) };
}

/// A run's id, and one of its steps.
pub(crate) type StepId = (u64, u32);

/// Says which step the thread is in, until it is dropped. Only the steps of watched runs are told apart.
pub(crate) struct AtStep(Option<StepId>);

impl AtStep {
    pub fn enter(step: Option<StepId>) -> AtStep {
        AtStep(STEP.replace(step))
    }

    pub fn current() -> Option<StepId> {
        STEP.get()
    }
}

impl Drop for AtStep {
    fn drop(&mut self) {
        STEP.set(self.0);
    }
}

/// Marks the thread until it is dropped.
pub(crate) struct Inside<'a>(Place, PhantomData<&'a ()>);

impl Inside<'_> {
    #[inline]
    pub fn op_of(run: &dyn EnclosingRun) -> Inside<'_> {
        Inside(PLACE.replace(Place::Op(run)), PhantomData)
    }

    pub fn future_of(run: &dyn EnclosingRun) -> Inside<'_> {
        Inside(PLACE.replace(Place::OpFuture(run)), PhantomData)
    }

    pub fn engine() -> Inside<'static> {
        Inside(PLACE.replace(Place::Engine), PhantomData)
    }
}

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        PLACE.set(self.0);
    }
}

/// Looks at the run whose op the thread is in, if there is one.
#[inline]
pub(crate) fn with_current_run<T>(look: impl FnOnce(&dyn EnclosingRun) -> T) -> Option<T> {
    let (Place::Op(run) | Place::OpFuture(run)) = PLACE.get() else { return None };
    // SAFETY: the guard that set the place borrows the run, and is further up this thread's stack.
    Some(look(unsafe { &*run }))
}

/// The priority of a request that is made now, unless it is given its own.
#[inline]
pub fn inherited_priority() -> Priority {
    with_current_run(|run| run.priority()).unwrap_or_default()
}

/// The parent of a request to `engine` that is made now. `caller_blocks` is whether the thread is to block on the answer.
#[inline]
pub(crate) fn current_parent(engine: EngineId, caller_blocks: bool) -> Option<Box<Parent>> {
    with_current_run(|run| {
        let holds_worker = holds_any_worker();
        let mut parent = Parent { is_blocked: caller_blocks || holds_worker, ..run.as_parent() };
        if run.engine() != engine {
            // A write that comes back by way of another engine is refused rather than left to hang.
            let (nesting, due, sampled) = Default::default();
            return Box::new(Parent { lineage: parent.lineage.with_waiting(true), nesting, due, sampled, ..parent });
        }
        parent.deadline = None;
        parent.nesting.holds_worker |= holds_worker;
        parent.nesting.blocks_futures |= caller_blocks && !holds_worker;
        let Nesting { holds_worker, blocks_futures, .. } = parent.nesting;
        parent.nesting.may_queue = !holds_worker && !blocks_futures && parent.lineage.is_plain(engine);
        Box::new(parent)
    })
}

/// The same for a future that the op may hand to another task. The op may then not wait for it at all.
#[inline]
pub(crate) fn detached_parent(engine: EngineId) -> Option<Box<Parent>> {
    with_current_run(|run| {
        let Parent { nesting, lineage, deadline, control, sampled, .. } = run.as_parent();
        let parent = Parent { lineage: lineage.with_waiting(false), deadline, control, ..Parent::default() };
        let nesting = Nesting { tier: nesting.tier, ..Nesting::default() };
        Box::new(if run.engine() == engine { Parent { nesting, sampled, ..parent } } else { parent })
    })
}

/// Starts a stand-in for the worker that this thread is, if it is in an op.
#[inline]
pub(crate) fn stand_in_for_op(waker: &Waker) -> Option<StandIn> {
    if holds_any_worker() { with_current_run(|run| run.start_stand_in(waker))? } else { None }
}

#[inline]
pub(crate) fn is_in_any_op() -> bool {
    with_current_run(|_| ()).is_some()
}

#[inline]
pub(crate) fn is_in_op_of(engine: EngineId) -> bool {
    with_current_run(|run| run.engine()) == Some(engine)
}

/// Whether the thread is in an op that has one of this engine's workers, which may be the only one.
pub(crate) fn holds_worker_of(engine: EngineId) -> bool {
    holds_any_worker() && is_in_op_of(engine)
}

/// Whether the thread is in an op that has a worker of any engine.
#[inline]
pub(crate) fn holds_any_worker() -> bool {
    matches!(PLACE.get(), Place::Op(_))
}

pub(crate) fn is_inside_engine() -> bool {
    // An engine's own threads may also drop the last handle to it between pieces of work.
    let is_own_thread = || std::thread::current().name().is_some_and(|name| name.starts_with("ringmail-"));
    !matches!(PLACE.get(), Place::Outside) || is_own_thread()
}
