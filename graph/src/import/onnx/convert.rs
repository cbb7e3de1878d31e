//! Turns a model's graphs into nets: gives every value a blob of its own, and lowers the nodes.

use std::collections::{HashMap, HashSet};

use ringmail_devices::{DType, Tensor};
use ringmail_ops::{Args, Registry};

use super::emit::{add_registered, registered_name};
use super::functions::Functions;
use super::hints::{Hint, Hints, ignores_types};
use super::lower::{self, NEWEST_OPSET, Rule, Rules, vendor};
use super::order::running_order;
use super::proto::{Attribute, Attributes, Graph, Model, Node, Opsets, Stored};
use super::tensor::is_half;
use crate::import::missing::{Missing, Refusal};
use crate::import::{ImportError, Options};
use crate::stack::deeper;
use crate::{Limits, Name, Net, OpDef};

/// An error here means that the model is malformed. What we merely lack goes to [`Converter::missing`].
pub(super) type Converted<T = ()> = Result<T, String>;

/// The model, or one call of a function: what a graph shares with the bodies inside it.
pub(super) struct Call<'m> {
    /// Goes before the names of blobs and ops.
    pub prefix: String,
    pub opsets: &'m Opsets,
    pub attributes: HashMap<&'m str, &'m Attribute>,
}

/// The values that the nodes of one graph or function can read.
pub(super) struct Scope<'m, 's> {
    pub call: &'s Call<'m>,
    outer: Option<&'s Scope<'m, 's>>,
    pub depth: usize,
    /// The blob of each value so far.
    pub blobs: HashMap<&'m str, String>,
    /// The blobs chosen for values that are yet to come.
    pub chosen: HashMap<&'m str, String>,
}

impl<'m, 's> Scope<'m, 's> {
    pub fn new(call: &'s Call<'m>, depth: usize) -> Scope<'m, 's> {
        Scope { call, outer: None, depth, blobs: HashMap::new(), chosen: HashMap::new() }
    }

    /// The scope of a body, which sees this one's values.
    pub fn inner(&'s self) -> Scope<'m, 's> {
        Scope { outer: Some(self), ..Scope::new(self.call, self.depth + 1) }
    }

    pub fn blob(&self, name: &str) -> Converted<String> {
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        match scopes.find_map(|scope| scope.blobs.get(name)) {
            _ if name.is_empty() => Ok(String::new()),
            Some(blob) => Ok(blob.clone()),
            None => Err(format!("`{name}` is missing: expected an input, an initializer or an earlier node's output")),
        }
    }
}

pub(super) struct Converter<'m> {
    pub opsets: &'m Opsets,
    pub limits: &'m Limits,
    pub functions: Functions<'m>,
    pub missing: Missing,
    pub hints: Hints,
    pub rules: Rules,
    /// The built-in ops, which the rules lower nodes to.
    pub registry: Registry,
    /// The engine's ops, among which may be some for nodes.
    pub engine_ops: Option<&'m Registry>,
    /// Every blob's name.
    taken: HashSet<String>,
    state: Vec<(String, Tensor)>,
}

/// An op that stands for no node.
pub(super) fn helper(op_type: &str, inputs: impl Into<Vec<String>>, output: &str, args: Args) -> OpDef {
    let inputs = inputs.into().into_iter().map(Name::from).collect();
    OpDef { op_type: op_type.into(), inputs, outputs: vec![output.into()], args, ..OpDef::default() }
}

/// How many names are left without the empty ones at the end.
fn listed_count(names: &[impl AsRef<str>]) -> usize {
    names.iter().rposition(|name| !name.as_ref().is_empty()).map_or(0, |last| last + 1)
}

pub(super) fn cast(from: &str, to: &str, dtype: DType) -> OpDef {
    helper("Cast", [from.into()], to, Args::from_iter([("to", dtype.name())]))
}

/// Whether two initializers have the same type, shape and bits.
fn are_same(one: &Stored, other: &Stored) -> bool {
    let (Ok(one), Ok(other)) = (one, other) else { return one.is_err() && other.is_err() };
    let has_same_bits = one.as_bytes().is_ok_and(|bytes| other.as_bytes() == Ok(bytes));
    (one.dtype(), one.shape()) == (other.dtype(), other.shape())
        && (has_same_bits || one.dtype() == DType::String && one == other)
}

/// A model as a net, which can run only if nothing is missing.
pub(super) struct Conversion {
    pub net: Net,
    pub state: Vec<(String, Tensor)>,
    pub missing: Missing,
}

