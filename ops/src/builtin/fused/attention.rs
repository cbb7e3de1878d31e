//! Attention from two products and a softmax. Transposes around them become strides, and repeated heads are read in place.

use ringmail_devices::{DType, Shape, Value};
use smallvec::SmallVec;

use super::operands::{require, unusual};
use crate::builtin::nn::attention::broadcast_strides;
pub use crate::builtin::nn::attention_plan::Factor;
use crate::builtin::nn::attention_plan::{AttentionPlan, Sequence, Step, Strided, Zeroed};
use crate::builtin::nn::{charge_sums, flops_of_sums, produce};
use crate::builtin::shape::concat::Concat;
use crate::builtin::shape::transpose::Transpose;
use crate::checks::{resolve_axis, sized};
use crate::cpu::dense::past::Past;
use crate::traits::{Append, Paging, Permutation, Traits};
use crate::{ContextInternals, Inputs, Op, OpContext, OpResult, ShapeContext, exec};

/// The queries, the keys as the first product takes them, or the values. The numbers are indexes of inputs, and the fields
/// apply in their order.
#[derive(Clone, Default)]
pub struct Operand {
    /// The tensor.
    pub input: usize,
    /// The source of each axis, if it is transposed before it is joined to its past.
    pub fresh_axes: Option<Shape>,
    /// Earlier positions, which go in front of it along an axis. The two together are a further output.
    pub past: Option<(usize, i64)>,
    /// The shapes of an `Expand` that repeats each of its heads, and of the `Reshape` that joins the repeats to the heads.
    pub repeat: Option<[usize; 2]>,
    /// The source of each axis, if it is transposed.
    pub axes: Option<Shape>,
}

/// What is done to the scores.
#[derive(Clone, Copy)]
pub enum ScoreOp {
    /// Scales them.
    Scale(Factor),
    /// Adds this input.
    Add(usize),
    /// Puts the number in input `value` wherever input `mask` equals `when`.
    #[expect(missing_docs, reason = "see above")]
    Fill { mask: usize, when: bool, value: usize },
}

/// Its outputs are the result, and then the keys and the values where they have a past.
#[derive(Clone, Default)]
pub struct Attention {
    /// The queries, keys and values.
    pub operands: [Operand; 3],
    /// What scales the queries or the keys.
    pub factors: Vec<Factor>,
    /// What lies between the first product and the softmax.
    pub steps: Vec<ScoreOp>,
    /// The softmax's, which must be the last.
    pub axis: i64,
    /// Whether probabilities that are NaN become zeros.
    pub zeroes_undefined: bool,
    /// The transpose of the result.
    pub result_axes: Option<Shape>,
}

/// The length and stride of each axis of a tensor.
type Axes = SmallVec<[(usize, usize); 4]>;

fn dense_axes(shape: &[usize]) -> Axes {
    (0..shape.len()).map(|axis| (shape[axis], shape[axis + 1..].iter().product())).collect()
}

/// `order` has the source of each axis, if they are transposed.
fn transposed(axes: Axes, order: &Option<Shape>) -> OpResult<Axes> {
    let Some(order) = order else { return Ok(axes) };
    require(order.len() == axes.len()).map(|()| order.iter().map(|&axis| axes[axis]).collect())
}

/// Adds axes of length one in front, up to four.
fn padded(values: impl ExactSizeIterator<Item = usize>, filler: usize) -> [usize; 4] {
    let mut all = [filler; 4];
    all[4 - values.len()..].iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
    all
}

/// Requires an input to hold one float, and to add no dimension to a tensor of this rank.
fn require_scalar(inputs: &Inputs<'_>, index: usize, rank: usize) -> OpResult {
    let input = inputs.input_of(index, DType::F32)?;
    require(input.len() == 1 && input.shape().len() <= rank)
}

/// An operand by batch, head, position and feature.
#[derive(Clone, Copy)]
struct View {
    /// They do not count the repeats of a head.
    dims: [usize; 4],
    strides: [usize; 4],
}

