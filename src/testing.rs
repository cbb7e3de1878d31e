//! Tests a program on simulated GPUs, in virtual time, under many seeds.
//!
//! ```
//! use ringmail::testing::{Fault, Sim};
//! use ringmail::{Device, ErrorKind, Graph, Tensor};
//!
//! Sim::gpus(2).seeds(0..20).fault(Fault::fail_at_fence(Device::gpu(1)).at_run(1)).explore(async |engine| {
//!     let mut g = Graph::new();
//!     let total = g.state("total", Tensor::scalar(1.0f32));
//!     let twice = g.op("Add").inputs([total, total]).on(Device::gpu(0)).output("twice");
//!     g.op("Add").inputs([total, twice]).on(Device::gpu(1)).output(total);
//!     let net = engine.load(g).await?;
//!
//!     net.run().await?;
//!     assert_eq!(net.run().await.unwrap_err().kind(), ErrorKind::Op);
//!     net.run().await?;
//!     assert_eq!(net.workspace().tensor("total")?, Tensor::scalar(9.0f32));
//!     Ok(())
//! })?;
//! # Ok::<(), ringmail::testing::SimError>(())
//! ```

mod failing;
mod kernels;
mod network;
mod stub;
#[cfg(feature = "sim-tokio")]
mod tokio_runtime;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::Duration;

use failing::{Played, SEED_VARIABLE, TRACE_VARIABLE};
pub use kernels::{Comparison, compare_kernels};
pub use network::Network;
pub use ringmail_devices::sim::{Fault, GpuProfile};
use ringmail_ops::exec::panic_message;
pub use stub::Stub;

use crate::trace::Sampling;
use crate::{Engine, EngineBuilder, Graph, SanityCheck, Tensor};

/// A seed that fails under tokio is run again this often, as one branch of a `select!` may well be picked twice.
const REPLAYS: usize = 4;
/// Virtual workers cost nothing, and a number taken from the machine would make a seed replay differently elsewhere.
const DEFAULT_WORKERS: usize = 4;

/// What a scenario returns. Any error converts into it with `?`.
pub type ScenarioResult = Result<(), Box<dyn std::error::Error>>;

/// Runs a scenario on a fresh engine for each seed.
///
/// A seed fails if the scenario returns an error or panics; if a run's outputs or the state it wrote differ from the
/// sequential interpreter's; if the sanity checker finds a changed blob; or if GPU memory is still in use once the
/// scenario has dropped its nets. With `RINGMAIL_SEED` set in the environment, only that seed is run.
///
/// A [`Fault`] that is aimed must strike under some seed, or the test has not tried what it was meant to.
#[derive(Clone)]
#[must_use]
pub struct Sim {
    builder: EngineBuilder,
    seeds: Vec<u64>,
    trace: Option<PathBuf>,
    /// If scenarios run under tokio, the virtual time that each may take.
    tokio_limit: Option<Duration>,
}

/// A scenario failed under one seed. The message says how to replay it.
#[derive(Clone)]
pub struct SimError {
    seed: u64,
    message: String,
}

impl Sim {
    /// A simulation with this many GPUs, four CPU workers, the sanity checker on, and the seeds 0 to 99.
    pub fn gpus(count: usize) -> Sim {
        let mut builder = Engine::builder().simulate_gpus(count).sanity_check(SanityCheck::Always);
        builder.audit = true;
        Sim { builder, seeds: (0..100).collect(), trace: None, tokio_limit: None }
    }

    /// Adds simulated hosts, each with as many GPUs as the engine. [`Network`] makes them fail.
    pub fn hosts(self, names: impl IntoIterator<Item = impl Into<String>>) -> Sim {
        self.engine(|engine| names.into_iter().fold(engine, |engine, name| engine.host(name, "simulated")))
    }

    /// The seeds to try.
    pub fn seeds(self, seeds: impl IntoIterator<Item = u64>) -> Sim {
        Sim { seeds: seeds.into_iter().collect(), ..self }
    }

