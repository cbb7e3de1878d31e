//! Tensors: a type, a shape and shared, copy-on-write memory.

use std::any::Any;
use std::fmt;
use std::ptr::NonNull;

use triomphe::Arc;

use crate::Recipe;
use crate::buffer::Buffer;
use crate::memory::Block;
use crate::shape::{Shape, byte_count, element_count};
use crate::{DType, Device, DeviceMemory, Element, Failure, TensorError, TensorErrorInternals, fallible, with_dtype};

/// How a tensor's elements lie in memory. Its shape does not depend on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Row-major. Users, and ops that do not ask for more, only ever see this.
    Standard,
    /// A tensor of shape `[N, C, ...]`, with three dimensions or more, stored as `[N, ..., C]`.
    ChannelsLast,
}

/// An n-dimensional array in row-major order.
///
/// A tensor is a value. Cloning and reshaping share memory, and writing to shared memory copies it first.
///
/// ```
/// # use ringmail_devices as ringmail;
/// use ringmail::Tensor;
///
/// let original = Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// let mut flat = original.reshape([4])?;
/// flat.as_mut_slice::<f32>()?[0] = 9.0;
/// assert_eq!(original.as_slice::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// assert_eq!(flat.into_vec::<f32>()?, [9.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), ringmail::TensorError>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    shape: Shape,
    /// `None` exactly when there are no elements. Otherwise it holds at least `len()` initialised ones.
    buffer: Option<Arc<Buffer>>,
    dtype: DType,
    layout: Layout,
}

impl Tensor {
    #[inline]
    pub(crate) fn with_buffer(
        dtype: DType,
        shape: &[usize],
        allocate: impl FnOnce(usize) -> Result<Buffer, TensorError>,
    ) -> Result<Tensor, TensorError> {
        let buffer = match byte_count(dtype, shape)? {
            0 => None,
            bytes => Some(Arc::new(allocate(bytes)?)),
        };
        Ok(Tensor { shape: Shape::from_slice(shape), buffer, dtype, layout: Layout::Standard })
    }

    /// Adopts `data`, without copying it, as a tensor of this shape.
    pub fn new<T: Element>(shape: impl AsRef<[usize]>, data: Vec<T>) -> Result<Tensor, TensorError> {
        let shape = shape.as_ref();
        let count = element_count(shape)?;
        if data.len() != count {
            return Err(TensorError::new(format!("shape {shape:?} needs {count} elements, got {}", data.len())));
        }
        Tensor::with_buffer(T::DTYPE, shape, |_| Ok(Buffer::from_vec(data)))
    }

    /// A tensor of no dimensions and one element.
    pub fn scalar<T: Element>(value: T) -> Tensor {
        Tensor::new([], vec![value]).expect("an empty shape has one element")
    }

    /// A tensor of shape `[0]`. It takes no memory.
    #[inline]
    pub fn empty(dtype: DType) -> Tensor {
        Tensor { shape: Shape::from_buf_and_len([0; 4], 1), buffer: None, dtype, layout: Layout::Standard }
    }

    /// A tensor of zeros, `false` or empty strings.
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Tensor, TensorError> {
        Tensor::with_buffer(dtype, shape.as_ref(), |bytes| {
            if dtype != DType::String {
                return Ok(Buffer::from_block(Block::zeroed(bytes)?, None));
            }
            Ok(Buffer::from_vec(fallible::filled(String::new(), bytes / dtype.size())?))
        })
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions, outermost first.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether a dimension is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_none()
    }

    /// Where the elements live.
    #[inline]
    pub fn device(&self) -> Device {
        self.device_memory().map_or(Device::CPU, DeviceMemory::device)
    }

    /// The tensor on the host. One on a GPU is copied, which blocks; one on the host is shared.
    pub fn to_host(&self) -> Result<Tensor, TensorError> {
        self.on_host().map_err(TensorError::from_failure)
    }

