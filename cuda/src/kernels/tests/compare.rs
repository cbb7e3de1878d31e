//! Running one case both ways.

use std::collections::BTreeSet;
use std::sync::Arc;

use ringmail_devices::queue::Queue;
use ringmail_devices::{DType, ErrorKind, Failure, Tensor, TensorInternals, Value, ValueInternals};

use super::REGISTRY;
use super::host::HostQueue;
use ringmail_ops::builtin::tests::case::{Case, Outputs};
use ringmail_ops::cpu::elementwise::cast::converted;
use ringmail_ops::{Op, OpError, OpResult, PlannedOutput, Schema, SchemaInternals, exec, mix_seed};

/// Does what a GPU's actor does with an op.
fn launch(case: &Case, queue: &mut HostQueue) -> OpResult<Outputs> {
    let (op, schema) = case.create_in(&REGISTRY)?;
    launch_op(op, &schema, case, queue)
}

/// As [`launch`], for an op that need not be the one that the case names.
pub(super) fn launch_op(op: Arc<dyn Op>, schema: &Schema, case: &Case, queue: &mut HostQueue) -> OpResult<Outputs> {
    // The op gets blanks, so that it cannot read on the host what is on the device.
    let mut inputs = Vec::new();
    for (index, input) in case.inputs.iter().enumerate() {
        let on_host = schema.is_host_input(index);
        inputs.push(if on_host {
            input.clone()
        } else {
            Tensor::zeros(input.dtype(), input.shape())?.with_layout(input.layout())
        });
        if !on_host {
            queue.buffers.place(&inputs[index], input.as_bytes().unwrap_or_default());
        }
    }
    let values = Vec::from_iter(inputs.iter().cloned().map(Value::from));
    let (mut outputs, mut computed) = (Outputs::new(), Vec::new());
    for (index, planned) in exec::infer(&*op, &values, case.outputs)?.into_iter().enumerate() {
        outputs.push(match planned {
            None => None,
            Some(PlannedOutput::Host(tensor)) => Some(tensor),
            Some(PlannedOutput::View(input, shape)) => Some(case.inputs[input].reshape(shape)?),
            Some(PlannedOutput::Computed(dtype, shape, layout)) => {
                let output = Tensor::zeros(dtype, shape)?.with_layout(layout);
                queue.buffers.place(&output, &[]);
                computed.push(index);
                Some(output)
            }
        });
    }
    if !computed.is_empty() {
        let blanks = Vec::from_iter(outputs.iter().map(|output| output.clone().map_or(Value::UNSET, Value::from)));
        let locate = Arc::new(|error| Failure::new(ErrorKind::Op, error));
        exec::launch(REGISTRY.gpu_kernels(), &*op, &values, &blanks, queue, mix_seed(0, 0), locate)?;
    }

    assert!(queue.buffers.guards_are_intact(), "{case:?} wrote out of bounds");
    for (blank, input) in inputs.iter().zip(&case.inputs) {
        if let (Some(start), Ok(bytes)) = (queue.address(blank), input.as_bytes()) {
            assert!(queue.buffers.read(start, bytes.len()) == bytes, "{case:?} changed an input");
        }
    }
    if let Some(failure) = queue.fault() {
        return Err(OpError::new(failure.message));
    }
    for index in computed {
        let output = outputs[index].as_mut().unwrap();
        let (start, len) = (queue.address(output).unwrap(), output.as_bytes()?.len());
        let bytes = Tensor::from(queue.buffers.read(start, len).to_vec());
        match output.dtype() {
            DType::Bool => {
                assert!(bytes.as_bytes()?.iter().all(|&byte| byte <= 1), "{case:?} left a bool unwritten");
                *output = converted(&bytes, DType::Bool)?.reshape(output.shape())?;
            }
            _ => output.as_mut_bytes()?.copy_from_slice(bytes.as_bytes()?),
        }
    }
    Ok(outputs)
}

/// Whether an op may round differently on a GPU, because it sums in another order or calls a function like `exp`.
fn may_round_differently(op_type: &str) -> bool {
    let parts = ["Conv", "FC", "MatMul", "AveragePool", "Loss", "Entropy", "Softmax", "Norm", "LRN", "Sigmoid", "Tanh"];
    let more = "Attention GLU Gemm Gelu Reduce Pow Exp Log Erf Sin Cos Tan Asin Acos Atan Softplus Mish Swish Elu Selu Celu LpPool Cum";
    parts.into_iter().chain(more.split(' ')).any(|part| op_type.contains(part))
}

pub(super) fn agree(got: &Tensor, expected: &Tensor, tolerance: f64) -> bool {
    if !matches!(got.dtype(), DType::F16 | DType::BF16 | DType::F32 | DType::F64) {
        return got == expected;
    }
    let [a, b] = [got, expected].map(|tensor| converted(tensor, DType::F64).unwrap().into_vec::<f64>().unwrap());
    let slack = tolerance * b.iter().filter(|b| b.is_finite()).fold(1e-2, |most: f64, b| most.max(b.abs()));
    let near = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan() || (a - b).abs() < slack;
    (got.dtype(), got.shape()) == (expected.dtype(), expected.shape()) && a.iter().zip(&b).all(near)
}

/// Whether the case can be placed on a GPU, which holds no strings and has no kernel for the types of a plain path.
pub(super) fn suits_gpu(case: &Case) -> bool {
    let outputs = case.run().unwrap_or_default();
    let dtype_of = |index: usize| case.inputs.get(index).map(Tensor::dtype);
    case.create_in(&REGISTRY).is_ok_and(|(op, schema)| schema.runs_on_gpu() && !op.traits().is_plain_for(dtype_of))
        && case.inputs.iter().chain(outputs.iter().flatten()).all(|tensor| tensor.dtype() != DType::String)
}

/// Checks that the kernels give the CPU's outputs, or fail as it does. Gives the names of those that ran.
pub(super) fn compare(case: &Case) -> BTreeSet<String> {
    let (expected, mut launched) = (case.run(), BTreeSet::new());
    let tolerance = if may_round_differently(&case.op_type) { 2e-5 } else { 0.0 };
    for (has_cudnn, is_narrow) in [(true, false), (false, true)] {
        let mut queue = HostQueue { has_cudnn, is_narrow, ..HostQueue::default() };
        let got = launch(case, &mut queue);
        let agrees = match (&got, &expected) {
            (Ok(got), Ok(expected)) => got.iter().zip(expected).all(|pair| match pair {
                (Some(got), Some(expected)) => agree(got, expected, tolerance),
                (got, expected) => got == expected,
            }),
            (got, expected) => got.is_err() && expected.is_err(),
        };
        assert!(agrees, "{case:?}\ngave     {got:?}\nexpected {expected:?}");
        launched.append(&mut queue.launched);
    }
    launched
}

/// Compares a case that must succeed.
pub(super) fn compare_sound(case: &Case) -> BTreeSet<String> {
    case.run().unwrap_or_else(|error| panic!("{case:?}\nfailed: {error}"));
    compare(case)
}

/// Why the case fails on a GPU.
pub(super) fn message(case: &Case) -> String {
    launch(case, &mut HostQueue::default()).expect_err("a failure").to_string()
}
