//! ONNX Runtime's fused ops. The answers follow from their definitions.

use std::collections::HashSet;

use ringmail::Tensor;

use crate::support::*;
use crate::writer::*;

/// Runs one node of the domain `com.microsoft` on these values of its inputs, and compares its outputs' elements.
#[track_caller]
fn assert_near(line: &str, attributes: &[(&str, Message)], values: &[Tensor], expected: &[&[f32]]) {
    let (inputs, outputs) = line.split_once(' ').unwrap().1.split_once("->").unwrap();
    let mut names: Vec<_> = inputs.split_whitespace().filter(|&name| name != "_").collect();
    let mut seen = HashSet::new();
    names.retain(|&name| seen.insert(name));
    let (inputs, outputs) = (names.join(" "), outputs.replace('_', ""));
    let fused = node(&format!("com.microsoft.{line}"));
    let fused = attributes.iter().fold(fused, |node, (name, value)| node.set(name, value.clone()));
    let given: Vec<_> = inputs.split_whitespace().zip(values.iter().cloned()).collect();
    let outputs = run(&model(graph(&inputs, [fused], &outputs)), &given);
    assert_eq!(outputs.len(), expected.len());
    for (got, expected) in outputs.iter().zip(expected) {
        let integers = |_| match got.as_slice::<u8>() {
            Ok(bytes) => bytes.iter().map(|&it| it.into()).collect(),
            Err(_) => got.as_slice::<i32>().unwrap().iter().map(|&it| it as f32).collect(),
        };
        let got = got.as_slice::<f32>().map_or_else(integers, <[f32]>::to_vec);
        let is_near = got.len() == expected.len() && got.iter().zip(*expected).all(|(a, b)| (a - b).abs() < 2e-5);
        assert!(is_near, "{line} gave {got:?}, expected {expected:?}");
    }
}

fn list(values: &[f32]) -> Tensor {
    values.to_vec().into()
}

#[test]
fn activations_add_their_bias_first() {
    assert_near("Gelu x -> y", &[], &[list(&[1.0])], &[&[0.841345]]);
    assert_near("BiasGelu x b -> y", &[], &[list(&[3.0]), list(&[-2.0])], &[&[0.841345]]);
    assert_near("FastGelu x -> y", &[], &[list(&[1.0])], &[&[0.841192]]);
    assert_near("QuickGelu x -> y", &[], &[list(&[1.0])], &[&[0.845796]]);
}

#[test]
fn norms_also_give_the_sum_that_they_normalise() {
    let values =
        [floats(&[1, 1, 2], &[1.0, 2.0]), floats(&[1, 1, 2], &[0.0, 3.0]), list(&[2.0, 2.0]), list(&[0.0, 2.0])];
    assert_near("SkipLayerNormalization x s g b -> y _ _ t", &[], &values, &[&[-2.0, 4.0], &[1.0, 5.0]]);
    assert_near("SkipSimplifiedLayerNormalization x s g b -> y", &[], &values, &[&[0.4, 2.8]]);
    assert_near("SkipLayerNormalization x s g b -> y m d", &[], &values, &[&[-2.0, 4.0], &[3.0], &[0.5]]);

    let ids = |values: [i32; 2]| Tensor::new([1, 2], values.to_vec()).unwrap();
    let (words, places) = (floats(&[2, 2], &[0.0, 1.0, 5.0, 0.0]), floats(&[3, 2], &[0.0, 1.0, 0.0, 2.0, 9.0, 9.0]));
    let values = [ids([1, 0]), words, places, list(&[1.0, 1.0]), list(&[0.0, 0.0]), ids([1, 0])];
    let expected: [&[f32]; 3] = [&[1.0, -1.0, -1.0, 1.0], &[1.0], &[5.0, 1.0, 0.0, 3.0]];
    assert_near("EmbedLayerNormalization i _ w p _ g b m -> y n t", &[], &values, &expected);
}

#[test]
fn products_are_transposed_and_scaled() {
    let row = floats(&[1, 2], &[1.0, 255.0]);
    let attributes = [("transA", int(1)), ("alpha", float(2.0))];
    assert_near("FusedMatMul a b -> y", &attributes, &[row.clone(), floats(&[1, 1], &[3.0])], &[&[6.0, 1530.0]]);
    let values = [row, Tensor::new([2, 1], vec![4i8, 2]).unwrap(), list(&[0.5]), Tensor::scalar(1i8), list(&[1.0])];
    assert_near("DynamicQuantizeMatMul a b s z c -> y", &[], &values, &[&[130.0]]);
}

