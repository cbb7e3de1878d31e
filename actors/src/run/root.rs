//! The run that a request starts: how it is set going, and how it becomes an answer.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::pool::Tier;
use ringmail_devices::{ErrorKind, Failure, PageBudget, Value, ValueInternals, contain};
use ringmail_graph::plan::StateWrite;
use ringmail_graph::plan::hosts::PartLinks;

use super::context::NetContext;
use super::gate::Gate;
use super::remote_hooks::{RemoteHooks, RunHold, RunParams};
use super::sanity::Checker;
use super::watch::{Watch, WatchedRun};
use super::{Role, Run};
use crate::admission::forecast::RunTiming;
use crate::admission::permits::Permits;
use crate::control::decision::{Control, Finished};
use crate::control::priority::Priority;
use crate::frame::IdleFrame;
use crate::nesting::calls::Calls;
use crate::nesting::parent::Parent;
use crate::nesting::sampling::{Origin, Sampled, TracedBatch};
use crate::state::binding::Binding;
use crate::state::entry::Entry;

/// Gets an early output.
pub type Callback = Box<dyn FnOnce(&Value) + Send>;

/// What a run holds until it has drained.
pub(crate) struct Admitted {
    /// By this the engine's traffic knows it.
    pub ticket: usize,
    pub permits: Permits,
}

/// What a root run has, and its bodies do not.
pub(crate) struct Root {
    pub binding: Arc<Binding>,
    /// The run's number, unless it is an init net's.
    pub number: Option<u64>,
    pub priority: Priority,
    pub parent: Option<Box<Parent>>,
    /// It is there if the run is to be compared with the sequential interpreter, and its ops may make requests.
    pub calls: Option<Arc<Calls>>,
    pub timing: Option<Arc<RunTiming>>,
    pub callbacks: Mutex<Vec<Option<Callback>>>,
    pub remote: Option<Arc<dyn RemoteHooks>>,
    /// It is there if the run is of sessions that keep pages on a GPU.
    pub pages: Option<Arc<PageBudget>>,
}

/// What else it takes to start one.
pub(crate) struct Launch {
    pub control: Arc<Control>,
    pub admitted: Admitted,
    /// It is of the root's binding.
    pub frame: IdleFrame,
    pub inputs: Vec<Value>,
    /// `is_traced` says that a client records the run, whatever this engine samples.
    pub params: RunParams,
    /// When it was asked for, if it may be recorded.
    pub asked: Option<Duration>,
    pub batch: Option<Box<TracedBatch>>,
    /// Whether the calling thread may work on it.
    pub may_join: bool,
}

impl Root {
    /// Starts the run, with the plan of its binding.
    #[inline(always)]
    pub fn start(self, net: &Arc<NetContext>, launch: Launch) {
        let Launch { control, admitted, mut frame, inputs, params, asked, batch, may_join } = launch;
        let (services, loaded, remote) = (net.services(), self.binding.loaded(), self.remote.clone());
        let (plan, id) = (loaded.plan(), services.new_id());
        for (port, value) in plan.inputs.iter().zip(inputs) {
            frame.put(port.slot, value);
        }
        if let Some(hooks) = &remote
            && let Some(slot) = plan.links
        {
            frame.put(slot, Value::new::<Arc<dyn PartLinks>>(hooks.clone()));
        }
        let checker = params.is_checked.then(|| Checker::new(&plan.program));
        let watched = WatchedRun { id, number: params.number, plan: loaded.traced(), control: &control };
        let watch = if params.is_traced {
            net.watcher().watch_for_client(watched)
        } else {
            let sampled = self.parent.as_ref().map_or(&Sampled::ByItself, |parent| &parent.sampled);
            net.watcher().watch(watched, asked, batch.as_deref().map_or(Origin::Request(sampled), Origin::Batch))
        };
        let (schedule, workers) = (loaded.tuner().clone().begin_run(), loaded.tuner().workers());
        let joins_in = may_join && plan.program.cpu_only && !plan.writes_state();
        let run = Run {
            id,
            program: plan.program.clone(),
            frame: frame.start(),
            control,
            seed: params.seed,
            gate: (workers < services.config().workers).then(|| Gate::new(workers)),
            tier: self.tier(),
            is_watched: schedule.is_timed()
                || checker.is_some()
                || self.calls.is_some()
                || watch.as_ref().is_some_and(|it| it.sees_steps()),
            schedule,
            watch,
            checker,
            unended: AtomicU32::new(plan.program.endings + u32::from(remote.is_some())),
            until_drained: Mutex::default(),
            role: Role::Root(self),
            net: net.clone(),
        };
        run.start(Some(admitted), |run| {
            if let Some(hooks) = remote {
                let is_traced = run.watch().is_some_and(Watch::is_recording);
                hooks.begin(RunHold(run.clone()), RunParams { is_traced, ..params });
                if run.program.tasks.is_empty() {
                    return;
                }
            }
            if joins_in { run.actors().join_in(run) } else { run.actors().submit(run) }
        });
    }

