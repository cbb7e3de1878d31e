//! Conversions between tensors and the arrays of the `ndarray` crate.

use ndarray::{Array, ArrayD, ArrayView, ArrayViewD, ArrayViewMutD, Dimension};

use crate::{Element, Tensor, TensorError, fallible};

/// These need the feature `ndarray`.
impl Tensor {
    /// A view of the elements, with no copy. It fails if they are of another type or on a GPU.
    ///
    /// ```
    /// # use ringmail_devices as ringmail;
    /// use ndarray::array;
    /// use ringmail::Tensor;
    ///
    /// let tensor = Tensor::try_from(array![[1.0f32, 2.0], [3.0, 4.0]])?;
    /// assert_eq!(tensor.as_array::<f32>()?[[1, 0]], 3.0);
    /// # Ok::<(), ringmail::TensorError>(())
    /// ```
    pub fn as_array<T: Element>(&self) -> Result<ArrayViewD<'_, T>, TensorError> {
        ArrayViewD::from_shape(self.shape(), self.as_slice()?).map_err(TensorError::new)
    }

    /// A view for writing. If another tensor shares the elements, they are copied first.
    pub fn as_mut_array<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>, TensorError> {
        let shape = ndarray::IxDyn(self.shape());
        ArrayViewMutD::from_shape(shape, self.as_mut_slice()?).map_err(TensorError::new)
    }

    /// An array that owns the elements. As with [`into_vec`](Self::into_vec), that copies what an op has made.
    pub fn into_array<T: Element>(self) -> Result<ArrayD<T>, TensorError> {
        let shape = ndarray::IxDyn(self.shape());
        ArrayD::from_shape_vec(shape, self.into_vec()?).map_err(TensorError::new)
    }
}

impl<T: Element, D: Dimension> TryFrom<Array<T, D>> for Tensor {
    type Error = TensorError;

    /// Adopts the memory of an array in row-major order, and copies any other. It needs the feature `ndarray`.
    fn try_from(array: Array<T, D>) -> Result<Tensor, TensorError> {
        if !array.is_standard_layout() {
            return Tensor::try_from(array.view());
        }
        let (shape, len) = (array.raw_dim(), array.len());
        // An array that was sliced in place still owns the elements on both sides.
        let (mut elements, first) = array.into_raw_vec_and_offset();
        elements.drain(..first.unwrap_or(0));
        elements.truncate(len);
        Tensor::new(shape.slice(), elements)
    }
}

impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Tensor {
    type Error = TensorError;

    /// Copies the elements. It needs the feature `ndarray`.
    fn try_from(view: ArrayView<'_, T, D>) -> Result<Tensor, TensorError> {
        let mut tensor = Tensor::zeros(T::DTYPE, view.shape())?;
        let elements = tensor.as_mut_slice::<T>()?;
        match view.as_slice() {
            Some(source) => fallible::copy(elements, source)?,
            None => elements.iter_mut().zip(&view).try_for_each(|(to, from)| fallible::assign(to, from))?,
        }
        Ok(tensor)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array3, Axis, Slice, arr0, array};
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_row_major_array_goes_in_and_out_without_a_copy() {
        let array = array![[1i64, 2, 3], [4, 5, 6]];
        let address = array.as_ptr();
        let mut tensor = Tensor::try_from(array).unwrap();
        assert_eq!(tensor.as_array::<i64>().unwrap().as_ptr(), address);
        tensor.as_mut_array::<i64>().unwrap()[[1, 2]] = 0;
        let back = tensor.into_array::<i64>().unwrap();
        assert_eq!((back.as_ptr(), back), (address, array![[1, 2, 3], [4, 5, 0]].into_dyn()));
    }

    #[test]
    fn any_slice_in_any_order_keeps_its_elements() {
        let mut rng = rand_pcg::Pcg64::seed_from_u64(1);
        for _ in 0..500 {
            let mut array = Array3::from_shape_fn([3, 2, 4], |index| format!("{index:?}"));
            for axis in (0..3).map(Axis) {
                let len = array.len_of(axis) as i32;
                let (start, end) = (rng.random_range(0..2) as isize, rng.random_range(1..=len) as isize);
                if rng.random_bool(0.4) {
                    array.slice_axis_inplace(axis, Slice::new(start, Some(end), [1, 1, 2, -1][rng.random_range(0..4)]));
                }
            }
            if rng.random_bool(0.2) {
                array.swap_axes(0, 2);
            }
            let expected = array.clone().into_dyn();
            assert_eq!(Tensor::try_from(array.view()).unwrap().as_array::<String>().unwrap(), expected);
            assert_eq!(Tensor::try_from(array).unwrap().into_array::<String>().unwrap(), expected);
        }
    }

    #[test]
    fn a_scalar_has_no_axes_and_a_wrong_type_is_an_error() {
        let scalar = Tensor::try_from(arr0(true)).unwrap();
        assert_eq!(scalar, Tensor::scalar(true));
        assert_eq!(scalar.as_array::<f32>().unwrap_err().to_string(), "the tensor is bool, expected float32");
    }
}
