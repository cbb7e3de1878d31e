//! Optional values, and sequences as they cross the edge of a net.
//!
//! An optional is its value, or `()` if it has none. Outside a net, a sequence is a `Vec<Tensor>`.

use ringmail_devices::{DType, Tensor, Value, fallible};

use super::list::Sequence;
use crate::builtin::math::cast::number_type_arg;
use crate::cpu::elementwise::wide::as_type;
use crate::facts::{Deduced, Fact, FactContext};
use crate::{ArgKind, Op, OpContext, OpError, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    for (name, inputs, op, summary) in [
        ("Optional", 0..=1, Optional::Make, "Passes a value on or, without one, gives an empty optional."),
        ("OptionalHasElement", 0..=1, Optional::Test, "Tells whether an optional has a value."),
        ("OptionalGetElement", 1..=1, Optional::Get, "Gives the value of an optional, which must have one."),
    ] {
        registry.add(name, Schema::new(inputs, 1..=1).summary(summary).pure(), move |_| Ok(op));
    }
    for (name, is_inward, summary) in [
        ("ValueIn", true, "Makes a sequence of a caller's list, and gives its tensors or a single one the type `to`."),
        (
            "ValueOut",
            false,
            "Makes a caller's list of a sequence, and gives its tensors or a single one the type `to`.",
        ),
    ] {
        let schema = Schema::new(1..=1, 1..=1).summary(summary).pure().arg("to", ArgKind::Any);
        registry.add(name, schema, move |spec| Ok(Crossing { is_inward, to: number_type_arg(spec.args, "to")? }));
    }
}

#[derive(Clone, Copy)]
enum Optional {
    Make,
    Test,
    Get,
}

impl Op for Optional {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let held = cx.value(0).ok().filter(|value| value.get::<()>().is_none()).cloned();
        let output = match self {
            Optional::Make => held.unwrap_or_else(|| Value::new(())),
            Optional::Test => Tensor::scalar(held.is_some()).into(),
            Optional::Get => held.ok_or_else(|| OpError::input(0, "is an optional with no value"))?,
        };
        cx.set_output(0, output);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        if matches!(self, Optional::Test) {
            cx.set_fact(0, Fact::new(Some(DType::Bool), []));
        }
        Ok(())
    }
}

/// Any other value passes as it is.
struct Crossing {
    is_inward: bool,
    to: Option<DType>,
}

impl Op for Crossing {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let value = cx.value(0)?;
        let convert =
            |tensor: &Tensor| as_type(cx, tensor, self.to.unwrap_or(tensor.dtype())).map(|it| it.into_owned());
        let tensors = match value.get::<Sequence>() {
            Some(sequence) => Some(sequence.to_vec::<Tensor>()?),
            None => value.get::<Vec<Tensor>>().map(|list| fallible::collect(list.iter().cloned())).transpose()?,
        };
        let output = match tensors {
            Some(mut tensors) => {
                tensors.iter_mut().try_for_each(|tensor| convert(tensor).map(|converted| *tensor = converted))?;
                if self.is_inward { Value::new(Sequence::new(tensors)?) } else { Value::new(tensors) }
            }
            None => value.as_tensor().map_or(Ok(value.clone()), |tensor| convert(tensor).map(Value::from))?,
        };
        cx.set_output(0, output);
        Ok(())
    }
}
