//! Queues an op's kernels. Its outputs get their shapes and memory now, and their elements later.

use std::sync::Arc;

use ringmail_devices::queue::Queue;
use ringmail_devices::{
    Accelerator, DType, Device, ErrorKind, Failure, Kernel, Layout, Origin, Stream, Tensor, TensorInternals, Value,
    ValueInternals,
};
use ringmail_ops::builtin::fused::{Fusion, Source};
use ringmail_ops::exec::{self, contain_panic};
use ringmail_ops::traits::Kind;
use ringmail_ops::{OpError, OpErrorInternals, OpResult, PlannedOutput, Schema, SchemaInternals, mix_seed};
use smallvec::SmallVec;

use super::pages::in_pages;
use super::queued_step::{Part, QueuedStep};

/// Only tensors of numbers have device memory. Anything else is handed to a GPU's ops as it is.
pub(super) fn movable(value: &Value) -> Option<&Tensor> {
    value.as_tensor().filter(|tensor| !tensor.is_empty() && tensor.dtype() != DType::String)
}

/// One stream of a GPU.
pub(super) struct GpuStream<'a> {
    pub gpu: &'a mut dyn Accelerator,
    pub device: Device,
    pub stream: Stream,
    /// Whether its work is being recorded.
    pub is_capturing: bool,
}

pub(super) type Planned = Vec<Option<PlannedOutput>>;

