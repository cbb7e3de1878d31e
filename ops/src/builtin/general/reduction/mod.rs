//! Ops that work along axes: reductions, running totals, norms and losses.

mod extreme;
pub(super) mod reduce;

use crate::Registry;

pub(super) fn register(registry: &mut Registry) {
    extreme::register(registry);
    reduce::register(registry);
}
