//! A loaded net: how a caller's request is admitted and becomes a run.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringmail_devices::{Failure, HostName, Value};
use ringmail_graph::Plan;
use ringmail_ops::mix_seed;

use crate::admission::{Admission, Permit, Priority, Share};
use crate::binding::{Binding, Bindings};
use crate::caller::{Caller, Limits};
use crate::control::Control;
use crate::costs::OpCost;
use crate::cpu::{Gate, Tuner, Workers};
use crate::drive::block_on;
use crate::hook::Observer;
use crate::inside::is_in_op_of;
use crate::outermost::{Exits, Outermost};
use crate::remote::{Assignment, SplitNet};
use crate::run::{Role, Run};
use crate::runtime::{Runtime, Shared};
use crate::sanity::Checker;
use crate::stats::{Counters, Stats};
use crate::trace::Watcher;
use crate::traffic::Waiting;
use crate::workspace::{Entry, Named, Workspace, device_of, is_remote, on_host};

/// Gets an early output.
pub type Callback = Box<dyn FnOnce(&Value) + Send>;

/// How a plan is run.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// The most CPU ops of one run that may go at once.
    pub max_parallel_ops: Option<usize>,
    /// The most runs of this net in flight.
    pub max_runs: Option<usize>,
    /// Told of the start and stop of runs and ops.
    pub observers: Vec<Arc<dyn Observer>>,
    /// Whether this is an init net.
    pub is_init: bool,
    /// The workers that can each take the plan's one remote part.
    pub replicas: Vec<HostName>,
    /// What ops are known to take, as from [`LoadedNet::costs`]. Each counts as a first timing.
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
    /// Whether it stands for requests that are already accepted and counted.
    pub is_batch: bool,
    /// Whether the caller's thread is blocked anyway, and so may work on the run.
    pub caller_blocks: bool,
    /// On a worker, what makes it a part of a client's run.
    pub assignment: Option<Box<Assignment>>,
}

/// A successful run's results.
pub(crate) struct Finished {
    pub outputs: Vec<Value>,
    /// The published state, if the audit wants it.
    pub state: Vec<Arc<Entry>>,
}

/// Who asks for a run.
#[derive(Clone, Copy, PartialEq)]
enum Asker {
    Caller,
    Batcher,
    /// One of the engine's own ops.
    Op,
}

impl Asker {
    /// Whether the run is part of work that the engine has taken on, and so must finish even as it drains.
    fn is_accepted(self) -> bool {
        self != Asker::Caller
    }
}

/// What the audit needs to repeat a run.
struct Audited {
    inputs: Vec<Value>,
    /// Its binding and seed, once it has started.
    start: Option<(Arc<Binding>, u64)>,
    far_state: Arc<[Named]>,
}

/// What a run has been given by the time it can start.
struct Granted {
    admitted: Admitted,
    binding: Arc<Binding>,
    assignment: Option<Box<Assignment>>,
    /// When it was asked for, if it may be recorded.
    asked: Option<Duration>,
    own_workers: Option<Arc<Workers>>,
    is_nested: bool,
    may_join: bool,
}

/// What a run holds until it has drained.
pub(crate) struct Admitted {
    pub ticket: usize,
    _permits: [Option<Permit>; 3],
}

/// A plan with its workspace, ready to run.
pub struct LoadedNet {
    shared: Arc<Shared>,
    pub(crate) plan: Arc<Plan>,
    pub(crate) workspace: Arc<Workspace>,
    options: LoadOptions,
    watcher: Watcher,
    pub(crate) tuner: Arc<Tuner>,
    pub(crate) bindings: Arc<Bindings>,
    pub(crate) exits: Exits,
    split: Option<Arc<SplitNet>>,
    own_admission: Option<Arc<Admission>>,
    share: Share,
    counters: Counters,
    runs: AtomicU64,
    /// Last, so that the net's buffers are in the pools by then.
    _trim: TrimOnDrop,
}

/// Gives the memory of an unloaded net back to the system. The host's pool is left to any other nets.
struct TrimOnDrop(Arc<Shared>);

impl TrimOnDrop {
    fn new(shared: &Arc<Shared>) -> TrimOnDrop {
        shared.loaded_nets.fetch_add(1, Ordering::Relaxed);
        TrimOnDrop(shared.clone())
    }
}

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        if self.0.loaded_nets.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.memory.trim();
        }
        self.0.trim_gpus();
    }
}

