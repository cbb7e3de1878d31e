//! `DeformConv`: a convolution in two dimensions whose taps are each moved by an offset.

use ringmail_devices::{DType, Shape};

use super::{charge_sums, infer_sums, produce};
use crate::checks::{bad_arg, bad_shape, count_arg, counts_arg, sized};
use crate::cpu::dense::matmul::{Matrix, multiply_each};
use crate::cpu::elementwise::for_each_row;
use crate::facts::{Axis, Deduced, Doubt, FactContext};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpResult, Registry, Schema, ShapeContext};

const OFFSETS: usize = 2;
const BIAS: usize = 3;
const MASK: usize = 4;

pub(super) fn register(registry: &mut Registry) {
    let summary = "Convolves images whose taps are moved. The inputs are X, W, offsets, a bias and a mask.";
    let schema = Schema::new(3..=5, 1..=1).summary(summary).pure();
    let lists = ["kernel_shape", "strides", "dilations", "pads"];
    let schema = lists.into_iter().fold(schema, |schema, name| schema.arg(name, ArgKind::Ints));
    let schema = schema.arg("group", ArgKind::Int).arg("offset_group", ArgKind::Int);
    registry.add("DeformConv", schema, |spec| DeformConv::new(spec.args));
}

struct DeformConv {
    strides: [usize; 2],
    dilations: [usize; 2],
    /// Before the rows and the columns, and then after them.
    pads: [usize; 4],
    groups: usize,
    offset_groups: usize,
}

fn sizes_arg<const N: usize>(args: &Args, name: &str, least: usize) -> OpResult<[usize; N]> {
    let Some(given) = counts_arg(args, name)? else { return Ok([least; N]) };
    let fitting = given[..].try_into().ok().filter(|_| given.iter().all(|size| (least..1 << 31).contains(size)));
    fitting.ok_or_else(|| bad_arg(name, format_args!("{given:?}"), format_args!("{N} sizes of {least} or more")))
}

/// The value between four pixels, with zeros around the image.
#[inline]
fn sample(image: &[f32], [height, width]: [usize; 2], [y, x]: [f32; 2]) -> f32 {
    if !(y > -1.0 && x > -1.0 && y < height as f32 && x < width as f32) {
        return 0.0;
    }
    let (row, column) = ((y + 1.0) as usize, (x + 1.0) as usize);
    let (down, right) = (y - (row as f32 - 1.0), x - (column as f32 - 1.0));
    let pixel =
        |row: usize, column: usize| if row < height && column < width { image[row * width + column] } else { 0.0 };
    let line = |row| pixel(row, column.wrapping_sub(1)) * (1.0 - right) + pixel(row, column) * right;
    line(row.wrapping_sub(1)) * (1.0 - down) + line(row) * down
}

impl DeformConv {
    fn new(args: &Args) -> OpResult<DeformConv> {
        sizes_arg::<2>(args, "kernel_shape", 1)?;
        Ok(DeformConv {
            strides: sizes_arg(args, "strides", 1)?,
            dilations: sizes_arg(args, "dilations", 1)?,
            pads: sizes_arg(args, "pads", 0)?,
            groups: count_arg(args, "group", 1)?.unwrap_or(1),
            offset_groups: count_arg(args, "offset_group", 1)?.unwrap_or(1),
        })
    }

    /// The shapes of the input, the weights and the output.
    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<[[usize; 4]; 3]> {
        let input @ [batch, channels, ..] = inputs.dims::<4>(0, DType::F32, "[N, C, H, W]")?;
        let weights @ [filters, depth, ..] = inputs.dims::<4>(1, DType::F32, "[M, C / group, H, W]")?;
        if channels % self.offset_groups != 0 {
            return Err(bad_shape(0, &input, format_args!("channels that {} groups divide", self.offset_groups)));
        }
        if depth.checked_mul(self.groups) != Some(channels) || filters % self.groups != 0 || weights.contains(&0) {
            return Err(bad_shape(
                1,
                &weights,
                format_args!("filters for {channels} channels in {} groups", self.groups),
            ));
        }
        let size = |axis: usize| {
            let reach = (weights[2 + axis] - 1).saturating_mul(self.dilations[axis]).saturating_add(1);
            let room = (input[2 + axis] + self.pads[axis] + self.pads[2 + axis]).checked_sub(reach);
            room.map(|room| room / self.strides[axis] + 1).ok_or_else(|| bad_shape(0, &input, "room for the kernel"))
        };
        let (height, width, taps) = (size(0)?, size(1)?, self.offset_groups * weights[2] * weights[3]);
        inputs.input_shaped(OFFSETS, DType::F32, &[batch, 2 * taps, height, width])?;
        if inputs.has_input(BIAS) {
            inputs.input_sized(BIAS, DType::F32, filters)?;
        }
        if inputs.has_input(MASK) {
            inputs.input_shaped(MASK, DType::F32, &[batch, taps, height, width])?;
        }
        let output = [batch, filters, height, width];
        sized(Shape::from_slice(&output)).map(|_| [input, weights, output])
    }