/// The keys, which the first product takes transposed.
const KEYS: usize = 1;

impl Operand {
    fn joined_with_past(&self, cx: &OpContext<'_>) -> OpResult<Option<Value>> {
        let Some((past, axis)) = self.past else { return Ok(None) };
        let mut parts = [cx.value(past)?.clone(), cx.value(self.input)?.clone()];
        if let Some(axes) = &self.fresh_axes {
            parts[1] = exec::call(&Transpose(Permutation::Axes(axes.clone())), 0, &parts[1..], 1, cx.host())?.remove(0);
        }
        Ok(exec::call(&Concat { axis, add_axis: false }, 0, &parts, 1, cx.host())?.pop())
    }

    /// How often the two shapes repeat each head of a tensor of this one.
    fn repeats(inputs: &Inputs<'_>, [expanded, joined]: [usize; 2], shape: &[usize]) -> OpResult<usize> {
        let (expanded, joined) = (inputs.counts(expanded)?, inputs.list(joined)?);
        let (&[batch, heads, rows, len], &[.., repeats, _, _]) = (shape, &expanded[..]) else { return Err(unusual()) };
        let mut wanted = expanded.iter().rev().zip([len, rows, repeats, heads, batch]);
        require(expanded.len() <= 5 && repeats > 0 && wanted.all(|(&wanted, own)| wanted == own || wanted == 1))?;
        let wanted = joined.iter().zip([batch, heads.saturating_mul(repeats), rows, len]);
        let open: SmallVec<[i64; 1]> =
            wanted.filter(|&(&wanted, own)| wanted != own as i64).map(|(&it, _)| it).collect();
        require(joined.len() == 4 && matches!(open[..], [] | [-1])).map(|()| repeats)
    }

    /// The axes of what is joined to its past.
    fn fresh(&self, inputs: &Inputs<'_>) -> OpResult<Axes> {
        transposed(dense_axes(inputs.input_of(self.input, DType::F32)?.shape()), &self.fresh_axes)
    }

    /// Its shape together with its past.
    fn joined_shape(&self, inputs: &Inputs<'_>) -> OpResult<Shape> {
        let mut shape: Shape = self.fresh(inputs)?.iter().map(|&(len, _)| len).collect();
        let Some((past, axis)) = self.past else { return Ok(shape) };
        let (past, axis) = (inputs.input_of(past, DType::F32)?.shape(), resolve_axis(axis, shape.len(), &shape)?);
        require(past.len() == shape.len() && (0..past.len()).all(|at| at == axis || past[at] == shape[at]))?;
        shape[axis] = shape[axis].checked_add(past[axis]).ok_or_else(unusual)?;
        sized(shape)
    }

    /// How a tensor with these axes, which are two to four, is seen in this role.
    fn view(&self, role: usize, axes: Axes) -> OpResult<View> {
        let (rank, mut axes) = (axes.len(), transposed(axes, &self.axes)?);
        if role == KEYS {
            axes.swap(rank - 2, rank - 1);
        }
        let strides = padded(axes.iter().map(|&(len, stride)| if len == 1 { 0 } else { stride }), 0);
        Ok(View { dims: padded(axes.iter().map(|&(len, _)| len), 1), strides })
    }

    /// The view of the whole operand, and how often each of its heads is repeated.
    fn whole(&self, inputs: &Inputs<'_>, role: usize, shape: &[usize], rank: usize) -> OpResult<(View, usize)> {
        require(shape.len() == rank && !shape.contains(&0))?;
        let repeats = self.repeat.map_or(Ok(1), |shapes| Operand::repeats(inputs, shapes, shape))?;
        require(repeats == 1 || self.axes.as_ref().is_none_or(|order| order.get(1) == Some(&1)))?;
        Ok((self.view(role, dense_axes(shape))?, repeats))
    }

