//! Tests of the general ops.

pub(crate) mod case;
mod math;
pub(crate) mod properties;
mod random;
mod shaping;
pub(crate) mod tables;
