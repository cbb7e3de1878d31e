//! All that a model needs and we lack, gathered into one list.

use std::collections::HashMap;
use std::fmt::{self, Write};

use crate::import::ImportError;

/// Something that we lack, in words that can stand in a list: "the type int4".
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Refusal(String);

impl Refusal {
    pub fn new(what: impl fmt::Display) -> Refusal {
        Refusal(what.to_string())
    }
}

struct Uses {
    position: usize,
    count: usize,
    first: String,
}

#[derive(Default)]
pub(super) struct Missing(HashMap<Refusal, Uses>);

impl Missing {
    /// Notes one more use of `what`, by the node or value that `user` words.
    pub fn add(&mut self, what: Refusal, user: impl FnOnce() -> String) {
        let position = self.0.len();
        self.0.entry(what).or_insert_with(|| Uses { position, count: 0, first: user() }).count += 1;
    }

    pub fn into_result(self) -> Result<(), ImportError> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut all: Vec<_> = self.0.into_iter().collect();
        all.sort_by_key(|(_, uses)| uses.position);
        let mut message = "the model needs what is not supported:".to_string();
        for (Refusal(what), Uses { count, first, .. }) in all {
            let _ = match count {
                1 => write!(message, "\n  - {what}: once, in {first}"),
                _ => write!(message, "\n  - {what}: {count} times, first in {first}"),
            };
        }
        Err(ImportError::new(message))
    }
}
