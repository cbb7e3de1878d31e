//! `StridedSlice`, `Expand`, `Repeat`, `DepthToSpace` and `SpaceToDepth`: ops that follow strides through their input.

use ringmail_devices::{Layout, Shape};

use crate::checks::lists::{List, list_arg, resolve_axes};
use crate::checks::{bad_shape, choice_arg, count_arg, sized};
use crate::cpu::elementwise::stored::{in_stored_order, strides_in};
use crate::cpu::elementwise::strided::{Strided, select_output, strides};
use crate::facts::{Axes, Axis, Deduced, Dim, Dims, Doubt, FactContext, Symbols};
use crate::images::Order;
use crate::traits::{Cuts, Growth, Kind, Parts, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext, ShapeContextInternals};

const BOUNDS: [&str; 4] = ["starts", "ends", "axes", "steps"];

pub(super) fn register(registry: &mut Registry) {
    let schema = |inputs, summary| Schema::new(inputs, 1..=1).summary(summary).pure();

    let slice = schema(1..=5, "Slices as NumPy does. `starts`, `ends`, `axes` and `steps` are inputs or arguments.");
    let slice = (1..).zip(BOUNDS).fold(slice, |slice, (index, name)| slice.host_input(index).arg(name, ArgKind::Ints));
    registry.add("StridedSlice", slice, |spec| {
        let [starts, ends, axes, steps] = [0, 1, 2, 3].map(|at| list_arg(spec, BOUNDS[at], at + 1));
        Ok(StridedSlice { starts: starts?, ends: ends?, axes: axes?, steps: steps? })
    });

    let expand = schema(2..=2, "Broadcasts a tensor against the shape in a second input.");
    registry.add("Expand", expand.host_input(1), |_| Ok(Expand));
    let repeat = schema(2..=2, "Repeats a tensor along each axis, as often as a second input says.");
    registry.add("Repeat", repeat.host_input(1), |_| Ok(Repeat));

    for (name, to_space, summary) in [
        ("DepthToSpace", true, "Moves channels into squares of `blocksize` pixels."),
        ("SpaceToDepth", false, "Moves squares of `blocksize` pixels into channels."),
    ] {
        let schema = schema(1..=1, summary).required_arg("blocksize", ArgKind::Int).arg("mode", ArgKind::Text);
        registry.add(name, schema, move |spec| {
            let channels_first = choice_arg(spec.args, "mode", &[("DCR", false), ("CRD", true)])?;
            Ok(PixelBlocks { side: count_arg(spec.args, "blocksize", 1)?.unwrap_or(1), to_space, channels_first })
        });
    }
}

/// The output's shape, and the elements of input 0 that fill it.
type Selection = (Shape, Option<Strided>);

/// Implements [`Op`] for types whose `plan` gives a [`Selection`], and that have `own_traits` and `deduce_shape`.
macro_rules! selecting_ops {
    ($($op:ty),*) => {$(
        impl Op for $op {
            fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
                let (shape, elements) = self.plan(cx)?;
                select_output(cx, 0, &shape, elements)
            }

            fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
                let ((shape, elements), source) = (self.plan(cx)?, cx.input(0)?);
                match elements.is_some_and(|elements| elements.is_all_of(source)) {
                    true => cx.set_view(0, 0, shape),
                    false => cx.set_output(0, source.dtype(), shape),
                }
                Ok(())
            }

            fn traits(&self) -> Traits<'_> {
                self.own_traits()
            }

            fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
                cx.set_type(0, cx.dtype(0));
                self.deduce_shape(cx)
            }
        }
    )*};
}
selecting_ops!(StridedSlice, Expand, Repeat, PixelBlocks);

/// `StridedSlice`. A list that is `None` is in inputs 1 to 4, in the order of the fields, or has its default.
#[derive(Clone, Debug)]
pub struct StridedSlice {
    /// The first position on each axis. A negative one counts from the end.
    pub starts: Option<Vec<i64>>,
    /// The position at which each axis stops, which is not taken.
    pub ends: Option<Vec<i64>>,
    /// The axes that are cut; by default the leading ones.
    pub axes: Option<Vec<i64>>,
    /// The step on each axis; by default 1.
    pub steps: Option<Vec<i64>>,
}

impl StridedSlice {
    /// The first position and the number of positions that these bounds take from `len`. The step is not zero.
    pub fn span(len: usize, start: i64, end: i64, step: i64) -> (usize, usize) {
        let len = len as i64;
        let [start, end] = [start, end].map(|bound| if bound < 0 { bound + len } else { bound });
        let (first, distance) = match step {
            _ if len == 0 => (0, 0),
            1.. => (start.clamp(0, len), end.clamp(0, len) - start.clamp(0, len)),
            _ => (start.clamp(0, len - 1), start.clamp(0, len - 1) - end.clamp(-1, len - 1)),
        };
        (first as usize, (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize)
    }

    fn own_traits(&self) -> Traits<'_> {
        let bounds = [&self.starts, &self.ends, &self.axes, &self.steps].map(Option::as_deref);
        Traits { cuts: Some(self), ..Traits::of(Kind::Slice(bounds)) }.growth(Growth::Converts)
    }

