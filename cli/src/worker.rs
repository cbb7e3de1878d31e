//! `ringmail worker`.

use std::io::Write;

use crate::failure::{Outcome, refused};
use crate::flags::WorkerFlags;
use crate::load::engine_builder;

/// Serves until the process is ended. A worker has nothing to save, so any signal will do.
pub fn worker(flags: &WorkerFlags, out: &mut impl Write) -> Outcome {
    let engine = engine_builder(&flags.engine)?.build().map_err(refused)?;
    let worker = engine.serve(&flags.name, &flags.listen).map_err(refused)?;
    writeln!(out, "ready {} {}", worker.name(), worker.endpoint())?;
    out.flush()?;
    loop {
        std::thread::park();
    }
}
