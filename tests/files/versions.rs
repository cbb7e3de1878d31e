//! Nothing in a stored file of the first version is lost on the way in. Each format's own tests check what it means.

use ringmail::trace::Trace;
use ringmail::{CostProfile, Result};
use serde_json::Value;

use crate::with_file;

/// A file of `tests/data`, and what `copy` makes of it.
fn stored_and_copied(name: &str, copy: impl FnOnce(&str, &std::path::Path) -> Result<()>) -> [Value; 2] {
    let stored = format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"));
    let copied = with_file("", |path| copy(&stored, &path).map(|()| std::fs::read(path).unwrap()).unwrap());
    [std::fs::read(stored).unwrap(), copied].map(|json| serde_json::from_slice(&json).unwrap())
}

#[test]
fn a_cost_profile_is_read_whole() {
    let [stored, copied] = stored_and_copied("costs/v1.json", |from, to| CostProfile::open(from)?.save(to));
    assert_eq!(copied, stored);
}

#[test]
fn a_trace_is_read_whole() {
    let [stored, copied] = stored_and_copied("traces/v1.json", |from, to| Trace::open(from)?.save(to));
    let events = |trace: &Value| trace["traceEvents"].as_array().unwrap().len();
    assert_eq!((events(&copied), &copied["otherData"]["runs"]), (events(&stored), &stored["otherData"]["runs"]));
}