    /// The same elements under another shape, sharing this tensor's memory.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Tensor, TensorError> {
        let shape = shape.as_ref();
        if element_count(shape)? != self.len() {
            return Err(TensorError::new(format!("cannot reshape {:?} to {shape:?}", self.shape())));
        }
        let buffer = self.buffer.clone();
        Ok(Tensor { shape: Shape::from_slice(shape), buffer, dtype: self.dtype, layout: Layout::Standard })
    }

    /// The elements. Fails if they are of another type or on a GPU.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        // SAFETY: `elements` vouches for `len` valid values of `T`, and nothing writes a shared buffer.
        Ok(unsafe { std::slice::from_raw_parts(self.elements::<T>()?.as_ptr(), self.len()) })
    }

    /// The elements, for writing. If another tensor shares them, they are copied first.
    #[inline]
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        self.unshare()?;
        if T::DTYPE == DType::String {
            self.buffer.iter_mut().filter_map(Arc::get_mut).for_each(Buffer::forget_longest_string);
        }
        // SAFETY: as in `as_slice`, and `unshare` left this tensor the only owner.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.elements::<T>()?.as_ptr(), self.len()) })
    }

    /// The elements as a `Vec`. It is the original one, uncopied, if the tensor adopted it and does not share it.
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>, TensorError> {
        let len = self.as_slice::<T>()?.len();
        match self.buffer.as_mut().and_then(Arc::get_mut).and_then(Buffer::take_vec) {
            Some(mut data) => {
                data.truncate(len);
                Ok(data)
            }
            None if T::DTYPE == DType::String => self.duplicate_strings(),
            None => fallible::collect(self.as_slice()?.iter().cloned()),
        }
    }

    /// The elements' bytes, in this machine's byte order. Fails for strings and on a GPU.
    #[inline]
    pub fn as_bytes(&self) -> Result<&[u8], TensorError> {
        // SAFETY: `plain_bytes` vouches for initialised host memory of a type without padding.
        Ok(unsafe { std::slice::from_raw_parts(self.plain_bytes()?.as_ptr(), self.byte_len()) })
    }

    /// The elements' bytes, for writing. If another tensor shares them, they are copied first.
    pub fn as_mut_bytes(&mut self) -> Result<&mut [u8], TensorError> {
        self.unshare()?;
        // SAFETY: as in `as_bytes`, and this tensor is the only owner. Any bytes make a valid number, and booleans
        // are checked when they are read.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.plain_bytes()?.as_ptr(), self.byte_len()) })
    }

    /// The address of the first element, for handing to a foreign kernel. It is null if there are no elements on the
    /// host.
    ///
    /// Other blobs and runs may share this memory, so a kernel must only read it; for an address to write to, use
    /// [`as_mut_bytes`](Self::as_mut_bytes). The sanity checker finds kernels that break this rule.
    pub fn as_ptr(&self) -> *const u8 {
        self.buffer.as_ref().and_then(|buffer| buffer.host_start().ok()).map_or(std::ptr::null(), |at| at.as_ptr())
    }

    /// The memory, which nothing else shares, of a tensor that must have `bytes` of numbers on the host.
    pub(crate) fn into_buffer(mut self, bytes: usize) -> Result<Buffer, TensorError> {
        let fits = self.as_mut_bytes()?.len() == bytes;
        let buffer = self.buffer.filter(|_| fits).and_then(|buffer| Arc::try_unwrap(buffer).ok());
        buffer.ok_or_else(|| TensorError::new(format!("a deferred tensor was not given its {bytes} bytes")))
    }

    #[inline(always)]
    pub(crate) fn owns_memory(&self) -> bool {
        self.buffer.is_some() || self.shape.spilled()
    }

    #[inline]
    fn host_start<T>(&self) -> Result<NonNull<T>, TensorError> {
        self.buffer.as_ref().map_or(Ok(NonNull::dangling()), |buffer| buffer.host_start().map(NonNull::cast))
    }

    #[inline]
    fn elements<T: Element>(&self) -> Result<NonNull<T>, TensorError> {
        if self.dtype != T::DTYPE {
            return Err(TensorError::new(format!("the tensor is {}, expected {}", self.dtype, T::DTYPE)));
        }
        if T::DTYPE == DType::Bool && self.as_bytes()?.iter().fold(0, |bits, byte| bits | byte) > 1 {
            return Err(TensorError::new("a bool tensor holds a byte that is neither 0 nor 1"));
        }
        self.host_start()
    }

    #[inline]
    fn plain_bytes(&self) -> Result<NonNull<u8>, TensorError> {
        match self.dtype {
            DType::String => Err(TensorError::new("the tensor holds strings, expected numbers")),
            _ => self.host_start(),
        }
    }

    #[inline]
    fn unshare(&mut self) -> Result<(), TensorError> {
        if !self.is_unshared() {
            *self = self.duplicate()?;
        }
        Ok(())
    }

    #[cold]
    fn duplicate(&self) -> Result<Tensor, TensorError> {
        if self.dtype == DType::String {
            return Tensor::new(self.shape(), self.duplicate_strings::<String>()?);
        }
        let mut copy = Tensor::zeros(self.dtype, self.shape())?;
        copy.as_mut_bytes()?.copy_from_slice(self.as_bytes()?);
        Ok(copy.with_layout(self.layout))
    }

    /// `T` is `String`.
    fn duplicate_strings<T: Element>(&self) -> Result<Vec<T>, TensorError> {
        let mut copies = fallible::filled(T::default(), self.len())?;
        fallible::copy(&mut copies, self.as_slice()?)?;
        Ok(copies)
    }
}

