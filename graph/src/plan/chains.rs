//! Drops redundant waits, and strings nodes into chains.

use ringmail_devices::DeviceInternals;

use super::lists::{Lists, sort_unique};
use crate::NetType;
use crate::ir::{Ir, NodeId};

/// How far back in the list pruning knows every ancestor.
const WINDOW: u32 = u128::BITS;

/// The waits of each node, less most of those that a longer path implies.
///
/// Two cheap tests find them. Each node knows exactly which of the `WINDOW` nodes before it are its ancestors. For
/// longer reaches the nodes are covered by paths, and of several parents on one path only the last matters.
pub(super) fn pruned_parents(ir: &Ir, writers: &[Option<NodeId>], net_type: NetType) -> Lists {
    let mut pruned = Lists::default();
    if net_type != NetType::Parallel {
        (0..ir.nodes.len() as NodeId).for_each(|id| pruned.push(id.checked_sub(1).as_slice()));
        return pruned;
    }
    // Bit d - 1 stands for the node d places earlier.
    let mut near_ancestors: Vec<u128> = Vec::with_capacity(ir.nodes.len());
    let mut path_of: Vec<usize> = Vec::with_capacity(ir.nodes.len());
    let mut path_ends: Vec<NodeId> = Vec::new();
    let mut path_seen_by: Vec<NodeId> = Vec::new();
    let mut parents = Vec::new();
    for (node, id) in ir.nodes.iter().zip(0..) {
        parents.clear();
        parents.extend(node.inputs.iter().filter_map(|&input| writers[input as usize]));
        parents.extend(&node.after);
        sort_unique(&mut parents);
        parents.reverse();

        let mut ancestors = 0u128;
        parents.retain(|&parent| {
            let distance = id - parent;
            let on_later_path = std::mem::replace(&mut path_seen_by[path_of[parent as usize]], id) == id;
            let is_ancestor = distance <= WINDOW && ancestors >> (distance - 1) & 1 == 1;
            ancestors |= (near_ancestors[parent as usize] << 1 | 1).checked_shl(distance - 1).unwrap_or(0);
            !on_later_path && !is_ancestor
        });
        near_ancestors.push(ancestors);

        let open_path = parents.iter().find(|&&parent| path_ends[path_of[parent as usize]] == parent);
        let path = open_path.map_or(path_ends.len(), |&parent| path_of[parent as usize]);
        if path == path_ends.len() {
            path_ends.push(id);
            path_seen_by.push(id);
        }
        path_ends[path] = id;
        path_of.push(path);
        parents.reverse();
        pruned.push(&parents);
    }
    pruned
}

/// For each node, the one before it in its chain. `awaits_host` tells of nodes that must start a chain.
pub(super) fn predecessors(ir: &Ir, parents: &Lists, awaits_host: &[bool]) -> Vec<Option<NodeId>> {
    let mut child_counts = vec![0u32; ir.nodes.len()];
    parents.iter().flatten().for_each(|&parent| child_counts[parent as usize] += 1);
    let predecessor = |(id, parents): (usize, &[u32])| {
        let &[parent] = parents else { return None };
        let (before, node) = (&ir.nodes[parent as usize], &ir.nodes[id]);
        let may_follow =
            before.device == node.device.own_cpu() || (before.device, before.stream) == (node.device, node.stream);
        (child_counts[parent as usize] == 1 && may_follow && !awaits_host[id]).then_some(parent)
    };
    parents.iter().enumerate().map(predecessor).collect()
}
