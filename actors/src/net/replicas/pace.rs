//! What the runs of one replica have shown of its speed, and of how many it can do at once.

use std::time::Duration;

/// Enough runs at once to keep a GPU's kernels, its copies in both directions and the host's share all going.
const LEAST_ROOM: f64 = 4.0;
/// A run that takes at most this many times as long as one alone has not waited for others.
const UNHINDERED: f64 = 1.25;
/// The weight of the latest timing in a mean.
const WEIGHT: f64 = 1.0 / 8.0;
/// By this the room grows with each run that ends while others wait, in case the timings are out of date.
const CREEP: f64 = 1.0 / 32.0;
/// A run on an idle replica holds up no other, so that is preferred although it is a little slower.
const IDLE_DISCOUNT: f64 = 0.7;

/// How a run found its replica.
#[derive(Clone, Copy)]
pub(super) struct Began {
    at: Duration,
    /// The runs in flight, with this one.
    depth: usize,
    /// The runs that had begun, with this one.
    count: u64,
}

/// Times are in seconds.
#[derive(Default)]
pub(super) struct Pace {
    pub in_flight: usize,
    pub successes: u64,
    begun: u64,
    /// How long a run takes by itself. It is zero until one has been timed.
    alone: f64,
    /// The time from the end of one run to that of the next, while there are enough.
    interval: f64,
    /// Room beyond what the timings call for. It lasts until the replica is idle.
    extra_room: f64,
    /// When a run last ended, or began on the idle replica.
    moved: Duration,
}

impl Pace {
    pub fn begin(&mut self, now: Duration) -> Began {
        if self.in_flight == 0 {
            self.moved = now;
        }
        (self.in_flight, self.begun) = (self.in_flight + 1, self.begun + 1);
        Began { at: now, depth: self.in_flight, count: self.begun }
    }

    /// Learns from a run that has succeeded, and still counts as in flight.
    pub fn time(&mut self, began: Began, now: Duration) {
        self.successes += 1;
        // The first run pays for compiling and for cold caches.
        if self.successes == 1 {
            return;
        }
        let time = now.saturating_sub(began.at).as_secs_f64().max(1e-9);
        let depth = (began.depth + self.in_flight) as f64 / 2.0;
        if self.alone == 0.0 {
            (self.alone, self.interval) = (time, time / depth);
        } else if began.depth == 1 && began.count == self.begun {
            let alone = self.alone + (time - self.alone) / 2.0;
            (self.alone, self.interval) = (alone, self.interval * alone / self.alone);
        } else if time <= self.alone * UNHINDERED && began.depth.min(self.in_flight) > 1 {
            // It has not reached its limit, so it is trusted with one more.
            self.interval += (self.interval.min(time / (depth + 1.0)) - self.interval) / 2.0;
        } else {
            self.interval += (time / depth - self.interval) * WEIGHT;
        }
        self.alone = self.alone.min(time).max(self.interval);
    }

    pub fn end(&mut self, now: Duration, are_others_waiting: bool) {
        (self.in_flight, self.moved) = (self.in_flight - 1, now);
        if are_others_waiting {
            self.extra_room += CREEP;
        } else if self.in_flight == 0 {
            self.extra_room = 0.0;
        }
    }

    /// How many runs it should have in flight at most.
    pub fn room(&self) -> usize {
        let at_once = if self.alone > 0.0 { self.alone / self.interval } else { 1.0 };
        (LEAST_ROOM.max(2.0 * at_once) + self.extra_room) as usize
    }

    pub fn double_room(&mut self) {
        self.extra_room += self.in_flight as f64;
    }

    /// How many runs it ends in a second, as far as is known.
    pub fn rate(&self) -> f64 {
        if self.alone > 0.0 { 1.0 / self.interval } else { 0.0 }
    }

    /// How long a run by itself takes, if one has been timed.
    pub fn alone(&self) -> Option<f64> {
        (self.alone > 0.0).then_some(self.alone)
    }

    /// How long one more run would take to end. A replica that has not been timed is taken to be `like` that of a run.
    pub fn expected(&self, now: Duration, like: f64) -> f64 {
        let (alone, interval) = self.alone().map_or((like, like), |alone| (alone, self.interval));
        match self.in_flight {
            0 if self.alone().is_none() => 0.0,
            0 => alone * IDLE_DISCOUNT,
            // One that has stopped answering looks ever slower.
            ahead => (interval * (ahead + 1) as f64).max(alone).max(now.saturating_sub(self.moved).as_secs_f64()),
        }
    }
}
