//! `FC`, `FCGradient`, `MatMul`, `BatchMatMul` and `Gemm`.

use std::borrow::Cow;

use ringmail_devices::{DType, Shape};

use super::{charge_sums, infer_sums, produce};
use crate::builtin::general::checks::{bad_shape, product, resolve_axis, sized};
use crate::builtin::general::kernels::binary::broadcast_shape;
use crate::kernels::gemm::{Finish, Panels};
use crate::kernels::matmul::{Matrix, multiply, multiply_each};
use crate::kernels::pointwise::Clamp;
use crate::kernels::team::Team;
use crate::{
    ArgKind, Args, GpuContext, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext, cuda,
};

pub(super) fn register(registry: &mut Registry) {
    let schema = |inputs, outputs, summary, args: &[&'static str]| {
        let schema = Schema::new(inputs..=inputs, outputs).summary(summary).on_gpu();
        args.iter().fold(schema, |schema, &name| schema.arg(name, ArgKind::Int))
    };
    let transposes =
        |args: &Args| OpResult::Ok([args.flag("trans_a")? == Some(true), args.flag("trans_b")? == Some(true)]);

    let summary = "Multiplies by transposed weights, and adds a bias.";
    registry.add("FC", schema(3, 1..=1, summary, &["axis", "axis_w"]), |spec| FullyConnected::new(spec.args));

    let summary =
        "Gives the gradients of the weights, bias and input of `FC`, from its input, weights and output gradient.";
    registry.add("FCGradient", schema(3, 2..=3, summary, &["axis", "axis_w"]), |spec| {
        FullyConnected::new(spec.args).map(FullyConnectedGradient)
    });

    let summary = "Multiplies two tensors, each flattened to a matrix.";
    registry.add("MatMul", schema(2, 1..=1, summary, &["axis_a", "axis_b", "trans_a", "trans_b"]), move |spec| {
        let axes = [spec.args.int("axis_a")?.unwrap_or(1), spec.args.int("axis_b")?.unwrap_or(1)];
        Ok(MatMul { axes, transposes: transposes(spec.args)? })
    });

    let summary = "Multiplies the matrices in the last two dimensions of two tensors.";
    let flags = ["trans_a", "trans_b", "broadcast", "scalar_dot"];
    registry.add("BatchMatMul", schema(2, 1..=1, summary, &flags).pure(), move |spec| {
        let is_set = |name| spec.args.flag(name).map(|flag| flag == Some(true));
        let transposes = transposes(spec.args)?;
        Ok(BatchMatMul { transposes, broadcast: is_set("broadcast")?, scalar_dot: is_set("scalar_dot")? })
    });

    let gemm = Schema::new(2..=3, 1..=1).summary("Gives `alpha * A * B + beta * C`, where `B` is one matrix.").pure();
    let gemm = gemm.on_gpu().arg("trans_a", ArgKind::Int).arg("trans_b", ArgKind::Int);
    registry.add("Gemm", gemm.arg("alpha", ArgKind::Float).arg("beta", ArgKind::Float), move |spec| {
        let (alpha, beta) = (spec.args.float("alpha")?.unwrap_or(1.0), spec.args.float("beta")?.unwrap_or(1.0));
        Ok(Gemm { product: BatchMatMul::numpy(transposes(spec.args)?), alpha, beta })
    });
}

/// The shape of a float input, cut in front of an axis.
fn cut<'a>(inputs: &'a Inputs<'_>, index: usize, axis: i64) -> OpResult<(&'a [usize], &'a [usize])> {
    let shape = inputs.input_of(index, DType::F32)?.shape();
    let found = resolve_axis(axis, shape.len(), shape);
    Ok(shape.split_at(found.map_err(|_| OpError::input(index, format!("is {shape:?}, which has no axis {axis}")))?))
}

