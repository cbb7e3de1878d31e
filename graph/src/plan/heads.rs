//! Spares a run the inputs that only other outputs need, when a load names some of a model's outputs.

use ringmail_ops::SchemaInternals;

use super::Request;
use super::boundary::Ports;
use crate::Net;
use crate::ir::{Ir, Node};
use crate::optimise::find_needed;
use crate::stack::deeper;

/// Users' ops are never dropped.
fn is_built_in(node: &Node) -> bool {
    let in_bodies = || node.action.bodies().iter().all(|body| deeper(|| body.ir.nodes.iter().all(is_built_in)));
    node.schema.as_ref().is_none_or(|schema| schema.is_built_in()) && in_bodies()
}

/// Drops the inputs that a model's file declares and no output needs, with all that follows from them. Those that the load
/// names stay.
pub(super) fn drop_other_inputs(ir: &mut Ir, ports: &mut Ports, net: &Net, request: &Request) {
    if request.outputs.is_none() || request.skip_rewrites || net.input_types.is_empty() {
        return;
    }
    let (_, is_needed) = find_needed(ir, is_built_in);
    let mut is_lost = vec![false; ir.versions.len()];
    let is_spared = |name: &str| net.input_types.contains_key(name) && !request.inputs.iter().any(|it| it == name);
    for port in ports.inputs.extract_if(.., |port| !is_needed[port.slot as usize] && is_spared(&port.name)) {
        is_lost[port.slot as usize] = true;
        ports.unused_inputs.push(port.name);
    }
    if !is_lost.contains(&true) {
        return;
    }
    let mut kept = Vec::new();
    for (id, node) in (0..).zip(&ir.nodes) {
        let follows = node.inputs.iter().any(|&input| is_lost[input as usize]);
        node.outputs.iter().for_each(|&output| is_lost[output as usize] = follows);
        kept.extend((!follows).then_some(id));
    }
    // What is left of a dropped head may still wait for a part of it.
    for node in &mut ir.nodes {
        node.after.retain(|awaited| kept.binary_search(awaited).is_ok());
    }
    ir.rearrange(kept);
}
