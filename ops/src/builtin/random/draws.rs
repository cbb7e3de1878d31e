//! Ops that draw at random by what their inputs say: `Bernoulli`, `Multinomial` and `DropoutIf`.

use parking_lot::Mutex;
use rand_mt::Mt;
use ringmail_devices::{DType, Shape};

use super::dropout::Dropout;
use super::seeded::Generator;
use crate::builtin::identity::pass_on;
use crate::builtin::math::cast::number_type_arg;
use crate::checks::{bad_shape, count_arg};
use crate::cpu::elementwise::pairwise::larger;
use crate::cpu::elementwise::wide::{Class, set_output_as, single_as};
use crate::cpu::elementwise::{PIECE_LEN, produce};
use crate::facts::{Deduced, Fact, FactContext};
use crate::{ArgKind, Op, OpContext, OpError, OpResult, Registry, Schema, mix_seed};

pub(super) fn register(registry: &mut Registry) {
    let schema = |summary| Schema::new(1..=1, 1..=1).summary(summary).arg("dtype", ArgKind::Any);
    registry.add("Bernoulli", schema("Draws 1 with the chance that each element gives, and otherwise 0."), |spec| {
        Ok(Bernoulli { dtype: number_type_arg(spec.args, "dtype")?.unwrap_or(DType::F32) })
    });
    let multinomial = schema("Draws `sample_size` classes for each row of unnormalised log-probabilities.");
    registry.add("Multinomial", multinomial.arg("sample_size", ArgKind::Int).arg("seed", ArgKind::Float), |spec| {
        let dtype = number_type_arg(spec.args, "dtype")?.unwrap_or(DType::I32);
        let samples = count_arg(spec.args, "sample_size", 0)?.unwrap_or(1);
        Ok(Multinomial { dtype, samples, generator: Generator::from_args(spec.args)? })
    });
    let dropout = Schema::new(1..=3, 1..=2).summary("Is `Dropout` with the ratio in input 1, if input 2 is true.");
    registry.add("DropoutIf", dropout.arg("seed", ArgKind::Int), |spec| {
        Ok(DropoutIf(spec.args.int("seed")?.map(|seed| Mutex::new(Mt::new(seed as u32)))))
    });
}

/// The draw with this number, from 0 up to but not including 1.
fn draw(seed: u64, number: usize) -> f64 {
    (mix_seed(seed, number as u64) >> 11) as f64 / (1u64 << 53) as f64
}

struct Bernoulli {
    dtype: DType,
}

impl Op for Bernoulli {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (chances, seed) = (cx.slice::<f32>(0)?, cx.random_seed());
        let mut output = cx.alloc_output(0, DType::Bool, cx.input(0)?.shape())?;
        cx.share_chunks(output.as_mut_slice()?, PIECE_LEN, |start, output| {
            (start..).zip(output).for_each(|(number, y)| *y = draw(seed, number) < chances[number].into());
        })?;
        set_output_as(cx, 0, output, self.dtype)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.require_type(0, DType::F32)?;
        cx.set_pointwise(Some(self.dtype))
    }
}

struct Multinomial {
    dtype: DType,
    samples: usize,
    /// It is there if the op has a seed of its own.
    generator: Option<Mutex<Generator>>,
}

impl Op for Multinomial {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let [rows, classes] = cx.dims(0, DType::F32, "[N, classes]")?;
        if classes == 0 {
            return Err(bad_shape(0, &[rows, classes], "one class or more"));
        }
        let mut output = cx.alloc_output(0, DType::I64, &[rows, self.samples])?;
        let (mut bounds, seed) = (cx.alloc(DType::F64, &[if rows == 0 { 0 } else { classes }])?, cx.random_seed());
        let (bounds, picks) = (bounds.as_mut_slice::<f64>()?, output.as_mut_slice::<i64>()?);
        let (mut meter, mut generator) = (cx.stop().meter(), self.generator.as_ref().map(Mutex::lock));
        for (row, logs) in cx.slice::<f32>(0)?.chunks_exact(classes).enumerate() {
            let (most, mut total) = (logs.iter().copied().fold(f32::NEG_INFINITY, larger), 0.0);
            if !most.is_finite() {
                return Err(OpError::input(
                    0,
                    format!("has {most} as the most in row {row}, expected a finite number"),
                ));
            }
            for (bound, log) in bounds.iter_mut().zip(logs) {
                meter.spend(30)?;
                total += f64::from(log - most).exp();
                *bound = total;
            }
            for (number, pick) in (row * self.samples..).zip(&mut picks[row * self.samples..][..self.samples]) {
                meter.spend(100)?;
                let point = generator.as_mut().map_or_else(|| draw(seed, number), |own| own.double()) * total;
                *pick = bounds.partition_point(|&bound| bound <= point).min(classes - 1) as i64;
            }
        }
        set_output_as(cx, 0, output, self.dtype)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.require_type(0, DType::F32)?;
        cx.set_fact(0, Fact::new(Some(self.dtype), [cx.axes_of_rank(0, 2)?[0].len, self.samples.into()]));
        Ok(())
    }
}

/// With a seed of its own it has NumPy's generator, as ONNX's reference does.
struct DropoutIf(Option<Mutex<Mt>>);

fn drop_by(cx: &mut OpContext<'_>, generator: &mut Mt, dropout: Dropout) -> OpResult {
    let shape = Shape::from_slice(cx.input_of(0, DType::F32)?.shape());
    let mut mask = cx.alloc_output(1, DType::Bool, &shape)?;
    produce(cx, 0, &shape, |cx, output: &mut [f32]| {
        let mut meter = cx.stop().meter();
        for ((y, kept), x) in output.iter_mut().zip(mask.as_mut_slice::<bool>()?).zip(cx.slice::<f32>(0)?) {
            meter.spend(20)?;
            let bits = u64::from(generator.next_u32() >> 5) << 26 | u64::from(generator.next_u32() >> 6);
            *kept = bits as f64 / (1u64 << 53) as f64 >= dropout.ratio.into();
            *y = x * if *kept { dropout.scale() } else { 0.0 };
        }
        Ok(())
    })?;
    cx.set_output(1, mask);
    Ok(())
}

impl Op for DropoutIf {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if cx.has_input(2) && cx.single::<bool>(2)? {
            let ratio = if cx.has_input(1) { single_as(cx, 1, Class::Float)? } else { 0.5 };
            if !(0.0..=1.0).contains(&ratio) {
                return Err(OpError::input(1, format!("is {ratio}, expected 0 to 1")));
            }
            let dropout = Dropout { ratio, is_test: false };
            return match &self.0 {
                Some(generator) => drop_by(cx, &mut generator.lock(), dropout),
                None => dropout.run(cx),
            };
        }
        if cx.output_count() > 1 {
            produce(cx, 1, &Shape::from_slice(cx.input(0)?.shape()), |_, kept| {
                kept.fill(true);
                Ok(())
            })?;
        }
        pass_on(cx, 0, 0)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(1, Some(DType::Bool));
        cx.set_axes(1, cx.axes(0)?)?;
        cx.set_pointwise(cx.dtype(0))
    }
}
