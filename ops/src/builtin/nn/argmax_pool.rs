//! `MaxPoolWithIndices`, which also tells where each maximum lay, and `MaxUnpool`, which puts it back there.

use ringmail_devices::{DType, Element, Shape, Tensor};

use super::pool::{self, Pool};
use crate::checks::{bad_arg, bad_shape, sized};
use crate::cpu::dense::slide::Reduction;
use crate::cpu::dense::team::Team;
use crate::cpu::dense::window::{Cursor, Spans, Window, under_window};
use crate::cpu::product;
use crate::facts::{Deduced, Doubt, FactContext};
use crate::images::Geometry;
use crate::images::{Images, Order, window_args};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let max = Schema::new(1..=1, 1..=2).summary("Gives the largest value under each window, and its flat index.");
    registry.add("MaxPoolWithIndices", pool::declare(max).arg("storage_order", ArgKind::Int), |spec| {
        refuse_channels_last(spec.args)?;
        let column_major = spec.args.flag("storage_order")? == Some(true);
        Ok(MaxPoolWithIndices { pool: Pool::new(spec.args, Reduction::Max)?, column_major })
    });

    let unpool = Schema::new(2..=3, 1..=1).summary("Puts values at flat indices of a larger image of zeros.").pure();
    registry.add("MaxUnpool", window_args::declare(unpool), |spec| {
        refuse_channels_last(spec.args)?;
        Ok(MaxUnpool { window: window_args::read(spec.args)? })
    });
}

pub(super) fn refuse_channels_last(args: &Args) -> OpResult {
    if Order::from_args(args)? == Order::Nhwc { Err(bad_arg("order", "\"NHWC\"", "\"NCHW\"")) } else { Ok(()) }
}

struct MaxPoolWithIndices {
    pool: Pool,
    /// Whether indices count the pixels of a plane with its first dimension fastest.
    column_major: bool,
}

impl Op for MaxPoolWithIndices {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        run(&self.pool, self.column_major, cx)
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let dtype = pooled_type(cx)?;
        let shape = self.pool.geometry(cx, dtype)?.output.shape;
        cx.set_output(0, dtype, &shape);
        cx.set_output(1, DType::I64, &shape);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.require_among(0, MAX_POOL_TYPES).and(Err(Doubt::NoRule))
    }
}

pub(super) const MAX_POOL_TYPES: &[DType] = &[DType::F32, DType::U8, DType::I8];

fn pooled_type(inputs: &Inputs<'_>) -> OpResult<DType> {
    Ok(inputs.input_among(0, MAX_POOL_TYPES)?.dtype())
}

/// Sets the outputs to the maxima of floats or bytes in the standard layout, and their indices.
fn run(pool: &Pool, column_major: bool, cx: &mut OpContext<'_>) -> OpResult {
    let dtype = pooled_type(cx)?;
    let Geometry { spans, output, .. } = pool.geometry(cx, dtype)?;
    let mut indices = cx.alloc(DType::I64, &output.shape)?;
    let mut maxima = cx.alloc_output(0, dtype, &output.shape)?;
    let places = indices.as_mut_slice()?;
    match dtype {
        DType::F32 => find_maxima(cx, &spans, f32::MIN, places, &mut maxima)?,
        DType::U8 => find_maxima(cx, &spans, u8::MIN, places, &mut maxima)?,
        _ => find_maxima(cx, &spans, i8::MIN, places, &mut maxima)?,
    }
    if column_major {
        let [depth, height, width] = spans.map(|span| span.input as i64);
        for place in places.iter_mut().filter(|place| **place >= 0) {
            let (row, x) = (*place / width, *place % width);
            let (plane, z, y) = (row / height / depth, row / height % depth, row % height);
            *place = ((plane * width + x) * height + y) * depth + z;
        }
    }
    cx.set_output(0, maxima);
    cx.set_output(1, indices);
    Ok(())
}

/// The first of equal values wins. A window that covers no pixel gives `lowest`, at index -1.
fn find_maxima<T: Element + Copy + PartialOrd>(
    cx: &OpContext<'_>,
    spans: &Spans,
    lowest: T,
    places: &mut [i64],
    maxima: &mut Tensor,
) -> OpResult {
    let (values, [depth, height, width]) = (cx.slice::<T>(0)?, spans.map(|span| span.input));
    let taps = spans.iter().fold(1usize, |taps, span| taps.saturating_mul(span.axis.kernel));
    Team::of(cx).share_rows(places, 1, taps.saturating_mul(4), &|first, places| {
        let mut cursor = Cursor::new(spans.map(|span| span.output), first);
        for place in places {
            *place = -1;
            under_window(spans, cursor.at, |_, [z, y, x]| {
                let at = ((cursor.image * depth + z) * height + y) * width + x;
                if *place < 0 || values[at] > values[*place as usize] {
                    *place = at as i64;
                }
            });
            cursor.advance();
        }
    })?;
    for (maximum, &place) in maxima.as_mut_slice()?.iter_mut().zip(&*places) {
        *maximum = values.get(place as usize).copied().unwrap_or(lowest);
    }
    Ok(())
}

/// Its third input, if it has one, is the shape of the output.
struct MaxUnpool {
    window: Window,
}

impl MaxUnpool {
    fn output_shape(&self, inputs: &Inputs<'_>) -> OpResult<Shape> {
        let images = Images::under_window(inputs.input_of(0, DType::F32)?, Order::Nchw, &self.window)?;
        inputs.input_shaped(1, DType::I64, &images.shape)?;
        if !inputs.has_input(2) {
            let spans = self.window.place_transposed(images.size(), &[], &[]);
            let spans = spans.ok_or_else(|| bad_shape(0, &images.shape, "a size that the padding leaves an output of"));
            return Ok(images.result(images.channels(), &spans?)?.shape);
        }
        let dims = inputs.input_shaped(2, DType::I64, &[images.shape.len()])?.as_slice::<i64>()?;
        let shape: Option<Shape> = dims.iter().map(|&dim| dim.try_into().ok()).collect();
        sized(shape.ok_or_else(|| OpError::input(2, format!("holds {dims:?}, expected no negative number")))?)
    }
}

impl Op for MaxUnpool {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shape = self.output_shape(cx)?;
        super::produce(cx, 0, &shape, |cx, _, out| {
            out.fill(0.0);
            for (&value, &place) in cx.slice::<f32>(0)?.iter().zip(cx.slice::<i64>(1)?) {
                let outside = || OpError::input(1, format!("holds {place}, expected 0 to {}", product(&shape) - 1));
                *out.get_mut(place as usize).ok_or_else(outside)? = value;
            }
            Ok(())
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
