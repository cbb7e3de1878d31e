//! Descriptions of the types of values.

use std::ffi::{CString, c_char};

use ort_sys::ONNXTensorElementDataType::{self as ElementType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED};
use ort_sys::{
    ONNXType, OrtApi, OrtMapTypeInfo, OrtOptionalTypeInfo, OrtSequenceTypeInfo,
    OrtTensorTypeAndShapeInfo as OrtTensorInfo, OrtTypeInfo,
};

use crate::c::{Handle, Out, entries, release, slice, write_all};

#[derive(Clone)]
pub(crate) enum TypeInfo {
    Tensor(TensorInfo),
    /// With the type of its items.
    Sequence(Box<TypeInfo>),
    Map(MapInfo),
    Optional(Box<TypeInfo>),
}

#[derive(Clone)]
pub(crate) struct TensorInfo {
    pub element: ElementType,
    /// A free one is -1.
    pub dims: Vec<i64>,
    /// The names of the dimensions. Those past its end have none.
    pub names: Vec<CString>,
}

#[derive(Clone)]
pub(crate) struct MapInfo {
    pub key: ElementType,
    pub value: ElementType,
}

impl Handle<OrtTypeInfo> for TypeInfo {}
/// A sequence or an optional is described by the type of what it holds.
impl Handle<OrtOptionalTypeInfo> for TypeInfo {}
impl Handle<OrtSequenceTypeInfo> for TypeInfo {}
impl Handle<OrtTensorInfo> for TensorInfo {}
impl Handle<OrtMapTypeInfo> for MapInfo {}

impl TensorInfo {
    pub fn new(element: ElementType, dims: &[i64]) -> TensorInfo {
        TensorInfo { element, dims: dims.into(), names: Vec::new() }
    }

    pub fn unknown() -> TensorInfo {
        TensorInfo::new(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, &[])
    }
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseTypeInfo = release::<TypeInfo, _>;
    api.ReleaseTensorTypeAndShapeInfo = release::<TensorInfo, _>;
    entries! { api;
        fn GetOnnxTypeFromTypeInfo(info: &'a TypeInfo, out: Out<'a, ONNXType>) {
            out.set(match info {
                TypeInfo::Tensor(_) => ONNXType::ONNX_TYPE_TENSOR,
                TypeInfo::Sequence(_) => ONNXType::ONNX_TYPE_SEQUENCE,
                TypeInfo::Map(_) => ONNXType::ONNX_TYPE_MAP,
                TypeInfo::Optional(_) => ONNXType::ONNX_TYPE_OPTIONAL,
            });
        }
        fn CastTypeInfoToTensorInfo(info: &'a TypeInfo, out: Out<'a, *const OrtTensorInfo>) {
            if let TypeInfo::Tensor(tensor) = info { out.lend(tensor) } else { out.set(std::ptr::null()) }
        }
        fn CastTypeInfoToSequenceTypeInfo(info: &'a TypeInfo, out: Out<'a, *const OrtSequenceTypeInfo>) {
            if let TypeInfo::Sequence(item) = info { out.lend(&**item) } else { out.set(std::ptr::null()) }
        }
        fn CastTypeInfoToMapTypeInfo(info: &'a TypeInfo, out: Out<'a, *const OrtMapTypeInfo>) {
            if let TypeInfo::Map(map) = info { out.lend(map) } else { out.set(std::ptr::null()) }
        }
        fn GetSequenceElementType(item: &'a TypeInfo, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(item.clone());
        }
        fn CastTypeInfoToOptionalTypeInfo(info: &'a TypeInfo, out: Out<'a, *const OrtOptionalTypeInfo>) {
            if let TypeInfo::Optional(held) = info { out.lend(&**held) } else { out.set(std::ptr::null()) }
        }
        fn GetOptionalContainedTypeInfo(held: &'a TypeInfo, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(held.clone());
        }
        fn GetMapKeyType(map: &'a MapInfo, out: Out<'a, ElementType>) {
            out.set(map.key);
        }
        fn GetMapValueType(map: &'a MapInfo, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(TypeInfo::Tensor(TensorInfo::new(map.value, &[])));
        }
        fn CreateTensorTypeAndShapeInfo(out: Out<'a, *mut OrtTensorInfo>) {
            out.give(TensorInfo::unknown());
        }
        fn SetTensorElementType(info: &'a mut TensorInfo, element: ElementType) {
            info.element = element;
        }
        fn SetDimensions(info: &'a mut TensorInfo, dims: *const i64, len: usize) {
            // SAFETY: there are `len` dimensions.
            info.dims = unsafe { slice(dims, len) }.into();
        }
        fn GetTensorElementType(info: &'a TensorInfo, out: Out<'a, ElementType>) {
            out.set(info.element);
        }
        fn GetDimensionsCount(info: &'a TensorInfo, out: Out<'a, usize>) {
            out.set(info.dims.len());
        }
        fn GetDimensions(info: &'a TensorInfo, out: *mut i64, len: usize) {
            // SAFETY: the array has room for `len`.
            unsafe { write_all(out, len, info.dims.iter().copied()) }
        }
        fn GetSymbolicDimensions(info: &'a TensorInfo, out: *mut *const c_char, len: usize) {
            let names = info.names.iter().map(|name| name.as_ptr()).chain(std::iter::repeat(c"".as_ptr()));
            // SAFETY: the array has room for `len`.
            unsafe { write_all(out, len, names) }
        }
    }
}
