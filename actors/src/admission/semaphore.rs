//! A semaphore whose queue has priorities, and in which nets take turns.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use ringmail_devices::Failure;
use tokio::sync::oneshot;

use crate::control::priority::Priority;
use crate::control::shut_down;
use crate::executor::background::poll_here;

/// A net's standing in a queue. Each run that it queues goes a round later, so nets that wait take turns.
#[derive(Default)]
pub(crate) struct Share(AtomicU64);

/// Priority, round, then order of arrival.
type Position = (Reverse<Priority>, u64, u64);

/// After this many runs of high priority have passed one of normal priority, it goes next.
const MOST_PASSES: u32 = 16;

#[derive(Default)]
struct State {
    permits: usize,
    taken: usize,
    waiting: BTreeMap<Position, oneshot::Sender<Permit>>,
    round: u64,
    arrivals: u64,
    passes: u32,
    is_closed: bool,
}

impl State {
    fn take_permit(&mut self) -> bool {
        let is_free = self.taken < self.permits && self.waiting.is_empty();
        self.taken += usize::from(is_free);
        is_free
    }

    /// Gives a free permit to whoever is next, if there are both.
    fn admit_next(&mut self) -> Option<oneshot::Sender<Permit>> {
        let mut position = *self.waiting.first_key_value().filter(|_| self.taken < self.permits)?.0;
        let normal = (Reverse(Priority::Normal), 0, 0)..(Reverse(Priority::Low), 0, 0);
        match self.waiting.range(normal).next() {
            Some((&passed, _)) if passed != position && self.passes < MOST_PASSES => self.passes += 1,
            Some((&passed, _)) => (position, self.passes) = (passed, 0),
            None => {}
        }
        (self.round, self.taken) = (self.round.max(position.1), self.taken + 1);
        self.waiting.remove(&position)
    }
}

/// A semaphore with priorities and fair shares.
pub(crate) struct Semaphore(Mutex<State>);

/// One of a [`Semaphore`]'s permits. Dropping it admits the next in line.
pub(crate) struct Permit(Option<Arc<Semaphore>>);

struct InLine<'a>(&'a Semaphore, Position);

impl Semaphore {
    pub fn new(permits: usize) -> Arc<Semaphore> {
        Arc::new(Semaphore(Mutex::new(State { permits, ..State::default() })))
    }

    pub fn try_enter(self: &Arc<Self>) -> Option<Permit> {
        self.0.lock().take_permit().then(|| Permit(Some(self.clone())))
    }

    pub fn taken(&self) -> usize {
        self.0.lock().taken
    }

    /// Changes the number of permits. Those who have one keep it.
    pub fn resize(self: &Arc<Self>, resize: impl FnOnce(usize) -> usize) {
        let mut state = self.0.lock();
        state.permits = resize(state.permits);
        self.fill(state);
    }

    #[inline(never)]
    fn fill<'a>(self: &'a Arc<Self>, mut state: MutexGuard<'a, State>) {
        while let Some(next) = state.admit_next() {
            // One who has just left the line gives the permit back.
            let admit = || next.send(Permit(Some(self.clone()))).map_err(|mut unwanted| unwanted.0 = None);
            let outcome = MutexGuard::unlocked(&mut state, || poll_here(admit));
            state.taken -= usize::from(outcome == Some(Err(())));
        }
    }

    /// Waits for a permit. With no `share`, equals go in order of arrival. Dropping the future leaves the line.
    pub async fn enter(self: &Arc<Self>, priority: Priority, share: Option<&Share>) -> Result<Permit, Failure> {
        let (sender, permit) = oneshot::channel();
        let _in_line = {
            let mut state = self.0.lock();
            if state.take_permit() {
                return Ok(Permit(Some(self.clone())));
            }
            if state.is_closed {
                return Err(shut_down());
            }
            // Only ever used under this lock.
            let round = share.map_or(0, |share| {
                share.0.fetch_max(state.round, Ordering::Relaxed);
                share.0.fetch_add(1, Ordering::Relaxed)
            });
            state.arrivals += 1;
            let position = (Reverse(priority), round, state.arrivals);
            state.waiting.insert(position, sender);
            InLine(self, position)
        };
        permit.await.map_err(|_| shut_down())
    }

    /// Turns away those who wait, now and later.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.is_closed = true;
        let waiting = std::mem::take(&mut state.waiting);
        drop((state, waiting));
    }
}

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.0.lock().waiting.remove(&self.1);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(semaphore) = self.0.take() {
            let mut state = semaphore.0.lock();
            state.taken -= 1;
            if !state.waiting.is_empty() {
                semaphore.fill(state);
            }
        }
    }
}
