//! Follows types and shapes through a net by its ops' shape rules.
//!
//! A tensor whose elements are unknown is stood in for by one with no memory. Only pure ops, which are all built in,
//! are ever run, and only on tiny tensors: that is how nets compute shapes.

use ringmail_devices::{
    DType, Device, DeviceMemory, ErrorKind, Failure, Tensor, TensorInternals, Value, ValueInternals,
};
use ringmail_ops::exec::{self, contain_panic};
use ringmail_ops::{PlannedOutput, SchemaInternals, SerialHost};

use crate::ir::{Action, Ir, Node};
use crate::{Dimension, TensorType};

/// The most bytes of a tensor that may be computed.
const TINY: usize = 1024;

struct NoMemory;

impl DeviceMemory for NoMemory {
    fn device(&self) -> Device {
        Device::gpu(0)
    }

    fn read(&self, _: DType, _: &[usize]) -> Result<Tensor, Failure> {
        Err(Failure::new(ErrorKind::BadInput, "only the tensor's shape is known"))
    }
}

fn stand_in(dtype: DType, shape: &[usize]) -> Value {
    Tensor::on_device(dtype, shape, |_| Box::new(NoMemory)).map_or(Value::UNSET, Value::from)
}

/// An input as it is declared, with 1 for each free dimension.
pub(super) fn declared(declared: &TensorType) -> Option<Value> {
    let size = |dimension: &Dimension| if let Dimension::Fixed(size) = dimension { *size } else { 1 };
    Some(stand_in(declared.dtype?, &declared.shape.as_ref()?.iter().map(size).collect::<Vec<_>>()))
}

/// What a node's shape rule said.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Finding {
    /// It computes its outputs, with this much arithmetic.
    Computes(u64),
    /// Its outputs need no kernel.
    OnlyViews,
    /// It cannot take these inputs on a GPU.
    Refused,
    /// There is no rule, or too little is known of the inputs.
    #[default]
    Unknown,
}

fn has_elements(value: &Value) -> bool {
    value.as_tensor().is_some_and(|tensor| tensor.device().is_cpu())
}

fn is_tiny(value: &Value) -> bool {
    value.as_tensor().is_some_and(|tensor| tensor.byte_len() <= TINY)
}

/// Fills in the `values` that the nodes write, one for each version. Those that stay unknown are unset.
pub(super) fn follow(ir: &Ir, values: &mut [Value]) -> Vec<Finding> {
    let host = SerialHost::default();
    ir.nodes.iter().map(|node| follow_node(ir, node, values, &host)).collect()
}

fn follow_node(ir: &Ir, node: &Node, values: &mut [Value], host: &SerialHost) -> Finding {
    let (Action::Op(op), Some(schema)) = (&node.action, &node.schema) else { return Finding::Unknown };
    let inputs: Vec<Value> = node.inputs.iter().map(|&input| values[input as usize].clone()).collect();
    let is_given = |index: &usize| !ir.versions[node.inputs[*index] as usize].name.is_empty();
    let given = || (0..inputs.len()).filter(is_given).map(|index| (index, &inputs[index]));

    let Ok((planned, flops)) = contain_panic(|| exec::estimate(op.as_ref(), &inputs, node.outputs.len())) else {
        let is_known = |(index, value): (usize, &Value)| {
            if schema.is_host_input(index) { has_elements(value) } else { value.is_set() }
        };
        return if schema.runs_on_gpu() && given().all(is_known) { Finding::Refused } else { Finding::Unknown };
    };
    let output = |planned: &Option<PlannedOutput>| match planned {
        None => Tensor::empty(DType::F32).into(),
        Some(PlannedOutput::Host(tensor)) => tensor.clone().into(),
        Some(PlannedOutput::Computed(dtype, shape)) => stand_in(*dtype, shape),
        Some(PlannedOutput::View(input, shape)) => {
            let viewed = inputs.get(*input).and_then(Value::as_tensor);
            viewed.and_then(|tensor| tensor.reshape(shape).ok()).map_or(Value::UNSET, Value::from)
        }
    };
    let mut outputs: Vec<Value> = planned.iter().map(output).collect();
    if schema.is_pure()
        && outputs.iter().all(is_tiny)
        && given().all(|(_, value)| has_elements(value) && is_tiny(value))
    {
        outputs =
            contain_panic(|| exec::call(op.as_ref(), node.origin, &inputs, outputs.len(), host)).unwrap_or(outputs);
    }
    node.outputs.iter().zip(outputs).for_each(|(&version, value)| values[version as usize] = value);

    let computed = || planned.iter().flatten().filter(|output| matches!(output, PlannedOutput::Computed(..)));
    if computed().any(|output| matches!(output, PlannedOutput::Computed(DType::String, _))) {
        Finding::Refused
    } else if computed().next().is_none() && planned.iter().any(Option::is_some) {
        Finding::OnlyViews
    } else {
        Finding::Computes(flops)
    }
}
