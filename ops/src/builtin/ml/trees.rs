//! `TreeEnsembleClassifier`, `TreeEnsembleRegressor` and `TreeEnsemble`.

use ringmail_devices::{DType, Element, Tensor, fallible};

use super::scores::{Findings, Single, Transform, deduce_findings, first_highest};
use super::tree_args::Trees;
use super::{deduce_rows, feature_rows, schema};
use crate::checks::tables::{check_len, required_list_arg, vec_arg};
use crate::checks::{bad_arg, bad_shape, choice_arg, count_arg, missing_arg};
use crate::facts::{Deduced, FactContext};
use crate::stop::stretch_len;
use crate::{ArgKind, Args, Op, OpContext, OpResult, Registry, Stop};

/// The most rows that go through a tree before the next tree is fetched.
const BLOCK_ROWS: usize = 256;
/// The most probes of those rows, which should stay in the cache.
const BLOCK_PROBES: usize = 1 << 15;
/// Roughly the cycles of work that are worth handing to another thread.
const PIECE_CYCLES: usize = 100_000;

pub(super) fn register(registry: &mut Registry) {
    let with_ids = |outputs, summary, own| {
        let shared = "nodes_treeids nodes_nodeids nodes_featureids nodes_modes nodes_values nodes_values_as_tensor \
            nodes_truenodeids nodes_falsenodeids nodes_missing_value_tracks_true nodes_hitrates nodes_hitrates_as_tensor \
            base_values base_values_as_tensor post_transform";
        shared.split_whitespace().fold(schema(outputs, summary, own), |schema, name| schema.arg(name, ArgKind::Any))
    };
    let own = "class_treeids class_nodeids class_ids class_weights class_weights_as_tensor classlabels_int64s \
        classlabels_strings";
    let classifier = with_ids(2, "Gives each row's class and scores by decision trees.", own);
    registry.add("TreeEnsembleClassifier", classifier, |spec| Ensemble::classifier(spec.args));
    let own = "target_treeids target_nodeids target_ids target_weights target_weights_as_tensor n_targets \
        aggregate_function";
    let regressor = with_ids(1, "Gives each row's targets by decision trees.", own);
    registry.add("TreeEnsembleRegressor", regressor, |spec| Ensemble::regressor(spec.args));
    let names = "tree_roots nodes_featureids nodes_modes nodes_splits nodes_truenodeids nodes_trueleafs \
        nodes_falsenodeids nodes_falseleafs nodes_missing_value_tracks_true nodes_hitrates membership_values \
        leaf_targetids leaf_weights n_targets aggregate_function post_transform";
    let summary = "Gives each row's targets by decision trees, in the type of the rows.";
    registry.add("TreeEnsemble", schema(1, summary, names), |spec| Ensemble::by_position(spec.args));
}

#[derive(Clone, Copy, PartialEq)]
enum Aggregate {
    Mean,
    Sum,
    Least,
    Most,
}

/// How a classifier finds a row's class.
#[derive(Clone, Copy)]
enum Decision {
    Highest,
    /// There are two classes, and all votes are for one. Its score speaks for the second.
    OneScore(Single),
    /// There are two classes, and votes for both.
    TwoScores,
}

struct Ensemble {
    trees: Trees,
    width: usize,
    /// How many features a row must have.
    features: usize,
    aggregate: Aggregate,
    /// They are added to the first scores.
    bases: Vec<f64>,
    transform: Transform,
    classes: Option<(Tensor, Decision)>,
    /// Whether rows of float64 get scores of that type.
    keeps_type: bool,
}

fn target_count(args: &Args) -> OpResult<usize> {
    count_arg(args, "n_targets", 1)?.ok_or_else(|| missing_arg("n_targets", "a number"))
}

/// The item of `choices` whose position an argument gives.
fn numbered<T: Copy>(args: &Args, name: &str, default: usize, choices: &[T]) -> OpResult<T> {
    let number = count_arg(args, name, 0)?.unwrap_or(default);
    choices.get(number).copied().ok_or_else(|| bad_arg(name, number, format_args!("a number below {}", choices.len())))
}

/// A score starts as minus zero, and no vote leaves it so.
fn has_votes(score: f64) -> bool {
    score.to_bits() != (-0f64).to_bits()
}

