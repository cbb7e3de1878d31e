//! What a device actor needs of a GPU: memory, and streams of opaque work.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::queue::Queue;
use crate::{DType, Failure, Fence, GpuPage, Health, Piece, Tensor, Value};

/// The number of a stream. A stream comes into being when it is first used.
pub type Stream = usize;

/// Which of a run's work an [`Origin`] stands for, in the caller's own terms.
pub type Position = [u32; 2];

/// On whose behalf work is queued.
pub trait Origin: Send + Sync {
    /// Where in its run the work is.
    fn position(&self) -> Position;
    /// The origin of the work at another position of the same run.
    fn at(&self, position: Position) -> Arc<dyn Origin>;
    /// Computes a kernel's outputs from host copies of its inputs, given the time at which it starts. Its failures are located.
    fn run_twin(&self, inputs: &[Value], now: Duration) -> Result<(Vec<Value>, Cost), Failure>;
    /// Says in `failure` which op or copy it befell.
    fn locate(&self, failure: Failure) -> Failure;
    /// The index of the net's op, unless this is a copy.
    fn op(&self) -> Option<usize>;
    /// Whether the work is for an op that has this name or type, or writes a blob of this name.
    fn has_op_named(&self, _name: &str) -> bool {
        false
    }
    /// The name of the net, unless the work is outside any run.
    fn net_name(&self) -> Option<&str> {
        None
    }
    /// The number of the run, unless it is an init net's.
    fn run_number(&self) -> Option<u64>;
    /// Whether the run has failed, so that work which has not started may be left out.
    fn is_stopped(&self) -> bool;
    /// Whether anyone listens to [`ran`](Self::ran). If not, a device need not time the work.
    fn wants_times(&self) -> bool;
    /// Hears, before the next fence completes, that the work took up a stream from `start` to `end` on the engine's clock.
    fn ran(&self, stream: Stream, start: Duration, end: Duration);
}

/// What an op cost, for a model to turn into time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The time that the op stated outright. If there is any, it is the whole cost.
    pub stated: Duration,
    /// Its arithmetic.
    pub flops: u64,
    /// The size of its inputs and outputs.
    pub bytes: u64,
}

impl Cost {
    /// The time taken on a device with these speeds, which is set by whichever is the tighter.
    pub fn duration(self, gflops: f64, gb_per_s: f64) -> Duration {
        if !self.stated.is_zero() {
            return self.stated;
        }
        Duration::from_nanos((self.flops as f64 / gflops).max(self.bytes as f64 / gb_per_s).ceil() as u64)
    }
}

/// Looks at values in stream order.
pub type Inspection = Box<dyn FnOnce(&[Value]) -> Result<(), Failure> + Send>;

/// One op's work.
pub struct Kernel<'a> {
    /// What it reads.
    pub inputs: &'a [Value],
    /// For each output, the tensor from [`Accelerator::alloc`] that it writes, if it writes one.
    pub outputs: &'a [Option<Tensor>],
    /// Whether the device may put it off until [`Accelerator::resume`], as nothing more will be queued before then.
    pub may_be_put_off: bool,
    /// Queues the work on a real GPU, and says whether that went well. If not, the caller knows why, unless it was the
    /// queue that failed.
    pub native: &'a mut dyn FnMut(&mut dyn Queue) -> bool,
}

/// Work that a GPU has recorded, and can do again as one launch.
pub trait Recording: Any + Send {
    /// Whether it should be recorded anew, to give up memory that other recordings no longer share.
    fn is_outdated(&self) -> bool {
        false
    }
}

/// How many calls a GPU has had. A call of a library counts as one kernel.
#[derive(Default)]
pub struct CallCounts {
    /// The kernels that it has been asked to run, replayed ones included.
    pub kernels: AtomicU64,
    /// The kernels queued one by one, and the replays.
    pub launches: AtomicU64,
    /// The points marked in its streams.
    pub events: AtomicU64,
}

impl CallCounts {
    /// Counts one launch of this many kernels.
    pub fn add_launch(&self, kernels: u64) {
        self.kernels.fetch_add(kernels, Ordering::Relaxed);
        self.launches.fetch_add(1, Ordering::Relaxed);
    }

    /// Counts one event.
    pub fn add_event(&self) {
        self.events.fetch_add(1, Ordering::Relaxed);
    }
}