#[test]
fn attention_takes_lengths_or_flags_as_its_mask() {
    // Queries and keys are zero, so each result is the mean of the values that it sees.
    let given = [floats(&[1, 3, 1], &[1.0, 3.0, 8.0]), floats(&[1, 3], &[0.0, 0.0, 1.0]), list(&[0.0; 3])];
    let heads = ("num_heads", int(1));
    for (mask, mean) in [(Tensor::from(vec![2i32]), 2.0), (Tensor::new([1, 3], vec![1i32, 0, 1]).unwrap(), 4.5)] {
        assert_near(
            "Attention x w b m -> y",
            std::slice::from_ref(&heads),
            &[&given[..], &[mask]].concat(),
            &[&[mean; 3]],
        );
    }
    assert_near("Attention x w b -> y", &[heads, ("unidirectional", int(1))], &given, &[&[1.0, 2.0, 4.0]]);
}

#[test]
fn the_quantisers_ops_give_the_bytes_of_their_float_forms() {
    let (bytes, scale, zero) = (
        |shape: &[usize], data: &[u8]| Tensor::new(shape, data.to_vec()).unwrap(),
        Tensor::scalar::<f32>,
        Tensor::scalar::<u8>,
    );
    // These stand for -1, 0, 1 and 4, and the result counts quarters from 100.
    let given = |shape: &[usize]| [bytes(shape, &[8, 10, 12, 18]), scale(0.5), zero(10), scale(0.25), zero(100)];
    let square = given(&[1, 1, 2, 2]);
    assert_near("QLinearAdd a s z a s z t u -> y", &[], &square, &[&[92.0, 100.0, 108.0, 132.0]]);
    assert_near("QLinearLeakyRelu a s z t u -> y", &[("alpha", float(0.5))], &square, &[&[98.0, 100.0, 104.0, 116.0]]);
    assert_near("QLinearSigmoid a s z t u -> y", &[], &square, &[&[101.0, 102.0, 103.0, 104.0]]);
    assert_near("QLinearGlobalAveragePool a s z t u -> y", &[("channels_last", int(0))], &square, &[&[104.0]]);
    assert_near("QLinearAveragePool a s z t u -> y", &[("kernel_shape", ints(&[2, 1]))], &square, &[&[100.0, 108.0]]);
    for (opset, expected) in [(13, [100.0, 100.0, 104.0, 104.0]), (11, [100.0, 100.0, 100.0, 104.0])] {
        assert_near("QLinearSoftmax a s z t u -> y", &[("axis", int(2)), ("opset", int(opset))], &square, &[&expected]);
    }
    // With no zero point, the result has the operands' type.
    assert_near("QLinearMul a s z a s z t -> y", &[], &square[..4], &[&[4.0, 0.0, 4.0, 64.0]]);
    let row = given(&[4]);
    let joined = [&row[3..], &row[..3]].concat();
    assert_near(
        "QLinearConcat t u a s z a s z -> y",
        &[("axis", int(0))],
        &joined,
        &[&[96.0, 100.0, 104.0, 116.0].repeat(2)],
    );
    let chosen = [&[Tensor::from(vec![true, false, true, false])], &row[..]].concat();
    assert_near("QLinearWhere c a s z a t u t u -> y", &[], &chosen, &[&[96.0, 10.0, 104.0, 18.0]]);

    let [a, s, z, t, u] = given(&[1, 4]);
    let weights = Tensor::new([2, 4], vec![1i8, 1, 1, 1, 2, 0, 0, -1]).unwrap();
    let values = [a, s, z, weights, list(&[1.0, 0.5]), vec![0i8; 2].into(), vec![2i32, 4].into(), t, u];
    let attributes = [("transB", int(1)), ("alpha", float(2.0))];
    assert_near("QGemm a s z b v w c -> y", &attributes, &values[..7], &[&[10.0, -4.0]]);
    assert_near("QGemm a s z b v w c t u -> y", &attributes, &values, &[&[140.0, 84.0]]);
}
