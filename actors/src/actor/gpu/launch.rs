//! Queues one task on its stream, step by step or by replaying its segments.
//!
//! No handler waits. Where the GPU asks for a pause, or must first make room, the task is set aside and taken up again later.

use std::sync::Arc;
use std::time::Duration;

use ringmail_devices::{Device, ErrorKind, Failure, Fence, Origin, Stream, Tensor, TensorInternals, Value};
use ringmail_graph::program::StepAction;
use ringmail_ops::exec::contain_panic;

use super::backlog::QueuedRun;
use super::kernels::{GpuStream, movable};
use super::queued_step::{Part, QueuedStep};
use super::replay::Replays;
use super::{Sabotage, neglects};
use crate::run::Run;
use crate::run::observer::Queued;
use crate::run::sanity::Origins;
use crate::state::entry::{Entry, device_of};

/// What is next to be done for a step.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Start,
    Work,
    /// The work once more, now that there may be room for it.
    Retry,
    Stop,
}

/// A task that has had all its releases, and how far it has been queued. Its next step is due, as `frame.rs` defines it.
pub(crate) struct Launch {
    pub(super) run: Arc<Run>,
    pub(super) task: u32,
    pub(super) stream: Stream,
    pub(super) queued: Arc<QueuedRun>,
    /// The workspace versions that it has copied here since its last fence, and the copies.
    pub(super) uploads: Vec<(Arc<Entry>, Value)>,
    step: u32,
    phase: Phase,
}

impl Launch {
    /// # Safety
    /// The task has had all its releases, and this is done only once for it.
    pub(super) unsafe fn new(run: &Arc<Run>, task: u32, stream: Stream, queued: Arc<QueuedRun>) -> Launch {
        let step = run.task(task).steps.start;
        Launch { run: run.clone(), task, stream, queued, uploads: Vec::new(), step, phase: Phase::Start }
    }

    pub(super) fn origin(&self) -> Arc<dyn Origin> {
        QueuedStep::new(&self.run, self.step, Part::Whole)
    }

    /// Queues the rest of the task, or fails the run. If it must pause first, it gives the fence for that.
    pub(super) fn advance(&mut self, on: &mut GpuStream<'_>, replays: &mut Replays) -> Option<Fence> {
        let (run, end) = (self.run.clone(), self.run.task(self.task).steps.end);
        let watch = run.watch().filter(|watch| watch.sees_steps());
        while self.step < end && !(self.phase == Phase::Start && run.control().is_stopped()) {
            if let Some(segment) = run.program().segment_at(self.step).filter(|_| self.phase == Phase::Start) {
                // SAFETY: its first step is due, and the others are the task's next.
                let slots = unsafe { run.frame().segment(segment) };
                if replays.replay(on, &run, segment, slots) {
                    self.step = segment.steps.end;
                    continue;
                }
            }
            let at = QueuedStep::new(&run, self.step, Part::Whole);
            let pause = match watch {
                Some(watch) => watch.in_step(at.step, || self.queue_step(on, &at, replays)),
                None => self.queue_step(on, &at, replays),
            };
            if pause.is_some() {
                return pause;
            }
            (self.step, self.phase) = (self.step + 1, Phase::Start);
        }
        None
    }

    /// Takes the step through its phases, up to any pause.
    fn queue_step(&mut self, on: &mut GpuStream<'_>, at: &Arc<QueuedStep>, replays: &mut Replays) -> Option<Fence> {
        let watch = at.run.watch().filter(|watch| watch.sees_steps());
        if self.phase == Phase::Start {
            self.phase = Phase::Work;
            if let Some(watch) = watch {
                watch.start_step(at.step, on.stream, |work| queue_for_observers(on, at, work));
                if let pause @ Some(_) = on.gpu.take_pause() {
                    return pause;
                }
            }
        }
        if self.phase != Phase::Stop {
            if let Err(failure) = self.queue_work(on, at) {
                if failure.kind == ErrorKind::OutOfMemory && self.phase == Phase::Work {
                    replays.clear();
                    if let pause @ Some(_) = on.gpu.make_room() {
                        self.phase = Phase::Retry;
                        return pause;
                    }
                }
                at.run.control().fail(failure);
            }
            self.phase = Phase::Stop;
        }
        // After a pause here, the observers have nothing more to say.
        watch.into_iter().for_each(|watch| queue_for_observers(on, at, watch.stop_step(at.step)));
        on.gpu.take_pause()
    }

