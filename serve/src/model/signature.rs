//! What a model takes and gives.

use ringmail::{BlobInfo, DType, Dimension, Graph};

/// An input or an output. A file need not declare its type or its shape.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub name: String,
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Dimension>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Port {
    fn of(blob: BlobInfo<'_>) -> Port {
        Port { name: blob.name().into(), dtype: blob.dtype(), shape: blob.shape().map(Vec::from) }
    }

    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The size along an axis, if that is declared and fixed.
    pub fn fixed(&self, axis: usize) -> Option<usize> {
        if let Dimension::Fixed(size) = self.shape.as_ref()?.get(axis)? { Some(*size) } else { None }
    }

    /// The name of an axis, if it is declared as free.
    pub fn free(&self, axis: usize) -> Option<&str> {
        if let Dimension::Free(name) = self.shape.as_ref()?.get(axis)? { Some(name) } else { None }
    }

    /// How many elements it has, if its shape is fixed.
    pub fn fixed_len(&self) -> Option<usize> {
        (0..self.rank()?).try_fold(1usize, |len, axis| len.checked_mul(self.fixed(axis)?))
    }
}

impl Signature {
    pub(super) fn declared(graph: &Graph) -> Signature {
        Signature {
            inputs: graph.declared_inputs().map(Port::of).collect(),
            outputs: graph.declared_outputs().map(Port::of).collect(),
        }
    }

    /// A decoder takes and gives one string, under the names that Triton's backends for language models use.
    pub(super) fn of_decoder() -> Signature {
        let text =
            |name: &str| Port { name: name.into(), dtype: Some(DType::String), shape: Some(vec![Dimension::Fixed(1)]) };
        Signature { inputs: vec![text("text_input")], outputs: vec![text("text_output")] }
    }

    /// The ports that a run really has, which leaves out weights and state.
    pub(super) fn narrowed<'a>(
        &self,
        inputs: impl Iterator<Item = &'a str>,
        outputs: impl Iterator<Item = &'a str>,
    ) -> Signature {
        let port = |known: Option<&Port>, name: &str| {
            known.cloned().unwrap_or_else(|| Port { name: name.into(), dtype: None, shape: None })
        };
        Signature {
            inputs: inputs.map(|name| port(self.input(name), name)).collect(),
            outputs: outputs.map(|name| port(self.output(name), name)).collect(),
        }
    }

    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }

    pub fn output(&self, name: &str) -> Option<&Port> {
        self.outputs.iter().find(|port| port.name == name)
    }
}
