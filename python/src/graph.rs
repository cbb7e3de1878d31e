//! A model that has been read.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::convert::{Declaration, declaration};
use crate::error::raise;
use crate::net::Net;

#[pyclass(frozen, module = "ringmail._native")]
pub struct Graph {
    /// Without its weights.
    pub ops: ringmail::Graph,
    whole: Mutex<Option<ringmail::Graph>>,
}

impl Graph {
    pub fn new(whole: ringmail::Graph) -> Graph {
        Graph { ops: whole.without_weights(), whole: Mutex::new(Some(whole)) }
    }

    /// The first load takes the weights, so that the engine can free those that it packs.
    pub fn for_load(&self) -> ringmail::Graph {
        self.whole.lock().take().unwrap_or_else(|| self.ops.clone())
    }
}

#[pymethods]
impl Graph {
    fn inputs(&self) -> Vec<Declaration> {
        self.ops.declared_inputs().map(declaration).collect()
    }

    fn defaulted_inputs(&self) -> Vec<Declaration> {
        self.ops.defaulted_inputs().map(declaration).collect()
    }

    fn outputs(&self) -> Vec<Declaration> {
        self.ops.declared_outputs().map(declaration).collect()
    }

    fn metadata(&self) -> (&str, &str, i64, &str, &str, &str, &BTreeMap<String, String>) {
        let ringmail::Origin { producer, domain, version, description, graph_name, graph_description, .. } =
            self.ops.origin();
        (producer, domain, *version, description, graph_name, graph_description, self.ops.metadata())
    }

    fn with_weights_of(&self, py: Python<'_>, net: &Net) -> PyResult<Graph> {
        py.detach(|| self.ops.clone().with_weights(net.net.workspace())).map(Graph::new).map_err(raise)
    }
}
