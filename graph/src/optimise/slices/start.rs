//! The ops that read a few positions of an axis.

use std::sync::Arc;

use ringmail_ops::Op;
use ringmail_ops::builtin::shape::selections::StridedSlice;
use ringmail_ops::facts::{Dim, Dims};
use ringmail_ops::traits::Kind;

use super::{Member, NewInput, Place, Region, Search};
use crate::ir::{Node, NodeId};

/// Bounds beyond this stand for the end of an axis, and would overflow in a formula.
const MOST_BOUND: u64 = i32::MAX as u64;

fn resolve(axis: i64, rank: usize) -> Option<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&axis| axis < rank)
}

impl Search<'_, '_> {
    /// The region of a node that reads at most half of an axis, with no other member yet.
    pub(super) fn start(&self, id: NodeId) -> Option<Region> {
        let node = &self.ir.nodes[id as usize];
        let data = *node.inputs.first()?;
        if self.is_of_weights[data as usize] || self.facts.of(data).is_open {
            return None;
        }
        match node.traits().kind {
            Kind::Gather { axis, wraps } => self.start_at_gather(id, axis, wraps),
            Kind::Slice(bounds) => {
                let [starts, ends, axes, steps] = bounds.map(|list| list.map(<[i64]>::to_vec));
                self.start_at_slice(id, StridedSlice { starts, ends, axes, steps })
            }
            _ => None,
        }
    }

    fn start_at_gather(&self, id: NodeId, axis: i64, wraps: bool) -> Option<Region> {
        let node = &self.ir.nodes[id as usize];
        let indices = Some(self.facts.of(node.inputs[1])).filter(|it| it.len() == Some(1))?;
        let index = indices.elements()?[0].known().filter(|&index| index >= 0 || wraps)?;
        let mut region = self.region(id, resolve(axis, self.facts.of(node.inputs[0]).dims.len())?, index, 1)?;
        // The first and the last position have the same index after the cut.
        if !matches!(index, 0 | -1) {
            let [cut, whole] = [0, index].map(|index| Dims::from_elem(Dim::Known(index), 1));
            region.members[0].new_inputs.push(NewInput { position: 1, is_scalar: indices.dims.is_empty(), cut, whole });
        }
        Some(region)
    }

    fn start_at_slice(&self, id: NodeId, slice: StridedSlice) -> Option<Region> {
        let node = &self.ir.nodes[id as usize];
        let (starts, ends) = (self.numbers(node, 1, &slice.starts)??, self.numbers(node, 2, &slice.ends)??);
        let axes = self.numbers(node, 3, &slice.axes)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = self.numbers(node, 4, &slice.steps)?.unwrap_or_else(|| vec![1; starts.len()]);
        if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] {
            return None;
        }
        let result = self.facts.of(node.outputs[0]);
        let (at, count, mut region) = (0..starts.len()).filter(|&at| steps[at] == 1).find_map(|at| {
            let axis = resolve(axes[at], result.rank()?)?;
            let count = self.trial.value(result.dims[axis])?;
            let mut region = self.region(id, axis, starts[at], count)?;
            region.members[0].equal.push((result.dims[axis], region.count));
            Some((at, count, region))
        })?;

        if StridedSlice::span(count as usize, starts[at], ends[at], 1) != (0, count as usize) {
            for (position, bounds, new) in [(1, starts, 0), (2, ends, count)] {
                let whole: Dims = bounds.into_iter().map(Dim::Known).collect();
                let mut cut = whole.clone();
                cut[at] = Dim::Known(new);
                region.members[0].new_inputs.push(NewInput { position, is_scalar: false, cut, whole });
            }
            let op: Arc<dyn Op> = Arc::new(StridedSlice { starts: None, ends: None, ..slice });
            region.members[0].new_op = Some(op);
        }
        Some(region)
    }

    /// The numbers of an argument or an input, if they are known. The inner `None` is for a list that is not given.
    fn numbers(&self, node: &Node, position: usize, arg: &Option<Vec<i64>>) -> Option<Option<Vec<i64>>> {
        match node.inputs.get(position).filter(|&&input| !self.ir.is_absent(input)) {
            Some(&input) => {
                self.facts.of(input).elements()?.into_iter().map(Dim::known).collect::<Option<_>>().map(Some)
            }
            None => Some(arg.clone()),
        }
    }

    /// A negative `start` counts from the end.
    fn region(&self, id: NodeId, axis: usize, start: i64, count: i64) -> Option<Region> {
        let (symbols, len) = (self.symbols, *self.facts.of(self.ir.nodes[id as usize].inputs[0]).dims.get(axis)?);
        if start.unsigned_abs() >= MOST_BOUND || !(1..=self.trial.value(len)? / 2).contains(&count) {
            return None;
        }
        let (first, least) =
            if start < 0 { (symbols.add(len, Dim::Known(start)), -start) } else { (Dim::Known(start), start + count) };
        // An axis with no more positions than are read is left as it is.
        let least = Dim::Known(least.max(count + 1));
        let (inputs, equal) = (vec![(0, Place { axis, groups: Dim::ONE })], vec![(symbols.min(len, least), least)]);
        let members = vec![Member { id, inputs, equal, ..Member::default() }];
        Some(Region { len, first, count: Dim::Known(count), members, has_product: false })
    }
}
