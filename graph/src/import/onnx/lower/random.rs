//! Ops that draw at random. They draw float32, from the engine's seed unless they have one of their own.

use super::math::{keep_type, require_float32};
use super::{Lowered, Node, Rule, keeping, rule, same};
use crate::import::missing::Refusal;

pub(super) const RULES: &[Rule] = &[
    rule("Dropout", 7, dropout),
    rule("RandomUniform", 1, uniform),
    rule("RandomNormal", 1, normal),
    rule("RandomNormalLike", 1, normal),
    rule("Bernoulli", 15, |node| require_float32(node, "dtype").and_then(|()| same(node))),
    rule("Multinomial", 7, |node| keep_type(node, "dtype").and_then(|()| keeping(node, &["sample_size", "seed"]))),
];

fn dropout(node: &mut Node<'_>) -> Lowered {
    node.ignore(&["ratio"]);
    if node.has_input(2) {
        return node.keep(&["seed"]).map(|()| "DropoutIf");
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

/// Sets what all fills have, and tells whether there is a seed.
fn is_seeded(node: &mut Node<'_>) -> Result<bool, Refusal> {
    require_float32(node, "dtype")?;
    if node.input_count() > 0 && node.int("dtype")?.is_none() {
        node.set("input_is_float", true);
    }
    node.keep(&["shape", "seed"])?;
    Ok(node.float("seed")?.is_some())
}

fn uniform(node: &mut Node<'_>) -> Lowered {
    if !is_seeded(node)? {
        return node.keep_as("low", "min").and(node.keep_as("high", "max")).map(|()| "UniformFill");
    }
    let (low, high) = (node.float("low")?.unwrap_or(0.0), node.float("high")?.unwrap_or(1.0));
    node.set("offset", low);
    node.set("scale", high - low);
    Ok("SeededFill")
}

fn normal(node: &mut Node<'_>) -> Lowered {
    if !is_seeded(node)? {
        return node.keep(&["mean"]).and(node.keep_as("scale", "std")).map(|()| "GaussianFill");
    }
    node.set("distribution", "normal");
    node.keep_as("mean", "offset").and(node.keep(&["scale"])).map(|()| "SeededFill")
}
