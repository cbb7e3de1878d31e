//! `AppendToCache`, which puts new keys or values behind those that each batch already has.

use ringmail_devices::{DType, Fresh, Paged, Shape};

use super::attention::Heads;
use super::produce;
use crate::checks::{bad_shape, sized};
use crate::facts::{Axes, Axis, Deduced, Doubt, FactContext};
use crate::traits::{Paging, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

/// The optional input that has the cache so far.
pub const PAST: usize = 3;
/// The input that says how many positions each batch has, with the new ones.
pub const ENDS: usize = 1;
const LEAST_LEN: usize = 2;

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(3..=4, 1..=1).summary("Writes new keys or values behind each batch's earlier ones.");
    let schema = schema.pure().host_input(LEAST_LEN).required_arg("num_heads", ArgKind::Int);
    registry.add("AppendToCache", schema, |spec| {
        Ok(AppendToCache { heads: crate::checks::count_arg(spec.args, "num_heads", 1)? })
    });
}

/// The inputs are the new positions, where they end in each batch, the least length of the result, and the cache so far.
/// The result is by batch, head, position and feature. It is no shorter than the cache, and has zeros after each batch's end.
pub struct AppendToCache {
    heads: Option<usize>,
}

/// The sizes of one use.
#[derive(Clone, Copy)]
pub struct Appending {
    /// The shape of the result.
    pub dims: [usize; 4],
    /// How many positions the cache had room for.
    pub past: usize,
    /// How many are new.
    pub fresh: usize,
    /// Their strides by batch, head and position.
    pub strides: [usize; 3],
}

impl Appending {
    /// The last place at which the new positions can end. They leave no gap, and they fit.
    pub fn last_end(&self) -> usize {
        self.dims[2].min(self.past + self.fresh)
    }
}

impl AppendToCache {
    /// It reads the elements of the least length alone.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<Appending> {
        let Heads { dims: [batch, heads, fresh, len], strides: [strides @ .., _] } =
            Heads::of(inputs, 0, self.heads, "num_heads")?;
        inputs.input_sized(ENDS, DType::I64, batch)?;
        let mut past = 0;
        if inputs.has_input(PAST) {
            past = inputs.input(PAST)?.shape().get(2).copied().unwrap_or(0);
            inputs.input_shaped(PAST, DType::F32, &[batch, heads, past, len])?;
        }
        let [least] = inputs.few_integers(LEAST_LEN)?[..] else {
            return Err(bad_shape(LEAST_LEN, inputs.input(LEAST_LEN)?.shape(), "1 element"));
        };
        let Some(least) = usize::try_from(least).ok().filter(|&least| least.max(past) >= fresh) else {
            return Err(OpError::input(LEAST_LEN, format!("holds {least}, expected at least {fresh}")));
        };
        let dims = [batch, heads, least.max(past), len];
        sized(Shape::from_slice(&dims)).map(|_| Appending { dims, past, fresh, strides })
    }
}

impl Op for AppendToCache {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let plan @ Appending { dims: dims @ [_, heads, room, len], past, fresh, strides } = self.plan(cx)?;
        let allowed = fresh as i64..plan.last_end() as i64 + 1;
        if let Some(end) = cx.slice::<i64>(ENDS)?.iter().find(|end| !allowed.contains(end)) {
            return Err(OpError::input(
                ENDS,
                format!("holds {end}, expected at least {fresh} and below {}", allowed.end),
            ));
        }
        if let Some(paged) = cx.input(PAST).ok().and_then(Paged::of) {
            let (new, ends) = (Fresh { floats: cx.slice(0)?, strides, count: fresh }, cx.slice::<i64>(ENDS)?);
            if let Some(all) = paged.append(new, |batch| ends[batch] as usize - fresh, room)? {
                cx.set_output(0, all);
                return Ok(());
            }
        }
        produce(cx, 0, &Shape::from_slice(&dims), |cx, team, out| {
            let (new, ends) = (cx.slice::<f32>(0)?, cx.slice::<i64>(ENDS)?);
            let old = if past == 0 { &[][..] } else { cx.slice::<f32>(PAST)? };
            team.share_rows(out, room * len, room * len / 2, &|first, out: &mut [f32]| {
                for (number, head) in (first..).zip(out.chunks_mut(room * len)) {
                    let (kept, rest) = head.split_at_mut((ends[number / heads] as usize - fresh) * len);
                    let (added, unused) = rest.split_at_mut(fresh * len);
                    kept.copy_from_slice(&old[number * past * len..][..kept.len()]);
                    let start = number / heads * strides[0] + number % heads * strides[1];
                    for (position, added) in added.chunks_mut(len).enumerate() {
                        added.copy_from_slice(&new[start + position * strides[2]..][..len]);
                    }
                    unused.fill(0.0);
                }
            })
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let plan = self.plan(cx)?;
        cx.set_output(0, DType::F32, plan.dims);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits { paging: Paging::appends_to(PAST), ..Traits::default() }
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.floats(0..1)?;
        cx.only_shapes(LEAST_LEN);
        let (new, ends) = (cx.all_axes(0)?, cx.all_axes(ENDS)?);
        let (&[batch, _, _, ..], &[own]) = (&new[..], &ends[..]) else { return Err(Doubt::Unknown) };
        let mut axes =
            Axes::from([cx.same(batch, own).ok_or(Doubt::Unknown)?, cx.computed(), cx.computed(), cx.computed()]);
        if cx.has_input(PAST) {
            let [batch, heads, _, len] = cx.all_axes(PAST)?[..] else { return Err(Doubt::Unknown) };
            axes[0] = cx.same(axes[0], batch).ok_or(Doubt::Unknown)?;
            (axes[1], axes[3]) = (Axis::mixed(heads.len), Axis::mixed(len.len));
        }
        cx.set_axes(0, axes)
    }
}
