//! What the runs of one replica have shown of its speed, and of how many it can do at once.

use std::time::Duration;

/// Enough runs at once to keep a GPU's kernels, its copies in both directions and the host's share all going.
const LEAST_ROOM: f64 = 4.0;
/// A run that takes at most this many times as long as one alone has not waited for others.
const UNHINDERED: f64 = 1.25;
/// A mean of intervals is over about this many times the runs in flight, as those may all end together.
const ROUNDS: f64 = 4.0;
/// An idle replica is timed again once it has been passed over this often, times how much slower it seems than the quickest.
const PASSES: f64 = 64.0;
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
    /// How long a run takes by itself, at most.
    alone: f64,
    has_run_alone: bool,
    /// The mean time from the end of one run to that of the next while it is busy, and how many that is a mean of.
    interval: f64,
    intervals: f64,
    /// How many runs it is trusted to do at once with no loss of speed, and how many in a row have had none.
    lanes: usize,
    streak: usize,
    /// How many runs have gone elsewhere since its last began.
    pub passes: u64,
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
        (self.in_flight, self.begun, self.passes) = (self.in_flight + 1, self.begun + 1, 0);
        Began { at: now, depth: self.in_flight, count: self.begun }
    }

    /// Learns from a run that has succeeded, and still counts as in flight.
    pub fn time(&mut self, began: Began, now: Duration) {
        let since = |start: Duration| now.saturating_sub(start).as_secs_f64().max(1e-9);
        let (time, depth) = (since(began.at), began.depth.max(self.in_flight));
        self.successes += 1;
        // The first run pays for compiling and for cold caches, so it only sets a limit.
        if self.successes == 1 {
            // It is trusted with two runs at once until that has been tried.
            (self.alone, self.lanes) = (time, 2);
            return;
        }
        self.intervals = (self.intervals + 1.0).min(ROUNDS * depth as f64);
        self.interval += (since(self.moved) - self.interval) / self.intervals;
        if began.depth == 1 && began.count == self.begun {
            (self.alone, self.has_run_alone) = ((self.alone + time) / 2.0, true);
        } else if time > self.alone * UNHINDERED {
            (self.lanes, self.streak) = (self.lanes.min((depth as f64 * self.alone / time) as usize), 0);
        } else {
            // One run may just have overtaken the others. If all were as quick, there is room for one more.
            self.streak += 1;
            self.lanes = self.lanes.max(if self.streak >= depth && depth > 1 { depth + 1 } else { 0 });
        }
        self.alone = self.alone.min(time).max(self.interval.min(time));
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
        let at_once = self.alone * self.rate();
        (LEAST_ROOM.max(2.0 * at_once) + self.extra_room) as usize
    }

    pub fn double_room(&mut self) {
        self.extra_room += self.in_flight as f64;
    }

    /// How many runs it can end in a second. It is zero until that is known.
    pub fn rate(&self) -> f64 {
        self.alone().map_or(0.0, |alone| self.interval.recip().max(self.lanes as f64 / alone))
    }

    /// How long a run by itself takes, once that is known.
    pub fn alone(&self) -> Option<f64> {
        (self.successes > 1).then_some(self.alone)
    }

    /// How long one more run would take to end, where the `quickest` replica takes so long for one.
    pub fn expected(&self, now: Duration, quickest: f64) -> f64 {
        let (alone, interval) = self.alone().map_or((quickest, quickest), |alone| (alone, self.rate().recip()));
        match self.in_flight {
            0 if self.alone().is_none() || self.passes as f64 > PASSES * alone / quickest => 0.0,
            0 => IDLE_DISCOUNT * if self.has_run_alone { alone } else { interval },
            // One that has stopped answering looks ever slower.
            ahead => (interval * (ahead + 1) as f64).max(alone).max(now.saturating_sub(self.moved).as_secs_f64()),
        }
    }
}
