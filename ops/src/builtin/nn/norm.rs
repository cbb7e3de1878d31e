//! `SpatialBN`, `InstanceNorm`, `GroupNormalization` and local response normalisation.

use ringmail_devices::{DType, Layout, Shape, fallible};

use super::variant::Variant;
use super::{doubles, produce};
use crate::checks::{bad_arg, bad_shape};
use crate::cpu::dense::moments::{Moments, channel_moments, merge_moments};
use crate::cpu::dense::norm::LocalResponse;
use crate::cpu::dense::pointwise::{Affine, Clamp, Pass, apply_affine};
use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::map_first;
use crate::facts::{Deduced, FactContext};
use crate::images::{Images, Order, deduce_each_image};
use crate::traits::{Kind, Layouts, Traits};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let with_args =
        |schema: Schema| schema.arg("epsilon", ArgKind::Float).arg("order", ArgKind::Text).in_place(0, 0).pure();

    // The schema admits the training form, so that it is refused in plain words.
    let batch =
        Schema::new(5..=7, 1..=5).summary("Normalises each channel by a stored mean and variance; test mode only.");
    let batch = with_args(batch).required_arg("is_test", ArgKind::Int).in_place(3, 1).in_place(4, 2);
    registry.add("SpatialBN", batch.in_place(5, 3).in_place(6, 4), |spec| {
        if spec.args.flag("is_test")? != Some(true) {
            return Err(bad_arg("is_test", 0, "1: batch normalisation cannot be trained"));
        }
        if (spec.inputs, spec.outputs) != (5, 1) {
            let (inputs, outputs) = (spec.inputs, spec.outputs);
            return Err(OpError::new(format!(
                "has {inputs} inputs and {outputs} outputs, expected 5 and 1 with `is_test`"
            )));
        }
        Ok(BatchNorm { epsilon: epsilon(spec.args)?, order: Order::from_args(spec.args)? })
    });

    let instance =
        Schema::new(3..=3, 1..=3).summary("Normalises each channel of each image by its own mean and variance.");
    registry.add("InstanceNorm", with_args(instance), |spec| {
        Ok(InstanceNorm { epsilon: epsilon(spec.args)?, order: Order::from_args(spec.args)?, groups: None })
    });

    let group = Schema::new(3..=3, 1..=1).summary("Normalises each group of an image's channels by its own moments.");
    registry.add("GroupNormalization", with_args(group).required_arg("num_groups", ArgKind::Int), |spec| {
        let groups = match spec.args.int("num_groups")?.unwrap_or(0) {
            groups @ 1.. => Some(groups as usize),
            other => return Err(bad_arg("num_groups", other, "1 or more")),
        };
        Ok(Variant(InstanceNorm { epsilon: epsilon(spec.args)?, order: Order::from_args(spec.args)?, groups }))
    });

    let response = |summary| {
        let schema = Schema::new(1..=1, 1..=2).summary(summary).pure().required_arg("size", ArgKind::Int);
        let names = ["alpha", "beta", "bias"].into_iter();
        names.fold(schema, |schema, name| schema.arg(name, ArgKind::Float)).arg("order", ArgKind::Text)
    };
    let odd = response("Divides each element by a power of the squares in neighbouring channels.");
    registry.add("LRN", odd, |spec| Lrn::new(spec.args, 1, "a positive odd number"));
    let even = response("As `LRN`, over an even number of channels, of which one more lies after than before.");
    registry.add("EvenLRN", even, |spec| Lrn::new(spec.args, 0, "a positive even number").map(Variant));
}

fn epsilon(args: &Args) -> OpResult<f32> {
    match args.float("epsilon")?.unwrap_or(1e-5) {
        epsilon if epsilon >= 0.0 => Ok(epsilon),
        other => Err(bad_arg("epsilon", other, "0 or more")),
    }
}

fn deduce_channel_norm(cx: &FactContext<'_>) -> Deduced {
    cx.floats_or(&doubles::path(cx.input_count()))?;
    let mut axes = cx.axes(0)?;
    axes.mix_from(1);
    cx.set_axes(0, axes)
}

