//! An engine's settings, as a file gives them.

use std::path::Path;
use std::str::FromStr;

use ringmail_actors::SanityCheck;
use ringmail_actors::remote::ClusterSettings;
use ringmail_actors::trace::TraceSettings;
use ringmail_devices::cuda::CudaSettings;
use ringmail_devices::sim::GpuProfile;
use ringmail_graph::import::without_bom;
use serde::Deserialize;

use crate::{Error, ErrorKind, Result};

const MOST_WORKERS: usize = 4096;
const MOST_GPUS: usize = 1024;

/// An engine's settings, read from TOML. `configs/default.toml` and `configs/cluster.toml` list every key.
///
/// ```
/// let settings: ringmail::Settings = "workers = 2\n[simulation]\ngpus = 4".parse()?;
/// let engine = ringmail::Engine::builder().settings(settings).build()?;
/// assert_eq!(engine.devices().len(), 5);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(crate) workers: Option<usize>,
    pub(crate) max_runs: usize,
    pub(crate) max_queued: Option<usize>,
    pub(crate) kept_memory_mb: usize,
    pub(crate) seed: Option<u64>,
    pub(crate) sanity_check: SanityCheck,
    pub(crate) stall_timeout_ms: u64,
    pub(crate) tracing: TraceSettings,
    pub(crate) cuda: CudaSettings,
    pub(crate) cluster: ClusterSettings,
    pub(crate) simulation: Simulation,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Simulation {
    pub gpus: usize,
    pub virtual_time: bool,
    pub cpu_gflops: f64,
    pub cpu_memory_gb_per_s: f64,
    pub gpu: GpuProfile,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            workers: None,
            max_runs: 1024,
            max_queued: None,
            kept_memory_mb: 1024,
            seed: None,
            sanity_check: SanityCheck::Off,
            stall_timeout_ms: 30_000,
            tracing: TraceSettings::default(),
            cuda: CudaSettings::default(),
            cluster: ClusterSettings::default(),
            simulation: Simulation::default(),
        }
    }
}

impl Default for Simulation {
    fn default() -> Simulation {
        Simulation {
            gpus: 0,
            virtual_time: false,
            cpu_gflops: 50.0,
            cpu_memory_gb_per_s: 10.0,
            gpu: GpuProfile::default(),
        }
    }
}

impl Settings {
    /// Reads a TOML file. A key that is not known is an error. Paths of certificates start from the file's folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Settings> {
        let path = path.as_ref();
        let fail = |kind, why: &dyn std::fmt::Display| Error::new(kind, format!("{}: {why}", path.display()));
        let bytes = std::fs::read(path).map_err(|error| fail(ErrorKind::File, &error))?;
        // Only comments can hold anything but ASCII, so an old code page does no harm.
        let parsed = String::from_utf8_lossy(&without_bom(&bytes)).parse();
        let mut settings: Settings = parsed.map_err(|error: Error| fail(error.kind(), &error))?;
        for file in
            settings.cluster.tls.iter_mut().flat_map(|tls| [&mut tls.authority, &mut tls.certificate, &mut tls.key])
        {
            *file = path.parent().unwrap_or(path).join(&file);
        }
        Ok(settings)
    }

    /// The number of CPU workers, if it is set.
    pub fn workers(&self) -> Option<usize> {
        self.workers
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.tracing.sampling().map_err(|why| Error::new(ErrorKind::Settings, format!("in `[tracing]`, {why}")))?;
        self.cluster.check().map_err(|why| Error::new(ErrorKind::Settings, why))?;
        let (cluster, day_ms) = (&self.cluster, 86_400_000.0);
        let Simulation { gpus, cpu_gflops, cpu_memory_gb_per_s, gpu, .. } = &self.simulation;
        let (speed, latency, count) = (1e-6..=1e12, 0.0..=1e9, 1.0..=f64::INFINITY);
        let ranges = [
            ("workers", self.workers.unwrap_or(1) as f64, 1.0..=MOST_WORKERS as f64),
            ("max_runs", self.max_runs as f64, count.clone()),
            ("stall_timeout_ms", self.stall_timeout_ms as f64, count.clone()),
            ("cuda.cards.len()", self.cuda.cards.as_ref().map_or(0, Vec::len) as f64, 0.0..=MOST_GPUS as f64),
            ("cluster.timeout_ms", cluster.timeout_ms as f64, 100.0..=day_ms),
            ("cluster.connect_timeout_ms", cluster.connect_timeout_ms as f64, 0.0..=day_ms),
            ("cluster.keep_ms", cluster.keep_ms as f64, 0.0..=day_ms),
            ("cluster.max_blob_mb", cluster.max_blob_mb as f64, count.clone()),
            ("cluster.link.latency_us", cluster.link.latency_us, latency.clone()),
            ("cluster.link.gb_per_s", cluster.link.gb_per_s, speed.clone()),
            ("simulation.gpus", *gpus as f64, 0.0..=MOST_GPUS as f64),
            ("simulation.cpu_gflops", *cpu_gflops, speed.clone()),
            ("simulation.cpu_memory_gb_per_s", *cpu_memory_gb_per_s, speed.clone()),
            ("simulation.gpu.gflops", gpu.gflops, speed.clone()),
            ("simulation.gpu.memory_gb_per_s", gpu.memory_gb_per_s, speed.clone()),
            ("simulation.gpu.memory_mb", gpu.memory_mb, speed.clone()),
            ("simulation.gpu.concurrent_kernels", gpu.concurrent_kernels as f64, count),
            ("simulation.gpu.launch_latency_us", gpu.launch_latency_us, latency.clone()),
            ("simulation.gpu.link_latency_us", gpu.link_latency_us, latency),
            ("simulation.gpu.host_link_gb_per_s", gpu.host_link_gb_per_s, speed.clone()),
            ("simulation.gpu.peer_link_gb_per_s", gpu.peer_link_gb_per_s, speed),
        ];
        let Some((key, value, range)) = ranges.into_iter().find(|(_, value, range)| !range.contains(value)) else {
            return Ok(());
        };
        let upper = if range.end().is_finite() { format!("to {}", range.end()) } else { "or more".into() };
        Err(Error::new(ErrorKind::Settings, format!("`{key}` is {value}, expected {} {upper}", range.start())))
    }
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Settings> {
        let settings: Settings = toml::from_str(text).map_err(|error| {
            let line = error
                .span()
                .map(|span| text.as_bytes()[..span.start].iter().filter(|&&byte| byte == b'\n').count() + 1);
            let place = line.map(|line| format!("line {line}: ")).unwrap_or_default();
            Error::new(ErrorKind::Settings, format!("{place}{}", error.message()))
        })?;
        settings.check().map(|()| settings)
    }
}
