//! Element-wise maths, comparisons, casts, reductions and quantisation.

use ringmail_devices::DType;

use super::{Lowered, Node, Rule, keeping, rule, same};
use crate::import::missing::Refusal;

pub(super) const RULES: &[Rule] = &[
    rule("Abs", 6, same),
    rule("Neg", 6, same),
    rule("Sign", 9, same),
    rule("Floor", 6, same),
    rule("Ceil", 6, same),
    rule("Round", 11, same),
    rule("Reciprocal", 6, same),
    rule("Sqrt", 6, same),
    rule("Exp", 6, same),
    rule("Expm1", 29, same),
    rule("Log", 6, same),
    rule("Log1p", 29, same),
    rule("Erf", 9, same),
    rule("Sin", 7, same),
    rule("Cos", 7, same),
    rule("Tan", 7, same),
    rule("Asin", 7, same),
    rule("Acos", 7, same),
    rule("Atan", 7, same),
    rule("Sinh", 9, same),
    rule("Cosh", 9, same),
    rule("Tanh", 6, same),
    rule("Asinh", 9, same),
    rule("Acosh", 9, same),
    rule("Atanh", 9, same),
    // Activations.
    rule("Relu", 6, same),
    rule("Sigmoid", 6, same),
    rule("Softplus", 1, same),
    rule("Softsign", 1, same),
    rule("Mish", 18, same),
    rule("HardSwish", 14, same),
    rule("HardSigmoid", 6, |node| keeping(node, &["alpha", "beta"])),
    rule("LeakyRelu", 6, |node| keeping(node, &["alpha"])),
    rule("ThresholdedRelu", 1, |node| keeping(node, &["alpha"])),
    rule("Elu", 6, |node| keeping(node, &["alpha"])),
    rule("Selu", 6, |node| keeping(node, &["alpha", "gamma"])),
    rule("Celu", 12, |node| keeping(node, &["alpha"])),
    rule("Swish", 24, |node| keeping(node, &["alpha"])),
    rule("Shrink", 9, |node| keeping(node, &["bias", "lambd"])),
    rule("SwiGLU", 28, |node| keeping(node, &["alpha"])),
    rule("GeGLU", 29, |node| keeping(node, &["approximate"])),
    rule("PRelu", 7, |_| Ok("Leak")),
    rule("Clip", 6, clip),
    // Arithmetic on several tensors.
    rule("Add", 7, same),
    rule("Sub", 7, same),
    rule("Mul", 7, same),
    rule("Div", 7, same),
    rule("Pow", 7, same),
    rule("Mod", 10, |node| keeping(node, &["fmod"])),
    rule("Min", 6, same),
    rule("Max", 6, same),
    rule("Mean", 6, same),
    rule("Sum", 6, |node| Ok(if node.input_count() == 2 { "Add" } else { "BroadcastSum" })),
    // Logic and bits.
    rule("Equal", 7, same),
    rule("Less", 7, same),
    rule("LessOrEqual", 12, same),
    rule("Greater", 7, same),
    rule("GreaterOrEqual", 12, same),
    rule("And", 7, same),
    rule("Or", 7, same),
    rule("Xor", 7, same),
    rule("Not", 1, same),
    rule("IsNaN", 9, same),
    rule("IsInf", 10, |node| keeping(node, &["detect_negative", "detect_positive"])),
    rule("Where", 9, same),
    rule("BitwiseAnd", 18, same),
    rule("BitwiseOr", 18, same),
    rule("BitwiseXor", 18, same),
    rule("BitwiseNot", 18, same),
    rule("BitShift", 11, |node| keeping(node, &["direction"])),
    // Types.
    rule("Cast", 6, cast),
    rule("CastLike", 15, cast),
    rule("BitCast", 26, bit_cast),
    // Along axes.
    rule("ReduceSum", 1, reduce),
    rule("ReduceMean", 1, reduce),
    rule("ReduceProd", 1, reduce),
    rule("ReduceMax", 1, reduce),
    rule("ReduceMin", 1, reduce),
    rule("ReduceL1", 1, reduce),
    rule("ReduceL2", 1, reduce),
    rule("ReduceSumSquare", 1, reduce),
    rule("ReduceLogSum", 1, reduce),
    rule("ReduceLogSumExp", 1, reduce),
    rule("ArgMax", 1, find_extreme),
    rule("ArgMin", 1, find_extreme),
    rule("CumSum", 11, |node| keeping(node, &["exclusive", "reverse"])),
    rule("CumProd", 26, |node| keeping(node, &["exclusive", "reverse"])),
    rule("LogCumSumExp", 29, |node| keeping(node, &["axis"])),
    rule("LpNormalization", 1, |node| keeping(node, &["axis", "p"])),
    rule("MeanVarianceNormalization", 9, |node| keeping(node, &["axes", "epsilon"])),
    rule("NegativeLogLikelihoodLoss", 12, |node| keeping(node, &["reduction", "ignore_index"])),
    rule("SoftmaxCrossEntropyLoss", 12, |node| keeping(node, &["reduction", "ignore_index"])),
    rule("Einsum", 12, |node| keeping(node, &["equation"])),
    rule("Det", 11, same),
    // Quantisation.
    rule("QuantizeLinear", 10, quantise),
    rule("DequantizeLinear", 10, dequantise),
    rule("DynamicQuantizeLinear", 11, |node| {
        node.pad_outputs(3);
        same(node)
    }),
];

