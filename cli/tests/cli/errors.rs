use std::fs;

use ringmail::Tensor;

use crate::folder::{Folder, assert_mentions};
use crate::{ADD, FAILING, INIT};

/// Runs a command that must fail with `status`, mention `parts`, and leave the files as they were.
#[track_caller]
fn fails(folder: &Folder, status: i32, line: &str, parts: &[&str]) {
    folder.write("out.npz", "earlier results");
    let count_files = || fs::read_dir(folder.path("")).unwrap().count();
    let before = count_files();
    let printed = folder.expect(status, &format!("run --json --output out.npz {line}"));
    assert_mentions(&printed.stderr, parts);
    assert_eq!(fs::read_to_string(folder.path("out.npz")).unwrap(), "earlier results");
    assert_eq!(count_files(), before);
}

#[test]
fn a_bad_net_is_refused_with_its_place_and_what_was_expected() {
    let fill = |ops: &str| format!("{INIT}\n{ops}");
    for (net, parts) in [
        (fill("op { type: 'Rleu' input: 'w' output: 'y' }"), &["op 1", "Rleu", "`Relu`"][..]),
        (fill("op { type: 'Relu' input: 'absent' output: 'y' }"), &["op 1", "`absent`"]),
        (fill("op { type: 'Softmax' input: 'w' output: 'w' }"), &["op 1", "`w`", "in place"]),
        (fill("op { type: 'Relu' input: ['w', 'w'] output: 'y' }"), &["op 1", "expected 1"]),
        (fill("type: 'dagg'"), &["unknown net type `dagg`", "expected simple"]),
        (fill("op { type: 'Relu' input: 'w' output: 'y' device_option { device_type: 1 } }"), &["op 1", "gpu:0"]),
        (fill("op { type: 'Relu'"), &["net.txt", "line 2, column 18", "cut off"]),
        ("\x12\x20\x22\x04Re".into(), &["net.txt", "byte 0", "cut off", "op 0"]),
        (String::new(), &["net.txt", "empty"]),
    ] {
        fails(&Folder::with(&[("net.txt", &net)]), 2, "net.txt", parts);
    }
}

#[test]
fn bad_flags_and_files_are_refused() {
    let folder = Folder::with(&[("net", ADD), ("init", INIT), ("typo.toml", "wrokers = 2"), ("failing", FAILING)]);
    folder.write_array("x.npy", vec![1f32, 2.0]);
    for (line, parts) in [
        ("missing.pb", &["missing.pb"][..]),
        ("net --init init", &["`x`"]),
        ("net --input x=x.npy", &["`w`", "init"]),
        ("net --init init --input x.npy", &["--input NAME=x.npy"]),
        ("net --init init --input x=missing.npy", &["missing.npy"]),
        ("net --init init --input x=x.npy --input x=x.npy", &["`x` is given a second time"]),
        ("net --init init --input x=x.npy --fetch summ", &["`summ`", "`sum`"]),
        ("init --init failing", &["doomed"]),
        ("init --config typo.toml", &["typo.toml", "wrokers"]),
        ("init --type fast", &["unknown net type `fast`"]),
        ("init --place tpu", &["expected `cpu` or `gpu:N`"]),
        ("init --workers 0", &["above 0"]),
        ("init --runs 0", &["above 0"]),
        ("failing --output no/folder.npz", &["cannot write no/folder.npz"]),
        ("failing --output .", &["cannot write ."]),
    ] {
        fails(&folder, 2, line, parts);
    }
    for line in ["", "walk", "plan init --json --svg", "bench init --runs 1 --seconds 1", "bench init --seconds nan"] {
        assert_ne!(folder.expect(2, line).stderr, "");
    }
}

#[test]
fn a_wrong_shape_or_type_fails_the_run() {
    let folder = Folder::with(&[("net", ADD), ("init", INIT)]);
    for (tensor, parts) in [
        (Tensor::from(vec![1f32; 3]), ["op 0 (Add", "[3]", "[2]"]),
        (Tensor::from(vec![1f64; 2]), ["op 0 (Add", "float64", "float32"]),
    ] {
        folder.write_array("x.npy", tensor);
        fails(&folder, 1, "net --init init --input x=x.npy", &parts);
    }
}

