//! Runs the manual's commands. Of a block marked `sh no_run`, which needs the reader's own files, GPUs or ports, only the
//! flags are checked.

use std::fs;
use std::path::Path;

use crate::folder::{Folder, ROOT};

#[test]
fn the_commands_in_the_manual_work() {
    let pages = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension() == Some("md".as_ref()));
    let mut count = 0;
    for page in pages.chain([Path::new(ROOT).join("README.md")]) {
        let (text, folder) = (fs::read_to_string(page).unwrap(), Folder::with(&[]));
        for block in text.split("```sh").skip(1).filter_map(|rest| rest.split("```").next()) {
            let help = if block.starts_with(" no_run") { " --help" } else { "" };
            for line in block.lines().filter_map(|line| line.trim().strip_prefix("ringmail ")) {
                let words = line.split(['#', '>', '&', '|']).next().unwrap();
                folder.expect(0, &format!("{words}{help}"));
                count += 1;
            }
        }
    }
    assert!(count > 10, "only {count} commands were found");
}
