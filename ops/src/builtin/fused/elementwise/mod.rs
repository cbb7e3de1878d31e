//! Connected element-wise ops as one pass through memory, with the same bits as the separate ops.

mod blocks;
mod layouts;

use std::sync::Arc;

use ringmail_devices::{DType, Layout, Shape, Value, ValueInternals, element_count};
use smallvec::SmallVec;

use super::fusion::{Member, Source};
use super::operands::{require, unusual};
use crate::cpu::dense::gate::Gate;
use crate::cpu::elementwise::binary::broadcast_shape;
use crate::cpu::elementwise::wide::Class;
use crate::cpu::product;
use crate::traits::{BinaryFunction, ByRows, Kind, Layouts, Traits, UnaryFunction};
use crate::{Inputs, Op, OpContext, OpResult};
pub use layouts::walk_through;

/// Keeps the work of looking for programs linear in the size of the net.
const MOST_LINKS: usize = 12;

/// What a link does to floats.
#[derive(Clone, Copy)]
pub enum Work {
    /// A function of one source.
    Unary(UnaryFunction),
    /// GELU or SiLU.
    Gate(Gate),
    /// Its further sources are the bounds.
    Clamp,
    /// A function of two sources.
    Binary(BinaryFunction),
}

impl Work {
    fn of(kind: Kind<'_>, input_count: usize) -> Option<Work> {
        Some(match kind {
            Kind::Binary(function) if input_count == 2 && function.class() != Class::Integer => Work::Binary(function),
            Kind::Unary(function) if function.class() != Class::Integer => Work::Unary(function),
            Kind::Gate(gate) => Work::Gate(gate),
            Kind::Clamp => Work::Clamp,
            _ => return None,
        })
    }
}

struct Link {
    member: Member,
    work: Work,
}

impl Link {
    fn new(op: &Arc<dyn Op>, sources: &[Source], work: Work) -> Link {
        Link { member: Member { schema: None, op: op.clone(), inputs: sources.into(), position: 0 }, work }
    }

    fn sources(&self) -> &[Source] {
        &self.member.inputs
    }

    /// The sources whose elements it works on.
    fn operands(&self) -> &[Source] {
        &self.sources()[..if matches!(self.work, Work::Binary(_)) { 2 } else { 1 }]
    }
}

impl Clone for Link {
    fn clone(&self) -> Link {
        Link::new(&self.member.op, self.sources(), self.work)
    }
}

/// Element-wise ops, of which each but the last is read by later ones alone. The output is the last one's.
#[derive(Clone, Default)]
pub struct Elementwise {
    links: Vec<Link>,
}

impl Elementwise {
    /// Whether an op of this kind, with this many inputs, can be a link.
    pub fn takes(kind: Kind<'_>, input_count: usize) -> bool {
        Work::of(kind, input_count).is_some()
    }

    /// Adds an op if it fits. Returns whether it did.
    pub fn push(&mut self, op: &Arc<dyn Op>, sources: &[Source]) -> bool {
        let work = Work::of(op.traits().kind, sources.len()).filter(|_| self.links.len() < MOST_LINKS);
        let link = work.map(|work| Link::new(op, sources, work));
        let has_plain_bounds =
            |link: &Link| sources[link.operands().len()..].iter().all(|bound| matches!(bound, Source::Input(_)));
        link.filter(has_plain_bounds).map(|link| self.links.push(link)).is_some()
    }

    /// Keeps only the first links.
    pub fn truncate(&mut self, len: usize) {
        self.links.truncate(len);
    }

    /// What each link does, and to what.
    pub fn links(&self) -> impl Iterator<Item = (Work, &[Source])> {
        self.links.iter().map(|link| (link.work, link.sources()))
    }

    /// The shape and layout of the output, if [`Op::run`] takes these inputs. It reads none of their elements.
    pub fn output(&self, inputs: &Inputs<'_>) -> OpResult<(Shape, Layout)> {
        let shape = self.shapes(inputs).and_then(|mut shapes| shapes.pop()).ok_or_else(unusual)?;
        require(element_count(&shape)? > 0)?;
        for &source in self.links.iter().flat_map(|link| &link.sources()[link.operands().len()..]) {
            if let Source::Input(bound) = source
                && inputs.has_input(bound)
            {
                inputs.input_sized(bound, DType::F32, 1)?;
            }
        }
        let layout = layouts::of_output(inputs, &shape);
        Ok((shape, layout))
    }

    /// The shape of each link's result, if all work on floats and none would fail.
    fn shapes(&self, inputs: &Inputs<'_>) -> Option<SmallVec<[Shape; MOST_LINKS]>> {
        let floats = |index: usize| inputs.value(index).ok()?.as_tensor().filter(|input| input.dtype() == DType::F32);
        let mut shapes = SmallVec::<[Shape; MOST_LINKS]>::new();
        for link in &self.links {
            let shape_of = |source: Source| match source {
                Source::Input(index) => Some(floats(index)?.shape()),
                Source::Member(position) => Some(&shapes[position][..]),
            };
            let shape = match *link.operands() {
                [left, right] => broadcast_shape(shape_of(left)?, shape_of(right)?)?,
                _ => Shape::from_slice(shape_of(link.sources()[0])?),
            };
            shapes.push(shape);
        }
        Some(shapes)
    }
}

impl Op for Elementwise {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shapes = self.shapes(cx).ok_or_else(unusual)?;
        let shape = &shapes[shapes.len() - 1];
        require(element_count(shape)? > 0)?;
        // A result that is broadcast later is computed beforehand, at its own size.
        let mut results = SmallVec::<[Value; 4]>::new();
        for (position, _) in shapes.iter().enumerate().filter(|(_, own)| product(own) < product(shape)) {
            results.resize(position, Value::UNSET);
            results.push(self.links[position].member.run(cx, &results)?);
        }
        blocks::Program::new(cx, &self.links, &results, shape).ok_or_else(unusual)?.run(cx, &results, shape)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().layouts(Layouts::ALL).by_rows(ByRows::Along(-1))
    }
}
