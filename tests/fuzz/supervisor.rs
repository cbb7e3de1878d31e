//! Runs a target's cases in child processes, and gathers what they find.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::{Options, REFUSED};

const SHORT_RUN_CASES: u64 = 300;
const MEMORY_KB: u64 = 1_200_000;
/// A case hangs if it takes this much CPU time, or takes none and says nothing for this many ticks.
const HANG_SECONDS: f64 = 10.0;
const HANG_TICKS: u32 = 150;
const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Tally {
    /// The latest case, and its label.
    case: Option<(u64, String)>,
    cpu_seconds: f64,
    stages: BTreeMap<String, u64>,
    /// How often each kind has come.
    findings: BTreeMap<String, u64>,
}

/// A child's CPU time where Linux tells it, and else the time since it started.
fn seconds_used(child: &Child, start: Instant) -> f64 {
    let ticks = std::fs::read_to_string(format!("/proc/{}/stat", child.id())).ok().and_then(|stat| {
        stat.rsplit(')').next()?.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<f64>().ok()).sum()
    });
    ticks.map_or_else(|| start.elapsed().as_secs_f64(), |ticks: f64| ticks / 100.0)
}

impl Tally {
    fn label(&self) -> &str {
        self.case.as_ref().map_or("setting up", |(_, label)| label)
    }

    fn find(&mut self, target: &str, kind: String, details: &str) {
        let count = self.findings.entry(kind.clone()).or_default();
        *count += 1;
        if *count == 1 {
            let (number, label) = self.case.clone().unwrap_or_default();
            println!("FOUND by `{target} --case {number}` ({label}): {kind}: {details}");
        }
    }

    /// Runs cases until they or the time are used up, which gives `true`, or until one ends the child.
    fn run_child(&mut self, target: &str, options: &Options, from: u64, until: u64) -> bool {
        let mut errors = tempfile::tempfile().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit -c 0; ulimit -v {MEMORY_KB}; exec \"$0\" \"$@\"")]);
        command.arg(std::env::current_exe().unwrap());
        command.args([target, "--from", &from.to_string(), "--until", &until.to_string()]);
        options.corpus.iter().for_each(|folder| _ = command.arg("--corpus").arg(folder));
        let mut child = command.stdout(Stdio::piped()).stderr(errors.try_clone().unwrap()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));

        let (start, mut looked, before) = (Instant::now(), Instant::now(), self.cpu_seconds);
        let (mut case_start, mut silent_ticks, mut has_panicked) = (None, 0, false);
        let ending = loop {
            match lines.recv_timeout(TICK).as_ref().map(|line| line.split_once(' ').unwrap_or_default()) {
                Ok(("case", rest)) => {
                    self.case = rest.split_once(' ').map(|(number, label)| (number.parse().unwrap(), label.into()));
                    (case_start, silent_ticks, has_panicked) = (Some(self.cpu_seconds), 0, false);
                }
                Ok(("stage", stage)) => *self.stages.entry(stage.into()).or_default() += 1,
                Ok(("panic", rest)) => {
                    let (place, message) = rest.split_once(' ').unwrap_or((rest, ""));
                    // A place in the standard library says little by itself.
                    let within = if place.starts_with('/') { format!(" in {}", self.label()) } else { String::new() };
                    self.find(target, format!("panic at {place}{within}"), message);
                    has_panicked = true;
                }
                Ok(("allocated", size)) => self.find(target, format!("large allocation in {}", self.label()), size),
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => silent_ticks += 1,
                Err(RecvTimeoutError::Disconnected) => break "abort",
            }
            if looked.elapsed() >= TICK {
                let used = before + seconds_used(&child, start);
                silent_ticks = if used > self.cpu_seconds { 0 } else { silent_ticks };
                (self.cpu_seconds, looked) = (used, Instant::now());
            }
            if case_start.is_some_and(|start| self.cpu_seconds > start + HANG_SECONDS) || silent_ticks > HANG_TICKS {
                break "hang";
            }
            if options.minutes.is_some_and(|minutes| self.cpu_seconds >= 60.0 * minutes) {
                break "time";
            }
        };
        self.cpu_seconds = before + seconds_used(&child, start);
        if ending != "abort" {
            child.kill().unwrap();
        }
        if child.wait().unwrap().success() || ending == "time" {
            return true;
        }
        if !has_panicked {
            let mut said = String::new();
            errors.rewind().and_then(|()| errors.read_to_string(&mut said)).unwrap();
            self.find(target, format!("{ending} in {}", self.label()), said.trim().lines().next().unwrap_or_default());
        }
        // A child that cannot begin a case would fail in the same way again.
        case_start.is_none()
    }
}

/// Prints what a target finds, and tells whether that is nothing.
pub fn supervise(target: &str, options: &Options) -> bool {
    let until = if options.minutes.is_some() { u64::MAX } else { options.from + SHORT_RUN_CASES };
    let (mut tally, mut from) = (Tally::default(), options.from);
    while from < until && !tally.run_child(target, options, from, until) {
        from = tally.case.as_ref().map_or(until, |(number, _)| number + 1);
    }
    let tried: u64 = tally.stages.values().sum();
    let share = |(stage, &count): (&String, &u64)| format!("{:.0}% {stage}", 100.0 * count as f64 / tried as f64);
    let shares: Vec<_> = tally.stages.iter().map(share).collect();
    println!("{target}: {tried} inputs in {:.1} minutes of CPU time: {}", tally.cpu_seconds / 60.0, shares.join(", "));
    tally.findings.iter().for_each(|(kind, count)| println!("  {count} times: {kind}"));
    let is_shallow = tally.stages.get(REFUSED).copied().unwrap_or(0) * 5 >= tried * 4;
    if is_shallow {
        println!("  too few inputs got past the first checks");
    }
    tally.findings.is_empty() && !is_shallow
}
