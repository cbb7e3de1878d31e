//! Time, real or virtual, and the queue of what is to happen when.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

type Event = Box<dyn FnOnce() + Send>;

/// Names a pending event. Events of one instant happen in the order they were scheduled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timer {
    due_ns: u64,
    serial: u64,
}

/// See [`Clock::mark`].
#[derive(Clone, Copy)]
pub struct Mark(Moment);

#[derive(Clone, Copy)]
enum Moment {
    Real(Instant),
    Virtual(Duration),
}

#[derive(Default)]
struct Queue {
    events: BTreeMap<Timer, Event>,
    serial: u64,
    stopped: bool,
    /// Real time: runs the events.
    thread: Option<JoinHandle<()>>,
    /// Virtual time: whether someone is running an event.
    is_stepping: bool,
    /// Virtual time: those who would run an event but found none, or found another at it.
    would_step: Vec<Waker>,
}

struct Inner {
    /// `None` under virtual time.
    epoch: Option<Instant>,
    virtual_ns: AtomicU64,
    queue: Mutex<Queue>,
}

/// A clock that runs events when they are due, one at a time.
///
/// A real clock has a thread for them. A virtual one has none: whoever waits calls [`step`](Self::step), and time
/// jumps to each event in turn.
#[derive(Clone)]
pub struct Clock(Arc<Inner>);

