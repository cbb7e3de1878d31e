//! Nodes that have graphs as attributes.

use super::MAX_DEPTH;
use super::convert::{Attributes, Converted, Converter, Scope};
use super::missing::Refusal;
use super::proto::{Attribute, Graph};
use crate::{Net, OpDef, OpKind};

fn body<'m>(attributes: &Attributes<'m>, name: &str) -> Converted<&'m Graph> {
    match attributes.iter().find(|(known, _)| *known == name) {
        Some((_, Attribute::Graph(graph))) => Ok(graph),
        _ => Err(format!("expected a graph in the attribute `{name}`")),
    }
}

impl<'m> Converter<'m> {
    /// Adds an `If`, a `Loop` or a `Scan`.
    pub(super) fn add_control(
        &mut self,
        mut def: OpDef,
        _opset: i64,
        attributes: &Attributes<'m>,
        scope: &Scope<'m, '_>,
        ops: &mut Vec<OpDef>,
    ) -> Converted<Vec<Refusal>> {
        if scope.depth >= MAX_DEPTH {
            return Err(format!("functions and graphs are nested more than {MAX_DEPTH} deep"));
        }
        if def.op_type != "If" {
            return Ok(vec![Refusal::new(format_args!("the op `{}`", def.op_type))]);
        }
        let [then_net, else_net] = ["then_branch", "else_branch"].map(|name| {
            self.branch(body(attributes, name)?, &def.outputs, scope).map_err(|why| format!("in `{name}`, {why}"))
        });
        def.kind = OpKind::If(Box::new([then_net?, else_net?]));
        ops.push(def);
        Ok(Vec::new())
    }

    /// One side of an `If`, as a net that writes the node's `outputs`.
    fn branch(&mut self, graph: &'m Graph, outputs: &[String], outer: &Scope<'m, '_>) -> Converted<Net> {
        if graph.outputs.len() < outputs.len() {
            return Err(format!("there are {} outputs, expected {}", graph.outputs.len(), outputs.len()));
        }
        let (mut scope, mut net) = (outer.inner(), Net { name: graph.name.clone(), ..Net::default() });
        let results = || graph.outputs.iter().map(|output| &output.name);
        self.add_graph(graph, &mut scope, &mut net.ops)?;
        self.pass_results(results(), outputs, &scope, &mut net.ops)?;
        Ok(net)
    }
}
