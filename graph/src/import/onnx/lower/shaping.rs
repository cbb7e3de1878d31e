//! Ops that reshape, move and pick elements, and recurrent layers.

use ringmail_devices::Tensor;

use super::{Lowered, Node, Rule, keeping, rule, same};

pub(super) const RULES: &[Rule] = &[
    // Shapes and views.
    rule("Shape", 1, |node| keeping(node, &["start", "end"])),
    rule("Size", 1, same),
    rule("Reshape", 5, reshape),
    rule("Flatten", 1, |node| keeping(node, &["axis"])),
    rule("Squeeze", 1, squeeze),
    rule("Unsqueeze", 1, |node| keeping(node, &["axes"])),
    // Copies.
    rule("Transpose", 1, |node| node.keep_as("perm", "axes").map(|()| "Transpose")),
    rule("Concat", 4, concat),
    rule("Split", 2, split),
    rule("Slice", 1, |node| renamed(node, "StridedSlice", &["starts", "ends", "axes"])),
    rule("DynamicSlice", 1, |_| Ok("StridedSlice")),
    rule("Expand", 8, same),
    rule("Tile", 6, |_| Ok("Repeat")),
    rule("Pad", 2, |node| keeping(node, &["mode", "pads", "value"])),
    rule("CenterCropPad", 18, |node| keeping(node, &["axes"])),
    rule("DepthToSpace", 1, |node| keeping(node, &["blocksize", "mode"])),
    rule("SpaceToDepth", 1, |node| keeping(node, &["blocksize", "mode"])),
    // Fills.
    rule("ConstantOfShape", 9, constant_of_shape),
    rule("Range", 11, |node| ignoring(node, "stash_type")),
    rule("EyeLike", 9, eye_like),
    rule("OneHot", 9, |node| renamed(node, "OneHotAlong", &["axis"])),
    rule("Trilu", 14, |node| keeping(node, &["upper"])),
    // Indexes.
    rule("Gather", 1, gather),
    rule("GatherElements", 11, |node| keeping(node, &["axis"])),
    rule("GatherND", 11, |node| keeping(node, &["batch_dims"])),
    rule("Scatter", 9, |node| renamed(node, "ScatterElements", &["axis"])),
    rule("ScatterElements", 11, |node| keeping(node, &["axis", "reduction"])),
    rule("ScatterND", 11, |node| keeping(node, &["reduction"])),
    rule("TensorScatter", 24, |node| keeping(node, &["axis", "mode"])),
    rule("ReverseSequence", 10, |node| keeping(node, &["batch_axis", "time_axis"])),
    rule("NonZero", 9, same),
    rule("Compress", 9, |node| keeping(node, &["axis"])),
    rule("TopK", 1, |node| node.keep(&["k", "axis", "largest"]).and(ignoring(node, "sorted"))),
    rule("Unique", 11, |node| renamed(node, "UniqueSlices", &["axis", "sorted"])),
    // Images.
    rule("Resize", 10, resize),
    rule("Upsample", 7, resize_by_scales),
    rule("GridSample", 16, |node| keeping(node, &["mode", "padding_mode", "align_corners"])),
    rule("AffineGrid", 20, |node| keeping(node, &["align_corners"])),
    rule("Col2Im", 18, |node| renamed(node, "FoldBlocks", &["strides", "dilations", "pads"])),
    rule("NonMaxSuppression", 10, |node| keeping(node, &["center_point_box"])),
    rule("RoiAlign", 10, roi_align),
    // Recurrent layers.
    rule("RNN", 7, |node| recurrent(node, &[])),
    rule("GRU", 7, |node| recurrent(node, &["linear_before_reset"])),
    rule("LSTM", 7, |node| recurrent(node, &["input_forget"])),
];

/// Lowers to an op whose name differs, because a Caffe2 op has taken ONNX's for something else.
fn renamed(node: &mut Node<'_>, op_type: &'static str, attributes: &[&str]) -> Lowered {
    node.keep(attributes).map(|()| op_type)
}

/// Lowers a node whose attribute only permits less than our op gives anyway.
fn ignoring(node: &mut Node<'_>, attribute: &str) -> Lowered {
    node.ignore(&[attribute]);
    same(node)
}

fn reshape(node: &mut Node<'_>) -> Lowered {
    node.set("allowzero", node.flag("allowzero")?.unwrap_or(false));
    Ok("Reshape")
}

fn squeeze(node: &mut Node<'_>) -> Lowered {
    if let Some(axes @ [_, ..]) = node.ints("axes")? {
        node.set("dims", axes.to_vec());
    }
    Ok("Squeeze")
}

fn concat(node: &mut Node<'_>) -> Lowered {
    node.set("axis", node.int("axis")?.ok_or_else(|| node.refuse_value("axis"))?);
    Ok("Concat")
}

fn split(node: &mut Node<'_>) -> Lowered {
    node.set("axis", node.int("axis")?.unwrap_or(0));
    match node.int("num_outputs")? {
        Some(count) if count != node.output_count() as i64 => return Err(node.refuse_value("num_outputs")),
        _ => node.set("uneven", node.opset() >= 18),
    }
    keeping(node, &["split"])
}

fn constant_of_shape(node: &mut Node<'_>) -> Lowered {
    node.set("value", node.tensor("value")?.cloned().unwrap_or_else(|| Tensor::scalar(0f32)));
    node.set("input_as_shape", true);
    Ok("ConstantFill")
}

fn eye_like(node: &mut Node<'_>) -> Lowered {
    if let Some(dtype) = node.dtype("dtype")? {
        node.set("dtype", dtype.name());
    }
    keeping(node, &["k"])
}

fn gather(node: &mut Node<'_>) -> Lowered {
    node.set("wrap_indices", true);
    node.set("check_empty", true);
    keeping(node, &["axis"])
}

fn resize(node: &mut Node<'_>) -> Lowered {
    if node.opset() == 10 {
        return resize_by_scales(node);
    }
    node.keep(&["mode", "coordinate_transformation_mode", "nearest_mode", "keep_aspect_ratio_policy", "axes"])?;
    keeping(node, &["cubic_coeff_a", "extrapolation_value", "exclude_outside", "antialias"])
}

/// `Upsample`, and the first `Resize`, which have no region before their scales.
fn resize_by_scales(node: &mut Node<'_>) -> Lowered {
    if node.input_count() > 1 {
        node.inputs_mut().insert(1, Default::default());
    }
    node.set("coordinate_transformation_mode", "asymmetric");
    node.set("nearest_mode", "ceil_if_shrinking");
    renamed(node, "Resize", &["mode", "scales"])
}

fn roi_align(node: &mut Node<'_>) -> Lowered {
    let aligned = match node.text("coordinate_transformation_mode")? {
        None => node.opset() >= 16,
        Some("half_pixel") => true,
        Some("output_half_pixel") => false,
        Some(_) => return Err(node.refuse_value("coordinate_transformation_mode")),
    };
    node.set("aligned", aligned);
    node.keep_as("output_height", "pooled_h")?;
    node.keep_as("output_width", "pooled_w")?;
    node.keep(&["mode", "sampling_ratio", "spatial_scale"]).map(|()| "RoIAlign")
}

fn recurrent(node: &mut Node<'_>, own_attributes: &[&str]) -> Lowered {
    node.keep(&["hidden_size", "direction", "layout", "clip", "activations", "activation_alpha", "activation_beta"])?;
    keeping(node, own_attributes)
}
