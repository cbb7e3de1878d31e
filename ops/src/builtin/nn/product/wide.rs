//! Products of float64 and of integers, on the CPU. Integers are multiplied as int64, and wrap.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use ringmail_devices::{DType, Element, Tensor};

use super::{BatchMatMul, Batched, Sizes, broadcast_dims, source_position};
use crate::builtin::nn::charge_sums;
use crate::cpu::elementwise::wide::{as_type, set_output_as};
use crate::cpu::plain::sum_pairs;
use crate::cpu::simd::{Level, dispatch};
use crate::stop::stretch_len;
use crate::traits::PlainPath;
use crate::{OpContext, OpResult};

pub(super) const PATH: PlainPath =
    PlainPath { inputs: 0..3, types: &[DType::F64, DType::I32, DType::I64, DType::U32, DType::U64] };

/// An element, and the type that has its arithmetic.
trait Number: Element + Copy {
    type Value: Copy + Default + Add<Output = Self::Value> + Mul<Output = Self::Value> + Send + Sync;
    fn values(elements: &[Self]) -> &[Self::Value];
    fn values_mut(elements: &mut [Self]) -> &mut [Self::Value];
    fn factor(factor: f32) -> Self::Value;
}

impl Number for f64 {
    type Value = f64;

    fn values(elements: &[f64]) -> &[f64] {
        elements
    }

    fn values_mut(elements: &mut [f64]) -> &mut [f64] {
        elements
    }

    fn factor(factor: f32) -> f64 {
        factor.into()
    }
}

impl Number for i64 {
    type Value = Wrapping<i64>;

    fn values(elements: &[i64]) -> &[Wrapping<i64>] {
        // SAFETY: `Wrapping` is transparent.
        unsafe { std::slice::from_raw_parts(elements.as_ptr().cast(), elements.len()) }
    }

    fn values_mut(elements: &mut [i64]) -> &mut [Wrapping<i64>] {
        // SAFETY: `Wrapping` is transparent.
        unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), elements.len()) }
    }

    fn factor(factor: f32) -> Wrapping<i64> {
        Wrapping(factor as i64)
    }
}

fn multiply<T: Number>(cx: &OpContext<'_>, plan: &Batched, [alpha, beta]: [f32; 2]) -> OpResult<Tensor> {
    let (Sizes { rows, depth, columns }, stop, level) = (plan.sizes, cx.stop(), Level::best());
    let operand = |index| as_type(cx, cx.input(index)?, T::DTYPE);
    let (a, b, mut output) = (operand(0)?, operand(1)?, cx.alloc(T::DTYPE, &plan.shape)?);
    let (a, b) = (T::values(a.as_slice()?), T::values(b.as_slice()?));
    let addend =
        cx.has_input(2).then(|| OpResult::Ok((operand(2)?, broadcast_dims(cx, 2, &plan.shape)?))).transpose()?;
    let addend = addend.as_ref().filter(|_| beta != 0.0);
    let chunk_rows = stretch_len(depth.saturating_mul(columns).saturating_mul(8));
    let sums = T::values_mut(output.as_mut_slice()?);
    cx.share_chunks(sums, chunk_rows.saturating_mul(columns), |start, chunk| {
        let mut left = ringmail_devices::fallible::filled(T::Value::default(), depth)?;
        for (number, sums) in (start / columns..).zip(chunk.chunks_mut(columns)) {
            let ([in_a, in_b], row) = (plan.sources(number / rows), number % rows);
            let (a, b) = (&a[in_a * rows * depth..], &b[in_b * depth * columns..]);
            let (first, stride) = if plan.transposes[0] { (row, rows) } else { (row * depth, 1) };
            left.iter_mut().enumerate().for_each(|(at, value)| *value = a[first + at * stride]);
            if plan.transposes[1] {
                stop.in_chunks(sums, depth, |first, sums| {
                    dispatch!(level, V => for (column, sum) in (first..).zip(sums) {
                        *sum = sum_pairs(&left, &b[column * depth..][..depth], |sum, a, b| sum + a * b);
                    });
                })?;
            } else {
                sums.fill(T::Value::default());
                stop.in_stretches(0..depth, columns, |steps| {
                    dispatch!(level, V => for (&factor, right) in left[steps.clone()].iter().zip(b[steps.start * columns..].chunks(columns)) {
                        sums.iter_mut().zip(right).for_each(|(sum, &right)| *sum = *sum + factor * right);
                    });
                })?;
            }
            sums.iter_mut().for_each(|sum| *sum = *sum * T::factor(alpha));
            if let Some((addend, dims)) = addend {
                let addend = T::values(addend.as_slice()?);
                for (at, sum) in (number * columns..).zip(sums) {
                    *sum = *sum + T::factor(beta) * addend[source_position(at, &plan.shape, dims)];
                }
            }
        }
        OpResult::Ok(())
    })?;
    Ok(output)
}

/// Gives `alpha` times the product of inputs 0 and 1, plus `beta` times input 2 if there is one.
pub(super) fn run(cx: &mut OpContext<'_>, product: &BatchMatMul, factors: [f32; 2]) -> OpResult {
    let dtype = cx.input(0)?.dtype();
    let plan = product.plan_shapes([cx.input(0)?.shape(), cx.input(1)?.shape()], 1)?;
    let is_whole = dtype != DType::F64 && factors.iter().all(|factor| factor.fract() == 0.0);
    let output = if is_whole { multiply::<i64>(cx, &plan, factors) } else { multiply::<f64>(cx, &plan, factors) }?;
    charge_sums(cx, output.len(), plan.sizes.depth);
    set_output_as(cx, 0, output, dtype)
}
