//! One run of a program, from its start until it has drained.
//!
//! 1. **Admitted.** The caller's side fills an idle frame with the inputs and the binding's weights.
//! 2. **Running.** The frame belongs to the steps, under the rules in `frame.rs`. The run keeps itself alive.
//! 3. **Failing.** The caller has its error. Tasks still release each other, but skip their steps, so every count
//!    reaches its end by the usual road.
//! 4. **Drained.** The last task has ended, and with it every fence. Whoever ends it has the frame to itself, publishes
//!    the state or nothing, and gives the permits back.
//!
//! A request starts a **root** run (`root.rs`). A branch of an `If` and each turn of a `Loop` are runs nested in that
//! (`bodies.rs`).

mod bodies;
pub(crate) mod context;
pub(crate) mod gate;
pub(crate) mod observer;
mod probes;
pub(crate) mod remote_hooks;
pub(crate) mod root;
pub(crate) mod sanity;
pub(crate) mod step;
pub(crate) mod watch;
pub(crate) mod watcher;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Waker;
use std::time::Duration;

use context::NetContext;
use gate::Gate;
use parking_lot::Mutex;
use ringmail_devices::pool::{Flow, StandIn, Tier};
use ringmail_graph::LoopState;
use ringmail_graph::program::{Program, Step, Task};
use ringmail_ops::OpError;
use root::{Admitted, Root};
use sanity::{Check, Checker, Origins};
use watch::Watch;

use crate::actor::addresses::Actors;
use crate::control::decision::Control;
use crate::control::priority::Priority;
use crate::frame::Frame;
use crate::nesting::calls::OpKey;
use crate::nesting::current::{AtStep, EnclosingRun};
use crate::nesting::lineage::{EngineId, Lineage, LockId, RunKey};
use crate::nesting::parent::{Nesting, Parent};
use crate::nesting::sampling::Sampled;
use crate::schedule::costs::stated_cost;
use crate::schedule::order::Schedule;
use crate::schedule::tuner::{RunSchedule, Tuner};
use crate::services::Services;
use crate::state::binding::Binding;
use crate::state::entry::Entry;

/// Whom a run answers to.
enum Role {
    Root(Root),
    Branch { parent: Arc<Run>, step: u32, side: usize },
    Turn { parent: Arc<Run>, step: u32, turns: Box<Mutex<Option<LoopState>>> },
}

pub(crate) struct Run {
    id: u64,
    program: Arc<Program>,
    frame: Frame,
    control: Arc<Control>,
    seed: u64,
    role: Role,
    schedule: RunSchedule,
    gate: Option<Arc<Gate>>,
    /// Where its first items queue. A run that others may wait for goes before new ones.
    tier: Tier,
    /// Whether `watch`, `checker`, `schedule` or the audit looks at steps. If not, a step pays for this one test alone.
    is_watched: bool,
    watch: Option<Box<Watch>>,
    checker: Option<Checker>,
    unended: AtomicU32,
    /// The run itself, for as long as the pool may hold its items, and what it was admitted with.
    until_drained: Mutex<Option<(Arc<Run>, Option<Admitted>)>>,
    /// Last, so that the run's buffers are in the pools before an unloaded net's memory is given back.
    net: Arc<NetContext>,
}

impl Run {
    /// Starts a run, with `launch` if it has anything to wait for.
    #[inline(always)]
    fn start(self, admitted: Option<Admitted>, launch: impl FnOnce(&Arc<Run>)) {
        let run = Arc::new(self);
        *run.until_drained.lock() = Some((run.clone(), admitted));
        if run.unended.load(Ordering::Relaxed) == 0 { run.finish() } else { launch(&run) }
    }

    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn shared_program(&self) -> &Arc<Program> {
        &self.program
    }

    /// The budget of the pages that it keeps on GPUs, if it keeps any. A nested run never meets one.
    pub fn page_budget(&self) -> Option<&Arc<ringmail_devices::PageBudget>> {
        if let Role::Root(root) = &self.role { root.pages.as_ref() } else { None }
    }

