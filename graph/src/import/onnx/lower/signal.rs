//! Fourier transforms, windows and mel filters.

use super::math::keep_type;
use super::{Lowered, Node, Rule, keeping, rule, same};

pub(super) const RULES: &[Rule] = &[
    rule("DFT", 17, dft),
    rule("STFT", 17, |node| keeping(node, &["onesided"])),
    rule("HannWindow", 17, |node| window(node, &[0.5, -0.5])),
    rule("BlackmanWindow", 17, |node| window(node, &[0.42, -0.5, 0.08])),
    rule("HammingWindow", 17, hamming),
    rule("MelWeightMatrix", 17, |node| keep_type(node, "output_datatype").and_then(|()| same(node))),
];

fn dft(node: &mut Node<'_>) -> Lowered {
    if node.opset() < 20 {
        node.set("axis", node.int("axis")?.unwrap_or(1));
    }
    keeping(node, &["inverse", "onesided"])
}

fn window(node: &mut Node<'_>, weights: &[f32]) -> Lowered {
    keep_type(node, "output_datatype")?;
    node.keep(&["periodic"])?;
    node.set("weights", weights.to_vec());
    Ok("CosineWindow")
}

fn hamming(node: &mut Node<'_>) -> Lowered {
    let [alpha, beta] = if node.opset() < 29 {
        [25.0 / 46.0, 21.0 / 46.0]
    } else {
        [node.float("alpha")?.unwrap_or(0.54), node.float("beta")?.unwrap_or(0.46)]
    };
    window(node, &[alpha, -beta])
}
