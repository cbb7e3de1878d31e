//! One run across hosts, as its client sees it.
//!
//! The client starts a **remote part** on each worker, and its own part runs as any net does. Its run does not drain
//! until every remote part has ended or been lost, so it is decided knowing of them all, and only then publishes the
//! state that they made. Whatever fails the run cancels those parts, and whatever fails one of them fails the run.

use std::sync::Arc;

use parking_lot::Mutex;
use ringmail_actors::remote::{Control, RemoteHooks, RunHold, RunParams};
use ringmail_devices::{Device, DeviceInternals, Failure, HostName, Timer, Value};
use ringmail_graph::plan::hosts::PartLinks;
use ringmail_ops::exec::Started;
use ringmail_ops::{OpError, OpResult};
use ringmail_trace::{PartOutline, PartRecord, PartTrace};

use super::deployment::Bound;
use super::kept_tensor::KeptTensor;
use super::split::{Snapshot, SplitNet, StateSource, part_of};
use crate::arrivals::Blobs;
use crate::dialer::Dialer;
use crate::session::{RunListener, Session};
use crate::wire::message::{Address, Ended, Kept, Start, ToWorker};
use crate::wire::pieces::MessageOwner;
use crate::wire::refusal::Refusal;
use crate::wire::values::Packed;

/// A worker's share of a run.
pub(super) struct RemotePart {
    dialer: Arc<Dialer>,
    bound: Arc<Bound>,
    state: Vec<StateSource>,
    /// It is `None` until the remote part has started, and once its worker is lost.
    address: Option<Address>,
    started_ns: u64,
    has_ended: bool,
}

impl RemotePart {
    pub fn new(dialer: Arc<Dialer>, bound: Arc<Bound>, state: Vec<StateSource>) -> RemotePart {
        RemotePart { dialer, bound, state, address: None, started_ns: 0, has_ended: false }
    }

    fn session(&self) -> &Arc<Session> {
        &self.bound.placed.session
    }

    fn send(&self, channel: u32, Packed { form, tensor }: Packed, control: &Arc<Control>) -> Result<(), String> {
        let Some(to) = self.address else { return Ok(()) };
        self.session().link.send(&ToWorker::Blob { to, channel, form }, tensor, Some(control.clone()))
    }
}

impl MessageOwner for Control {
    fn is_called_off(&self) -> bool {
        self.is_stopped()
    }
}

#[derive(Default)]
struct Progress {
    /// Emptied when the run has drained.
    parts: Vec<RemotePart>,
    /// It is there for as long as a remote part keeps the run from draining.
    hold: Option<RunHold>,
    /// Once the remote parts have been cancelled, this ends the wait for them.
    give_up: Option<Timer>,
}

/// What is fixed as the run starts.
struct RunIdentity {
    id: u64,
    params: RunParams,
    control: Arc<Control>,
}

pub(super) struct DistributedRun {
    split: Arc<SplitNet>,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
    is_urgent: bool,
    identity: std::sync::OnceLock<RunIdentity>,
    arrivals: Blobs,
    progress: Mutex<Progress>,
}

impl DistributedRun {
    pub(super) fn new(
        split: Arc<SplitNet>,
        snapshot: Arc<Snapshot>,
        parts: Vec<RemotePart>,
        is_urgent: bool,
    ) -> Arc<DistributedRun> {
        let (snapshot, progress) = (Mutex::new(Some(snapshot)), Mutex::new(Progress { parts, ..Progress::default() }));
        Arc::new(DistributedRun {
            split,
            snapshot,
            is_urgent,
            identity: Default::default(),
            arrivals: Blobs::new(),
            progress,
        })
    }

    fn identity(&self) -> &RunIdentity {
        self.identity.get().expect("workers hear of a run only once it has begun")
    }

    fn fail(&self, failure: Failure) {
        let snapshot = self.snapshot.lock().clone();
        if let Some(snapshot) = snapshot {
            self.identity().control.fail(self.split.advise(failure, &snapshot));
        }
    }

    /// Starts every remote part, or those that can be.
    fn start_parts(self: &Arc<Self>, progress: &mut Progress) -> Vec<(Arc<Session>, Failure)> {
        let mut losses = Vec::new();
        for remote in &mut progress.parts {
            remote.address =
                remote.session().enrol(self.clone()).map_err(|loss| losses.push((remote.session().clone(), loss))).ok();
        }
        let addresses: Vec<_> =
            progress.parts.iter().map(|remote| remote.address.unwrap_or(Address { session: 0, run: 0 })).collect();
        let RunIdentity { id, params, control } = self.identity();
        for (part, remote) in progress.parts.iter_mut().enumerate() {
            let Some(address) = remote.address else { continue };
            let channels = self.split.plan.workers[part].state.iter().map(|&(channel, _)| channel);
            let (mut state, mut sent) = (Vec::new(), Vec::new());
            for (channel, source) in channels.zip(std::mem::take(&mut remote.state)) {
                match source {
                    StateSource::Held(version) => state.push((channel, version)),
                    StateSource::Sent(packed) => sent.push((channel, packed)),
                }
            }
            remote.started_ns = ringmail_devices::nanos(self.split.services.clock().now());
            remote.session().link.tell(&ToWorker::Start(Start {
                run: address.run,
                binding: remote.bound.id,
                id: *id,
                number: params.number,
                seed: params.seed,
                is_urgent: self.is_urgent,
                is_checked: params.is_checked,
                is_traced: params.is_traced,
                wants_outline: params.is_traced && remote.bound.placed.outline.get().is_none(),
                state,
                recipients: self.split.recipients[part].iter().map(|&other| addresses[other]).collect(),
            }));
            // The head of a blob is always small enough.
            sent.into_iter().for_each(|(channel, packed)| _ = remote.send(channel, packed, control));
        }
        losses
    }

