//! GELU and SiLU: a curve of `x` that is shifted, scaled and multiplied by `x`, in any order.

use super::{Draft, Found, Kind, Shortcut, Site, Survey};
use crate::ir::VersionId;

/// The most members that prepare the curve's input.
const MOST_BEFORE: usize = 6;

pub(super) fn find(survey: &Survey<'_>, curve: Site<'_>) -> Option<Found> {
    let (mut lacks_shift, mut lacks_scale) = match curve.kind {
        Kind::Erf | Kind::Tanh => (true, true),
        Kind::Sigmoid => (false, false),
        _ => return None,
    };
    let (mut draft, mut x) = (Draft::default(), None);
    let mut tip = draft.take(curve);
    while let Some(next) = survey.next(tip)
        && let Some(other) = next.beside(tip.output)
    {
        match (next.kind, survey.is_constant(other)) {
            (Kind::Add, true) if lacks_shift => lacks_shift = false,
            (Kind::Mul | Kind::Div, true) if lacks_scale => lacks_scale = false,
            (Kind::Mul, false) if x.is_none() && !lacks_shift => {
                let scaling = survey.private_source(other).filter(|site| matches!(site.kind, Kind::Mul | Kind::Div));
                x = Some(other);
                if let Some((scaling, (unscaled, _))) =
                    scaling.and_then(|site| Some((site, survey.with_constant(site)?)))
                {
                    draft.take(scaling);
                    (x, lacks_scale) = (Some(unscaled), false);
                }
            }
            _ => break,
        }
        tip = draft.take(next);
    }
    // An element-wise chain does as well for SiLU, unless a product can take it in.
    draft.input(x.filter(|&x| *curve.kind != Kind::Sigmoid || follows_product(survey, x, 2))?);
    take_polynomial(survey, &mut draft, curve.inputs[0], &mut MOST_BEFORE.clone())?;
    Some((draft, Shortcut::Gate))
}

/// Whether a version comes from a product, by way of no more than this many sums.
fn follows_product(survey: &Survey<'_>, version: VersionId, sums: usize) -> bool {
    survey.source(version).is_some_and(|site| match site.kind {
        Kind::Add => sums > 0 && site.inputs.iter().any(|&input| follows_product(survey, input, sums - 1)),
        kind => matches!(kind, Kind::MatMul | Kind::Gemm { .. }),
    })
}

/// Takes the nodes that make `version` from the draft's first input and constants.
fn take_polynomial(survey: &Survey<'_>, draft: &mut Draft, version: VersionId, budget: &mut usize) -> Option<()> {
    if version == draft.inputs[0] || survey.is_constant(version) {
        return Some(());
    }
    *budget = budget.checked_sub(1)?;
    let site =
        survey.source(version).filter(|site| matches!(site.kind, Kind::Add | Kind::Mul | Kind::Div | Kind::Pow))?;
    draft.take(site).inputs.iter().try_for_each(|&input| take_polynomial(survey, draft, input, budget))
}
