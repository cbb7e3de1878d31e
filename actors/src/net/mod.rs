//! A loaded net, and how its callers wait for their runs.

mod inner;
mod launch;
pub(crate) mod replicas;
pub(crate) mod request;
mod turn;

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use launch::{Audited, Start, Started};
use replicas::Replicas;
use request::{LoadOptions, RunRequest};
use ringmail_devices::{ErrorKind, Failure, Value};
use ringmail_graph::Plan;

use crate::actor::gpu::GpuMessage;
use crate::admission::forecast::{Forecast, RunTiming};
use crate::admission::permits::{AdmissionRequest, NetAdmission, Queueing, Reservation};
use crate::control::caller::{Caller, Due, Limits, Reply};
use crate::control::decision::{Control, Finished};
use crate::control::priority::Priority;
use crate::control::stats::{Counters, Stats};
use crate::engine::audit::{Audit, Repeat};
use crate::engine::runtime::Runtime;
use crate::executor::background::Spawned;
use crate::executor::drive::block_on;
use crate::executor::select::either;
use crate::nesting::current::{current_parent, is_in_any_op, is_in_op_of};
use crate::nesting::parent::BatchKey;
use crate::remote::{PartsToLoad, RemoteParts, deploy};
use crate::run::context::NetContext;
use crate::run::watcher::Watcher;
use crate::schedule::costs::OpCost;
use crate::schedule::tuner::Tuner;
use crate::services::Services;
use crate::state::binding::Binding;
use crate::state::bindings::Bindings;
use crate::state::change::writes;
use crate::state::loaded_plan::PlanSettings;
use crate::state::workspace::{Draft, Workspace};

/// A net with its workspace, ready to run.
pub struct LoadedNet {
    remote: Option<Arc<dyn RemoteParts>>,
    /// If it has any, its runs are made on them, and its context is that of one of them.
    replicas: Option<Box<Replicas>>,
    admission: NetAdmission,
    forecast: Arc<Forecast>,
    /// It is there if each run is to be compared with the sequential interpreter.
    audit: Option<Arc<Audit>>,
    is_init: bool,
    /// Whether its runs call none of the user's code on this host's CPU and use no other host, and so cannot wait for other runs.
    is_leaf: bool,
    counters: Counters,
    runs: AtomicU64,
    /// Last, as dropping it gives the net's memory back.
    context: Arc<NetContext>,
}

impl LoadedNet {
    /// Binds a plan to the workspace it was planned for, and packs its weights.
    pub async fn new(
        runtime: &Runtime,
        plan: Arc<Plan>,
        workspace: Arc<Workspace>,
        options: LoadOptions,
    ) -> Result<Arc<LoadedNet>, Failure> {
        let net = LoadedNet::prepare(runtime, plan, workspace.clone(), &workspace, options).await?;
        net.join_workspace().await.map(|()| net)
    }

    /// As [`new`](Self::new), for a workspace that is yet to adopt `draft`, and will then be as `preview` is.
    ///
    /// It adopts that last, so that a load which fails has changed nothing.
    pub async fn with_draft(
        runtime: &Runtime,
        plan: Arc<Plan>,
        workspace: Arc<Workspace>,
        (draft, preview): (Draft, Arc<Workspace>),
        options: LoadOptions,
    ) -> Result<Arc<LoadedNet>, Failure> {
        let net = LoadedNet::prepare(runtime, plan, workspace, &preview, options).await?;
        let bindings = net.context.bindings();
        let binding = net.services().driver().drive(bindings.binding_for(&preview)).await?;
        drop(preview);
        bindings.start_from(binding);
        net.workspace().adopt(draft).await?;
        // This can fail only for a shutdown, or a swap since the preview. The net's runs then say so.
        let _ = net.join_workspace().await;
        Ok(net)
    }

    async fn join_workspace(&self) -> Result<(), Failure> {
        self.workspace().add_reader(self.context.bindings());
        let remembering = self.workspace().remember_first_values(writes(self.first_plan()));
        remembering.await?;
        self.services().driver().drive(self.context.bindings().bind_at_load()).await
    }