    fn cancel_parts(self: &Arc<Self>) {
        let (mut progress, services) = (self.progress.lock(), &self.split.services);
        for remote in progress.parts.iter().filter(|remote| !remote.has_ended) {
            if let Some(address) = remote.address {
                remote.session().link.tell(&ToWorker::Cancel { run: address.run });
            }
        }
        if progress.hold.is_some() {
            let run = Arc::downgrade(self);
            let give_up = move || run.upgrade().iter().for_each(|run| run.give_up());
            progress.give_up = Some(services.clock().after(self.split.answer_timeout, give_up));
        }
    }

    /// Lets a failed run drain though a worker has not ended its remote part, so that it does not keep its permits for ever.
    fn give_up(&self) {
        let sessions: Vec<_> = self.progress.lock().parts.iter().map(|remote| remote.session().clone()).collect();
        sessions.iter().for_each(|session| self.end_part(session));
    }

    /// Lets the run drain, if this was the last remote part to keep it.
    fn end_part(&self, session: &Arc<Session>) {
        let mut progress = self.progress.lock();
        for remote in progress.parts.iter_mut().filter(|remote| Arc::ptr_eq(remote.session(), session)) {
            remote.has_ended = true;
        }
        let hold = progress.parts.iter().all(|remote| remote.has_ended).then(|| progress.hold.take()).flatten();
        drop(progress);
        if let Some(hold) = hold {
            hold.release();
        }
    }
}

impl RunListener for DistributedRun {
    fn take_blob(&self, channel: u32, blob: Result<Value, Refusal>) {
        self.arrivals.put(channel, blob);
    }

    fn failed(&self, failure: Failure) {
        self.fail(failure);
    }

    fn ended(self: Arc<Self>, session: &Arc<Session>, ended: Ended) {
        let progress = self.progress.lock();
        let Some(remote) = progress.parts.iter().find(|remote| Arc::ptr_eq(remote.session(), session)) else { return };
        let (dialer, bound, started_ns) = (remote.dialer.clone(), remote.bound.clone(), remote.started_ns);
        drop(progress);
        for Kept { channel, layout, gpu, fingerprint } in ended.kept {
            let held = KeptTensor {
                dialer: dialer.clone(),
                state_id: session.state_id(),
                version: (self.identity().id, channel),
                fingerprint,
                device: gpu.map_or(Device::CPU, Device::gpu).on_host(Some(session.host)),
                driver: self.split.services.driver().clone(),
                checkpoint: self.split.workspace.last_checkpoint().clone(),
            };
            let value = layout.parts().and_then(|(dtype, shape)| held.into_value(dtype, &shape));
            self.arrivals.put(channel, value.map_err(Refusal::from));
        }
        match ended.outline.map(|json| PartOutline::from_json(&json)) {
            Some(Ok(outline)) => _ = bound.placed.outline.get_or_init(|| Arc::new(outline)),
            Some(Err(why)) => tracing::warn!("the worker `{}` is left out of traces: {why}", session.host),
            None => {}
        }
        if let Some(outline) = bound.placed.outline.get().filter(|_| self.identity().params.is_traced) {
            let part = PartRecord::new(outline.clone(), ended.spans, session.clock_offset(started_ns, ended.times_ns));
            if let Some(hold) = &self.progress.lock().hold {
                hold.add_to_trace(part);
            }
        }
        match ended.failure.map(|failure| failure.into_failure()) {
            Some(failure) => {
                session.forget(ended.run);
                self.lost(session, failure);
            }
            None => self.end_part(session),
        }
    }

    fn lost(self: Arc<Self>, session: &Arc<Session>, loss: Failure) {
        let mut progress = self.progress.lock();
        let Some(remote) = progress.parts.iter_mut().find(|remote| Arc::ptr_eq(remote.session(), session)) else {
            return;
        };
        remote.address = None;
        drop(progress);
        self.fail(loss);
        self.end_part(session);
    }
}

impl PartLinks for DistributedRun {
    fn send(&self, to: Option<HostName>, channel: u32, value: Value) -> OpResult {
        let packed = self.split.codecs.pack(&value)?;
        let progress = self.progress.lock();
        let remote = to.and_then(|host| progress.parts.get(part_of(&self.split.plan, host)?));
        let remote = remote.ok_or_else(|| OpError::new("it has no part in the run"))?;
        remote.send(channel, packed, &self.identity().control).map_err(OpError::new)
    }

    fn receive(self: Arc<Self>, channel: u32) -> OpResult<Started> {
        self.arrivals.receive(channel)
    }
}

impl RemoteHooks for DistributedRun {
    fn begin(self: Arc<Self>, hold: RunHold, params: RunParams) {
        let RunIdentity { control, .. } =
            self.identity.get_or_init(|| RunIdentity { id: hold.id(), params, control: hold.control().clone() });
        let mut progress = self.progress.lock();
        progress.hold = Some(hold);
        let losses = self.start_parts(&mut progress);
        drop(progress);
        let run = Arc::downgrade(&self);
        control.on_stop(move || run.upgrade().iter().for_each(|run| run.cancel_parts()));
        losses.into_iter().for_each(|(session, loss)| self.clone().lost(&session, loss));
    }

    fn drained(&self, _: &dyn Fn(bool) -> Option<PartTrace>) {
        let (progress, snapshot) = (std::mem::take(&mut *self.progress.lock()), self.snapshot.lock().take());
        for remote in &progress.parts {
            remote.address.iter().for_each(|address| remote.session().forget(address.run));
        }
        progress.give_up.into_iter().for_each(|timer| self.split.services.clock().cancel(timer));
        self.arrivals.close();
        drop((progress, snapshot));
    }
}
