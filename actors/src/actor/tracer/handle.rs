//! An engine's side of its tracer: which runs are sampled, and the messages to the actor.
//!
//! No run waits for the actor. If `max_events` are already on their way to it, a run's times are dropped and counted.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use ringmail_devices::{Clock, Process};
use ringmail_ops::mix_seed;
use ringmail_trace::{Recording, RunRecord, Sampling, SamplingInternals};
use tokio::sync::{Notify, mpsc, oneshot};
use uuid::Uuid;

use super::aggregator::Aggregator;
use super::messages::{Budget, Losses, RecordedRun, TracerMessage, weight};
use crate::destinations::TracedNet;
use crate::executor::drive::{Driver, block_on};
use crate::executor::mailbox::{ActorSystem, Mailbox};
use crate::services::Services;

#[derive(Clone, Default)]
pub(crate) struct Switch {
    pub sampling: Option<Arc<Sampling>>,
    /// Whether the nets that ask for tracing themselves are stopped too.
    pub is_stopped: bool,
}

/// An engine's side of its tracer.
pub struct Tracer {
    is_sampling: AtomicBool,
    switch: Mutex<Switch>,
    mailbox: Mailbox<TracerMessage>,
    budget: Budget,
    /// The recorded runs that have not drained, by id.
    undrained: Mutex<BTreeSet<u64>>,
    run_drained: Notify,
    /// Once the actor has been closed, the runs that it had in memory.
    left_over: Mutex<Option<Recording>>,
    /// A recording of this engine, with no runs.
    blank: Recording,
    losses: Arc<Losses>,
    clock: Clock,
    driver: Driver,
    id_keys: (u64, u64),
    process: Process,
}

/// A subscriber's end.
pub struct Feed {
    receiver: mpsc::Receiver<Arc<RunRecord>>,
    driver: Driver,
}

