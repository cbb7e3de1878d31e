//! `GridSample`.

use ringmail_devices::{DType, Shape, fallible};
use smallvec::SmallVec;

use super::blend::Filter;
use crate::checks::{bad_shape, choice_arg, sized};
use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::produce;
use crate::cpu::product;
use crate::facts::{Deduced, FactContext};
use crate::shared_out::SharedOut;
use crate::{ArgKind, Inputs, Op, OpContext, OpResult, Registry, Schema, ShapeContext};

/// How many points have their taps worked out at once, to be used for every channel.
const POINTS: usize = 256;
/// Each further axis multiplies the taps of a point.
const MOST_AXES: usize = 5;

#[derive(Clone, Copy)]
enum Beyond {
    Zeros,
    Border,
    Reflection,
}

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(2..=2, 1..=1)
        .summary("Reads images at the points of a grid, whose coordinates run from -1 to 1.")
        .arg("mode", ArgKind::Text)
        .arg("padding_mode", ArgKind::Text)
        .arg("align_corners", ArgKind::Int);
    registry.add("GridSample", schema.pure(), |spec| {
        let (linear, cubic) = (Some(Filter::Linear), Some(Filter::Cubic(-0.75)));
        let filters =
            [("linear", linear), ("nearest", None), ("cubic", cubic), ("bilinear", linear), ("bicubic", cubic)];
        let paddings = [("zeros", Beyond::Zeros), ("border", Beyond::Border), ("reflection", Beyond::Reflection)];
        Ok(GridSample {
            filter: choice_arg(spec.args, "mode", &filters)?,
            beyond: choice_arg(spec.args, "padding_mode", &paddings)?,
            aligns_corners: spec.args.flag("align_corners")? == Some(true),
        })
    });
}

struct GridSample {
    /// `None` takes the nearest pixel.
    filter: Option<Filter>,
    beyond: Beyond,
    /// Whether -1 and 1 are the centres of the outer pixels, rather than their edges.
    aligns_corners: bool,
}

/// A pixel and its weight.
type Tap = (usize, f32);

impl GridSample {
    fn output_shape(&self, inputs: &Inputs<'_>) -> OpResult<Shape> {
        let (images, grid) = (inputs.input_of(0, DType::F32)?.shape(), inputs.input_of(1, DType::F32)?.shape());
        let axes = images.len().saturating_sub(2);
        if !(1..=MOST_AXES).contains(&axes) {
            return Err(bad_shape(0, images, format_args!("[N, C] and then 1 to {MOST_AXES} dimensions")));
        }
        if grid.len() != images.len() || grid[0] != images[0] || grid[axes + 1] != axes {
            return Err(bad_shape(1, grid, format_args!("{} dimensions: [{}, ..., {axes}]", images.len(), images[0])));
        }
        sized(images[..2].iter().chain(&grid[1..=axes]).copied().collect())
    }

    /// The pixel that stands for position `at` of an axis of `len`.
    fn pixel(&self, at: i64, len: i64) -> Option<usize> {
        let pixel = match self.beyond {
            _ if (0..len).contains(&at) => at,
            _ if len == 0 => return None,
            Beyond::Zeros => return None,
            Beyond::Border => at.clamp(0, len - 1),
            Beyond::Reflection => {
                // Unless the corners are aligned, the mirror stands beyond the outer pixel, which so appears twice.
                let twice = i64::from(!self.aligns_corners);
                let period = (2 * (len - 1 + twice)).max(1);
                let within = at.rem_euclid(period);
                within.min(period - twice - within)
            }
        };
        Some(pixel as usize)
    }

    fn axis_taps(&self, coordinate: f32, len: usize) -> SmallVec<[Tap; 4]> {
        let size = len as f32;
        let point = match self.aligns_corners {
            true => (coordinate + 1.0) / 2.0 * (size - 1.0),
            false => ((coordinate + 1.0) * size - 1.0) / 2.0,
        };
        let point = point.clamp(-1e15, 1e15);
        let Some(filter) = self.filter else {
            return self.pixel(point.round_ties_even() as i64, len as i64).map(|at| (at, 1.0)).into_iter().collect();
        };
        let (below, reach) = (point.floor(), filter.reach() as i64);
        let tap =
            |step| Some((self.pixel(below as i64 + step, len as i64)?, filter.weight(point - below - step as f32)));
        (1 - reach..=reach).filter_map(tap).collect()
    }

    /// Adds the taps of a point, whose coordinates come innermost first.
    fn push_taps(&self, point: &[f32], dims: &[usize], outer: Tap, taps: &mut Vec<Tap>) {
        let Some((&coordinate, rest)) = point.split_last() else { return taps.push(outer) };
        for (pixel, weight) in self.axis_taps(coordinate, dims[0]) {
            self.push_taps(rest, &dims[1..], (outer.0 * dims[0] + pixel, outer.1 * weight), taps);
        }
    }
}

impl Op for GridSample {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shape = self.output_shape(cx)?;
        produce(cx, 0, &shape, |cx, output: &mut [f32]| {
            if cx.input(0)?.is_empty() {
                output.fill(0.0);
                return Ok(());
            }
            let (images, grid, dims) = (cx.slice::<f32>(0)?, cx.slice::<f32>(1)?, &cx.input(0)?.shape()[2..]);
            let (channels, points, pixels) = (shape[1], product(&shape[2..]), product(dims));
            let (blocks, output) = (points.div_ceil(POINTS), SharedOut::new(output));
            let (team, most_taps) =
                (Team::of(cx), self.filter.map_or(1, |filter| 2 * filter.reach()).pow(dims.len() as u32));
            let (stop, plane_cycles) = (team.stop, 2 * POINTS.min(points) * most_taps);
            let sample = |block: usize| {
                let (image, first) = (block / blocks, block % blocks * POINTS);
                let mut taps: Vec<Tap> = fallible::with_capacity(POINTS.min(points) * most_taps)?;
                let mut ends: Vec<usize> = fallible::with_capacity(POINTS.min(points) + 1)?;
                ends.push(0);
                let own = grid[(image * points + first) * dims.len()..].chunks(dims.len());
                for point in own.take(POINTS.min(points - first)) {
                    self.push_taps(point, dims, (0, 1.0), &mut taps);
                    ends.push(taps.len());
                }
                stop.in_stretches(image * channels..(image + 1) * channels, plane_cycles, |planes| {
                    for plane in planes {
                        let source = &images[plane * pixels..][..pixels];
                        // SAFETY: these points of this image belong to this block alone.
                        let output = unsafe { output.slice(plane * points + first, ends.len() - 1) };
                        for (y, span) in output.iter_mut().zip(ends.windows(2)) {
                            *y =
                                taps[span[0]..span[1]].iter().fold(0.0, |sum, &(at, weight)| sum + weight * source[at]);
                        }
                    }
                })
            };
            team.share(shape[0] * blocks, (channels + 10).saturating_mul(plane_cycles), &|mut blocks| {
                blocks.try_for_each(sample)
            })
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output(0, DType::F32, self.output_shape(cx)?);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.only_floats()
    }
}
