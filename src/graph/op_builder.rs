//! Adding one op to a graph.

use std::sync::Arc;

use ringmail_graph::{OpDef, OpKind};

use super::{Blob, BlobName, Graph};
use crate::{Arg, Device, Op, Schema};

/// Describes one op. It is added by [`output`](Self::output), [`outputs`](Self::outputs) or [`add`](Self::add).
#[must_use = "the op is added only by `output`, `outputs` or `add`"]
pub struct OpBuilder<'g> {
    graph: &'g mut Graph,
    def: OpDef,
}

impl Graph {
    /// Begins an op of a built-in or registered type.
    pub fn op(&mut self, op_type: impl Into<String>) -> OpBuilder<'_> {
        OpBuilder { graph: self, def: OpDef { op_type: op_type.into().into(), ..OpDef::default() } }
    }

    /// Begins an op that is given as a value, with no need to register its type.
    pub fn custom_op(&mut self, op_type: impl Into<String>, schema: Schema, op: impl Op) -> OpBuilder<'_> {
        let mut builder = self.op(op_type);
        builder.def.kind = OpKind::Given(Arc::new(op), Arc::new(schema));
        builder
    }

    /// Adds an `If`: the ops of `then` run if `condition` holds one true bool, and those of `otherwise` if not.
    ///
    /// The branches use this graph's blobs by name, as text. A blob that the branch taken does not write keeps its value.
    pub fn branch(&mut self, condition: impl BlobName, then: Graph, otherwise: Graph) {
        let bodies = [then, otherwise].map(|body| {
            self.state.extend(body.state);
            self.inits.extend(body.inits);
            self.mistake = self.mistake.take().or(body.mistake);
            body.net
        });
        let mut builder = self.op("If").input(condition);
        builder.def.kind = OpKind::If(Box::new(bodies));
        builder.add();
    }
}

impl OpBuilder<'_> {
    /// Names the op, for messages and for [`op_cost`](crate::EngineBuilder::op_cost).
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.def.name = name.into();
        self
    }

    /// Adds an input.
    pub fn input(mut self, blob: impl BlobName) -> Self {
        self.def.inputs.push(blob.name_in(self.graph).into());
        self
    }

    /// Adds several inputs.
    pub fn inputs(self, blobs: impl IntoIterator<Item = impl BlobName>) -> Self {
        blobs.into_iter().fold(self, Self::input)
    }

    /// Orders the op as if it read `blob`, without handing the blob to it.
    pub fn after(mut self, blob: impl BlobName) -> Self {
        self.def.control_inputs.push(blob.name_in(self.graph).into());
        self
    }

    /// Sets an argument.
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<Arg>) -> Self {
        self.def.args.set(name, value);
        self
    }

    /// Puts the op on `device`, or on the CPU if it has no kernel there.
    pub fn on(mut self, device: Device) -> Self {
        (self.def.device, self.def.pinned) = (Some(device), false);
        self
    }

    /// Puts the op on `device`. Loading fails if it has no kernel there.
    pub fn pin(mut self, device: Device) -> Self {
        (self.def.device, self.def.pinned) = (Some(device), true);
        self
    }

    /// Pins the op to a stream of its GPU. Ops with one number share a stream that no other op uses.
    pub fn stream(mut self, number: u32) -> Self {
        self.def.stream = Some(number);
        self
    }

    /// Adds an output, for when the op's outputs are not known as an array. Finish with [`add`](Self::add).
    pub fn writes(mut self, blob: impl BlobName) -> Self {
        self.def.outputs.push(blob.name_in(self.graph).into());
        self
    }

    /// Adds the op with these outputs. Naming an existing blob replaces its value for later ops.
    pub fn outputs<const N: usize>(mut self, blobs: [impl BlobName; N]) -> [Blob; N] {
        let handles = blobs.map(|blob| {
            let name = blob.name_in(self.graph);
            self.def.outputs.push(name.as_str().into());
            self.graph.blob(name)
        });
        self.add();
        handles
    }

    /// Adds the op with this output. Naming an existing blob replaces its value for later ops.
    pub fn output(self, blob: impl BlobName) -> Blob {
        let [handle] = self.outputs([blob]);
        handle
    }

    /// Adds the op.
    pub fn add(self) {
        self.graph.net.ops.push(self.def);
    }
}
