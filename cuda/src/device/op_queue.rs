//! The [`Queue`] that an op gets on a real GPU.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_devices::queue::{
    Convolution, DevicePtr, Epilogue, Explain, Gemm, KernelCall, KernelCallInternals, Queue,
};
use ringmail_devices::{Failure, Fence, Kernel, Origin, PageTable, Stream, Tensor};

use super::card::{Card, Entered};
use super::commands::{Command, Launch, Libraries};
use super::graphs::{FLAG_BYTES, MOST_FLAGS};
use super::library_calls::{self, CommandQueue};
use super::memory::Allocation;
use super::pinned::Words;
use super::session::Session;
use super::settings::CudaSettings;

/// What an op has asked for, and its stream has not been given yet.
#[derive(Default)]
struct Pending {
    /// Kernels that wait for a source to be compiled, with their sources and entries.
    kernels: Vec<(String, String, KernelCall<'static>)>,
    scratch: Vec<Allocation>,
    /// A mark may come between making a flag and the kernel that sets it.
    flags: Vec<(Words, Explain)>,
    /// The inputs and outputs, while kernels wait.
    tensors: Vec<Tensor>,
}

impl Pending {
    fn launch_kernels(&mut self, session: &mut Session, stream: Stream) -> Result<(), Failure> {
        self.kernels.drain(..).try_for_each(|(source, entry, call)| {
            let launch = Launch::new(session.modules.function(&source, &entry)?, &call.with_code(&source, &entry))?;
            // SAFETY: the op has vouched for the kernel, and its memory has been kept since.
            unsafe { session.push(stream, Command::Kernel(launch)) }
        })
    }

    fn hand_over(self, session: &mut Session, stream: Stream) {
        self.tensors.iter().for_each(|tensor| _ = session.note_use(stream, tensor));
        let lane = &mut session.lanes[stream];
        self.scratch.iter().for_each(|allocation| allocation.use_until(stream, lane.next_mark));
        for (words, explain) in self.flags {
            lane.then(move || if words.get(0) == 0 { Ok(()) } else { Err(explain(words.get(1))) });
        }
    }
}

/// Has an op queue its work. If some of that must wait for the compiler, it gives the pause for [`resume`].
pub(super) fn launch(
    session: &mut Session,
    stream: Stream,
    origin: &Arc<dyn Origin>,
    kernel: Kernel<'_>,
) -> Result<Option<Fence>, Failure> {
    let (pending, may_put_off) = (Pending::default(), kernel.may_be_put_off);
    let mut queue =
        OpQueue { session, stream, origin, pending, workspace: None, may_put_off, entered: None, failure: None };
    let has_succeeded = (kernel.native)(&mut queue);
    let OpQueue { mut pending, failure, .. } = queue;
    // An op that fails halfway has its outputs dropped, not held.
    kernel.outputs.iter().flatten().for_each(|output| _ = session.note_use(stream, output));
    if pending.kernels.is_empty() || !has_succeeded {
        pending.hand_over(session, stream);
        return failure.filter(|_| !has_succeeded).map_or(Ok(None), Err);
    }
    let inputs = kernel.inputs.iter().filter_map(|input| input.as_tensor());
    pending.tensors.extend(inputs.chain(kernel.outputs.iter().flatten()).cloned());
    let sources: Vec<_> = pending.kernels.iter().map(|(source, ..)| source.clone()).collect();
    let pause = Fence::with_native(Mutex::new(pending));
    session.modules.load_soon(sources.iter().map(String::as_str), &session.resources.chores, pause.clone());
    Ok(Some(pause))
}

/// Queues the kernels that were put off at a pause, if any were.
pub(super) fn resume(
    session: &mut Session,
    stream: Stream,
    origin: &Arc<dyn Origin>,
    pause: &Fence,
) -> Result<(), Failure> {
    let Some(pending) = pause.native::<Mutex<Pending>>() else { return Ok(()) };
    let mut pending = std::mem::take(&mut *pending.lock());
    session.lanes[stream].work_for(origin);
    let launched = pending.launch_kernels(session, stream);
    pending.hand_over(session, stream);
    launched
}

struct OpQueue<'a> {
    session: &'a mut Session,
    stream: Stream,
    origin: &'a Arc<dyn Origin>,
    pending: Pending,
    /// That of the last library call. The stream's next work may have it again.
    workspace: Option<Allocation>,
    may_put_off: bool,
    entered: Option<Entered>,
    /// The last failure that the op was told of. It knows only the message.
    failure: Option<Failure>,
}

