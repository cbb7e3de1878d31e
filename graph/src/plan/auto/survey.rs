//! Turns a net into a [`Problem`]: where each op may go, what it costs there, and how large its blobs are.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use ringmail_devices::{Cost, DType, Device, DeviceInternals, Failure, TensorInternals, Value, ValueInternals};
use ringmail_ops::exec::contain_panic;
use ringmail_ops::{Registry, SchemaInternals};

use super::machine::{Kind, Machine};
use super::problem::{Blob, Job, Problem};
use super::shapes::{self, Finding};
use super::{Auto, Values};
use crate::ir::{Action, Ir, Version};
use crate::plan::boundary::{Boundary, Ports};
use crate::plan::versions::Versioned;
use crate::plan::{Planner, Request, place};
use crate::{Net, NetType, OpKind};

/// The size in bytes of a blob that nothing is known about, nor about the blobs that it is made from.
const GUESSED_SIZE: f64 = 262_144.0;

/// Where what is known of an op's time comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Basis {
    Measured,
    Stated,
    Estimated,
    Guessed,
}

pub(super) struct Survey {
    /// A job for each op and a blob for each version.
    pub problem: Problem,
    pub machine: Machine,
    /// One for each processor.
    pub devices: Vec<Device>,
    pub processors: HashMap<Device, usize>,
    pub net_type: NetType,
    pub findings: Vec<Finding>,
    pub bases: Vec<Basis>,
    /// For each blob, whether it is a weight or is folded from weights.
    pub constants: Vec<bool>,
    /// Whether runs go one at a time.
    pub writes_state: bool,
}

/// A net with one node for each op, and what is known of each version.
struct Traced<'a> {
    versioned: Versioned<'a>,
    ports: Ports,
    values: Vec<Value>,
    findings: Vec<Finding>,
}

fn trace<'a>(net: &'a Net, registry: &Registry, request: &'a Request, known: &Values) -> Result<Traced<'a>, Failure> {
    let mut boundary = Boundary::new(net, request);
    let mut versioned = Planner::new(registry, request).version(net, &mut boundary)?;
    let ports = boundary.finish(&mut versioned)?;
    let mut values = vec![Value::UNSET; versioned.ir.versions.len()];
    for port in ports.inputs.iter().chain(&ports.state_reads) {
        let declared = || shapes::declared(net.input_types.get(&*port.name)?);
        let value = known.get(&port.name).cloned().or_else(declared).unwrap_or(Value::UNSET);
        let half = value.as_tensor().filter(|_| net.half_weights.contains(&*port.name));
        values[port.slot as usize] = half.and_then(shapes::widened).unwrap_or(value);
    }
    let findings = shapes::follow(&versioned.ir, net, &mut values);
    Ok(Traced { versioned, ports, values, findings })
}

/// Adds to `known` what the shape rules tell of the blobs that an init net writes. Of a faulty one they tell nothing.
pub fn foresee_init(init: &Net, registry: &Registry, known: &mut Values) {
    let request = Request { is_init: true, workspace: known.keys().cloned().collect(), ..Request::default() };
    if let Ok(Traced { ports, values, .. }) = trace(init, registry, &request, known) {
        known.extend(ports.state_writes.into_iter().map(|port| (port.name, values[port.slot as usize].clone())));
    }
}

fn blobs(Traced { versioned, ports, values, .. }: &Traced<'_>, request: &Request) -> Vec<Blob> {
    let ir = &versioned.ir;
    let size = |value: &Value| value.as_tensor().map(|tensor| tensor.byte_len() as f64);
    let from_outside = |(version, value): (&Version, &Value)| Blob {
        bytes: size(value).unwrap_or(if version.name.is_empty() { 0.0 } else { GUESSED_SIZE }),
        stays: version.constant,
        ..Blob::default()
    };
    let mut blobs: Vec<Blob> = ir.versions.iter().zip(values).map(from_outside).collect();
    for port in ports.state_reads.iter().chain(&ports.state_writes) {
        blobs[port.slot as usize].stays = true;
    }
    let fetched = ports.outputs.iter().filter(|port| !request.kept_on_device.iter().any(|name| **name == *port.name));
    for port in fetched.chain(&ports.early).chain(ports.state_writes.iter().filter(|_| request.mirror_state)) {
        blobs[port.slot as usize].is_result = true;
    }
    for (id, node) in ir.nodes.iter().enumerate() {
        let inputs = node.inputs.iter().map(|&input| &blobs[input as usize]).filter(|blob| !blob.stays);
        let guess = inputs.map(|blob| blob.bytes).reduce(f64::max).unwrap_or(GUESSED_SIZE);
        for output in node.outputs.iter().map(|&output| output as usize) {
            (blobs[output].writer, blobs[output].bytes) = (Some(id), size(&values[output]).unwrap_or(guess));
        }
    }
    blobs
}

/// The waits and blobs of one op. What a GPU reads or writes on its host is tiny, and counts only as a wait.
fn bare_job(ir: &Ir, id: usize, blobs: &[Blob], parents: &[u32], net_type: NetType) -> Job {
    let (node, schema) = (&ir.nodes[id], ir.nodes[id].schema.as_deref());
    let is_moved = |&(position, &input): &(usize, &u32)| {
        let writer = blobs[input as usize].writer.map(|writer| &ir.nodes[writer]);
        let is_made_on_host = writer.is_some_and(|writer| {
            let position = writer.outputs.iter().position(|&output| output == input).unwrap_or(0);
            writer.schema.as_ref().is_some_and(|schema| schema.is_host_output(position))
        });
        !is_made_on_host && !schema.is_some_and(|schema| schema.is_host_input(position))
    };
    let mut reads: Vec<usize> =
        node.inputs.iter().enumerate().filter(is_moved).map(|(_, &input)| input as usize).collect();
    reads.sort_unstable();
    reads.dedup();
    let previous = id.checked_sub(1).filter(|_| net_type != NetType::Parallel);
    Job {
        parents: parents.iter().map(|&parent| parent as usize).chain(previous).collect(),
        reads,
        writes: node.outputs.iter().map(|&output| output as usize).collect(),
        ..Job::default()
    }
}