/// A duration in nanoseconds, or as many as fit.
#[inline]
pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Clock {
    /// A real clock's thread starts now, so that no shortage of threads can later cost a deadline.
    fn with_epoch(epoch: Option<Instant>) -> io::Result<Clock> {
        let clock = Clock(Arc::new(Inner { epoch, virtual_ns: AtomicU64::new(0), queue: Mutex::default() }));
        if !clock.is_virtual() {
            let own = Arc::downgrade(&clock.0);
            let thread = std::thread::Builder::new().name("ringmail-clock".into()).spawn(move || Clock::serve(own))?;
            clock.0.queue.lock().thread = Some(thread);
        }
        Ok(clock)
    }

    /// A clock that starts at zero.
    pub fn new(is_virtual: bool) -> io::Result<Clock> {
        Clock::with_epoch((!is_virtual).then(Instant::now))
    }

    /// A clock with the same time whose events, in real time, do not hold up this one's.
    pub fn fork(&self) -> io::Result<Clock> {
        if self.is_virtual() { Ok(self.clone()) } else { Clock::with_epoch(self.0.epoch) }
    }

    /// This moment, to measure from. That is quicker than asking twice for [`now`](Self::now).
    #[inline]
    pub fn mark(&self) -> Mark {
        Mark(if self.is_virtual() { Moment::Virtual(self.now()) } else { Moment::Real(Instant::now()) })
    }

    /// The time that has passed since a mark of this clock.
    #[inline]
    pub fn since(&self, mark: Mark) -> Duration {
        match mark.0 {
            Moment::Real(instant) => instant.elapsed(),
            Moment::Virtual(time) => self.now() - time,
        }
    }

    /// Whether time is virtual.
    #[inline]
    pub fn is_virtual(&self) -> bool {
        self.0.epoch.is_none()
    }

    /// The time since the clock started.
    #[inline]
    pub fn now(&self) -> Duration {
        self.0
            .epoch
            .map_or_else(|| Duration::from_nanos(self.0.virtual_ns.load(Ordering::Relaxed)), |epoch| epoch.elapsed())
    }

    /// Schedules `event` for `delay` from now.
    pub fn after(&self, delay: Duration, event: impl FnOnce() + Send + 'static) -> Timer {
        self.at(self.now().saturating_add(delay), event)
    }

    /// Schedules `event` for a time on this clock. After [`stop`](Self::stop) it is dropped instead.
    pub fn at(&self, due: Duration, event: impl FnOnce() + Send + 'static) -> Timer {
        let mut queue = self.0.queue.lock();
        queue.serial += 1;
        let timer = Timer { due_ns: nanos(due), serial: queue.serial };
        if queue.stopped {
            drop(queue);
            return timer;
        }
        queue.events.insert(timer, Box::new(event));
        if self.is_virtual() {
            Clock::wake_steppers(queue);
        } else if queue.events.first_key_value().is_some_and(|(first, _)| *first == timer) {
            queue.wake_thread();
        }
        timer
    }

    /// Drops an event that has not happened yet.
    pub fn cancel(&self, timer: Timer) {
        let event = self.0.queue.lock().events.remove(&timer);
        drop(event);
    }

    /// Makes an event that has not happened yet due now.
    pub fn hasten(&self, timer: Timer) {
        let event = self.0.queue.lock().events.remove(&timer);
        if let Some(event) = event {
            self.after(Duration::ZERO, event);
        }
    }

    /// When the next event is due, if there is one.
    pub fn next_due(&self) -> Option<Duration> {
        self.0.queue.lock().events.first_key_value().map(|(timer, _)| Duration::from_nanos(timer.due_ns))
    }

    /// Under virtual time, lets time pass without running an event.
    pub fn advance_to(&self, time: Duration) {
        self.0.virtual_ns.fetch_max(nanos(time), Ordering::Relaxed);
    }

    /// A number that its clones share, and no other clock has while it lasts.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// Under virtual time, runs the next event. If it cannot, it returns `false` and wakes `waker` when it might.
    pub fn step(&self, waker: &Waker) -> bool {
        let mut queue = self.0.queue.lock();
        let Some((timer, event)) = (!queue.is_stepping).then(|| queue.events.pop_first()).flatten() else {
            if !queue.would_step.iter().any(|known| known.will_wake(waker)) {
                queue.would_step.push(waker.clone());
            }
            return false;
        };
        queue.is_stepping = true;
        self.0.virtual_ns.fetch_max(timer.due_ns, Ordering::Relaxed);
        MutexGuard::unlocked(&mut queue, event);
        queue.is_stepping = false;
        Clock::wake_steppers(queue);
        true
    }

    fn wake_steppers(mut queue: MutexGuard<'_, Queue>) {
        if !queue.is_stepping && !queue.would_step.is_empty() {
            let wakers = std::mem::take(&mut queue.would_step);
            drop(queue);
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    /// The thread sleeps by parking. A thread that slept in one of `parking_lot`'s queues would still be in it in a forked
    /// child, where its memory is used again.
    fn serve(own: Weak<Inner>) {
        let _floats = crate::StandardFloats::enter();
        while let Some(wait) = own.upgrade().and_then(|inner| Clock(inner).run_due_events()) {
            std::thread::park_timeout(wait);
        }
    }

    /// Gives the time until the next event, unless the clock has stopped.
    fn run_due_events(&self) -> Option<Duration> {
        let mut queue = self.0.queue.lock();
        while !queue.stopped {
            let Some(first) = queue.events.first_entry() else { return Some(Duration::MAX) };
            let wait = Duration::from_nanos(first.key().due_ns).saturating_sub(self.now());
            if !wait.is_zero() {
                return Some(wait);
            }
            let event = first.remove();
            // An event may wake users' tasks and drop their values.
            MutexGuard::unlocked(&mut queue, || crate::contain(event));
        }
        None
    }

    /// Drops all pending events and ends the clock's thread.
    pub fn stop(&self) {
        let mut queue = self.0.queue.lock();
        queue.stopped = true;
        queue.wake_thread();
        let (events, thread) = (std::mem::take(&mut queue.events), queue.thread.take());
        drop(queue);
        drop(events);
        thread.into_iter().for_each(crate::pool::join_unless_current);
    }
}

impl Queue {
    fn wake_thread(&self) {
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.wake_thread();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn virtual_events_happen_by_time_then_in_order() {
        let clock = Clock::new(true).unwrap();
        let (sender, receiver) = mpsc::channel();
        let timers =
            [("late", 9), ("first", 2), ("cancelled", 1), ("second", 2), ("hastened", 50)].map(|(name, ms)| {
                let (sender, reader) = (sender.clone(), clock.clone());
                clock.after(Duration::from_millis(ms), move || sender.send((name, reader.now().as_millis())).unwrap())
            });
        clock.cancel(timers[2]);
        clock.hasten(timers[4]);
        while clock.step(Waker::noop()) {}
        assert_eq!(
            receiver.try_iter().collect::<Vec<_>>(),
            [("hastened", 0), ("first", 2), ("second", 2), ("late", 9)]
        );
    }

    #[test]
    fn a_real_clock_wakes_for_an_earlier_event_and_drops_the_rest_when_stopped() {
        let clock = Clock::new(false).unwrap();
        let (sender, receiver) = mpsc::channel();
        for (name, delay) in [("never", Duration::MAX), ("soon", Duration::from_millis(1))] {
            let sender = sender.clone();
            clock.after(delay, move || sender.send(name).unwrap());
        }
        drop(sender);
        assert_eq!(receiver.recv_timeout(Duration::from_secs(60)), Ok("soon"));
        clock.stop();
        assert!(receiver.recv().is_err());
    }
}
