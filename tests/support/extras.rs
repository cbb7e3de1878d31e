//! Tests that need a program which may not be installed.

use std::io::Write;
use std::process::Command;

/// The first of these programs that is installed. With none, the test says that it is skipped, or fails if it may not be.
pub fn tool(names: &[&str]) -> Option<Command> {
    let found = names.iter().find(|name| Command::new(name).arg("--version").output().is_ok());
    if found.is_none() {
        let note = format!("{} needs {}", std::thread::current().name().unwrap_or("a test"), names[0]);
        assert!(std::env::var_os("RINGMAIL_REQUIRE_EXTRAS").is_none(), "{note}");
        // Written past the harness, which would hide it.
        std::io::stderr().write_all(format!("skipped: {note}\n").as_bytes()).unwrap();
    }
    found.map(Command::new)
}
