//! `SVMClassifier` and `SVMRegressor`.

use std::ops::Range;

use ringmail_devices::{DType, Tensor, fallible};

use super::scores::{Findings, Single, Transform, deduce_findings, first_highest, logistic};
use super::{deduce_rows_of, float_rows_of, schema};
use crate::checks::tables::{check_len, required_list_arg, vec_arg};
use crate::checks::{bad_arg, choice_arg, count_arg, counts_arg};
use crate::cpu::plain::sum_pairs;
use crate::facts::{Deduced, FactContext};
use crate::stop::{Meter, stretch_len};
use crate::{Args, Op, OpContext, OpResult, Registry};

pub(super) fn register(registry: &mut Registry) {
    let names = "kernel_type kernel_params support_vectors coefficients rho post_transform vectors_per_class prob_a \
        prob_b classlabels_ints classlabels_strings";
    let summary = "Gives each row's class and scores by support vectors.";
    registry.add("SVMClassifier", schema(2, summary, names), |spec| Svm::classifier(spec.args));
    let names = "kernel_type kernel_params support_vectors coefficients rho post_transform n_supports one_class";
    let summary = "Gives each row's value by support vectors.";
    registry.add("SVMRegressor", schema(1, summary, names), |spec| Svm::regressor(spec.args));
}

#[derive(Clone, Copy)]
enum Kernel {
    Linear,
    Polynomial,
    Radial,
    Sigmoid,
}

/// What is made of a row's likeness to each vector.
enum Model {
    /// A weighted sum, or just its sign.
    Value { is_sign: bool },
    /// Each class has one vector, whose likeness is its score.
    OneEach,
    /// Each pair of classes has a vote, by the vectors of the two. The slopes and offsets turn its margin into a chance.
    Pairs { classes: Vec<Range<usize>>, slopes: Vec<f64>, offsets: Vec<f64> },
}

struct Svm {
    kernel: Kernel,
    /// Gamma, the constant term and the degree.
    parameters: [f32; 3],
    vectors: Vec<f32>,
    count: usize,
    coefficients: Vec<f64>,
    rho: Vec<f64>,
    transform: Transform,
    model: Model,
    labels: Option<Tensor>,
}

impl Svm {
    /// Without support vectors the model is linear, and its coefficients are `linear_count` vectors.
    fn new(args: &Args, supports: usize, linear_count: usize, model: Model, labels: Option<Tensor>) -> OpResult<Svm> {
        use Kernel::{Linear, Polynomial, Radial, Sigmoid};
        let kernels = [("LINEAR", Linear), ("POLY", Polynomial), ("RBF", Radial), ("SIGMOID", Sigmoid)];
        let (name, count, kernel, coefficients) = match supports {
            0 => ("coefficients", linear_count, Linear, vec![1.0]),
            _ => {
                let kernel = choice_arg(args, "kernel_type", &kernels)?;
                ("support_vectors", supports, kernel, vec_arg(args, &["coefficients"])?)
            }
        };
        let (vectors, given) = (vec_arg::<f32>(args, &[name])?, vec_arg::<f32>(args, &["kernel_params"])?);
        if vectors.is_empty() || vectors.len() % count != 0 {
            return Err(bad_arg(name, format_args!("a list of {}", vectors.len()), format_args!("{count} equal rows")));
        }
        let parameters = [0, 1, 2].map(|at| given.get(at).copied().unwrap_or(0.0));
        let (rho, transform) = (vec_arg(args, &["rho"])?, Transform::from_args(args)?);
        if rho.is_empty() {
            return Err(bad_arg("rho", "empty", "a number"));
        }
        Ok(Svm { kernel, parameters, vectors, count, coefficients, rho, transform, model, labels })
    }

    fn regressor(args: &Args) -> OpResult<Svm> {
        let model = Model::Value { is_sign: args.flag("one_class")? == Some(true) };
        let svm = Svm::new(args, count_arg(args, "n_supports", 0)?.unwrap_or(0), 1, model, None)?;
        check_len("coefficients", svm.coefficients.len(), svm.count).map(|()| svm)
    }

    fn classifier(args: &Args) -> OpResult<Svm> {
        let labels = required_list_arg(args, &["classlabels_ints", "classlabels_strings"])?;
        let (count, mut supports) = (labels.len(), 0usize);
        let next = |&len: &usize| {
            let start = supports;
            supports = supports.saturating_add(len);
            start..supports
        };
        let classes: Vec<_> = counts_arg(args, "vectors_per_class")?.unwrap_or_default().iter().map(next).collect();
        if supports == 0 {
            return Svm::new(args, 0, count, Model::OneEach, Some(labels));
        }
        let (slopes, offsets) = (vec_arg(args, &["prob_a"])?, vec_arg(args, &["prob_b"])?);
        let pairs = count * (count - 1) / 2;
        check_len("vectors_per_class", classes.len(), count.max(2))?;
        check_len("prob_a", slopes.len(), if slopes.is_empty() { 0 } else { pairs })?;
        check_len("prob_b", offsets.len(), slopes.len())?;
        let svm = Svm::new(args, supports, 0, Model::Pairs { classes, slopes, offsets }, Some(labels))?;
        check_len("coefficients", svm.coefficients.len(), (count - 1) * supports)?;
        check_len("rho", svm.rho.len(), pairs).map(|()| svm)
    }

    fn features(&self) -> usize {
        self.vectors.len() / self.count
    }

    fn width(&self) -> usize {
        match &self.model {
            Model::Value { .. } => 1,
            Model::OneEach => self.count,
            Model::Pairs { slopes, .. } if slopes.is_empty() => self.rho.len().max(2),
            Model::Pairs { classes, .. } => classes.len(),
        }
    }

