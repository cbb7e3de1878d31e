//! Adds to a net the op, or the few, that stand for one ordinary node.

use ringmail_devices::DType;
use ringmail_ops::Registry;

use super::convert::{Converter, cast};
use super::hints::Hint;
use super::lower::vendor::{self, Recipe, STEP_OPSET, Step};
use super::lower::{self, Rule};
use super::proto::{Attribute, Attributes};
use crate::import::missing::Refusal;
use crate::{Name, OpDef, OpKind};

/// The op type of a user's op for the nodes of this domain and type. No built-in one has such a name.
pub fn registered_name(domain: &str, op_type: &str) -> String {
    format!("{}::{op_type}", if domain.is_empty() { "ai.onnx" } else { domain })
}

/// Adds a user's op, whose arguments are the node's attributes.
pub(super) fn add_registered(
    registry: &Registry,
    mut def: OpDef,
    attributes: &Attributes<'_>,
    ops: &mut Vec<OpDef>,
) -> Result<(), Refusal> {
    for &(name, attribute) in attributes {
        match attribute {
            Attribute::Plain(value) => _ = def.args.set(name, value.clone()),
            Attribute::Unsupported(refusal) => return Err(refusal.clone()),
            Attribute::Narrow(codes, _) => _ = def.args.set(name, codes.clone()),
            _ => return Err(Refusal::new(format_args!("`{}` with a graph in `{name}`", def.op_type))),
        }
    }
    let created = registry.create(&def.op_type, &def.inputs, &def.outputs, &def.args);
    created.map_err(|error| Refusal::of_use(&def.op_type, error))?;
    ops.push(def);
    Ok(())
}

impl Converter<'_> {
    /// Adds the several ops that stand for `def`. They all have its name.
    pub(super) fn add_steps(
        &mut self,
        mut def: OpDef,
        (op_type, write): (&'static str, vendor::Write),
        attributes: &Attributes<'_>,
        ops: &mut Vec<OpDef>,
    ) -> Result<(), Vec<Refusal>> {
        let stem = format!("{}#step", def.outputs.first().map_or("", Name::as_str));
        let hints = def.inputs.iter().map(|input| self.hints.of(input)).collect();
        let first_output = def.outputs.first().cloned().unwrap_or_default();
        let new_blob = &mut || self.unused_name(stem.clone());
        let [inputs, outputs] = [&def.inputs, &def.outputs].map(|names| names.iter().map(Name::to_string).collect());
        let mut recipe = Recipe::new(inputs, hints, outputs, new_blob);
        let node = lower::Node::new(op_type, 1, attributes, &mut def);
        write(&node, &mut recipe).map_err(|refusal| vec![refusal])?;
        if recipe.has_outputs_left() {
            return Err(vec![node.refuse("its optional outputs")]);
        }
        node.finish()?;
        let Recipe { steps, narrow_output, .. } = recipe;
        self.hints.set(&first_output, Hint { narrow: narrow_output, ..Hint::default() });
        for Step { op_type, inputs, outputs, attributes } in steps {
            let [inputs, outputs] = [inputs, outputs].map(|names| names.into_iter().map(Name::from).collect());
            let step = OpDef { op_type: op_type.into(), name: def.name.clone(), inputs, outputs, ..OpDef::default() };
            let rule = self.rules.get(op_type).copied().unwrap_or(Rule::own(op_type));
            self.add_op(step, rule, STEP_OPSET, &attributes.iter().map(|(name, it)| (*name, it)).collect(), ops)?;
        }
        Ok(())
    }

    /// Adds the op that `rule` makes of `def`.
    pub(super) fn add_op(
        &mut self,
        mut def: OpDef,
        rule: Rule,
        opset: i64,
        attributes: &Attributes<'_>,
        ops: &mut Vec<OpDef>,
    ) -> Result<(), Vec<Refusal>> {
        let op_type = rule.apply(opset, attributes, &mut def)?;
        let stem = def.outputs.first().cloned().unwrap_or_default();
        for output in def.outputs.iter_mut().filter(|output| output.is_empty()) {
            *output = self.unused_name(format!("{stem}#unused")).into();
        }
        // The planner would find this too, but would stop at the first.
        if let Err(error) = self.registry.create(op_type, &def.inputs, &def.outputs, &def.args) {
            return Err(vec![Refusal::of_use(&def.op_type, error)]);
        }
        if op_type != def.op_type {
            def.kind = OpKind::RegisteredAs(op_type);
        }
        let rounding = lower::rounded_type(&def.op_type, attributes).map(|half| {
            let narrow = self.unused_name(format!("{stem}#{half}"));
            [OpDef { name: def.name.clone(), ..cast(&def.inputs[0], &narrow, half) }, cast(&narrow, &stem, DType::F32)]
        });
        match rounding {
            Some(casts) => ops.extend(casts),
            None => ops.push(def),
        }
        Ok(())
    }
}
