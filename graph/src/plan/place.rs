//! Which device each op runs on.

use std::fmt;

use ringmail_devices::{DType, Device, DeviceInternals, ErrorKind, Failure};
use ringmail_ops::traits::Kind;
use ringmail_ops::{Op, Schema, SchemaInternals};

use super::Request;
use crate::infer::Facts;
use crate::ir::Ir;
use crate::program::Folded;
use crate::stack::deeper;
use crate::{Net, NetType, OpDef, OpKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Reason {
    Default,
    Pinned,
    Named,
    OfNet,
    Requested,
    AtLaunch,
    ShapeArithmetic,
    BesideInput,
    FollowsInput,
    NoKernelOn(Device),
    Strings,
    Spread,
    Types,
    Folded,
    Dropped,
    Chosen(Why),
}

/// Why automatic placement has put an op where it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Why {
    Soonest,
    Alone,
    Staged,
    Full(Device),
    Unable,
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Why::Soonest => f.write_str("the run is predicted to end soonest with it there"),
            Why::Staged => f.write_str("it is in that device's stage"),
            Why::Alone => f.write_str("spreading the net is predicted to gain nothing"),
            Why::Full(device) => write!(f, "{device} has no room for it"),
            Why::Unable => f.write_str("it has no GPU kernel for its inputs"),
        }
    }
}

/// Where an op runs. It prints as the reason.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    /// The device.
    pub device: Device,
    pub(super) reason: Reason,
}

impl Placement {
    pub(super) fn chosen(device: Device, why: Why) -> Placement {
        Placement { device, reason: Reason::Chosen(why) }
    }

    /// Whether nothing that the user said has put the op there.
    pub(super) fn is_open(&self) -> bool {
        self.device.is_cpu() && matches!(self.reason, Reason::Default | Reason::FollowsInput)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            Reason::Default => f.write_str("the default"),
            Reason::Pinned => f.write_str("pinned there"),
            Reason::Named => f.write_str("the op names it"),
            Reason::OfNet => f.write_str("the net's device"),
            Reason::Requested => f.write_str("asked for ops that name no device"),
            Reason::AtLaunch => f.write_str("shape arithmetic: the host does it as it queues the GPU's ops"),
            Reason::ShapeArithmetic => f.write_str("shape arithmetic or small constants, kept on the host"),
            Reason::BesideInput => f.write_str("it reads only sizes, so it runs where its input is"),
            Reason::FollowsInput => f.write_str("where its second input is written"),
            Reason::NoKernelOn(device) => write!(f, "it has no kernel on {device}"),
            Reason::Strings => f.write_str("it works on strings, which no GPU holds"),
            Reason::Spread => f.write_str("a collective, spread over the devices of its blobs"),
            Reason::Types => f.write_str("only the CPU has a kernel for its types"),
            Reason::Folded => f.write_str("folded: it runs at load, and when its weights are swapped"),
            Reason::Dropped => f.write_str("dropped: no run needs its outputs"),
            Reason::Chosen(why) => why.fmt(f),
        }
    }
}

/// Says why the ops that no node of `ir` stands for are not part of a run.
pub(super) fn note_absent_ops(placements: &mut [Placement], ir: &Ir, folded: &[Folded]) {
    let mut reasons = vec![Some(Reason::Dropped); placements.len()];
    ir.nodes.iter().flat_map(|node| &node.members).for_each(|&op| reasons[op as usize] = None);
    folded.iter().filter_map(|folded| folded.member).for_each(|op| reasons[op as usize] = Some(Reason::Folded));
    for (placement, reason) in placements.iter_mut().zip(reasons) {
        placement.reason = reason.unwrap_or(placement.reason);
        if matches!(reason, Some(Reason::Folded)) {
            placement.device = Device::CPU;
        }
    }
}

fn wished(def: &OpDef, net: &Net, request: &Request) -> Placement {
    let choices = [
        (def.device, if def.pinned { Reason::Pinned } else { Reason::Named }),
        (net.device, Reason::OfNet),
        (request.place, Reason::Requested),
    ];
    let chosen = choices.into_iter().find_map(|(device, reason)| Some(Placement { device: device?, reason }));
    chosen.unwrap_or(Placement { device: Device::CPU, reason: Reason::Default })
}

