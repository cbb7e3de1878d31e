//! Reads the text format.

use super::convert::NetBuilder;
use super::proto::{Argument, DATA_TYPES, DEVICE_TYPES, DeviceOption, NetDef, OperatorDef, TensorProto};
use crate::import::ImportError;
use crate::import::text_format::{Fields, Parser, Result, Slot, Value, integer, text_message};
use crate::{Limits, Net};

pub(in crate::import) fn read_text(text: &[u8], limits: &Limits) -> Result<Net> {
    let mut file = File { text, def: NetDef::default(), builder: NetBuilder::new(limits.tensor()) };
    Parser::new::<OperatorDef>(text, limits).document(&mut file)?;
    if file.builder.len() == 0 && file.def == NetDef::default() {
        return Err(ImportError::new("the file is empty but for spaces and comments; expected a Caffe2 net"));
    }
    file.builder.finish(file.def, &Default::default()).map_err(|(offset, message)| match offset {
        Some(offset) => ImportError::in_text(text, offset, message),
        None => ImportError::new(message),
    })
}

/// A text net in the binary format, without the fields that do not affect a run. Tests make their files with it.
pub fn text_to_binary(text: &[u8]) -> Result<Vec<u8>> {
    let mut def = NetDef::default();
    Parser::new::<OperatorDef>(text, &Limits::default()).document(&mut def)?;
    Ok(prost::Message::encode_to_vec(&def))
}

/// The outermost `NetDef`, whose ops are converted as they come.
struct File<'a> {
    text: &'a [u8],
    def: NetDef,
    builder: NetBuilder,
}

impl Fields for File<'_> {
    const NAME: &'static str = NetDef::NAME;
    const FIELDS: &'static [&'static str] = NetDef::FIELDS;

    fn field(&mut self, name: &str, parser: &mut Parser<'_>) -> Result<bool> {
        let text = self.text;
        match name {
            "op" => parser.repeated(|offset, op| {
                self.builder.push(offset, op).map_err(|message| ImportError::in_text(text, offset, message))
            })?,
            "layer" | "layers" => {
                let message = "this is a net of the first Caffe, with layers; expected a Caffe2 net, with ops";
                return Err(ImportError::in_text(text, parser.field_start(), message));
            }
            _ => return self.def.field(name, parser),
        }
        Ok(true)
    }
}

text_message! {
    NetDef {
        "op" => op,
        "name" => name,
        "type" => net_type,
        "num_workers" => num_workers,
        "device_option" => device_option,
        "arg" => arg,
        "external_input" => external_input,
        "external_output" => external_output,
    } ignoring "partition_info"
}

text_message! {
    OperatorDef {
        "input" => input,
        "output" => output,
        "name" => name,
        "type" => op_type,
        "arg" => arg,
        "device_option" => device_option,
        "control_input" => control_input,
    } ignoring "engine" "is_gradient_op" "debug_info" "domain" "op_version"
}

text_message! {
    Argument {
        "name" => fields.name,
        "f" => fields.f,
        "i" => fields.i,
        "s" => fields.s,
        "floats" => fields.floats,
        "ints" => fields.ints,
        "strings" => fields.strings,
        "n" => fields.n,
        "t" => fields.t,
    } ignoring "nets" "tensors" "qtensors"
}

text_message! {
    DeviceOption {
        "device_type" => device_type by device_type,
        "device_id" | "cuda_gpu_id" => device_id,
        "node_name" => node_name,
    } ignoring "random_seed" "numa_node_id" "extra_info" "hip_gpu_id"
}

text_message! {
    TensorProto {
        "dims" => dims,
        "data_type" => data_type by data_type,
        "data_format" => data_format,
        "float_data" => float_data,
        "int32_data" => int32_data,
        "int64_data" => int64_data,
        "double_data" => double_data,
        "string_data" => string_data,
        "byte_data" => byte_data,
        "raw_data" => raw_data,
    } ignoring "name" "device_detail" "segment"
}

/// The oldest files name the device type.
fn device_type(parser: &mut Parser<'_>) -> Result<i32> {
    enumeration(parser, DEVICE_TYPES, "0 (CPU) or 1 (CUDA)")
}

fn data_type(parser: &mut Parser<'_>) -> Result<i32> {
    enumeration(parser, DATA_TYPES, "a type such as FLOAT or INT64")
}

/// A number, or its name in `names`.
fn enumeration(parser: &mut Parser<'_>, names: &[&str], expected: &str) -> Result<i32> {
    parser.token(expected, |negative, word| {
        let named = names.iter().position(|name| !negative && *name == word);
        named.map(|number| number as i32).or_else(|| integer(negative, word))
    })
}
