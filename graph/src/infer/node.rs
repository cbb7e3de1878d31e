//! The facts about one op's outputs: from its symbolic rule, from its shape rule, or from running it on small constants.

use ringmail_devices::{
    DType, Device, DeviceMemory, ErrorKind, Failure, Shape, Tensor, TensorInternals, Value, ValueInternals,
};
use ringmail_ops::exec::{self, contain_panic};
use ringmail_ops::facts::{AxisMap, Dim, Doubt, Fact, FactContext, SMALL_LEN};
use ringmail_ops::traits::Growth;
use ringmail_ops::{Op, OpErrorInternals, PlannedOutput, Schema, SchemaInternals};

use super::Inference;
use crate::ir::Node;

/// The size that a symbolic dimension is given, to learn types from an op's shape rule.
const TRIAL_SIZE: usize = 4;

pub(super) struct Outcome {
    pub outputs: Vec<Fact>,
    pub map: AxisMap,
    /// Why the op's symbolic rule has stopped short, or how the op fails.
    pub doubt: Option<Doubt>,
}

struct NoMemory;

impl DeviceMemory for NoMemory {
    fn device(&self) -> Device {
        Device::gpu(0)
    }

    fn read(&self, _: DType, _: &[usize]) -> Result<Tensor, Failure> {
        Err(Failure::new(ErrorKind::BadInput, "only the tensor's shape is known"))
    }
}

/// A tensor that has a type and a shape, but no elements.
pub(crate) fn hollow(dtype: DType, shape: &[usize]) -> Option<Value> {
    Tensor::on_device(dtype, shape, |_| Box::new(NoMemory)).ok().map(Value::from)
}

/// The small constant that a fact tells of, or else a hollow tensor, if its type and shape are known.
pub(crate) fn example_of(fact: &Fact) -> Option<Value> {
    fact.peek().map(|(tensor, _)| tensor.clone().into()).or_else(|| hollow(fact.dtype?, &fact.shape()?))
}

fn is_settled(fact: &Fact) -> bool {
    fact.dtype.is_some() && fact.len().is_some()
}

/// What to show an op's shape rule. With `is_relied_on`, the plan will go by its answer.
fn trial_inputs(schema: &Schema, inputs: &[Option<&Fact>], is_relied_on: bool) -> Option<Vec<Value>> {
    let trial = |(index, input): (usize, &Option<&Fact>)| match input {
        None => Some(Value::UNSET),
        Some(fact) if schema.is_host_input(index) && is_relied_on => fact.value().cloned().map(Value::from),
        Some(fact) if schema.is_host_input(index) => fact.peek().map(|(tensor, _)| tensor.clone().into()),
        Some(fact) => {
            let shape: Shape = fact.dims.iter().map(|dim| dim.size().unwrap_or(TRIAL_SIZE)).collect();
            hollow(fact.rank().and(fact.dtype)?, &shape)
        }
    };
    inputs.iter().enumerate().map(trial).collect()
}

impl Inference {
    pub(super) fn deduce(&self, op: &dyn Op, node: &Node, inputs: &[Option<&Fact>]) -> Outcome {
        let cx = FactContext::new(&self.symbols, inputs, node.outputs.len());
        let doubt = op.deduce(&cx).err();
        let (outputs, map) = cx.finish();
        let mut outcome = Outcome { outputs, map, doubt };
        if let Some(schema) = node.schema.as_ref().filter(|schema| schema.is_built_in() || self.trusts_users) {
            self.ask_shape_rule(op, schema, inputs, &mut outcome);
        }
        if node.is_pure() && !matches!(outcome.doubt, Some(Doubt::Fails(_))) {
            self.evaluate(op, inputs, &mut outcome.outputs);
        }
        outcome
    }

    /// Where all sizes are known, the op's own shape rule has the last word. Elsewhere it can tell types.
    fn ask_shape_rule(&self, op: &dyn Op, schema: &Schema, inputs: &[Option<&Fact>], outcome: &mut Outcome) {
        let is_exact = inputs.iter().flatten().all(|input| is_settled(input));
        if !is_exact && !matches!(outcome.doubt, Some(Doubt::NoRule)) {
            return;
        }
        let is_needed = outcome.doubt.is_some() || !outcome.outputs.iter().all(is_settled);
        let Some(values) = trial_inputs(schema, inputs, is_needed) else { return };
        let planned = match contain_panic(|| exec::infer(op, &values, outcome.outputs.len())) {
            Ok(planned) if is_needed => planned,
            // Only a GPU needs the rule, so it may refuse types that the CPU takes.
            Err(error) if is_exact && error.is_about_an_input() && !is_for_cpu(op, inputs) => {
                return outcome.doubt = Some(Doubt::Fails(error));
            }
            _ => return,
        };
        if matches!(outcome.doubt, Some(Doubt::Fails(_))) {
            outcome.doubt = Some(Doubt::Unknown);
        }
        for (fact, planned) in outcome.outputs.iter_mut().zip(planned).filter(|(fact, _)| !is_settled(fact)) {
            let (dtype, shape) = match planned {
                None => continue,
                Some(PlannedOutput::Computed(dtype, shape, _)) => (Some(dtype), shape),
                Some(PlannedOutput::View(input, shape)) => (inputs[input].and_then(|input| input.dtype), shape),
                Some(PlannedOutput::Host(tensor)) => (Some(tensor.dtype()), tensor.shape().into()),
            };
            // Even a rank may follow from a size, as that of `GatherND` does.
            *fact = if is_exact { Fact::new(dtype, shape.into_iter().map(Dim::from)) } else { Fact::open(dtype, []) };
        }
    }

    /// Runs an op that is sure to be quick, if it makes small constants of small constants.
    fn evaluate(&self, op: &dyn Op, inputs: &[Option<&Fact>], outputs: &mut [Fact]) {
        let is_small = |output: &Fact| output.len().is_some_and(|len| len <= SMALL_LEN);
        let is_quick = inputs.is_empty() || op.traits().growth != Growth::Any;
        if !is_quick || !outputs.iter().all(is_small) || outputs.iter().all(|output| output.peek().is_some()) {
            return;
        }
        let value =
            |input: &Option<&Fact>| input.map_or(Some(Value::UNSET), |fact| Some(fact.peek()?.0.clone().into()));
        let Some(values) = inputs.iter().map(value).collect::<Option<Vec<_>>>() else { return };
        let Ok(results) = contain_panic(|| exec::call(op, 0, &values, outputs.len(), &self.host)) else { return };
        let sources =
            || inputs.iter().flatten().filter_map(|input| input.peek()).flat_map(|(_, sources)| sources).cloned();
        for (output, result) in outputs.iter_mut().zip(results) {
            if let Some(tensor) = result.as_tensor() {
                *output = Fact::constant(tensor, sources().collect());
            }
        }
    }
}

fn is_for_cpu(op: &dyn Op, inputs: &[Option<&Fact>]) -> bool {
    let dtype_of = |index| inputs.get(index).copied().flatten().and_then(|input: &Fact| input.dtype);
    (0..inputs.len()).any(|index| dtype_of(index) == Some(DType::String)) || op.traits().is_plain_for(dtype_of)
}
