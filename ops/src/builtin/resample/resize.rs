//! `Resize`. Coordinates are computed in float32, so that ties fall where other runtimes put them.

use ringmail_devices::{DType, Shape, Tensor, TensorInternals};
use smallvec::SmallVec;

use super::blend::{Blend, Filter};
use crate::checks::lists::axes_or_all;
use crate::checks::{bad_shape, choice_arg, sized};
use crate::cpu::elementwise::cast::converted;
use crate::cpu::elementwise::remap::{OUTSIDE, infer_remapped, remap};
use crate::cpu::elementwise::stored::{as_stored, from_stored, in_stored_order};
use crate::cpu::elementwise::wide::as_type;
use crate::cpu::elementwise::{PIECE_LEN, for_each_row, rearrange};
use crate::cpu::product;
use crate::facts::{Axes, Deduced, Dims, Doubt, FactContext};
use crate::traits::{Layouts, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Registry, Schema, ShapeContext, facts};

const REGION: usize = 1;
const SCALES: usize = 2;
const SIZES: usize = 3;

pub(super) fn register(registry: &mut Registry) {
    let args = [
        ("mode", ArgKind::Text),
        ("coordinate_transformation_mode", ArgKind::Text),
        ("nearest_mode", ArgKind::Text),
        ("keep_aspect_ratio_policy", ArgKind::Text),
        ("cubic_coeff_a", ArgKind::Float),
        ("extrapolation_value", ArgKind::Float),
        ("exclude_outside", ArgKind::Int),
        ("antialias", ArgKind::Int),
        ("axes", ArgKind::Ints),
        ("scales", ArgKind::Floats),
    ];
    let schema = Schema::new(1..=4, 1..=1)
        .summary("Resizes by nearest, linear or cubic interpolation. The inputs are data, region, scales and sizes.");
    let schema = args.into_iter().fold(schema, |schema, (name, kind)| schema.arg(name, kind));
    registry.add("Resize", schema.pure().host_input(REGION).host_input(SCALES).host_input(SIZES), Resize::new);
}

/// How a position of the output maps to a point of the input.
#[derive(Clone, Copy, PartialEq)]
pub enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    HalfPixelUnlessSingle,
    HalfPixelUnshifted,
    AlignCorners,
    Asymmetric,
    Crop,
}

const MAPPINGS: [(&str, Mapping); 7] = [
    ("half_pixel", Mapping::HalfPixel),
    ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
    ("pytorch_half_pixel", Mapping::HalfPixelUnlessSingle),
    ("tf_half_pixel_for_nn", Mapping::HalfPixelUnshifted),
    ("align_corners", Mapping::AlignCorners),
    ("asymmetric", Mapping::Asymmetric),
    ("tf_crop_and_resize", Mapping::Crop),
];

/// Which pixel is the nearest to a point.
#[derive(Clone, Copy)]
pub enum Rounding {
    PreferFloor,
    PreferCeil,
    Floor,
    Ceil,
    CeilIfShrinking,
}

const ROUNDINGS: [(&str, Rounding); 5] = [
    ("round_prefer_floor", Rounding::PreferFloor),
    ("round_prefer_ceil", Rounding::PreferCeil),
    ("floor", Rounding::Floor),
    ("ceil", Rounding::Ceil),
    ("ceil_if_shrinking", Rounding::CeilIfShrinking),
];

impl Rounding {
    fn pick(self, point: f32, scale: f32) -> f32 {
        match self {
            Rounding::PreferFloor | Rounding::PreferCeil if !is_tie(point) => point.round(),
            Rounding::PreferCeil | Rounding::Ceil => point.ceil(),
            Rounding::CeilIfShrinking if scale < 1.0 => point.ceil(),
            _ => point.floor(),
        }
    }
}

/// Whether a point is midway between two pixels, but for the rounding of the scale. The slack is ONNX Runtime's.
fn is_tie(point: f32) -> bool {
    (point - point.floor() - 0.5).abs() <= 1e-6
}

