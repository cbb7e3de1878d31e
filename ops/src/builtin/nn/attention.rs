//! `Attention`.

use ringmail_devices::{DType, Fresh, Paged, Shape, Tensor};
use smallvec::SmallVec;

use super::attention_plan::{AttentionPlan, Sequence, Step, Strided, Window};
use super::{charge_sums, flops_of_sums};
use crate::checks::{bad_arg, bad_shape, count_arg, sized};
use crate::cpu::dense::attention::{Stage, Zeroed};
use crate::cpu::dense::past::Past;
use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::wide::as_type;
use crate::cpu::product;
use crate::facts::{Axes, Axis, Deduced, Doubt, FactContext};
use crate::traits::{Append, Paging, PlainPath, Traits};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};
use crate::{ContextInternals, exec};

const MASK: usize = 3;
const PAST_KEY: usize = 4;
const LENGTHS: usize = 6;

/// A mask of integers is added to the scores, as one of floats is.
const INTEGER_MASK: PlainPath = {
    use DType::{I8, I16, I32, I64, U8, U16, U32, U64};
    PlainPath { inputs: MASK..MASK + 1, types: &[I8, I16, I32, I64, U8, U16, U32, U64] }
};

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(3..=7, 1..=4).summary("Averages values by how well their keys match each query.").pure();
    let whole_numbers =
        ["q_num_heads", "kv_num_heads", "is_causal", "qk_matmul_output_mode", "left_window_size", "right_window_size"];
    let schema = whole_numbers.into_iter().fold(schema, |schema, name| schema.arg(name, ArgKind::Int));
    let schema = schema.arg("pads_queries", ArgKind::Int).arg("scale", ArgKind::Float).arg("softcap", ArgKind::Float);
    registry.add("Attention", schema, |spec| Attention::new(spec.args));
}

/// The inputs are queries, keys, values, a mask, past keys, past values, and how many keys each batch really has. The
/// outputs are the result, all keys, all values, and the scores.
pub struct Attention {
    /// Of the queries, and of the keys and values.
    heads: [Option<usize>; 2],
    scale: Option<f32>,
    softcap: Option<f32>,
    /// How far a query sees backwards and forwards.
    reach: [Option<i64>; 2],
    /// Whether a batch that has fewer keys than queries has them for its first queries, and not its last.
    pads_queries: bool,
    /// When the scores are given.
    pub stage: Stage,
}

/// A tensor seen as batch, head, position and feature.
#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub dims: [usize; 4],
    pub strides: [usize; 4],
}

impl Heads {
    fn new(dims @ [_, heads, rows, len]: [usize; 4], interleaved: bool) -> Heads {
        let (by_head, by_row) = if interleaved { (len, heads * len) } else { (rows * len, len) };
        Heads { dims, strides: [heads * rows * len, by_head, by_row, 1] }
    }

    /// An input of four dimensions, or of three whose last holds `heads` heads, as the argument `name` says.
    pub fn of(inputs: &Inputs<'_>, index: usize, heads: Option<usize>, name: &str) -> OpResult<Heads> {
        let shape = inputs.input_of(index, DType::F32)?.shape();
        match (shape, heads) {
            (&[_, own, _, _], Some(heads)) if own != heads => {
                Err(bad_shape(index, shape, format_args!("{heads} heads")))
            }
            (&[batch, heads, rows, len], _) => Ok(Heads::new([batch, heads, rows, len], false)),
            (&[batch, rows, all], Some(heads)) if all > 0 && all % heads == 0 => {
                Ok(Heads::new([batch, heads, rows, all / heads], true))
            }
            _ => Err(bad_shape(index, shape, format_args!("4 dimensions, or 3 with `{name}` dividing the last"))),
        }
    }
}

/// The strides with which a tensor of shape `own` broadcasts to `whole`, if it does.
pub(crate) fn broadcast_strides(own: &[usize], whole: [usize; 4]) -> Option<[usize; 4]> {
    let (mut strides, mut stride) = ([0; 4], 1);
    for (axis, &dim) in (4usize.checked_sub(own.len())?..4).zip(own).rev().filter(|&(_, &dim)| dim != 1) {
        (strides[axis], stride) = ((dim == whole[axis]).then_some(stride)?, stride * dim);
    }
    Some(strides)
}