impl LoadedNet {
    /// Binds a plan to the workspace it was planned for, and packs its weights.
    pub async fn new(
        runtime: &Runtime,
        plan: Plan,
        workspace: Arc<Workspace>,
        mut options: LoadOptions,
    ) -> Result<Arc<LoadedNet>, Failure> {
        let shared = runtime.shared().clone();
        runtime.check_gpus(&plan.gpus).await?;
        let plan = Arc::new(plan);
        let workers = options.max_parallel_ops.unwrap_or(usize::MAX).clamp(1, shared.config.workers);
        let (program, engine, known) = (plan.program.clone(), shared.clone(), std::mem::take(&mut options.costs));
        let net = Arc::new(LoadedNet {
            tuner: runtime.compute(move || Tuner::new(program, &engine.config, workers, &known)).await?,
            watcher: Watcher::new(&shared, &plan, &options)?,
            bindings: Bindings::new(shared.clone(), plan.clone(), workspace.clone()),
            exits: Exits::of(&plan),
            split: Box::pin(SplitNet::load(&shared, &plan, &workspace, &options)).await?,
            own_admission: options.max_runs.map(|limit| Admission::new(limit.max(1))),
            share: Share::default(),
            counters: Counters::default(),
            _trim: TrimOnDrop::new(&shared),
            shared,
            plan,
            workspace,
            options,
            runs: AtomicU64::new(0),
        });
        net.shared.driver.drive(net.bindings.current()).await?;
        Ok(net)
    }

    /// The plan.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The workspace.
    pub fn workspace(&self) -> &Arc<Workspace> {
        &self.workspace
    }

    /// How the net's runs have ended so far.
    pub fn stats(&self) -> Stats {
        self.counters.read()
    }

    /// What the ops that have been timed take. Those on a GPU are timed only in traced runs.
    pub fn costs(&self) -> Vec<OpCost> {
        self.tuner.costs.snapshot()
    }

    /// Runs the net, and gives a value for each of the plan's outputs. Dropping the future cancels the run.
    pub async fn run(self: &Arc<Self>, mut request: RunRequest) -> Result<Vec<Value>, Failure> {
        let shared = &*self.shared;
        // A caller with a deadline must not be inside an op when it passes.
        let may_join = request.caller_blocks && request.limits.deadline.is_none() && request.limits.cancel.is_none();
        let caller = Caller::new(
            &shared.clock,
            (!request.is_batch).then_some(&self.counters),
            std::mem::take(&mut request.limits),
        );
        let control = &caller.control;
        let mut audited = shared.config.audit.then(|| Audited {
            inputs: request.inputs.clone(),
            start: None,
            far_state: Arc::default(),
        });

        let mut is_launched = false;
        let answer = {
            let mut launch = pin!(self.launch(control, request, may_join, audited.as_mut()));
            let answer = poll_fn(|cx| {
                // A deadline also ends the wait for admission.
                if !is_launched && !control.is_stopped() {
                    match launch.as_mut().poll(cx) {
                        Poll::Ready(Ok(())) => {
                            is_launched = true;
                            self.linger(control);
                        }
                        Poll::Ready(Err(failure)) => return Poll::Ready(Err(failure)),
                        Poll::Pending => {}
                    }
                }
                control.poll_answer(cx)
            });
            shared.driver.drive(answer).await
        };
        caller.seen(&answer);
        if let Some(Audited { inputs, start: Some((binding, seed)), far_state }) = audited {
            let own = self.plan.state_reads.iter().map(|read| read.port.name.clone()).zip(binding.entries.clone());
            let state: Vec<_> = own.chain(far_state.iter().cloned()).collect();
            shared.audit.check(shared, &self.plan, inputs, &state, seed, &answer);
        }
        answer.map(|finished| finished.outputs)
    }

    /// Spins for the answer to a run that has just started, if it should come sooner than this thread could be woken.
    fn linger(&self, control: &Control) {
        const LONGEST_RUN: Duration = Duration::from_micros(20);
        const HAND_OVER: Duration = Duration::from_micros(8);
        let expected = self.tuner.expected();
        if expected <= LONGEST_RUN && self.plan.program.cpu_only && self.shared.traffic.counts().0 == 1 {
            let end = Instant::now() + expected + HAND_OVER;
            while !control.is_answered() && Instant::now() < end {
                std::hint::spin_loop();
            }
        }
    }

