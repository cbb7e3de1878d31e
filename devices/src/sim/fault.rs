//! Things that can be made to go wrong on a simulated GPU.

use std::time::Duration;

use crate::{Device, DeviceInternals, Origin};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FaultKind {
    FailLaunch,
    FailAtFence,
    OutOfMemory,
    Delay(Duration),
    Hang,
    Lose,
}

/// Something that goes wrong on a simulated GPU.
///
/// It strikes every op on that GPU, in every run, unless narrowed with [`at_op`](Self::at_op),
/// [`in_copies`](Self::in_copies) or [`at_run`](Self::at_run). An op that only makes a view queues no work, so nothing
/// strikes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    kind: FaultKind,
    device: Device,
    op: Option<usize>,
    in_copies: bool,
    run: Option<u64>,
}

impl Fault {
    fn new(kind: FaultKind, device: Device) -> Fault {
        Fault { kind, device, op: None, in_copies: false, run: None }
    }

    /// The op fails as it is queued.
    pub fn fail_launch(device: Device) -> Fault {
        Fault::new(FaultKind::FailLaunch, device)
    }

    /// The op is queued and announced, and fails later, at its fence.
    pub fn fail_at_fence(device: Device) -> Fault {
        Fault::new(FaultKind::FailAtFence, device)
    }

    /// The op finds no memory for its outputs.
    pub fn out_of_memory(device: Device) -> Fault {
        Fault::new(FaultKind::OutOfMemory, device)
    }

    /// The op takes this much longer.
    pub fn delay(device: Device, duration: Duration) -> Fault {
        Fault::new(FaultKind::Delay(duration), device)
    }

    /// The op never ends, and its stream hangs. After the stall timeout the engine gives the device up.
    pub fn hang(device: Device) -> Fault {
        Fault::new(FaultKind::Hang, device)
    }

    /// The device is lost for good, with its memory, as the op starts.
    pub fn lose(device: Device) -> Fault {
        Fault::new(FaultKind::Lose, device)
    }

    /// Strikes only the op with this index in its net.
    pub fn at_op(self, index: usize) -> Fault {
        Fault { op: Some(index), in_copies: false, ..self }
    }

    /// Strikes the device's copies instead of its ops.
    pub fn in_copies(self) -> Fault {
        Fault { op: None, in_copies: true, ..self }
    }

    /// Strikes only in a net's run with this number. Each net counts from 0, and init nets do not count.
    pub fn at_run(self, number: u64) -> Fault {
        Fault { run: Some(number), ..self }
    }

    /// The device that it strikes.
    pub fn device(&self) -> Device {
        self.device
    }

    #[doc(hidden)]
    pub fn as_seen_on(&self, host: &str) -> Option<Fault> {
        (self.device.host() == Some(host)).then(|| Fault { device: self.device.on_host(None), ..self.clone() })
    }

    pub(super) fn strikes(&self, origin: &dyn Origin, is_kernel: bool) -> Option<FaultKind> {
        let matches = self.in_copies != is_kernel
            && self.op.is_none_or(|op| origin.op() == Some(op))
            && self.run.is_none_or(|run| origin.run_number() == Some(run));
        matches.then_some(self.kind)
    }
}
