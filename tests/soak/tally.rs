//! Counts how often each feature, fault and ending comes up.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

/// What the usual slice must reach, or it has stopped trying what it is meant to.
pub const EXPECTED: [&str; 18] = [
    "net: on one device",
    "net: pipeline",
    "net: replicas",
    "net: in stages",
    "net: with a collective",
    "net: with batching",
    "net: with sessions",
    "net: writes state",
    "swap",
    "replica: failed a run",
    "fault struck: lose",
    "fault struck: hang",
    "fault struck: out of memory",
    "host: killed",
    "request: answered",
    "request: Cancelled",
    "request: Deadline",
    "request: dropped",
];

#[derive(Default)]
pub struct Tally(RefCell<BTreeMap<String, u64>>);

impl Tally {
    pub fn add(&self, name: impl Into<String>, count: u64) {
        *self.0.borrow_mut().entry(name.into()).or_default() += count;
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.borrow().get(name).is_some_and(|&count| count > 0)
    }

    pub fn merged(self, other: Tally) -> Tally {
        other.0.into_inner().into_iter().for_each(|(name, count)| self.add(name, count));
        self
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.borrow().iter().try_for_each(|(name, count)| writeln!(f, "{count:>12}  {name}"))
    }
}
