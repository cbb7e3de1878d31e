//! Chooses the replica on which a run will end soonest.
//!
//! Each replica is given only as many runs as keep it busy, and the others wait here in one line. So a slow one takes
//! fewer however wrong its timings are, and a lost one takes few down with it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::{ErrorKind, Failure};
use tokio::sync::Notify;

use super::pace::{Began, Pace};
use crate::admission::semaphore::Semaphore;
use crate::admission::traffic::Waiting;
use crate::control::priority::Priority;
use crate::executor::select::first_of;
use crate::services::Services;

/// If no run ends for this long, those in flight may be waiting for something outside, and more are let through.
const PATIENCE: Duration = Duration::from_secs(1);
/// A replica that has failed a run is avoided for this long, and twice as long for each further failure in a row.
const FIRST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(10);
/// Times within this factor count as equal, and the replica with the fewest runs is then chosen.
const AS_SOON: f64 = 1.1;

/// Says why a replica's device or host can take no run, if so.
pub(super) type Probe = Box<dyn Fn() -> Option<String> + Send + Sync>;

/// How one replica is doing.
#[derive(Clone, Debug)]
pub struct ReplicaState {
    /// Why it can take no run, if so.
    pub why_down: Option<String>,
    /// Its runs that have not drained.
    pub in_flight: usize,
    /// The runs that it has answered.
    pub succeeded: u64,
    /// The runs that it has failed through a fault of its own.
    pub faults: u64,
}

/// Which replicas are chosen first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Fit,
    Resting,
    Down,
}

/// A failure of a replica's own, with no success since.
struct Trouble {
    failure: Failure,
    rest: Duration,
    until: Duration,
}

#[derive(Default)]
struct Record {
    pace: Pace,
    trouble: Option<Trouble>,
    faults: u64,
}

struct State {
    records: Vec<Record>,
    waiting: usize,
}

pub(super) struct Balance {
    services: Arc<Services>,
    probes: Vec<Probe>,
    most_each: usize,
    state: Mutex<State>,
    /// Whoever has its one permit is next.
    line: Arc<Semaphore>,
    run_ended: Notify,
}

/// Counts a run towards a replica's load for as long as it lasts.
pub(super) struct Slot {
    balance: Arc<Balance>,
    pub replica: usize,
    began: Began,
}

struct InLine<'a>(&'a Balance);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.state.lock().waiting -= 1;
    }
}

impl Balance {
    pub fn new(services: Arc<Services>, probes: Vec<Probe>, most_each: usize) -> Arc<Balance> {
        let state = Mutex::new(State { records: probes.iter().map(|_| Record::default()).collect(), waiting: 0 });
        Arc::new(Balance { services, probes, most_each, state, line: Semaphore::new(1), run_ended: Notify::new() })
    }

    pub fn states(&self) -> Vec<ReplicaState> {
        let describe = |(record, probe): (&Record, &Probe)| {
            // Only a run can tell that a GPU of another host is lost, or is back.
            let loss = record.trouble.as_ref().filter(|trouble| trouble.failure.kind == ErrorKind::DeviceLost);
            let loss = loss.filter(|it| it.failure.device.is_some_and(|device| device.gpu_index().is_some()));
            ReplicaState {
                why_down: probe().or_else(|| Some(loss?.failure.message.clone())),
                in_flight: record.pace.in_flight,
                succeeded: record.pace.successes,
                faults: record.faults,
            }
        };
        self.state.lock().records.iter().zip(&self.probes).map(describe).collect()
    }

    fn standing(&self, state: &State, replica: usize, now: Duration) -> Standing {
        match &state.records[replica].trouble {
            _ if self.probes[replica]().is_some() => Standing::Down,
            Some(trouble) if now < trouble.until => Standing::Resting,
            _ => Standing::Fit,
        }
    }

    /// The best standing among the replicas that are `wanted`, and those that have it.
    fn candidates(&self, state: &State, now: Duration, wanted: impl Fn(usize) -> bool) -> (Standing, Vec<usize>) {
        let all = (0..self.probes.len()).filter(|&replica| wanted(replica));
        let all: Vec<_> = all.map(|replica| (self.standing(state, replica, now), replica)).collect();
        let best = all.iter().map(|&(standing, _)| standing).min().unwrap_or(Standing::Down);
        (best, all.into_iter().filter(|&(standing, _)| standing == best).map(|(_, replica)| replica).collect())
    }

    fn slot(self: &Arc<Self>, state: &mut State, replica: usize, now: Duration) -> Slot {
        state.records.iter_mut().for_each(|record| record.pace.passes += 1);
        Slot { balance: self.clone(), replica, began: state.records[replica].pace.begin(now) }
    }

    /// A slot on this replica, however busy it is.
    pub fn on(self: &Arc<Self>, replica: usize) -> Slot {
        self.slot(&mut self.state.lock(), replica, self.services.clock().now())
    }

    /// A slot on the best of the replicas that are `wanted`, however busy it is.
    pub fn at_once(self: &Arc<Self>, wanted: impl Fn(usize) -> bool) -> Option<Slot> {
        let (mut state, now) = (self.state.lock(), self.services.clock().now());
        let (replica, _) = state.soonest(self.candidates(&state, now, wanted).1.into_iter(), now)?;
        Some(self.slot(&mut state, replica, now))
    }

