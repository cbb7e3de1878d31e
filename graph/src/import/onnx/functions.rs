//! A model's own functions. Each call is replaced by the function's nodes.

use std::collections::HashMap;

use ringmail_ops::Arg;

use super::convert::{Call, Converted, Converter, Scope};
use super::proto::{Attribute, Attributes, Function, Node};
use crate::import::missing::Refusal;
use crate::{Limits, Name, OpDef};

/// How many bytes of names and attributes the calls in a model may expand to, for each op that the limits allow.
const BYTES_PER_OP: usize = 128;
/// What an op or a blob counts as, whatever its names and attributes.
const ITEM_BYTES: usize = 64;

pub(super) struct Functions<'m> {
    /// By domain, name and overload.
    known: HashMap<[&'m str; 3], &'m Function>,
    /// Those being expanded, outermost first.
    active: Vec<&'m Function>,
    expanded_bytes: usize,
    limits: &'m Limits,
    /// How many nodes a call of each stands for, once that has been counted.
    sizes: HashMap<*const Function, usize>,
}

impl<'m> Functions<'m> {
    pub fn new(functions: &'m [Function], limits: &'m Limits) -> Functions<'m> {
        let known = functions.iter().map(|it| ([&*it.domain, &it.name, &it.overload], it)).collect();
        Functions { known, active: Vec::new(), expanded_bytes: 0, limits, sizes: HashMap::new() }
    }

    /// Refuses nodes that would expand to too many, without expanding them. Calls within calls can grow exponentially.
    pub fn check_expansion(&mut self, nodes: &'m [Node]) -> Converted {
        if self.known.is_empty() {
            return Ok(());
        }
        let count = self.count(nodes, 0);
        self.limits.check_ops(count).map_err(|why| format!("with its functions expanded, {why}"))
    }

    /// What lies too deep or calls itself counts as nothing here, and is refused when it is reached.
    fn count(&mut self, nodes: &'m [Node], depth: usize) -> usize {
        let mut count = nodes.len();
        for node in if depth < self.limits.nesting { nodes } else { &[] } {
            for (_, attribute) in &node.attributes {
                if let Attribute::Graph(body) = attribute {
                    count = count.saturating_add(self.count(&body.nodes, depth + 1));
                }
            }
            let Some(function) = self.called_by(node) else { continue };
            let key = std::ptr::from_ref(function);
            let size = self.sizes.get(&key).copied().unwrap_or_else(|| {
                self.sizes.insert(key, 0);
                self.count(&function.nodes, depth + 1)
            });
            self.sizes.insert(key, size);
            count = count.saturating_add(size);
        }
        count
    }

    pub fn called_by(&self, node: &'m Node) -> Option<&'m Function> {
        self.known.get(&[&*node.domain, &node.op_type, &node.overload]).copied()
    }

    /// Counts an op or a blob, if a call made it.
    pub fn charge(&mut self, bytes: usize) -> Converted {
        self.expanded_bytes += if self.active.is_empty() { 0 } else { ITEM_BYTES + bytes };
        let most = self.limits.ops.saturating_mul(BYTES_PER_OP).max(1 << 20);
        if self.expanded_bytes > most {
            let size = most >> 20;
            return Err(format!("the model's functions expand to more than {size} MB, which `limits.ops` allows"));
        }
        Ok(())
    }

    pub fn charge_node(&mut self, def: &OpDef, attributes: &Attributes<'_>) -> Converted {
        let names = def.inputs.iter().chain(&def.outputs).map(Name::as_str).chain([&*def.op_type, &*def.name]);
        let values = attributes.iter().map(|(_, attribute)| match attribute {
            Attribute::Plain(Arg::Bytes(bytes)) => bytes.len(),
            Attribute::Plain(Arg::Ints(values)) => size_of_val(&values[..]),
            Attribute::Plain(Arg::Strings(strings)) => strings.iter().map(|it| size_of_val(it) + it.len()).sum(),
            _ => 0,
        });
        self.charge(names.map(str::len).chain(values).map(|bytes| bytes + size_of::<String>()).sum())
    }
}

impl<'m> Converter<'m> {
    /// Adds the nodes of `function` in place of `def`, which calls it.
    pub(super) fn inline(
        &mut self,
        function: &'m Function,
        def: OpDef,
        attributes: Attributes<'m>,
        caller: &Scope<'m, '_>,
        ops: &mut Vec<OpDef>,
    ) -> Converted<Vec<Refusal>> {
        if self.functions.active.iter().any(|active| std::ptr::eq(*active, function)) {
            return Err(format!("the function `{}` calls itself", function.name));
        }
        self.limits.check_nesting(caller.depth + 1)?;
        for (what, given, most) in [
            ("inputs", def.inputs.len(), function.inputs.len()),
            ("outputs", def.outputs.len(), function.outputs.len()),
        ] {
            if given > most {
                return Err(format!("has {given} {what}, but the function has {most}"));
            }
        }
        if attributes.iter().any(|(_, attribute)| matches!(attribute, Attribute::Graph(_))) {
            return Ok(vec![Refusal::new("a graph as an attribute of a function")]);
        }
        let defaults = function.defaults.iter().map(|(name, attribute)| (name.as_str(), attribute));
        let call = Call {
            prefix: match def.name.as_str() {
                "" => format!("{}{}/", caller.call.prefix, function.name),
                name => format!("{name}/"),
            },
            opsets: &function.opsets,
            attributes: defaults.chain(attributes).collect(),
        };
        let mut scope = Scope::new(&call, caller.depth + 1);
        let given = def.inputs.into_iter().map(String::from).chain(std::iter::repeat(String::new()));
        scope.blobs.extend(function.inputs.iter().map(String::as_str).zip(given));
        scope.chosen.extend(function.outputs.iter().map(String::as_str).zip(def.outputs.iter().map(Name::to_string)));

        self.functions.active.push(function);
        self.functions.charge(function.bytes + call.prefix.len())?;
        self.add_nodes(&function.nodes, &mut scope, ops)?;
        self.pass_results(function.outputs.iter(), &def.outputs, &scope, ops)?;
        self.functions.active.pop();
        Ok(Vec::new())
    }
}
