//! A loaded net with parts on workers: what must be true of them before a run can start.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail_actors::Workspace;
use ringmail_actors::remote::{Assignment, Bindings, Entry, Named, PartsToLoad, Pending, RemoteParts, Services};
use ringmail_devices::{Device, DeviceInternals, Failure, HostName};
use ringmail_graph::Plan;

use super::deployment::{Bound, Deployment, pack_entry};
use super::distributed_run::{DistributedRun, RemotePart};
use super::kept_tensor::{KeptTensor, bring_near, version_at};
use crate::dialer::Dialers;
use crate::local_host::ClusterConfig;
use crate::wire::message::VersionId;
use crate::wire::part::Options;
use crate::wire::values::{Codecs, Packed};

/// The workspace at one instant, as far as the net reads it.
pub(super) struct Snapshot {
    generation: u64,
    /// For the client's part.
    own: Vec<Arc<Entry>>,
    /// Each worker's weights, and then its state.
    far: Arc<[Named]>,
}

/// How a worker comes by a piece of its state for one run.
pub(super) enum StateSource {
    Held(VersionId),
    Sent(Packed),
}

/// One of the plan's parts.
struct PartHost {
    deployment: Arc<Deployment>,
    weights: Range<usize>,
    state: Range<usize>,
}

pub(crate) struct SplitNet {
    pub(super) services: Arc<Services>,
    pub(super) plan: Arc<Plan>,
    pub(super) workspace: Arc<Workspace>,
    pub(super) codecs: Codecs,
    pub(super) answer_timeout: Duration,
    /// For each part, the places of those that it sends to.
    pub(super) recipients: Vec<Vec<usize>>,
    part_hosts: Vec<PartHost>,
    far_names: Vec<Arc<str>>,
    snapshot: Mutex<Option<Arc<Snapshot>>>,
}

impl SplitNet {
    /// Finds the worker for each part, and begins to call them all at once.
    pub fn new(
        services: &Arc<Services>,
        config: &ClusterConfig,
        dialers: &Dialers,
        net: &PartsToLoad<'_>,
    ) -> Result<SplitNet, Failure> {
        let (plan, mut far_names, mut part_hosts, mut recipients) = (net.plan, Vec::new(), Vec::new(), Vec::new());
        let dialer = |host: HostName| {
            let is_there = |placement: &ringmail_graph::plan::Placement| placement.device.host_name() == Some(host);
            dialers.get(host).map_err(|failure| match plan.placements.iter().position(is_there) {
                Some(op) => failure.within(plan.program.op_label(op)).at_op(op),
                None => failure,
            })
        };
        for (index, part) in plan.workers.iter().enumerate() {
            let sent_to = part.recipients();
            let endpoints =
                sent_to.iter().map(|&host| Ok(dialer(host)?.endpoint.to_string())).collect::<Result<_, Failure>>()?;
            let settings = Options { is_init: net.is_init, max_parallel_ops: net.max_parallel_ops, endpoints };
            let own = dialer(part.host.expect("a worker's part has a host"))?.clone();
            own.call(None);
            let deployment = Deployment::new(services.clone(), plan.clone(), index, own, settings);
            let (start, middle) = (far_names.len(), far_names.len() + part.weights.len());
            far_names.extend(part.weights.iter().chain(part.state.iter().map(|(_, name)| name)).cloned());
            part_hosts.push(PartHost { deployment, weights: start..middle, state: middle..far_names.len() });
            recipients.push(sent_to.into_iter().filter_map(|host| part_of(plan, host)).collect());
        }
        Ok(SplitNet {
            services: services.clone(),
            plan: plan.clone(),
            workspace: net.workspace.clone(),
            codecs: config.codecs.clone(),
            answer_timeout: config.settings.answer_timeout(),
            recipients,
            part_hosts,
            far_names,
            snapshot: Mutex::default(),
        })
    }

    fn snapshot_of(&self, workspace: &Workspace) -> Arc<Snapshot> {
        let own_names = self.plan.state_reads.iter().map(|read| &read.port.name);
        let (mut own, generation) = workspace.snapshot(own_names.chain(&self.far_names).map(|name| &**name));
        let far = self.far_names.iter().cloned().zip(own.split_off(self.plan.state_reads.len())).collect();
        Arc::new(Snapshot { generation, own, far })
    }

    fn snapshot(&self) -> Arc<Snapshot> {
        let known = self.snapshot.lock().clone();
        known.filter(|known| known.generation == self.workspace.generation()).unwrap_or_else(|| {
            let snapshot = self.snapshot_of(&self.workspace);
            // A writer's would only keep old state alive.
            let _outdated = self.plan.state_writes.is_empty().then(|| self.snapshot.lock().replace(snapshot.clone()));
            snapshot
        })
    }

