//! How a caller's request becomes a run.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::{Failure, Value};
use ringmail_graph::Plan;
use ringmail_ops::mix_seed;

use super::LoadedNet;
use super::request::RunRequest;
use crate::admission::permits::{AdmissionRequest, Permits, Queueing, Reservation};
use crate::control::decision::Control;
use crate::control::priority::Priority;
use crate::frame::IdleFrame;
use crate::nesting::calls::Calls;
use crate::remote::Assignment;
use crate::run::remote_hooks::RunParams;
use crate::run::root::{Admitted, Launch, Root};
use crate::state::binding::Binding;
use crate::state::entry::{Named, device_of, on_host};
use crate::state::loaded_plan::LoadedPlan;
use crate::state::remote_value::fetch_remote;

/// What the audit needs to repeat a run.
pub(super) struct Start {
    pub inputs: Vec<Value>,
    pub binding: Arc<Binding>,
    pub seed: u64,
    pub far_state: Arc<[Named]>,
    pub calls: Arc<Calls>,
}

/// It is set as the run starts.
pub(super) type Audited = OnceLock<Start>;

/// What a run has been given by the time it can start.
struct Granted {
    admitted: Admitted,
    binding: Arc<Binding>,
    frame: IdleFrame,
    assignment: Option<Box<Assignment>>,
    /// When it was asked for, if it may be recorded.
    asked: Option<Duration>,
}

/// What a caller knows of a run that has just started.
pub(super) struct Started {
    /// How long it should take, if that is no more than waking a thread does.
    pub brief_time: Option<Duration>,
}

impl Started {
    #[inline]
    pub fn of(loaded: &LoadedPlan) -> Started {
        const LONGEST_RUN: Duration = Duration::from_micros(20);
        let (plan, expected) = (loaded.plan(), loaded.tuner().expected());
        let is_brief = expected <= LONGEST_RUN && plan.program.cpu_only && plan.links.is_none();
        Started { brief_time: is_brief.then_some(expected) }
    }
}

impl LoadedNet {
    /// The permits and the binding for an ordinary request, if all are at hand.
    #[inline(always)]
    pub(super) fn admit_at_once(&self, request: &RunRequest) -> Option<(Permits, Arc<Binding>)> {
        let needs_more = request.reservation.is_some()
            || request.parent.is_some()
            || (request.timing.is_some() && self.forecast.has_window())
            || self.audit.is_some()
            || self.remote.is_some()
            || self.replicas.is_some()
            || request.assignment.is_some()
            || request.step().is_some()
            || request.inputs.iter().any(|input| !device_of(input).is_cpu());
        if needs_more {
            return None;
        }
        Some((self.admission.try_admit()?, self.context.bindings().at_hand()?))
    }

    /// Starts a run with what [`admit_at_once`](Self::admit_at_once) gave.
    #[inline(always)]
    pub(super) fn launch_at_once(
        &self,
        control: &Arc<Control>,
        request: RunRequest,
        (permits, binding): (Permits, Arc<Binding>),
        may_join: bool,
    ) -> Result<Started, Failure> {
        let frame = binding.frame()?;
        let ticket = self.services().traffic().note_started(control, false)?;
        let (admitted, asked) = (Admitted { ticket, permits }, self.context.watcher().note_request());
        let granted = Granted { admitted, binding, frame, assignment: None, asked };
        Ok(self.start(control, request, granted, may_join, None))
    }

    /// Waits for admission and starts the run.
    pub(super) async fn launch(
        &self,
        control: &Arc<Control>,
        mut request: RunRequest,
        may_join: bool,
        audited: Option<&Audited>,
    ) -> Result<Started, Failure> {
        if request.step().is_some() {
            // Boxed, as every run's future would otherwise have room for it.
            Box::pin(self.take_turn(control, &mut request)).await?;
        }
        let is_accepted = request.is_accepted();
        let reservation = self.admit(&mut request, is_accepted).await?;
        if let Some(replicas) = &self.replicas {
            let answered = replicas.answer(self, control, request, reservation, is_accepted, audited);
            return answered.await.map(|()| Started { brief_time: None });
        }
        let Reservation { permits, waiting, asked } = reservation;
        let assignment = match &self.remote {
            Some(parts) => {
                Some(parts.clone().assign(self.context.bindings(), request.priority == Priority::High).await?)
            }
            None => request.assignment.take(),
        };
        let kept = request.session.as_mut().and_then(|session| session.binding.take());
        let binding = match assignment.as_ref().map(|assignment| assignment.binding.clone()).or(kept) {
            Some(binding) => binding,
            None => self.binding().await?,
        };
        if request.inputs.iter().any(|input| !device_of(input).is_cpu()) {
            Box::pin(self.fetch_inputs(binding.plan(), &mut request.inputs)).await?;
        }
        if let Some(timing) = request.timing.as_ref().filter(|_| self.forecast.has_window()) {
            self.context.begin_timed(timing)?;
        }
        let frame = binding.frame()?;
        let ticket = self.services().traffic().note_started(control, is_accepted || waiting.is_some())?;
        drop((waiting, request.session.as_mut().map(|session| (session.step.take(), session.accepted.take()))));
        let granted = Granted { admitted: Admitted { ticket, permits }, binding, frame, assignment, asked };
        Ok(self.start(control, request, granted, may_join, audited))
    }

