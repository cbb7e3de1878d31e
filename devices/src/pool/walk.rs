//! Walks: lists of small jobs that one worker does in order, and that are taken from it if it is held up.
//!
//! A walk saves the queueing and counting between its jobs, but a job that turns out slow, or waits for a later one,
//! would keep the rest from idle workers. So a **lookout** thread glances at each seat every tick, and **takes** a
//! walk that has outstayed its patience. The walker keeps the job it is at, and the lookout deals with the others.
//!
//! Both must agree on which job that is, at no cost to the walker:
//!
//! - Before each job, and at the end, the walker stores its position, passes a light fence and looks at `is_wanted`.
//!   If that is set it stops, and asks under the lock what was taken.
//! - The lookout locks, sets `is_wanted`, passes a heavy fence and reads the position.
//!
//! One of the two sees the other's store. So the walker starts no job beyond the position that the lookout read, and
//! does not leave a walk that the lookout found open before the lookout has unlocked.
//!
//! The lookout sleeps when there has been no walk for a while. The same pair of fences makes sure that a new walker
//! sees that it is off duty, or that it sees the walk.

use std::sync::PoisonError;
use std::time::Duration;

use super::barrier::{self, LightFence};
use crate::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use crate::sync::{Condvar, Mutex, MutexGuard};

/// How often the lookout glances.
const TICK: Duration = Duration::from_millis(1);
/// How many ticks with no walk send it off duty. Calling it back costs a walker some microseconds.
const QUIET_TICKS: u32 = 10;
/// The position between walks.
const CLOSED: u32 = u32::MAX;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a seat shows of its walks.
pub(super) struct Trail {
    position: AtomicU32,
    is_wanted: AtomicBool,
    /// Counts the walks, so that a glance tells one long walk from many short ones.
    serial: AtomicU32,
    patience_ticks: AtomicU32,
    work: AtomicPtr<()>,
    taken_at: Mutex<Option<u32>>,
}

impl Default for Trail {
    fn default() -> Trail {
        Trail {
            position: AtomicU32::new(CLOSED),
            is_wanted: AtomicBool::new(false),
            serial: AtomicU32::new(0),
            patience_ticks: AtomicU32::new(0),
            work: AtomicPtr::new(std::ptr::null_mut()),
            taken_at: Mutex::new(None),
        }
    }
}

/// The walk that the lookout last saw at a seat, and for how many ticks since.
#[derive(Clone, Default)]
pub(super) struct Seen {
    serial: u32,
    ticks: u32,
}

/// A walk under way. It must be [`end`](Self::end)ed.
#[must_use]
#[derive(Clone, Copy)]
pub struct Walk<'a> {
    trail: &'a Trail,
    fence: LightFence,
}

impl Walk<'_> {
    /// Moves to the job at `position`. If this gives `false`, the job must not be started before the walk has ended.
    #[inline(always)]
    pub fn advance(&self, position: u32) -> bool {
        // Release: whoever takes the walk hands on what the earlier jobs wrote.
        self.trail.position.store(position, Ordering::Release);
        self.fence.pass();
        !self.trail.is_wanted.load(Ordering::Relaxed)
    }

    /// Whether advancing takes no real fence.
    #[inline]
    pub fn is_light(&self) -> bool {
        self.fence.is_light()
    }

    /// The same walk, which must be light, in a form by which the compiler knows that.
    #[inline(always)]
    pub fn as_light(self) -> Self {
        assert!(self.is_light());
        self
    }

    /// The latest position.
    #[inline]
    pub fn position(&self) -> u32 {
        self.trail.position.load(Ordering::Relaxed)
    }

    /// Ends the walk. If it was taken, gives the position whose job stays with the walker, started or not.
    #[inline]
    pub fn end(self) -> Option<u32> {
        if self.advance(CLOSED) {
            return None;
        }
        let mut taken_at = lock(&self.trail.taken_at);
        self.trail.is_wanted.store(false, Ordering::Relaxed);
        taken_at.take()
    }
}

impl Trail {
    /// Begins a walk at `position`, on behalf of `work`. With no `lookout` it is never taken.
    #[inline]
    pub fn begin(&self, work: *const (), position: u32, expected: Duration, lookout: Option<&Lookout>) -> Walk<'_> {
        let ticks = 1 + 2 * expected.as_micros() / TICK.as_micros();
        let patience = lookout.and(u32::try_from(ticks).ok()).unwrap_or(u32::MAX);
        self.work.store(work.cast_mut(), Ordering::Relaxed);
        self.patience_ticks.store(patience, Ordering::Relaxed);
        self.serial.store(self.serial.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        let walk = Walk { trail: self, fence: LightFence::new() };
        // The walker asks again before its first job.
        walk.advance(position);
        lookout.into_iter().for_each(Lookout::attend);
        walk
    }

    pub fn is_open(&self) -> bool {
        self.position.load(Ordering::Relaxed) != CLOSED
    }

    /// The lookout's glance at each tick. Returns whether the seat has walked since the last.
    pub fn glance(&self, seen: &mut Seen) -> bool {
        let serial = self.serial.load(Ordering::Relaxed);
        let (is_new, is_open) = (std::mem::replace(&mut seen.serial, serial) != serial, self.is_open());
        seen.ticks = if is_open && !is_new { seen.ticks.saturating_add(1) } else { 0 };
        is_new || is_open
    }