/// What the engine's own crates need of a tensor. It is a trait so that it stays out of the public API.
#[doc(hidden)]
pub trait TensorInternals: Sized {
    /// A tensor in device memory. `allocate` gets the size in bytes, and is not called for an empty tensor.
    fn on_device(
        dtype: DType,
        shape: &[usize],
        allocate: impl FnOnce(usize) -> Box<dyn DeviceMemory>,
    ) -> Result<Self, TensorError>;
    /// A tensor of numbers that takes no memory until its elements are first asked for. `recipe` then makes them.
    fn deferred(dtype: DType, shape: &[usize], recipe: impl Recipe) -> Result<Self, TensorError>;
    /// The recipe of a deferred tensor that has not been made, if it is of this type.
    fn recipe<R: Recipe>(&self) -> Option<std::sync::Arc<R>>;
    /// The length in bytes of the longest string, or 0 if it holds none.
    fn longest_string(&self) -> usize;
    /// The allocation, if the tensor is on an accelerator.
    fn device_memory(&self) -> Option<&dyn DeviceMemory>;
    /// Whether it is on the host, or else [in one piece](DeviceMemory::is_in_one_piece).
    fn is_in_one_piece(&self) -> bool;
    /// As [`Tensor::to_host`], keeping the kind of a failure.
    fn on_host(&self) -> Result<Self, Failure>;
    /// As [`on_host`](Self::on_host), for one reading: a deferred tensor goes on taking no memory afterwards.
    fn read_once(&self) -> Result<Self, Failure>;
    /// As [`read_once`](Self::read_once), through [`DeviceMemory::peek`].
    fn peek(&self) -> Result<Self, Failure>;
    /// The same elements, in the memory that is best for weights which many runs read.
    fn settled(self) -> Self;
    /// How the elements lie in memory.
    fn layout(&self) -> Layout;
    /// Declares how the elements lie in memory, without moving them.
    fn with_layout(self, layout: Layout) -> Self;
    /// The size of the elements in bytes.
    fn byte_len(&self) -> usize;
    /// Whether writing would need no copy.
    fn is_unshared(&self) -> bool;
    /// Whether the tensor keeps at most `bytes` of host memory alive, and nothing else.
    fn is_within(&self, bytes: usize) -> bool;
    /// Turns this into a tensor of `shape` with arbitrary elements, if its memory is unshared and suits.
    fn recycle(&mut self, dtype: DType, shape: &[usize]) -> bool;
}

