//! The critical path, and the causes of its gaps.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use ringmail_trace::{Recording, RunRecord, Span, Wait, WaitKind};

use super::load::{Occupancy, Unit};
use super::nets::Nets;
use super::requests::Requests;
use super::{Gap, PathPart, PathStep};
use crate::{Device, Uuid};

/// A span of the path, after the wait that ties it to the one before.
type Link<'a> = (Option<&'a Wait>, &'a Span);

/// Goes back from the span that ended last, always to the wait that was met last. Copies are included.
pub(super) fn critical_spans(run: &RunRecord) -> Vec<Link<'_>> {
    let (sources, mut path) = (run.sources(), Vec::new());
    let mut next = run.spans.iter().max_by_key(|span| span.end);
    while let Some(span) = next {
        let (wait, source) = sources.last(span.step).unzip();
        path.push((wait, span));
        next = source;
    }
    path.reverse();
    path
}

/// When there was no room for another step.
struct Full {
    stretches: BTreeMap<Unit, Vec<(u64, u64)>>,
    /// For each GPU stream, when each piece of its work ended.
    stream_ends: BTreeSet<(Device, u32, u64)>,
}

impl Full {
    /// For the time of `run`, and steps that may have so many CPU workers.
    fn new(recording: &Recording, run: &RunRecord, workers: usize) -> Full {
        let meanwhile = recording.runs.iter().filter(|other| other.start <= run.end && run.asked <= other.end);
        let stretches = |(unit, occupancy): (Unit, Occupancy)| {
            let room = if unit == Unit::Compute(Device::CPU) { workers } else { 1 };
            let full = occupancy.stretches().filter(|&(_, _, count)| count >= room);
            (unit, full.map(|(from, to, _)| (from, to)).collect())
        };
        let mut stream_ends = BTreeSet::new();
        for other in meanwhile.clone() {
            let queued =
                other.spans.iter().filter(|span| other.node(span).device.gpu_index().is_some() && span.duration() > 0);
            stream_ends.extend(queued.map(|span| (other.node(span).device, span.lane, span.end)));
        }
        let units = Occupancy::by_unit(meanwhile.map(|run| &**run));
        Full { stretches: units.into_iter().map(stretches).collect(), stream_ends }
    }

    /// How much of the time from `ready` to `start` a span spent behind others on its stream, or waiting for room.
    fn held(&self, run: &RunRecord, span: &Span, ready: u64, start: u64) -> u64 {
        let device = run.node(span).device;
        let before_it = self.stream_ends.range((device, span.lane, ready)..=(device, span.lane, start)).next_back();
        let at_head = before_it.map_or(ready, |&(_, _, end)| end);
        at_head - ready + self.between(Unit::of(run, span).unwrap_or(Unit::Compute(device)), at_head, start)
    }

    /// How much of that time a copy to a GPU waited for the GPU to take on another run, and not for the link.
    fn held_back(&self, run: &RunRecord, span: &Span, ready: u64, start: u64) -> u64 {
        let Some(link @ Unit::LinkIn(device)) = Unit::of(run, span) else { return 0 };
        self.between(Unit::Compute(device), ready, start).min(start - ready - self.between(link, ready, start))
    }

    fn between(&self, unit: Unit, start: u64, end: u64) -> u64 {
        let all = self.stretches.get(&unit).map_or(&[][..], Vec::as_slice);
        let later = &all[all.partition_point(|&(_, to)| to <= start)..];
        later.iter().take_while(|&&(from, _)| from < end).map(|&(from, to)| to.min(end) - from.max(start)).sum()
    }
}

impl Gap {
    /// The sum of its parts.
    pub fn total(&self) -> Duration {
        self.dependency + self.busy_device + self.copy + self.admission + self.batch
    }

    fn plus(self, other: Gap) -> Gap {
        Gap {
            dependency: self.dependency + other.dependency,
            busy_device: self.busy_device + other.busy_device,
            copy: self.copy + other.copy,
            admission: self.admission + other.admission,
            batch: self.batch + other.batch,
        }
    }
}

/// Deeper runs count as the time of the op that started them.
const MOST_NESTED: usize = 64;

/// The critical path of a run, through its inner runs. Its steps and gaps cover the run's time exactly.
#[derive(Default)]
pub(super) struct Path<'a> {
    pub steps: Vec<PathStep>,
    /// The run and the span of each step.
    pub spans: Vec<(&'a RunRecord, Option<&'a Span>)>,
    /// The spans of the copies, and of the ops that waited for no other run.
    pub innermost: Vec<(&'a RunRecord, &'a Span)>,
    pub gaps: Gap,
}

struct Walk<'a, 'w> {
    recording: &'a Recording,
    requests: &'w Requests<'a>,
    nets: &'w Nets<'a>,
    outermost: &'a RunRecord,
    /// By the number of workers.
    full: BTreeMap<usize, Full>,
    entered: HashSet<Uuid>,
    /// The time that is accounted for. Clocks of different devices may disagree a little, and no time must count twice.
    reached: u64,
    /// Since the last step.
    gap: Gap,
    path: Path<'a>,
}