/// Places one op. `op` is `None` for an `If`, and `second_input` says where that input is written, if in the net.
pub(super) fn place(
    def: &OpDef,
    op: Option<(&dyn Op, &Schema)>,
    second_input: Option<Device>,
    net: &Net,
    request: &Request,
) -> Result<Placement, String> {
    let mut wish = wished(def, net, request);
    match def.named_host()? {
        Some(host) if wish.device.host_name() != Some(host) => {
            wish = Placement { device: wish.device.on_host(Some(host)), reason: Reason::Named };
        }
        // Only its author can mean to send a closure away, which is an error.
        None if matches!(def.kind, OpKind::Given(..)) && wish.device.host_name().is_some() => {
            wish = Placement { device: Device::CPU, reason: Reason::NoKernelOn(wish.device) };
        }
        _ => {}
    }
    let is_on_cpu = wish.device.gpu_index().is_none();
    if def.stream.is_some() && is_on_cpu {
        return Err("is pinned to a stream, but is on cpu, which has none; put it on a GPU".into());
    }
    let insists = def.pinned || def.stream.is_some();
    match (op, second_input) {
        (Some((op, _)), Some(device)) if !insists && op.traits().kind == Kind::CopyBeside => {
            Ok(Placement { device, reason: Reason::FollowsInput })
        }
        _ if is_on_cpu || op.is_some_and(|(_, schema)| schema.runs_on_gpu()) => Ok(wish),
        _ if insists => Err(format!("is pinned to {}, but has no GPU kernel", wish.device)),
        _ => Ok(Placement { device: wish.device.own_cpu(), reason: Reason::NoKernelOn(wish.device) }),
    }
}

/// Takes off their GPUs the ops that are known to read or write strings there, in bodies too. Pinned ones stay.
pub(super) fn keep_strings_on_cpu(ir: &mut Ir, net: &Net, facts: &Facts, placements: &mut [Placement]) {
    let is_text = |version: &u32| facts.of(*version).dtype == Some(DType::String);
    for node in &mut ir.nodes {
        let (def, inner) = (&net.ops[node.origin as usize], facts.bodies.get(&node.origin));
        for ((body, net), facts) in
            node.action.bodies_mut().iter_mut().zip(def.bodies()).zip(inner.into_iter().flatten())
        {
            deeper(|| keep_strings_on_cpu(&mut body.ir, net, facts, &mut []));
        }
        let is_movable = node.device.gpu_index().is_some() && !def.pinned && def.stream.is_none();
        let Some(schema) = node.schema.as_ref().filter(|_| is_movable) else { continue };
        let reads = node.inputs.iter().enumerate().any(|(at, input)| is_text(input) && !schema.is_host_input(at));
        let writes = node.outputs.iter().enumerate().any(|(at, output)| is_text(output) && !schema.is_host_output(at));
        if reads || writes || facts.is_plain(node) {
            node.device = node.device.own_cpu();
            if let Some(placement) = placements.get_mut(node.origin as usize) {
                let reason = if reads || writes { Reason::Strings } else { Reason::Types };
                *placement = Placement { device: node.device, reason };
            }
        }
    }
}

/// The net's type, once its ops are known to suit it.
pub(super) fn net_type(net: &Net, request: &Request) -> Result<NetType, Failure> {
    let bad_net = |message: String| Failure::new(ErrorKind::BadNet, message);
    let net_type =
        request.net_type.map_or_else(|| net.net_type.parse(), Ok).map_err(|why| bad_net(format!("{why}")))?;
    if net_type == NetType::AsyncSimple {
        let mut devices = net.ops.iter().map(|def| wished(def, net, request).device).enumerate();
        if let Some((_, first)) = devices.next()
            && let Some((index, other)) = devices.find(|(_, device)| *device != first)
        {
            let (one, another) = (net.ops[0].label(0), net.ops[index].label(index));
            let message =
                format!("an async_simple net needs one device, but {one} is on {first} and {another} is on {other}");
            return Err(bad_net(message).at_op(index));
        }
    }
    Ok(net_type)
}
