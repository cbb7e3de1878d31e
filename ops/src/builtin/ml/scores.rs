//! From a model's raw scores to its outputs.

use ringmail_devices::{DType, Tensor};

use crate::checks::choice_arg;
use crate::checks::tables::pick;
use crate::facts::{Axis, Deduced, FactContext};
use crate::{Args, OpContext, OpResult};

/// What `post_transform` names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which a score of zero stands for a class that has none.
    SoftmaxZero,
    Probit,
}

pub(super) fn logistic(score: f64) -> f64 {
    1.0 / (1.0 + (-score).exp())
}

/// The inverse of the normal distribution, by Winitzki's approximation of the inverse error function.
fn probit(chance: f64) -> f64 {
    const A: f64 = 0.147;
    let x = 2.0 * chance - 1.0;
    let log = ((1.0 - x) * (1.0 + x)).ln();
    let shift = 2.0 / (std::f64::consts::PI * A) + log / 2.0;
    (2.0 * ((shift * shift - log / A).sqrt() - shift)).sqrt().copysign(x)
}

/// How the one score of a model of two classes becomes two.
#[derive(Clone, Copy)]
pub(super) enum Single {
    /// It is the chance of the second class.
    Chance,
    /// It is above zero for the second class.
    Margin,
}

impl Transform {
    /// In the order of their numbers.
    pub const ALL: [(&str, Transform); 5] = [
        ("NONE", Transform::None),
        ("SOFTMAX", Transform::Softmax),
        ("LOGISTIC", Transform::Logistic),
        ("SOFTMAX_ZERO", Transform::SoftmaxZero),
        ("PROBIT", Transform::Probit),
    ];

    pub fn from_args(args: &Args) -> OpResult<Transform> {
        choice_arg(args, "post_transform", &Transform::ALL)
    }

    /// Only the probit applies to a row of one score.
    pub fn apply(self, scores: &mut [f64]) {
        match self {
            Transform::Probit => scores.iter_mut().for_each(|score| *score = probit(*score)),
            _ if scores.len() == 1 => {}
            Transform::None => {}
            Transform::Logistic => scores.iter_mut().for_each(|score| *score = logistic(*score)),
            Transform::Softmax | Transform::SoftmaxZero => {
                let most = scores.iter().copied().fold(f64::MIN, f64::max);
                let is_absent = |score: f64| self == Transform::SoftmaxZero && score.abs() <= 1e-7;
                scores.iter_mut().for_each(|it| *it = if is_absent(*it) { 0.0 } else { (*it - most).exp() });
                let total: f64 = scores.iter().sum();
                scores.iter_mut().for_each(|score| *score /= total);
            }
        }
    }

    /// The scores of both classes.
    pub fn of_single(self, score: f64, single: Single) -> [f64; 2] {
        match (self, single) {
            (Transform::Probit, _) => [-probit(score), probit(score)],
            (Transform::Logistic, _) => [logistic(-score), logistic(score)],
            (_, Single::Chance) => [1.0 - score, score],
            (_, Single::Margin) => [-score, score],
        }
    }
}

/// The position of the first of the highest scores.
pub(super) fn first_highest(scores: impl IntoIterator<Item = (usize, f64)>) -> usize {
    scores.into_iter().reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |best| best.0)
}

/// What a model has found for its rows: for each, the scores and then the position of its class.
pub(super) struct Findings {
    table: Tensor,
    pub width: usize,
}

impl Findings {
    pub fn new(cx: &OpContext<'_>, rows: usize, width: usize) -> OpResult<Findings> {
        Ok(Findings { table: cx.alloc(DType::F64, &[rows, width + 1])?, width })
    }

    /// Calls `work` with the number of a block's first row and with its rows, on several threads.
    pub fn fill_blocks(
        &mut self,
        cx: &OpContext<'_>,
        block_rows: usize,
        work: &(dyn Fn(usize, &mut [f64]) -> OpResult + Sync),
    ) -> OpResult {
        let stride = self.width + 1;
        cx.share_chunks(self.table.as_mut_slice()?, block_rows.saturating_mul(stride), |start, block| {
            work(start / stride, block)
        })
    }

    /// Sets a regressor's output to the scores, or those of a classifier with these `labels` to the classes and the scores.
    pub fn give(self, cx: &mut OpContext<'_>, labels: Option<&Tensor>, dtype: DType) -> OpResult {
        let (rows, width, table) = (self.table.shape()[0], self.width, self.table.as_slice::<f64>()?);
        let index = usize::from(labels.is_some());
        let mut scores = cx.alloc_output(index, dtype, &[rows, width])?;
        let found = table.chunks_exact(width + 1).flat_map(|row| &row[..width]);
        match dtype {
            DType::F64 => scores.as_mut_slice()?.iter_mut().zip(found).for_each(|(y, x)| *y = *x),
            _ => scores.as_mut_slice()?.iter_mut().zip(found).for_each(|(y, x)| *y = *x as f32),
        }
        if let Some(labels) = labels {
            let classes = pick(cx, labels, &[rows], &|row| Some(table[row * (width + 1) + width] as usize))?;
            cx.set_output(0, classes);
        }
        cx.set_output(index, scores);
        Ok(())
    }
}

/// The facts about what [`Findings::give`] sets.
pub(super) fn deduce_findings(
    cx: &FactContext<'_>,
    rows: Deduced<Axis>,
    width: usize,
    labels: Option<&Tensor>,
    dtype: Option<DType>,
) -> Deduced {
    let index = usize::from(labels.is_some());
    cx.set_type(0, labels.map(Tensor::dtype));
    cx.set_type(index, dtype);
    let rows = rows?;
    cx.set_axes(0, [rows])?;
    cx.set_axes(index, [rows, Axis::mixed(width)])
}
