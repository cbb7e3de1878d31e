//! One net on several devices or hosts, behind one handle.
//!
//! Each replica is a loaded net of its own over the one workspace, so a swap is published to all at once. The handle is a
//! loaded net too. It admits and counts each request, and then makes **attempts** at it: runs on replicas that have the
//! request's inputs, number and seed, and a control of their own.

mod attempts;
mod balance;
mod load;
mod pace;

use std::sync::Arc;

use balance::Balance;
pub use balance::ReplicaState;
use ringmail_devices::{Device, DeviceInternals, ErrorKind, Failure};

use super::LoadedNet;
use crate::admission::permits::NetAdmission;
use crate::state::binding::Binding;

struct Replica {
    /// Its GPU or CPU, or for a whole host that host's CPU.
    device: Device,
    net: Arc<LoadedNet>,
    /// Admits its sessions' runs, if the limit on runs is for each replica.
    admission: Option<NetAdmission>,
}

pub(super) struct Replicas {
    members: Vec<Replica>,
    balance: Arc<Balance>,
}

impl Replica {
    /// Whether another replica may succeed where this one has failed so.
    fn is_at_fault(&self, failure: &Failure) -> bool {
        // An op may pass on the failure of another net's run.
        let is_here = |device: Device| match self.device.host_name() {
            Some(host) => device.host_name() == Some(host),
            None => device == self.device,
        };
        let is_fault = match failure.kind {
            ErrorKind::DeviceLost | ErrorKind::OutOfMemory => true,
            ErrorKind::Overloaded | ErrorKind::NoDevice => self.device.host_name().is_some(),
            _ => false,
        };
        is_fault && failure.device.is_some_and(is_here)
    }
}

impl Replicas {
    /// The binding that a new session is to keep, which ties it to a replica of this host.
    pub async fn binding_for_session(&self) -> Result<Arc<Binding>, Failure> {
        let mut failed = vec![None; self.members.len()];
        loop {
            let sessions = |replica: usize| {
                let Replica { device, net, .. } = &self.members[replica];
                (device.host_name().is_none() && failed[replica].is_none()).then(|| net.context.bindings().holders())
            };
            let Some(replica) = self.balance.for_session(sessions) else {
                let remote = || Failure::new(ErrorKind::BadNet, "a session needs a replica on this host");
                return Err(failed.into_iter().flatten().next().unwrap_or_else(remote));
            };
            match self.members[replica].net.context.bindings().current().await {
                Err(failure) if self.members[replica].is_at_fault(&failure) => failed[replica] = Some(failure),
                outcome => return outcome,
            }
        }
    }
}

impl LoadedNet {
    /// How each replica is doing, in the order in which they were given. A net without replicas has none.
    pub fn replica_states(&self) -> Vec<ReplicaState> {
        self.replicas.as_ref().map(|replicas| replicas.balance.states()).unwrap_or_default()
    }

    /// Why the net can take no run, if it has no replicas and a GPU that it needs is lost or a host is down.
    pub fn why_down(&self) -> Option<String> {
        let fleet = self.context.actors().started_fleet();
        let why_lost = |gpu: &Device| fleet?.health.get(gpu.gpu_index()? as usize)?.why_lost();
        let lost = self.first_plan().gpus.iter().find_map(|(gpu, _)| why_lost(gpu));
        lost.or_else(|| self.remote.as_ref()?.why_down())
    }

    /// What admits a run that has to use this binding, if any.
    pub(super) fn admission_for(&self, binding: Option<&Binding>) -> &NetAdmission {
        let replica = self.replicas.as_ref().zip(binding).map(|(all, it)| &all.members[it.loaded().replica()]);
        replica.and_then(|replica| replica.admission.as_ref()).unwrap_or(&self.admission)
    }
}
