//! Sheds runs that have waited too long to end by their deadlines.
//!
//! Under overload a queue grows until every run starts too late, and then none succeeds. So a net times its runs that
//! have deadlines, from when they **begin**, and a run that is about to begin with less than that time left is failed.
//!
//! A run on the CPU alone begins when it first gets a worker. A GPU or another host takes on all that it is given, and
//! all of it slows down together, so such runs begin when they pass the net's **window**. That lets any number through
//! until deadlines are being missed. It then lets through as many as the device ends in a quarter of a deadline.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::{Clock, ErrorKind, Failure, TensorInternals, Value};

use super::semaphore::Semaphore;
use crate::control::caller::Due;

/// How many of the latest timings count.
const TIMINGS: usize = 16;
/// What is allowed for on top of them.
const MARGIN: f64 = 1.1;
/// A run that has waited for less than this share of its time is tried whatever the timings say, which also renews them.
const SHORT_WAIT: f64 = 1.0 / 8.0;
/// A run that takes this many times the least that its like has taken was slowed down by others.
const SLOWED: f64 = 1.25;
/// A run that was cut short by its deadline is taken to have needed this many times as long as it had.
const CUT_SHORT: u32 = 2;
/// The window narrows when there is a miss for this many successes. A rare one is more likely the request's own doing.
const SUCCESSES_PER_MISS: u64 = 8;
/// So are fewer misses than this, which teach nothing.
const LEAST_MISSES: u64 = 3;

/// Runs that are likely to take about as long as each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    /// The logarithm of the inputs' size.
    size: u32,
    /// That of the time that they are given. It is all that tells of the work in a Rust value of unknown size.
    limit: u32,
}

impl Class {
    fn of(inputs: &[Value], due: Option<Due>) -> Class {
        let bytes = |value: &Value| match value.as_tensor() {
            Some(tensor) => tensor.byte_len(),
            None => value.get().map(String::len).or_else(|| value.get().map(Vec::<u8>::len)).unwrap_or(0),
        };
        let limit = due.map_or(Duration::MAX, |due| due.limit);
        Class { size: inputs.iter().map(bytes).sum::<usize>().max(1).ilog2(), limit: limit.as_micros().max(1).ilog2() }
    }
}

/// Those of one class of runs.
#[derive(Default)]
struct Timings {
    latest: Vec<Duration>,
    least: Duration,
    estimate: Duration,
    /// What misses suggest, as far as no success has since shown otherwise.
    feared: Duration,
    misses_in_a_row: u64,
}

impl Timings {
    /// If runs have become slower, each begins too late, and there may be no success to learn that from.
    fn note_miss(&mut self, time: Duration) {
        self.misses_in_a_row += 1;
        if self.misses_in_a_row >= LEAST_MISSES {
            self.feared = self.feared.max(time.saturating_mul(CUT_SHORT));
        }
    }

    fn note(&mut self, time: Duration, was_alone: bool) {
        self.misses_in_a_row = 0;
        self.feared = self.feared.min(time.mul_f64(MARGIN));
        self.least = if was_alone || self.latest.is_empty() { time } else { self.least.min(time) };
        if self.latest.len() == TIMINGS {
            self.latest.remove(0);
        }
        self.latest.push(time);
        let mut sorted = [Duration::ZERO; TIMINGS];
        let sorted = &mut sorted[..self.latest.len()];
        sorted.copy_from_slice(&self.latest);
        sorted.sort_unstable();
        // Among a few, the slow first runs would count for too much. Later, all but the slowest count.
        let typical = if sorted.len() < TIMINGS / 2 { (sorted.len() - 1) / 2 } else { sorted.len() - 2 };
        self.estimate = sorted[typical].mul_f64(MARGIN);
    }
}

/// How many of a net's timed runs have ended so.
#[derive(Clone, Copy, Default)]
struct Tally {
    successes: u64,
    misses: u64,
}

#[derive(Default)]
struct Past {
    timings: BTreeMap<Class, Timings>,
    /// How long it takes to hand out a batch's answers, once its run has ended.
    handing_out: Timings,
    /// How long a run goes on after its last wait for an op's future, which is mostly a wait for a worker.
    after_waits: Timings,
    tally: Tally,
}

impl Past {
    /// The timings of this class or else of the most like it, and how many doublings larger this one is.
    fn nearest(&self, class: Class) -> Option<(&Timings, u32)> {
        let distance = |other: &Class| (other.size.abs_diff(class.size), other.limit.abs_diff(class.limit));
        let timed = self.timings.iter().filter(|(_, timings)| !timings.latest.is_empty());
        let (other, timings) = timed.min_by_key(|(other, _)| distance(other))?;
        Some((timings, class.size.saturating_sub(other.size)))
    }

    /// Smaller runs than any that have been timed may be much quicker, so nothing is assumed of them.
    fn estimate(&self, class: Class) -> Duration {
        let known = self.timings.keys().next().is_some_and(|smallest| smallest.size <= class.size);
        let own = self.timings.get(&class).or_else(|| Some(self.nearest(class).filter(|_| known)?.0));
        own.map_or(Duration::ZERO, |timings| timings.estimate.max(timings.feared))
    }
}

/// How long a net's runs take.
pub(crate) struct Forecast {
    past: Mutex<Past>,
    window: Option<Arc<Semaphore>>,
}

/// The timing of one run.
pub struct RunTiming {
    forecast: Arc<Forecast>,
    class: Class,
    due: Option<Due>,
    /// When it began, and the tally then.
    began: OnceLock<(Duration, Tally)>,
    waits: Mutex<Waits>,
}

