//! Values: tensors, whose elements the caller reads and writes where they lie, and sequences and maps of them.

use std::ffi::c_int;
use std::sync::Arc;

use ort_sys::{ONNXType, OrtApi, OrtTypeInfo, OrtValue};
use parking_lot::Mutex;
use ringmail::{DType, Map, Tensor};

use crate::c::{Handle, Ignored, Out, entries, list, release, slice};
use crate::convert::{self, Data};
use crate::status::{Result, Status};
use crate::types::{TensorInfo, TypeInfo};

/// Clones share a tensor's elements, as a binding does with its caller.
#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Arc<Dense>),
    Collection(Data),
}

impl Handle<OrtValue> for Value {}

pub(crate) struct Dense {
    pub dtype: DType,
    pub dims: Vec<i64>,
    elements: Elements,
}

enum Elements {
    /// The owner is `None` for the caller's memory. Otherwise nothing else shared it when `start` was taken.
    Numbers {
        start: *mut u8,
        len: usize,
        owner: Option<Tensor>,
    },
    Strings(Mutex<Tensor>),
}

// SAFETY: the elements are plain numbers, and the caller may not write them while anything else uses them.
unsafe impl Send for Dense {}
// SAFETY: as above.
unsafe impl Sync for Dense {}

pub(crate) fn shape(dims: &[i64]) -> Result<Vec<usize>> {
    let sizes: Option<_> = dims.iter().map(|&size| usize::try_from(size).ok()).collect();
    sizes.ok_or_else(|| Status::invalid(format!("the shape {dims:?} has a negative size")))
}

impl Dense {
    /// This copies a tensor that is also a weight or an input, since the caller may write to it.
    fn own(mut tensor: Tensor) -> Result<Dense> {
        let (dtype, dims) = (tensor.dtype(), convert::dims(tensor.shape()));
        if dtype == DType::String {
            return Ok(Dense { dtype, dims, elements: Elements::Strings(tensor.into()) });
        }
        let bytes = tensor.as_mut_bytes()?;
        // An empty slice of bytes is not aligned for the elements, and callers take null for it.
        let (start, len) = (if bytes.is_empty() { std::ptr::null_mut() } else { bytes.as_mut_ptr() }, bytes.len());
        Ok(Dense { dtype, dims, elements: Elements::Numbers { start, len, owner: Some(tensor) } })
    }

    /// # Safety
    /// `start` points to `room` bytes that outlive the result.
    pub unsafe fn lent(dtype: DType, dims: &[i64], start: *mut u8, room: usize) -> Result<Dense> {
        let len = shape(dims)?.into_iter().try_fold(dtype.size(), usize::checked_mul);
        let Some(len) = len.filter(|&len| len <= room && dtype != DType::String) else {
            return Err(Status::invalid(format!("{room} bytes cannot hold {dtype}{dims:?}")));
        };
        Ok(Dense { dtype, dims: dims.into(), elements: Elements::Numbers { start, len, owner: None } })
    }

    pub fn info(&self) -> TensorInfo {
        TensorInfo::new(convert::element_type(self.dtype), &self.dims)
    }

    /// Where the elements start, and their size in bytes.
    pub fn numbers(&self) -> Result<(*mut u8, usize)> {
        match self.elements {
            Elements::Numbers { start, len, .. } => Ok((start, len)),
            Elements::Strings(_) => Err(Status::invalid("the tensor holds strings, expected numbers")),
        }
    }

    /// The elements, for the engine. The caller's own memory is copied, because a run that has failed or been cancelled is
    /// answered while its ops may still be reading.
    pub fn read(&self) -> Result<Tensor> {
        match &self.elements {
            Elements::Strings(strings) => Ok(strings.lock().clone()),
            Elements::Numbers { owner: Some(tensor), .. } => Ok(tensor.clone()),
            Elements::Numbers { start, len, owner: None } => {
                let mut copy = Tensor::zeros(self.dtype, shape(&self.dims)?)?;
                // SAFETY: `lent` was promised these bytes.
                copy.as_mut_bytes()?.copy_from_slice(unsafe { slice(*start, *len) });
                Ok(copy)
            }
        }
    }

