//! Between the engine's types and values, and those of the C API.

use std::collections::HashMap;

use ort_sys::ONNXTensorElementDataType::{self as ElementType, *};
use ringmail::{BlobInfo, DType, Dimension, Map, Tensor, Value, ValueKind};

use crate::c;
use crate::status::{Result, Status};
use crate::types::{MapInfo, TensorInfo, TypeInfo};

const ELEMENT_TYPES: [(DType, ElementType); 14] = [
    (DType::F32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
    (DType::F64, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE),
    (DType::F16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
    (DType::BF16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
    (DType::I8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8),
    (DType::I16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16),
    (DType::I32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32),
    (DType::I64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
    (DType::U8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8),
    (DType::U16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16),
    (DType::U32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32),
    (DType::U64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64),
    (DType::Bool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL),
    (DType::String, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING),
];

pub(crate) fn element_type(dtype: DType) -> ElementType {
    ELEMENT_TYPES.iter().find(|pair| pair.0 == dtype).map_or(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, |pair| pair.1)
}

pub(crate) fn dtype(element: ElementType) -> Result<DType> {
    let pair = ELEMENT_TYPES.iter().find(|pair| pair.1 == element);
    pair.map(|pair| pair.0).ok_or_else(|| Status::unsupported(format!("tensors of {element:?}")))
}

pub(crate) fn dims(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

/// What a value of the C API holds at one instant.
#[derive(Clone)]
pub(crate) enum Data {
    Tensor(Tensor),
    Sequence(Vec<Data>),
    Map(Map),
    /// An optional with no value.
    Nothing,
}

impl Data {
    pub fn from_engine(value: Value) -> Result<Data> {
        if let Some(tensors) = value.get::<Vec<Tensor>>() {
            Ok(Data::Sequence(tensors.iter().cloned().map(Data::Tensor).collect()))
        } else if let Some(maps) = value.get::<Vec<Map>>() {
            Ok(Data::Sequence(maps.iter().cloned().map(Data::Map).collect()))
        } else if let Some(map) = value.get::<Map>() {
            Ok(Data::Map(map.clone()))
        } else if value.get::<()>().is_some() {
            Ok(Data::Nothing)
        } else {
            let unsupported = |value: Value| Status::unsupported(format!("outputs that hold {}", value.type_name()));
            value.try_into_inner().map(Data::Tensor).map_err(unsupported)
        }
    }

    pub fn into_engine(self) -> Result<Value> {
        let items = match self {
            Data::Tensor(tensor) => return Ok(tensor.into()),
            Data::Map(map) => return Ok(Value::new(map)),
            Data::Nothing => return Ok(Value::new(())),
            Data::Sequence(items) => items,
        };
        let (mut tensors, mut maps) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Data::Tensor(tensor) if maps.is_empty() => tensors.push(tensor),
                Data::Map(map) if tensors.is_empty() => maps.push(map),
                _ => return Err(Status::invalid("a sequence must hold only tensors or only maps")),
            }
        }
        Ok(if maps.is_empty() { Value::new(tensors) } else { Value::new(maps) })
    }

    pub fn type_info(&self) -> TypeInfo {
        match self {
            Data::Tensor(it) => TypeInfo::Tensor(TensorInfo::new(element_type(it.dtype()), &dims(it.shape()))),
            Data::Sequence(items) => {
                let item = items.first().map_or(TypeInfo::Tensor(TensorInfo::unknown()), Data::type_info);
                TypeInfo::Sequence(Box::new(item))
            }
            Data::Map(map) => map_type(map.keys().dtype(), map.values().dtype()),
            Data::Nothing => TypeInfo::Optional(Box::new(TypeInfo::Tensor(TensorInfo::unknown()))),
        }
    }
}

fn map_type(keys: DType, values: DType) -> TypeInfo {
    TypeInfo::Map(MapInfo { key: element_type(keys), value: element_type(values) })
}

/// `sizes` fixes free dimensions by their names.
pub(crate) fn declared_type(blob: BlobInfo<'_>, sizes: &HashMap<String, i64>) -> TypeInfo {
    let dimension = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => (*size as i64, c::text("")),
        Dimension::Free(name) => sizes.get(name).map_or_else(|| (-1, c::text(name)), |&size| (size, c::text(""))),
        _ => (-1, c::text("")),
    };
    let (dims, names) = blob.shape().unwrap_or_default().iter().map(dimension).unzip();
    let element = blob.dtype().map_or(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, element_type);
    let tensor = TypeInfo::Tensor(TensorInfo { element, dims, names });
    // `ort` panics at a map whose values have no type.
    let map = |keys| map_type(keys, blob.dtype().unwrap_or(DType::F32));
    let present = match blob.kind() {
        ValueKind::Sequence => TypeInfo::Sequence(Box::new(tensor)),
        ValueKind::Map { keys } => map(keys),
        ValueKind::SequenceOfMaps { keys } => TypeInfo::Sequence(Box::new(map(keys))),
        _ => tensor,
    };
    if blob.is_optional() { TypeInfo::Optional(Box::new(present)) } else { present }
}
