//! Records a simulated GPU's work, and replays it.
//!
//! A replay takes the time and the memory that the work would have taken anyway. A recording knows older tensors only as a
//! kernel does, by their cells, so one that is replayed after its weights have gone shows as a read of freed memory.

use std::collections::HashMap;
use std::sync::Arc;

use super::SimulatedGpu;
use super::memory::{Cell, Form, Operand};
use super::pages::Listing;
use super::streams::Command;
use crate::{Accelerator, Failure, Origin, Position, Recording, Stream, Tensor, TensorInternals, Value};

enum Slot {
    /// The buffer with this number, which each replay has anew.
    Own(usize, Form),
    Older(Operand),
    /// With the words of its table.
    Paged(Box<Slot>, Listing),
}

enum Work {
    Kernel { inputs: Vec<Slot>, outputs: Vec<Option<Slot>> },
    Upload { source: Tensor, target: Slot },
}

#[derive(Default)]
pub(super) struct Capture {
    /// The buffers' numbers by the addresses of their cells. The inputs come first.
    numbers: HashMap<usize, usize>,
    /// Each buffer's cell, which keeps that address taken, and the last work that uses it.
    buffers: Vec<(Arc<Cell>, usize)>,
    work: Vec<(Position, Work)>,
}

impl Capture {
    pub fn add_buffer(&mut self, tensor: &Tensor) {
        if let Operand::Device(cell, _) = Operand::of_tensor(tensor) {
            self.numbers.insert(Arc::as_ptr(&cell).addr(), self.buffers.len());
            self.buffers.push((cell, self.work.len()));
        }
    }

    fn slot(&mut self, operand: Operand) -> Slot {
        if let Operand::Paged(paged) = operand {
            return Slot::Paged(Box::new(self.slot(paged.0)), paged.1);
        }
        let Operand::Device(cell, form) = &operand else { return Slot::Older(operand) };
        let Some(&number) = self.numbers.get(&Arc::as_ptr(cell).addr()) else { return Slot::Older(operand) };
        self.buffers[number].1 = self.work.len();
        Slot::Own(number, form.clone())
    }

    pub fn add_kernel(&mut self, position: Position, inputs: &[Value], outputs: &[Option<Tensor>]) {
        let inputs = inputs.iter().map(|input| self.slot(Operand::of(input))).collect();
        let outputs = outputs.iter().map(|output| Some(self.slot(Operand::of_tensor(output.as_ref()?)))).collect();
        self.work.push((position, Work::Kernel { inputs, outputs }));
    }

    pub fn add_upload(&mut self, position: Position, source: &Tensor, target: &Tensor) {
        let target = self.slot(Operand::of_tensor(target));
        self.work.push((position, Work::Upload { source: source.clone(), target }));
    }

    pub fn finish(mut self, outputs: &[Tensor]) -> Recorded {
        let outputs = outputs.iter().map(|output| self.slot(Operand::of_tensor(output))).collect();
        let mut spent = vec![Vec::new(); self.work.len() + 1];
        self.buffers.iter().enumerate().for_each(|(number, (_, last))| spent[*last].push(number));
        Recorded { work: self.work, spent, outputs, buffer_count: self.buffers.len() }
    }
}

pub(super) struct Recorded {
    work: Vec<(Position, Work)>,
    /// For each piece of work, the buffers that nothing after it uses.
    spent: Vec<Vec<usize>>,
    outputs: Vec<Slot>,
    buffer_count: usize,
}

impl Recording for Recorded {}

/// One replay's buffers.
struct Replay<'a> {
    gpu: &'a mut SimulatedGpu,
    stream: Stream,
    buffers: Vec<Option<Tensor>>,
}

impl Replay<'_> {
    fn tensor(&mut self, number: usize, form: &Form) -> Result<Tensor, Failure> {
        let buffer = match &mut self.buffers[number] {
            Some(buffer) => buffer,
            none => none.insert(self.gpu.alloc(self.stream, form.dtype, &form.shape)?),
        };
        Ok(buffer.reshape(&form.shape).expect("a view has the size of its buffer").with_layout(form.layout))
    }

    fn operand(&mut self, slot: &Slot) -> Result<Operand, Failure> {
        match slot {
            Slot::Own(number, form) => Ok(Operand::of_tensor(&self.tensor(*number, form)?)),
            Slot::Older(operand) => Ok(operand.clone()),
            Slot::Paged(words, listing) => Ok(Operand::Paged(Box::new((self.operand(words)?, listing.clone())))),
        }
    }

    fn queue(&mut self, origin: Arc<dyn Origin>, work: &Work) -> Result<(), Failure> {
        match work {
            Work::Kernel { inputs, outputs } => {
                let inputs = inputs.iter().map(|slot| self.operand(slot)).collect::<Result<_, _>>()?;
                let output = |slot: &Option<Slot>| slot.as_ref().map(|slot| self.operand(slot)).transpose();
                let outputs = outputs.iter().map(output).collect::<Result<_, _>>()?;
                self.gpu.queue_kernel(self.stream, origin, inputs, outputs)
            }
            Work::Upload { source, target: Slot::Own(number, form) } => {
                let target = self.tensor(*number, form)?;
                self.gpu.copy_in(self.stream, origin, source, &target)
            }
            Work::Upload { .. } => unreachable!("a copy's target is new"),
        }
    }

    fn output(&mut self, slot: &Slot) -> Result<Tensor, Failure> {
        let (source, form) = match slot {
            Slot::Own(number, form) => return self.tensor(*number, form),
            Slot::Older(source @ Operand::Device(_, form)) => (source.clone(), form),
            Slot::Older(_) | Slot::Paged(..) => unreachable!("the outputs are on the device, in one piece"),
        };
        let copy = self.gpu.alloc(self.stream, form.dtype, &form.shape)?.with_layout(form.layout);
        let target = Operand::of_tensor(&copy);
        let write = move || target.reserve().and_then(|()| target.write(source.read_copy()?));
        self.gpu.hardware.queue(self.stream, Command::Call(Box::new(write)));
        self.gpu.hold(self.stream, vec![copy.clone().into()]);
        Ok(copy)
    }

    fn release(&mut self, numbers: impl Iterator<Item = usize>) {
        let spent = numbers.filter_map(|number| self.buffers[number].take()).map(Value::from).collect();
        self.gpu.hold(self.stream, spent);
    }
}

impl Drop for Replay<'_> {
    fn drop(&mut self) {
        self.release(0..self.buffers.len());
    }
}

impl Recorded {
    pub fn kernel_count(&self) -> u64 {
        self.work.iter().filter(|(_, work)| matches!(work, Work::Kernel { .. })).count() as u64
    }

    pub fn replay(
        &self,
        gpu: &mut SimulatedGpu,
        stream: Stream,
        origin: &Arc<dyn Origin>,
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, Failure> {
        let mut replay = Replay { gpu, stream, buffers: inputs.iter().cloned().map(Some).collect() };
        replay.buffers.resize(self.buffer_count, None);
        for ((position, work), spent) in self.work.iter().zip(&self.spent) {
            let origin = origin.at(*position);
            replay.queue(origin.clone(), work).map_err(|failure| origin.locate(failure))?;
            replay.release(spent.iter().copied());
        }
        self.outputs.iter().map(|slot| replay.output(slot).map_err(|failure| origin.locate(failure))).collect()
    }
}