    /// Replaces the elements with those of a tensor of the same type and shape.
    pub fn write(&self, tensor: Tensor) -> Result {
        let (dtype, dims) = (tensor.dtype(), convert::dims(tensor.shape()));
        if (dtype, &dims) != (self.dtype, &self.dims) {
            return Err(Status::invalid(format!("{dtype}{dims:?} does not fit in {}{:?}", self.dtype, self.dims)));
        }
        match &self.elements {
            Elements::Strings(strings) => *strings.lock() = tensor,
            Elements::Numbers { len: 0, .. } => {}
            // SAFETY: both hold `len` bytes. They may be the same ones, if an input is also the place for an output.
            Elements::Numbers { start, len, .. } => unsafe { start.copy_from(tensor.as_bytes()?.as_ptr(), *len) },
        }
        Ok(())
    }
}

impl Value {
    pub fn new(data: Data) -> Result<Value> {
        match data {
            Data::Tensor(tensor) => Ok(Value::Tensor(Arc::new(Dense::own(tensor)?))),
            collection => Ok(Value::Collection(collection)),
        }
    }

    pub fn as_tensor(&self) -> Result<&Dense> {
        match self {
            Value::Tensor(tensor) => Ok(tensor),
            Value::Collection(_) => Err(Status::invalid("the value is not a tensor")),
        }
    }

    pub fn read(&self) -> Result<Data> {
        match self {
            Value::Tensor(tensor) => tensor.read().map(Data::Tensor),
            Value::Collection(data) => Ok(data.clone()),
        }
    }

    /// How many parts it has, and the one at `index`. The parts of a map are its keys and its values.
    fn parts(&self, index: usize) -> Result<(usize, Option<Data>)> {
        match self {
            Value::Collection(Data::Sequence(items)) => Ok((items.len(), items.get(index).cloned())),
            Value::Collection(Data::Map(map)) => {
                Ok((2, [map.keys(), map.values()].get(index).map(|&part| Data::Tensor(part.clone()))))
            }
            _ => Err(Status::invalid("the value is neither a sequence nor a map")),
        }
    }
}

fn collection(kind: ONNXType, parts: &[&Value]) -> Result<Data> {
    match (kind, parts) {
        (ONNXType::ONNX_TYPE_SEQUENCE, _) => {
            Ok(Data::Sequence(parts.iter().map(|it| it.read()).collect::<Result<_>>()?))
        }
        (ONNXType::ONNX_TYPE_MAP, [keys, values]) => {
            Ok(Data::Map(Map::new(keys.as_tensor()?.read()?, values.as_tensor()?.read()?)?))
        }
        _ => Err(Status::invalid("expected a sequence, or the keys and the values of a map")),
    }
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseValue = release::<Value, _>;
    entries! { api;
        fn IsTensor(value: &'a Value, out: Out<'a, c_int>) {
            out.set(matches!(value, Value::Tensor(_)).into());
        }
        fn GetTypeInfo(value: &'a Value, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(match value {
                Value::Tensor(tensor) => TypeInfo::Tensor(tensor.info()),
                Value::Collection(data) => data.type_info(),
            });
        }
        fn CreateValue(parts: *const *const OrtValue, len: usize, kind: ONNXType, out: Out<'a, *mut OrtValue>) {
            // SAFETY: the array holds `len` values.
            out.give(Value::Collection(collection(kind, &unsafe { list(parts, len) }?)?));
        }
        fn GetValueCount(value: &'a Value, out: Out<'a, usize>) {
            out.set(value.parts(usize::MAX)?.0);
        }
        fn GetValue(value: &'a Value, index: c_int, _allocator: Ignored, out: Out<'a, *mut OrtValue>) {
            let (count, part) = value.parts(index.try_into().unwrap_or(usize::MAX))?;
            out.give(Value::new(part.ok_or_else(|| Status::invalid(format!("there is no item {index} among {count}")))?)?);
        }
    }
}
