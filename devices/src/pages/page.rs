//! One page, the holds on it, and the budget that it counts in.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::{ErrorKind, Failure, Tensor, TensorError, TensorErrorInternals};

/// The positions in a page. The CUDA kernels have it too.
pub const PAGE_LEN: usize = 32;

/// How many bytes of pages there may be, and are.
#[derive(Debug)]
pub struct PageBudget {
    limit: usize,
    used: AtomicUsize,
}

/// Bytes of a budget, which go back as it is dropped.
pub(super) struct Charge(Arc<PageBudget>, usize);

/// The memory of a page on a GPU.
pub struct GpuPage {
    /// By position, head and feature, so that the positions which a hold reaches lie together.
    pub floats: Tensor,
    /// What a [`PageTable`](super::PageTable) has for it.
    pub address: u64,
}

pub(super) enum Memory {
    /// By head, position and feature.
    Host(Vec<UnsafeCell<f32>>),
    Gpu(Box<GpuPage>),
}

struct Page {
    /// A position is written once, while no [`Hold`] but the writer's reaches it.
    memory: Memory,
    /// The length of each hold.
    holds: Mutex<SmallVec<[usize; 4]>>,
    _charge: Charge,
}

// SAFETY: a position is written only by the maker of the first hold that reaches it, before that hold is shared. The lock orders
// that after the reads of any earlier hold that reached as far.
unsafe impl Sync for Page {}

/// The right to read a page's first `len` positions, which stay as they are while it lasts.
pub(super) struct Hold {
    page: Arc<Page>,
    len: usize,
}

impl PageBudget {
    /// One of this many bytes.
    pub fn new(limit: usize) -> Arc<PageBudget> {
        Arc::new(PageBudget { limit, used: AtomicUsize::new(0) })
    }

    /// The most bytes that there may be.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes of the pages that there are.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, TensorError> {
        let more = |used: usize| used.checked_add(bytes).filter(|&all| all <= self.limit);
        self.used.try_update(Relaxed, Relaxed, more).map(|_| Charge(self.clone(), bytes)).map_err(|used| {
            let why = format!("overloaded, with {used} of {} bytes for sessions' pages in use", self.limit);
            TensorError::from_failure(Failure::new(ErrorKind::Overloaded, why))
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Relaxed);
    }
}

impl Hold {
    /// The first hold on a new page. The caller must write its positions.
    pub fn new(memory: Memory, len: usize, _charge: Charge) -> Hold {
        Hold { page: Arc::new(Page { memory, holds: Mutex::new(SmallVec::from_slice(&[len])), _charge }), len }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// A hold on fewer positions.
    pub fn shortened(&self, len: usize) -> Hold {
        assert!(len <= self.len);
        self.page.holds.lock().push(len);
        Hold { page: self.page.clone(), len }
    }

    /// A hold on more, which the caller must write, unless another hold reaches further than this one.
    pub fn lengthened(&self, len: usize) -> Option<Hold> {
        let mut holds = self.page.holds.lock();
        holds.iter().all(|&other| other <= self.len).then(|| {
            holds.push(len);
            Hold { page: self.page.clone(), len }
        })
    }

    /// The page, which must be on a GPU.
    pub fn on_gpu(&self) -> &GpuPage {
        let Memory::Gpu(page) = &self.page.memory else { unreachable!("a tensor's pages are all on its device") };
        page
    }

    #[inline]
    fn cells(&self, head: usize, positions: Range<usize>, width: usize) -> &[UnsafeCell<f32>] {
        assert!(positions.end <= self.len);
        let Memory::Host(floats) = &self.page.memory else { unreachable!("a tensor's pages are all on its device") };
        &floats[head * PAGE_LEN * width..][positions.start * width..positions.end * width]
    }

    /// One head's positions, of a page that must be on the host.
    #[inline]
    pub fn read(&self, head: usize, width: usize) -> &[f32] {
        let cells = self.cells(head, 0..self.len, width);
        // SAFETY: a cell is laid out as its float, and nothing writes what a shared hold reaches.
        unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) }
    }

    /// # Safety
    ///
    /// The hold must be the first to reach these positions, and not yet be shared.
    pub unsafe fn write(&mut self, head: usize, first: usize, width: usize, floats: &[f32]) {
        let cells = self.cells(head, first..first + floats.len() / width, width);
        // SAFETY: there are no fewer floats than cells, and the caller says that nothing else reaches the cells.
        unsafe { UnsafeCell::raw_get(cells.as_ptr()).copy_from_nonoverlapping(floats.as_ptr(), cells.len()) }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut holds = self.page.holds.lock();
        if let Some(own) = holds.iter().position(|&len| len == self.len) {
            holds.swap_remove(own);
        }
    }
}