    /// Makes something go wrong on a GPU.
    pub fn fault(self, fault: Fault) -> Sim {
        self.engine(|engine| engine.fault(fault))
    }

    /// What ops of this name, or else of this type, cost in virtual time.
    pub fn op_cost(self, name_or_type: impl Into<String>, cost: Duration) -> Sim {
        self.engine(|engine| engine.op_cost(name_or_type, cost))
    }

    /// Changes how each engine is set up: its op types, workers or GPU profile. Time stays virtual.
    pub fn engine(self, configure: impl FnOnce(EngineBuilder) -> EngineBuilder) -> Sim {
        Sim { builder: configure(self.builder), ..self }
    }

    /// Whether to compare each run with the sequential interpreter, which calls each op a second time unless it
    /// has started another run.
    ///
    /// Turn it off for ops with side effects, and for nets that return the times from `Sleep`. Float32 tensors are
    /// compared to within 1e-4 of their largest element, other tensors exactly, and Rust values by type alone. Where a GPU
    /// may take operands in [16 bits](crate::Precision), floats of 16 and 32 bits are compared to within 5e-2.
    pub fn compare(mut self, is_on: bool) -> Sim {
        self.builder.audit = is_on;
        self
    }

    /// Runs each scenario in a tokio runtime of its own, with one thread and a paused clock. It needs the feature `sim-tokio`.
    ///
    /// Tokio's clock and the engine's then show the same time, which moves only when every task is idle. Tasks, channels,
    /// `sleep`, `timeout` and a `select!` that is `biased` replay from the seed. A seed that fails is run again, and the
    /// error says if it went another way. A scenario that is still going after `limit` of virtual time fails.
    ///
    /// ```
    /// use ringmail::Graph;
    /// use ringmail::testing::Sim;
    /// use std::time::Duration;
    ///
    /// Sim::gpus(1).seeds(0..5).with_tokio(Duration::from_secs(60)).explore(async |engine| {
    ///     let slow = Graph::from_bytes(r#"op { type: "Sleep" arg { name: "ms" i: 500 } }"#)?;
    ///     let task = tokio::spawn(engine.load(slow).await?.run().into_future());
    ///     tokio::time::sleep(Duration::from_millis(499)).await;
    ///     assert!(!task.is_finished());
    ///     task.await??;
    ///     assert_eq!(engine.now().as_millis(), 500);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ringmail::testing::SimError>(())
    /// ```
    #[cfg(feature = "sim-tokio")]
    pub fn with_tokio(self, limit: Duration) -> Sim {
        Sim { tokio_limit: Some(limit), ..self }
    }

    /// Traces every run, and saves the trace of a seed that fails in this file. `RINGMAIL_TRACE` can name one too.
    pub fn trace_failure(self, path: impl Into<PathBuf>) -> Sim {
        Sim { trace: Some(path.into()), ..self }
    }

    /// Makes a stub of a net, from how it runs on these inputs on the first GPU, or on the CPU if there is none.
    ///
    /// The net's inputs and outputs must be tensors. No fault strikes it.
    pub fn stub(&self, graph: &Graph, example: &[(&str, Tensor)]) -> crate::Result<Stub> {
        let mut builder = self.builder_for(0).sanity_check(SanityCheck::Off);
        (builder.faults, builder.audit) = (Vec::new(), false);
        Stub::of(&builder.build()?, graph, example)
    }

    /// Runs the scenario under each seed, and stops at the first that fails.
    pub fn explore(&self, scenario: impl AsyncFn(Engine) -> ScenarioResult) -> Result<(), SimError> {
        let run = |sim: &Sim, seed| sim.run_seed(seed, false, &scenario).map(drop).inspect_err(failing::print);
        if let Ok(text) = std::env::var(SEED_VARIABLE) {
            let message = format!("{SEED_VARIABLE} is {text:?}, expected a whole number");
            return run(self, text.trim().parse().map_err(|_| SimError { seed: 0, message })?);
        }
        let mut counting = self.clone();
        let aimed = counting.builder.faults.iter_mut().filter(|fault| fault.must_strike().is_some());
        aimed.for_each(|fault| *fault = fault.counted_anew());
        self.seeds.iter().try_for_each(|&seed| run(&counting, seed))?;
        let mut idle = counting.builder.faults.iter().filter(|fault| fault.strike_count() == 0);
        let Some((fault, &seed)) = idle.find_map(Fault::must_strike).zip(self.seeds.last()) else { return Ok(()) };
        let message = format!(
            "the fault {fault} struck under none of the {} seeds; correct its aim, or mark it with `Fault::optional`",
            self.seeds.len()
        );
        Err(SimError { seed, message })
    }

