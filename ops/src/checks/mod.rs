//! Checks of arguments and inputs that many ops share.

pub(crate) mod lists;
pub(crate) mod tables;

use std::fmt::Display;

use rand_distr::Normal;
use ringmail_devices::{DType, Element, Shape, Tensor, Value, ValueInternals, element_count};
use smallvec::SmallVec;

use crate::cpu::elementwise::gather::Indices;
use crate::cpu::elementwise::wide::not_among;
use crate::{Arg, Args, Inputs, OpError, OpResult};

/// The error for an argument whose value the op does not take.
pub(crate) fn bad_arg(name: &str, value: impl Display, expected: impl Display) -> OpError {
    OpError::new(format!("argument `{name}` is {value}, expected {expected}"))
}

/// The error for an input of the wrong shape.
pub(crate) fn bad_shape(index: usize, shape: &[usize], expected: impl Display) -> OpError {
    OpError::input(index, format!("is {shape:?}, expected {expected}"))
}

/// An integer argument that must be at least `least`.
pub(crate) fn count_arg(args: &Args, name: &str, least: usize) -> OpResult<Option<usize>> {
    let check = |value: i64| {
        let count = usize::try_from(value).ok().filter(|&count| count >= least);
        count.ok_or_else(|| bad_arg(name, value, format_args!("{least} or more")))
    };
    args.int(name)?.map(check).transpose()
}

/// A list argument that holds no negative number.
pub(crate) fn counts_arg(args: &Args, name: &str) -> OpResult<Option<Shape>> {
    let check = |values: &[i64]| {
        to_counts(values).ok_or_else(|| bad_arg(name, format_args!("{values:?}"), "no negative number"))
    };
    args.ints(name)?.map(check).transpose()
}

fn to_counts(values: &[i64]) -> Option<Shape> {
    values.iter().map(|&value| usize::try_from(value).ok()).collect()
}

/// The numbers of an input, as sizes.
pub(crate) fn counts_in(index: usize, values: &[i64]) -> OpResult<Shape> {
    to_counts(values).ok_or_else(|| OpError::input(index, format!("holds {values:?}, expected no negative number")))
}

/// Whether the `order` argument says NHWC rather than NCHW, which is the default.
pub(crate) fn is_channels_last(args: &Args) -> OpResult<bool> {
    match args.text("order")? {
        None | Some("NCHW" | "nchw") => Ok(false),
        Some("NHWC" | "nhwc") => Ok(true),
        Some(other) => Err(bad_arg("order", format_args!("{other:?}"), "\"NCHW\" or \"NHWC\"")),
    }
}

/// What a text argument names among `choices`, of which the first is the default.
pub(crate) fn choice_arg<T: Copy>(args: &Args, name: &str, choices: &[(&str, T)]) -> OpResult<T> {
    let Some(given) = args.text(name)? else { return Ok(choices[0].1) };
    choices.iter().find(|(word, _)| *word == given).map(|&(_, choice)| choice).ok_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        bad_arg(name, format_args!("{given:?}"), format_args!("one of {}", words.join(", ")))
    })
}

/// One of `count` positions in input 0, which has this `shape`. A negative `axis` counts from the end.
pub(crate) fn resolve_axis(axis: i64, count: usize, shape: &[usize]) -> OpResult<usize> {
    let from_start = if axis < 0 { axis + count as i64 } else { axis };
    let found = usize::try_from(from_start).ok().filter(|&axis| axis < count);
    found.ok_or_else(|| OpError::input(0, format!("is {shape:?}, which has no axis {axis}")))
}

/// A shape that is small enough for its products not to overflow.
pub(crate) fn sized(shape: Shape) -> OpResult<Shape> {
    element_count(&shape)?;
    Ok(shape)
}

/// An argument that names an element type, by Caffe2's number or name for it.
pub(crate) fn dtype_arg(args: &Args, name: &str) -> OpResult<Option<DType>> {
    const TYPES: [(i64, &str, DType); 11] = [
        (1, "float", DType::F32),
        (2, "int32", DType::I32),
        (4, "string", DType::String),
        (5, "bool", DType::Bool),
        (6, "uint8", DType::U8),
        (7, "int8", DType::I8),
        (8, "uint16", DType::U16),
        (9, "int16", DType::I16),
        (10, "int64", DType::I64),
        (12, "float16", DType::F16),
        (13, "double", DType::F64),
    ];
    let Some(arg) = args.get(name) else { return Ok(None) };
    let found = TYPES.iter().find(|(number, word, _)| match arg {
        Arg::Bytes(text) => text.eq_ignore_ascii_case(word.as_bytes()),
        _ => *arg == Arg::Int(*number),
    });
    found.map(|&(_, _, dtype)| Some(dtype)).ok_or_else(|| {
        let known = TYPES.map(|(number, word, _)| format!("{word} ({number})"));
        bad_arg(name, arg, format_args!("one of {}", known.join(", ")))
    })
}

