//! `MaxPool`, `AveragePool` and `LpPool`.

use ringmail_devices::{DType, Layout, TensorInternals};

use super::quantised::Quantised;
use super::variant::Variant;
use crate::checks::bad_arg;
use crate::cpu::dense::slide::{Reduction, slide, suits_planes};
use crate::cpu::dense::team::Team;
use crate::cpu::dense::window::Spans;
use crate::cpu::integer::slide::maxima;
use crate::facts::{Axes, Deduced, Dim, Dims, FactContext};
pub use crate::images::Pool;
use crate::images::{Geometry, Order, deduce_size, window_args, with_layout};
use crate::traits::{Kind, Layouts, Traits};
use crate::{ArgKind, Op, OpContext, OpResult, Registry, Schema, ShapeContext, ShapeContextInternals};

pub(super) fn register(registry: &mut Registry) {
    let schema = |summary| declare(Schema::new(1..=1, 1..=1).summary(summary));
    let max = schema("Gives the largest value under each window.");
    registry.add("MaxPool", max, |spec| Pool::new(spec.args, Reduction::Max));

    let average = schema("Gives the mean under each window.").arg("count_include_pad", ArgKind::Int);
    registry.add("AveragePool", average, |spec| {
        Pool::new(spec.args, Reduction::Mean { count_padding: spec.args.flag("count_include_pad")? == Some(true) })
    });

    let norm = schema("Gives the `p`-norm of the values under each window.").arg("p", ArgKind::Float);
    registry.add("LpPool", norm, |spec| match spec.args.float("p")?.unwrap_or(2.0) {
        power if power > 0.0 => Ok(Variant(Pool { power: Some(power), ..Pool::new(spec.args, Reduction::Sum)? })),
        other => Err(bad_arg("p", other, "a number above 0")),
    });
}

/// Declares what all pools take.
pub(crate) fn declare(schema: Schema) -> Schema {
    window_args::declare(schema.pure()).arg("global_pooling", ArgKind::Int).arg("ceil_mode", ArgKind::Int)
}

impl Pool {
    /// Pools images that have their channels last.
    fn pool(&self, team: Team<'_>, images: &[f32], channels: usize, spans: &Spans, out: &mut [f32]) -> OpResult {
        let Some(power) = self.power else { return slide(team, images, channels, spans, self.reduction, out) };
        let mut powers = team.floats(&[images.len()])?;
        let powers = powers.as_mut_slice()?;
        powers.copy_from_slice(images);
        raise(team, powers, power)?;
        slide(team, powers, channels, spans, self.reduction, out)?;
        raise(team, out, power.recip())
    }
}

/// Raises the magnitude of each value to a power.
fn raise(team: Team<'_>, values: &mut [f32], power: f32) -> OpResult {
    team.share_rows(values, 1, 4, &|_, values| match power {
        2.0 => values.iter_mut().for_each(|value| *value *= *value),
        0.5 => values.iter_mut().for_each(|value| *value = value.abs().sqrt()),
        _ => values.iter_mut().for_each(|value| *value = value.abs().powf(power)),
    })
}

fn largest_bytes(pool: &Pool, cx: &mut OpContext<'_>) -> OpResult {
    let dtype = pool.element_type(cx)?;
    let Geometry { spans, output, .. } = pool.geometry(cx, dtype)?;
    let images = Quantised::laid_out(cx, 0, 1, Layout::ChannelsLast)?;
    let mut result = cx.alloc_output(0, dtype, &output.shape)?.with_layout(Layout::ChannelsLast);
    maxima(Team::of(cx), images.windows(spans)?, result.as_mut_bytes()?)?;
    let result = with_layout(cx, &result, output.layout)?;
    cx.set_output(0, result);
    Ok(())
}

impl Op for Pool {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if self.element_type(cx)? != DType::F32 {
            return largest_bytes(self, cx);
        }
        let Geometry { input, spans, output } = self.geometry(cx, DType::F32)?;
        if !input.is_interleaved() && suits_planes(input.channels(), &spans) {
            let mut planes = cx.alloc_output(0, DType::F32, &output.shape)?;
            self.pool(Team::of(cx), cx.slice(0)?, 1, &spans, planes.as_mut_slice()?)?;
            cx.set_output(0, planes);
            return Ok(());
        }
        output.produce(cx, 0, |cx, team, out| {
            let mut spare = None;
            self.pool(team, input.view(cx.slice(0)?).interleaved(team, &mut spare)?, input.channels(), &spans, out)
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let dtype = self.element_type(cx)?;
        let output = self.geometry(cx, dtype)?.output;
        cx.set_output(0, dtype, &output.shape);
        cx.set_layout(0, output.layout);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let kind = if self.order == Order::Nchw && self.power.is_none() { Kind::Pool(self) } else { Kind::Other };
        Traits::of(kind).layouts(Layouts::FIRST.in_order(self.order))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        match self.reduction {
            Reduction::Max => {
                cx.require_among(0, super::argmax_pool::MAX_POOL_TYPES)?;
                cx.set_type(0, cx.dtype(0));
            }
            _ => cx.floats(0..1)?,
        }
        let images =
            self.window.as_ref().map_or_else(|| cx.axes(0), |window| cx.axes_of_rank(0, window.axes.len() + 2))?;
        if images.is_open || images.len() < 3 {
            return cx.set_axes(0, Axes::from_iter(images.first().copied()).open());
        }
        let size = match &self.window {
            Some(window) => deduce_size(cx, window, self.order.size(&images))?,
            None => Dims::from_elem(Dim::ONE, images.len() - 2),
        };
        cx.set_axes(0, self.order.axes(&images, images[self.order.channel_axis(images.len())].len, size))
    }
}