    /// The binding of its root run.
    pub fn binding(&self) -> &Arc<Binding> {
        &self.root().binding
    }

    /// Whether the tracer, an observer or the sanity checker must see each step.
    pub fn has_steps_watched(&self) -> bool {
        self.checker.is_some() || self.watch().is_some_and(Watch::sees_steps)
    }

    #[inline]
    pub fn task(&self, task: u32) -> &Task {
        &self.program.tasks[task as usize]
    }

    #[inline]
    pub fn step(&self, step: u32) -> &Step {
        &self.program.steps[step as usize]
    }

    /// The task that a step belongs to.
    #[inline]
    pub fn task_of(&self, step: u32) -> u32 {
        self.program.details[step as usize].task
    }

    #[inline(always)]
    pub fn frame(&self) -> &Frame {
        &self.frame
    }

    #[inline(always)]
    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    #[inline]
    pub fn seed(&self) -> u64 {
        self.seed
    }

    #[inline(always)]
    pub fn schedule(&self) -> &Schedule {
        self.schedule.schedule()
    }

    #[inline]
    pub fn tuner(&self) -> &Tuner {
        self.schedule.tuner()
    }

    #[inline]
    pub fn gate(&self) -> Option<&Gate> {
        self.gate.as_deref()
    }

    #[inline]
    pub fn tier(&self) -> Tier {
        self.tier
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    #[inline]
    pub fn watch(&self) -> Option<&Watch> {
        self.watch.as_deref()
    }

    /// The sanity checker, if it watches this run.
    pub fn check(&self) -> Option<Check<'_>> {
        Some(self.checker.as_ref()?.on(&self.program, self))
    }

    #[inline(always)]
    pub fn services(&self) -> &Services {
        self.net.services()
    }

    #[inline(always)]
    pub fn op_threads(&self) -> usize {
        self.net.op_threads
    }

    #[inline(always)]
    pub fn actors(&self) -> &Actors {
        self.net.actors()
    }

    #[inline]
    fn root(&self) -> &Root {
        let mut run = self;
        loop {
            match &run.role {
                Role::Root(root) => return root,
                Role::Branch { parent, .. } | Role::Turn { parent, .. } => run = parent,
            }
        }
    }

    /// The number of its root run, unless that is an init net's.
    pub fn number(&self) -> Option<u64> {
        self.root().number
    }

    /// The flow that its time is charged to.
    #[inline]
    pub fn flow(&self) -> &Arc<Flow> {
        self.net.flow(self.root().priority)
    }

    pub fn key(&self) -> RunKey {
        RunKey { engine: self.services().id(), id: self.id }
    }

    fn op_key(&self, step: u32) -> OpKey {
        (self.seed, self.step(step).origin)
    }

    /// The lock of the workspace that it is writing.
    fn own_lock(&self) -> Option<LockId> {
        self.root().binding.plan().writes_state().then(|| self.net.workspace().write_lock().id())
    }

    /// Whether a blocked op of another run may be waiting for this one: as its ancestor, or for a lock.
    pub fn is_awaited_by(&self, blocked: RunKey) -> bool {
        let lineage = self.root().parent.as_ref().map(|parent| &parent.lineage);
        let locks = self.own_lock().into_iter().chain(lineage.into_iter().flat_map(Lineage::locks));
        lineage.is_some_and(|lineage| lineage.has(blocked)) || self.services().lock_waits().is_any_wanted(locks)
    }

    /// The time that a step slept, plus what the user says it costs in simulation.
    pub fn stated_cost(&self, step: u32, slept: Duration) -> Duration {
        stated_cost(&self.program, step, &self.services().config().op_costs).unwrap_or_default().saturating_add(slept)
    }

    /// Fails the run with an op's error.
    #[cold]
    pub fn fail_step(&self, step: u32, error: OpError) {
        self.control.fail(self.services().config().pass_on(self.program.explain(step, error)));
    }