/// Picks the one scale for all axes, of two.
type Policy = fn(f32, f32) -> f32;

const POLICIES: [(&str, Option<Policy>); 3] =
    [("stretch", None), ("not_larger", Some(f32::min)), ("not_smaller", Some(f32::max))];

/// What happens to one axis.
#[derive(Clone, Copy)]
pub struct Axis {
    pub from: usize,
    pub to: usize,
    pub scale: f32,
    /// The part that is cropped, as shares of the axis.
    pub region: [f32; 2],
}

impl Axis {
    pub fn unchanged(len: usize) -> Axis {
        Axis { from: len, to: len, scale: 1.0, region: [0.0, 1.0] }
    }

    pub fn is_cropped(&self) -> bool {
        self.region != [0.0, 1.0]
    }

    fn is_changed(&self) -> bool {
        self.from != self.to || self.scale != 1.0 || self.is_cropped()
    }

    fn locate(&self, mapping: Mapping, position: usize) -> f32 {
        let (x, from, to, [start, end]) = (position as f32, self.from as f32, self.to as f32, self.region);
        let centred = (x + 0.5) / self.scale - 0.5;
        match mapping {
            Mapping::AlignCorners | Mapping::HalfPixelUnlessSingle if self.to == 1 => 0.0,
            Mapping::HalfPixel | Mapping::HalfPixelUnlessSingle => centred,
            Mapping::HalfPixelSymmetric => {
                // ONNX Runtime finishes this one in doubles.
                let offset = from / 2.0 * (1.0 - to / (self.scale * from));
                (f64::from(offset) + (f64::from(x) + 0.5) / f64::from(self.scale) - 0.5) as f32
            }
            Mapping::HalfPixelUnshifted => (x + 0.5) / self.scale,
            Mapping::AlignCorners => x * (from - 1.0) / (to - 1.0),
            Mapping::Asymmetric => x / self.scale,
            Mapping::Crop if self.to == 1 => 0.5 * (start + end) * (from - 1.0),
            Mapping::Crop => start * (from - 1.0) + x * (end - start) * (from - 1.0) / (to - 1.0),
        }
    }

    /// Whether a cropped position lies beyond the input.
    fn is_outside(&self, position: usize) -> bool {
        self.is_cropped() && !(0.0..=self.from as f32 - 1.0).contains(&self.locate(Mapping::Crop, position))
    }
}

/// The axes that change, with their numbers, in the order in which they are interpolated.
///
/// Inner axes cost the most for each element, so they are done while the image is at its smallest.
pub fn blend_order(axes: &[Axis]) -> impl Iterator<Item = (usize, &Axis)> {
    let changed = || axes.iter().enumerate().filter(|(_, axis)| axis.is_changed());
    let shrinking = changed().filter(|(_, axis)| axis.to < axis.from);
    shrinking.chain(changed().rev().filter(|(_, axis)| axis.to >= axis.from))
}

/// The types whose values can be blended.
const INTERPOLATED: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::U8, DType::I8, DType::I32];

/// The range that interpolated values are held within, if they are integers.
pub fn integer_bounds(dtype: DType) -> Option<[f32; 2]> {
    match dtype {
        DType::U8 => Some([0.0, 255.0]),
        DType::I8 => Some([-128.0, 127.0]),
        DType::I32 => Some([i32::MIN as f32, (i32::MAX as f32).next_down()]),
        _ => None,
    }
}

/// It keeps the layout.
pub struct Resize {
    /// `None` takes the nearest pixel.
    pub filter: Option<Filter>,
    pub mapping: Mapping,
    pub rounding: Rounding,
    policy: Option<Policy>,
    /// What a crop finds beyond the input.
    pub filler: f32,
    pub excludes_outside: bool,
    antialias: bool,
    axes: Option<Vec<i64>>,
    scales: Option<Vec<f32>>,
}

