//! What is said and kept of a seed that has failed.

use std::path::Path;

use crate::Engine;

pub(super) const SEED_VARIABLE: &str = "RINGMAIL_SEED";
pub(super) const TRACE_VARIABLE: &str = "RINGMAIL_TRACE";

/// What came of one seed.
#[derive(PartialEq)]
pub(super) struct Played {
    /// Why it failed, if it did.
    pub outcome: Result<(), String>,
    /// It is empty unless it was asked for.
    pub history: String,
}

/// Prints the error with the commands that replay its seed.
pub(super) fn print(error: &super::SimError) {
    // The harness names each test's thread after it.
    let test = std::thread::current().name().filter(|&name| name != "main").map(|name| format!("cargo test {name}"));
    let (command, seed) = (test.unwrap_or_else(|| "COMMAND".into()), error.seed);
    eprintln!("{error}\n  to replay it:      {SEED_VARIABLE}={seed} {command}");
    eprintln!("  to save its trace: {SEED_VARIABLE}={seed} {TRACE_VARIABLE}=trace.json {command}");
}

/// Saves what the engine has recorded, and gives a line about that.
pub(super) fn save_trace(engine: &Engine, path: &Path) -> String {
    engine.block_on(engine.tracer().flush());
    match engine.tracer().take().save(path) {
        Ok(()) => format!("its trace is in {}", path.display()),
        Err(error) => format!("its trace was not saved: {error}"),
    }
}

/// Says where and why a second play of a seed has left the first.
pub(super) fn divergence(first: &Played, again: &Played) -> String {
    let (mut lines, mut others) = (first.history.lines(), again.history.lines());
    let pairs = std::iter::from_fn(|| Some((lines.next(), others.next())).filter(|pair| *pair != (None, None)));
    let place = match pairs.enumerate().find(|(_, (one, other))| one != other) {
        Some((index, (one, other))) => {
            let [one, other] = [one, other].map(|line| line.unwrap_or("nothing"));
            format!("line {} of its history was \"{one}\" and then \"{other}\"", index + 1)
        }
        None => "the engine did the same work".into(),
    };
    let ending = match &again.outcome {
        Ok(()) => "passed",
        outcome if *outcome == first.outcome => "failed alike",
        Err(_) => "failed in another way",
    };
    let select = match cfg!(tokio_unstable) {
        true => "",
        false => {
            "A `tokio::select!` without `biased;` picks its branch by chance, unless RUSTFLAGS has `--cfg tokio_unstable`. "
        }
    };
    format!(
        "this seed does not replay: run again, it {ending}, and {place}. {select}The seed never fixes the order of a \
         `HashMap`, real time, other threads, I/O, or state that is kept from one seed to the next."
    )
}
