//! `FoldBlocks`.

use ringmail_devices::{DType, Shape, element_count};
use smallvec::SmallVec;

use crate::checks::{bad_arg, bad_shape, counts_arg, sized};
use crate::cpu::elementwise::{for_each_row, produce};
use crate::cpu::product;
use crate::facts::{Deduced, FactContext};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

/// Each list's name, how many numbers it has for an axis, and the least of them, which is the default.
const LISTS: [(&str, usize, usize); 3] = [("strides", 1, 1), ("dilations", 1, 1), ("pads", 2, 0)];
const MOST_AXES: usize = 8;

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(3..=3, 1..=1).summary(
        "Adds up columns as sliding blocks of images. The inputs are the data and the image and block shapes.",
    );
    let schema = LISTS.iter().fold(schema, |schema, (name, ..)| schema.arg(*name, ArgKind::Ints));
    registry.add("FoldBlocks", schema.pure().host_input(1).host_input(2), |spec| {
        let [strides, dilations, pads] = LISTS.map(|(name, ..)| counts_arg(spec.args, name));
        Ok(FoldBlocks { lists: [strides?, dilations?, pads?] })
    });
}

struct FoldBlocks {
    /// In the order of [`LISTS`].
    lists: [Option<Shape>; 3],
}

struct Axis {
    len: usize,
    block: usize,
    /// How many places a block has along the axis.
    places: usize,
    stride: usize,
    dilation: usize,
    before: usize,
}

impl FoldBlocks {
    fn list(&self, which: usize, axes: usize) -> OpResult<Shape> {
        let (name, each, least) = LISTS[which];
        match &self.lists[which] {
            None => Ok(Shape::from_elem(least, each * axes)),
            Some(list) if list.len() == each * axes && list.iter().all(|&value| value >= least) => Ok(list.clone()),
            Some(list) => {
                Err(bad_arg(name, format_args!("{list:?}"), format_args!("{each} of {least} or more by axis")))
            }
        }
    }

    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(SmallVec<[Axis; 3]>, Shape)> {
        let given @ [batch, rows, columns] = inputs.dims(0, DType::F32, "[N, C * block, blocks]")?;
        let (image, block) = (inputs.counts(1)?, inputs.counts(2)?);
        if !(1..=MOST_AXES).contains(&image.len()) {
            return Err(bad_shape(1, &[image.len()], format_args!("1 to {MOST_AXES} sizes")));
        }
        inputs.input_shaped(2, inputs.input(2)?.dtype(), &[image.len()])?;
        let [strides, dilations, pads] =
            [self.list(0, image.len())?, self.list(1, image.len())?, self.list(2, image.len())?];
        let axis = |at: usize| {
            let (len, block, stride, dilation, before) = (image[at], block[at], strides[at], dilations[at], pads[at]);
            let padded = len.checked_add(before)?.checked_add(pads[at + image.len()])?;
            let room = padded.checked_sub(block.checked_sub(1)?.checked_mul(dilation)?)?.checked_sub(1)?;
            Some(Axis { len, block, places: room / stride + 1, stride, dilation, before })
        };
        let unfit = || OpError::input(2, format!("holds {block:?}, expected a block that fits the image {image:?}"));
        let axes: SmallVec<[Axis; 3]> = (0..image.len()).map(axis).collect::<Option<_>>().ok_or_else(unfit)?;
        let (area, places) = (element_count(&block)?, element_count(&Shape::from_iter(axes.iter().map(|x| x.places)))?);
        if rows % area != 0 || columns != places {
            return Err(bad_shape(0, &given, format_args!("[N, a multiple of {area}, {places}]")));
        }
        Ok((axes, sized([batch, rows / area].into_iter().chain(image).collect())?))
    }
}

/// Adds to `image` the values that one element of the block has in all its places. `offsets` locates that element.
fn add_places(axes: &[Axis], offsets: &[usize], values: &[f32], image: &mut [f32]) {
    let Some((axis, rest)) = axes.split_first() else {
        image[0] += values[0];
        return;
    };
    let slice_len = image.len() / axis.len;
    for (place, values) in values.chunks_exact(values.len() / axis.places).enumerate() {
        if let Some(at) = (place * axis.stride + offsets[0]).checked_sub(axis.before).filter(|&at| at < axis.len) {
            add_places(rest, &offsets[1..], values, &mut image[at * slice_len..][..slice_len]);
        }
    }
}

impl Op for FoldBlocks {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (axes, shape) = self.plan(cx)?;
        produce(cx, 0, &shape, |cx, output| {
            let (source, places) = (cx.slice::<f32>(0)?, cx.input(0)?.shape()[2]);
            let (plane_len, stop) = (source.len() / product(&shape[..2]), cx.stop());
            for_each_row(cx, output, product(&shape[2..]), |plane, image| {
                image.fill(0.0);
                let mut meter = stop.meter();
                for (mut rest, values) in source[plane * plane_len..][..plane_len].chunks(places).enumerate() {
                    meter.spend(20 * places)?;
                    let mut offsets = [0; MOST_AXES];
                    for (at, axis) in axes.iter().enumerate().rev() {
                        (offsets[at], rest) = (rest % axis.block * axis.dilation, rest / axis.block);
                    }
                    add_places(&axes, &offsets, values, image);
                }
                OpResult::Ok(())
            })
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output(0, DType::F32, self.plan(cx)?.1);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.only_floats()
    }
}
