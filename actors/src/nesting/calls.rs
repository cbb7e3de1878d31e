//! For the test kit: the ops of a run that have made requests of their own. The comparison must not make those again.

use std::collections::HashMap;

use parking_lot::Mutex;
use ringmail_devices::Value;

/// The seed of a run, a branch or a turn, and the index of an op in it.
pub(crate) type OpKey = (u64, u32);

/// What such an op had when it ended. An input that it has taken is unset.
#[derive(Clone, Default)]
pub(crate) struct Call {
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

#[derive(Default)]
pub(crate) struct Calls(Mutex<HashMap<OpKey, Call>>);

impl Calls {
    pub fn note_request(&self, op: OpKey) {
        self.0.lock().entry(op).or_default();
    }

    /// Keeps what an op has ended with, if it has made a request.
    pub fn note_end(&self, op: OpKey, call: impl FnOnce() -> Call) {
        if let Some(known) = self.0.lock().get_mut(&op) {
            *known = call();
        }
    }

    pub fn get(&self, op: OpKey) -> Option<Call> {
        self.0.lock().get(&op).cloned()
    }
}
