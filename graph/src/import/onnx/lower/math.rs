//! Element-wise maths, comparisons, casts and reductions.

use super::{Rule, rule, same};

pub(super) const RULES: &[Rule] =
    &[rule("Add", 7, same), rule("Sub", 7, same), rule("Mul", 7, same), rule("Div", 7, same), rule("Relu", 6, same)];
