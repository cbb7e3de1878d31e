//! `StringConcat` and `StringNormalizer`.

use std::collections::HashSet;

use ringmail_devices::{DType, Shape, TensorInternals, fallible};

use crate::builtin::nn::product::{broadcast_dims, source_position};
use crate::checks::tables::{alloc_text, vec_arg};
use crate::checks::{bad_shape, choice_arg};
use crate::cpu::elementwise::binary::broadcast_shape;
use crate::facts::{Axis, Deduced, FactContext};
use crate::{ArgKind, Op, OpContext, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let concat = Schema::new(2..=2, 1..=1).summary("Joins the strings of two tensors, with broadcasting.");
    registry.add("StringConcat", concat.pure(), |_| Ok(Join));

    let schema = Schema::new(1..=1, 1..=1).summary("Drops `stopwords` from a list of strings, and changes their case.");
    let schema = schema.pure().arg("case_change_action", ArgKind::Text).arg("is_case_sensitive", ArgKind::Int);
    registry.add("StringNormalizer", schema.arg("stopwords", ArgKind::Any).arg("locale", ArgKind::Text), |spec| {
        let cases = [("NONE", Case::Same), ("LOWER", Case::Lower), ("UPPER", Case::Upper)];
        let compared = if spec.args.flag("is_case_sensitive")? == Some(true) { Case::Same } else { Case::Lower };
        let words = vec_arg::<String>(spec.args, &["stopwords"])?;
        let stop_words = words.iter().map(|word| compared.of(word)).collect::<OpResult<_>>()?;
        Ok(Normalise { case: choice_arg(spec.args, "case_change_action", &cases)?, compared, stop_words })
    });
}

struct Join;

impl Op for Join {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (left, right) = (cx.input_of(0, DType::String)?, cx.input_of(1, DType::String)?);
        let misfit = || bad_shape(1, right.shape(), format_args!("a shape that broadcasts with {:?}", left.shape()));
        let shape = broadcast_shape(left.shape(), right.shape()).ok_or_else(misfit)?;
        let dims = [broadcast_dims(cx, 0, &shape)?, broadcast_dims(cx, 1, &shape)?];
        let mut output = alloc_text(cx, &shape, left.longest_string() + right.longest_string())?;
        let (sides, mut meter) = ([left.as_slice::<String>()?, right.as_slice()?], cx.stop().meter());
        for (at, text) in output.as_mut_slice::<String>()?.iter_mut().enumerate() {
            let [left, right] = [0, 1].map(|side| &sides[side][source_position(at, &shape, &dims[side])]);
            meter.spend(100 + left.len() + right.len())?;
            *text = fallible::with_capacity::<String>(left.len() + right.len())? + left + right;
        }
        cx.set_output(0, output);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.require_type(0, DType::String)?);
        cx.require_type(1, DType::String)?;
        cx.set_axes(0, cx.broadcast_inputs()?)
    }
}

#[derive(Clone, Copy)]
enum Case {
    Same,
    Lower,
    Upper,
}

impl Case {
    /// Each character becomes one, whatever is around it, as in C.
    fn of(self, text: &str) -> OpResult<String> {
        let mut changed = fallible::with_capacity::<String>(text.len())?;
        for letter in text.chars() {
            let letter = match self {
                Case::Lower => letter.to_lowercase().next().unwrap_or(letter),
                Case::Upper if letter.to_uppercase().len() == 1 => letter.to_uppercase().next().unwrap_or(letter),
                _ => letter,
            };
            fallible::reserve(&mut changed, letter.len_utf8())?;
            changed.push(letter);
        }
        Ok(changed)
    }
}

struct Normalise {
    case: Case,
    /// The case that the stop words are in.
    compared: Case,
    stop_words: HashSet<String>,
}

impl Op for Normalise {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let mut shape = Shape::from_slice(cx.input_of(0, DType::String)?.shape());
        let ([len] | [1, len]) = &mut shape[..] else {
            return Err(bad_shape(0, cx.input(0)?.shape(), "a list, or a matrix of one row"));
        };
        let (mut kept, mut meter) = (Vec::new(), cx.stop().meter());
        for text in cx.slice::<String>(0)? {
            meter.spend(100 + 20 * text.len())?;
            if self.stop_words.is_empty() || !self.stop_words.contains(&self.compared.of(text)?) {
                fallible::push(&mut kept, self.case.of(text)?)?;
            }
        }
        // The standard has one empty string stand for none.
        *len = kept.len().max(1);
        kept.resize(*len, String::new());
        cx.set_output(0, ringmail_devices::Tensor::new(shape, kept)?);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.require_type(0, DType::String)?);
        match cx.all_axes(0)?.len() {
            1 => cx.set_axes(0, [cx.computed()]),
            2 => cx.set_axes(0, [Axis::UNIT, cx.computed()]),
            _ => Err(cx.misfit(0, "a list, or a matrix of one row")),
        }
    }
}
