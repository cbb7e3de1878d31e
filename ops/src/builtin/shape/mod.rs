//! Ops that rearrange elements, or only their shape.

pub mod concat;
pub mod images;
mod loose_concat;
pub mod pad;
pub mod selections;
pub(super) mod sizes;
pub mod slices;
pub mod transpose;
pub mod views;

use crate::Registry;

pub(super) fn register(registry: &mut Registry) {
    concat::register(registry);
    images::register(registry);
    loose_concat::register(registry);
    pad::register(registry);
    selections::register(registry);
    sizes::register(registry);
    slices::register(registry);
    transpose::register(registry);
    views::register(registry);
}
