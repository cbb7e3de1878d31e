//! What a model declares.

use std::collections::{BTreeMap, HashSet};

use super::proto::{Attribute, Declared, Model};
use crate::import::{Interface, Origin};
use crate::{Name, Net, OpKind};

pub(super) fn interface(model: &Model) -> Interface {
    let graph = &model.graph;
    let initialized: HashSet<&str> = graph.initializers.iter().map(|(name, _)| name.as_str()).collect();
    let typed = |declared: &Declared| (declared.name.clone(), declared.tensor_type.clone().unwrap_or_default());
    Interface {
        inputs: graph.inputs.iter().filter(|input| !initialized.contains(&*input.name)).map(typed).collect(),
        defaulted_inputs: graph.inputs.iter().filter(|input| initialized.contains(&*input.name)).map(typed).collect(),
        outputs: graph.outputs.iter().map(typed).collect(),
        metadata: model.metadata.clone(),
        origin: Origin { graph_name: graph.name.clone(), graph_description: graph.doc.clone(), ..model.origin.clone() },
    }
}

/// A call of a function counts as one op of the function's name.
pub(super) fn op_counts(model: &Model) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let mut graphs = vec![&model.graph];
    while let Some(graph) = graphs.pop() {
        for node in &graph.nodes {
            *counts.entry(node.op_type.clone()).or_default() += 1;
            for (_, attribute) in &node.attributes {
                if let Attribute::Graph(body) = attribute {
                    graphs.push(body);
                }
            }
        }
    }
    counts
}

/// A node's result is never state. The blobs of a loop's body are apart from the net's already.
pub(super) fn results_of_nodes(net: &Net) -> Vec<Name> {
    let (mut names, mut nets) = (Vec::new(), vec![net]);
    while let Some(net) = nets.pop() {
        for def in &net.ops {
            names.extend_from_slice(&def.outputs);
            if let OpKind::If(branches) = &def.kind {
                nets.extend(branches.iter());
            }
        }
    }
    names
}
