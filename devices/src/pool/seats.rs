//! Who may work, who sleeps, and how they are woken.
//!
//! A pool of N threads has N **seats**, and only the holder of a seat runs work. A blocking caller may take a free
//! seat as a **guest**, and one thread then stays asleep. A thread that holds a seat but has no work is **searching**.
//!
//! The race to prevent is work being published just as the last searcher gives up:
//!
//! - A publisher stores the work, fences, then looks for a searcher or a free seat. With a searcher it does nothing.
//!   With none and a free seat, it **hands** that seat to a sleeper, who counts as searching from then on.
//! - Whoever stops searching or frees a seat stores that fact, fences, then looks for work. If there is some, it acts
//!   as a publisher.
//!
//! Both fences are sequentially consistent, so one comes first, and the other side sees its store. Either the
//! publisher sees that nobody searches and hands a seat, or the leaver sees the work. If no seat is free, every holder
//! will look for work before it leaves. A handed seat always finds a sleeper, as there are as many threads as seats.
//!
//! A pool may have more seats than the machine has cores, for work that blocks. Brief work would only lose by them, so
//! its publishers and searchers leave that many **spare** seats free. The pool's lookout hands those out if need be.

use std::sync::PoisonError;

use crate::sync::atomic::{AtomicUsize, Ordering, fence};
use crate::sync::{Condvar, Mutex, MutexGuard};

struct Unheld<S> {
    free: Vec<S>,
    handed: Vec<S>,
    /// The threads that wait to be woken. The last to fall asleep is woken first, as its caches are the warmest.
    asleep: Vec<usize>,
    closed: bool,
}

pub(super) struct Seats<S> {
    unheld: Mutex<Unheld<S>>,
    /// By thread.
    bells: Vec<Condvar>,
    /// The length of `Unheld::free`, for publishers to read without the lock.
    free: AtomicUsize,
    searching: AtomicUsize,
}

