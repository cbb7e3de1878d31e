//! What a caller says of a net, and of each run.

use std::sync::Arc;

use ringmail_devices::{PageBudget, Value};

use crate::admission::forecast::RunTiming;
use crate::admission::permits::Reservation;
use crate::admission::traffic::Waiting;
use crate::control::caller::Limits;
use crate::control::priority::Priority;
use crate::nesting::parent::Parent;
use crate::nesting::sampling::TracedBatch;
use crate::remote::Assignment;
use crate::run::observer::Observer;
use crate::run::root::Callback;
use crate::schedule::costs::OpCost;
use crate::state::binding::Binding;
use crate::state::session::Step;

/// How a plan is run.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// The most CPU ops of one run that may go at once.
    pub max_parallel_ops: Option<usize>,
    /// The most workers that may share one op.
    pub max_op_threads: Option<usize>,
    /// The most runs of this net in flight.
    pub max_runs: Option<usize>,
    /// The most runs of this net that may wait for admission.
    pub max_queued: Option<usize>,
    /// Told of the start and stop of runs and ops.
    pub observers: Vec<Arc<dyn Observer>>,
    /// Whether this is an init net.
    pub is_init: bool,
    /// The most runs in flight for each replica, or for the net if it has none.
    pub max_runs_per_replica: Option<usize>,
    /// Its position among the replicas of a net, if it is one.
    pub replica: Option<usize>,
    /// What ops are known to take, as from [`LoadedNet::costs`](super::LoadedNet::costs). Each counts as a first timing.
    pub costs: Vec<OpCost>,
}

/// What a caller gives one run.
#[derive(Default)]
pub struct RunRequest {
    /// A value for each of the plan's inputs.
    pub inputs: Vec<Value>,
    /// A callback, or none, for each of the plan's early outputs.
    pub callbacks: Vec<Option<Callback>>,
    /// What may end the run early.
    pub limits: Limits,
    /// How urgent it is.
    pub priority: Priority,
    /// Whether to be refused rather than queued.
    pub no_wait: bool,
    /// Makes it a batch, which stands for requests that are already accepted and counted.
    pub reservation: Option<Box<Reservation>>,
    /// Whether the caller's thread is blocked anyway, and so may work on the run.
    pub caller_blocks: bool,
    /// The run whose op has asked for this one.
    pub parent: Option<Box<Parent>>,
    /// A batch's members, for traces.
    pub batch: Option<Box<TracedBatch>>,
    /// A batch's timing. Other runs get one if they have a deadline.
    pub timing: Option<Arc<RunTiming>>,
    /// On a worker, what makes it a part of a client's run.
    pub assignment: Option<Box<Assignment>>,
    /// It is boxed, as every run's future would otherwise outgrow the allocator's quick sizes.
    pub session: Option<Box<SessionRequest>>,
}

/// What the run of a session, or of a batch of them, has beyond others.
#[derive(Default)]
pub struct SessionRequest {
    /// Makes it one session's run, which gets the inputs that are state when its turn comes.
    pub step: Option<Step>,
    /// The weights to run with, if not the workspace's current ones.
    pub binding: Option<Arc<Binding>>,
    /// It is there if the request has waited for its session's turn.
    pub accepted: Option<Waiting>,
    /// The budget of the state that is kept in pages on GPUs, if any is.
    pub gpu_pages: Option<Arc<PageBudget>>,
}

impl RunRequest {
    /// Whether it is part of work that the engine has taken on, and so must finish even as the engine drains.
    pub fn is_accepted(&self) -> bool {
        self.parent.is_some()
            || self.reservation.is_some()
            || self.session.as_ref().is_some_and(|it| it.accepted.is_some())
    }

    pub(super) fn step(&self) -> Option<&Step> {
        self.session.as_ref()?.step.as_ref()
    }
}