/// Whether a value is known to be something that stays on its host.
fn is_immobile(value: &Value) -> bool {
    value.is_set() && value.as_tensor().is_none_or(|tensor| tensor.dtype() == DType::String)
}

impl Survey {
    pub fn new(net: &Net, registry: &Registry, request: &Request, auto: &Auto) -> Result<Survey, Failure> {
        let net_type = place::net_type(net, request)?;
        let traced = trace(net, registry, request, &auto.values)?;
        let (machine, problem) =
            (auto.machine.clone(), Problem { blobs: blobs(&traced, request), ..Problem::default() });
        let Traced { versioned: Versioned { ir, parents, placements, .. }, values, findings, ports } = traced;
        let (constants, writes_state) = (ir.constant_versions(), !ports.state_writes.is_empty());
        let (devices, processors, bases) = Default::default();
        let mut survey =
            Survey { problem, machine, devices, processors, net_type, findings, bases, constants, writes_state };
        auto.machine.devices().into_iter().for_each(|device| survey.add_device(device, true));
        for device in placements.iter().flat_map(|placement| [placement.device, placement.device.own_cpu()]) {
            survey.add_device(device, false);
        }
        let mut measured = HashMap::new();
        for &(op, device, time) in auto.measured.iter().filter(|(_, device, _)| survey.processors.contains_key(device))
        {
            measured.insert((op, survey.problem.processors[survey.processors[&device]].kind), time);
        }

        let kinds: Vec<Kind<'_>> = survey.machine.kinds().collect();
        let links_from = |&from: &Kind<'_>| kinds.iter().map(|&to| survey.machine.link(from, to)).collect();
        survey.problem.links = kinds.iter().map(links_from).collect();
        // A worker may lack the op types that were registered here.
        let builtin = if kinds.len() > 2 { Registry::builtin() } else { Registry::default() };
        let builtin: HashSet<&str> = builtin.iter().map(|(name, _)| name).collect();
        let has_immobile = values.iter().any(is_immobile);

        for (id, (node, def)) in ir.nodes.iter().zip(&net.ops).enumerate() {
            let mut job = bare_job(&ir, id, &survey.problem.blobs, parents.of(id), net_type);
            let is_free = placements[id].is_open() && node.schema.is_some();
            job.fixed = (!is_free).then(|| survey.processors[&node.device]);

            let operands = || node.inputs.iter().chain(&node.outputs).map(|&version| version as usize);
            let is_known = |version: usize| values[version].is_set() || ir.versions[version].name.is_empty();
            let (finding, is_known) = (survey.findings[id], operands().all(is_known));
            let is_mobile =
                if is_known { !operands().any(|version| is_immobile(&values[version])) } else { !has_immobile };
            let has_kernel =
                finding != Finding::Refused && node.schema.as_ref().is_some_and(|schema| schema.runs_on_gpu());
            let is_builtin = match def.kind {
                OpKind::Registered => builtin.contains(&*def.op_type),
                OpKind::RegisteredAs(op_type) => builtin.contains(op_type),
                _ => false,
            };
            let may_use = |number: usize, kind: Kind<'_>| match job.fixed {
                Some(at) => survey.problem.processors[at].kind == number,
                None if kind.host.name.is_some() && !(is_builtin && is_known && is_mobile) => false,
                None => !kind.is_gpu || (has_kernel && is_mobile),
            };

            let expected = match &node.action {
                Action::Op(op) => contain_panic(|| Ok(op.expected_time())).ok().flatten(),
                _ => None,
            };
            let by_user = auto.stated.get(&def.name).or_else(|| auto.stated.get(&*def.op_type)).copied();
            let stated = by_user.into_iter().chain(expected).reduce(Duration::saturating_add);
            let model = Cost {
                stated: stated.unwrap_or_default(),
                flops: if let Finding::Computes(flops) = finding { flops } else { 0 },
                bytes: operands().map(|version| survey.problem.blobs[version].bytes).sum::<f64>() as u64,
            };
            let cost = |(number, &kind): (usize, &Kind<'_>)| match measured.get(&(id, number)) {
                _ if !may_use(number, kind) => f64::INFINITY,
                _ if kind.is_gpu && finding == Finding::OnlyViews => 1.0,
                time => {
                    let time = time.copied().unwrap_or_else(|| model.duration(kind.speeds().0, kind.speeds().1));
                    (time.as_nanos() as f64).max(1.0) + kind.launch_latency()
                }
            };
            job.costs = kinds.iter().enumerate().map(cost).collect();
            survey.bases.push(match stated {
                _ if (0..kinds.len()).any(|kind| measured.contains_key(&(id, kind))) => Basis::Measured,
                Some(_) => Basis::Stated,
                None if is_known => Basis::Estimated,
                None => Basis::Guessed,
            });
            survey.problem.jobs.push(job);
        }
        Ok(survey)
    }

    fn add_device(&mut self, device: Device, is_open: bool) {
        self.processors.entry(device).or_insert_with(|| {
            self.problem.processors.push(self.machine.processor(device, is_open));
            self.devices.push(device);
            self.devices.len() - 1
        });
    }
}
