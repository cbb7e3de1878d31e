//! The kernels of ops that fill, move, look up and reduce elements.

use ringmail_ops::GpuKernels;
use ringmail_ops::builtin::fill::constants::{ConstantFill, GivenFill};
use ringmail_ops::builtin::fill::patterns::Range;
use ringmail_ops::builtin::index::lookup::{Gather, SegmentSum};
use ringmail_ops::builtin::planned::Cut;
use ringmail_ops::builtin::reduce::reductions::Reduce;
use ringmail_ops::builtin::shape::concat::Concat;
use ringmail_ops::builtin::shape::images::{PadImage, ResizeNearest};
use ringmail_ops::builtin::shape::selections::{Expand, PixelBlocks, Repeat, StridedSlice};
use ringmail_ops::builtin::shape::slices::{Slice, Split, parts_along};
use ringmail_ops::builtin::shape::transpose::{ChannelShuffle, Transpose};
use ringmail_ops::cpu::elementwise::strided::Strided;

use crate::kernels::{arithmetic, cast, lookup, movement, pages, reduce};

pub(super) fn register(kernels: &mut GpuKernels) {
    kernels.add(&[movement::SOURCE], |op: &Concat, cx| {
        if pages::has_paged_output(cx) {
            return pages::concat(cx);
        }
        let (axis, shape) = op.plan(cx)?;
        movement::join_inputs(cx, shape[..axis].iter().product())
    });
    kernels.add(&[movement::SOURCE], |op: &PadImage, cx| {
        movement::pad(cx, op.plan(cx)?.0, op.mode, [op.pads[0], op.pads[1]], op.value)
    });
    kernels.add(&[movement::SOURCE], |op: &ResizeNearest, cx| movement::resize(cx, op.plan(cx)?.0, op.scales(cx)?));
    kernels.add(&[movement::SOURCE], |op: &StridedSlice, cx| movement::select(cx, 0, op.plan(cx)?.1));
    kernels.add(&[movement::SOURCE], |op: &Cut, cx| movement::select(cx, 0, op.plan(cx)?.1));
    kernels.add(&[movement::SOURCE], |op: &Expand, cx| movement::select(cx, 0, op.plan(cx)?.1));
    kernels.add(&[movement::SOURCE], |op: &Repeat, cx| movement::select(cx, 0, op.plan(cx)?.1));
    kernels.add(&[movement::SOURCE], |op: &PixelBlocks, cx| movement::select(cx, 0, op.plan(cx)?.1));
    kernels.add(&[movement::SOURCE], |op: &Split, cx| {
        let (whole, axis, sizes) = op.plan(cx)?;
        parts_along(&whole, axis, &sizes).enumerate().try_for_each(|(index, part)| movement::select(cx, index, part))
    });
    kernels.add(&[movement::SOURCE], |op: &Slice, cx| {
        let [corner, lens] = op.plan(cx)?;
        movement::select(cx, 0, Strided::boxed(cx.input(0)?.shape(), &corner, &lens))
    });
    kernels.add(&[movement::SOURCE], |op: &Transpose, cx| {
        let shape = cx.input(0)?.shape();
        movement::select(cx, 0, Strided::transposed(shape, &op.plan(shape)?.0))
    });
    kernels.add(&[movement::SOURCE], |op: &ChannelShuffle, cx| {
        movement::select(cx, 0, op.elements(cx.input(0)?.shape())?)
    });
    kernels.add(&[lookup::SOURCE], |op: &Gather, cx| lookup::gather(cx, op.plan(cx)?.0, op.wrap));
    kernels.add(&[lookup::SOURCE], |op: &SegmentSum, cx| lookup::segment_sums(cx, op.list_inputs(), op.weighted));
    kernels.add(&[movement::SOURCE], |op: &ConstantFill, cx| movement::fill(cx, &op.value));
    kernels.add(&[movement::SOURCE], |op: &GivenFill, cx| movement::upload(cx, &op.values));
    kernels.add(&[arithmetic::SOURCE, cast::SOURCE, movement::SOURCE], |_: &Range, cx| {
        let (start, step, _) = Range::plan(cx)?;
        arithmetic::count_up(cx, &start, &step)
    });
    kernels.add(&[cast::SOURCE, reduce::SOURCE], |op: &Reduce, cx| {
        reduce::reduce(cx, op.reduction, op.reduction.fold(), &op.reduced_axes(cx)?)
    });
}
