//! `--trace`, nets that trace themselves, `report`, logs and probes.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::FAILING;
use crate::extras::tool;
use crate::folder::{Folder, ROOT, assert_mentions};

fn trace_net(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/nets/basics/{name}.pbtxt")).unwrap()
}

#[test]
fn the_trace_nets_write_valid_traces_with_or_without_their_mode() {
    let cases: [(_, _, &[_]); 4] = [
        ("trace-every-run", true, &[("1", 1), ("2", 1), ("final_batch", 1)]),
        ("trace-every-run", false, &[("1", 1), ("2", 1), ("final_batch", 1)]),
        ("trace-time-slice", true, &[("final_batch", 3)]),
        ("trace-time-slice", false, &[("final_batch", 1)]),
    ];
    for (name, has_mode, files) in cases {
        let net = trace_net(name);
        let lines: Vec<_> = net.lines().filter(|line| has_mode || !line.contains("tracing_mode")).collect();
        let folder = Folder::with(&[("net", &lines.join("\n"))]);
        assert_eq!(folder.expect(0, "run net --runs 3").stderr, "");
        assert_eq!(fs::read_dir(folder.path(".")).unwrap().count(), 1 + files.len());
        for (dump, runs) in files {
            let report = folder.json(&format!("report {name}_id_1_iter_{dump}.json"));
            assert_eq!((&report["critical_path"], &report["trace"]["runs"]), (&json!([0]), &json!(runs)));
        }
    }
}

#[test]
fn report_gives_the_path_and_what_renaming_would_save() {
    let folder = Folder::with(&[]);
    folder.expect(0, "run nets/basics/read-after-read.pbtxt --virtual-time --trace t.json");
    let report = folder.json("report t.json");
    assert_eq!((&report["makespan_us"], &report["critical_path"]), (&json!(250_000.0), &json!([0, 2])));
    assert_eq!((&report["devices"][0]["device"], &report["devices"][0]["busy_us"]), (&json!("cpu"), &json!(350_000.0)));

    folder.expect(0, "run nets/basics/write-after-read.pbtxt --virtual-time --runs 3 --trace t.json");
    let text = folder.expect(0, "report t.json --run 1").stdout;
    assert_mentions(&text, &["Run 1 of `write-after-read` took 350 ms", "would save 150 ms", "the reused name `a`"]);
    assert_mentions(
        &folder.expect(2, "report t.json --run 7").stderr,
        &["t.json: the trace has no run 7; the nearest is 2"],
    );
    assert_mentions(&folder.expect(2, "report nets/basics/independent.pbtxt").stderr, &["not a valid trace"]);
    assert_mentions(&folder.expect(1, "report t.json --html nowhere/page.html").stderr, &["nowhere/page.html"]);
}

#[test]
fn bench_traces_the_runs_it_times() {
    let folder = Folder::with(&[]);
    folder.expect(0, "bench nets/basics/independent.pbtxt --virtual-time --runs 20 --trace t.json");
    assert_eq!(folder.json("report t.json")["trace"]["runs"], 20);
}

#[test]
fn a_failed_run_leaves_its_trace_and_names_stay_harmless() {
    let folder = Folder::with(&[("net", &FAILING.replace("doomed", "\\033[2Jdoomed"))]);
    folder.expect(1, "run net --trace t.json");
    assert_mentions(&folder.expect(0, "report t.json").stdout, &["It failed: op 0 (Spin, `\\u{1b}[2Jdoomed`)"]);
}

#[test]
fn a_trace_that_cannot_be_written_gives_one_warning_and_fails_no_run() {
    let net = trace_net("trace-every-run").replace("s: \".\"", "s: \"missing\"");
    let folder = Folder::with(&[("net", &net), ("plain", "op { type: 'Spin' output: 'a' }")]);
    let mut lines = vec!["run net --runs 5", "run plain --trace missing/t.json"];
    lines.extend(cfg!(target_os = "linux").then_some("run plain --trace /dev/full"));
    for line in lines {
        let stderr = folder.expect(0, line).stderr;
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        assert_mentions(&stderr, &["WARN", "cannot write the trace"]);
    }
}

/// A limit on the size of files stands in for a full disk: the file is made, and writing to it fails.
#[test]
#[cfg(unix)]
fn a_full_disk_gives_one_warning_and_leaves_no_half_file() {
    let folder = Folder::with(&[("net", &trace_net("trace-every-run"))]);
    let mut command = Command::new("sh");
    command.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$0\" run net --runs 5", env!("CARGO_BIN_EXE_ringmail")]);
    let output = command.current_dir(folder.path(".")).env_remove("RUST_LOG").output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), stderr.lines().count()), (Some(0), 1), "{stderr}");
    assert_eq!(fs::read_dir(folder.path(".")).unwrap().count(), 1);
}

#[test]
fn rust_log_shows_each_run_with_the_id_that_its_trace_has() {
    let folder = Folder::with(&[("net", "op { type: 'Spin' output: 'a' }")]);
    let output = folder.command("run net --trace t.json").env("RUST_LOG", "debug").output().unwrap();
    let report = folder.json("report t.json");
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["the run starts", report["id"].as_str().unwrap()]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_probes_are_in_the_binary() {
    let Some(mut readelf) = tool(&["readelf"]) else { return };
    let notes = readelf.args(["-n", env!("CARGO_BIN_EXE_ringmail")]).output().unwrap().stdout;
    assert_mentions(
        &String::from_utf8_lossy(&notes),
        &["Provider: ringmail", "Name: operator_start", "Name: operator_done"],
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_tool_that_attaches_to_the_probes_gets_the_net_and_the_op() {
    let Some(mut gdb) = tool(&["gdb"]) else { return };
    let folder = Folder::with(&[("net", "name: 'probed' op { type: 'Spin' name: 'first' output: 'a' }")]);
    let print = r#"printf "hit %s %s %s %d\n", $_probe_arg0, $_probe_arg1, $_probe_arg2, $_probe_arg3"#;
    let script = [
        "break -probe-stap ringmail:operator_start",
        "break -probe-stap ringmail:operator_done",
        "run",
        print,
        "continue",
        print,
    ];
    gdb.args(["-nx", "-batch", "-readnever", "-iex", "set debuginfod enabled off"]);
    gdb.args(script.iter().flat_map(|line| ["-ex", line])).args([
        "--args",
        env!("CARGO_BIN_EXE_ringmail"),
        "run",
        "net",
    ]);
    let output = gdb.current_dir(folder.path(".")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("hit probed first Spin 0").count(), 2, "{output:?}");
}

#[test]
fn a_pipeline_is_reported_by_net_and_a_run_is_picked_by_net_and_number() {
    let folder = Folder::with(&[("t.json", include_str!("../../../tests/data/traces/v2.json"))]);
    let text = folder.expect(0, "report t.json --run 0").stdout;
    assert_mentions(&text, &["Run 0 of `page`", "4 runs of 4 nets", "by net and device", "gpu:1", "batch 5 ms"]);
    assert_eq!(folder.json("report t.json --net read --run 0")["gaps"]["batch_us"], 5000.0);
    assert_mentions(&folder.expect(2, "report t.json --net pages").stderr, &["no net `pages`; the nearest is `page`"]);
}