#[test]
fn a_failing_op_has_its_definition_logged_and_its_descendants_never_start() {
    let descendant = "op { type: 'Sleep' input: 'a' output: 'b' arg { name: 'ms' i: 3000000 } }";
    let folder = Folder::with(&[("net", &format!("{FAILING} {descendant}"))]);
    fails(&folder, 1, "net", &["error: op 0 (Spin, `doomed`)", r#"type: "Spin""#, "arg fail: 1"]);
    fails(&folder, 1, "net --runs 2", &["run 1 of 2"]);
}

#[test]
fn a_deadline_ends_a_run_at_once() {
    let folder = Folder::with(&[("net", "op { type: 'Sleep' output: 'a' arg { name: 'ms' i: 3000000 } }")]);
    fails(&folder, 1, "net --deadline-ms 20", &["deadline"]);
    fails(&folder, 1, "net --deadline-ms 20 --virtual-time", &["deadline"]);
    folder.expect(0, &format!("run net --deadline-ms {} --virtual-time", u64::MAX));
}

#[test]
fn control_characters_in_names_are_spelled_out() {
    let folder = Folder::with(&[("net", &FAILING.replace("doomed", r"\033[2J\r\302\233"))]);
    fails(&folder, 1, "net", &[r"\u{1b}[2J\r\u{9b}"]);
}

#[test]
fn the_usual_mix_ups_are_named() {
    let folder = Folder::with(&[
        ("net", &ADD.replace("'x'", "'data'")),
        ("init", INIT),
        ("empty", ""),
        ("pointer", "version https://git-lfs.github.com/spec/v1\n"),
        ("page", "<!DOCTYPE html>"),
        ("typo.toml", "[limits]\ntensor_md = 1"),
    ]);
    folder.write("pickled.npy", b"\x93NUMPY\x01\x00\x37\x00{'descr': '|O', 'fortran_order': False, 'shape': (2,)}\n");
    folder.write_array("x.npy", vec![1f32, 2.0]);
    folder.write_array("doubles.npy", vec![1f64, 2.0]);
    for (status, line, cause) in [
        (2, "empty", "empty: the file is empty"),
        (2, "net --init pointer", "pointer: the file is a Git LFS pointer"),
        (2, "page", "page: the file is a web page"),
        (2, "init --init net --input data=x.npy", "the init net (net) and the net (init) seem swapped"),
        (2, "net --input data=x.npy", "no init net is loaded"),
        (1, "net --init init --input data=doubles.npy", "the input `data` is float64, NumPy's default"),
        (2, "net --init init --input data=pickled.npy", "the array holds pickled Python objects"),
        (2, "init --config typo.toml", "line 2: unknown field `tensor_md`; did you mean `tensor_mb`?"),
        (2, "net --init init --input dta=x.npy", "the input `dta` is given but not read"),
    ] {
        fails(&folder, status, line, &[cause]);
    }
}

#[test]
fn the_settings_limit_every_file() {
    let folder = Folder::with(&[("net", ADD), ("init", INIT), ("small.toml", "limits.file_mb = 1")]);
    folder.write("large", " ".repeat(2 << 20));
    for line in ["large", "net --init large", "net --input large", "net --input x=large", "init --costs large"] {
        fails(&folder, 2, &format!("{line} --config small.toml"), &["large", "`limits.file_mb`"]);
    }
    assert_mentions(&folder.expect(2, "report large --config small.toml").stderr, &["`limits.file_mb`"]);
}

#[cfg(target_os = "linux")]
#[test]
fn what_is_within_the_limits_but_beyond_the_memory_is_an_error() {
    let fill = |args: &str| format!("op {{ type: 'ConstantFill' output: 'y' arg {{ name: 'shape' ints: {args} }} }}");
    let strings = format!("6000000 }} arg {{ name: 'dtype' i: 4 }} arg {{ name: 'value' s: '{}'", "x".repeat(1000));
    for net in [fill("1500000000"), fill(&strings)] {
        let folder = Folder::with(&[("net", &net)]);
        let mut capped = std::process::Command::new("sh");
        capped.args(["-c", "ulimit -v 4000000 && exec \"$0\" run net --workers 2", env!("CARGO_BIN_EXE_ringmail")]);
        let output = capped.current_dir(folder.path("")).output().unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)), "{output:?}");
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["op 0 (ConstantFill", "out of memory"]);
    }
}
