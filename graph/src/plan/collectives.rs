//! Spreads a collective over the GPUs of its blobs, so that each link carries only its share.
//!
//! Each input, with the output at its position, is a **rank**. For a sum, every rank cuts its tensor into chunks and owns some
//! of them. It gets those from all the others, and adds them in the order of the ranks, as the op itself does. In an
//! all-reduce each rank then fetches every sum. The copies are the planner's usual ones, so they overlap with other ops.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ringmail_devices::Device;
use ringmail_ops::Op;
use ringmail_ops::builtin::Identity;
use ringmail_ops::builtin::math::sums::Sum;
use ringmail_ops::builtin::planned::{Chunk, JoinChunks};
use ringmail_ops::builtin::shape::concat::Concat;
use ringmail_ops::traits::{Collective, Kind};

use super::place::{Placement, Reason};
use crate::infer::Facts;
use crate::ir::{Ids, Ir, Node, NodeId, VersionId};
use crate::{Net, OpDef};

/// With two chunks for each rank, one is added while the other is copied. More would only add to the copies' latency.
const CHUNKS_OF_RANK: usize = 2;
/// Tensors of fewer elements take less time to copy than their chunks take to queue.
const LEAST_LEN: usize = 1 << 14;

fn collective(node: &Node) -> Option<Collective> {
    if let Kind::Collective(collective) = node.traits().kind { Some(collective) } else { None }
}

/// The ops that are collectives of tensors which are known to be small.
pub(super) fn small_ones(ir: &Ir, facts: &Facts) -> HashSet<u32> {
    let is_small = |node: &&Node| {
        let source = if let Some(Collective::Broadcast(root)) = collective(node) { root } else { 0 };
        facts.of(node.inputs[source]).len().is_some_and(|len| len < LEAST_LEN)
    };
    ir.nodes.iter().filter(|node| collective(node).is_some()).filter(is_small).map(|node| node.origin).collect()
}

/// Makes the nodes that take one collective's place.
struct Spreader<'a> {
    ir: &'a mut Ir,
    node: &'a Node,
    ranks: &'a [Device],
}

impl Spreader<'_> {
    fn push(&mut self, rank: usize, op: impl Op, inputs: &[VersionId], outputs: &[VersionId]) {
        let waits = inputs.iter().any(|input| self.node.inputs.contains(input));
        let after = if waits { self.node.after.clone() } else { Ids::new() };
        let helper = Node::helper(Arc::new(op), inputs, outputs, self.node.origin);
        self.ir.nodes.push(Node { device: self.ranks[rank], after, ..helper });
    }

    /// A version that is named after a rank's input.
    fn version(&mut self, rank: usize) -> VersionId {
        self.ir.add_version(self.ir.versions[self.node.inputs[rank] as usize].name.clone())
    }

    /// Cuts the tensors of `sources`, and has each chunk's owner combine them. Gives each source's outline, and the results.
    fn reduce<O: Op>(&mut self, sources: &[usize], combine: impl Fn() -> O) -> (Vec<VersionId>, Vec<VersionId>) {
        let (ranks, count) = (self.ranks.len(), self.ranks.len() * CHUNKS_OF_RANK);
        let outlines: Vec<_> = sources.iter().map(|&rank| self.version(rank)).collect();
        let mut chunks = vec![Vec::new(); count];
        for turn in 0..count {
            for (&rank, &outline) in sources.iter().zip(&outlines) {
                // Each rank serves the next one first and itself last, so that all links are busy from the start.
                let index = (rank + turn + 1) % ranks * CHUNKS_OF_RANK + turn / ranks;
                let outputs = [self.version(rank), outline];
                self.push(
                    rank,
                    Chunk { index, count },
                    &[self.node.inputs[rank]],
                    &outputs[..if turn == 0 { 2 } else { 1 }],
                );
                chunks[index].push((rank, outputs[0]));
            }
        }
        let results: Vec<_> = (0..count).map(|index| self.version(index / CHUNKS_OF_RANK)).collect();
        for index in (0..CHUNKS_OF_RANK).flat_map(|round| (round..count).step_by(CHUNKS_OF_RANK)) {
            chunks[index].sort_unstable();
            let inputs: Vec<_> = chunks[index].iter().map(|&(_, chunk)| chunk).collect();
            self.push(index / CHUNKS_OF_RANK, combine(), &inputs, &[results[index]]);
        }
        (outlines, results)
    }

    /// The last nodes that it adds write the outputs, one for each rank.
    fn spread(&mut self, collective: Collective) {
        let (node, all) = (self.node, Vec::from_iter(0..self.ranks.len()));
        let (outlines, chunks) = match collective {
            Collective::AllReduce | Collective::ReduceScatter => self.reduce(&all, || Sum),
            Collective::Broadcast(root) => self.reduce(&[root], || Identity),
            Collective::AllGather => Default::default(),
        };
        for (rank, &output) in node.outputs.iter().enumerate() {
            let (rows, own) = match collective {
                Collective::AllGather => {
                    self.push(rank, Concat { axis: 0, add_axis: true }, &node.inputs, &[output]);
                    continue;
                }
                Collective::Broadcast(root) if rank == root => {
                    self.push(rank, Identity, &[node.inputs[root]], &[output]);
                    continue;
                }
                Collective::ReduceScatter => (Some(all.len()), &chunks[rank * CHUNKS_OF_RANK..][..CHUNKS_OF_RANK]),
                _ => (None, &chunks[..]),
            };
            let inputs = [&[outlines[0], outlines[rank % outlines.len()]], own].concat();
            self.push(rank, JoinChunks { rows }, &inputs, &[output]);
        }
    }
}

