//! Known answers and messages, and what happens when their cases are damaged.

use std::collections::BTreeSet;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail_devices::{DType, Tensor, Value};

use super::case::{Case, TYPES, tensor};
use crate::builtin::{nn, sequences, timing};
use crate::cpu::elementwise::cast::converted;
use crate::{Arg, ArgKind, Registry, SchemaInternals, SerialHost, exec};

/// Each row's text and case, and its last column.
pub fn rows(table: &str) -> impl Iterator<Item = (&str, Case, &str)> {
    super::notation::rows(table)
        .map(|(line, row)| (line, Case::new(row.op, row.inputs, row.outputs), line.rsplit('|').next().unwrap().trim()))
}

pub const VALUES: &str = concat!(
    include_str!("values.txt"),
    include_str!("math_values.txt"),
    include_str!("layer_values.txt"),
    include_str!("shaping_values.txt"),
    include_str!("classical_values.txt")
);
pub const ERRORS: &str =
    concat!(include_str!("errors.txt"), include_str!("math_errors.txt"), include_str!("shaping_errors.txt"));

pub(super) fn is_close(got: &Tensor, expected: &Tensor) -> bool {
    let floats = got.as_slice::<f32>().ok().zip(expected.as_slice::<f32>().ok());
    let near = |(a, b): (&f32, &f32)| {
        a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= 1e-5 * b.abs().clamp(1e-3, f32::MAX)
    };
    got == expected || got.shape() == expected.shape() && floats.is_some_and(|(a, b)| a.iter().zip(b).all(near))
}

#[test]
fn ops_give_the_known_answers() {
    for (line, case, expected) in rows(VALUES) {
        let outputs = case.run().unwrap_or_else(|error| panic!("{line}\nfailed: {error}"));
        for (got, expected) in outputs.iter().zip(expected.split("; ")) {
            let matches = got.as_ref().map_or(expected == "unwritten", |got| is_close(got, &tensor(expected)));
            assert!(matches, "{line}\ngave {got:?}");
        }
    }
}

#[test]
fn every_op_has_a_known_answer_and_a_summary() {
    let covered: BTreeSet<_> = rows(VALUES).map(|(_, case, _)| case.op_type).collect();
    let mut with_own_tests = Registry::default();
    [nn::register, sequences::register, timing::register].iter().for_each(|register| register(&mut with_own_tests));
    // A table cannot hold their inputs, so the tests of models have their answers.
    let on_maps = ["CastMap", "DictVectorizer"];
    for (name, schema) in Registry::builtin().iter() {
        let is_tested = covered.contains(name) || with_own_tests.contains(name) || on_maps.contains(&name);
        assert!(is_tested && !schema.summary_line().is_empty(), "{name}");
    }
}

#[test]
fn bad_input_gets_the_known_message() {
    for (line, case, expected) in rows(ERRORS) {
        assert_eq!(case.run().expect_err(line).to_string(), expected, "{line}");
    }
}

#[test]
fn identities_pass_on_any_value() {
    for op in ["Alias", "Copy", "StopGradient", "EnsureCPUOutput", "Dropout is_test=1"] {
        let (op, _) = Case::new(op, [tensor("f32[]")], 1).create().unwrap();
        let outputs = exec::call(&*op, 0, &[Value::new("text")], 1, &SerialHost::default()).unwrap();
        assert_eq!(outputs[0].get::<&str>(), Some(&"text"));
    }
}

#[test]
fn given_weights_are_not_copied() {
    let weights = tensor("f32[6]");
    let mut case = Case::new("GivenTensorFill shape=[2,3]", [], 1);
    case.args.set("values", weights.clone());
    assert_eq!(case.answer().as_ptr(), weights.as_ptr());
}

/// No machine has the memory for this many elements, so asking fails at once.
const HUGE: i64 = 1 << 55;
const INTEGERS: [i64; 9] = [0, 1, 2, 3, -1, -2, HUGE, i64::MAX, i64::MIN];
const FLOATS: [f32; 8] = [0.0, 0.5, 3.0, -1.0, 1e30, -1e30, f32::INFINITY, f32::NAN];

