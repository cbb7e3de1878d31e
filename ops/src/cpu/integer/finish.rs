//! What becomes of the sums of an integer kernel.

use std::ops::Range;

use super::lanes::low_bytes;
use crate::cpu::dense::gate::Gate;
use crate::cpu::dense::pointwise::Clamp;
use crate::cpu::simd::{Level, Vector, dispatch};
use crate::shared_out::SharedOut;

/// Some rows and columns of a result, which no other `Sums` has.
#[derive(Clone)]
pub(crate) struct Sums<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// A row starts at each multiple of `stride`.
    pub values: &'a [i32],
    pub stride: usize,
}

/// How a number of steps becomes an integer of up to 16 bits.
#[derive(Clone, Copy)]
pub(crate) struct Levels {
    low: f32,
    high: f32,
    offset: i32,
}

/// Floats near this one are the integers, so adding it rounds, and leaves the result in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

impl Levels {
    pub fn new(zero_point: i32, limits: [i32; 2]) -> Levels {
        let [low, high] = limits.map(|limit| (limit - zero_point) as f32);
        Levels { low, high, offset: zero_point - ROUNDER.to_bits() as i32 }
    }

    pub fn of_bytes(zero_point: i16, signed: bool) -> Levels {
        Levels::new(zero_point.into(), if signed { [-128, 127] } else { [0, 255] })
    }

    /// The same for values that are clamped first. A step is `scale`, and there are none unless that is positive and finite.
    pub fn clamped(self, clamp: Option<Clamp>, scale: f32) -> Option<Levels> {
        let ends = [f32::NEG_INFINITY, f32::INFINITY].map(|end| clamp.map_or(end, |clamp| clamp.apply_one(end)));
        let [low, high] = ends.map(|end| (end / scale).max(self.low).min(self.high));
        (scale > 0.0 && scale.is_finite()).then_some(Levels { low, high, ..self })
    }

    /// Halves go to the even neighbour, and NaN to the least integer.
    #[inline(always)]
    pub fn round(self, steps: f32) -> i32 {
        self.rounded_bits(steps).cast_signed() + self.offset
    }

    #[inline(always)]
    fn rounded_bits(self, steps: f32) -> u32 {
        let steps = if steps > self.low { steps } else { self.low };
        (if steps < self.high { steps } else { self.high } + ROUNDER).to_bits()
    }

    /// Rounds into bytes. `steps` fills a few numbers of steps, for the bytes from some place on.
    #[inline(always)]
    pub fn fill_bytes<V: Vector>(self, out: &mut [u8], steps: impl Fn(usize, &mut [f32])) {
        match out.len() {
            32.. => self.fill_chunks::<V, 32>(out, steps),
            16.. => self.fill_chunks::<V, 16>(out, steps),
            8.. => self.fill_chunks::<V, 8>(out, steps),
            _ => self.fill_chunks::<V, 1>(out, steps),
        }
    }

    /// The last chunk overlaps the one before it, unless `N` divides the length.
    #[inline(always)]
    fn fill_chunks<V: Vector, const N: usize>(self, out: &mut [u8], steps: impl Fn(usize, &mut [f32])) {
        for chunk in 0..out.len().div_ceil(N) {
            let (start, mut floats, mut words) = ((chunk * N).min(out.len() - N), [0.0; N], [0; 32]);
            steps(start, &mut floats);
            words.iter_mut().zip(floats).for_each(|(word, steps)| *word = self.rounded_bits(steps));
            let bytes = out[start..][..N].iter_mut().zip(low_bytes::<V>(words));
            bytes.for_each(|(out, byte)| *out = byte.wrapping_add(self.offset as u8));
        }
    }
}

/// A factor for each column from `first` on, and then an addend.
#[derive(Clone, Copy)]
pub(crate) struct Scaling<'a> {
    pub first: usize,
    pub factors: &'a [f32],
    pub addends: &'a [f32],
}

impl Scaling<'_> {
    /// The same for some of the columns, which it counts from zero.
    #[inline(always)]
    fn part(self, column: usize, len: usize) -> Self {
        let start = column - self.first;
        Scaling { first: 0, factors: &self.factors[start..][..len], addends: &self.addends[start..][..len] }
    }

    /// Sets `out` to scaled sums, from this column on.
    #[inline(always)]
    fn apply(self, column: usize, sums: &[i32], out: &mut [f32]) {
        let Scaling { factors, addends, .. } = self.part(column, out.len());
        let terms = sums[column..][..out.len()].iter().zip(factors).zip(addends);
        out.iter_mut().zip(terms).for_each(|(out, ((&sum, factor), addend))| *out = sum as f32 * factor + addend);
    }
}

/// What is done to scaled sums that stay floats, in this order.
#[derive(Clone, Copy, Default)]
pub(crate) struct FloatSteps<'a> {
    /// With the result's shape.
    pub residual: Option<&'a [f32]>,
    pub clamp: Option<Clamp>,
    pub gate: Option<Gate>,
}

/// A row-major result.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Sums(SharedOut<'a, i32>),
    Floats(SharedOut<'a, f32>, Scaling<'a>, FloatSteps<'a>),
    Bytes(SharedOut<'a, u8>, Scaling<'a>, Levels),
}

impl Target<'_> {
    /// Stores sums in a result whose rows are `width` long.
    pub fn store(&self, level: Level, width: usize, sums: Sums<'_>) {
        let (Sums { rows, columns, values, stride }, target) = (sums, *self);
        let (first, len) = (columns.start, columns.len());
        let rows = rows.map(|row| row * width + first).zip(values.chunks(stride));
        // SAFETY: no other `Sums` has these elements.
        unsafe {
            match target {
                Target::Sums(out) => rows.for_each(|(start, sums)| out.slice(start, len).copy_from_slice(&sums[..len])),
                Target::Bytes(out, scaling, levels) => dispatch!(level, V => {
                    // Copies, which the compiler knows that the stores leave alone.
                    let (out, scaling, levels, len) = (out, scaling.part(first, len), levels, len);
                    for (start, sums) in rows {
                        let sums = &sums[..len];
                        levels.fill_bytes::<V>(out.slice(start, len), #[inline(always)] move |at, steps| scaling.apply(at, sums, steps));
                    }
                }),
                Target::Floats(out, scaling, steps) => dispatch!(level, V => for (start, sums) in rows {
                    let out = out.slice(start, len);
                    scaling.part(first, len).apply(0, sums, out);
                    if let Some(residual) = steps.residual {
                        out.iter_mut().zip(&residual[start..]).for_each(|(out, addend)| *out += addend);
                    }
                    if let Some(clamp) = steps.clamp {
                        out.iter_mut().for_each(|out| *out = clamp.apply_one(*out));
                    }
                    steps.gate.inspect(|gate| gate.apply(level, out));
                }),
            }
        }
    }
}
