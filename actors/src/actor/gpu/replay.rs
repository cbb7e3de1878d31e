//! Records a segment once its key has repeated, and from then on replays it in place of queueing its steps.
//!
//! The key has all that the steps' work follows from: the weights, the stream, the types and shapes of the inputs, and the
//! elements of those on the host. A branch or a turn is a program of its own, with its own segments.
//!
//! Inputs in pages are not copied into a recording. It gets their tables, as one more input.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use ringmail_devices::{
    DType, Device, ErrorKind, Failure, Origin, Paged, Recording, Stream, Tensor, TensorInternals, Value, ValueInternals,
};
use ringmail_graph::program::{Program, Segment, StepAction};
use ringmail_ops::exec::contain_panic;
use smallvec::SmallVec;

use super::kernels::{GpuStream, movable};
use super::pages::Tables;
use super::queued_step::{Part, QueuedStep};
use crate::frame::SegmentSlots;
use crate::run::Run;
use crate::state::loaded_plan::Constants;

const MOST_RECORDINGS: usize = 512;
/// A key is forgotten once between one and two times this many others have been seen since.
const MOST_SIGHTINGS: usize = 4096;
/// When there is no room, a recording gives way only if it has gone unused for this many look-ups. Else more keys than fit
/// would each be recorded again and again, which costs more than queueing their steps.
const IDLE_LOOKUPS: u64 = 16 * MOST_RECORDINGS as u64;
/// The most that a key holds of an input on the host.
const LARGEST_HOST_INPUT: usize = 1 << 10;
/// A replay copies its inputs and outputs. This many bytes take about as long as a launch.
const BYTES_PER_LAUNCH: usize = 4 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    /// These two are addresses. A recording keeps the first from being used again, and the plan that has it has the second.
    constants: usize,
    program: usize,
    step: u32,
    stream: Stream,
    keeps_pages: bool,
    inputs: SmallVec<[u8; 128]>,
}

/// Where a replay gets one of its segment's outputs.
enum Output {
    Same(Value),
    /// The recording gives it.
    Next,
    /// It is the input in pages that has this number.
    Past(usize),
    /// It is that input with its new positions.
    Grown(usize),
}

struct Recorded {
    recording: Box<dyn Recording>,
    outputs: Vec<Output>,
    tables: Tables,
    /// How many positions each input in pages gains.
    growth: Vec<usize>,
}

/// The inputs that a replay must be given.
#[derive(Default)]
struct Given {
    copied: Vec<Tensor>,
    paged: Vec<Tensor>,
}

struct Known {
    /// `None` if the segment cannot be recorded, or is not worth it.
    recorded: Option<Recorded>,
    constants: Weak<Constants>,
    last_use: u64,
}

#[derive(Default)]
pub(super) struct Replays {
    known: HashMap<Key, Known>,
    /// The keys seen once, lately and before that.
    seen: [HashSet<Key>; 2],
    lookups: u64,
}

/// The key's part for the inputs, and those that a replay must be given. Gives `None` if one cannot be part of a key.
fn describe(segment: &Segment, slots: &SegmentSlots<'_>, gpu: Device) -> Option<(SmallVec<[u8; 128]>, Given)> {
    let (mut key, mut given) = (SmallVec::new(), Given::default());
    for (input, value) in segment.inputs.iter().zip(slots.inputs()) {
        key.push(u8::from(value.is_set()));
        if !value.is_set() {
            continue;
        }
        let tensor = value.as_tensor().filter(|tensor| tensor.dtype() != DType::String)?;
        let is_paged = Paged::on_gpu(tensor).is_some();
        key.extend([tensor.dtype() as u8, tensor.layout() as u8, u8::from(tensor.device() == gpu), is_paged.into()]);
        for number in [tensor.shape().len()].iter().chain(tensor.shape()) {
            key.extend_from_slice(&number.to_ne_bytes());
        }
        if input.reads_elements && tensor.device() == gpu {
            if is_paged { &mut given.paged } else { &mut given.copied }.push(tensor.clone());
        } else if input.reads_elements {
            key.extend_from_slice(Some(tensor).filter(|it| it.byte_len() <= LARGEST_HOST_INPUT)?.as_bytes().ok()?);
        }
    }
    Some((key, given))
}