struct Plan {
    given: [Heads; 3],
    /// How many past keys there are.
    past: usize,
    out: Heads,
    shapes: [Shape; 4],
    /// The mask's strides, and how many keys it covers. The others are hidden.
    mask: Option<([usize; 4], usize)>,
}

impl Attention {
    fn new(args: &Args) -> OpResult<Attention> {
        let window = |name| match args.int(name)?.unwrap_or(-1) {
            size @ ..-1 => Err(bad_arg(name, size, "-1 or more")),
            size => Ok((size >= 0).then_some(size)),
        };
        let (backwards, forwards) = (window("left_window_size")?, window("right_window_size")?);
        let softcap = args.float("softcap")?.filter(|&limit| limit > 0.0);
        Ok(Attention {
            heads: [count_arg(args, "q_num_heads", 1)?, count_arg(args, "kv_num_heads", 1)?],
            scale: args.float("scale")?,
            softcap,
            reach: [backwards, if args.flag("is_causal")? == Some(true) { Some(0) } else { forwards }],
            pads_queries: args.flag("pads_queries")? == Some(true),
            stage: match args.int("qk_matmul_output_mode")?.unwrap_or(0) {
                0 => Stage::Stepped(0),
                1 => Stage::Stepped(softcap.is_some().into()),
                2 => Stage::Masked,
                3 => Stage::Probabilities,
                other => return Err(bad_arg("qk_matmul_output_mode", other, "0 to 3")),
            },
        })
    }

    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Plan> {
        let query = Heads::of(inputs, 0, self.heads[0], "q_num_heads")?;
        let [key, value] = [1, 2].map(|index| Heads::of(inputs, index, self.heads[1], "kv_num_heads"));
        let (key, value) = (key?, value?);
        let ([batch, heads, queries, depth], [_, shared, fresh, _], width) = (query.dims, key.dims, value.dims[3]);
        if key.dims != [batch, shared, fresh, depth] || shared == 0 || heads % shared != 0 || depth == 0 {
            let expected = format_args!("a batch of {batch}, heads that divide {heads}, and {} features", depth.max(1));
            return Err(bad_shape(1, inputs.input(1)?.shape(), expected));
        }
        if value.dims != [batch, shared, fresh, width] || width == 0 {
            let expected = format_args!("a batch of {batch}, {shared} heads, {fresh} positions and some features");
            return Err(bad_shape(2, inputs.input(2)?.shape(), expected));
        }
        let mut past = 0;
        if inputs.has_input(PAST_KEY) || inputs.has_input(PAST_KEY + 1) {
            past = inputs.input(PAST_KEY)?.shape().get(2).copied().unwrap_or(0);
            inputs.input_shaped(PAST_KEY, DType::F32, &[batch, shared, past, depth])?;
            inputs.input_shaped(PAST_KEY + 1, DType::F32, &[batch, shared, past, width])?;
            if inputs.has_input(LENGTHS) {
                return Err(OpError::input(LENGTHS, "is given together with past keys, expected one of them"));
            }
        } else if inputs.has_input(LENGTHS) {
            inputs.input_sized(LENGTHS, DType::I64, batch)?;
        }
        let (keys, mut mask) = (past + fresh, None);
        if inputs.has_input(MASK) {
            let own = inputs.input_among(MASK, &[DType::F32, DType::Bool])?.shape();
            let covered = own.last().map_or(keys, |&covered| covered.min(keys));
            let expected =
                || bad_shape(MASK, own, format_args!("a shape that broadcasts to {:?}", [batch, heads, queries, keys]));
            mask = Some((broadcast_strides(own, [batch, heads, queries, covered]).ok_or_else(expected)?, covered));
        }
        let (dims, interleaved) = ([batch, heads, queries, width], inputs.input(0)?.shape().len() == 3);
        let sized = |dims: &[usize]| sized(Shape::from_slice(dims));
        let mut shapes = [
            sized(&dims)?,
            sized(&[batch, shared, keys, depth])?,
            sized(&[batch, shared, keys, width])?,
            sized(&[batch, heads, queries, keys])?,
        ];
        if interleaved {
            shapes[0] = Shape::from_slice(&[batch, queries, heads * width]);
        }
        Ok(Plan { given: [query, key, value], past, out: Heads::new(dims, interleaved), shapes, mask })
    }
}

