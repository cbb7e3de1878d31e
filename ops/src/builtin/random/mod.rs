//! Ops that draw at random by what their inputs say. Those that need only a shape are under `fill`.

mod draws;
pub mod dropout;
mod seeded;

use crate::Registry;

pub(super) fn register(registry: &mut Registry) {
    draws::register(registry);
    dropout::register(registry);
    seeded::register(registry);
}
