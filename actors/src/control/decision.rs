//! The one path by which a run ends.
//!
//! An op's error or panic, a cancel, a deadline, a lost device and shutdown all call [`Control::fail`]. Success calls
//! [`Control::commit`]. The first call decides, and later ones do nothing.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ringmail_devices::{ErrorKind, Failure, Value, contain};

use super::sync::{AtomicBool, Mutex};

/// A successful run's results.
pub(crate) struct Finished {
    pub outputs: Vec<Value>,
    /// The published state, on the host where there is a copy, if the audit wants it.
    pub state: Vec<Value>,
}

/// Logs an event inside the run's span, from whichever thread.
type Logger = Box<dyn FnOnce(&dyn Fn()) + Send>;

/// Sees the answer before the caller does, and may change it.
type LastWord = Box<dyn FnOnce(&mut Result<Finished, Failure>) + Send>;

#[derive(Default)]
struct State {
    is_decided: bool,
    answer: Option<Result<Finished, Failure>>,
    failure: Option<Box<Failure>>,
    logger: Option<Logger>,
    caller: Option<Waker>,
    /// The runs that its ops have started.
    inner: Vec<Weak<Control>>,
    on_stop: Vec<Box<dyn FnOnce() + Send>>,
    last_word: Option<LastWord>,
}

/// Shared by a run, its branches, its caller and whatever may stop it.
#[derive(Default)]
pub struct Control {
    stopped: AtomicBool,
    answered: AtomicBool,
    state: Mutex<State>,
    /// Not `parking_lot`'s: a thread asleep in one of its queues would still be there in a forked child.
    sleepers: (std::sync::Mutex<bool>, Condvar),
}

fn outer_failed() -> Failure {
    Failure::new(ErrorKind::Cancelled, "the run whose op started this one has failed")
}

impl Control {
    /// Whether the run has failed. An op's descendants see its failure, because it comes before their release.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn is_answered(&self) -> bool {
        self.answered.load(Ordering::Relaxed)
    }

    /// Spins until the run is answered or `is_too_late`. That only saves a wake-up: the answer is taken as usual.
    #[inline]
    pub(crate) fn spin_for_answer(&self, mut is_too_late: impl FnMut() -> bool) {
        while !self.is_answered() && !is_too_late() {
            std::hint::spin_loop();
        }
    }

    /// Fails the run, unless it is decided: wakes waiting ops and answers the caller.
    pub fn fail(&self, failure: Failure) {
        // A list in place of recursion, as runs may be nested deeply.
        let mut inner = self.fail_alone(failure);
        while let Some(next) = inner.pop() {
            inner.extend(next.upgrade().map(|next| next.fail_alone(outer_failed())).unwrap_or_default());
        }
    }

    /// Gives the inner runs that must fail too, with the first of them last.
    fn fail_alone(&self, failure: Failure) -> Vec<Weak<Control>> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.is_decided, true) {
            return Vec::new();
        }
        self.stopped.store(true, Ordering::Relaxed);
        state.failure = Some(Box::new(failure.clone()));
        let (on_stop, logger) = (std::mem::take(&mut state.on_stop), state.logger.take());
        let mut inner = std::mem::take(&mut state.inner);
        drop(state);
        if self.sleepers.0.lock().is_ok_and(|has_slept| *has_slept) {
            self.sleepers.1.notify_all();
        }
        on_stop.into_iter().for_each(|wake| wake());
        if let Some(definition) = &failure.definition {
            let log = || tracing::error!(op = failure.op, "an op failed; its definition is {{ {definition} }}");
            logger.map_or_else(log, |logger| logger(&log));
        }
        self.answer(Err(failure));
        inner.reverse();
        inner
    }

    /// Has a run that one of this one's ops has started fail if this one does.
    pub(crate) fn take_along(&self, inner: &Arc<Control>) {
        let mut state = self.state.lock();
        // Forgetting those that have ended only when the list is full keeps a wide fan-out linear.
        if state.inner.len() == state.inner.capacity() {
            state.inner.retain(|earlier| earlier.strong_count() > 0);
            let live = state.inner.len();
            state.inner.reserve(live);
        }
        state.inner.push(Arc::downgrade(inner));
        drop(state);
        if self.is_stopped() {
            inner.fail(outer_failed());
        }
    }

    /// Why the run failed, if it has.
    pub(crate) fn failure(&self) -> Option<Box<Failure>> {
        self.state.lock().failure.clone()
    }

    pub(crate) fn log_with(&self, logger: Logger) {
        self.state.lock().logger = Some(logger);
    }

    /// Decides that the run succeeds, unless it has failed. The caller of this must then `answer`.
    pub(crate) fn commit(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().is_decided, true)
    }

    /// Has `last_word` see the answer first. It is dropped if the run has already failed.
    pub(crate) fn before_answer(&self, last_word: impl FnOnce(&mut Result<Finished, Failure>) + Send + 'static) {
        let mut state = self.state.lock();
        if !state.is_decided {
            state.last_word = Some(Box::new(last_word));
        }
    }

    pub(crate) fn answer(&self, mut answer: Result<Finished, Failure>) {
        let mut state = self.state.lock();
        if let Some(last_word) = state.last_word.take() {
            drop(state);
            // It may drop users' values.
            contain(|| last_word(&mut answer));
            state = self.state.lock();
        }
        state.answer = Some(answer);
        let caller = state.caller.take();
        drop(state);
        self.answered.store(true, Ordering::Relaxed);
        // The waker is the user's, and the run's end must go on.
        contain(|| caller.into_iter().for_each(Waker::wake));
    }

    #[inline]
    pub(crate) fn take_answer(&self) -> Option<Result<Finished, Failure>> {
        self.state.lock().answer.take()
    }

    pub(crate) fn poll_answer(&self, cx: &mut Context<'_>) -> Poll<Result<Finished, Failure>> {
        let mut state = self.state.lock();
        state.answer.take().map_or_else(
            || {
                state.caller = Some(cx.waker().clone());
                Poll::Pending
            },
            Poll::Ready,
        )
    }

    /// Calls `wake` when the run fails, which may be now.
    pub fn on_stop(&self, wake: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if self.is_stopped() {
            drop(state);
            wake();
        } else {
            state.on_stop.push(Box::new(wake));
        }
    }

    /// Blocks for `duration` of real time, or until the run fails.
    pub(crate) fn sleep(&self, duration: Duration) {
        let Ok(mut has_slept) = self.sleepers.0.lock() else { return };
        *has_slept = true;
        drop(self.sleepers.1.wait_timeout_while(has_slept, duration, |_| !self.is_stopped()));
    }
}

impl ringmail_ops::Stop for Control {
    fn is_stopped(&self) -> bool {
        Control::is_stopped(self)
    }
}
