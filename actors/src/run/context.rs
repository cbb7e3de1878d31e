//! What all runs of one net share, whichever plan they have.

use std::sync::Arc;

use ringmail_devices::Failure;
use ringmail_devices::pool::Flow;

use super::watcher::Watcher;
use crate::actor::addresses::Actors;
use crate::admission::forecast::RunTiming;
use crate::admission::permits::EngineAdmission;
use crate::control::priority::Priority;
use crate::services::Services;
use crate::state::bindings::Bindings;
use crate::state::gpus::Gpus;
use crate::state::workspace::Workspace;

/// It lasts until the net has been dropped and its last run has drained.
///
/// Each run changes the count of its `Arc`. The alignment keeps that from the fields, which all cores read.
#[repr(align(128))]
pub(crate) struct NetContext {
    services: Arc<Services>,
    actors: Arc<Actors>,
    bindings: Arc<Bindings>,
    watcher: Watcher,
    /// The most workers that may share one op.
    pub op_threads: usize,
    /// The claims on the workers of its ordinary runs, and of those of high priority.
    flows: [Arc<Flow>; 2],
    /// Last, so that the net's buffers are in the pools by then.
    _trim: TrimOnDrop,
}

/// Gives the memory of an unloaded net back to the system. The host's pool is left to any other nets.
struct TrimOnDrop {
    services: Arc<Services>,
    actors: Arc<Actors>,
    admission: Arc<EngineAdmission>,
}

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        if self.admission.remove_net() {
            self.services.memory().trim();
        }
        self.actors.trim();
    }
}

impl NetContext {
    pub fn new(
        services: Arc<Services>,
        actors: Arc<Actors>,
        admission: Arc<EngineAdmission>,
        bindings: Arc<Bindings>,
        watcher: Watcher,
        op_threads: usize,
    ) -> Arc<NetContext> {
        admission.add_net();
        let _trim = TrimOnDrop { services: services.clone(), actors: actors.clone(), admission };
        let flows = [false, true].map(Flow::new);
        Arc::new(NetContext { services, actors, bindings, watcher, op_threads, flows, _trim })
    }

    #[inline(always)]
    pub fn services(&self) -> &Arc<Services> {
        &self.services
    }

    #[inline(always)]
    pub fn actors(&self) -> &Actors {
        &self.actors
    }

    #[inline]
    pub fn bindings(&self) -> &Arc<Bindings> {
        &self.bindings
    }

    #[inline]
    pub fn workspace(&self) -> &Arc<Workspace> {
        self.bindings.workspace()
    }

    #[inline]
    pub fn watcher(&self) -> &Watcher {
        &self.watcher
    }

    #[inline]
    pub fn flow(&self, priority: Priority) -> &Arc<Flow> {
        &self.flows[usize::from(priority == Priority::High)]
    }

    /// Notes that a timed run begins, unless it has. The error says that it is too late for that.
    pub fn begin_timed(&self, timing: &RunTiming) -> Result<(), Failure> {
        let is_contended = || self.actors.workers().have_backlog() || self.services.traffic().counts().1 > 0;
        timing.begin(self.services.clock(), is_contended)
    }
}
