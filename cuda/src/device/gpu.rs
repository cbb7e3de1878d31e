//! A real GPU as its actor sees it.

use std::any::Any;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ringmail_devices::queue::DevicePtr;
use ringmail_devices::{
    Accelerator, BufferPool, CallCounts, Clock, DType, Device, Failure, Fence, GpuPage, Health, Inspection, Kernel,
    Origin, Piece, Recording, Stream, Tensor, TensorInternals, Value,
};

use super::card::{Card, CardInfo};
use super::download::Download;
use super::graphs::{Graph, Port};
use super::op_queue;
use super::resources::Resources;
use super::session::Session;
use super::settings::CudaSettings;

/// How long shutdown waits for a lost device, whose work may never end.
const CLOSING_PATIENCE: Duration = Duration::from_secs(2);

/// One logical GPU on an NVIDIA card. Its context is opened by the first work.
pub struct CudaGpu {
    device: Device,
    card: CardInfo,
    settings: CudaSettings,
    clock: Clock,
    host_memory: BufferPool,
    session: Option<Session>,
    /// Why the current task has no stream. It stands until the task's fence, or the task could miss a wait.
    refusal: Option<Failure>,
    health: Health,
    calls: Arc<CallCounts>,
    pause: Option<Fence>,
}

impl CudaGpu {
    /// A GPU that tells time on `clock`, which must be real, and copies results into `host_memory`.
    pub fn new(
        device: Device,
        card: CardInfo,
        settings: CudaSettings,
        clock: Clock,
        host_memory: BufferPool,
    ) -> CudaGpu {
        CudaGpu {
            device,
            card,
            settings,
            clock,
            host_memory,
            session: None,
            refusal: None,
            health: Health::new(device),
            calls: Arc::default(),
            pause: None,
        }
    }

    fn open(&mut self) -> Result<&mut Session, Failure> {
        if self.session.is_none() {
            self.health.check()?;
            let opened = Card::open(self.card.clone()).and_then(|card| {
                let resources = Resources::new(self.device, card, self.health.clone(), self.calls.clone());
                Session::open(resources, self.settings.clone(), self.clock.clone(), self.host_memory.clone())
            });
            self.session = Some(opened.map_err(|failure| failure.within(format_args!("cannot open {}", self.device)))?);
        }
        Ok(self.session.as_mut().expect("it was opened"))
    }

    /// The session, with `stream` made.
    fn session(&mut self, stream: Stream) -> Result<&mut Session, Failure> {
        if self.refusal.is_none() {
            self.refusal =
                self.open().and_then(|session| session.provide(stream)).err().map(|failure| failure.on(self.device));
        }
        match &self.refusal {
            Some(failure) => Err(failure.clone()),
            None => Ok(self.session.as_mut().expect("it was opened")),
        }
    }

    /// Queues work, unless the stream has failed.
    fn queue(&mut self, stream: Stream, work: impl FnOnce(&mut Session) -> Result<(), Failure>) -> Result<(), Failure> {
        let session = self.session(stream)?;
        session.resources.health.check()?;
        if session.lanes[stream].has_failed() {
            return Ok(());
        }
        work(session).map_err(|failure| session.resources.note(failure))
    }

    /// Queues work whose failure only the next fence can tell.
    fn queue_or_fail(
        &mut self,
        stream: Stream,
        origin: Option<&Arc<dyn Origin>>,
        work: impl FnOnce(&mut Session) -> Result<(), Failure>,
    ) {
        if let (Err(failure), Ok(session)) = (self.queue(stream, work), self.session(stream)) {
            session.lanes[stream].fail(origin, failure);
        }
    }
}

impl Accelerator for CudaGpu {
    fn description(&self) -> String {
        self.card.description()
    }

    fn health(&self) -> Health {
        self.health.clone()
    }

    fn calls(&self) -> Arc<CallCounts> {
        self.calls.clone()
    }