/// Input 0, once the inputs after it are known to hold a value for each of its channels. A list has one.
pub fn with_channel_inputs(inputs: &Inputs<'_>, order: Order) -> OpResult<Images> {
    let images = match *inputs.input_of(0, DType::F32)?.shape() {
        [len] if inputs.input(1)?.len() == 1 => {
            Images { shape: Shape::from_slice(&[len, 1]), order, layout: Layout::Standard }
        }
        _ => Images::first_input(inputs, order)?,
    };
    for index in 1..inputs.input_count() {
        inputs.input_sized(index, DType::F32, images.channels())?;
    }
    Ok(images)
}

#[derive(Clone, Copy, Debug)]
pub struct BatchNorm {
    pub epsilon: f32,
    pub order: Order,
}

impl BatchNorm {
    /// The op's step, from the scale, bias, mean and variance that start at this index.
    pub fn affine(epsilon: f32, inputs: &Inputs<'_>, first: usize, channels: usize) -> OpResult<Affine> {
        let read = |index| OpResult::Ok(inputs.input_sized(first + index, DType::F32, channels)?.as_slice::<f32>()?);
        let (scale, bias, mean, variance) = (read(0)?, read(1)?, read(2)?, read(3)?);
        let scale = scale.iter().zip(variance).map(|(scale, variance)| scale / (variance + epsilon).sqrt());
        let scale = fallible::collect(scale)?;
        let shift =
            fallible::collect(bias.iter().zip(mean).zip(&scale).map(|((bias, mean), scale)| bias - mean * scale))?;
        Ok(Affine { scale, shift })
    }
}

impl Op for BatchNorm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if self.order == Order::Nchw && doubles::path(5).is_taken(cx) {
            return doubles::batch_norm(cx, self.epsilon);
        }
        let images = with_channel_inputs(cx, self.order)?;
        let step = BatchNorm::affine(self.epsilon, cx, 1, images.channels())?;
        map_first(cx, |cx, pass| apply_affine(Team::of(cx), &[step], Clamp::NONE, images.channel_run(), pass))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        with_channel_inputs(cx, self.order)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::BatchNorm { epsilon: self.epsilon, order: self.order })
            .layouts(Layouts::FIRST.in_order(self.order))
            .plain_path(doubles::path(5))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_channel_norm(cx)
    }
}

/// Its further outputs are the means and the inverse standard deviations.
pub struct InstanceNorm {
    pub epsilon: f32,
    pub order: Order,
    /// How many groups of channels share their moments, unless each channel has its own.
    pub groups: Option<usize>,
}

impl InstanceNorm {
    /// Input 0, once the scale and the bias are known to hold a value for each channel or group.
    pub fn images(&self, inputs: &Inputs<'_>) -> OpResult<Images> {
        let Some(groups) = self.groups else { return with_channel_inputs(inputs, self.order) };
        let images = Images::first_input(inputs, self.order)?;
        if images.channels() % groups != 0 {
            return Err(bad_shape(0, &images.shape, format_args!("channels that {groups} groups divide")));
        }
        let len = if inputs.input(1)?.len() == groups { groups } else { images.channels() };
        (1..3).try_for_each(|index| inputs.input_sized(index, DType::F32, len).map(drop))?;
        Ok(images)
    }

    /// The steps for one image. The mean is taken off by itself, as the products of it and a value would cancel.
    fn steps(&self, scale: &[f32], bias: &[f32], moments: &[[f64; 2]]) -> OpResult<[Affine; 2]> {
        let (mut centring, mut scaling) = (Affine::identity(moments.len())?, Affine::identity(moments.len())?);
        for (channel, own) in moments.iter().copied().map(Moments::from).enumerate() {
            let ([mean, rest], given) = (own.split_mean(), channel / (moments.len() / scale.len()));
            let factor = scale[given] * own.inverse_deviation(self.epsilon);
            centring.shift[channel] = -mean;
            (scaling.scale[channel], scaling.shift[channel]) = (factor, bias[given] - rest * factor);
        }
        Ok([centring, scaling])
    }
}

