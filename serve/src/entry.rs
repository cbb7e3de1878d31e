//! A model's name, with all that outlasts one loaded version: its queue, its sequences and its counts.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{Kind, Result};
use crate::model::Model;
use crate::sequences::Sequences;
use crate::settings::ModelSettings;

/// How many times something happened, and how long that took in all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Total {
    pub count: u64,
    pub time: Duration,
}

/// What one request has used.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub rows: usize,
    pub prompt_tokens: usize,
    pub new_tokens: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub succeeded: Total,
    /// With those whose client went away.
    pub failed: Total,
    /// For want of room in the queue.
    pub refused: u64,
    /// Of the requests that succeeded: before the engine had them, and in it.
    pub reading: Duration,
    pub running: Duration,
    pub usage: Usage,
    pub latest: Option<SystemTime>,
}

pub(crate) struct Entry {
    pub name: String,
    pub path: PathBuf,
    pub settings: ModelSettings,
    pub sequences: Sequences,
    pub counts: Mutex<Counts>,
    pub latency: Histogram,
    /// The version that new requests get, or why there is none.
    current: Mutex<Result<Arc<Model>, &'static str>>,
    places: Arc<Semaphore>,
}

/// A request's place in a model's queue. It keeps its version of the model alive, and counts as failed unless it is told otherwise.
pub(crate) struct Ticket {
    pub entry: Arc<Entry>,
    pub model: Arc<Model>,
    pub usage: Usage,
    issued: Instant,
    /// When the engine got the request, and when it had answered.
    run: Option<(Instant, Instant)>,
    _places: OwnedSemaphorePermit,
}

pub(crate) const NOT_LOADED: &str = "not loaded";

impl Entry {
    pub fn new(name: String, path: PathBuf, settings: ModelSettings) -> Arc<Entry> {
        Arc::new(Entry {
            name,
            path,
            sequences: Sequences::new(settings.max_sequences.get(), settings.sequence_idle_ms.ms()),
            counts: Mutex::default(),
            latency: Histogram::new(exponential_buckets(0.00025, 2.0, 19)),
            current: Mutex::new(Err(NOT_LOADED)),
            places: Arc::new(Semaphore::new(settings.max_requests.get().min(Semaphore::MAX_PERMITS))),
            settings,
        })
    }

    pub fn current(&self) -> Result<Arc<Model>, &'static str> {
        self.current.lock().clone()
    }

    /// Requests and sequences under way go on with the version that they have.
    pub fn publish(&self, version: Result<Arc<Model>, &'static str>) {
        let old = std::mem::replace(&mut *self.current.lock(), version);
        drop(old);
    }

    pub fn model(&self) -> Result<Arc<Model>> {
        self.current().map_err(|why| Kind::NotFound.error(format_args!("the model `{}` is {why}", self.name)))
    }

    pub fn requests_in_flight(&self) -> usize {
        self.settings.max_requests.get().min(Semaphore::MAX_PERMITS) - self.places.available_permits()
    }

    /// Takes some of the model's own places, so that a flood of requests for it keeps no other model's out.
    pub fn admit(self: &Arc<Self>, places: u32) -> Result<Ticket> {
        let model = self.model()?;
        let places = self.places.clone().try_acquire_many_owned(places).map_err(|_| {
            self.counts.lock().refused += 1;
            let (name, most) = (&self.name, self.settings.max_requests.get());
            Kind::Overloaded.error(format_args!("the model `{name}` is at its max_requests of {most}; try again later"))
        })?;
        Ok(self.ticket(model, places))
    }

    /// Waits for one place, behind those that wait already.
    pub async fn admit_in_turn(self: &Arc<Self>) -> Result<Ticket> {
        let place = self.places.clone().acquire_owned().await.map_err(|why| Kind::Internal.error(why))?;
        Ok(self.ticket(self.model()?, place))
    }

    fn ticket(self: &Arc<Self>, model: Arc<Model>, _places: OwnedSemaphorePermit) -> Ticket {
        Ticket { entry: self.clone(), model, usage: Usage::default(), issued: Instant::now(), run: None, _places }
    }
}

impl Ticket {
    /// What is left of the model's timeout.
    pub fn time_left(&self) -> Duration {
        self.entry.settings.timeout_ms.ms().saturating_sub(self.issued.elapsed())
    }

    /// Notes that the engine, which has had the request since `started`, has answered it.
    pub fn succeed(&mut self, started: Instant) {
        self.run = Some((started, Instant::now()));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (time, mut counts) = (self.issued.elapsed(), self.entry.counts.lock());
        counts.latest = Some(SystemTime::now());
        counts.usage.prompt_tokens += self.usage.prompt_tokens;
        counts.usage.new_tokens += self.usage.new_tokens;
        if let Some((started, ended)) = self.run {
            counts.reading += started - self.issued;
            counts.running += ended - started;
            counts.usage.rows += self.usage.rows;
            self.entry.latency.observe(time.as_secs_f64());
        }
        let total = if self.run.is_some() { &mut counts.succeeded } else { &mut counts.failed };
        *total = Total { count: total.count + 1, time: total.time + time };
    }
}
