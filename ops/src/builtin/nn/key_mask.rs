//! `KeyMask`, which turns each form of mask that ONNX Runtime's `Attention` takes into a bias for the scores.

use ringmail_devices::{DType, Shape};

use crate::checks::{bad_shape, sized};
use crate::cpu::elementwise::wide::{Class, as_type};
use crate::cpu::elementwise::{for_each_row, produce};
use crate::facts::{Axis, Deduced, Doubt, FactContext};
use crate::{ArgKind, Op, OpContext, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let summary =
        "Gives 0 for the keys that a mask shows and `hidden` for the others. Input 1 counts batches and keys.";
    let schema = Schema::new(2..=2, 1..=1).summary(summary).pure().arg("hidden", ArgKind::Float);
    registry.add("KeyMask", schema, |spec| Ok(KeyMask { hidden: spec.args.float("hidden")?.unwrap_or(-10_000.0) }));
}

/// The mask has a flag for each key of each batch, or of each of its queries. Or it lists where each batch's keys end, and then
/// perhaps where they start. The bias is `[batches, 1, queries or 1, keys]`.
struct KeyMask {
    hidden: f32,
}

impl Op for KeyMask {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let [batches, keys] = cx.counts(1)?[..] else { return Err(bad_shape(1, cx.input(1)?.shape(), "[2]")) };
        let shape = Shape::from_slice(Class::NumberOrBool.input(cx, 0)?.shape());
        let [all, queries] = match shape[..] {
            [len]
                if [batches, batches.saturating_mul(2), batches.saturating_mul(3).saturating_add(2)].contains(&len) =>
            {
                [batches, 1]
            }
            [own, len] if len == keys || len == 1 => [own, 1],
            [own, queries, len] if len == keys => [own, queries],
            _ => return Err(bad_shape(0, &shape, format_args!("a mask for {batches} batches of {keys} keys"))),
        };
        produce(cx, 0, &sized(Shape::from_slice(&[all, 1, queries, keys]))?, |cx, output| {
            let mask = as_type(cx, cx.input(0)?, DType::I64)?;
            let mask = mask.as_slice::<i64>()?;
            for_each_row(cx, output, keys, |row, biases: &mut [f32]| {
                for (key, bias) in biases.iter_mut().enumerate() {
                    let is_seen = match shape[..] {
                        [len] => (if len == 2 * batches { mask[batches + row] } else { 0 }..mask[row])
                            .contains(&(key as i64)),
                        [.., 1] => mask[row] > 0,
                        _ => mask[row * keys + key] > 0,
                    };
                    *bias = if is_seen { 0.0 } else { self.hidden };
                }
            })
        })
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, Some(DType::F32));
        let [batches, keys] = cx.sizes(1)?[..] else { return Err(Doubt::Unknown) };
        let [all, queries] = match cx.all_axes(0)?[..] {
            [own] if own.len == batches => [own, Axis::UNIT],
            [_] => [Axis::mixed(batches), Axis::UNIT],
            [own, _] => [own, Axis::UNIT],
            [own, queries, _] => [own, Axis::mixed(queries.len)],
            _ => return Err(cx.misfit(0, "1 to 3 dimensions")),
        };
        cx.set_axes(0, [all, Axis::UNIT, queries, Axis::mixed(keys)])
    }
}