    async fn prepare_run(self: Arc<Self>, bindings: &Bindings, is_urgent: bool) -> Result<Box<Assignment>, Failure> {
        let mut binding = bindings.current().await?;
        let snapshot = self.snapshot();
        if !binding.is_of(&snapshot.own) {
            binding = bindings.binding_of(snapshot.own.clone()).await?;
        }
        // Workers that are down are all called at once.
        self.part_hosts.iter().for_each(|host| host.deployment.dialer.call(None));
        let mut parts = Vec::with_capacity(self.part_hosts.len());
        for host in &self.part_hosts {
            parts.push(self.prepare_part(host, &snapshot).await.map_err(|failure| self.advise(failure, &snapshot))?);
        }
        let far_state = snapshot.far.clone();
        let hooks = DistributedRun::new(self.clone(), snapshot, parts, is_urgent);
        Ok(Box::new(Assignment { binding, hooks, params: None, far_state }))
    }

    async fn prepare_part(&self, host: &PartHost, snapshot: &Snapshot) -> Result<RemotePart, Failure> {
        let weights = &snapshot.far[host.weights.clone()];
        let bound = match host.deployment.ready(weights) {
            Some(bound) => bound,
            None => host.deployment.prepare(weights).await?,
        };
        let state = self.state_sources(&snapshot.far[host.state.clone()], &bound).await?;
        Ok(RemotePart::new(host.deployment.dialer.clone(), bound, state))
    }

    async fn state_sources(&self, state: &[Named], bound: &Bound) -> Result<Vec<StateSource>, Failure> {
        let mut sources = Vec::with_capacity(state.len());
        for named in state {
            sources.push(match version_at(&named.1, &bound.placed.session) {
                Some(version) => StateSource::Held(version),
                None => {
                    bring_near(named, &bound.placed.session).await?;
                    let (codecs, named) = (self.codecs.clone(), named.clone());
                    StateSource::Sent(self.services.on_worker(move |_| pack_entry(&codecs, &named)).await??)
                }
            });
        }
        Ok(sources)
    }

    /// Adds to the loss of a worker which blobs it alone has.
    pub(super) fn advise(&self, failure: Failure, snapshot: &Snapshot) -> Failure {
        let host = failure.device.and_then(DeviceInternals::host_name);
        let is_only_there = |(_, entry): &&Named| {
            KeptTensor::of(&entry.value()).is_some_and(|held| Some(held.dialer.host) == host)
                && entry.resident_on(Device::CPU).is_none()
        };
        let mut blobs = snapshot.far.iter().filter(is_only_there);
        match (blobs.next(), blobs.count()) {
            (None, _) => failure,
            (Some((name, _)), 0) => self.workspace.last_checkpoint().advise(failure, &format!("`{name}`")),
            (Some((name, _)), more) => {
                self.workspace.last_checkpoint().advise(failure, &format!("`{name}` and {more} more"))
            }
        }
    }
}

impl RemoteParts for SplitNet {
    fn connect(&self, is_patient: bool) -> Pending<'_, ()> {
        Box::pin(async move {
            for dialer in self.part_hosts.iter().map(|host| &host.deployment.dialer) {
                if is_patient {
                    dialer.session_with_patience().await?
                } else {
                    dialer.session().await?
                };
            }
            Ok(())
        })
    }

    fn send(&self, weights: &Workspace) -> Pending<'static, ()> {
        let snapshot = self.snapshot_of(weights);
        let prepare = |host: &PartHost| host.deployment.prepare(&snapshot.far[host.weights.clone()]);
        let preparing: Vec<_> = self.part_hosts.iter().map(prepare).collect();
        Box::pin(async move {
            for part in preparing {
                part.await?;
            }
            Ok(())
        })
    }

    fn why_down(&self) -> Option<String> {
        let dialers = self.part_hosts.iter().map(|host| &host.deployment.dialer);
        let down = dialers.filter(|dialer| dialer.current().is_none()).inspect(|dialer| dialer.call(None));
        down.map(|dialer| dialer.host).min().map(|host| format!("the worker `{host}` is not connected"))
    }

    fn assign(self: Arc<Self>, bindings: &Bindings, is_urgent: bool) -> Pending<'_, Box<Assignment>> {
        Box::pin(self.prepare_run(bindings, is_urgent))
    }

    fn forget_snapshot(&self) {
        let outdated = self.snapshot.lock().take();
        drop(outdated);
    }
}

/// The place of a worker's part in a plan.
pub(super) fn part_of(plan: &Plan, host: HostName) -> Option<usize> {
    plan.workers.binary_search_by_key(&Some(host), |part| part.host).ok()
}
