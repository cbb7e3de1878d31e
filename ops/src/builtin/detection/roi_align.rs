//! `RoIAlign`.
//!
//! A bin is the mean of a grid of bilinear samples. That is separable: each row and each column of the image gets one
//! weight in the bin. The image is read with its channels last, so that a weight applies to a run of memory.
//!
//! A region's image is the first of its five numbers, or is in a third input.

use std::ops::Add;

use ringmail_devices::{DType, fallible};
use smallvec::SmallVec;

use super::split_region;
use crate::checks::{bad_arg, bad_shape, choice_arg, count_arg, is_channels_last, positive_arg};
use crate::cpu::elementwise::strided::{Strided, select};
use crate::cpu::elementwise::{for_each_row, produce};
use crate::facts::{Deduced, FactContext};
use crate::stop::Meter;
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Registry, Schema, Stop};

/// How many channels are summed at once.
const LANES: usize = 32;
/// Along one axis. Each has a list of its own, which takes far more memory than its output.
const MOST_BINS: usize = 4096;
/// For a bin, along one axis. Models use a few, and each takes time and memory however small the image is.
const MOST_SAMPLES: i64 = 1024;

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(2..=3, 1..=1)
        .summary("Pools each region of a feature map into `pooled_h` by `pooled_w` bins, by bilinear sampling.")
        .arg("spatial_scale", ArgKind::Float)
        .arg("mode", ArgKind::Text)
        .arg("order", ArgKind::Text)
        .pure();
    let integers = ["pooled_h", "pooled_w", "sampling_ratio", "aligned"];
    registry.add("RoIAlign", integers.iter().fold(schema, |all, &name| all.arg(name, ArgKind::Int)), RoIAlign::new);
}

struct RoIAlign {
    scale: f32,
    /// How many bins there are down and across.
    bins: [usize; 2],
    /// How many samples a bin has along each axis. Without it, about one for each pixel.
    samples: Option<usize>,
    /// Whether coordinates count from a pixel's corner rather than its centre.
    aligned: bool,
    channels_last: bool,
    /// Whether a bin is the largest weighted pixel of any sample, rather than the mean of the samples.
    takes_max: bool,
}

/// The rows or columns that a bin reads, with their weights.
type Taps = SmallVec<[(usize, f32); 8]>;

/// The taps of a bin that covers `size` from `start` with `samples` samples, on an axis of `len` pixels.
///
/// With `each`, every sample has taps of its own, which are not averaged.
fn taps(start: f32, size: f32, samples: usize, len: usize, each: bool) -> OpResult<Taps> {
    let mut taps = Taps::new();
    let Some(last) = len.checked_sub(1) else { return Ok(taps) };
    // Samples beyond the image count as zero. Leaving them out bounds the work, however large the region is.
    let step = f64::from(size) / samples as f64;
    let first = if step > 0.0 { ((-2.0 - f64::from(start)) / step - 1.0) as usize } else { 0 };
    let reach = if step > 0.0 { (((len + 3) as f64 / step) as usize).saturating_add(3) } else { samples };
    for sample in (first..samples).take(reach) {
        let position = start + (sample as f32 + 0.5) * size / samples as f32;
        if !(-1.0..=len as f32).contains(&position) {
            continue;
        }
        let position = position.clamp(0.0, last as f32);
        let below = (position as usize).min(last);
        let share = position - below as f32;
        fallible::reserve(&mut taps, 2)?;
        for (pixel, weight) in [(below, 1.0 - share), ((below + 1).min(last), share)] {
            match taps.iter_mut().rev().take(2).find(|(known, _)| *known == pixel) {
                _ if each => taps.push((pixel, weight)),
                Some((_, total)) => *total += weight / samples as f32,
                None => taps.push((pixel, weight / samples as f32)),
            }
        }
    }
    if each && taps.len() / 2 < samples {
        fallible::reserve(&mut taps, 1)?;
        taps.push((0, 0.0));
    }
    if each && taps.spilled() {
        // A pixel's largest product is with its least or its greatest weight, so the work is bounded by the image.
        taps.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let pixels = || taps.chunk_by(|a, b| a.0 == b.0);
        let mut extremes: Taps = fallible::with_capacity(2 * pixels().count())?;
        extremes.extend(pixels().flat_map(|pixel| [pixel[0], pixel[pixel.len() - 1]]));
        return Ok(extremes);
    }
    Ok(taps)
}