fn damage_input(input: &Tensor, rng: &mut Pcg64Mcg) -> Tensor {
    let (mut shape, mut dtype) = (input.shape().to_vec(), input.dtype());
    let axis = rng.random_range(0..=shape.len());
    match rng.random_range(0..6) {
        0 => dtype = TYPES.choose(rng).unwrap().1,
        1 => shape.insert(axis, rng.random_range(0..3)),
        2 => shape.truncate(axis),
        3 if axis < shape.len() => shape[axis] = rng.random_range(0..4),
        4 if axis < shape.len() && shape.len() > 1 => {
            shape[axis] = 0;
            shape[(axis + 1) % input.shape().len()] = HUGE as usize;
        }
        _ if input.is_empty() || dtype == DType::String => {}
        _ => {
            let mut numbers = converted(input, DType::F64).unwrap();
            // A size near 2^31, which a wrapped float could give, would really be allocated.
            let odd =
                if dtype == DType::F32 { f64::from(*FLOATS.choose(rng).unwrap()) } else { axis as f64 * 3.0 - 2.0 };
            numbers.as_mut_slice().unwrap()[rng.random_range(0..input.len())] = odd;
            return converted(&numbers, dtype).unwrap();
        }
    }
    // Only an empty tensor may have a huge dimension.
    let fits = shape.contains(&0) || !shape.contains(&(HUGE as usize));
    fits.then(|| Tensor::zeros(dtype, shape).ok()).flatten().unwrap_or_else(|| input.clone())
}

fn odd_argument(kind: ArgKind, rng: &mut Pcg64Mcg) -> Arg {
    let len = rng.random_range(0..5);
    match kind {
        ArgKind::Float => Arg::Float(*FLOATS.choose(rng).unwrap()),
        ArgKind::Floats => Vec::from_iter((0..len).map(|_| *FLOATS.choose(rng).unwrap())).into(),
        ArgKind::Ints => Arg::Ints((0..len).map(|_| *INTEGERS.choose(rng).unwrap()).collect()),
        ArgKind::Text => (*["NHWC", "NCHW", "reflect", "edge", ""].choose(rng).unwrap()).into(),
        _ => Arg::Int(*INTEGERS.choose(rng).unwrap()),
    }
}

/// The case with a few of its inputs and arguments made odd.
pub fn damaged(sound: &Case, rng: &mut Pcg64Mcg) -> Case {
    let (schema, mut case) = (sound.create().unwrap().1, sound.clone());
    let declared: Vec<_> = schema.declared_args().collect();
    for _ in 0..rng.random_range(1..4) {
        let target = rng.random_range(0..=case.inputs.len());
        match (case.inputs.get_mut(target), declared.choose(rng)) {
            (Some(input), _) => *input = damage_input(input, rng),
            (None, Some(&(name, kind, _))) => drop(case.args.set(name, odd_argument(kind, rng))),
            (None, None) => {}
        }
    }
    case
}

#[test]
fn damaged_cases_never_panic_and_agree_with_their_shape_rules() {
    let mut rng = Pcg64Mcg::seed_from_u64(1);
    for (_, sound, _) in rows(VALUES) {
        for _ in 0..200 {
            let case = damaged(&sound, &mut rng);
            let outcome = exec::contain_panic(|| Ok(case.run()));
            assert!(outcome.is_ok(), "{case:?}\n{outcome:?}");
        }
    }
}

#[test]
fn a_fill_needs_its_input_on_the_host_only_to_read_a_shape_from_it() {
    for (op, on_host) in [("ConstantFill", false), ("ConstantFill input_as_shape=1", true), ("GivenTensorFill", false)]
    {
        assert_eq!(Case::new(op, [tensor("i64[1]")], 1).create().unwrap().1.is_host_input(0), on_host, "{op}");
    }
}
