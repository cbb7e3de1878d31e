//! Matrix products, and the other layers of transformers.

use super::{Lowered, Node, Rule, rule};

pub(super) const RULES: &[Rule] = &[rule("MatMul", 1, matmul)];

fn matmul(node: &mut Node<'_>) -> Lowered {
    node.set("broadcast", true);
    Ok("BatchMatMul")
}
