//! `BatchMatMul`: products of the matrices in the last two dimensions.

use ringmail_devices::{DType, Shape};

use super::broadcast::source_position;
use super::{Sizes, wide};
use crate::builtin::nn::{charge_sums, infer_sums, produce};
use crate::checks::{bad_shape, sized};
use crate::cpu::dense::matmul::{Matrix, multiply_each};
use crate::cpu::dense::team::Team;
use crate::cpu::product;
use crate::facts::{Axes, Axis, Deduced, Doubt, FactContext};
use crate::traits::{Kind, Traits};
use crate::{Inputs, Op, OpContext, OpResult, ShapeContext};

/// As NumPy's `matmul`. Batches of different shapes need `broadcast`, unless one is a single matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchMatMul {
    pub transposes: [bool; 2],
    pub(super) broadcast: bool,
    /// Whether the product of two vectors has no dimensions. Caffe2 gives it one.
    pub(super) scalar_dot: bool,
}

pub struct Batched {
    pub sizes: Sizes,
    pub transposes: [bool; 2],
    /// The operands' batch dimensions, with ones in front to make them equally many.
    pub batches: [Shape; 2],
    pub shape: Shape,
}

impl Batched {
    /// The batch dimensions of the result.
    pub fn whole(&self) -> &[usize] {
        &self.shape[..self.batches[0].len()]
    }

    /// Which matrix of each operand goes into this matrix of the result.
    pub fn sources(&self, number: usize) -> [usize; 2] {
        self.batches.each_ref().map(|dims| source_position(number, self.whole(), dims))
    }

    /// The sizes of each product, and how many there are. One tall product packs the right-hand side only once.
    pub fn stacked(&self) -> (Sizes, usize) {
        match product(self.whole()) {
            count if product(&self.batches[1]) != 1 || self.transposes[0] => (self.sizes, count),
            count => (Sizes { rows: self.sizes.rows * count, ..self.sizes }, 1),
        }
    }

    /// The operands of one of the [`stacked`](Self::stacked) products.
    pub fn pair<'a>(&self, [a, b]: [&'a [f32]; 2], number: usize) -> (Matrix<'a>, Matrix<'a>) {
        let (sizes, _) = self.stacked();
        let [in_a, in_b] = self.sources(number).map(|position| position * sizes.depth);
        sizes.operands(&a[in_a * sizes.rows..], &b[in_b * sizes.columns..], self.transposes)
    }

    pub fn multiply(&self, team: Team<'_>, operands: [&[f32]; 2], out: &mut [f32]) -> OpResult {
        multiply_each(team, self.stacked().1, &|number| self.pair(operands, number), out)
    }

    pub(super) fn multiply_inputs(&self, cx: &OpContext<'_>, team: Team<'_>, out: &mut [f32]) -> OpResult {
        charge_sums(cx, out.len(), self.sizes.depth);
        self.multiply(team, [cx.slice(0)?, cx.slice(1)?], out)
    }
}

impl BatchMatMul {
    pub const NUMPY: BatchMatMul = BatchMatMul::numpy([false; 2]);

    pub const fn numpy(transposes: [bool; 2]) -> BatchMatMul {
        BatchMatMul { transposes, broadcast: true, scalar_dot: true }
    }

    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Batched> {
        self.plan_shapes([inputs.input_of(0, DType::F32)?.shape(), inputs.input_of(1, DType::F32)?.shape()], 1)
    }

    /// The axes of the product of input 0 and input `right`.
    pub fn deduce_axes(&self, cx: &FactContext<'_>, right: usize) -> Deduced<Axes> {
        let (mut a, mut b) = (cx.axes(0)?, cx.all_axes(right)?);
        if a.is_open {
            // As in broadcasting, the rows that a closure gives are taken not to line up with a weight.
            let rows = a.first().filter(|rows| cx.symbols.counts_rows(rows.len) && b.len() == 2 && !self.transposes[0]);
            return rows.map(|&rows| Axes::from([rows]).open()).ok_or(Doubt::Unknown);
        }
        // Takes the matrix off an operand's end. It gives the axis that is summed over, and the other unless it is a vector.
        let take_matrix = |axes: &mut Axes, index, sums_over_last: bool| match (axes.pop(), axes.pop()) {
            (None, _) => Err(cx.misfit(index, "1 dimension or more")),
            (Some(last), Some(first)) if !sums_over_last => Ok((first, Some(last))),
            (Some(last), first) => Ok((last, first)),
        };
        let (depth, rows) = take_matrix(&mut a, 0, !self.transposes[0])?;
        let (other_depth, columns) = take_matrix(&mut b, right, self.transposes[1])?;
        if depth.len.differs_from(other_depth.len) {
            return Err(cx.misfit(right, format_args!("a depth of {}", cx.symbols.show(depth.len))));
        }
        let mut axes = cx.broadcast(&a, &b, right)?;
        axes.extend(rows.into_iter().chain(columns));
        if axes.is_empty() && !self.scalar_dot {
            axes.push(Axis::UNIT);
        }
        Ok(axes)
    }

    /// The operands are input 0 and input `right`.
    pub fn plan_shapes(&self, shapes: [&[usize]; 2], right: usize) -> OpResult<Batched> {
        let split = |index: usize| match *shapes[index] {
            [] => Err(bad_shape(index * right, &[], "1 dimension or more")),
            [len] => Ok((&[][..], if index == 0 { [1, len] } else { [len, 1] }, false)),
            [ref batch @ .., rows, columns] => Ok((batch, [rows, columns], true)),
        };
        let ((a_batch, a, a_is_matrix), (b_batch, b, b_is_matrix)) = (split(0)?, split(1)?);
        let transposes = [self.transposes[0] && a_is_matrix, self.transposes[1] && b_is_matrix];
        let sizes = Sizes::of((right, shapes[1]), a, b, transposes)?;

        let rank = a_batch.len().max(b_batch.len());
        let batches = [a_batch, b_batch]
            .map(|dims| std::iter::repeat_n(1, rank - dims.len()).chain(dims.iter().copied()).collect::<Shape>());
        let pairs = || batches[0].iter().zip(&batches[1]);
        let may_differ = self.broadcast || product(a_batch) == 1 || product(b_batch) == 1;
        if !pairs().all(|(&a, &b)| a == b || may_differ && (a == 1 || b == 1)) {
            let relation = if may_differ { "that broadcasts with" } else { "of" };
            return Err(bad_shape(right, shapes[1], format_args!("a batch {relation} {a_batch:?}")));
        }
        let mut shape: Shape = pairs().map(|(&a, &b)| if a == 1 { b } else { a }).collect();
        shape.extend(a_is_matrix.then_some(sizes.rows).into_iter().chain(b_is_matrix.then_some(sizes.columns)));
        if shape.is_empty() && !self.scalar_dot {
            shape.push(1);
        }
        Ok(Batched { sizes, transposes, batches, shape: sized(shape)? })
    }
}

impl Op for BatchMatMul {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if wide::PATH.is_taken(cx) {
            return wide::run(cx, self, [1.0, 0.0]);
        }
        let plan = self.plan(cx)?;
        produce(cx, 0, &plan.shape, |cx, team, out| plan.multiply_inputs(cx, team, out))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        infer_sums(cx, 0, &plan.shape, plan.sizes.depth);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(if *self == BatchMatMul::NUMPY { Kind::MatMul } else { Kind::Other }).plain_path(wide::PATH)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats_or(&wide::PATH)?;
        cx.set_axes(0, self.deduce_axes(cx, 1)?)
    }
}
