//! The threads, memory and instruction set that a kernel works with.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use ringmail_devices::{BufferPool, DType, Tensor};

use crate::simd::Level;
use crate::{ContextInternals, Host, OpContext, OpResult};

/// The least work, in processor cycles, that is worth a piece of its own. Tests have small data, and split it too.
const PIECE_CYCLES: usize = if cfg!(test) { 1 } else { 12_000 };
/// Spare pieces let threads that run at different speeds finish together.
const PIECES_PER_THREAD: usize = 12;

#[derive(Clone, Copy)]
pub(crate) struct Team<'a> {
    host: Option<&'a dyn Host>,
    threads: usize,
    memory: &'a BufferPool,
    pub level: Level,
}

impl<'a> Team<'a> {
    pub fn of(cx: &'a OpContext<'_>) -> Team<'a> {
        Team { host: Some(cx.host()), threads: cx.threads(), memory: cx.host().memory(), level: Level::best() }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Whether the run has failed or been cancelled. A team inside a piece cannot tell.
    pub fn should_stop(&self) -> bool {
        self.host.is_some_and(Host::should_stop)
    }

    /// Floats with arbitrary values.
    pub fn floats(&self, shape: &[usize]) -> OpResult<Tensor> {
        self.tensor(DType::F32, shape)
    }

    /// Elements with arbitrary values.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> OpResult<Tensor> {
        Ok(self.memory.tensor(dtype, shape)?)
    }

    /// Calls `work` with ranges that cover `0..items` once. An item takes roughly `item_cycles`.
    pub fn share(&self, items: usize, item_cycles: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let worthwhile = items.saturating_mul(item_cycles) / PIECE_CYCLES;
        let pieces = worthwhile.min(items).min(self.threads * PIECES_PER_THREAD);
        match self.host {
            Some(host) if pieces > 1 && self.threads > 1 => {
                // Helpers take pieces from the back, but prefetching wants to go forwards. So a piece's number only
                // picks a half, and each half is dealt out in order.
                let halves = [0, pieces / 2].map(AtomicUsize::new);
                host.split(pieces, &|piece| {
                    let part = halves[usize::from(piece >= pieces / 2)].fetch_add(1, Ordering::Relaxed);
                    work(even_part(items, pieces, part));
                });
            }
            _ if items > 0 => work(0..items),
            _ => {}
        }
    }

    /// As [`share`](Self::share), for work that may fail. Each piece gets a team of one thread.
    pub fn try_share(&self, items: usize, item_cycles: usize, work: &FallibleWork<'_>) -> OpResult {
        let (memory, level, outcome) = (self.memory, self.level, Mutex::new(Ok(())));
        self.share(items, item_cycles, &|items| {
            if let Err(error) = work(Team { host: None, threads: 1, memory, level }, items) {
                *outcome.lock() = Err(error);
            }
        });
        outcome.into_inner()
    }

    /// Shares out the rows of `out`. `work` gets the number of its first row, and whole rows.
    pub fn share_rows(&self, out: &mut [f32], row_len: usize, row_cycles: usize, work: &RowWork<'_>) {
        let rows = out.len().checked_div(row_len).unwrap_or(0);
        let out = SharedOut::new(out);
        self.share(rows, row_cycles, &|rows| {
            // SAFETY: the ranges are disjoint.
            work(rows.start, unsafe { out.slice(rows.start * row_len, rows.len() * row_len) });
        });
    }
}

pub(crate) type FallibleWork<'a> = dyn Fn(Team<'_>, Range<usize>) -> OpResult + Sync + 'a;
pub(crate) type RowWork<'a> = dyn Fn(usize, &mut [f32]) + Sync + 'a;

/// One of `parts` ranges that cover `0..total` and differ in length by one at most.
#[inline]
pub(crate) fn even_part(total: usize, parts: usize, part: usize) -> Range<usize> {
    let (each, extra) = (total / parts, total % parts);
    let start = part * each + part.min(extra);
    start..start + each + usize::from(part < extra)
}

/// An output of which several threads write different elements.
#[derive(Clone, Copy)]
pub(crate) struct SharedOut<'a, T = f32> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: elements are only reached by unsafe code, whose callers keep to their own.
unsafe impl<T: Send> Sync for SharedOut<'_, T> {}

impl<'a, T> SharedOut<'a, T> {
    pub fn new(out: &'a mut [T]) -> SharedOut<'a, T> {
        SharedOut { start: out.as_mut_ptr(), len: out.len(), borrow: PhantomData }
    }

    #[inline]
    pub fn at(&self, offset: usize) -> *mut T {
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// Nothing else uses these elements while the slice lives.
    #[inline]
    pub unsafe fn slice(&self, offset: usize, len: usize) -> &'a mut [T] {
        assert!(offset + len <= self.len);
        // SAFETY: the elements are in bounds, and the caller has them to itself.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset), len) }
    }
}

/// Lends `work` floats with arbitrary values that start on a cache line. They stay with the thread, and so in its cache.
pub(crate) fn with_scratch<R>(len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    const LINE: usize = 16;
    const MOST_KEPT: usize = 1 << 21;
    thread_local!(static KEPT: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });

    let mut floats = KEPT.take();
    if floats.len() < len + LINE {
        floats = vec![0.0; len + LINE];
    }
    let skip = floats.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
    let result = work(&mut floats[skip..skip + len]);
    if len <= MOST_KEPT {
        KEPT.set(floats);
    }
    result
}
