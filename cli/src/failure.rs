//! How a command ends when it does not succeed.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::terminal::printable;

pub type Outcome<T = ()> = Result<T, Failure>;

pub enum Failure {
    /// Nothing has run: exit status 2.
    Refused(String),
    /// A run failed, or its results could not be written: exit status 1.
    Failed(String),
    /// Whoever read standard output has seen enough, as `head` does. That is no error.
    OutputClosed,
}

pub fn refused(message: impl Display) -> Failure {
    Failure::Refused(message.to_string())
}

pub fn failed(message: impl Display) -> Failure {
    Failure::Failed(message.to_string())
}

impl From<io::Error> for Failure {
    /// For errors in writing standard output.
    fn from(error: io::Error) -> Failure {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Failure::OutputClosed,
            _ => failed(format!("cannot write the results: {error}")),
        }
    }
}

impl Failure {
    /// Prints the message, and gives the exit status.
    pub fn report(self) -> ExitCode {
        let (status, message) = match self {
            Failure::OutputClosed => return ExitCode::SUCCESS,
            Failure::Failed(message) => (1, message),
            Failure::Refused(message) => (2, message),
        };
        // Later lines are indented, so that a name with a line break cannot pass for a message of its own.
        let lines: Vec<_> = message.lines().map(printable).collect();
        // With standard error closed, the status is all that can be told.
        let _ = writeln!(io::stderr(), "error: {}", lines.join("\n  "));
        ExitCode::from(status)
    }
}
