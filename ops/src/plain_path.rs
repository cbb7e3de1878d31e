//! The rare types that an op takes on the CPU alone.

use std::ops::Range;

use ringmail_devices::DType;

use crate::Inputs;

/// Types for which an op has a plain loop on the CPU. Its shape rule, its GPU kernel and the patterns of its kind know nothing of them.
#[derive(Clone, Debug)]
pub struct PlainPath {
    /// The inputs that then all have one of them.
    pub inputs: Range<usize>,
    /// The types.
    pub types: &'static [DType],
}

impl PlainPath {
    /// The type for which it is taken, if some of its inputs are known to have that and none to have another.
    pub fn taken_for(&self, dtype_of: impl Fn(usize) -> Option<DType>) -> Option<DType> {
        let mut known = self.inputs.clone().filter_map(dtype_of);
        known.next().filter(|first| self.types.contains(first) && known.all(|other| other == *first))
    }

    /// Whether these inputs take it.
    #[inline]
    pub(crate) fn is_taken(&self, inputs: &Inputs<'_>) -> bool {
        let dtype_of = |index| inputs.has_input(index).then(|| Some(inputs.input(index).ok()?.dtype())).flatten();
        self.taken_for(dtype_of).is_some()
    }
}
