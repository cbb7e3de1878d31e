//! Writes trace files on a thread of its own, so that the tracer's handler never waits for a disk.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use ringmail_devices::contain;
use ringmail_devices::pool::join_unless_current;
use ringmail_trace::Recording;
use tokio::sync::oneshot;

use super::messages::{Budget, Charge, Losses, events_in, weight};
use crate::destinations::TracedNet;

/// One file of a net.
pub(super) struct TraceFile {
    pub net: Arc<TracedNet>,
    pub folder: PathBuf,
    pub suffix: String,
    pub recording: Recording,
}

impl TraceFile {
    /// Counts its events as dropped, for the net's next file to say.
    fn count_as_lost(&self, losses: &Losses) {
        let events = self.recording.runs.iter().map(|run| events_in(run)).sum();
        losses.total.fetch_add(events, Relaxed);
        self.net.lost_for_files.fetch_add(self.recording.dropped_events + events, Relaxed);
    }
}

enum Job {
    Write(TraceFile, Option<Charge>),
    Flush(oneshot::Sender<()>),
}

struct Disk {
    losses: Arc<Losses>,
    warned_of: HashSet<PathBuf>,
}

impl Disk {
    fn take(&mut self, job: Job) {
        match job {
            Job::Write(file, _charge) => self.write(file),
            Job::Flush(done) => drop(done),
        }
    }

    fn write(&mut self, mut file: TraceFile) {
        file.recording.dropped_events += file.net.lost_for_files.swap(0, Relaxed);
        let Err(error) = file.net.file_stem().write(&file.folder, &file.suffix, &file.recording) else { return };
        file.count_as_lost(&self.losses);
        let folder = file.folder;
        if self.warned_of.insert(folder.clone()) {
            tracing::warn!("cannot write the trace in {folder:?}: {error}; runs go on, and this folder is tried again");
        }
    }
}

enum Mode {
    Thread(Option<(mpsc::Sender<Job>, JoinHandle<()>)>),
    /// Virtual time stands still while a file is written, so nothing waits for it.
    Direct(Disk),
}

/// Dropping it waits for the files that it has been given.
pub(super) struct Writer {
    mode: Mode,
    budget: Budget,
    losses: Arc<Losses>,
}

impl Writer {
    pub fn start(is_virtual: bool, max_events: usize, losses: Arc<Losses>) -> io::Result<Writer> {
        let mut disk = Disk { losses: losses.clone(), warned_of: HashSet::new() };
        let mode = if is_virtual {
            Mode::Direct(disk)
        } else {
            let (jobs, queue) = mpsc::channel();
            let serve = move || queue.into_iter().for_each(|job| _ = contain(|| disk.take(job)));
            Mode::Thread(Some((jobs, std::thread::Builder::new().name("ringmail-files".into()).spawn(serve)?)))
        };
        Ok(Writer { mode, budget: Budget::new(max_events), losses })
    }

    /// Queues a file, or drops it and counts that if the disk has fallen behind.
    pub fn write(&mut self, file: TraceFile) {
        match self.budget.charge(file.recording.runs.iter().map(|run| weight(run.spans.capacity())).sum()) {
            Some(charge) => self.queue(Job::Write(file, Some(charge))),
            None => file.count_as_lost(&self.losses),
        }
    }

    /// Queues a file that was asked for by hand or is a net's last. Those cannot pile up as runs go on.
    pub fn write_surely(&mut self, file: TraceFile) {
        self.queue(Job::Write(file, None));
    }

    /// Drops `done` once the files so far have been written.
    pub fn flush(&mut self, done: oneshot::Sender<()>) {
        self.queue(Job::Flush(done));
    }

    fn queue(&mut self, job: Job) {
        match &mut self.mode {
            Mode::Thread(running) => {
                let (jobs, _) = running.as_ref().expect("it runs until it is dropped");
                jobs.send(job).expect("the thread goes on for as long as it can be given jobs");
            }
            Mode::Direct(disk) => disk.take(job),
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Mode::Thread(running) = &mut self.mode
            && let Some((jobs, thread)) = running.take()
        {
            drop(jobs);
            join_unless_current(thread);
        }
    }
}
