//! `LooseConcat`, which stands for a `Concat` that may be given an empty part of any shape.
//!
//! It is an op of its own because the planner takes the parts of a `Concat` to agree in their other dimensions.

use ringmail_devices::{Value, fallible};

use super::concat::Concat;
use crate::facts::{Axes, Deduced, Dim, Doubt, FactContext};
use crate::traits::{Growth, Traits};
use crate::{ArgKind, ContextInternals, Op, OpContext, OpResult, Registry, Schema, exec};

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(1.., 1..=1).summary("Joins tensors along an axis, leaving out empty ones of any shape.");
    registry.add("LooseConcat", schema.pure().arg("axis", ArgKind::Int), |spec| {
        Ok(LooseConcat(Concat { axis: spec.args.int("axis")?.unwrap_or(0), add_axis: false }))
    });
}

struct LooseConcat(Concat);

impl Op for LooseConcat {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let Err(misfit) = self.0.plan(cx) else { return self.0.run(cx) };
        let mut parts = Vec::<Value>::new();
        for index in 0..cx.input_count() {
            let part = cx.input_of(index, cx.input(0)?.dtype())?;
            fallible::extend(&mut parts, (!part.is_empty()).then(|| part.clone().into()))?;
        }
        if parts.is_empty() || parts.len() == cx.input_count() {
            return Err(misfit);
        }
        let joined = exec::call(&self.0, 0, &parts, 1, cx.host());
        let joined =
            joined.map_err(|error| error.about_input(0, "and the other parts differ: without the empty ones,"));
        cx.set_output(0, joined?.remove(0));
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().growth(Growth::Combines)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.common_type(0..cx.input_count())?);
        let parts = (0..cx.input_count()).map(|index| cx.all_axes(index)).collect::<Deduced<Vec<_>>>()?;
        let is_empty = |part: &&Axes| part.lens().any(|len| len == Dim::ZERO);
        let mut model = parts.iter().find(|part| !is_empty(part)).unwrap_or(&parts[0]).clone();
        let axis = cx.find_axis(&mut model, self.0.axis).map_err(|_| Doubt::Unknown)?;
        let agrees =
            |part: &Axes, at: usize| part.len() == model.len() && (at == axis || part[at].len == model[at].len);
        if parts.iter().all(|part| (0..model.len()).all(|at| agrees(part, at))) {
            return self.0.deduce(cx);
        }
        // Any of the parts that may have elements can turn out to give the shape.
        let others = || parts.iter().filter(|part| !is_empty(part));
        if others().any(|part| part.len() != model.len()) {
            return Err(Doubt::Unknown);
        }
        let is_sure = |at: usize| at != axis && others().all(|part| agrees(part, at));
        let axes = (0..model.len()).map(|at| if is_sure(at) { model[at] } else { cx.computed() });
        let mut axes: Axes = axes.collect();
        axes.mix_from(0);
        cx.set_axes(0, axes)
    }
}
