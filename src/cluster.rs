//! Other hosts: naming them, being one, and putting ops on them.

use std::any::Any;
use std::fmt;
use std::path::PathBuf;

use ringmail_actors::remote::{self, PlaceRule, TlsFiles};
use ringmail_devices::{DeviceInternals, HostName};
use ringmail_graph::{Net, OpDef, OpKind};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Device, DeviceInfo, Engine, EngineBuilder, Error, ErrorKind, Result, Usage};

impl EngineBuilder {
    /// Says where the worker of this name listens: `tcp/ADDRESS:PORT`, or `tls/ADDRESS:PORT` with [`tls`](Self::tls).
    ///
    /// With `simulated`, the engine runs the worker itself, with its own op types and as many simulated GPUs as it has.
    ///
    /// ```
    /// use ringmail::{Engine, Graph, Tensor};
    ///
    /// let mut g = Graph::new();
    /// let x = g.input::<Tensor>("x");
    /// g.op("Relu").input(x).on("tower/cpu".parse()?).output("y");
    ///
    /// let net = Engine::builder().host("tower", "simulated").build()?.load(g).wait()?;
    /// let outputs = net.run().input("x", Tensor::from(vec![-1.0f32, 2.0])).wait()?;
    /// assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [0.0, 2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn host(mut self, name: impl Into<String>, endpoint: impl Into<String>) -> EngineBuilder {
        self.settings.cluster.hosts.insert(name.into(), endpoint.into());
        self
    }

    /// The PEM files for `tls/` endpoints: the authority that signs every host's certificate, and this host's
    /// certificate and key. Both ends of a connection must show one.
    pub fn tls(
        mut self,
        authority: impl Into<PathBuf>,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> EngineBuilder {
        self.settings.cluster.tls =
            Some(TlsFiles { authority: authority.into(), certificate: certificate.into(), key: key.into() });
        self
    }

    /// Allows `tcp/` endpoints beyond loopback. Anyone who can reach such a worker can run nets on it.
    pub fn insecure(mut self, is_on: bool) -> EngineBuilder {
        self.settings.cluster.insecure = is_on;
        self
    }

    /// Lets blobs that hold a `T` cross between hosts. Each host must add the type under the same name.
    pub fn codec<T: Serialize + DeserializeOwned + Any + Send + Sync>(
        mut self,
        name: impl Into<String>,
    ) -> EngineBuilder {
        self.codecs.add::<T>(name.into());
        self
    }
}

/// An engine that runs ops for clients on other hosts. Dropping it fails their runs, and frees what they had there.
#[must_use = "the worker stops when this is dropped"]
pub struct Worker(remote::Worker);

impl Engine {
    /// Makes this engine the worker `name`, with its op types, devices and limits. It can still run nets of its own.
    ///
    /// Port 0 takes a free one. It is an error if the feature `cluster` is off.
    pub fn serve(&self, name: &str, endpoint: &str) -> Result<Worker> {
        remote::Worker::start(self.0.clone(), name, endpoint).map(Worker).map_err(Error::from_failure)
    }

    /// The devices of every host that the engine knows, by host. It is an error if one cannot be reached.
    pub async fn remote_devices(&self) -> Result<Vec<DeviceInfo>> {
        let (hosts, mut devices) = (self.0.hosts(), Vec::new());
        for host in hosts.names() {
            let facts = hosts.facts(host).await.map_err(Error::from_failure)?;
            let cpu = DeviceInfo::of_cpu(Device::CPU.on_host(Some(host)), facts.workers);
            devices.push(DeviceInfo { is_simulated: hosts.network().is_some(), ..cpu });
            devices.extend(facts.gpus.into_iter().zip(0..).map(|(gpu, index)| DeviceInfo {
                device: Device::gpu(index).on_host(Some(host)),
                description: gpu.description,
                is_simulated: gpu.simulated_memory_mb.is_some(),
            }));
        }
        Ok(devices)
    }
}

impl Worker {
    /// The name that clients must know it by.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// Where it listens.
    pub fn endpoint(&self) -> String {
        self.0.endpoint().to_string()
    }

    /// What it holds for clients now.
    pub fn usage(&self) -> Usage {
        self.0.usage()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("name", &self.name()).field("endpoint", &self.endpoint()).finish()
    }
}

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
fn free_ops(net: &mut Net) -> impl Iterator<Item = (usize, &mut OpDef)> {
    let is_free = |def: &OpDef| !matches!(def.kind, OpKind::Given(..)) && def.named_host() == Ok(None);
    net.ops.iter_mut().enumerate().filter(move |(_, def)| is_free(def))
}

/// Gives each op to the first rule that selects it. One that names a device keeps that device, on the rule's host.
pub(crate) fn apply_rules<'a>(net: &mut Net, rules: impl Iterator<Item = &'a PlaceRule>) -> Result<()> {
    let rules = rules.filter(|rule| rule.net.as_ref().is_none_or(|pattern| fits(pattern, &net.name)));
    let rules = rules.map(|rule| Ok((rule, rule.device.parse::<Device>()?))).collect::<Result<Vec<_>, String>>();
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

/// Plans a net with replicas for the first of them. Gives them all, each once.
pub(crate) fn put_on_replicas(net: &mut Net, names: &[String]) -> Result<Vec<HostName>> {
    let mut hosts: Vec<HostName> = Vec::new();
    for name in names {
        let host = name.parse().map_err(|why| Error::new(ErrorKind::Settings, why))?;
        hosts.extend(Some(host).filter(|host| !hosts.contains(host)));
    }
    if let Some(first) = names.first() {
        free_ops(net).for_each(|(_, def)| def.host = Some(first.clone()));
    }
    Ok(hosts)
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
