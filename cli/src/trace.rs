//! The flag `--trace`.

use std::path::Path;

use ringmail::Engine;
use ringmail::trace::Sampling;

use crate::failure::{Outcome, refused};
use crate::flags::RunningFlags;

/// Ends the engine when it is dropped, and then saves the trace. So a command that fails leaves its traces too.
pub struct TraceOnExit<'a> {
    engine: &'a Engine,
    path: Option<&'a Path>,
}

impl<'a> TraceOnExit<'a> {
    pub fn start(engine: &'a Engine, flags: &'a RunningFlags) -> Outcome<TraceOnExit<'a>> {
        // A real GPU times its work only in traced runs.
        if flags.trace.is_some() || (flags.save_costs.is_some() && engine.why_no_cuda().is_none()) {
            engine.tracer().start(Sampling::every_run()).map_err(refused)?;
        }
        Ok(TraceOnExit { engine, path: flags.trace.as_deref() })
    }
}

impl Drop for TraceOnExit<'_> {
    fn drop(&mut self) {
        self.engine.shutdown();
        let Some(path) = self.path else { return };
        let trace = self.engine.tracer().take();
        match trace.save(path) {
            Err(error) => tracing::warn!("cannot write the trace {error}"),
            Ok(()) if trace.dropped_events() > 0 => tracing::warn!(
                "the trace has room for only {} of the runs; for more, raise the setting `tracing.max_events`",
                trace.runs().len()
            ),
            Ok(()) => {}
        }
    }
}