impl Resize {
    fn new(OpSpec { args, .. }: OpSpec<'_>) -> OpResult<Resize> {
        let cubic = Filter::Cubic(args.float("cubic_coeff_a")?.unwrap_or(-0.75));
        let filters = [("nearest", None), ("linear", Some(Filter::Linear)), ("cubic", Some(cubic))];
        Ok(Resize {
            filter: choice_arg(args, "mode", &filters)?,
            mapping: choice_arg(args, "coordinate_transformation_mode", &MAPPINGS)?,
            rounding: choice_arg(args, "nearest_mode", &ROUNDINGS)?,
            policy: choice_arg(args, "keep_aspect_ratio_policy", &POLICIES)?,
            filler: args.float("extrapolation_value")?.unwrap_or(0.0),
            excludes_outside: args.flag("exclude_outside")? == Some(true),
            antialias: args.flag("antialias")? == Some(true),
            axes: args.ints("axes")?.map(Vec::from),
            scales: args.floats("scales")?.map(Vec::from),
        })
    }

    /// What happens to each axis, and the output's shape.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(SmallVec<[Axis; 4]>, Shape)> {
        let old = inputs.input(0)?.shape();
        let listed = axes_or_all(self.axes.as_deref(), old)?;
        let mut axes: SmallVec<[Axis; 4]> = old.iter().copied().map(Axis::unchanged).collect();
        // Exporters pass an empty tensor for an input that they do not use.
        let is_given = |index| inputs.input(index).is_ok_and(|tensor| !tensor.is_empty());
        let check_len = |index, len: usize, each: usize| match each * listed.len() {
            needed if needed == len => Ok(()),
            needed => Err(bad_shape(index, &[len], format_args!("[{needed}]: {each} for each axis"))),
        };
        let scales = if is_given(SCALES) { Some(inputs.slice::<f32>(SCALES)?) } else { self.scales.as_deref() };
        match (scales, is_given(SIZES)) {
            (Some(scales), false) => {
                check_len(SCALES, scales.len(), 1)?;
                if !scales.iter().all(|&scale| scale > 0.0 && scale.is_finite()) {
                    return Err(OpError::input(SCALES, format!("holds {scales:?}, expected scales above 0")));
                }
                for (&axis, &scale) in listed.iter().zip(scales).filter(|(_, scale)| **scale != 1.0) {
                    (axes[axis].scale, axes[axis].to) = (scale, (old[axis] as f32 * scale) as usize);
                }
            }
            (None, true) => {
                let sizes = inputs.counts(SIZES)?;
                check_len(SIZES, sizes.len(), 1)?;
                for (&axis, &size) in listed.iter().zip(&sizes) {
                    (axes[axis].scale, axes[axis].to) = (size as f32 / old[axis] as f32, size);
                }
                if let Some(scale) = self.policy.and_then(|pick| listed.iter().map(|&at| axes[at].scale).reduce(pick)) {
                    for &axis in &listed {
                        (axes[axis].scale, axes[axis].to) = (scale, (old[axis] as f32 * scale).round() as usize);
                    }
                }
            }
            _ => return Err(OpError::new("needs either scales or sizes, and not both")),
        }
        if self.mapping == Mapping::Crop && is_given(REGION) {
            let region = converted(inputs.input(REGION)?, DType::F32)?;
            check_len(REGION, region.len(), 2)?;
            let (starts, ends) = region.as_slice::<f32>()?.split_at(listed.len());
            listed.iter().enumerate().for_each(|(at, &axis)| axes[axis].region = [starts[at], ends[at]]);
        }
        let shape = sized(axes.iter().map(|axis| axis.to).collect())?;
        if old.contains(&0) && !shape.contains(&0) {
            return Err(bad_shape(0, old, format_args!("some elements, to make {shape:?} of")));
        }
        if self.filter.is_some() {
            inputs.input_among(0, INTERPOLATED)?;
        }
        Ok((axes, shape))
    }

    /// What distances along an axis are multiplied by.
    pub fn sharpness(&self, axis: &Axis) -> f32 {
        if self.antialias { axis.scale.min(1.0) } else { 1.0 }
    }

    fn interpolate(&self, cx: &OpContext<'_>, axes: &[Axis], filter: Filter) -> OpResult<Tensor> {
        let source = cx.input(0)?;
        let mut image = as_type(cx, &as_stored(source)?, DType::F32)?.into_owned();
        for (number, axis) in blend_order(axes) {
            let blend = Blend {
                axis: number,
                len: axis.to,
                locate: &|position| axis.locate(self.mapping, position),
                filter,
                sharpness: self.sharpness(axis),
                excludes_outside: self.excludes_outside,
            };
            image = blend.apply(cx, &image)?;
        }
        for (number, axis) in axes.iter().enumerate().filter(|(_, axis)| axis.is_cropped()) {
            let inner = product(&image.shape()[number + 1..]);
            for_each_row(cx, image.as_mut_slice()?, inner, |row, values| {
                if axis.is_outside(row % axis.to) {
                    values.fill(self.filler);
                }
            })?;
        }
        if let Some([low, high]) = integer_bounds(source.dtype()) {
            cx.share_chunks(image.as_mut_slice::<f32>()?, PIECE_LEN, |_, values| {
                values.iter_mut().for_each(|y| *y = y.round_ties_even().clamp(low, high));
            })?;
        }
        Ok(as_type(cx, &image, source.dtype())?.into_owned())
    }
}

