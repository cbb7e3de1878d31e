//! Nets, importers and the planner. This crate starts no thread and opens no device.
//!
//! It is an internal part of `ringmail`; only what that crate re-exports is stable.

pub mod import;
pub mod infer;
pub mod interpret;
pub mod ir;
mod limits;
mod loop_state;
mod net;
pub mod optimise;
pub mod plan;
mod precision;
pub mod program;
mod slices;
pub mod stack;
mod tensor_type;

pub use limits::Limits;
pub use loop_state::LoopState;
pub use net::{Loop, Name, Net, NetType, OpDef, OpKind, Sweep};
pub use plan::{Plan, Request};
pub use precision::Precision;
pub use tensor_type::{Dimension, TensorType, ValueKind};
