//! One of the pool's threads, as ops and chores see it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringmail_devices::BufferPool;
use ringmail_devices::pool::{Flow, PoolHandle, Worker};
use ringmail_ops::Host;

use crate::control::decision::Control;
use crate::nesting::current::{AtStep, Inside, with_current_run};
use crate::run::Run;
use crate::schedule::item::Item;
use crate::services::{Chore, ChoreQueue, Services};

pub(super) struct PoolHost<'a> {
    pub worker: &'a Worker<'a, Run>,
    services: &'a Services,
    pub control: &'a Control,
    seed: u64,
    /// The most workers that may share an op.
    op_threads: usize,
}

impl Host for PoolHost<'_> {
    fn memory(&self) -> &BufferPool {
        self.services.memory()
    }

    fn run_seed(&self) -> u64 {
        self.seed
    }

    fn now(&self) -> Duration {
        self.services.clock().now()
    }

    fn sleep(&self, duration: Duration) {
        self.control.sleep(duration);
    }

    fn spin(&self, duration: Duration) {
        let end = Instant::now().checked_add(duration);
        while end.is_none_or(|end| Instant::now() < end) && !self.control.is_stopped() {}
    }

    fn stop(&self) -> &dyn ringmail_ops::Stop {
        self.control
    }

    fn threads(&self) -> usize {
        self.worker.threads().min(self.op_threads)
    }

    fn split(&self, count: usize, piece: &(dyn Fn(usize) + Sync)) {
        if count <= self.op_threads {
            return self.offer(count, piece);
        }
        let next = AtomicUsize::new(0);
        let claim = || Some(next.fetch_add(1, Relaxed)).filter(|&number| number < count);
        let lane = |_| std::iter::from_fn(claim).for_each(piece);
        if self.op_threads == 1 { lane(0) } else { self.offer(self.op_threads, &lane) }
    }
}

impl<'a> PoolHost<'a> {
    fn offer(&self, count: usize, piece: &(dyn Fn(usize) + Sync)) {
        // A piece is a part of its op on any worker, and so may wait for a run as the op may.
        let step = AtStep::current();
        with_current_run(|run| {
            self.worker.split(count, &|number| {
                let _inside = (Inside::op_of(run), AtStep::enter(step));
                piece(number);
            })
        })
        .unwrap_or_else(|| self.worker.split(count, piece));
    }

    #[inline(always)]
    pub fn of(run: &'a Run, worker: &'a Worker<'a, Run>) -> PoolHost<'a> {
        PoolHost {
            worker,
            services: run.services(),
            control: run.control(),
            seed: run.seed(),
            op_threads: run.op_threads(),
        }
    }

    /// Returns the first of these ready items for this worker, and offers the others to all.
    #[inline(always)]
    pub fn share_out(&self, run: &Run, ready: impl Iterator<Item = Item>) -> Option<Item> {
        let mut ready = ready.map(|item| enlist(run, item));
        let first = ready.next()?;
        if ready.map(|item| self.worker.push(item.0)).count() > 0 {
            self.worker.publish(run);
        }
        Some(first)
    }
}

/// Notes that an item is ready, and gives what to queue for it.
#[inline]
pub(super) fn enlist(run: &Run, item: Item) -> Item {
    if run.schedule().is_ranked { enlist_by_rank(run, item) } else { item }
}

#[inline(never)]
fn enlist_by_rank(run: &Run, item: Item) -> Item {
    let Some(rank) = run.schedule().rank_of(run.program(), item) else { return item };
    run.frame().ranked().push(rank, item);
    Item::BEST
}

impl ChoreQueue for PoolHandle<Run> {
    fn push(&self, flow: &Arc<Flow>, services: Arc<Services>, control: Arc<Control>, chore: Chore) {
        self.spawn(flow, move |worker| {
            chore(&PoolHost { worker, services: &services, control: &control, seed: 0, op_threads: usize::MAX })
        });
    }
}
