//! The inputs and outputs of a model's main graph, and the ops between their declared forms and those within a net.

use std::collections::HashSet;

use ringmail_devices::DType;
use ringmail_ops::Args;

use super::convert::{Converted, Converter, Scope, cast, helper};
use super::hints::Hint;
use super::proto::Graph;
use super::tensor::{is_half, widened};
use crate::{Net, OpDef, TensorType, ValueKind};

/// The op that makes a value of this type fit for ops, or for callers, unless it is so already.
fn crossing(declared: &TensorType, [from, to]: [&str; 2], is_inward: bool) -> Option<OpDef> {
    let dtype = declared.dtype.filter(|&dtype| is_half(dtype)).map(|half| if is_inward { DType::F32 } else { half });
    match declared.kind {
        ValueKind::Tensor if !declared.is_optional => dtype.map(|dtype| cast(from, to, dtype)),
        ValueKind::Tensor if dtype.is_none() => None,
        ValueKind::Tensor | ValueKind::Sequence => {
            let args = Args::from_iter(dtype.map(|dtype| ("to", dtype.name())));
            Some(helper(if is_inward { "ValueIn" } else { "ValueOut" }, [from.into()], to, args))
        }
        _ => None,
    }
}

impl<'m> Converter<'m> {
    /// Has the value `name` go in a blob of its own, if it needs an op to cross the edge. Gives that op.
    fn cross(
        &mut self,
        name: &'m str,
        declared: &TensorType,
        is_inward: bool,
        scope: &mut Scope<'m, '_>,
    ) -> Option<OpDef> {
        crossing(declared, [name, name], is_inward)?;
        let form = if declared.kind == ValueKind::Sequence { "sequence" } else { "float32" };
        let inner = self.unused_name(format!("{name}#{form}"));
        let op = crossing(declared, if is_inward { [name, &inner] } else { [&inner, name] }, is_inward);
        scope.chosen.insert(name, inner);
        op
    }

    pub(super) fn add_inputs(&mut self, graph: &'m Graph, scope: &mut Scope<'m, '_>, net: &mut Net) -> Converted {
        let initialized: HashSet<&str> = graph.initializers.iter().map(|(name, _)| name.as_str()).collect();
        for input in &graph.inputs {
            let name = &input.name;
            let mut declared = input.tensor_type.clone().unwrap_or_else(|refusal| {
                self.missing.add(refusal, || format!("the input `{name}`"));
                TensorType::default()
            });
            if initialized.contains(name.as_str()) {
                declared.dtype = declared.dtype.map(widened);
            } else {
                net.ops.extend(self.cross(name, &declared, true, scope));
                let blob = self.define(name, scope)?;
                self.hints.set(&blob, Hint::of_input(input));
            }
            // The planner goes by a shape only if it is that of the value itself.
            declared.shape.take_if(|_| declared.kind != ValueKind::Tensor || declared.is_optional);
            net.external_inputs.push(name.clone());
            net.input_types.insert(name.clone(), declared);
        }
        Ok(())
    }

    /// Gives the ops that must come after the graph's nodes.
    pub(super) fn add_outputs(&mut self, graph: &'m Graph, scope: &mut Scope<'m, '_>, net: &mut Net) -> Vec<OpDef> {
        let mut ops = Vec::new();
        for output in &graph.outputs {
            let name = output.name.as_str();
            match &output.tensor_type {
                Err(refusal) => self.missing.add(refusal.clone(), || format!("the output `{name}`")),
                Ok(_) if scope.blobs.contains_key(name) || scope.chosen.contains_key(name) => {}
                Ok(declared) => ops.extend(self.cross(name, declared, false, scope)),
            }
            net.external_outputs.push(name.into());
        }
        ops
    }
}
