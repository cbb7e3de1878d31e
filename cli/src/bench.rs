//! `ringmail bench`.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use ringmail::{Device, DeviceInfo};
use serde_json::json;
use tokio::runtime::{self, Runtime};

use crate::failure::{Outcome, failed, refused};
use crate::flags::BenchFlags;
use crate::load::Loaded;
use crate::terminal::{Progress, micros, write_json, write_table};
use crate::trace::TraceOnExit;

pub fn bench(flags: &BenchFlags, out: &mut impl Write) -> Outcome {
    let start = Instant::now();
    let loaded = Loaded::new(&flags.common, Some(&flags.dim), None)?;
    let load_time = start.elapsed();
    let _trace = TraceOnExit::start(&loaded.engine, &flags.common)?;

    let callers = flags.concurrency;
    let runtime = flags.asynchronous.then(|| start_runtime(callers)).transpose()?;
    let (warm_up, timed) = match flags.runs {
        Some(runs) => (
            Limit { runs: Some((runs / 10).max(3 * callers)), time: Duration::from_secs(1) },
            Limit { runs: Some(runs), time: Duration::MAX },
        ),
        None => (Limit { runs: None, time: flags.seconds / 10 }, Limit { runs: None, time: flags.seconds }),
    };
    Round::play("warming up", &loaded, warm_up, callers, runtime.as_ref())?;
    drop(loaded.engine.tracer().take());
    let calls_before = gpu_calls(&loaded);
    let (times_ns, elapsed) = Round::play("timing", &loaded, timed, callers, runtime.as_ref())?;
    loaded.save_costs(&flags.common)?;

    let runs = times_ns.len();
    let quantile = |part| Duration::from_nanos(times_ns.median_equivalent(times_ns.value_at_quantile(part)));
    let (median, p99) = (quantile(0.5), quantile(0.99));
    // On a virtual clock, runs may take no time at all.
    let runs_per_s = (!elapsed.is_zero()).then(|| runs as f64 / elapsed.as_secs_f64());
    let per_run =
        |(before, after): ([u64; 3], [u64; 3])| [0, 1, 2].map(|it| (after[it] - before[it]) as f64 / runs as f64);
    let calls = calls_before.zip(gpu_calls(&loaded)).map(per_run);
    let peak_rss_mb = peak_rss_mb();
    if flags.common.json {
        let mut report = json!({
            "runs": runs,
            "median_us": micros(median),
            "p99_us": micros(p99),
            "runs_per_s": runs_per_s,
            "load_ms": load_time.as_micros() as f64 / 1e3,
            "peak_rss_mb": peak_rss_mb,
        });
        if let Some([kernels, launches, events]) = calls {
            report["gpu_calls"] = json!({ "kernels": kernels, "launches": launches, "events": events });
        }
        return Ok(write_json(out, &report)?);
    }
    let clock = if loaded.engine.is_virtual() { " (virtual time)" } else { "" };
    let rows = [
        ("runs", Some(runs.to_string())),
        ("median", Some(format!("{median:.3?}{clock}"))),
        ("99th percentile", Some(format!("{p99:.3?}{clock}"))),
        ("runs per second", runs_per_s.map(|rate| format!("{rate:.1}{clock}"))),
        (
            "GPU calls in a run",
            calls.map(|[kernels, launches, events]| {
                format!("{kernels:.1} kernels in {launches:.1} launches, {events:.1} events")
            }),
        ),
        ("load time", Some(format!("{load_time:.1?}"))),
        ("peak memory", peak_rss_mb.map(|size| format!("{size:.1} MiB"))),
    ];
    Ok(write_table(out, rows.into_iter().filter_map(|(name, value)| Some([name.to_string(), value?])))?)
}

/// The kernels, launches and events of all this host's GPUs so far, if the net uses any.
fn gpu_calls(loaded: &Loaded) -> Option<[u64; 3]> {
    let is_local_gpu = |device: Device| device.gpu_index().is_some() && device.host().is_none();
    let devices =
        loaded.net.plan().summary().iter().any(|part| is_local_gpu(part.device)).then(|| loaded.engine.devices())?;
    let calls = devices.iter().map(DeviceInfo::calls);
    Some(calls.fold([0; 3], |sum, it| [sum[0] + it.kernels, sum[1] + it.launches, sum[2] + it.events]))
}

