//! The engine through its public API.

mod batch_mates;
mod batching;
mod bounces;
mod builder;
mod devices;
mod failures;
mod faults;
mod first_values;
mod float_mode;
mod folding;
mod long_ops;
mod manual;
mod op_threads;
mod ordering;
mod random_nets;
mod sanity;
mod serving;
mod shape_arithmetic;
mod state;
mod stopping;
mod support;
mod test_kit;
#[path = "../support/transformer.rs"]
mod transformer;
