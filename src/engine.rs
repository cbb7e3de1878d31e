//! The engine: devices, op types and the clock.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ringmail_actors::{Config, Runtime};
use ringmail_cluster::{Codecs, Endpoint, Hosts};
use ringmail_devices::sim::{Fault, GpuProfile};
use ringmail_graph::import;
use ringmail_ops::Registry;

use crate::graph::read_file;
use crate::{
    Device, DeviceInfo, Error, ErrorKind, GpuCalls, Graph, Limits, ModelInfo, Op, OpResult, OpSpec, OpTypeInfo,
    Pending, Result, SanityCheck, Schema, Settings,
};

/// A pool of CPU workers, any GPUs, and the actors that run nets on them. Clones share it.
///
/// It shuts down when the last of its clones, nets and workspaces is dropped.
///
/// ```
/// use ringmail::{Device, Engine};
///
/// let engine = Engine::builder().workers(2).simulate_gpus(1).build()?;
/// let devices: Vec<_> = engine.devices().iter().map(|info| info.device()).collect();
/// assert_eq!(devices, [Device::CPU, Device::gpu(0)]);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Runtime>);

type SettingsChange = Arc<dyn Fn(&mut Settings) + Send + Sync>;

/// Sets up an [`Engine`].
#[derive(Clone)]
#[must_use]
pub struct EngineBuilder {
    settings: Settings,
    /// Made to the settings at the end, so that the order of calls does not matter.
    changes: Vec<SettingsChange>,
    registry: Registry,
    pub(crate) codecs: Codecs,
    pub(crate) faults: Vec<Fault>,
    op_costs: HashMap<String, Duration>,
    pub(crate) audit: bool,
    pub(crate) history: bool,
}

impl EngineBuilder {
    /// The settings to start from. The other methods win over them, whether they are called before or after.
    pub fn settings(self, settings: Settings) -> EngineBuilder {
        EngineBuilder { settings, ..self }
    }

    pub(crate) fn change(mut self, change: impl Fn(&mut Settings) + Send + Sync + 'static) -> EngineBuilder {
        self.changes.push(Arc::new(change));
        self
    }

    /// The number of CPU worker threads. By default, the CPUs that this process may use.
    pub fn workers(self, count: usize) -> EngineBuilder {
        self.change(move |settings| settings.workers = Some(count))
    }

    /// The most runs in flight. Later ones wait their turn. By default it is 1,024, and 64 more for each of several nets.
    pub fn max_runs(self, count: usize) -> EngineBuilder {
        self.change(move |settings| settings.max_runs = Some(count))
    }

    /// The most runs that may wait for their turn. Later ones fail at once as overloaded. By default there is no limit.
    pub fn max_queued(self, count: usize) -> EngineBuilder {
        self.change(move |settings| settings.max_queued = Some(count))
    }

    /// How large nets, tensors, messages and checkpoints may be.
    pub fn limits(self, limits: Limits) -> EngineBuilder {
        self.change(move |settings| settings.limits = limits.0)
    }

    /// Fixes random ops and the order of simulated events. By default each engine has a new seed.
    pub fn seed(self, seed: u64) -> EngineBuilder {
        self.change(move |settings| settings.seed = Some(seed))
    }

    /// Which runs the sanity checker watches for blobs that change after they are written.
    pub fn sanity_check(self, runs: SanityCheck) -> EngineBuilder {
        self.change(move |settings| settings.sanity_check = runs)
    }

    /// How long work on a GPU may overrun before it fails its run and the GPU is given up.
    pub fn stall_timeout(self, timeout: Duration) -> EngineBuilder {
        self.change(move |settings| settings.stall_timeout_ms = timeout.as_millis().try_into().unwrap_or(u64::MAX))
    }

    /// The CUDA card of each GPU, in place of one GPU for each card. `[0, 0]` puts `gpu:0` and `gpu:1` on card 0.
    pub fn cuda_cards(self, cards: impl IntoIterator<Item = u32>) -> EngineBuilder {
        let cards: Vec<u32> = cards.into_iter().collect();
        self.change(move |settings| settings.cuda.cards = Some(cards.clone()))
    }

    /// Simulates GPUs 0 to `count - 1`, and leaves real ones alone.
    pub fn simulate_gpus(self, count: usize) -> EngineBuilder {
        self.change(move |settings| settings.simulation.gpus = count)
    }

    /// The speeds, links and capacity of each simulated GPU.
    pub fn gpu_profile(self, profile: GpuProfile) -> EngineBuilder {
        self.change(move |settings| settings.simulation.gpu = profile.clone())
    }

    /// Makes something go wrong on a simulated GPU. Where several faults match, the first strikes.
    pub fn fault(mut self, fault: Fault) -> EngineBuilder {
        self.faults.push(fault);
        self
    }

    /// Runs every device on a virtual clock, on the thread of whoever waits. Time passes only while someone does.
    pub fn virtual_time(self, is_on: bool) -> EngineBuilder {
        self.change(move |settings| settings.simulation.virtual_time = is_on)
    }