impl Attention {
    fn work(&self, inputs: &Inputs<'_>, plan: &Plan) -> OpResult<AttentionPlan> {
        let ([batch, heads, queries, depth], [_, shared, fresh, width]) = (plan.given[0].dims, plan.given[2].dims);
        let keys = plan.past + fresh;
        let mut steps: SmallVec<_> = self.softcap.map(Step::Cap).into_iter().collect();
        if let Some((strides, 1..)) = plan.mask {
            let (mask, is_flags) = (Strided { input: MASK, strides }, inputs.input(MASK)?.dtype() == DType::Bool);
            steps.push(if is_flags { Step::Fill { mask, when: false, value: None } } else { Step::Add(mask) });
        }
        let covered = plan.mask.map_or(keys, |(_, covered)| covered);
        let (lengths, [strides @ .., _]) = (inputs.has_input(LENGTHS).then_some(LENGTHS), plan.out.strides);
        Ok(AttentionPlan {
            batch,
            heads,
            group: heads / shared,
            queries,
            keys,
            depth,
            width,
            query: Strided { input: 0, strides: plan.given[0].strides },
            scale: self.scale.unwrap_or(1.0 / (depth as f32).sqrt()),
            factors: SmallVec::new(),
            steps,
            window: Some(Window {
                covered,
                past: plan.past,
                lengths,
                reach: self.reach,
                pads_queries: self.pads_queries,
            }),
            zeroed: Zeroed::Masked,
            shape: plan.shapes[0].clone(),
            strides,
        })
    }

    /// The work for a GPU, with the keys and the values, if the op has this many outputs.
    pub fn plan_in_place(&self, inputs: &Inputs<'_>, outputs: usize) -> OpResult<(AttentionPlan, [Sequence; 2])> {
        let plan = self.plan(inputs)?;
        let sequences = [1, 2].map(|input| {
            let Heads { dims: [batch, heads, rows, len], strides } = plan.given[input];
            let [past, all] = [plan.past, plan.past + rows].map(|rows| Heads::new([batch, heads, rows, len], false));
            let past = Strided { input: PAST_KEY + input - 1, strides: past.strides };
            Sequence {
                fresh: Strided { input, strides },
                past: (plan.past > 0).then_some((past, plan.past)),
                joined: (input < outputs).then_some((input, all.strides)),
                dims: all.dims,
            }
        });
        Ok((self.work(inputs, &plan)?, sequences))
    }
}

impl Attention {
    #[cold]
    fn run_with_float_mask(&self, cx: &mut OpContext<'_>) -> OpResult {
        let mut inputs = Vec::from_iter((0..cx.input_count()).map(|index| cx.value_or_unset(index)));
        inputs[MASK] = as_type(cx, cx.input(MASK)?, DType::F32)?.into_owned().into();
        let outputs = exec::call(self, 0, &inputs, cx.output_count(), cx.host())?;
        outputs.into_iter().enumerate().for_each(|(index, output)| cx.set_output(index, output));
        Ok(())
    }
}