impl Op for InstanceNorm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if self.order == Order::Nchw && cx.output_count() == 1 && doubles::path(3).is_taken(cx) {
            return doubles::group_norm(cx, self.groups, self.epsilon);
        }
        let images = self.images(cx)?;
        if cx.output_count() == 1 && cx.input(0)?.is_empty() {
            // An empty input may have more images than there is memory for the moments of.
            return map_first(cx, |_, _| Ok(()));
        }
        let shape = Shape::from_slice(&[images.batch(), images.channels()]);
        let mut moments = cx.alloc(DType::F64, &[shape[0], shape[1], 2])?;
        let moments = moments.as_mut_slice::<f64>()?.as_chunks_mut::<2>().0;
        channel_moments(Team::of(cx), images.view(cx.slice(0)?), moments)?;
        if let Some(groups) = self.groups {
            merge_moments(moments, images.channels() / groups);
        }
        let moments = &*moments;
        for index in 1..cx.output_count() {
            produce(cx, index, &shape, |_, _, out| {
                for (out, &own) in out.iter_mut().zip(moments) {
                    let own = Moments::from(own);
                    *out = if index == 1 { own.mean as f32 } else { own.inverse_deviation(self.epsilon) };
                }
                Ok(())
            })?;
        }
        map_first(cx, |cx, Pass { from, to }| {
            let len = to.len() / images.batch();
            for (number, (to, moments)) in to.chunks_mut(len).zip(moments.chunks(images.channels())).enumerate() {
                let steps = self.steps(cx.slice(1)?, cx.slice(2)?, moments)?;
                let pass = Pass { from: from.map(|from| &from[number * len..][..len]), to };
                apply_affine(Team::of(cx), &steps, Clamp::NONE, images.channel_run(), pass)?;
            }
            Ok(())
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let images = self.images(cx)?;
        for index in 1..cx.output_count() {
            cx.set_output(index, DType::F32, [images.batch(), images.channels()]);
        }
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().layouts(Layouts::FIRST.in_order(self.order)).plain_path(doubles::path(3))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_channel_norm(cx)
    }
}

/// Its second output is the scale, before the power.
pub struct Lrn {
    pub response: LocalResponse,
    pub order: Order,
}

impl Lrn {
    fn new(args: &Args, parity: i64, expected: &str) -> OpResult<Lrn> {
        let size = match args.int("size")?.unwrap_or(0) {
            size @ 1.. if size % 2 == parity => size as usize,
            other => return Err(bad_arg("size", other, expected)),
        };
        let float = |name, default| args.float(name).map(|value| value.unwrap_or(default));
        let response =
            LocalResponse { size, alpha: float("alpha", 0.0)?, beta: float("beta", 0.0)?, bias: float("bias", 1.0)? };
        Ok(Lrn { response, order: Order::from_args(args)? })
    }
}

impl Op for Lrn {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let input = Images::first_input(cx, self.order)?;
        for index in 0..cx.output_count() {
            let output = Images { layout: if index == 0 { input.layout } else { Layout::Standard }, ..input.clone() };
            output.produce(cx, index, |cx, team, out| {
                let mut spare = None;
                let data = input.view(cx.slice(0)?).interleaved(team, &mut spare)?;
                let kernel = if index == 0 { LocalResponse::normalise } else { LocalResponse::scales };
                kernel(&self.response, team, data, input.channels(), out)
            })?;
        }
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        Images::first_input(cx, self.order)?;
        cx.set_output_like(1, 0)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits { has_optional_outputs: true, ..Traits::default().layouts(Layouts::FIRST.in_order(self.order)) }
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_each_image(cx)?;
        let mut axes = cx.axes(0)?;
        axes.mix_from(1);
        cx.set_axes(1, axes)
    }
}
