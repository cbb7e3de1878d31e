//! The runs, of any engine, whose ops have led to a request. Each of them may be held up until it has been answered.

use std::sync::atomic::{AtomicU64, Ordering};

/// Runs that each start the next and then end would otherwise pass on an ever longer list.
const MOST_ANCESTORS: usize = 4096;

fn new_id() -> u64 {
    static MADE: AtomicU64 = AtomicU64::new(0);
    MADE.fetch_add(1, Ordering::Relaxed)
}

/// Tells an engine from the others in the process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EngineId(u64);

/// Tells a workspace's write lock from all others in the process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LockId(u64);

impl EngineId {
    pub fn unique() -> EngineId {
        EngineId(new_id())
    }
}

impl LockId {
    pub fn unique() -> LockId {
        LockId(new_id())
    }
}

/// Tells a run from those of all engines.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RunKey {
    pub engine: EngineId,
    pub id: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ancestor {
    run: RunKey,
    /// The workspace that it is writing.
    lock: Option<LockId>,
    /// Whether it is taken to wait for the request. If a future was handed to another task on the way, it may not.
    is_waiting: bool,
}

/// A request's ancestors. Those of a batch are collected from its members'.
#[derive(Clone, Default)]
pub(crate) struct Lineage(Vec<Ancestor>);

impl Lineage {
    /// That of a request from an op of `run`, which has this lineage and holds `lock`.
    pub fn through(&self, run: RunKey, lock: Option<LockId>) -> Lineage {
        let older = self.0.rchunks(MOST_ANCESTORS).next().unwrap_or_default();
        Lineage([older, &[Ancestor { run, lock, is_waiting: true }]].concat())
    }

    /// The same ancestors, all taken to wait or none.
    pub fn with_waiting(mut self, is_waiting: bool) -> Lineage {
        for ancestor in &mut self.0 {
            ancestor.is_waiting = is_waiting;
        }
        self
    }

    pub fn has(&self, run: RunKey) -> bool {
        self.0.iter().any(|ancestor| ancestor.run == run)
    }

    /// Whether all the ancestors are of one engine, are known to wait, and write no workspace.
    pub fn is_plain(&self, engine: EngineId) -> bool {
        self.0.iter().all(|ancestor| ancestor.run.engine == engine && ancestor.is_waiting && ancestor.lock.is_none())
    }

    /// The workspaces that the ancestors are writing.
    pub fn locks(&self) -> impl Iterator<Item = LockId> {
        self.0.iter().filter_map(|ancestor| ancestor.lock)
    }

    /// Those that stay locked until the request has been answered.
    pub fn held_locks(&self) -> Vec<LockId> {
        self.0.iter().filter(|ancestor| ancestor.is_waiting).filter_map(|ancestor| ancestor.lock).collect()
    }
}

impl<'a> FromIterator<&'a Lineage> for Lineage {
    fn from_iter<I: IntoIterator<Item = &'a Lineage>>(members: I) -> Lineage {
        let mut ancestors: Vec<_> = members.into_iter().flat_map(|member| &member.0).copied().collect();
        ancestors.sort_unstable();
        ancestors.dedup();
        Lineage(ancestors)
    }
}