    /// What ops of this name, or else of this type, cost under virtual time and on simulated GPUs.
    pub fn op_cost(mut self, name_or_type: impl Into<String>, cost: Duration) -> EngineBuilder {
        self.op_costs.insert(name_or_type.into(), cost);
        self
    }

    /// Adds an op type for net files and [`Graph::op`] to use, or replaces a built-in one.
    ///
    /// `create` is called for each use when a net is loaded, after the schema has been checked. A load may call it
    /// twice for one use, so it should have no side effects.
    ///
    /// ```
    /// use ringmail::{ArgKind, Engine, Op, OpContext, OpResult, Schema};
    ///
    /// struct Offset(f32);
    ///
    /// impl Op for Offset {
    ///     fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
    ///         let mut y = cx.take_input(0).map_or_else(|| cx.input(0).cloned(), Ok)?;
    ///         y.as_mut_slice::<f32>()?.iter_mut().for_each(|y| *y += self.0);
    ///         cx.set_output(0, y);
    ///         Ok(())
    ///     }
    /// }
    ///
    /// let schema = Schema::new(1..=1, 1..=1).in_place(0, 0).arg("by", ArgKind::Float);
    /// let engine = Engine::builder().register("Offset", schema, |op| Ok(Offset(op.args.float("by")?.unwrap_or(1.0))));
    /// ```
    pub fn register<O: Op>(
        mut self,
        op_type: impl Into<String>,
        schema: Schema,
        create: impl Fn(OpSpec<'_>) -> OpResult<O> + Send + Sync + 'static,
    ) -> EngineBuilder {
        self.registry.add(op_type, schema, create);
        self
    }

    /// Adds an op type for the ONNX nodes of this domain and type, in place of any that is built in. The standard's own
    /// domain is `""`. Read the model with [`Engine::open`].
    ///
    /// The node's attributes are the op's arguments, and [`Op::infer`] is its shape rule. Plans, traces and other hosts know
    /// the op as `DOMAIN::TYPE`. `If`, `Loop` and other nodes that hold graphs cannot be replaced.
    pub fn register_onnx<O: Op>(
        self,
        domain: &str,
        op_type: &str,
        schema: Schema,
        create: impl Fn(OpSpec<'_>) -> OpResult<O> + Send + Sync + 'static,
    ) -> EngineBuilder {
        self.register(import::registered_name(domain, op_type), schema, create)
    }

    /// Starts the engine.
    pub fn build(mut self) -> Result<Engine> {
        self.changes.iter().for_each(|change| change(&mut self.settings));
        let (settings, simulation) = (&self.settings, &self.settings.simulation);
        settings.check()?;
        ringmail_ops::cpu::check_isa_cap().map_err(|why| Error::new(ErrorKind::Settings, why))?;
        let is_simulated = |device: Device| {
            let endpoint = |host: &str| settings.cluster.hosts.get(host).and_then(|endpoint| endpoint.parse().ok());
            device.gpu_index().is_some_and(|index| (index as usize) < simulation.gpus)
                && device.host().is_none_or(|host| endpoint(host) == Some(Endpoint::Simulated))
        };
        if let Some(fault) = self.faults.iter().find(|fault| !is_simulated(fault.device())) {
            return Err(Error::new(
                ErrorKind::Settings,
                format!("a fault is set on {}, which is not a simulated GPU", fault.device()),
            ));
        }
        let config = Config {
            registry: Arc::new(self.registry),
            workers: settings.workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)),
            max_runs: settings.max_runs,
            max_queued: settings.max_queued.unwrap_or(usize::MAX),
            kept_bytes: settings.kept_memory_mb.saturating_mul(1 << 20),
            limits: settings.limits,
            seed: settings.seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1),
            virtual_time: simulation.virtual_time,
            cpu_speeds: (simulation.cpu_gflops, simulation.cpu_memory_gb_per_s),
            // An op with no name must not match.
            op_costs: self.op_costs.into_iter().filter(|(name, _)| !name.is_empty()).collect(),
            cuda: settings.cuda.clone(),
            gpus: vec![simulation.gpu.clone(); simulation.gpus],
            faults: self.faults,
            stall_timeout: Duration::from_millis(settings.stall_timeout_ms),
            sanity_check: settings.sanity_check,
            tracing: settings.tracing.clone(),
            audit: self.audit,
            history: self.history,
            failure_in: Some(Error::failure_in),
        };
        let runtime = Runtime::new(config).map_err(Error::from_failure)?;
        Hosts::attach(&runtime, settings.cluster.clone(), self.codecs).map_err(Error::from_failure)?;
        Ok(Engine(Arc::new(runtime)))
    }
}

