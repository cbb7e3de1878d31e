//! Writes small ONNX models. The numbers are those of the fields in `onnx.proto`.

use ringmail::{DType, Tensor};

pub const FLOAT: i64 = 1;
pub const INT64: i64 = 7;
pub const STRING: i64 = 8;
pub const BOOL: i64 = 9;
pub const HALF: i64 = 10;
pub const BRAIN: i64 = 16;

/// Any protobuf message.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn varint(mut self, mut value: u64) -> Message {
        while value > 0x7f {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn int(self, field: u64, value: i64) -> Message {
        self.varint(field << 3).varint(value as u64)
    }

    pub fn ints(self, field: u64, values: &[i64]) -> Message {
        values.iter().fold(self, |message, &value| message.int(field, value))
    }

    pub fn float(self, field: u64, value: f32) -> Message {
        Message([&self.varint(field << 3 | 5).0[..], &value.to_le_bytes()].concat())
    }

    /// Adds text, bytes or another message.
    pub fn with(self, field: u64, content: impl AsRef<[u8]>) -> Message {
        let mut message = self.varint(field << 3 | 2).varint(content.as_ref().len() as u64);
        message.0.extend(content.as_ref());
        message
    }

    pub fn all(self, field: u64, contents: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Message {
        contents.into_iter().fold(self, |message, content| message.with(field, content))
    }

    /// Gives a node an attribute.
    pub fn set(self, name: &str, attribute: Message) -> Message {
        self.with(5, attribute.with(1, name))
    }

    /// Gives a graph an initializer.
    pub fn weight(self, name: &str, value: impl Into<Tensor>) -> Message {
        self.with(5, raw_tensor(name, &value.into()))
    }
}

pub fn message() -> Message {
    Message::default()
}

pub fn int(value: i64) -> Message {
    message().int(20, 2).int(3, value)
}

pub fn ints(values: &[i64]) -> Message {
    message().int(20, 7).ints(8, values)
}

pub fn float(value: f32) -> Message {
    message().int(20, 1).float(2, value)
}

pub fn body(graph: Message) -> Message {
    message().int(20, 5).with(6, graph)
}

pub fn reference(name: &str) -> Message {
    message().with(21, name)
}

/// A tensor with no elements yet.
pub fn tensor(name: &str, data_type: i64, dims: &[i64]) -> Message {
    message().ints(1, dims).int(2, data_type).with(8, name)
}

pub fn raw_tensor(name: &str, value: &Tensor) -> Message {
    let types =
        [(DType::F32, FLOAT), (DType::I64, INT64), (DType::Bool, BOOL), (DType::F16, HALF), (DType::BF16, BRAIN)];
    let data_type = types.into_iter().find(|&(dtype, _)| dtype == value.dtype()).unwrap().1;
    let dims: Vec<_> = value.shape().iter().map(|&dim| dim as i64).collect();
    tensor(name, data_type, &dims).with(9, value.as_bytes().unwrap())
}

/// The words of `list`, in which `_` is the empty name.
fn names(list: &str) -> impl Iterator<Item = &str> {
    list.split_whitespace().map(|name| if name == "_" { "" } else { name })
}

/// A node such as `Add a b -> c`, or `example.Op a -> b` in the domain `example`.
pub fn node(line: &str) -> Message {
    let (left, outputs) = line.split_once("->").unwrap();
    let (full_name, inputs) = left.split_once(' ').unwrap();
    let (domain, op_type) = full_name.rsplit_once('.').unwrap_or(("", full_name));
    message().all(1, names(inputs)).all(2, names(outputs)).with(4, op_type).with(7, domain)
}

pub fn nodes(lines: &str) -> Vec<Message> {
    lines.split(';').map(|line| node(line.trim())).collect()
}

/// An input or output whose `dims` are numbers or names.
pub fn declared(name: &str, data_type: i64, dims: &str) -> Message {
    let dimension = |dim: &str| dim.parse().map_or_else(|_| message().with(2, dim), |size| message().int(1, size));
    let tensor_type = message().int(1, data_type).with(2, message().all(1, names(dims).map(dimension)));
    message().with(1, name).with(2, message().with(1, tensor_type))
}

/// A graph with inputs and outputs of any type.
pub fn graph(inputs: &str, nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    let untyped = |name| message().with(1, name);
    message().all(1, nodes).all(11, names(inputs).map(untyped)).all(12, names(outputs).map(untyped))
}

/// A function of the domain `local`.
pub fn function(name: &str, inputs: &str, nodes: impl IntoIterator<Item = Message>, outputs: &str) -> Message {
    message().with(1, name).with(10, "local").all(4, names(inputs)).all(5, names(outputs)).all(7, nodes)
}

pub fn model_at(opset: i64, graph: Message) -> Message {
    message().int(1, 8).with(7, graph).with(8, message().int(2, opset))
}

pub fn model(graph: Message) -> Message {
    model_at(17, graph)
}