    /// Where its parts lie. `output` is the one that it has if it has a past.
    fn sequence(&self, inputs: &Inputs<'_>, role: usize, whole: View, output: usize) -> OpResult<Sequence> {
        let part = |input, axes| {
            let View { dims, strides } = self.view(role, axes)?;
            // A past along another axis would leave a kernel nothing to go by.
            require([0, 1, 3].into_iter().all(|axis| dims[axis] == whole.dims[axis]))?;
            OpResult::Ok((Strided { input, strides }, dims[2]))
        };
        let past = self.past.map(|(past, _)| part(past, dense_axes(inputs.input(past)?.shape()))).transpose()?;
        let joined = past.map(|_| (output, whole.strides));
        Ok(Sequence { fresh: part(self.input, self.fresh(inputs)?)?.0, past, joined, dims: whole.dims })
    }
}

impl ScoreOp {
    fn step(self, inputs: &Inputs<'_>, rank: usize, scores: [usize; 4]) -> OpResult<Step> {
        let strided = |input, dtype| {
            let shape = inputs.input_of(input, dtype)?.shape();
            let strides = broadcast_strides(shape, scores).filter(|_| shape.len() <= rank).ok_or_else(unusual)?;
            OpResult::Ok(Strided { input, strides })
        };
        match self {
            ScoreOp::Scale(factor) => require_scalar(inputs, factor.input, rank).map(|()| Step::Scale(factor)),
            ScoreOp::Add(bias) => strided(bias, DType::F32).map(Step::Add),
            ScoreOp::Fill { mask, when, value } => {
                require_scalar(inputs, value, rank)?;
                Ok(Step::Fill { mask: strided(mask, DType::Bool)?, when, value: Some(value) })
            }
        }
    }
}

impl Attention {
    /// The shape of the output, and its strides by batch, head and query. Its rows must be in one piece.
    fn result(&self, dims: &[usize]) -> OpResult<(Shape, [usize; 3])> {
        let order = self.result_axes.clone().unwrap_or_else(|| (0..dims.len()).collect());
        require(order.len() == dims.len() && order[dims.len() - 1] == dims.len() - 1)?;
        let (shape, mut strides) = (sized(order.iter().map(|&axis| dims[axis]).collect())?, [0; 4]);
        order.iter().zip(dense_axes(&shape)).for_each(|(axis, (_, stride))| strides[4 - dims.len() + axis] = stride);
        Ok((shape, [strides[0], strides[1], strides[2]]))
    }

    /// The work, and the views of the keys and values. The operands have these shapes together with their pasts.
    fn plan(&self, inputs: &Inputs<'_>, shapes: [&[usize]; 3]) -> OpResult<(AttentionPlan, [View; 2])> {
        let rank = shapes[0].len();
        require((2..=4).contains(&rank) && [-1, rank as i64 - 1].contains(&self.axis))?;
        let whole = |role: usize| self.operands[role].whole(inputs, role, shapes[role], rank);
        let ((query, query_repeats), (key, group), (value, value_repeats)) = (whole(0)?, whole(1)?, whole(2)?);
        let ([batch, heads, queries, depth], keys, width) = (query.dims, key.dims[2], value.dims[3]);
        let broadcasts =
            |view: View| [1, batch].contains(&view.dims[0]) && [1, heads].contains(&view.dims[1].saturating_mul(group));
        require(key.dims[3] == depth && value.dims[2] == keys && broadcasts(key) && broadcasts(value))?;
        require(query.strides[3] <= 1 && query_repeats == 1 && value_repeats == group)?;

        self.factors.iter().try_for_each(|factor| require_scalar(inputs, factor.input, rank))?;
        let steps = self.steps.iter().map(|step| step.step(inputs, rank, [batch, heads, queries, keys]));
        let (factors, steps) = (SmallVec::from_slice(&self.factors), steps.collect::<OpResult<_>>()?);
        let (shape, strides) = self.result(&[batch, heads, queries, width][4 - rank..])?;
        let plan = AttentionPlan {
            batch,
            heads,
            group,
            queries,
            keys,
            depth,
            width,
            query: Strided { input: self.operands[0].input, strides: query.strides },
            scale: 1.0,
            factors,
            steps,
            window: None,
            zeroed: if self.zeroes_undefined { Zeroed::Undefined } else { Zeroed::None },
            shape,
            strides,
        };
        Ok((plan, [key, value]))
    }

