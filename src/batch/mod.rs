//! Dynamic batching: requests that arrive close together share one run.

mod awaited;
mod blocks;
mod group;
mod layout;
mod options;
mod proof;
mod ragged;
mod room;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use awaited::Awaited;
pub(crate) use blocks::cut_out;
use group::Group;
pub(crate) use layout::{Layout, position};
pub use options::Batching;
use parking_lot::Mutex;
use proof::{Case, Proof};
use ringmail_actors::{
    BatchKey, Binding, Due, LoadedNet, Parent, Queueing, Reply, Reservation, RunRequest, SessionRequest, Step, Waiting,
    first_of,
};
use ringmail_devices::Failure;
use ringmail_graph::infer::Mixing;
use room::{Room, Size};
use tokio::sync::Notify;

use crate::{Engine, ErrorKind, Priority, Tensor, Value};

struct Member {
    inputs: Vec<Tensor>,
    size: Size,
    asked: Duration,
    /// When its batch must stop waiting for others.
    leaves_by: Duration,
    /// Its session's, as is the id.
    binding: Option<Arc<Binding>>,
    session: Option<usize>,
    due: Option<Due>,
    parent: Option<Box<Parent>>,
    reply: Reply,
    _waiting: Waiting,
}

/// What requests must agree on to share a run.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    case: Case,
    priority: Priority,
    no_wait: bool,
    goes_alone: bool,
    /// If ops have asked for them, what the ops' runs hold.
    nesting: Option<BatchKey>,
}

#[derive(Default)]
struct Gathered {
    members: Vec<Member>,
    size: Size,
    /// When it stops waiting for more, unless it is full before.
    leaves_by: Duration,
}

#[derive(Default)]
struct Batch {
    gathered: Mutex<Gathered>,
    is_full: Notify,
    leaves_sooner: Notify,
    member_left: Arc<Notify>,
}

pub(crate) struct Batcher {
    engine: Engine,
    net: Arc<LoadedNet>,
    layout: Layout,
    proof: Proof,
    room: Room,
    max_delay: Duration,
    /// The batches that requests may join, which for one key differ in length. Locked before any of them.
    open: Mutex<HashMap<Key, Vec<Weak<Batch>>>>,
    awaited: Awaited,
}

impl Gathered {
    /// Whether there is room for another request, if need be by forgetting those that have ended.
    fn make_room(&mut self, more: &Size, room: &Room) -> bool {
        if !room.holds(&self.size.plus(more)) {
            self.members.retain(|member| !member.reply.is_unwanted());
            self.size = self.members.iter().fold(Size::default(), |size, member| size.plus(&member.size));
        }
        room.holds(&self.size.plus(more))
    }
}

impl Batcher {
    pub fn new(engine: Engine, net: Arc<LoadedNet>, layout: Layout, batching: &Batching) -> Arc<Batcher> {
        let Batching { max_rows, max_elements, max_delay, .. } = *batching;
        let room = Room { max_rows, max_elements, is_padded: !layout.is_unpadded() };
        let (proof, open, awaited) = (Proof::new(net.clone()), Mutex::default(), Awaited::default());
        Arc::new(Batcher { engine, net, layout, proof, room, max_delay, open, awaited })
    }

    pub fn max_rows(&self) -> usize {
        self.room.max_rows
    }

    /// What may keep requests from sharing a run.
    pub fn mixing(&self) -> Option<&Mixing> {
        self.proof.at_load.as_ref()
    }

    async fn may_share(self: &Arc<Self>, key: &Key, binding: Option<&Arc<Binding>>) -> Result<bool, Failure> {
        match self.proof.known(&key.case) {
            Some(verdict) => Ok(verdict),
            None => {
                let (batcher, case, binding) = (self.clone(), key.case.clone(), binding.cloned());
                self.net.compute(key.priority, move || batcher.proof.find(&case, binding.as_deref())).await
            }
        }
    }

    /// Whether no requests can share a run.
    pub fn is_hopeless(&self) -> bool {
        self.proof.is_hopeless()
    }

    /// Puts a request in a batch, and waits for its rows.
    pub async fn run(self: &Arc<Self>, request: RunRequest) -> Result<Vec<Value>, Failure> {
        let batcher = self.clone();
        self.net.wait_as_run(request, move |request, due, reply| batcher.join(request, due, reply)).await
    }

    fn join(self: &Arc<Self>, request: RunRequest, due: Option<Due>, reply: Reply) {
        let checked = self.layout.check(&request.inputs).map_err(|why| Failure::new(ErrorKind::BadInput, why));
        let accepted = checked.and_then(|checked| Ok((checked, self.engine.0.accept(request.is_accepted())?)));
        let ((inputs, kind), _waiting) = match accepted {
            Ok(accepted) => accepted,
            Err(failure) => return reply.send(Err(failure)),
        };
        let asked = self.engine.now();
        let leaves_by = asked.saturating_add(self.patience(&request.inputs, due, asked));
        let RunRequest { priority, no_wait, parent, session, .. } = request;
        let SessionRequest { binding, step, .. } = session.map(|session| *session).unwrap_or_default();
        let session = step.as_ref().map(Step::session_id);
        let case = Case { kind, binding: binding.as_deref().map(Binding::id) };
        // A request that is known to go alone need not wait for others.
        let goes_alone = self.proof.known(&case) == Some(false);
        let (nesting, size) = (parent.as_deref().map(Parent::batch_key), self.layout.size(&inputs));
        self.add(
            Key { case, priority, no_wait, goes_alone, nesting },
            Member { inputs, size, asked, leaves_by, binding, session, due, parent, reply, _waiting },
        );
        session.into_iter().for_each(|session| self.awaited.note_back(session));
    }

