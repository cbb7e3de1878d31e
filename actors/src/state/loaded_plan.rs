//! A plan with all that follows from it.
//!
//! Each binding has one, and a run takes it from its binding. So a net may come to have another plan, and nothing that is
//! numbered by the steps or slots of one is ever used with the other.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use ringmail_devices::{ErrorKind, Failure};
use ringmail_graph::Plan;
use ringmail_trace::TracedPlan;

use super::entry::Entry;
use super::exits::Exits;
use crate::config::Config;
use crate::frame::IdleFrame;
use crate::schedule::costs::OpCost;
use crate::schedule::tuner::Tuner;

/// What a net's plans are all loaded with.
pub(crate) struct PlanSettings {
    /// How many of one run's CPU ops may go at once.
    pub workers: usize,
    /// What ops are known to take.
    pub costs: Vec<OpCost>,
    /// Which of a net's replicas they are for. It is zero if there are none.
    pub replica: usize,
}

pub(crate) struct LoadedPlan {
    plan: Arc<Plan>,
    tuner: Arc<Tuner>,
    exits: Exits,
    replica: usize,
    traced: Arc<TracedPlan>,
    constants: Mutex<Arc<Constants>>,
    /// The padding keeps what each run writes, here and in the count of an `Arc`, from what all cores read.
    idle: CachePadded<Mutex<Idle>>,
}

/// The versions of the weights that a plan reads and does not write, and the tensors folded from them. Bindings that have the
/// same share one of these, and so can share what a GPU has recorded. Folding the same weights twice gives other tensors, with
/// other copies on the GPU.
#[derive(Default)]
pub(crate) struct Constants(Vec<Weak<Entry>>);

#[derive(Default)]
struct Idle {
    /// The latest is last.
    frames: Vec<IdleFrame>,
    /// The fewest that there have been since the janitor's last sweep.
    fewest: usize,
    /// The id of the binding whose frames are worth keeping. A writer's frames hold no weights, and are all kept.
    binding: Option<u64>,
}

impl LoadedPlan {
    /// It takes time in proportion to the plan's size, so call it on a worker.
    pub fn new(plan: Arc<Plan>, config: &Config, settings: &PlanSettings) -> Arc<LoadedPlan> {
        Arc::new(LoadedPlan {
            tuner: Tuner::new(plan.program.clone(), config, settings.workers, &settings.costs),
            exits: Exits::of(&plan),
            replica: settings.replica,
            constants: Mutex::default(),
            traced: TracedPlan::new(plan.clone(), settings.workers),
            idle: CachePadded::default(),
            plan,
        })
    }

    #[inline]
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    #[inline]
    pub fn tuner(&self) -> &Arc<Tuner> {
        &self.tuner
    }

    #[inline]
    pub fn exits(&self) -> &Exits {
        &self.exits
    }

    pub fn replica(&self) -> usize {
        self.replica
    }

    pub fn traced(&self) -> &Arc<TracedPlan> {
        &self.traced
    }

    /// Whether each run makes a binding of its own, which is then quick, as the last run has outdated the last one.
    #[inline]
    pub fn binds_for_each_run(&self) -> bool {
        self.plan.writes_state() && self.plan.folded.is_empty()
    }

    /// The constants among these versions of the state reads, and these folded tensors by slot.
    pub(super) fn constants(&self, entries: &[Arc<Entry>], folded: &HashMap<u32, Arc<Entry>>) -> Arc<Constants> {
        let reads = self.plan.state_reads.iter().zip(entries);
        let own = reads.filter(|(read, _)| self.plan.program.slots[read.port.slot as usize].is_constant).map(|it| it.1);
        let own = own.chain(self.plan.folded.iter().flat_map(|op| &op.outputs).filter_map(|slot| folded.get(slot)));
        let mut latest = self.constants.lock();
        if !own.clone().map(Arc::as_ptr).eq(latest.0.iter().map(Weak::as_ptr)) {
            *latest = Arc::new(Constants(own.map(Arc::downgrade).collect()));
        }
        latest.clone()
    }

    /// An idle frame, or else a new one.
    #[inline]
    pub(super) fn frame(&self) -> Result<IdleFrame, Failure> {
        let mut idle = self.idle.lock();
        let frame = idle.frames.pop();
        idle.fewest = idle.fewest.min(idle.frames.len());
        drop(idle);
        frame.map_or_else(|| self.new_frame(), Ok)
    }

    #[cold]
    fn new_frame(&self) -> Result<IdleFrame, Failure> {
        let no_room = |error| Failure::new(ErrorKind::OutOfMemory, format!("cannot start another run: {error}"));
        IdleFrame::new(&self.plan.program).map_err(no_room)
    }

    /// Keeps the frame of a drained run of `binding`, unless its weights have since been swapped.
    #[inline]
    pub(super) fn keep(&self, frame: IdleFrame, binding: u64) {
        let mut idle = self.idle.lock();
        if self.plan.writes_state() || idle.binding == Some(binding) {
            idle.frames.push(frame);
        }
    }

    /// From now on keeps the frames of this binding alone. Gives the others, which would keep old weights alive.
    pub(super) fn keep_only(&self, binding: Option<u64>) -> Vec<IdleFrame> {
        let mut idle = self.idle.lock();
        let is_new = std::mem::replace(&mut idle.binding, binding) != binding;
        if is_new && !self.plan.writes_state() { std::mem::take(&mut idle.frames) } else { Vec::new() }
    }

    /// Takes out the frames that no run has used since the last call, but leaves one.
    pub fn take_stale_frames(&self) -> Vec<IdleFrame> {
        let Idle { frames, fewest, .. } = &mut *self.idle.lock();
        let stale: Vec<_> = frames.drain(..frames.len().saturating_sub(1).min(*fewest)).collect();
        if !stale.is_empty() {
            frames.shrink_to_fit();
        }
        *fewest = frames.len();
        stale
    }
}
