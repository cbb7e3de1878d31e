//! Softmax, norms and GELU in float64, on the CPU.

use ringmail_devices::{DType, Shape, Tensor, fallible};

use super::product::{broadcast_dims, source_position};
use crate::checks::{bad_shape, resolve_axis};
use crate::cpu::dense::gate::Gate;
use crate::cpu::dense::rows::Choice;
use crate::cpu::elementwise::{PIECE_LEN, for_each_row};
use crate::cpu::product;
use crate::traits::PlainPath;
use crate::{OpContext, OpError, OpResult};

/// For an op whose first `count` inputs are all float32 or all float64.
pub(super) const fn path(count: usize) -> PlainPath {
    PlainPath { inputs: 0..count, types: &[DType::F64] }
}

/// Sets output 0 to a copy of input 0 that `change` has worked on, unless it is empty.
fn change_copy(cx: &mut OpContext<'_>, change: &mut dyn FnMut(&OpContext<'_>, &mut [f64]) -> OpResult) -> OpResult {
    let mut output = cx.alloc_output(0, DType::F64, cx.input(0)?.shape())?;
    if !output.is_empty() {
        output.as_mut_slice()?.copy_from_slice(cx.slice::<f64>(0)?);
        change(cx, output.as_mut_slice()?)?;
    }
    cx.set_output(0, output);
    Ok(())
}

fn choose_in(choice: Choice, row: &mut [f64]) {
    let first = (0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best });
    let most = row[first];
    let others = || row.iter().enumerate().filter(|(at, _)| *at != first).map(|(_, x)| (x - most).exp()).sum::<f64>();
    match choice {
        Choice::Probabilities => {
            row.iter_mut().for_each(|x| *x = (*x - most).exp());
            let total: f64 = row.iter().sum();
            row.iter_mut().for_each(|x| *x /= total);
        }
        Choice::LogProbabilities => {
            let log = others().ln_1p();
            row.iter_mut().for_each(|x| *x = *x - most - log);
        }
        Choice::Winner => row.iter_mut().enumerate().for_each(|(at, x)| *x = (at == first).into()),
    }
}

/// A row lies along `axis`, or with `flatten` along all axes from it on.
pub(super) fn choose(cx: &mut OpContext<'_>, choice: Choice, axis: i64, flatten: bool) -> OpResult {
    let shape = cx.input(0)?.shape();
    let tail = &shape[resolve_axis(axis, shape.len(), shape)?..];
    let (len, stride) = if flatten { (product(tail), 1) } else { (tail[0], product(&tail[1..])) };
    change_copy(cx, &mut |cx, values| {
        let stop = cx.stop();
        if stride == 1 {
            return for_each_row(cx, values, len, |_, row| choose_in(choice, row));
        }
        for_each_row(cx, values, len * stride, |_, block| {
            let mut row = fallible::filled(0.0, len)?;
            stop.in_stretches(0..stride, 50 * len, |starts| {
                for start in starts {
                    row.iter_mut().zip(block[start..].iter().step_by(stride)).for_each(|(to, from)| *to = *from);
                    choose_in(choice, &mut row);
                    block[start..].iter_mut().step_by(stride).zip(&row).for_each(|(to, from)| *to = *from);
                }
            })
        })
    })
}