impl TensorInternals for Tensor {
    fn on_device(
        dtype: DType,
        shape: &[usize],
        allocate: impl FnOnce(usize) -> Box<dyn DeviceMemory>,
    ) -> Result<Tensor, TensorError> {
        Tensor::with_buffer(dtype, shape, |bytes| Ok(Buffer::on_device(allocate(bytes), bytes)))
    }

    fn deferred(dtype: DType, shape: &[usize], recipe: impl Recipe) -> Result<Tensor, TensorError> {
        Tensor::with_buffer(dtype, shape, |bytes| Ok(Buffer::deferred(std::sync::Arc::new(recipe), bytes)))
    }

    #[inline]
    fn recipe<R: Recipe>(&self) -> Option<std::sync::Arc<R>> {
        std::sync::Arc::<dyn Any + Send + Sync>::downcast(self.buffer.as_ref()?.recipe()?).ok()
    }

    fn longest_string(&self) -> usize {
        self.buffer.as_deref().map_or(0, Buffer::longest_string)
    }

    #[inline]
    fn device_memory(&self) -> Option<&dyn DeviceMemory> {
        self.buffer.as_ref()?.device_memory()
    }

    fn is_in_one_piece(&self) -> bool {
        self.device_memory().is_none_or(DeviceMemory::is_in_one_piece)
    }

    fn on_host(&self) -> Result<Tensor, Failure> {
        self.device_memory().map_or_else(|| Ok(self.clone()), |memory| memory.read(self.dtype, self.shape()))
    }

    fn read_once(&self) -> Result<Tensor, Failure> {
        let Some(made) = self.buffer.as_deref().and_then(Buffer::make_apart) else { return self.on_host() };
        let buffer = made.map_err(|error| Failure::new(crate::ErrorKind::OutOfMemory, error))?;
        Ok(Tensor { buffer: Some(Arc::new(buffer)), ..self.clone() })
    }

    fn peek(&self) -> Result<Tensor, Failure> {
        self.device_memory().map_or_else(|| self.read_once(), |memory| memory.peek(self.dtype, self.shape()))
    }

    fn settled(self) -> Tensor {
        #[cfg(target_os = "linux")]
        if let Some(copy) = crate::slabs::copy_of(&self) {
            return copy;
        }
        self
    }

    #[inline]
    fn layout(&self) -> Layout {
        self.layout
    }

    #[inline]
    fn with_layout(self, layout: Layout) -> Tensor {
        Tensor { layout, ..self }
    }

    #[inline]
    fn byte_len(&self) -> usize {
        self.len() * self.dtype.size()
    }

    #[inline]
    fn is_unshared(&self) -> bool {
        self.buffer.as_ref().is_none_or(|buffer| buffer.is_unique() && !buffer.is_lent())
    }

    #[inline]
    fn is_within(&self, bytes: usize) -> bool {
        self.buffer
            .as_ref()
            .is_none_or(|buffer| buffer.capacity() <= bytes && buffer.is_plain() && self.dtype != DType::String)
    }