fn clip(node: &mut Node<'_>) -> Lowered {
    if node.opset() < 11 { keeping(node, &["min", "max"]) } else { Ok("Clamp") }
}

fn cast(node: &mut Node<'_>) -> Lowered {
    // Both bear only on 8-bit floats, for which there is a recipe.
    node.ignore(&["saturate", "round_mode"]);
    if node.op_type() == "Cast" {
        let to = node.dtype("to")?.ok_or_else(|| node.refuse_value("to"))?;
        node.set("to", to.name());
    }
    same(node)
}

fn bit_cast(node: &mut Node<'_>) -> Lowered {
    const FLOAT32: i64 = 1;
    // Halves are held as float32, so their bits are not at hand.
    let is_exact = |to: &DType| *to != DType::F32 || node.int("to").is_ok_and(|number| number == Some(FLOAT32));
    let to = node.dtype("to")?.filter(is_exact).ok_or_else(|| node.refuse_value("to"))?;
    node.set("to", to.name());
    same(node)
}

fn reduce(node: &mut Node<'_>) -> Lowered {
    keeping(node, &["axes", "keepdims", "noop_with_empty_axes"])
}

fn find_extreme(node: &mut Node<'_>) -> Lowered {
    node.set("axis", 0);
    keeping(node, &["axis", "keepdims", "select_last_index"])
}

/// The type that an attribute names, unless it is absent or zero.
fn optional_type(node: &Node<'_>, name: &str) -> Result<Option<DType>, Refusal> {
    if node.int(name)? == Some(0) { Ok(None) } else { node.dtype(name) }
}

fn quantise(node: &mut Node<'_>) -> Lowered {
    // It bears only on 8-bit floats, for which there is a recipe.
    node.ignore(&["saturate"]);
    require_float32(node, "precision")?;
    if let Some(to) = optional_type(node, "output_dtype")? {
        node.set("to", to.name());
    }
    keeping(node, &["axis", "block_size"])
}

fn dequantise(node: &mut Node<'_>) -> Lowered {
    require_float32(node, "output_dtype")?;
    keeping(node, &["axis", "block_size"])
}

/// Refuses an attribute that names a type which is not held as float32.
pub(super) fn require_float32(node: &Node<'_>, name: &str) -> Result<(), Refusal> {
    match optional_type(node, name)? {
        None | Some(DType::F32) => Ok(()),
        Some(_) => Err(node.refuse_value(name)),
    }
}

/// Makes an attribute that names a type, if the node has it, our op's argument `dtype`.
pub(super) fn keep_type(node: &mut Node<'_>, name: &str) -> Result<(), Refusal> {
    node.dtype(name)?.into_iter().for_each(|dtype| node.set("dtype", dtype.name()));
    Ok(())
}
