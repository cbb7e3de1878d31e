//! Things that can be made to go wrong on a simulated GPU.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::injector::Piece;
use crate::{Device, DeviceInternals, Origin};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FaultKind {
    FailLaunch,
    FailAtFence,
    OutOfMemory,
    Delay(Duration),
    Slow(f64),
    Hang,
    Lose,
}

#[derive(Clone, Debug, PartialEq)]
enum Target {
    Ops,
    Op(usize),
    OpNamed(String),
    Copies,
    Reads,
}

/// How often a fault has struck. It is no part of what the fault is.
#[derive(Clone, Debug, Default)]
pub(super) struct Strikes(Arc<AtomicU64>);

impl Strikes {
    pub fn add(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl PartialEq for Strikes {
    fn eq(&self, _: &Strikes) -> bool {
        true
    }
}

/// Something that goes wrong on a simulated GPU.
///
/// It strikes every op on that GPU, in every run, unless it is **aimed** with the methods whose names start with `at_` or
/// `in_`. Aims of different kinds add up. An op that only makes a view queues no work, so nothing strikes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub(super) kind: FaultKind,
    device: Device,
    target: Target,
    net: Option<String>,
    run: Option<u64>,
    /// The earliest and the latest time at which it begins.
    pub(super) start: Option<(Duration, Duration)>,
    pub(super) chance: Option<f64>,
    pub(super) lasts: Option<Duration>,
    pub(super) most_strikes: Option<u64>,
    is_optional: bool,
    pub(super) strikes: Strikes,
}

impl Fault {
    fn new(kind: FaultKind, device: Device) -> Fault {
        let (net, run, start, chance, lasts, most_strikes, is_optional, strikes) = Default::default();
        Fault { kind, device, target: Target::Ops, net, run, start, chance, lasts, most_strikes, is_optional, strikes }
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

    /// The op takes this many times as long, as on a slower card.
    pub fn slow(device: Device, factor: f64) -> Fault {
        Fault::new(FaultKind::Slow(factor), device)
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
        Fault { target: Target::Op(index), ..self }
    }

    /// Strikes only the ops that have this name or this type, or that write a blob of this name, and any fused with them.
    pub fn at_op_named(self, name: impl Into<String>) -> Fault {
        Fault { target: Target::OpNamed(name.into()), ..self }
    }

    /// Strikes only in the runs of nets that have this name.
    pub fn in_net(self, name: impl Into<String>) -> Fault {
        Fault { net: Some(name.into()), ..self }
    }

    /// Strikes only from this time on, by the engine's clock. Like a real fault, it shows when the GPU next starts work.
    pub fn at_time(self, time: Duration) -> Fault {
        self.at_random_time(time..time)
    }

    /// As [`at_time`](Self::at_time), for a time that the engine's seed draws from this range.
    pub fn at_random_time(self, times: Range<Duration>) -> Fault {
        Fault { start: Some((times.start, times.end)), ..self }
    }

    /// Strikes each op or copy with this chance, from 0 to 1, as the engine's seed decides.
    pub fn at_random(self, chance: f64) -> Fault {
        Fault { chance: Some(chance), ..self }
    }

    /// Ends this long after its time, or after its first strike if it has none.
    ///
    /// An op that hangs then goes on. A GPU that has been lost or given up stays so, as a real one does.
    pub fn heal_after(self, duration: Duration) -> Fault {
        Fault { lasts: Some(duration), ..self }
    }

    /// Ends once it has struck this many times.
    pub fn times(self, count: u64) -> Fault {
        Fault { most_strikes: Some(count), ..self }
    }

    /// Lets a test pass although this fault is aimed and strikes under none of its seeds.
    pub fn optional(self) -> Fault {
        Fault { is_optional: true, ..self }
    }

    /// Strikes the device's copies instead of its ops: those of runs, and those of [`in_reads`](Self::in_reads).
    pub fn in_copies(self) -> Fault {
        Fault { target: Target::Copies, ..self }
    }

    /// Strikes only the copies to the host that are no part of a run, such as those of saving or reading a workspace.
    ///
    /// These block their caller, so under virtual time a delay takes no time, and a hang loses the device at once.
    pub fn in_reads(self) -> Fault {
        Fault { target: Target::Reads, ..self }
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

    /// The same fault, with a count of strikes that starts from zero. Its clones share that.
    #[doc(hidden)]
    pub fn counted_anew(&self) -> Fault {
        Fault { strikes: Strikes::default(), ..self.clone() }
    }

    #[doc(hidden)]
    pub fn strike_count(&self) -> u64 {
        self.strikes.0.load(Ordering::Relaxed)
    }

    /// Words for it, if it is aimed and a test in which it never strikes should fail.
    #[doc(hidden)]
    pub fn must_strike(&self) -> Option<String> {
        let target = match &self.target {
            Target::Ops => None,
            Target::Op(index) => Some(format!("at op {index}")),
            Target::OpNamed(name) => Some(format!("at the op `{name}`")),
            Target::Copies => Some("in copies".into()),
            Target::Reads => Some("in reads".into()),
        };
        let aims = [
            target,
            self.net.as_ref().map(|net| format!("in the net `{net}`")),
            self.run.map(|run| format!("at run {run}")),
            self.start.map(|(first, _)| format!("from {first:?}")),
            self.chance.map(|chance| format!("with a chance of {chance}")),
        ];
        let aims: Vec<_> = aims.into_iter().flatten().collect();
        let words = || format!("{:?} on {} {}", self.kind, self.device, aims.join(", "));
        (!aims.is_empty() && !self.is_optional).then(words)
    }

    pub(super) fn is_aimed_at(&self, piece: Piece<'_>) -> bool {
        let is_in_run = |origin: &dyn Origin| {
            self.run.is_none_or(|run| origin.run_number() == Some(run))
                && self.net.as_ref().is_none_or(|net| origin.net_name() == Some(net))
        };
        match (&self.target, piece) {
            (Target::Ops, Piece::Kernel(origin)) | (Target::Copies, Piece::Copy(origin)) => is_in_run(origin),
            (Target::Op(op), Piece::Kernel(origin)) => origin.op() == Some(*op) && is_in_run(origin),
            (Target::OpNamed(name), Piece::Kernel(origin)) => origin.has_op_named(name) && is_in_run(origin),
            (Target::Copies | Target::Reads, Piece::Read) => self.run.is_none() && self.net.is_none(),
            _ => false,
        }
    }
}