    /// Ends the step, unless it fails.
    fn queue_work(&mut self, on: &mut GpuStream<'_>, at: &Arc<QueuedStep>) -> Result<(), Failure> {
        let (run, step) = (&*at.run, at.run.step(at.step));
        // SAFETY: the step is due. The writers of its inputs have been launched, and so have filled their slots.
        let mut slots = unsafe { run.frame().step(run.program(), at.step) };
        let (input_slots, output_slots) = run.program().slots_of(step);
        let mut held = Vec::with_capacity(input_slots.len() + output_slots.len());
        held.extend(slots.inputs().cloned());
        // Shape rules and the dropping of values are users' code.
        let queued = contain_panic(|| {
            let outputs = match &step.action {
                StepAction::Op(_) => {
                    queue_check(on, at, &held, None);
                    on.queue_op(at, &held).inspect(|outputs| queue_check(on, at, &held, Some(outputs))).map(Some)
                }
                StepAction::Copy(to) if to.is_cpu() => queue_copy_out(on, at, &held[0]),
                _ => self.queue_copy_in(on, at, input_slots[0], &mut held[0]).map(|copy| Some(vec![copy])),
            };
            match outputs {
                Ok(Some(outputs)) => {
                    held.extend(outputs.iter().cloned());
                    slots.set_outputs(outputs)?;
                    slots.end();
                }
                Ok(None) => slots.end_reads(),
                Err(failure) => return Ok(Err(failure)),
            }
            Ok(Ok(()))
        });
        if !neglects(run, Sabotage::Hold) {
            on.hold(held);
        }
        queued.unwrap_or_else(|error| Err(at.explain(error)))
    }

    /// Gives `source` on this GPU. It may replace `source` with a better place to copy from.
    fn queue_copy_in(
        &mut self,
        on: &mut GpuStream<'_>,
        at: &Arc<QueuedStep>,
        slot: u32,
        source: &mut Value,
    ) -> Result<Value, Failure> {
        if let Some(joined) = source.as_tensor().map_or(Ok(None), |tensor| on.queue_join(at.clone(), tensor))? {
            return Ok(joined.into());
        }
        let entry = at.run.entry_of(slot);
        if let Some(entry) = entry {
            if let Some(resident) = entry.resident_on(on.device) {
                return Ok(resident);
            }
            // The host's copy outlives the GPU that wrote the value.
            entry.resident_on(Device::CPU).into_iter().for_each(|on_host| *source = on_host);
        }
        let is_elsewhere = |tensor: &&Tensor| tensor.device() != on.device && !neglects(&at.run, Sabotage::Copy);
        let Some(tensor) = movable(source).filter(is_elsewhere) else { return Ok(source.clone()) };
        let copy = Value::from(on.queue_copy_in(at.clone(), tensor)?);
        self.uploads.extend(entry.map(|entry| (entry.clone(), copy.clone())));
        Ok(copy)
    }
}

/// Gives the output if it needs no copy. Otherwise the copy fills the output's slot when it ends.
fn queue_copy_out(on: &mut GpuStream<'_>, at: &Arc<QueuedStep>, source: &Value) -> Result<Option<Vec<Value>>, Failure> {
    let Some(tensor) = source.as_tensor().filter(|_| !device_of(source).is_cpu()) else {
        return Ok(Some(vec![source.clone()]));
    };
    let joined = on.queue_join(at.clone(), tensor)?;
    let receiver = at.clone();
    let deliver = Box::new(move |copy: Tensor| {
        let QueuedStep { run, step, .. } = &*receiver;
        // SAFETY: the step leaves its output to this copy, which is on the stream ahead of the task's fence.
        unsafe { run.frame().put_copied(run.program(), *step, copy.into()) };
    });
    let queued = on.gpu.copy_out(on.stream, at.clone(), joined.as_ref().unwrap_or(tensor), deliver);
    joined.into_iter().for_each(|joined| on.hold(vec![joined.into()]));
    queued.map(|()| None).map_err(|failure| at.locate(failure))
}

fn queue_for_observers(on: &mut GpuStream<'_>, at: &Arc<QueuedStep>, work: Vec<Queued>) {
    for queued in work {
        match queued {
            Queued::Delay(duration) => on.gpu.delay(on.stream, duration),
            Queued::Call(work) => {
                let caller = at.clone();
                let call = move |_: &[Value]| {
                    let called = contain_panic(|| {
                        work();
                        Ok(())
                    });
                    called.map_err(|error| caller.explain(error))
                };
                on.gpu.inspect(on.stream, at.clone(), &[], Box::new(call));
            }
        }
    }
}

/// Queues the sanity checker's look at a step: before it, or with its outputs after it.
fn queue_check(on: &mut GpuStream<'_>, at: &Arc<QueuedStep>, inputs: &[Value], outputs: Option<&[Value]>) {
    if at.run.check().is_none() {
        return;
    }
    let (checked, count, is_after) = (at.clone(), inputs.len(), outputs.is_some());
    let check = move |values: &[Value]| {
        let (QueuedStep { run, step, .. }, host) = (&*checked, checked.host(Duration::ZERO));
        run.check().map_or(Ok(()), |check| match is_after {
            false => check.before(*step, values, &host),
            true => check.after(*step, &values[..count], &values[count..], &host),
        })
    };
    let mut values = [inputs, outputs.unwrap_or_default()].concat();
    // Only built-in kernels reach state that is not in one piece.
    let is_listed = |value: &&mut Value| value.as_tensor().is_some_and(|tensor| !tensor.is_in_one_piece());
    values.iter_mut().filter(is_listed).for_each(|value| *value = Value::new(()));
    if !values.is_empty() {
        on.gpu.inspect(on.stream, at.clone(), &values, Box::new(check));
    }
}
