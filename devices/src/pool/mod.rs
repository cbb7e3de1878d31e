//! The CPU's worker threads: work stealing, pieces of one op, and blocking callers who join in.
//!
//! `seats.rs` explains who may work and how sleepers are woken, and `walk.rs` how small jobs skip the queues.

mod barrier;
mod lookout;
mod seats;
mod split;
mod walk;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_deque::{Injector, Steal, Stealer};
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use seats::Seats;
use split::Split;
pub use walk::Walk;
use walk::{Lookout, Trail};

/// How long an idle worker looks for work before it sleeps. Waking it again costs some tens of microseconds.
const SEARCH_TIME: Duration = Duration::from_micros(150);
/// How many times a searcher looks for pieces between looks at the queues, which slow the queues' owners down.
const PIECE_POLLS: usize = 32;

/// TEMPORARY
pub fn knob(i: usize) -> u64 {
    static K: std::sync::LazyLock<Vec<u64>> = std::sync::LazyLock::new(|| {
        (0..10).map(|i| std::env::var(format!("K{i}")).map_or(0, |v| v.parse().unwrap())).collect()
    });
    K[i]
}

/// Something whose numbered items the pool runs.
///
/// # Safety
/// Queued items do not keep the work alive. It must keep a strong count of its own until they have all started.
pub unsafe trait Work: Send + Sync + Sized + 'static {
    /// Runs one item. It must not panic.
    fn run(work: &Arc<Self>, item: u32, worker: &Worker<'_, Self>);

    /// Whether its items are too brief to be blocking, so that more workers than cores would not help.
    fn is_brief(&self) -> bool;

    /// Deals with all the jobs of a [`Walk`] but the one at `position`, where its walker is held up.
    fn take_over(work: &Arc<Self>, position: u32);
}

/// How soon items from outside the pool are taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Before anything else. Work may look at [`Worker::has_urgent_work`] and make way.
    Urgent,
    /// Work that had begun and had to wait. It comes before new work, so that older work finishes first.
    Resumed,
    /// New work.
    Fresh,
}

type Chore<W> = Box<dyn FnOnce(&Worker<'_, W>) + Send>;

struct Job<W> {
    work: *const W,
    item: u32,
}

// SAFETY: the pointer stands for an `Arc<W>`, and `W` is `Send + Sync`.
unsafe impl<W: Work> Send for Job<W> {}

struct Seat<W> {
    index: usize,
    queue: crossbeam_deque::Worker<Job<W>>,
}

struct Shared<W: Work> {
    seats: CachePadded<Seats<Seat<W>>>,
    /// By lane.
    injected: [Injector<Job<W>>; 3],
    chores: Injector<Chore<W>>,
    stealers: Vec<Stealer<Job<W>>>,
    splits: Vec<CachePadded<Split>>,
    trails: Vec<CachePadded<Trail>>,
    /// By seat, a count that goes up as it gets on with brief work.
    beats: Vec<CachePadded<AtomicU32>>,
    lookout: Lookout,
    /// How many more seats there are than cores.
    spare_seats: usize,
    /// More would take a core from a thread that has work, or every seat from a caller who could join in.
    most_searchers: usize,
}

enum Found<W: Work> {
    Job(Job<W>),
    Chore(Chore<W>),
    Pieces(usize),
}

/// A fixed number of threads that run [`Work`].
pub struct Pool<W: Work> {
    shared: Arc<Shared<W>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// The holder of a seat, as the work it runs sees it.
pub struct Worker<'a, W: Work> {
    shared: &'a Shared<W>,
    seat: Seat<W>,
    /// The work whose item is running.
    current: Cell<*const W>,
}

/// Joins a thread, unless it is this one: the last handle to an engine may be dropped by one of its own ops.
pub fn join_unless_current(thread: JoinHandle<()>) {
    if thread.thread().id() != std::thread::current().id() {
        // A thread that panicked has already said so.
        let _ = thread.join();
    }
}

/// Work contains its own panics, but letting go of it drops users' values. The thread must not be lost.
fn contain(duty: impl FnOnce()) {
    drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(duty)));
}

/// # Safety
/// The pointer came from an `Arc` that is still alive.
unsafe fn another_count<W>(work: *const W) -> Arc<W> {
    // SAFETY: passed on to the caller.
    unsafe {
        Arc::increment_strong_count(work);
        Arc::from_raw(work)
    }
}

