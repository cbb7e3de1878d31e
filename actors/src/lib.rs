//! The scheduler and device actors, and the runs that pass through them.
//!
//! It is an internal part of `ringmail`; only what that crate re-exports is stable.
//!
//! Each module uses only those below it, except that runs and actors know each other.
//!
//! | Module | Holds |
//! |---|---|
//! | `net` | A loaded net and its replicas, and how a request becomes a run |
//! | `engine` | Starts and stops the threads and actors |
//! | [`remote`] | The interface for other hosts |
//! | `actor`, `run` | The scheduler, CPU, GPU and tracer actors; a run and its steps |
//! | `state` | Workspaces, bindings, sessions, and what is kept for a plan |
//! | `frame` | A run's slots, and the rules for touching them |
//! | `schedule` | Costs, and the order and grouping of tasks |
//! | `services` | The clock, memory and means of computing that all parts share |
//! | `admission` | Who may run, and who is next |
//! | `executor` | Mailboxes, and the polling of futures |
//! | `nesting` | What a request that an op makes knows of the op's run |
//! | `control`, `config`, `destinations` | How a run ends; what an engine is made from; where traced runs go |

mod actor;
mod admission;
mod config;
mod control;
mod destinations;
mod engine;
mod executor;
mod frame;
mod nesting;
mod net;
pub mod remote;
mod run;
mod schedule;
mod services;
mod state;

pub use actor::gpu::fleet::Fleet;
pub use actor::tracer::handle::{Feed, Tracer};
pub use admission::forecast::RunTiming;
pub use admission::permits::{Queueing, Reservation};
pub use admission::traffic::Waiting;
pub use config::{Config, SanityCheck};
pub use control::caller::{Due, Limits, Reply};
pub use control::cancel::CancelToken;
pub use control::priority::Priority;
pub use control::shut_down;
pub use control::stats::Stats;
pub use engine::audit::difference;
pub use engine::runtime::Runtime;
pub use engine::shutdown::NonBlocking;
pub use executor::drive::block_on;
pub use executor::select::first_of;
pub use nesting::current::inherited_priority;
pub use nesting::parent::{BatchKey, Parent};
pub use nesting::sampling::{TracedBatch, TracedMember};
pub use net::LoadedNet;
pub use net::replicas::ReplicaState;
pub use net::request::{LoadOptions, RunRequest, SessionRequest};
pub use run::observer::{Observer, OnOpStart, OpStart, OpStop, RunInfo};
pub use run::root::Callback;
pub use schedule::costs::OpCost;
pub use state::binding::Binding;
pub use state::change::{Change, Rule};
pub use state::first_values::{HeldBlobs, Offer};
pub use state::session::{Pair, Session, SessionState, Step};
pub use state::workspace::{Draft, Version, Workspace};
