//! The messages of `onnx.proto`, as far as running a model needs them. The numbers are those of its fields.

use std::collections::{BTreeMap, HashMap};

use ringmail_devices::Tensor;
use ringmail_ops::Arg;
use ringmail_ops::builtin::Narrow;

use super::external::DataFiles;
use super::tensor::attribute_of;
use super::wire::{Decoded, Field, Reader, Span, damaged};
use crate::import::ImportError;
use crate::import::caffe2::check_arg_count;
use crate::import::missing::Refusal;
use crate::{Limits, TensorType};

/// The version of each domain's op set. The standard's own domain has the empty name.
pub(super) type Opsets = HashMap<String, i64>;

/// A node's attributes, with references to those of a function's call resolved.
pub(super) type Attributes<'m> = Vec<(&'m str, &'m Attribute)>;

/// A tensor, unless its type is one that we lack.
pub(super) type Stored = Result<Tensor, Refusal>;

#[derive(Default)]
pub(super) struct Model {
    pub opsets: Opsets,
    pub graph: Graph,
    pub functions: Vec<Function>,
    pub metadata: BTreeMap<String, String>,
    pub origin: crate::import::Origin,
}

#[derive(Default)]
pub(super) struct Graph {
    pub name: String,
    pub doc: String,
    pub nodes: Vec<Node>,
    pub initializers: Vec<(String, Stored)>,
    /// The types of those whose bytes hold the bits of a type that tensors lack.
    pub narrow: HashMap<String, Narrow>,
    pub inputs: Vec<Declared>,
    pub outputs: Vec<Declared>,
}

impl Graph {
    /// The names that the graph itself gives values to.
    pub fn own_names(&self) -> impl Iterator<Item = &str> {
        let given = self.inputs.iter().map(|input| &input.name).chain(self.initializers.iter().map(|(name, _)| name));
        given.chain(self.nodes.iter().flat_map(|node| &node.outputs)).map(String::as_str)
    }
}

/// An input or output of a graph.
pub(super) struct Declared {
    pub name: String,
    pub tensor_type: Result<TensorType, Refusal>,
    /// The type whose bits its bytes hold, if tensors lack that.
    pub narrow: Option<Narrow>,
}

#[derive(Default)]
pub(super) struct Node {
    pub name: String,
    pub op_type: String,
    pub domain: String,
    pub overload: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
}

pub(super) enum Attribute {
    /// Numbers, text, or a tensor.
    Plain(Arg),
    /// A tensor of bytes that hold the bits of this type.
    Narrow(Tensor, Narrow),
    Graph(Box<Graph>),
    /// Within a function: whatever the call gives for the attribute of this name.
    Reference(String),
    Unsupported(Refusal),
}

#[derive(Default)]
pub(super) struct Function {
    pub name: String,
    pub domain: String,
    pub overload: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub defaults: Vec<(String, Attribute)>,
    pub nodes: Vec<Node>,
    pub opsets: Opsets,
    /// Its size without its tensors' elements, which all calls share.
    pub bytes: usize,
}

/// What is done with initializers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weights {
    Read,
    /// An empty tensor stands for each.
    Skipped,
}

pub(super) struct Decoder<'a> {
    pub weights: Weights,
    pub reader: Reader<'a>,
    pub data_files: DataFiles<'a>,
    pub limits: Limits,
    /// The bytes of the tensors so far.
    pub unpacked: u64,
    nodes: usize,
    /// Counts functions, initializers, inputs, outputs and metadata. Each takes about as much memory as a node.
    declarations: usize,
}

fn at(offset: u64) -> impl Fn(String) -> ImportError {
    move |why| ImportError::in_binary(offset as usize, why)
}

