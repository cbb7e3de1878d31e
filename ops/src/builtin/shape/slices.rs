//! `Split` and `Slice`.

use ringmail_devices::{Layout, Shape};

use super::concat::{read_axis_args, with_axis_args};
use crate::checks::lists::List;
use crate::checks::{bad_arg, bad_shape, counts_arg, counts_in, missing_arg, refuse_beside_input, resolve_axis};
use crate::cpu::elementwise::stored::in_stored_order;
use crate::cpu::elementwise::strided::{Strided, select_output};
use crate::cpu::product;
use crate::facts::{Axis, Deduced, Dim, Dims, Doubt, FactContext};
use crate::traits::{Cuts, Growth, Parts, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let split = Schema::new(1..=2, 1..).summary("Cuts a tensor along an axis into equal parts, or the sizes `split`.");
    let split = with_axis_args(split).arg("split", ArgKind::Ints).arg("uneven", ArgKind::Int);
    registry.add("Split", split.pure().host_input(1), Split::new);

    let slice = Schema::new(1..=3, 1..=1)
        .summary("Takes the box from `starts` to `ends`, where -1 stands for the end of an axis.")
        .arg("starts", ArgKind::Ints)
        .arg("ends", ArgKind::Ints);
    registry.add("Slice", slice.pure().host_input(1).host_input(2), Slice::new);
}

pub struct Split {
    axis: i64,
    /// Whether each part is one slice, and loses the axis.
    drop_axis: bool,
    parts: usize,
    /// Whether the last part may be smaller, where no sizes are given.
    uneven: bool,
    /// `None` if the parts are equal or input 1 holds their sizes.
    sizes: Option<Shape>,
}

impl Split {
    fn new(spec: OpSpec<'_>) -> OpResult<Split> {
        let (axis, drop_axis) = read_axis_args(spec.args)?;
        let sizes = counts_arg(spec.args, "split")?.filter(|sizes| !sizes.is_empty());
        if let Some(sizes) = &sizes {
            if spec.inputs == 2 {
                refuse_beside_input(spec.args, "split")?;
            }
            if sizes.len() != spec.outputs {
                let expected = format_args!("a size for each of the {} outputs", spec.outputs);
                return Err(bad_arg("split", format_args!("{sizes:?}"), expected));
            }
        }
        Ok(Split { axis, drop_axis, parts: spec.outputs, uneven: spec.args.flag("uneven")? == Some(true), sizes })
    }

    /// The input's shape, the axis, and the parts' sizes along it.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(Shape, usize, Shape)> {
        let shape = inputs.input(0)?.shape();
        let axis = resolve_axis(self.axis, shape.len(), shape)?;
        let refuse = |expected: String| Err(bad_shape(0, shape, format_args!("{expected} on axis {axis}")));
        let sizes = match &self.sizes {
            Some(sizes) => sizes.clone(),
            // It may be longer than other lists, as the net has an output for each of its numbers.
            None if inputs.has_input(1) => match inputs.list_len(1)? {
                len if len == self.parts => counts_in(1, &List::from_iter(inputs.indices(1)?.iter()))?,
                len => return Err(bad_shape(1, &[len], format_args!("[{}]: a size for each output", self.parts))),
            },
            None if self.uneven => {
                let each = shape[axis].div_ceil(self.parts);
                (0..self.parts).map(|part| shape[axis].saturating_sub(part * each).min(each)).collect()
            }
            None if shape[axis] % self.parts == 0 => Shape::from_elem(shape[axis] / self.parts, self.parts),
            None => return refuse(format!("a multiple of {}", self.parts)),
        };

        if sizes.iter().try_fold(0usize, |sum, &size| sum.checked_add(size)) != Some(shape[axis]) {
            return refuse(format!("the sum of {sizes:?}"));
        }
        if self.drop_axis && sizes.iter().any(|&size| size != 1) {
            return refuse(format!("one slice for each of the {} outputs", self.parts));
        }
        Ok((Shape::from_slice(shape), axis, sizes))
    }

    fn part_shape(&self, whole: &[usize], axis: usize, size: usize) -> Shape {
        let mut shape = Shape::from_slice(whole);
        shape[axis] = size;
        if self.drop_axis {
            shape.remove(axis);
        }
        shape
    }
}

/// The elements of each part that has one of these sizes along an axis.
pub fn parts_along(whole: &[usize], axis: usize, sizes: &[usize]) -> impl Iterator<Item = Option<Strided>> {
    let (outer, inner) = (product(&whole[..axis]), product(&whole[axis + 1..]));
    let mut end = 0;
    sizes.iter().map(move |&size| {
        end += size;
        Strided::boxed(&[outer, whole[axis], inner], &[0, end - size, 0], &[outer, size, inner])
    })
}

impl Cuts for Split {
    fn parts_of_images(&self, inputs: &Inputs<'_>) -> Option<Parts> {
        let (whole, axis, sizes) = self.plan(inputs).ok()?;
        let (mut stored, mut axes) = (whole.clone(), Shape::from_iter(0..whole.len()));
        in_stored_order(Layout::ChannelsLast, &mut stored);
        in_stored_order(Layout::ChannelsLast, &mut axes);
        let part = |(elements, &size): (Option<Strided>, _)| Some((self.part_shape(&whole, axis, size), elements?));
        parts_along(&stored, axes.iter().position(|&own| own == axis)?, &sizes).zip(&sizes).map(part).collect()
    }
}

