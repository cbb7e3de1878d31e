//! Seeded histories that mix nets, replicas, sessions, pipelines, batching, swaps, cancelling, hosts and faults.
//!
//! The test kit compares each run with the sequential interpreter, and looks for leaked GPU memory. Each request is also
//! checked against what it would get alone, each error must have a cause, and the engine must end as it began.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `RINGMAIL_HISTORIES` | How many to play |
//! | `RINGMAIL_SOAK_SECONDS` | For how long to play them, if that ends first or no number is given |
//! | `RINGMAIL_SOAK_FROM` | The first seed |
//! | `RINGMAIL_SEED` | The one seed to play |

mod accidents;
mod history;
mod nets;
mod requests;
mod tally;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tally::Tally;

/// The slice that every run of the tests plays.
const USUAL_HISTORIES: u64 = 150;

fn variable(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is {text:?}, expected a number")))
}

/// Each of these has found a bug.
#[test]
fn kept_seeds() {
    // An attempt on a replica waited for its session's turn a second time.
    [19].into_iter().try_for_each(|seed| history::play(seed, &Tally::default())).unwrap();
}

#[test]
fn soak() {
    if let Some(seed) = variable("RINGMAIL_SEED") {
        return history::play(seed, &Tally::default()).unwrap();
    }
    let (first, seconds) = (variable("RINGMAIL_SOAK_FROM").unwrap_or(0), variable("RINGMAIL_SOAK_SECONDS"));
    let count = variable("RINGMAIL_HISTORIES").unwrap_or(if seconds.is_some() { u64::MAX } else { USUAL_HISTORIES });
    let (start, begun, has_failed) = (Instant::now(), AtomicU64::new(0), AtomicBool::new(false));
    let play = || {
        let tally = Tally::default();
        while !has_failed.load(Relaxed) && seconds.is_none_or(|limit| start.elapsed() < Duration::from_secs(limit)) {
            let Some(number) = Some(begun.fetch_add(1, Relaxed)).filter(|&number| number < count) else { break };
            has_failed.fetch_or(history::play(first.wrapping_add(number), &tally).is_err(), Relaxed);
        }
        tally
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let tally = std::thread::scope(|scope| {
        // The kit takes the test's name from the thread's, to say how a seed is replayed.
        let spawn = |_| std::thread::Builder::new().name("--test soak soak".into()).spawn_scoped(scope, play).unwrap();
        let players: Vec<_> = (0..threads).map(spawn).collect();
        players.into_iter().map(|player| player.join().unwrap()).fold(Tally::default(), Tally::merged)
    });
    let (played, time) = (begun.into_inner().min(count), start.elapsed());
    let rate = played as f64 / time.as_secs_f64();
    println!("{tally}{played} histories from seed {first} in {time:.1?} on {threads} threads: {rate:.1} a second");
    assert!(!has_failed.into_inner(), "a history has failed");
    let missing: Vec<_> = tally::EXPECTED.iter().filter(|name| !tally.has(name)).collect();
    assert!(played < USUAL_HISTORIES || missing.is_empty(), "these never came up: {missing:?}");
}
