//! The waiting side of a run: its deadline, its cancellation, and the count of how it ended.

use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use ringmail_devices::{Clock, ErrorKind, Failure, Mark, Timer, Value};

use super::cancel::{CancelToken, Listening, cancelled, listen};
use super::decision::{Control, Finished};
use super::shut_down;
use super::stats::Counters;

/// What may end a run early, on its caller's behalf.
#[derive(Default)]
pub struct Limits {
    /// How long the run may take, queueing included.
    pub deadline: Option<Duration>,
    /// Cancels the run.
    pub cancel: Option<CancelToken>,
}

impl Limits {
    /// The deadline of a run that starts now.
    #[inline]
    pub(crate) fn due(&self, clock: &Clock) -> Option<Due> {
        self.deadline.map(|limit| Due { at: clock.now().saturating_add(limit), limit })
    }
}

/// A deadline on the engine's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    /// When it passes.
    pub at: Duration,
    /// How long the run was given.
    pub limit: Duration,
}

impl Due {
    /// Whichever comes first.
    pub fn earlier(one: Option<Due>, other: Option<Due>) -> Option<Due> {
        one.into_iter().chain(other).min()
    }
}

struct CancelOnWake(Arc<Control>);

impl Wake for CancelOnWake {
    fn wake(self: Arc<Self>) {
        self.0.fail(cancelled());
    }
}

/// Dropping it before it has [`seen`](Self::seen) an answer cancels the run.
pub(crate) struct Caller<'a> {
    pub control: Arc<Control>,
    clock: &'a Clock,
    counters: Option<&'a Counters>,
    arrived: Mark,
    outcome: Option<Result<(), ErrorKind>>,
    deadline: Option<Timer>,
    _listening: Option<Listening>,
}

impl<'a> Caller<'a> {
    #[inline(always)]
    pub fn new(clock: &'a Clock, counters: Option<&'a Counters>, limits: Limits) -> Caller<'a> {
        let (control, arrived) = (Arc::new(Control::default()), clock.mark());
        let deadline = limits.deadline.map(|limit| {
            let control = control.clone();
            let expire = move || {
                control.fail(Failure::new(ErrorKind::Deadline, format!("the run passed its deadline of {limit:?}")))
            };
            if limit.is_zero() {
                expire();
            }
            clock.after(limit, expire)
        });
        let _listening = limits.cancel.map(|token| listen(&token, Arc::new(CancelOnWake(control.clone())).into()));
        Caller { control, clock, counters, arrived, outcome: None, deadline, _listening }
    }

    pub fn seen<T>(mut self, answer: &Result<T, Failure>) {
        self.outcome = Some(answer.as_ref().map(drop).map_err(|failure| failure.kind));
    }
}

impl Drop for Caller<'_> {
    #[inline]
    fn drop(&mut self) {
        self.deadline.into_iter().for_each(|timer| self.clock.cancel(timer));
        let outcome = self.outcome.unwrap_or_else(|| {
            self.control.fail(cancelled());
            Err(ErrorKind::Cancelled)
        });
        if let Some(counters) = self.counters {
            counters.note(outcome.map(|()| self.clock.since(self.arrived)));
        }
    }
}

/// The duty to answer a caller. Dropping it fails the request, so that no caller is left waiting.
pub struct Reply(Option<Arc<Control>>);

impl Reply {
    pub(crate) fn new(control: &Arc<Control>) -> Reply {
        Reply(Some(control.clone()))
    }

    /// Whether the caller has had an error, or has gone away.
    pub fn is_unwanted(&self) -> bool {
        self.0.as_ref().is_none_or(|control| control.is_stopped())
    }

    /// Calls `then` once it is, which may be now.
    pub fn when_unwanted(&self, then: impl FnOnce() + Send + 'static) {
        if let Some(control) = &self.0 {
            control.on_stop(then);
        }
    }

    /// Answers the caller.
    pub fn send(mut self, answer: Result<Vec<Value>, Failure>) {
        let Some(control) = self.0.take() else { return };
        match answer {
            Ok(outputs) if control.commit() => control.answer(Ok(Finished { outputs, state: Vec::new() })),
            Ok(_) => {}
            // Whichever run the failure is from has logged it.
            Err(failure) => control.fail(Failure { definition: None, ..failure }),
        }
    }

    /// Leaves the answer to a run that has started.
    pub(crate) fn hand_to_run(mut self) {
        self.0 = None;
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if let Some(control) = self.0.take() {
            let panicked = || Failure::new(ErrorKind::Op, "a panic kept the run from starting");
            control.fail(if std::thread::panicking() { panicked() } else { shut_down() });
        }
    }
}