impl Replays {
    /// Queues the segment as one replay and ends its steps, or fails the run. If it says no, it has done neither.
    pub fn replay(
        &mut self,
        on: &mut GpuStream<'_>,
        run: &Arc<Run>,
        segment: &Segment,
        slots: SegmentSlots<'_>,
    ) -> bool {
        let Some(constants) = run.binding().constants().filter(|_| !run.has_steps_watched()) else { return false };
        let Some((inputs, given)) = describe(segment, &slots, on.device) else { return false };
        let program = std::ptr::from_ref(run.program()).addr();
        let key = Key {
            constants: Arc::as_ptr(constants).addr(),
            program,
            step: segment.steps.start,
            stream: on.stream,
            keeps_pages: run.page_budget().is_some(),
            inputs,
        };
        self.lookups += 1;
        if !self.is_current(&key) && self.has_repeated(&key) && self.has_room() {
            let recorded = record(on, run, segment, &slots, &given);
            self.known.retain(|_, known| known.is_current());
            self.known.insert(key.clone(), Known { recorded, constants: Arc::downgrade(constants), last_use: 0 });
        }
        let Some(known) = self.known.get_mut(&key) else { return false };
        known.last_use = self.lookups;
        let Some(recorded) = &known.recorded else { return false };
        let mut held = Vec::new();
        let replayed = recorded.queue(on, QueuedStep::new(run, segment.steps.start, Part::Whole), &given, &mut held);
        on.hold(held.into_iter().chain(given.copied).chain(given.paged).map(Value::from).collect());
        match replayed {
            Ok(outputs) => slots.end(outputs.into_iter()),
            // The steps need less memory one by one, and can wait for it.
            Err(failure) if failure.kind == ErrorKind::OutOfMemory => return false,
            Err(failure) => run.control().fail(failure),
        }
        true
    }

    fn is_current(&self, key: &Key) -> bool {
        self.known.get(key).is_some_and(Known::is_current)
    }

    fn has_repeated(&mut self, key: &Key) -> bool {
        if self.seen.iter().any(|seen| seen.contains(key)) {
            return true;
        }
        if self.seen[0].len() >= MOST_SIGHTINGS {
            self.seen = [HashSet::new(), std::mem::take(&mut self.seen[0])];
        }
        !self.seen[0].insert(key.clone())
    }

    fn has_room(&mut self) -> bool {
        if self.known.len() >= MOST_RECORDINGS {
            self.known.retain(|_, known| known.is_current() && known.last_use + IDLE_LOOKUPS > self.lookups);
        }
        self.known.len() < MOST_RECORDINGS
    }

    /// Drops the recordings whose weights have gone.
    pub fn trim(&mut self) {
        self.known.retain(|_, known| known.is_current());
    }

    /// Drops all recordings, for their memory.
    pub fn clear(&mut self) {
        *self = Replays::default();
    }
}

impl Recorded {
    /// Gives the segment's outputs. The caller must hold the inputs, and what this adds to `held`.
    fn queue(
        &self,
        on: &mut GpuStream<'_>,
        origin: Arc<dyn Origin>,
        given: &Given,
        held: &mut Vec<Tensor>,
    ) -> Result<Vec<Value>, Failure> {
        for input in &given.copied {
            held.push(on.queue_join(origin.clone(), input)?.unwrap_or_else(|| input.clone()));
        }
        let (grown, words) = self.tables.fill(on, &origin, &given.paged, &self.growth)?;
        held.extend(words);
        let made = on.gpu.replay(on.stream, origin, &*self.recording, held);
        held.extend(grown.iter().chain(made.iter().flatten()).cloned());
        let mut made = made?.into_iter();
        let value = |output: &Output| match output {
            Output::Same(value) => Some(value.clone()),
            Output::Next => made.next().map(Value::from),
            Output::Past(number) => Some(given.paged[*number].clone().into()),
            Output::Grown(number) => Some(grown[*number].clone().into()),
        };
        Ok(self.outputs.iter().filter_map(value).collect())
    }
}

impl Known {
    fn is_current(&self) -> bool {
        self.constants.strong_count() > 0 && self.recorded.as_ref().is_none_or(|it| !it.recording.is_outdated())
    }
}

