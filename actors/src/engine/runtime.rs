//! A running engine. `shutdown.rs` stops it.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_cuda::CudaSettings;
use ringmail_devices::sim::MemoryUse;
use ringmail_devices::{Clock, Device, ErrorKind, Failure, HostName, Process};
use ringmail_trace::TraceSettings;

use super::audit::Audit;
use super::janitor::Janitor;
use crate::actor::addresses::Actors;
use crate::actor::cpu::CpuActor;
use crate::actor::gpu::fleet::Fleet;
use crate::actor::history::History;
use crate::actor::tracer::handle::Tracer;
use crate::admission::permits::EngineAdmission;
use crate::admission::traffic::{Phase, Waiting};
use crate::config::Config;
use crate::executor::background::Background;
use crate::executor::mailbox::ActorSystem;
use crate::executor::reactor::Reactor;
use crate::nesting::current::{detached_parent, holds_worker_of, is_in_op_of};
use crate::nesting::parent::Parent;
use crate::remote::RemoteHosts;
use crate::services::Services;
use crate::state::gpus::Gpus;
use crate::state::workspace::Workspace;

fn cannot_start(error: std::io::Error) -> Failure {
    Failure::new(ErrorKind::Settings, format!("cannot start the engine: {error}"))
}

/// What an engine owns, and stops in order.
pub(super) struct Parts {
    pub services: Arc<Services>,
    pub actors: Arc<Actors>,
    pub admission: Arc<EngineAdmission>,
    pub audit: Arc<Audit>,
    pub remote: OnceLock<Box<dyn RemoteHosts>>,
    pub system: ActorSystem,
    /// The thread of ops that finish later.
    pub reactor: Mutex<Option<Reactor>>,
    pub janitor: Janitor,
    /// A simulated host shares the virtual clock of its client, and must leave it running.
    pub owns_clock: bool,
    pub has_handles: AtomicBool,
    /// Whether a drain has given up waiting for the engine to stop.
    pub is_overdue: AtomicBool,
}

/// A running engine. Dropping it shuts it down.
pub struct Runtime(pub(super) Arc<Parts>);

impl Runtime {
    /// Starts the threads and actors.
    pub fn new(config: Config) -> Result<Runtime, Failure> {
        Fleet::check_cards(&config)?;
        Clock::new(config.virtual_time).and_then(|clock| Runtime::start(config, clock, true)).map_err(cannot_start)
    }

    /// Starts the engine of a simulated host, which is like this one and has its time.
    pub fn simulated_host(&self, host: HostName, seed: u64) -> Result<Runtime, Failure> {
        let (own, clock) = (self.config(), self.services().clock());
        let config = Config {
            seed,
            faults: own.faults.iter().filter_map(|fault| fault.as_seen_on(host.as_str())).collect(),
            cuda: CudaSettings { cards: Some(Vec::new()), ..own.cuda.clone() },
            tracing: TraceSettings::default(),
            audit: false,
            ..own.clone()
        };
        clock.fork().and_then(|fork| Runtime::start(config, fork, !clock.is_virtual())).map_err(cannot_start)
    }

    /// Every thread that runs will need starts here, so that no later shortage can stop the engine.
    fn start(config: Config, clock: Clock, owns_clock: bool) -> std::io::Result<Runtime> {
        let (system, is_real) = (ActorSystem::new(&clock)?, !clock.is_virtual());
        let reactor = is_real.then(|| Reactor::start("ringmail-futures")).transpose()?;
        let cpu = CpuActor::new(&config, &clock)?;
        let services = Services::new(config, clock, Background::new(&system)?, cpu.workers().chore_queue());
        let op_futures = reactor.as_ref().map(|reactor| reactor.handle().clone());
        Ok(Runtime(Arc::new(Parts {
            actors: Actors::start(&services, &system, cpu, op_futures)?,
            admission: EngineAdmission::new(services.config(), services.traffic().clone()),
            audit: Arc::default(),
            remote: OnceLock::new(),
            janitor: if is_real { Janitor::start(Arc::downgrade(&services))? } else { Janitor::default() },
            services,
            system,
            reactor: Mutex::new(reactor),
            owns_clock,
            has_handles: true.into(),
            is_overdue: false.into(),
        })))
    }

    /// Its clock, memory and means of computing. They do not keep it running.
    #[inline]
    pub fn services(&self) -> &Arc<Services> {
        &self.0.services
    }

    pub(crate) fn actors(&self) -> &Arc<Actors> {
        &self.0.actors
    }

    pub(crate) fn admission(&self) -> &Arc<EngineAdmission> {
        &self.0.admission
    }