fn start_runtime(callers: u64) -> Outcome<Runtime> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(callers as usize);
    let runtime = runtime::Builder::new_multi_thread().worker_threads(threads).build();
    runtime.map_err(|error| refused(format!("cannot start tokio: {error}")))
}

/// Only Linux tells.
fn peak_rss_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: f64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some((kibibytes / 102.4).round() / 10.0)
}

/// A round ends at whichever comes first.
struct Limit {
    runs: Option<u64>,
    /// Real time, on any clock.
    time: Duration,
}

/// What the callers share while they run the net over and over.
struct Round {
    loaded: Loaded,
    over: AtomicBool,
    /// A histogram, because a list of millions of times would show in the peak memory.
    times_ns: Mutex<Histogram<u64>>,
    progress: Progress,
}

impl Round {
    /// Gives the time of each run, and of all together.
    fn play(
        name: &str,
        loaded: &Loaded,
        limit: Limit,
        callers: u64,
        runtime: Option<&Runtime>,
    ) -> Outcome<(Histogram<u64>, Duration)> {
        const SIGNIFICANT_DIGITS: u8 = 4;
        let round = Arc::new(Round {
            loaded: loaded.clone(),
            over: AtomicBool::new(false),
            times_ns: Mutex::new(Histogram::new(SIGNIFICANT_DIGITS).map_err(failed)?),
            progress: Progress::start(name.into(), limit.runs),
        });
        let (alive, all_gone) = mpsc::channel();
        let start = loaded.engine.now();
        let caller = |index: u64| {
            let runs_left = limit.runs.map_or(u64::MAX, |runs| runs / callers + u64::from(index < runs % callers));
            Caller { round: round.clone(), runs_left, times: Vec::new(), failures: alive.clone() }
        };
        let spawn = |work: Box<dyn FnOnce() + Send>| {
            thread::Builder::new()
                .spawn(work)
                .map(drop)
                .map_err(|error| failed(format!("cannot start a caller: {error}")))
        };
        match runtime {
            // Virtual time would run on while a caller's own thread was waking, so the callers share one.
            _ if loaded.engine.is_virtual() => {
                let (engine, all) = (loaded.engine.clone(), join_all((0..callers).map(caller).map(Caller::call_async)));
                spawn(Box::new(move || drop(engine.block_on(all))))?;
            }
            Some(runtime) => (0..callers).for_each(|index| drop(runtime.spawn(caller(index).call_async()))),
            None => (0..callers).map(caller).try_for_each(|caller| spawn(Box::new(|| caller.call_blocking())))?,
        }
        drop(alive);
        let early_failure = all_gone.recv_timeout(limit.time).ok();
        round.over.store(true, Relaxed);
        if let Some(error) = early_failure.or_else(|| all_gone.recv().ok()) {
            return Err(failed(error));
        }
        let times_ns = round.times_ns.lock().clone();
        Ok((times_ns, loaded.engine.now() - start))
    }
}

/// A thread or task that makes one run after another. It makes its first even if the time is up.
struct Caller {
    round: Arc<Round>,
    runs_left: u64,
    /// Times that are not yet in the shared histogram.
    times: Vec<Duration>,
    /// The round knows that all callers have finished when the last of these is dropped.
    failures: mpsc::Sender<ringmail::Error>,
}

impl Caller {
    fn call_blocking(mut self) {
        while self.runs_left > 0 {
            let start = self.round.loaded.engine.now();
            let result = self.round.loaded.run().wait().map(drop);
            self.record(start, result);
        }
    }

    async fn call_async(mut self) {
        while self.runs_left > 0 {
            let start = self.round.loaded.engine.now();
            let result = self.round.loaded.run().await.map(drop);
            self.record(start, result);
        }
    }

    fn record(&mut self, start: Duration, result: ringmail::Result<()>) {
        const BATCH: usize = 256;
        self.times.push(self.round.loaded.engine.now() - start);
        self.round.progress.step();
        self.runs_left = if result.is_err() || self.round.over.load(Relaxed) { 0 } else { self.runs_left - 1 };
        if let Err(error) = result {
            // The round only stops listening once it has another error.
            let _ = self.failures.send(error);
        }
        if self.times.len() == BATCH || self.runs_left == 0 {
            let mut histogram = self.round.times_ns.lock();
            self.times.drain(..).for_each(|time| *histogram += time.as_nanos() as u64);
        }
    }
}
