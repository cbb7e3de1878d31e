//! API keys.

use std::fmt;
use std::path::Path;

use subtle::ConstantTimeEq;

use crate::error::{Kind, Result, in_file, invalid};

/// Callers of different scopes share no session and no prefix. Each key is one, and with no keys there is one for all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Scope(usize);

impl Scope {
    pub fn name(self) -> String {
        self.0.to_string()
    }
}

#[derive(Clone, Default)]
pub(crate) struct Keys(Vec<String>);

impl Keys {
    pub fn add(&mut self, key: String) {
        if !self.0.contains(&key) {
            self.0.push(key);
        }
    }

    /// Adds the keys of a file, which has one on each line.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        let text = std::fs::read_to_string(path).map_err(|why| in_file(path, why))?;
        let mut keys = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).peekable();
        // An empty file would otherwise let everyone in.
        keys.peek().ok_or_else(|| in_file(path, "it has no API key"))?;
        keys.for_each(|key| self.add(key.into()));
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        match self.0.iter().all(|key| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())) {
            true => Ok(()),
            false => Err(invalid("an API key must be one or more ASCII characters, with no spaces")),
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The scope of a caller who has sent this `Authorization` header.
    pub fn scope(&self, authorization: Option<&[u8]>) -> Result<Scope> {
        if self.0.is_empty() {
            return Ok(Scope::default());
        }
        let (_, given) = authorization
            .and_then(|header| header.split_at_checked("Bearer ".len()))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Bearer "))
            .ok_or_else(|| {
                Kind::NoKey.error("this server needs an API key, in the header `Authorization: Bearer KEY`")
            })?;
        let found = self.0.iter().position(|key| key.as_bytes().ct_eq(given.trim_ascii()).into());
        found.map(Scope).ok_or_else(|| Kind::NoKey.error("the API key is wrong"))
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} keys", self.0.len())
    }
}
