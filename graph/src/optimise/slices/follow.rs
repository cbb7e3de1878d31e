//! From the positions of an op's output to those of its inputs.

use std::sync::Arc;

use ringmail_devices::DType;
use ringmail_ops::Op;
use ringmail_ops::builtin::shape::views::Reshape;
use ringmail_ops::facts::{AxisMap, AxisSource, Dim, Dims, Fact, FactContext};
use ringmail_ops::traits::{Kind, NewShape};

use super::{Member, NewInput, Place, Region, Search, is_product};
use crate::ir::{Node, NodeId};

/// Keeps the search linear in the size of the net.
const MOST_INPUTS: usize = 16;

impl Search<'_, '_> {
    /// The node as a member of a region whose positions its output has at `place`, if it keeps them apart.
    pub(super) fn follow(&self, id: NodeId, place: Place, region: &Region) -> Option<Member> {
        let member = match self.ir.nodes[id as usize].traits().new_shape {
            Some(reshape) => self.follow_reshape(id, reshape, place, region)?,
            None => self.follow_map(id, place)?,
        };
        self.may_be_equal(&member.equal).then_some(member)
    }

    /// What an op's rule says of its first output, given these inputs.
    fn deduce(&self, node: &Node, inputs: &[Option<Fact>]) -> Option<(Fact, AxisMap)> {
        let inputs: Vec<_> = inputs.iter().map(Option::as_ref).collect();
        let cx = FactContext::new(self.symbols, &inputs, node.outputs.len());
        node.op()?.deduce(&cx).ok()?;
        let (mut outputs, map) = cx.finish();
        Some((outputs.swap_remove(0), map))
    }

    fn follow_map(&self, id: NodeId, place: Place) -> Option<Member> {
        let node = &self.ir.nodes[id as usize];
        let mut facts: Vec<_> = self.facts.of_inputs(self.ir, node).into_iter().map(Option::<&Fact>::cloned).collect();
        if facts.len() > MOST_INPUTS || facts.iter().flatten().any(|fact| fact.is_open) {
            return None;
        }
        let (_, map) = self.deduce(node, &facts)?;
        let source @ AxisSource::Input { .. } = map.root(*map.outputs[0].get(place.axis)?) else { return None };
        let (len, other_len) = (self.facts.of(node.outputs[0]).dims[place.axis], self.symbols.size());
        let mut member = Member { id, output_axis: Some(place.axis), ..Member::default() };
        for (input, fact) in facts.iter_mut().enumerate().filter_map(|(input, fact)| Some((input, fact.as_mut()?))) {
            let mut axes = (0..fact.dims.len()).filter(|&axis| map.root(AxisSource::Input { input, axis }) == source);
            let Some(axis) = axes.next() else { continue };
            if axes.next().is_some() || !self.may_cut(node, input, axis) {
                return None;
            }
            member.inputs.push((input, Place { axis, ..place }));
            member.equal.push((fact.dims[axis], len));
            *fact = fact.without_content();
            fact.dims[axis] = other_len;
        }
        // The map holds for the lengths that it was made for. An op that is told a length, as `Expand` is, may fit no other.
        let (shorter, _) = self.deduce(node, &facts)?;
        (shorter.dims.get(place.axis) == Some(&other_len)).then_some(member)
    }

    fn may_cut(&self, node: &Node, position: usize, axis: usize) -> bool {
        let (version, fact) = (node.inputs[position], self.facts.of(node.inputs[position]));
        // A product's weights and bias must stay constant, to be packed and fused.
        let is_weight = self.is_of_weights[version as usize] && (is_product(node) || axis + 1 == fact.dims.len());
        // An index that is out of range is an error wherever it lies.
        let may_be_indices =
            matches!(fact.dtype, None | Some(DType::I64 | DType::I32)) && !matches!(node.traits().kind, Kind::Cast(_));
        !is_weight && !may_be_indices
    }

    /// A reshape has no map. The positions lie where as many elements lie outside them as in its output.
    fn follow_reshape(&self, id: NodeId, reshape: NewShape<'_>, place: Place, region: &Region) -> Option<Member> {
        let (node, symbols) = (&self.ir.nodes[id as usize], self.symbols);
        let (old, new) = (self.facts.of(node.inputs[0]), self.facts.of(node.outputs[0]));
        let whole: Dims = match reshape.wanted {
            Some(wanted) => wanted.iter().copied().map(Dim::Known).collect(),
            None => self.facts.of(node.inputs[1]).elements()?,
        };
        let product = |dims: &[Dim]| symbols.product(dims.iter().copied());
        let quotient = |a, b| {
            let quotient = symbols.div(a, b);
            if self.trial.value(quotient) == Some(1) { Dim::ONE } else { quotient }
        };
        let outside = symbols.mul(product(&new.dims[..place.axis]), place.groups);
        let reaches_positions =
            |axis: &usize| self.trial.value(product(&old.dims[..=*axis])) > self.trial.value(outside);
        let axis = (0..old.rank()?).find(reaches_positions)?;
        let groups = quotient(outside, product(&old.dims[..axis]));
        let (parts, total) = (symbols.mul(groups, region.len), product(&old.dims));
        let equal = vec![
            (symbols.mul(product(&old.dims[..axis]), groups), outside),
            (symbols.mul(parts, quotient(old.dims[axis], parts)), old.dims[axis]),
            (total, product(&new.dims)),
            // A size of zero in a request would mean something else.
            (symbols.min(total, Dim::ONE), Dim::ONE),
        ];

        let mut cut = new.dims.clone();
        cut[place.axis] = region.shorten(symbols, cut[place.axis]);
        let new_inputs = vec![NewInput { position: 1, is_scalar: false, cut, whole }];
        let new_op: Arc<dyn Op> = Arc::new(Reshape { wanted: None, allow_zero: reshape.allow_zero });
        let (inputs, output_axis) = (vec![(0, Place { axis, groups })], Some(place.axis));
        Some(Member { id, inputs, output_axis, new_inputs, new_op: Some(new_op), equal })
    }
}
