//! `LabelEncoder`, `CategoryMapper` and `OneHotEncoder`.

use ringmail_devices::{DType, Shape, Tensor};

use super::schema;
use crate::checks::bad_arg;
use crate::checks::tables::{ABSENT, Table, check_len, list_arg, pick, required_list_arg};
use crate::cpu::elementwise::cast::converted;
use crate::cpu::elementwise::{for_each_row, produce};
use crate::facts::{Axis, Deduced, FactContext};
use crate::{Args, Op, OpContext, OpError, OpResult, Registry};

pub(super) fn register(registry: &mut Registry) {
    let names = "keys_floats keys_int64s keys_strings keys_tensor values_floats values_int64s values_strings \
        values_tensor default_float default_int64 default_string default_tensor classes_strings first_equal";
    registry.add("LabelEncoder", schema(1, "Replaces each element by its value in a table.", names), |spec| {
        if let Some(classes) = list_arg(spec.args, &["classes_strings"])? {
            return Encoder::both_ways(spec.args, &classes, &Vec::from_iter(0..classes.len() as i64).into());
        }
        let keys = required_list_arg(spec.args, &["keys_tensor", "keys_int64s", "keys_floats", "keys_strings"])?;
        let values = ["values_tensor", "values_int64s", "values_floats", "values_strings"];
        Ok(Encoder(vec![Mapping::new(spec.args, &keys, &required_list_arg(spec.args, &values)?)?]))
    });
    let names = "cats_int64s cats_strings default_int64 default_string";
    registry.add("CategoryMapper", schema(1, "Turns strings into integers or back, by a table.", names), |spec| {
        let [texts, numbers] = ["cats_strings", "cats_int64s"].map(|name| required_list_arg(spec.args, &[name]));
        Encoder::both_ways(spec.args, &texts?, &numbers?)
    });
    let summary = "Gives each element a row of zeros with a 1 for its category.";
    registry.add("OneHotEncoder", schema(1, summary, "cats_int64s cats_strings zeros"), |spec| {
        let categories = required_list_arg(spec.args, &["cats_int64s", "cats_strings"])?;
        let allows_others = spec.args.flag("zeros")? != Some(false);
        Ok(OneHot { table: Table::new(&categories)?, width: categories.len(), allows_others })
    });
}

struct Mapping {
    table: Table,
    /// The last is for elements that are no key.
    values: Tensor,
}

impl Mapping {
    fn new(args: &Args, keys: &Tensor, values: &Tensor) -> OpResult<Mapping> {
        check_len("values", values.len(), keys.len())?;
        let (name, standard): (_, Tensor) = match values.dtype() {
            DType::String => ("default_string", vec![String::from("_Unused")].into()),
            DType::F32 | DType::F64 => ("default_float", vec![-0f32].into()),
            _ => ("default_int64", vec![-1i64].into()),
        };
        let default = list_arg(args, &["default_tensor", name])?.unwrap_or(standard);
        check_len("default_tensor", default.len(), 1)?;
        let default =
            converted(&default, values.dtype()).map_err(|_| bad_arg(name, default.dtype(), values.dtype()))?;
        let mut all = Tensor::zeros(values.dtype(), [values.len() + 1])?;
        if values.dtype() == DType::String {
            all = [values.as_slice::<String>()?, default.as_slice()?].concat().into();
        } else {
            all.as_mut_bytes()?.copy_from_slice(&[values.as_bytes()?, default.as_bytes()?].concat());
        }
        let table = if args.flag("first_equal")? == Some(true) { Table::of_first_equal } else { Table::new };
        Ok(Mapping { table: table(keys)?, values: all })
    }
}

/// It has one mapping, or one for strings and one for numbers.
struct Encoder(Vec<Mapping>);

impl Encoder {
    fn both_ways(args: &Args, texts: &Tensor, numbers: &Tensor) -> OpResult<Encoder> {
        Ok(Encoder(vec![Mapping::new(args, texts, numbers)?, Mapping::new(args, numbers, texts)?]))
    }

    fn mapping_for(&self, dtype: DType) -> &Mapping {
        self.0.iter().find(|mapping| mapping.table.holds_text() == (dtype == DType::String)).unwrap_or(&self.0[0])
    }
}

impl Op for Encoder {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let input = cx.input(0)?;
        let Mapping { table, values } = self.mapping_for(input.dtype());
        let found = table.find(cx, input)?;
        let output = pick(cx, values, input.shape(), &|at| Some((found[at] as usize).min(values.len() - 1)))?;
        cx.set_output(0, output);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        let Some(dtype) = cx.dtype(0) else { return cx.set_pointwise(None) };
        let Mapping { table, values } = self.mapping_for(dtype);
        table.check(dtype)?;
        cx.set_pointwise(Some(values.dtype()))
    }
}

struct OneHot {
    table: Table,
    width: usize,
    /// Whether an element of no category gets zeros, and does not fail the op.
    allows_others: bool,
}

impl Op for OneHot {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let found = self.table.find(cx, cx.input(0)?)?;
        if let Some(at) = found.iter().position(|&category| category == ABSENT && !self.allows_others) {
            return Err(OpError::input(0, format!("has an unknown category as its element {at}")));
        }
        let shape: Shape = cx.input(0)?.shape().iter().copied().chain([self.width]).collect();
        produce(cx, 0, &shape, |cx, output| {
            for_each_row(cx, output, self.width, |at, row: &mut [f32]| {
                row.fill(0.0);
                row.get_mut(found[at] as usize).into_iter().for_each(|hot| *hot = 1.0);
            })
        })
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, Some(DType::F32));
        cx.dtype(0).map_or(Ok(()), |dtype| self.table.check(dtype))?;
        let mut axes = cx.all_axes(0)?;
        axes.push(Axis::mixed(self.width));
        cx.set_axes(0, axes)
    }
}
