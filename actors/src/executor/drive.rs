//! Waiting without a runtime, and moving virtual time along while waiting.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringmail_devices::pool::StandIn;
use ringmail_devices::{Clock, StandardFloats};

use crate::nesting::current::{Inside, stand_in_for_op};

struct Unpark(Thread);

impl Unpark {
    fn this_thread() -> Waker {
        Arc::new(Unpark(std::thread::current())).into()
    }
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = Unpark::this_thread();
    static IN_VIRTUAL_EVENT: Cell<bool> = const { Cell::new(false) };
    /// The id of the virtual clock that futures on this thread must leave to its holder, if any.
    static HELD_CLOCK: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Sets [`HELD_CLOCK`] back as it is dropped.
struct Holding(Option<usize>);

impl Drop for Holding {
    fn drop(&mut self) {
        HELD_CLOCK.set(self.0);
    }
}

/// Parks a thread that holds a virtual clock. All that the engine does happens on this thread, so a long wait is for ever.
fn park_holder() {
    const PATIENCE: Duration = Duration::from_secs(5);
    let start = Instant::now();
    std::thread::park_timeout(PATIENCE);
    assert!(
        start.elapsed() < PATIENCE,
        "the test's only thread is blocked on something that a tokio task or timer has to do; await it instead, and if \
         an op awaits such a thing, use `Sim::compare(false)`"
    );
}

/// Runs a future to its end on this thread.
pub fn block_on<F: Future>(future: F) -> F::Output {
    // Inside a tokio task whose budget is spent, tokio's locks would wait for a yield that never comes.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    // A thread that is ending may have dropped its own waker before a net that it also kept.
    let waker = UNPARK.try_with(Waker::clone).unwrap_or_else(|_| Unpark::this_thread());
    // The holder cannot move the clock while its thread is blocked.
    let (held, mut has_parked) = (Holding(HELD_CLOCK.take()), false);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            // This may be inside another executor on the thread, whose wake-up our parking would have used up.
            if has_parked {
                waker.wake();
            }
            return output;
        }
        has_parked = true;
        if held.0.is_some() { park_holder() } else { std::thread::park() }
    }
}

/// Steps a virtual clock on behalf of the futures that wait for it.
///
/// Time must not move while a caller has something to react to. So whenever a future arrives, is woken or ends, each
/// waiting future yields once before it steps again, and the caller's executor gets to poll all the others.
#[derive(Clone)]
pub struct Driver {
    clock: Clock,
    activity: Arc<AtomicU64>,
}

struct NoteActivity(Arc<AtomicU64>, Waker);

impl Wake for NoteActivity {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
        self.1.wake_by_ref();
    }
}

pin_project_lite::pin_project! {
    struct Driven<'a, F> {
        driver: &'a Driver,
        #[pin]
        future: F,
        // The activity before its last poll.
        seen: Option<u64>,
        stand_in: Option<StandIn>,
    }
}

impl<F: Future> Future for Driven<'_, F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let Driver { clock, activity } = this.driver;
        if !clock.is_virtual() || IN_VIRTUAL_EVENT.get() || HELD_CLOCK.get() == Some(clock.id()) {
            let polled = this.future.poll(cx);
            if polled.is_pending() && this.stand_in.is_none() {
                *this.stand_in = stand_in_for_op(cx.waker());
            }
            return polled;
        }
        let waker = Arc::new(NoteActivity(activity.clone(), cx.waker().clone())).into();
        let before = activity.load(Ordering::SeqCst);
        let polled = this.future.poll(&mut Context::from_waker(&waker));
        if polled.is_ready() || this.seen.is_none() {
            activity.fetch_add(1, Ordering::SeqCst);
        }
        if polled.is_pending() {
            let may_step = this.seen.replace(before) == Some(before);
            if !may_step || this.driver.step_until_activity(before, cx.waker()) {
                cx.waker().wake_by_ref();
            }
        }
        polled
    }
}

impl Driver {
    pub(crate) fn new(clock: Clock) -> Driver {
        Driver { clock, activity: Arc::default() }
    }

    /// Whether this thread can wait for a future. Inside an event of a virtual clock, nothing else would move.
    pub fn may_block(&self) -> bool {
        !IN_VIRTUAL_EVENT.get()
    }

    /// Waits for a future. Under virtual time, that moves the clock along. In an op, a thread stands in for its worker.
    pub fn drive<F: Future>(&self, future: F) -> impl Future<Output = F::Output> {
        Driven { driver: self, future, seen: None, stand_in: None }
    }

    /// Until the result is dropped, futures on this thread do not move the virtual clock, unless they block the thread. The
    /// caller does, with [`step`](Self::step).
    pub fn hold(&self) -> impl Sized + use<> {
        Holding(HELD_CLOCK.replace(Some(self.clock.id())))
    }

    /// Runs the virtual clock's next event, if it has one.
    pub fn step(&self) {
        in_virtual_event(|| self.clock.step(Waker::noop()));
    }

    /// Returns `false` if the clock ran out of events first. It then wakes `waker` when it has more.
    fn step_until_activity(&self, before: u64, waker: &Waker) -> bool {
        in_virtual_event(|| {
            let mut stepped = true;
            while stepped && self.activity.load(Ordering::SeqCst) == before {
                stepped = self.clock.step(waker);
            }
            stepped
        })
    }
}

fn in_virtual_event(step: impl FnOnce() -> bool) -> bool {
    let (_inside, _floats) = (Inside::engine(), StandardFloats::enter());
    IN_VIRTUAL_EVENT.set(true);
    let stepped = step();
    IN_VIRTUAL_EVENT.set(false);
    stepped
}
