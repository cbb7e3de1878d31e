//! `Gather`, `BatchGather` and the sums over rows of an embedding table.

use std::ops::Range;

use ringmail_devices::{DType, Element, Shape, f16};

use crate::checks::{INTEGERS, bad_shape, resolve_axis, sized};
use crate::cpu::dense::long_sum::sum_in_parts;
use crate::cpu::elementwise::gather::{Picks, gather, wrong_total};
use crate::cpu::elementwise::{PIECE_LEN, produce, rearrange};
use crate::cpu::product;
use crate::facts::{Axes, Deduced, Doubt, FactContext};
use crate::traits::{Growth, Kind, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let schema = |inputs, summary| Schema::new(inputs..=inputs, 1..=1).summary(summary).pure();
    let picking = |summary| schema(2, summary).arg("match_outer", ArgKind::Int);

    let gather =
        picking("Picks slices along `axis` by index.").arg("axis", ArgKind::Int).arg("wrap_indices", ArgKind::Int);
    registry.add("Gather", gather.arg("check_empty", ArgKind::Int), |spec| {
        let axis = spec.args.int("axis")?.unwrap_or(0);
        let wrap = spec.args.flag("wrap_indices")?.unwrap_or(axis == 0);
        let checks_empty = spec.args.flag("check_empty")? == Some(true);
        Ok(Gather { axis, wrap, checks_empty, batched: spec.args.flag("match_outer")? == Some(true) })
    });
    registry.add("BatchGather", picking("Picks slices along axis 1 by index."), |spec| {
        Ok(Gather { axis: 1, wrap: false, checks_empty: false, batched: spec.args.flag("match_outer")? == Some(true) })
    });

    let plain = schema(3, "Sums a table's rows, picked by index, over segments of the given lengths.");
    registry.add("SparseLengthsSum", plain, |_| Ok(SegmentSum { weighted: false }));
    let weighted = schema(4, "As SparseLengthsSum, with a weight for each index.");
    registry.add("SparseLengthsWeightedSum", weighted, |_| Ok(SegmentSum { weighted: true }));
}

/// `Gather` and `BatchGather`.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    /// The axis along which slices are picked. A negative one counts from the end.
    pub axis: i64,
    /// Whether a negative index counts from the end.
    pub wrap: bool,
    /// Whether an empty axis is treated like any other. Caffe2 lets it pass whatever the indices are.
    pub checks_empty: bool,
    /// Whether the indices start with the data's dimensions before the axis, and differ along them.
    pub batched: bool,
}

impl Gather {
    /// The axis and the output's shape.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(usize, Shape)> {
        let (data, indices) = (inputs.input(0)?.shape(), inputs.input_among(1, INTEGERS)?.shape());
        let axis = resolve_axis(self.axis, data.len(), data)?;
        if data[axis] == 0 && !self.checks_empty {
            return Ok((axis, Shape::from_slice(data)));
        }
        if data[axis] == 0 && product(indices) > 0 {
            return Err(bad_shape(1, indices, format_args!("no indices, as axis {axis} of the data is empty")));
        }
        let shared = if self.batched { &data[..axis] } else { &[] };
        let picked = indices.strip_prefix(shared);
        let picked =
            picked.ok_or_else(|| bad_shape(1, indices, format_args!("a shape that starts with {shared:?}")))?;
        Ok((axis, sized(data[..axis].iter().chain(picked).chain(&data[axis + 1..]).copied().collect())?))
    }
}

impl Op for Gather {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (axis, shape) = self.plan(cx)?;
        rearrange(cx, 0, &shape, |cx, source, output| {
            let (data, indices) = (source.shape(), cx.indices(1)?);
            let (outer, len, inner) = (product(&data[..axis]), data[axis], product(&data[axis + 1..]));
            if len > 0 {
                indices.check_below(len, self.wrap).map_err(|complaint| OpError::input(1, complaint))?;
            }
            gather(cx, source, Picks { outer, len, inner, indices, batched: self.batched }, output)
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output(0, cx.input(0)?.dtype(), self.plan(cx)?.1);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let kind = if self.batched { Kind::Other } else { Kind::Gather { axis: self.axis, wraps: self.wrap } };
        Traits { picks_rows: self.axis == 0, ..Traits::of(kind) }.growth(Growth::Combines)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.dtype(0));
        let (mut data, indices) = (cx.axes(0)?, cx.axes(1)?);
        let axis = cx.find_axis(&mut data, self.axis)?;
        if self.batched || !self.checks_empty && !cx.symbols.is_never_zero(data[axis].len) {
            return Err(Doubt::Unknown);
        }
        let after = if indices.is_open { &[] } else { &data[axis + 1..] };
        let mut axes: Axes = [&data[..axis], &indices, after].concat().into_iter().collect();
        axes.is_open = data.is_open || indices.is_open;
        cx.set_axes(0, axes)?;

        let Some(sizes) = cx.fact(0)?.symbolic_elements() else { return Ok(()) };
        let Some(picks) = cx.numbers(1, None).ok().flatten() else { return Ok(()) };
        let pick = |index: i64| {
            let position =
                usize::try_from(if index < 0 && self.wrap { index + sizes.len() as i64 } else { index }).ok();
            let beyond = || OpError::input(1, format!("holds {index}, expected an index below {}", sizes.len()));
            position.and_then(|position| sizes.get(position).copied()).ok_or_else(beyond)
        };
        cx.set_elements(0, Some(picks.into_iter().map(pick).collect::<OpResult<_>>()?));
        Ok(())
    }
}

