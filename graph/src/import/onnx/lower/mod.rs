//! Turns one ONNX node, at its opset, into one op of our op set.
//!
//! Each family of ops has a table of [`rule`]s. A rule reads the [`Node`]'s attributes, sets the op's arguments, and
//! gives the type of our op. A node with an attribute that its rule did not look at is refused.

mod classical;
mod layers;
mod math;
mod node;
mod products;
mod random;
mod shaping;
mod signal;
mod values;
pub(super) mod vendor;

use std::collections::HashMap;

pub(super) use node::Node;
use ringmail_devices::DType;
use ringmail_ops::Arg;

use super::proto::{Attribute, Attributes};
use super::tensor::{element_type, is_half};
use crate::OpDef;
use crate::import::missing::Refusal;

/// The newest version of the standard opset that the rules were written for.
pub(super) const NEWEST_OPSET: i64 = 29;

/// The type of our op, or what the node needs and we lack.
type Lowered = Result<&'static str, Refusal>;

#[derive(Clone, Copy)]
pub(super) struct Rule {
    op_type: &'static str,
    since: i64,
    lower: fn(&mut Node<'_>) -> Lowered,
}

/// How to lower `op_type` from opset `since` on. An op of another domain is written `com.example.Op`.
const fn rule(op_type: &'static str, since: i64, lower: fn(&mut Node<'_>) -> Lowered) -> Rule {
    Rule { op_type, since, lower }
}

/// Lowers a node with no attributes to our op of the same name.
fn same(node: &mut Node<'_>) -> Lowered {
    Ok(node.op_type())
}

/// Lowers a node to our op of the same name, which takes these attributes as arguments.
fn keeping(node: &mut Node<'_>, attributes: &[&str]) -> Lowered {
    node.keep(attributes)?;
    same(node)
}

/// Lowers a node to our op of the same name, without the domain. The op checks the attributes, which are all its arguments.
fn keeping_all(node: &mut Node<'_>) -> Lowered {
    node.keep(&node.attribute_names())?;
    Ok(node.op_type().rsplit('.').next().unwrap_or_default())
}

pub(super) type Rules = HashMap<&'static str, Rule>;

pub(super) fn rules() -> Rules {
    let families = [
        values::RULES,
        math::RULES,
        random::RULES,
        signal::RULES,
        shaping::RULES,
        products::RULES,
        layers::RULES,
        classical::RULES,
    ];
    families.into_iter().flatten().map(|rule| (rule.op_type, *rule)).collect()
}

/// The ONNX ops that have a rule, each with the first opset from which it runs.
pub fn onnx_op_types() -> impl Iterator<Item = (&'static str, i64)> {
    rules().into_values().map(|rule| (rule.op_type, rule.since))
}

impl Rule {
    /// For one of our own ops, whose arguments are given as attributes.
    pub fn own(op_type: &'static str) -> Rule {
        rule(op_type, 1, keeping_all)
    }

    /// Sets the arguments of `def`, and gives the type of our op. An output that the rule adds has the empty name.
    pub fn apply(
        &self,
        opset: i64,
        attributes: &Attributes<'_>,
        def: &mut OpDef,
    ) -> Result<&'static str, Vec<Refusal>> {
        if opset < self.since {
            let Rule { op_type, since, .. } = self;
            return Err(vec![Refusal::new(format_args!("`{op_type}` of opset {opset} (it runs from {since} on)"))]);
        }
        let mut node = Node::new(self.op_type, opset, attributes, def);
        let op_type = (self.lower)(&mut node).map_err(|refusal| vec![refusal])?;
        node.finish().map(|()| op_type)
    }
}

/// The half type to which a node must round, although its result is held as float32.
pub(super) fn rounded_type(op_type: &str, attributes: &Attributes<'_>) -> Option<DType> {
    match attributes.iter().find(|(name, _)| op_type == "Cast" && *name == "to")? {
        (_, Attribute::Plain(Arg::Int(number))) => element_type(*number).ok().filter(|&dtype| is_half(dtype)),
        _ => None,
    }
}
