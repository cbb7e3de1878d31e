//! Ops that prepare numeric features: `Scaler`, `Normalizer`, `Imputer`, `Binarizer`, and those that pick and join them.

use ringmail_devices::{DType, Shape};

use super::{deduce_rows, feature_rows, schema};
use crate::checks::tables::{check_len, pick, required_list_arg, vec_arg};
use crate::checks::{bad_shape, choice_arg, counts_arg};
use crate::cpu::elementwise::wide::{Class, as_type, set_output_as};
use crate::cpu::elementwise::{PIECE_LEN, for_each_row, produce};
use crate::cpu::product;
use crate::facts::{Axis, Deduced, Doubt, FactContext};
use crate::{ArgKind, Op, OpContext, OpError, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let scaler = schema(1, "Subtracts an offset from each feature and scales it, giving float32.", "offset scale");
    registry.add("Scaler", scaler, |spec| {
        let list = |name, default| vec_arg(spec.args, &[name]).map(|it| if it.is_empty() { vec![default] } else { it });
        Ok(Each::Scale { offsets: list("offset", 0.0)?, scales: list("scale", 1.0)? })
    });
    let names = "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64";
    registry.add("Imputer", schema(1, "Replaces one value, such as NaN, in each feature.", names), |spec| {
        let names = ["imputed_value_floats", "imputed_value_int64s"];
        let is_float = required_list_arg(spec.args, &names)?.dtype() == DType::F32;
        let missing = vec_arg(spec.args, &[if is_float { "replaced_value_float" } else { "replaced_value_int64" }])?;
        Ok(Each::Impute { missing: missing.first().copied().unwrap_or(0.0), fills: vec_arg(spec.args, &names)? })
    });
    registry.add("Binarizer", schema(1, "Gives 1 for elements above `threshold`, and else 0.", "threshold"), |spec| {
        Ok(Each::Binarise(spec.args.float("threshold")?.unwrap_or(0.0).into()))
    });
    registry.add("Normalizer", schema(1, "Divides each row by its maximum, or its L1 or L2 norm.", "norm"), |spec| {
        choice_arg(spec.args, "norm", &[("MAX", Normalise::Max), ("L1", Normalise::L1), ("L2", Normalise::L2)])
    });
    let extract = Schema::new(2..=2, 1..=1).summary("Picks positions along the last axis.").pure();
    registry.add("ArrayFeatureExtractor", extract, |_| Ok(Extract));
    let join = Schema::new(1.., 1..=1).summary("Joins features as float32, each input's cut or padded to a width.");
    registry.add("FeatureVectorizer", join.pure().required_arg("inputdimensions", ArgKind::Ints), |spec| {
        let widths = counts_arg(spec.args, "inputdimensions")?.unwrap_or_default();
        check_len("inputdimensions", widths.len(), spec.inputs).map(|()| Join(widths))
    });
}

/// An op on each element. A list has one number for all features, or one for each.
enum Each {
    Scale { offsets: Vec<f64>, scales: Vec<f64> },
    Impute { missing: f64, fills: Vec<f64> },
    Binarise(f64),
}

impl Each {
    /// The number of features, if the lists tell it.
    fn lens(&self) -> impl Iterator<Item = usize> {
        let lens = match self {
            Each::Scale { offsets, scales } => [offsets.len(), scales.len()],
            Each::Impute { fills, .. } => [fills.len(), 1],
            Each::Binarise(_) => [1, 1],
        };
        lens.into_iter().filter(|&len| len > 1)
    }

    fn output_type(&self, dtype: Option<DType>) -> Option<DType> {
        if matches!(self, Each::Scale { .. }) { Some(DType::F32) } else { dtype }
    }
}

impl Op for Each {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let input = Class::Number.input(cx, 0)?;
        let dtype = input.dtype();
        if let Some(len) = self.lens().find(|len| input.shape().last() != Some(len)) {
            return Err(bad_shape(0, input.shape(), format_args!("{len} features")));
        }
        // Imputing must not round the large integers that it leaves alone.
        if let (Each::Impute { missing, fills }, DType::I64) = (self, dtype) {
            let (input, shape) = (input.clone(), Shape::from_slice(input.shape()));
            return produce(cx, 0, &shape, |_, output: &mut [i64]| {
                for ((y, &x), &fill) in output.iter_mut().zip(input.as_slice::<i64>()?).zip(fills.iter().cycle()) {
                    *y = if x == *missing as i64 { fill as i64 } else { x };
                }
                Ok(())
            });
        }
        // Trees that follow compare exactly, so a difference is rounded as its own type would round it.
        let round = |number: f64| if dtype == DType::F64 { number } else { (number as f32).into() };
        let (wide, mut output) = (as_type(cx, input, DType::F64)?, cx.alloc(DType::F64, input.shape())?);
        let wide = wide.as_slice::<f64>()?;
        cx.share_chunks(output.as_mut_slice::<f64>()?, PIECE_LEN, |start, output| {
            let pairs = output.iter_mut().zip(&wide[start..]);
            let from_start = |list| <[f64]>::iter(list).cycle().skip(start % list.len());
            match self {
                Each::Scale { offsets, scales } => {
                    let steps = from_start(offsets).zip(from_start(scales));
                    pairs.zip(steps).for_each(|((y, &x), (offset, scale))| *y = round(round(x) - offset) * scale);
                }
                Each::Impute { missing, fills } => pairs.zip(from_start(fills)).for_each(|((y, &x), &fill)| {
                    *y = if x == *missing || x.is_nan() && missing.is_nan() { fill } else { x };
                }),
                Each::Binarise(threshold) => pairs.for_each(|(y, x)| *y = (x > threshold).into()),
            }
        })?;
        set_output_as(cx, 0, output, self.output_type(None).unwrap_or(dtype))
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, self.output_type(cx.require_class(0, Class::Number)?));
        let Some(len) = self.lens().next() else { return cx.set_axes(0, cx.axes(0)?) };
        cx.set_across(&[-1], false)?;
        let is_misfit = cx.all_axes(0)?.last().is_some_and(|features| features.len.differs_from(len.into()));
        if is_misfit { Err(cx.misfit(0, format_args!("{len} features"))) } else { Ok(()) }
    }
}

