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

mod kernels;
mod network;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub use kernels::{Comparison, compare_kernels};
pub use network::Network;
pub use ringmail_devices::sim::{Fault, GpuProfile};
use ringmail_ops::exec::panic_message;

use crate::{Engine, EngineBuilder, SanityCheck};

const SEED_VARIABLE: &str = "RINGMAIL_SEED";
/// Virtual workers cost nothing, and a number taken from the machine would make a seed replay differently elsewhere.
const DEFAULT_WORKERS: usize = 4;

/// What a scenario returns. Any error converts into it with `?`.
pub type ScenarioResult = Result<(), Box<dyn std::error::Error>>;

/// Runs a scenario on a fresh engine for each seed.
///
/// A seed fails if the scenario returns an error or panics; if a run's outputs or the state it wrote differ from the
/// sequential interpreter's; if the sanity checker finds a changed blob; or if GPU memory is still in use once the
/// scenario has dropped its nets. With `RINGMAIL_SEED` set in the environment, only that seed is run.
#[derive(Clone)]
#[must_use]
pub struct Sim {
    builder: EngineBuilder,
    seeds: Vec<u64>,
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
        Sim { builder, seeds: (0..100).collect() }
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

    /// Runs the scenario under each seed, and stops at the first that fails.
    pub fn explore(&self, scenario: impl AsyncFn(Engine) -> ScenarioResult) -> Result<(), SimError> {
        let seeds = match std::env::var(SEED_VARIABLE) {
            Ok(text) => {
                let message = format!("{SEED_VARIABLE} is {text:?}, expected a whole number");
                vec![text.trim().parse().map_err(|_| SimError { seed: 0, message })?]
            }
            Err(_) => self.seeds.clone(),
        };
        let tried = seeds.into_iter().try_for_each(|seed| self.run_seed(seed, false, &scenario).map(drop));
        tried.inspect_err(|error| eprintln!("{error}"))
    }

    /// Runs the scenario under one seed, and returns a line for each op and copy: its start and end in nanoseconds,
    /// its device and stream, and what it was. The same seed gives the same text. The format may change.
    pub fn history(&self, seed: u64, scenario: impl AsyncFn(Engine) -> ScenarioResult) -> Result<String, SimError> {
        self.run_seed(seed, true, &scenario)
    }

    fn run_seed(
        &self,
        seed: u64,
        history: bool,
        scenario: &impl AsyncFn(Engine) -> ScenarioResult,
    ) -> Result<String, SimError> {
        let fail =
            |why: &dyn fmt::Display| SimError { seed, message: format!("{why}\nreplay with {SEED_VARIABLE}={seed}") };
        let builder = self.builder.clone().virtual_time(true).seed(seed);
        let mut builder = builder.change(|settings| _ = settings.workers.get_or_insert(DEFAULT_WORKERS));
        builder.history = history;
        let engine = builder.build().map_err(|error| fail(&error))?;

        let outcome = catch_unwind(AssertUnwindSafe(|| engine.block_on(scenario(engine.clone()))));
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
            None => Ok(engine.0.history()),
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
