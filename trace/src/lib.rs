//! The records of traced runs, and the Chrome trace files that hold them. It starts no thread.
//!
//! It is an internal part of `ringmail`; only what that crate re-exports is stable.
//!
//! A traced run stamps its steps in [`StepTimes`], with no lock. Once it has drained, those are joined with its plan's
//! [`Outline`] to make a [`RunRecord`], which is what files, subscribers and reports read.

mod chrome;
mod events;
mod files;
mod hosts;
mod outline;
mod record;
mod sampling;
mod step_times;
mod traced_plan;

pub use chrome::{Track, Tracks, read_chrome, write_chrome};
pub use events::{Event, EventKind};
pub use files::FileStem;
pub use hosts::{PartOutline, PartRecord, PartTrace};
pub use record::{Batch, Caller, Member, Node, NodeKind, Outline, Recording, RunRecord, Sources, Span, Wait, WaitKind};
pub use sampling::{Sampling, SamplingInternals, TraceSettings};
pub use step_times::{Mark, StepTimes};
pub use traced_plan::{DrainedRun, TracedPlan};
