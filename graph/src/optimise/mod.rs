//! The optimiser: passes that make a net faster and keep its meaning. `docs/kernels.md` lists what they do.
//!
//! It knows no device, and only keeps nodes of different devices apart. It goes by the facts that inference has found and by
//! what ops [say of themselves](ringmail_ops::traits).
//!
//! A fusion is a pattern in `patterns`, and an op in [`ringmail_ops::builtin::fused`].

mod dead;
mod expansions;
mod graph;
mod masks;
mod matching;
mod patterns;
mod recurrent;
mod repeats;
mod sizes;
mod slices;
#[cfg(test)]
mod tests;

pub(crate) use dead::{drop_dead_nodes, find_needed};
pub(crate) use graph::Graph;
use ringmail_ops::facts::Symbols;

use crate::Net;
use crate::infer::Facts;
use crate::ir::Ir;

/// Ops that look like a fusion and were left apart.
#[derive(Clone, Debug, PartialEq)]
pub struct NearMiss {
    /// The op from which the pattern was looked for, in the outermost net.
    pub op: usize,
    /// It names that op and the fusion, and gives the reason.
    pub words: String,
}

/// Takes out the work that no run needs: what is known already, what is done twice, and the results and the
/// positions that nothing reads.
pub(crate) fn simplify(ir: &mut Ir, net: &Net, facts: &mut Facts, symbols: &Symbols) {
    let mut sizes = sizes::EntrySizes::new(ir, facts, symbols);
    sizes.replace_arithmetic(ir, facts);
    repeats::share_repeated_work(ir, net, facts);
    drop_dead_nodes(ir);
    dead::drop_unused_outputs(ir);
    expansions::move_down(ir, facts);
    slices::move_up(ir, facts, symbols, &mut sizes);
    sizes.finish(ir);
    if masks::choose_before_slicing(ir, facts) {
        repeats::share_repeated_work(ir, net, facts);
        drop_dead_nodes(ir);
    }
}

/// Puts fused ops in place of the nodes that match a pattern, and has weights packed.
pub(crate) fn fuse(graph: &mut Graph<'_>) -> Vec<NearMiss> {
    let mut near_misses = Vec::new();
    for (name, find) in patterns::ALL {
        for id in 0..graph.node_count() {
            let Ok(anchor) = graph.site(id) else { continue };
            let op = graph.node(id).origin;
            let mut note = |label: String, why: &str| {
                near_misses.push(NearMiss { op: op as usize, words: format!("{label} is not fused as {name}: {why}") });
            };
            match find(graph, anchor).and_then(|proposal| Ok((graph.place_for(&proposal.matched)?, proposal))) {
                Ok((place, proposal)) => {
                    proposal.matched.left_out.iter().for_each(|(left, why)| note(graph.label(*left), why));
                    graph.apply(proposal, place);
                }
                Err(matching::Miss::Near(why)) => note(graph.label(id), &why),
                Err(matching::Miss::Unlike) => {}
            }
        }
    }
    recurrent::pack_weights(graph);
    near_misses
}