/// A float argument that must be finite and above zero.
pub(crate) fn positive_arg(args: &Args, name: &str) -> OpResult<Option<f32>> {
    match args.float(name)? {
        Some(value) if !(value > 0.0 && value.is_finite()) => Err(bad_arg(name, value, "a number above 0")),
        value => Ok(value),
    }
}

/// A normal distribution whose standard deviation is an argument.
pub(crate) fn normal_arg(args: &Args, mean: f32, name: &str, default: f32) -> OpResult<Normal<f32>> {
    let deviation = args.float(name)?.unwrap_or(default);
    let normal = Normal::new(mean, deviation).ok().filter(|_| deviation >= 0.0);
    normal.ok_or_else(|| bad_arg(name, deviation, "a number of 0 or more"))
}

/// Refuses an argument that says what an input says too.
pub(crate) fn refuse_beside_input(args: &Args, name: &str) -> OpResult {
    match args.get(name) {
        Some(_) => {
            Err(OpError::new(format!("gets `{name}` both as an argument and as an input, expected one of them")))
        }
        None => Ok(()),
    }
}

/// The error for an argument that is needed and absent.
pub(crate) fn missing_arg(name: &str, expected: impl Display) -> OpError {
    bad_arg(name, "missing", expected)
}

/// A list of sizes or axes becomes a shape, which is copied freely and shown in errors.
const LONGEST_LIST: usize = 1024;

/// The types of indexes and sizes.
pub(crate) const INTEGERS: &[DType] = &[DType::I32, DType::I64];

/// Checks of an op's inputs. Only those that return numbers read elements.
impl Inputs<'_> {
    /// An input to hand to another op. One that has no value is handed on as it is, for that op to complain.
    pub(crate) fn value_or_unset(&self, index: usize) -> Value {
        self.value(index).cloned().unwrap_or(Value::UNSET)
    }

    /// An input whose type is one of `dtypes`.
    #[inline]
    pub(crate) fn input_among(&self, index: usize, dtypes: &[DType]) -> OpResult<&Tensor> {
        let tensor = self.input(index)?;
        if dtypes.contains(&tensor.dtype()) {
            return Ok(tensor);
        }
        Err(not_among(index, tensor.dtype(), dtypes))
    }

    /// An input of exactly this type and shape.
    #[inline]
    pub(crate) fn input_shaped(&self, index: usize, dtype: DType, shape: &[usize]) -> OpResult<&Tensor> {
        let tensor = self.input_of(index, dtype)?;
        if tensor.shape() != shape {
            return Err(bad_shape(index, tensor.shape(), format_args!("{shape:?}")));
        }
        Ok(tensor)
    }

    /// An input of this type with `len` elements, whatever its shape.
    #[inline]
    pub(crate) fn input_sized(&self, index: usize, dtype: DType, len: usize) -> OpResult<&Tensor> {
        let tensor = self.input_of(index, dtype)?;
        if tensor.len() != len {
            return Err(bad_shape(
                index,
                tensor.shape(),
                format_args!("{len} element{}", ["s", ""][usize::from(len == 1)]),
            ));
        }
        Ok(tensor)
    }

    /// The dimensions of an input of this type and rank. `layout` names them, for the error.
    #[inline]
    pub(crate) fn dims<const RANK: usize>(&self, index: usize, dtype: DType, layout: &str) -> OpResult<[usize; RANK]> {
        let shape = self.input_of(index, dtype)?.shape();
        shape.try_into().map_err(|_| bad_shape(index, shape, layout))
    }

    /// The length of an input that is a list of integers.
    pub(crate) fn list_len(&self, index: usize) -> OpResult<usize> {
        let [len] = self.dims(index, self.input_among(index, INTEGERS)?.dtype(), "one dimension")?;
        Ok(len)
    }

    /// The numbers in an input of either integer type.
    #[inline]
    pub(crate) fn indices(&self, index: usize) -> OpResult<Indices<'_>> {
        match self.input_among(index, INTEGERS)?.dtype() {
            DType::I32 => self.slice(index).map(Indices::Narrow),
            _ => self.slice(index).map(Indices::Wide),
        }
    }

    /// The numbers in an input that is a short list of integers.
    pub(crate) fn list(&self, index: usize) -> OpResult<SmallVec<[i64; 8]>> {
        self.list_len(index)?;
        self.few_integers(index)
    }

    /// As [`list`](Self::list), whatever the input's shape is.
    pub(crate) fn few_integers(&self, index: usize) -> OpResult<SmallVec<[i64; 8]>> {
        let numbers = self.indices(index)?;
        if numbers.len() > LONGEST_LIST {
            return Err(bad_shape(index, self.input(index)?.shape(), format_args!("at most {LONGEST_LIST} numbers")));
        }
        Ok(numbers.iter().collect())
    }

    /// The numbers in an input that is a list of sizes.
    pub(crate) fn counts(&self, index: usize) -> OpResult<Shape> {
        counts_in(index, &self.list(index)?)
    }

    /// The number in an input of one element.
    #[inline]
    pub(crate) fn single<T: Element + Copy>(&self, index: usize) -> OpResult<T> {
        self.input_sized(index, T::DTYPE, 1)?;
        Ok(self.slice(index)?[0])
    }
}
