//! `Relu`, `LeakyRelu`, `PRelu`, `Clip`, `Sigmoid`, `Tanh` and `Softmax`.

use ringmail_devices::DType;

use super::doubles;
use crate::builtin::math::unary::Unary;
use crate::checks::{bad_shape, resolve_axis};
use crate::cpu::dense::pointwise::{Clamp, Function, leak_by_channel};
use crate::cpu::dense::rows::Choice;
use crate::cpu::dense::softmax::softmax;
use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::map_first;
use crate::cpu::product;
use crate::facts::{Deduced, FactContext};
use crate::images::{Images, Order, deduce_each_image};
use crate::traits::{Kind, Layouts, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let schema = |summary| Schema::new(1..=1, 1..=1).summary(summary).pure().in_place(0, 0);
    for (name, function, summary) in [
        ("Relu", Function::Clamp(Clamp::RELU), "Replaces negative elements by zero."),
        ("Sigmoid", Function::Sigmoid, "Gives `1 / (1 + exp(-x))` for each element."),
        ("Tanh", Function::Tanh, "Gives the hyperbolic tangent of each element."),
    ] {
        registry.add(name, schema(summary), move |_| Ok(Activation(function)));
    }

    let leaky = schema("Multiplies negative elements by `alpha`.").arg("alpha", ArgKind::Float);
    registry.add("LeakyRelu", leaky, |spec| Ok(Activation(Function::Leaky(spec.args.float("alpha")?.unwrap_or(0.01)))));

    let clip = schema("Limits each element to the range from `min` to `max`.");
    registry.add("Clip", clip.arg("min", ArgKind::Float).arg("max", ArgKind::Float), |spec| {
        let (low, high) = (spec.args.float("min")?.unwrap_or(f32::MIN), spec.args.float("max")?.unwrap_or(f32::MAX));
        Ok(Activation(Function::Clamp(Clamp { low, high })))
    });

    let prelu = Schema::new(2..=2, 1..=1).summary("Multiplies negative elements by one slope, or by their channel's.");
    registry.add("PRelu", prelu.arg("order", ArgKind::Text).pure().in_place(0, 0), |spec| {
        Ok(PRelu { order: Order::from_args(spec.args)? })
    });

    let softmax =
        Schema::new(1..=1, 1..=1).summary("Turns scores into probabilities, over the dimensions from `axis` on.");
    registry.add("Softmax", softmax.arg("axis", ArgKind::Int).pure(), |spec| {
        Ok(Softmax { axis: spec.args.int("axis")?.unwrap_or(1) })
    });
}

pub struct Activation(pub Function);

impl Activation {
    pub fn unary(&self) -> Unary {
        Unary { function: self.0.into() }
    }
}

impl Op for Activation {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        self.unary().run(cx)
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        self.unary().infer(cx)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Unary(self.0.into())).layouts(Layouts::FIRST)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        self.unary().deduce(cx)
    }
}

pub struct PRelu {
    pub order: Order,
}

impl PRelu {
    /// How many consecutive elements share a slope, unless all do.
    pub fn slope_run(&self, inputs: &Inputs<'_>) -> OpResult<Option<usize>> {
        inputs.input_of(0, DType::F32)?;
        let slopes = inputs.input_of(1, DType::F32)?;
        if slopes.len() == 1 {
            return Ok(None);
        }
        let images = Images::first_input(inputs, self.order)?;
        if slopes.len() != images.channels() {
            return Err(bad_shape(1, slopes.shape(), format_args!("[1] or [{}]", images.channels())));
        }
        Ok(Some(images.channel_run()))
    }
}

impl Op for PRelu {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let Some(run) = self.slope_run(cx)? else { return Activation(Function::Leaky(cx.slice(1)?[0])).run(cx) };
        map_first(cx, |cx, pass| {
            let (team, slopes) = (Team::of(cx), cx.slice(1)?);
            leak_by_channel(team, slopes, run, pass)
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        self.slope_run(cx)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().layouts(Layouts::FIRST.in_order(self.order))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_each_image(cx)
    }
}

pub struct Softmax {
    pub axis: i64,
}

impl Softmax {
    pub fn row_len(&self, inputs: &Inputs<'_>) -> OpResult<usize> {
        let shape = inputs.input_of(0, DType::F32)?.shape();
        Ok(product(&shape[resolve_axis(self.axis, shape.len(), shape)?..]))
    }
}

impl Op for Softmax {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if doubles::path(1).is_taken(cx) {
            return doubles::choose(cx, Choice::Probabilities, self.axis, true);
        }
        let row_len = self.row_len(cx)?;
        map_first(cx, |cx, pass| softmax(Team::of(cx), row_len, pass))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        self.row_len(cx)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Softmax(self.axis)).plain_path(doubles::path(1))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats_or(&doubles::path(1))?;
        cx.set_across(&[self.axis], true)
    }
}
