//! Removes what nothing needs.

use crate::ir::{Ir, Node};

/// Whether each node and each version is needed, if the nodes that `may_drop` are not needed for their own sake.
pub(crate) fn find_needed(ir: &Ir, may_drop: fn(&Node) -> bool) -> (Vec<bool>, Vec<bool>) {
    let mut is_needed: Vec<bool> = ir.versions.iter().map(|version| version.kept).collect();
    let mut is_live = vec![false; ir.nodes.len()];
    for (id, node) in ir.nodes.iter().enumerate().rev() {
        is_live[id] |= !may_drop(node) || node.outputs.iter().any(|&output| is_needed[output as usize]);
        if is_live[id] {
            node.inputs.iter().for_each(|&input| is_needed[input as usize] = true);
            node.after.iter().for_each(|&awaited| is_live[awaited as usize] = true);
        }
    }
    (is_live, is_needed)
}

/// Removes the pure nodes that nothing reads or waits for.
pub(crate) fn drop_dead_nodes(ir: &mut Ir) {
    let (is_live, _) = find_needed(ir, Node::is_pure);
    if is_live.contains(&false) {
        ir.rearrange((0..ir.nodes.len() as u32).filter(|&id| is_live[id as usize]).collect());
    }
}

/// Spares ops the optional outputs that nothing reads.
pub(super) fn drop_unused_outputs(ir: &mut Ir) {
    let is_used = ir.used_versions();
    for node in ir.nodes.iter_mut().filter(|node| node.outputs.len() > 1) {
        if node.traits().has_optional_outputs && node.outputs[1..].iter().all(|&output| !is_used[output as usize]) {
            node.outputs.truncate(1);
        }
    }
}
