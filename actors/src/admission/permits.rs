//! The permits that a request waits for, before it can start.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ringmail_devices::{ErrorKind, Failure};

use super::semaphore::{Permit, Semaphore, Share};
use super::traffic::{Traffic, Waiting};
use super::write_lock::WriteLock;
use crate::config::Config;
use crate::control::priority::Priority;
use crate::executor::select::either;
use crate::nesting::lineage::LockId;

/// How many runs are in flight unless the user says.
const DEFAULT_MAX_RUNS: usize = 1024;
const SPARE_PERMITS: usize = 64;

/// Whether a request that cannot be admitted at once may wait.
#[derive(Clone, Copy, PartialEq)]
pub enum Queueing {
    /// It is refused.
    Never,
    /// Unless a limit on the queue is reached.
    IfRoom,
    /// Whatever the limits.
    Always,
}

/// The limits that all of an engine's nets share.
pub(crate) struct EngineAdmission {
    runs: Arc<Semaphore>,
    traffic: Arc<Traffic>,
    max_queued: usize,
    is_limit_default: bool,
    nets: AtomicUsize,
}

impl EngineAdmission {
    pub fn new(config: &Config, traffic: Arc<Traffic>) -> Arc<EngineAdmission> {
        Arc::new(EngineAdmission {
            runs: Semaphore::new(config.max_runs.unwrap_or(DEFAULT_MAX_RUNS)),
            traffic,
            max_queued: config.max_queued,
            is_limit_default: config.max_runs.is_none(),
            nets: AtomicUsize::new(0),
        })
    }

    pub fn add_net(&self) {
        self.nets.fetch_add(1, Relaxed);
    }

    /// Returns whether it was the last.
    pub fn remove_net(&self) -> bool {
        self.nets.fetch_sub(1, Relaxed) == 1
    }

    /// Turns away those who wait, now and later.
    pub fn close(&self) {
        self.runs.close();
    }
}

/// A net's own limits, and its standing in the engine's queue.
pub(crate) struct NetAdmission {
    engine: Arc<EngineAdmission>,
    /// Its workspace's, if it writes state.
    write_lock: Option<Arc<WriteLock>>,
    runs: Option<Arc<Semaphore>>,
    /// As many places again, for runs that ops have asked for. Those who hold one wait for no other.
    inner_runs: Option<Arc<Semaphore>>,
    /// With its size.
    queue: Option<(Arc<Semaphore>, usize)>,
    /// Unless the user has set the engine's limit, each of several nets has permits beyond it, so that no flood of another,
    /// and no hung device, keeps it out.
    spare: Option<Arc<Semaphore>>,
    share: Share,
}

/// What a run holds until it has drained.
#[derive(Default)]
pub(crate) struct Permits {
    write_lock: Option<Permit>,
    among_own: Option<Permit>,
    among_all: Option<Permit>,
    in_window: Option<Permit>,
    attempt: Option<Box<Attempt>>,
}

/// What a run on a replica has in place of permits of its own.
pub(crate) struct Attempt {
    /// The number of the request, among those of all the replicas.
    pub number: u64,
    /// Its share in the request's permits, and its slot on the replica.
    pub _held: Box<dyn Send + Sync>,
}

impl Permits {
    pub fn of_attempt(attempt: Attempt) -> Permits {
        Permits { attempt: Some(Box::new(attempt)), ..Permits::default() }
    }

    /// The run's number, if that is settled already.
    #[inline]
    pub fn run_number(&self) -> Option<u64> {
        self.attempt.as_ref().map(|attempt| attempt.number)
    }
}

/// The permits that a request has been given, before it starts.
pub struct Reservation {
    pub(crate) permits: Permits,
    /// If it had to wait, this keeps it counted as queued.
    pub(crate) waiting: Option<Waiting>,
    /// When it was asked for, if it may be recorded.
    pub(crate) asked: Option<Duration>,
}

/// What a request says about its admission.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionRequest<'a> {
    pub priority: Priority,
    pub queueing: Queueing,
    /// If an op has asked for it, the write locks that stay taken until it is answered.
    pub held_locks: Option<&'a [LockId]>,
    /// Whether an op has asked for it, and it can wait behind the other such runs of its net with no risk of a deadlock.
    pub queues_as_inner: bool,
    /// Whether it is part of work that the engine has taken on, and so must finish even as the engine drains.
    pub is_accepted: bool,
    pub asked: Option<Duration>,
}

/// A request's share of the queues' limits, from when it first has to wait.
type Queued = Option<(Waiting, Option<Permit>)>;

impl NetAdmission {
    pub fn new(
        engine: Arc<EngineAdmission>,
        write_lock: Option<Arc<WriteLock>>,
        max_runs: Option<usize>,
        max_queued: Option<usize>,
    ) -> NetAdmission {
        NetAdmission {
            write_lock,
            runs: max_runs.map(|limit| Semaphore::new(limit.max(1))),
            inner_runs: max_runs.map(|limit| Semaphore::new(limit.max(1))),
            queue: max_queued.map(|limit| (Semaphore::new(limit), limit)),
            spare: engine.is_limit_default.then(|| Semaphore::new(SPARE_PERMITS)),
            share: Share::default(),
            engine,
        }
    }

