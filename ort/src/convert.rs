//! Between the engine's types and values, and those of the C API.

use std::collections::HashMap;

use ort_sys::ONNXTensorElementDataType::{self as ElementType, *};
use ringmail::{BlobInfo, DType, Dimension, Tensor, Value};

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
    /// Two vectors of one length.
    Map {
        keys: Tensor,
        values: Tensor,
    },
}

impl Data {
    pub fn from_engine(value: Value) -> Result<Data> {
        let unsupported = |value: Value| Status::unsupported(format!("outputs that hold {}", value.type_name()));
        value.try_into_inner().map(Data::Tensor).map_err(unsupported)
    }

    pub fn into_engine(self) -> Result<Value> {
        match self {
            Data::Tensor(tensor) => Ok(tensor.into()),
            Data::Sequence(_) | Data::Map { .. } => Err(Status::unsupported("sequences and maps as inputs")),
        }
    }

    pub fn type_info(&self) -> TypeInfo {
        match self {
            Data::Tensor(it) => TypeInfo::Tensor(TensorInfo::new(element_type(it.dtype()), &dims(it.shape()))),
            Data::Sequence(items) => {
                let item = items.first().map_or(TypeInfo::Tensor(TensorInfo::unknown()), Data::type_info);
                TypeInfo::Sequence(Box::new(item))
            }
            Data::Map { keys, values } => {
                TypeInfo::Map(MapInfo { key: element_type(keys.dtype()), value: element_type(values.dtype()) })
            }
        }
    }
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
    TypeInfo::Tensor(TensorInfo { element, dims, names })
}