impl<'a> GpuStream<'a> {
    pub fn new(gpu: &'a mut dyn Accelerator, device: Device, stream: Stream) -> GpuStream<'a> {
        GpuStream { gpu, device, stream, is_capturing: false }
    }

    pub fn hold(&mut self, values: Vec<Value>) {
        self.gpu.hold(self.stream, values);
    }

    /// Queues a step that is an op, and gives its outputs. The caller must hold those and the inputs.
    pub fn queue_op(&mut self, at: &Arc<QueuedStep>, inputs: &[Value]) -> Result<Vec<Value>, Failure> {
        let details = &at.run.program().details[at.step as usize];
        let own_inputs = details.fusion.as_ref().map_or(inputs, |fusion| &inputs[..fusion.input_count]);
        match (self.plan_outputs(at, details.schema.as_deref(), own_inputs), &details.fusion) {
            (Ok(planned), _) => match at.run.page_budget() {
                Some(budget) => self.queue_kernel_on_pages(at, budget, own_inputs, planned),
                None => self.queue_kernel(at, own_inputs, planned, &[]),
            },
            (Err(error), Some(fusion)) if error.kind() == ErrorKind::Op => self.queue_expansion(at, fusion, inputs),
            (Err(error), _) => Err(at.explain(error)),
        }
    }

    /// Queues a copy of a tensor from elsewhere. The caller must hold both.
    pub fn queue_copy_in(&mut self, origin: Arc<dyn Origin>, tensor: &Tensor) -> Result<Tensor, Failure> {
        let locate = |failure| origin.locate(failure);
        let target = self.gpu.alloc(self.stream, tensor.dtype(), tensor.shape()).map_err(locate)?;
        self.gpu.copy_in(self.stream, origin.clone(), tensor, &target).map_err(locate)?;
        Ok(target)
    }

    fn queue_expansion(&mut self, at: &QueuedStep, fusion: &Fusion, inputs: &[Value]) -> Result<Vec<Value>, Failure> {
        let mut results: Vec<Value> = Vec::with_capacity(fusion.members.len());
        for (member, number) in fusion.members.iter().zip(0..) {
            let (at, schema) = (&QueuedStep::new(&at.run, at.step, Part::Member(number)), member.schema.as_deref());
            let mut own = Vec::with_capacity(member.inputs.len());
            let outputs = member.inputs.iter().enumerate().try_for_each(|(index, source)| {
                let value = match *source {
                    Source::Input(input) => inputs[input].clone(),
                    Source::Member(member) => results[member].clone(),
                };
                let on_host = schema.is_some_and(|schema| schema.is_host_input(index));
                own.push(if on_host { value } else { self.in_standard_form(at, value)? });
                Ok(())
            });
            let planned = outputs.and_then(|()| self.plan_outputs(at, schema, &own).map_err(|error| at.explain(error)));
            let outputs = planned.and_then(|planned| self.queue_kernel(at, &own, planned, &[]));
            self.hold([&own[..], outputs.as_deref().unwrap_or_default()].concat());
            results.extend(outputs?);
        }
        Ok(fusion.outputs.iter().map(|&member| results[member].clone()).collect())
    }

    /// The value on this GPU, with its elements in the usual order.
    fn in_standard_form(&mut self, at: &Arc<QueuedStep>, value: Value) -> Result<Value, Failure> {
        let Some(tensor) = movable(&value) else { return Ok(value) };
        let converted = if tensor.device().is_cpu() {
            self.queue_copy_in(at.clone(), tensor)?.into()
        } else if in_pages(&value).is_some() {
            self.queue_from_pages(at, tensor)?
        } else if tensor.layout() == Layout::ChannelsLast {
            let (at, inputs) = (&QueuedStep::new(&at.run, at.step, Part::Conversion), std::slice::from_ref(&value));
            let planned = self.plan_outputs(at, None, inputs).map_err(|error| at.explain(error))?;
            self.queue_kernel(at, inputs, planned, &[])?.swap_remove(0)
        } else {
            return Ok(value);
        };
        self.hold(vec![value]);
        Ok(converted)
    }

    fn plan_outputs(&self, at: &QueuedStep, schema: Option<&Schema>, inputs: &[Value]) -> OpResult<Planned> {
        let (op, count) = at.op_and_outputs();
        for (index, tensor) in inputs.iter().enumerate().filter_map(|(index, value)| Some((index, movable(value)?))) {
            let expected =
                if schema.is_some_and(|schema| schema.is_host_input(index)) { Device::CPU } else { self.device };
            if tensor.device() != expected && op.traits().kind != Kind::Sizes {
                return Err(OpError::input(index, format!("is on {}, expected it on {expected}", tensor.device())));
            }
        }
        let planned = exec::infer(op, inputs, count)?;
        let is_misplaced = |(index, output): (usize, &Option<PlannedOutput>)| {
            let on_host = schema.is_some_and(|schema| schema.is_host_output(index));
            output.as_ref().is_some_and(|output| matches!(output, PlannedOutput::Host(_)) != on_host)
        };
        match planned.iter().enumerate().position(is_misplaced) {
            Some(index) => Err(OpError::new(format!(
                "its shape rule and its schema disagree on whether output {index} is on the host"
            ))),
            None => Ok(planned),
        }
    }

    /// `ready` has any outputs that need no memory of their own, with their indexes.
    pub fn queue_kernel(
        &mut self,
        at: &Arc<QueuedStep>,
        inputs: &[Value],
        planned: Planned,
        ready: &[(usize, Tensor)],
    ) -> Result<Vec<Value>, Failure> {
        let (mut outputs, mut computed) = (Vec::with_capacity(planned.len()), SmallVec::<[Option<Tensor>; 2]>::new());
        let mut together = match &planned[..] {
            [first @ Some(PlannedOutput::Computed(dtype, shape, _)), rest @ ..]
                if !rest.is_empty()
                    && rest.iter().all(|other| other == first)
                    && at.op_and_outputs().0.traits().writes_outputs_together =>
            {
                self.gpu
                    .alloc_together(self.stream, *dtype, shape, planned.len())
                    .map_err(|failure| at.locate(failure))?
            }
            _ => Vec::new(),
        }
        .into_iter();
        for planned in planned {
            computed.push(None);
            outputs.push(match planned {
                None => Value::UNSET,
                Some(PlannedOutput::Host(tensor)) => tensor.into(),
                Some(PlannedOutput::View(input, shape)) => match inputs[input].as_tensor() {
                    Some(tensor) => tensor.reshape(shape).map_err(|error| at.explain(error.into()))?.into(),
                    None => inputs[input].clone(),
                },
                Some(PlannedOutput::Computed(DType::String, ..)) => {
                    return Err(at.explain(OpError::new("cannot make strings on a GPU")));
                }
                Some(PlannedOutput::Computed(dtype, shape, layout)) => {
                    let ready = ready.iter().find(|(index, _)| *index == outputs.len()).map(|(_, it)| it.clone());
                    let tensor = ready
                        .or_else(|| together.next())
                        .map_or_else(|| self.gpu.alloc(self.stream, dtype, &shape), Ok);
                    let tensor = tensor.map_err(|failure| at.locate(failure))?;
                    computed[outputs.len()].insert(tensor.with_layout(layout)).clone().into()
                }
            });
        }
        let only_views = computed.iter().all(Option::is_none) && outputs.iter().any(Value::is_set);
        if only_views {
            return Ok(outputs);
        }
        let (run, mut outcome) = (&at.run, Ok(()));
        let native = &mut |queue: &mut dyn Queue| {
            let (kernels, op) = (run.services().config().registry.gpu_kernels(), at.op_and_outputs().0);
            let seed = mix_seed(run.seed(), run.step(at.step).origin.into());
            outcome = contain_panic(|| exec::launch(kernels, op, inputs, &outputs, queue, seed, at.explainer()));
            outcome.is_ok()
        };
        let is_users = run.program().details[at.step as usize].schema.as_ref().is_some_and(|it| !it.is_built_in());
        let may_be_put_off = is_users && !run.has_steps_watched();
        let kernel = Kernel { inputs, outputs: &computed, may_be_put_off, native };
        self.gpu.launch(self.stream, at.clone(), kernel).map_err(|failure| at.locate(failure))?;
        outcome.map_err(|error| at.explain(error))?;
        Ok(outputs)
    }
}
