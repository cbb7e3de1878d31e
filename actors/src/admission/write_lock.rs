//! A workspace's lock for writing, which refuses a wait that could never end.
//!
//! A run holds the lock until it has drained. If one of its ops asks for an inner run or a swap that needs a lock, the
//! outer run's lock **waits for** that one. A request that would close a cycle of such waits is refused.

use std::sync::Arc;

use parking_lot::Mutex;
use ringmail_devices::{ErrorKind, Failure};
use tokio::sync::watch;

use super::semaphore::{Permit, Semaphore};
use crate::control::priority::Priority;
use crate::nesting::lineage::LockId;

/// An engine's waits, each from a lock that is held to one that is wanted.
#[derive(Default)]
pub(crate) struct LockWaits {
    waits: Mutex<Vec<(LockId, LockId)>>,
    /// A lock for each op that waits.
    wanted: Mutex<Vec<LockId>>,
}

impl LockWaits {
    /// Whether an op waits for one of these.
    pub fn is_any_wanted(&self, mut locks: impl Iterator<Item = LockId>) -> bool {
        locks.any(|lock| self.wanted.lock().contains(&lock))
    }
}

pub(crate) struct WriteLock {
    id: LockId,
    /// Writers get the lock in the order they came.
    line: Arc<Semaphore>,
    waits: Arc<LockWaits>,
    ops_in_line: watch::Sender<usize>,
}

/// An op's wait for a lock.
struct InLine<'a> {
    lock: &'a WriteLock,
    held: &'a [LockId],
}

impl WriteLock {
    pub fn new(waits: &Arc<LockWaits>) -> Arc<WriteLock> {
        let (id, line, ops_in_line) = (LockId::unique(), Semaphore::new(1), watch::Sender::new(0));
        Arc::new(WriteLock { id, line, waits: waits.clone(), ops_in_line })
    }

    pub fn id(&self) -> LockId {
        self.id
    }

    pub fn try_take(&self) -> Option<Permit> {
        self.line.try_enter()
    }

    /// Waits for the lock. If it is an op that asks, `held` are the locks that stay taken meanwhile.
    pub async fn take(&self, held: Option<&[LockId]>) -> Result<Permit, Failure> {
        let _in_line = held.map(|held| self.join_line(held)).transpose()?;
        self.line.enter(Priority::Normal, None).await
    }

    /// Ends once an op waits for the lock. Whoever holds it must then wait for nothing that the op's run may have.
    pub async fn wanted_by_op(&self) {
        // The sender is borrowed, so it is not dropped.
        let _ = self.ops_in_line.subscribe().wait_for(|&ops| ops > 0).await;
    }

    fn join_line<'a>(&'a self, held: &'a [LockId]) -> Result<InLine<'a>, Failure> {
        let mut waits = self.waits.waits.lock();
        let (mut awaited, mut looked_at) = (vec![self.id], 0);
        while let Some(&lock) = awaited.get(looked_at) {
            if held.contains(&lock) {
                return Err(deadlock(lock == self.id));
            }
            for &(holder, wanted) in waits.iter() {
                if holder == lock && !awaited.contains(&wanted) {
                    awaited.push(wanted);
                }
            }
            looked_at += 1;
        }
        waits.extend(held.iter().map(|&holder| (holder, self.id)));
        drop(waits);
        self.waits.wanted.lock().push(self.id);
        self.ops_in_line.send_modify(|ops| *ops += 1);
        Ok(InLine { lock: self, held })
    }
}

fn deadlock(is_own: bool) -> Failure {
    let holder = if is_own { "its own run writes" } else { "is being written by a run that waits for the op's own" };
    let message = format!(
        "an op cannot write a workspace that {holder}, as each would wait for the other; return the new values from the \
         op, or use another workspace"
    );
    Failure::new(ErrorKind::Op, message)
}

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        let mut wanted = self.lock.waits.wanted.lock();
        if let Some(position) = wanted.iter().position(|&lock| lock == self.lock.id) {
            wanted.swap_remove(position);
        }
        drop(wanted);
        let mut waits = self.lock.waits.waits.lock();
        for &holder in self.held {
            if let Some(position) = waits.iter().position(|&wait| wait == (holder, self.lock.id)) {
                waits.swap_remove(position);
            }
        }
        drop(waits);
        self.lock.ops_in_line.send_modify(|ops| *ops -= 1);
    }
}
