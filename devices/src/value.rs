//! What a blob holds.

use std::any::{Any, type_name};
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::Tensor;

trait Object: Any + Send + Sync {
    fn type_name(&self) -> &'static str;
}

impl<T: Any + Send + Sync> Object for T {
    fn type_name(&self) -> &'static str {
        type_name::<T>()
    }
}

#[derive(Clone)]
enum Content {
    Unset,
    Tensor(Tensor),
    /// With whether it is plain: small, and with nothing to do when dropped.
    Object(Arc<dyn Object>, bool),
}

/// What a blob holds: a [`Tensor`] or any other Rust value. Clones share it.
///
/// ```
/// # use ringmail_devices as ringmail;
/// let value = ringmail::Value::new(vec!["any", "type"]);
/// assert_eq!(value.get::<Vec<&str>>().map(Vec::len), Some(2));
/// assert!(value.as_tensor().is_none());
/// ```
#[derive(Clone)]
pub struct Value(Content);

const fn is_plain<T>() -> bool {
    !std::mem::needs_drop::<T>() && size_of::<T>() <= 1024
}

/// Moves `value` out as a `U` if that is its type.
#[inline(always)]
fn cast<T: Any, U: Any>(value: T) -> Result<U, T> {
    let mut value = Some(value);
    match (&mut value as &mut dyn Any).downcast_mut::<Option<U>>().and_then(Option::take) {
        Some(same) => Ok(same),
        None => Err(value.expect("nothing was taken")),
    }
}

impl Value {
    /// Wraps a tensor or any other value. A `Value` stays as it is.
    #[inline(always)]
    pub fn new<T: Any + Send + Sync>(value: T) -> Value {
        cast::<T, Tensor>(value)
            .map(Value::from)
            .or_else(cast::<T, Value>)
            .unwrap_or_else(|object| Value(Content::Object(Arc::new(object), is_plain::<T>())))
    }

    /// The tensor, if this holds one.
    #[inline]
    pub fn as_tensor(&self) -> Option<&Tensor> {
        match &self.0 {
            Content::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The content, if it is a `T`.
    #[inline]
    pub fn get<T: Any>(&self) -> Option<&T> {
        match &self.0 {
            Content::Unset => None,
            Content::Tensor(tensor) => (tensor as &dyn Any).downcast_ref(),
            Content::Object(object, _) => (object.as_ref() as &dyn Any).downcast_ref(),
        }
    }

    /// Moves the content out, if it is a `T` and either a tensor or not shared with a clone.
    pub fn try_into_inner<T: Any + Send + Sync>(self) -> Result<T, Value> {
        match self.0 {
            Content::Tensor(tensor) => cast(tensor).map_err(Value::from),
            Content::Object(object, is_plain) if (object.as_ref() as &dyn Any).is::<T>() => {
                let typed = (object as Arc<dyn Any + Send + Sync>).downcast::<T>().expect("the type was checked");
                Arc::try_unwrap(typed).map_err(|shared| Value(Content::Object(shared, is_plain)))
            }
            other => Err(Value(other)),
        }
    }

    /// The name of the content's type, for messages.
    pub fn type_name(&self) -> &'static str {
        match &self.0 {
            Content::Unset => "nothing",
            Content::Tensor(_) => "a tensor",
            Content::Object(object, _) => object.as_ref().type_name(),
        }
    }
}

/// What the engine's own crates need of a value. It is a trait so that it stays out of the public API.
#[doc(hidden)]
pub trait ValueInternals {
    /// The content of a blob that nothing has written.
    const UNSET: Self;
    /// Whether something has written this.
    fn is_set(&self) -> bool;
    /// The tensor, if this holds one.
    fn as_tensor_mut(&mut self) -> Option<&mut Tensor>;
    /// Whether this holds a small Rust value that owns nothing, so that nobody can tell when it is dropped.
    fn is_plain(&self) -> bool;
    /// Whether a `T` that is neither a tensor nor a `Value` is plain.
    fn would_be_plain<T>() -> bool;
    /// Whether it is plain, and a clone shares it.
    fn is_shared_and_plain(&self) -> bool;
    /// Replaces the content. A plain value takes over the memory of an unshared one of its type.
    ///
    /// If dropping the old content panics, the new is leaked.
    fn set<T: Any + Send + Sync>(&mut self, value: ManuallyDrop<T>);
}

impl ValueInternals for Value {
    const UNSET: Value = Value(Content::Unset);

    #[inline]
    fn is_set(&self) -> bool {
        !matches!(self.0, Content::Unset)
    }

    #[inline]
    fn as_tensor_mut(&mut self) -> Option<&mut Tensor> {
        match &mut self.0 {
            Content::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    #[inline]
    fn is_plain(&self) -> bool {
        matches!(self.0, Content::Object(_, true))
    }

    #[inline(always)]
    fn would_be_plain<T>() -> bool {
        is_plain::<T>()
    }

    #[inline]
    fn is_shared_and_plain(&self) -> bool {
        matches!(&self.0, Content::Object(object, true) if Arc::strong_count(object) > 1)
    }

    #[inline(always)]
    fn set<T: Any + Send + Sync>(&mut self, value: ManuallyDrop<T>) {
        if const { is_plain::<T>() }
            && let Content::Object(object, true) = &mut self.0
            && let Some(old) = Arc::get_mut(object).and_then(|object| (object as &mut dyn Any).downcast_mut())
        {
            *old = ManuallyDrop::into_inner(value);
            return;
        }
        if self.owns_memory() {
            self.unset();
        }
        std::mem::forget(std::mem::replace(self, Value::new(ManuallyDrop::into_inner(value))));
    }
}

impl Value {
    #[inline(never)]
    fn unset(&mut self) {
        drop(std::mem::replace(self, Value::UNSET));
    }

    /// Whether dropping it does anything.
    #[inline(always)]
    fn owns_memory(&self) -> bool {
        match &self.0 {
            Content::Unset => false,
            Content::Tensor(tensor) => tensor.owns_memory(),
            Content::Object(..) => true,
        }
    }
}

impl From<Tensor> for Value {
    #[inline]
    fn from(tensor: Tensor) -> Value {
        Value(Content::Tensor(tensor))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Content::Tensor(tensor) => tensor.fmt(f),
            _ => f.write_str(self.type_name()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensors_and_values_are_not_wrapped_twice() {
        let value = Value::new(Value::new(Tensor::scalar(1i32)));
        assert_eq!(value.as_tensor(), Some(&Tensor::scalar(1i32)));
        assert!(value.get::<Tensor>().is_some());
    }

    #[test]
    fn an_object_moves_out_only_when_unshared() {
        let value = Value::new(vec![1u8]);
        assert_eq!(value.type_name(), "alloc::vec::Vec<u8>");
        let clone = value.clone();
        let value = value.try_into_inner::<Vec<u8>>().unwrap_err();
        drop(clone);
        let value = value.try_into_inner::<String>().unwrap_err();
        assert_eq!(value.try_into_inner::<Vec<u8>>().unwrap(), [1]);
    }
}