    pub(crate) fn audit(&self) -> &Arc<Audit> {
        &self.0.audit
    }

    pub(crate) fn janitor(&self) -> &Janitor {
        &self.0.janitor
    }

    /// What the engine was made from.
    pub fn config(&self) -> &Config {
        self.services().config()
    }

    /// Gives the engine its way to other hosts. Only the first call counts.
    pub fn set_remote_hosts(&self, hosts: impl RemoteHosts) {
        self.0.remote.get_or_init(|| Box::new(hosts));
    }

    /// Its way to other hosts, if it has been given one.
    pub fn remote_hosts(&self) -> Option<&dyn RemoteHosts> {
        self.0.remote.get().map(|hosts| &**hosts)
    }

    /// An empty workspace for its nets.
    pub fn new_workspace(&self) -> Arc<Workspace> {
        Workspace::new(self.services().clone(), Arc::<Actors>::downgrade(self.actors()))
    }

    /// Whether a workspace was made by this engine.
    pub fn owns(&self, workspace: &Workspace) -> bool {
        workspace.engine() == self.services().id()
    }

    /// The tracer.
    pub fn tracer(&self) -> &Tracer {
        self.actors().tracer()
    }

    /// The GPUs. The first call looks for real ones, unless they are simulated.
    pub fn fleet(&self) -> &Fleet {
        self.0.fleet()
    }

    /// Gives the GPUs' unused memory back to the system.
    pub fn trim_gpus(&self) {
        self.actors().trim();
    }

    /// Refuses a plan that needs a GPU which the engine lacks or has lost.
    pub async fn check_gpus(&self, needed: &[(Device, String)]) -> Result<(), Failure> {
        if needed.is_empty() {
            return Ok(());
        }
        if self.actors().started_fleet().is_none() {
            let parts = self.0.clone();
            self.compute(move || _ = parts.fleet()).await?;
        }
        self.fleet().check(needed)
    }

    /// How much memory each simulated GPU has in use.
    pub fn gpu_memory(&self) -> &[Arc<MemoryUse>] {
        &self.fleet().memory
    }

    /// The time on the engine's clock.
    pub fn now(&self) -> Duration {
        self.services().clock().now()
    }

    /// Waits on the engine's clock, or until shutdown.
    pub async fn sleep(&self, duration: Duration) {
        if self.process().is_parent() {
            return;
        }
        self.services().driver().drive(self.services().timer(duration)).await;
    }

    /// Computes something on a worker, so that the caller's runtime is not held up.
    pub async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Failure> {
        self.services().on_worker(|_| work()).await
    }

    /// Polls a future in the background. It must be quick.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.services().spawn(future);
    }

    /// Accepts a request that will become part of a run later.
    pub fn accept(&self, is_nested: bool) -> Result<Waiting, Failure> {
        Waiting::new(self.services().traffic(), is_nested, None)
    }

    /// The process that built the engine.
    #[inline]
    pub fn process(&self) -> Process {
        self.services().process()
    }

    /// Waits until the engine refuses new requests.
    pub async fn closing(&self) {
        self.services().traffic().reached(Phase::Draining).await;
    }

    /// Waits until it has also given up on the requests that it had accepted.
    pub async fn closed(&self) {
        self.services().traffic().reached(Phase::Closed).await;
    }

    /// Whether this thread is inside one of the engine's ops, or the future of one.
    #[inline]
    pub fn is_in_op(&self) -> bool {
        is_in_op_of(self.services().id())
    }

    /// What a run's future needs if the op that this thread is in hands it to another task.
    #[inline]
    pub fn parent_of_future(&self) -> Option<Box<Parent>> {
        detached_parent(self.services().id())
    }

    /// Whether this thread is inside one of the engine's ops, and so has a worker.
    pub fn holds_worker(&self) -> bool {
        holds_worker_of(self.services().id())
    }

    /// The numbers of runs in flight and queued.
    pub fn traffic(&self) -> (usize, usize) {
        self.services().traffic().counts()
    }

    /// Waits until no run is in flight. A failed run is, until its queued work has drained.
    pub async fn drained(&self) {
        self.services().drained().await;
    }

    /// The work done so far in simulation, a line each, if the history is on.
    pub fn history(&self) -> String {
        self.actors().history().map(History::text).unwrap_or_default()
    }

    /// What the audit has found wrong so far.
    pub fn audit_findings(&self) -> Vec<String> {
        self.audit().findings()
    }
}

impl Parts {
    fn fleet(&self) -> &Fleet {
        self.actors.fleet(&self.services, &self.system)
    }
}