fn until_settled<T>(mut steal: impl FnMut() -> Steal<T>) -> Option<T> {
    std::iter::repeat_with(&mut steal).find(|attempt| !attempt.is_retry())?.success()
}

impl<W: Work> Pool<W> {
    /// Starts `workers` threads, asleep.
    pub fn new(workers: usize) -> std::io::Result<Pool<W>> {
        let seats: Vec<_> =
            (0..workers).map(|index| Seat { index, queue: crossbeam_deque::Worker::new_lifo() }).collect();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shared = Arc::new(Shared {
            stealers: seats.iter().map(|seat| seat.queue.stealer()).collect(),
            splits: seats.iter().map(|_| CachePadded::default()).collect(),
            trails: seats.iter().map(|_| CachePadded::default()).collect(),
            beats: seats.iter().map(|_| CachePadded::default()).collect(),
            lookout: Lookout::default(),
            spare_seats: workers.saturating_sub(cores),
            seats: CachePadded::new(Seats::new(seats)),
            injected: Default::default(),
            chores: Injector::new(),
            most_searchers: workers.min(cores).saturating_sub(1),
        });
        let pool = Pool { shared, threads: Mutex::default() };
        let start = |name: String, duty: fn(&Shared<W>)| {
            let shared = pool.shared.clone();
            let thread = std::thread::Builder::new().name(name).spawn(move || duty(&shared));
            thread.map(|thread| pool.threads.lock().push(thread))
        };
        (0..workers).try_for_each(|number| start(format!("ringmail-cpu-{number}"), Shared::serve))?;
        if workers > 1 {
            start("ringmail-lookout".into(), Shared::keep_watch)?;
        }
        Ok(pool)
    }

    /// The number of seats.
    pub fn workers(&self) -> usize {
        self.shared.stealers.len()
    }

    /// Queues items from outside the pool. Those of one lane start in order.
    pub fn inject(&self, work: &Arc<W>, lane: Lane, items: impl IntoIterator<Item = u32>) {
        items
            .into_iter()
            .for_each(|item| self.shared.injected[lane as usize].push(Job { work: Arc::as_ptr(work), item }));
        self.shared.seats.published(0);
    }

