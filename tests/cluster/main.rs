//! Nets that span simulated hosts, in virtual time. `cli/tests/workers` has real ones.

mod answers;
#[path = "../support/cases.rs"]
mod cases;
mod faults;
mod state;
mod support;
