//! Turns Caffe2's arguments, and the tensors in them, into [`Args`].

use prost::Message;
use ringmail_devices::{DType, Element, Tensor, TensorLimit, bf16, element_count, f16};
use ringmail_ops::{Arg, Args};

use super::proto::{Argument, ArgumentFields, DATA_TYPES, TensorProto};

/// Arguments are found by a linear search, which this keeps quick.
pub(in crate::import) fn check_arg_count(count: usize) -> Result<(), String> {
    const MOST: usize = 1000;
    if count <= MOST { Ok(()) } else { Err(format!("argument count is over {MOST}; expected at most that")) }
}

/// Drops the later copies of an argument, which must have the same value.
pub(super) fn without_repeats(mut args: Vec<Argument>) -> Result<Vec<Argument>, String> {
    check_arg_count(args.len())?;
    for index in (1..args.len()).rev() {
        let name = args[index].fields.name();
        if let Some(first) = args[..index].iter().find(|arg| arg.fields.name() == name) {
            // Comparing the encodings makes NaN equal to itself.
            if first.encode_to_vec() != args[index].encode_to_vec() {
                return Err(format!("argument `{name}` is given twice with different values; expected one value"));
            }
            args.remove(index);
        }
    }
    Ok(args)
}

pub(super) fn convert_args(args: Vec<Argument>, limit: TensorLimit) -> Result<Args, String> {
    let mut converted = Vec::with_capacity(args.len());
    for Argument { mut fields, .. } in args {
        let name = fields.name.take().unwrap_or_default();
        let value = convert_value(fields).map_err(|message| format!("argument `{name}` {message}"))?;
        if let Arg::Tensor(tensor) = &value {
            limit.check(tensor.dtype(), tensor.shape()).map_err(|why| format!("argument `{name}`: {why}"))?;
        }
        converted.push((name, value));
    }
    Ok(converted.into_iter().collect())
}

/// Only `If` takes nets, and no op takes lists of messages, so those count as no value.
fn convert_value(mut arg: ArgumentFields) -> Result<Arg, String> {
    arg.floats.shrink_to_fit();
    let tensor = arg.t.map(|tensor| convert_tensor(*tensor)).transpose();
    let values = [
        ("f", arg.f.map(Arg::Float)),
        ("i", arg.i.map(Arg::Int)),
        ("s", arg.s.map(Arg::Bytes)),
        ("floats", (!arg.floats.is_empty()).then(|| arg.floats.into())),
        ("ints", (!arg.ints.is_empty()).then_some(Arg::Ints(arg.ints))),
        ("strings", (!arg.strings.is_empty()).then_some(Arg::Strings(arg.strings))),
        ("t", tensor.map_err(|message| format!("is not a valid tensor: {message}"))?.map(Arg::Tensor)),
    ];
    let mut given = values.into_iter().filter_map(|(field, value)| Some((field, value?)));
    match (given.next(), given.next()) {
        (None, _) => Ok(Arg::Ints(Vec::new())),
        (Some((_, value)), None) => Ok(value),
        (Some((first, _)), Some((second, _))) => Err(format!("has both `{first}` and `{second}`; expected one value")),
    }
}

fn convert_tensor(proto: TensorProto) -> Result<Tensor, String> {
    let shape: Result<Vec<usize>, _> = proto.dims.iter().map(|&dim| usize::try_from(dim)).collect();
    let shape = shape.map_err(|_| format!("`dims` is {:?}; expected none below 0", proto.dims))?;
    let number = proto.data_type.unwrap_or(1);
    let dtype = match DATA_TYPES.get(number as usize).copied() {
        Some("FLOAT") if proto.data_format == Some(1) => DType::BF16,
        Some("FLOAT") => DType::F32,
        Some("DOUBLE") => DType::F64,
        Some("FLOAT16") => DType::F16,
        Some("INT8") => DType::I8,
        Some("INT16") => DType::I16,
        Some("INT32") => DType::I32,
        Some("INT64") => DType::I64,
        Some("BYTE" | "UINT8") => DType::U8,
        Some("UINT16") => DType::U16,
        Some("BOOL") => DType::Bool,
        Some("STRING") => DType::String,
        _ => return Err(format!("`data_type` is {number}; expected a type of numbers, booleans or strings")),
    };
    if let Some(bytes) = proto.raw_data.or(proto.byte_data).filter(|bytes| !bytes.is_empty()) {
        return from_bytes(dtype, &shape, &bytes);
    }
    let small = &proto.int32_data;
    match dtype {
        DType::F64 => adopt(&shape, proto.double_data),
        DType::I32 => adopt(&shape, proto.int32_data),
        DType::I64 => adopt(&shape, proto.int64_data),
        DType::I8 => narrow(&shape, small, |value: i8| value),
        DType::I16 => narrow(&shape, small, |value: i16| value),
        DType::U8 => narrow(&shape, small, |value: u8| value),
        DType::U16 => narrow(&shape, small, |value: u16| value),
        DType::F16 => narrow(&shape, small, f16::from_bits),
        DType::Bool => narrow(&shape, small, |value: i32| value != 0),
        DType::String => {
            let strings: Result<Vec<_>, _> = proto.string_data.into_iter().map(String::from_utf8).collect();
            adopt(&shape, strings.map_err(|_| "expected its strings to be UTF-8")?)
        }
        _ => adopt(&shape, proto.float_data),
    }
}

fn adopt<T: Element>(shape: &[usize], data: Vec<T>) -> Result<Tensor, String> {
    Tensor::new(shape, data).map_err(|error| error.to_string())
}

/// Types smaller than 32 bits are stored one to an `int32`.
fn narrow<N: TryFrom<i32>, T: Element>(shape: &[usize], data: &[i32], make: fn(N) -> T) -> Result<Tensor, String> {
    let fit = |&value: &i32| N::try_from(value).map(make).map_err(|_| format!("{value} does not fit {}", T::DTYPE));
    adopt(shape, data.iter().map(fit).collect::<Result<_, _>>()?)
}

fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor, String> {
    let count = element_count(shape).map_err(|error| error.to_string())?;
    if count.checked_mul(dtype.size()) != Some(bytes.len()) {
        return Err(format!("expected {count} elements of {dtype}, found {} bytes", bytes.len()));
    }
    match dtype {
        DType::Bool => adopt(shape, bytes.iter().map(|&byte| byte != 0).collect()),
        // This is only a way to store float32.
        DType::BF16 => adopt(shape, bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f32()).collect()),
        _ => {
            let mut tensor = Tensor::zeros(dtype, shape).map_err(|error| error.to_string())?;
            let elements = tensor.as_mut_bytes().map_err(|error| error.to_string())?;
            elements.copy_from_slice(bytes);
            if cfg!(target_endian = "big") {
                elements.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
            }
            Ok(tensor)
        }
    }
}
