//! How a request that an op has made is tied to the op's run.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ringmail_devices::{ErrorKind, Failure};

use super::LoadedNet;
use crate::control::caller::{Caller, Due, Limits};
use crate::control::stats::Counters;
use crate::nesting::parent::{Nesting, Parent};

/// A net that calls itself without end would otherwise take all memory.
const MOST_NESTED: usize = 1000;

impl LoadedNet {
    /// Whether such a request can wait behind the net's other runs with no risk of a deadlock.
    pub(super) fn lets_queue(&self, nesting: Nesting) -> bool {
        self.is_leaf && nesting.may_queue
    }

    /// Sets the limits of such a request going, and gives its deadline or the outer run's.
    #[cold]
    pub(super) fn receive_inner<'a>(
        &'a self,
        parent: &mut Parent,
        counters: Option<&'a Counters>,
        mut limits: Limits,
    ) -> (Caller<'a>, Option<Due>) {
        let time_left = parent.deadline.take().map(|(due, clock)| due.at.saturating_sub(clock.now()));
        limits.deadline = limits.deadline.or(time_left);
        let outer = parent.control.take().filter(|_| parent.is_blocked || limits.cancel.is_none());
        let due = Due::earlier(limits.due(self.services().clock()), parent.due);
        let caller = Caller::new(self.services().clock(), counters, limits);
        if let Some(outer) = outer {
            outer.take_along(&caller.control);
        }
        if parent.depth > MOST_NESTED {
            caller.control.fail(Failure::new(ErrorKind::Op, format!("runs are nested more than {MOST_NESTED} deep")));
        }
        if let Some(call) = parent.sampled.call().cloned() {
            // The outer run's trace must show where it waited, even if nothing ran.
            let (context, control) = (Arc::downgrade(&self.context), Arc::downgrade(&caller.control));
            let number = self.runs.load(Ordering::Relaxed);
            caller.control.on_stop(move || {
                if let Some((context, control)) = context.upgrade().zip(control.upgrade()) {
                    let (id, latest) = (context.services().new_id(), context.bindings().latest());
                    context.watcher().record_unstarted(call, [id, number], latest.traced(), control.failure());
                }
            });
        }
        (caller, due)
    }
}
