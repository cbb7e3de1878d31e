//! Nets that span hosts: simulated ones in virtual time, and real worker processes.

mod answers;
#[path = "../support/cases.rs"]
mod cases;
mod faults;
#[cfg(all(feature = "cluster", feature = "cli", target_os = "linux"))]
mod namespaces;
#[cfg(all(feature = "cluster", feature = "cli", unix))]
mod processes;
#[cfg(all(feature = "cluster", feature = "cli", unix))]
mod rig;
mod state;
mod support;
