//! Keeps the manual in step with the code. Its Rust examples are doctests, and `cli/tests` runs its commands.

use std::fs;
use std::path::{Path, PathBuf};

use ringmail::{Engine, OpTypeInfo};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

/// The pages under `docs`, as paths from the root.
fn pages() -> Vec<PathBuf> {
    let names = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| Path::new("docs").join(name)).filter(|path| path.extension() == Some("md".as_ref())).collect()
}

fn op_lists() -> String {
    let mut onnx: Vec<_> = ringmail_graph::import::onnx_op_types().collect();
    onnx.sort_unstable();
    let onnx: Vec<_> = onnx.iter().map(|(name, since)| format!("`{name}` {since}")).collect();
    let onnx: Vec<_> = onnx.chunks(6).map(|line| line.join(", ")).collect();
    let row = |op: &OpTypeInfo| {
        let gpu = if op.runs_on_gpu() { "yes" } else { "" };
        format!("| `{}` | {gpu} | {} |\n", op.name(), op.summary().replace('|', "\\|"))
    };
    let rows: String = Engine::builder().workers(1).build().unwrap().op_types().iter().map(row).collect();
    format!(
        "{}.\n\n## Caffe2 nets and `Graph::op`\n\nThese, and `If`. An op with no GPU kernel runs on the CPU wherever it is \
         placed.\n\n| Op | GPU | What it does |\n|---|---|---|\n{rows}",
        onnx.join(",\n")
    )
}

#[test]
fn the_page_of_ops_lists_what_there_is() {
    const MARK: &str = "<!-- generated -->\n";
    let page = read("docs/ops.md");
    let renewed = format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, op_lists());
    if std::env::var_os("RINGMAIL_RENEW").is_some() {
        return fs::write(Path::new(ROOT).join("docs/ops.md"), renewed).unwrap();
    }
    assert!(page == renewed, "docs/ops.md is out of date; run this test with RINGMAIL_RENEW=1");
}

#[test]
fn every_page_is_in_the_readme_and_has_its_examples_run() {
    let readme = read("README.md");
    let doctests = ["src/manual.rs", "generate/src/lib.rs", "ort/src/lib.rs", "serve/src/lib.rs"].map(read).concat();
    for page in pages() {
        let name = page.file_name().unwrap().to_str().unwrap();
        assert!(readme.contains(&format!("(docs/{name})")), "README.md does not link to {name}");
        assert!(
            doctests.contains(&format!("docs/{name}")) || !read(&page).contains("```rust"),
            "add {name} to src/manual.rs"
        );
    }
}

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&c| c.is_alphanumeric() || c == '-' || c == '_').collect()
}

#[test]
fn links_lead_somewhere() {
    let mut broken = Vec::new();
    for page in pages().into_iter().chain(["README.md".into()]) {
        let text = read(&page);
        let prose: String = text.split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|to| !to.contains("://"))
        {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = || read(&target).lines().any(|line| line.starts_with('#') && anchor(line) == section);
            if !Path::new(ROOT).join(&target).exists() || !(section.is_empty() || has_section()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
