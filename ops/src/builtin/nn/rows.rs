//! `LayerNormalization`, `RMSNormalization`, `Gelu`, `SoftmaxAlong`, `LogSoftmax` and `Hardmax`.

use ringmail_devices::{DType, Shape};

use super::product::{broadcast_dims, broadcast_to};
use super::{doubles, produce};
use crate::checks::{bad_arg, resolve_axis};
use crate::cpu::dense::gate::Gate;
use crate::cpu::dense::rows::{Choice, RowNorm};
use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::map_first;
use crate::cpu::product;
use crate::facts::{Axis, Deduced, FactContext};
use crate::traits::{Kind, Layouts, Traits};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    for (name, centres, schema) in [
        (
            "LayerNormalization",
            true,
            Schema::new(2..=3, 1..=3).summary("Standardises the dimensions from `axis` on, then scales and shifts."),
        ),
        (
            "RMSNormalization",
            false,
            Schema::new(2..=2, 1..=1)
                .summary("Divides the dimensions from `axis` on by their root mean square, then scales."),
        ),
    ] {
        let schema = schema.pure();
        registry.add(name, schema.arg("axis", ArgKind::Int).arg("epsilon", ArgKind::Float), move |spec| {
            let (axis, epsilon) = (spec.args.int("axis")?.unwrap_or(-1), spec.args.float("epsilon")?.unwrap_or(1e-5));
            Ok(LayerNorm { axis, epsilon, centres })
        });
    }

    let unary = |summary| Schema::new(1..=1, 1..=1).summary(summary).pure();
    let gelu = unary("Multiplies each element by the normal distribution's probability of a lower one.");
    registry.add("Gelu", gelu.arg("approximate", ArgKind::Text), |spec| gelu_arg(spec.args).map(Gelu));

    for (name, choice, summary) in [
        ("SoftmaxAlong", Choice::Probabilities, "Turns scores into probabilities, along `axis`."),
        ("LogSoftmax", Choice::LogProbabilities, "Turns scores into logarithms of probabilities, along `axis`."),
        ("Hardmax", Choice::Winner, "Gives 1 for the first largest score along `axis`, and 0 for the others."),
    ] {
        registry.add(name, unary(summary).arg("axis", ArgKind::Int).arg("flatten", ArgKind::Int), move |spec| {
            let (axis, flatten) = (spec.args.int("axis")?.unwrap_or(-1), spec.args.flag("flatten")? == Some(true));
            Ok(Choose { choice, axis, flatten })
        });
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    pub axis: i64,
    pub epsilon: f32,
    pub centres: bool,
}

impl LayerNorm {
    /// The input's shape, the first dimension of a row, and the shape of the statistics.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(Shape, usize, Shape)> {
        let shape = Shape::from_slice(inputs.input_of(0, DType::F32)?.shape());
        let axis = resolve_axis(self.axis, shape.len(), &shape)?;
        for index in (1..=2).filter(|&index| index == 1 || inputs.has_input(index)) {
            inputs.input_of(index, DType::F32)?;
            broadcast_dims(inputs, index, &shape)?;
        }
        let mut reduced = shape.clone();
        reduced[axis..].fill(1);
        Ok((shape, axis, reduced))
    }
}

impl Op for LayerNorm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if doubles::path(3).is_taken(cx) {
            return doubles::layer_norm(cx, self.axis, self.epsilon, self.centres);
        }
        let (shape, axis, reduced) = self.plan(cx)?;
        let mut moments = cx.alloc(DType::F32, &[if cx.output_count() > 1 { product(&reduced) } else { 0 }, 2])?;
        moments.as_mut_slice()?.fill(f32::NAN);
        map_first(cx, |cx, pass| {
            let values = |index| {
                let is_per_column = cx.input(index)?.shape().len() <= shape.len() - axis;
                broadcast_to(cx, index, &shape[if is_per_column { axis } else { 0 }..])
            };
            let (scale, shift) = (values(1)?, cx.has_input(2).then(|| values(2)).transpose()?);
            let (row_len, LayerNorm { epsilon, centres, .. }) = (product(&shape[axis..]), *self);
            let norm =
                RowNorm { row_len, epsilon, centres, residual: None, scale: Some(&scale), shift: shift.as_deref() };
            norm.apply(Team::of(cx), pass, moments.as_mut_slice()?)
        })?;
        for index in 1..cx.output_count() {
            produce(cx, index, &reduced, |_, _, out| {
                out.iter_mut().zip(moments.as_slice()?.chunks(2)).for_each(|(out, pair)| *out = pair[index - 1]);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (.., reduced) = self.plan(cx)?;
        (1..=2).for_each(|index| cx.set_output(index, DType::F32, &reduced));
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        let LayerNorm { axis, epsilon, centres } = *self;
        Traits::of(Kind::LayerNorm { axis, epsilon, centres }).plain_path(doubles::path(3))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats_or(&doubles::path(3))?;
        let mut axes = cx.axes(0)?;
        (1..cx.input_count()).filter(|&index| cx.has_input(index)).for_each(|index| cx.line_up(&mut axes, index));
        let first = cx.find_axis(&mut axes, self.axis)?;
        axes.mix_from(first);
        cx.set_axes(0, axes.clone())?;
        axes[first..].fill(Axis::UNIT);
        (1..3).try_for_each(|index| cx.set_axes(index, axes.clone()))
    }
}

/// The form of GELU that the `approximate` argument names.
pub(crate) fn gelu_arg(args: &Args) -> OpResult<Gate> {
    match args.text("approximate")? {
        None | Some("none") => Ok(Gate::GELU),
        Some("tanh") => Ok(Gate::GELU_TANH),
        Some(other) => Err(bad_arg("approximate", format_args!("{other:?}"), "\"none\" or \"tanh\"")),
    }
}

/// GELU or SiLU of each element.
pub struct Gelu(pub Gate);

impl Op for Gelu {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if doubles::path(1).is_taken(cx) {
            return doubles::gelu(cx, self.0);
        }
        map_first(cx, |cx, pass| {
            let team = Team::of(cx);
            let level = team.level;
            pass.change_rows(team, 1, 2, &|_, values| self.0.apply(level, values))
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.input_of(0, DType::F32)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Gate(self.0)).layouts(Layouts::FIRST).plain_path(doubles::path(1))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats_or(&doubles::path(1))?;
        cx.set_axes(0, cx.axes(0)?)
    }
}

pub struct Choose {
    pub choice: Choice,
    pub axis: i64,
    /// Whether a row is all dimensions from the axis on.
    flatten: bool,
}

impl Choose {
    /// The length of a row, and how far apart its elements lie.
    pub fn rows(&self, inputs: &Inputs<'_>) -> OpResult<(usize, usize)> {
        let shape = inputs.input_of(0, DType::F32)?.shape();
        let tail = &shape[resolve_axis(self.axis, shape.len(), shape)?..];
        Ok(if self.flatten { (product(tail), 1) } else { (tail[0], product(&tail[1..])) })
    }
}

impl Op for Choose {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if doubles::path(1).is_taken(cx) {
            return doubles::choose(cx, self.choice, self.axis, self.flatten);
        }
        let (len, stride) = self.rows(cx)?;
        map_first(cx, |cx, pass| self.choice.apply(Team::of(cx), len, stride, pass))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        self.rows(cx)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(if self.choice == Choice::Probabilities { Kind::Softmax(self.axis) } else { Kind::Other })
            .plain_path(doubles::path(1))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats_or(&doubles::path(1))?;
        cx.set_across(&[self.axis], self.flatten)
    }
}
