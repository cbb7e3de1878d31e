//! Convolutions, pools and the normalisations of images.

use super::{Lowered, Node, Rule, keeping_all, rule};
use crate::import::missing::Refusal;

pub(super) const RULES: &[Rule] = &[
    rule("Conv", 1, convolution),
    rule("ConvInteger", 10, convolution),
    rule("QLinearConv", 10, convolution),
    rule("ConvTranspose", 1, transposed_convolution),
    rule("DeformConv", 19, keeping_all),
    rule("AveragePool", 1, average_pool),
    rule("LpPool", 2, |node| power(node).and_then(|()| pool(node))),
    rule("MaxPool", 1, max_pool),
    rule("MaxUnpool", 9, |node| window(node).map(|()| "MaxUnpool")),
    rule("GlobalAveragePool", 1, |node| global(node, "AveragePool")),
    rule("GlobalLpPool", 2, |node| power(node).and_then(|()| global(node, "LpPool"))),
    rule("GlobalMaxPool", 1, |node| global(node, "MaxPool")),
    rule("BatchNormalization", 7, batch_norm),
    rule("InstanceNormalization", 6, |node| node.keep(&["epsilon"]).map(|()| "InstanceNorm")),
    rule("GroupNormalization", 18, group_norm),
    rule("LRN", 1, local_response),
];

fn window(node: &mut Node<'_>) -> Result<(), Refusal> {
    if node.ints("kernel_shape")?.is_some_and(|kernel| kernel.len() > 3) {
        return Err(node.refuse("a window of more than 3 dimensions"));
    }
    node.keep_as("kernel_shape", "kernels")?;
    node.keep(&["strides", "dilations", "pads"])?;
    // Some exporters write the empty text for the default.
    if let Some(rule) = node.text("auto_pad")?.filter(|rule| !rule.is_empty()) {
        node.set("auto_pad", rule);
    }
    Ok(())
}

fn convolution(node: &mut Node<'_>) -> Lowered {
    window(node)?;
    node.keep(&["group"])?;
    if node.ints("kernel_shape")?.is_none_or(<[i64]>::is_empty) {
        node.set("kernel_from_weights", true);
    }
    Ok(node.op_type())
}

fn transposed_convolution(node: &mut Node<'_>) -> Lowered {
    node.keep_as("output_padding", "adjs")?;
    node.keep_as("output_shape", "output_size")?;
    convolution(node)
}

fn pool(node: &mut Node<'_>) -> Lowered {
    window(node)?;
    node.keep(&["ceil_mode"])?;
    Ok(node.op_type())
}

fn average_pool(node: &mut Node<'_>) -> Lowered {
    let is_dilated = node.ints("dilations")?.is_some_and(|dilations| dilations.iter().any(|&dilation| dilation != 1));
    // ONNX's own example of this counts the cells past the padding, and ONNX Runtime does not.
    if is_dilated && node.flag("ceil_mode")? == Some(true) && node.flag("count_include_pad")? == Some(true) {
        return Err(node.refuse("`dilations`, `ceil_mode` and `count_include_pad` together"));
    }
    node.keep(&["count_include_pad"])?;
    pool(node)
}

fn max_pool(node: &mut Node<'_>) -> Lowered {
    node.keep(&["storage_order"])?;
    pool(node).map(|plain| if node.output_count() > 1 { "MaxPoolWithIndices" } else { plain })
}

fn power(node: &mut Node<'_>) -> Result<(), Refusal> {
    node.set("p", node.int("p")?.unwrap_or(2) as f32);
    Ok(())
}

fn global(node: &mut Node<'_>, pool: &'static str) -> Lowered {
    node.set("global_pooling", true);
    Ok(pool)
}

fn batch_norm(node: &mut Node<'_>) -> Lowered {
    if node.output_count() > 1 {
        return Err(node.refuse("the outputs of training"));
    }
    // Recipes stand for the other values of the last two.
    node.ignore(&["momentum", "spatial", "training_mode"]);
    node.keep(&["epsilon"])?;
    node.set("is_test", true);
    Ok("SpatialBN")
}

fn group_norm(node: &mut Node<'_>) -> Lowered {
    // The moments are always summed in double precision.
    node.ignore(&["stash_type"]);
    node.keep(&["epsilon", "num_groups"])?;
    Ok("GroupNormalization")
}

fn local_response(node: &mut Node<'_>) -> Lowered {
    for (name, default) in [("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)] {
        node.set(name, node.float(name)?.unwrap_or(default));
    }
    node.keep(&["size"])?;
    Ok(if node.int("size")?.is_some_and(|size| size % 2 == 0) { "EvenLRN" } else { "LRN" })
}
