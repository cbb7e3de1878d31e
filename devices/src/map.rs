//! The maps that models of classical machine learning take and give.

use crate::{DType, Tensor, TensorError};

/// An ONNX map: a list of keys, and a list with the value of each.
///
/// ```
/// # use ringmail_devices as ringmail;
/// use ringmail::{Map, Tensor};
///
/// let chances = Map::new(Tensor::from(vec![3i64, 7]), Tensor::from(vec![0.25f32, 0.75]))?;
/// assert_eq!(chances.keys().as_slice::<i64>()?, [3, 7]);
/// # Ok::<(), ringmail::TensorError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    keys: Tensor,
    values: Tensor,
}

impl Map {
    /// The keys are int64 or strings. Both tensors have one dimension, of the same length.
    pub fn new(keys: Tensor, values: Tensor) -> Result<Map, TensorError> {
        if !matches!(keys.dtype(), DType::I64 | DType::String) {
            return Err(TensorError::new(format!("a map's keys are {}, expected int64 or string", keys.dtype())));
        }
        if keys.shape().len() != 1 || keys.shape() != values.shape() {
            let (keys, values) = (keys.shape(), values.shape());
            return Err(TensorError::new(format!(
                "a map's keys are {keys:?} and its values {values:?}, expected two lists of one length"
            )));
        }
        Ok(Map { keys, values })
    }

    /// The keys.
    pub fn keys(&self) -> &Tensor {
        &self.keys
    }

    /// The values, in the order of the keys.
    pub fn values(&self) -> &Tensor {
        &self.values
    }
}
