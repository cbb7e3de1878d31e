//! Which runs are recorded and where they go, as code, settings and a net's arguments say it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringmail_ops::{Args, OpResult};
use serde::Deserialize;

const EVERY_K_ITERATIONS: &str = "EVERY_K_ITERATIONS";
const GLOBAL_TIMESLICE: &str = "GLOBAL_TIMESLICE";
const DUMP_EVERY_NTH_BATCH: i64 = 10_000;

#[derive(Clone, Debug, PartialEq)]
enum Mode {
    Count(u64),
    Slice { length: Duration, period: Duration },
}

/// Which runs a tracer records, and where they go: to memory, or with a folder to files. A batch is a run.
///
/// A run that an op starts is recorded if its outer run is, and goes to the same place.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    mode: Mode,
    dump_every: u64,
    folder: Option<PathBuf>,
}

impl Sampling {
    fn new(mode: Mode) -> Sampling {
        Sampling { mode, dump_every: DUMP_EVERY_NTH_BATCH as u64, folder: None }
    }

    /// Records every run.
    pub fn every_run() -> Sampling {
        Sampling::trace_every_nth_batch(1)
    }

    /// Records runs 0, `n`, 2`n` and so on of each net.
    pub fn trace_every_nth_batch(n: u64) -> Sampling {
        Sampling::new(Mode::Count(n))
    }

    /// Records the runs that start in the first `trace_for` of each `trace_every`.
    ///
    /// Periods count from the Unix epoch, so hosts line up. Under virtual time they count from the engine's start.
    pub fn global_timeslice(trace_for: Duration, trace_every: Duration) -> Sampling {
        Sampling::new(Mode::Slice { length: trace_for, period: trace_every })
    }

    /// Writes the runs to files in this folder, which must exist, instead of keeping them in memory.
    pub fn tracing_filepath(self, folder: impl Into<PathBuf>) -> Sampling {
        Sampling { folder: Some(folder.into()), ..self }
    }

    /// Writes a net's file as its runs `n`, 2`n` and so on start. The default is 10,000. Time slices ignore it: their
    /// file is written at the first run after the slice.
    pub fn dump_every_nth_batch(self, n: u64) -> Sampling {
        Sampling { dump_every: n, ..self }
    }
}

/// What the tracer needs of a [`Sampling`].
pub trait SamplingInternals {
    /// Refuses an interval of zero.
    fn check(&self) -> Result<(), String>;
    /// Whether the run with this number is recorded.
    fn records(&self, number: u64, since_epoch: impl FnOnce() -> Duration) -> bool;
    /// Whether a file is due as a run starts. `ends_slice` says that the last run was recorded and this one is not.
    fn dumps(&self, number: u64, ends_slice: bool) -> bool;
    /// Where the files go, unless runs are kept in memory.
    fn folder(&self) -> Option<&Path>;
}

#[doc(hidden)]
impl SamplingInternals for Sampling {
    fn check(&self) -> Result<(), String> {
        let zero = match self.mode {
            Mode::Count(0) => "trace_every_nth_batch",
            Mode::Slice { length: Duration::ZERO, .. } => "trace_for",
            Mode::Slice { period: Duration::ZERO, .. } => "trace_every",
            _ if self.dump_every == 0 => "dump_every_nth_batch",
            _ => return Ok(()),
        };
        Err(format!("`{zero}` is 0, expected more"))
    }

    fn records(&self, number: u64, since_epoch: impl FnOnce() -> Duration) -> bool {
        match self.mode {
            Mode::Count(every) => number.is_multiple_of(every),
            Mode::Slice { length, period } => since_epoch().as_nanos() % period.as_nanos() < length.as_nanos(),
        }
    }

    fn dumps(&self, number: u64, ends_slice: bool) -> bool {
        match self.mode {
            Mode::Count(_) => number.is_multiple_of(self.dump_every),
            Mode::Slice { .. } => ends_slice,
        }
    }

    fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }
}

/// The `[tracing]` table of the settings. A net's arguments have the same names, except for `max_events`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TraceSettings {
    enable_tracing: bool,
    tracing_mode: String,
    tracing_filepath: PathBuf,
    trace_every_nth_batch: i64,
    dump_every_nth_batch: i64,
    trace_for_n_ms: i64,
    trace_every_n_ms: i64,
    max_events: i64,
}

impl Default for TraceSettings {
    fn default() -> TraceSettings {
        TraceSettings {
            enable_tracing: false,
            tracing_mode: EVERY_K_ITERATIONS.into(),
            tracing_filepath: if cfg!(unix) { "/tmp".into() } else { std::env::temp_dir() },
            trace_every_nth_batch: 100,
            dump_every_nth_batch: DUMP_EVERY_NTH_BATCH,
            trace_for_n_ms: 1000,
            trace_every_n_ms: 120_000,
            max_events: 250_000,
        }
    }
}

impl TraceSettings {
    /// How many events are kept in each place where they wait.
    pub fn max_events(&self) -> usize {
        usize::try_from(self.max_events).unwrap_or(usize::MAX)
    }

    /// Checks every key, and gives the sampling if tracing is enabled.
    pub fn sampling(&self) -> Result<Option<Sampling>, String> {
        let positive = |key: &str, value: i64| {
            u64::try_from(value)
                .ok()
                .filter(|&value| value > 0)
                .ok_or(format!("`{key}` is {value}, expected 1 or more"))
        };
        positive("max_events", self.max_events)?;
        let every = positive("trace_every_nth_batch", self.trace_every_nth_batch)?;
        let dump_every = positive("dump_every_nth_batch", self.dump_every_nth_batch)?;
        let length = Duration::from_millis(positive("trace_for_n_ms", self.trace_for_n_ms)?);
        let period = Duration::from_millis(positive("trace_every_n_ms", self.trace_every_n_ms)?);
        let mode = match &*self.tracing_mode {
            EVERY_K_ITERATIONS => Mode::Count(every),
            GLOBAL_TIMESLICE => Mode::Slice { length, period },
            other => {
                return Err(format!(
                    "`tracing_mode` is {other:?}, expected {EVERY_K_ITERATIONS} or {GLOBAL_TIMESLICE}"
                ));
            }
        };
        Ok(self.enable_tracing.then(|| Sampling { mode, dump_every, folder: Some(self.tracing_filepath.clone()) }))
    }

    /// The sampling that a net asks for. These settings give what its arguments leave out.
    pub fn sampling_of(&self, args: &Args) -> Result<Option<Sampling>, String> {
        self.under(args).map_err(|error| error.to_string())?.sampling()
    }

    fn under(&self, args: &Args) -> OpResult<TraceSettings> {
        let int = |name, default| args.int(name).map(|value| value.unwrap_or(default));
        Ok(TraceSettings {
            enable_tracing: args.flag("enable_tracing")?.unwrap_or(false),
            tracing_mode: args.text("tracing_mode")?.unwrap_or(&self.tracing_mode).into(),
            tracing_filepath: args.text("tracing_filepath")?.map_or_else(|| self.tracing_filepath.clone(), Into::into),
            trace_every_nth_batch: int("trace_every_nth_batch", self.trace_every_nth_batch)?,
            dump_every_nth_batch: int("dump_every_nth_batch", self.dump_every_nth_batch)?,
            trace_for_n_ms: int("trace_for_n_ms", self.trace_for_n_ms)?,
            trace_every_n_ms: int("trace_every_n_ms", self.trace_every_n_ms)?,
            max_events: self.max_events,
        })
    }
}
