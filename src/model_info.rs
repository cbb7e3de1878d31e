//! What a model's file declares.

use std::collections::BTreeMap;

use ringmail_graph::TensorType;
use ringmail_graph::import::Description;

use crate::{DType, Dimension, ValueKind};

/// What a model takes, gives and needs. [`Engine::inspect`](crate::Engine::inspect) finds that without reading its weights.
#[derive(Clone, Debug)]
pub struct ModelInfo(pub(crate) Description);

impl ModelInfo {
    /// The inputs that have no initializer. A Caffe2 net lists its weights among them.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = BlobInfo<'_>> {
        self.0.interface.inputs.iter().map(BlobInfo)
    }

    /// The inputs that have an initializer as their default. Runs can be given those that [`Load::inputs`](crate::Load::inputs)
    /// names.
    pub fn defaulted_inputs(&self) -> impl ExactSizeIterator<Item = BlobInfo<'_>> {
        self.0.interface.defaulted_inputs.iter().map(BlobInfo)
    }

    /// The outputs.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = BlobInfo<'_>> {
        self.0.interface.outputs.iter().map(BlobInfo)
    }

    /// An ONNX model's `metadata_props`, such as the names of its classes.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.0.interface.metadata
    }

    /// How many ops of each type the file lists, with those in the bodies of `If`, `Loop` and `Scan`.
    pub fn op_counts(&self) -> &BTreeMap<String, usize> {
        &self.0.op_counts
    }

    /// Each thing that the model needs and the engine lacks, in words for people.
    pub fn unsupported(&self) -> &[String] {
        &self.0.unsupported
    }
}

/// An input or an output, as a file declares it. Runs check an input's type, rank and fixed sizes, and not an output's.
#[derive(Clone, Copy, Debug)]
pub struct BlobInfo<'a>(pub(crate) &'a (String, TensorType));

impl<'a> BlobInfo<'a> {
    /// Its name.
    pub fn name(&self) -> &'a str {
        &self.0.0
    }

    /// Whether it is a tensor, a sequence or a map. The type and the shape are then those of its tensors or values.
    pub fn kind(&self) -> ValueKind {
        self.0.1.kind
    }

    /// Whether it may have no value. Such an input may be left out, and such an output holds `()`.
    pub fn is_optional(&self) -> bool {
        self.0.1.is_optional
    }

    /// The type of its elements, if that is declared. For types of under 16 bits that tensors lack it is uint8, which holds the bits.
    pub fn dtype(&self) -> Option<DType> {
        self.0.1.dtype
    }

    /// Its dimensions, if they are declared.
    pub fn shape(&self) -> Option<&'a [Dimension]> {
        self.0.1.shape.as_deref()
    }
}
