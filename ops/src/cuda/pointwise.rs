//! Activations and normalisation.

use ringmail_devices::cuda::DevicePtr;

use super::launch::{Grid, NULL, launch, source};
use crate::kernels::norm::LocalResponse;
use crate::kernels::pointwise::{Clamp, Function};
use crate::{GpuContext, OpResult};

pub(super) const SOURCE: &str = source!("pointwise.cu");

/// How a tensor's elements belong to channels.
#[derive(Clone, Copy)]
pub(crate) struct Channels {
    pub count: usize,
    /// How many consecutive elements belong to one channel.
    pub run: usize,
}

pub(crate) fn activate(cx: &mut GpuContext<'_>, function: Function) -> OpResult {
    let (y, x, count) = cx.first_pair()?;
    let grid = Grid::elements(count);
    match function {
        Function::Clamp(Clamp { low, high }) => launch!(cx, grid, clamp_between(y, x, low, high, count)),
        Function::Leaky(slope) => launch!(cx, grid, leak(y, x, NULL, slope, 1usize, 1usize, count)),
        Function::Sigmoid => launch!(cx, grid, sigmoid(y, x, count)),
        Function::Tanh => launch!(cx, grid, hyperbolic_tangent(y, x, count)),
    }
}

/// Multiplies negative elements by the slopes in input 1, of which each lasts for `run` elements.
pub(crate) fn leak_by_channel(cx: &mut GpuContext<'_>, run: usize) -> OpResult {
    let ((y, x, count), channels) = (cx.first_pair()?, cx.input(1)?.len());
    launch!(cx, Grid::elements(count), leak(y, x, cx.input_ptr(1)?, 0f32, channels, run, count))
}

/// Normalises `images` images, each by its own means and variances, then scales by input 1 and adds input 2.
fn normalise(
    cx: &mut GpuContext<'_>,
    Channels { count: channels, run }: Channels,
    images: usize,
    [means, variances]: [DevicePtr; 2],
    epsilon: f32,
) -> OpResult {
    let ((y, x, count), scales, biases) = (cx.first_pair()?, cx.input_ptr(1)?, cx.input_ptr(2)?);
    let (grid, stretch) = (Grid::elements(count), count / images.max(1));
    launch!(cx, grid, normalise(y, x, scales, biases, means, variances, epsilon, channels, run, stretch, count))
}

/// The inputs after the first are the scales, biases, means and variances.
pub(crate) fn batch_norm(cx: &mut GpuContext<'_>, channels: Channels, epsilon: f32) -> OpResult {
    normalise(cx, channels, 1, [cx.input_ptr(3)?, cx.input_ptr(4)?], epsilon)
}

/// Any further outputs get the means and the inverse standard deviations.
pub(crate) fn instance_norm(cx: &mut GpuContext<'_>, channels: Channels, epsilon: f32) -> OpResult {
    let ((_, x, count), images) = (cx.first_pair()?, cx.input(0)?.shape()[0]);
    let planes = images * channels.count;
    let means = if cx.output_count() > 1 { cx.output_ptr(1)? } else { cx.floats(&[planes])? };
    let (variances, inverses, pixels) = (cx.floats(&[planes])?, cx.optional_output(2)?, count / planes.max(1));
    launch!(
        cx,
        Grid::rows(planes, pixels),
        channel_moments(means, variances, inverses, x, epsilon, planes, channels.count, pixels, channels.run)
    )?;
    normalise(cx, channels, images, [means, variances], epsilon)
}

/// Any second output gets the scales.
pub(crate) fn local_response(cx: &mut GpuContext<'_>, channels: Channels, response: LocalResponse) -> OpResult {
    let ((y, x, count), LocalResponse { size, alpha, beta, bias }) = (cx.first_pair()?, response);
    let (grid, scales, factor) = (Grid::elements(count), cx.optional_output(1)?, alpha / size as f32);
    launch!(cx, grid, local_response(y, scales, x, size / 2, factor, beta, bias, channels.count, channels.run, count))
}

/// Adds the biases in input 2, if there is one, to output 0. Each lasts for `run` elements.
pub(super) fn add_bias(cx: &mut GpuContext<'_>, run: usize) -> OpResult {
    if !cx.has_input(2) {
        return Ok(());
    }
    let (y, count) = (cx.output_ptr(0)?, cx.output(0)?.len());
    launch!(cx, Grid::elements(count), add_bias(y, cx.input_ptr(2)?, cx.input(2)?.len(), run, count))
}
