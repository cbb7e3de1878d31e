//! Lists of tensors, which exported loops use to gather their results. They stay on the host.

mod edges;
pub(super) mod list;

use ringmail_devices::{Shape, Tensor, Value, fallible};

use self::list::Sequence;
use super::shape::concat::Concat;
use super::shape::slices::parts_along;
use crate::checks::{bad_shape, resolve_axis};
use crate::cpu::elementwise::strided::select;
use crate::{ArgKind, ContextInternals, Op, OpContext, OpError, OpResult, Registry, Schema, exec};

/// About what a part of a tensor takes beside its elements. An empty tensor may have any number of parts.
const PART_BYTES: usize = 512;

pub(super) fn register(registry: &mut Registry) {
    edges::register(registry);
    for (name, inputs, op, summary) in [
        ("SequenceConstruct", 0..=usize::MAX, SequenceOp::Construct, "Makes a sequence of its inputs."),
        ("SequenceInsert", 2..=3, SequenceOp::Insert, "Adds a tensor to a sequence, at a position or at the end."),
        ("SequenceErase", 1..=2, SequenceOp::Erase, "Removes the tensor at a position of a sequence, or the last."),
        ("SequenceAt", 2..=2, SequenceOp::At, "Gives the tensor at a position of a sequence."),
        ("SequenceLength", 1..=1, SequenceOp::Length, "Counts the tensors in a sequence."),
    ] {
        registry.add(name, Schema::new(inputs, 1..=1).summary(summary).pure(), move |_| Ok(op));
    }

    let along = |inputs, summary| Schema::new(inputs, 1..=1).summary(summary).pure().arg("axis", ArgKind::Int);
    let join = along(1..=1, "Joins the tensors of a sequence along an axis.").arg("new_axis", ArgKind::Int);
    registry.add("ConcatFromSequence", join, |spec| {
        let (axis, add_axis) = (spec.args.int("axis")?.unwrap_or(0), spec.args.flag("new_axis")? == Some(true));
        Ok(SequenceOp::Join(Concat { axis, add_axis }))
    });
    let cut = along(1..=2, "Cuts a tensor into a sequence of slices, or of parts of the given sizes.");
    registry.add("SplitToSequence", cut.arg("keepdims", ArgKind::Int), |spec| {
        let (axis, keeps_axis) = (spec.args.int("axis")?.unwrap_or(0), spec.args.flag("keepdims")? != Some(false));
        Ok(SequenceOp::Cut { axis, keeps_axis })
    });
}

#[derive(Clone, Copy)]
enum SequenceOp {
    Construct,
    Insert,
    Erase,
    At,
    Length,
    Join(Concat),
    Cut { axis: i64, keeps_axis: bool },
}

/// The position that an input gives among `places`, or the last without one. A negative one counts back from `len`.
fn position(cx: &OpContext<'_>, input: usize, len: usize, places: usize) -> OpResult<usize> {
    if !cx.has_input(input) {
        return places.checked_sub(1).ok_or_else(|| OpError::input(0, "is empty"));
    }
    let given = cx.integer(input)?;
    let position = usize::try_from(if given < 0 { given + len as i64 } else { given }).ok();
    let outside = || OpError::input(input, format!("is {given}, expected a position in a sequence of {len}"));
    position.filter(|&position| position < places).ok_or_else(outside)
}

/// The sizes of the parts that input 1 asks for, along an axis of `size`.
fn part_sizes(cx: &OpContext<'_>, size: usize) -> OpResult<Vec<usize>> {
    let check_count = |count: usize| {
        cx.host().memory().tensor_limit().check_scratch(format_args!("{count} parts"), count.saturating_mul(PART_BYTES))
    };
    if cx.has_input(1) && !cx.input(1)?.shape().is_empty() {
        let sizes = cx.indices(1)?;
        check_count(sizes.len())?;
        sizes.check_below(size + 1, false).map_err(|complaint| OpError::input(1, complaint))?;
        return Ok(fallible::collect(sizes.iter().map(|size| size as usize))?);
    }
    let each = if cx.has_input(1) { cx.integer(1)? } else { 1 };
    let each = usize::try_from(each).ok().filter(|&each| each > 0);
    let each = each.ok_or_else(|| OpError::input(1, "is not above 0, expected the size of a part"))?;
    check_count(size.div_ceil(each))?;
    Ok(fallible::collect((0..size).step_by(each).map(|start| each.min(size - start)))?)
}

fn cut(cx: &OpContext<'_>, axis: i64, keeps_axis: bool) -> OpResult<Sequence> {
    let (whole, dims) = (cx.input(0)?, cx.input(0)?.shape());
    let axis = resolve_axis(axis, dims.len(), dims)?;
    let mut sizes = part_sizes(cx, dims[axis])?;
    // As for `Split`, an empty list asks for no cut.
    if sizes.is_empty() && dims[axis] > 0 {
        sizes.push(dims[axis]);
    }
    let total = sizes.iter().fold(0, |total: usize, &size| total.saturating_add(size));
    if total != dims[axis] {
        return Err(bad_shape(0, dims, format_args!("{total} on axis {axis}, which is the sum of the sizes")));
    }
    let (mut parts, mut meter) = (fallible::with_capacity::<Vec<Tensor>>(sizes.len())?, cx.stop().meter());
    for (&size, elements) in sizes.iter().zip(parts_along(dims, axis, &sizes)) {
        let mut shape = Shape::from_slice(dims);
        shape[axis] = size;
        if !keeps_axis && !cx.has_input(1) {
            shape.remove(axis);
        }
        let mut part = cx.alloc(whole.dtype(), &shape)?;
        meter.spend(PART_BYTES + part.len())?;
        select(cx, whole, elements, &mut part)?;
        parts.push(part);
    }
    Sequence::new(parts)
}

impl Op for SequenceOp {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let given = || cx.get::<Sequence>(0);
        let output = match *self {
            SequenceOp::Construct => {
                let tensors = (0..cx.input_count()).map(|index| cx.input(index).cloned());
                Value::new(Sequence::new(tensors.collect::<OpResult<Vec<_>>>()?)?)
            }
            SequenceOp::Insert => {
                let position = position(cx, 2, given()?.len(), given()?.len() + 1)?;
                Value::new(given()?.with(position, cx.input(1)?.clone())?)
            }
            SequenceOp::Erase => Value::new(given()?.without(position(cx, 1, given()?.len(), given()?.len())?)?),
            SequenceOp::At => given()?.get(position(cx, 1, given()?.len(), given()?.len())?).into(),
            SequenceOp::Length => Tensor::scalar(given()?.len() as i64).into(),
            SequenceOp::Join(_) if given()?.len() == 0 => return Err(OpError::input(0, "is empty")),
            SequenceOp::Join(concat) => {
                let parts = given()?.to_vec::<Value>()?;
                let joined = exec::call(&concat, 0, &parts, 1, cx.host());
                joined.map_err(|error| error.about_input(0, "cannot be joined: its"))?.remove(0)
            }
            SequenceOp::Cut { axis, keeps_axis } => Value::new(cut(cx, axis, keeps_axis)?),
        };
        cx.set_output(0, output);
        Ok(())
    }
}