    /// `weights` is the workspace, or a preview of it.
    async fn prepare(
        runtime: &Runtime,
        plan: Arc<Plan>,
        workspace: Arc<Workspace>,
        weights: &Workspace,
        options: LoadOptions,
    ) -> Result<Arc<LoadedNet>, Failure> {
        let LoadOptions { max_parallel_ops, max_runs, max_queued, observers, is_init, replica, costs, .. } = options;
        let max_runs = max_runs.into_iter().chain(options.max_runs_per_replica).min();
        let (services, actors, engine) = (runtime.services(), runtime.actors(), runtime.admission());
        match runtime.check_gpus(&plan.gpus).await {
            // The other replicas take its runs.
            Err(failure) if failure.kind == ErrorKind::DeviceLost && replica.is_some() => {}
            checked => checked?,
        }
        let workers = max_parallel_ops.unwrap_or(usize::MAX).clamp(1, services.config().workers);
        let settings = PlanSettings { workers, costs, replica: replica.unwrap_or(0) };
        let bindings =
            Bindings::new(services.clone(), actors.clone(), plan.clone(), settings, workspace.clone()).await?;
        runtime.janitor().look_after(&bindings);
        let watcher = Watcher::new(services, actors.tracer().clone(), &plan.program.net, &observers, is_init)?;

        let mut remote = None;
        if !plan.workers.is_empty() {
            let none = || Failure::new(ErrorKind::NoDevice, "the net needs other hosts, but this engine knows none");
            let net = PartsToLoad { plan: &plan, workspace: &workspace, is_init, max_parallel_ops };
            let parts = runtime.remote_hosts().ok_or_else(none)?.split(net)?;
            // Replicas are deployed together, as some may be down.
            if replica.is_none() {
                services.driver().drive(deploy(&*parts, weights)).await?;
            }
            let weak = Arc::downgrade(&parts);
            bindings.on_outdated(move || weak.upgrade().iter().for_each(|parts| parts.forget_snapshot()));
            remote = Some(parts);
        }

        let op_threads = options.max_op_threads.unwrap_or(usize::MAX).max(1);
        let context = NetContext::new(services.clone(), actors.clone(), engine.clone(), bindings, watcher, op_threads);
        for (gpu, _) in plan.gpus.iter().filter(|_| !is_init) {
            actors.gpu(*gpu).send(GpuMessage::Expect(context.flow(Priority::Normal).clone()));
        }
        let write_lock = plan.writes_state().then(|| workspace.write_lock().clone());
        Ok(Arc::new(LoadedNet {
            remote,
            replicas: None,
            admission: NetAdmission::new(engine.clone(), write_lock, max_runs, max_queued),
            forecast: Forecast::new(!plan.program.cpu_only || !plan.workers.is_empty()),
            audit: services.config().audit.then(|| runtime.audit().clone()),
            is_init,
            is_leaf: observers.is_empty() && plan.links.is_none() && !plan.calls_users_code(),
            counters: Counters::default(),
            runs: AtomicU64::new(0),
            context,
        }))
    }

    #[inline(always)]
    fn services(&self) -> &Arc<Services> {
        self.context.services()
    }

    /// The plan of its latest binding.
    pub fn plan(&self) -> Arc<Plan> {
        self.context.bindings().latest().plan().clone()
    }

    /// The plan that it was loaded with, which takes no lock. Every later plan has the same inputs, outputs and state.
    #[inline]
    pub fn first_plan(&self) -> &Arc<Plan> {
        self.context.bindings().first_plan()
    }

    /// The workspace.
    pub fn workspace(&self) -> &Arc<Workspace> {
        self.context.workspace()
    }

    /// The binding for the workspace as it is now. With replicas, it is that of the one which is best for a new session.
    pub async fn binding(&self) -> Result<Arc<Binding>, Failure> {
        match &self.replicas {
            // Boxed, as every run's future would otherwise have room for it.
            Some(replicas) => Box::pin(replicas.binding_for_session()).await,
            None => self.context.bindings().current().await,
        }
    }

    #[cfg(test)]
    pub(crate) fn bindings(&self) -> &Bindings {
        self.context.bindings()
    }

    pub(crate) fn tuner(&self) -> Arc<Tuner> {
        self.context.bindings().latest().tuner().clone()
    }