    /// As [`run`](Self::run), blocking this thread. A run that has nothing to wait for starts without a future.
    #[inline]
    pub fn run_blocking(self: &Arc<Self>, request: RunRequest) -> Result<Vec<Value>, Failure> {
        let Some((_permits, binding)) = self.admit_at_once(&request) else { return self.block_on_run(request) };
        let caller = Caller::new(&self.shared.clock, Some(&self.counters), Limits::default());
        let control = &caller.control;
        let answer = self.shared.traffic.note_started(control, false).and_then(|ticket| {
            let (admitted, asked) = (Admitted { ticket, _permits }, self.watcher.note_request());
            let granted = Granted {
                admitted,
                binding,
                assignment: None,
                asked,
                own_workers: None,
                is_nested: false,
                may_join: true,
            };
            self.start(control, request, granted, None);
            control.take_answer().unwrap_or_else(|| block_on(poll_fn(|cx| control.poll_answer(cx))))
        });
        caller.seen(&answer);
        answer.map(|finished| finished.outputs)
    }

    #[inline(never)]
    fn block_on_run(self: &Arc<Self>, request: RunRequest) -> Result<Vec<Value>, Failure> {
        block_on(self.run(request))
    }

    /// The places and the binding for an ordinary request, if all are at hand.
    #[inline]
    fn admit_at_once(&self, request: &RunRequest) -> Option<([Option<Permit>; 3], Arc<Binding>)> {
        let (shared, Limits { deadline, cancel }) = (&*self.shared, &request.limits);
        let needs_more = deadline.is_some()
            || cancel.is_some()
            || request.is_batch
            || shared.config.audit
            || shared.clock.is_virtual()
            || self.plan.writes_state()
            || self.split.is_some()
            || request.assignment.is_some()
            || is_in_op_of(shared)
            || request.inputs.iter().any(|input| !device_of(input).is_cpu());
        if needs_more {
            return None;
        }
        let own = match &self.own_admission {
            Some(own) => Some(own.try_enter()?),
            None => None,
        };
        Some(([None, own, Some(shared.admission.try_enter()?)], self.bindings.at_hand()?))
    }

    /// Waits for a request that is answered by a run of others', under its limits, and counts it as a run.
    pub async fn wait_as_run<T>(
        &self,
        limits: Limits,
        answer: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let (caller, mut answer) = (Caller::new(&self.shared.clock, Some(&self.counters), limits), pin!(answer));
        let limited = poll_fn(|cx| match caller.control.poll_answer(cx) {
            Poll::Ready(Err(failure)) => Poll::Ready(Err(failure)),
            _ => answer.as_mut().poll(cx),
        });
        let answer = self.shared.driver.drive(limited).await;
        caller.seen(&answer);
        answer
    }

    /// Takes the workspace's turn, then a place among the net's runs, then one among the engine's.
    ///
    /// In that order, runs that wait for their own net keep no other net out. A run that an op asked for takes only the
    /// turn: the op's own run may hold the last place. If it had to wait, it stays counted as queued by what is returned.
    async fn admit(
        &self,
        priority: Priority,
        queue_limit: usize,
        asker: Asker,
    ) -> Result<([Option<Permit>; 3], Option<Waiting>), Failure> {
        let is_nested = asker == Asker::Op;
        let lines = [
            self.plan.writes_state().then_some((&self.workspace.turn, Priority::Normal, None)),
            self.own_admission.as_ref().filter(|_| !is_nested).map(|own| (own, priority, None)),
            (!is_nested).then_some((&self.shared.admission, priority, Some(&self.share))),
        ];
        let (mut permits, mut waiting) = ([None, None, None], None);
        for (permit, line) in permits.iter_mut().zip(lines) {
            let Some((admission, priority, share)) = line else { continue };
            *permit = admission.try_enter();
            if permit.is_none() {
                if waiting.is_none() {
                    waiting = Some(Waiting::new(&self.shared, asker.is_accepted(), Some(queue_limit))?);
                }
                *permit = Some(admission.enter(priority, share).await?);
            }
        }
        Ok((permits, waiting))
    }

