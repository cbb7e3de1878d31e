//! A loaded net, and its runs.

use std::collections::{BTreeMap, HashMap};

use numpy::PyUntypedArray;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyList, PyString};
use ringmail::{Outputs, Priority, Run, Value};

use crate::convert::{Sharing, duration, to_tensor};
use crate::error::{invalid, raise};
use crate::values::{Declared, from_value, to_value};

#[pyclass(frozen, module = "ringmail._native")]
pub struct CancelToken(ringmail::CancelToken);

#[pymethods]
impl CancelToken {
    #[new]
    fn new() -> CancelToken {
        CancelToken(ringmail::CancelToken::new())
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

/// The class of this name in the package.
#[derive(FromPyObject)]
pub struct RunOptions {
    #[pyo3(attribute("_token"))]
    token: Py<CancelToken>,
    timeout: Option<f64>,
    priority: PyBackedStr,
}

impl RunOptions {
    fn apply<'a>(&self, run: Run<'a>) -> PyResult<Run<'a>> {
        let priority = match &*self.priority {
            "low" => Priority::Low,
            "normal" => Priority::Normal,
            "high" => Priority::High,
            other => {
                return Err(invalid(format!("the priority is {other:?}, expected \"low\", \"normal\" or \"high\"")));
            }
        };
        let run = run.priority(priority).cancel_with(&self.token.get().0);
        Ok(self.timeout.map(duration).transpose()?.into_iter().fold(run, Run::deadline))
    }
}

/// The outputs that a run's caller wants. None at all means each of them.
pub type Wanted = Option<Vec<PyBackedStr>>;

pub fn outputs_to_list<'py>(py: Python<'py>, outputs: Outputs, wanted: &Wanted) -> PyResult<Bound<'py, PyList>> {
    let values: Vec<Value> = match wanted.as_deref().unwrap_or_default() {
        [] => outputs.iter().map(|(_, value)| value.clone()).collect(),
        names => names.iter().map(|name| outputs.value(name).cloned()).collect::<Result<_, _>>().map_err(raise)?,
    };
    // A tensor that nothing else shares is handed over with no copy.
    drop(outputs);
    let list = PyList::empty(py);
    values.into_iter().try_for_each(|value| list.append(from_value(py, value)?))?;
    Ok(list)
}

/// Says which blob could not be converted.
fn about(py: Python<'_>, name: &str, cause: PyErr) -> PyErr {
    if !cause.is_instance_of::<PyValueError>(py) && !cause.is_instance_of::<PyTypeError>(py) {
        return cause;
    }
    invalid(format!("`{name}`: {}", cause.value(py)))
}

#[pyclass(frozen, module = "ringmail._native")]
pub struct Net {
    pub net: ringmail::Net,
    declared: HashMap<String, Declared>,
}

impl Net {
    pub fn new(net: ringmail::Net, graph: &ringmail::Graph) -> Net {
        let declared = graph
            .declared_inputs()
            .chain(graph.defaulted_inputs())
            .map(|input| (input.name().into(), (input.kind(), input.dtype())));
        Net { net, declared: declared.collect() }
    }

    pub fn prepare(&self, feed: &Bound<'_, PyDict>, options: Option<RunOptions>) -> PyResult<Run<'_>> {
        let mut run = self.net.run();
        // Converting may run Python's code, and another thread may change the dictionary meanwhile.
        for (name, object) in feed.iter().filter(|(_, object)| !object.is_none()).collect::<Vec<_>>() {
            let name = name.cast::<PyString>()?.to_str()?;
            let value = to_value(&object, self.declared.get(name).copied().unwrap_or_default());
            run = run.input(name, value.map_err(|cause| about(feed.py(), name, cause))?);
        }
        options.iter().try_fold(run, |run, options| options.apply(run))
    }
}

#[pymethods]
impl Net {
    fn run<'py>(
        &self,
        wanted: Wanted,
        feed: &Bound<'py, PyDict>,
        options: Option<RunOptions>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, run) = (feed.py(), self.prepare(feed, options)?);
        outputs_to_list(py, py.detach(|| run.wait()).map_err(raise)?, &wanted)
    }

    fn swap(&self, py: Python<'_>, weights: HashMap<String, Bound<'_, PyAny>>) -> PyResult<()> {
        let mut swap = self.net.workspace().swap();
        for (name, weight) in &weights {
            // Reading a packed weight makes it again, so the type is looked up only for what has none of its own.
            let own_type = || self.net.workspace().tensor(name).ok().map(|old| old.dtype());
            let dtype = if weight.is_instance_of::<PyUntypedArray>() { None } else { py.detach(own_type) };
            swap = swap.set(name, to_tensor(weight, dtype, Sharing::Copy).map_err(|cause| about(py, name, cause))?);
        }
        py.detach(|| swap.wait()).map_err(raise)
    }

    fn stats(&self) -> (u64, u64, u64, u64, u64) {
        let stats = self.net.stats();
        (stats.succeeded(), stats.failed(), stats.rejected(), stats.timed_out(), stats.cancelled())
    }

    /// The number of ops on each device, and the plan's notes.
    fn plan(&self) -> (BTreeMap<String, usize>, Vec<String>) {
        let plan = self.net.plan();
        let ops = plan.summary().iter().filter(|it| it.ops > 0).map(|it| (it.device.to_string(), it.ops));
        (ops.collect(), plan.notes().map(String::from).collect())
    }
}
