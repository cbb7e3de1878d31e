//! Predicts a run from its finished program, so that fusion, copies and added waits all count.
//!
//! The CPU's workers take ready tasks by rank and see each through. A GPU takes kernels and copies as they come, each
//! after the launch latency. Weights are in place before the run.

use std::ops::Range;
use std::time::Duration;

use ringmail_devices::Device;
use ringmail_ops::SchemaInternals;
use ringmail_ops::exec::Slot;

use super::Choice;
use super::machine::Kind;
use super::problem::{HEADROOM, HOME, Processor};
use super::replay::{Work, replay};
use super::shapes::Finding;
use super::survey::Survey;
use crate::plan::{Bound, Lists};
use crate::program::{Folded, Program, StepAction};

/// The most memory that one run has in use on a device, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The device.
    pub device: Device,
    staying: f64,
    passing: f64,
    /// What a run copies to it and from it.
    copied: f64,
    pub(super) capacity: f64,
}

impl Memory {
    /// The bytes of the weights, and of one run.
    pub fn needed(&self) -> f64 {
        self.staying + self.passing
    }

    /// For how many runs at once there is room. A GPU works on only a few, and keeps of the others what comes and goes.
    fn room_for_runs(&self) -> usize {
        const AT_ONCE: f64 = 4.0;
        let (free, passing) = (self.capacity - self.staying, self.passing * HEADROOM);
        let rest = free - AT_ONCE * passing;
        (if rest > 0.0 { AT_ONCE + rest / self.copied.min(passing) } else { free / passing }) as usize
    }

    pub(super) fn is_tight(&self) -> bool {
        self.staying + self.passing * HEADROOM > self.capacity
    }
}

/// What is expected when runs overlap.
#[derive(Clone, Copy, Debug)]
pub struct Overlap {
    /// How many runs at once keep every device busy, as far as there is memory for them.
    pub runs: usize,
    /// The time from the end of one to the end of the next.
    pub interval: Duration,
}

/// What is expected of a run of a net that was placed automatically.
#[derive(Clone, Debug)]
pub struct Forecast {
    /// How long it takes.
    pub time: Duration,
    /// When each of the net's ops runs. One that runs ahead of the runs, or not at all, is at zero.
    pub spans: Vec<Range<Duration>>,
    /// What was compared and what was known, in sentences.
    pub notes: Vec<String>,
    /// That of each GPU in use.
    pub memory: Vec<Memory>,
    /// It is there if the ops were placed for throughput.
    pub overlap: Option<Overlap>,
}

/// What one slot holds.
#[derive(Clone, Copy)]
struct Held {
    at: usize,
    bytes: f64,
    /// Whether it is a weight, or a copy of one.
    is_resident: bool,
    writer: Option<usize>,
}

fn duration(nanos: f64) -> Duration {
    Duration::from_nanos(nanos as u64)
}

fn parents_of_steps(program: &Program) -> Lists {
    let mut children = Lists::default();
    for task in &program.tasks {
        (task.steps.start + 1..task.steps.end).for_each(|next| children.push(&[next]));
        let tasks = [program.local_children(task), program.handed_children(task), program.far_children(task)];
        let first_step = |&child: &u32| program.tasks[child as usize].steps.start;
        children.push(&tasks.into_iter().flatten().map(first_step).collect::<Vec<_>>());
    }
    children.reversed()
}

struct Model<'a> {
    survey: &'a Survey,
    program: &'a Program,
    kinds: Vec<Kind<'a>>,
    slots: Vec<Held>,
}