    /// Another with the same queue, and a limit of its own on the runs in flight.
    pub fn with_own_limit(&self, max_runs: usize) -> NetAdmission {
        NetAdmission { queue: self.queue.clone(), ..NetAdmission::new(self.engine.clone(), None, Some(max_runs), None) }
    }

    /// The permits of a run, if they are free.
    #[inline(always)]
    pub fn try_admit(&self) -> Option<Permits> {
        let write_lock = match &self.write_lock {
            Some(lock) => Some(lock.try_take()?),
            None => None,
        };
        let among_own = match &self.runs {
            Some(own) => Some(own.try_enter()?),
            None => None,
        };
        Some(Permits { write_lock, among_own, among_all: Some(self.engine.runs.try_enter()?), ..Permits::default() })
    }

    /// Takes the workspace's lock, then a permit among the net's runs, then one among the engine's.
    ///
    /// In that order, runs that wait for their own net keep no other net out. A run that an op asked for takes neither
    /// permit, as the op's own run may hold the last. For the same reason, nor does one that an op waits behind.
    pub async fn admit(&self, request: AdmissionRequest<'_>) -> Result<Reservation, Failure> {
        let (mut permits, mut queued) = (Permits::default(), None);
        if let Some(lock) = &self.write_lock {
            permits.write_lock = lock.try_take();
            if permits.write_lock.is_none() {
                self.queue(request, &mut queued)?;
                permits.write_lock = Some(lock.take(request.held_locks).await?);
            }
        }
        if request.held_locks.is_none() {
            let is_in_the_way = async {
                match &self.write_lock {
                    Some(lock) => lock.wanted_by_op().await,
                    None => std::future::pending().await,
                }
                Ok(())
            };
            either(self.take_permits(request, &mut permits, &mut queued), is_in_the_way).await?;
        } else if let Some(own) = &self.inner_runs
            && request.queues_as_inner
            && request.queueing != Queueing::Never
        {
            // It is not counted as queued. Its outer run is in flight, and takes it along if that ends.
            permits.among_own = own.try_enter();
            if permits.among_own.is_none() {
                permits.among_own = Some(own.enter(request.priority, None).await?);
            }
        }
        Ok(Reservation { permits, waiting: queued.map(|(waiting, _)| waiting), asked: request.asked })
    }

    /// Waits, as one of the queued, for a session's turn. The request then stays accepted for as long as the `Waiting` lasts.
    pub async fn wait_in_line(&self, line: &Arc<Semaphore>, queueing: Queueing) -> Result<(Permit, Waiting), Failure> {
        let (priority, mut queued) = (Priority::Normal, None);
        self.queue(
            AdmissionRequest {
                priority,
                queueing,
                held_locks: None,
                queues_as_inner: false,
                is_accepted: false,
                asked: None,
            },
            &mut queued,
        )?;
        Ok((line.enter(priority, None).await?, Waiting::new(&self.engine.traffic, true, None)?))
    }

    /// Waits for room in a forecast's window. A request that has got this far is not refused for the queue's length.
    pub async fn pass_window(
        &self,
        window: &Arc<Semaphore>,
        request: AdmissionRequest<'_>,
        reservation: &mut Reservation,
    ) -> Result<(), Failure> {
        reservation.permits.in_window = window.try_enter();
        if reservation.permits.in_window.is_none() {
            if reservation.waiting.is_none() {
                reservation.waiting = Some(Waiting::new(&self.engine.traffic, request.is_accepted, Some(usize::MAX))?);
            }
            reservation.permits.in_window = Some(window.enter(request.priority, None).await?);
        }
        Ok(())
    }

    async fn take_permits(
        &self,
        request: AdmissionRequest<'_>,
        permits: &mut Permits,
        queued: &mut Queued,
    ) -> Result<(), Failure> {
        if let Some(own) = &self.runs {
            permits.among_own = own.try_enter();
            if permits.among_own.is_none() {
                self.queue(request, queued)?;
                permits.among_own = Some(own.enter(request.priority, None).await?);
            }
        }
        let spare = self.spare.as_ref().filter(|_| self.engine.nets.load(Relaxed) > 1);
        permits.among_all = self.engine.runs.try_enter().or_else(|| spare?.try_enter());
        if permits.among_all.is_none() {
            self.queue(request, queued)?;
            let ordinary = self.engine.runs.enter(request.priority, Some(&self.share));
            permits.among_all = Some(match spare {
                Some(spare) => either(ordinary, spare.enter(request.priority, None)).await?,
                None => ordinary.await?,
            });
        }
        Ok(())
    }

    /// Counts a request as queued, unless it already is, or refuses it.
    fn queue(&self, request: AdmissionRequest<'_>, queued: &mut Queued) -> Result<(), Failure> {
        if queued.is_none() {
            let (limit, own) = match request.queueing {
                Queueing::Never => (0, None),
                Queueing::IfRoom => (self.engine.max_queued, self.enter_own_queue()?),
                Queueing::Always => (usize::MAX, None),
            };
            *queued = Some((Waiting::new(&self.engine.traffic, request.is_accepted, Some(limit))?, own));
        }
        Ok(())
    }

    fn enter_own_queue(&self) -> Result<Option<Permit>, Failure> {
        let Some((queue, limit)) = &self.queue else { return Ok(None) };
        let is_full =
            || Failure::new(ErrorKind::Overloaded, format!("overloaded, with {limit} runs of this net queued"));
        queue.try_enter().map(Some).ok_or_else(is_full)
    }
}
