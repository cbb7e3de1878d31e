//! How sequences and maps lie in NumPy's files, which hold only arrays.
//!
//! The tensors of a sequence `s` are `s/0`, `s/1` and so on. A map `m` is `m/keys` and `m/values`. A sequence of maps that all have
//! the same keys is stored as one map is, with a row of values for each.

use std::collections::BTreeMap;

use ringmail::{DType, Graph, Map, Tensor, Value, ValueKind};

use crate::failure::{Outcome, failed, refused};

pub type Values = BTreeMap<String, Value>;

/// The values of all maps as a matrix, if they have the same keys and hold floats.
fn stacked(maps: &[Map]) -> Option<Tensor> {
    let rows = maps.iter().map(|map| map.values().as_slice::<f32>().ok().filter(|_| map.keys() == maps[0].keys()));
    Tensor::new([maps.len(), maps.first()?.keys().len()], rows.collect::<Option<Vec<_>>>()?.concat()).ok()
}

/// The arrays that stand for an output. An optional with no value has none.
pub fn arrays_of(name: &str, value: &Value) -> Outcome<Vec<(String, Tensor)>> {
    let pair = |name: &str, keys: &Tensor, values| {
        [(format!("{name}/keys"), keys.clone()), (format!("{name}/values"), values)]
    };
    let of_map = |name: &str, map: &Map| pair(name, map.keys(), map.values().clone());
    Ok(if let Some(tensor) = value.as_tensor() {
        vec![(name.into(), tensor.clone())]
    } else if let Some(tensors) = value.get::<Vec<Tensor>>() {
        tensors.iter().enumerate().map(|(at, tensor)| (format!("{name}/{at}"), tensor.clone())).collect()
    } else if let Some(map) = value.get::<Map>() {
        of_map(name, map).into()
    } else if let Some(maps) = value.get::<Vec<Map>>() {
        match stacked(maps) {
            Some(values) => pair(name, maps[0].keys(), values).into(),
            None => maps.iter().enumerate().flat_map(|(at, map)| of_map(&format!("{name}/{at}"), map)).collect(),
        }
    } else if value.get::<()>().is_some() {
        Vec::new()
    } else {
        return Err(failed(format!("output `{name}` is a {}; expected a tensor", value.type_name())));
    })
}

/// Puts together the sequences and maps that a model declares as inputs. The other arrays stay as they are.
pub fn values_of(mut arrays: BTreeMap<String, Tensor>, graph: &Graph) -> Outcome<Values> {
    let mut values = Values::new();
    for input in graph.declared_inputs() {
        let name = input.name();
        let mut take = |part: &dyn std::fmt::Display| arrays.remove(&format!("{name}/{part}"));
        let value = match input.kind() {
            ValueKind::Sequence => {
                let tensors = Vec::from_iter((0usize..).map_while(|at| take(&at)));
                (!tensors.is_empty()).then(|| Value::new(tensors))
            }
            ValueKind::Map { .. } => {
                let map = take(&"keys").zip(take(&"values")).map(|(keys, values)| Map::new(keys, values));
                map.transpose().map_err(|error| refused(format!("the input `{name}`: {error}")))?.map(Value::new)
            }
            _ => None,
        };
        values.extend(value.map(|value| (name.into(), value)));
    }
    values.extend(arrays.into_iter().map(|(name, tensor)| (name, tensor.into())));
    Ok(values)
}

/// No array from a file has that type, and the command converts none.
pub fn refuse_brain_floats(graph: &Graph, arrays: &BTreeMap<String, Tensor>) -> Outcome {
    let given = graph.declared_inputs().find(|it| it.dtype() == Some(DType::BF16) && arrays.contains_key(it.name()));
    given.map_or(Ok(()), |input| {
        Err(refused(format!("the input `{}` must be bfloat16, which NumPy's files cannot hold", input.name())))
    })
}
