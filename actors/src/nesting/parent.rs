//! The run whose op makes a request, as the request knows it.

use std::sync::Arc;
use std::time::Duration;

use ringmail_devices::Clock;
use ringmail_devices::pool::Tier;

use super::lineage::{Lineage, LockId};
use super::sampling::{Sampled, TracedMember};
use crate::control::caller::Due;
use crate::control::decision::Control;

/// The run whose op is asking, with the runs that that one is nested in.
#[derive(Clone, Default)]
pub struct Parent {
    pub(crate) nesting: Nesting,
    pub(crate) lineage: Lineage,
    /// When they will have no more use for an answer.
    pub(crate) due: Option<Due>,
    /// The run's deadline on its own clock, if the request is on another, or the op may not be waiting for the answer.
    pub(crate) deadline: Option<(Due, Clock)>,
    /// How many runs are waiting, one for the other.
    pub(crate) depth: usize,
    /// That of the op's run, whose failure cancels the request.
    pub(crate) control: Option<Arc<Control>>,
    /// Whether the op is blocked, and so cannot drop the future when its run fails.
    pub(crate) is_blocked: bool,
    pub(crate) sampled: Sampled,
}

/// What the outer runs take up of this engine while they wait.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Nesting {
    /// The innermost one's.
    pub tier: Tier,
    /// Whether one of their ops keeps its worker.
    pub holds_worker: bool,
    /// Whether one of their ops' futures has blocked the thread that all such futures share.
    pub blocks_futures: bool,
    /// Whether they take up nothing that another run may need, so that the request can wait behind others.
    pub may_queue: bool,
}

/// What requests from ops must agree on to share a batch.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BatchKey {
    pub(crate) nesting: Nesting,
    pub(crate) held_locks: Vec<LockId>,
}

impl TracedMember {
    /// A request for so many rows that is made at this time.
    pub fn new(rows: usize, asked: Duration, parent: Option<&Parent>) -> TracedMember {
        TracedMember { rows, asked, sampled: parent.map(|parent| parent.sampled.clone()).unwrap_or_default() }
    }
}

impl Parent {
    /// What a request with this parent has in common with those that it may be batched with.
    pub fn batch_key(&self) -> BatchKey {
        BatchKey { nesting: self.nesting, held_locks: self.lineage.held_locks() }
    }

    /// That of a batch whose members have these, which all have one key.
    pub fn of_batch<'a>(members: impl Iterator<Item = &'a Parent> + Clone) -> Option<Box<Parent>> {
        let nesting = members.clone().next()?.nesting;
        Some(Box::new(Parent {
            nesting,
            depth: members.clone().map(|member| member.depth).max()?,
            lineage: members.map(|member| &member.lineage).collect(),
            ..Parent::default()
        }))
    }
}
