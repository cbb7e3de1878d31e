//! A node as a rule sees it.

use std::cell::Cell;
use std::fmt;

use ringmail_devices::{DType, Tensor};
use ringmail_ops::Arg;

use crate::Name;
use crate::OpDef;
use crate::import::missing::Refusal;
use crate::import::onnx::proto::Attribute;
use crate::import::onnx::tensor::{element_type, widened};

/// An attribute, or `None` if the node lacks it. One of another kind is refused.
type Found<T> = Result<Option<T>, Refusal>;

/// An ONNX node on its way to being our op. The op starts with the node's inputs and outputs, and no arguments.
pub(in crate::import::onnx) struct Node<'a> {
    op_type: &'static str,
    opset: i64,
    attributes: &'a [(&'a str, &'a Attribute)],
    is_read: Vec<Cell<bool>>,
    def: &'a mut OpDef,
}

impl<'a> Node<'a> {
    pub fn new(
        op_type: &'static str,
        opset: i64,
        attributes: &'a [(&'a str, &'a Attribute)],
        def: &'a mut OpDef,
    ) -> Self {
        let is_read = vec![Cell::new(false); attributes.len()];
        Node { op_type, opset, attributes, is_read, def }
    }

    /// Refuses the attributes that were not looked at.
    pub fn finish(self) -> Result<(), Vec<Refusal>> {
        let unread = self.attributes.iter().zip(&self.is_read).filter(|(_, is_read)| !is_read.get());
        let refusals: Vec<_> =
            unread.map(|((name, _), _)| self.refuse(format_args!("the attribute `{name}`"))).collect();
        if refusals.is_empty() { Ok(()) } else { Err(refusals) }
    }

    pub fn op_type(&self) -> &'static str {
        self.op_type
    }

    pub fn attribute_names(&self) -> Vec<&'a str> {
        self.attributes.iter().map(|&(name, _)| name).collect()
    }

    pub fn opset(&self) -> i64 {
        self.opset
    }

    /// Refuses this op "with `what`", as in `node.refuse("more than one output")`.
    pub fn refuse(&self, what: impl fmt::Display) -> Refusal {
        Refusal::new(format_args!("`{}` with {what}", self.op_type))
    }

    /// Refuses the value that an attribute has, or its absence.
    pub fn refuse_value(&self, name: &str) -> Refusal {
        match self.get(name) {
            Ok(Some(value)) => self.refuse(format_args!("`{name}` = {value}")),
            Ok(None) => self.refuse(format_args!("no `{name}`")),
            Err(refusal) => refusal,
        }
    }

    fn find(&self, name: &str) -> Option<&'a Attribute> {
        let position = self.attributes.iter().position(|(known, _)| *known == name)?;
        self.is_read[position].set(true);
        Some(self.attributes[position].1)
    }

    /// Accepts attributes that do not change the answer.
    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| _ = self.find(name));
    }

    /// An attribute of any kind. A list of floats is a tensor.
    pub fn get(&self, name: &str) -> Found<&'a Arg> {
        match self.find(name) {
            None => Ok(None),
            Some(Attribute::Plain(value)) => Ok(Some(value)),
            Some(Attribute::Unsupported(refusal)) => Err(refusal.clone()),
            Some(Attribute::Narrow(_, narrow)) => Err(self.refuse(format_args!("the type {}", narrow.name))),
            Some(Attribute::Graph(_) | Attribute::Reference(_)) => {
                Err(self.refuse(format_args!("a graph in `{name}`")))
            }
        }
    }

    fn typed<T>(&self, name: &str, read: impl FnOnce(&'a Arg) -> Option<T>) -> Found<T> {
        self.get(name)?.map(|value| read(value).ok_or_else(|| self.refuse_value(name))).transpose()
    }

    pub fn int(&self, name: &str) -> Found<i64> {
        self.typed(name, |value| if let Arg::Int(value) = value { Some(*value) } else { None })
    }

    pub fn flag(&self, name: &str) -> Found<bool> {
        Ok(self.int(name)?.map(|value| value != 0))
    }

    pub fn float(&self, name: &str) -> Found<f32> {
        self.typed(name, |value| if let Arg::Float(value) = value { Some(*value) } else { None })
    }

    pub fn text(&self, name: &str) -> Found<&'a str> {
        self.typed(name, |value| if let Arg::Bytes(bytes) = value { str::from_utf8(bytes).ok() } else { None })
    }

    pub fn ints(&self, name: &str) -> Found<&'a [i64]> {
        self.typed(name, |value| if let Arg::Ints(values) = value { Some(&values[..]) } else { None })
    }

    pub fn floats(&self, name: &str) -> Found<&'a [f32]> {
        self.typed(name, |value| if let Arg::Tensor(tensor) = value { tensor.as_slice().ok() } else { None })
    }

    pub fn texts(&self, name: &str) -> Found<Vec<&'a str>> {
        self.typed(name, |value| match value {
            Arg::Strings(strings) => strings.iter().map(|bytes| str::from_utf8(bytes).ok()).collect(),
            _ => None,
        })
    }

    /// A tensor. One of halves has been widened to float32.
    pub fn tensor(&self, name: &str) -> Found<&'a Tensor> {
        self.typed(name, |value| if let Arg::Tensor(tensor) = value { Some(tensor) } else { None })
    }

    /// An element type, with float32 for the halves. Ops take it as an argument by its `name()`.
    pub fn dtype(&self, name: &str) -> Found<DType> {
        self.int(name)?.map(|number| element_type(number).map(widened)).transpose()
    }

    /// Sets an argument of our op.
    pub fn set(&mut self, name: &str, value: impl Into<Arg>) {
        self.def.args.set(name, value);
    }

    /// Makes an attribute, if the node has it, our op's argument `argument`. The op must check its value.
    pub fn keep_as(&mut self, name: &str, argument: &str) -> Result<(), Refusal> {
        self.get(name)?.into_iter().for_each(|value| self.set(argument, value.clone()));
        Ok(())
    }

    /// As [`keep_as`](Self::keep_as), under the attributes' own names.
    pub fn keep(&mut self, names: &[&str]) -> Result<(), Refusal> {
        names.iter().try_for_each(|name| self.keep_as(name, name))
    }

    /// How many inputs there are, up to the last that is present.
    pub fn input_count(&self) -> usize {
        self.def.inputs.len()
    }

    pub fn has_input(&self, index: usize) -> bool {
        self.def.inputs.get(index).is_some_and(|blob| !blob.is_empty())
    }

    /// The blobs that our op reads, for dropping or reordering. The empty name is an absent input.
    pub fn inputs_mut(&mut self) -> &mut Vec<Name> {
        &mut self.def.inputs
    }

    /// How many outputs there are, up to the last that is wanted. Our op must write them all.
    pub fn output_count(&self) -> usize {
        self.def.outputs.len()
    }

    /// Adds outputs that nothing reads, until our op has `count`.
    pub fn pad_outputs(&mut self, count: usize) {
        self.def.outputs.resize(self.def.outputs.len().max(count), Name::default());
    }
}