/// For each version, the GPU that writes it and the first that reads it. A collective counts as neither.
fn gpus_of_versions(ir: &Ir) -> Vec<[Option<Device>; 2]> {
    let mut gpus = vec![[None; 2]; ir.versions.len()];
    for node in ir.nodes.iter().filter(|node| node.device.gpu_index().is_some() && collective(node).is_none()) {
        node.outputs.iter().for_each(|&output| gpus[output as usize][0] = Some(node.device));
        node.inputs.iter().for_each(|&input| _ = gpus[input as usize][1].get_or_insert(node.device));
    }
    gpus
}

/// The device of each rank, if the collective is to be spread over them.
fn ranks(node: &Node, def: &OpDef, is_small: bool, gpus: &[[Option<Device>; 2]]) -> Option<Vec<Device>> {
    let kind = collective(node).filter(|_| !def.pinned && def.stream.is_none() && def.device != Some(Device::CPU))?;
    let device = |(rank, (&input, &output)): (usize, (&VersionId, &VersionId))| {
        let ([writer, input_reader], [_, reader]) = (gpus[input as usize], gpus[output as usize]);
        let is_filled = matches!(kind, Collective::Broadcast(root) if root != rank);
        reader.filter(|_| is_filled).or(writer).or(reader).or(input_reader).unwrap_or(node.device)
    };
    let ranks: Vec<_> = node.inputs.iter().zip(&node.outputs).enumerate().map(device).collect();
    let count = ranks.iter().filter(|rank| !rank.is_cpu()).collect::<HashSet<_>>().len();
    let is_worth_it = match kind {
        Collective::AllReduce => count >= 2 && !is_small,
        // One on the CPU may be of strings.
        Collective::Broadcast(_) => count >= 3 && !is_small && !node.device.is_cpu(),
        // These have no kernel as a whole.
        Collective::AllGather | Collective::ReduceScatter => count >= 1,
    };
    (is_worth_it && ranks.iter().chain([&node.device]).all(|rank| rank.host().is_none())).then_some(ranks)
}

/// Spreads the collectives of the outermost net, apart from the `small` ones and those that insist on their device.
/// Returns whether it has spread any. Their copies are then best made in the order in which their chunks are written.
pub(super) fn spread(ir: &mut Ir, net: &Net, small: &HashSet<u32>, placements: &mut [Placement]) -> bool {
    if ir.nodes.iter().all(|node| collective(node).is_none()) {
        return false;
    }
    let mut gpus = gpus_of_versions(ir);
    let mut ends = HashMap::<NodeId, std::ops::Range<NodeId>>::new();
    for (mut node, id) in std::mem::take(&mut ir.nodes).into_iter().zip(0..) {
        node.after = node.after.iter().flat_map(|awaited| ends[awaited].clone()).collect();
        let (origin, is_small) = (node.origin as usize, small.contains(&node.origin));
        let count =
            match collective(&node).and_then(|kind| Some((kind, ranks(&node, &net.ops[origin], is_small, &gpus)?))) {
                Some((kind, ranks)) => {
                    Spreader { ir, node: &node, ranks: &ranks }.spread(kind);
                    node.outputs.iter().zip(&ranks).for_each(|(&output, &rank)| gpus[output as usize][0] = Some(rank));
                    let first_end = ir.nodes.len() - ranks.len();
                    ir.nodes[first_end].members = node.members;
                    if let Some(placement) = placements.get_mut(origin) {
                        *placement = Placement { device: ranks[0], reason: Reason::Spread };
                    }
                    ranks.len() as NodeId
                }
                None => {
                    ir.nodes.push(node);
                    1
                }
            };
        ends.insert(id, ir.nodes.len() as NodeId - count..ir.nodes.len() as NodeId);
    }
    ir.nodes.len() > ends.len()
}
