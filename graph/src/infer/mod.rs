//! Inference: each version's element type, rank and dimensions, before any run.
//!
//! It starts from what every run checks of the inputs, and from the [premises](Premise) about the weights. Each built-in op
//! then [deduces](ringmail_ops::Op::deduce) its outputs. Whatever cannot be told stays unknown.
//!
//! | Module | Job |
//! |---|---|
//! | `node` | The facts about one op's outputs |
//! | `bodies` | The way through `If` and `Loop` |
//! | `premises` | What a plan takes its weights to be |
//! | `row_axes` | Where the inputs and outputs have their rows |
//! | `rows` | The proof that a net keeps the rows of a batch apart |
//! | `marks` | What that proof knows of tensors that number rows or positions |
//! | `padding` | Where pasts of different lengths get their zeros |

mod bodies;
mod marks;
pub(crate) mod node;
pub(crate) mod padding;
mod premises;
mod row_axes;
mod rows;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::rc::Rc;

pub use padding::{Appended, Side};
pub use premises::{Premise, Weights};
use ringmail_ops::facts::{Doubt, Fact, Symbols};
use ringmail_ops::{OpError, SerialHost};
pub use row_axes::{Bits, Extent, InputKind, NamedRows, RowAxes};
pub use rows::Mixing;
pub(crate) use rows::check_apart;

use crate::Net;
use crate::ir::{Action, Ir, Node, VersionId};

/// What is known of the versions of one [`Ir`].
#[derive(Default)]
pub(crate) struct Facts {
    known: Vec<Option<Rc<Fact>>>,
    unknown: Rc<Fact>,
    /// Those of each body, by the index of its op.
    pub bodies: HashMap<u32, Vec<Facts>>,
    /// The first op that fails in every run that reaches it.
    pub failure: Option<(u32, OpError)>,
}

impl Facts {
    pub fn of(&self, version: VersionId) -> &Rc<Fact> {
        self.known.get(version as usize).and_then(Option::as_ref).unwrap_or(&self.unknown)
    }

    pub fn set(&mut self, version: VersionId, fact: impl Into<Rc<Fact>>) {
        if self.known.len() <= version as usize {
            self.known.resize(version as usize + 1, None);
        }
        self.known[version as usize] = Some(fact.into());
    }

    /// Whether a node is known to take its op's plain path, which only the CPU has and no pattern fits.
    pub fn is_plain(&self, node: &Node) -> bool {
        node.traits().is_plain_for(|index| self.of(*node.inputs.get(index)?).dtype)
    }

    /// The facts about a node's inputs, with `None` for an optional one that is absent.
    pub fn of_inputs(&self, ir: &Ir, node: &Node) -> smallvec::SmallVec<[Option<&Fact>; 4]> {
        node.inputs.iter().map(|&input| (!ir.is_absent(input)).then(|| &**self.of(input))).collect()
    }
}

/// What all of one net's inference shares.
#[derive(Default)]
pub(crate) struct Inference {
    pub symbols: Symbols,
    /// Whether to believe the shape rules of users' ops. No run checks those on the CPU, so they serve only for estimates.
    pub trusts_users: bool,
    /// Runs ops on small constants.
    host: SerialHost,
}

impl Inference {
    pub fn for_estimates() -> Inference {
        Inference { trusts_users: true, ..Inference::default() }
    }

    /// Adds to `facts`, which has the versions that come from outside, those that the nodes write.
    pub fn follow(&self, ir: &Ir, net: &Net, facts: Facts) -> Facts {
        self.follow_within(ir, net, facts, 0)
    }

    /// `loops` is how many loops the nodes are inside.
    fn follow_within(&self, ir: &Ir, net: &Net, mut facts: Facts, loops: usize) -> Facts {
        for node in &ir.nodes {
            let outputs = match &node.action {
                Action::Op(op) => {
                    let outcome = self.deduce(&**op, node, &facts.of_inputs(ir, node));
                    if let Some(Doubt::Fails(error)) = outcome.doubt {
                        facts.failure.get_or_insert((node.origin, error));
                        continue;
                    }
                    outcome.outputs.into_iter().map(Rc::new).collect()
                }
                Action::If(_) | Action::Loop(_) => {
                    let (outputs, bodies) = self.follow_bodies(node, &net.ops[node.origin as usize], &facts, loops);
                    facts.bodies.insert(node.origin, bodies);
                    outputs
                }
            };
            node.outputs.iter().zip(outputs).for_each(|(&output, fact)| facts.set(output, fact));
        }
        facts
    }
}