/// A GPU. Calls queue work and return at once.
///
/// Queued work does not keep its tensors alive: the caller must [`hold`](Self::hold) them. When work fails, the rest
/// of its stream is skipped up to the next fence, which carries the failure. So does waiting for a failed fence.
pub trait Accelerator: Send {
    /// One line about the device.
    fn description(&self) -> String;
    /// What tells whether it has been lost.
    fn health(&self) -> Health;
    /// What counts its calls.
    fn calls(&self) -> Arc<CallCounts>;
    /// Begins to compile kernels, and gives what completes once those `needed` have been tried. The `spare` ones follow.
    fn compile(&mut self, _needed: Vec<Arc<str>>, _spare: Vec<Arc<str>>) -> Option<Fence> {
        None
    }
    /// After an allocation has failed: what completes once queued work has ended and unused memory has been given back.
    fn make_room(&mut self) -> Option<Fence> {
        None
    }
    /// Says whether the last call asks for a pause. The caller then ends its work with a fence, waits for that and for the
    /// one given here, and calls [`resume`](Self::resume) before it queues more of the same task.
    fn take_pause(&mut self) -> Option<Fence> {
        None
    }
    /// Queues whatever was put off at a pause.
    fn resume(&mut self, _stream: Stream, _origin: Arc<dyn Origin>, _pause: &Fence) -> Result<(), Failure> {
        Ok(())
    }
    /// Records, and does not do, all that is allocated, launched and copied from the host until
    /// [`end_capture`](Self::end_capture). Gives tensors like `inputs`, which stand for those of each replay.
    ///
    /// The work may also read tensors from before, which must then outlast the recording's last replay.
    fn begin_capture(&mut self, stream: Stream, inputs: &[Tensor]) -> Result<Vec<Tensor>, Failure>;
    /// Gives the recording, which has these outputs. Without them it is dropped.
    fn end_capture(&mut self, outputs: Option<&[Tensor]>) -> Option<Box<dyn Recording>>;
    /// Queues recorded work on the stream that it was recorded for, and gives its outputs. Its failures are located.
    fn replay(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        recording: &dyn Recording,
        inputs: &[Tensor],
    ) -> Result<Vec<Tensor>, Failure>;
    /// Gives unused memory back.
    fn trim(&mut self) {}
    /// Device memory for the work queued next on `stream` to fill.
    fn alloc(&mut self, stream: Stream, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure>;
    /// As [`alloc`](Self::alloc), for `count` tensors that a real device spaces evenly. Their memory is freed with the last.
    fn alloc_together(
        &mut self,
        stream: Stream,
        dtype: DType,
        shape: &[usize],
        count: usize,
    ) -> Result<Vec<Tensor>, Failure> {
        (0..count).map(|_| self.alloc(stream, dtype, shape)).collect()
    }
    /// A page of floats, which kernels fill bit by bit. It starts with a copy of this many floats of another, if one is given.
    fn alloc_page(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        shape: [usize; 3],
        start: Option<(&Tensor, usize)>,
    ) -> Result<GpuPage, Failure>;
    /// Makes later work on `stream` wait for a fence of any device.
    fn wait(&mut self, stream: Stream, fence: &Fence);
    /// Queues a kernel.
    fn launch(&mut self, stream: Stream, origin: Arc<dyn Origin>, kernel: Kernel<'_>) -> Result<(), Failure>;
    /// Queues a copy from the host or another GPU into `target`.
    fn copy_in(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        source: &Tensor,
        target: &Tensor,
    ) -> Result<(), Failure>;
    /// Queues copies from tensors on this GPU, which together fill `target`.
    fn copy_pieces(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        sources: &[Tensor],
        pieces: Vec<Piece>,
        target: &Tensor,
    ) -> Result<(), Failure>;
    /// Queues a copy to the host. `deliver` gets it before the next fence completes, or never.
    fn copy_out(
        &mut self,
        stream: Stream,
        origin: Arc<dyn Origin>,
        source: &Tensor,
        deliver: Box<dyn FnOnce(Tensor) + Send>,
    ) -> Result<(), Failure>;
    /// Queues a look at host copies of `values`. If there are none, later work waits for it, perhaps by a pause.
    fn inspect(&mut self, stream: Stream, origin: Arc<dyn Origin>, values: &[Value], inspection: Inspection);
    /// Holds up `stream` alone for a time.
    fn delay(&mut self, stream: Stream, duration: Duration);
    /// Keeps `values` alive until the work queued so far on `stream` has ended.
    fn hold(&mut self, stream: Stream, values: Vec<Value>);
    /// A fence behind the work queued so far on `stream`.
    fn fence(&mut self, stream: Stream) -> Fence;
    /// The work that has overrun its expected end the most, and by how much.
    fn most_overdue(&self) -> Option<(Arc<dyn Origin>, Duration)>;
    /// Gives the device up: all its fences fail, now and later. Its memory is gone too, unless the cause is a shutdown.
    fn abandon(&mut self, cause: Failure);
}
