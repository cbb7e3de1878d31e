//! Between the engine's types and tensors, and Python's.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::time::Duration;

use numpy::npyffi::{_PyArray_GET_ITEM_DATA, NPY_ARRAY_WRITEABLE, NpyTypes, get_type_object};
use numpy::prelude::*;
use numpy::{PY_ARRAY_API, PyArrayDescr, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyFloat, PyInt, PyList, PyString, PyTuple};
use ringmail::{BlobInfo, DType, Dimension, Tensor, ValueKind};

use crate::error::{invalid, raise, unsupported};

/// The types that NumPy has itself, each with the letter of its kind.
const NUMBERS: [(DType, u8); 12] = [
    (DType::F32, b'f'),
    (DType::I64, b'i'),
    (DType::F64, b'f'),
    (DType::F16, b'f'),
    (DType::I8, b'i'),
    (DType::I16, b'i'),
    (DType::I32, b'i'),
    (DType::U8, b'u'),
    (DType::U16, b'u'),
    (DType::U32, b'u'),
    (DType::U64, b'u'),
    (DType::Bool, b'b'),
];

/// A smaller input is copied. That is quicker than lending it, and the engine may keep small values to compare later ones with.
const LENT_FROM_BYTES: usize = 16 << 10;

fn numpy(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static NUMPY: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(NUMPY.get_or_try_init(py, || py.import("numpy").map(Bound::unbind))?.bind(py))
}

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; NUMBERS.len()] = [const { PyOnceLock::new() }; NUMBERS.len()];
    if let Some(index) = NUMBERS.iter().position(|number| number.0 == dtype) {
        let known = KNOWN[index].get_or_try_init(py, || PyArrayDescr::new(py, dtype.name()).map(Bound::unbind))?;
        return Ok(known.bind(py).clone());
    }
    if dtype == DType::String {
        return Ok(PyArrayDescr::object(py));
    }
    let missing = |_| unsupported(format!("arrays of {dtype} need the package ml_dtypes"));
    PyArrayDescr::new(py, py.import("ml_dtypes").map_err(missing)?.getattr(dtype.name())?)
}

fn dtype_of(descriptor: &Bound<'_, PyArrayDescr>) -> PyResult<DType> {
    let (kind, size) = (descriptor.kind(), descriptor.itemsize());
    match NUMBERS.iter().find(|number| (number.1, number.0.size()) == (kind, size)) {
        Some(number) => Ok(number.0),
        None if b"OSTU".contains(&kind) => Ok(DType::String),
        None if descriptor.getattr("name")?.eq(DType::BF16.name())? => Ok(DType::BF16),
        None => Err(invalid(format!("no tensor can hold {descriptor}"))),
    }
}

/// The memory of a row-major array, which this keeps alive. If it is dropped without the GIL, pyo3 lets go of the array later.
struct Memory {
    _array: Py<PyUntypedArray>,
    start: *const u8,
    len: usize,
}

// SAFETY: the bytes are only read, and the manual tells callers not to write to an input during its run.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: an array has at least a byte of memory, and NumPy does not move that of one with another reference to it.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

/// Whether a tensor may go on reading an array's own memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    Borrow,
    Copy,
}

fn text(item: &Bound<'_, PyAny>) -> PyResult<String> {
    match item.cast::<PyBytes>() {
        Ok(bytes) => String::from_utf8(bytes.as_bytes().into()).map_err(invalid),
        Err(_) => Ok(item.str()?.to_str()?.into()),
    }
}