impl<S> Seats<S> {
    pub fn new(seats: Vec<S>) -> Seats<S> {
        Seats {
            free: AtomicUsize::new(seats.len()),
            bells: seats.iter().map(|_| Condvar::new()).collect(),
            unheld: Mutex::new(Unheld { free: seats, handed: Vec::new(), asleep: Vec::new(), closed: false }),
            searching: AtomicUsize::new(0),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Unheld<S>> {
        self.unheld.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pop_free(&self, unheld: &mut Unheld<S>) -> Option<S> {
        let seat = unheld.free.pop()?;
        self.free.store(unheld.free.len(), Ordering::Relaxed);
        Some(seat)
    }

    /// Call after publishing work.
    #[inline]
    pub fn published(&self, spare: usize) {
        self.look_again(spare, || true);
    }

    #[cold]
    fn hand_one(&self) {
        let mut unheld = self.lock();
        if let Some(seat) = self.pop_free(&mut unheld) {
            self.searching.fetch_add(1, Ordering::Relaxed);
            unheld.handed.push(seat);
            // With none asleep, one is on its way there, and looks at `handed` first.
            let sleeper = unheld.asleep.pop();
            drop(unheld);
            sleeper.into_iter().for_each(|thread| self.bells[thread].notify_one());
        }
    }

    /// Sleeps until handed a seat, and returns it searching. Gives `None` once the pool is closed.
    pub fn sleep(&self, thread: usize) -> Option<S> {
        let mut unheld = self.lock();
        loop {
            if let Some(seat) = unheld.handed.pop() {
                return Some(seat);
            }
            if unheld.closed {
                return None;
            }
            unheld.asleep.push(thread);
            unheld = self.bells[thread].wait(unheld).unwrap_or_else(PoisonError::into_inner);
            // It may have woken for no reason.
            unheld.asleep.retain(|&other| other != thread);
        }
    }

    /// A free seat for a guest, who never counts as searching.
    pub fn take_as_guest(&self) -> Option<S> {
        self.pop_free(&mut self.lock())
    }

    pub fn start_searching(&self) {
        self.searching.fetch_add(1, Ordering::Relaxed);
    }

    pub fn searching(&self) -> usize {
        self.searching.load(Ordering::Relaxed)
    }

    /// Call when a searcher has found work. Publishers may have counted on it for more than it took.
    pub fn stop_searching(&self, spare: usize, has_work: impl FnOnce() -> bool) {
        self.searching.fetch_sub(1, Ordering::Relaxed);
        self.look_again(spare, has_work);
    }

    /// Frees a seat.
    pub fn leave(&self, seat: S, was_searching: bool, has_work: impl FnOnce() -> bool) {
        let mut unheld = self.lock();
        unheld.free.push(seat);
        self.free.store(unheld.free.len(), Ordering::Relaxed);
        drop(unheld);
        if was_searching {
            self.searching.fetch_sub(1, Ordering::Relaxed);
        }
        self.look_again(0, has_work);
    }

    #[inline]
    fn look_again(&self, spare: usize, has_work: impl FnOnce() -> bool) {
        fence(Ordering::SeqCst);
        if self.free.load(Ordering::Relaxed) > spare && self.searching.load(Ordering::Relaxed) == 0 && has_work() {
            self.hand_one();
        }
    }

    /// Ends every sleep, now and later.
    pub fn close(&self) {
        self.lock().closed = true;
        self.bells.iter().for_each(Condvar::notify_one);
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::sync::Arc;
    use loom::thread;

    use super::*;

    /// A pool whose work is a count. The last job closes it, so a lost wake-up shows as a deadlock.
    struct Model {
        seats: Seats<()>,
        queued: AtomicUsize,
        unfinished: AtomicUsize,
    }

    impl Model {
        fn new(seats: usize, jobs: usize) -> Arc<Model> {
            let (queued, unfinished) = (AtomicUsize::new(0), AtomicUsize::new(jobs));
            Arc::new(Model { seats: Seats::new(vec![(); seats]), queued, unfinished })
        }

        fn has_work(&self) -> bool {
            self.queued.load(Ordering::Relaxed) > 0
        }

        fn publish(&self, jobs: usize) {
            self.queued.fetch_add(jobs, Ordering::Relaxed);
            self.seats.published(0);
        }

        fn take(&self) -> bool {
            self.queued.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |count| count.checked_sub(1)).is_ok()
        }

        fn finish_job(&self) {
            if self.unfinished.fetch_sub(1, Ordering::Relaxed) == 1 {
                self.seats.close();
            }
        }

        /// With `blocks`, the first job taken never gives its thread back.
        fn work(&self, thread: usize, blocks: bool) {
            while let Some(seat) = self.seats.sleep(thread) {
                while self.take() {
                    self.seats.stop_searching(0, || self.has_work());
                    self.finish_job();
                    if blocks {
                        return;
                    }
                    self.seats.start_searching();
                }
                self.seats.leave(seat, true, || self.has_work());
            }
        }
    }

    fn explore(seats: usize, jobs: usize, blocks: bool, publisher: fn(&Arc<Model>)) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(move || {
            let model = Model::new(seats, jobs);
            let spawn = |number| {
                let model = model.clone();
                thread::spawn(move || model.work(number, blocks))
            };
            let workers: Vec<_> = (0..seats).map(spawn).collect();
            publisher(&model);
            workers.into_iter().for_each(|worker| worker.join().unwrap());
            assert_eq!(model.unfinished.load(Ordering::Relaxed), 0);
        });
    }

    #[test]
    fn work_published_while_the_worker_parks_is_done() {
        explore(1, 2, false, |model| (0..2).for_each(|_| model.publish(1)));
    }

    #[test]
    fn a_searcher_that_takes_a_long_job_wakes_another_for_the_rest() {
        explore(2, 2, true, |model| model.publish(2));
        explore(2, 2, true, |model| (0..2).for_each(|_| model.publish(1)));
    }

    #[test]
    fn work_published_while_a_guest_holds_the_only_seat_is_done() {
        explore(1, 1, false, |model| {
            let guest = model.clone();
            let guest = thread::spawn(move || {
                if let Some(seat) = guest.seats.take_as_guest() {
                    guest.seats.leave(seat, false, || guest.has_work());
                }
            });
            model.publish(1);
            guest.join().unwrap();
        });
    }
}