impl<'a> Path<'a> {
    pub fn of(recording: &'a Recording, requests: &Requests<'a>, nets: &Nets<'a>, run: &'a RunRecord) -> Path<'a> {
        let (full, gap, path) = Default::default();
        let (entered, reached) = (HashSet::from([run.id]), run.asked);
        let mut walk = Walk { recording, requests, nets, outermost: run, full, entered, reached, gap, path };
        walk.follow(run, run.end, 0);
        let gaps = walk.path.steps.iter().map(|step| step.gap).fold(walk.gap, Gap::plus);
        Path { gaps, ..walk.path }
    }

    pub fn parts(&self) -> Vec<PathPart> {
        let (mut parts, mut places) = (Vec::new(), BTreeMap::new());
        for PathStep { net, device, duration, gap, .. } in &self.steps {
            let place = *places.entry((net, device)).or_insert_with(|| {
                parts.push(PathPart {
                    net: net.clone(),
                    device: *device,
                    working: Duration::ZERO,
                    gap: Gap::default(),
                });
                parts.len() - 1
            });
            let part = &mut parts[place];
            (part.working, part.gap) = (part.working + *duration, part.gap.plus(*gap));
        }
        parts
    }
}

impl<'a> Walk<'a, '_> {
    /// Accounts for the time up to `time`, and gives how much that is.
    fn advance(&mut self, time: u64) -> Duration {
        let passed = time.saturating_sub(self.reached);
        self.reached += passed;
        Duration::from_nanos(passed)
    }

    /// Goes through a run that has been asked for, no further than `until`.
    fn follow(&mut self, run: &'a RunRecord, until: u64, depth: usize) {
        let (batch, admission) = (self.advance(run.closed().min(until)), self.advance(run.start.min(until)));
        self.gap = self.gap.plus(Gap { batch, admission, ..Gap::default() });
        for (wait, span) in critical_spans(run).into_iter().filter(|(_, span)| span.start <= until) {
            let (start, end, workers) = (span.start.max(self.reached), span.end.min(until), run.net.workers);
            let full = self.full.entry(workers).or_insert_with(|| Full::new(self.recording, self.outermost, workers));
            let busy = Duration::from_nanos(full.held(run, span, self.reached, start));
            let held_back = Duration::from_nanos(full.held_back(run, span, self.reached, start));
            let waited = self.advance(start);
            if run.node(span).is_copy() {
                let (queued, copying) = (busy.min(waited - held_back), self.advance(end));
                let dependency = waited - held_back - queued;
                self.gap =
                    self.gap.plus(Gap { dependency, busy_device: held_back, copy: queued + copying, ..Gap::default() });
                self.path.innermost.push((run, span));
                continue;
            }
            self.gap = self.gap.plus(Gap { dependency: waited - busy, busy_device: busy, ..Gap::default() });
            self.follow_span(run, (wait, span), end, depth);
        }
        if run.spans.is_empty() && depth > 0 {
            self.add_wait(run);
        }
        let ending = self.advance(run.end.min(until));
        self.gap.dependency += ending;
    }

    /// An op's own steps are what it did before, between and after the runs that it waited for.
    fn follow_span(&mut self, run: &'a RunRecord, (mut wait, span): Link<'a>, end: u64, depth: usize) {
        let mut awaited = self.requests.awaited_in(run, span);
        awaited.retain(|request| depth < MOST_NESTED && self.entered.insert(request.run.id));
        for request in &awaited {
            if request.asked.min(end) > self.reached {
                self.add_step(run, (wait.take(), span), request.asked.min(end));
            }
            self.follow(request.run, end, depth + 1);
        }
        if awaited.is_empty() || end > self.reached {
            self.add_step(run, (wait, span), end);
        }
        self.path.innermost.extend(awaited.is_empty().then_some((run, span)));
    }

    /// A step that takes no time, so that the wait for a run in which no op started is laid at its net's door.
    fn add_wait(&mut self, run: &'a RunRecord) {
        let first = run.net.steps.iter().find(|node| !node.is_copy());
        let step = PathStep {
            net: self.nets.name_of(run).into(),
            run: run.number,
            ops: Vec::new(),
            op_type: "nothing started".into(),
            name: String::new(),
            device: first.map_or(Device::CPU, |node| node.device),
            start: Duration::from_nanos(self.reached - self.outermost.asked),
            duration: Duration::ZERO,
            gap: std::mem::take(&mut self.gap),
            reused_name: None,
        };
        self.path.steps.push(step);
        self.path.spans.push((run, None));
    }

    fn add_step(&mut self, run: &'a RunRecord, (wait, span): Link<'a>, end: u64) {
        let node = run.node(span);
        let step = PathStep {
            net: self.nets.name_of(run).into(),
            run: run.number,
            ops: node.ops.clone(),
            op_type: node.op_type.clone(),
            name: node.name.clone(),
            device: node.device,
            start: Duration::from_nanos(self.reached - self.outermost.asked),
            duration: self.advance(end),
            gap: std::mem::take(&mut self.gap),
            reused_name: wait.filter(|wait| wait.kind == WaitKind::Reuse).map(|wait| wait.blob.clone()),
        };
        self.path.steps.push(step);
        self.path.spans.push((run, Some(span)));
    }
}
