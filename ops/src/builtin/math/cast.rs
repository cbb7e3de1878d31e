//! `Cast`, `CastLike` and `BitCast`.

use half::slice::HalfFloatSliceExt;
use ringmail_devices::{DType, Shape, Tensor, TensorError, TensorErrorInternals, TensorInternals, Value, bf16, f16};

use super::numerals::{from_text, to_text};
use crate::builtin::identity::{pass_on, plan_passing_on};
use crate::checks::{bad_arg, dtype_arg};
use crate::cpu::elementwise::cast::cast;
use crate::facts::{Deduced, Dim, FactContext};
use crate::traits::{Growth, Kind, Traits};
use crate::{ArgKind, Args, Inputs, Op, OpContext, OpError, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let schema = |inputs, summary| Schema::new(inputs..=inputs, 1..=1).summary(summary).pure();
    let cast = schema(1, "Converts the elements to the type `to`.").arg("to", ArgKind::Any);
    registry.add("Cast", cast, |spec| Ok(Cast { to: type_arg(spec.args, "to")?.unwrap_or(DType::F32) }));
    let like = schema(2, "Converts the first tensor to the type of the second.");
    registry.add("CastLike", like, |_| Ok(CastLike));
    let bits = schema(1, "Reads the bits of each element as the type `to`.").arg("to", ArgKind::Any);
    registry.add("BitCast", bits, |spec| Ok(BitCast { to: number_type_arg(spec.args, "to")?.unwrap_or(DType::F32) }));
}

/// An argument that names a type, as NumPy or Caffe2 does.
fn type_arg(args: &Args, name: &str) -> OpResult<Option<DType>> {
    let unknown_to_caffe2 = [DType::F32, DType::F64, DType::BF16, DType::U32, DType::U64];
    let named = unknown_to_caffe2.into_iter().find(|dtype| args.get(name) == Some(&dtype.name().into()));
    named.map_or_else(|| dtype_arg(args, name), |dtype| Ok(Some(dtype)))
}

/// An argument that names bool or a type of number.
pub(crate) fn number_type_arg(args: &Args, name: &str) -> OpResult<Option<DType>> {
    match type_arg(args, name)? {
        Some(DType::String) => Err(bad_arg(name, "string", "a type of number or bool")),
        dtype => Ok(dtype),
    }
}

/// `Cast`. A float is cut towards zero, and an integer that does not fit wraps.
#[derive(Clone, Copy, Debug)]
pub struct Cast {
    /// The output's type.
    pub to: DType,
}

fn numbers<'a>(inputs: &'a Inputs<'_>) -> OpResult<&'a Tensor> {
    Some(inputs.input(0)?)
        .filter(|tensor| tensor.dtype() != DType::String)
        .ok_or_else(|| OpError::input(0, "holds strings, expected numbers"))
}

fn deduce_cast(cx: &FactContext<'_>, to: Option<DType>) -> Deduced {
    if to.is_some() && to == cx.dtype(0) {
        return cx.pass_on();
    }
    cx.set_pointwise(to)?;
    let convert = |&size| if to == Some(DType::Bool) { cx.symbols.if_zero(size, Dim::ZERO, Dim::ONE) } else { size };
    cx.set_elements(0, cx.fact(0)?.symbolic_elements().map(|sizes| sizes.iter().map(convert).collect()));
    Ok(())
}

impl Op for Cast {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let source = cx.input(0)?;
        let output = match (source.dtype(), self.to) {
            (from, to) if from == to => return pass_on(cx, 0, 0),
            (DType::String, to) => from_text(cx, to)?,
            (_, DType::String) => to_text(cx, source)?,
            (_, to) => {
                let mut output = cx.alloc_output(0, to, source.shape())?;
                cast(Some(cx), source, &mut output).map(|()| output)?
            }
        };
        cx.set_output(0, output);
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let source = numbers(cx)?;
        if self.to == DType::String {
            return Err(OpError::new("gives strings, which a GPU cannot hold; place the op on the CPU"));
        }
        if source.dtype() == self.to {
            return plan_passing_on(cx, 0, 0);
        }
        cx.set_output(0, self.to, Shape::from_slice(source.shape()));
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Cast(self.to)).growth(Growth::Converts)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_cast(cx, Some(self.to))
    }

    /// Halves can be made again from the floats that they were widened to.
    fn stand_in(&self, weights: &Value, wide: &Value) -> Option<Value> {
        let (half, wide) = (weights.as_tensor()?, wide.as_tensor()?.clone());
        let dtype =
            Some(half.dtype()).filter(|dtype| matches!(dtype, DType::F16 | DType::BF16) && self.to == DType::F32)?;
        let narrow = move || {
            let floats = wide.read_once().map_err(TensorError::from_failure)?;
            let mut halves = Tensor::zeros(dtype, floats.shape())?;
            match dtype {
                DType::F16 => halves.as_mut_slice::<f16>()?.convert_from_f32_slice(floats.as_slice()?),
                _ => halves.as_mut_slice::<bf16>()?.convert_from_f32_slice(floats.as_slice()?),
            }
            Ok(halves)
        };
        Tensor::deferred(dtype, half.shape(), narrow).ok().map(Value::from)
    }
}

/// `CastLike`: a [`Cast`] to the type of input 1.
#[derive(Clone, Copy, Debug)]
pub struct CastLike;

impl Op for CastLike {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        Cast { to: cx.input(1)?.dtype() }.run(cx)
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        Cast { to: cx.input(1)?.dtype() }.infer(cx)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::CastLike).growth(Growth::Converts)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.only_shapes(1);
        deduce_cast(cx, cx.dtype(1))
    }
}

struct BitCast {
    to: DType,
}

impl BitCast {
    fn check_width(&self, dtype: DType) -> OpResult {
        if dtype.size() == self.to.size() {
            return Ok(());
        }
        Err(OpError::input(0, format!("is {dtype}, expected a type as wide as {}", self.to)))
    }
}

impl Op for BitCast {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let source = numbers(cx)?;
        self.check_width(source.dtype())?;
        if self.to == DType::Bool && source.as_bytes()?.iter().any(|&byte| byte > 1) {
            return Err(OpError::input(0, "holds a byte that is no bool, expected 0 or 1"));
        }
        let mut output = cx.alloc_output(0, self.to, source.shape())?;
        output.as_mut_bytes()?.copy_from_slice(source.as_bytes()?);
        cx.set_output(0, output);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.dtype(0).map_or(Ok(()), |dtype| self.check_width(dtype))?;
        cx.set_pointwise(Some(self.to))
    }
}
