//! Puts ops on other hosts by rules.

use ringmail_cluster::PlaceRule;
use ringmail_devices::DeviceInternals;
use ringmail_graph::{Net, OpDef, OpKind};

use crate::{Device, Error, ErrorKind, ParseError, Result};

/// Whether `text` is `pattern`, where a `*` stands for any characters.
fn fits(pattern: &str, text: &str) -> bool {
    let mut pieces = pattern.split('*');
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back());
    let Some(last) = last else { return pattern == text };
    let middle = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle.and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
}

fn selects(rule: &PlaceRule, index: usize, def: &OpDef) -> bool {
    let name = Some(&*def.name).filter(|name| !name.is_empty()).or(def.outputs.first().map(|output| &**output));
    (rule.from.unwrap_or(0)..=rule.to.unwrap_or(usize::MAX)).contains(&index)
        && rule.name.as_ref().is_none_or(|pattern| fits(pattern, name.unwrap_or_default()))
        && rule.op_type.as_ref().is_none_or(|pattern| fits(pattern, &def.op_type))
}

/// The ops that name no host and can be sent to one.
pub(super) fn free_ops(net: &mut Net) -> impl Iterator<Item = (usize, &mut OpDef)> {
    let is_free = |def: &OpDef| !matches!(def.kind, OpKind::Given(..)) && def.named_host() == Ok(None);
    net.ops.iter_mut().enumerate().filter(move |(_, def)| is_free(def))
}

/// Gives each op to the first rule that selects it. One that names a device keeps that device, on the rule's host.
pub(crate) fn apply_rules<'a>(net: &mut Net, rules: impl Iterator<Item = &'a PlaceRule>) -> Result<()> {
    let rules = rules.filter(|rule| rule.net.as_ref().is_none_or(|pattern| fits(pattern, &net.name)));
    let rules = rules.map(|rule| Ok((rule, rule.device.parse::<Device>()?))).collect::<Result<Vec<_>, ParseError>>();
    let rules = rules.map_err(|why| Error::new(ErrorKind::Settings, why))?;
    if rules.is_empty() {
        return Ok(());
    }
    let of_net = net.device;
    for (index, def) in free_ops(net) {
        if let Some(&(_, device)) = rules.iter().find(|(rule, _)| selects(rule, index, def)) {
            def.device = Some(def.device.or(of_net).unwrap_or(device).on_host(device.host_name()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_characters() {
        let fitting = [("res*", "res2"), ("*", ""), ("a*b*c", "abbc"), ("*_w", "fc_w"), ("fc", "fc")];
        assert!(fitting.into_iter().all(|(pattern, text)| fits(pattern, text)));
        let others = [("res*", "xres"), ("fc", "fc1"), ("ab*ba", "aba"), ("a*c*b*d", "abcd"), ("", "a")];
        assert!(!others.into_iter().any(|(pattern, text)| fits(pattern, text)));
    }
}
