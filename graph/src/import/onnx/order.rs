//! The order of a graph's nodes. The standard wants writers before their readers, but some converters do not keep that.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::proto::{Attribute, Node};

/// Visits the names that a node reads, and those that its bodies take from outside themselves.
fn visit_reads<'m>(node: &'m Node, visit: &mut dyn FnMut(&'m str)) {
    node.inputs.iter().for_each(|name| visit(name));
    for (_, attribute) in &node.attributes {
        let Attribute::Graph(body) = attribute else { continue };
        let own: std::collections::HashSet<&str> = body.own_names().collect();
        let visit = &mut |name: &'m str| {
            if !own.contains(name) {
                visit(name);
            }
        };
        body.nodes.iter().for_each(|node| visit_reads(node, visit));
        body.outputs.iter().for_each(|output| visit(&output.name));
    }
}

/// The nodes' indexes: in the file's order, except that a node comes after those whose outputs it reads.
///
/// Nodes that wait for a cycle come last, where their inputs are found to be missing.
pub(super) fn running_order(nodes: &[Node]) -> Vec<usize> {
    let written = nodes.iter().enumerate().flat_map(|(index, node)| node.outputs.iter().map(move |it| (&**it, index)));
    let writers: HashMap<&str, usize> = written.filter(|(name, _)| !name.is_empty()).collect();
    let (mut readers, mut waits) = (vec![Vec::new(); nodes.len()], vec![0usize; nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        visit_reads(node, &mut |name| {
            if let Some(&writer) = writers.get(name) {
                readers[writer].push(index);
                waits[index] += 1;
            }
        });
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waits[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waits[reader] -= 1;
            ready.extend((waits[reader] == 0).then_some(Reverse(reader)));
        }
    }
    order.extend((0..nodes.len()).filter(|&index| waits[index] > 0));
    order
}
