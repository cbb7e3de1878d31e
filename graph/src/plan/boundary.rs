//! Where the outermost net's blobs come from and go to: inputs, outputs and the workspace.

use std::collections::HashSet;
use std::sync::Arc;

use ringmail_devices::{ErrorKind, Failure};
use ringmail_ops::{likely_meant, nearest_hint};

use super::versions::{Outside, Versioned};
use super::{Port, Request};
use crate::Net;
use crate::ir::{Ir, VersionId};

/// The blobs that cross the net's edge. Slots are still versions.
#[derive(Clone, Default)]
pub(super) struct Ports {
    pub inputs: Vec<Port>,
    pub unused_inputs: Vec<Arc<str>>,
    pub outputs: Vec<Port>,
    pub early: Vec<Port>,
    pub state_reads: Vec<Port>,
    pub state_writes: Vec<Port>,
}

pub(super) struct Boundary<'a> {
    net: &'a Net,
    request: &'a Request,
    given: HashSet<&'a str>,
    declared: HashSet<&'a str>,
    ports: Ports,
}

impl Outside for Boundary<'_> {
    fn version(&mut self, name: &str, optional: bool, ir: &mut Ir) -> Result<VersionId, String> {
        let request = self.request;
        let port = Port { slot: ir.add_version(name.into()), name: name.into() };
        let slot = port.slot;
        let may_be_input = self.declared.contains(name) || (self.declared.is_empty() && !optional);
        if name.is_empty() {
            // An absent input is never set, so it is the same in every run.
            ir.versions[slot as usize].constant = true;
        } else if self.given.contains(name) {
            self.ports.inputs.push(port);
        } else if request.workspace.contains(name) {
            ir.versions[slot as usize].constant = true;
            self.ports.state_reads.push(port);
        } else if may_be_input && (request.for_show || !request.inputs_are_complete || self.may_go_without(name)) {
            ir.versions[slot as usize].constant = request.for_show && !self.net.input_types.contains_key(name);
            self.ports.inputs.push(port);
        } else if !optional {
            return Err(self.missing(name));
        }
        Ok(slot)
    }
}

/// Refuses a net that has turned out to need an input that runs will not be given.
pub(super) fn check_given(net: &Net, request: &Request, ir: &Ir, ports: &Ports) -> Result<(), Failure> {
    if request.for_show || !request.inputs_are_complete || request.outputs.is_none() {
        return Ok(());
    }
    let boundary = Boundary::new(net, request);
    let is_required = |name: &str| net.input_types.get(name).is_some_and(|declared| !declared.is_optional);
    let lacking = ports.inputs.iter().find(|port| is_required(&port.name) && !boundary.given.contains(&*port.name));
    let Some(port) = lacking else { return Ok(()) };
    let failure = Failure::new(ErrorKind::BadNet, boundary.missing(&port.name));
    let reader = ir.nodes.iter().find(|node| node.inputs.contains(&port.slot)).map(|node| node.origin as usize);
    Err(match reader.and_then(|op| Some((op, net.ops.get(op)?))) {
        Some((op, def)) => failure.within(def.label(op)).at_op(op),
        None => failure,
    })
}