impl OpQueue<'_> {
    fn noting<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Failure>) -> Result<T, Failure> {
        work(self).inspect_err(|failure| self.failure = Some(failure.clone()))
    }

    fn graph_flag(&mut self, explain: Explain) -> Result<DevicePtr, Failure> {
        let is_first = self.session.capture.as_ref().is_some_and(|capture| capture.fixtures.flags.is_none());
        let memory =
            is_first.then(|| self.session.allocate_from_pool(self.stream, MOST_FLAGS * FLAG_BYTES)).transpose()?;
        let capture = self.session.capture.as_mut().expect("it is under way");
        capture.fixtures.flags = memory.or(capture.fixtures.flags.take());
        capture.add_flag(explain)
    }
}

impl CommandQueue for OpQueue<'_> {
    fn libraries(&mut self) -> (&mut Libraries, &mut CudaSettings, &Arc<Card>) {
        (&mut self.session.libraries, &mut self.session.settings, &self.session.resources.card)
    }

    fn workspace(&mut self, bytes: usize) -> Result<DevicePtr, Failure> {
        self.workspace = None;
        self.workspace = (bytes > 0).then(|| self.session.allocate(self.stream, bytes)).transpose()?;
        Ok(DevicePtr::new(self.workspace.as_ref().map_or(0, |workspace| workspace.address)))
    }

    unsafe fn push(&mut self, command: Command) -> Result<(), Failure> {
        // SAFETY: the op's memory is its own in stream order.
        unsafe { self.session.push(self.stream, command) }
    }
}

impl Queue for OpQueue<'_> {
    fn address(&self, tensor: &Tensor) -> Option<DevicePtr> {
        if tensor.is_empty() {
            Some(DevicePtr::default())
        } else if let Some(PageTable { words, offset, .. }) = PageTable::of(tensor) {
            Some(self.address(words)?.byte_add(offset * size_of::<u64>()))
        } else {
            self.session.address(tensor).ok().map(DevicePtr::new)
        }
    }

    fn raw_stream(&mut self) -> Result<*mut c_void, Failure> {
        self.noting(|queue| {
            // The op's own work must come behind its kernels so far, and before its later ones.
            queue.may_put_off = false;
            queue.pending.launch_kernels(queue.session, queue.stream)?;
            if queue.entered.is_none() {
                queue.entered = Some(queue.session.resources.card.enter()?);
            }
            Ok(queue.session.lanes[queue.stream].stream.raw().cast())
        })
    }

    fn scratch(&mut self, bytes: usize) -> Result<DevicePtr, Failure> {
        if bytes == 0 {
            return Ok(DevicePtr::default());
        }
        let allocation = self.noting(|queue| queue.session.allocate(queue.stream, bytes))?;
        let start = DevicePtr::new(allocation.address);
        self.pending.scratch.push(allocation);
        Ok(start)
    }

    unsafe fn upload(&mut self, target: DevicePtr, bytes: &[u8]) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        self.noting(|queue| unsafe { queue.session.upload(queue.stream, target.address(), bytes) })
    }

    fn error_flag(&mut self, explain: Explain) -> Result<DevicePtr, Failure> {
        if self.session.capture.is_some() {
            return self.noting(|queue| queue.graph_flag(explain));
        }
        let words = self.noting(|queue| Words::new(&queue.session.resources))?;
        let address = words.on_device;
        self.pending.flags.push((words, explain));
        Ok(address)
    }

    unsafe fn launch(&mut self, call: &KernelCall<'_>) -> Result<(), Failure> {
        let (source, entry) = call.code();
        if self.may_put_off && !(self.pending.kernels.is_empty() && self.session.modules.is_ready(source)) {
            self.pending.kernels.push((source.into(), entry.into(), call.with_code("", "")));
            return Ok(());
        }
        let launch = self.noting(|queue| Launch::new(queue.session.modules.function(source, entry)?, call))?;
        // SAFETY: the caller's promise.
        self.noting(|queue| unsafe { queue.push(Command::Kernel(launch)) })
    }

    unsafe fn gemm(&mut self, gemm: &Gemm) -> Result<bool, Failure> {
        // SAFETY: the caller's promise.
        self.noting(|queue| unsafe { library_calls::gemm(queue, gemm) })
    }

    unsafe fn convolve(
        &mut self,
        convolution: &Convolution,
        tensors: [DevicePtr; 3],
        epilogue: Epilogue,
    ) -> Result<bool, Failure> {
        // SAFETY: the caller's promise.
        self.noting(|queue| unsafe { library_calls::convolve(queue, convolution, tensors, epilogue) })
    }

    unsafe fn occupy(&mut self, duration: Duration, times: DevicePtr) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        self.noting(|queue| unsafe { queue.session.occupy(queue.stream, Some(queue.origin), duration, times) })
    }
}
