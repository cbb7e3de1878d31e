//! Many GPUs behind one handle, and the test kit that tries them.

mod balance;
mod collectives;
mod failover;
mod faults;
mod nets;
mod stages;
#[allow(dead_code)]
#[path = "../engine/support.rs"]
mod support;
#[cfg(feature = "sim-tokio")]
mod under_tokio;
