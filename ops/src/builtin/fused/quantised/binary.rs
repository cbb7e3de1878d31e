//! Arithmetic on two quantised tensors, with a quantised result.

use ringmail_devices::{DType, Layout, TensorInternals};

use crate::builtin::fused::operands::{require, unusual};
use crate::builtin::nn::quantised::{Quantised, levels};
use crate::cpu::dense::team::Team;
use crate::cpu::integer::Bytes;
use crate::cpu::integer::finish::Levels;
use crate::cpu::product;
use crate::cpu::simd::{Vector, dispatch};
use crate::traits::{BinaryFunction, Clamp, Layouts, Traits};
use crate::{Op, OpContext, OpResult};

/// The inputs are both operands, and then a scale and an optional zero point for each and for the result. The operands have one shape,
/// or one is images and the other has a number for each channel of each image.
pub struct QuantisedBinary {
    /// `Add`, `Sub` or `Mul`.
    pub function: BinaryFunction,
    /// What follows it.
    pub clamp: Option<Clamp>,
    /// The result's type.
    pub to: DType,
}

/// Fills `out` from the elements at `starts` and after. `steps` gets those less their zero points.
#[inline(always)]
fn combine<V: Vector>(
    operands: [Bytes<'_>; 2],
    starts: [usize; 2],
    levels: Levels,
    out: &mut [u8],
    steps: impl Fn(f32, f32) -> f32,
) {
    let ([a, b], len) = (operands, out.len());
    let (a_bit, a_zero, a) = (a.sign_bit(), f32::from(a.unsigned_zero(0)), &a.data[starts[0]..][..len]);
    let (b_bit, b_zero, b) = (b.sign_bit(), f32::from(b.unsigned_zero(0)), &b.data[starts[1]..][..len]);
    levels.fill_bytes::<V>(
        out,
        #[inline(always)]
        move |at, out| {
            let pairs = a[at..][..out.len()].iter().zip(&b[at..][..out.len()]);
            for (out, (a, b)) in out.iter_mut().zip(pairs) {
                *out = steps(f32::from(a ^ a_bit) - a_zero, f32::from(b ^ b_bit) - b_zero);
            }
        },
    );
}

/// Whether `part` has one number for each channel of each of the `images`, which have several pixels.
fn is_by_channel(part: &[usize], images: &[usize]) -> bool {
    part.len() == images.len()
        && part.len() > 2
        && part[..2] == images[..2]
        && part != images
        && product(&part[2..]) == 1
}

impl Op for QuantisedBinary {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let [a_scale, b_scale, scale] = [cx.single::<f32>(2)?, cx.single(4)?, cx.single(6)?];
        let factors @ [a_factor, b_factor] = match self.function {
            BinaryFunction::Add => [a_scale / scale, b_scale / scale],
            BinaryFunction::Sub => [a_scale / scale, -b_scale / scale],
            BinaryFunction::Mul => [a_scale * b_scale / scale, 0.0],
            _ => return Err(unusual()),
        };
        let shapes = [cx.input(0)?.shape(), cx.input(1)?.shape()];
        let repeats = [is_by_channel(shapes[0], shapes[1]), is_by_channel(shapes[1], shapes[0])];
        let (is_even, shape) = (shapes[0] == shapes[1], shapes[usize::from(repeats[0])]);
        require(is_even || repeats.contains(&true) && !shape.contains(&0))?;
        require(factors.iter().all(|factor| (factor * 256.0).is_finite()))?;
        let levels = levels(cx, 7, self.to)?.clamped(self.clamp, scale).ok_or_else(unusual)?;
        let layout = if is_even { cx.input(0)?.layout() } else { Layout::ChannelsLast };
        let (a, b) = (Quantised::laid_out(cx, 0, 3, layout)?, Quantised::laid_out(cx, 1, 5, layout)?);
        let mut result = cx.alloc_output(0, self.to, shape)?.with_layout(layout);

        let (team, operands) = (Team::of(cx), [a.bytes()?, b.bytes()?]);
        let (level, is_product) = (team.level, self.function == BinaryFunction::Mul);
        let (row_len, pixels) = if is_even { (1, 1) } else { (shape[1], product(&shape[2..])) };
        team.share_rows(result.as_mut_bytes()?, row_len, row_len, &|first, out| {
            dispatch!(level, V => for (row, out) in (first..).zip(out.chunks_mut(if is_even { usize::MAX } else { row_len })) {
                let start = |repeats| if repeats { row / pixels * row_len } else { row * row_len };
                let starts = [start(repeats[0]), start(repeats[1])];
                match is_product {
                    true => combine::<V>(operands, starts, levels, out, move |a, b| a * b * a_factor),
                    false => combine::<V>(operands, starts, levels, out, move |a, b| a * a_factor + b * b_factor),
                }
            });
        })?;
        cx.set_output(0, result);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().layouts(Layouts::Starts(1..2))
    }
}
