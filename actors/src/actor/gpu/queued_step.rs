//! Ties work on a GPU to the step it is for.

use std::sync::Arc;
use std::time::Duration;

use ringmail_devices::{Cost, Failure, Origin, Position, Stream, TensorInternals, Value};
use ringmail_graph::program::{Program, StepAction};
use ringmail_ops::builtin::planned::{FromPages, ToStandard};
use ringmail_ops::exec::{self, contain_panic};
use ringmail_ops::{Host, Locate, Op, OpError, OpErrorInternals, SerialHost};

use crate::run::Run;

/// Which of a step's work.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Whole,
    /// One op of a fused step's expansion, by its index there.
    Member(u32),
    /// The conversion of an input of such an op to the standard layout.
    Conversion,
    /// The copy of an input that is in pages.
    FromPages,
}

/// One step of one run, as queued work knows it.
pub(super) struct QueuedStep {
    pub run: Arc<Run>,
    pub step: u32,
    pub part: Part,
}

fn explain(program: &Program, step: u32, part: Part, error: OpError) -> Failure {
    let error = match (part, &program.details[step as usize].fusion) {
        (Part::Member(member), Some(fusion)) => error.in_member(fusion.members[member as usize].position),
        _ => error,
    };
    program.explain(step, error)
}

impl QueuedStep {
    pub fn new(run: &Arc<Run>, step: u32, part: Part) -> Arc<QueuedStep> {
        Arc::new(QueuedStep { run: run.clone(), step, part })
    }

    pub fn explain(&self, error: OpError) -> Failure {
        explain(self.run.program(), self.step, self.part, error)
    }

    /// As [`explain`](Self::explain), for a recording, which must not keep the run.
    pub fn explainer(&self) -> Locate {
        let (program, step, part) = (self.run.shared_program().clone(), self.step, self.part);
        Arc::new(move |error| explain(&program, step, part, error))
    }

    pub fn host(&self, now: Duration) -> SerialHost {
        SerialHost::new(self.run.services().memory().clone(), self.run.seed(), now)
            .stopped_by(self.run.control().clone())
    }

    /// The op whose kernel this is, and how many outputs it has.
    pub fn op_and_outputs(&self) -> (&dyn Op, usize) {
        let (program, step) = (self.run.program(), self.run.step(self.step));
        match (self.part, &program.details[self.step as usize].fusion, &step.action) {
            (Part::Conversion, ..) => (&ToStandard, 1),
            (Part::FromPages, ..) => (&FromPages, 1),
            (Part::Member(member), Some(fusion), _) => (&*fusion.members[member as usize].op, 1),
            (_, Some(fusion), _) => (&*fusion.op, program.slots_of(step).1.len()),
            (_, None, StepAction::Op(op)) => (&**op, program.slots_of(step).1.len()),
            _ => unreachable!("only an op has a kernel"),
        }
    }
}

impl Origin for QueuedStep {
    fn position(&self) -> Position {
        let part = match self.part {
            Part::Whole => 0,
            Part::Conversion => 1,
            Part::FromPages => 2,
            Part::Member(member) => 3 + member,
        };
        [self.step, part]
    }

    fn at(&self, [step, part]: Position) -> Arc<dyn Origin> {
        let part = match part {
            0 => Part::Whole,
            1 => Part::Conversion,
            2 => Part::FromPages,
            member => Part::Member(member - 3),
        };
        QueuedStep::new(&self.run, step, part)
    }

    fn run_twin(&self, inputs: &[Value], now: Duration) -> Result<(Vec<Value>, Cost), Failure> {
        let ((op, count), host, index) = (self.op_and_outputs(), self.host(now), self.run.step(self.step).origin);
        let outputs =
            contain_panic(|| exec::call(op, index, inputs, count, &host)).map_err(|error| self.explain(error))?;
        let read = if op.traits().reads_what_it_writes { &outputs } else { inputs };
        let bytes = read.iter().chain(&outputs).filter_map(Value::as_tensor).map(|it| it.byte_len() as u64).sum();
        Ok((outputs, Cost { stated: self.run.stated_cost(self.step, host.now() - now), flops: host.flops(), bytes }))
    }

    fn locate(&self, failure: Failure) -> Failure {
        self.run.program().locate(self.step, failure)
    }

    fn op(&self) -> Option<usize> {
        self.run.program().outer_op(self.step)
    }

    fn has_op_named(&self, name: &str) -> bool {
        let program = self.run.program();
        let own = program.details[self.step as usize].members.iter().map(|&op| &program.net.ops[op as usize]);
        let outer = self.op().and_then(|op| self.run.binding().plan().program.net.ops.get(op));
        own.chain(outer)
            .any(|def| def.name == name || def.op_type == name || def.outputs.iter().any(|it| &**it == name))
    }

    fn net_name(&self) -> Option<&str> {
        Some(&self.run.binding().plan().program.net.name)
    }

    fn run_number(&self) -> Option<u64> {
        self.run.number()
    }

    fn is_stopped(&self) -> bool {
        self.run.control().is_stopped()
    }

    fn wants_times(&self) -> bool {
        self.run.actors().history().is_some() || self.run.watch().is_some_and(|watch| watch.is_recording())
    }

    fn ran(&self, stream: Stream, start: Duration, end: Duration) {
        if let Some(watch) = self.run.watch() {
            watch.ran(self.step, stream, start, end);
        }
        if !self.is_stopped() {
            self.run.tuner().costs().note(self.step, end.saturating_sub(start));
        }
        if let Some(history) = self.run.actors().history() {
            let (program, id) = (self.run.program(), self.run.id());
            let (device, label) = (program.device_of(self.step), program.label(self.step));
            history.note(start, end, format_args!("{device} stream {stream} run {id} {label}"));
        }
    }
}