impl<'a> Boundary<'a> {
    pub fn new(net: &'a Net, request: &'a Request) -> Boundary<'a> {
        let set = |names: &'a [String]| names.iter().map(String::as_str).collect();
        Boundary {
            net,
            request,
            given: set(&request.inputs),
            declared: set(&net.external_inputs),
            ports: Ports::default(),
        }
    }

    /// Whether an input that the file declares is optional, or may turn out to be for other outputs.
    fn may_go_without(&self, name: &str) -> bool {
        self.net.input_types.get(name).is_some_and(|declared| declared.is_optional || self.request.outputs.is_some())
    }

    fn missing(&self, name: &str) -> String {
        format!(
            "`{name}` is missing: expected an input, a workspace blob from an init net, or an earlier op's output{}",
            self.likely_cause(name)
        )
    }

    /// Why the blob `name` may be missing, for the end of a message.
    fn likely_cause(&self, name: &str) -> String {
        let Request { inputs, workspace, is_init, .. } = self.request;
        let is_read = |name: &str| self.net.ops.iter().any(|def| def.inputs.iter().any(|input| input == name));
        match likely_meant(name, inputs.iter().map(String::as_str)) {
            Some(given) if !is_read(given) && !self.declared.contains(given) => {
                format!("; the input `{given}` is given but not read, so one of the two may be misspelt")
            }
            _ if workspace.is_empty() && !is_init && !self.net.input_types.contains_key(name) => {
                "; no init net is loaded, and a Caffe2 net's weights come from one".into()
            }
            _ => nearest_hint(name, inputs.iter().map(String::as_str).chain(workspace.iter().map(|name| &**name))),
        }
    }

    /// Settles the outputs and the state that persists, and marks their versions as kept.
    pub fn finish(mut self, versioned: &mut Versioned<'a>) -> Result<Ports, Failure> {
        let (net, request) = (self.net, self.request);
        let may_persist = request.is_init || !request.workspace.is_empty();
        let mut last_writes: Vec<(VersionId, &str, bool)> = (versioned.blobs.iter())
            .filter_map(|(&name, blob)| Some((blob.version?, name, !blob.is_read && !blob.is_scratch)))
            .filter(|&(version, _, is_result)| (is_result || may_persist) && versioned.writer(version).is_some())
            .collect();
        last_writes.sort_unstable();

        let mut wanted: Vec<&str> = match &request.outputs {
            _ if request.is_init => Vec::new(),
            Some(names) => names.iter().map(String::as_str).collect(),
            None if net.external_outputs.is_empty() => {
                last_writes.iter().filter_map(|&(_, name, is_result)| is_result.then_some(name)).collect()
            }
            None => {
                // An op lists it but leaves it unwritten, as Dropout does its mask.
                let is_unwritten = |name: &str| versioned.blobs.get(name).is_some_and(|blob| blob.version.is_none());
                let declared = net.external_outputs.iter().map(String::as_str);
                declared.filter(|name| !is_unwritten(name) || self.declared.contains(name)).collect()
            }
        };
        wanted.extend(request.more_outputs.iter().map(String::as_str));
        if let Some(name) = request.kept_on_device.iter().find(|name| !wanted.contains(&name.as_str())) {
            let message =
                format!("cannot keep `{name}` on its device: it is not an output{}", nearest_hint(name, wanted));
            return Err(Failure::new(ErrorKind::BadNet, message));
        }
        self.ports.outputs = self.fetch(wanted, versioned)?;
        self.ports.early = self.fetch(request.early_outputs.iter().map(String::as_str).collect(), versioned)?;

        for (slot, name, _) in last_writes {
            if request.is_init || (request.workspace.contains(name) && !self.given.contains(name)) {
                versioned.ir.versions[slot as usize].kept = true;
                self.ports.state_writes.push(Port { name: name.into(), slot });
            }
        }
        // State that the net itself replaces differs in every run.
        let written: HashSet<&str> = self.ports.state_writes.iter().map(|port| &*port.name).collect();
        for port in self.ports.state_reads.iter().filter(|port| written.contains(&*port.name)) {
            versioned.ir.versions[port.slot as usize].constant = false;
        }

        let used: HashSet<&str> = self.ports.inputs.iter().map(|port| &*port.name).collect();
        let declared = net.external_inputs.iter().filter(|name| !request.workspace.contains(name.as_str()));
        let unused = request.inputs.iter().chain(declared).filter(|name| !used.contains(name.as_str()));
        self.ports.unused_inputs = unused.map(|name| name.as_str().into()).collect();
        Ok(self.ports)
    }

    fn fetch(&mut self, mut names: Vec<&'a str>, versioned: &mut Versioned<'a>) -> Result<Vec<Port>, Failure> {
        let mut seen = HashSet::with_capacity_and_hasher(names.len(), foldhash::fast::RandomState::default());
        names.retain(|&name| seen.insert(name));
        let fetch_one = |name: &'a str| {
            let listed = versioned.blobs.get(name).map(|blob| blob.version.is_some());
            let from_outside =
                self.given.contains(name) || self.declared.contains(name) || self.request.workspace.contains(name);
            let slot = match listed {
                Some(false) if !from_outside => Err("no op writes it".into()),
                None if !from_outside => {
                    Err(format!("the net has no such blob{}", nearest_hint(name, versioned.blobs.keys().copied())))
                }
                _ => versioned.current(name, false, self),
            };
            let slot = slot.map_err(|why| Failure::new(ErrorKind::BadNet, format!("cannot fetch `{name}`: {why}")))?;
            versioned.ir.versions[slot as usize].kept = true;
            Ok(Port { name: name.into(), slot })
        };
        names.into_iter().map(fetch_one).collect()
    }
}