/// Joins the first `lanes` channels of a bin's weighted pixels. A constant number of them stays in registers.
#[inline(always)]
fn fold_bin(
    (image, width, channels): (&[f32], usize, usize),
    rows: &Taps,
    columns: &Taps,
    lanes: usize,
    empty: f32,
    join: impl Fn(f32, f32) -> f32,
) -> [f32; LANES] {
    let (mut totals, columns) = ([empty; LANES], columns.as_slice());
    for &(y, down) in rows {
        for &(x, across) in columns {
            let (pixel, weight) = (&image[(y * width + x) * channels..][..lanes], down * across);
            for lane in 0..lanes {
                totals[lane] = join(totals[lane], weight * pixel[lane]);
            }
        }
    }
    totals
}

/// The rounding errors of a longer sum in floats would show.
const MOST_FLOAT_TERMS: usize = 1024;

fn sum_large_bin(
    (image, width, channels): (&[f32], usize, usize),
    rows: &Taps,
    columns: &Taps,
    lanes: usize,
) -> [f32; LANES] {
    let mut totals = [0f64; LANES];
    for &(y, down) in rows {
        for &(x, across) in columns {
            let (pixel, weight) = (&image[(y * width + x) * channels..][..lanes], f64::from(down * across));
            totals.iter_mut().zip(pixel).for_each(|(total, &value)| *total += weight * f64::from(value));
        }
    }
    totals.map(|total| total as f32)
}

/// In a function of its own, the stride stays in a register.
#[inline(never)]
fn store(values: &[f32], output: &mut [f32], stride: usize) {
    values.iter().enumerate().for_each(|(lane, &value)| output[lane * stride] = value);
}

impl RoIAlign {
    fn new(OpSpec { args, .. }: OpSpec<'_>) -> OpResult<RoIAlign> {
        let samples = match args.int("sampling_ratio")?.unwrap_or(-1) {
            ..=0 => None,
            samples @ 1..=MOST_SAMPLES => Some(samples as usize),
            samples => return Err(bad_arg("sampling_ratio", samples, format_args!("at most {MOST_SAMPLES}"))),
        };
        let bins = |name| match count_arg(args, name, 1)?.unwrap_or(1) {
            bins @ ..=MOST_BINS => Ok(bins),
            bins => Err(bad_arg(name, bins, format_args!("at most {MOST_BINS}"))),
        };
        Ok(RoIAlign {
            scale: positive_arg(args, "spatial_scale")?.unwrap_or(1.0),
            bins: [bins("pooled_h")?, bins("pooled_w")?],
            samples,
            aligned: args.flag("aligned")? == Some(true),
            channels_last: is_channels_last(args)?,
            takes_max: choice_arg(args, "mode", &[("avg", false), ("max", true)])?,
        })
    }

    /// The taps of each bin along one axis of a region that runs from `from` to `to`.
    fn axis_taps(
        &self,
        meter: &mut Meter<'_>,
        axis: usize,
        [from, to]: [f32; 2],
        len: usize,
    ) -> OpResult<SmallVec<[Taps; 16]>> {
        let offset = if self.aligned { 0.5 } else { 0.0 };
        let (start, end) = (from * self.scale - offset, to * self.scale - offset);
        let size = if self.aligned { end - start } else { (end - start).max(1.0) } / self.bins[axis] as f32;
        let samples = self.samples.unwrap_or(size.ceil() as usize);
        let mut bins: SmallVec<_> = fallible::with_capacity(self.bins[axis])?;
        for bin in 0..self.bins[axis] {
            meter.spend(20 * samples.min(len.max(MOST_SAMPLES as usize)))?;
            bins.push(taps(start + bin as f32 * size, size, samples, len, self.takes_max)?);
        }
        Ok(bins)
    }

