//! The sessions that clients name with Triton's `sequence_id`.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use ringmail::Session;
use tokio::time::Instant;

use crate::error::{Kind, Result, invalid};
use crate::keys::Scope;
use crate::model::Model;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SequenceId {
    Number(u64),
    Text(String),
}

/// It stays with the version of the model that it started on.
pub(crate) struct Sequence {
    pub model: Arc<Model>,
    pub session: Session,
    last_used: Mutex<Instant>,
}

#[derive(Default)]
struct Live {
    by_scope: HashMap<Scope, HashMap<SequenceId, Arc<Sequence>>>,
    is_swept: bool,
}

/// One model's.
pub(crate) struct Sequences {
    live: Arc<Mutex<Live>>,
    /// For each scope, so that one cannot crowd another out.
    most: usize,
    idle: Duration,
}

/// A request's hold on its sequence.
pub(crate) struct Turn<'a> {
    pub sequence: Arc<Sequence>,
    owner: &'a Sequences,
    scope: Scope,
    id: SequenceId,
    /// Whether the sequence is forgotten when this is dropped.
    ends: bool,
    /// The sequence that had this id before, which comes back if this one fails to start.
    replaced: Option<Arc<Sequence>>,
}

impl Sequences {
    pub fn new(most: usize, idle: Duration) -> Sequences {
        Sequences { live: Arc::default(), most, idle }
    }

    pub fn count(&self) -> usize {
        self.live.lock().by_scope.values().map(HashMap::len).sum()
    }

    pub fn clear(&self) {
        let ended = std::mem::take(&mut self.live.lock().by_scope);
        drop(ended);
    }

    /// Starts a sequence, in place of any with that id. That is undone unless its first run succeeds.
    pub fn start(&self, scope: Scope, id: SequenceId, model: &Arc<Model>) -> Result<Turn<'_>> {
        let (session, last_used) = (model.net.session()?, Mutex::new(Instant::now()));
        let sequence = Arc::new(Sequence { model: model.clone(), session, last_used });
        let mut live = self.live.lock();
        let own = live.by_scope.entry(scope).or_default();
        if own.len() >= self.most && !own.contains_key(&id) {
            let most = self.most;
            return Err(
                Kind::Overloaded.error(format_args!("{most} sequences are open, which is the model's max_sequences"))
            );
        }
        let replaced = own.insert(id.clone(), sequence.clone());
        if !std::mem::replace(&mut live.is_swept, true) {
            tokio::spawn(sweep(Arc::downgrade(&self.live), self.idle));
        }
        Ok(Turn { sequence, owner: self, scope, id, ends: true, replaced })
    }

    pub fn resume(&self, scope: Scope, id: SequenceId) -> Result<Turn<'_>> {
        let sequence =
            self.live.lock().by_scope.get(&scope).and_then(|own| own.get(&id)).cloned().ok_or_else(|| {
                let idle = self.idle;
                invalid(format_args!("the sequence {id} has ended, was idle for {idle:?}, or needs sequence_start"))
            })?;
        Ok(Turn { sequence, owner: self, scope, id, ends: false, replaced: None })
    }
}

impl Turn<'_> {
    /// A run that fails leaves its sequence as it was, so that the client can send it again.
    pub fn succeed(mut self, is_last: bool) {
        self.ends = is_last;
        self.replaced = None;
    }

    pub fn end(mut self) {
        self.ends = true;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.sequence.last_used.lock() = Instant::now();
        if self.ends
            && let Some(own) = self.owner.live.lock().by_scope.get_mut(&self.scope)
            && own.get(&self.id).is_some_and(|known| Arc::ptr_eq(known, &self.sequence))
        {
            match self.replaced.take() {
                Some(replaced) => own.insert(self.id.clone(), replaced),
                None => own.remove(&self.id),
            };
        }
    }
}

/// Ends idle sequences for as long as there are any sequences.
async fn sweep(live: Weak<Mutex<Live>>, idle: Duration) {
    loop {
        tokio::time::sleep(idle / 4).await;
        let Some(live) = live.upgrade() else { return };
        let mut live = live.lock();
        live.by_scope.retain(|_, own| {
            own.retain(|_, sequence| Arc::strong_count(sequence) > 1 || sequence.last_used.lock().elapsed() < idle);
            !own.is_empty()
        });
        if live.by_scope.is_empty() {
            live.is_swept = false;
            return;
        }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SequenceId::Number(number) => number.fmt(f),
            SequenceId::Text(text) => write!(f, "{text:?}"),
        }
    }
}
