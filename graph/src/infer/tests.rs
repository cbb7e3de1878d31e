//! Inference through bodies, and what it refuses. Random nets and single ops are checked beside the optimiser and the ops.

use ringmail_devices::{DType, Tensor};
use ringmail_ops::{Arg, Registry};

use crate::{Dimension, Loop, Net, OpDef, OpKind, Plan, Request, Sweep, TensorType};

fn op(op_type: &str, inputs: &[&str], output: &str, args: &[(&str, Arg)]) -> OpDef {
    let (inputs, args) = (inputs.iter().map(|&name| name.into()).collect(), args.iter().cloned().collect());
    OpDef { op_type: op_type.into(), inputs, outputs: vec![output.into()], args, ..OpDef::default() }
}

fn net(ops: Vec<OpDef>) -> Net {
    Net { ops, ..Net::default() }
}

/// What planning says of a net that adds a matrix of 7 by 7 to the `y` that `ops` make of `x`, which is `[batch, 3]`.
fn refusal(mut ops: Vec<OpDef>) -> Option<String> {
    ops.push(op("Constant", &[], "seven", &[("value", Tensor::zeros(DType::F32, [7, 7]).unwrap().into())]));
    ops.push(op("Add", &["seven", "y"], "z", &[]));
    let shape = Some(vec![Dimension::Free("batch".into()), Dimension::Fixed(3)]);
    let input_types = [("x".into(), TensorType { dtype: Some(DType::F32), shape, ..TensorType::default() })].into();
    let net = Net { input_types, external_outputs: vec!["z".into()], ..net(ops) };
    let failure = Plan::new(net.into(), &Registry::builtin(), &Request::default()).err()?;
    Some(failure.message.split_once(": ")?.1.into())
}

fn misfit(shape: &str) -> Option<String> {
    Some(format!("`y` is {shape}, expected a shape that broadcasts with [7, 7]"))
}

#[test]
fn branches_give_what_they_agree_on() {
    let choice = |then, otherwise| {
        vec![OpDef {
            kind: OpKind::If(Box::new([net(vec![then]), net(vec![otherwise])])),
            ..op("If", &["go"], "y", &[])
        }]
    };
    let (same, doubled) = (op("Relu", &["x"], "y", &[]), op("Concat", &["x", "x"], "y", &[("axis", 0.into())]));
    assert_eq!(refusal(choice(same.clone(), same.clone())), misfit("[batch, 3]"));
    assert_eq!(refusal(choice(doubled.clone(), doubled.clone())), misfit("[2*batch, 3]"));
    assert_eq!(refusal(choice(same.clone(), doubled)), misfit("[?, 3]"));
    assert_eq!(refusal(choice(same.clone(), op("Unsqueeze", &["x"], "y", &[("axes", vec![2i64].into())]))), None);
    // A branch may never run.
    assert_eq!(refusal(choice(same, op("Transpose", &["x"], "y", &[("axes", vec![0i64].into())]))), None);
}

#[test]
fn a_loop_keeps_what_its_turns_do_not_change() {
    let repeated = |turn: OpDef, stacks: bool| {
        let names = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
        let external_outputs = names(&["again", "next", "next"][..2 + usize::from(stacks)]);
        let body = Net { external_inputs: names(&["turn", "again", "carried"]), external_outputs, ..net(vec![turn]) };
        let stacked = Vec::from_iter(stacks.then(|| (Sweep::default(), DType::F32, [0, 3][..].into())));
        let outputs = if stacks { vec!["last".into(), "y".into()] } else { vec!["y".into()] };
        let kind = OpKind::Loop(Box::new(Loop { body, sliced: Vec::new(), stacked }));
        vec![OpDef { kind, outputs, ..op("Loop", &["count", "", "x"], "", &[]) }]
    };
    let grow = |axis: i64| op("Concat", &["carried", "x"], "next", &[("axis", axis.into())]);
    assert_eq!(refusal(repeated(op("Relu", &["carried"], "next", &[]), false)), misfit("[batch, 3]"));
    assert_eq!(refusal(repeated(op("Relu", &["carried"], "next", &[]), true)), misfit("[?, ?, 3]"));
    assert_eq!(refusal(repeated(grow(0), false)), misfit("[?, 3]"));
    assert_eq!(refusal(repeated(grow(1), false)), None);
    assert_eq!(refusal(repeated(op("Unsqueeze", &["carried"], "next", &[("axes", vec![0i64].into())]), false)), None);
}
