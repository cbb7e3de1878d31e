//! Tells the planner what automatic placement goes by: the engine's devices, and what is known of the net's blobs.

use std::sync::Arc;

use ringmail_actors::{Config, LoadOptions, OpCost};
use ringmail_cluster::{HostFacts, Hosts};
use ringmail_devices::sim::GpuProfile;
use ringmail_graph::plan::auto::{self, Auto, Host, Machine, Values};

use crate::{Engine, Error, Graph, Result, Workspace};

/// The share of a real card's memory that is left for tensors, beside the driver and the libraries.
const USABLE_SHARE: f64 = 0.9;

/// What the user has said about automatic placement.
#[derive(Default)]
pub(crate) struct Placing {
    pub is_auto: bool,
    pub is_for_throughput: bool,
    pub examples: Values,
}

/// Real workers share the arithmetic of a large op.
fn cpu_speeds(config: &Config, workers: usize) -> (f64, f64) {
    let (gflops, gb_per_s) = config.cpu_speeds;
    (if config.virtual_time { gflops } else { gflops * workers as f64 }, gb_per_s)
}

/// It starts the CUDA driver, unless GPUs are simulated.
fn this_host(engine: &Engine, most_ops: Option<usize>) -> Host {
    let (config, fleet) = (engine.0.config(), engine.0.fleet());
    let real = fleet.card_shares.iter().map(|&bytes| bytes as f64 * USABLE_SHARE / f64::from(1 << 20));
    let sizes = config.gpus.iter().map(|gpu| gpu.memory_mb).chain(real);
    Host {
        name: None,
        workers: most_ops.unwrap_or(usize::MAX).min(config.workers),
        cpu_speeds: cpu_speeds(config, config.workers),
        gpu: config.gpus.first().cloned().unwrap_or_default(),
        gpu_memory_mb: sizes
            .zip(&fleet.health)
            .map(|(size, health)| health.why_lost().is_none().then_some(size))
            .collect(),
    }
}

/// Other hosts are taken to be as fast as this one. Those that cannot be reached are left out.
async fn machine(engine: &Engine, most_ops: Option<usize>) -> Result<Machine> {
    let (asked, config) = (engine.clone(), engine.0.config());
    let mut hosts = vec![engine.0.compute(move || this_host(&asked, most_ops)).await.map_err(Error::from_failure)?];
    for name in Hosts::of(&engine.0).names().collect::<Vec<_>>() {
        match Hosts::of(&engine.0).facts(name).await {
            Ok(HostFacts { workers, gpus, .. }) => {
                let gpu = hosts[0].gpu.clone();
                let working = gpus.iter().map(|facts| facts.why_lost.is_none().then_some(facts));
                let sizes =
                    working.map(|facts| Some(facts?.simulated_memory_mb.unwrap_or(GpuProfile::default().memory_mb)));
                let (cpu_speeds, gpu_memory_mb) = (cpu_speeds(config, workers), sizes.collect());
                hosts.push(Host { name: Some(name), workers, cpu_speeds, gpu, gpu_memory_mb });
            }
            Err(failure) => {
                tracing::warn!("ops are placed without the host `{name}`: {}", failure.message.escape_debug())
            }
        }
    }
    let link = Hosts::of(&engine.0).settings().link;
    Ok(Machine { hosts, network_latency_us: link.latency_us, network_gb_per_s: link.gb_per_s })
}

/// The workspace as it will be after `setup`, as far as that is known without running init nets.
pub(super) fn foresee(engine: &Engine, workspace: Option<&Workspace>, setup: &[Graph]) -> Values {
    let mut values: Values = workspace.iter().flat_map(|workspace| workspace.inner.in_place()).collect();
    for graph in setup {
        values.extend(graph.state.iter().map(|first| (first.name.as_str().into(), first.value.clone())));
        auto::foresee_init(&graph.net, &engine.0.config().registry, &mut values);
    }
    values
}

impl Placing {
    /// `setup` has the init nets and first values that are not in the workspace yet.
    pub async fn gather(
        self,
        engine: &Engine,
        workspace: Option<&Workspace>,
        setup: &[Graph],
        options: &LoadOptions,
    ) -> Result<Arc<Auto>> {
        let mut values = foresee(engine, workspace, setup);
        values.extend(self.examples);
        let machine = machine(engine, options.max_parallel_ops).await?;
        let measured = options.costs.iter().map(|&OpCost { op, device, time }| (op, device, time)).collect();
        Ok(Arc::new(Auto {
            machine,
            is_for_throughput: self.is_for_throughput,
            values,
            stated: engine.0.config().op_costs.clone(),
            measured,
        }))
    }
}
