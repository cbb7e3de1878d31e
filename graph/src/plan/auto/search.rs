//! Looks for the order in which list scheduling does best.
//!
//! The first order is by rank, as in HEFT. Then the jobs are scheduled backwards from the end, latest first, and
//! forwards again in the order that this gave, which closes gaps. When that stops helping, it starts over from ranks
//! with noise in them. If that leaves something to gain, it is repeated with the jobs in the order in which eager workers
//! would take them. The effort is bounded, so a large net gets one pass, and the result is the same every time.

use std::ops::RangeInclusive;

use super::list::{Schedule, schedule};
use super::problem::{Job, Problem};
use super::replay::{Work, replay};
use crate::plan::Lists;

/// The most work for all passes of one search together, in jobs and waits times processors.
const EFFORT: usize = 2_000_000;
const MOST_ROUNDS: usize = 100;
/// The search ends after this many fresh starts that gained nothing.
const PATIENCE: usize = 8;
/// Or when a schedule is this close to the lower bound.
const GOOD_ENOUGH: f64 = 1.02;
/// The eager order ignores copies. It is given up at once if they leave it this far behind.
const HOPELESS: f64 = 1.05;
/// A smaller gain counts as none.
const GAIN: f64 = 0.999;

/// The jobs by falling priority. Ties keep parents first.
fn by_priority(priorities: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..priorities.len()).collect();
    order.sort_by(|&one, &other| priorities[other].total_cmp(&priorities[one]));
    order
}

/// The order in which the jobs start if data costs nothing to move, and no lane idles while one is ready.
///
/// Booking by rank alone leaves gaps too short to fill where a net widens, as urgent jobs take the lanes ahead of time.
fn eagerly(problem: &Problem, ranks: &[f64]) -> Vec<usize> {
    let work = |(job, &priority): (&Job, &f64)| Work { unit: 0, delay: 0.0, time: job.least_cost(), priority };
    let works: Vec<_> = problem.jobs.iter().zip(ranks).map(work).collect();
    let mut parents = Lists::default();
    problem
        .jobs
        .iter()
        .for_each(|job| parents.push(&job.parents.iter().map(|&parent| parent as u32).collect::<Vec<_>>()));
    let spans = replay(&works, &parents, vec![problem.lanes()]);
    by_priority(&spans.iter().map(|(start, _)| -start).collect::<Vec<_>>())
}

/// The order for the mirror image of the problem that `schedule` is for.
fn latest_first(schedule: &Schedule) -> Vec<usize> {
    by_priority(&schedule.bookings.iter().rev().map(|booking| booking.end).collect::<Vec<_>>())
}

/// The shortest schedule found. `caution` is as for [`schedule`].
pub fn search(problem: &Problem, caution: f64) -> Schedule {
    let size: usize = problem.jobs.iter().map(|job| 1 + job.parents.len()).sum();
    let rounds = (EFFORT / (2 * size * problem.processors.len()).max(1)).min(MOST_ROUNDS);
    let goal = problem.lower_bound() * GOOD_ENOUGH;
    let by_rank = search_from(problem, caution, rounds, goal..=f64::INFINITY, by_priority);
    if rounds == 0 || by_rank.length <= goal {
        return by_rank;
    }
    let eager =
        search_from(problem, caution, rounds, goal..=by_rank.length * HOPELESS, |ranks| eagerly(problem, ranks));
    if eager.length < by_rank.length * GAIN { eager } else { by_rank }
}

/// Goes on for as long as the best length is `worth_improving`. `order_of` makes an order from ranks.
fn search_from(
    problem: &Problem,
    caution: f64,
    rounds: usize,
    worth_improving: RangeInclusive<f64>,
    order_of: impl Fn(&[f64]) -> Vec<usize>,
) -> Schedule {
    let outlook = problem.outlook();
    let mut noise = 0u64;
    let mut start_afresh = |spread: f64| {
        let ranks = problem.ranks(|job| {
            noise = noise.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            job.least_cost() * (1.0 + spread * (noise >> 40) as f64 / f64::from(1 << 24))
        });
        schedule(problem, &outlook, &order_of(&ranks), caution)
    };
    let mut best = start_afresh(0.0);
    if rounds == 0 || !worth_improving.contains(&best.length) {
        return best;
    }
    let mirror = problem.mirrored();
    let mirror_outlook = mirror.outlook();
    let (mut order, mut length, mut fruitless) = (latest_first(&best), best.length, 0);
    for _ in 0..rounds {
        let backwards = schedule(&mirror, &mirror_outlook, &order, caution);
        let mut next = schedule(problem, &outlook, &latest_first(&backwards), caution);
        if next.length > length * GAIN {
            fruitless += 1;
            next = start_afresh(2.0);
        }
        (order, length) = (latest_first(&next), next.length);
        if length < best.length * GAIN {
            (best, fruitless) = (next, 0);
        }
        if !worth_improving.contains(&best.length) || fruitless > PATIENCE {
            break;
        }
    }
    best
}
