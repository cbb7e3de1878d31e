//! Decides, as each run of a net starts, who watches it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringmail_devices::{ErrorKind, Failure, nanos};
use ringmail_graph::Net;
use ringmail_trace::{DrainedRun, RunRecord, Sampling, SamplingInternals, StepTimes, TracedPlan};
use tracing::Level;

use super::observer::Observer;
use super::probes::are_attached;
use super::watch::{Recorded, TARGET, Watch, WatchedRun};
use crate::actor::tracer::handle::Tracer;
use crate::actor::tracer::messages::RecordedRun;
use crate::destinations::{Destinations, TracedNet};
use crate::nesting::sampling::{Origin, RecordedCall};
use crate::services::Services;

pub(crate) struct Watcher {
    tracer: Arc<Tracer>,
    net: Arc<TracedNet>,
    observers: Arc<[Arc<dyn Observer>]>,
    /// What the net's arguments ask for.
    own: Option<Arc<Sampling>>,
    /// An init net is traced only if it asks to be.
    follows_engine: bool,
    filed_last_run: AtomicBool,
    has_posted: AtomicBool,
}

impl Watcher {
    pub fn new(
        services: &Services,
        tracer: Arc<Tracer>,
        net: &Net,
        observers: &[Arc<dyn Observer>],
        is_init: bool,
    ) -> Result<Watcher, Failure> {
        let own = services.config().tracing.sampling_of(&net.args);
        let own = own.map_err(|why| Failure::new(ErrorKind::BadNet, why).within("the net's tracing arguments"))?;
        let watcher = Watcher {
            tracer,
            net: TracedNet::new(services.new_id(), net.name.clone()),
            observers: observers.into(),
            own: own.map(Arc::new),
            follows_engine: !is_init,
            filed_last_run: AtomicBool::new(false),
            has_posted: AtomicBool::new(false),
        };
        if watcher.samplings(true).1.is_some() {
            // Nets are numbered in the order they are loaded.
            watcher.net.file_stem();
        }
        Ok(watcher)
    }

    /// The time, if a run that is asked for now may be recorded.
    #[inline]
    pub fn note_request(&self) -> Option<Duration> {
        (self.own.is_some() || self.tracer.is_sampling()).then(|| self.tracer.clock().now())
    }

    /// Gives an admitted run its watch, if anything is looking. `asked` comes from `note_request`.
    #[inline]
    pub fn watch(&self, run: WatchedRun<'_>, asked: Option<Duration>, origin: Origin<'_>) -> Option<Box<Watch>> {
        let is_wanted = asked.is_some()
            || origin.calls().next().is_some()
            || !self.observers.is_empty()
            || tracing::span_enabled!(target: TARGET, Level::INFO)
            || are_attached();
        if is_wanted { self.start_watch(run, asked, origin) } else { None }
    }

    /// The watch on a worker's part of a run that its client records.
    pub fn watch_for_client(&self, run: WatchedRun<'_>) -> Option<Box<Watch>> {
        let (asked, destinations) = (self.tracer.clock().now(), self.sample(run.number, true));
        let recorded = Recorded { asked, destinations, parent: None, batch: None };
        Watch::start(run, &self.net, &self.observers, &self.tracer, Some(recorded))
    }

    #[cold]
    fn start_watch(&self, run: WatchedRun<'_>, asked: Option<Duration>, origin: Origin<'_>) -> Option<Box<Watch>> {
        let has_say = asked.is_some() && (origin.is_outermost() || self.own.is_some());
        let mut destinations =
            if has_say { self.sample(run.number, origin.is_outermost()) } else { Destinations::default() };
        for call in origin.calls() {
            call.has_record.store(true, Relaxed);
            destinations.add(&call.destinations);
        }
        let recorded = origin.asked().or(asked).filter(|_| !destinations.is_empty()).map(|asked| {
            let (parent, batch) = origin.describe();
            Recorded { asked, destinations, parent, batch }
        });
        Watch::start(run, &self.net, &self.observers, &self.tracer, recorded)
    }

    /// Records a call that has ended in a queue, as a run with no steps. Its number is that of the net's next run at the time.
    pub fn record_unstarted(
        &self,
        RecordedCall { caller, asked, destinations, has_record }: RecordedCall,
        [run, number]: [u64; 2],
        plan: &Arc<TracedPlan>,
        failure: Option<Box<Failure>>,
    ) {
        if !has_record.swap(true, Relaxed) {
            let (net_id, id, parent) = (self.net.id(), self.tracer.uuid_of(run), Some(caller));
            let (asked, end) = (nanos(asked), nanos(self.tracer.clock().now()));
            let record = RunRecord { net_id, number, id, parent, asked, start: end, end, ..RunRecord::default() };
            let drained = DrainedRun { plan: plan.clone(), record, failure, times: StepTimes::new(0) };
            self.tracer.deliver(run, RecordedRun { destinations, run: drained });
        }
    }

    /// The samplings for memory and for files. The engine's is only for runs that no op has asked for.
    fn samplings(&self, is_outermost: bool) -> (Option<Arc<Sampling>>, Option<Arc<Sampling>>) {
        let switch = self.tracer.current();
        let mut engine = switch.sampling.filter(|_| self.follows_engine && is_outermost);
        let to_memory = engine.take_if(|sampling| sampling.folder().is_none());
        (to_memory, self.own.clone().filter(|_| !switch.is_stopped).or(engine))
    }

    /// Says where the run goes, and asks for the file that its start makes due.
    fn sample(&self, number: u64, is_outermost: bool) -> Destinations {
        let tracer = &self.tracer;
        let records = |sampling: &Arc<Sampling>| sampling.records(number, || tracer.since_epoch());
        let (to_memory, to_files) = self.samplings(is_outermost);
        let files = Vec::from_iter(to_files.clone().filter(records).map(|sampling| (self.net.clone(), sampling)));
        let is_filed = !files.is_empty();
        let ends_slice = self.filed_last_run.swap(is_filed, Relaxed) && !is_filed;
        let dumps = to_files.is_some_and(|sampling| sampling.dumps(number, ends_slice));
        if dumps {
            tracer.dump(self.net.clone());
        }
        self.has_posted.fetch_or(dumps || is_filed, Relaxed);
        Destinations { memory: to_memory.as_ref().is_some_and(records), files }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if *self.has_posted.get_mut() {
            self.tracer.forget(self.net.id());
        }
    }
}
