//! The entries that make tensors and reach their elements.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use ort_sys::{ONNXTensorElementDataType as ElementType, OrtApi, OrtTensorTypeAndShapeInfo, OrtValue};
use ringmail::Tensor;

use crate::c::{Ignored, Out, entries, list, slice, write_all};
use crate::convert::{self, Data};
use crate::status::{Result, Status};
use crate::value::{Dense, Value, shape};

fn address_of(tensor: &Dense, location: &[i64]) -> Result<*mut u8> {
    let pairs = || location.iter().zip(&tensor.dims);
    if location.len() != tensor.dims.len() || pairs().any(|(index, &size)| !(0..size).contains(index)) {
        return Err(Status::invalid(format!("{location:?} is outside the shape {:?}", tensor.dims)));
    }
    let position = pairs().fold(0, |position, (index, size)| position * size + index);
    Ok(tensor.numbers()?.0.wrapping_add(position as usize * tensor.dtype.size()))
}

pub(crate) fn fill(api: &mut OrtApi) {
    entries! { api;
        fn CreateTensorAsOrtValue(
            _allocator: Ignored, dims: *const i64, rank: usize, element: ElementType, out: Out<'a, *mut OrtValue>,
        ) {
            // SAFETY: there are `rank` dimensions.
            let zeros = Tensor::zeros(convert::dtype(element)?, shape(unsafe { slice(dims, rank) })?)?;
            out.give(Value::new(Data::Tensor(zeros))?);
        }
        fn CreateTensorWithDataAsOrtValue(
            _memory: Ignored, start: *mut c_void, len: usize, dims: *const i64, rank: usize, element: ElementType,
            out: Out<'a, *mut OrtValue>,
        ) {
            // SAFETY: there are `rank` dimensions, and the caller keeps the bytes for as long as it uses the value.
            let tensor = unsafe { Dense::lent(convert::dtype(element)?, slice(dims, rank), start.cast(), len) }?;
            out.give(Value::Tensor(Arc::new(tensor)));
        }
        fn GetTensorTypeAndShape(value: &'a Value, out: Out<'a, *mut OrtTensorTypeAndShapeInfo>) {
            out.give(value.as_tensor()?.info());
        }
        fn GetTensorElementTypeAndShapeDataReference(
            value: &'a Value, element: Out<'a, ElementType>, dims: Out<'a, *const i64>, rank: Out<'a, usize>,
        ) {
            let tensor = value.as_tensor()?;
            element.set(convert::element_type(tensor.dtype));
            dims.set(tensor.dims.as_ptr());
            rank.set(tensor.dims.len());
        }
        fn GetTensorMutableData(value: &'a Value, out: Out<'a, *mut c_void>) {
            out.set(value.as_tensor()?.numbers()?.0.cast());
        }
        fn GetTensorSizeInBytes(value: &'a Value, out: Out<'a, usize>) {
            out.set(value.as_tensor()?.numbers()?.1);
        }
        fn TensorAt(value: &'a Value, location: *const i64, rank: usize, out: Out<'a, *mut c_void>) {
            // SAFETY: there are `rank` indexes.
            out.set(address_of(value.as_tensor()?, unsafe { slice(location, rank) })?.cast());
        }
        fn FillStringTensor(value: &'a Value, texts: *const *const c_char, len: usize) {
            let tensor = value.as_tensor()?;
            // SAFETY: the array holds `len` texts.
            tensor.write(Tensor::new(shape(&tensor.dims)?, unsafe { list::<_, String>(texts, len) }?)?)?;
        }
        fn GetStringTensorDataLength(value: &'a Value, out: Out<'a, usize>) {
            out.set(value.as_tensor()?.read()?.as_slice::<String>()?.iter().map(String::len).sum());
        }
        fn GetStringTensorContent(value: &'a Value, bytes: *mut c_void, len: usize, offsets: *mut usize, count: usize) {
            let tensor = value.as_tensor()?.read()?;
            let texts = tensor.as_slice::<String>()?;
            if count != texts.len() || len < texts.iter().map(String::len).sum() {
                return Err(Status::invalid("the buffers do not fit the tensor's strings"));
            }
            let starts = texts.iter().scan(0, |end, text| Some(std::mem::replace(end, *end + text.len())));
            // SAFETY: the arrays have room for `len` bytes and `count` offsets.
            unsafe {
                write_all(bytes.cast(), len, texts.iter().flat_map(|text| text.bytes()));
                write_all(offsets, count, starts);
            }
        }
    }
}
