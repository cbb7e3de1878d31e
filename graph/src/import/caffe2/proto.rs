//! The messages of `caffe2.proto`, with only the fields that affect a run.

use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};

#[derive(Clone, PartialEq, Message)]
pub struct NetDef {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(message, repeated, tag = "2")]
    pub op: Vec<OperatorDef>,
    #[prost(string, optional, tag = "3")]
    pub net_type: Option<String>,
    #[prost(int32, optional, tag = "4")]
    pub num_workers: Option<i32>,
    #[prost(message, optional, tag = "5")]
    pub device_option: Option<DeviceOption>,
    #[prost(message, repeated, tag = "6")]
    pub arg: Vec<Argument>,
    #[prost(string, repeated, tag = "7")]
    pub external_input: Vec<String>,
    #[prost(string, repeated, tag = "8")]
    pub external_output: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperatorDef {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, optional, tag = "3")]
    pub name: Option<String>,
    #[prost(string, optional, tag = "4")]
    pub op_type: Option<String>,
    #[prost(message, repeated, tag = "5")]
    pub arg: Vec<Argument>,
    #[prost(message, optional, tag = "6")]
    pub device_option: Option<DeviceOption>,
    #[prost(string, repeated, tag = "8")]
    pub control_input: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeviceOption {
    #[prost(int32, optional, tag = "1")]
    pub device_type: Option<i32>,
    #[prost(int32, optional, tag = "2")]
    pub device_id: Option<i32>,
    #[prost(string, optional, tag = "4")]
    pub node_name: Option<String>,
}

/// The names of the device types, by number.
pub const DEVICE_TYPES: &[&str] =
    &["CPU", "CUDA", "MKLDNN", "OPENGL", "OPENCL", "IDEEP", "HIP", "FPGA", "ORT", "XLA", "MLC"];

#[derive(Clone, PartialEq, Message)]
pub struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, optional, tag = "2")]
    pub data_type: Option<i32>,
    #[prost(float, repeated, tag = "3")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "4")]
    pub int32_data: Vec<i32>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub byte_data: Option<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub string_data: Vec<Vec<u8>>,
    #[prost(double, repeated, tag = "9")]
    pub double_data: Vec<f64>,
    #[prost(int64, repeated, tag = "10")]
    pub int64_data: Vec<i64>,
    #[prost(bytes = "vec", optional, tag = "13")]
    pub raw_data: Option<Vec<u8>>,
    #[prost(uint32, optional, tag = "15")]
    pub data_format: Option<u32>,
}

/// The names of the data types, by number.
pub const DATA_TYPES: &[&str] = &[
    "UNDEFINED",
    "FLOAT",
    "INT32",
    "BYTE",
    "STRING",
    "BOOL",
    "UINT8",
    "INT8",
    "UINT16",
    "INT16",
    "INT64",
    "",
    "FLOAT16",
    "DOUBLE",
    "ZERO_COLLISION_HASH",
    "REBATCHING_BUFFER",
];

#[derive(Clone, PartialEq, Message)]
pub struct ArgumentFields {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(float, optional, tag = "2")]
    pub f: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub i: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    pub s: Option<Vec<u8>>,
    #[prost(float, repeated, packed = "false", tag = "5")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, packed = "false", tag = "6")]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = "7")]
    pub strings: Vec<Vec<u8>>,
    #[prost(message, optional, boxed, tag = "8")]
    pub n: Option<Box<NetDef>>,
    #[prost(message, optional, boxed, tag = "10")]
    pub t: Option<Box<TensorProto>>,
}

/// [`ArgumentFields`] with a fast path for `floats`, which is nearly all of an init net.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Argument {
    pub fields: ArgumentFields,
    /// No op takes both floats and a net, and the census does not look behind floats.
    follows_floats: bool,
}

impl Message for Argument {
    /// Caffe2 writes each float as a field of its own. This takes a whole run of them in one exact allocation.
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        const FLOATS: u32 = 5;
        const KEY: u8 = (FLOATS as u8) << 3 | WireType::ThirtyTwoBit as u8;
        const NET: u32 = 8;
        if tag == NET && self.follows_floats {
            return prost::encoding::skip_field(wire_type, tag, buf, context);
        }
        self.follows_floats |= tag == FLOATS;
        self.fields.merge_field(tag, wire_type, buf, context)?;
        if (tag, wire_type) == (FLOATS, WireType::ThirtyTwoBit) {
            // The run cannot pass the argument's end: in the messages around it, field 5 is not a float.
            let fields = buf.chunk().as_chunks::<5>().0;
            let count = fields.iter().position(|field| field[0] != KEY).unwrap_or(fields.len());
            self.fields.floats.extend(fields[..count].iter().map(|&[_, bits @ ..]| f32::from_le_bytes(bits)));
            buf.advance(5 * count);
        }
        Ok(())
    }

    fn encode_raw(&self, buf: &mut impl BufMut) {
        self.fields.encode_raw(buf);
    }

    fn encoded_len(&self) -> usize {
        self.fields.encoded_len()
    }

    fn clear(&mut self) {
        *self = Argument::default();
    }
}
