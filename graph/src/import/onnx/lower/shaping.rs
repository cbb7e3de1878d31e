//! Ops that reshape, move and pick elements.

use super::{Lowered, Node, Rule, rule};

pub(super) const RULES: &[Rule] = &[rule("Flatten", 1, flatten)];

fn flatten(node: &mut Node<'_>) -> Lowered {
    node.keep(&["axis"])?;
    Ok("Flatten")
}
