//! Weights that are in memory only in another form than row-major floats, and how their elements are read back.

use half::slice::HalfFloatSliceExt;
use ringmail_devices::{DType, Element, Recipe, Tensor, TensorError, TensorInternals, bf16, f16};

use super::format::{Format, fit, narrow};
use super::gemm::Panels;
use super::tile::PANEL;
use crate::cpu::simd::Level;
use crate::cpu::simd::halves::Stored;

/// The recipe of a deferred tensor of floats. An op that needs only some of them takes those from here, and so the tensor is
/// never made.
pub(crate) enum Compact {
    /// The same elements as float16 or bfloat16.
    Halves(Tensor),
    /// A matrix, in a format that is exact.
    Packed {
        panels: Panels,
        /// Whether the tensor holds it column by column.
        transposed: bool,
    },
    /// The weights of a convolution with one group, indexed by output, input and tap. The format is exact.
    Filter { panels: Panels, taps: usize },
}

impl Compact {
    /// A copy of the floats in 16 bits, if a type holds them all and there is memory for it.
    pub fn in_halves(floats: &[f32]) -> Option<Compact> {
        fn copy<S: Stored + Element>(level: Level, floats: &[f32]) -> Option<Tensor> {
            let mut halves = fit::<S>(level, floats).then(|| Tensor::zeros(S::DTYPE, [floats.len()]))?.ok()?;
            narrow::<S>(level, floats, halves.as_mut_slice().ok()?);
            Some(halves)
        }
        let level = Level::best();
        copy::<bf16>(level, floats).or_else(|| copy::<f16>(level, floats)).map(Compact::Halves)
    }

    /// Fills `out` with the tensor's elements from `first` on.
    pub fn read(&self, first: usize, out: &mut [f32]) -> Result<(), TensorError> {
        match self {
            Compact::Halves(halves) if halves.dtype() == DType::F16 => {
                halves.as_slice::<f16>()?[first..][..out.len()].convert_to_f32_slice(out);
            }
            Compact::Halves(halves) => halves.as_slice::<bf16>()?[first..][..out.len()].convert_to_f32_slice(out),
            Compact::Packed { panels, transposed: true } => {
                unpack(panels, panels.depth, first, out, |column, step| [step, column])?;
            }
            Compact::Packed { panels, .. } => {
                unpack(panels, panels.columns, first, out, |step, column| [step, column])?
            }
            Compact::Filter { panels, taps } => {
                let inputs = panels.depth / taps;
                unpack(panels, panels.depth, first, out, |output, at| [at % taps * inputs + at / taps, output])?;
            }
        }
        Ok(())
    }

    /// A tensor of this shape that takes no memory of its own until all its elements are asked for.
    pub fn into_tensor(self, shape: &[usize]) -> Result<Tensor, TensorError> {
        Tensor::deferred(DType::F32, shape, self)
    }
}

impl Panels {
    /// The same, for weights that serve many runs.
    pub(crate) fn settled(self) -> Panels {
        Panels { data: self.data.settled(), ..self }
    }
}

impl Recipe for Compact {
    fn make(&self) -> Result<Tensor, TensorError> {
        let len = match self {
            Compact::Halves(halves) => halves.len(),
            Compact::Packed { panels, .. } | Compact::Filter { panels, .. } => panels.depth * panels.columns,
        };
        let mut floats = Tensor::zeros(DType::F32, [len])?;
        self.read(0, floats.as_mut_slice()?)?;
        Ok(floats)
    }
}

/// Fills `out` with the elements from `first` on of a matrix whose rows are `row_len` long. `source` gives the step and the column
/// of the panels for a row and a place in it.
fn unpack(
    panels: &Panels,
    row_len: usize,
    first: usize,
    out: &mut [f32],
    source: impl Fn(usize, usize) -> [usize; 2],
) -> Result<(), TensorError> {
    let Panels { data, depth, .. } = panels;
    match panels.format {
        Format::F32 => unpack_as::<f32, 1>(data.as_slice()?, *depth, row_len, first, out, source),
        Format::Bf16 => unpack_as::<bf16, 1>(data.as_slice()?, *depth, row_len, first, out, source),
        Format::F16 => unpack_as::<f16, 1>(data.as_slice()?, *depth, row_len, first, out, source),
        Format::Pairs { .. } => unpack_as::<bf16, 2>(data.as_slice()?, *depth, row_len, first, out, source),
    }
    Ok(())
}

/// `data` is that of the panels, whose steps have `TERMS` terms.
fn unpack_as<S: Stored, const TERMS: usize>(
    data: &[S],
    depth: usize,
    row_len: usize,
    mut first: usize,
    mut out: &mut [f32],
    source: impl Fn(usize, usize) -> [usize; 2],
) {
    while !out.is_empty() {
        let (row, start, part) = (first / row_len, first % row_len, out.len().min(row_len - first % row_len));
        for (place, value) in (start..).zip(&mut out[..part]) {
            let [k, column] = source(row, place);
            *value = data[column / PANEL * depth * PANEL + (k / TERMS * PANEL + column % PANEL) * TERMS + k % TERMS]
                .widened();
        }
        (first, out) = (first + part, &mut out[part..]);
    }
}