    /// How long a request waits for others. The rest of its time to spare is for the queue, and for their share of the run.
    fn patience(&self, inputs: &[Value], due: Option<Due>, now: Duration) -> Duration {
        let Some(Due { at, .. }) = due else { return self.max_delay };
        let expected = self.net.timing(inputs, due).longest_expected().unwrap_or_default();
        self.max_delay.min(at.saturating_sub(now).saturating_sub(expected) / 2)
    }

    /// Sees to members in the background. As the engine closes they are dropped, which tells their callers so.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let (engine, work) = (self.engine.clone(), Box::pin(work));
        self.engine.0.spawn(async move { _ = first_of(work, engine.0.closed()).await });
    }

    async fn reserve(
        &self,
        key: &Key,
        binding: Option<&Binding>,
        queueing: Queueing,
    ) -> Result<Box<Reservation>, Failure> {
        self.net.reserve(key.priority, queueing, key.nesting.as_ref(), binding).await
    }

    /// Takes out of `open` a batch that has room for a request of this size. Those that are too full for it are sent off.
    fn take_open(&self, open: &mut Vec<Weak<Batch>>, size: &Size) -> Option<Arc<Batch>> {
        loop {
            let is_alike = |batch: Arc<Batch>| self.room.is_even(&batch.gathered.lock().size.plus(size));
            let position = open.iter().position(|batch| batch.upgrade().is_none_or(is_alike))?;
            let Some(batch) = open.remove(position).upgrade() else { continue };
            if batch.gathered.lock().make_room(size, &self.room) {
                return Some(batch);
            }
            batch.is_full.notify_one();
        }
    }

    fn add(self: &Arc<Self>, key: Key, member: Member) {
        let mut open = self.open.lock();
        let mut alike = open.remove(&key).unwrap_or_default();
        let batch = self.take_open(&mut alike, &member.size).unwrap_or_else(|| {
            let batch = Arc::<Batch>::default();
            batch.gathered.lock().leaves_by = member.leaves_by;
            self.spawn(self.clone().send_off(key.clone(), member.binding.clone(), batch.clone()));
            batch
        });
        let member_left = batch.member_left.clone();
        member.reply.when_unwanted(move || member_left.notify_waiters());
        let mut gathered = batch.gathered.lock();
        if member.leaves_by < gathered.leaves_by {
            gathered.leaves_by = member.leaves_by;
            batch.leaves_sooner.notify_one();
        }
        gathered.size = gathered.size.plus(&member.size);
        gathered.members.push(member);
        // Requests with no rows must not gather without end either.
        if self.room.is_filled_by(&gathered.size) || gathered.members.len() >= self.room.max_rows || key.goes_alone {
            batch.is_full.notify_one();
        } else {
            alike.push(Arc::downgrade(&batch));
        }
        if !alike.is_empty() {
            open.insert(key, alike);
        }
    }

    /// Ends when a batch has waited for others for as long as any of its members can.
    async fn time_is_up(&self, batch: &Batch) {
        loop {
            let rest = batch.gathered.lock().leaves_by.saturating_sub(self.engine.now());
            if first_of(self.engine.sleep(rest), batch.leaves_sooner.notified()).await.is_some() {
                return;
            }
        }
    }

    /// Sees a batch through, from its first request to its answers.
    async fn send_off(self: Arc<Self>, key: Key, binding: Option<Arc<Binding>>, batch: Arc<Batch>) {
        let admitted = async {
            let time_is_up = first_of(self.time_is_up(&batch), self.engine.0.closing());
            let filled = first_of(batch.is_full.notified(), time_is_up);
            let reserved =
                self.reserve(&key, binding.as_deref(), if key.no_wait { Queueing::Never } else { Queueing::IfRoom });
            if key.case.binding.is_none() {
                filled.await;
                return (self.engine.now(), reserved.await);
            }
            // The sessions whose run has just made room are about to ask for their next.
            let reservation = reserved.await;
            if reservation.is_ok() {
                first_of(self.awaited.all_back(), filled).await;
            }
            (self.engine.now(), reservation)
        };
        let (mut admitted, mut reservation) = (pin!(admitted), None);
        let members = loop {
            let member_left = batch.member_left.notified();
            match self.close_if(reservation.is_some(), &key, &batch) {
                Some(members) => break members,
                None => reservation = first_of(&mut admitted, member_left).await,
            }
        };
        if let Some((closed, reservation)) = reservation {
            self.awaited.expect(members.iter().filter_map(|member| member.session));
            let (batcher, key, member_left) = (self.clone(), key.clone(), batch.member_left.clone());
            let in_bucket = self.layout.bucket(members.iter().map(|member| &member.inputs)).is_some();
            Group { batcher, key, members, closed, member_left, in_bucket }.answer(reservation).await;
        }
    }

    /// Takes a batch's members and lets no more join, if it `is_admitted` or they have all left.
    fn close_if(&self, is_admitted: bool, key: &Key, batch: &Arc<Batch>) -> Option<Vec<Member>> {
        let (mut open, mut gathered) = (self.open.lock(), batch.gathered.lock());
        if !is_admitted && !gathered.members.iter().all(|member| member.reply.is_unwanted()) {
            return None;
        }
        if let Some(alike) = open.get_mut(key) {
            alike.retain(|known| known.as_ptr() != Arc::as_ptr(batch));
            if alike.is_empty() {
                open.remove(key);
            }
        }
        Some(std::mem::take(&mut gathered.members))
    }
}
