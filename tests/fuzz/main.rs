//! Fuzzes the readers of files, the wire format and the ops, by seeded mutation. `docs/files.md` has the commands.
//!
//! A case follows from its target and its number alone. Cases run in a child process with a cap on its memory, so that
//! an abort or a hang is a finding like any panic, and the run goes on.

mod dice;
mod heap;
mod nets;
mod ops;
mod protobuf;
mod stored;
mod supervisor;
mod text;
mod wire;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use dice::Dice;
use ringmail::{Engine, EngineBuilder, Limits};

/// Runs one case, and says how far its input got.
type Target = Box<dyn FnMut(&mut Case) -> &'static str>;

/// Makes a target, with further samples from these folders.
type SetUp = fn(&[PathBuf]) -> Target;

const TARGETS: [(&str, SetUp); 5] = [
    ("caffe2", nets::caffe2),
    ("onnx", nets::onnx),
    ("stored", stored::target),
    ("wire", wire::target),
    ("ops", ops::target),
];

/// The stage of an input that did not get past the first checks.
const REFUSED: &str = "refused";

const USAGE: &str = "cargo test --test fuzz -- [TARGET] [--minutes M] [--from N] [--case N] [--corpus FOLDER]...";

struct Case {
    dice: Dice,
    number: u64,
    is_replay: bool,
}

impl Case {
    /// Says what is about to be tried. Aborts and hangs with one label count as one finding.
    fn begin(&self, label: &str, input: impl Display) {
        println!("case {} {label}", self.number);
        if self.is_replay {
            println!("{input}");
        }
    }

    /// Shows an error in a replay.
    fn note<T>(&self, result: Result<T, impl Display>) -> Option<T> {
        if let (Err(error), true) = (&result, self.is_replay) {
            println!("{error}");
        }
        result.ok()
    }
}

/// Small enough for every case to be quick.
fn limits() -> Limits {
    Limits::new().file_mb(4).tensor_mb(1).message_mb(1).ops(5000)
}

fn engine() -> EngineBuilder {
    Engine::builder().limits(limits()).workers(3).simulate_gpus(2).virtual_time(true).seed(1)
}

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[derive(Default)]
struct Options {
    /// Part of a target's name.
    filter: String,
    /// Of CPU time, for each target. Without it each runs a few cases.
    minutes: Option<f64>,
    from: u64,
    case: Option<u64>,
    corpus: Vec<PathBuf>,
    /// In a child: the end of its cases.
    until: Option<u64>,
}

impl Options {
    fn parse(mut words: impl Iterator<Item = String>) -> Option<Options> {
        let mut options = Options::default();
        while let Some(word) = words.next() {
            match word.as_str() {
                "--minutes" => options.minutes = Some(words.next()?.parse().ok()?),
                "--from" => options.from = words.next()?.parse().ok()?,
                "--case" => options.case = Some(words.next()?.parse().ok()?),
                "--until" => options.until = Some(words.next()?.parse().ok()?),
                "--corpus" => options.corpus.push(words.next()?.into()),
                // Cargo passes on what is meant for the usual test harness.
                "--skip" | "--test-threads" | "--color" | "--format" => drop(words.next()),
                "--list" | "--ignored" => options.filter = "no target".into(),
                _ if word.starts_with('-') => {}
                _ => options.filter = word,
            }
        }
        Some(options)
    }
}

fn run_cases(mut target: Target, numbers: std::ops::Range<u64>, is_replay: bool) {
    if !is_replay {
        // The engine contains an op's panic, so only a hook hears of it.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            println!("panic {place} {:.200}", panic.payload_as_str().unwrap_or_default().replace('\n', " "));
        }));
    }
    for number in numbers {
        println!("stage {}", target(&mut Case { dice: Dice::new(number), number, is_replay }));
    }
}

fn main() -> ExitCode {
    let Some(options) = Options::parse(std::env::args().skip(1)) else {
        eprintln!("usage: {USAGE}");
        return ExitCode::FAILURE;
    };
    let mut is_clean = true;
    for (name, set_up) in TARGETS.into_iter().filter(|(name, _)| name.contains(&options.filter)) {
        match (options.case, options.until) {
            (Some(case), _) => run_cases(set_up(&options.corpus), case..case + 1, true),
            (_, Some(until)) => run_cases(set_up(&options.corpus), options.from..until, false),
            _ => is_clean &= supervisor::supervise(name, &options),
        }
    }
    if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
