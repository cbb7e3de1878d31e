//! The kernels of attention, norms, rotary embedding, gates and element-wise programs, fused or plain.

use std::sync::Arc;

use ringmail_ops::builtin::fused::elementwise::Elementwise;
use ringmail_ops::builtin::fused::norm::Norm;
use ringmail_ops::builtin::nn::cache::{AppendToCache, ENDS, PAST};
use ringmail_ops::builtin::planned::FromPages;
use ringmail_ops::builtin::{Gated, Gelu, fused, nn};
use ringmail_ops::lowering::{Lowered, Lowering};
use ringmail_ops::{GpuKernels, Op};

use crate::kernels::program::Program;
use crate::kernels::{attention, cache, pages, rotary, rows, unary};

/// The output of `Attention` that gets the scores.
const SCORES: usize = 3;

pub(super) fn register(kernels: &mut GpuKernels) {
    kernels.add_fusion(|op: &fused::attention::Attention, cx| {
        let fits = op.factors.len() + op.steps.len() < attention::MOST_STEPS;
        fits.then(|| Lowered { host_inputs: op.host_inputs().collect(), ..with_same_inputs(op.clone(), cx) })
    });
    kernels.add(&[attention::SOURCE], |op: &fused::attention::Attention, cx| {
        attention::attend(cx, &op.plan_in_place(cx)?, None)
    });
    kernels.add(&[attention::SOURCE], |op: &nn::attention::Attention, cx| {
        let outputs = cx.output_count();
        attention::attend(cx, &op.plan_in_place(cx, outputs)?, (outputs > SCORES).then_some((SCORES, op.stage)))
    });
    kernels.add(&[cache::SOURCE], |op: &AppendToCache, cx| match pages::has_paged_output(cx) {
        true => pages::append(cx, op.plan(cx)?, [0, PAST], Some(ENDS)),
        false => cache::append(cx, op.plan(cx)?),
    });
    kernels.add(&[pages::SOURCE], |_: &FromPages, cx| pages::read(cx));

    kernels.add_fusion(|op: &Norm, cx| Some(with_same_inputs(*op, cx)));
    kernels.add(&[rows::SOURCE], |op: &Norm, cx| {
        rows::normalise_by_rows(cx, op.row_len(cx)?, [Some(1), Some(2), Some(3)], op.centres, op.epsilon)
    });

    kernels.add_fusion(|op: &fused::rotary::Rotary, cx| Some(with_same_inputs(op.clone(), cx)));
    kernels.add(&[rotary::SOURCE], |op: &fused::rotary::Rotary, cx| rotary::turn(cx, op.plan(cx)?.1));
    kernels.add(&[rotary::SOURCE], |op: &nn::rotary::Rotary, cx| rotary::turn(cx, op.turning(cx)?));

    kernels.add_fusion(|op: &Gelu, cx| Some(with_same_inputs(Gelu(op.0), cx)));
    kernels.add_fusion(|op: &Gated, cx| Some(with_same_inputs(*op, cx)));
    kernels.add(&[unary::SOURCE], |op: &Gated, cx| unary::gate_and_multiply(cx, *op));

    kernels.add_fusion(|op: &Elementwise, cx| {
        let is_given = Vec::from_iter((0..cx.input_count()).map(|index| cx.input(index).is_some()));
        Program::new(op, &is_given).map(|program| with_same_inputs(program, cx))
    });
    kernels.add_generated(|op: &Program| vec![op.source.clone().into()], Program::launch);
    kernels.allow_layouts::<Program>();
}

/// `op` on the fused op's own inputs, all of them on the GPU.
fn with_same_inputs(op: impl Op, cx: &dyn Lowering) -> Lowered {
    let inputs = (0..cx.input_count()).map(|index| cx.input(index)).collect();
    Lowered { op: Arc::new(op), inputs, host_inputs: Vec::new() }
}
