//! A simulated GPU: real values in memory of its own, computed late, in an order that a seed chooses.
//!
//! Reading memory that is not yet written or already freed is an error, so a missing fence, copy or hold shows.

mod capture;
mod fault;
mod injector;
mod memory;
mod pages;
mod profile;
mod streams;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use capture::{Capture, Recorded};
pub use fault::Fault;
use injector::Injector;
pub use memory::MemoryUse;
use memory::{Form, Operand};
pub use profile::GpuProfile;
use smallvec::SmallVec;
use streams::{Command, Effect, Hardware, Unit, Work};

use crate::accelerator::Inspection;
use crate::{
    Accelerator, CallCounts, Clock, Cost, DType, Device, ErrorKind, Failure, Fence, GpuPage, Health, Kernel, Origin,
    Piece, Recording, Stream, Tensor, TensorErrorInternals, TensorInternals, Value,
};

/// One simulated GPU.
pub struct SimulatedGpu {
    profile: GpuProfile,
    memory: Arc<MemoryUse>,
    hardware: Arc<Hardware>,
    calls: Arc<CallCounts>,
    capture: Option<Capture>,
}

fn read_all(operands: &[Operand], reader: Device) -> Result<SmallVec<[Value; 4]>, Failure> {
    operands.iter().map(|operand| operand.read(Some(reader))).collect()
}

impl SimulatedGpu {
    /// A GPU that does its work in the events of `clock`.
    pub fn new(device: Device, profile: GpuProfile, faults: &[Fault], clock: Clock, seed: u64) -> SimulatedGpu {
        let memory = Arc::new(MemoryUse::new(device, profile.capacity_bytes()));
        let faults = Injector::new(faults.iter().filter(|fault| fault.device() == device).cloned().collect(), seed);
        let has_faults = !faults.is_empty();
        let hardware = Hardware::new(&profile, memory.clone(), faults, clock, seed);
        if has_faults {
            let hardware = Arc::downgrade(&hardware);
            memory.on_read.get_or_init(|| Box::new(move || hardware.upgrade().map_or(Ok(()), |it| it.strike_read())));
        }
        SimulatedGpu { profile, memory, hardware, calls: Arc::default(), capture: None }
    }

    /// A view of how much memory the GPU has in use.
    pub fn memory_use(&self) -> Arc<MemoryUse> {
        self.memory.clone()
    }

    fn queue_work(
        &mut self,
        stream: Stream,
        unit: Unit,
        origin: Arc<dyn Origin>,
        start: impl FnOnce(Duration) -> Result<(Duration, Effect), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        self.memory.health.check()?;
        if self.hardware.fails_launch(unit, &*origin) {
            return Err(Failure::new(ErrorKind::Op, "the launch failed (an injected fault)"));
        }
        self.hardware.queue(stream, Command::Work(Work { unit, origin, start: Box::new(start) }));
        Ok(())
    }

    /// Queued work is cold by the time it runs, so each allocation that these lists made would cost a cache miss.
    fn queue_kernel(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        inputs: SmallVec<[Operand; 2]>,
        outputs: SmallVec<[Option<Operand>; 1]>,
    ) -> Result<(), Failure> {
        let GpuProfile { gflops, memory_gb_per_s, .. } = self.profile;
        let (site, device) = (origin.clone(), self.memory.device());
        self.queue_work(stream, Unit::Compute, origin, move |now| {
            let locate = |failure| site.locate(failure);
            outputs.iter().flatten().try_for_each(Operand::reserve).map_err(locate)?;
            let (results, mut cost) = site.run_twin(&read_all(&inputs, device).map_err(locate)?, now)?;
            let mut written = SmallVec::<[(Operand, Tensor); 1]>::new();
            for (index, (output, result)) in outputs.into_iter().zip(results).enumerate() {
                let Some(output) = output else { continue };
                let result = output.accept(index, result).map_err(locate)?;
                if let Operand::Paged(_) = output {
                    // Only its new positions are written.
                    cost.bytes = cost.bytes.saturating_sub(result.byte_len() as u64);
                }
                written.push((output, result));
            }
            let effect = move || {
                // The inputs must last for as long as the kernel runs.
                inputs.iter().try_for_each(|input| input.check(device))?;
                written.into_iter().try_for_each(|(output, result)| output.write(result))
            };
            Ok((cost.duration(gflops, memory_gb_per_s), Box::new(effect)))
        })
    }
}

impl Accelerator for SimulatedGpu {
    fn description(&self) -> String {
        let GpuProfile { gflops, memory_mb, .. } = self.profile;
        format!("simulated GPU, {gflops} GFLOP/s, {memory_mb} MB")
    }

    fn health(&self) -> Health {
        self.memory.health.clone()
    }

    fn alloc(&mut self, _: Stream, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        let tensor = Tensor::on_device(dtype, shape, |bytes| self.memory.allocate(bytes));
        let tensor = tensor.map_err(|error| Failure::new(ErrorKind::OutOfMemory, error))?;
        // What cannot fit even alone is refused now, before the host is asked for as much.
        self.memory.check_fits(tensor.byte_len(), 0)?;
        self.capture.iter_mut().for_each(|capture| capture.add_buffer(&tensor));
        Ok(tensor)
    }

