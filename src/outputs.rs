//! What a run returns.

use std::any::{Any, TypeId, type_name};
use std::fmt;
use std::sync::Arc;

use ringmail_devices::ValueInternals;

use crate::{Error, ErrorKind, Result, Tensor, Value, nearest_hint};

/// The results of one run. They are on the host, unless [`Load::keep_on_device`](crate::Load::keep_on_device) names them.
///
/// ```
/// use ringmail::{Engine, Graph, Tensor};
///
/// let mut g = Graph::new();
/// g.map("numbers", (), |()| Tensor::from(vec![1i64, 2]));
/// g.map("label", (), |()| "cat".to_string());
/// let mut outputs = Engine::builder().build()?.load(g).wait()?.run().wait()?;
/// assert_eq!(outputs.tensor("numbers")?.as_slice::<i64>()?, [1, 2]);
/// assert_eq!(outputs.take::<String>("label")?, "cat");
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone)]
pub struct Outputs {
    names: Arc<[Arc<str>]>,
    values: Vec<Value>,
}

fn expected_name<T: Any>() -> &'static str {
    if TypeId::of::<T>() == TypeId::of::<Tensor>() { "a tensor" } else { type_name::<T>() }
}

fn wrong_type<T: Any>(name: &str, value: &Value) -> Error {
    Error::new(
        ErrorKind::BadInput,
        format!("the output `{name}` holds {}, expected {}", value.type_name(), expected_name::<T>()),
    )
}

impl Outputs {
    pub(crate) fn new(names: Arc<[Arc<str>]>, values: Vec<Value>) -> Outputs {
        Outputs { names, values }
    }

    fn position(&self, name: &str) -> Result<usize> {
        let message = match self.names.iter().position(|known| **known == *name) {
            Some(position) if self.values[position].is_set() => return Ok(position),
            Some(_) => format!("the output `{name}` was already taken"),
            None => {
                format!("the net has no output `{name}`{}", nearest_hint(name, self.names.iter().map(|name| &**name)))
            }
        };
        Err(Error::new(ErrorKind::BadInput, message))
    }

    /// An output, whatever it holds.
    pub fn value(&self, name: &str) -> Result<&Value> {
        Ok(&self.values[self.position(name)?])
    }

    /// An output that holds a `T`.
    pub fn get<T: Any>(&self, name: &str) -> Result<&T> {
        let value = self.value(name)?;
        value.get().ok_or_else(|| wrong_type::<T>(name, value))
    }

    /// An output that holds a tensor.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.get(name)
    }

    /// Moves an output out. A value that is not a tensor must not also be in the workspace or in another output.
    pub fn take<T: Any + Send + Sync>(&mut self, name: &str) -> Result<T> {
        self.get::<T>(name)?;
        let position = self.position(name)?;
        std::mem::replace(&mut self.values[position], Value::UNSET).try_into_inner().map_err(|shared| {
            self.values[position] = shared;
            Error::new(
                ErrorKind::BadInput,
                format!("the output `{name}` is shared, so it can be borrowed but not taken"),
            )
        })
    }

    /// The outputs that have not been taken, in the net's order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.names.iter().map(|name| &**name).zip(&self.values).filter(|(_, value)| value.is_set())
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
