//! Products of one input with constant weights that are quantised in blocks, each with the bias and residual after it.

use ringmail_devices::{DType, Tensor, TensorInternals, Value};
use smallvec::SmallVec;

use super::linear::check_sums;
use super::packing::set_packed;
use crate::builtin::nn::block_weights::{BlockProduct, Blocks, pack};
use crate::builtin::nn::charge_sums;
use crate::cpu::blocks::panels::BlockPanels;
use crate::cpu::blocks::product::{Layer, multiply};
use crate::cpu::dense::team::Team;
use crate::shared_out::SharedOut;
use crate::traits::{ByRows, Traits};
use crate::{Op, OpContext, OpResult};

/// Packs levels, with their scales and optional zero points.
#[derive(Debug)]
pub struct PackBlocks(pub Blocks);

impl Op for PackBlocks {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        set_packed(cx, |cx| pack(cx, self.0, 0).map(BlockPanels::narrowed))
    }

    fn traits(&self) -> Traits<'_> {
        Traits { packing: Some(self), ..Traits::default() }
    }

    fn stand_in(&self, levels: &Value, packed: &Value) -> Option<Value> {
        let panels = packed.get::<BlockPanels>()?.clone();
        Tensor::deferred(DType::U8, levels.as_tensor()?.shape(), panels).ok().map(Value::from)
    }
}

/// It has an output for each product, and they run as one job. They differ in nothing but their weights and widths.
///
/// After input 0, each product has three: what [`PackBlocks`] has made, and an optional bias and residual.
pub struct BlockLinear(pub Vec<BlockProduct>);

impl Op for BlockLinear {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let mut results = SmallVec::<[Tensor; 3]>::new();
        for (number, product) in self.0.iter().enumerate() {
            let shape = product.shape(cx)?;
            check_sums(cx, 2 + 3 * number, &shape)?;
            results.push(cx.alloc_output(number, DType::F32, &shape)?);
        }
        let floats = |index| cx.has_input(index).then(|| cx.slice(index)).transpose();
        let mut layers = SmallVec::<[_; 3]>::new();
        for (first, result) in (1..).step_by(3).zip(&mut results) {
            let (weights, bias, residual) = (cx.get::<BlockPanels>(first)?, floats(first + 1)?, floats(first + 2)?);
            charge_sums(cx, result.len(), weights.blocks.depth);
            layers.push(Layer { weights, bias, residual, out: SharedOut::new(result.as_mut_slice()?) });
        }
        if !cx.input(0)?.is_empty() {
            multiply(Team::of(cx), cx.slice(0)?, self.0[0].rounds, &layers)?;
        }
        drop(layers);
        results.into_iter().enumerate().for_each(|(index, result)| cx.set_output(index, result));
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().by_rows(ByRows::Products { bias: 2, step: 3, count: self.0.len() })
    }
}
