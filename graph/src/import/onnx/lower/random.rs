//! Ops that draw at random. They draw float32 from the engine's seed, so a `seed` of their own is refused.

use super::math::{keep_type, require_float32};
use super::{Lowered, Node, Rule, keeping, rule, same};

pub(super) const RULES: &[Rule] = &[
    rule("Dropout", 7, dropout),
    rule("RandomUniform", 1, uniform),
    rule("RandomNormal", 1, normal),
    rule("RandomNormalLike", 1, normal),
    rule("Bernoulli", 15, |node| require_float32(node, "dtype").and_then(|()| same(node))),
    rule("Multinomial", 7, |node| keep_type(node, "dtype").and_then(|()| keeping(node, &["sample_size"]))),
];

fn dropout(node: &mut Node<'_>) -> Lowered {
    node.ignore(&["ratio"]);
    if node.has_input(2) {
        return Ok("DropoutIf");
    }
    // Without a training mode nothing is drawn.
    node.ignore(&["seed"]);
    node.inputs_mut().truncate(1);
    if node.output_count() > 1 && node.opset() >= 10 {
        return Ok("DropoutIf");
    }
    node.set("is_test", true);
    Ok("Dropout")
}

fn fill(node: &mut Node<'_>, op_type: &'static str, [first, second]: [[&str; 2]; 2]) -> Lowered {
    require_float32(node, "dtype")?;
    if node.input_count() > 0 && node.int("dtype")?.is_none() {
        node.set("input_is_float", true);
    }
    node.keep(&["shape"])?;
    node.keep_as(first[0], first[1])?;
    node.keep_as(second[0], second[1])?;
    Ok(op_type)
}

fn uniform(node: &mut Node<'_>) -> Lowered {
    fill(node, "UniformFill", [["low", "min"], ["high", "max"]])
}

fn normal(node: &mut Node<'_>) -> Lowered {
    fill(node, "GaussianFill", [["mean", "mean"], ["scale", "std"]])
}
