//! What the lookout's thread does at each tick: it takes walks that are held up, and hands out spare seats.

use std::sync::atomic::Ordering;

use super::walk::Seen;
use super::{Shared, Work, another_count, contain};

impl<W: Work> Shared<W> {
    pub(super) fn keep_watch(&self) {
        let (mut walks, mut beats) = (vec![Seen::default(); self.trails.len()], vec![0; self.beats.len()]);
        self.lookout.keep_watch(
            || self.take_overdue_walks(&mut walks) | self.hand_out_spare_seat(&mut beats),
            || self.trails.iter().any(|trail| trail.is_open()) || (self.spare_seats > 0 && self.has_work()),
        );
    }

    /// Returns whether any seat has walked.
    fn take_overdue_walks(&self, seen: &mut [Seen]) -> bool {
        // SAFETY: the walker is running an item of the work, so it holds a count.
        let hold = |work: *const ()| unsafe { another_count(work.cast::<W>()) };
        let mut has_walked = false;
        for (trail, seen) in self.trails.iter().zip(seen) {
            has_walked |= trail.glance(seen);
            if trail.is_overdue(seen)
                && let Some((work, position)) = trail.take(hold)
            {
                contain(move || W::take_over(&work, position));
            }
        }
        has_walked
    }

    /// Wakes a worker if work waits while fewer than a worker per core have got anywhere. Returns whether any has.
    fn hand_out_spare_seat(&self, seen: &mut [u32]) -> bool {
        let beats = self.beats.iter().map(|beats| beats.load(Ordering::Relaxed));
        let moving =
            beats.zip(seen).map(|(beats, seen)| usize::from(std::mem::replace(seen, beats) != beats)).sum::<usize>();
        if self.spare_seats > 0 && moving + self.spare_seats < self.beats.len() && self.has_work() {
            self.seats.published(0);
        }
        self.spare_seats > 0 && moving > 0
    }
}
