//! Draws for nodes that bring a seed of their own.
//!
//! The op keeps its generator, so each run goes on where the last has stopped. The numbers are those of ONNX Runtime on Linux,
//! which takes them from GNU's C++ library.

use parking_lot::Mutex;
use ringmail_devices::{DType, Shape};

use crate::checks::{choice_arg, counts_arg, missing_arg};
use crate::cpu::elementwise::produce;
use crate::facts::{Deduced, Dim, Fact, FactContext};
use crate::traits::Traits;
use crate::{ArgKind, Args, Op, OpContext, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let summary = "Draws floats from a generator of its own, in `shape` or in that of its input.";
    let schema = Schema::new(0..=1, 1..=1).summary(summary).required_arg("seed", ArgKind::Float);
    let schema = schema.arg("distribution", ArgKind::Text).arg("shape", ArgKind::Ints);
    let schema = schema.arg("offset", ArgKind::Float).arg("scale", ArgKind::Float).arg("input_is_float", ArgKind::Int);
    registry.add("SeededFill", schema, |spec| {
        let shape = counts_arg(spec.args, "shape")?.filter(|_| spec.inputs == 0);
        if spec.inputs == 0 && shape.is_none() {
            return Err(missing_arg("shape", "a list of sizes"));
        }
        Ok(SeededFill {
            generator: Generator::from_args(spec.args)?.ok_or_else(|| missing_arg("seed", "a float"))?,
            is_normal: choice_arg(spec.args, "distribution", &[("uniform", false), ("normal", true)])?,
            offset: spec.args.float("offset")?.unwrap_or(0.0),
            scale: spec.args.float("scale")?.unwrap_or(1.0),
            needs_floats: spec.args.flag("input_is_float")? == Some(true),
            shape,
        })
    });
}

/// The minimal standard generator of Park and Miller.
pub(super) struct Generator(u64);

const MODULUS: u64 = (1 << 31) - 1;

impl Generator {
    pub fn from_args(args: &Args) -> OpResult<Option<Mutex<Generator>>> {
        let seeded = |seed: f32| Mutex::new(Generator((u64::from(seed as i64 as u32) % MODULUS).max(1)));
        Ok(args.float("seed")?.map(seeded))
    }

    /// A number below `MODULUS - 1`.
    fn next(&mut self) -> u64 {
        self.0 = self.0 * 16807 % MODULUS;
        self.0 - 1
    }

    /// From 0 up to but not including 1.
    fn float(&mut self) -> f32 {
        (self.next() as f32 / (MODULUS - 1) as f32).min(1f32.next_down())
    }

    /// As [`float`](Self::float), from two numbers.
    pub fn double(&mut self) -> f64 {
        let range = (MODULUS - 1) as f64;
        ((self.next() as f64 + self.next() as f64 * range) / (range * range)).min(1f64.next_down())
    }

    /// Two draws from the normal distribution, by the polar method.
    fn normal_pair(&mut self) -> [f32; 2] {
        loop {
            let (x, y) = (2.0 * self.float() - 1.0, 2.0 * self.float() - 1.0);
            let square = x * x + y * y;
            if square > 0.0 && square <= 1.0 {
                let factor = (-2.0 * square.ln() / square).sqrt();
                return [y * factor, x * factor];
            }
        }
    }
}

struct SeededFill {
    generator: Mutex<Generator>,
    is_normal: bool,
    offset: f32,
    scale: f32,
    /// Whether the input stands for the output's type too.
    needs_floats: bool,
    shape: Option<Shape>,
}

impl Op for SeededFill {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shape = match &self.shape {
            Some(shape) => shape.clone(),
            None if self.needs_floats => cx.input_of(0, DType::F32)?.shape().into(),
            None => cx.input(0)?.shape().into(),
        };
        produce(cx, 0, &shape, |cx, output: &mut [f32]| {
            let (mut kept, mut meter) = (self.generator.lock(), cx.stop().meter());
            // A run that is stopped leaves the generator as it was.
            let mut generator = Generator(kept.0);
            for values in output.chunks_mut(1 + usize::from(self.is_normal)) {
                meter.spend(50)?;
                let draws = if self.is_normal { generator.normal_pair() } else { [generator.float(), 0.0] };
                values.iter_mut().zip(draws).for_each(|(value, draw)| *value = draw * self.scale + self.offset);
            }
            *kept = generator;
            Ok(())
        })
    }

    fn traits(&self) -> Traits<'_> {
        Traits { differs_by_run: true, ..Traits::default() }
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        if let Some(shape) = &self.shape {
            cx.set_fact(0, Fact::new(Some(DType::F32), shape.iter().copied().map(Dim::from)));
            return Ok(());
        }
        if self.needs_floats {
            cx.require_type(0, DType::F32)?;
        }
        cx.set_like_first()?;
        cx.set_type(0, Some(DType::F32));
        Ok(())
    }
}
