//! What the tracer's actor is sent, and the counts that it shares with its senders.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ringmail_trace::{DrainedRun, Recording, RunRecord};
use tokio::sync::{mpsc, oneshot};

use crate::destinations::{Destinations, TracedNet};

pub(super) enum TracerMessage {
    /// It has taken this much of the mailbox's budget.
    Run(Box<RecordedRun>, Charge),
    /// A net's next file is due.
    Dump(Arc<TracedNet>, Charge),
    /// The net with this id has been dropped.
    Forget(u64),
    DumpAll,
    Subscribe(mpsc::Sender<Arc<RunRecord>>),
    /// Asks for the runs that are kept in memory.
    Take(oneshot::Sender<Recording>),
    /// Is dropped once the files that earlier messages made due have been written.
    Flush(oneshot::Sender<()>),
    /// No more runs will come.
    Close,
}

pub(crate) struct RecordedRun {
    pub destinations: Destinations,
    pub run: DrainedRun,
}

/// What has been dropped.
#[derive(Default)]
pub(super) struct Losses {
    pub total: AtomicU64,
    /// Since the last `take`, on the way to memory.
    pub for_memory: AtomicU64,
}

impl Losses {
    /// Counts a run that never reached the actor.
    pub fn add_run(&self, recorded: &RecordedRun) {
        let events = recorded.run.times.count() as u64 + 1;
        self.total.fetch_add(events, Relaxed);
        if recorded.destinations.memory {
            self.for_memory.fetch_add(events, Relaxed);
        }
        for (net, _) in &recorded.destinations.files {
            net.lost_for_files.fetch_add(events, Relaxed);
        }
    }
}

pub(super) fn events_in(run: &RunRecord) -> u64 {
    run.spans.len() as u64 + 1
}

/// What a run with this many steps counts as against `max_events`. Its own record is the size of several spans.
pub(super) fn weight(steps: usize) -> usize {
    steps + 8
}

/// Bounds what waits in a queue, which itself takes any amount.
pub(super) struct Budget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

/// A share of a [`Budget`], until it is dropped.
pub(super) struct Charge(Arc<AtomicUsize>, usize);

impl Budget {
    pub fn new(limit: usize) -> Budget {
        Budget { limit, used: Arc::default() }
    }

    /// Anything fits while the budget is not used up, however large it is.
    pub fn charge(&self, weight: usize) -> Option<Charge> {
        self.used.fetch_update(Relaxed, Relaxed, |used| (used < self.limit).then(|| used + weight)).ok()?;
        Some(Charge(self.used.clone(), weight))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