#[derive(Clone, Copy)]
enum Normalise {
    Max,
    L1,
    L2,
}

impl Op for Normalise {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (input, [_, len]) = feature_rows(cx, DType::F32)?;
        let (mut output, input) = (cx.alloc_output(0, DType::F32, input.shape())?, input.as_slice::<f32>()?);
        for_each_row(cx, output.as_mut_slice::<f32>()?, len, |number, output| {
            let row = &input[number * len..][..len];
            let values = row.iter().map(|&x| f64::from(x));
            let norm = match self {
                Normalise::Max => values.fold(f64::MIN, f64::max),
                Normalise::L1 => values.map(f64::abs).sum(),
                Normalise::L2 => values.map(|x| x * x).sum::<f64>().sqrt(),
            };
            let divisor = if norm == 0.0 { 1.0 } else { norm };
            output.iter_mut().zip(row).for_each(|(y, &x)| *y = (f64::from(x) / divisor) as f32);
        })?;
        cx.set_output(0, output);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, Some(DType::F32));
        deduce_rows(cx).and_then(|_| cx.set_across(&[-1], false))
    }
}

/// `ArrayFeatureExtractor`. A list gives a matrix of one row.
struct Extract;

impl Op for Extract {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (input, picks) = (cx.input(0)?, cx.slice::<i64>(1)?);
        let (&len, rows) = input.shape().split_last().ok_or_else(|| bad_shape(0, &[], "1 dimension or more"))?;
        cx.indices(1)?.check_below(len, false).map_err(|complaint| OpError::input(1, complaint))?;
        let shape: Shape = if rows.is_empty() { &[1] } else { rows }.iter().copied().chain([picks.len()]).collect();
        let output = pick(cx, input, &shape, &|at| Some(at / picks.len() * len + picks[at % picks.len()] as usize))?;
        cx.set_output(0, output);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.dtype(0));
        cx.require_type(1, DType::I64)?;
        let mut axes = cx.all_axes(0)?;
        axes.pop().ok_or_else(|| cx.misfit(0, "1 dimension or more"))?;
        if axes.is_empty() {
            axes.push(Axis::UNIT);
        }
        let count = cx.all_axes(1)?.lens().fold(1.into(), |count, len| cx.symbols.mul(count, len));
        axes.push(Axis::mixed(count));
        cx.set_axes(0, axes)
    }
}

/// `FeatureVectorizer`, with the width of each input.
struct Join(Shape);

impl Join {
    fn width(&self) -> usize {
        self.0.iter().fold(0, |total, &width| total.saturating_add(width))
    }
}

impl Op for Join {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let dims = |shape: &[usize]| match shape {
            [] | [_] => [1, product(shape)],
            [rows, rest @ ..] => [*rows, product(rest)],
        };
        let (rows, total) = (dims(cx.input(0)?.shape())[0], self.width());
        for index in 0..cx.input_count() {
            let shape = Class::Number.input(cx, index)?.shape();
            if dims(shape)[0] != rows {
                return Err(bad_shape(index, shape, format_args!("{rows} rows")));
            }
        }
        produce(cx, 0, &[rows, total], |cx, output: &mut [f32]| {
            output.fill(0.0);
            let mut start = 0;
            for (index, &width) in self.0.iter().enumerate() {
                let input = as_type(cx, cx.input(index)?, DType::F32)?;
                let [_, len] = dims(input.shape());
                let (input, kept) = (input.as_slice::<f32>()?, len.min(width));
                for_each_row(cx, output, total, |row, to| {
                    to[start..][..kept].copy_from_slice(&input[row * len..][..kept])
                })?;
                start += width;
            }
            Ok(())
        })
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, Some(DType::F32));
        let rows_of = |index| {
            cx.require_class(index, Class::Number)?;
            cx.all_axes(index).map(|axes| if axes.len() > 1 { axes[0] } else { Axis::UNIT })
        };
        let join = |rows, index| cx.same(rows, rows_of(index)?).ok_or(Doubt::Unknown);
        let rows = (1..cx.input_count()).try_fold(rows_of(0)?, join)?;
        cx.set_axes(0, [rows, Axis::mixed(self.width())])
    }
}
