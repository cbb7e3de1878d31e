//! One pass of list scheduling: each job in turn goes where the run can then end soonest, into a gap if one fits.

use super::problem::{HEADROOM, HOME, Job, Problem};
use super::timeline::Timeline;

/// Where and when a job runs.
#[derive(Clone, Copy, Default)]
pub struct Booking {
    pub processor: usize,
    pub lane: usize,
    pub end: f64,
    /// A processor that would have been better, but had no room.
    pub full: Option<usize>,
}

pub struct Schedule {
    /// By job.
    pub bookings: Vec<Booking>,
    pub length: f64,
}

/// The memory that a processor's jobs use.
#[derive(Clone, Copy, Default)]
struct Usage {
    staying: f64,
    /// All blobs that come and go, and the most of them that one job needs.
    passing: f64,
    largest_job: f64,
}

struct Pass<'a> {
    problem: &'a Problem,
    bookings: Vec<Booking>,
    lanes: Vec<Vec<Timeline>>,
    queues: Vec<Timeline>,
    /// For each blob, the processors that it is copied to and when it arrives.
    copies: Vec<Vec<(usize, f64)>>,
    usages: Vec<Usage>,
}

/// Schedules the jobs in `order`, in which parents come first.
///
/// `caution` is the share of short-lived blobs that is taken never to be freed. At 1 the schedule is sure to fit.
pub fn schedule(problem: &Problem, outlook: &[f64], order: &[usize], caution: f64) -> Schedule {
    let (count, kinds) = (problem.processors.len(), problem.links.len());
    let mut pass = Pass {
        problem,
        bookings: vec![Booking::default(); problem.jobs.len()],
        lanes: problem.processors.iter().map(|processor| vec![Timeline::default(); processor.lanes]).collect(),
        queues: vec![Timeline::default(); 2 * count],
        copies: vec![Vec::new(); problem.blobs.len()],
        usages: vec![Usage::default(); count],
    };
    pass.reserve_for_fixed_jobs();
    let (mut length, mut reads) = (0.0f64, Vec::new());
    for &id in order {
        let job = &problem.jobs[id];
        reads.clone_from(&job.reads);
        reads.sort_by(|&one, &other| pass.source(one).1.total_cmp(&pass.source(other).1));
        let outlook = &outlook[id * kinds..][..kinds];
        let (processor, full) = job.fixed.map_or_else(|| pass.choose(job, &reads, outlook, caution), |at| (at, None));
        pass.bookings[id] = Booking { full, ..pass.book(job, &reads, processor) };
        length = length.max(pass.bookings[id].end + outlook[problem.processors[processor].kind]);
    }
    Schedule { bookings: pass.bookings, length }
}

