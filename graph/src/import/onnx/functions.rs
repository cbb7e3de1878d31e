//! A model's own functions. Each call is replaced by the function's nodes.

use std::collections::HashMap;

use ringmail_ops::Arg;

use super::MAX_DEPTH;
use super::convert::{Attributes, Call, Converted, Converter, Scope};
use super::missing::Refusal;
use super::proto::{Attribute, Function, Node};
use crate::Name;
use crate::OpDef;

/// About how much memory all the calls in a model may expand to. Calls within calls can grow exponentially.
const EXPANSION_BYTES: usize = 256 << 20;
/// About what planning takes for one op or blob, whatever its names and attributes.
const ITEM_BYTES: usize = 1024;

pub(super) struct Functions<'m> {
    /// By domain, name and overload.
    known: HashMap<[&'m str; 3], &'m Function>,
    /// Those being expanded, outermost first.
    active: Vec<&'m Function>,
    expanded_bytes: usize,
}

impl<'m> Functions<'m> {
    pub fn new(functions: &'m [Function]) -> Functions<'m> {
        let known = functions.iter().map(|it| ([&*it.domain, &it.name, &it.overload], it)).collect();
        Functions { known, active: Vec::new(), expanded_bytes: 0 }
    }

    pub fn called_by(&self, node: &'m Node) -> Option<&'m Function> {
        self.known.get(&[&*node.domain, &node.op_type, &node.overload]).copied()
    }

    /// Counts an op or a blob, if a call made it.
    pub fn charge(&mut self, bytes: usize) -> Converted {
        self.expanded_bytes += if self.active.is_empty() { 0 } else { ITEM_BYTES + bytes };
        if self.expanded_bytes > EXPANSION_BYTES {
            return Err(format!("the model's functions expand to more than {} MiB of ops", EXPANSION_BYTES >> 20));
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
        if caller.depth >= MAX_DEPTH {
            return Err(format!("functions and graphs are nested more than {MAX_DEPTH} deep"));
        }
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
