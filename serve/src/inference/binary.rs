//! Tensors as bytes: numbers in little-endian order, and each string after its length in four bytes.

use ringmail::{DType, Tensor};

use super::types::{Header, name_of};
use crate::error::{Kind, Result, invalid};

const _: () = assert!(cfg!(target_endian = "little"), "numbers are copied as they lie in memory");

pub(super) fn text(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).map_err(|why| invalid(format_args!("a BYTES element must be UTF-8: {why}")))?;
    let mut own = String::new();
    own.try_reserve_exact(text.len())?;
    Ok(own + text)
}

fn strings(mut bytes: &[u8]) -> impl Iterator<Item = Result<&[u8]>> {
    std::iter::from_fn(move || {
        let rest = Some(std::mem::take(&mut bytes)).filter(|rest| !rest.is_empty())?;
        let parts =
            rest.split_first_chunk().and_then(|(len, rest)| rest.split_at_checked(u32::from_le_bytes(*len) as usize));
        let Some((string, rest)) = parts else {
            return Some(Err(invalid("a BYTES element goes past the end of the tensor's data")));
        };
        bytes = rest;
        Some(Ok(string))
    })
}

pub(super) fn read(header: &Header, bytes: &[u8]) -> Result<Tensor> {
    let Header { dtype, ref shape, len } = *header;
    if dtype == DType::String {
        let count = strings(bytes).try_fold(0, |count, string| string.map(|_| count + 1))?;
        return header.collect(count, strings(bytes).map(|string| text(string?)));
    }
    if len.checked_mul(dtype.size()) != Some(bytes.len()) {
        let (given, name, needed) = (bytes.len(), name_of(Some(dtype)), len as u128 * dtype.size() as u128);
        return Err(invalid(format_args!("it has {given} bytes, but {name} of the shape {shape:?} has {needed}")));
    }
    if dtype == DType::Bool {
        return header.collect(len, bytes.iter().map(|&byte| Ok(byte != 0)));
    }
    let mut tensor = Tensor::zeros(dtype, shape)?;
    tensor.as_mut_bytes()?.copy_from_slice(bytes);
    Ok(tensor)
}

/// How many bytes [`write`] gives.
pub(super) fn size(tensor: &Tensor) -> usize {
    let of_strings = |strings: &[String]| strings.iter().map(|string| 4 + string.len()).sum();
    tensor.as_slice().map_or_else(|_| tensor.len() * tensor.dtype().size(), of_strings)
}

pub(super) fn write(tensor: &Tensor, out: &mut Vec<u8>) -> Result<()> {
    out.try_reserve(size(tensor))?;
    if tensor.dtype() != DType::String {
        out.extend_from_slice(tensor.as_bytes()?);
        return Ok(());
    }
    for string in tensor.as_slice::<String>()? {
        let len = u32::try_from(string.len()).map_err(|_| Kind::Internal.error("a string is too long to send"))?;
        out.extend_from_slice(&len.to_le_bytes());
        out.extend_from_slice(string.as_bytes());
    }
    Ok(())
}
