//! The CPU's kernels, and the vectors that they compute with.

pub mod blocks;
pub mod dense;
pub mod elementwise;
pub(crate) mod forest;
pub(crate) mod integer;
pub(crate) mod plain;
pub(crate) mod simd;

pub use simd::cap::check_isa_cap;

/// The product of some dimensions of a tensor.
#[inline]
pub fn product(dims: &[usize]) -> usize {
    dims.iter().product()
}
