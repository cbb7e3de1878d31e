//! Tensors as lists in JSON. What JSON has no number for is a string, as Protocol Buffers spell it.

use std::str::FromStr;

use ringmail::{DType, Element, Tensor, bf16, f16};
use serde::Serialize;
use serde_json::value::RawValue;

use super::binary;
use super::types::{Header, name_of};
use crate::error::{Kind, Result, invalid};
use crate::model::floats;

const NOT_NUMBERS: [&str; 3] = ["\"NaN\"", "\"Infinity\"", "\"-Infinity\""];
/// No number takes more bytes than this, with its comma.
const LONGEST_NUMBER: usize = 32;

/// The text of each element of valid JSON's nested lists. Each is then read straight into its own type, which loses no bit
/// and builds no tree.
fn elements(mut json: &str) -> impl Iterator<Item = &str> {
    let is_between = |byte: u8| matches!(byte, b'[' | b']' | b',') || byte.is_ascii_whitespace();
    std::iter::from_fn(move || {
        json = &json[json.bytes().position(|byte| !is_between(byte))?..];
        let mut is_escaped = true;
        let ends_string = |byte| {
            let is_end = byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
            is_end
        };
        let end = match json.starts_with('"') {
            true => json.bytes().position(ends_string).map(|quote| quote + 1),
            false => json.bytes().position(is_between),
        };
        let element;
        (element, json) = json.split_at(end.unwrap_or(json.len()));
        Some(element)
    })
}

fn read_as<T: Element>(header: &Header, json: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Tensor> {
    let refusal = |text: &str| invalid(format_args!("{text} is no {}", name_of(Some(header.dtype))));
    header.collect(elements(json).count(), elements(json).map(|text| parse(text).ok_or_else(|| refusal(text))))
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    if NOT_NUMBERS.contains(&text) { text.trim_matches('"') } else { text }.parse().ok()
}

pub(super) fn read(header: &Header, data: &RawValue) -> Result<Tensor> {
    let json = data.get();
    match header.dtype {
        DType::F32 => read_as(header, json, number::<f32>),
        DType::F64 => read_as(header, json, number::<f64>),
        DType::F16 => read_as(header, json, number::<f16>),
        DType::BF16 => read_as(header, json, number::<bf16>),
        DType::I8 => read_as(header, json, number::<i8>),
        DType::I16 => read_as(header, json, number::<i16>),
        DType::I32 => read_as(header, json, number::<i32>),
        DType::I64 => read_as(header, json, number::<i64>),
        DType::U8 => read_as(header, json, number::<u8>),
        DType::U16 => read_as(header, json, number::<u16>),
        DType::U32 => read_as(header, json, number::<u32>),
        DType::U64 => read_as(header, json, number::<u64>),
        DType::Bool => read_as(header, json, number::<bool>),
        _ => read_as(header, json, |text| serde_json::from_str::<String>(text).ok()),
    }
}

pub(super) fn write_value(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) -> Result<()> {
    serde_json::to_writer(out, value).map_err(|why| Kind::Internal.error(why))
}

struct Float<T>(T);

impl<T: Copy + Into<f64> + Serialize> Serialize for Float<T> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0.into() {
            f64::INFINITY => out.serialize_str("Infinity"),
            f64::NEG_INFINITY => out.serialize_str("-Infinity"),
            value if value.is_nan() => out.serialize_str("NaN"),
            _ => self.0.serialize(out),
        }
    }
}

pub(crate) struct Floats<'a, T>(pub &'a [T]);

impl<T: Copy + Into<f64> + Serialize> Serialize for Floats<'_, T> {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.0.iter().copied().map(Float))
    }
}

/// Writes one flat list.
pub(super) fn write(tensor: &Tensor, out: &mut Vec<u8>) -> Result<()> {
    out.try_reserve(binary::size(tensor).max(tensor.len().saturating_mul(LONGEST_NUMBER)))?;
    match tensor.dtype() {
        DType::F32 | DType::F16 | DType::BF16 => write_value(out, &Floats(&floats(tensor)?)),
        DType::F64 => write_value(out, &Floats(tensor.as_slice::<f64>()?)),
        DType::I8 => write_value(out, tensor.as_slice::<i8>()?),
        DType::I16 => write_value(out, tensor.as_slice::<i16>()?),
        DType::I32 => write_value(out, tensor.as_slice::<i32>()?),
        DType::I64 => write_value(out, tensor.as_slice::<i64>()?),
        DType::U8 => write_value(out, tensor.as_slice::<u8>()?),
        DType::U16 => write_value(out, tensor.as_slice::<u16>()?),
        DType::U32 => write_value(out, tensor.as_slice::<u32>()?),
        DType::U64 => write_value(out, tensor.as_slice::<u64>()?),
        DType::Bool => write_value(out, tensor.as_slice::<bool>()?),
        _ => write_value(out, tensor.as_slice::<String>()?),
    }
}