impl Op for Split {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (whole, axis, sizes) = self.plan(cx)?;
        parts_along(&whole, axis, &sizes).enumerate().try_for_each(|(index, part)| {
            let shape = self.part_shape(&whole, axis, sizes[index]);
            select_output(cx, index, &shape, part)
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (whole, axis, sizes) = self.plan(cx)?;
        for (index, size) in sizes.into_iter().enumerate() {
            cx.set_output(index, cx.input(0)?.dtype(), self.part_shape(&whole, axis, size));
        }
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits { cuts: (!self.drop_axis).then_some(self as _), ..Traits::default() }.growth(Growth::Combines)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        (0..self.parts).for_each(|index| cx.set_type(index, cx.dtype(0)));
        let mut axes = cx.axes(0)?;
        let axis = cx.find_axis(&mut axes, self.axis)?;
        let lens: Option<Dims> = match &self.sizes {
            Some(sizes) => Some(sizes.iter().map(|&size| size.into()).collect()),
            None if cx.has_input(1) => cx.elements(1).ok().filter(|sizes| sizes.len() == self.parts),
            None if self.uneven => None,
            None => Some(Dims::from_elem(cx.symbols.div(axes[axis].len, self.parts.into()), self.parts)),
        };
        for index in 0..self.parts {
            let mut part = axes.clone();
            part[axis] = lens.as_ref().map_or_else(|| cx.computed(), |lens| Axis::mixed(lens[index]));
            if self.drop_axis {
                part.remove(axis);
            }
            cx.set_axes(index, part)?;
        }
        Ok(())
    }
}

pub struct Slice {
    /// The starts and the ends, or `None` if inputs 1 and 2 hold them.
    bounds: Option<[Vec<i64>; 2]>,
}

impl Slice {
    fn new(spec: OpSpec<'_>) -> OpResult<Slice> {
        let bound = |name| spec.args.ints(name)?.ok_or_else(|| missing_arg(name, "it or three inputs"));
        match spec.inputs {
            1 => match (bound("starts")?, bound("ends")?) {
                (starts, ends) if starts.len() == ends.len() => {
                    Ok(Slice { bounds: Some([starts.into(), ends.into()]) })
                }
                (_, ends) => Err(bad_arg("ends", format_args!("{ends:?}"), "as many numbers as `starts`")),
            },
            2 => Err(OpError::new("has 2 inputs, expected 1 or 3")),
            _ => Ok(Slice { bounds: None }),
        }
    }

    /// The box's first corner and its shape.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<[Shape; 2]> {
        let shape = inputs.input(0)?.shape();
        if let Some([starts, ends]) = &self.bounds {
            return resolve_box(shape, starts, ends);
        }
        let starts = inputs.list(1)?;
        inputs.input_shaped(2, inputs.input(1)?.dtype(), &[starts.len()])?;
        resolve_box(shape, &starts, &inputs.list(2)?)
    }
}

fn resolve_box(shape: &[usize], starts: &[i64], ends: &[i64]) -> OpResult<[Shape; 2]> {
    if starts.len() > shape.len() {
        return Err(bad_shape(0, shape, format_args!("{} or more dimensions", starts.len())));
    }
    let (mut corner, mut lens) = (Shape::from_elem(0, shape.len()), Shape::from_slice(shape));
    for (axis, (&start, &end)) in starts.iter().zip(ends).enumerate().filter(|&(axis, _)| shape[axis] > 0) {
        let len = shape[axis] as i64;
        let [from, to] = [start, end].map(|bound| if bound < 0 { bound + 1 + len } else { bound.min(len) });
        if from < 0 || to < from {
            return Err(OpError::input(0, format!("is {shape:?}, which has no range {start} to {end} on axis {axis}")));
        }
        (corner[axis], lens[axis]) = (from as usize, (to - from) as usize);
    }
    Ok([corner, lens])
}

impl Op for Slice {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let [corner, lens] = self.plan(cx)?;
        select_output(cx, 0, &lens, Strided::boxed(cx.input(0)?.shape(), &corner, &lens))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let [_, lens] = self.plan(cx)?;
        cx.set_output(0, cx.input(0)?.dtype(), lens);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().growth(Growth::Combines)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.dtype(0));
        let bound = |side: usize| {
            cx.list(1 + side, self.bounds.as_ref().map(|bounds| &bounds[side][..]))?.ok_or(Doubt::Unknown)
        };
        let (mut axes, starts, ends) = (cx.axes(0)?, bound(0)?, bound(1)?);
        for (axis, bounds) in axes.iter_mut().zip(starts.into_iter().zip(ends)) {
            if bounds != (Dim::ZERO, Dim::Known(-1)) {
                *axis = cx.computed();
            }
        }
        cx.set_axes(0, axes)
    }
}
