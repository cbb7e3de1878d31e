//! Trace files as a stored format.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::trace::Trace;
use ringmail::{ErrorKind, Result};

use crate::support::*;

/// Never write this file again: it shows that traces of version 1 stay readable.
const VERSION_1: &str = include_str!("../data/traces/v1.json");

fn open(content: impl AsRef<[u8]>) -> Result<Trace> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), content).unwrap();
    Trace::open(file.path())
}

#[test]
fn a_file_of_version_1_gives_its_report() {
    let report = open(VERSION_1).unwrap().report().unwrap();
    assert_eq!((&*report.net, report.trace.runs, &report.critical_path), ("stored", 2, &vec![0, 1, 2]));
    assert_eq!([report.makespan, report.renaming_saves].map(|time| time.as_micros()), [60_019, 29_994]);
    assert_eq!(report.devices.iter().map(|load| load.busy).collect::<Vec<_>>(), [ms(40), ms(20)]);
    assert_eq!((&*report.shards[0].name, &*report.reused_names[0].blob), ("7", "a"));
}

#[test]
fn a_file_that_an_editor_has_saved_reads_the_same() {
    let pretty = format!("{:#}", serde_json::from_str::<serde_json::Value>(VERSION_1).unwrap());
    let saved = format!("\u{feff}{}", pretty.replace('\n', "\r\n"));
    let wide: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [saved.into_bytes(), wide].iter().for_each(|bytes| assert!(open(bytes).unwrap() == open(VERSION_1).unwrap()));
}

#[test]
fn what_is_not_a_whole_trace_is_refused_with_the_reason() {
    let changed = |from, to| VERSION_1.replacen(from, to, 1);
    let cases = [
        (String::new(), "the file is empty; expected a trace"),
        (VERSION_1[..900].into(), "not a valid trace: EOF"),
        ("[{\"ph\": \"B\"}]".into(), "not a trace that ringmail wrote"),
        ("{\"traceEvents\": []}".into(), "not a trace that ringmail wrote"),
        (changed("\"version\":1", "\"version\":3"), "the trace has version 3, but this ringmail reads only 1 to 2"),
        (changed("\"version\":1", "\"version\":1.0"), "its `version` is 1.0, expected a whole number"),
        (changed("\"record\":0", "\"record\":9"), "`record` is 9, but the trace has 2 runs"),
        (changed("\"record\":0", "\"record\":1"), "run 1 of the trace: step 0 has two events"),
        (changed("\"step\":0,\"run\"", "\"step\":99,\"run\""), "`step` is 99"),
        (changed("\"dur\":", "\"dur\":-"), "`dur` is missing or out of range"),
        (changed("[{\"step\":0,", "[{\"step\":3,"), "net 0 of the trace: step 1 waits for a step that is not earlier"),
        (changed("\"asked_ns\":0", "\"asked_ns\":5"), "run 0 of the trace: its times are out of order"),
    ];
    for (content, why) in cases {
        let error = open(content).unwrap_err();
        assert!(error.kind() == ErrorKind::File && error.to_string().contains(why), "{error:?}, expected {why}");
    }
}

#[test]
fn no_wrong_number_makes_a_report_panic() {
    let (mut random, mut accepted) = (Pcg64Mcg::seed_from_u64(1), 0);
    let scratch = tempfile::NamedTempFile::new().unwrap();
    for _ in 0..400 {
        let mut content = VERSION_1.to_string();
        for _ in 0..3 {
            let starts = content.match_indices(':').map(|(at, _)| at + 1);
            let starts: Vec<_> = starts.filter(|&at| content.as_bytes()[at].is_ascii_digit()).collect();
            let start = starts[random.random_range(0..starts.len())];
            let end = start + content[start..].find(|c: char| !c.is_ascii_digit()).unwrap();
            let numbers = ["0", "1", "3", "70000", "4294967295", "4000000000000000", "18446744073709551615"];
            content.replace_range(start..end, numbers[random.random_range(0..numbers.len())]);
        }
        let Ok(trace) = open(content) else { continue };
        for run in trace.runs() {
            let report = trace.report_on(&run);
            assert_eq!(report.working + report.gaps.total(), report.makespan);
            assert!(run.events().iter().all(|event| event.start() <= event.end()));
        }
        trace.save_html(&trace.slowest().unwrap(), scratch.path()).and_then(|()| trace.save(scratch.path())).unwrap();
        accepted += 1;
    }
    assert!(accepted > 50);
}