impl Model<'_> {
    fn is_copy(&self, step: usize) -> bool {
        matches!(self.program.steps[step].action, StepAction::Copy(_))
    }

    fn processor_of(&self, step: usize) -> usize {
        let device = match self.program.steps[step].action {
            StepAction::Copy(to) => to,
            _ => self.program.tasks[self.program.details[step].task as usize].device,
        };
        self.survey.processors[&device]
    }

    /// Notes where a step's outputs are, and gives its work. The units are the processors, then their queues of copies.
    fn add_step(&mut self, index: usize) -> Work {
        let (problem, step, at) = (&self.survey.problem, &self.program.steps[index], self.processor_of(index));
        let ((inputs, outputs), details) = (self.program.slots_of(step), &self.program.details[index]);
        let (source, is_copy) = (inputs.first().map(|&slot| self.slots[slot as usize]), self.is_copy(index));
        for (position, &output) in outputs.iter().enumerate() {
            let known = problem.blobs.get(output as usize).map(|blob| blob.bytes);
            let is_on_host = details.schema.as_deref().is_some_and(|schema| schema.is_host_output(position));
            self.slots[output as usize] = Held {
                at: if is_on_host { HOME } else { at },
                bytes: known.or(source.map(|source| source.bytes)).unwrap_or(0.0),
                is_resident: is_copy && source.is_some_and(|source| source.is_resident),
                writer: Some(index),
            };
        }
        if let Some(source) = source.filter(|_| is_copy) {
            let link = problem.link(source.at, at);
            let time = if source.is_resident { 0.0 } else { link.busy_time(source.bytes) };
            return Work {
                unit: problem.processors.len() + link.queue(source.at, at),
                delay: 0.0,
                time,
                priority: 0.0,
            };
        }
        let kind = problem.processors[at].kind;
        let costs = details.members.iter().map(|&op| {
            let job = &problem.jobs[op as usize];
            if job.costs[kind].is_finite() { job.costs[kind] } else { job.least_cost() }
        });
        let launches = details.members.iter().filter(|&&op| self.survey.findings[op as usize] != Finding::OnlyViews);
        let (latency, launches) = (self.kinds[kind].launch_latency(), launches.count());
        let time = (costs.fold(0.0, |sum, cost| sum + cost) - latency * launches as f64).max(0.0);
        Work { unit: at, delay: if launches > 0 { latency } else { 0.0 }, time, priority: 0.0 }
    }

    /// Gives the CPU's work its ranks, and delays what waits for another host.
    fn add_priorities_and_latencies(&self, works: &mut [Work], parents: &Lists) {
        let mut ranks = vec![0.0f64; works.len()];
        for (index, work) in works.iter_mut().enumerate().rev() {
            let (at, task) = (self.processor_of(index), &self.program.tasks[self.program.details[index].task as usize]);
            ranks[index] += work.time;
            if work.unit == at && task.device.gpu_index().is_none() {
                work.priority = if task.steps.start as usize == index { ranks[index] } else { f64::INFINITY };
            }
            let latency_from = |from: usize| self.survey.problem.link(from, at).latency;
            let mut latency = if parents.of(index).is_empty() { latency_from(HOME) } else { 0.0 };
            // The copies that it waits for have already crossed, with the news of their writers.
            let has_copies = parents.of(index).iter().any(|&parent| self.is_copy(parent as usize));
            for parent in parents.of(index).iter().map(|&parent| parent as usize) {
                ranks[parent] = ranks[parent].max(ranks[index]);
                latency = latency.max(if has_copies { 0.0 } else { latency_from(self.processor_of(parent)) });
            }
            work.delay += latency;
        }
    }

    fn memory(&self, spans: &[(f64, f64)]) -> Vec<Memory> {
        let mut last_uses = vec![0.0f64; self.slots.len()];
        for (step, &(_, end)) in self.program.steps.iter().zip(spans) {
            let (inputs, outputs) = self.program.slots_of(step);
            inputs.iter().chain(outputs).for_each(|&slot| last_uses[slot as usize] = last_uses[slot as usize].max(end));
        }
        let empty = |(&device, processor): (&Device, &Processor)| Memory {
            device,
            staying: 0.0,
            passing: 0.0,
            copied: 0.0,
            capacity: processor.capacity,
        };
        let mut memory: Vec<Memory> =
            self.survey.devices.iter().zip(&self.survey.problem.processors).map(empty).collect();
        for step in (0..self.program.steps.len()).filter(|&step| self.is_copy(step)) {
            let source = self.slots[self.program.slots_of(&self.program.steps[step]).0[0] as usize];
            [source.at, self.processor_of(step)].into_iter().for_each(|at| memory[at].copied += source.bytes);
        }
        let mut changes = Vec::new();
        for ((held, slot), last_use) in self.slots.iter().zip(&self.program.slots).zip(last_uses) {
            match held.writer {
                _ if memory[held.at].capacity.is_infinite() => {}
                Some(writer) if !held.is_resident && slot.reads != Slot::PINNED => {
                    changes.extend([(spans[writer].0, held.bytes, held.at), (last_use, -held.bytes, held.at)]);
                }
                _ => memory[held.at].staying += held.bytes,
            }
        }
        changes.sort_by(|one, other| one.0.total_cmp(&other.0).then(one.1.total_cmp(&other.1)));
        let mut levels = vec![0.0; memory.len()];
        for (_, change, at) in changes {
            levels[at] += change;
            memory[at].passing = memory[at].passing.max(levels[at]);
        }
        memory.retain(|memory| memory.needed() > 0.0);
        memory
    }
}

