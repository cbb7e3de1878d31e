//! What a model takes and gives.

use ringmail::{BlobInfo, DType, Dimension, Graph, Net, ValueKind};

use crate::settings::StateSettings;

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
    /// The outputs that are sequences or maps, which the protocol has no form for.
    pub unserved: Vec<String>,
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
            unserved: graph
                .declared_outputs()
                .filter(|blob| !matches!(blob.kind(), ValueKind::Tensor))
                .map(|blob| blob.name().into())
                .collect(),
        }
    }

    /// A decoder takes and gives one string, under the names that Triton's backends for language models use.
    pub(super) fn of_decoder() -> Signature {
        let text =
            |name: &str| Port { name: name.into(), dtype: Some(DType::String), shape: Some(vec![Dimension::Fixed(1)]) };
        Signature { inputs: vec![text("text_input")], outputs: vec![text("text_output")], unserved: Vec::new() }
    }

    /// The ports that a client deals with, in the file's order. That leaves out weights and state, and adds any that the
    /// file has not declared. An input that the net never reads is still taken.
    pub(super) fn of_net(self, net: &Net, state: &[StateSettings]) -> Signature {
        fn ports<'a>(
            mut ports: Vec<Port>,
            names: impl Iterator<Item = &'a str>,
            keep: impl Fn(&String) -> bool,
        ) -> Vec<Port> {
            let undeclared: Vec<_> = names.filter(|name| ports.iter().all(|port| port.name != *name)).collect();
            ports.extend(undeclared.into_iter().map(|name| Port { name: name.into(), dtype: None, shape: None }));
            ports.retain(|port| keep(&port.name));
            ports
        }
        let weights = net.workspace().names();
        let is_given = |name: &String| net.input_names().any(|input| input == name) || !weights.contains(name);
        Signature {
            inputs: ports(self.inputs, net.input_names(), |name| {
                is_given(name) && state.iter().all(|it| it.input != *name)
            }),
            outputs: ports(self.outputs, net.output_names(), |name| {
                !self.unserved.contains(name) && state.iter().all(|it| it.output != *name)
            }),
            unserved: self.unserved,
        }
    }

    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }

    pub fn output(&self, name: &str) -> Option<&Port> {
        self.outputs.iter().find(|port| port.name == name)
    }
}