    fn likeness(&self, row: &[f32], vector: &[f32]) -> f32 {
        let ([gamma, constant, degree], dot) = (self.parameters, || sum_pairs(row, vector, |sum, a, b| sum + a * b));
        match self.kernel {
            Kernel::Linear => dot(),
            Kernel::Polynomial => (gamma * dot() + constant).powf(degree),
            Kernel::Radial => (-gamma * sum_pairs(row, vector, |sum, a, b| sum + (a - b) * (a - b))).exp(),
            Kernel::Sigmoid => (gamma * dot() + constant).tanh(),
        }
    }

    /// Fills in a row's scores, and gives the position of its class.
    fn score(&self, likenesses: &[f64], scores: &mut [f64], meter: &mut Meter<'_>) -> OpResult<usize> {
        let weighted = |row: usize, vectors: Range<usize>| {
            sum_pairs(&self.coefficients[row * self.count..][vectors.clone()], &likenesses[vectors], |y, a, b| {
                y + a * b
            })
        };
        let (classes, slopes, offsets) = match &self.model {
            Model::Value { is_sign } => {
                let value = weighted(0, 0..self.count) + self.rho[0];
                scores[0] = if *is_sign { [-1.0, 1.0][usize::from(value > 0.0)] } else { value };
                return Ok(0);
            }
            Model::OneEach => {
                scores.iter_mut().zip(likenesses).for_each(|(score, likeness)| *score = likeness + self.rho[0]);
                let class = first_highest(scores.iter().copied().enumerate());
                self.transform.apply(scores);
                return Ok(class);
            }
            Model::Pairs { classes, slopes, offsets } => (classes, slopes, offsets),
        };
        let count = classes.len();
        let mut votes = fallible::filled(0.0, count)?;
        let mut chances = fallible::filled(0.0, if slopes.is_empty() { 0 } else { count * count })?;
        for (pair, (i, j)) in (0..count).flat_map(|i| (i + 1..count).map(move |j| (i, j))).enumerate() {
            meter.spend(50 + classes[i].len() + classes[j].len())?;
            let margin = weighted(j - 1, classes[i].clone()) + weighted(i, classes[j].clone()) + self.rho[pair];
            votes[if margin > 0.0 { i } else { j }] += 1.0;
            if slopes.is_empty() {
                scores[pair] = margin;
            } else {
                let chance = logistic(-(margin * slopes[pair] + offsets[pair])).clamp(1e-7, 1.0 - 1e-7);
                (chances[i * count + j], chances[j * count + i]) = (chance, 1.0 - chance);
            }
        }
        if !slopes.is_empty() {
            couple(&chances, scores, meter)?;
        }
        if slopes.is_empty() && count == 2 {
            let single = if self.transform == Transform::None { Single::Margin } else { Single::Chance };
            scores.copy_from_slice(&self.transform.of_single(scores[0], single));
        } else {
            self.transform.apply(scores);
        }
        Ok(first_highest(votes.into_iter().enumerate()))
    }
}

/// Finds the chances of the classes that best fit the chance of each to beat each other, by the second method of Wu, Lin and
/// Weng. It stops as early as LIBSVM does, because that shows in the answer.
fn couple(beats: &[f64], chances: &mut [f64], meter: &mut Meter<'_>) -> OpResult {
    let count = chances.len();
    let loses = |class: usize, other: usize| beats[other * count + class];
    let own = fallible::collect((0..count).map(|i| (0..count).map(|j| loses(i, j).powi(2)).sum::<f64>()))?;
    let form = |i: usize, j: usize| if i == j { own[i] } else { -loses(i, j) * loses(j, i) };
    let slope = |i: usize, chances: &[f64]| (0..count).map(|j| form(i, j) * chances[j]).sum::<f64>();
    chances.fill(1.0 / count as f64);
    for _ in 0..100 {
        meter.spend(20 * count * count)?;
        let mut value: f64 = (0..count).map(|i| chances[i] * slope(i, chances)).sum();
        if (0..count).all(|i| (slope(i, chances) - value).abs() < 0.005 / count as f64) {
            break;
        }
        for i in 0..count {
            let slope = slope(i, chances);
            let step = (value - slope) / own[i];
            chances[i] += step;
            chances.iter_mut().for_each(|chance| *chance /= 1.0 + step);
            value = (value + step * (step * own[i] + 2.0 * slope)) / (1.0 + step).powi(2);
        }
    }
    Ok(())
}

impl Op for Svm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (features, width, stop) = (self.features(), self.width(), cx.stop());
        let (input, rows) = float_rows_of(cx, features)?;
        let (input, mut findings) = (input.as_slice::<f32>()?, Findings::new(cx, rows, width)?);
        findings.fill_blocks(cx, stretch_len(8 * self.count * (features + 30)), &|first, block| {
            let (mut likenesses, mut meter) = (fallible::filled(0.0, self.count)?, stop.meter());
            for (found, row) in block.chunks_exact_mut(width + 1).zip(input[first * features..].chunks(features)) {
                for (likeness, vector) in likenesses.iter_mut().zip(self.vectors.chunks(features)) {
                    meter.spend(features + 30)?;
                    *likeness = self.likeness(row, vector).into();
                }
                found[width] = self.score(&likenesses, &mut found[..width], &mut meter)? as f64;
            }
            Ok(())
        })?;
        findings.give(cx, self.labels.as_ref(), DType::F32)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_findings(cx, deduce_rows_of(cx, self.features()), self.width(), self.labels.as_ref(), Some(DType::F32))
    }
}