pub(super) fn gelu(cx: &mut OpContext<'_>, gate: Gate) -> OpResult {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
    let share: fn(f64) -> f64 = match gate {
        _ if gate == Gate::GELU => |x| 0.5 * libm::erfc(-x * FRAC_1_SQRT_2),
        _ if gate == Gate::GELU_TANH => |x| 0.5 + 0.5 * (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh(),
        _ => return Err(OpError::input(0, "is float64, expected float32")),
    };
    change_copy(cx, &mut |cx, values| {
        cx.share_chunks(values, PIECE_LEN / 8, |_, values| values.iter_mut().for_each(|x| *x *= share(*x)))
    })
}

/// The mean, or zero unless it `centres`, and the inverse of the deviation from that.
fn moments(row: &[f64], epsilon: f32, centres: bool) -> [f64; 2] {
    let mean = if centres { row.iter().sum::<f64>() / row.len() as f64 } else { 0.0 };
    let variance = row.iter().map(|x| (x - mean) * (x - mean)).sum::<f64>() / row.len() as f64;
    [mean, (variance + f64::from(epsilon)).sqrt().recip()]
}

/// Standardises rows of `len`. `place` tells where an element's scale is in input 1, or its shift in input 2.
fn standardise(
    cx: &mut OpContext<'_>,
    len: usize,
    (epsilon, centres): (f32, bool),
    place: &(dyn Fn(usize, usize) -> usize + Sync),
) -> OpResult {
    change_copy(cx, &mut |cx, values| {
        let (scales, shifts) = (cx.slice::<f64>(1)?, cx.has_input(2).then(|| cx.slice::<f64>(2)).transpose()?);
        for_each_row(cx, values, len, |number, row| {
            let [mean, factor] = moments(row, epsilon, centres);
            for (at, x) in (number * len..).zip(row) {
                *x = (*x - mean) * factor * scales[place(1, at)] + shifts.map_or(0.0, |shifts| shifts[place(2, at)]);
            }
        })
    })
}

/// The moments, if they are asked for, are float32.
pub(super) fn layer_norm(cx: &mut OpContext<'_>, axis: i64, epsilon: f32, centres: bool) -> OpResult {
    let shape = Shape::from_slice(cx.input(0)?.shape());
    let axis = resolve_axis(axis, shape.len(), &shape)?;
    let dims = [broadcast_dims(cx, 1, &shape)?, broadcast_dims(cx, if cx.has_input(2) { 2 } else { 1 }, &shape)?];
    let (len, mut reduced) = (product(&shape[axis..]), shape.clone());
    reduced[axis..].fill(1);
    for index in 1..cx.output_count() {
        let (mut output, values): (Tensor, &[f64]) = (cx.alloc_output(index, DType::F32, &reduced)?, cx.slice(0)?);
        cx.stop().in_chunks(output.as_mut_slice()?, 4 * len, |start, output| {
            for (row, y) in (start..).zip(output) {
                *y = moments(&values[row * len..][..len], epsilon, centres)[index - 1] as f32;
            }
        })?;
        cx.set_output(index, output);
    }
    let is_per_column = dims.each_ref().map(|dims| dims[axis..] == shape[axis..] && product(dims) == len);
    standardise(cx, len, (epsilon, centres), &|input, at| match is_per_column[input - 1] {
        true => at % len,
        false => source_position(at, &shape, &dims[input - 1]),
    })
}

/// The channels of input 0, which follow its first axis, and the elements that each has in one image.
fn channels(cx: &OpContext<'_>) -> OpResult<[usize; 2]> {
    match cx.input(0)?.shape() {
        [] => Err(bad_shape(0, &[], "[N, C, ...]")),
        [_] => Ok([1, 1]),
        [_, channels, rest @ ..] => Ok([*channels, product(rest)]),
    }
}

/// Without `groups`, each channel is one.
pub(super) fn group_norm(cx: &mut OpContext<'_>, groups: Option<usize>, epsilon: f32) -> OpResult {
    let [channels, area] = channels(cx)?;
    let groups = groups.unwrap_or(channels).max(1);
    if channels % groups != 0 {
        return Err(bad_shape(0, cx.input(0)?.shape(), format_args!("channels that {groups} groups divide")));
    }
    let count = if cx.input(1)?.len() == groups { groups } else { channels };
    (1..3).try_for_each(|index| cx.input_sized(index, DType::F64, count).map(drop))?;
    standardise(cx, channels / groups * area, (epsilon, true), &|_, at| at / area % channels / (channels / count))
}

pub(super) fn batch_norm(cx: &mut OpContext<'_>, epsilon: f32) -> OpResult {
    let [channels, area] = channels(cx)?;
    (1..5).try_for_each(|index| cx.input_sized(index, DType::F64, channels).map(drop))?;
    change_copy(cx, &mut |cx, values| {
        let [scale, bias, mean, variance] = [cx.slice::<f64>(1)?, cx.slice(2)?, cx.slice(3)?, cx.slice(4)?];
        for_each_row(cx, values, area, |number, row| {
            let at = number % channels;
            let factor = scale[at] / (variance[at] + f64::from(epsilon)).sqrt();
            row.iter_mut().for_each(|x| *x = (*x - mean[at]) * factor + bias[at]);
        })
    })
}
