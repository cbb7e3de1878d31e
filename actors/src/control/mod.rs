//! How a run ends, and how its caller waits for that.

pub(crate) mod caller;
pub(crate) mod cancel;
pub(crate) mod decision;
pub(crate) mod priority;
pub(crate) mod stats;
#[cfg(test)]
mod tests;

use ringmail_devices::{ErrorKind, Failure};

/// What `decision.rs` is built from. The tests build it from loom's instead.
mod sync {
    pub use std::sync::atomic::AtomicBool;

    pub use parking_lot::Mutex;
}

/// The error for work that comes after shutdown, or is ended by it.
pub fn shut_down() -> Failure {
    Failure::new(ErrorKind::Shutdown, "the engine has shut down")
}
