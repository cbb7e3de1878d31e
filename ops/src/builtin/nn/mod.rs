//! The layers that take a net's time: products, convolution, pooling, normalisation and activations.
//!
//! Each op here is correct by itself. [`fused`](super::fused) has the ops that rewrites put in their place.

pub mod activation;
mod argmax_pool;
pub mod attention;
pub mod attention_plan;
pub mod block_weights;
pub mod cache;
pub(super) mod conv;
mod deform_conv;
mod doubles;
pub(super) mod gated;
pub mod integer_conv;
pub mod integer_product;
mod key_mask;
pub mod norm;
pub mod pool;
pub mod product;
pub(super) mod quantised;
pub mod rotary;
pub mod rows;
#[cfg(test)]
mod tests;
pub mod variant;

use ringmail_devices::{DType, Shape};

use crate::cpu::dense::team::Team;
use crate::{OpContext, OpResult, Registry, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    activation::register(registry);
    argmax_pool::register(registry);
    attention::register(registry);
    block_weights::register(registry);
    cache::register(registry);
    conv::register(registry);
    deform_conv::register(registry);
    gated::register(registry);
    integer_conv::register(registry);
    integer_product::register(registry);
    key_mask::register(registry);
    norm::register(registry);
    pool::register(registry);
    product::register(registry);
    rotary::register(registry);
    rows::register(registry);
}

/// Sets an output to floats of this shape, which `fill` writes.
pub(super) fn produce(
    cx: &mut OpContext<'_>,
    index: usize,
    shape: &Shape,
    fill: impl FnOnce(&OpContext<'_>, Team<'_>, &mut [f32]) -> OpResult,
) -> OpResult {
    let mut output = cx.alloc_output(index, DType::F32, shape)?;
    if !output.is_empty() {
        fill(cx, Team::of(cx), output.as_mut_slice()?)?;
    }
    cx.set_output(index, output);
    Ok(())
}

/// A multiplication and an addition for each of `depth` steps of each of `sums`.
pub(super) fn flops_of_sums(sums: usize, depth: usize) -> u64 {
    (sums as u64).saturating_mul(depth as u64).saturating_mul(2)
}

pub(super) fn charge_sums(cx: &OpContext<'_>, sums: usize, depth: usize) {
    cx.charge_flops(flops_of_sums(sums, depth));
}

/// The shape rule of a float output whose elements are each a sum of `depth` products.
fn infer_sums(cx: &mut ShapeContext<'_>, index: usize, shape: &[usize], depth: usize) {
    cx.charge_flops(flops_of_sums(shape.iter().fold(1, |count, &size| size.saturating_mul(count)), depth));
    cx.set_output(index, DType::F32, shape);
}
