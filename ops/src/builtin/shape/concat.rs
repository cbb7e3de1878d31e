//! `Concat`.

use ringmail_devices::{DType, Fresh, Paged, Shape, Tensor};

use crate::checks::{bad_shape, is_channels_last, resolve_axis, sized};
use crate::cpu::elementwise::join::join_inputs;
use crate::cpu::elementwise::{produce, rearrange};
use crate::cpu::product;
use crate::facts::{Axis, Deduced, Dim, Dims, Fact, FactContext};
use crate::traits::{Growth, Kind, Layouts, Paging, Traits};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(1.., 1..=2).summary("Joins tensors along an axis, and gives their sizes along it.");
    registry.add("Concat", with_axis_args(schema).pure().host_output(1), |spec| {
        read_axis_args(spec.args).map(|(axis, add_axis)| Concat { axis, add_axis })
    });
}

/// Declares the arguments that `Concat` and `Split` share.
pub(super) fn with_axis_args(schema: Schema) -> Schema {
    schema.arg("axis", ArgKind::Int).arg("add_axis", ArgKind::Int).arg("order", ArgKind::Text)
}

/// The axis, and whether only the joined tensor has it. As in Caffe2, `add_axis` counts only beside `axis`.
pub(super) fn read_axis_args(args: &Args) -> OpResult<(i64, bool)> {
    match args.int("axis")? {
        Some(_) if args.get("order").is_some() => {
            Err(OpError::new("has both `axis` and `order`, expected one of them"))
        }
        Some(axis) => Ok((axis, args.flag("add_axis")? == Some(true))),
        None => Ok((if is_channels_last(args)? { 3 } else { 1 }, false)),
    }
}

/// `Concat`. Its optional second output holds the inputs' sizes along the axis, as int32.
#[derive(Clone, Copy, Debug)]
pub struct Concat {
    /// The axis of the output along which the inputs lie. A negative one counts from the end.
    pub axis: i64,
    /// Whether the inputs lack that axis, and are stacked along it.
    pub add_axis: bool,
}

impl Concat {
    /// The axis and the output's shape.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(usize, Shape)> {
        let first = inputs.input(0)?;
        let mut shape = Shape::from_slice(first.shape());
        let axis = resolve_axis(self.axis, shape.len() + usize::from(self.add_axis), &shape)?;
        for index in 1..inputs.input_count() {
            if self.add_axis {
                inputs.input_shaped(index, first.dtype(), &shape)?;
                continue;
            }
            let dims = inputs.input_of(index, first.dtype())?.shape();
            if dims.len() != shape.len() || dims[..axis] != shape[..axis] || dims[axis + 1..] != shape[axis + 1..] {
                return Err(bad_shape(index, dims, format_args!("{:?} on all axes but {axis}", first.shape())));
            }
            shape[axis] = shape[axis].saturating_add(dims[axis]);
        }
        if self.add_axis {
            shape.insert(axis, inputs.input_count());
        }
        Ok((axis, sized(shape)?))
    }

    fn write_sizes(&self, inputs: &Inputs<'_>, axis: usize, sizes: &mut [i32]) -> OpResult {
        for (index, size) in sizes.iter_mut().enumerate() {
            let shape = inputs.input(index)?.shape();
            let len = if self.add_axis { 1 } else { shape[axis] };
            *size = len.try_into().map_err(|_| bad_shape(index, shape, "a size along the axis that fits int32"))?;
        }
        Ok(())
    }
}

impl Op for Concat {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (axis, shape) = self.plan(cx)?;
        if cx.output_count() == 2 {
            produce(cx, 1, &[cx.input_count()], |cx, sizes| self.write_sizes(cx, axis, sizes))?;
        }
        if (axis, self.add_axis, cx.input_count()) == (2, false, 2)
            && let Some(paged) = Paged::of(cx.input(0)?)
            && let past = cx.input(0)?.shape()[axis]
            && let Some(all) = paged.append(Fresh::of(cx.input(1)?)?, |_| past, shape[axis])?
        {
            cx.set_output(0, all);
            return Ok(());
        }
        rearrange(cx, 0, &shape, |cx, _, output| join_inputs(cx, product(&shape[..axis]), output))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (axis, shape) = self.plan(cx)?;
        if cx.output_count() == 2 {
            let mut sizes = Tensor::zeros(DType::I32, [cx.input_count()])?;
            self.write_sizes(cx, axis, sizes.as_mut_slice()?)?;
            cx.set_host_output(1, sizes);
        }
        cx.set_output(0, cx.input(0)?.dtype(), shape);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let (kind, layouts) = match *self {
            Concat { add_axis: true, .. } => (Kind::Other, Layouts::Standard),
            Concat { axis: 1, .. } => (Kind::Concat(1), Layouts::JoinsChannels),
            Concat { axis, .. } => (Kind::Concat(axis), Layouts::Standard),
        };
        let paging = if let Kind::Concat(2 | -2) = kind { Paging::appends_to(0) } else { Paging::default() };
        Traits { paging, ..Traits::of(kind).layouts(layouts).growth(Growth::Combines) }
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        let count = cx.input_count();
        cx.set_type(0, cx.common_type(0..count)?);
        cx.set_type(1, Some(DType::I32));
        if self.add_axis {
            let mut axes = cx.common_axes(0..count)?;
            let axis = cx.find_axis_after_adding(&mut axes, 1, self.axis)?;
            axes.insert(axis, Axis::mixed(count));
            cx.set_list(1, Some(DType::I32), Dims::from_elem(Dim::ONE, count))?;
            return cx.set_axes(0, axes);
        }

        let rank = (0..count).find_map(|index| cx.fact(index).ok()?.rank());
        let part = |index| rank.map_or_else(|| cx.axes(index), |rank| cx.axes_of_rank(index, rank));
        let mut axes = part(0)?;
        let axis = cx.find_axis(&mut axes, self.axis)?;
        let mut lens = Dims::from_slice(&[axes[axis].len]);
        for index in 1..count {
            let mut own = part(index)?;
            cx.reach(&mut own, axes.len())?;
            lens.push(own[axis].len);
            for other in (0..axes.len()).filter(|&other| other != axis) {
                let misfit = || cx.misfit(index, format_args!("{} on all axes but {axis}", cx.show(axes.lens())));
                axes[other] = cx.same(axes[other], own[other]).ok_or_else(misfit)?;
            }
        }
        axes[axis] = Axis::mixed(lens.iter().fold(Dim::ZERO, |sum, &len| cx.symbols.add(sum, len)));
        cx.set_axes(0, axes)?;
        cx.set_list(1, Some(DType::I32), lens)?;
        if rank == Some(1) && (0..count).any(|index| cx.fact(index).is_ok_and(Fact::has_content)) {
            let lists = (0..count).map(|index| cx.elements(index)).collect::<Deduced<Vec<_>>>();
            cx.set_elements(0, lists.ok().map(|lists| lists.into_iter().flatten().collect()));
        }
        Ok(())
    }
}
