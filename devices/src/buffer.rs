//! The memory behind a tensor.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::memory::Block;
use crate::{BufferPool, DType, Device, Element, Failure, Tensor, TensorError};

/// An allocation on an accelerator. Dropping it frees the memory.
pub trait DeviceMemory: Any + Send + Sync {
    /// The device that holds it.
    fn device(&self) -> Device;
    /// Copies it, or as much of a page as has this shape, to the host now, outside any stream. The work that wrote it must have finished.
    fn read(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure>;

    /// As [`read`](Self::read), for a look that the user's program has not asked for. No simulated fault strikes it.
    fn peek(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        self.read(dtype, shape)
    }

    /// Whether it has one address, and is not a list of other memory.
    fn is_in_one_piece(&self) -> bool {
        true
    }
}

/// Makes a tensor, the same each time.
pub trait Recipe: Any + Send + Sync {
    /// The tensor, in any shape.
    fn make(&self) -> Result<Tensor, TensorError>;
}

impl<F: Fn() -> Result<Tensor, TensorError> + Send + Sync + 'static> Recipe for F {
    fn make(&self) -> Result<Tensor, TensorError> {
        self()
    }
}

enum Owner {
    Block(ManuallyDrop<Block>, Option<BufferPool>),
    /// A caller's `Vec`, adopted without a copy.
    /// If it holds strings, the length of the longest is kept beside it once that is known.
    Vec(Box<dyn Any + Send + Sync>, OnceLock<usize>),
    /// Whatever holds a caller's bytes, which are only ever read.
    Lent(#[expect(dead_code, reason = "it is kept to be dropped")] Arc<dyn Any + Send + Sync>),
    /// A block of which other buffers have other parts.
    #[cfg(target_os = "linux")]
    Slab {
        _whole: Arc<Block>,
    },
    Device(Box<dyn DeviceMemory>),
    /// Host memory that is made when it is first read. The recipe is then dropped, with all that it holds.
    Deferred(Box<(PendingRecipe, OnceLock<Buffer>)>),
}

type PendingRecipe = Mutex<Option<Arc<dyn Recipe>>>;

pub(crate) struct Buffer {
    /// Dangling for device memory and deferred memory.
    start: NonNull<u8>,
    capacity: usize,
    owner: Owner,
}

// SAFETY: `start` points into `owner`, which is `Send`.
unsafe impl Send for Buffer {}
// SAFETY: `Tensor` writes through `start` only while it holds the sole reference.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn from_block(block: Block, pool: Option<BufferPool>) -> Buffer {
        Buffer { start: block.start(), capacity: block.capacity(), owner: Owner::Block(ManuallyDrop::new(block), pool) }
    }

    /// # Safety
    /// The block has `len` bytes from `start` on, which nothing else uses.
    #[cfg(target_os = "linux")]
    pub(crate) unsafe fn part_of(slab: Arc<Block>, start: usize, len: usize) -> Buffer {
        // SAFETY: the caller's promise.
        Buffer { start: unsafe { slab.start().add(start) }, capacity: len, owner: Owner::Slab { _whole: slab } }
    }

    pub(crate) fn from_vec<T: Element>(mut data: Vec<T>) -> Buffer {
        let start = NonNull::new(data.as_mut_ptr()).expect("a Vec's pointer is not null").cast();
        Buffer { start, capacity: size_of_val(data.as_slice()), owner: Owner::Vec(Box::new(data), OnceLock::new()) }
    }

    pub(crate) fn lent(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Buffer {
        // The bytes may lie within the owner, which therefore must not move again.
        let owner = Arc::new(owner);
        let bytes = NonNull::from((*owner).as_ref());
        Buffer { start: bytes.cast(), capacity: bytes.len(), owner: Owner::Lent(owner) }
    }

    pub(crate) fn on_device(memory: Box<dyn DeviceMemory>, capacity: usize) -> Buffer {
        Buffer { start: NonNull::dangling(), capacity, owner: Owner::Device(memory) }
    }

    pub(crate) fn deferred(recipe: Arc<dyn Recipe>, capacity: usize) -> Buffer {
        let owner = Owner::Deferred(Box::new((Mutex::new(Some(recipe)), OnceLock::new())));
        Buffer { start: NonNull::dangling(), capacity, owner }
    }

    #[inline]
    pub(crate) fn host_start(&self) -> Result<NonNull<u8>, TensorError> {
        match &self.owner {
            Owner::Device(memory) => Err(TensorError::not_on_host(memory.device())),
            Owner::Deferred(deferred) => self.make(&deferred.0, &deferred.1),
            _ => Ok(self.start),
        }
    }

    #[cold]
    fn make(
        &self,
        recipe: &Mutex<Option<Arc<dyn Recipe>>>,
        made: &OnceLock<Buffer>,
    ) -> Result<NonNull<u8>, TensorError> {
        if let Some(buffer) = made.get() {
            return buffer.host_start();
        }
        let mut recipe = recipe.lock();
        if let Some(recipe) = &*recipe {
            let buffer = self.follow(&**recipe)?;
            made.get_or_init(|| buffer);
        }
        *recipe = None;
        made.get().expect("the recipe is dropped only once it has been followed").host_start()
    }

    /// If this is deferred memory that has not been made, a copy of it that leaves it so.
    pub(crate) fn make_apart(&self) -> Option<Result<Buffer, TensorError>> {
        Some(self.follow(&*self.recipe()?))
    }

    /// The recipe, if this is deferred memory that has not been made.
    #[inline]
    pub(crate) fn recipe(&self) -> Option<Arc<dyn Recipe>> {
        let Owner::Deferred(deferred) = &self.owner else { return None };
        deferred.0.lock().clone()
    }

    fn follow(&self, recipe: &dyn Recipe) -> Result<Buffer, TensorError> {
        recipe.make()?.into_buffer(self.capacity)
    }

    /// Whether it is host memory, with no recipe that may hold more.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.owner, Owner::Block(..) | Owner::Vec(..))
    }

    #[inline]
    pub(crate) fn is_lent(&self) -> bool {
        matches!(self.owner, Owner::Lent(_))
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline]
    pub(crate) fn device_memory(&self) -> Option<&dyn DeviceMemory> {
        match &self.owner {
            Owner::Device(memory) => Some(memory.as_ref()),
            _ => None,
        }
    }

    /// The length of the longest string, or 0 if it holds none.
    pub(crate) fn longest_string(&self) -> usize {
        let Owner::Vec(data, longest) = &self.owner else { return 0 };
        let Some(strings) = data.downcast_ref::<Vec<String>>() else { return 0 };
        *longest.get_or_init(|| strings.iter().map(String::len).max().unwrap_or(0))
    }

    /// To be called before strings are written.
    pub(crate) fn forget_longest_string(&mut self) {
        if let Owner::Vec(_, longest) = &mut self.owner {
            longest.take();
        }
    }

    /// Gives back the `Vec` that this buffer adopted, leaving it empty.
    pub(crate) fn take_vec<T: Element>(&mut self) -> Option<Vec<T>> {
        let Owner::Vec(data, _) = &mut self.owner else { return None };
        let data = std::mem::take(data.downcast_mut::<Vec<T>>()?);
        self.capacity = 0;
        Some(data)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Block(block, pool) = &mut self.owner {
            // SAFETY: this is the only place that takes the block, and the buffer is not used again.
            let block = unsafe { ManuallyDrop::take(block) };
            if let Some(pool) = pool {
                pool.give_back(block);
            }
        }
    }
}
