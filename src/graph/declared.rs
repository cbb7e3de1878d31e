//! The inputs and the state that a graph declares.

use std::any::{Any, TypeId, type_name};

use ringmail_actors::Rule;

use crate::{Tensor, Value};

/// An input, and the Rust type that it holds.
#[derive(Clone)]
pub(crate) struct Declared {
    pub name: String,
    pub type_name: &'static str,
    type_id: TypeId,
    is_held_by: fn(&Value) -> bool,
}

impl Declared {
    pub fn new<T: Any>(name: String) -> Declared {
        let type_id = TypeId::of::<T>();
        let type_name = if type_id == TypeId::of::<Tensor>() { "a tensor" } else { type_name::<T>() };
        let is_held_by = |value: &Value| value.get::<T>().is_some() || TypeId::of::<T>() == TypeId::of::<Value>();
        Declared { name, type_name, type_id, is_held_by }
    }

    pub fn may_be_tensor(&self) -> bool {
        [TypeId::of::<Tensor>(), TypeId::of::<Value>()].contains(&self.type_id)
    }

    /// Says how `value` differs, in words that follow its name.
    #[inline]
    pub fn check(&self, value: &Value) -> Result<(), String> {
        match (self.is_held_by)(value) {
            true => Ok(()),
            false => Err(format!("holds {}, expected {}", value.type_name(), self.type_name)),
        }
    }
}

/// What a workspace blob gets at load.
#[derive(Clone)]
pub(crate) struct FirstValue {
    pub name: String,
    pub value: Value,
    pub rule: Rule,
}
