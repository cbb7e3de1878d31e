//! The cases that are written out, and damaged versions of them.

use std::collections::BTreeSet;

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;
use ringmail_devices::DType;

use super::compare::{compare, compare_sound, message, suits_gpu};
use super::host::has_compiler;
use super::properties::noise;
use super::{REGISTRY, SOURCES, entries};
use ringmail_ops::builtin::tests::case::{Case, tensor};
use ringmail_ops::builtin::tests::tables::{ERRORS, VALUES, damaged, rows};
use ringmail_ops::builtin::tests::{extremes, flat_rows, long_sums};
use ringmail_ops::{SchemaInternals, exec};

fn cases() -> impl Iterator<Item = Case> {
    let mut rng = Pcg64Mcg::seed_from_u64(1);
    let layers = rows(include_str!("layers.txt")).map(move |(line, mut case, _)| {
        for (input, text) in case.inputs.iter_mut().zip(line.split('|').nth(1).unwrap().split(';')) {
            if input.dtype() == DType::F32 && text.trim().ends_with(']') {
                *input = noise(input.shape(), &mut rng);
            }
        }
        case
    });
    rows(VALUES).map(|(_, case, _)| case).filter(suits_gpu).chain(layers)
}

#[test]
fn every_op_that_a_gpu_takes_has_a_case() {
    let covered: BTreeSet<_> = cases().map(|case| case.op_type).collect();
    // The first two have the device's own kernel, and no GPU holds strings.
    let exempt = ["Sleep", "Spin", "GivenTensorStringFill"];
    for (name, _) in REGISTRY.iter().filter(|(name, schema)| schema.runs_on_gpu() && !exempt.contains(name)) {
        assert!(covered.contains(name), "{name}");
    }
}

#[test]
fn the_cases_run_every_kernel_and_give_the_cpu_answers() {
    if has_compiler() {
        let mut launched: BTreeSet<_> = cases().flat_map(|case| compare_sound(&case)).collect();
        launched.extend(super::layers::compare_all());
        // Only a device has pages, so `tests/cuda/pages.rs` runs these.
        launched.extend(entries(crate::kernels::pages::SOURCE).map(String::from));
        assert_eq!(launched, SOURCES.into_iter().flat_map(entries).map(String::from).collect());
    }
}

fn compare_all(cases: impl IntoIterator<Item = Case>) {
    if has_compiler() {
        cases.into_iter().filter(suits_gpu).for_each(|case| _ = compare_sound(&case));
    }
}

#[test]
fn extreme_values_give_the_cpu_answers() {
    compare_all(extremes::cases().map(|(case, _)| case));
}

#[test]
fn flat_rows_give_the_cpu_answers() {
    compare_all(flat_rows::cases().into_iter().map(|(case, _)| case));
}

#[test]
fn long_sums_give_the_cpu_answers() {
    // Products are cuBLAS's work, for which plain loops stand in.
    let is_ours = |case: &Case| !["FC", "FCGradient", "MatMul", "Conv"].contains(&case.op_type.as_str());
    compare_all(long_sums::cases().into_iter().map(|(case, _)| case).filter(is_ours));
}

#[test]
fn bad_input_gets_the_cpu_message_without_a_position() {
    if !has_compiler() {
        return;
    }
    for (line, case, expected) in rows(ERRORS).filter(|(_, case, _)| suits_gpu(case)) {
        let expected = expected.replace(" at position 0", "").replace(" at position 1", "");
        assert_eq!(message(&case), expected, "{line}");
    }
    for (op, inputs, expected) in [
        ("SparseLengthsSum", "f32[3,2]; i32[2] 0 3; i32[1] 2", "input 1 holds 3, expected at least 0 and below 3"),
        ("SparseLengthsSum", "f32[3,2]; i32[2]; i64[2] -1 2", "input 2 holds -1, expected at least 0 and below 3"),
        ("SparseLengthsSum", "f32[3,2]; i32[2]; i32[3] 2 2 2", "input 2 adds up to 6, expected 2 indices"),
        ("Gather", "f32[2,0]; i64[1] 1e18", "input 1 holds 1000000000000000000, expected at least -2 and below 2"),
        ("LabelCrossEntropy", "f32[1,2]; i32[1] -1", "input 1 holds -1, expected at least 0 and below 2"),
        (
            "SoftmaxWithLossGradient",
            "f32[1,2]; i32[1] 7; f32[1,2]; f32[]",
            "input 1 holds 7, expected at least 0 and below 2",
        ),
    ] {
        assert_eq!(message(&Case::new(op, inputs.split(';').map(tensor), 1)), expected);
    }
}

/// Whether an operand that is not finite leaves the answer open.
fn has_wild_operand(case: &Case) -> bool {
    let is_wild = |at: usize| case.inputs[at].as_slice::<f32>().is_ok_and(|all| all.iter().any(|it| !it.is_finite()));
    match &*case.op_type {
        // An infinite weight over padding gives NaN or nothing, depending on the method of convolution.
        "Conv" => is_wild(1),
        // A block that is rounded to 8 bits then has an infinite scale, which gives NaN or an infinity.
        "MatMulNBits" => is_wild(0),
        _ => false,
    }
}

#[test]
fn damaged_cases_end_as_on_the_cpu() {
    if !has_compiler() {
        return;
    }
    let (mut rng, mut differing) = (Pcg64Mcg::seed_from_u64(2), BTreeSet::new());
    for sound in cases().filter(|case| case.inputs.iter().all(|input| input.len() < 200)) {
        for case in (0..100).map(|_| damaged(&sound, &mut rng)).filter(|case| !has_wild_operand(case)) {
            let outcome = exec::contain_panic(|| Ok(suits_gpu(&case).then(|| compare(&case))));
            differing.extend(outcome.err().map(|_| case.op_type));
        }
    }
    assert!(differing.is_empty(), "{differing:?}");
}
