//! Real worker processes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

pub const RINGMAIL: &str = env!("CARGO_BIN_EXE_ringmail");

/// It is killed when this is dropped.
pub struct Process {
    child: Child,
    pub endpoint: String,
}

impl Process {
    /// Starts `ringmail worker` behind the words of `wrapper`, and waits until it is ready.
    pub fn start(wrapper: &[&str], name: &str, endpoint: &str, flags: &[&str]) -> Process {
        let words =
            [wrapper, &[RINGMAIL, "worker", "--workers", "2", "--name", name, "--listen", endpoint], flags].concat();
        let mut process = Process {
            child: Command::new(words[0]).args(&words[1..]).stdout(Stdio::piped()).spawn().unwrap(),
            endpoint: String::new(),
        };
        let mut line = String::new();
        BufReader::new(process.child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        process.endpoint =
            line.trim().strip_prefix(&format!("ready {name} ")).expect("the worker did not start").into();
        process
    }

    pub fn signal(&self, signal: &str) {
        run(&["sh", "-c", &format!("kill -{signal} {}", self.child.id())]);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may be dead already.
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[track_caller]
pub fn run(words: &[&str]) {
    let output = Command::new(words[0]).args(&words[1..]).output().unwrap();
    assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
}
