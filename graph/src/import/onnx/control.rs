//! Nodes that have graphs as attributes: `If`, `Loop` and `Scan`.

use std::collections::HashSet;

use ringmail_devices::{DType, Shape};
use ringmail_ops::Args;

use super::convert::{Converted, Converter, Scope, helper};
use super::hints::Hint;
use super::lower::Node;
use super::proto::{Attribute, Attributes, Declared, Graph};
use super::tensor::widened;
use crate::import::missing::Refusal;
use crate::{Dimension, Loop, Name, Net, OpDef, OpKind, Sweep};

/// A node's attributes, read.
enum Control<'m> {
    If([&'m Graph; 2]),
    Loop(&'m Graph),
    /// The body, and how the inputs are sliced and the outputs stacked.
    Scan(&'m Graph, Vec<Sweep>, Vec<Sweep>),
}

const BRANCHES: [&str; 2] = ["then_branch", "else_branch"];

fn sweeps(node: &Node<'_>, side: &str, count: usize) -> Result<Vec<Sweep>, Refusal> {
    let [axes, directions] = ["axes", "directions"].map(|what| {
        let name = format!("scan_{side}_{what}");
        match node.ints(&name)? {
            Some(values) if values.len() != count => Err(node.refuse_value(&name)),
            values => Ok(values.map_or_else(|| vec![0; count], <[i64]>::to_vec)),
        }
    });
    Ok(axes?.into_iter().zip(directions?).map(|(axis, way)| Sweep { axis, is_reversed: way != 0 }).collect())
}

fn read<'m>(node: &Node<'_>, attributes: &Attributes<'m>) -> Result<Control<'m>, Refusal> {
    let graph = |name: &str| match attributes.iter().find(|(known, _)| *known == name) {
        Some(&(_, Attribute::Graph(graph))) => {
            node.ignore(&[name]);
            Ok(&**graph)
        }
        _ => Err(node.refuse_value(name)),
    };
    Ok(match node.op_type() {
        "If" => Control::If([graph(BRANCHES[0])?, graph(BRANCHES[1])?]),
        "Loop" => Control::Loop(graph("body")?),
        _ if node.opset() < 9 => return Err(Refusal::new("`Scan` of opset 8 (it runs from 9 on)")),
        _ => {
            let count = node.int("num_scan_inputs")?.and_then(|count| usize::try_from(count).ok());
            let sliced = count.filter(|count| (1..=node.input_count()).contains(count));
            let (sliced, body) = (sliced.ok_or_else(|| node.refuse_value("num_scan_inputs"))?, graph("body")?);
            let stacked = body.outputs.len().saturating_sub(node.input_count() - sliced);
            Control::Scan(body, sweeps(node, "input", sliced)?, sweeps(node, "output", stacked)?)
        }
    })
}

/// The type and shape that a body declares for a slice, with 0 for the sizes that it leaves open.
fn slice_type(output: &Declared) -> (DType, Shape) {
    let declared = output.tensor_type.clone().unwrap_or_default();
    let size = |dimension| if let Dimension::Fixed(size) = dimension { size } else { 0 };
    (declared.dtype.map_or(DType::F32, widened), declared.shape.into_iter().flatten().map(size).collect())
}

impl<'m> Converter<'m> {
    /// Adds the node `def`, whose type is `op_type`. Gives what it needs and we lack.
    pub(super) fn add_control(
        &mut self,
        mut def: OpDef,
        (op_type, opset): (&'static str, i64),
        attributes: &Attributes<'m>,
        scope: &Scope<'m, '_>,
        ops: &mut Vec<OpDef>,
    ) -> Converted<Vec<Refusal>> {
        self.limits.check_nesting(scope.depth + 1)?;
        let node = Node::new(op_type, opset, attributes, &mut def);
        let control =
            match read(&node, attributes).map_err(|refusal| vec![refusal]).and_then(|it| node.finish().map(|()| it)) {
                Ok(control) => control,
                Err(refusals) => return Ok(refusals),
            };
        let within = |attribute: &'static str| move |why: String| format!("in `{attribute}`, {why}");
        def.kind = match control {
            Control::If(graphs) => {
                let [then_net, else_net] =
                    [0, 1].map(|side| self.branch(graphs[side], &def.outputs, scope).map_err(within(BRANCHES[side])));
                OpKind::If(Box::new([then_net?, else_net?]))
            }
            Control::Loop(graph) => self.repeated(graph, None, &mut def, scope).map_err(within("body"))?,
            Control::Scan(graph, sliced, stacked) => {
                self.repeated(graph, Some((sliced, stacked)), &mut def, scope).map_err(within("body"))?
            }
        };
        ops.push(def);
        Ok(Vec::new())
    }

    /// One side of an `If`, as a net that writes the node's `outputs`.
    fn branch(&mut self, graph: &'m Graph, outputs: &[Name], outer: &Scope<'m, '_>) -> Converted<Net> {
        if graph.outputs.len() < outputs.len() {
            return Err(format!("there are {} outputs, expected {}", graph.outputs.len(), outputs.len()));
        }
        let (mut scope, mut net) = (outer.inner(), Net { name: graph.name.clone(), ..Net::default() });
        self.add_graph(graph, &mut scope, &mut net.ops)?;
        self.pass_results(graph.outputs.iter().map(|output| &output.name), outputs, &scope, &mut net.ops)?;
        Ok(net)
    }

    /// The body of a `Loop`, or of a `Scan`, which has neither a turn's number nor a condition.
    fn repeated(
        &mut self,
        graph: &'m Graph,
        scan: Option<(Vec<Sweep>, Vec<Sweep>)>,
        def: &mut OpDef,
        outer: &Scope<'m, '_>,
    ) -> Converted<OpKind> {
        let (mut scope, mut body) = (outer.inner(), Net { name: graph.name.clone(), ..Net::default() });
        if scan.is_some() {
            def.inputs.splice(0..0, [Name::default(), Name::default()]);
            body.external_inputs.extend(["turn", "condition"].map(|name| self.unused_name(name.into())));
            body.external_outputs.push(body.external_inputs[1].clone());
        }
        def.inputs.resize(def.inputs.len().max(2), Name::default());
        let expected = def.inputs.len() - body.external_inputs.len();
        let weights: HashSet<&str> = graph.initializers.iter().map(|(name, _)| name.as_str()).collect();
        // Old files list a graph's initializers among its inputs, behind the others.
        let is_weight = |input: &Declared| weights.contains(input.name.as_str());
        if !graph.inputs.get(expected..).is_some_and(|rest| rest.iter().all(is_weight)) {
            return Err(format!("there are {} inputs, expected {expected}", graph.inputs.len()));
        }
        for input in &graph.inputs[..expected] {
            self.functions.charge(input.name.len())?;
            let blob = self.define(&input.name, &mut scope)?;
            let may_be_placeholder = self.hints.of(&def.inputs[body.external_inputs.len()]).may_be_placeholder;
            self.hints.set(&blob, Hint { may_be_placeholder, ..Hint::default() });
            body.external_inputs.push(blob);
        }
        self.add_graph(graph, &mut scope, &mut body.ops)?;
        for Declared { name, .. } in &graph.outputs {
            let mut blob = scope.blob(name).map_err(|why| format!("the output {why}"))?;
            self.functions.charge(blob.len())?;
            if let Some(narrow) = self.hints.of(&blob).narrow {
                let refusal = Refusal::new(format_args!("a loop that gives the type {}", narrow.name));
                self.missing.add(refusal, || format!("the output `{name}`"));
            }
            if !scope.blobs.contains_key(name.as_str()) || weights.contains(name.as_str()) {
                let own = self.unused_name(blob.clone());
                body.ops.push(helper("Alias", [std::mem::replace(&mut blob, own.clone())], &own, Args::new()));
            }
            body.external_outputs.push(blob);
        }
        if body.ops.is_empty() {
            // Messages about a body's steps are worded in its ops, so it needs one.
            let unused = self.unused_name("turn".into());
            body.ops.push(helper("Alias", [body.external_inputs[0].clone()], &unused, Args::new()));
        }

        let (sliced, sweeps) = scan.unwrap_or_default();
        let (carried, given) = (def.inputs.len() - 2 - sliced.len(), body.external_outputs.len());
        let least = 1 + carried.max(def.outputs.len());
        if given < least {
            return Err(format!("there are {} outputs, expected {} more", graph.outputs.len(), least - given));
        }
        def.outputs.resize_with(given - 1, || self.unused_name("unused".into()).into());
        let slices = graph.outputs[graph.outputs.len() - (given - 1 - carried)..].iter().map(slice_type);
        let sweeps = sweeps.into_iter().chain(std::iter::repeat(Sweep::default()));
        let stacked = slices.zip(sweeps).map(|((dtype, shape), sweep)| (sweep, dtype, shape)).collect();
        Ok(OpKind::Loop(Box::new(Loop { body, sliced, stacked })))
    }
}