    /// Computes something on a worker, in the time of the net's runs.
    pub async fn compute<T: Send + 'static>(
        &self,
        priority: Priority,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        self.services().on_worker_for(self.context.flow(priority), |_| work()).await
    }

    /// How the net's runs have ended so far.
    pub fn stats(&self) -> Stats {
        self.counters.read()
    }

    /// What the ops that have been timed take. Those on a GPU are timed only in traced runs.
    pub fn costs(&self) -> Vec<OpCost> {
        self.tuner().costs().snapshot()
    }

    /// Admits a batch before its members are settled, so that it goes on filling while it is queued.
    ///
    /// `key` is that of its members, if ops have asked for them, and `binding` that of its sessions.
    pub async fn reserve(
        &self,
        priority: Priority,
        queueing: Queueing,
        key: Option<&BatchKey>,
        binding: Option<&Binding>,
    ) -> Result<Box<Reservation>, Failure> {
        let (held_locks, asked) = (key.map(|key| &key.held_locks[..]), self.context.watcher().note_request());
        let queues_as_inner = key.is_some_and(|key| self.lets_queue(key.nesting));
        let request = AdmissionRequest { priority, queueing, held_locks, queues_as_inner, is_accepted: true, asked };
        self.admission_for(binding).admit(request).await.map(Box::new)
    }

    /// Runs the net, and gives a value for each of the plan's outputs. Dropping the future cancels the run.
    pub async fn run(self: &Arc<Self>, mut request: RunRequest) -> Result<Vec<Value>, Failure> {
        let services = self.services();
        services.process().check()?;
        // Another engine's worker gets a stand-in only while it waits. Inside one of our ops, it may block unseen.
        let is_foreign = is_in_any_op() && !is_in_op_of(services.id());
        // A caller with a deadline must not be inside an op when it passes.
        let has_limits = request.limits.deadline.is_some() || request.limits.cancel.is_some();
        let may_join = request.caller_blocks && !is_foreign && !has_limits;
        let (caller, due) = self.receive(&mut request);
        if request.timing.is_none() && due.is_some() {
            request.timing = Some(self.timing(&request.inputs, due));
        }
        let audited = self.audit.is_some().then(Arc::<Audited>::default);
        let control = &caller.control;
        // Boxed, as every run's future would otherwise have room for it.
        let mut blocked = self
            .set_going(control, request, may_join, audited.clone())
            .map(|request| Box::pin(self.answer_blocked(control, request, may_join, audited.as_deref())));
        let answer = poll_fn(move |cx| match &mut blocked {
            Some(blocked) => blocked.as_mut().poll(cx),
            None => control.poll_answer(cx),
        });
        let answer = services.driver().drive(answer).await;
        caller.seen(&answer);
        if let Some((audit, audited)) = self.audit.as_ref().zip(audited)
            && let Some(Start { inputs, binding, seed, far_state, calls }) = audited.get()
        {
            let state: Vec<_> = binding.named_entries().chain(far_state.iter().cloned()).collect();
            let registry = &services.config().registry;
            audit.check(&Repeat { registry, plan: binding.plan(), state: &state, seed: *seed, calls }, inputs, &answer);
        }
        answer.map(|finished| finished.outputs)
    }

    /// Sets a request's limits going, and notes the op that it comes from. It gives its deadline, or an outer run's.
    fn receive(&self, request: &mut RunRequest) -> (Caller<'_>, Option<Due>) {
        let (clock, counters) = (self.services().clock(), request.reservation.is_none().then_some(&self.counters));
        request.parent = current_parent(self.services().id(), request.caller_blocks).or(request.parent.take());
        let limits = std::mem::take(&mut request.limits);
        match &mut request.parent {
            Some(parent) => self.receive_inner(parent, counters, limits),
            None => {
                let due = limits.due(clock);
                (Caller::new(clock, counters, limits), due)
            }
        }
    }

    /// What times a run with these inputs.
    pub fn timing(&self, inputs: &[Value], due: Option<Due>) -> Arc<RunTiming> {
        self.forecast.timing(inputs, due)
    }

    /// Starts a run, or a future that waits for its admission. It hands the request back if a blocked caller has to wait.
    #[inline]
    fn set_going(
        self: &Arc<Self>,
        control: &Arc<Control>,
        request: RunRequest,
        may_join: bool,
        audited: Option<Arc<Audited>>,
    ) -> Option<RunRequest> {
        if control.is_stopped() {
            return None;
        }
        match self.admit_at_once(&request) {
            Some(at_hand) => match self.launch_at_once(control, request, at_hand, may_join) {
                Ok(started) => self.linger(control, started),
                Err(failure) => control.fail(failure),
            },
            None if request.caller_blocks => return Some(request),
            None => self.launch_in_background(control, request, audited),
        }
        None
    }

    fn launch_in_background(
        self: &Arc<Self>,
        control: &Arc<Control>,
        request: RunRequest,
        audited: Option<Arc<Audited>>,
    ) {
        let (net, own, reply) = (self.clone(), control.clone(), Reply::new(control));
        let launch = async move {
            match net.launch(&own, request, false, audited.as_deref()).await {
                Ok(_) => reply.hand_to_run(),
                Err(failure) => reply.send(Err(failure)),
            }
        };
        if !self.go_on_in_background(control, launch) {
            self.linger(control, Started::of(&self.context.bindings().latest()));
        }
    }

    /// Polls `work` now, and if it has to wait, in the background until the run fails. Returns whether it has to.
    fn go_on_in_background(&self, control: &Control, work: impl Future<Output = ()> + Send + 'static) -> bool {
        let waiting = self.services().background().start(work).map(|waiting| Arc::downgrade(&waiting));
        waiting.map(|waiting| control.on_stop(move || waiting.upgrade().into_iter().for_each(Spawned::abort))).is_some()
    }

    /// A caller whose thread is blocked cannot leave its future unpolled, so it waits for admission itself.
    async fn answer_blocked(
        self: &Arc<Self>,
        control: &Arc<Control>,
        request: RunRequest,
        may_join: bool,
        audited: Option<&Audited>,
    ) -> Result<Finished, Failure> {
        if self.services().clock().is_virtual() && is_in_op_of(self.services().id()) {
            return Err(Failure::new(
                ErrorKind::Op,
                "an op cannot wait for a run under virtual time; use `finish_later`",
            ));
        }
        let answer = || poll_fn(|cx| control.poll_answer(cx));
        let launched = async {
            let started = self.launch(control, request, may_join, audited).await?;
            self.linger(control, started);
            answer().await
        };
        // A deadline also ends the wait for admission.
        either(answer(), launched).await
    }

    /// Spins for the answer to a run that has just started, if it is brief and the engine's only one.
    fn linger(&self, control: &Control, Started { brief_time }: Started) {
        const HAND_OVER: Duration = Duration::from_micros(8);
        if let Some(expected) = brief_time.filter(|_| self.services().traffic().counts().0 == 1) {
            let end = Instant::now() + expected + HAND_OVER;
            control.spin_for_answer(|| Instant::now() >= end);
        }
    }

    /// As [`run`](Self::run), blocking this thread. A run that has nothing to wait for starts without a future.
    pub fn run_blocking(self: &Arc<Self>, request: RunRequest) -> Result<Vec<Value>, Failure> {
        let (services, Limits { deadline, cancel }) = (self.services(), &request.limits);
        let needs_future = deadline.is_some()
            || cancel.is_some()
            || services.clock().is_virtual()
            || services.process().is_parent()
            || is_in_any_op();
        let at_hand = if needs_future { None } else { self.admit_at_once(&request) };
        let Some(at_hand) = at_hand else { return self.block_on_run(request) };
        let caller = Caller::new(self.services().clock(), Some(&self.counters), Limits::default());
        let control = &caller.control;
        let answer = match self.launch_at_once(control, request, at_hand, true) {
            Ok(started) => control.take_answer().unwrap_or_else(|| self.wait_for_answer(control, started)),
            Err(failure) => Err(failure),
        };
        caller.seen(&answer);
        answer.map(|finished| finished.outputs)
    }

    #[inline(never)]
    fn wait_for_answer(&self, control: &Control, started: Started) -> Result<Finished, Failure> {
        self.linger(control, started);
        block_on(poll_fn(|cx| control.poll_answer(cx)))
    }

    #[inline(never)]
    fn block_on_run(self: &Arc<Self>, request: RunRequest) -> Result<Vec<Value>, Failure> {
        block_on(self.run(request))
    }

    /// Waits for a request that a run of others' answers, under its limits, and counts it as a run.
    ///
    /// `hand_over` is given the request, its deadline and the means to answer it, once it is the turn of any session.
    pub async fn wait_as_run(
        self: &Arc<Self>,
        mut request: RunRequest,
        hand_over: impl FnOnce(RunRequest, Option<Due>, Reply) + Send + 'static,
    ) -> Result<Vec<Value>, Failure> {
        self.services().process().check()?;
        let (caller, due) = self.receive(&mut request);
        if !caller.control.is_stopped() {
            let reply = Reply::new(&caller.control);
            if request.step().is_none() {
                hand_over(request, due, reply);
            } else {
                let (net, control) = (self.clone(), caller.control.clone());
                self.go_on_in_background(&caller.control, async move {
                    match net.take_turn(&control, &mut request).await {
                        Ok(()) => hand_over(request, due, reply),
                        Err(failure) => reply.send(Err(failure)),
                    }
                });
            }
        }
        let answer = self.services().driver().drive(poll_fn(|cx| caller.control.poll_answer(cx))).await;
        caller.seen(&answer);
        answer.map(|finished| finished.outputs)
    }
}
