//! The engine, its loads and its traces.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use ringmail::trace::Sampling;
use ringmail::{EngineBuilder, Load, Settings};

use crate::convert::{Sharing, duration, to_tensor};
use crate::error::{cannot_write, invalid, raise};
use crate::graph::Graph;
use crate::net::Net;

#[pyclass(frozen, module = "ringmail._native")]
pub struct Engine(ringmail::Engine);

/// Sets an option of a builder, if it was given.
fn with<B, T>(builder: B, option: Option<T>, set: impl FnMut(B, T) -> B) -> B {
    option.into_iter().fold(builder, set)
}

/// The class of this name in the package.
#[derive(FromPyObject)]
struct Batching {
    max_rows: usize,
    max_delay: f64,
    pad: HashMap<String, usize>,
    trim: HashMap<String, (usize, String, usize)>,
    row_axes: HashMap<String, usize>,
    shared: Vec<String>,
}

impl Batching {
    fn convert(self) -> PyResult<ringmail::Batching> {
        let mut batching = ringmail::Batching::new(self.max_rows, duration(self.max_delay)?);
        batching = self.pad.into_iter().fold(batching, |it, (input, axis)| it.pad(input, axis));
        batching = self.row_axes.into_iter().fold(batching, |it, (blob, axis)| it.row_axis(blob, axis));
        batching = self.shared.into_iter().fold(batching, ringmail::Batching::shared);
        Ok(self.trim.into_iter().fold(batching, |it, (output, (axis, input, of))| it.trim(output, axis, input, of)))
    }
}

/// The class of this name in the package.
#[derive(FromPyObject)]
struct LoadOptions<'py> {
    device: String,
    example_inputs: HashMap<String, Bound<'py, PyAny>>,
    threads: usize,
    precision: Option<String>,
    batching: Option<Batching>,
    max_runs: Option<usize>,
    max_queued: Option<usize>,
}

impl LoadOptions<'_> {
    fn apply(self, mut load: Load) -> PyResult<Load> {
        load = match &*self.device {
            "auto" => load.place_auto(),
            device => load.place(device.parse().map_err(raise)?),
        };
        for (name, example) in &self.example_inputs {
            load = load.example_input(name, to_tensor(example, None, Sharing::Copy)?);
        }
        if (1..std::thread::available_parallelism().map_or(1, usize::from)).contains(&self.threads) {
            load = load.max_parallel_ops(1).max_op_threads(self.threads);
        }
        load = with(load, self.precision.map(|name| name.parse()).transpose().map_err(raise)?, Load::precision);
        load = with(load, self.batching.map(Batching::convert).transpose()?, Load::batching);
        Ok(with(with(load, self.max_runs, Load::max_runs), self.max_queued, Load::max_queued))
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        settings: Option<PathBuf>,
        workers: Option<usize>,
        simulate_gpus: Option<usize>,
        max_runs: Option<usize>,
        max_queued: Option<usize>,
        seed: Option<u64>,
    ) -> PyResult<Engine> {
        let settings = settings.map(Settings::open).transpose().map_err(invalid)?;
        let mut builder = with(ringmail::Engine::builder(), settings, EngineBuilder::settings);
        builder = with(builder, workers, EngineBuilder::workers);
        builder = with(builder, simulate_gpus, EngineBuilder::simulate_gpus);
        builder = with(builder, max_runs, EngineBuilder::max_runs);
        builder = with(builder, max_queued, EngineBuilder::max_queued);
        with(builder, seed, EngineBuilder::seed).build().map(Engine).map_err(raise)
    }

    fn devices(&self, py: Python<'_>) -> Vec<(String, String, bool, bool)> {
        let describe = |it: &ringmail::DeviceInfo| {
            (it.device().to_string(), it.description().into(), it.is_simulated(), it.is_healthy())
        };
        py.detach(|| self.0.devices()).iter().map(describe).collect()
    }

    fn open(&self, py: Python<'_>, path: PathBuf) -> PyResult<Graph> {
        py.detach(|| self.0.open(path).wait().map(Graph::new)).map_err(raise)
    }

    fn open_bytes(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<Graph> {
        py.detach(|| self.0.open_bytes(bytes).map(Graph::new)).map_err(raise)
    }

    /// `beside` is a net whose weights to share.
    #[pyo3(signature = (graph, options, beside = None, inputs = None, outputs = None))]
    fn load(
        &self,
        py: Python<'_>,
        graph: &Graph,
        options: LoadOptions<'_>,
        beside: Option<&Net>,
        inputs: Option<Vec<String>>,
        outputs: Option<Vec<String>>,
    ) -> PyResult<Net> {
        let load = options.apply(self.0.load(graph.for_load()))?;
        let load = with(load, beside, |load, whole| load.workspace(whole.net.workspace()));
        let load = with(with(load, inputs, Load::inputs), outputs, Load::outputs);
        Ok(Net::new(py.detach(|| load.wait()).map_err(raise)?, &graph.ops))
    }

    fn start_trace(&self, every: u64) -> PyResult<()> {
        self.0.tracer().start(Sampling::trace_every_nth_batch(every)).map_err(raise)
    }

    fn end_trace(&self, py: Python<'_>) -> Trace {
        py.detach(|| {
            let tracer = self.0.tracer();
            tracer.stop();
            self.0.block_on(tracer.flush());
            Trace(tracer.take())
        })
    }
}

#[pyclass(frozen, module = "ringmail._native")]
pub struct Trace(ringmail::trace::Trace);

#[pymethods]
impl Trace {
    fn __len__(&self) -> usize {
        self.0.runs().len()
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.save(path)).map_err(cannot_write)
    }

    fn save_html(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let run = self.0.slowest().map_err(invalid)?;
        py.detach(|| self.0.save_html(&run, path)).map_err(cannot_write)
    }

    /// As JSON.
    fn report(&self, py: Python<'_>) -> PyResult<String> {
        serde_json::to_string(&py.detach(|| self.0.report()).map_err(invalid)?).map_err(invalid)
    }
}
