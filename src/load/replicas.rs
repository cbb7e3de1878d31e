//! Makes a net's replicas: which there are, and the graph and the request that each is planned with.

use std::fmt;

use ringmail_cluster::Hosts;
use ringmail_devices::{DeviceInternals, HostName};
use ringmail_graph::{Plan, Request};

use super::host_rules::free_ops;
use crate::{Device, Engine, Error, ErrorKind, Graph, Result};

/// Stands for every GPU of this host.
const ALL_GPUS: &str = "gpus";

/// Where a replica is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Site {
    /// On whichever of that host's devices the net asks for.
    Host(HostName),
    Device(Device),
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Site::Host(host) => host.fmt(f),
            Site::Device(device) => device.fmt(f),
        }
    }
}

/// The sites that these names stand for, each once. It may start the CUDA driver.
pub(super) fn sites(engine: &Engine, names: &[String]) -> Result<Vec<Site>> {
    let bad_name = |why: &dyn fmt::Display| Error::new(ErrorKind::Settings, format!("cannot make a replica: {why}"));
    let mut sites = Vec::new();
    for name in names {
        let is_host = Hosts::of(&engine.0).names().any(|host| host.as_str() == name);
        let is_device = name == "cpu" || name.contains(['/', ':']);
        let named = if name == ALL_GPUS && !is_host {
            all_gpus(engine)?
        } else if is_device && !is_host {
            vec![Site::Device(name.parse().map_err(|why| bad_name(&why))?)]
        } else {
            vec![Site::Host(name.parse().map_err(|why| bad_name(&why))?)]
        };
        for site in named {
            sites.extend((!sites.contains(&site)).then_some(site));
        }
    }
    Ok(sites)
}

fn all_gpus(engine: &Engine) -> Result<Vec<Site>> {
    let gpus: Vec<_> = engine.devices().iter().skip(1).map(|gpu| Site::Device(gpu.device())).collect();
    if gpus.is_empty() {
        let why = engine.why_no_cuda().unwrap_or("none is configured");
        let message = format!(
            "the net is to have a replica on each GPU, but the engine has none ({why}); to simulate some, use \
             --simulate-gpus or the setting `simulation.gpus`"
        );
        return Err(Error::new(ErrorKind::NoDevice, message));
    }
    Ok(gpus)
}

/// The position of the replica whose plan stands for all. Sessions are set up by it, and a GPU asks the most of them.
pub(super) fn shown(sites: &[Site]) -> usize {
    let rank = |site: &Site| (site.device().host().is_some(), site.device().is_cpu());
    (0..sites.len()).min_by_key(|&at| rank(&sites[at])).unwrap_or(0)
}

impl Site {
    /// Its device, or for a whole host that host's CPU.
    pub fn device(self) -> Device {
        match self {
            Site::Host(host) => Device::CPU.on_host(Some(host)),
            Site::Device(device) => device,
        }
    }

    /// Moves a net here. Where this is one device, it takes the place of any GPU that the net names.
    pub(super) fn take(self, graph: &mut Graph, request: &mut Request) {
        if let Site::Device(device) = self {
            let named = graph.net.ops.iter_mut().map(|def| &mut def.device).chain([&mut graph.net.device]);
            let gpus = named.flatten().filter(|named| named.gpu_index().is_some() && named.host().is_none());
            gpus.for_each(|gpu| *gpu = device.on_host(None));
            (request.place, request.auto) = (Some(device), None);
        }
        if let Some(host) = self.device().host() {
            free_ops(&mut graph.net).for_each(|(_, def)| def.host = Some(host.into()));
        }
    }

    /// Refuses a plan that cannot be a replica here.
    pub(super) fn check(self, plan: &Plan) -> Result<()> {
        let host = self.device().host_name();
        let other_gpu = plan.gpus.iter().find(|(gpu, _)| host.is_none() && *gpu != self.device());
        let why = match (plan.state_writes.first(), other_gpu) {
            (Some(write), _) => format!("it writes `{}` in the workspace", write.port.name),
            (_, Some((gpu, op))) => format!("{op} stays on {gpu} in the one for {self}"),
            _ if plan.workers.iter().any(|part| part.host != host) => "its ops name hosts of their own".into(),
            _ if host.is_some() && plan.workers.is_empty() => "none of its ops can run on a worker".into(),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::BadNet, format!("the net cannot have replicas: {why}")))
    }
}