    /// Pools one region of an image that is stored as `[height, width, channels]`.
    fn pool(
        &self,
        stop: &dyn Stop,
        image: &[f32],
        [height, width, channels]: [usize; 3],
        region: &[f32],
        output: &mut [f32],
    ) -> OpResult {
        let meter = &mut stop.meter();
        let rows = self.axis_taps(meter, 0, [region[1], region[3]], height)?;
        let columns = self.axis_taps(meter, 1, [region[0], region[2]], width)?;
        let (bin_stride, channel_stride) =
            if self.channels_last { (channels, 1) } else { (1, output.len() / channels) };
        let taps_across: usize = columns.iter().map(|taps| taps.len() + 1).sum();
        for first in (0..channels).step_by(LANES) {
            let lanes = LANES.min(channels - first);
            for (row, rows) in rows.iter().enumerate() {
                meter.spend(8 * (rows.len() + 1) * taps_across)?;
                for (bin, columns) in (row * columns.len()..).zip(&columns) {
                    let pixels = (&image[first.min(image.len())..], width, channels);
                    let sums = match lanes {
                        _ if self.takes_max && !rows.is_empty() && !columns.is_empty() => {
                            fold_bin(pixels, rows, columns, lanes, f32::NEG_INFINITY, f32::max)
                        }
                        _ if rows.len() * columns.len() > MOST_FLOAT_TERMS => {
                            sum_large_bin(pixels, rows, columns, lanes)
                        }
                        LANES => fold_bin(pixels, rows, columns, LANES, 0.0, f32::add),
                        _ => fold_bin(pixels, rows, columns, lanes, 0.0, f32::add),
                    };
                    store(&sums[..lanes], &mut output[bin * bin_stride + first * channel_stride..], channel_stride);
                }
            }
        }
        Ok(())
    }

    fn region<'a>(&self, row: &'a [f32], images: usize) -> OpResult<(usize, &'a [f32])> {
        let (image, region) = split_region(row, 4, images, 1)?;
        if self.aligned && (region[2] < region[0] || region[3] < region[1]) {
            return Err(OpError::input(1, format!("holds the box {region:?}, expected no negative size")));
        }
        Ok((image, region))
    }

    /// Each of the rows of input 1 as an image's number and a box.
    fn regions<'a>(&self, inputs: &'a Inputs<'_>, columns: usize, images: usize) -> OpResult<Vec<(usize, &'a [f32])>> {
        let rows = inputs.slice::<f32>(1)?.chunks_exact(columns);
        if !inputs.has_input(2) {
            let mut regions: Vec<_> = fallible::with_capacity(rows.len())?;
            for row in rows {
                regions.push(self.region(row, images)?);
            }
            return Ok(regions);
        }
        let numbers = inputs.indices(2)?;
        inputs.input_shaped(1, DType::F32, &[numbers.len(), 4])?;
        numbers.check_below(images, false).map_err(|complaint| OpError::input(2, complaint))?;
        Ok(fallible::collect(numbers.iter().map(|image| image as usize).zip(rows))?)
    }
}

impl Op for RoIAlign {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let [count, columns @ (4 | 5)] = cx.dims(1, DType::F32, "[regions, 4 or 5]")? else {
            return Err(bad_shape(1, cx.input(1)?.shape(), "[regions, 4 or 5]"));
        };
        let [down, across] = self.bins;
        let (stored, shape) = if self.channels_last {
            let stored: [usize; 4] = cx.dims(0, DType::F32, "[N, H, W, C]")?;
            (stored, [count, down, across, stored[3]])
        } else {
            let [images, channels, height, width] = cx.dims(0, DType::F32, "[N, C, H, W]")?;
            ([images, height, width, channels], [count, channels, down, across])
        };
        let [images, height, width, channels] = stored;
        produce(cx, 0, &shape, |cx, output| {
            let regions = self.regions(cx, columns, images)?;
            let mut features = cx.input(0)?.clone();
            if !self.channels_last {
                let planes = std::mem::replace(&mut features, cx.alloc(DType::F32, &stored)?);
                select(cx, &planes, Strided::transposed(planes.shape(), &[0, 2, 3, 1]), &mut features)?;
            }
            let (features, stop) = (features.as_slice::<f32>()?, cx.stop());
            for_each_row(cx, output, channels * down * across, |number, output| {
                let (image, region) = regions[number];
                self.pool(
                    stop,
                    &features[image * height * width * channels..],
                    [height, width, channels],
                    region,
                    output,
                )
            })
        })
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.only_floats()
    }
}
