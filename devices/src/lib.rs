//! Tensors, memory, streams, fences and clocks. This crate runs opaque work and knows no ops.
//!
//! It is an internal part of `ringmail`; only what that crate re-exports is stable.

mod accelerator;
#[cfg(feature = "ndarray")]
mod arrays;
mod buffer;
mod clock;
mod countdown;
mod device;
mod dtype;
mod failure;
pub mod fallible;
mod fence;
mod float_mode;
mod fork;
mod headroom;
mod health;
#[cfg(target_os = "linux")]
mod huge_pages;
mod joined_rows;
mod lent;
mod map;
mod memory;
mod pages;
mod panics;
mod parse_error;
pub mod pool;
pub mod queue;
mod reserves;
mod shape;
pub mod sim;
#[cfg(target_os = "linux")]
mod slabs;
mod sync;
mod tensor;
mod tensor_error;
mod tensor_limit;
mod value;

pub use accelerator::{Accelerator, CallCounts, Cost, Inspection, Kernel, Origin, Position, Recording, Stream};
pub use buffer::{DeviceMemory, Recipe};
pub use clock::{Clock, Mark, Timer, nanos};
pub use countdown::Countdown;
pub use device::{Device, DeviceInternals, HostName};
pub use dtype::{DType, Element};
pub use failure::{Corruption, ErrorKind, Failure};
pub use fallible::check_room;
pub use fence::Fence;
pub use float_mode::StandardFloats;
pub use fork::{PerProcess, Process};
pub use half::{bf16, f16};
pub use headroom::{spawn_with_headroom, trim_heap};
pub use health::Health;
pub use joined_rows::{JoinedRows, Piece};
pub use map::Map;
pub use memory::BufferPool;
pub use pages::{Fresh, GpuPage, NewPage, PAGE_LEN, PageBudget, PageTable, Paged};
pub use panics::{contain, discard_panic};
pub use parse_error::ParseError;
pub use shape::{Shape, byte_count, element_count};
pub use tensor::{Layout, Tensor, TensorInternals};
pub use tensor_error::{TensorError, TensorErrorInternals};
pub use tensor_limit::TensorLimit;
pub use value::{Value, ValueInternals};

/// Implements `Debug` as the type's name alone, for public types that have nothing stable to show.
#[macro_export]
macro_rules! opaque_debug {
    ($($name:ident $(<$parameter:tt>)?),*) => {$(
        impl$(<$parameter>)? std::fmt::Debug for $name$(<$parameter>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
