//! What quantised products and convolutions share: their inputs, and what becomes of their sums.

use ringmail_devices::{DType, Tensor, fallible};

use crate::builtin::fused::linear::Activation;
use crate::builtin::fused::operands::{require, unusual};
use crate::builtin::nn::quantised::levels;
use crate::cpu::dense::team::Team;
use crate::cpu::integer::finish::{FloatSteps, Scaling, Target};
use crate::cpu::integer::product::TakeSums;
use crate::shared_out::SharedOut;
use crate::{OpContext, OpResult};

pub(super) const ZERO_POINT: usize = 1;
pub(super) const PACKED: usize = 2;
pub(super) const SCALES: [usize; 2] = [3, 4];
pub(super) const BIAS: usize = 5;
const RESIDUAL: usize = 6;
const RESULT_SCALE: usize = 7;
const RESULT_ZERO_POINT: usize = 8;

/// What becomes of sums.
///
/// The op's inputs are the bytes, their zero point, the packed weights, two scales for the sums, a bias, a residual, and the scale
/// and zero point of the result. All but the bytes and the weights are optional. A bias of integers is added before the scaling,
/// and one of floats after it.
#[derive(Clone, Copy)]
pub struct Rescale {
    /// The result's type: `int32` for the sums themselves, `float32`, or a type of bytes.
    pub to: DType,
    /// Bytes can have only a clamp before them, and no residual.
    pub activation: Activation,
}

impl Rescale {
    /// Makes a result with `columns` in each row. `kernel` gets any bias of integers, and where to hand its sums.
    pub(super) fn produce(
        &self,
        cx: &mut OpContext<'_>,
        shape: &[usize],
        columns: usize,
        kernel: impl FnOnce(&OpContext<'_>, Option<&[i32]>, &TakeSums<'_>) -> OpResult,
    ) -> OpResult<Tensor> {
        let mut result = cx.alloc_output(0, self.to, shape)?;
        let floats = |index| cx.has_input(index).then(|| cx.slice::<f32>(index)).transpose();
        let (mut factors, mut addends) = (fallible::filled(1.0, columns)?, fallible::filled(0.0, columns)?);
        for index in SCALES {
            match floats(index)? {
                None => {}
                Some([one]) => factors.iter_mut().for_each(|factor| *factor *= one),
                Some(each) => {
                    require(each.len() == columns)?;
                    factors.iter_mut().zip(each).for_each(|(factor, one)| *factor *= one);
                }
            }
        }
        let mut integer_bias = None;
        if cx.has_input(BIAS) {
            require(cx.input(BIAS)?.len() == columns)?;
            match cx.input(BIAS)?.dtype() {
                DType::I32 => integer_bias = Some(cx.slice(BIAS)?),
                _ => addends.copy_from_slice(cx.slice(BIAS)?),
            }
        }

        let Activation { clamp, gate } = self.activation;
        let target = match self.to {
            DType::I32 => Target::Sums(SharedOut::new(result.as_mut_slice()?)),
            DType::F32 => {
                let steps = FloatSteps { residual: floats(RESIDUAL)?, clamp, gate };
                Target::Floats(
                    SharedOut::new(result.as_mut_slice()?),
                    Scaling { first: 0, factors: &factors, addends: &addends },
                    steps,
                )
            }
            bytes => {
                let scale = cx.single::<f32>(RESULT_SCALE)?;
                [&mut factors, &mut addends]
                    .into_iter()
                    .for_each(|terms| terms.iter_mut().for_each(|term| *term /= scale));
                require(factors.iter().fold(true, |all, factor| all & factor.is_finite()))?;
                let levels = levels(cx, RESULT_ZERO_POINT, bytes)?.clamped(clamp, scale).ok_or_else(unusual)?;
                Target::Bytes(
                    SharedOut::new(result.as_mut_bytes()?),
                    Scaling { first: 0, factors: &factors, addends: &addends },
                    levels,
                )
            }
        };
        let level = Team::of(cx).level;
        kernel(cx, integer_bias, &|sums| target.store(level, columns, sums))?;
        Ok(result)
    }
}
