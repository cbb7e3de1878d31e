//! The built-in ops' CUDA kernels. Each `.rs` file queues the kernels of the `.cu` file beside it.
//!
//! An entry of the table works out its geometry with the code that the CPU uses, and passes it to one function here. These
//! read the op's inputs and outputs by position, and rely on its shape rule having accepted them.
//!
//! Every kernel loops over its work, so any grid gives the same answer. Sizes are 64-bit, and no sum uses atomics.
//! `docs/cuda-kernels.md` has the overview.

pub(crate) mod arithmetic;
pub(crate) mod attention;
mod axes;
pub(crate) mod blocks;
pub(crate) mod cache;
pub(crate) mod cast;
pub(crate) mod convolution;
pub(crate) mod epilogue;
pub(crate) mod integer;
mod launch;
pub(crate) mod linear;
pub(crate) mod logic;
pub(crate) mod lookup;
pub(crate) mod margins;
pub(crate) mod movement;
pub(crate) mod neighbours;
pub(crate) mod pages;
pub(crate) mod pairwise;
pub(crate) mod places;
pub(crate) mod pointwise;
pub(crate) mod product;
pub(crate) mod program;
pub(crate) mod quantise;
pub(crate) mod ranking;
pub(crate) mod reduce;
pub(crate) mod resize;
pub(crate) mod rotary;
pub(crate) mod rows;
pub(crate) mod scan;
pub(crate) mod softmax;
pub(crate) mod sort;
mod spans;
#[cfg(all(test, target_os = "linux"))]
mod tests;
pub(crate) mod training;
pub(crate) mod unary;
pub(crate) mod window;