impl Ensemble {
    fn new(args: &Args, trees: Trees, width: usize, transform: Transform) -> OpResult<Ensemble> {
        let bases: Vec<f64> = vec_arg(args, &["base_values", "base_values_as_tensor"])?;
        check_len("base_values", bases.len(), bases.len().min(width))?;
        let bases = bases.into_iter().map(|base| base + 0.0).collect();
        let features = trees.probes.iter().map(|probe| probe.feature + 1).max().unwrap_or(0);
        let aggregate = Aggregate::Sum;
        Ok(Ensemble { trees, width, features, aggregate, bases, transform, classes: None, keeps_type: false })
    }

    fn regressor(args: &Args) -> OpResult<Ensemble> {
        use Aggregate::{Least, Mean, Most, Sum};
        let (width, names) = (target_count(args)?, [("SUM", Sum), ("AVERAGE", Mean), ("MIN", Least), ("MAX", Most)]);
        let ensemble =
            Ensemble::new(args, Trees::with_ids(args, "target", width)?, width, Transform::from_args(args)?)?;
        Ok(Ensemble { aggregate: choice_arg(args, "aggregate_function", &names)?, ..ensemble })
    }

    fn by_position(args: &Args) -> OpResult<Ensemble> {
        use Aggregate::{Least, Mean, Most, Sum};
        let (width, (_, transform)) = (target_count(args)?, numbered(args, "post_transform", 0, &Transform::ALL)?);
        let aggregate = numbered(args, "aggregate_function", 1, &[Mean, Sum, Least, Most])?;
        let ensemble = Ensemble::new(args, Trees::by_position(args, width)?, width, transform)?;
        Ok(Ensemble { aggregate, keeps_type: true, ..ensemble })
    }

    fn classifier(args: &Args) -> OpResult<Ensemble> {
        let labels = required_list_arg(args, &["classlabels_int64s", "classlabels_strings"])?;
        let trees = Trees::with_ids(args, "class", labels.len())?;
        let decision = match &trees.votes[..] {
            _ if labels.len() != 2 => Decision::Highest,
            [first, rest @ ..] if rest.iter().any(|vote| vote.target != first.target) => Decision::TwoScores,
            votes if votes.iter().all(|vote| vote.weight >= 0.0) => Decision::OneScore(Single::Chance),
            _ => Decision::OneScore(Single::Margin),
        };
        let ensemble = Ensemble::new(args, trees, labels.len(), Transform::from_args(args)?)?;
        Ok(Ensemble { classes: Some((labels, decision)), ..ensemble })
    }

    fn labels(&self) -> Option<&Tensor> {
        self.classes.as_ref().map(|(labels, _)| labels)
    }

    /// The type of the scores, for rows of this type.
    fn score_type(&self, dtype: DType) -> DType {
        if self.keeps_type && dtype == DType::F64 { dtype } else { DType::F32 }
    }

    /// Roughly the cycles that one row takes in one tree.
    fn walk_cycles(&self) -> usize {
        10 + 2 * self.trees.forest.depth()
    }

    /// Works the votes for some rows into `block`, tree by tree, in totals that begin as `start`.
    fn gather_votes<T: Copy + Into<f64>>(
        &self,
        stop: &dyn Stop,
        probes: &[f64],
        block: &mut [f64],
        start: T,
        add: impl Fn(T, f64) -> T,
    ) -> OpResult {
        let (Trees { forest, votes, .. }, width) = (&self.trees, self.width);
        let rows = block.len() / (width + 1);
        let mut totals = fallible::filled(start, rows * width)?;
        stop.in_stretches(0..forest.trees(), rows * self.walk_cycles(), |trees| {
            forest.visit(trees, probes, |row, leaf| {
                for vote in &votes[leaf] {
                    let total = &mut totals[row * width + vote.target];
                    *total = add(*total, vote.weight);
                }
            });
        })?;
        for (scores, totals) in block.chunks_exact_mut(width + 1).zip(totals.chunks_exact(width)) {
            scores.iter_mut().zip(totals).for_each(|(score, &total)| *score = total.into());
        }
        Ok(())
    }

