//! One array: its header, then its elements.

use std::io::{self, Read, Write};

use ringmail_devices::{TensorLimit, element_count};

use super::header::{Header, Item};
use super::invalid;
use crate::{DType, Tensor, bf16};

/// Reads the array that fills the `len` bytes of `source`.
pub(super) fn read(source: &mut impl Read, len: u64, limit: TensorLimit) -> io::Result<Tensor> {
    let (header, header_len) = Header::read(source)?;
    let (shape, size) = (&header.shape, header.item.size());
    let count = element_count(shape).map_err(invalid)?;
    let needed = count as u128 * size as u128;
    let present = u128::from(len.saturating_sub(header_len));
    if needed != present {
        let cause = if present < needed { "cut off" } else { "damaged" };
        return Err(invalid(format!(
            "the file is {cause}: expected {needed} bytes of data for shape {shape:?}, found {present}"
        )));
    }
    match header.item {
        Item::Number(dtype) => limit.check(dtype, shape),
        _ => limit.check_strings(count, size),
    }
    .map_err(invalid)?;
    let mut stored = match header.item {
        Item::Number(dtype) => Tensor::zeros(dtype, shape),
        _ => Tensor::zeros(DType::U8, [usize::try_from(needed).map_err(invalid)?]),
    }
    .map_err(invalid)?;
    let bytes = stored.as_mut_bytes().map_err(invalid)?;
    source.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid(format!("the file is cut off: expected {needed} bytes of data")),
        _ => error,
    })?;
    match header.item {
        Item::Number(DType::Bool) => bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0)),
        Item::Number(_) if header.swapped => bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse),
        Item::Chars(_) if header.swapped => bytes.chunks_exact_mut(4).for_each(<[u8]>::reverse),
        _ => {}
    }
    if header.fortran_order {
        stored = to_row_major(&stored, shape, size)?;
    }
    let decode = match header.item {
        Item::Number(_) => return Ok(stored),
        Item::Chars(_) => {
            |item: &[u8]| item.as_chunks().0.iter().map(|&c| char::from_u32(u32::from_ne_bytes(c))).collect()
        }
        Item::Bytes(_) => |item: &[u8]| String::from_utf8(item.to_vec()).ok(),
    };
    let strings = stored.as_bytes().map_err(invalid)?.chunks_exact(size).enumerate().map(|(index, item)| {
        let padded = decode(item).ok_or_else(|| invalid(format!("expected string {index} to be valid Unicode")))?;
        Ok(padded.trim_end_matches('\0').to_string())
    });
    Tensor::new(shape, strings.collect::<io::Result<_>>()?).map_err(invalid)
}

/// Reorders items of `size` bytes that lie with the first dimension of `shape` changing fastest.
fn to_row_major(stored: &Tensor, shape: &[usize], size: usize) -> io::Result<Tensor> {
    let mut ordered = Tensor::zeros(stored.dtype(), stored.shape()).map_err(invalid)?;
    if stored.is_empty() {
        return Ok(ordered);
    }
    let from = stored.as_bytes().map_err(invalid)?;
    let strides: Vec<usize> = (0..shape.len()).map(|axis| size * shape[..axis].iter().product::<usize>()).collect();
    let (mut index, mut offset) = (vec![0; shape.len()], 0);
    for item in ordered.as_mut_bytes().map_err(invalid)?.chunks_exact_mut(size) {
        item.copy_from_slice(&from[offset..offset + size]);
        for axis in (0..shape.len()).rev() {
            if index[axis] + 1 < shape[axis] {
                index[axis] += 1;
                offset += strides[axis];
                break;
            }
            offset -= index[axis] * strides[axis];
            index[axis] = 0;
        }
    }
    Ok(ordered)
}

/// How [`write`] stores each element of `tensor`.
pub(super) fn item_of(tensor: &Tensor) -> Item {
    match (tensor.as_slice::<String>(), tensor.dtype()) {
        (Ok(strings), _) => Item::Chars(strings.iter().map(|text| text.chars().count()).fold(1, usize::max)),
        (_, DType::BF16) => Item::Number(DType::F32),
        (_, dtype) => Item::Number(dtype),
    }
}

pub(super) fn write(sink: &mut (impl Write + ?Sized), tensor: &Tensor) -> io::Result<()> {
    let item = item_of(tensor);
    Header::write(sink, item, tensor.shape())?;
    match tensor.dtype() {
        DType::String => tensor.as_slice::<String>().map_err(invalid)?.iter().try_for_each(|text| {
            let mut bytes: Vec<u8> = text.chars().flat_map(|c| u32::from(c).to_ne_bytes()).collect();
            bytes.resize(item.size(), 0);
            sink.write_all(&bytes)
        }),
        DType::BF16 => tensor.as_slice::<bf16>().map_err(invalid)?.chunks(4096).try_for_each(|values| {
            sink.write_all(&values.iter().flat_map(|value| value.to_f32().to_ne_bytes()).collect::<Vec<u8>>())
        }),
        _ => sink.write_all(tensor.as_bytes().map_err(invalid)?),
    }
}