/// Python's own numbers, texts and lists have no element type, and so get the `declared` one. An array is never converted.
pub fn to_tensor(object: &Bound<'_, PyAny>, declared: Option<DType>, sharing: Sharing) -> PyResult<Tensor> {
    let py = object.py();
    let Ok(array) = object.cast::<PyUntypedArray>() else {
        let is_untyped = object.is_instance_of::<PyList>()
            || object.is_instance_of::<PyTuple>()
            || object.is_instance_of::<PyInt>()
            || object.is_instance_of::<PyFloat>()
            || object.is_instance_of::<PyString>();
        let dtype = declared.filter(|_| is_untyped).map(|dtype| descriptor(py, dtype)).transpose()?;
        return to_tensor(&numpy(py)?.call_method1("asarray", (object, dtype))?, None, sharing);
    };
    let dtype = dtype_of(&array.dtype())?;
    if dtype == DType::String {
        let shape = array.shape().to_vec();
        let items = numpy(py)?.call_method1("asarray", (array,))?.call_method0("ravel")?.call_method0("tolist")?;
        let texts = items.try_iter()?.map(|item| text(&item?)).collect::<PyResult<_>>()?;
        return Tensor::new(shape, texts).map_err(raise);
    }
    if !array.is_c_contiguous() || !array.is_aligned() || array.dtype().is_native_byteorder() == Some(false) {
        let tidy = numpy(py)?.call_method1("require", (array, descriptor(py, dtype)?, "CAE"))?;
        return to_tensor(&tidy, None, sharing);
    }
    // SAFETY: it is an array, and the GIL is held.
    let start = unsafe { (*_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() };
    let memory = Memory { _array: array.clone().unbind(), start, len: array.len() * dtype.size() };
    if sharing == Sharing::Borrow && memory.len >= LENT_FROM_BYTES {
        return Tensor::from_owner(dtype, array.shape(), memory).map_err(raise);
    }
    let mut copy = Tensor::zeros(dtype, array.shape()).map_err(raise)?;
    if memory.len > 0 {
        copy.as_mut_bytes().map_err(raise)?.copy_from_slice(memory.as_ref());
    }
    Ok(copy)
}

/// The base of an output's array, which keeps its memory.
#[pyclass(frozen, module = "ringmail._native")]
struct Owner(#[expect(dead_code, reason = "it is kept to be dropped")] Tensor);

pub fn to_array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let descriptor = descriptor(py, tensor.dtype())?;
    if tensor.dtype() == DType::String {
        let flat = numpy(py)?.call_method1("array", (tensor.as_slice::<String>().map_err(raise)?, descriptor))?;
        return flat.call_method1("reshape", (PyTuple::new(py, tensor.shape())?,));
    }
    if tensor.is_empty() {
        return numpy(py)?.call_method1("empty", (PyTuple::new(py, tensor.shape())?, descriptor));
    }
    // This copies a tensor that is also a weight or an input, since the caller may write to the array.
    let start = tensor.as_mut_bytes().map_err(raise)?.as_mut_ptr();
    let (rank, dims) = (tensor.shape().len().try_into().unwrap_or(c_int::MAX), tensor.shape().as_ptr());
    // SAFETY: NumPy only reads the sizes, which fit in an `isize` as the elements do, and takes the references that it is given.
    // The elements are of the descriptor's type, and the array's base is the only thing that holds them.
    unsafe {
        let (class, descriptor) = (get_type_object(py, NpyTypes::PyArray_Type), descriptor.into_dtype_ptr());
        let (dims, start, flags) = (dims.cast_mut().cast(), start.cast(), NPY_ARRAY_WRITEABLE);
        let array =
            PY_ARRAY_API.PyArray_NewFromDescr(py, class, descriptor, rank, dims, null_mut(), start, flags, null_mut());
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), Bound::new(py, Owner(tensor))?.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| invalid(format!("{seconds} is not a time in seconds")))
}

/// A size, the name of a free one, or nothing.
#[derive(IntoPyObject)]
pub enum Size {
    Fixed(usize),
    Named(Option<String>),
}

/// The name, type and shape of an input or an output, as ONNX Runtime puts them.
pub type Declaration = (String, String, Vec<Size>);

pub fn declaration(blob: BlobInfo<'_>) -> Declaration {
    let name = |dtype| match dtype {
        DType::F32 => "float",
        DType::F64 => "double",
        other => other.name(),
    };
    let tensor = format!("tensor({})", blob.dtype().map_or("undefined", name));
    let (present, shape) = match blob.kind() {
        ValueKind::Sequence => (format!("seq({tensor})"), None),
        ValueKind::Map { keys } => (format!("map({},{tensor})", name(keys)), None),
        ValueKind::SequenceOfMaps { keys } => (format!("seq(map({},{tensor}))", name(keys)), None),
        _ => (tensor, blob.shape()),
    };
    let kind = if blob.is_optional() { format!("optional({present})") } else { present };
    let size = |dimension: &Dimension| match dimension {
        Dimension::Fixed(size) => Size::Fixed(*size),
        Dimension::Free(name) if !name.is_empty() => Size::Named(Some(name.clone())),
        _ => Size::Named(None),
    };
    (blob.name().into(), kind, shape.unwrap_or_default().iter().map(size).collect())
}
