//! A request's named parameters. They are taken out one by one, so that any which nothing has used can be refused.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Kind, Result, invalid};

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Parameters(pub Map<String, Value>);

pub(crate) fn bad(name: &str, why: impl std::fmt::Display) -> Error {
    invalid(format_args!("`{name}`: {why}")).in_parameter(name)
}

pub(crate) fn unsupported(name: &str, what: &str) -> Error {
    Kind::Unsupported.error(format_args!("`{name}` is not supported{what}")).in_parameter(name)
}

impl Parameters {
    /// A null is as good as none.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.0.remove(name).map_or(Ok(None), serde_json::from_value).map_err(|why| bad(name, why))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| bad(name, "it is missing"))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// For those that change no answer.
    pub fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&&**name));
    }

    /// Allows a parameter that is not supported, but only with a value that has no effect.
    pub fn allow_only(&mut self, name: &str, neutral: &[Value]) -> Result<()> {
        let is_same = |a: &Value, b: &Value| a == b || a.as_f64().is_some_and(|number| b.as_f64() == Some(number));
        match self.take::<Value>(name)? {
            Some(value) if !neutral.iter().any(|neutral| is_same(neutral, &value)) => {
                Err(unsupported(name, &format!(", except as {}", neutral[0])))
            }
            _ => Ok(()),
        }
    }

    /// Refuses any that are left.
    pub fn finish(self) -> Result<()> {
        self.0.iter().find(|(_, value)| !value.is_null()).map_or(Ok(()), |(name, _)| Err(unsupported(name, "")))
    }
}