impl<'a> Decoder<'a> {
    pub fn new(reader: Reader<'a>, data_files: DataFiles<'a>, limits: &Limits, weights: Weights) -> Decoder<'a> {
        Decoder { weights, reader, data_files, limits: *limits, unpacked: 0, nodes: 0, declarations: 0 }
    }

    /// Where a declaration lies, once it has been counted.
    fn declaration(&mut self, field: &Field) -> Decoded<Span> {
        /// So many are allowed whatever the limit on ops.
        const FREE: usize = 1000;
        let (span, most) = (field.span()?, self.limits.ops);
        self.declarations += 1;
        if self.declarations > most.max(FREE) {
            let why = format!("the model has more than {most} weights, inputs, outputs and functions (`limits.ops`)");
            return Err(at(span.start)(why));
        }
        Ok(span)
    }

    pub fn each_field(&mut self, mut message: Span, mut visit: impl FnMut(&mut Self, Field) -> Decoded) -> Decoded {
        while let Some(field) = self.reader.next_field(&mut message)? {
            visit(self, field)?;
        }
        Ok(())
    }

    pub fn model(&mut self) -> Decoded<Model> {
        let (mut model, mut has_graph) = (Model::default(), false);
        self.each_field(0..self.reader.len(), |this, field| {
            match field.number {
                2 => model.origin.producer = this.remark(&field),
                4 => model.origin.domain = this.remark(&field),
                5 => model.origin.version = field.int().unwrap_or(0),
                6 => model.origin.description = this.remark(&field),
                7 => has_graph = this.graph(field.span()?, &mut model.graph, 0).map(|()| true)?,
                8 => this.opset(field.span()?, &mut model.opsets)?,
                14 => this.declaration(&field).and_then(|span| this.property(span, &mut model.metadata))?,
                25 => model.functions.push(this.declaration(&field).and_then(|span| this.function(span))?),
                _ => {}
            }
            Ok(())
        })?;
        match (has_graph, model.opsets.is_empty()) {
            (true, false) => Ok(model),
            (false, _) => Err(ImportError::new("the ONNX model has no graph; the file may be cut off")),
            (_, true) => Err(ImportError::new("the ONNX model names no opset; the file may be cut off")),
        }
    }

    /// Text that is not UTF-8 is no reason to refuse a model here, as no run depends on it.
    fn property(&mut self, message: Span, properties: &mut BTreeMap<String, String>) -> Decoded {
        let (mut key, mut value) = (Vec::new(), Vec::new());
        self.each_field(message, |this, field| match field.number {
            1 => this.reader.bytes(&field).map(|bytes| key = bytes),
            2 => this.reader.bytes(&field).map(|bytes| value = bytes),
            _ => Ok(()),
        })?;
        properties.insert(String::from_utf8_lossy(&key).into(), String::from_utf8_lossy(&value).into());
        Ok(())
    }

    /// Text that no run depends on, and so is no reason to refuse a model.
    fn remark(&mut self, field: &Field) -> String {
        String::from_utf8_lossy(&self.reader.bytes(field).unwrap_or_default()).into()
    }

    fn domain(&mut self, field: &Field) -> Decoded<String> {
        Ok(Some(self.reader.text(field)?).filter(|domain| domain != "ai.onnx").unwrap_or_default())
    }

    fn opset(&mut self, message: Span, opsets: &mut Opsets) -> Decoded {
        let (mut domain, mut version) = (String::new(), 0);
        self.each_field(message, |this, field| {
            match field.number {
                1 => domain = this.domain(&field)?,
                2 => version = field.int()?,
                _ => {}
            }
            Ok(())
        })?;
        opsets.insert(domain, version);
        Ok(())
    }

    fn function(&mut self, message: Span) -> Decoded<Function> {
        let (mut function, before) = (Function::default(), self.reader.decoded_bytes);
        self.each_field(message, |this, field| {
            match field.number {
                1 => function.name = this.reader.text(&field)?,
                4 => function.inputs.push(this.reader.text(&field)?),
                5 => function.outputs.push(this.reader.text(&field)?),
                7 => function.nodes.push(this.node(field.span()?, 0)?),
                9 => this.opset(field.span()?, &mut function.opsets)?,
                10 => function.domain = this.domain(&field)?,
                11 => function.defaults.push(this.attribute(field.span()?, 0)?),
                13 => function.overload = this.reader.text(&field)?,
                _ => {}
            }
            check_arg_count(function.defaults.len()).map_err(|why| ImportError::new(format!("a function's {why}")))
        })?;
        Ok(Function { bytes: self.reader.decoded_bytes - before, ..function })
    }

    fn graph(&mut self, message: Span, graph: &mut Graph, depth: usize) -> Decoded {
        self.limits.check_nesting(depth).map_err(at(message.start))?;
        let mut refused = Vec::new();
        self.each_field(message, |this, field| {
            match field.number {
                1 => graph.nodes.push(this.node(field.span()?, depth)?),
                2 => graph.name = this.reader.text(&field)?,
                5 => {
                    let span = this.declaration(&field)?;
                    let (name, stored) = this.initializer(span.clone())?;
                    refused.extend(stored.is_err().then_some((graph.initializers.len(), span)));
                    graph.initializers.push((name, stored));
                }
                10 => graph.doc = this.remark(&field),
                11 => graph.inputs.push(this.declaration(&field).and_then(|span| this.declared(span))?),
                12 => graph.outputs.push(this.declaration(&field).and_then(|span| this.declared(span))?),
                15 => graph.initializers.push(this.declaration(&field).and_then(|span| this.sparse_tensor(span))?),
                _ => {}
            }
            Ok(())
        })?;
        // A walk through bodies from each of them would not be linear.
        if depth == 0 && !refused.is_empty() {
            self.read_nibbles(graph, refused.clone())?;
        }
        for (index, span) in refused {
            let (name, stored) = &mut graph.initializers[index];
            if stored.is_err()
                && let Some((codes, narrow)) = self.narrow_tensor(span, self.weights)?
            {
                *stored = Ok(codes);
                graph.narrow.insert(name.clone(), narrow);
            }
        }
        Ok(())
    }

    fn node(&mut self, message: Span, depth: usize) -> Decoded<Node> {
        let (mut node, start) = (Node::default(), message.start);
        self.nodes += 1;
        self.limits.check_ops(self.nodes).map_err(at(start))?;
        self.each_field(message, |this, field| {
            match field.number {
                1 => node.inputs.push(this.reader.text(&field)?),
                2 => node.outputs.push(this.reader.text(&field)?),
                3 => node.name = this.reader.text(&field)?,
                4 => node.op_type = this.reader.text(&field)?,
                5 => node.attributes.push(this.attribute(field.span()?, depth)?),
                7 => node.domain = this.domain(&field)?,
                8 => node.overload = this.reader.text(&field)?,
                _ => {}
            }
            check_arg_count(node.attributes.len()).map_err(|why| at(start)(format!("a node's {why}")))
        })?;
        if node.op_type.is_empty() { Err(damaged(start, "a node has no op type")) } else { Ok(node) }
    }

    fn attribute(&mut self, message: Span, depth: usize) -> Decoded<(String, Attribute)> {
        let (mut name, mut reference, mut kind, start) = (String::new(), String::new(), 0, message.start);
        let (mut single, mut floats, mut ints, mut strings) = (None, Vec::new(), Vec::new(), Vec::new());
        // A writer may leave out a value that is zero or empty, or write those of every kind: `kind` decides.
        let (mut float, mut int, mut bytes) = (Vec::new(), 0, Vec::new());
        self.each_field(message, |this, field| {
            match field.number {
                1 => name = this.reader.text(&field)?,
                2 => this.reader.floats(&field, &mut float)?,
                3 => int = field.int()?,
                4 => bytes = this.reader.bytes(&field)?,
                5 => {
                    single = Some(match this.narrow_tensor(field.span()?, Weights::Read)? {
                        Some((codes, narrow)) => Attribute::Narrow(codes, narrow),
                        None => attribute_of(this.tensor(field.span()?)?, &field.span()?)?,
                    });
                }
                6 => {
                    let mut graph = Box::<Graph>::default();
                    this.graph(field.span()?, &mut graph, depth + 1)?;
                    single = Some(Attribute::Graph(graph));
                }
                7 => this.reader.floats(&field, &mut floats)?,
                8 => this.reader.ints(&field, &mut |value| ints.push(value))?,
                9 => strings.push(this.reader.bytes(&field)?),
                20 => kind = field.int()?,
                21 => reference = this.reader.text(&field)?,
                22 => single = Some(attribute_of(this.sparse_tensor(field.span()?)?, &field.span()?)?),
                _ => {}
            }
            Ok(())
        })?;
        let value = match (kind, single) {
            _ if !reference.is_empty() => Attribute::Reference(reference),
            (1, _) => Attribute::Plain(Arg::Float(float.pop().unwrap_or(0.0))),
            (2, _) => Attribute::Plain(Arg::Int(int)),
            (3, _) => Attribute::Plain(Arg::Bytes(bytes)),
            (4 | 5 | 11, Some(single)) => single,
            (6, _) => Attribute::Plain(floats.into()),
            (7, _) => Attribute::Plain(Arg::Ints(ints)),
            (8, _) => Attribute::Plain(Arg::Strings(strings)),
            (0 | 4 | 5 | 11, _) => return Err(damaged(start, format_args!("the attribute `{name}` has no value"))),
            _ => Attribute::Unsupported(Refusal::new(format_args!("the kind of value in the attribute `{name}`"))),
        };
        Ok((name, value))
    }
}