    #[inline]
    fn recycle(&mut self, dtype: DType, shape: &[usize]) -> bool {
        let suits = self.dtype == dtype && self.shape() == shape && self.is_unshared() && self.device().is_cpu();
        if suits {
            self.layout = Layout::Standard;
        }
        suits
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    /// A tensor of one dimension.
    fn from(data: Vec<T>) -> Tensor {
        Tensor::new([data.len()], data).expect("the shape is the Vec's length")
    }
}

impl PartialEq for Tensor {
    /// Equal types, shapes and elements. As with floats, NaN equals nothing; nor does a tensor on a GPU.
    fn eq(&self, other: &Tensor) -> bool {
        (self.shape(), self.layout) == (other.shape(), other.layout)
            && with_dtype!(self.dtype, T => matches!((self.as_slice::<T>(), other.as_slice::<T>()), (Ok(a), Ok(b)) if a == b))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        /// Error messages show tensors, and must not grow with a request.
        const LONGEST_SHOWN: usize = 256;
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        if self.longest_string() > LONGEST_SHOWN {
            return write!(f, " of up to {} bytes each", self.longest_string());
        }
        with_dtype!(self.dtype, T => match self.as_slice::<T>() {
            Ok(data) if data.len() > SHOWN => write!(f, " {:?}...", &data[..SHOWN]),
            Ok(data) => write!(f, " {data:?}"),
            Err(_) => write!(f, " on {}", self.device()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writing_a_view_leaves_the_original_alone() {
        let original = Tensor::from(vec![1, 2, 3, 4]);
        let mut view = original.reshape([2, 2]).unwrap();
        assert_eq!(view.as_ptr(), original.as_ptr());
        view.as_mut_slice::<i32>().unwrap()[0] = 9;
        assert_eq!(original.as_slice::<i32>().unwrap(), [1, 2, 3, 4]);
        assert_eq!(view.as_slice::<i32>().unwrap(), [9, 2, 3, 4]);
    }

    #[test]
    fn a_vec_moves_in_and_out_without_a_copy() {
        let data = vec![1.0f32; 5];
        let address = data.as_ptr();
        let back = Tensor::from(data).into_vec::<f32>().unwrap();
        assert_eq!(back.as_ptr(), address);
    }

    #[test]
    fn the_longest_string_follows_writes() {
        let mut words = Tensor::from(vec!["a".to_string(), "abc".to_string()]);
        assert_eq!(words.longest_string(), 3);
        words.as_mut_slice::<String>().unwrap()[0].push_str("bcde");
        assert_eq!(words.longest_string(), 5);
    }

    #[test]
    fn a_deferred_tensor_lets_go_of_its_recipe_once_it_is_made() {
        let source = Arc::new(7f32);
        let held = source.clone();
        let tensor = Tensor::deferred(DType::F32, &[2], move || Ok(vec![*held; 2].into())).unwrap();
        assert_eq!((tensor.as_slice::<f32>().unwrap(), Arc::strong_count(&source)), (&[7.0; 2][..], 1));
    }

    #[test]
    fn a_deferred_tensor_is_made_once_when_it_is_read() {
        let calls = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let (counted, order) = (calls.clone(), std::sync::atomic::Ordering::Relaxed);
        let recipe = move || Ok(vec![7.0 + counted.fetch_add(1, order) as f32; 2].into());
        let mut tensor = Tensor::deferred(DType::F32, &[2], recipe).unwrap();
        let view = tensor.reshape([1, 2]).unwrap();
        assert_eq!((tensor.byte_len(), tensor.device(), calls.load(order)), (8, Device::CPU, 0));
        tensor.as_mut_slice::<f32>().unwrap()[0] = 1.0;
        assert_eq!([tensor, view].map(|it| it.into_vec::<f32>().unwrap()), [[1.0, 7.0], [7.0, 7.0]]);
    }

    #[test]
    fn misuse_is_an_error() {
        let message = |error: Option<TensorError>| error.unwrap().to_string();
        assert_eq!(message(Tensor::new([2, 2], vec![1u8]).err()), "shape [2, 2] needs 4 elements, got 1");
        assert_eq!(message(Tensor::scalar(1i64).as_slice::<f32>().err()), "the tensor is int64, expected float32");
        assert!(message(Tensor::zeros(DType::F32, [usize::MAX, 0, 2]).err()).ends_with("is too large"));
        assert!(message(Tensor::zeros(DType::U8, [1 << 60]).err()).starts_with("out of memory"));
        let mut flags = Tensor::from(vec![true]);
        flags.as_mut_bytes().unwrap()[0] = 2;
        assert!(flags.as_slice::<bool>().is_err());
    }
}
