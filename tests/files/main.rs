//! Files as people save them, the usual mix-ups, and the limits.

mod arrays;
mod checkpoints;
mod limits;
mod mix_ups;
mod settings;
mod versions;

use std::fmt::Debug;
use std::path::PathBuf;

use ringmail::{Engine, Result};

fn engine() -> Engine {
    Engine::builder().workers(1).build().unwrap()
}

/// Calls `read` with the path of a file that holds `content`.
fn with_file<T>(content: impl AsRef<[u8]>, read: impl FnOnce(PathBuf) -> T) -> T {
    let folder = tempfile::Builder::new().prefix("mes données ").tempdir().unwrap();
    let path = folder.path().join("given");
    std::fs::write(&path, content).unwrap();
    read(path)
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "expected {expected:?} in: {message}");
}
