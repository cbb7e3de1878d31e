//! What the tracer's actor is sent, and the counts that it shares with its senders.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use ringmail_trace::{DrainedRun, FileStem, Recording, RunRecord, Sampling};
use tokio::sync::{mpsc, oneshot};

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

/// A loaded net, whichever plan it has.
pub(crate) struct TracedNet {
    id: u64,
    name: String,
    file_stem: OnceLock<FileStem>,
    /// The events that were dropped on the way to its next file.
    pub(super) lost_for_files: AtomicU64,
}

impl TracedNet {
    pub fn new(id: u64, name: String) -> Arc<TracedNet> {
        Arc::new(TracedNet { id, name, file_stem: OnceLock::new(), lost_for_files: AtomicU64::new(0) })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// How its files are named.
    pub fn file_stem(&self) -> &FileStem {
        self.file_stem.get_or_init(|| FileStem::next(&self.name))
    }
}

/// Where a recorded run goes.
#[derive(Clone, Default)]
pub(crate) struct Destinations {
    pub memory: bool,
    /// The nets whose next files get it, each with the sampling that names the folder. An inner run goes with its outer one.
    pub files: Vec<(Arc<TracedNet>, Arc<Sampling>)>,
}

impl Destinations {
    pub fn is_empty(&self) -> bool {
        !self.memory && self.files.is_empty()
    }

    pub fn add(&mut self, more: &Destinations) {
        self.memory |= more.memory;
        for files in &more.files {
            if self.files.iter().all(|(net, _)| net.id != files.0.id) {
                self.files.push(files.clone());
            }
        }
    }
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
