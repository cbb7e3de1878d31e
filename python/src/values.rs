//! The inputs and outputs of runs: arrays, lists for sequences, dictionaries for maps, and `None` for an empty optional.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use ringmail::{DType, Map, Tensor, Value, ValueKind};

use crate::convert::{Sharing, to_array, to_tensor};
use crate::error::{raise, unsupported};

/// What the model declares of an input.
pub type Declared = (ValueKind, Option<DType>);

fn each<T>(list: &Bound<'_, PyAny>, convert: impl Fn(&Bound<'_, PyAny>) -> PyResult<T>) -> PyResult<Vec<T>> {
    list.try_iter()?.map(|item| convert(&item?)).collect()
}

pub fn to_value(object: &Bound<'_, PyAny>, (kind, dtype): Declared) -> PyResult<Value> {
    let tensor = |object: &Bound<'_, PyAny>| to_tensor(object, dtype, Sharing::Borrow);
    let map = |object: &Bound<'_, PyAny>, keys| {
        let entries = object.cast::<PyDict>()?;
        Map::new(to_tensor(&entries.keys(), Some(keys), Sharing::Borrow)?, tensor(&entries.values())?).map_err(raise)
    };
    Ok(match kind {
        ValueKind::Sequence => Value::new(each(object, tensor)?),
        // ONNX Runtime takes a list of one map too, as scikit-learn's users have their rows.
        ValueKind::Map { keys } => match object.cast::<PyList>() {
            Ok(list) if list.len() == 1 => Value::new(map(&list.get_item(0)?, keys)?),
            _ => Value::new(map(object, keys)?),
        },
        ValueKind::SequenceOfMaps { keys } => Value::new(each(object, |item| map(item, keys))?),
        _ => tensor(object)?.into(),
    })
}

fn to_list<'py>(py: Python<'py>, vector: &Tensor) -> PyResult<Bound<'py, PyList>> {
    match vector.dtype() {
        DType::F32 => PyList::new(py, vector.as_slice::<f32>().map_err(raise)?),
        DType::I64 => PyList::new(py, vector.as_slice::<i64>().map_err(raise)?),
        DType::String => PyList::new(py, vector.as_slice::<String>().map_err(raise)?),
        _ => Ok(to_array(py, vector.clone())?.call_method0("tolist")?.cast_into()?),
    }
}

fn to_dict<'py>(py: Python<'py>, map: &Map) -> PyResult<Bound<'py, PyAny>> {
    let dict = PyDict::new(py);
    to_list(py, map.keys())?
        .iter()
        .zip(to_list(py, map.values())?)
        .try_for_each(|(key, value)| dict.set_item(key, value))?;
    Ok(dict.into_any())
}

pub fn from_value(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    let value = match value.try_into_inner() {
        Ok(tensor) => return to_array(py, tensor),
        Err(other) => other,
    };
    if let Some(tensors) = value.get::<Vec<Tensor>>().cloned() {
        // A tensor that nothing else shares is handed over with no copy.
        drop(value);
        tensors.into_iter().map(|tensor| to_array(py, tensor)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
    } else if let Some(maps) = value.get::<Vec<Map>>() {
        maps.iter().map(|map| to_dict(py, map)).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
    } else if let Some(map) = value.get::<Map>() {
        to_dict(py, map)
    } else if value.get::<()>().is_some() {
        Ok(py.None().into_bound(py))
    } else {
        Err(unsupported(format!("an output holds {}, which has no form in Python", value.type_name())))
    }
}
