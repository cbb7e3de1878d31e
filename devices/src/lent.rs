//! Tensors whose elements stay in memory that something else owns.

use crate::buffer::Buffer;
use crate::{DType, Tensor, TensorError, byte_count, with_dtype};

impl Tensor {
    /// A tensor that reads the bytes of `owner` where they lie, as for a mapped file or another language's array.
    ///
    /// Nothing writes to them: writing to the tensor copies it first. The owner is dropped with the last tensor that shares
    /// them, on any thread, which may be a little after a run has been answered. The bytes must be aligned for the
    /// type, and in this machine's byte order.
    ///
    /// ```
    /// # use ringmail_devices as ringmail;
    /// use ringmail::{DType, Tensor};
    ///
    /// static PIXELS: [u8; 4] = [1, 2, 3, 4];
    /// let mut image = Tensor::from_owner(DType::U8, [2, 2], &PIXELS)?;
    /// assert_eq!(image.as_ptr(), PIXELS.as_ptr());
    /// image.as_mut_slice::<u8>()?[0] = 9;
    /// assert_eq!((image.as_slice::<u8>()?, PIXELS), (&[9, 2, 3, 4][..], [1, 2, 3, 4]));
    /// # Ok::<(), ringmail::TensorError>(())
    /// ```
    pub fn from_owner(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        owner: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Tensor, TensorError> {
        if dtype == DType::String {
            return Err(TensorError::new("bytes cannot be a tensor of strings"));
        }
        let (shape, buffer) = (shape.as_ref(), Buffer::lent(owner));
        let (needed, given) = (byte_count(dtype, shape)?, buffer.capacity());
        if given != needed {
            return Err(TensorError::new(format!("{dtype}{shape:?} needs {needed} bytes, got {given}")));
        }
        let start = buffer.host_start()?;
        if needed > 0 && !with_dtype!(dtype, T => start.cast::<T>().is_aligned()) {
            return Err(TensorError::new(format!("the bytes are not aligned for {dtype}")));
        }
        Tensor::with_buffer(dtype, shape, |_| Ok(buffer))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::TensorInternals;

    #[test]
    fn the_engine_neither_reuses_nor_keeps_lent_memory() {
        let bytes: Arc<[u8]> = Arc::new([1, 2]);
        let mut tensor = Tensor::from_owner(DType::U8, [2], bytes.clone()).unwrap();
        assert!(!tensor.is_unshared() && !tensor.is_within(1024) && !tensor.recycle(DType::U8, &[2]));
        assert_eq!(Arc::strong_count(&bytes), 2);
        assert_eq!(tensor.into_vec::<u8>().unwrap(), [1, 2]);
        assert_eq!(Arc::strong_count(&bytes), 1);
    }

    #[test]
    fn bytes_that_do_not_fit_are_refused() {
        #[repr(align(4))]
        struct Aligned([u8; 5]);
        static BYTES: Aligned = Aligned([0; 5]);
        let error = |dtype, bytes: &'static [u8]| Tensor::from_owner(dtype, [1], bytes).unwrap_err().to_string();
        assert_eq!(error(DType::F32, &BYTES.0), "float32[1] needs 4 bytes, got 5");
        assert_eq!(error(DType::F32, &BYTES.0[1..]), "the bytes are not aligned for float32");
        assert_eq!(error(DType::String, &BYTES.0), "bytes cannot be a tensor of strings");
        assert!(Tensor::from_owner(DType::F32, [0, 3], &BYTES.0[1..1]).unwrap().is_empty());
    }
}