    /// The replica for a new session. `sessions` tells how many each has, unless it can have none.
    pub fn for_session(&self, sessions: impl Fn(usize) -> Option<usize>) -> Option<usize> {
        let sessions: Vec<_> = (0..self.probes.len()).map(sessions).collect();
        let (state, now) = (self.state.lock(), self.services.clock().now());
        let (_, mut candidates) = self.candidates(&state, now, |replica| sessions[replica].is_some());
        // A plain run can find out whether a replica has recovered, as it can move and a session cannot.
        let is_sound = |replica: &usize| state.records[*replica].trouble.is_none();
        if candidates.iter().any(is_sound) {
            candidates.retain(is_sound);
        }
        let load = |&replica: &usize| {
            let time = state.records[replica].pace.alone().unwrap_or(state.quickest());
            time * (sessions[replica].unwrap_or(0) + 1) as f64
        };
        candidates.into_iter().min_by(|one, other| load(one).total_cmp(&load(other)))
    }

    /// A slot for the next run, unless it had better wait.
    fn offer(self: &Arc<Self>, state: &mut State) -> Option<Slot> {
        let now = self.services.clock().now();
        let (standing, candidates) = self.candidates(state, now, |_| true);
        let has_room = |&replica: &usize| {
            let Record { pace, trouble, .. } = &state.records[replica];
            let room = if trouble.is_some() { 1 } else { pace.room().min(self.most_each) };
            pace.in_flight < room || standing != Standing::Fit || self.probes.len() == 1
        };
        let (replica, time) = state.soonest(candidates.iter().copied().filter(has_room), now)?;
        // A slow replica is worth using only if it ends this run before the full ones would end the last in line.
        let full = || candidates.iter().copied().filter(|replica| !has_room(replica));
        let rate: f64 = full().map(|replica| state.records[replica].pace.rate()).sum();
        let elsewhere = state.soonest(full(), now).filter(|_| rate > 0.0);
        let is_worth_it = elsewhere.is_none_or(|(_, first)| time <= first + state.waiting as f64 / rate);
        is_worth_it.then(|| self.slot(state, replica, now))
    }

    /// Waits, as one of the queued, until a replica should have the run.
    pub async fn wait(self: &Arc<Self>, priority: Priority) -> Result<Slot, Failure> {
        let _in_line = {
            let mut state = self.state.lock();
            if let Some(slot) = (state.waiting == 0).then(|| self.offer(&mut state)).flatten() {
                return Ok(slot);
            }
            state.waiting += 1;
            InLine(self)
        };
        let _queued = Waiting::new(self.services.traffic(), true, Some(usize::MAX))?;
        let _turn = self.line.enter(priority, None).await?;
        loop {
            let run_ended = self.run_ended.notified();
            let offered = self.offer(&mut self.state.lock());
            if let Some(slot) = offered {
                return Ok(slot);
            }
            if first_of(run_ended, self.services.timer(PATIENCE)).await.is_none() {
                Waiting::new(self.services.traffic(), true, None)?;
                self.state.lock().records.iter_mut().for_each(|record| record.pace.double_room());
            }
        }
    }
}

impl State {
    /// The least time that a run takes on any replica. Until one is timed, any positive number compares as well.
    fn quickest(&self) -> f64 {
        self.records.iter().filter_map(|record| record.pace.alone()).reduce(f64::min).unwrap_or(3600.0)
    }

    fn soonest(&self, replicas: impl Iterator<Item = usize>, now: Duration) -> Option<(usize, f64)> {
        let quickest = self.quickest();
        let pace = |replica: usize| &self.records[replica].pace;
        let times: Vec<_> = replicas.map(|replica| (replica, pace(replica).expected(now, quickest))).collect();
        let least = times.iter().map(|&(_, time)| time).reduce(f64::min)?;
        let as_soon = times.into_iter().filter(|&(_, time)| time <= least * AS_SOON);
        as_soon.min_by(|one, other| pace(one.0).in_flight.cmp(&pace(other.0).in_flight).then(one.1.total_cmp(&other.1)))
    }
}

impl Slot {
    pub fn note_success(&self) {
        let record = &mut self.balance.state.lock().records[self.replica];
        record.pace.time(self.began, self.balance.services.clock().now());
        record.trouble = None;
    }

    /// Notes a failure that is the replica's own, and not the request's.
    pub fn note_fault(&self, failure: &Failure) {
        let (record, now) = (&mut self.balance.state.lock().records[self.replica], self.balance.services.clock().now());
        record.faults += 1;
        let rest = match &record.trouble {
            // Runs that were in flight together fail together.
            Some(trouble) if now < trouble.until => trouble.rest,
            Some(trouble) => LONGEST_REST.min(trouble.rest * 2),
            None => FIRST_REST,
        };
        record.trouble =
            Some(Trouble { failure: Failure { source: None, ..failure.clone() }, rest, until: now + rest });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.balance.state.lock();
        let are_others_waiting = state.waiting > 0;
        state.records[self.replica].pace.end(self.balance.services.clock().now(), are_others_waiting);
        drop(state);
        if are_others_waiting {
            self.balance.run_ended.notify_waiters();
        }
    }
}