    /// Notes that work on a timed run begins, and sheds it if that is too late. Only the first call counts.
    #[inline]
    pub fn begin(&self) {
        if let Role::Root(Root { timing: Some(timing), .. }) = &self.role
            && let Err(failure) = self.net.begin_timed(timing)
        {
            self.control.fail(failure);
        }
    }

    /// Tells the watch that a step on the CPU has ended, well or not. Only the first call counts.
    #[cold]
    pub fn note_end(&self, step: u32) {
        if let Some(watch) = &self.watch {
            watch.end_on_cpu(step);
        }
    }

    /// Notes the end of one of the tasks that `Program::endings` counts.
    #[inline]
    pub fn end_task(&self) {
        self.end_tasks(1);
    }

    /// Notes the end of several. It must be at least one.
    #[inline]
    pub fn end_tasks(&self, count: u32) {
        // AcqRel: whoever finishes the run must see all that its tasks did.
        if self.unended.fetch_sub(count, Ordering::AcqRel) == count {
            self.finish();
        }
    }

    fn finish(&self) {
        let Some((_keep_alive, admitted)) = self.until_drained.lock().take() else { return };
        // SAFETY: every task has ended, and only one caller gets past the line above.
        let frame = unsafe { self.frame.reclaim() };
        match &self.role {
            Role::Root(root) => root.finish(self, frame, admitted),
            // SAFETY: the parent's step waits for this run alone, which ends only this once.
            Role::Branch { parent, step, side } => unsafe { bodies::end_branch(parent, *step, *side, frame) },
            // SAFETY: as for a branch.
            Role::Turn { parent, step, turns } => unsafe { bodies::end_turn(parent, *step, turns, frame) },
        }
        self.schedule.end(self.control.is_stopped());
        if self.schedule.is_timed() {
            self.review_timings();
        }
    }

    #[cold]
    fn review_timings(&self) {
        let tuner = self.schedule.tuner().clone();
        if self.program.cpu_only {
            return tuner.review();
        }
        // This may be an actor's thread, which must not compute.
        self.actors().workers().compute(self.services().chore_flow(), move || tuner.review());
    }
}

impl Origins for Run {
    fn entry_of(&self, slot: u32) -> Option<&Arc<Entry>> {
        // A turn's first inputs change from one turn to the next.
        let (parent, step, side, changing) = match &self.role {
            Role::Root(root) => return root.binding.entry_of(slot),
            Role::Branch { parent, step, side } => (parent, *step, *side, 0),
            Role::Turn { parent, step, .. } => (parent, *step, 0, bodies::loop_of(parent, *step).input_count()),
        };
        let position = bodies::body(parent, step, side).inputs.iter().position(|&input| input == slot);
        parent.entry_of(parent.program.slots_of(parent.step(step)).0[position.filter(|&it| it >= changing)?])
    }
}

impl EnclosingRun for Run {
    fn engine(&self) -> EngineId {
        self.services().id()
    }

    fn priority(&self) -> Priority {
        self.root().priority
    }

    fn as_parent(&self) -> Parent {
        let (root, none) = (self.root(), Parent::default());
        let step = AtStep::current().filter(|&(run, _)| run == self.id).map(|(_, step)| step);
        if let Some((calls, step)) = root.calls.as_ref().zip(step) {
            calls.note_request(self.op_key(step));
        }
        let Parent { nesting, lineage, depth, .. } = root.parent.as_deref().unwrap_or(&none);
        Parent {
            nesting: Nesting { tier: root.tier(), ..*nesting },
            lineage: lineage.through(self.key(), self.own_lock()),
            due: root.timing.as_ref().and_then(|timing| timing.due_for_inner()),
            deadline: root.timing.as_ref().and_then(|timing| Some((timing.due()?, self.services().clock().clone()))),
            depth: depth + 1,
            control: Some(self.control.clone()),
            is_blocked: false,
            sampled: Sampled::WithOuter(self.watch().and_then(|watch| watch.call_from(step))),
        }
    }

    fn start_stand_in(&self, waker: &Waker) -> Option<StandIn> {
        self.actors().workers().stand_in(self.key(), waker)
    }
}