/// Its inputs are the table, the weights if it has them, the indices and the lengths.
pub struct SegmentSum {
    pub weighted: bool,
}

impl SegmentSum {
    /// Which inputs hold the indices and the lengths.
    pub fn list_inputs(&self) -> [usize; 2] {
        if self.weighted { [2, 3] } else { [1, 2] }
    }

    fn output_shape(&self, inputs: &Inputs<'_>) -> OpResult<Shape> {
        let mut shape = Shape::from_slice(inputs.input_among(0, &[DType::F32, DType::F16])?.shape());
        let [indices, lengths] = self.list_inputs();
        let count = inputs.list_len(indices)?;
        if self.weighted {
            inputs.input_shaped(1, DType::F32, &[count])?;
        }
        *shape.first_mut().ok_or_else(|| bad_shape(0, &[], "1 or more dimensions"))? = inputs.list_len(lengths)?;
        sized(shape)
    }

    fn check_lists(&self, inputs: &Inputs<'_>) -> OpResult {
        let [indices_at, lengths_at] = self.list_inputs();
        let (indices, lengths) = (inputs.indices(indices_at)?, inputs.indices(lengths_at)?);
        let rows = inputs.input(0)?.shape()[0];
        indices.check_below(rows, false).map_err(|complaint| OpError::input(indices_at, complaint))?;
        lengths.check_below(indices.len() + 1, false).map_err(|complaint| OpError::input(lengths_at, complaint))?;
        match lengths.iter().fold(0, i64::saturating_add) {
            total if total == indices.len() as i64 => Ok(()),
            total => Err(wrong_total(lengths_at, total, indices.len())),
        }
    }

    fn sum<T: Element + Copy + Into<f32>>(&self, cx: &OpContext<'_>, output: &mut [f32]) -> OpResult {
        let [indices, lengths] = self.list_inputs();
        let (table, indices, lengths) = (cx.slice::<T>(0)?, cx.indices(indices)?, cx.indices(lengths)?);
        let weights = self.weighted.then(|| cx.slice::<f32>(1)).transpose()?;
        let (width, stop) = (output.len() / lengths.len(), cx.stop());
        let segment_cost = width.saturating_mul(1 + indices.len() / lengths.len());
        // Each piece adds up the lengths before it, so there must not be too many.
        let segments_per_piece = PIECE_LEN.div_ceil(segment_cost).max(lengths.len() / (8 * cx.threads()));
        cx.share_chunks(output, segments_per_piece * width, |start, sums| {
            let first = start / width;
            let mut next = lengths.iter().take(first).sum::<i64>() as usize;
            let mut meter = stop.meter();
            let mut add_up = |positions: Range<usize>, sum: &mut [f32]| {
                sum.fill(0.0);
                for position in positions {
                    meter.spend(8 + width / 4)?;
                    let row = &table[indices.get(position) as usize * width..][..width];
                    let weight = weights.map_or(1.0, |weights| weights[position]);
                    sum.iter_mut().zip(row).for_each(|(y, &x)| *y += weight * x.into());
                }
                OpResult::Ok(())
            };
            for (segment, sum) in (first..).zip(sums.chunks_exact_mut(width)) {
                let len = lengths.get(segment) as usize;
                sum_in_parts(stop, len, sum, |part, sum| add_up(next + part.start..next + part.end, sum))?;
                next += len;
            }
            OpResult::Ok(())
        })
    }
}

impl Op for SegmentSum {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shape = self.output_shape(cx)?;
        self.check_lists(cx)?;
        produce(cx, 0, &shape, |cx, output| match cx.input(0)?.dtype() {
            DType::F16 => self.sum::<f16>(cx, output),
            _ => self.sum::<f32>(cx, output),
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output(0, DType::F32, self.output_shape(cx)?);
        Ok(())
    }
}
