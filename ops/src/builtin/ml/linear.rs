//! `LinearClassifier` and `LinearRegressor`.

use ringmail_devices::{DType, Tensor};

use super::scores::{Findings, Single, Transform, deduce_findings, first_highest};
use super::{deduce_rows_of, float_rows_of, schema};
use crate::checks::tables::{check_len, required_list_arg, vec_arg};
use crate::checks::{bad_arg, count_arg};
use crate::cpu::dense::matmul::{Matrix, multiply_each};
use crate::cpu::dense::team::Team;
use crate::facts::{Deduced, FactContext};
use crate::{Args, Op, OpContext, OpResult, Registry};

pub(super) fn register(registry: &mut Registry) {
    let names = "coefficients intercepts post_transform multi_class classlabels_ints classlabels_strings";
    registry.add(
        "LinearClassifier",
        schema(2, "Gives each row's class and scores by a linear model.", names),
        |spec| {
            let labels = required_list_arg(spec.args, &["classlabels_ints", "classlabels_strings"])?;
            let intercepts = vec_arg::<f32>(spec.args, &["intercepts"])?.len();
            Linear::new(spec.args, if intercepts == 1 && labels.len() == 2 { 1 } else { labels.len() }, Some(labels))
        },
    );
    let names = "coefficients intercepts post_transform targets";
    registry.add("LinearRegressor", schema(1, "Gives each row's targets by a linear model.", names), |spec| {
        Linear::new(spec.args, count_arg(spec.args, "targets", 1)?.unwrap_or(1), None)
    });
}

struct Linear {
    /// A row for each intercept.
    coefficients: Vec<f32>,
    intercepts: Vec<f32>,
    transform: Transform,
    labels: Option<Tensor>,
}

impl Linear {
    fn new(args: &Args, count: usize, labels: Option<Tensor>) -> OpResult<Linear> {
        let (coefficients, mut intercepts) = (vec_arg(args, &["coefficients"])?, vec_arg(args, &["intercepts"])?);
        if coefficients.is_empty() || coefficients.len() % count != 0 {
            let len = coefficients.len();
            return Err(bad_arg("coefficients", format_args!("a list of {len}"), format_args!("{count} equal rows")));
        }
        if intercepts.is_empty() {
            intercepts.resize(count, 0.0);
        }
        check_len("intercepts", intercepts.len(), count)?;
        Ok(Linear { coefficients, intercepts, transform: Transform::from_args(args)?, labels })
    }

    fn features(&self) -> usize {
        self.coefficients.len() / self.intercepts.len()
    }

    fn width(&self) -> usize {
        self.labels.as_ref().map_or(self.intercepts.len(), Tensor::len)
    }
}

impl Op for Linear {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (count, features, width) = (self.intercepts.len(), self.features(), self.width());
        let (input, rows) = float_rows_of(cx, features)?;
        let (mut sums, mut findings) = (cx.alloc(DType::F32, &[rows, count])?, Findings::new(cx, rows, width)?);
        if rows > 0 {
            let left = Matrix::new(input.as_slice()?, rows, features);
            let right = Matrix::new(&self.coefficients, count, features).transpose();
            multiply_each(Team::of(cx), 1, &|_| (left, right), sums.as_mut_slice()?)?;
        }
        let sums = sums.as_slice::<f32>()?;
        findings.fill_blocks(cx, 4096usize.div_ceil(width), &|first, block| {
            for (row, sums) in block.chunks_exact_mut(width + 1).zip(sums[first * count..].chunks_exact(count)) {
                let (scores, class) = row.split_at_mut(width);
                for ((score, sum), intercept) in scores.iter_mut().zip(sums).zip(&self.intercepts) {
                    *score = (sum + intercept).into();
                }
                if count < width {
                    class[0] = (scores[0] > 0.0).into();
                    scores.copy_from_slice(&self.transform.of_single(scores[0], Single::Chance));
                } else {
                    class[0] = first_highest(scores.iter().copied().enumerate()) as f64;
                    self.transform.apply(scores);
                }
            }
            Ok(())
        })?;
        findings.give(cx, self.labels.as_ref(), DType::F32)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_findings(cx, deduce_rows_of(cx, self.features()), self.width(), self.labels.as_ref(), Some(DType::F32))
    }
}