    fn compile(&mut self, needed: Vec<Arc<str>>, spare: Vec<Arc<str>>) -> Option<Fence> {
        let (Session { modules, resources, .. }, done) = (self.open().ok()?, Fence::default());
        modules.load_soon(needed.iter().map(|source| &**source), &resources.chores, done.clone());
        modules.load_soon(spare.iter().map(|source| &**source), &resources.chores, Fence::default());
        Some(done)
    }

    fn make_room(&mut self) -> Option<Fence> {
        self.session.as_mut().map(Session::make_room)
    }

    fn take_pause(&mut self) -> Option<Fence> {
        self.pause.take()
    }

    fn resume(&mut self, stream: Stream, origin: Arc<dyn Origin>, pause: &Fence) -> Result<(), Failure> {
        self.queue(stream, |session| op_queue::resume(session, stream, &origin, pause))
    }

    fn begin_capture(&mut self, stream: Stream, inputs: &[Tensor]) -> Result<Vec<Tensor>, Failure> {
        self.session(stream)?.begin_capture(stream, inputs)
    }

    fn end_capture(&mut self, outputs: Option<&[Tensor]>) -> Option<Box<dyn Recording>> {
        Some(Box::new(self.session.as_mut()?.end_capture(outputs)?))
    }

    fn replay(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        recording: &dyn Recording,
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, Failure> {
        let graph: &Graph = (recording as &dyn Any).downcast_ref().expect("this GPU made it");
        let like = |port: &Port| Ok(self.alloc(stream, port.dtype, &port.shape)?.with_layout(port.layout));
        let replayed = graph.outputs.iter().map(like).collect::<Result<Vec<_>, Failure>>().and_then(|outputs| {
            self.queue(stream, |session| session.replay(stream, &origin, graph, [inputs, &outputs])).map(|()| outputs)
        });
        replayed.map_err(|failure| origin.locate(failure))
    }

    fn trim(&mut self) {
        self.session.iter_mut().for_each(Session::trim);
    }

    fn alloc(&mut self, stream: Stream, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        self.session(stream)?.tensor(stream, dtype, shape)
    }

    fn alloc_together(
        &mut self,
        stream: Stream,
        dtype: DType,
        shape: &[usize],
        count: usize,
    ) -> Result<Vec<Tensor>, Failure> {
        self.session(stream)?.tensors_together(stream, dtype, shape, count)
    }

    fn alloc_page(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        shape: [usize; 3],
        start: Option<(&Tensor, usize)>,
    ) -> Result<GpuPage, Failure> {
        let floats = self.alloc(stream, DType::F32, &shape)?;
        if let Some((old, len)) = start {
            let piece = Piece { source: 0, from: 0..len * size_of::<f32>(), to: 0 };
            self.copy_pieces(stream, origin, std::slice::from_ref(old), vec![piece], &floats)?;
        }
        Ok(GpuPage { address: self.session(stream)?.address(&floats)?, floats })
    }

    fn wait(&mut self, stream: Stream, fence: &Fence) {
        if let Ok(session) = self.session(stream) {
            session.lanes[stream].wait(fence);
        }
    }

    fn launch(&mut self, stream: Stream, origin: Arc<dyn Origin>, kernel: Kernel<'_>) -> Result<(), Failure> {
        let mut pause = None;
        self.queue(stream, |session| {
            pause = session.timed(stream, &origin, |session| op_queue::launch(session, stream, &origin, kernel))?;
            Ok(())
        })?;
        self.pause = pause;
        Ok(())
    }

    fn copy_in(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        source: &Tensor,
        target: &Tensor,
    ) -> Result<(), Failure> {
        self.queue(stream, |session| session.timed(stream, &origin, |session| session.copy_in(stream, source, target)))
    }

    fn copy_pieces(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        sources: &[Tensor],
        pieces: Vec<Piece>,
        target: &Tensor,
    ) -> Result<(), Failure> {
        let copy = |session: &mut Session| session.copy_pieces(stream, sources, &pieces, target);
        self.queue(stream, |session| session.timed(stream, &origin, copy))
    }

    fn copy_out(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        source: &Tensor,
        deliver: Box<dyn FnOnce(Tensor) + Send>,
    ) -> Result<(), Failure> {
        self.queue(stream, |session| {
            let download = session.timed(stream, &origin, |session| session.download(stream, source))?;
            let memory = session.host_memory.clone();
            let finish = move || download.finish(Some(&memory)).map(deliver).map_err(|failure| origin.locate(failure));
            session.lanes[stream].then(finish);
            Ok(())
        })
    }

    fn inspect(&mut self, stream: Stream, origin: Arc<dyn Origin>, values: &[Value], inspection: Inspection) {
        self.queue_or_fail(stream, Some(&origin), |session| {
            let mut downloads: Vec<(usize, Download)> = Vec::new();
            let queued = values.iter().enumerate().try_for_each(|(position, value)| {
                let Some(tensor) = value.as_tensor().filter(|tensor| !tensor.device().is_cpu()) else { return Ok(()) };
                session.download(stream, tensor).map(|download| downloads.push((position, download)))
            });
            let (memory, site) = (session.host_memory.clone(), origin.clone());
            let lane = &mut session.lanes[stream];
            if queued.is_err() {
                lane.keep(downloads);
                return queued;
            }
            let mut copies = values.to_vec();
            downloads.iter().for_each(|&(position, _)| copies[position] = Tensor::empty(DType::U8).into());
            lane.then(move || {
                if site.is_stopped() {
                    return Ok(());
                }
                for (position, download) in downloads {
                    copies[position] = download.finish(Some(&memory)).map_err(|failure| site.locate(failure))?.into();
                }
                inspection(&copies)
            });
            Ok(())
        });
        // Copies are taken in stream order, and can be looked at later. A look at nothing is there for its timing.
        if values.is_empty() {
            self.pause.get_or_insert_default().complete(Ok(()));
        }
    }

    fn delay(&mut self, stream: Stream, duration: Duration) {
        // SAFETY: no times are written.
        self.queue_or_fail(stream, None, |session| unsafe {
            session.occupy(stream, None, duration, DevicePtr::default())
        });
    }

    fn hold(&mut self, stream: Stream, mut values: Vec<Value>) {
        let Ok(session) = self.session(stream) else { return };
        // The pool looks after this GPU's own tensors, and the host's have been copied.
        values.retain(|value| {
            value.as_tensor().is_none_or(|tensor| !session.note_use(stream, tensor) && !tensor.device().is_cpu())
        });
        if !values.is_empty() {
            session.borrow(stream, values);
        }
    }

    fn fence(&mut self, stream: Stream) -> Fence {
        let fence = self.session(stream).map(|session| session.fence(stream));
        self.refusal = None;
        fence.unwrap_or_else(|failure| {
            let failed = Fence::default();
            failed.complete(Err(Arc::new(failure)));
            failed
        })
    }

    fn most_overdue(&self) -> Option<(Arc<dyn Origin>, Duration)> {
        self.session.as_ref()?.lanes.iter().filter_map(|lane| lane.waiter.overdue()).max_by_key(|&(_, overrun)| overrun)
    }

    fn abandon(&mut self, cause: Failure) {
        self.health.lose(cause);
        self.session.iter_mut().flat_map(|session| &mut session.lanes).for_each(|lane| lane.waiter.give_up());
    }
}

impl Drop for CudaGpu {
    fn drop(&mut self) {
        let Some(session) = self.session.take().filter(|session| session.resources.health.loss().is_some()) else {
            return;
        };
        let (closing, closed) = mpsc::channel::<()>();
        if std::thread::Builder::new().spawn(move || drop((session, closing))).is_ok() {
            let _ = closed.recv_timeout(CLOSING_PATIENCE);
        }
    }
}