    pub fn is_overdue(&self, seen: &Seen) -> bool {
        seen.ticks >= self.patience_ticks.load(Ordering::Relaxed).max(1)
    }

    /// Takes the walk that is under way, if any. `hold` gets its work, while the walker is sure to be at it.
    pub fn take<T>(&self, hold: impl FnOnce(*const ()) -> T) -> Option<(T, u32)> {
        let mut taken_at = lock(&self.taken_at);
        if taken_at.is_some() {
            return None;
        }
        self.is_wanted.store(true, Ordering::Relaxed);
        let position = if barrier::heavy() { self.position.load(Ordering::Acquire) } else { CLOSED };
        *taken_at = (position != CLOSED).then_some(position);
        self.is_wanted.store(taken_at.is_some(), Ordering::Relaxed);
        taken_at.map(|position| (hold(self.work.load(Ordering::Relaxed)), position))
    }
}

/// The state of the lookout's thread.
pub(super) struct Lookout {
    is_on_duty: AtomicBool,
    is_dismissed: Mutex<bool>,
    bell: Condvar,
}

impl Default for Lookout {
    fn default() -> Lookout {
        Lookout { is_on_duty: AtomicBool::new(false), is_dismissed: Mutex::new(false), bell: Condvar::new() }
    }
}

impl Lookout {
    /// Call after storing what needs the lookout, and passing a fence.
    #[inline]
    pub fn attend(&self) {
        if !self.is_on_duty.load(Ordering::Relaxed) {
            self.call();
        }
    }

    #[cold]
    fn call(&self) {
        let held = lock(&self.is_dismissed);
        self.is_on_duty.store(true, Ordering::Relaxed);
        drop(held);
        self.bell.notify_one();
    }

    pub fn dismiss(&self) {
        *lock(&self.is_dismissed) = true;
        self.bell.notify_one();
    }

    /// Sleeps until there is a walk to look at. Returns `false` once dismissed.
    fn wait_for_duty(&self) -> bool {
        let mut is_dismissed = lock(&self.is_dismissed);
        while !*is_dismissed && !self.is_on_duty.load(Ordering::Relaxed) {
            is_dismissed = self.bell.wait(is_dismissed).unwrap_or_else(PoisonError::into_inner);
        }
        !*is_dismissed
    }

    fn go_off_duty(&self, is_needed: impl FnOnce() -> bool) {
        self.is_on_duty.store(false, Ordering::Relaxed);
        if !barrier::heavy() || is_needed() {
            self.is_on_duty.store(true, Ordering::Relaxed);
        }
    }

    /// Returns `false` once dismissed.
    fn wait_a_tick(&self) -> bool {
        let is_dismissed = lock(&self.is_dismissed);
        !*is_dismissed && !*self.bell.wait_timeout(is_dismissed, TICK).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Keeps watch until dismissed. `glance` is called at each tick, and says whether anything was going on.
    pub fn keep_watch(&self, mut glance: impl FnMut() -> bool, is_needed: impl Fn() -> bool) {
        while self.wait_for_duty() {
            // Walkers use real fences until the first heavy one.
            barrier::heavy();
            let mut quiet_ticks = 0;
            while quiet_ticks < QUIET_TICKS && self.wait_a_tick() {
                quiet_ticks = if glance() { 0 } else { quiet_ticks + 1 };
            }
            self.go_off_duty(&is_needed);
        }
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    #[test]
    fn each_job_of_a_walk_is_done_once_and_the_taker_sees_the_earlier_ones() {
        const JOBS: u32 = 3;
        loom::model(|| {
            let shared = Arc::new((Trail::default(), [0; JOBS as usize].map(UnsafeCell::new)));
            // SAFETY: loom fails the test if an access races with another.
            let add = |jobs: &[UnsafeCell<u32>], job: u32, by: u32| unsafe {
                jobs[job as usize].with_mut(|count| {
                    *count += by;
                    *count
                })
            };
            let theirs = shared.clone();
            let lookout = thread::spawn(move || {
                let (trail, jobs) = &*theirs;
                if let Some((_, position)) = trail.take(|_| ()) {
                    (0..position).for_each(|done| assert_eq!(add(jobs, done, 0), 1));
                    (position + 1..JOBS).for_each(|left| _ = add(jobs, left, 1));
                }
            });
            let (trail, jobs) = &*shared;
            let walk = trail.begin(std::ptr::null(), 0, Duration::ZERO, None);
            let started = (0..JOBS).take_while(|&job| walk.advance(job)).map(|job| add(jobs, job, 1)).count() as u32;
            let own_end = walk.end().map_or(JOBS, |position| position + 1);
            (started..own_end).for_each(|job| _ = add(jobs, job, 1));
            lookout.join().unwrap();
            (0..JOBS).for_each(|job| assert_eq!(add(jobs, job, 0), 1));
        });
    }

    #[test]
    fn a_walk_that_begins_as_the_lookout_leaves_calls_it_back() {
        loom::model(|| {
            let shared = Arc::new((Trail::default(), Lookout::default()));
            shared.1.call();
            let theirs = shared.clone();
            let lookout = thread::spawn(move || {
                theirs.1.go_off_duty(|| theirs.0.is_open());
                assert!(theirs.1.wait_for_duty());
            });
            let walk = shared.0.begin(std::ptr::null(), 0, Duration::ZERO, Some(&shared.1));
            lookout.join().unwrap();
            assert_eq!(walk.end(), None);
        });
    }
}
