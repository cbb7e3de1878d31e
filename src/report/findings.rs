//! What a report holds. Scripts depend on the serialized names.

use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::{Device, Uuid};

/// What set the time of one run. It serializes as `ringmail report --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The net's name, as [`NetOverview::name`] has it.
    pub net: String,
    /// The run's number.
    pub run: u64,
    /// The run's identity.
    pub id: Uuid,
    /// The message of the run's error, if it failed.
    pub error: Option<String>,
    /// The time from the caller's request until the run had drained. For a batch, that is its first request.
    #[serde(rename = "makespan_us", serialize_with = "micros")]
    pub makespan: Duration,
    /// The ops that set that time, by index. Each is the last that the next one had to wait for.
    pub critical_path: Vec<usize>,
    /// The same path with its times. Where an op waited for other runs, it goes through those.
    pub path: Vec<PathStep>,
    /// The path summed up for each net and device, in the order in which it reaches them.
    pub parts: Vec<PathPart>,
    /// The time that the path spent in its steps. With `gaps` it adds up to the makespan.
    #[serde(rename = "working_us", serialize_with = "micros")]
    pub working: Duration,
    /// The time before, between and after them.
    pub gaps: Gap,
    /// How busy this run and its inner runs kept each device that they used, the CPU first.
    pub devices: Vec<DeviceLoad>,
    /// The time per op type, with that of inner runs, longest first.
    pub op_types: Vec<OpGroup>,
    /// The time per shard, longest first.
    pub shards: Vec<OpGroup>,
    /// The most CPU ops that could go at once.
    pub workers: usize,
    /// The best time that more CPU workers could reach, if each step and hand-over took as long as it did.
    #[serde(rename = "best_time_us", serialize_with = "micros")]
    pub best_time: Duration,
    /// What [`Load::rename`](crate::Load::rename) would save on the same workers, by the same reckoning.
    #[serde(rename = "renaming_saves_us", serialize_with = "micros")]
    pub renaming_saves: Duration,
    /// The ops that were held up only because a name is reused, longest wait first.
    pub reused_names: Vec<ReusedName>,
    /// The whole trace.
    pub trace: Overview,
}

/// An op on the critical path, or work that a rewrite or a callback added to it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PathStep {
    /// The net that it is in, as [`NetOverview::name`] has it.
    pub net: String,
    /// The number of that net's run.
    pub run: u64,
    /// Its op, its fused ops, or none. An op inside a branch has the index of its `If`.
    pub ops: Vec<usize>,
    /// Its type. Fused types are joined by `+`.
    #[serde(rename = "type")]
    pub op_type: String,
    /// Its name, or else that of its first output.
    pub name: String,
    /// Where it ran.
    pub device: Device,
    /// When it started, counted from the caller's request.
    #[serde(rename = "start_us", serialize_with = "micros")]
    pub start: Duration,
    /// How long it took.
    #[serde(rename = "duration_us", serialize_with = "micros")]
    pub duration: Duration,
    /// The time between the step before and this one.
    pub gap: Gap,
    /// The name whose reuse is the only reason that it waited for the step before.
    pub reused_name: Option<String>,
}

/// The steps of the critical path that are in one net and on one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PathPart {
    /// The net, as [`NetOverview::name`] has it.
    pub net: String,
    /// The device.
    pub device: Device,
    /// The sum of the steps' times.
    #[serde(rename = "working_us", serialize_with = "micros")]
    pub working: Duration,
    /// The sum of the gaps before them.
    pub gap: Gap,
}

/// Time on the critical path in which none of its ops ran, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Gap {
    /// Passing a dependency on: waking a worker, a message between devices, a launch, or the run's own start and end.
    #[serde(rename = "dependency_us", serialize_with = "micros")]
    pub dependency: Duration,
    /// The op was ready, but its device was full of other recorded work, or its stream was not yet through.
    #[serde(rename = "busy_device_us", serialize_with = "micros")]
    pub busy_device: Duration,
    /// Copies between devices, and their wait for the link.
    #[serde(rename = "copy_us", serialize_with = "micros")]
    pub copy: Duration,
    /// The run waited to be admitted: for a free slot, for its turn at the workspace, or for its weights to be packed.
    #[serde(rename = "admission_us", serialize_with = "micros")]
    pub admission: Duration,
    /// A request waited for others to fill its batch.
    #[serde(rename = "batch_us", serialize_with = "micros")]
    pub batch: Duration,
}

/// How busy one device was.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceLoad {
    /// The device.
    pub device: Device,
    /// The sum of the times of its ops. Several workers or streams at once each count.
    #[serde(rename = "busy_us", serialize_with = "micros")]
    pub busy: Duration,
    /// The sum of the times of the copies that it launched.
    #[serde(rename = "copying_us", serialize_with = "micros")]
    pub copying: Duration,
    /// From 0 to 1: the part of the time that a GPU was running an op, or the mean of that over the CPU's workers.
    pub load: f64,
}

/// The ops of one type or one shard.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpGroup {
    /// The type, or the shard's number.
    pub name: String,
    /// How many ran.
    pub count: usize,
    /// The sum of their times, less their waits for inner runs.
    #[serde(rename = "total_us", serialize_with = "micros")]
    pub total: Duration,
    /// The part of that on the critical path.
    #[serde(rename = "on_path_us", serialize_with = "micros")]
    pub on_path: Duration,
}

/// A wait that exists only because an op writes a name which an earlier op uses.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ReusedName {
    /// The name.
    pub blob: String,
    /// The op that waited.
    pub op: Option<usize>,
    /// The op that it waited for.
    pub waited_for: Option<usize>,
    /// How much earlier it could have been ready.
    #[serde(rename = "delay_us", serialize_with = "micros")]
    pub delay: Duration,
}

/// All the runs of a trace, together.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// How many there are.
    pub runs: usize,
    /// How many of them failed.
    pub failed_runs: usize,
    /// The median makespan of those that are of the same net as the report.
    #[serde(rename = "median_us", serialize_with = "micros")]
    pub median: Duration,
    /// The time from the first request until the last run had drained.
    #[serde(rename = "span_us", serialize_with = "micros")]
    pub span: Duration,
    /// How busy they kept each device in that time.
    pub devices: Vec<DeviceLoad>,
    /// Their nets, in the order in which those were loaded.
    pub nets: Vec<NetOverview>,
    /// How many events are missing.
    pub dropped_events: u64,
    /// Whether the times are those of a model: the clock was virtual, or a GPU in use was simulated.
    pub simulated: bool,
}

/// The runs of one net in a trace.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NetOverview {
    /// Its name, possibly empty. Nets that share a name have `#1`, `#2` and so on added, in the order in which they were loaded.
    pub name: String,
    /// How many runs there are. A batch is one.
    pub runs: usize,
    /// How many of them failed.
    pub failed_runs: usize,
    /// Their median makespan.
    #[serde(rename = "median_us", serialize_with = "micros")]
    pub median: Duration,
}

fn micros<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_nanos() as f64 / 1e3)
}
