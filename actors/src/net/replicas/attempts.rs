//! Runs a request on one replica, and on another if that one is at fault.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::{Failure, Value};

use super::Replicas;
use super::balance::Slot;
use crate::admission::permits::{Attempt, Permits, Reservation};
use crate::admission::traffic::Waiting;
use crate::control::cancel::cancelled;
use crate::control::decision::{Control, Finished};
use crate::net::LoadedNet;
use crate::net::launch::Audited;
use crate::net::request::{RunRequest, SessionRequest};
use crate::remote::Pending;
use crate::run::root::Callback;

/// What all attempts at a request share.
struct Common {
    request: RunRequest,
    /// Each is called by the first attempt that gets so far.
    callbacks: Vec<Option<Arc<Mutex<Option<Callback>>>>>,
    /// They are given back when the last attempt has drained.
    permits: Arc<Permits>,
    number: u64,
    asked: Option<Duration>,
}

/// Ends an attempt whose request has ended, for the same reason.
struct FailWith<'a>(&'a Control, &'a Control);

impl Drop for FailWith<'_> {
    fn drop(&mut self) {
        let FailWith(attempt, request) = self;
        if !attempt.is_answered() {
            attempt.fail(request.failure().map_or_else(cancelled, |failure| *failure));
        }
    }
}

impl Common {
    /// The last attempt takes the inputs, so that its ops can work on them in place.
    fn request_for(&mut self, slot: &Arc<Slot>, is_last: bool) -> RunRequest {
        let request = &mut self.request;
        let attempt = Attempt { number: self.number, _held: Box::new((self.permits.clone(), slot.clone())) };
        let once = |shared: Arc<Mutex<Option<Callback>>>| -> Callback {
            Box::new(move |value: &Value| {
                let callback = shared.lock().take();
                callback.into_iter().for_each(|callback| callback(value));
            })
        };
        let reservation = Reservation { permits: Permits::of_attempt(attempt), waiting: None, asked: self.asked };
        RunRequest {
            inputs: if is_last { std::mem::take(&mut request.inputs) } else { request.inputs.clone() },
            callbacks: self.callbacks.iter().map(|shared| shared.clone().map(once)).collect(),
            priority: request.priority,
            // It has passed the forecast's window already.
            no_wait: true,
            reservation: Some(Box::new(reservation)),
            parent: request.parent.clone(),
            batch: request.batch.clone(),
            timing: request.timing.clone(),
            // It has had its session's turn already.
            session: request.session.take().map(|it| Box::new(SessionRequest { step: None, ..*it })),
            ..RunRequest::default()
        }
    }
}

impl Replicas {
    /// Answers a request that `handle` has admitted, unless that gives an error.
    ///
    /// It is boxed because it is recursive, and so that other nets' runs need no room for it.
    pub fn answer<'a>(
        &'a self,
        handle: &'a LoadedNet,
        control: &'a Control,
        request: RunRequest,
        reservation: Reservation,
        is_accepted: bool,
        audited: Option<&'a Audited>,
    ) -> Pending<'a, ()> {
        let accepted = Waiting::new(handle.services().traffic(), is_accepted || reservation.waiting.is_some(), None);
        Box::pin(async move {
            let _accepted = accepted?;
            self.make_attempts(handle, control, request, reservation, audited).await
        })
    }

    async fn make_attempts(
        &self,
        handle: &LoadedNet,
        control: &Control,
        mut request: RunRequest,
        Reservation { permits, waiting, asked }: Reservation,
        audited: Option<&Audited>,
    ) -> Result<(), Failure> {
        drop(waiting);
        let tied = request.session.as_ref().and_then(|session| Some(session.binding.as_ref()?.loaded().replica()));
        let mut slot = match tied {
            Some(replica) => self.balance.on(replica),
            // The runs in flight may be waiting for one that an op asks for.
            None if request.no_wait || request.parent.as_ref().is_some_and(|it| !handle.lets_queue(it.nesting)) => {
                self.balance.at_once(|_| true).expect("a net with replicas has at least one")
            }
            None => self.balance.wait(request.priority).await?,
        };
        let callbacks = request.callbacks.drain(..).map(|it| it.map(|it| Arc::new(Mutex::new(Some(it))))).collect();
        let number = handle.runs.fetch_add(1, Ordering::Relaxed);
        let mut common = Common { request, callbacks, permits: Arc::new(permits), number, asked };
        let mut untried = vec![tied.is_none(); self.members.len()];
        loop {
            let (at, replica) = (slot.replica, &self.members[slot.replica]);
            untried[at] = false;
            let shared = Arc::new(slot);
            let request = common.request_for(&shared, !untried.contains(&true));
            let failure = match attempt(&replica.net, control, request, audited).await {
                Ok(finished) => {
                    shared.note_success();
                    drop((shared, common));
                    if control.commit() {
                        control.answer(Ok(finished));
                    }
                    return Ok(());
                }
                // The attempt has logged it.
                Err(failure) => Failure { definition: None, ..failure },
            };
            if !replica.is_at_fault(&failure) {
                return Err(failure);
            }
            shared.note_fault(&failure);
            // A host may have come back, but a GPU of this one never does.
            let may_work = |other: usize| {
                let other = &self.members[other].net;
                other.remote.is_some() || other.why_down().is_none()
            };
            slot = self.balance.at_once(|other| untried[other] && may_work(other)).ok_or_else(|| failure.clone())?;
            tracing::debug!("a run starts again on another replica: {}", failure.message.escape_debug());
        }
    }
}

async fn attempt(
    net: &LoadedNet,
    of: &Control,
    request: RunRequest,
    audited: Option<&Audited>,
) -> Result<Finished, Failure> {
    let (control, start) = (Arc::<Control>::default(), Audited::new());
    let _ends_with_request = FailWith(&control, of);
    net.launch(&control, request, false, audited.and(Some(&start))).await?;
    let finished = poll_fn(|cx| control.poll_answer(cx)).await?;
    if let Some((audited, start)) = audited.zip(start.into_inner()) {
        audited.get_or_init(|| start);
    }
    Ok(finished)
}
