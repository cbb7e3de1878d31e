//! Matrix products, and the other layers of transformers.

use super::{Lowered, Node, Rule, keeping, rule, same};

pub(super) const RULES: &[Rule] = &[
    rule("Attention", 23, attention),
    rule("Gelu", 20, |node| keeping(node, &["approximate"])),
    rule("Gemm", 1, gemm),
    rule("Hardmax", 1, choice),
    rule("LayerNormalization", 1, norm),
    rule("LogSoftmax", 1, choice),
    rule("MatMul", 1, matmul),
    rule("MatMulInteger", 10, same),
    rule("QLinearMatMul", 10, same),
    rule("RMSNormalization", 23, norm),
    rule("RotaryEmbedding", 23, |node| keeping(node, &["interleaved", "num_heads", "rotary_embedding_dim"])),
    rule("Softmax", 1, softmax),
];

fn matmul(node: &mut Node<'_>) -> Lowered {
    node.set("broadcast", true);
    node.set("scalar_dot", true);
    Ok("BatchMatMul")
}

fn gemm(node: &mut Node<'_>) -> Lowered {
    // Before opset 7 it only permits what is now always permitted.
    node.ignore(&["broadcast"]);
    node.keep_as("transA", "trans_a")?;
    node.keep_as("transB", "trans_b")?;
    keeping(node, &["alpha", "beta"])
}

/// Sets the axis. Returns whether a row is all dimensions from it on, as it is before opset 13.
fn set_rows(node: &mut Node<'_>) -> Result<bool, super::Refusal> {
    let is_old = node.opset() < 13;
    let axis = node.int("axis")?.unwrap_or(if is_old { 1 } else { -1 });
    node.set("axis", axis);
    Ok(is_old || axis == -1)
}

fn softmax(node: &mut Node<'_>) -> Lowered {
    Ok(if set_rows(node)? { "Softmax" } else { "SoftmaxAlong" })
}

fn choice(node: &mut Node<'_>) -> Lowered {
    let flatten = set_rows(node)?;
    node.set("flatten", flatten);
    same(node)
}

fn norm(node: &mut Node<'_>) -> Lowered {
    if node.output_count() > 1 && node.dtype("stash_type")?.is_some_and(|dtype| dtype != ringmail_devices::DType::F32) {
        return Err(node.refuse_value("stash_type"));
    }
    node.ignore(&["stash_type"]);
    keeping(node, &["axis", "epsilon"])
}

fn attention(node: &mut Node<'_>) -> Lowered {
    node.ignore(&["softmax_precision"]);
    node.keep(&["q_num_heads", "kv_num_heads", "scale", "softcap", "qk_matmul_output_mode"])?;
    keeping(node, &["is_causal", "left_window_size", "right_window_size", "pads_queries"])
}
