//! The plain sequential interpreter. It defines what a net means, so it shares nothing with the planner but the ops.

use std::collections::HashMap;

use ringmail_devices::{DType, Failure, TensorLimit, Value, ValueInternals};
use ringmail_ops::builtin::converted;
use ringmail_ops::exec::{self, Later, Started};
use ringmail_ops::{OpError, OpErrorInternals, OpResult, Registry, SerialHost, mix_seed};

use crate::plan::versions::create_op;
use crate::stack::with_room;
use crate::{Loop, LoopState, Name, Net, OpDef, OpKind};

/// Blobs by name.
pub type Blobs = HashMap<String, Value>;

/// Which branch an `If` takes, given its first input: 0 for true.
pub fn branch_taken(condition: &Value) -> OpResult<usize> {
    match condition.as_tensor().filter(|tensor| tensor.dtype() == DType::Bool).map(|tensor| tensor.as_slice::<bool>()) {
        Some(Ok(&[holds])) => Ok(usize::from(!holds)),
        _ => Err(OpError::input(0, format!("is {condition:?}, expected one bool"))),
    }
}

/// The seed of a branch's run, from that of the outer run and the `If`'s index.
pub fn branch_seed(run_seed: u64, op: u32) -> u64 {
    turn_seed(run_seed, op, 0)
}

/// The seed of one turn of a `Loop`, from that of the outer run and the `Loop`'s index.
pub fn turn_seed(run_seed: u64, op: u32, turn: u64) -> u64 {
    mix_seed(mix_seed(run_seed, op.into()), turn)
}

fn read(def: &OpDef, position: usize, blobs: &Blobs) -> OpResult<Value> {
    let value = |name: &Name| blobs.get(name.as_str()).cloned().or(name.is_empty().then_some(Value::UNSET));
    def.inputs.get(position).and_then(value).ok_or_else(|| OpError::input(position, "has no value"))
}

fn read_all(def: &OpDef, blobs: &Blobs) -> OpResult<Vec<Value>> {
    (0..def.inputs.len()).map(|position| read(def, position, blobs)).collect()
}

/// Runs nets op by op on the calling thread.
pub struct Interpreter<'a> {
    /// The op types.
    pub registry: &'a Registry,
    /// Waits for an op that finishes later.
    pub wait: &'a dyn Fn(Later) -> OpResult<Vec<Value>>,
    /// Gives the outputs of an op that must not be run again.
    pub known: &'a Known<'a>,
}

/// It is given the seed of a run, a branch or a turn, the index of an op in that, and the op's inputs.
pub type Known<'a> = dyn Fn(u64, u32, &[Value]) -> Option<OpResult<Vec<Value>>> + 'a;

impl<'a> Interpreter<'a> {
    /// One that runs every op.
    pub fn new(registry: &'a Registry, wait: &'a dyn Fn(Later) -> OpResult<Vec<Value>>) -> Interpreter<'a> {
        Interpreter { registry, wait, known: &|_, _, _| None }
    }

    /// Runs `net` over `blobs`, which it changes as it goes.
    pub fn run(&self, net: &Net, blobs: &mut Blobs, run_seed: u64) -> Result<(), Failure> {
        let mut widened = Vec::new();
        for name in &net.half_weights {
            let Some(half) = blobs.get(name).and_then(Value::as_tensor).cloned() else { continue };
            let wide = converted(&half, DType::F32)
                .map_err(|error| Failure::new(error.kind(), format!("cannot widen `{name}`: {error}")))?;
            blobs.insert(name.clone(), wide.clone().into());
            widened.push((name, half, wide));
        }
        let outcome = self.run_ops(net, blobs, run_seed);
        // Those that no op has replaced stay as they are stored.
        for (name, half, wide) in widened {
            if blobs.get(name).and_then(Value::as_tensor).is_some_and(|now| now.as_ptr() == wide.as_ptr()) {
                blobs.insert(name.clone(), half.into());
            }
        }
        outcome
    }

    fn run_ops(&self, net: &Net, blobs: &mut Blobs, run_seed: u64) -> Result<(), Failure> {
        let host = SerialHost::new(ringmail_devices::BufferPool::new(0), run_seed, std::time::Duration::ZERO);
        for (index, def) in net.ops.iter().enumerate() {
            let locate = |failure: Failure| failure.within(def.label(index)).at_op(index);
            let taken = exec::contain_panic(|| self.run_op(def, index as u32, blobs, &host, run_seed))
                .map_err(|error| locate(Failure::new(error.kind(), error.describe(&def.inputs))))?;
            if let Some(branch) = taken {
                with_room(|| self.run(branch, blobs, branch_seed(run_seed, index as u32))).map_err(locate)?;
            } else if let OpKind::Loop(of) = &def.kind {
                let seed = |turn| turn_seed(run_seed, index as u32, turn);
                with_room(|| self.run_loop(def, of, blobs, seed)).map_err(locate)?;
            }
        }
        Ok(())
    }

    fn run_loop(&self, def: &OpDef, of: &Loop, blobs: &mut Blobs, seed: impl Fn(u64) -> u64) -> Result<(), Failure> {
        let failed = |error: OpError| Failure::new(error.kind(), error.describe(&def.inputs));
        let mut turns =
            read_all(def, blobs).and_then(|inputs| LoopState::new(of, &inputs, TensorLimit::NONE)).map_err(failed)?;
        let mut inner = blobs.clone();
        while let Some(inputs) = turns.begin(of).map_err(failed)? {
            inner.extend(of.body.external_inputs.iter().cloned().zip(inputs));
            self.run(&of.body, &mut inner, seed(turns.done()))?;
            let outputs = of.body.external_outputs.iter().map(|name| inner.get(name).cloned().unwrap_or(Value::UNSET));
            turns.end(of, outputs.collect()).map_err(failed)?;
        }
        blobs.extend(def.outputs.iter().map(Name::to_string).zip(turns.finish(of).map_err(failed)?));
        Ok(())
    }

    /// Runs one op. An `If` gives the branch to run instead, and a `Loop` is left to the caller.
    fn run_op<'n>(
        &self,
        def: &'n OpDef,
        index: u32,
        blobs: &mut Blobs,
        host: &SerialHost,
        run_seed: u64,
    ) -> OpResult<Option<&'n Net>> {
        if let OpKind::If(branches) = &def.kind {
            return Ok(Some(&branches[branch_taken(&read(def, 0, blobs)?)?]));
        }
        let Some((op, _)) = create_op(def, self.registry)? else { return Ok(None) };
        let inputs = read_all(def, blobs)?;
        let run = || match exec::start(op.as_ref(), index, &inputs, def.outputs.len(), host)? {
            Started::Done(outputs) => Ok(outputs),
            Started::Later(later) => (self.wait)(later),
        };
        let outputs = (self.known)(run_seed, index, &inputs).unwrap_or_else(run)?;
        for (position, (name, value)) in def.outputs.iter().zip(outputs).enumerate() {
            if op.writes_output(position) {
                blobs.insert(name.to_string(), value);
            }
        }
        Ok(None)
    }
}