impl Choice {
    /// `program` is that of the whole net, on all hosts.
    pub(in crate::plan) fn forecast(&self, program: &Program, folded: &[Folded], bound: &[Bound]) -> Forecast {
        let (survey, problem) = (&*self.survey, &self.survey.problem);
        // What no step writes is an input, a weight, or folded from weights.
        let from_outside = |slot: usize| {
            let blob = problem.blobs.get(slot);
            let is_resident = blob.is_none_or(|blob| blob.stays || blob.writer.is_some());
            Held { at: HOME, bytes: blob.map_or(0.0, |blob| blob.bytes), is_resident, writer: None }
        };
        let mut slots: Vec<Held> = (0..program.slots.len()).map(from_outside).collect();
        // What the optimiser has made of weights, such as several matrices side by side, is as large as those are.
        for op in folded {
            if let Some(&made) = op.outputs.first().filter(|&&slot| slot as usize >= problem.blobs.len()) {
                slots[made as usize].bytes = op.inputs.iter().map(|&slot| slots[slot as usize].bytes).sum();
            }
        }
        for copy in bound {
            slots[copy.slot as usize] = Held { at: survey.processors[&copy.device], ..slots[copy.source as usize] };
        }
        let mut model = Model { survey, program, kinds: survey.machine.kinds().collect(), slots };
        let mut works: Vec<Work> = (0..program.steps.len()).map(|step| model.add_step(step)).collect();
        let parents = parents_of_steps(program);
        model.add_priorities_and_latencies(&mut works, &parents);
        let lanes = problem.processors.iter().map(|processor| processor.lanes);
        let lanes: Vec<usize> = lanes.chain(std::iter::repeat_n(1, 2 * problem.processors.len())).collect();
        let mut loads = vec![0.0; lanes.len()];
        works.iter().for_each(|work| loads[work.unit] += work.time / lanes[work.unit] as f64);
        let played = replay(&works, &parents, lanes);

        let (mut time, mut spans) = (0.0f64, vec![Range::default(); problem.jobs.len()]);
        for (step, (details, &(start, end))) in program.details.iter().zip(&played).enumerate() {
            time = time.max(end + problem.link(model.processor_of(step), HOME).latency);
            details.members.iter().for_each(|&op| spans[op as usize] = duration(start)..duration(end));
        }
        let (memory, busiest) = (model.memory(&played), loads.into_iter().fold(1.0, f64::max));
        // A GPU works on several runs by turns, and they then move on together, so each stage needs several.
        let wanted = if survey.writes_state { 1 } else { (time / busiest).ceil().min(1e6) as usize * 4 + 4 };
        let runs = memory.iter().map(Memory::room_for_runs).fold(wanted, usize::min).max(1);
        let overlap = Some(Overlap { runs, interval: duration(busiest.max(time / runs as f64)) });
        Forecast { time: duration(time), spans, notes: Vec::new(), memory, overlap }
    }
}