    async fn admit(&self, request: &mut RunRequest, is_accepted: bool) -> Result<Reservation, Failure> {
        let held_locks = request.parent.as_ref().map(|parent| parent.lineage.held_locks());
        let wish = AdmissionRequest {
            priority: request.priority,
            queueing: if request.no_wait { Queueing::Never } else { Queueing::IfRoom },
            held_locks: held_locks.as_deref(),
            queues_as_inner: request.parent.as_ref().is_some_and(|parent| self.lets_queue(parent.nesting)),
            is_accepted,
            asked: self.context.watcher().note_request(),
        };
        let mut reservation = match request.reservation.take() {
            Some(reservation) => *reservation,
            None => {
                self.admission_for(request.session.as_ref().and_then(|it| it.binding.as_deref())).admit(wish).await?
            }
        };
        // Those in the window may need the worker of an op that is blocked.
        let may_wait = !request.no_wait && !request.parent.as_ref().is_some_and(|parent| parent.nesting.holds_worker);
        if let Some(window) = request.timing.as_ref().and_then(|timing| timing.window()).filter(|_| may_wait) {
            self.admission.pass_window(window, wish, &mut reservation).await?;
        }
        Ok(reservation)
    }

    #[inline(always)]
    fn start(
        &self,
        control: &Arc<Control>,
        request: RunRequest,
        granted: Granted,
        may_join: bool,
        audited: Option<&Audited>,
    ) -> Started {
        let Granted { admitted, binding, frame, assignment, asked } = granted;
        let given = assignment.as_ref().and_then(|assignment| assignment.params);
        let mut params = given.unwrap_or_else(|| self.next_run(&admitted.permits));
        params.is_checked |= self.services().config().sanity_check.watches(params.number);
        let calls = audited.map(|audited| {
            let far_state = assignment.as_ref().map(|assignment| assignment.far_state.clone()).unwrap_or_default();
            let (inputs, binding) = (request.inputs.clone(), binding.clone());
            let start = Start { inputs, binding, seed: params.seed, far_state, calls: Arc::default() };
            audited.get_or_init(|| start).calls.clone()
        });
        let started = Started::of(binding.loaded());
        let calls = calls.filter(|_| binding.plan().calls_users_code());
        let root = Root {
            binding,
            number: (!self.is_init).then_some(params.number),
            priority: request.priority,
            parent: request.parent,
            calls,
            timing: request.timing,
            callbacks: Mutex::new(request.callbacks),
            remote: assignment.map(|assignment| assignment.hooks),
            pages: request.session.and_then(|session| session.gpu_pages),
        };
        let (control, inputs, batch) = (control.clone(), request.inputs, request.batch);
        root.start(&self.context, Launch { control, admitted, frame, inputs, params, asked, batch, may_join });
        started
    }

    /// Gives a run that is no part of another its number and its seed.
    #[inline]
    fn next_run(&self, permits: &Permits) -> RunParams {
        let number = permits.run_number().unwrap_or_else(|| self.runs.fetch_add(1, Ordering::Relaxed));
        let seed = mix_seed(self.services().config().seed, if self.is_init { !number } else { number });
        RunParams { number, seed, is_traced: false, is_checked: false }
    }

    /// Copies from GPUs the inputs that the host reads, and from other hosts all inputs.
    async fn fetch_inputs(&self, plan: &Plan, inputs: &mut [Value]) -> Result<(), Failure> {
        for ((input, port), &is_read) in inputs.iter_mut().zip(&plan.inputs).zip(&plan.inputs_on_host) {
            let copy = match fetch_remote(input).await {
                Some(fetched) => fetched,
                None if is_read && !device_of(input).is_cpu() => {
                    let on_gpu = input.clone();
                    self.services().on_worker(move |_| on_host(&on_gpu)).await?
                }
                None => continue,
            };
            *input = copy.map_err(|failure| failure.within(format_args!("cannot read the input `{}`", port.name)))?;
        }
        Ok(())
    }
}
