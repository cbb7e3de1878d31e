//! Dynamic batching: requests that arrive close together share one run.

mod awaited;
mod blocks;
mod group;
mod layout;
mod proof;
mod ragged;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use awaited::Awaited;
pub(crate) use blocks::cut_out;
use group::Group;
pub(crate) use layout::{Layout, position};
use parking_lot::Mutex;
use proof::{Case, Proof};
use ringmail_actors::{
    BatchKey, Binding, Due, LoadedNet, Parent, Queueing, Reply, Reservation, RunRequest, SessionRequest, Step, Waiting,
    first_of,
};
use ringmail_devices::Failure;
use ringmail_graph::infer::{Mixing, NamedRows};
use tokio::sync::Notify;

use crate::{Engine, ErrorKind, Priority, Tensor, Value};

/// How a net gathers requests into one run, along the axis of rows of every input and output.
///
/// Give it to [`Load::batching`](crate::Load::batching). Runs are then made as usual, and each gets its own rows back.
/// Where a built-in op may mix rows, requests are run singly, and [`Plan::notes`](crate::Plan::notes) and the log say why.
/// That your own ops and closures keep rows apart, and that padding does no harm, is taken on trust.
///
/// ```
/// use ringmail::{Batching, Engine, Graph, Tensor};
/// use std::time::Duration;
///
/// let relu = Graph::from_bytes(r#"op { type: "Relu" input: "x" output: "y" }"#)?;
/// let batching = Batching::new(32, Duration::from_millis(2)).pad("x", 1).trim("y", 1, "x", 1);
/// let net = Engine::builder().build()?.load(relu).batching(batching).wait()?;
/// let outputs = net.run().input("x", Tensor::new([1, 2], vec![-1.0f32, 2.0])?).wait()?;
/// assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batching {
    max_rows: usize,
    max_delay: Duration,
    pads: Vec<(String, usize)>,
    trims: Vec<((String, usize), (String, usize))>,
    rows: NamedRows,
    mask: Option<(String, usize)>,
}

impl Batching {
    /// A batch asks for admission when it has `max_rows`, or `max_delay` after its first request, and goes on filling
    /// while it is queued. A request with more rows than `max_rows` makes a batch by itself.
    ///
    /// A batch of [sessions](crate::Session) asks at once. It then waits, for up to `max_delay`, until it is full or the sessions of
    /// the batch before it have asked for their next runs.
    pub fn new(max_rows: usize, max_delay: Duration) -> Batching {
        Batching { max_rows, max_delay, pads: Vec::new(), trims: Vec::new(), rows: NamedRows::new(), mask: None }
    }

    /// Says that an input or an output has its rows along this axis, and not the first.
    pub fn row_axis(mut self, blob: impl Into<String>, axis: usize) -> Batching {
        self.rows.insert(blob.into(), Some(axis));
        self
    }

    /// Says that an input of up to 64 numbers has no rows, so that only requests with equal values of it share a run.
    ///
    /// There is no need if the net declares it as a scalar, or with a fixed shape beside inputs with any number of rows.
    pub fn shared(mut self, input: impl Into<String>) -> Batching {
        self.rows.insert(input.into(), None);
        self
    }

    /// Lets sessions share a run although their [appended](crate::State::appended) state differs in length.
    ///
    /// The input `mask` has an element along `axis` for each position, past and new. It and the state are padded with zeros, at
    /// whichever end the net's ops need, and it is taken on trust that a zero in the mask hides its position.
    pub fn ragged(self, mask: impl Into<String>, axis: usize) -> Batching {
        Batching { mask: Some((mask.into(), axis)), ..self }
    }

    pub(crate) fn named_rows(&self) -> NamedRows {
        self.rows.clone()
    }

    /// Lets requests that differ along this axis of an input share a batch. Shorter ones get zeros at the end.
    pub fn pad(mut self, input: impl Into<String>, axis: usize) -> Batching {
        self.pads.push((input.into(), axis));
        self
    }

    /// Cuts an axis of an output back to the length that the request had along an axis of an input.
    pub fn trim(
        mut self,
        output: impl Into<String>,
        axis: usize,
        input: impl Into<String>,
        input_axis: usize,
    ) -> Batching {
        self.trims.push(((output.into(), axis), (input.into(), input_axis)));
        self
    }
}

struct Member {
    inputs: Vec<Tensor>,
    rows: usize,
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
    rows: usize,
}

#[derive(Default)]
struct Batch {
    gathered: Mutex<Gathered>,
    is_full: Notify,
    member_left: Arc<Notify>,
}

pub(crate) struct Batcher {
    engine: Engine,
    net: Arc<LoadedNet>,
    layout: Layout,
    proof: Proof,
    max_rows: usize,
    max_delay: Duration,
    /// The batches that requests may join. Locked before any of them.
    open: Mutex<HashMap<Key, Weak<Batch>>>,
    awaited: Awaited,
}

