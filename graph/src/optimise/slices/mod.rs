//! Moves a slice up through the ops before it, so that they compute only the positions that it reads.
//!
//! Those ops are the slice's **region**. Each keeps the positions apart, and is read by nothing but the slice and the region.
//! What the region reads from outside is [cut](ringmail_ops::builtin::planned::Cut) to the positions.
//!
//! Inference can seldom prove that the lengths along the way are equal, as any of them might be zero, or one and broadcast. So
//! each run finds out from the shapes of its inputs. If they are not, nothing is cut, and the ops do just what the net says.
//!
//! | Module | Job |
//! |---|---|
//! | `start` | The ops that read a few positions of an axis |
//! | `follow` | From the positions of an op's output to those of its inputs |
//! | `rewrite` | The cuts, and the new shapes and bounds |

mod follow;
mod rewrite;
mod start;

use std::sync::Arc;

use ringmail_ops::Op;
use ringmail_ops::facts::{Dim, Dims, Symbols, Trial};
use ringmail_ops::traits::Kind;

use self::rewrite::Rewriter;
use super::sizes::{EntrySizes, follows_from_weights};
use crate::infer::Facts;
use crate::ir::{Ir, Node, NodeId};

/// What each free size is taken to be, to see which axes go together and whether a slice is short. It has many divisors.
const TRIAL_SIZE: usize = 480;

/// Where a tensor has the positions along which a slice cuts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    axis: usize,
    /// How many times the axis goes through them, which is more than once if a reshape has merged it with those before it.
    groups: Dim,
}

/// What the readers of a version need of it.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    /// The positions of the region with this number.
    Part(usize, Place),
    Whole,
}

/// An input of integers that an op gets in place of its own.
struct NewInput {
    position: usize,
    is_scalar: bool,
    /// The elements in a run that cuts, and in any other.
    cut: Dims,
    whole: Dims,
}

/// The slice, or an op of its region.
#[derive(Default)]
struct Member {
    id: NodeId,
    /// The inputs that have the positions, each by its index.
    inputs: Vec<(usize, Place)>,
    /// Where the output has them. The slice's own does not change.
    output_axis: Option<usize>,
    new_inputs: Vec<NewInput>,
    /// The op in a form that reads those, if it had them as arguments.
    new_op: Option<Arc<dyn Op>>,
    /// Pairs of sizes that are equal in a run that cuts.
    equal: Vec<(Dim, Dim)>,
}

struct Region {
    /// How many positions there are, and which of them are read.
    len: Dim,
    first: Dim,
    count: Dim,
    /// The slice and then its region, in the reverse of the net's order.
    members: Vec<Member>,
    /// Without a product there is too little to gain for the copies that cuts make.
    has_product: bool,
}

/// What the search for regions goes by.
struct Search<'a, 's> {
    ir: &'a Ir,
    facts: &'a Facts,
    symbols: &'a Symbols,
    trial: &'a Trial<'s>,
    is_of_weights: Vec<bool>,
}

fn is_product(node: &Node) -> bool {
    matches!(
        node.traits().kind,
        Kind::MatMul
            | Kind::Gemm { .. }
            | Kind::MatMulInteger
            | Kind::BlockProduct { .. }
            | Kind::FullyConnected { .. }
            | Kind::Conv(_)
    )
}

pub(super) fn move_up(ir: &mut Ir, facts: &mut Facts, symbols: &Symbols, sizes: &mut EntrySizes<'_>) {
    if !ir.nodes.iter().any(is_product) {
        return;
    }
    let trial = sizes.trial(TRIAL_SIZE);
    let search = Search { ir, facts, symbols, trial: &trial, is_of_weights: follows_from_weights(ir) };
    let mut regions = search.regions();
    regions.retain(|region| region.has_product);
    if !regions.is_empty() {
        Rewriter { ir, facts, symbols, sizes, trial: &trial }.apply(&regions);
    }
}

impl Search<'_, '_> {
    /// Goes backwards, so that all the readers of a version have had their say before its writer is looked at.
    fn regions(&self) -> Vec<Region> {
        let at_end = self.ir.versions.iter().map(|version| if version.kept { Need::Whole } else { Need::Nothing });
        let (mut regions, mut needs) = (Vec::<Region>::new(), at_end.collect::<Vec<_>>());
        for (id, node) in self.ir.nodes.iter().enumerate().rev() {
            let number = self.enter(id as NodeId, &mut regions, &needs);
            for (position, &input) in node.inputs.iter().enumerate() {
                let part = number.and_then(|number| {
                    let (_, place) = regions[number].members.last()?.inputs.iter().find(|it| it.0 == position)?;
                    Some(Need::Part(number, *place))
                });
                let (need, own) = (&mut needs[input as usize], part.unwrap_or(Need::Whole));
                *need = if *need == Need::Nothing || *need == own { own } else { Need::Whole };
            }
        }
        regions
    }

    /// Adds a node to a region or starts one with it, if it can, and gives the region's number.
    fn enter(&self, id: NodeId, regions: &mut Vec<Region>, needs: &[Need]) -> Option<usize> {
        let node = &self.ir.nodes[id as usize];
        let (&output, others) = node.outputs.split_first()?;
        let has_one_use = others.iter().all(|&other| needs[other as usize] == Need::Nothing);
        let fact = self.facts.of(output);
        if !has_one_use || !node.is_pure() || fact.has_content() || self.is_of_weights[output as usize] {
            return None;
        }

        let mut own = None;
        if let Need::Part(number, place) = needs[output as usize] {
            let region = &mut regions[number];
            // In `x[:, 0][:, :8]` the first slice is the one that can save work.
            own = (!region.has_product && place.axis + 1 == fact.dims.len()).then(|| self.start(id)).flatten();
            if own.is_none()
                && let Some(member) = self.follow(id, place, region)
            {
                region.members.push(member);
                region.has_product |= is_product(node);
                return Some(number);
            }
        }
        regions.push(own.or_else(|| self.start(id))?);
        Some(regions.len() - 1)
    }

    /// Whether a run can tell that these are equal, and they are at the trial size.
    fn may_be_equal(&self, pairs: &[(Dim, Dim)]) -> bool {
        pairs.iter().all(|&(a, b)| a == b || self.trial.value(a).is_some_and(|a| Some(a) == self.trial.value(b)))
    }
}