impl Plan {
    /// The past keys or values, if there are any, followed by the new ones in input `index`.
    fn present(&self, cx: &OpContext<'_>, index: usize) -> OpResult<(Heads, Tensor)> {
        let (given, fresh) = (self.given[index], cx.input(index)?);
        if self.past == 0 && (cx.output_count() <= index || fresh.shape().len() == 4) {
            return Ok((given, fresh.clone()));
        }
        let ([batch, heads, rows, len], fresh) = (given.dims, fresh.as_slice::<f32>()?);
        let joined = Heads::new([batch, heads, self.past + rows, len], false);
        if let Some(paged) = cx.input(PAST_KEY + index - 1).ok().and_then(Paged::of) {
            let [strides @ .., _] = given.strides;
            if let Some(all) =
                paged.append(Fresh { floats: fresh, strides, count: rows }, |_| self.past, joined.dims[2])?
            {
                return Ok((joined, all));
            }
        }
        let past = if self.past == 0 { &[][..] } else { cx.slice::<f32>(PAST_KEY + index - 1)? };
        let mut all = cx.alloc(DType::F32, &self.shapes[index])?;
        for (number, head) in all.as_mut_slice()?.chunks_mut(((self.past + rows) * len).max(1)).enumerate() {
            let (old, new) = head.split_at_mut(self.past * len);
            old.copy_from_slice(&past[number * old.len()..][..old.len()]);
            let start = number / heads * given.strides[0] + number % heads * given.strides[1];
            for (row, new) in new.chunks_mut(len).enumerate() {
                new.copy_from_slice(&fresh[start + row * given.strides[2]..][..len]);
            }
        }
        Ok((joined, all))
    }
}

impl Op for Attention {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if INTEGER_MASK.is_taken(cx) {
            return self.run_with_float_mask(cx);
        }
        let plan = self.plan(cx)?;
        let ((key, all_keys), (value, all_values)) = (plan.present(cx, 1)?, plan.present(cx, 2)?);
        let work = self.work(cx, &plan)?;
        let mut out = cx.alloc_output(0, DType::F32, &plan.shapes[0])?;
        let mut scores = cx.alloc(DType::F32, if cx.output_count() > 3 { &plan.shapes[3] } else { &[0] })?;
        charge_sums(cx, work.score_count(), work.depth + work.width);
        if work.keys == 0 || out.is_empty() {
            out.as_mut_slice()?.fill(0f32);
        } else {
            let scores = Some((self.stage, scores.as_mut_slice()?)).filter(|(_, scores)| !scores.is_empty());
            work.run(
                cx,
                Team::of(cx),
                [Past::of(&all_keys, key.dims, key.strides)?, Past::of(&all_values, value.dims, value.strides)?],
                out.as_mut_slice()?,
                scores,
            )?;
        }
        for (index, output) in [out, all_keys, all_values, scores].into_iter().enumerate() {
            cx.set_output(index, output);
        }
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        cx.charge_flops(flops_of_sums(product(&plan.shapes[3]), plan.given[0].dims[3] + plan.given[2].dims[3]));
        for (index, shape) in plan.shapes.into_iter().enumerate() {
            cx.set_output(index, DType::F32, shape);
        }
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let appends = [0, 1].map(|role| Some(Append { past: PAST_KEY + role, output: 1 + role }));
        Traits { paging: Paging { appends, reads: 1..3 }, ..Traits::default() }.plain_path(INTEGER_MASK)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats(0..MASK)?;
        let (mut result, values) = (cx.all_axes(0)?, cx.all_axes(2)?);
        let [mut batch, .., _] = result[..] else { return Err(Doubt::Unknown) };
        for index in (1..cx.input_count()).filter(|&index| index != MASK) {
            // The lengths may have any shape.
            let own = cx.all_axes(index).ok().filter(|own| index != LENGTHS || own.len() == 1);
            if let Some(&own) = own.as_ref().and_then(|own| own.first()) {
                batch = cx.same(batch, own).ok_or(Doubt::Unknown)?;
            }
        }
        let by_head = || Axes::from([batch, cx.computed(), cx.computed(), cx.computed()]);
        let mut scores = by_head();
        if cx.has_input(MASK) {
            cx.line_up(&mut scores, MASK);
        }
        let last = result.len() - 1;
        result.mix_from(1);
        result[last] = if [last, values.len()] == [3, 4] { Axis::mixed(values[3].len) } else { cx.computed() };
        result[0] = scores[0];
        cx.set_axes(1, by_head())?;
        cx.set_axes(2, by_head())?;
        cx.set_axes(3, scores)?;
        cx.set_axes(0, result)
    }
}
