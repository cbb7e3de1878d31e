//! What every part of an engine may use: its clock, its memory, and the means to get work done elsewhere.
//!
//! Nothing here leads to a run, a net or an actor.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ringmail_devices::pool::Flow;
use ringmail_devices::{BufferPool, Clock, Failure, Process, StandardFloats, Timer, contain};
use ringmail_ops::{Host, SerialHost};
use tokio::sync::oneshot;

use crate::admission::traffic::Traffic;
use crate::admission::write_lock::LockWaits;
use crate::config::Config;
use crate::control::decision::Control;
use crate::control::shut_down;
use crate::executor::background::{AbortOnDrop, Background};
use crate::executor::drive::Driver;
use crate::executor::inline::poll_inline;
use crate::nesting::current::holds_any_worker;
use crate::nesting::lineage::EngineId;

/// Work for a CPU worker that is no part of a run, such as planning or packing weights. It must not panic.
pub(crate) type Chore = Box<dyn FnOnce(&dyn Host) + Send>;

/// The CPU's threads, to those who only have chores for them.
pub(crate) trait ChoreQueue: Send + Sync {
    /// Queues a chore in the time of `flow`. Its host has the memory and clock of `services`, and stops with `control`.
    fn push(&self, flow: &Arc<Flow>, services: Arc<Services>, control: Arc<Control>, chore: Chore);
}

struct CancelOnDrop<'a>(&'a Clock, Timer);

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        self.0.cancel(self.1);
    }
}

/// The basic services of one engine.
pub struct Services {
    id: EngineId,
    config: Config,
    clock: Clock,
    driver: Driver,
    memory: BufferPool,
    process: Process,
    background: Arc<Background>,
    /// Under virtual time there is none, and chores are done on the spot.
    chores: Option<Box<dyn ChoreQueue>>,
    chore_flow: Arc<Flow>,
    traffic: Arc<Traffic>,
    lock_waits: Arc<LockWaits>,
    next_id: AtomicU64,
}

impl Services {
    pub(crate) fn new(
        config: Config,
        clock: Clock,
        background: Arc<Background>,
        chores: Option<Box<dyn ChoreQueue>>,
    ) -> Arc<Services> {
        Arc::new(Services {
            id: EngineId::unique(),
            driver: Driver::new(clock.clone()),
            memory: BufferPool::with_tensor_limit(config.kept_bytes, config.limits.tensor()).held_in_reserve(),
            process: Process::current(),
            background,
            chores,
            chore_flow: Flow::new(false),
            traffic: Arc::default(),
            lock_waits: Arc::default(),
            next_id: AtomicU64::new(1),
            clock,
            config,
        })
    }

    #[inline]
    pub(crate) fn id(&self) -> EngineId {
        self.id
    }

    /// What the engine was made from.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The engine's clock.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// What a wait must go through, so that virtual time moves and a blocked op gets a stand-in.
    #[inline]
    pub fn driver(&self) -> &Driver {
        &self.driver
    }

    /// The host's memory for tensors.
    #[inline]
    pub fn memory(&self) -> &BufferPool {
        &self.memory
    }

    /// The process that built the engine.
    #[inline]
    pub fn process(&self) -> Process {
        self.process
    }

    #[inline]
    pub(crate) fn background(&self) -> &Arc<Background> {
        &self.background
    }

    #[inline]
    pub(crate) fn traffic(&self) -> &Arc<Traffic> {
        &self.traffic
    }

    pub(crate) fn lock_waits(&self) -> &Arc<LockWaits> {
        &self.lock_waits
    }

    /// The claim on the workers of loads, swaps and the like.
    pub(crate) fn chore_flow(&self) -> &Arc<Flow> {
        &self.chore_flow
    }

    /// A number above zero that no other call gives.
    #[inline]
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Ends after `duration`, or when the clock stops. It does not move a virtual clock.
    pub(crate) async fn timer(&self, duration: Duration) {
        let (due, wait) = oneshot::channel::<()>();
        let _timer = CancelOnDrop(&self.clock, self.clock.after(duration, move || drop(due)));
        // The sender is only ever dropped.
        let _ = wait.await;
    }

    /// Waits until no run or chore is in flight.
    pub(crate) async fn drained(&self) {
        self.driver.drive(poll_fn(|cx| self.traffic.poll_idle(cx))).await;
    }

    /// Polls a future in the background. It must be quick.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.background.spawn(future);
    }

    /// As [`spawn`](Self::spawn), but in real time it is polled now, and then on each thread that wakes it.
    pub fn spawn_inline(&self, future: impl Future<Output = ()> + Send + 'static) {
        if self.clock.is_virtual() { self.spawn(future) } else { poll_inline(future) }
    }

    /// Awaits a future that goes on whether or not this one is polled, and is dropped with it.
    pub(crate) async fn detached<T: Send + 'static>(
        &self,
        future: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Result<T, Failure> {
        let (done, outcome) = oneshot::channel();
        let _spawned = AbortOnDrop(self.background.start(async move { drop(done.send(future.await)) }));
        self.driver.drive(outcome).await.unwrap_or_else(|_| Err(shut_down()))
    }

    /// Computes something on a worker, so that the caller's runtime is not held up. Virtual time does not pass.
    pub async fn on_worker<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&dyn Host) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        self.on_worker_for(&self.chore_flow, work).await
    }

    /// As [`on_worker`](Self::on_worker), in the time of `flow`.
    pub(crate) async fn on_worker_for<T: Send + 'static>(
        self: &Arc<Self>,
        flow: &Arc<Flow>,
        work: impl FnOnce(&dyn Host) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        self.process.check()?;
        // An op that waited for a worker might be waiting for its own, or for one that waits for it.
        let Some(chores) = self.chores.as_ref().filter(|_| !holds_any_worker()) else {
            let _floats = StandardFloats::enter();
            return Ok(work(&SerialHost::new(self.memory.clone(), 0, Duration::ZERO)));
        };
        let control = Arc::new(Control::default());
        let (ticket, traffic, own) = (self.traffic.note_chore(&control)?, self.traffic.clone(), control.clone());
        let (done, result) = oneshot::channel();
        let chore = move |host: &dyn Host| {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(host)));
            // From here on, shutdown has nothing to interrupt.
            own.commit();
            // If the caller has gone away, users' values are dropped here.
            contain(|| drop(done.send(outcome)));
            traffic.note_chore_done(ticket);
        };
        chores.push(flow, self.clone(), control, Box::new(chore));
        result.await.map_err(|_| shut_down())?.map_err(|panic| std::panic::resume_unwind(panic))
    }
}
