//! What a net declares of an input.

use std::fmt;

use ringmail_devices::{DType, Map, Tensor, Value};
use ringmail_ops::facts::{Fact, Symbols};

/// One dimension of a declared shape.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// Exactly this size.
    Fixed(usize),
    /// Any size. It may have a name, such as `batch`.
    Free(String),
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dimension::Fixed(size) => size.fmt(f),
            Dimension::Free(name) => f.write_str(if name.is_empty() { "?" } else { name }),
        }
    }
}

/// What an input or an output of a model is, and the Rust type that its [`Value`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ValueKind {
    /// A [`Tensor`].
    #[default]
    Tensor,
    /// A `Vec<Tensor>`.
    Sequence,
    /// A [`Map`].
    Map {
        /// The type of its keys.
        keys: DType,
    },
    /// A `Vec<Map>`.
    SequenceOfMaps {
        /// The type of their keys.
        keys: DType,
    },
}

/// A value's type and shape, as far as they are declared. In a sequence they are those of each tensor, and in a map of its values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: Option<DType>,
    /// The dimensions, if their number is known.
    pub shape: Option<Vec<Dimension>>,
    /// Whether it is a tensor, or holds some.
    pub kind: ValueKind,
    /// Whether it may be `()` instead, which is an optional with no value.
    pub is_optional: bool,
}

impl TensorType {
    /// What is known of a value that has passed the [`check`](Self::check). Real files give one name to dimensions that differ,
    /// so each free one gets a symbol of its own.
    pub(crate) fn fact(&self, symbols: &Symbols) -> Fact {
        if self.kind != ValueKind::Tensor || self.is_optional {
            return Fact::default();
        }
        let dim = |dimension: &Dimension| match dimension {
            Dimension::Fixed(size) => (*size).into(),
            Dimension::Free(name) => symbols.named_size(name),
        };
        self.shape.as_ref().map_or(Fact::open(self.dtype, []), |shape| Fact::new(self.dtype, shape.iter().map(dim)))
    }

    /// Says how `value` differs, in words that follow its name.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        let part = |tensor| self.check_tensor(tensor).map_err(|why| format!("holds a tensor that {why}"));
        let entries = |map: &Map, keys| match map.keys().dtype() {
            own if own != keys => Err(format!("has keys of {own}, expected {keys}")),
            _ => self.check_tensor(map.values()).map_err(|why| format!("holds a list of values that {why}")),
        };
        let (checked, expected) = match self.kind {
            ValueKind::Tensor => (value.as_tensor().map(|tensor| self.check_tensor(tensor)), "a tensor"),
            ValueKind::Sequence => {
                (value.get::<Vec<Tensor>>().map(|all| all.iter().try_for_each(part)), "a `Vec<Tensor>`")
            }
            ValueKind::Map { keys } => (value.get::<Map>().map(|map| entries(map, keys)), "a `Map`"),
            ValueKind::SequenceOfMaps { keys } => {
                (value.get::<Vec<Map>>().map(|all| all.iter().try_for_each(|map| entries(map, keys))), "a `Vec<Map>`")
            }
        };
        checked.unwrap_or_else(|| match self.is_optional && value.get::<()>().is_some() {
            true => Ok(()),
            false => Err(format!("holds {}, expected {expected}", value.type_name())),
        })
    }

    fn check_tensor(&self, tensor: &Tensor) -> Result<(), String> {
        if let Some(dtype) = self.dtype.filter(|&dtype| dtype != tensor.dtype()) {
            return Err(format!("is {}, expected {dtype}", tensor.dtype()));
        }
        let differs =
            |(declared, size): (&Dimension, &usize)| matches!(declared, Dimension::Fixed(fixed) if fixed != size);
        match &self.shape {
            Some(shape) if shape.len() != tensor.shape().len() || shape.iter().zip(tensor.shape()).any(differs) => {
                let shape: Vec<_> = shape.iter().map(Dimension::to_string).collect();
                Err(format!("is {:?}, expected [{}]", tensor.shape(), shape.join(", ")))
            }
            _ => Ok(()),
        }
    }
}