/// The sizes of a product: `rows` by `depth` times `depth` by `columns`.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Sizes {
    /// From the operands as they are stored. The error is about `right`, the index and shape of the second.
    fn of(right: (usize, &[usize]), mut a: [usize; 2], mut b: [usize; 2], transposes: [bool; 2]) -> OpResult<Sizes> {
        a.rotate_left(transposes[0].into());
        b.rotate_left(transposes[1].into());
        if a[1] != b[0] {
            let (mut expected, shape) = ([a[1], b[1]], right.1);
            expected.rotate_left(transposes[1].into());
            let form = if shape.len() == 2 { "" } else { "matrices of " };
            return Err(bad_shape(right.0, shape, format_args!("{form}{expected:?}")));
        }
        Ok(Sizes { rows: a[0], depth: a[1], columns: b[1] })
    }

    fn on_gpu(self) -> cuda::product::Sizes {
        [self.rows, self.depth, self.columns]
    }

    fn operands<'a>(self, a: &'a [f32], b: &'a [f32], transposes: [bool; 2]) -> (Matrix<'a>, Matrix<'a>) {
        let Sizes { rows, depth, columns } = self;
        let a = Matrix { data: &a[..rows * depth], rows, columns: depth, transposed: transposes[0] };
        (a, Matrix { data: &b[..depth * columns], rows: depth, columns, transposed: transposes[1] })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FullyConnected {
    axis: i64,
    weight_axis: i64,
}

impl FullyConnected {
    const TRANSPOSES: [bool; 2] = [false, true];

    fn new(args: &Args) -> OpResult<FullyConnected> {
        Ok(FullyConnected { axis: args.int("axis")?.unwrap_or(1), weight_axis: args.int("axis_w")?.unwrap_or(1) })
    }

    /// The sizes and the output's shape, from the first two inputs.
    fn sizes(&self, inputs: &Inputs<'_>) -> OpResult<(Sizes, Shape)> {
        let ((outer, inner), (outputs, depth)) = (cut(inputs, 0, self.axis)?, cut(inputs, 1, self.weight_axis)?);
        let right = (1, inputs.input(1)?.shape());
        let sizes = Sizes::of(right, [outer, inner].map(product), [outputs, depth].map(product), Self::TRANSPOSES)?;
        Ok((sizes, sized(outer.iter().copied().chain([sizes.columns]).collect())?))
    }

    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(Sizes, Shape)> {
        let (sizes, shape) = self.sizes(inputs)?;
        inputs.input_sized(2, DType::F32, sizes.columns)?;
        Ok((sizes, shape))
    }

    /// The weights at this index, as the right-hand side of the product.
    pub fn weights<'a>(&self, inputs: &'a Inputs<'_>, index: usize) -> OpResult<Matrix<'a>> {
        let (outputs, depth) = cut(inputs, index, self.weight_axis)?;
        Ok(Matrix::new(inputs.slice(index)?, product(outputs), product(depth)).transpose())
    }

    /// Runs the op, with a clamp after it. `packed` is the index of an input that may hold the weights' panels.
    pub fn run_with(&self, cx: &mut OpContext<'_>, packed: Option<usize>, clamp: Option<Clamp>) -> OpResult {
        let (sizes, shape) = self.plan(cx)?;
        charge_sums(cx, product(&shape), sizes.depth);
        produce(cx, 0, &shape, |cx, team, out| {
            let (a, b) = sizes.operands(cx.slice(0)?, cx.slice(1)?, Self::TRANSPOSES);
            let panels = packed.and_then(|index| cx.value(index).ok()?.get::<Panels>());
            multiply(team, a, b, panels, Finish { bias: Some(cx.slice(2)?), clamp, ..Finish::default() }, out)
        })
    }
}

impl Op for FullyConnected {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        self.run_with(cx, None, None)
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (sizes, shape) = self.plan(cx)?;
        infer_sums(cx, 0, &shape, sizes.depth);
        Ok(())
    }

    fn launch(&self, cx: &mut GpuContext<'_>) -> OpResult {
        cuda::product::fully_connected(cx, self.plan(cx)?.0.on_gpu())
    }
}