    fn alloc_page(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        shape: [usize; 3],
        start: Option<(&Tensor, usize)>,
    ) -> Result<GpuPage, Failure> {
        let page = self.memory.allocate_page(&shape)?;
        let (target, start) =
            (Operand::of_tensor(&page.floats), start.map(|(old, len)| (Operand::of_tensor(old), len)));
        let fill = move || {
            // A kernel that reads a position before it is written gets a wrong answer.
            let mut floats = vec![f32::NAN; shape.iter().product()];
            if let Some((Operand::Device(old, _), len)) = start {
                old.with_floats(|old| floats[..len].copy_from_slice(&old[..len]))?;
            }
            target.reserve().and_then(|()| target.write(Tensor::new(shape, floats).map_err(|it| it.into_failure())?))
        };
        self.hardware.queue(stream, Command::Call(Box::new(move || fill().map_err(|failure| origin.locate(failure)))));
        self.hold(stream, vec![page.floats.clone().into()]);
        Ok(page)
    }

    fn wait(&mut self, stream: Stream, fence: &Fence) {
        self.hardware.queue(stream, Command::Wait(fence.clone()));
    }

    fn launch(&mut self, stream: Stream, origin: Arc<dyn Origin>, kernel: Kernel<'_>) -> Result<(), Failure> {
        if let Some(capture) = &mut self.capture {
            capture.add_kernel(origin.position(), kernel.inputs, kernel.outputs);
            return Ok(());
        }
        self.calls.add_launch(1);
        let outputs = kernel.outputs.iter().map(|output| output.as_ref().map(Operand::of_tensor));
        self.queue_kernel(stream, origin, kernel.inputs.iter().map(Operand::of).collect(), outputs.collect())
    }

    fn calls(&self) -> Arc<CallCounts> {
        self.calls.clone()
    }

    fn begin_capture(&mut self, stream: Stream, inputs: &[Tensor]) -> Result<Vec<Tensor>, Failure> {
        self.capture = Some(Capture::default());
        let like = |input: &Tensor| Ok(self.alloc(stream, input.dtype(), input.shape())?.with_layout(input.layout()));
        inputs.iter().map(like).collect()
    }

    fn end_capture(&mut self, outputs: Option<&[Tensor]>) -> Option<Box<dyn Recording>> {
        Some(Box::new(self.capture.take()?.finish(outputs?)))
    }

    fn replay(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        recording: &dyn Recording,
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, Failure> {
        let recorded: &Recorded = (recording as &dyn Any).downcast_ref().expect("this GPU made it");
        self.calls.add_launch(recorded.kernel_count());
        recorded.replay(self, stream, &origin, inputs)
    }

    fn copy_in(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        source: &Tensor,
        target: &Tensor,
    ) -> Result<(), Failure> {
        if let Some(capture) = &mut self.capture {
            capture.add_upload(origin.position(), source, target);
            return Ok(());
        }
        let duration = self.profile.link_time(source.byte_len(), !source.device().is_cpu());
        let (source, target, site) = (Operand::of_tensor(source), Operand::of_tensor(target), origin.clone());
        self.queue_work(stream, Unit::CopyIn, origin, move |_| {
            target.reserve().and_then(|()| source.read(None)).map_err(|failure| site.locate(failure))?;
            Ok((duration, Box::new(move || target.write(source.read_copy()?))))
        })
    }

    fn copy_pieces(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        sources: &[Tensor],
        pieces: Vec<Piece>,
        target: &Tensor,
    ) -> Result<(), Failure> {
        let GpuProfile { gflops, memory_gb_per_s, .. } = self.profile;
        let duration =
            Cost { bytes: 2 * target.byte_len() as u64, ..Cost::default() }.duration(gflops, memory_gb_per_s);
        let (sources, form) = (Vec::from_iter(sources.iter().map(Operand::of_tensor)), Form::of(target));
        let (target, site, device) = (Operand::of_tensor(target), origin.clone(), self.memory.device());
        self.queue_work(stream, Unit::CopyIn, origin, move |_| {
            target.reserve().map_err(|failure| site.locate(failure))?;
            let effect = move || {
                let sources = Vec::from_iter(read_all(&sources, device)?.iter().filter_map(Value::as_tensor).cloned());
                target.write(Piece::join(&pieces, &sources, form.dtype, &form.shape)?)
            };
            Ok((duration, Box::new(effect)))
        })
    }

    fn copy_out(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        source: &Tensor,
        deliver: Box<dyn FnOnce(Tensor) + Send>,
    ) -> Result<(), Failure> {
        let duration = self.profile.link_time(source.byte_len(), false);
        let (source, site) = (Operand::of_tensor(source), origin.clone());
        self.queue_work(stream, Unit::CopyOut, origin, move |_| {
            source.read(None).map_err(|failure| site.locate(failure))?;
            Ok((duration, Box::new(move || source.read_copy().map(deliver))))
        })
    }

    fn inspect(&mut self, stream: Stream, origin: Arc<dyn Origin>, values: &[Value], inspection: Inspection) {
        let operands: Vec<_> = values.iter().map(Operand::of).collect();
        let device = self.memory.device();
        let look = move || match origin.is_stopped() {
            true => Ok(()),
            false => inspection(&read_all(&operands, device).map_err(|failure| origin.locate(failure))?),
        };
        self.hardware.queue(stream, Command::Call(Box::new(look)));
    }

    fn delay(&mut self, stream: Stream, duration: Duration) {
        self.hardware.queue(stream, Command::Delay(duration));
    }

    fn hold(&mut self, stream: Stream, values: Vec<Value>) {
        if self.capture.is_none() {
            self.hardware.queue(stream, Command::Release(values));
        }
    }

    fn fence(&mut self, stream: Stream) -> Fence {
        let fence = Fence::default();
        self.calls.add_event();
        self.hardware.queue(stream, Command::Signal(fence.clone()));
        fence
    }

    fn most_overdue(&self) -> Option<(Arc<dyn Origin>, Duration)> {
        self.hardware.most_overdue()
    }

    fn abandon(&mut self, cause: Failure) {
        self.hardware.abandon_soon(cause);
    }
}