pub(super) fn convert(model: &Model, Options { limits, registry }: Options<'_>) -> Result<Conversion, ImportError> {
    let mut converter = Converter {
        opsets: &model.opsets,
        limits,
        functions: Functions::new(&model.functions, limits),
        missing: Missing::default(),
        hints: Hints::default(),
        rules: lower::rules(),
        registry: Registry::builtin(),
        engine_ops: registry,
        taken: model.graph.own_names().map(String::from).collect(),
        state: Vec::new(),
    };
    converter.functions.check_expansion(&model.graph.nodes).map_err(ImportError::new)?;
    let mut net = converter.main_graph(&model.graph).map_err(ImportError::new)?;
    net.initializers = converter.state.iter().map(|(name, _)| name.clone()).collect();
    let halves = converter.state.iter().filter(|(_, tensor)| is_half(tensor.dtype()));
    net.half_weights = halves.map(|(name, _)| name.clone()).collect();
    Ok(Conversion { net, state: converter.state, missing: converter.missing })
}

impl<'m> Converter<'m> {
    /// `wish`, or that with a number added if a blob already has the name.
    pub fn unused_name(&mut self, wish: String) -> String {
        let mut name = wish.clone();
        for number in self.taken.len().. {
            if self.taken.insert(name.clone()) {
                break;
            }
            name = format!("{wish}#{number}");
        }
        name
    }

    /// Gives a new value its blob.
    pub fn define(&mut self, name: &'m str, scope: &mut Scope<'m, '_>) -> Converted<String> {
        if name.is_empty() {
            return Ok(self.unused_name("unused".into()));
        }
        let blob = match scope.chosen.remove(name) {
            Some(chosen) => chosen,
            None if scope.depth == 0 => name.into(),
            None => self.unused_name(format!("{}{name}", scope.call.prefix)),
        };
        match scope.blobs.insert(name, blob.clone()) {
            None => Ok(blob),
            Some(_) => Err(format!("`{name}` is given a value twice, expected each name once")),
        }
    }

    fn main_graph(&mut self, graph: &'m Graph) -> Converted<Net> {
        let call = Call { prefix: String::new(), opsets: self.opsets, attributes: HashMap::new() };
        let (mut scope, mut net) = (Scope::new(&call, 0), Net { name: graph.name.clone(), ..Net::default() });
        self.add_inputs(graph, &mut scope, &mut net)?;
        let last_ops = self.add_outputs(graph, &mut scope, &mut net);
        self.add_graph(graph, &mut scope, &mut net.ops)?;
        net.ops.extend(last_ops);
        for name in &net.external_outputs {
            scope.blob(name).map_err(|why| format!("the output {why}"))?;
        }
        Ok(net)
    }

    /// Adds a graph's initializers to the state, and its nodes to `ops`.
    pub fn add_graph(&mut self, graph: &'m Graph, scope: &mut Scope<'m, '_>, ops: &mut Vec<OpDef>) -> Converted {
        let mut listed = HashMap::new();
        for (name, stored) in &graph.initializers {
            // Tools that merge models list the weights that those share twice.
            if listed.insert(name, stored).is_some_and(|earlier| are_same(earlier, stored)) {
                continue;
            }
            // A body's input hides its default value.
            if scope.depth > 0 && scope.blobs.contains_key(name.as_str()) {
                continue;
            }
            let blob = self.define(name, scope)?;
            self.functions.charge(blob.len())?;
            match stored {
                Ok(tensor) => {
                    self.hints.set(&blob, Hint::of_weight(tensor, graph.narrow.get(name).copied()));
                    self.state.push((blob, tensor.clone()));
                }
                Err(refusal) => self.missing.add(refusal.clone(), || format!("the initializer `{name}`")),
            }
        }
        self.add_nodes(&graph.nodes, scope, ops)
    }

    pub fn add_nodes(&mut self, nodes: &'m [Node], scope: &mut Scope<'m, '_>, ops: &mut Vec<OpDef>) -> Converted {
        for index in running_order(nodes) {
            let node = &nodes[index];
            let label = || {
                let name = [&node.name].into_iter().chain(&node.outputs).find(|name| !name.is_empty());
                format!("node {index} ({}, `{}`)", node.op_type, name.map_or("", String::as_str))
            };
            let refusals = deeper(|| self.add_node(node, scope, ops)).map_err(|why| format!("{}: {why}", label()))?;
            refusals.into_iter().for_each(|refusal| self.missing.add(refusal, label));
        }
        Ok(())
    }

    /// Makes each of `blobs` hold the value of the same position, where it is not that value's own blob.
    pub fn pass_results(
        &mut self,
        values: impl Iterator<Item = &'m String>,
        blobs: &[impl AsRef<str>],
        scope: &Scope<'m, '_>,
        ops: &mut Vec<OpDef>,
    ) -> Converted {
        for (value, blob) in values.zip(blobs.iter().map(AsRef::as_ref)) {
            let source = scope.blob(value).map_err(|why| format!("the output {why}"))?;
            self.functions.charge(source.len() + blob.len())?;
            if source != blob {
                self.hints.set(blob, self.hints.of(&source));
                ops.push(helper("Alias", [source], blob, Args::new()));
            }
        }
        Ok(())
    }