    /// Runs the scenario under one seed, and returns a line for each op and copy: its start and end in nanoseconds,
    /// its device and stream, and what it was. The same seed gives the same text. The format may change.
    pub fn history(&self, seed: u64, scenario: impl AsyncFn(Engine) -> ScenarioResult) -> Result<String, SimError> {
        self.run_seed(seed, true, &scenario)
    }

    fn builder_for(&self, seed: u64) -> EngineBuilder {
        let builder = self.builder.clone().virtual_time(true).seed(seed);
        builder.change(|settings| _ = settings.workers.get_or_insert(DEFAULT_WORKERS))
    }

    fn run_seed(
        &self,
        seed: u64,
        history: bool,
        scenario: &impl AsyncFn(Engine) -> ScenarioResult,
    ) -> Result<String, SimError> {
        let fail =
            |why: &dyn fmt::Display| SimError { seed, message: format!("{why}\nreplay with {SEED_VARIABLE}={seed}") };
        let trace = std::env::var_os(TRACE_VARIABLE).map(PathBuf::from).or_else(|| self.trace.clone());
        let play = || {
            let mut builder = self.builder_for(seed);
            builder.history = history || self.tokio_limit.is_some();
            let engine = builder.build().map_err(|error| fail(&error))?;
            if trace.is_some() {
                engine.tracer().start(Sampling::every_run()).map_err(|error| fail(&error))?;
            }
            let outcome = self.play(&engine, scenario);
            Ok((Played { outcome, history: engine.0.history() }, engine))
        };
        let (first, engine) = play()?;
        let Err(why) = &first.outcome else { return Ok(first.history) };
        let mut lines = vec![why.clone()];
        lines.extend(trace.as_ref().map(|path| failing::save_trace(&engine, path)));
        for _ in 0..self.tokio_limit.map_or(0, |_| REPLAYS) {
            let (again, _) = play()?;
            if again != first {
                lines.push(failing::divergence(&first, &again));
                break;
            }
        }
        Err(fail(&lines.join("\n")))
    }

    fn play(&self, engine: &Engine, scenario: &impl AsyncFn(Engine) -> ScenarioResult) -> Result<(), String> {
        let fail = |why: &dyn fmt::Display| why.to_string();
        let outcome = catch_unwind(AssertUnwindSafe(|| match self.tokio_limit {
            #[cfg(feature = "sim-tokio")]
            Some(limit) => tokio_runtime::run(engine, limit, async { scenario(engine.clone()).await }),
            _ => engine.block_on(scenario(engine.clone())),
        }));
        if let Some(finding) = engine.0.audit_findings().first() {
            return Err(fail(finding));
        }
        outcome
            .map_err(|panic| fail(&format!("the scenario panicked: {}", panic_message(&*panic))))?
            .map_err(|error| fail(&error))?;

        engine.block_on(engine.0.drained());
        // Events that a lost device left behind still refer to their runs, until their time comes.
        engine.block_on(engine.sleep(Duration::from_secs(86_400)));
        match engine.0.gpu_memory().iter().find(|memory| memory.used_bytes() > 0) {
            Some(memory) => {
                Err(fail(&format!("{} bytes are still in use on {}", memory.used_bytes(), memory.device())))
            }
            None => Ok(()),
        }
    }
}

impl SimError {
    /// The seed that failed.
    pub fn seed(&self) -> u64 {
        self.seed
    }
}

impl fmt::Display for SimError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for SimError {
    // A failing test prints this form.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for SimError {}