struct FullyConnectedGradient(FullyConnected);

impl FullyConnectedGradient {
    /// The sizes of the forward product, and the shapes of the outputs.
    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(Sizes, [Shape; 3])> {
        let (sizes, shape) = self.0.sizes(inputs)?;
        inputs.input_sized(2, DType::F32, product(&shape))?;
        Ok((sizes, [inputs.input(1)?.shape(), &[sizes.columns], inputs.input(0)?.shape()].map(Shape::from_slice)))
    }
}

impl Op for FullyConnectedGradient {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (Sizes { rows, depth, columns }, shapes) = self.plan(cx)?;
        for (index, shape) in shapes.iter().enumerate().take(cx.output_count()) {
            produce(cx, index, shape, |cx, team, out| {
                let gradient = Matrix::new(cx.slice(2)?, rows, columns);
                let (a, b) = match index {
                    0 => (gradient.transpose(), Matrix::new(cx.slice(0)?, rows, depth)),
                    2 => (gradient, Matrix::new(cx.slice(1)?, columns, depth)),
                    _ => {
                        out.fill(0.0);
                        for row in gradient.data.chunks(columns) {
                            out.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
                        }
                        return Ok(());
                    }
                };
                charge_sums(cx, out.len(), a.columns);
                multiply(team, a, b, None, Finish::default(), out)
            })?;
        }
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (sizes, shapes) = self.plan(cx)?;
        for (index, depth) in [sizes.rows, 0, sizes.columns].into_iter().enumerate().take(cx.output_count()) {
            infer_sums(cx, index, &shapes[index], depth);
        }
        Ok(())
    }

    fn launch(&self, cx: &mut GpuContext<'_>) -> OpResult {
        cuda::product::fully_connected_gradient(cx, self.plan(cx)?.0.on_gpu())
    }
}

struct MatMul {
    axes: [i64; 2],
    transposes: [bool; 2],
}

impl MatMul {
    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(Sizes, Shape)> {
        let flat =
            |index: usize| cut(inputs, index, self.axes[index]).map(|(outer, inner)| [outer, inner].map(product));
        let sizes = Sizes::of((1, inputs.input(1)?.shape()), flat(0)?, flat(1)?, self.transposes)?;
        Ok((sizes, sized(Shape::from_slice(&[sizes.rows, sizes.columns]))?))
    }
}

impl Op for MatMul {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (sizes, shape) = self.plan(cx)?;
        charge_sums(cx, product(&shape), sizes.depth);
        produce(cx, 0, &shape, |cx, team, out| {
            let (a, b) = sizes.operands(cx.slice(0)?, cx.slice(1)?, self.transposes);
            multiply(team, a, b, None, Finish::default(), out)
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (sizes, shape) = self.plan(cx)?;
        infer_sums(cx, 0, &shape, sizes.depth);
        Ok(())
    }

    fn launch(&self, cx: &mut GpuContext<'_>) -> OpResult {
        cuda::product::multiply(cx, 0, [0, 1], self.plan(cx)?.0.on_gpu(), self.transposes)
    }
}

/// As NumPy's `matmul`. Batches of different shapes need `broadcast`, unless one is a single matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct BatchMatMul {
    pub transposes: [bool; 2],
    broadcast: bool,
    /// Whether the product of two vectors has no dimensions. Caffe2 gives it one.
    scalar_dot: bool,
}

pub(super) struct Batched {
    pub sizes: Sizes,
    transposes: [bool; 2],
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

    fn multiply_inputs(&self, cx: &OpContext<'_>, team: Team<'_>, out: &mut [f32]) -> OpResult {
        charge_sums(cx, out.len(), self.sizes.depth);
        self.multiply(team, [cx.slice(0)?, cx.slice(1)?], out)
    }
}

impl BatchMatMul {
    pub const NUMPY: BatchMatMul = BatchMatMul::numpy([false; 2]);

