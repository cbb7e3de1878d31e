//! `Gemm`: a product, scaled and added to.

use ringmail_devices::DType;

use super::{BatchMatMul, Batched, broadcast_dims, broadcast_to, wide};
use crate::builtin::nn::{infer_sums, produce};
use crate::checks::bad_shape;
use crate::facts::{Deduced, FactContext};
use crate::traits::{Kind, Traits};
use crate::{Inputs, Op, OpContext, OpResult, ShapeContext};

#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub product: BatchMatMul,
    pub alpha: f32,
    pub beta: f32,
}

impl Gemm {
    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Batched> {
        let weights = inputs.input(1)?.shape();
        if weights.len() != 2 {
            return Err(bad_shape(1, weights, "2 dimensions"));
        }
        let plan = self.product.plan(inputs)?;
        if inputs.has_input(2) {
            inputs.input_of(2, DType::F32)?;
            broadcast_dims(inputs, 2, &plan.shape)?;
        }
        Ok(plan)
    }
}

impl Op for Gemm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if wide::PATH.is_taken(cx) && cx.input(1)?.shape().len() == 2 {
            return wide::run(cx, &self.product, [self.alpha, self.beta]);
        }
        let plan = self.plan(cx)?;
        produce(cx, 0, &plan.shape, |cx, team, out| {
            plan.multiply_inputs(cx, team, out)?;
            if self.alpha != 1.0 {
                out.iter_mut().for_each(|value| *value *= self.alpha);
            }
            if cx.has_input(2) && self.beta != 0.0 {
                let tail = &plan.shape[plan.shape.len() - cx.input(2)?.shape().len()..];
                let addend = broadcast_to(cx, 2, tail)?;
                for part in out.chunks_mut(addend.len()) {
                    part.iter_mut().zip(&*addend).for_each(|(value, addend)| *value += self.beta * addend);
                }
            }
            Ok(())
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        infer_sums(cx, 0, &plan.shape, plan.sizes.depth);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let [transposes_input, transposes_weights] = self.product.transposes;
        let is_plain = self.alpha == 1.0 && self.beta == 1.0 && !transposes_input;
        Traits::of(if is_plain { Kind::Gemm { transposes_weights } } else { Kind::Other }).plain_path(wide::PATH)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats_or(&wide::PATH)?;
        cx.axes_of_rank(1, 2)?;
        let mut axes = self.product.deduce_axes(cx, 1)?;
        if cx.has_input(2) {
            cx.line_up(&mut axes, 2);
        }
        cx.set_axes(0, axes)
    }
}
