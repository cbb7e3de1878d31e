//! `ringmail run`.

use std::io::Write;
use std::time::Duration;

use ringmail::{Tensor, bf16, npy};
use serde_json::json;

use crate::arrays::arrays_of;
use crate::failure::{Outcome, failed};
use crate::flags::RunFlags;
use crate::load::Loaded;
use crate::summary::summary;
use crate::terminal::{Progress, micros, write_json, write_table};
use crate::trace::TraceOnExit;

pub fn run(flags: &RunFlags, out: &mut impl Write) -> Outcome {
    let loaded = Loaded::new(&flags.common, None, flags.output.as_deref())?;
    let _trace = TraceOnExit::start(&loaded.engine, &flags.common)?;
    let (outputs, elapsed) = run_repeatedly(&loaded, flags)?;
    if let Some(path) = &flags.output {
        let stored: Vec<_> = outputs.iter().map(|(_, tensor)| storable(tensor)).collect();
        npy::write_archive(path, outputs.iter().map(|(name, _)| name).zip(&stored)).map_err(failed)?;
    }
    loaded.save_costs(&flags.common)?;

    if flags.common.json {
        let describe = |tensor: &Tensor| json!({ "dtype": tensor.dtype().name(), "shape": tensor.shape() });
        let outputs: serde_json::Map<_, _> =
            outputs.into_iter().map(|(name, tensor)| (name, describe(&tensor))).collect();
        write_json(out, &json!({ "elapsed_us": micros(elapsed), "outputs": outputs }))?;
    } else {
        let row = |(name, tensor): (String, Tensor)| {
            [name, format!("{}{:?}", tensor.dtype(), tensor.shape()), summary(&tensor)]
        };
        write_table(out, outputs.into_iter().map(row))?;
        let which = if flags.runs == 1 { "The run".to_string() } else { format!("The last of {} runs", flags.runs) };
        let clock = if loaded.engine.is_virtual() { " of virtual time" } else { "" };
        writeln!(out, "{which} took {elapsed:.3?}{clock}.")?;
    }
    Ok(())
}

/// NumPy has no bfloat16 and the command converts no type, so such a tensor is saved as its bits.
fn storable(tensor: &Tensor) -> Tensor {
    let bits = tensor.as_slice::<bf16>().map(|halves| halves.iter().map(|half| half.to_bits()).collect());
    bits.and_then(|bits: Vec<u16>| Tensor::new(tensor.shape(), bits)).unwrap_or_else(|_| tensor.clone())
}

/// Gives the last run's outputs and time.
fn run_repeatedly(loaded: &Loaded, flags: &RunFlags) -> Outcome<(Vec<(String, Tensor)>, Duration)> {
    let progress = Progress::start("running".into(), Some(flags.runs));
    let run_once = |number: u64| {
        let mut run = loaded.run();
        if let Some(deadline) = flags.deadline_ms {
            run = run.deadline(Duration::from_millis(deadline));
        }
        let start = loaded.engine.now();
        let outputs = loaded.engine.block_on(run).map_err(|error| match flags.runs {
            1 => failed(loaded.explain(error)),
            runs => failed(format!("run {number} of {runs}: {}", loaded.explain(error))),
        })?;
        progress.step();
        Outcome::Ok((outputs, loaded.engine.now() - start))
    };
    (1..flags.runs).try_for_each(|number| run_once(number).map(drop))?;
    let (outputs, elapsed) = run_once(flags.runs)?;
    let mut tensors = Vec::new();
    for (name, value) in outputs.iter() {
        tensors.extend(arrays_of(name, value)?);
    }
    Ok((tensors, elapsed))
}