    /// Where the run queues as it starts.
    #[inline]
    pub(super) fn tier(&self) -> Tier {
        self.parent.as_ref().map_or(Tier::OUTERMOST, |parent| parent.nesting.tier.deeper())
    }

    /// Publishes a drained run's state and answers its caller, or does neither.
    pub(super) fn finish(&self, run: &Run, mut frame: IdleFrame, admitted: Option<Admitted>) {
        let (plan, services) = (self.binding.plan(), run.services());
        let outputs = self.binding.loaded().exits().take_outputs(&mut frame);
        // A worker's outputs are state too, which may stay unset. Its client judges them.
        if let Some(unset) = outputs.iter().position(|value| !value.is_set() && plan.program.net.host.is_none()) {
            let message =
                format!("the output `{}` has no value: the branch that ran did not write it", plan.outputs[unset].name);
            run.control.fail(Failure::new(ErrorKind::Op, message));
        }
        let mut finished = None;
        if run.control.commit() {
            let state = if plan.writes_state() { self.publish(run, &frame) } else { Vec::new() };
            if self.number == Some(0) {
                // Small values stay where the first run allocated them. Later runs take their steps in another order, and
                // are quicker with memory that is laid out in that order.
                frame.clear_all();
            } else {
                self.binding.recycle(frame, &outputs);
            }
            finished = Some(Finished { outputs, state });
        } else {
            frame.clear_all();
            for output in outputs {
                // A user's value may panic as it is dropped. That has been printed, and the run's end must go on.
                contain(|| drop(output));
            }
        }
        if let Some(watch) = run.watch() {
            watch.finish(run.actors().tracer());
        }
        if let Some(timing) = &self.timing {
            timing.end(services.clock().now(), finished.is_some());
        }
        let ticket = admitted.map(|Admitted { ticket, permits }| {
            drop(permits);
            ticket
        });
        if let Some(hooks) = &self.remote {
            hooks.drained(&|with_outline| run.watch()?.part_trace(with_outline));
        }
        if let Some(finished) = finished {
            run.control.answer(Ok(finished));
        }
        if let Some(ticket) = ticket {
            services.traffic().note_drained(ticket);
        }
    }

    /// Gives what was written if the audit wants it.
    fn publish(&self, run: &Run, frame: &IdleFrame) -> Vec<Value> {
        let (writes, read) = (&self.binding.plan().state_writes, |slot| frame.get(slot).clone());
        let entry = |write: &StateWrite| {
            (write.port.name.clone(), Entry::new(read(write.port.slot), write.host_copy.map(read)))
        };
        let entries: Vec<_> = writes.iter().map(entry).collect();
        let audited = entries.iter().filter(|_| run.services().config().audit);
        let state = audited.map(|(_, entry)| entry.nearest()).collect();
        run.net.workspace().publish(entries.into_iter().filter(|(_, entry)| entry.value().is_set()));
        state
    }
}