impl Feed {
    /// Waits for the next run. Under virtual time, that moves the clock along.
    pub async fn next(&mut self) -> Option<Arc<RunRecord>> {
        self.driver.drive(self.receiver.recv()).await
    }
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Tracer {
    pub(crate) fn start_on(system: &ActorSystem, services: &Services) -> std::io::Result<Tracer> {
        let (config, clock) = (services.config(), services.clock());
        let sampling = config.tracing.sampling().map_err(std::io::Error::other)?.map(Arc::new);
        let unix_start = if clock.is_virtual() { Duration::ZERO } else { unix_time().saturating_sub(clock.now()) };
        let blank = Recording {
            workers: config.workers,
            virtual_time: clock.is_virtual(),
            simulated_gpus: config.gpus.len(),
            unix_start_us: unix_start.as_micros() as u64,
            ..Recording::default()
        };
        let (losses, max_events) = (Arc::<Losses>::default(), config.tracing.max_events());
        Ok(Tracer {
            is_sampling: AtomicBool::new(sampling.is_some()),
            switch: Mutex::new(Switch { sampling, is_stopped: false }),
            mailbox: system.start_unsimulated(Aggregator::new(blank.clone(), max_events, losses.clone())?)?,
            budget: Budget::new(max_events),
            undrained: Mutex::default(),
            run_drained: Notify::new(),
            left_over: Mutex::default(),
            blank,
            losses,
            clock: clock.clone(),
            driver: services.driver().clone(),
            process: services.process(),
            // Under virtual time even ids replay.
            id_keys: if clock.is_virtual() { (config.seed, !config.seed) } else { Uuid::new_v4().as_u64_pair() },
        })
    }

    /// Samples the runs of every net from now on.
    pub fn start(&self, sampling: Sampling) -> Result<(), String> {
        sampling.check().map(|()| self.set(Switch { sampling: Some(Arc::new(sampling)), is_stopped: false }))
    }

    /// Stops all recording, and writes the runs that are waiting for a file.
    pub fn stop(&self) {
        self.set(Switch { sampling: None, is_stopped: true });
        self.mailbox.send(TracerMessage::DumpAll);
    }

    fn set(&self, new: Switch) {
        let mut switch = self.switch.lock();
        self.is_sampling.store(new.sampling.is_some(), Relaxed);
        *switch = new;
    }

    /// Takes the runs that are kept in memory. It blocks until the actor has got to those that have drained.
    pub fn take(&self) -> Recording {
        // A forked child has no actor to ask.
        if self.process.is_parent() {
            return self.blank.clone();
        }
        match &mut *self.left_over.lock() {
            Some(left_over) => std::mem::replace(left_over, self.blank.clone()),
            None => self.ask_for_kept(),
        }
    }

    fn ask_for_kept(&self) -> Recording {
        let (reply, kept) = oneshot::channel();
        self.mailbox.send(TracerMessage::Take(reply));
        block_on(kept).unwrap_or_else(|_| self.blank.clone())
    }

    /// Waits for the recorded runs that have started to drain, and for the files that are due.
    pub async fn flush(&self) {
        if self.process.is_parent() {
            return;
        }
        let newest = self.undrained.lock().last().copied();
        loop {
            let run_drained = self.run_drained.notified();
            if self.undrained.lock().first().is_none_or(|&oldest| Some(oldest) > newest) {
                break;
            }
            self.driver.drive(run_drained).await;
        }
        self.driver.drive(self.files_written()).await;
    }

    async fn files_written(&self) {
        let (done, wait) = oneshot::channel();
        self.mailbox.send(TracerMessage::Flush(done));
        // The sender is only ever dropped.
        let _ = wait.await;
    }

    /// A channel that gets each recorded run from now on, and drops those it has no room for.
    pub fn subscribe(&self, capacity: usize) -> Feed {
        let (sender, receiver) = mpsc::channel(capacity.clamp(1, tokio::sync::Semaphore::MAX_PERMITS));
        self.mailbox.send(TracerMessage::Subscribe(sender));
        Feed { receiver, driver: self.driver.clone() }
    }

    /// How many events have been dropped so far.
    pub fn dropped_events(&self) -> u64 {
        self.losses.total.load(Relaxed)
    }

    /// Writes all that is left. Every run has drained.
    pub(crate) fn close(&self) {
        self.mailbox.send(TracerMessage::Close);
        self.left_over.lock().get_or_insert_with(|| self.ask_for_kept());
        block_on(self.files_written());
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    #[inline]
    pub(crate) fn is_sampling(&self) -> bool {
        self.is_sampling.load(Relaxed)
    }

    pub(crate) fn current(&self) -> Switch {
        self.switch.lock().clone()
    }

    pub(crate) fn since_epoch(&self) -> Duration {
        if self.clock.is_virtual() { self.clock.now() } else { unix_time() }
    }

    /// A random uuid that takes no system call.
    pub(crate) fn uuid_of(&self, run: u64) -> Uuid {
        let bits = u128::from(mix_seed(self.id_keys.0, run)) << 64 | u128::from(mix_seed(self.id_keys.1, run));
        uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid()
    }

    /// Notes that a recorded run has started, for [`flush`](Self::flush) to wait for.
    pub(crate) fn expect(&self, run: u64) {
        self.undrained.lock().insert(run);
    }

    /// Hands over the times of a run that was expected.
    pub(crate) fn deliver(&self, run: u64, recorded: RecordedRun) {
        match self.budget.charge(weight(recorded.run.times.count())) {
            Some(charge) => self.mailbox.send(TracerMessage::Run(Box::new(recorded), charge)),
            None => self.losses.add_run(&recorded),
        }
        self.undrained.lock().remove(&run);
        self.run_drained.notify_waiters();
    }

    /// Asks for a net's next file. If the actor has fallen behind, those runs wait for the file after.
    pub(crate) fn dump(&self, net: Arc<TracedNet>) {
        if let Some(charge) = self.budget.charge(weight(0)) {
            self.mailbox.send(TracerMessage::Dump(net, charge));
        }
    }

    /// Writes what is left of a net that has been dropped.
    pub(crate) fn forget(&self, net: u64) {
        self.mailbox.send(TracerMessage::Forget(net));
    }
}
