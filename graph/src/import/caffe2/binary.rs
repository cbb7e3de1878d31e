//! Reads the binary format.

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint};

use super::census::check_counts;
use super::convert::NetBuilder;
use super::proto::NetDef;
use crate::import::ImportError;
use crate::{Limits, Net};

const OP_TAG: u32 = 2;

pub(in crate::import) fn read_binary(bytes: &[u8], limits: &Limits) -> Result<Net, ImportError> {
    check_counts(bytes, limits).map_err(ImportError::new)?;
    let mut def = NetDef::default();
    let mut builder = NetBuilder::new(limits.tensor());
    let mut rest = bytes;
    while !rest.is_empty() {
        let offset = bytes.len() - rest.len();
        let at = |message| ImportError::in_binary(offset, message);
        merge_field(&mut def, &mut rest, builder.len()).map_err(at)?;
        if let Some(op) = def.op.pop() {
            builder.push(offset, op).map_err(at)?;
        }
    }
    if builder.len() == 0 && def == NetDef::default() {
        return Err(ImportError::new("the file has none of a net's fields; expected a Caffe2 net, text or binary"));
    }
    builder.finish(def, &Default::default()).map_err(|(offset, message)| match offset {
        Some(offset) => ImportError::in_binary(offset, message),
        None => ImportError::new(message),
    })
}

fn merge_field(def: &mut NetDef, rest: &mut &[u8], op_index: usize) -> Result<(), String> {
    let (tag, wire_type) =
        decode_key(rest).map_err(|error| format!("expected a field of a binary Caffe2 net ({error})"))?;
    let part = || if tag == OP_TAG { format!("op {op_index}") } else { format!("field {tag} of the net") };
    if matches!(wire_type, WireType::LengthDelimited | WireType::Varint) {
        let mut body = *rest;
        match decode_varint(&mut body) {
            Ok(len) if wire_type == WireType::LengthDelimited && len > body.len() as u64 => {
                let (part, left) = (part(), body.len());
                return Err(format!("the file is cut off: expected {len} bytes of {part}, but only {left} are left"));
            }
            Err(_) if rest.iter().all(|byte| byte & 0x80 != 0) => {
                return Err(format!("the file is cut off: expected {}", part()));
            }
            _ => {}
        }
    }
    def.merge_field(tag, wire_type, rest, DecodeContext::default()).map_err(|error| {
        // The error lists every field on the way down, which is long when the cause is deep nesting.
        let error = error.to_string();
        match error.rsplit(": ").next() {
            Some("recursion limit reached") => format!("the messages in {} are nested more than 100 deep", part()),
            _ => format!("{} is damaged, or this is not a Caffe2 net ({error})", part()),
        }
    })
}