    /// Fills `taken` with a row for each channel and tap of one image, which has what that tap reads at each output position.
    fn take_samples(&self, cx: &OpContext<'_>, shapes: [[usize; 4]; 3], image: usize, taken: &mut [f32]) -> OpResult {
        let [[_, channels, height, width], [.., tall, wide], [.., rows, columns]] = shapes;
        let (pixels, offsets) = (cx.slice::<f32>(0)?, cx.slice::<f32>(OFFSETS)?);
        let (mask, taps, area) =
            (cx.has_input(MASK).then(|| cx.slice::<f32>(MASK)).transpose()?, tall * wide, rows * columns);
        for_each_row(cx, taken, area, |number, row| {
            let (channel, tap) = (number / taps, number % taps);
            let plane = &pixels[(image * channels + channel) * height * width..];
            let own = (image * self.offset_groups + channel / (channels / self.offset_groups)) * taps + tap;
            let (down, across) = offsets[2 * own * area..].split_at(area);
            let start = |axis: usize, output: usize, tap: usize| {
                (output * self.strides[axis] + tap * self.dilations[axis]) as f32 - self.pads[axis] as f32
            };
            for (line, row) in row.chunks_mut(columns).enumerate() {
                let y = start(0, line, tap / wide);
                for (column, value) in row.iter_mut().enumerate() {
                    let at = line * columns + column;
                    let point = [y + down[at], start(1, column, tap % wide) + across[at]];
                    *value = sample(plane, [height, width], point) * mask.map_or(1.0, |mask| mask[own * area + at]);
                }
            }
        })
    }
}

impl Op for DeformConv {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shapes @ [_, [filters, channels, tall, wide], output] = self.plan(cx)?;
        let (depth, area, each) = (channels * tall * wide, output[2] * output[3], filters / self.groups);
        produce(cx, 0, &Shape::from_slice(&output), |cx, team, output| {
            charge_sums(cx, output.len(), depth);
            let (mut taken, weights) = (team.floats(&[self.groups * depth, area])?, cx.slice::<f32>(1)?);
            for (image, output) in output.chunks_mut(filters * area).enumerate() {
                self.take_samples(cx, shapes, image, taken.as_mut_slice()?)?;
                let taken = taken.as_slice::<f32>()?;
                let pair = |group: usize| {
                    let left = Matrix::new(&weights[group * each * depth..][..each * depth], each, depth);
                    (left, Matrix::new(&taken[group * depth * area..][..depth * area], depth, area))
                };
                multiply_each(team, self.groups, &pair, output)?;
                if cx.has_input(BIAS) {
                    let bias = cx.slice::<f32>(BIAS)?;
                    for_each_row(cx, output, area, |filter, row| row.iter_mut().for_each(|y| *y += bias[filter]))?;
                }
            }
            Ok(())
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let [_, [_, channels, tall, wide], output] = self.plan(cx)?;
        infer_sums(cx, 0, &output, channels * tall * wide);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats(0..5)?;
        let (offsets, mut batch) = (cx.axes_of_rank(OFFSETS, 4)?, cx.axes_of_rank(0, 4)?[0]);
        for index in [OFFSETS, MASK].into_iter().filter(|&index| cx.has_input(index)) {
            batch = cx.same(batch, cx.axes_of_rank(index, 4)?[0]).ok_or(Doubt::Unknown)?;
        }
        let [filters, height, width] =
            [cx.axes_of_rank(1, 4)?[0], offsets[2], offsets[3]].map(|it| Axis::mixed(it.len));
        cx.set_axes(0, [batch, filters, height, width])
    }
}
