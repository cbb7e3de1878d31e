//! The kernels' own source, compiled for the host and driven by the table's entries, against the CPU's answers.
//!
//! None of this runs on a GPU.

mod attention;
mod compare;
mod fused;
mod host;
mod indexed;
mod layers;
mod libraries;
mod nvrtc;
mod properties;
mod quantised;
mod record;
mod tables;

use std::io::Write;
use std::sync::LazyLock;

use ringmail_ops::Registry;

use super::{
    arithmetic, cast, logic, lookup, movement, pairwise, pointwise, reduce, rows, softmax, training, unary, window,
};

static REGISTRY: LazyLock<Registry> = LazyLock::new(crate::registry);

const SOURCES: [&str; 28] = [
    super::pages::SOURCE,
    super::blocks::SOURCE,
    super::cache::SOURCE,
    super::integer::SOURCE,
    super::margins::SOURCE,
    super::neighbours::SOURCE,
    super::places::SOURCE,
    super::quantise::SOURCE,
    super::ranking::SOURCE,
    super::resize::SOURCE,
    super::scan::SOURCE,
    super::sort::SOURCE,
    arithmetic::SOURCE,
    super::attention::SOURCE,
    cast::SOURCE,
    super::epilogue::SOURCE,
    logic::SOURCE,
    lookup::SOURCE,
    movement::SOURCE,
    pairwise::SOURCE,
    pointwise::SOURCE,
    reduce::SOURCE,
    super::rotary::SOURCE,
    rows::SOURCE,
    softmax::SOURCE,
    training::SOURCE,
    unary::SOURCE,
    window::SOURCE,
];

/// The names of the kernels in a source.
fn entries(source: &str) -> impl Iterator<Item = &str> {
    source.split("__global__ void ").skip(1).filter_map(|rest| rest.split('(').next())
}

/// Says that the running test lacks something, or fails it where nothing may be lacking.
fn skip(reason: &str) {
    assert!(std::env::var_os("RINGMAIL_REQUIRE_EXTRAS").is_none(), "{reason}");
    // The harness hides what `eprintln!` writes in a test that passes.
    let line = format!("skipped {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