/// Any failure is left for the steps to meet again, as they are queued one by one.
fn record(
    on: &mut GpuStream<'_>,
    run: &Arc<Run>,
    segment: &Segment,
    slots: &SegmentSlots<'_>,
    given: &Given,
) -> Option<Recorded> {
    let tables = Tables::of(&given.paged);
    let inputs = Vec::from_iter(given.copied.iter().cloned().chain(tables.blank()));
    let outputs = on.gpu.begin_capture(on.stream, &inputs).ok().and_then(|mut placeholders| {
        let mut values: HashMap<u32, Value> =
            segment.constants.iter().copied().zip(slots.constants().cloned()).collect();
        let words = placeholders.split_off(given.copied.len()).pop();
        let (mut placeholders, mut numbers) = (placeholders.into_iter(), 0..);
        for (input, value) in segment.inputs.iter().zip(slots.inputs()) {
            let value = match value.as_tensor().filter(|it| input.reads_elements && it.device() == on.device) {
                Some(it) if Paged::on_gpu(it).is_some() => {
                    tables.stand_in(numbers.next()?, words.as_ref()?, it.shape())?.into()
                }
                Some(_) => placeholders.next()?.into(),
                None => value.clone(),
            };
            values.insert(input.slot, value);
        }
        on.is_capturing = true;
        contain_panic(|| Ok(queue_steps(on, run, segment, values))).ok()?.ok()
    });
    on.is_capturing = false;
    let (mut made, mut growth) = (Vec::new(), vec![0; given.paged.len()]);
    let sort = |value: Value| {
        let Some(tensor) = value.as_tensor().filter(|tensor| tensor.device() == on.device) else {
            return Output::Same(value);
        };
        let Some((number, count)) = tables.source_of(tensor) else {
            made.push(tensor.clone());
            return Output::Next;
        };
        growth[number] = count.max(growth[number]);
        if count == 0 { Output::Past(number) } else { Output::Grown(number) }
    };
    let outputs = outputs.map(|outputs| Vec::from_iter(outputs.into_iter().map(sort)));
    let bytes: usize = inputs.iter().chain(&made).map(Tensor::byte_len).sum();
    let is_worth_it = outputs.is_some() && bytes <= BYTES_PER_LAUNCH * segment.steps.len();
    let recording = on.gpu.end_capture(is_worth_it.then_some(&made))?;
    Some(Recorded { recording, outputs: outputs?, tables, growth })
}

/// For each slot that the segment reads or writes, the last step that does.
fn last_uses(program: &Program, segment: &Segment) -> HashMap<u32, u32> {
    let uses = segment.steps.clone().flat_map(|step| {
        let (inputs, outputs) = program.slots_of(&program.steps[step as usize]);
        inputs.iter().chain(outputs).map(move |&slot| (slot, step))
    });
    uses.chain(segment.outputs.iter().map(|&slot| (slot, u32::MAX))).collect()
}

/// Queues the steps over values of their own, and gives the segment's outputs.
fn queue_steps(
    on: &mut GpuStream<'_>,
    run: &Arc<Run>,
    segment: &Segment,
    mut values: HashMap<u32, Value>,
) -> Result<Vec<Value>, Failure> {
    let last_uses = last_uses(run.program(), segment);
    for step in segment.steps.clone() {
        let (at, (reads, writes)) = (QueuedStep::new(run, step, Part::Whole), run.program().slots_of(run.step(step)));
        let inputs: Vec<_> = reads.iter().map(|slot| values[slot].clone()).collect();
        let outputs = match (&run.step(step).action, inputs.first().and_then(movable)) {
            (StepAction::Op(_), _) => on.queue_op(&at, &inputs)?,
            (_, Some(tensor)) if tensor.device().is_cpu() => vec![on.queue_copy_in(at, tensor)?.into()],
            _ => inputs,
        };
        values.extend(writes.iter().copied().zip(outputs));
        reads.iter().chain(writes).filter(|slot| last_uses[slot] == step).for_each(|slot| drop(values.remove(slot)));
    }
    Ok(segment.outputs.iter().map(|slot| values[slot].clone()).collect())
}
