//! What a plan takes its weights to be. A swap can change any of it, so each binding is checked against it.

use std::collections::HashMap;
use std::sync::Arc;

use ringmail_devices::{Tensor, Value};
use ringmail_ops::facts::{Fact, Reliance, Symbols};

use crate::{Dimension, TensorType};

/// What a plan takes one weight to be. The default is true of any value.
#[derive(Clone, Debug, Default)]
pub struct Premise {
    tensor_type: TensorType,
    /// The elements, if the weight is small.
    value: Option<Tensor>,
    /// Whether a swap has changed elements that a plan relied on, so that no later plan does.
    is_unsteady: bool,
}

pub(super) fn is_same(a: &Tensor, b: &Tensor) -> bool {
    (a.dtype(), a.shape()) == (b.dtype(), b.shape()) && a.as_bytes().ok() == b.as_bytes().ok()
}

impl PartialEq for Premise {
    fn eq(&self, other: &Premise) -> bool {
        let values_agree = match (&self.value, &other.value) {
            (Some(own), Some(other)) => is_same(own, other),
            (own, other) => own.is_none() && other.is_none(),
        };
        self.tensor_type == other.tensor_type && values_agree
    }
}

impl Premise {
    /// All that a plan may want to know of this value.
    pub(crate) fn of(value: &Value) -> Premise {
        let Some(tensor) = value.as_tensor() else { return Premise::default() };
        let shape = tensor.shape().iter().copied().map(Dimension::Fixed).collect();
        let tensor_type = TensorType { dtype: Some(tensor.dtype()), shape: Some(shape), ..TensorType::default() };
        Premise { tensor_type, value: Fact::follows(tensor).then(|| tensor.clone()), is_unsteady: false }
    }

    /// The premise as a fact. `reliance` notes whether its elements get read.
    pub(crate) fn fact(&self, symbols: &Symbols, reliance: &Reliance) -> Fact {
        match &self.value {
            Some(tensor) => Fact::constant(tensor, vec![reliance.clone()]),
            None => self.tensor_type.fact(symbols),
        }
    }

    /// The same without the elements, for a plan that has not read them.
    pub(crate) fn without_value(self) -> Premise {
        Premise { value: None, ..self }
    }

    fn has_other_elements(&self, value: &Value) -> bool {
        self.value.as_ref().is_some_and(|own| !value.as_tensor().is_some_and(|tensor| is_same(own, tensor)))
    }

    pub(crate) fn holds(&self, value: impl FnOnce() -> Value) -> bool {
        if self.tensor_type == TensorType::default() {
            return true;
        }
        let value = value();
        self.tensor_type.check(&value).is_ok() && !self.has_other_elements(&value)
    }

    /// What is true of `value` and has been so all along. As premises only lose detail, a net is planned again only so often.
    pub(crate) fn revised(&self, value: &Value) -> Premise {
        let (old, Premise { tensor_type: new, value: elements, .. }) = (&self.tensor_type, Premise::of(value));
        let dimension = |(old, new): (&Dimension, &Dimension)| {
            if old == new { old.clone() } else { Dimension::Free(String::new()) }
        };
        let shapes = old.shape.as_ref().zip(new.shape.as_ref()).filter(|(old, new)| old.len() == new.len());
        let shape = shapes.map(|(old, new)| old.iter().zip(new).map(dimension).collect());
        let tensor_type =
            TensorType { dtype: old.dtype.filter(|_| old.dtype == new.dtype), shape, ..TensorType::default() };
        let is_unsteady = self.is_unsteady || self.has_other_elements(value) || tensor_type != new;
        Premise { tensor_type, value: elements.filter(|_| !is_unsteady), is_unsteady }
    }
}

/// All that planning takes from a workspace: the types and shapes of its blobs, and the elements of small ones.
#[derive(Clone, Default, PartialEq)]
pub struct Weights(Arc<HashMap<Arc<str>, Premise>>);

impl Weights {
    pub(crate) fn get(&self, name: &str) -> Option<&Premise> {
        self.0.get(name)
    }
}

impl<'a> FromIterator<(&'a Arc<str>, &'a Value)> for Weights {
    fn from_iter<I: IntoIterator<Item = (&'a Arc<str>, &'a Value)>>(blobs: I) -> Weights {
        Weights(Arc::new(blobs.into_iter().map(|(name, value)| (name.clone(), Premise::of(value))).collect()))
    }
}
