//! For the test kit: compares each run with what the sequential interpreter makes of the same inputs and state.

use parking_lot::Mutex;
use ringmail_devices::{DType, ErrorKind, Failure, StandardFloats, Tensor, TensorInternals, Value, ValueInternals};
use ringmail_graph::Plan;
use ringmail_graph::interpret::{Blobs, Interpreter};
use ringmail_ops::builtin::converted;
use ringmail_ops::builtin::planned::Unpadded;
use ringmail_ops::{OpError, OpResult, Registry};

use crate::control::decision::Finished;
use crate::executor::drive::block_on;
use crate::nesting::calls::{Calls, OpKey};
use crate::state::entry::Named;

#[derive(Default)]
pub(crate) struct Audit(Mutex<Vec<String>>);

/// Says how two values differ. Rewrites may round floats differently, and Rust values can be compared only by type.
pub fn difference(got: &Value, expected: &Value, tolerance: f32) -> Option<String> {
    let (Some(got), Some(expected)) = (got.as_tensor(), expected.as_tensor()) else {
        return (got.type_name() != expected.type_name()).then(|| format!("holds {got:?}, expected {expected:?}"));
    };
    let same_bits = |a: &Tensor, b: &Tensor| a.as_bytes().is_ok_and(|bytes| Ok(bytes) == b.as_bytes());
    if (got.dtype(), got.shape()) != (expected.dtype(), expected.shape()) || got.dtype() != DType::F32 {
        let is_same = got == expected
            || (got.dtype() == expected.dtype() && got.shape() == expected.shape() && same_bits(got, expected));
        return (!is_same).then(|| format!("is {got:?}, expected {expected:?}"));
    }
    let (got, expected) = (got.as_slice::<f32>().ok()?, expected.as_slice::<f32>().ok()?);
    // A sum's rounding grows with the largest values in it.
    let scale = expected.iter().filter(|value| value.is_finite()).fold(0f32, |scale, value| scale.max(value.abs()));
    let is_close =
        |a: f32, b: f32| a == b || (a.is_nan() && b.is_nan()) || (b.is_finite() && (a - b).abs() <= tolerance * scale);
    let first = got.iter().zip(expected).position(|(&a, &b)| !is_close(a, b))?;
    Some(format!("has {} at element {first}, expected {}", got[first], expected[first]))
}

impl Audit {
    pub fn findings(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    pub fn check(&self, repeat: &Repeat<'_>, inputs: &[Value], answer: &Result<Finished, Failure>) {
        let _floats = StandardFloats::enter();
        let finding = match answer {
            Ok(finished) => repeat.compare_requests(inputs, finished),
            Err(failure) => (failure.kind == ErrorKind::Corrupted).then(|| failure.message.clone()),
        };
        self.0.lock().extend(finding);
    }
}

/// A value on the host. No copy may stay behind: it would outlive a lost device, as none would in a plain engine.
fn peek(value: &Value) -> Option<Value> {
    value.as_tensor().map_or_else(|| Some(value.clone()), |tensor| tensor.peek().ok().map(Value::from))
}

/// The interpreter computes in float32, while each 16-bit operand may be off by one part in 256.
const ROUNDED_TOLERANCE: f32 = 5e-2;

/// The value, as float32 if it is a tensor of 16-bit floats.
fn widened(value: &Value) -> Value {
    let halves = value.as_tensor().filter(|tensor| matches!(tensor.dtype(), DType::F16 | DType::BF16));
    halves.and_then(|halves| converted(halves, DType::F32).ok()).map_or_else(|| value.clone(), Value::from)
}

/// What it takes to repeat a run, apart from its inputs.
pub(crate) struct Repeat<'a> {
    pub registry: &'a Registry,
    pub plan: &'a Plan,
    pub state: &'a [Named],
    pub seed: u64,
    pub calls: &'a Calls,
}

fn peek_all(values: &[Value]) -> Option<Vec<Value>> {
    values.iter().map(peek).collect()
}

impl Repeat<'_> {
    fn difference(&self, got: &Value, expected: &Value) -> Option<String> {
        match self.plan.may_round_operands {
            true => difference(&widened(got), &widened(expected), ROUNDED_TOLERANCE),
            false => difference(got, expected, 1e-4),
        }
    }

    /// What an op that has started other runs made of their answers, if it was given the right inputs.
    fn answer_of(&self, op: OpKey, inputs: &[Value]) -> Option<OpResult<Vec<Value>>> {
        let call = self.calls.get(op)?;
        let mut given = call.inputs.iter().zip(inputs).enumerate().filter(|(_, (got, _))| got.is_set());
        let wrong = given.find_map(|(index, (got, expected))| Some((index, self.difference(got, expected)?)));
        Some(match wrong {
            Some((index, how)) => Err(OpError::input(index, format!("differed in the run: it {how}"))),
            None => Ok(peek_all(&call.outputs).unwrap_or(call.outputs)),
        })
    }

    /// Each request of an unpadded batch is compared with what it gets alone.
    fn compare_requests(&self, inputs: &[Value], Finished { outputs, state }: &Finished) -> Option<String> {
        let Some(count) = Unpadded::count_in(inputs) else { return self.compare(inputs, outputs, state) };
        let (inputs, outputs) = (Unpadded::by_request(inputs, count).ok()?, Unpadded::by_request(outputs, count).ok()?);
        inputs.iter().zip(&outputs).find_map(|(inputs, outputs)| self.compare(inputs, outputs, state))
    }

    fn compare(&self, inputs: &[Value], outputs: &[Value], written: &[Value]) -> Option<String> {
        let (plan, inputs, outputs) = (self.plan, peek_all(inputs)?, peek_all(outputs)?);
        let mut blobs: Blobs = plan.inputs.iter().map(|port| port.name.to_string()).zip(inputs).collect();
        for (name, entry) in self.state {
            // If the state has since been lost with its device, there is nothing to compare with.
            blobs.insert(name.to_string(), peek(&entry.nearest())?);
        }
        let known = &|seed, op, inputs: &[Value]| self.answer_of((seed, op), inputs);
        let interpreter = Interpreter { known, ..Interpreter::new(self.registry, &block_on) };
        if let Err(failure) = interpreter.run(&plan.program.net, &mut blobs, self.seed) {
            return Some(format!("a run succeeded, but in order it fails: {}", failure.message));
        }
        let outputs = plan.outputs.iter().zip(outputs).map(|(port, value)| ("output", &port.name, value));
        let written = plan.state_writes.iter().zip(written);
        let state = written.filter_map(|(write, value)| Some(("state", &write.port.name, peek(value)?)));
        outputs.chain(state).find_map(|(role, name, got)| {
            let how = self.difference(&got, &blobs.get(&**name).cloned().unwrap_or(Value::UNSET))?;
            Some(format!("the {role} `{name}` differs from the sequential answer: it {how}"))
        })
    }
}