    pub const fn numpy(transposes: [bool; 2]) -> BatchMatMul {
        BatchMatMul { transposes, broadcast: true, scalar_dot: true }
    }

    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Batched> {
        self.plan_shapes([inputs.input_of(0, DType::F32)?.shape(), inputs.input_of(1, DType::F32)?.shape()], 1)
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

/// The position in a batch of shape `dims` that broadcasts to position `number` of one of shape `whole`.
pub(super) fn source_position(mut number: usize, whole: &[usize], dims: &[usize]) -> usize {
    let (mut position, mut stride) = (0, 1);
    for (&whole, &dim) in whole.iter().zip(dims).rev() {
        position += number % whole % dim * stride;
        (number, stride) = (number / whole, stride * dim);
    }
    position
}

impl Op for BatchMatMul {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        produce(cx, 0, &plan.shape, |cx, team, out| plan.multiply_inputs(cx, team, out))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        infer_sums(cx, 0, &plan.shape, plan.sizes.depth);
        Ok(())
    }

    fn launch(&self, cx: &mut GpuContext<'_>) -> OpResult {
        let Batched { sizes, transposes, batches, .. } = self.plan(cx)?;
        cuda::product::multiply_each(cx, sizes.on_gpu(), transposes, &batches)
    }
}

/// The elements of a float input, broadcast to `shape`.
pub(super) fn broadcast_to<'a>(inputs: &'a Inputs<'_>, index: usize, shape: &[usize]) -> OpResult<Cow<'a, [f32]>> {
    let (dims, values) = (broadcast_dims(inputs, index, shape)?, inputs.slice::<f32>(index)?);
    if values.len() == product(shape) {
        return Ok(values.into());
    }
    Ok((0..product(shape)).map(|number| values[source_position(number, shape, &dims)]).collect())
}

/// The dimensions of an input that must broadcast to `shape`, with ones in front to make them equally many.
pub(super) fn broadcast_dims(inputs: &Inputs<'_>, index: usize, shape: &[usize]) -> OpResult<Shape> {
    let own = inputs.input(index)?.shape();
    if broadcast_shape(own, shape).is_none_or(|both| *both != *shape) {
        return Err(bad_shape(index, own, format_args!("a shape that broadcasts to {shape:?}")));
    }
    Ok(std::iter::repeat_n(1, shape.len() - own.len()).chain(own.iter().copied()).collect())
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Gemm {
    pub product: BatchMatMul,
    pub alpha: f32,
    pub beta: f32,
}

impl Gemm {
    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Batched> {
        let weights = inputs.input(1)?.shape();
        if weights.len() != 2 {
            return Err(bad_shape(1, weights, "2 dimensions"));
        }
        let plan = self.product.plan(inputs)?;
        if inputs.has_input(2) {
            inputs.input_of(2, DType::F32)?;
            broadcast_dims(inputs, 2, &plan.shape)?;
        }
        Ok(plan)
    }
}

impl Op for Gemm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        produce(cx, 0, &plan.shape, |cx, team, out| {
            plan.multiply_inputs(cx, team, out)?;
            if self.alpha != 1.0 {
                out.iter_mut().for_each(|value| *value *= self.alpha);
            }
            if cx.has_input(2) && self.beta != 0.0 {
                let tail = &plan.shape[plan.shape.len() - cx.input(2)?.shape().len()..];
                let addend = broadcast_to(cx, 2, tail)?;
                for part in out.chunks_mut(addend.len()) {
                    part.iter_mut().zip(&*addend).for_each(|(value, addend)| *value += self.beta * addend);
                }
            }
            Ok(())
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        infer_sums(cx, 0, &plan.shape, plan.sizes.depth);
        Ok(())
    }

    fn launch(&self, cx: &mut GpuContext<'_>) -> OpResult {
        self.product.launch(cx)?;
        cuda::arithmetic::scale_and_add(cx, self.alpha, self.beta)
    }
}