impl Engine {
    /// Sets up an engine, starting from the default settings and the built-in ops.
    pub fn builder() -> EngineBuilder {
        EngineBuilder {
            settings: Settings::default(),
            changes: Vec::new(),
            registry: ringmail_cuda::registry(),
            codecs: Codecs::default(),
            faults: Vec::new(),
            op_costs: HashMap::new(),
            audit: false,
            history: false,
        }
    }

    /// Reads a file as [`Graph::open`] does, but under this engine's limits and with its [ops for ONNX
    /// nodes](EngineBuilder::register_onnx).
    pub fn open(&self, path: impl AsRef<Path>) -> Pending<Graph> {
        self.read_with(path.as_ref(), Graph::of_file)
    }

    /// As [`open`](Self::open), for the content of a file.
    pub fn open_bytes(&self, bytes: impl AsRef<[u8]>) -> Result<Graph> {
        let Config { limits, registry, .. } = self.0.config();
        Graph::of_bytes(bytes.as_ref(), import::Options { limits, registry: Some(registry) })
    }

    /// Tells what a model takes and gives, and what it needs that this engine lacks, without reading its initializers.
    ///
    /// ```
    /// let info = ringmail::Engine::builder().build()?.inspect("tests/data/encoder/model.onnx").wait()?;
    /// let first = info.inputs().next().unwrap();
    /// assert_eq!((first.name(), first.dtype()), ("input_ids", Some(ringmail::DType::I64)));
    /// assert!(info.unsupported().is_empty());
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn inspect(&self, path: impl AsRef<Path>) -> Pending<ModelInfo> {
        self.read_with(path.as_ref(), |path, options| read_file(path, options, import::describe).map(ModelInfo))
    }

    fn read_with<T: Send + 'static>(
        &self,
        path: &Path,
        read: fn(&Path, import::Options<'_>) -> Result<T>,
    ) -> Pending<T> {
        let (path, limits, registry) = (path.to_owned(), self.0.config().limits, self.0.config().registry.clone());
        let work = move || read(&path, import::Options { limits: &limits, registry: Some(&registry) });
        Pending::new(self.is_virtual(), |place| place.block(work))
    }

    /// The devices as they are now, the CPU first. Unless GPUs are simulated, the first call starts the CUDA driver to find them.
    pub fn devices(&self) -> Vec<DeviceInfo> {
        let (fleet, is_simulated) = (self.0.fleet(), !self.0.config().gpus.is_empty());
        let gpus =
            fleet.descriptions.iter().zip(&fleet.health).zip(0..).map(|((description, health), index)| DeviceInfo {
                device: Device::gpu(index),
                description: description.clone(),
                is_simulated,
                why_lost: health.why_lost(),
                calls: GpuCalls::of(&fleet.calls[index as usize]),
            });
        [DeviceInfo::of_cpu(Device::CPU, self.0.config().workers)].into_iter().chain(gpus).collect()
    }

    /// Why the engine has no real GPU, in words for people. It is `None` if it has one.
    pub fn why_no_cuda(&self) -> Option<&str> {
        self.0.fleet().no_cuda.as_deref()
    }

    /// Each of NVIDIA's libraries that real GPUs use, with where it is or why it cannot be used. Asking loads them.
    pub fn cuda_libraries(&self) -> Vec<crate::CudaLibrary> {
        crate::CudaLibrary::all()
    }

    /// The registered op types, in order of name. `If` is not among them: the planner handles it.
    pub fn op_types(&self) -> Vec<OpTypeInfo> {
        let types = self.0.config().registry.iter();
        types.map(|(name, schema)| OpTypeInfo { name: name.into(), schema: schema.clone() }).collect()
    }

    /// The seed, which replays the engine's random ops and, under virtual time, its order of events.
    pub fn seed(&self) -> u64 {
        self.0.config().seed
    }

    /// Whether the engine's clock is virtual.
    pub fn is_virtual(&self) -> bool {
        self.0.config().virtual_time
    }

    /// The time since the engine started, on its clock.
    pub fn now(&self) -> Duration {
        self.0.now()
    }

    /// Waits on the engine's clock. Under virtual time, use this rather than a runtime's timer.
    pub async fn sleep(&self, duration: Duration) {
        self.0.sleep(duration).await;
    }

    /// Runs a future on this thread, for programs with no async runtime.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        ringmail_actors::block_on(future.into_future())
    }

    /// How many runs are admitted and have not yet drained.
    pub fn runs_in_flight(&self) -> usize {
        self.0.traffic().0
    }

    /// How many runs wait for admission.
    pub fn runs_queued(&self) -> usize {
        self.0.traffic().1
    }

    /// Refuses new runs, lets those in flight or queued go on for up to `patience`, and then does as
    /// [`shutdown`](Self::shutdown) without blocking the caller's runtime.
    pub async fn drain(&self, patience: Duration) {
        self.0.drain(patience).await;
    }

    /// Fails the runs in flight and all later ones, waits for ops that have started, and ends the engine's threads.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("workers", &self.0.config().workers).finish_non_exhaustive()
    }
}
