//! The ready items of a run whose tasks are long enough to be kept in the exact order of their ranks.
//!
//! The workers' queues then hold one [`Item::BEST`] for each item here.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use parking_lot::Mutex;

use super::{Item, Start};
use crate::run::Run;

/// Items by the bits of their rank, which are in the same order. Of equals, the earliest in the plan goes first.
#[derive(Default)]
pub(crate) struct Ranked(Mutex<BinaryHeap<(u32, Reverse<u32>)>>);

impl Ranked {
    pub fn pop(&self) -> Option<Item> {
        self.0.lock().pop().map(|(_, Reverse(item))| Item(item))
    }
}

impl Run {
    /// The rank of the task or group that an item starts.
    pub(super) fn rank(&self, item: Item) -> Option<u32> {
        let task = match item.start() {
            Start::Task(task) => task,
            Start::Walk(position) => self.program.details[self.pace.schedule.walked[position as usize] as usize].task,
            Start::After(_) | Start::Past(_) | Start::Best => return None,
        };
        Some(self.pace.schedule.rank(task).to_bits())
    }

    /// Notes that an item is ready, and gives what to queue for it.
    #[inline]
    pub(super) fn enlist(&self, item: Item) -> Item {
        if self.pace.schedule.is_ranked { self.enlist_by_rank(item) } else { item }
    }

    #[inline(never)]
    fn enlist_by_rank(&self, item: Item) -> Item {
        let Some(rank) = self.rank(item) else { return item };
        self.frame.ranked.0.lock().push((rank, Reverse(item.0)));
        Item::BEST
    }
}
