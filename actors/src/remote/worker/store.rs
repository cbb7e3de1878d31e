//! What outlasts a session on a worker: weights by content, and the versions that it keeps for each client.
//!
//! Both stay for `keep_ms` after their last user has gone, so that a client that was only cut off finds its state, and
//! one that starts again need not send its weights again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::{TensorInternals, Value};

use crate::remote::Node;
use crate::remote::wire::Digest;
use crate::remote::wire::message::VersionId;

struct Cached {
    value: Value,
    bytes: usize,
    users: usize,
    idle_since: Duration,
}

/// What one caller has here.
struct Estate {
    id: u64,
    session: u64,
    versions: BTreeMap<VersionId, Value>,
    left_at: Option<Duration>,
}

#[derive(Default)]
struct Shelves {
    weights: BTreeMap<Digest, Cached>,
    /// By caller.
    estates: BTreeMap<u64, Estate>,
    is_sweep_due: bool,
}

pub(super) struct Store {
    node: Arc<Node>,
    shelves: Mutex<Shelves>,
}

/// Keeps some weights in the store while it lives.
pub(super) struct Pins(Arc<Store>, Vec<Digest>);

impl Pins {
    pub fn new(store: &Arc<Store>) -> Pins {
        Pins(store.clone(), Vec::new())
    }

    /// The weight with this content. If the store lacks it, it becomes `new`, which has that many bytes.
    pub fn pin(&mut self, digest: Digest, new: Option<(Value, usize)>) -> Option<Value> {
        let weights = &mut self.0.shelves.lock().weights;
        if let Some((value, bytes)) = new {
            weights.entry(digest).or_insert(Cached { value, bytes, users: 0, idle_since: Duration::ZERO });
        }
        let cached = weights.get_mut(&digest)?;
        cached.users += 1;
        self.1.push(digest);
        Some(cached.value.clone())
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let (mut shelves, now) = (self.0.shelves.lock(), self.0.node.clock.now());
        for digest in &self.1 {
            if let Some(cached) = shelves.weights.get_mut(digest) {
                (cached.users, cached.idle_since) = (cached.users.saturating_sub(1), now);
            }
        }
        drop(shelves);
        self.0.sweep();
    }
}

impl Store {
    pub fn new(node: Arc<Node>) -> Arc<Store> {
        Arc::new(Store { node, shelves: Mutex::default() })
    }

    /// Hands a caller's estate to a new session, less what the caller no longer claims. Gives the estate's id, and the
    /// session that had it.
    pub fn attach(&self, caller: u64, session: u64, claimed: Vec<VersionId>) -> (u64, u64) {
        let (mut shelves, claimed) = (self.shelves.lock(), BTreeSet::from_iter(claimed));
        let new = || Estate { id: self.node.new_id(), session, versions: BTreeMap::new(), left_at: None };
        let estate = shelves.estates.entry(caller).or_insert_with(new);
        estate.versions.retain(|version, _| claimed.contains(version));
        estate.left_at = None;
        (estate.id, std::mem::replace(&mut estate.session, session))
    }

    /// Works on a caller's versions, if `session` still has them.
    pub fn versions<T>(
        &self,
        caller: u64,
        session: u64,
        work: impl FnOnce(&mut BTreeMap<VersionId, Value>) -> T,
    ) -> Option<T> {
        let mut shelves = self.shelves.lock();
        let estate =
            shelves.estates.get_mut(&caller).filter(|estate| estate.session == session && estate.left_at.is_none());
        estate.map(|estate| work(&mut estate.versions))
    }

    pub fn leave(self: &Arc<Self>, caller: u64, session: u64) {
        if let Some(estate) = self.shelves.lock().estates.get_mut(&caller).filter(|estate| estate.session == session) {
            estate.left_at = Some(self.node.clock.now());
        }
        self.sweep();
    }

    /// Frees what has been unused for too long, and the oldest unused weights beyond the limit.
    fn sweep(self: &Arc<Self>) {
        let (settings, now) = (&self.node.settings, self.node.clock.now());
        let (keep, mut room) = (Duration::from_millis(settings.keep_ms), settings.cache_mb.saturating_mul(1 << 20));
        let mut shelves = self.shelves.lock();
        let is_gone =
            |estate: &Estate| estate.left_at.is_some_and(|left| left + keep <= now || estate.versions.is_empty());
        let estates: Vec<_> = shelves.estates.extract_if(.., |_, estate| is_gone(estate)).collect();

        let idle = shelves.weights.iter().filter(|(_, cached)| cached.users == 0);
        let mut idle: Vec<_> = idle.map(|(&digest, cached)| (cached.idle_since, cached.bytes, digest)).collect();
        idle.sort_unstable_by(|a, b| b.cmp(a));
        let stays = |&&(since, bytes, _): &&(Duration, usize, Digest)| {
            since + keep > now && room.checked_sub(bytes).map(|left| room = left).is_some()
        };
        let (staying, going) = idle.split_at(idle.iter().take_while(stays).count());
        let weights: Vec<_> = going.iter().filter_map(|(.., digest)| shelves.weights.remove(digest)).collect();

        let waiting =
            shelves.estates.values().filter_map(|estate| estate.left_at).chain(staying.last().map(|idle| idle.0));
        if let Some(oldest) = waiting.min().filter(|_| !std::mem::replace(&mut shelves.is_sweep_due, true)) {
            let store = Arc::downgrade(self);
            self.node.clock.at(oldest + keep, move || {
                if let Some(store) = store.upgrade() {
                    store.shelves.lock().is_sweep_due = false;
                    store.sweep();
                }
            });
        }
        drop(shelves);
        if !estates.is_empty() || !weights.is_empty() {
            drop((estates, weights));
            self.node.memory.trim();
        }
    }

    /// The sizes of the weights and of the versions.
    pub fn bytes(&self) -> (usize, usize) {
        let shelves = self.shelves.lock();
        let versions =
            shelves.estates.values().flat_map(|estate| estate.versions.values()).filter_map(Value::as_tensor);
        (shelves.weights.values().map(|cached| cached.bytes).sum(), versions.map(TensorInternals::byte_len).sum())
    }

    pub fn clear(&self) {
        let shelves = std::mem::take(&mut *self.shelves.lock());
        drop(shelves);
    }
}
