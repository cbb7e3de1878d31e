//! Records runs, and says why they took the time they did.
//!
//! ```
//! use std::time::Duration;
//!
//! use ringmail::trace::Sampling;
//! use ringmail::{Engine, Graph};
//!
//! let mut g = Graph::new();
//! let a = g.op("Sleep").arg("ms", 100).output("a");
//! g.op("Sleep").arg("ms", 20).input(a).output("b");
//! g.op("Sleep").arg("ms", 50).input(a).output("c");
//!
//! let engine = Engine::builder().workers(2).virtual_time(true).build()?;
//! let net = engine.load(g).wait()?;
//! engine.tracer().start(Sampling::every_run())?;
//! net.run().wait()?;
//!
//! let report = engine.tracer().take().report()?;
//! assert_eq!(report.makespan, Duration::from_millis(150));
//! assert_eq!(report.critical_path, [0, 2]);
//! assert_eq!(report.devices[0].busy, Duration::from_millis(170));
//! # Ok::<(), ringmail::Error>(())
//! ```

mod tracer;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use ringmail_trace::{Event, EventKind, Sampling};
use ringmail_trace::{Recording, RunRecord, read_chrome, write_chrome};
pub use tracer::{Subscription, Tracer};

use crate::report::Nets;
pub use crate::report::{DeviceLoad, Gap, NetOverview, OpGroup, Overview, PathPart, PathStep, Report, ReusedName};
use crate::{Error, ErrorKind, Limits, Result, Uuid, file, nearest_hint, report};

/// Recorded runs, from a [`Tracer`] or a file.
#[derive(Clone, PartialEq)]
pub struct Trace(Recording);

fn file_error(path: &Path, why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::File, format!("{}: {why}", path.display()))
}

impl Trace {
    /// Reads a file that ringmail wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Trace> {
        Trace::open_with_limits(path, &Limits::new())
    }

    /// As [`open`](Self::open), under other limits than the default ones.
    pub fn open_with_limits(path: impl AsRef<Path>, limits: &Limits) -> Result<Trace> {
        let path = path.as_ref();
        let json = file::read_json(path, &limits.0, "a trace").map_err(|error| file_error(path, error))?;
        read_chrome(&json).map(Trace).map_err(|why| file_error(path, why))
    }

    /// Writes Chrome trace JSON, which Perfetto opens. If that fails, the file is left as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        file::replace(path, |out| write_chrome(&self.0, out)).map_err(|error| file_error(path, error))
    }

    /// The runs, in the order they drained.
    pub fn runs(&self) -> impl ExactSizeIterator<Item = TracedRun> + DoubleEndedIterator {
        self.0.runs.iter().cloned().map(TracedRun)
    }

    /// How many events are missing because the tracer had no room for them. Runs are dropped whole.
    pub fn dropped_events(&self) -> u64 {
        self.0.dropped_events
    }

    /// Its nets, in the order in which they were loaded.
    pub fn nets(&self) -> Vec<NetOverview> {
        Nets::of(&self.0).list()
    }

    /// The runs of the net that has this name among [`nets`](Self::nets). It is an error if none has.
    pub fn runs_of(&self, net: &str) -> Result<Vec<TracedRun>> {
        let nets = Nets::of(&self.0);
        let runs: Vec<_> = self.0.runs.iter().filter(|run| nets.name_of(run) == net).cloned().map(TracedRun).collect();
        if runs.is_empty() {
            let hint = nearest_hint(net, nets.list().iter().map(|net| &*net.name));
            return Err(Error::new(ErrorKind::BadInput, format!("the trace has no net `{net}`{hint}")));
        }
        Ok(runs)
    }

    /// The run that took the longest, or the last of equals. One that only other runs asked for counts only if all are such.
    ///
    /// It is an error if the trace has none.
    pub fn slowest(&self) -> Result<TracedRun> {
        self.runs()
            .max_by_key(|run| (!run.is_inner(), run.makespan()))
            .ok_or_else(|| Error::new(ErrorKind::BadInput, "the trace has no runs"))
    }

    /// The report on the [`slowest`](Self::slowest) run. Its [`trace`](Report::trace) sums up all of them.
    pub fn report(&self) -> Result<Report> {
        Ok(self.report_on(&self.slowest()?))
    }

    /// The report on one of the trace's runs.
    pub fn report_on(&self, run: &TracedRun) -> Report {
        report::analyse(&self.0, &run.0)
    }

    /// Writes the report on one of the trace's runs as a page that needs no other file, with a timeline of them all.
    pub fn save_html(&self, run: &TracedRun, path: impl AsRef<Path>) -> Result<()> {
        let (path, page) = (path.as_ref(), report::page::html(&self.0, &run.0));
        file::replace(path, |out| out.write_all(page.as_bytes())).map_err(|error| file_error(path, error))
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("runs", &self.0.runs.len()).finish_non_exhaustive()
    }
}

/// One request of a recorded batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchMember {
    /// How many of the batch's rows are its own.
    pub rows: usize,
    /// The identity of the recorded run whose op made it.
    pub parent: Option<Uuid>,
    /// The time from the request until the batch had drained.
    pub latency: Duration,
}

/// One recorded run. Clones share it.
#[derive(Clone)]
pub struct TracedRun(Arc<RunRecord>);

impl TracedRun {
    /// Its net's name, possibly empty.
    pub fn net_name(&self) -> &str {
        &self.0.net.name
    }

    /// How many runs of the net started before it.
    pub fn number(&self) -> u64 {
        self.0.number
    }

    /// Its identity, in logs and for observers too.
    pub fn id(&self) -> Uuid {
        self.0.id
    }

    /// The identity of the recorded run whose op started it. A batch has none, though its [members](Self::members) may.
    pub fn parent(&self) -> Option<Uuid> {
        self.0.parent.map(|parent| parent.id)
    }

    /// If it is a batch, its requests in the order of their rows.
    pub fn members(&self) -> impl ExactSizeIterator<Item = BatchMember> {
        self.0.members().iter().map(|member| BatchMember {
            rows: member.rows,
            parent: member.parent.map(|parent| parent.id),
            latency: Duration::from_nanos(self.0.end.saturating_sub(member.asked)),
        })
    }

    /// Whether it serves only the ops of other recorded runs.
    pub fn is_inner(&self) -> bool {
        self.0.callers().count() >= self.0.members().len().max(1)
    }

    /// The time from its caller's request until it had drained. For a batch, that is its first request.
    pub fn makespan(&self) -> Duration {
        Duration::from_nanos(self.0.end - self.0.asked)
    }

    /// The message of its error, if it failed.
    pub fn error(&self) -> Option<&str> {
        self.0.error.as_deref()
    }

    /// All that took time in it, in order of start.
    pub fn events(&self) -> Vec<Event<'_>> {
        self.0.events()
    }
}

impl fmt::Debug for TracedRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TracedRun")
            .field("net", &self.net_name())
            .field("number", &self.number())
            .finish_non_exhaustive()
    }
}
