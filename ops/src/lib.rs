//! The [`Op`] trait, schemas, shape rules and the CPU's kernels.
//!
//! It is an internal part of `ringmail`; only what that crate re-exports is stable.

mod arg_names;
mod args;
// Hidden, or users would see these listed as implementors of `Op`.
#[doc(hidden)]
pub mod builtin;
mod checks;
mod context;
#[doc(hidden)]
pub mod cpu;
mod error;
pub mod exec;
#[doc(hidden)]
pub mod facts;
mod gpu_context;
mod gpu_kernels;
mod host;
#[doc(hidden)]
pub mod images;
#[doc(hidden)]
pub mod lowering;
mod op;
mod permutation;
mod pieces;
mod plain_path;
mod registry;
mod schema;
mod shape_context;
mod shared_out;
mod slots;
mod spelling;
mod stop;
#[doc(hidden)]
pub mod traits;

pub use arg_names::refuse_unknown_args;
pub use args::{Arg, ArgKind, Args};
pub use context::{ContextInternals, Inputs, OpContext};
pub use error::{OpError, OpErrorInternals, OpResult};
pub use gpu_context::{GpuContext, GpuContextInternals, Locate};
pub use gpu_kernels::{GpuKernels, KernelSource};
pub use host::{Host, SerialHost, mix_seed};
pub use op::{Op, OpSpec};
pub use registry::Registry;
pub use schema::{Schema, SchemaInternals};
pub use shape_context::{PlannedOutput, ShapeContext, ShapeContextInternals};
pub use spelling::{likely_meant, nearest_hint};
pub use stop::Stop;

ringmail_devices::opaque_debug!(GpuContext<'a>, Inputs<'a>, OpContext<'a>, ShapeContext<'a>);
