//! Runs a scenario in a paused tokio runtime, whose clock keeps step with the engine's.
//!
//! Tokio tells when it has no task left to poll. Only then does the engine take its next event, or time move on to that
//! event or to tokio's next timer, whichever is sooner.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_actors::first_of;
use ringmail_devices::Clock;
use tokio::runtime::{Builder, Handle};
use tokio::time::Instant;

use super::ScenarioResult;
use crate::Engine;

/// Tokio's timers are due at whole numbers of these.
const TICK: Duration = Duration::from_millis(1);

/// The wait of [`keep_time`] until every task is idle.
#[derive(Default)]
struct IdleWait {
    waker: Option<Waker>,
    /// The wait goes on for as long as the engine's next event is due at this time, which lets tokio's clock run.
    unless_next_is: Option<Option<Duration>>,
    /// When tokio's clock and the engine's were both at zero.
    epoch: Option<Instant>,
}

async fn until_idle(wait: &Mutex<IdleWait>, unless_next_is: Option<Option<Duration>>) {
    let mut has_begun = false;
    poll_fn(|cx| {
        let mut wait = wait.lock();
        if std::mem::replace(&mut has_begun, true) && wait.waker.is_none() {
            return Poll::Ready(());
        }
        (wait.waker, wait.unless_next_is) = (Some(cx.waker().clone()), unless_next_is);
        Poll::Pending
    })
    .await;
}

/// Moves both clocks, and ends when they get to `limit`.
async fn keep_time(engine: &Engine, wait: &Mutex<IdleWait>, limit: Duration) {
    let (clock, driver) = (engine.0.services().clock(), engine.0.services().driver());
    let epoch = *wait.lock().epoch.insert(Instant::now());
    while clock.now() < limit {
        until_idle(wait, None).await;
        let (now, next) = (epoch.elapsed(), clock.next_due());
        let due = next.unwrap_or(limit).min(limit);
        let last_tick = due - Duration::from_nanos((due.as_nanos() % TICK.as_nanos()) as u64);
        if clock.now() > now {
            // A task has blocked on the engine, which has moved by itself.
            tokio::time::advance(clock.now() - now).await;
        } else if last_tick > now {
            first_of(until_idle(wait, Some(next)), tokio::time::sleep_until(epoch + last_tick)).await;
        } else {
            // No timer of tokio's lies in between.
            clock.advance_to(due);
            if due > now {
                tokio::time::advance(due - now).await;
            }
            if next.is_some_and(|next| next <= limit) {
                driver.step();
            }
        }
    }
}

/// Runs `scenario`, for up to `limit` of virtual time, and then drops the tasks that are left.
pub(super) fn run(engine: &Engine, limit: Duration, scenario: impl Future<Output = ScenarioResult>) -> ScenarioResult {
    if Handle::try_current().is_ok() {
        return Err("the test kit brings its own tokio runtime; call it from a plain `#[test]`".into());
    }
    let wait = Arc::<Mutex<IdleWait>>::default();
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true);
    #[cfg(tokio_unstable)]
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&engine.seed().to_le_bytes()));
    let with_clock = |act: fn(&Mutex<IdleWait>, &Clock)| {
        let (wait, clock) = (wait.clone(), engine.0.services().clock().clone());
        move || act(&wait, &clock)
    };
    builder.on_thread_park(with_clock(|wait, clock| {
        let mut wait = wait.lock();
        let is_over = wait.unless_next_is != Some(clock.next_due());
        wait.waker.take_if(|_| is_over).into_iter().for_each(Waker::wake);
    }));
    // The tasks that tokio's timers have woken must find the engine at their own time.
    builder.on_thread_unpark(with_clock(|wait, clock| {
        wait.lock().epoch.into_iter().for_each(|epoch| clock.advance_to(epoch.elapsed()));
    }));
    let runtime = builder.build()?;
    let _held = engine.0.services().driver().hold();
    let outcome = runtime.block_on(first_of(scenario, keep_time(engine, &wait, limit)));
    outcome.unwrap_or_else(|| {
        Err(format!("the scenario has not ended after {limit:?} of virtual time, so it may be stuck").into())
    })
}