impl Gathered {
    /// Whether there is room for more rows, if need be by forgetting requests that have ended.
    fn make_room(&mut self, rows: usize, max_rows: usize) -> bool {
        if self.rows.saturating_add(rows) > max_rows {
            self.members.retain(|member| !member.reply.is_unwanted());
            self.rows = self.members.iter().map(|member| member.rows).sum();
        }
        self.rows.saturating_add(rows) <= max_rows
    }
}

impl Batcher {
    pub fn new(engine: Engine, net: Arc<LoadedNet>, layout: Layout, batching: &Batching) -> Arc<Batcher> {
        let Batching { max_rows, max_delay, .. } = *batching;
        let proof = Proof::new(net.clone());
        Arc::new(Batcher {
            engine,
            net,
            layout,
            proof,
            max_rows,
            max_delay,
            open: Mutex::default(),
            awaited: Awaited::default(),
        })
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
        let RunRequest { priority, no_wait, parent, session, .. } = request;
        let SessionRequest { binding, step, .. } = session.map(|session| *session).unwrap_or_default();
        let session = step.as_ref().map(Step::session_id);
        let case = Case { kind, binding: binding.as_deref().map(Binding::id) };
        // A request that is known to go alone need not wait for others.
        let goes_alone = self.proof.known(&case) == Some(false);
        let (nesting, rows) = (parent.as_deref().map(Parent::batch_key), self.layout.rows(&inputs));
        self.add(
            Key { case, priority, no_wait, goes_alone, nesting },
            Member { inputs, rows, binding, session, due, parent, reply, _waiting },
        );
        session.into_iter().for_each(|session| self.awaited.note_back(session));
    }

    /// Sees to members in the background. As the engine closes they are dropped, which tells their callers so.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let (engine, work) = (self.engine.clone(), Box::pin(work));
        self.engine.0.spawn(async move { _ = first_of(work, engine.0.closed()).await });
    }

    async fn reserve(&self, key: &Key, queueing: Queueing) -> Result<Box<Reservation>, Failure> {
        self.net.reserve(key.priority, queueing, key.nesting.as_ref()).await
    }

    fn add(self: &Arc<Self>, key: Key, member: Member) {
        let mut open = self.open.lock();
        let batch = match open.remove(&key).as_ref().and_then(Weak::upgrade) {
            Some(batch) if batch.gathered.lock().make_room(member.rows, self.max_rows) => batch,
            too_full => {
                too_full.into_iter().for_each(|batch| batch.is_full.notify_one());
                let batch = Arc::<Batch>::default();
                self.spawn(self.clone().send_off(key.clone(), batch.clone()));
                batch
            }
        };
        let member_left = batch.member_left.clone();
        member.reply.when_unwanted(move || member_left.notify_waiters());
        let mut gathered = batch.gathered.lock();
        gathered.rows += member.rows;
        gathered.members.push(member);
        // Requests with no rows must not gather without end either.
        if gathered.rows.max(gathered.members.len()) >= self.max_rows || key.goes_alone {
            batch.is_full.notify_one();
        } else {
            open.insert(key, Arc::downgrade(&batch));
        }
    }

    /// Sees a batch through, from its first request to its answers.
    async fn send_off(self: Arc<Self>, key: Key, batch: Arc<Batch>) {
        let admitted = async {
            let time_is_up = first_of(self.engine.sleep(self.max_delay), self.engine.0.closing());
            let filled = first_of(batch.is_full.notified(), time_is_up);
            let reserved = self.reserve(&key, if key.no_wait { Queueing::Never } else { Queueing::IfRoom });
            if key.case.binding.is_none() {
                filled.await;
                return reserved.await;
            }
            // The sessions whose run has just made room are about to ask for their next.
            let reservation = reserved.await?;
            first_of(self.awaited.all_back(), filled).await;
            Ok(reservation)
        };
        let (mut admitted, mut reservation) = (pin!(admitted), None);
        let members = loop {
            let member_left = batch.member_left.notified();
            match self.close_if(reservation.is_some(), &key, &batch) {
                Some(members) => break members,
                None => reservation = first_of(&mut admitted, member_left).await,
            }
        };
        if let Some(reservation) = reservation {
            self.awaited.expect(members.iter().filter_map(|member| member.session));
            let (batcher, key, member_left) = (self.clone(), key.clone(), batch.member_left.clone());
            let in_bucket = self.layout.bucket(members.iter().map(|member| &member.inputs)).is_some();
            Group { batcher, key, members, member_left, in_bucket }.answer(reservation).await;
        }
    }

    /// Takes a batch's members and lets no more join, if it `is_admitted` or they have all left.
    fn close_if(&self, is_admitted: bool, key: &Key, batch: &Arc<Batch>) -> Option<Vec<Member>> {
        let (mut open, mut gathered) = (self.open.lock(), batch.gathered.lock());
        if !is_admitted && !gathered.members.iter().all(|member| member.reply.is_unwanted()) {
            return None;
        }
        if open.get(key).is_some_and(|known| known.as_ptr() == Arc::as_ptr(batch)) {
            open.remove(key);
        }
        Some(std::mem::take(&mut gathered.members))
    }
}
