//! The few types that kernels compute in, and the way there and back for all the others.

use std::borrow::Cow;

use ringmail_devices::{DType, Element, Tensor, TensorInternals};

use super::cast::cast;
use crate::{Inputs, OpContext, OpError, OpResult};

/// A kind of element type that an op takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Float,
    Integer,
    Number,
    NumberOrBool,
}

impl Class {
    #[inline]
    pub fn holds(self, dtype: DType) -> bool {
        match dtype {
            DType::F32 | DType::F64 | DType::F16 | DType::BF16 => self != Class::Integer,
            DType::Bool => self == Class::NumberOrBool,
            DType::String => false,
            _ => self != Class::Float,
        }
    }

    /// An input whose type is of this class.
    #[inline]
    pub(crate) fn input<'a>(self, inputs: &'a Inputs<'_>, index: usize) -> OpResult<&'a Tensor> {
        let tensor = inputs.input(index)?;
        if self.holds(tensor.dtype()) {
            return Ok(tensor);
        }
        Err(self.refusal(index, tensor.dtype()))
    }

    /// The error for an input whose type is not of this class.
    #[cold]
    pub(crate) fn refusal(self, index: usize, dtype: DType) -> OpError {
        let expected = match self {
            Class::Float => "a type of float",
            Class::Integer => "a type of integer",
            Class::Number => "a type of number",
            Class::NumberOrBool => "a type of number or bool",
        };
        OpError::input(index, format!("is {dtype}, expected {expected}"))
    }
}

/// The error for an input whose type is none of `dtypes`.
pub(crate) fn not_among(index: usize, dtype: DType, dtypes: &[DType]) -> OpError {
    let names: Vec<_> = dtypes.iter().map(|dtype| dtype.name()).collect();
    OpError::input(index, format!("is {dtype}, expected {}", names.join(" or ")))
}

/// The one of `f32`, `f64`, `i64` and `u64` that holds every value of a type of number or bool.
#[inline]
pub fn wide_type(dtype: DType) -> DType {
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => DType::F32,
        DType::F64 | DType::U64 => dtype,
        _ => DType::I64,
    }
}

/// The least and greatest value of bool or of a type of integer.
pub fn integer_limits(dtype: DType) -> [i128; 2] {
    let count = 1i128 << (8 * dtype.size());
    match dtype {
        DType::Bool => [0, 1],
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => [-count / 2, count / 2 - 1],
        _ => [0, count - 1],
    }
}

/// `tensor` as this type, converted only if it has another.
#[inline]
pub(crate) fn as_type<'a>(cx: &OpContext<'_>, tensor: &'a Tensor, dtype: DType) -> OpResult<Cow<'a, Tensor>> {
    if tensor.dtype() == dtype {
        return Ok(Cow::Borrowed(tensor));
    }
    let mut converted = cx.alloc(dtype, tensor.shape())?.with_layout(tensor.layout());
    cast(Some(cx), tensor, &mut converted)?;
    Ok(Cow::Owned(converted))
}

/// Sets an output to `tensor` as this type.
#[inline]
pub(crate) fn set_output_as(cx: &mut OpContext<'_>, index: usize, tensor: Tensor, dtype: DType) -> OpResult {
    let output = if tensor.dtype() == dtype { tensor } else { as_type(cx, &tensor, dtype)?.into_owned() };
    cx.set_output(index, output);
    Ok(())
}

/// The one element of an input of this class, as a `T`.
pub(crate) fn single_as<T: Element + Copy>(cx: &OpContext<'_>, index: usize, class: Class) -> OpResult<T> {
    let tensor = cx.input_sized(index, class.input(cx, index)?.dtype(), 1)?;
    Ok(as_type(cx, tensor, T::DTYPE)?.as_slice()?[0])
}
