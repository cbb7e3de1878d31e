//! Looks for the order in which list scheduling does best.
//!
//! The first order is by rank, as in HEFT. Then the jobs are scheduled backwards from the end, latest first, and
//! forwards again in the order that this gave, which closes gaps. When that stops helping, it starts over from ranks
//! with noise in them. The effort is bounded, so a large net gets one pass, and the result is the same every time.

use super::list::{Schedule, schedule};
use super::problem::Problem;

/// The most work for all passes together, in jobs and waits times processors.
const EFFORT: usize = 2_000_000;
const MOST_ROUNDS: usize = 100;
/// The search ends after this many fresh starts that gained nothing.
const PATIENCE: usize = 8;
/// Or when a schedule is this close to the lower bound.
const GOOD_ENOUGH: f64 = 1.02;
/// A smaller gain counts as none.
const GAIN: f64 = 0.999;

/// The jobs by falling priority. Ties keep parents first.
fn by_priority(priorities: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..priorities.len()).collect();
    order.sort_by(|&one, &other| priorities[other].total_cmp(&priorities[one]));
    order
}

/// The order for the mirror image of the problem that `schedule` is for.
fn latest_first(schedule: &Schedule) -> Vec<usize> {
    by_priority(&schedule.bookings.iter().rev().map(|booking| booking.end).collect::<Vec<_>>())
}

/// The shortest schedule found. `caution` is as for [`schedule`].
pub fn search(problem: &Problem, caution: f64) -> Schedule {
    let outlook = problem.outlook();
    let mut noise = 0u64;
    let mut start_afresh = |spread: f64| {
        let ranks = problem.ranks(|job| {
            noise = noise.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            job.least_cost() * (1.0 + spread * (noise >> 40) as f64 / f64::from(1 << 24))
        });
        schedule(problem, &outlook, &by_priority(&ranks), caution)
    };
    let mut best = start_afresh(0.0);

    let size: usize = problem.jobs.iter().map(|job| 1 + job.parents.len()).sum();
    let rounds = (EFFORT / (2 * size * problem.processors.len()).max(1)).min(MOST_ROUNDS);
    let goal = problem.lower_bound() * GOOD_ENOUGH;
    if rounds == 0 || best.length <= goal {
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
        if best.length <= goal || fruitless > PATIENCE {
            break;
        }
    }
    best
}
