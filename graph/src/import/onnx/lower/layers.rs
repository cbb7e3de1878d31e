//! Convolutions, pools and the normalisations of images.

use super::{Lowered, Node, Rule, rule};

pub(super) const RULES: &[Rule] = &[rule("GlobalAveragePool", 1, global_average_pool)];

fn global_average_pool(node: &mut Node<'_>) -> Lowered {
    node.set("global_pooling", true);
    Ok("AveragePool")
}
