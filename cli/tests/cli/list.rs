use crate::extras::tool;
use crate::folder::{Folder, assert_mentions};

#[test]
fn ops_lists_types_with_their_arguments() {
    let folder = Folder::with(&[]);
    assert_mentions(&folder.expect(0, "ops").stdout, &["\nConv ", "\nSleep ", "\nIf "]);
    assert_mentions(&folder.expect(0, "ops Sleep").stdout, &["Sleep", "ms"]);
    assert_mentions(&folder.expect(2, "ops Slep").stderr, &["`Slep`"]);
    let listed = folder.json("ops Sleep");
    assert_eq!((&listed["ops"][0]["name"], &listed["ops"][0]["gpu"]), (&"Sleep".into(), &true.into()));
}

#[test]
fn devices_lists_what_there_is_and_why_not_cuda() {
    let folder = Folder::with(&[]);
    assert_mentions(&folder.expect(0, "devices").stdout, &["cpu", "CUDA"]);
    let listed = folder.json("devices --simulate-gpus 2");
    let names: Vec<_> = listed["devices"].as_array().unwrap().iter().map(|device| &device["device"]).collect();
    assert_eq!(names, ["cpu", "gpu:0", "gpu:1"]);
    assert_eq!(listed["cuda"]["available"], false);
}

#[test]
#[cfg(target_os = "linux")]
fn the_pool_takes_the_size_that_a_cpu_mask_allows() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split("Cpus_allowed_list:").nth(1).unwrap().trim_start();
    let first_cpu = allowed.split(|c: char| !c.is_ascii_digit()).next().unwrap();
    let Some(mut masked) = tool(&["taskset"]) else { return };
    let output = masked.args(["-c", first_cpu, env!("CARGO_BIN_EXE_ringmail"), "devices"]).output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["1 worker\n"]);
}

#[test]
fn the_command_tells_its_version_and_completes_its_flags() {
    let folder = Folder::with(&[]);
    assert_eq!(folder.expect(0, "--version").stdout, concat!("ringmail ", env!("CARGO_PKG_VERSION"), "\n"));
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = folder.command(&format!("completions {shell}")).output().unwrap().stdout;
        assert_mentions(&String::from_utf8_lossy(&script), &["worker", "simulate-gpus"]);
    }
    assert_mentions(&folder.expect(2, "completions csh").stderr, &["bash"]);
}