impl Pass<'_> {
    /// Fixed jobs cannot make way, so their weights have their room from the start.
    fn reserve_for_fixed_jobs(&mut self) {
        let Problem { jobs, blobs, .. } = self.problem;
        for (job, at) in jobs.iter().filter_map(|job| Some((job, job.fixed?))) {
            for &blob in job.reads.iter().filter(|&&blob| blobs[blob].stays && blobs[blob].writer.is_none()) {
                if self.arrival(blob, at).is_none() {
                    self.usages[at].staying += blobs[blob].bytes;
                    self.copies[blob].push((at, 0.0));
                }
            }
        }
    }

    /// Where and when a blob is written.
    fn source(&self, blob: usize) -> (usize, f64) {
        let writer = self.problem.blobs[blob].writer.map(|writer| &self.bookings[writer]);
        writer.map_or((HOME, 0.0), |booking| (booking.processor, booking.end))
    }

    /// When a blob is on a processor, if it gets there with no further copy.
    fn arrival(&self, blob: usize, at: usize) -> Option<f64> {
        let mut places = std::iter::once(self.source(blob)).chain(self.copies[blob].iter().copied());
        places.find(|&(place, _)| place == at).map(|(_, time)| time)
    }

    /// When a job could start on a processor. `copy` is told of each new copy: its blob, queue, start and length.
    fn ready(&self, job: &Job, reads: &[usize], at: usize, mut copy: impl FnMut(usize, usize, f64, f64)) -> f64 {
        let news = |&parent: &usize| {
            let Booking { processor, end, .. } = self.bookings[parent];
            end + self.problem.link(processor, at).latency
        };
        let mut ready = job.parents.iter().map(news).fold(self.problem.link(HOME, at).latency, f64::max);
        let mut last_copy = (usize::MAX, 0.0);
        for &blob in reads {
            ready = ready.max(self.arrival(blob, at).unwrap_or_else(|| {
                let ((from, written), about) = (self.source(blob), &self.problem.blobs[blob]);
                let link = self.problem.link(from, at);
                let length = if about.stays && about.writer.is_none() { 0.0 } else { link.busy_time(about.bytes) };
                let (queue, mut start) = (link.queue(from, at), written);
                if length > 0.0 {
                    start = if queue == last_copy.0 { start.max(last_copy.1) } else { start };
                    start = start.max(self.queues[queue].free_from(start, length));
                    last_copy = (queue, start + length);
                }
                copy(blob, queue, start, length);
                start + length + link.latency
            }));
        }
        ready
    }

    /// The lane on which a job starts first, and when. Of equals it is the one that is left idle for the least time.
    fn first_lane(&self, at: usize, ready: f64, cost: f64) -> (usize, f64) {
        let mut best = (0, (f64::INFINITY, 0.0));
        for (lane, line) in self.lanes[at].iter().enumerate() {
            let free = line.free_from(ready, cost);
            if (free.max(ready), -free) < best.1 {
                best = (lane, (free.max(ready), -free));
            }
            if line.is_empty() {
                break;
            }
        }
        (best.0, best.1.0)
    }

    fn usage_with(&self, job: &Job, at: usize) -> Usage {
        let (mut usage, mut own) = (self.usages[at], 0.0);
        let reads = job.reads.iter().map(|&blob| (blob, self.arrival(blob, at).is_none()));
        for (blob, is_new) in reads.chain(job.writes.iter().map(|&blob| (blob, true))) {
            let blob = &self.problem.blobs[blob];
            let total = if blob.stays { &mut usage.staying } else { &mut usage.passing };
            *total += if is_new { blob.bytes } else { 0.0 };
            own += if blob.stays { 0.0 } else { blob.bytes };
        }
        Usage { largest_job: usage.largest_job.max(own), ..usage }
    }

    /// The best processor that has room, and a better one that has none.
    fn choose(&self, job: &Job, reads: &[usize], outlook: &[f64], caution: f64) -> (usize, Option<usize>) {
        let (mut best, mut best_full) = ((f64::INFINITY, HOME), (f64::INFINITY, HOME));
        let mut unused_kind = None;
        for (at, processor) in self.problem.processors.iter().enumerate() {
            let cost = job.costs[processor.kind];
            let is_unused = at != HOME && self.lanes[at][0].is_empty() && self.usages[at].staying == 0.0;
            // Unused processors of one kind are all as good.
            let alike = (processor.kind, processor.capacity);
            if !processor.is_open || cost.is_infinite() || (is_unused && unused_kind.replace(alike) == Some(alike)) {
                continue;
            }
            let start = self.first_lane(at, self.ready(job, reads, at, |_, _, _, _| ()), cost).1;
            let end_of_all = start + cost + outlook[processor.kind];
            if end_of_all < best.0 {
                let Usage { staying, passing, largest_job } = self.usage_with(job, at);
                if staying + HEADROOM * largest_job.max(caution * passing) <= processor.capacity {
                    best = (end_of_all, at);
                } else if end_of_all < best_full.0 {
                    best_full = (end_of_all, at);
                }
            }
        }
        (best.1, (best_full.0 < best.0).then_some(best_full.1))
    }

    fn book(&mut self, job: &Job, reads: &[usize], at: usize) -> Booking {
        self.usages[at] = self.usage_with(job, at);
        let mut copies = Vec::new();
        let ready = self.ready(job, reads, at, |blob, queue, start, length| copies.push((blob, queue, start, length)));
        for (blob, queue, start, length) in copies {
            if length > 0.0 {
                self.queues[queue].book(start, length);
            }
            let latency = self.problem.link(self.source(blob).0, at).latency;
            self.copies[blob].push((at, start + length + latency));
        }
        let cost = job.costs[self.problem.processors[at].kind];
        let (lane, start) = self.first_lane(at, ready, cost);
        self.lanes[at][lane].book(ready, cost);
        Booking { processor: at, lane, end: start + cost, full: None }
    }
}
