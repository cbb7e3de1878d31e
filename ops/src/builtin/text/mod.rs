//! Ops on strings.

mod edits;
mod ngrams;
mod patterns;
mod tokens;

use crate::Registry;

pub(super) fn register(registry: &mut Registry) {
    edits::register(registry);
    ngrams::register(registry);
    patterns::register(registry);
    tokens::register(registry);
}