/// A run's waits for its ops' futures. They are for something outside the engine, and so say nothing of the devices.
#[derive(Clone, Copy, Default)]
struct Waits {
    total: Duration,
    /// When the last one that gave an answer did.
    answered: Option<Duration>,
}

impl Forecast {
    pub fn new(has_window: bool) -> Arc<Forecast> {
        let window = has_window.then(|| Semaphore::new(usize::MAX));
        Arc::new(Forecast { past: Mutex::default(), window })
    }

    pub fn has_window(&self) -> bool {
        self.window.is_some()
    }

    pub fn timing(self: &Arc<Self>, inputs: &[Value], due: Option<Due>) -> Arc<RunTiming> {
        Arc::new(RunTiming {
            forecast: self.clone(),
            class: Class::of(inputs, due),
            due,
            began: OnceLock::new(),
            waits: Mutex::default(),
        })
    }
}

impl RunTiming {
    /// The window, if the run must pass one.
    pub(crate) fn window(&self) -> Option<&Arc<Semaphore>> {
        self.forecast.window.as_ref().filter(|_| self.due.is_some())
    }

    /// When the run began, if it has.
    pub fn began(&self) -> Option<Duration> {
        self.began.get().map(|&(time, _)| time)
    }

    /// How long it should take at most, going by runs of the nearest size if there has been none of its own.
    pub fn longest_expected(&self) -> Option<Duration> {
        let past = self.forecast.past.lock();
        let (timings, doublings) = past.nearest(self.class)?;
        Some(timings.estimate.saturating_mul(2u32.saturating_pow(doublings)))
    }

    pub(crate) fn due(&self) -> Option<Due> {
        self.due
    }

    /// By when a run that this one waits for must end, if this one is to end in time.
    pub(crate) fn due_for_inner(&self) -> Option<Due> {
        let (Due { at, limit }, rest) = (self.due?, self.forecast.past.lock().after_waits.estimate);
        let rest = rest.min(limit / 2);
        Some(Due { at: at.saturating_sub(rest), limit: limit - rest })
    }

    pub(crate) fn note_wait(&self, span: Range<Duration>, is_answered: bool) {
        let mut waits = self.waits.lock();
        waits.total += span.end.saturating_sub(span.start);
        if is_answered {
            waits.answered = Some(span.end);
        }
    }

    /// Notes how long after a batch's run its answers were ready.
    pub fn note_handing_out(&self, time: Duration) {
        self.forecast.past.lock().handing_out.note(time, false);
    }

    /// Notes that the run begins, unless it has. The error says that it should not.
    ///
    /// `is_contended` tells whether other work waits for a worker or for admission.
    pub(crate) fn begin(&self, clock: &Clock, is_contended: impl FnOnce() -> bool) -> Result<(), Failure> {
        if self.began.get().is_some() {
            return Ok(());
        }
        let (now, past) = (clock.now(), self.forecast.past.lock());
        let is_first = self.began.set((now, past.tally)).is_ok();
        let estimate = past.estimate(self.class) + past.handing_out.estimate;
        drop(past);
        let Some(Due { at, limit }) = self.due.filter(|_| is_first) else { return Ok(()) };
        let left = at.saturating_sub(now);
        let waited = limit.saturating_sub(left);
        if waited.as_secs_f64() < limit.as_secs_f64() * SHORT_WAIT {
            return Ok(());
        }
        // If nothing else wants the time, trying costs nothing.
        if estimate <= left || !is_contended() {
            return Ok(());
        }
        let message = format!(
            "the run would pass its deadline of {limit:?}: it has waited for {waited:.1?}, and such runs take {estimate:.1?}"
        );
        Err(Failure::new(ErrorKind::Deadline, message))
    }

    /// Learns from a run that has drained.
    pub(crate) fn end(&self, now: Duration, has_succeeded: bool) {
        let Some(&(began, before)) = self.began.get() else { return };
        let is_missed = !has_succeeded && self.due.is_some_and(|due| now >= due.at);
        let (time, window, waits) = (now - began, self.window(), *self.waits.lock());
        let is_last = window.is_some_and(|window| window.taken() == 1);
        let mut past = self.forecast.past.lock();
        past.tally.successes += u64::from(has_succeeded);
        past.tally.misses += u64::from(is_missed);
        let (successes, misses) = (past.tally.successes - before.successes, past.tally.misses - before.misses);
        if let Some(answered) = waits.answered {
            past.after_waits.note(now.saturating_sub(answered), false);
        }
        // A miss among others in the window is the window's to mend. One alone there began too late.
        let was_alone = is_last && successes + misses == 1;
        if has_succeeded {
            past.timings.entry(self.class).or_default().note(time, was_alone);
        } else if is_missed && (window.is_none() || was_alone) && self.due.is_some_and(|due| began < due.at) {
            past.timings.entry(self.class).or_default().note_miss(time);
        }
        let least = past.timings.get(&self.class).map_or(Duration::ZERO, |timings| timings.least);
        drop(past);
        let Some((window, due)) = window.zip(self.due) else { return };
        let outside = waits.total.min(time);
        let (inside, unslowed) = (time - outside, least.mul_f64(SLOWED));
        let brisk = (due.limit / 4).max(unslowed);
        let are_many = misses >= LEAST_MISSES && misses * SUCCESSES_PER_MISS > successes;
        if is_missed && are_many && inside > unslowed.max(outside) {
            // By Little's law, the number under way is the rate at which they end, times how long each takes.
            let fitting = (successes as f64 * (brisk + outside).div_duration_f64(time)).ceil() as usize;
            window.resize(|permits| permits.min(fitting.max(1)));
        } else if inside <= brisk && (has_succeeded || (is_missed && outside > inside)) {
            window.resize(|permits| permits.saturating_add(1));
        }
    }
}