    /// Queues a closure. It must not panic.
    pub fn spawn(&self, chore: impl FnOnce(&Worker<'_, W>) + Send + 'static) {
        self.shared.chores.push(Box::new(chore));
        self.shared.seats.published(0);
    }

    /// Starts `items`, and works on `work` alone on this thread, in a worker's place, until `is_done`.
    ///
    /// It may return before that, when no seat is free or nothing is left for it to do. The pool then does the rest.
    pub fn join_in(
        &self,
        work: &Arc<W>,
        lane: Lane,
        mut items: impl DoubleEndedIterator<Item = u32> + ExactSizeIterator,
        is_done: impl Fn() -> bool,
    ) {
        let Some(first) = items.next() else { return };
        let has_joined = self.as_guest(work, |worker| {
            if items.len() > 0 {
                items.by_ref().rev().for_each(|item| worker.push(item));
                worker.publish(work);
            }
            W::run(work, first, worker);
            while !is_done() && (lane == Lane::Urgent || !worker.has_urgent_work()) {
                match worker.seat.queue.pop().map(Found::Job).or_else(|| worker.search_as_guest(&is_done)) {
                    Some(Found::Job(job)) if job.work == Arc::as_ptr(work) => W::run(work, job.item, worker),
                    Some(Found::Pieces(owner)) => worker.work_on_pieces(owner),
                    Some(Found::Job(job)) => return worker.seat.queue.push(job),
                    Some(Found::Chore(_)) | None => return,
                }
            }
        });
        if !has_joined {
            self.inject(work, lane, [first].into_iter().chain(items));
        }
    }

    /// Calls `duty`, which must not panic, on this thread in a worker's place. Returns `false` if no seat is free.
    #[inline]
    pub fn as_guest(&self, work: &Arc<W>, duty: impl FnOnce(&Worker<'_, W>)) -> bool {
        let shared = &*self.shared;
        let Some(seat) = shared.seats.take_as_guest() else { return false };
        let worker = Worker { shared, seat, current: Cell::new(Arc::as_ptr(work)) };
        duty(&worker);
        shared.seats.leave(worker.seat, false, || shared.has_work());
        true
    }

    /// Ends the threads once they run out of work, and waits for them.
    pub fn stop(&self) {
        self.shared.seats.close();
        self.shared.lookout.dismiss();
        let threads = std::mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(join_unless_current);
    }
}

impl<W: Work> Drop for Pool<W> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<W: Work> Shared<W> {
    fn has_outside_work(&self) -> bool {
        self.injected.iter().any(|lane| !lane.is_empty()) || !self.chores.is_empty()
    }

    fn has_work(&self) -> bool {
        self.has_outside_work()
            || self.stealers.iter().any(|stealer| !stealer.is_empty())
            || self.splits.iter().any(|split| split.is_open(None))
    }

    /// Calls `wake` with the number of seats that it must leave free.
    #[inline]
    fn wake_for(&self, is_brief: impl FnOnce() -> bool, wake: impl FnOnce(usize)) {
        let spare = if self.spare_seats > 0 && is_brief() { self.spare_seats } else { 0 };
        wake(spare);
        if spare > 0 {
            self.lookout.attend();
        }
    }

    fn serve(&self) {
        while let Some(seat) = self.seats.sleep() {
            let worker = Worker { shared: self, seat, current: Cell::new(std::ptr::null()) };
            while let Some(found) = worker.search() {
                let is_brief = || match &found {
                    // SAFETY: `Work` keeps itself alive until this item starts.
                    Found::Job(job) => unsafe { &*job.work }.is_brief(),
                    Found::Chore(_) => false,
                    Found::Pieces(_) => true,
                };
                self.wake_for(is_brief, |spare| self.seats.stop_searching(spare, || self.has_work()));
                contain(|| worker.work_from(found));
                self.seats.start_searching();
            }
            self.seats.leave(worker.seat, true, || self.has_work());
        }
    }
}

impl<W: Work> Worker<'_, W> {
    /// Queues another item of the work that is running. Call [`publish`](Self::publish) after the last.
    #[inline]
    pub fn push(&self, item: u32) {
        debug_assert!(!self.current.get().is_null());
        self.seat.queue.push(Job { work: self.current.get(), item });
    }

    /// Lets idle workers know of pushed items.
    #[inline]
    pub fn publish(&self, work: &W) {
        self.beat();
        self.shared.wake_for(|| work.is_brief(), |spare| self.shared.seats.published(spare));
    }

    #[inline]
    fn beat(&self) {
        let beats = &self.shared.beats[self.seat.index];
        beats.store(beats.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    fn work_on_pieces(&self, owner: usize) {
        self.shared.splits[owner].work_on(owner == self.seat.index, || self.beat());
    }

    /// The number of seats.
    pub fn threads(&self) -> usize {
        self.shared.stealers.len()
    }

    /// The number of this seat.
    #[inline]
    pub fn index(&self) -> usize {
        self.seat.index
    }

    /// Calls `piece` with each number below `count`, with the help of idle workers.
    pub fn split(&self, count: usize, piece: &(dyn Fn(usize) + Sync)) {
        match u32::try_from(count) {
            // SAFETY: this worker holds the seat. It is not `Sync`, so no piece can call back in here.
            Ok(count) if self.threads() > 1 => unsafe {
                self.shared.splits[self.seat.index].run(self.current.get().addr(), count, piece, || {
                    self.shared.wake_for(|| true, |spare| self.shared.seats.published(spare));
                    self.work_on_pieces(self.seat.index);
                });
            },
            _ => (0..count).for_each(piece),
        }
    }

    /// Begins a walk for the work that is running. If it `may_be_taken` and lasts far longer than `expected`, it goes to
    /// [`Work::take_over`].
    #[inline]
    pub fn begin_walk(&self, position: u32, expected: Duration, may_be_taken: bool) -> Walk<'_> {
        let lookout = (may_be_taken && self.threads() > 1).then_some(&self.shared.lookout);
        self.shared.trails[self.seat.index].begin(self.current.get().cast(), position, expected, lookout)
    }

    /// Does what was found, then whatever else is at hand.
    fn work_from(&self, first: Found<W>) {
        // One count serves all consecutive items of a work.
        let mut held: Option<Arc<W>> = None;
        let mut next = Some(first);
        while let Some(found) = next {
            self.beat();
            match found {
                Found::Job(job) => {
                    held.take_if(|work| Arc::as_ptr(work) != job.work);
                    // SAFETY: the pointer came from an `Arc`, which `Work` keeps alive until this item starts.
                    let work = held.get_or_insert_with(|| unsafe { another_count(job.work) });
                    self.current.set(job.work);
                    W::run(work, job.item, self);
                }
                Found::Chore(chore) => {
                    self.current.set(std::ptr::null());
                    chore(self);
                }
                Found::Pieces(owner) => self.work_on_pieces(owner),
            }
            next = self.take_injected(Lane::Urgent).or_else(|| self.seat.queue.pop().map(Found::Job));
        }
    }

    /// Whether items wait in the urgent lane.
    #[inline]
    pub fn has_urgent_work(&self) -> bool {
        self.watch_urgent_work()()
    }

    /// [`has_urgent_work`](Self::has_urgent_work), for a loop.
    #[inline]
    pub fn watch_urgent_work(&self) -> impl Fn() -> bool {
        let lane = &self.shared.injected[Lane::Urgent as usize];
        move || !lane.is_empty()
    }

    #[inline]
    fn take_injected(&self, lane: Lane) -> Option<Found<W>> {
        let lane = &self.shared.injected[lane as usize];
        if lane.is_empty() { None } else { until_settled(|| lane.steal()).map(Found::Job) }
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (self.seat.index + 1..self.threads()).chain(0..self.seat.index)
    }

    fn steal(&self) -> Option<Found<W>> {
        let victims = self.others().map(|other| &self.shared.stealers[other]).filter(|victim| !victim.is_empty());
        let job = victims.filter_map(|victim| until_settled(|| victim.steal_batch_and_pop(&self.seat.queue))).next()?;
        // The rest of the batch was in neither queue for a moment, so a leaver may have missed it.
        if !self.seat.queue.is_empty() {
            // SAFETY: `Work` keeps itself alive until this item starts.
            self.publish(unsafe { &*job.work });
        }
        Some(Found::Job(job))
    }

    fn find_pieces(&self, only_work: Option<usize>) -> Option<Found<W>> {
        self.others().find(|&other| self.shared.splits[other].is_open(only_work)).map(Found::Pieces)
    }

    /// Polls until `find` or an offer of pieces gives something, `gives_up` says so, or the search time is over.
    fn poll(
        &self,
        only_work: Option<usize>,
        find: impl Fn() -> Option<Found<W>>,
        gives_up: impl Fn() -> bool,
    ) -> Option<Found<W>> {
        let mut started = None;
        loop {
            if let Some(found) = find().or_else(|| self.find_pieces(only_work)) {
                return Some(found);
            }
            let searched = started.get_or_insert_with(Instant::now).elapsed();
            if searched > if knob(2) > 0 { Duration::from_micros(knob(2)) } else { SEARCH_TIME } {
                return None;
            }
            if knob(0) > 0 && searched.as_micros() as u64 + 1 >= knob(0) {
                std::thread::yield_now();
            }
            for _ in 0..if knob(1) > 0 { knob(1) as usize } else { PIECE_POLLS } {
                if gives_up() {
                    return None;
                }
                if let Some(found) = self.find_pieces(only_work) {
                    return Some(found);
                }
                std::hint::spin_loop();
            }
        }
    }

    fn search(&self) -> Option<Found<W>> {
        let shared = self.shared;
        let find = || {
            (self.take_injected(Lane::Urgent))
                .or_else(|| self.seat.queue.pop().map(Found::Job))
                .or_else(|| self.steal())
                .or_else(|| self.take_injected(Lane::Resumed))
                .or_else(|| until_settled(|| shared.chores.steal()).map(Found::Chore))
                .or_else(|| self.take_injected(Lane::Fresh))
        };
        self.poll(None, find, || shared.seats.searching() > shared.most_searchers)
    }

    fn search_as_guest(&self, is_done: impl Fn() -> bool) -> Option<Found<W>> {
        let shared = self.shared;
        let gives_up = || is_done() || shared.most_searchers == 0 || shared.has_outside_work();
        self.poll(Some(self.current.get().addr()), || self.steal(), gives_up)
    }
}
