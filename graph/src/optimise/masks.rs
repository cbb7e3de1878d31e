//! Moves a `Where` that turns flags into numbers ahead of the slice that gives it those flags, if many do the same.
//!
//! Each layer of an exported decoder cuts the one mask to the length of its own keys, and then makes a bias of that. Nothing proves
//! those lengths equal, so the work cannot be shared as it stands.

use std::collections::HashMap;

use ringmail_ops::SchemaInternals;
use ringmail_ops::facts::Fact;
use ringmail_ops::traits::Kind;

use super::sizes::follows_from_weights;
use crate::infer::Facts;
use crate::ir::{Ir, Node, NodeId};

/// Fewer may well take small parts of the mask, which would then cost more as a whole.
const FEWEST_SLICES: usize = 4;

/// Says whether it has moved any. Those that it has then repeat each other's work.
pub(super) fn choose_before_slicing(ir: &mut Ir, facts: &mut Facts) -> bool {
    if !ir.nodes.iter().any(|node| node.traits().kind == Kind::Where) {
        return false;
    }
    let (writers, is_of_weights) = (ir.writers(), follows_from_weights(ir));
    let mut needs: Vec<usize> = ir.versions.iter().map(|version| version.kept.into()).collect();
    ir.nodes.iter().flat_map(|node| &node.inputs).for_each(|&input| needs[input as usize] += 1);
    let mut is_awaited = vec![false; ir.nodes.len()];
    ir.nodes.iter().flat_map(|node| &node.after).for_each(|&awaited| is_awaited[awaited as usize] = true);
    let is_free = |id: NodeId| {
        let Node { schema, after, .. } = &ir.nodes[id as usize];
        after.is_empty() && !is_awaited[id as usize] && schema.as_ref().is_some_and(|it| !it.is_host_output(0))
    };

    let mut groups = HashMap::<_, Vec<[NodeId; 2]>>::new();
    for (id, choice) in (0..).zip(&ir.nodes).filter(|(_, node)| node.traits().kind == Kind::Where) {
        let &[flags, yes, no] = &choice.inputs[..] else { continue };
        let Some((source, slice)) = writers[flags as usize].map(|it| (it, &ir.nodes[it as usize])) else { continue };
        let place = (choice.device, choice.stream);
        if !matches!(slice.traits().kind, Kind::Slice(_)) || (slice.device, slice.stream) != place {
            continue;
        }
        let (mask, is_private) = (slice.inputs[0], needs[flags as usize] == 1 && is_free(id) && is_free(source));
        let is_single = |it| facts.of(it).len() == Some(1) && Some(facts.of(it).dims.len()) <= facts.of(mask).rank();
        if is_private && !is_of_weights[mask as usize] && is_single(yes) && is_single(no) {
            groups.entry((mask, yes, no, place)).or_default().push([source, id]);
        }
    }
    let mut pairs = Vec::from_iter(groups.into_values().filter(|group| group.len() >= FEWEST_SLICES).flatten());
    pairs.sort_unstable();
    for [slice, choice] in pairs.iter().map(|pair| pair.map(|id| id as usize)) {
        let (mask, result) = (ir.nodes[slice].inputs[0], ir.nodes[choice].outputs[0]);
        let whole = ir.add_version(ir.versions[result as usize].name.clone());
        facts.set(whole, Fact::new(facts.of(result).dtype, facts.of(mask).dims.iter().copied()));
        (ir.nodes[choice].inputs[0], ir.nodes[choice].outputs[0]) = (mask, whole);
        (ir.nodes[slice].inputs[0], ir.nodes[slice].outputs[0]) = (whole, result);
    }
    if !pairs.is_empty() {
        ir.sort();
    }
    !pairs.is_empty()
}
