//! The ops that take or give maps: `ZipMap`, `DictVectorizer` and `CastMap`.

use ringmail_devices::{DType, Map, Tensor, fallible};

use super::{deduce_rows_of, float_rows_of, schema};
use crate::builtin::Cast;
use crate::checks::tables::{Table, pick, required_list_arg};
use crate::checks::{choice_arg, count_arg};
use crate::facts::{Axis, Deduced, FactContext};
use crate::{ContextInternals, Op, OpContext, OpError, OpResult, Registry, exec};

/// About what a map takes beside its values.
const MAP_BYTES: usize = 320;

pub(super) fn register(registry: &mut Registry) {
    let zip = schema(1, "Gives each row as a map from labels to scores.", "classlabels_int64s classlabels_strings");
    registry.add("ZipMap", zip, |spec| {
        let labels = required_list_arg(spec.args, &["classlabels_int64s", "classlabels_strings"])?;
        Map::new(labels.clone(), labels.clone())?;
        Ok(Zip(labels))
    });
    let summary = "Gives a row with a map's value for each word of a vocabulary, or zero.";
    registry.add("DictVectorizer", schema(1, summary, "int64_vocabulary string_vocabulary"), |spec| {
        let words = required_list_arg(spec.args, &["int64_vocabulary", "string_vocabulary"])?;
        Ok(Vectorise { table: Table::new(&words)?, width: words.len() })
    });
    let summary = "Gives a row of a map's values, in the order of its keys or at the positions that those name.";
    registry.add("CastMap", schema(1, summary, "cast_to map_form max_map"), |spec| {
        let types = [("TO_FLOAT", DType::F32), ("TO_STRING", DType::String), ("TO_INT64", DType::I64)];
        let is_sparse = choice_arg(spec.args, "map_form", &[("DENSE", false), ("SPARSE", true)])?;
        let width = Some(count_arg(spec.args, "max_map", 0)?.unwrap_or(1)).filter(|_| is_sparse);
        Ok(CastMap { to: choice_arg(spec.args, "cast_to", &types)?, width })
    });
}

struct Zip(Tensor);

impl Op for Zip {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (scores, rows) = float_rows_of(cx, self.0.len())?;
        let bytes = rows.saturating_mul(MAP_BYTES + 4 * self.0.len());
        cx.host().memory().tensor_limit().check_scratch(format_args!("{rows} maps"), bytes)?;
        let (mut maps, mut meter) = (fallible::with_capacity::<Vec<Map>>(rows)?, cx.stop().meter());
        for row in scores.as_slice::<f32>()?.chunks(self.0.len()) {
            meter.spend(MAP_BYTES + row.len())?;
            maps.push(Map::new(self.0.clone(), fallible::collect(row.iter().copied())?.into())?);
        }
        cx.set_output(0, maps);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        deduce_rows_of(cx, self.0.len()).map(drop)
    }
}

/// A row of `width` with each of `values` at its place, unless that lies outside.
fn spread(cx: &OpContext<'_>, values: &Tensor, places: impl Iterator<Item = usize>, width: usize) -> OpResult<Tensor> {
    cx.host().memory().tensor_limit().check(DType::I64, &[2, width])?;
    let mut sources = fallible::filled(None, width)?;
    places.enumerate().filter(|&(_, place)| place < width).for_each(|(source, place)| sources[place] = Some(source));
    pick(cx, values, &[1, width], &|at| sources[at])
}

struct Vectorise {
    table: Table,
    width: usize,
}

impl Op for Vectorise {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let map = cx.get::<Map>(0)?;
        let places = self.table.find(cx, map.keys())?;
        let row = spread(cx, map.values(), places.into_iter().map(|place| place as usize), self.width)?;
        cx.set_output(0, row);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_axes(0, [Axis::UNIT, Axis::mixed(self.width)])
    }
}

struct CastMap {
    to: DType,
    /// The length of the row, if keys are positions in it.
    width: Option<usize>,
}

impl Op for CastMap {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let map = cx.get::<Map>(0)?;
        let keys =
            map.keys().as_slice::<i64>().map_err(|_| OpError::input(0, "has strings as keys, expected int64"))?;
        let cast = exec::call(&Cast { to: self.to }, 0, &[map.values().clone().into()], 1, cx.host())?;
        let values = cast[0].as_tensor().ok_or_else(|| OpError::new("a cast gave no tensor"))?;
        let row = match self.width {
            Some(_) if keys.iter().any(|&key| key < 0) => return Err(OpError::input(0, "has a negative key")),
            Some(width) => spread(cx, values, keys.iter().map(|&key| key as usize), width)?,
            None => {
                let mut order = fallible::collect(0..keys.len())?;
                order.sort_unstable_by_key(|&at| keys[at]);
                pick(cx, values, &[1, keys.len()], &|at| Some(order[at]))?
            }
        };
        cx.set_output(0, row);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, Some(self.to));
        cx.set_axes(0, [Axis::UNIT, self.width.map_or_else(|| cx.computed(), Axis::mixed)])
    }
}
