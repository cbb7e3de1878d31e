//! Cuts a net into stages for throughput: runs of consecutive jobs, one on each device, of which the slowest is as quick as
//! can be.
//!
//! A stage's time includes the copies into it. They do overlap with other runs, but counting them puts the cuts where little
//! crosses, which is between layers rather than inside what could be fused.

use super::list::Booking;
use super::problem::{HOME, Problem};

/// The most work for one cutting, in operands of jobs times the places that are tried for a cut.
const EFFORT: usize = 20_000_000;
const MOST_CUTS: usize = 1024;

/// What one stage would need.
#[derive(Clone)]
struct Stage {
    /// Its time on each kind of processor.
    times: Vec<f64>,
    /// What it reads of earlier stages and of the inputs.
    arriving: f64,
    weights: f64,
    /// The most that one of its jobs has in use, weights apart.
    largest_job: f64,
}

struct Cutting<'a> {
    problem: &'a Problem,
    /// For each blob, whether it is the same in every run.
    constants: &'a [bool],
}

impl Cutting<'_> {
    /// Whether the job runs once, ahead of the runs.
    fn is_folded(&self, job: usize) -> bool {
        let writes = &self.problem.jobs[job].writes;
        !writes.is_empty() && writes.iter().all(|&blob| self.constants[blob])
    }

    /// Where a stage may start, and the end. In a large net, each is the place in its stretch where the fewest bytes cross.
    fn cuts(&self) -> Vec<usize> {
        let Problem { jobs, blobs, processors, .. } = self.problem;
        let size: usize = jobs.iter().map(|job| 1 + job.reads.len() + job.writes.len()).sum();
        let most = (EFFORT / size.max(1)).min(MOST_CUTS).max(2 * processors.len());
        let (mut changes, mut is_read) = (vec![0.0; jobs.len() + 1], vec![false; blobs.len()]);
        for (id, job) in jobs.iter().enumerate().rev() {
            for &blob in job.reads.iter().filter(|&&blob| !self.constants[blob]) {
                if let Some(writer) = blobs[blob].writer.filter(|_| !std::mem::replace(&mut is_read[blob], true)) {
                    changes[writer + 1] += blobs[blob].bytes;
                    changes[id + 1] -= blobs[blob].bytes;
                }
            }
        }
        let crossing = changes.iter().scan(0.0, |bytes, change| {
            *bytes += change;
            Some(*bytes)
        });
        let inner: Vec<(usize, f64)> = crossing.enumerate().take(jobs.len()).skip(1).collect();
        let narrowest = |stretch: &[(usize, f64)]| stretch.iter().min_by(|a, b| a.1.total_cmp(&b.1)).map(|it| it.0);
        let inner = inner.chunks(jobs.len().div_ceil(most).max(1)).filter_map(narrowest);
        [0].into_iter().chain(inner).chain([jobs.len()]).collect()
    }

    /// The stages from the first of `cuts` to each of the others.
    fn stages_from(&self, cuts: &[usize]) -> Vec<Stage> {
        let Problem { jobs, blobs, links, .. } = self.problem;
        let mut stage = Stage { times: vec![0.0; links.len()], arriving: 0.0, weights: 0.0, largest_job: 0.0 };
        let mut is_here = vec![false; blobs.len()];
        let extend = |ends: &[usize]| {
            for job in (ends[0]..ends[1]).filter(|&id| !self.is_folded(id)).map(|id| &jobs[id]) {
                let is_free = job.fixed.is_none();
                for (time, cost) in stage.times.iter_mut().zip(&job.costs).filter(|it| is_free && it.1.is_finite()) {
                    *time += cost;
                }
                let mut passing = 0.0;
                for (at, &blob) in job.reads.iter().chain(&job.writes).enumerate().filter(|_| is_free) {
                    let (bytes, is_new) = (blobs[blob].bytes, !std::mem::replace(&mut is_here[blob], true));
                    if self.constants[blob] || blobs[blob].stays {
                        stage.weights += if is_new { bytes } else { 0.0 };
                    } else {
                        passing += bytes;
                        stage.arriving += if is_new && at < job.reads.len() { bytes } else { 0.0 };
                    }
                }
                stage.largest_job = stage.largest_job.max(passing);
            }
            stage.clone()
        };
        cuts.windows(2).map(extend).collect()
    }
}

/// A processor for each job, with the stages on some of `devices` in their order, unless none fit.
///
/// Each device keeps room for `copies` times what comes and goes in a stage. `constants` tells the blobs that do not.
pub(super) fn cut(problem: &Problem, constants: &[bool], devices: &[usize], copies: f64) -> Option<Vec<Booking>> {
    let cutting = Cutting { problem, constants };
    let cuts = cutting.cuts();
    // For each number of devices and each cut: the slowest stage before it, and the cut at which the last stage starts.
    let mut best = vec![vec![(f64::INFINITY, 0); cuts.len()]; devices.len() + 1];
    best[0][0].0 = 0.0;
    for start in 0..cuts.len() {
        let stages = cutting.stages_from(&cuts[start..]);
        for (used, &at) in devices.iter().enumerate() {
            let (processor, before) = (&problem.processors[at], best[used][start].0);
            let from = used.checked_sub(1).filter(|_| start > 0).map_or(HOME, |previous| devices[previous]);
            let time = |stage: &Stage| {
                stage.times[processor.kind] / processor.lanes as f64 + problem.link(from, at).busy_time(stage.arriving)
            };
            let fits =
                |stage: &&Stage| stage.weights + copies * (stage.largest_job + stage.arriving) <= processor.capacity;
            // A device may also be left out.
            for (length, time) in [0.0].into_iter().chain(stages.iter().take_while(fits).map(time)).enumerate() {
                let known = &mut best[used + 1][start + length];
                if before.max(time) < known.0 {
                    *known = (before.max(time), start);
                }
            }
        }
    }
    let (mut end, mut bookings) = (cuts.len() - 1, vec![Booking::default(); problem.jobs.len()]);
    if best[devices.len()][end].0.is_infinite() {
        return None;
    }
    for (used, &at) in devices.iter().enumerate().rev() {
        let start = best[used + 1][end].1;
        for (job, booking) in problem.jobs.iter().zip(&mut bookings).take(cuts[end]).skip(cuts[start]) {
            let can_run = job.costs[problem.processors[at].kind].is_finite();
            booking.processor = job.fixed.unwrap_or(if can_run { at } else { HOME });
        }
        end = start;
    }
    Some(bookings)
}