    /// What is left of an axis.
    fn deduce_axis(symbols: &Symbols, axis: Axis, bounds @ [start, end, step]: [Dim; 3]) -> Axis {
        if let (Some(len), [Some(start), Some(end), Some(step)]) = (axis.len.size(), bounds.map(Dim::known))
            && step != 0
        {
            let count = StridedSlice::span(len, start, end, step).1;
            return if (count, step) == (len, 1) { axis } else { Axis::mixed(count) };
        }
        if !step.known().is_some_and(|step| (1..1 << 31).contains(&step)) {
            return Axis::mixed(symbols.size());
        }
        let position = |bound: Dim| {
            let from_end = || symbols.max(symbols.add(bound, axis.len), Dim::ZERO);
            match symbols.min(bound, Dim::ZERO) {
                Dim::ZERO if bound == Dim::ZERO => bound,
                Dim::ZERO => symbols.min(bound, axis.len),
                Dim::Known(_) => from_end(),
                negative => symbols.if_zero(negative, symbols.min(bound, axis.len), from_end()),
            }
        };
        let distance = match (position(start), position(end)) {
            (Dim::ZERO, end) => end,
            (start, end) => symbols.max(symbols.sub(end, start), Dim::ZERO),
        };
        match step {
            Dim::ONE if distance == axis.len => axis,
            _ => Axis::mixed(symbols.div(symbols.add(distance, symbols.sub(step, Dim::ONE)), step)),
        }
    }

    fn deduce_shape(&self, cx: &FactContext<'_>) -> Deduced {
        let mut axes = cx.axes(0)?;
        // Whatever the bounds turn out to be, the rank stays.
        if !axes.is_open {
            cx.set_axes(0, axes.iter().map(|_| cx.computed()).collect::<Axes>())?;
        }
        let (starts, ends) =
            cx.list(1, self.starts.as_deref())?.zip(cx.list(2, self.ends.as_deref())?).ok_or(Doubt::Unknown)?;
        let listed = cx.numbers(3, self.axes.as_deref())?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = cx.list(4, self.steps.as_deref())?.unwrap_or_else(|| Dims::from_elem(Dim::ONE, starts.len()));
        if [ends.len(), listed.len(), steps.len()] != [starts.len(); 3] {
            return Err(Doubt::Unknown);
        }
        for (at, &axis) in listed.iter().enumerate() {
            let axis = cx.find_axis(&mut axes, axis)?;
            axes[axis] = StridedSlice::deduce_axis(cx.symbols, axes[axis], [starts[at], ends[at], steps[at]]);
        }
        cx.set_axes(0, axes)?;
        if let Some(sizes) = cx.fact(0)?.symbolic_elements()
            && let (&[Dim::Known(start)], &[Dim::Known(end)], &[Dim::Known(step)]) =
                (&starts[..], &ends[..], &steps[..])
            && step != 0
        {
            let (first, count) = StridedSlice::span(sizes.len(), start, end, step);
            let taken = (0..count as i64).map(|at| sizes[(first as i64 + at * step) as usize]);
            cx.set_elements(0, Some(taken.collect()));
        }
        Ok(())
    }

    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Selection> {
        self.plan_in(inputs, Layout::Standard)
    }

    /// As [`plan`](Self::plan), for an input and an output that both have this layout.
    fn plan_in(&self, inputs: &Inputs<'_>, layout: Layout) -> OpResult<Selection> {
        let old = inputs.input(0)?.shape();
        let (starts, ends) = (inputs.needed_list(1, &self.starts)?, inputs.needed_list(2, &self.ends)?);
        let axes = inputs.list_or(3, &self.axes)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = inputs.list_or(4, &self.steps)?.unwrap_or_else(|| List::from_elem(1, starts.len()));
        for (index, list) in (2..).zip([&ends, &axes, &steps]) {
            if list.len() != starts.len() {
                return Err(bad_shape(index, &[list.len()], format_args!("[{}], like the starts", starts.len())));
            }
        }
        if steps.contains(&0) {
            return Err(OpError::input(4, format!("holds {steps:?}, expected no step of 0")));
        }
        let (mut shape, mut strides, mut offset) = (Shape::from_slice(old), strides_in(layout, old), 0);
        for (at, axis) in resolve_axes(&axes, old.len(), old)?.into_iter().enumerate() {
            let (first, count) = StridedSlice::span(old[axis], starts[at], ends[at], steps[at]);
            offset += if count > 0 { first * strides[axis] } else { 0 };
            (shape[axis], strides[axis]) = (count, strides[axis].wrapping_mul(steps[at] as usize));
        }
        let mut lens = shape.clone();
        in_stored_order(layout, &mut lens);
        in_stored_order(layout, &mut strides);
        let elements = Strided::stepping(offset, &lens, &strides);
        Ok((shape, elements))
    }
}

