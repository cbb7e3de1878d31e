//! One way to place a net, and how a plan is made to follow it.

use std::collections::HashMap;
use std::sync::Arc;

use ringmail_devices::Device;

use super::list::{Booking, Schedule};
use super::problem::HOME;
use super::survey::{Basis, Survey};
use crate::ir::{Ir, Node, NodeId};
use crate::plan::place::{Placement, Why};
use crate::program::{Program, Task};
use crate::{Net, NetType};

/// A device for each op of a net, and perhaps an order.
pub struct Choice {
    pub(super) survey: Arc<Survey>,
    bookings: Vec<Booking>,
    /// The processor that has every op that it can run, if the net is not spread.
    pub(super) sole: Option<usize>,
    pub(super) is_staged: bool,
    is_ordered: bool,
}

impl Choice {
    pub(super) fn spread(survey: &Arc<Survey>, Schedule { bookings, .. }: Schedule) -> Choice {
        let mut choice = Choice { survey: survey.clone(), bookings, sole: None, is_staged: false, is_ordered: false };
        // Each host plans its part anew, in the net's order.
        choice.is_ordered = survey.net_type == NetType::Parallel && !choice.uses_other_hosts();
        choice
    }

    pub(super) fn staged(survey: &Arc<Survey>, bookings: Vec<Booking>) -> Choice {
        Choice { survey: survey.clone(), bookings, sole: None, is_staged: true, is_ordered: false }
    }

    pub(super) fn sole(survey: &Arc<Survey>, at: usize) -> Choice {
        let kind = survey.problem.processors[at].kind;
        let bookings = survey.problem.jobs.iter().map(|job| Booking {
            processor: job.fixed.unwrap_or(if job.costs[kind].is_finite() { at } else { HOME }),
            ..Booking::default()
        });
        Choice {
            survey: survey.clone(),
            bookings: bookings.collect(),
            sole: Some(at),
            is_staged: false,
            is_ordered: false,
        }
    }

    pub(super) fn uses_other_hosts(&self) -> bool {
        self.bookings.iter().any(|booking| self.survey.devices[booking.processor].host().is_some())
    }

    /// The work for each lane of the busiest processor.
    pub(super) fn least_time(&self) -> f64 {
        let problem = &self.survey.problem;
        let mut loads = vec![0.0; problem.processors.len()];
        for (job, booking) in problem.jobs.iter().zip(&self.bookings) {
            let processor = &problem.processors[booking.processor];
            loads[booking.processor] += job.costs[processor.kind] / processor.lanes as f64;
        }
        loads.into_iter().fold(0.0, f64::max)
    }

    /// Moves the nodes, which are still one for each op, to their devices.
    pub(in crate::plan) fn place(
        &self,
        net: &Net,
        ir: &mut Ir,
        placements: &mut [Placement],
        gpus: &mut Vec<(Device, String)>,
    ) {
        let Survey { problem, devices, .. } = &*self.survey;
        let has_gpus = devices.iter().any(|device| device.gpu_index().is_some());
        for (id, (job, booking)) in problem.jobs.iter().zip(&self.bookings).enumerate() {
            if job.fixed.is_some() {
                continue;
            }
            let device = devices[booking.processor];
            let why = match booking.full {
                Some(full) => Why::Full(devices[full]),
                _ if has_gpus && job.costs.iter().skip(1).all(|cost| cost.is_infinite()) => Why::Unable,
                _ if self.sole.is_some() => Why::Alone,
                _ if self.is_staged => Why::Staged,
                _ => Why::Soonest,
            };
            (ir.nodes[id].device, placements[id]) = (device, Placement::chosen(device, why));
            if !device.is_cpu() && !gpus.iter().any(|(known, _)| *known == device) {
                gpus.push((device, net.ops[id].label(id)));
            }
        }
    }

    /// Has a stage's work queued only once the stage before it has ended.
    ///
    /// Many runs are in flight, and share a GPU's streams. One that waited on a stream would hold up those behind it.
    pub(in crate::plan) fn hold_back_stages(&self, program: &mut Program) {
        let is_fed = |task: &&mut Task| self.is_staged && task.far_parents > 0 && task.device.gpu_index().is_some();
        program.tasks.iter_mut().filter(is_fed).for_each(|task| task.awaits_host = true);
    }

    /// Sorts the nodes by when they should end, and has each wait for the one before it in its lane. Returns whether it did.
    ///
    /// A GPU would otherwise take ready work in any order. The CPU's workers follow the critical path by themselves, and
    /// cope better with wrong costs, so they are given lanes only where the costs are more than estimates.
    pub(in crate::plan) fn impose_order(&self, ir: &mut Ir) -> bool {
        if !self.is_ordered {
            return false;
        }
        let Survey { problem, devices, bases, .. } = &*self.survey;
        let booking = |node: &Node| node.members.last().map(|&op| &self.bookings[op as usize]);
        sort_nodes(ir, |node| booking(node).map_or(0.0, |booking| booking.end));

        let is_sure = bases.iter().all(|basis| matches!(basis, Basis::Measured | Basis::Stated));
        let mut lasts = HashMap::new();
        for (node, id) in ir.nodes.iter_mut().zip(0..) {
            let Some(&Booking { processor, lane, .. }) = booking(node) else { continue };
            let is_on_gpu = !node.device.is_cpu();
            if node.device == devices[processor] && (is_sure || is_on_gpu) {
                node.after.extend(lasts.insert((processor, lane), id));
                if is_on_gpu && problem.processors[processor].lanes > 1 {
                    // Lanes would take each other's streams. Users number theirs from zero.
                    node.stream.get_or_insert(u32::MAX - lane as u32);
                }
            }
        }
        true
    }
}

/// Sorts the nodes by `end`, but never ahead of one that they wait for.
fn sort_nodes(ir: &mut Ir, end: impl Fn(&Node) -> f64) {
    let (writers, mut ends) = (ir.writers(), Vec::<f64>::with_capacity(ir.nodes.len()));
    for node in &ir.nodes {
        let parents = node.inputs.iter().filter_map(|&input| writers[input as usize]).chain(node.after.iter().copied());
        ends.push(parents.map(|parent| ends[parent as usize]).fold(end(node), f64::max));
    }
    let mut order: Vec<NodeId> = (0..ir.nodes.len() as NodeId).collect();
    order.sort_by_key(|&id| ends[id as usize].to_bits());
    ir.rearrange(order);
}