    fn score_block<T: Element + Copy + Into<f64>>(
        &self,
        stop: &dyn Stop,
        (input, features): (&[T], usize),
        block: &mut [f64],
    ) -> OpResult {
        let (rows, count) = (block.len() / (self.width + 1), self.trees.forest.probes());
        let mut probes = fallible::filled(0.0, rows * count)?;
        for (row, values) in probes.chunks_exact_mut(count).enumerate() {
            for (value, probe) in values.iter_mut().zip(&self.trees.probes) {
                *value = probe.of(input[row * features + probe.feature].into());
            }
        }
        self.score_probed(stop, &probes, block, T::DTYPE)
    }

    /// Sums are in the type of the rows, as a tie between classes can turn on their rounding.
    fn score_probed(&self, stop: &dyn Stop, probes: &[f64], block: &mut [f64], dtype: DType) -> OpResult {
        match self.aggregate {
            Aggregate::Sum | Aggregate::Mean if dtype == DType::F32 => {
                self.gather_votes(stop, probes, block, -0f32, |total, weight| total + weight as f32)?;
            }
            aggregate => self.gather_votes(stop, probes, block, -0f64, |total, weight| match aggregate {
                Aggregate::Least if has_votes(total) => total.min(weight),
                Aggregate::Most if has_votes(total) => total.max(weight),
                _ => total + weight,
            })?,
        }
        for row in block.chunks_exact_mut(self.width + 1) {
            row[self.width] = self.finish(&mut row[..self.width]) as f64;
        }
        Ok(())
    }

    /// Turns a row's totals into its scores, and gives the position of its class.
    fn finish(&self, scores: &mut [f64]) -> usize {
        if self.aggregate == Aggregate::Mean {
            scores.iter_mut().for_each(|score| *score /= self.trees.forest.trees().max(1) as f64);
        }
        let decision = self.classes.as_ref().map_or(Decision::Highest, |(_, decision)| *decision);
        let second_has_votes = scores.get(1).copied().is_some_and(has_votes);
        scores.iter_mut().zip(&self.bases).for_each(|(score, base)| *score += base);
        let deciding = scores[usize::from(second_has_votes)];
        let class = match decision {
            Decision::Highest => first_highest(scores.iter().copied().enumerate().filter(|it| has_votes(it.1))),
            Decision::OneScore(Single::Chance) => usize::from(deciding > 0.5),
            Decision::OneScore(Single::Margin) | Decision::TwoScores => usize::from(deciding > 0.0),
        };
        scores.iter_mut().for_each(|score| *score += 0.0);
        match decision {
            Decision::OneScore(single) if !second_has_votes && self.bases.len() < 2 => {
                scores.copy_from_slice(&self.transform.of_single(scores[0], single));
            }
            _ => self.transform.apply(scores),
        }
        class
    }
}

impl Op for Ensemble {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (dtype, stop, forest) = (cx.input(0)?.dtype(), cx.stop(), &self.trees.forest);
        let (input, [rows, features]) = feature_rows(cx, if dtype == DType::F64 { dtype } else { DType::F32 })?;
        if features < self.features {
            return Err(bad_shape(0, input.shape(), format_args!("{} features or more", self.features)));
        }
        let worth_sharing = PIECE_CYCLES / (forest.trees() * self.walk_cycles()).max(1);
        let share = rows.div_ceil(cx.threads()).max(worth_sharing).next_multiple_of(8);
        let most = BLOCK_ROWS.min(BLOCK_PROBES / forest.probes()).min(stretch_len(self.walk_cycles()));
        let mut findings = Findings::new(cx, rows, self.width)?;
        findings.fill_blocks(cx, share.min(most - most % 8).max(8), &|first, block| match dtype {
            DType::F64 => self.score_block(stop, (&input.as_slice::<f64>()?[first * features..], features), block),
            _ => self.score_block(stop, (&input.as_slice::<f32>()?[first * features..], features), block),
        })?;
        findings.give(cx, self.labels(), self.score_type(dtype))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        let dtype = if self.keeps_type { cx.dtype(0).map(|dtype| self.score_type(dtype)) } else { Some(DType::F32) };
        deduce_findings(cx, deduce_rows(cx), self.width, self.labels(), dtype)?;
        match cx.all_axes(0)?.last().and_then(|features| features.len.size()) {
            Some(own) if own < self.features => Err(cx.misfit(0, format_args!("{} features or more", self.features))),
            _ => Ok(()),
        }
    }
}