    /// Waits for admission and starts the run.
    async fn launch(
        self: &Arc<Self>,
        control: &Arc<Control>,
        mut request: RunRequest,
        may_join: bool,
        audited: Option<&mut Audited>,
    ) -> Result<(), Failure> {
        let shared = &self.shared;
        let asked = self.watcher.note_request();
        let is_nested = is_in_op_of(shared);
        let asker = match (is_nested, request.is_batch) {
            (true, _) => Asker::Op,
            (_, true) => Asker::Batcher,
            _ => Asker::Caller,
        };
        let own_workers = (is_nested && request.caller_blocks).then(|| Workers::stand_in(&shared.clock)).transpose()?;
        let queue_limit = if request.no_wait { 0 } else { shared.config.max_queued };
        let (permits, waiting) = self.admit(request.priority, queue_limit, asker).await?;
        if request.inputs.iter().any(|input| !device_of(input).is_cpu()) {
            Box::pin(self.fetch_inputs(&mut request.inputs)).await?;
        }
        let assignment = match &self.split {
            Some(split) => Some(Box::pin(split.assign(&self.bindings, request.priority == Priority::High)).await?),
            None => request.assignment.take(),
        };
        let binding = match &assignment {
            Some(assignment) => assignment.binding.clone(),
            None => self.bindings.current().await?,
        };
        let was_accepted = waiting.is_some() || asker.is_accepted();
        let admitted = Admitted { ticket: shared.traffic.note_started(control, was_accepted)?, _permits: permits };
        drop(waiting);
        self.start(
            control,
            request,
            Granted { admitted, binding, assignment, asked, own_workers, is_nested, may_join },
            audited,
        );
        Ok(())
    }

    #[inline(always)]
    fn start(
        self: &Arc<Self>,
        control: &Arc<Control>,
        request: RunRequest,
        granted: Granted,
        audited: Option<&mut Audited>,
    ) {
        let (shared, program) = (&self.shared, &self.plan.program);
        let Granted { admitted, binding, assignment, asked, own_workers, is_nested, may_join } = granted;
        let side = assignment.as_ref().map(|assignment| assignment.side.clone());
        let terms = assignment.as_ref().and_then(|assignment| assignment.terms);
        let frame = self.bindings.frame(&binding);
        // SAFETY: no run is using the frame.
        self.plan.inputs.iter().zip(request.inputs).for_each(|(port, value)| unsafe { frame.put(port.slot, value) });
        let number = terms.map_or_else(|| self.runs.fetch_add(1, Ordering::Relaxed), |terms| terms.number);
        let own_seed = || mix_seed(shared.config.seed, if self.options.is_init { !number } else { number });
        let (seed, id) = (terms.map_or_else(own_seed, |terms| terms.seed), shared.new_id());
        let is_checked = shared.config.sanity_check.watches(number) || terms.is_some_and(|terms| terms.is_checked);
        let checker = is_checked.then(|| Checker::new(program));
        let watch = match terms.is_some_and(|terms| terms.is_traced) {
            true => self.watcher.watch_for_client(id, number, control),
            false => self.watcher.watch(id, number, asked, control),
        };
        if let Some(audited) = audited {
            audited.start = Some((binding.clone(), seed));
            audited.far_state = assignment.map(|assignment| assignment.far_state).unwrap_or_default();
        }
        let pace = self.tuner.clone().begin_run();
        let run = Run {
            id,
            shared: shared.clone(),
            program: program.clone(),
            frame,
            control: control.clone(),
            seed,
            role: Role::Outermost(Outermost {
                net: self.clone(),
                binding,
                number: (!self.options.is_init).then_some(number),
                callbacks: Mutex::new(request.callbacks),
                side: side.clone(),
            }),
            gate: (self.tuner.workers < shared.config.workers).then(|| Gate::new(self.tuner.workers)),
            is_urgent: request.priority == Priority::High || is_nested || !program.cpu_only,
            own_workers,
            is_watched: pace.is_timed() || checker.is_some() || watch.as_ref().is_some_and(|watch| watch.sees_steps()),
            pace,
            watch,
            checker,
            unended: AtomicU32::new(program.endings + u32::from(side.is_some())),
            until_drained: Mutex::default(),
        };
        let joins_in = may_join && program.cpu_only && !self.plan.writes_state();
        let launch = if joins_in { Run::join_in } else { Run::submit };
        run.start(Some(admitted), |run| match side {
            Some(side) => run.begin_part(side, number, launch),
            None => launch(run),
        });
    }

    /// Copies from GPUs the inputs that the host reads, and from workers all inputs.
    async fn fetch_inputs(&self, inputs: &mut [Value]) -> Result<(), Failure> {
        for ((input, port), &is_read) in inputs.iter_mut().zip(&self.plan.inputs).zip(&self.plan.inputs_on_host) {
            if (is_read && !device_of(input).is_cpu()) || is_remote(input) {
                let on_gpu = input.clone();
                let copy = self.shared.on_worker(move |_| on_host(&on_gpu)).await?;
                *input =
                    copy.map_err(|failure| failure.within(format_args!("cannot read the input `{}`", port.name)))?;
            }
        }
        Ok(())
    }
}
