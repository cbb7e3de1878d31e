//! The native part of ringmail's Python module, which is private to the package in `python/ringmail`.
//!
//! None of the engine's threads ever takes the GIL, so a thread that holds it may wait for them.
#![cfg(feature = "module")]

mod background;
mod convert;
mod engine;
mod error;
mod graph;
mod net;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::background::Background;
    #[pymodule_export]
    use crate::engine::{Engine, Trace};
    #[pymodule_export]
    use crate::graph::Graph;
    #[pymodule_export]
    use crate::net::{CancelToken, Net};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