    /// Gives what the node needs and we lack.
    fn add_node(&mut self, node: &'m Node, scope: &mut Scope<'m, '_>, ops: &mut Vec<OpDef>) -> Converted<Vec<Refusal>> {
        let outputs = &node.outputs[..listed_count(&node.outputs)];
        let mut def = OpDef {
            op_type: Name::new(&node.op_type),
            name: if node.name.is_empty() { String::new() } else { format!("{}{}", scope.call.prefix, node.name) },
            inputs: node.inputs.iter().map(|name| scope.blob(name).map(Name::from)).collect::<Converted<_>>()?,
            outputs: outputs.iter().map(|name| self.define(name, scope).map(Name::from)).collect::<Converted<_>>()?,
            ..OpDef::default()
        };
        // A function's input that the call leaves out is absent too.
        def.inputs.truncate(listed_count(&def.inputs));
        let resolve = |(name, attribute): &'m (String, Attribute)| match attribute {
            Attribute::Reference(outer) => Some((name.as_str(), *scope.call.attributes.get(outer.as_str())?)),
            _ => Some((name.as_str(), attribute)),
        };
        let attributes: Attributes<'m> = node.attributes.iter().filter_map(resolve).collect();
        self.functions.charge_node(&def, &attributes)?;
        if let Some(registry) = self.engine_ops {
            let op_type = registered_name(&node.domain, &node.op_type);
            if registry.contains(&op_type) {
                let def = OpDef { op_type: op_type.into(), ..def };
                return Ok(add_registered(registry, def, &attributes, ops).err().into_iter().collect());
            }
        }
        if let Some(function) = self.functions.called_by(node) {
            return self.inline(function, def, attributes, scope, ops);
        }

        let full_name =
            if node.domain.is_empty() { node.op_type.clone() } else { format!("{}.{}", node.domain, def.op_type) };
        let opset = scope.call.opsets.get(&node.domain).or_else(|| self.opsets.get(&node.domain)).copied();
        let refuse = |what: String| Ok(vec![Refusal::new(what)]);
        let narrow = def.inputs.iter().find_map(|input| self.hints.of(input).narrow);
        let converts = vendor::narrow::recipe_for(&full_name, &attributes, narrow.is_some());
        if let Some(narrow) = narrow.filter(|_| converts.is_none() && !ignores_types(&full_name)) {
            return refuse(format!("`{full_name}` with the type {}", narrow.name));
        }
        self.hints.follow(&full_name, &def, &attributes);
        if node.domain.is_empty() {
            match (opset, node.op_type.as_str()) {
                (None, _) => return Err("the model names no version of the standard opset".into()),
                (Some(opset), _) if opset > NEWEST_OPSET => {
                    return refuse(format!("opset {opset} (the newest known is {NEWEST_OPSET})"));
                }
                (Some(opset), op_type) => {
                    if let Some(op_type) = ["If", "Loop", "Scan"].into_iter().find(|&known| known == op_type) {
                        // A body cannot read the outputs of its own node.
                        let own: Vec<_> =
                            outputs.iter().filter_map(|it| scope.blobs.remove_entry(it.as_str())).collect();
                        let refusals = self.add_control(def, (op_type, opset), &attributes, scope, ops);
                        scope.blobs.extend(own);
                        return refusals;
                    }
                }
            }
        }
        if let ("Constant", [(_, Attribute::Narrow(codes, narrow))], [output]) =
            (&*full_name, &attributes[..], &def.outputs[..])
        {
            self.hints.set(output, Hint::of_weight(codes, Some(*narrow)));
            ops.push(helper("Constant", [], output, Args::from_iter([("value", codes.clone())])));
            return Ok(Vec::new());
        }
        let opset = opset.unwrap_or(1);
        let recipe = converts.or_else(|| vendor::older::recipe_for(&full_name, opset, &attributes));
        if let Some(&rule) = self.rules.get(full_name.as_str()).filter(|_| recipe.is_none()) {
            let is_loose = full_name == "Concat" && def.inputs.iter().any(|it| self.hints.of(it).may_be_placeholder);
            let rule = if is_loose { Rule::own("LooseConcat") } else { rule };
            return Ok(self.add_op(def, rule, opset, &attributes, ops).err().unwrap_or_default());
        }
        if let Some(recipe) = recipe.or_else(|| vendor::recipe_for(&full_name)) {
            def.outputs
                .iter_mut()
                .zip(outputs)
                .filter(|(_, name)| name.is_empty())
                .for_each(|(blob, _)| *blob = Name::default());
            return Ok(self.add_steps(def, recipe, &attributes, ops).err().unwrap_or_default());
        }
        refuse(match node.domain.as_str() {
            "" => format!("the op `{}`", node.op_type),
            "com.microsoft.nchwc" => "the ops of `com.microsoft.nchwc`, whose weights are laid out for one processor \
                (have ONNX Runtime save the model at `ORT_ENABLE_EXTENDED`)"
                .into(),
            domain => format!("the op `{}` of the domain `{domain}`", node.op_type),
        })
    }
}
