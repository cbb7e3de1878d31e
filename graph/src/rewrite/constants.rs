//! Finds the pure ops that need not run every time, or at all.

use ringmail_ops::SchemaInternals;

use super::renumber_waits;
use crate::ir::{Ir, Node, NodeId};

/// Which pure ops may run ahead of the runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Folding {
    /// All whose inputs are constant.
    All,
    /// Only those without inputs. In a body that may never run, no other op may get the chance to fail.
    Literals,
}

pub(super) fn is_pure(node: &Node) -> bool {
    node.schema.as_ref().is_some_and(|schema| schema.is_pure())
}

/// Removes the pure nodes that nothing reads or waits for.
pub(super) fn drop_dead_nodes(ir: &mut Ir) {
    let mut is_needed: Vec<bool> = ir.versions.iter().map(|version| version.kept).collect();
    let mut is_live = vec![false; ir.nodes.len()];
    for (id, node) in ir.nodes.iter().enumerate().rev() {
        is_live[id] |= !is_pure(node) || node.outputs.iter().any(|&output| is_needed[output as usize]);
        if is_live[id] {
            node.inputs.iter().for_each(|&input| is_needed[input as usize] = true);
            node.after.iter().for_each(|&awaited| is_live[awaited as usize] = true);
        }
    }
    if !is_live.contains(&false) {
        return;
    }
    let count = |next: &mut NodeId, &is_live: &bool| Some(std::mem::replace(next, *next + NodeId::from(is_live)));
    let (new_ids, mut is_live): (Vec<NodeId>, _) = (is_live.iter().scan(0, count).collect(), is_live.iter());
    ir.nodes.retain(|_| is_live.next() == Some(&true));
    renumber_waits(&mut ir.nodes, &new_ids);
}

/// Marks the pure CPU nodes whose inputs are all constant.
///
/// A result that is itself constant is still computed in each run, with all that leads to it: such a net takes its
/// inputs from the workspace, and its work should have the workers, deadline and trace of a run.
pub(super) fn mark_foldable(ir: &mut Ir, folding: Folding) {
    let mut constant: Vec<bool> = ir.versions.iter().map(|version| version.constant).collect();
    let mut candidates = Vec::new();
    for (id, node) in ir.nodes.iter().enumerate() {
        if is_pure(node) && node.inputs.iter().all(|&input| constant[input as usize]) {
            node.outputs.iter().for_each(|&output| constant[output as usize] = true);
            candidates.push(id);
        }
    }
    let mut leads_to_result: Vec<bool> = ir.versions.iter().map(|version| version.kept).collect();
    for &id in candidates.iter().rev() {
        let node = &mut ir.nodes[id];
        if node.outputs.iter().any(|&output| leads_to_result[output as usize]) {
            node.inputs.iter().for_each(|&input| leads_to_result[input as usize] = true);
        } else {
            node.foldable |= node.device.is_cpu() && (folding == Folding::All || node.inputs.is_empty());
        }
    }
}

/// For each version, whether it is the same in every run and known ahead of them.
pub(super) fn constant_versions(ir: &Ir) -> Vec<bool> {
    let mut constant: Vec<bool> = ir.versions.iter().map(|version| version.constant).collect();
    for node in &ir.nodes {
        if node.foldable && node.after.is_empty() && node.inputs.iter().all(|&input| constant[input as usize]) {
            node.outputs.iter().for_each(|&output| constant[output as usize] = true);
        }
    }
    constant
}