    /// The work for a GPU, with the keys and the values. It reads the elements of [`host_inputs`](Self::host_inputs) alone.
    pub fn plan_in_place(&self, inputs: &Inputs<'_>) -> OpResult<(AttentionPlan, [Sequence; 2])> {
        let [queries, keys, values] = &self.operands;
        let shapes = [queries.joined_shape(inputs)?, keys.joined_shape(inputs)?, values.joined_shape(inputs)?];
        let (plan, [key, value]) = self.plan(inputs, shapes.each_ref().map(|shape| &shape[..]))?;
        let values_output = 1 + usize::from(keys.past.is_some());
        Ok((plan, [keys.sequence(inputs, 1, key, 1)?, values.sequence(inputs, 2, value, values_output)?]))
    }

    /// The inputs that hold shapes.
    pub fn host_inputs(&self) -> impl Iterator<Item = usize> {
        self.operands.iter().filter_map(|operand| operand.repeat).flatten()
    }

    /// Sets output 0. `joined` has the operands that have a past, together with it.
    fn attend(&self, cx: &mut OpContext<'_>, joined: &[Option<Value>; 3]) -> OpResult {
        // The keys and values borrow the inputs, which the output must not.
        let inputs = &Inputs { slots: cx.inputs.slots, indexes: cx.inputs.indexes };
        let tensor = |role: usize| {
            let own = inputs.input_of(self.operands[role].input, DType::F32)?;
            OpResult::Ok(joined[role].as_ref().and_then(Value::as_tensor).unwrap_or(own))
        };
        let tensors = [tensor(0)?, tensor(1)?, tensor(2)?];
        let (plan, [key, value]) = self.plan(inputs, tensors.map(|tensor| tensor.shape()))?;
        let pasts = [Past::of(tensors[1], key.dims, key.strides)?, Past::of(tensors[2], value.dims, value.strides)?];
        charge_sums(cx, plan.score_count(), plan.depth + plan.width);
        produce(cx, 0, &plan.shape, |_, team, out| plan.run(inputs, team, pasts, out, None))
    }
}

impl Op for Attention {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let [queries, keys, values] = self.operands.each_ref().map(|operand| operand.joined_with_past(cx));
        let joined = [queries?, keys?, values?];
        self.attend(cx, &joined)?;
        (1..).zip(joined.into_iter().flatten()).for_each(|(index, all)| cx.set_output(index, all));
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (plan, _) = self.plan_in_place(cx)?;
        cx.charge_flops(flops_of_sums(plan.score_count(), plan.depth + plan.width));
        cx.set_output(0, DType::F32, &plan.shape);
        for (index, operand) in (1..).zip(self.operands.iter().filter(|operand| operand.past.is_some())) {
            cx.set_output(index, DType::F32, operand.joined_shape(cx)?);
        }
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let append = |role: usize, usual_axes: Option<&[usize]>| {
            let (Operand { input, past, axes, .. }, earlier) = (&self.operands[role], &self.operands[..role]);
            let (past, _) = past.filter(|&(past, _)| axes.as_deref() == usual_axes && past != *input)?;
            Some(Append { past, output: 1 + earlier.iter().filter(|operand| operand.past.is_some()).count() })
        };
        let appends = [append(KEYS, Some(&[0, 1, 3, 2])), append(KEYS + 1, None)];
        Traits { paging: Paging { appends, reads: 0..0 }, ..Traits::default() }
    }
}
