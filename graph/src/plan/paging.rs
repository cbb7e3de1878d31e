//! Finds the state of sessions that can stay in pages on a GPU.

use std::collections::HashMap;

use ringmail_ops::traits::Kind;

use super::{Port, Request};
use crate::infer::Appended;
use crate::program::{Program, StepAction};

/// The slots of the outputs that an op on a GPU makes by appending to their inputs, in order.
///
/// Nothing but the ops of that GPU may read the elements of either, as only they can follow a table of its pages.
pub(super) fn find(
    program: &Program,
    [inputs, outputs]: [&[Port]; 2],
    on_host: &[bool],
    request: &Request,
) -> Vec<u32> {
    if program.cpu_only || request.appended.is_empty() {
        return Vec::new();
    }
    let (mut readers, mut writers) = (HashMap::<u32, Vec<u32>>::new(), HashMap::new());
    for (step, number) in program.steps.iter().zip(0..) {
        let (read, written) = program.slots_of(step);
        if !matches!(&step.action, StepAction::Op(op) if op.traits().kind == Kind::Sizes) {
            read.iter().for_each(|&slot| readers.entry(slot).or_default().push(number));
        }
        writers.extend(written.iter().map(|&slot| (slot, number)));
    }
    let step = |number: u32| &program.steps[number as usize];
    let readers = |slot: u32| readers.get(&slot).map_or(&[][..], Vec::as_slice);
    let slot = |ports: &[Port], name: &str| ports.iter().find(|port| *port.name == *name).map(|port| port.slot);

    let paged = |Appended { input, output, axis }: &Appended| {
        let has_rows_first = request.rows.get(input).is_none_or(|&rows| rows == Some(0));
        let (input, output) = (slot(inputs, input)?, slot(outputs, output)?);
        let (writer, &[copy]) = (*writers.get(&output)?, readers(input)) else { return None };
        let (StepAction::Op(op), &StepAction::Copy(gpu)) = (&step(writer).action, &step(copy).action) else {
            return None;
        };
        let ((read, written), past) = (program.slots_of(step(writer)), program.slots_of(step(copy)).1[0]);
        let traits = op.traits();
        let is_pair = !matches!(traits.kind, Kind::Concat(_)) || read.len() == 2;
        let appends = traits.paging.appends.into_iter().flatten().filter(|_| is_pair);
        let mut appends = appends.map(|append| (read.get(append.past), written.get(append.output)));
        let is_op_there = |&it: &u32| matches!(step(it).action, StepAction::Op(_)) && program.device_of(it) == gpu;
        let stays =
            !gpu.is_cpu() && !on_host[input as usize] && readers(past).iter().chain(readers(output)).all(is_op_there);
        (*axis == 2 && has_rows_first && stays && appends.any(|it| it == (Some(&past), Some(&output))))
            .then_some(output)
    };
    let mut slots = Vec::from_iter(request.appended.iter().filter_map(paged));
    slots.sort_unstable();
    slots
}