impl Op for Resize {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let ((mut axes, shape), layout) = (self.plan(cx)?, cx.input(0)?.layout());
        if shape.contains(&0) {
            return rearrange(cx, 0, &shape, |_, _, _| Ok(()));
        }
        if let Some(filter) = self.filter {
            in_stored_order(layout, &mut axes);
            let output = from_stored(self.interpolate(cx, &axes, filter)?, layout)?;
            cx.set_output(0, output);
            return Ok(());
        }
        let filler = match cx.input(0)?.dtype() {
            DType::String => Tensor::scalar(String::new()),
            dtype => converted(&Tensor::scalar(self.filler), dtype)?,
        };
        remap(cx, &shape, &filler, &|axis, position| match &axes[axis] {
            axis if !axis.is_changed() => position,
            axis if axis.is_outside(position) => OUTSIDE,
            axis => (self.rounding.pick(axis.locate(self.mapping, position), axis.scale) as usize).min(axis.from - 1),
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        infer_remapped(cx, &self.plan(cx)?.1)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().layouts(Layouts::FIRST)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        self.filter.map_or(Ok(()), |_| cx.require_among(0, INTERPOLATED))?;
        cx.set_type(0, cx.dtype(0));
        let mut axes = cx.all_axes(0)?;
        cx.set_axes(0, axes.iter().map(|_| cx.computed()).collect::<Axes>())?;
        let listed = self.axes.clone().unwrap_or_else(|| (0..axes.len() as i64).collect());
        let is_given =
            |index| cx.fact(index).map_or(Ok(false), |fact| fact.len().map(|len| len > 0).ok_or(Doubt::Unknown));
        let scales = match is_given(SCALES)? {
            true => cx.fact(SCALES)?.value().and_then(|scales| scales.as_slice::<f32>().ok()),
            false => self.scales.as_deref(),
        };
        let sizes = if is_given(SIZES)? && self.policy.is_none() { cx.sizes(SIZES)? } else { Dims::new() };
        for (at, axis) in listed.into_iter().enumerate() {
            let axis = cx.find_axis(&mut axes, axis)?;
            let (old, scale) = (axes[axis].len, scales.and_then(|scales| scales.get(at).copied()));
            let len = match (sizes.get(at), scale, old.size()) {
                (Some(&size), ..) => size,
                (_, Some(1.0), _) => old,
                (_, Some(scale), Some(old)) => ((old as f32 * scale) as usize).into(),
                _ => cx.symbols.size(),
            };
            if len != old || scale.is_some_and(|scale| scale != 1.0) || self.mapping == Mapping::Crop {
                axes[axis] = facts::Axis::mixed(len);
            }
        }
        cx.set_axes(0, axes)
    }
}
