//! What a file says about its net, apart from the ops and the weights.

use std::collections::BTreeMap;

use crate::TensorType;

/// What a net takes and gives.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    /// The inputs that the file gives no value.
    pub inputs: Vec<(String, TensorType)>,
    /// The inputs that it gives a default.
    pub defaulted_inputs: Vec<(String, TensorType)>,
    /// The outputs.
    pub outputs: Vec<(String, TensorType)>,
    /// The keys and values that the file's author has added.
    pub metadata: BTreeMap<String, String>,
    /// Where the file came from.
    pub origin: super::Origin,
}

/// What can be told of a file without its weights.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// What it takes and gives.
    pub interface: Interface,
    /// How many ops of each type it lists, with those in bodies.
    pub op_counts: BTreeMap<String, usize>,
    /// All that it needs and we lack, in words.
    pub unsupported: Vec<String>,
}