impl Cuts for StridedSlice {
    fn parts_of_images(&self, inputs: &Inputs<'_>) -> Option<Parts> {
        let (shape, elements) = self.plan_in(inputs, Layout::ChannelsLast).ok()?;
        Some(smallvec::smallvec![(shape, elements?)])
    }
}

/// `Expand`.
#[derive(Clone, Copy, Debug)]
pub struct Expand;

impl Expand {
    fn own_traits(&self) -> Traits<'_> {
        Traits::of(Kind::Expand).growth(Growth::Fills)
    }

    fn deduce_shape(&self, cx: &FactContext<'_>) -> Deduced {
        let wanted: Axes = cx.sizes(1)?.into_iter().map(Axis::repeated).collect();
        cx.set_axes(0, cx.broadcast(&wanted, &cx.axes(0)?, 0)?)
    }

    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Selection> {
        let (old, wanted) = (inputs.input(0)?.shape(), inputs.counts(1)?);
        let mut shape = Shape::from_elem(1, old.len().saturating_sub(wanted.len()));
        shape.extend_from_slice(&wanted);
        let mut steps = Shape::from_elem(0, shape.len());
        for ((axis, &len), stride) in (shape.len() - old.len()..).zip(old).zip(strides(old)) {
            if len == shape[axis] || shape[axis] == 1 {
                (shape[axis], steps[axis]) = (len, stride);
            } else if len != 1 {
                return Err(bad_shape(0, old, format_args!("a shape that broadcasts against {wanted:?}")));
            }
        }
        let shape = sized(shape)?;
        let elements = Strided::stepping(0, &shape, &steps);
        Ok((shape, elements))
    }
}

pub struct Repeat;

impl Repeat {
    fn own_traits(&self) -> Traits<'_> {
        Traits::default().growth(Growth::Fills)
    }

    fn deduce_shape(&self, cx: &FactContext<'_>) -> Deduced {
        let counts = cx.sizes(1)?;
        let repeat = |(&axis, count): (&Axis, Dim)| match cx.symbols.mul(axis.len, count) {
            _ if count == Dim::ONE => axis,
            // Each row of a batch gets whole copies.
            len if cx.symbols.is_multiple_of_rows(count) || axis.len == Dim::ONE => Axis::repeated(len),
            len => Axis::mixed(len),
        };
        cx.set_axes(0, cx.axes_of_rank(0, counts.len())?.iter().zip(counts).map(repeat).collect::<Axes>())
    }

    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Selection> {
        let (old, repeats) = (inputs.input(0)?.shape(), inputs.counts(1)?);
        if repeats.len() != old.len() {
            return Err(bad_shape(1, &[repeats.len()], format_args!("[{}]: a count for each axis", old.len())));
        }
        let shape = sized(old.iter().zip(&repeats).map(|(&len, &count)| len.saturating_mul(count)).collect())?;
        let lens: Shape = repeats.iter().zip(old).flat_map(|(&count, &len)| [count, len]).collect();
        let steps: Shape = strides(old).into_iter().flat_map(|stride| [0, stride]).collect();
        Ok((shape, Strided::stepping(0, &lens, &steps)))
    }
}

pub struct PixelBlocks {
    side: usize,
    to_space: bool,
    /// Whether the channels that make one square are neighbours.
    channels_first: bool,
}

impl PixelBlocks {
    fn own_traits(&self) -> Traits<'_> {
        Traits::default()
    }

    fn deduce_shape(&self, cx: &FactContext<'_>) -> Deduced {
        let (axes, side, symbols) = (cx.axes_of_rank(0, 4)?, Dim::from(self.side), cx.symbols);
        let scale = |len, grows| if grows { symbols.mul(len, side) } else { symbols.div(len, side) };
        let channels = scale(scale(axes[1].len, !self.to_space), !self.to_space);
        cx.set_axes(0, Order::Nchw.axes(&axes, channels, axes[2..].iter().map(|axis| scale(axis.len, self.to_space))))
    }

    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Selection> {
        let old @ [batch, channels, height, width] = inputs.dims(0, inputs.input(0)?.dtype(), "[N, C, H, W]")?;
        let (side, area) = (self.side, self.side.saturating_mul(self.side));
        let (shape, cut, axes) = if self.to_space {
            if channels % area != 0 {
                return Err(bad_shape(0, &old, format_args!("a multiple of {area} channels")));
            }
            let shape = [batch, channels / area, height.saturating_mul(side), width.saturating_mul(side)];
            match self.channels_first {
                true => (shape, [batch, shape[1], side, side, height, width], [0, 1, 4, 2, 5, 3]),
                false => (shape, [batch, side, side, shape[1], height, width], [0, 3, 4, 1, 5, 2]),
            }
        } else {
            if height % side != 0 || width % side != 0 {
                return Err(bad_shape(0, &old, format_args!("a height and a width that are multiples of {side}")));
            }
            let shape = [batch, channels.saturating_mul(area), height / side, width / side];
            let axes = if self.channels_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
            (shape, [batch, channels, shape[2], side, shape[3], side], axes)
        };
        Ok((sized(shape.into())?, Strided::transposed(&cut, &axes)))
    }
}
