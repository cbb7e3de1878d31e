//! The tracer's actor: it turns the times of runs into records, keeps the latest, and says which files are to be written.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringmail_trace::{Recording, RunRecord, SamplingInternals};
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;

use super::messages::{Losses, RecordedRun, TracerMessage, events_in, weight};
use super::writer::{TraceFile, Writer};
use crate::destinations::TracedNet;
use crate::executor::mailbox::Behavior;

/// The latest runs.
#[derive(Default)]
struct Ring {
    runs: VecDeque<Arc<RunRecord>>,
    weight: usize,
    dropped_events: u64,
}

impl Ring {
    /// The newest run stays, however large it is.
    fn push(&mut self, run: Arc<RunRecord>, limit: usize, losses: &Losses) {
        // A batch's member is the size of two spans.
        let weight = |run: &RunRecord| weight(run.spans.capacity() + 2 * run.members().len());
        self.weight += weight(&run);
        while self.weight > limit
            && let Some(oldest) = self.runs.pop_front()
        {
            self.weight -= weight(&oldest);
            self.dropped_events += events_in(&oldest);
            losses.total.fetch_add(events_in(&oldest), Relaxed);
        }
        self.runs.push_back(run);
    }

    fn take(&mut self, blank: &Recording, also_dropped: u64) -> Recording {
        let Ring { runs, dropped_events, .. } = std::mem::take(self);
        Recording { runs: runs.into(), dropped_events: dropped_events + also_dropped, ..blank.clone() }
    }
}

/// One net's files.
struct Series {
    net: Arc<TracedNet>,
    folder: PathBuf,
    dumps: u64,
    waiting: Ring,
}

impl Series {
    /// The file of the runs that are waiting, if any are.
    fn file(&mut self, suffix: String, blank: &Recording) -> Option<TraceFile> {
        let recording = (!self.waiting.runs.is_empty()).then(|| self.waiting.take(blank, 0))?;
        Some(TraceFile { net: self.net.clone(), folder: self.folder.clone(), suffix, recording })
    }

    /// The next file. It takes its number even if it has no runs, and so is not written.
    fn dump(&mut self, blank: &Recording) -> Option<TraceFile> {
        self.dumps += 1;
        self.file((self.dumps - 1).to_string(), blank)
    }

    /// The next file, ahead of its time, if any runs are waiting.
    fn dump_early(&mut self, blank: &Recording) -> Option<TraceFile> {
        if self.waiting.runs.is_empty() { None } else { self.dump(blank) }
    }
}

fn series_of<'a>(all: &'a mut BTreeMap<u64, Series>, net: &Arc<TracedNet>) -> &'a mut Series {
    let new = || Series { net: net.clone(), folder: PathBuf::new(), dumps: 0, waiting: Ring::default() };
    all.entry(net.id()).or_insert_with(new)
}

pub(super) struct Aggregator {
    /// A recording of this engine, with no runs.
    blank: Recording,
    max_events: usize,
    losses: Arc<Losses>,
    kept: Ring,
    /// By the id of the net.
    series: BTreeMap<u64, Series>,
    /// It is `None` once the engine has closed.
    subscribers: Option<Vec<mpsc::Sender<Arc<RunRecord>>>>,
    writer: Writer,
}

impl Behavior for Aggregator {
    type Message = TracerMessage;

    fn handle(&mut self, message: TracerMessage) {
        match message {
            TracerMessage::Run(recorded, _charge) => self.add_run(*recorded),
            TracerMessage::Dump(net, _charge) => {
                if let Some(file) = series_of(&mut self.series, &net).dump(&self.blank) {
                    self.writer.write(file);
                }
            }
            TracerMessage::Forget(net) => {
                if let Some(series) = self.series.remove(&net) {
                    self.finish(series);
                }
            }
            TracerMessage::DumpAll => {
                for file in self.series.values_mut().filter_map(|series| series.dump_early(&self.blank)) {
                    self.writer.write_surely(file);
                }
            }
            TracerMessage::Subscribe(subscriber) => {
                if let Some(subscribers) = &mut self.subscribers {
                    subscribers.push(subscriber);
                }
            }
            TracerMessage::Take(reply) => {
                drop(reply.send(self.kept.take(&self.blank, self.losses.for_memory.swap(0, Relaxed))));
            }
            TracerMessage::Flush(done) => self.writer.flush(done),
            TracerMessage::Close => {
                self.subscribers = None;
                for series in std::mem::take(&mut self.series).into_values() {
                    self.finish(series);
                }
            }
        }
    }
}

impl Aggregator {
    pub fn new(blank: Recording, max_events: usize, losses: Arc<Losses>) -> std::io::Result<Aggregator> {
        let writer = Writer::start(blank.virtual_time, max_events, losses.clone())?;
        let (kept, series) = Default::default();
        Ok(Aggregator { blank, max_events, losses, kept, series, subscribers: Some(Vec::new()), writer })
    }

    fn add_run(&mut self, RecordedRun { destinations, run }: RecordedRun) {
        let run = Arc::new(run.into_record());
        for (net, folder) in destinations.files.iter().filter_map(|(net, sampling)| Some((net, sampling.folder()?))) {
            let series = series_of(&mut self.series, net);
            if series.folder != folder {
                if let Some(file) = series.dump_early(&self.blank) {
                    self.writer.write_surely(file);
                }
                series.folder = folder.into();
            }
            series.waiting.push(run.clone(), self.max_events, &self.losses);
        }
        if let Some(subscribers) = &mut self.subscribers {
            subscribers.retain(|subscriber| {
                let sent = subscriber.try_send(run.clone());
                if let Err(TrySendError::Full(_)) = sent {
                    self.losses.total.fetch_add(events_in(&run), Relaxed);
                }
                !matches!(sent, Err(TrySendError::Closed(_)))
            });
        }
        if destinations.memory {
            self.kept.push(run, self.max_events, &self.losses);
        }
    }

    fn finish(&mut self, mut series: Series) {
        if let Some(file) = series.file("final_batch".into(), &self.blank) {
            self.writer.write_surely(file);
        }
    }
}
