//! The target `stored`: arrays, archives, checkpoints, traces, cost profiles and settings, read and then used.

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use ringmail::trace::Trace;
use ringmail::{CostProfile, Engine, Graph, Result, Settings, Tensor, npy};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::dice::Dice;
use crate::text::{Mutator, as_saved};
use crate::{REFUSED, Target, engine, in_project, limits};

/// Samples of one kind of text, each with the bytes that follow it in its file.
struct Format {
    samples: Vec<(String, Vec<u8>)>,
    mutator: Mutator,
}

impl Format {
    /// `split` gives where a file's text starts and ends.
    fn new(files: impl IntoIterator<Item = Vec<u8>>, split: fn(&[u8]) -> (usize, usize)) -> Format {
        let parts = |file: Vec<u8>| {
            let (start, end) = split(&file);
            (String::from_utf8_lossy(&file[start..end]).into_owned(), file[end..].to_vec())
        };
        let samples: Vec<_> = files.into_iter().map(parts).collect();
        Format { mutator: Mutator::new(samples.iter().map(|(text, _)| text.as_str())), samples }
    }

    fn mutate(&self, dice: &mut Dice) -> (String, Vec<u8>) {
        let (text, rest) = dice.pick(&self.samples);
        (self.mutator.mutate(text, dice), rest.clone())
    }

    fn text(&self, dice: &mut Dice) -> Vec<u8> {
        as_saved(self.mutate(dice).0, dice)
    }

    fn array(&self, dice: &mut Dice) -> Vec<u8> {
        let (mut header, mut data) = if dice.one_in(4) { dice.pick(&self.samples).clone() } else { self.mutate(dice) };
        if dice.one_in(3) {
            header = header.replace("False", "True").replace('<', ">");
        }
        // The data is mostly made to fit the header.
        let number = |text: &str| text.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().ok();
        let mut sizes = header.split([',', '(']).filter_map(number);
        let size = sizes.try_fold(if header.contains('U') { 4 } else { 1 }, usize::checked_mul);
        data.resize(size.filter(|&size| size < 1 << 16 && !dice.one_in(8)).unwrap_or(data.len()), 0);
        if dice.one_in(3) {
            dice.change_number(&mut data, 4);
        }
        let (version, length) = (1 + dice.below(3) as u8, (header.len() as u32).to_le_bytes());
        [b"\x93NUMPY", &[version, 0][..], &length[..if version == 1 { 2 } else { 4 }], header.as_bytes(), &data]
            .concat()
    }

    fn archive(&self, dice: &mut Dice) -> Vec<u8> {
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        for name in ["é.npy", "folder/x.npy"].into_iter().take(1 + dice.below(2)) {
            let method = *dice.pick(&[CompressionMethod::Stored, CompressionMethod::Deflated]);
            let options = SimpleFileOptions::default().compression_method(method).large_file(dice.one_in(2));
            archive.start_file(name, options).unwrap();
            archive.write_all(&self.array(dice)).unwrap();
        }
        let mut bytes = archive.finish().unwrap().into_inner();
        // The sizes and offsets are in the directory at the end.
        let directory = bytes.len().saturating_sub(160);
        (0..dice.below(3)).for_each(|_| dice.change_number(&mut bytes[directory..], 1));
        bytes
    }

    fn checkpoint(&self, dice: &mut Dice) -> Vec<u8> {
        let (header, data) = if dice.one_in(4) { dice.pick(&self.samples).clone() } else { self.mutate(dice) };
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
    }
}

fn small_net() -> Graph {
    let mut graph = Graph::new();
    let x = graph.state("x", Tensor::from(vec![1f32; 4]));
    graph.op("Sleep").arg("ms", 2).input(x).output("a");
    graph.op("Spin").input("a").output("b");
    graph.op("Relu").input(x).output("y");
    graph
}

fn use_trace(path: &Path) -> Result<()> {
    let trace = Trace::open_with_limits(path, &limits())?;
    for run in trace.runs() {
        serde_json::to_string(&trace.report_on(&run)).unwrap();
        run.events();
    }
    trace.save_html(&trace.slowest()?, "/dev/null").and_then(|()| trace.save("/dev/null"))
}

fn use_settings(path: &Path) -> Result<()> {
    let settings = Settings::open(path)?;
    let text = format!("{settings:?}");
    // Others could call hosts, write files or open a GPU.
    if ["hosts: {}", "enable_tracing: false"].iter().all(|safe| text.contains(safe)) {
        let builder = Engine::builder().settings(settings).virtual_time(true).cuda_cards([]);
        let _ = builder.build().and_then(|engine| engine.load(small_net()).place_auto().wait()?.run().wait());
    }
    Ok(())
}

pub fn target(_: &[PathBuf]) -> Target {
    let (folder, engine) = (tempfile::tempdir().unwrap(), engine().build().unwrap());
    let path = folder.path().join("given");
    let written = |write: &dyn Fn(&Path) -> Result<()>| write(&path).map(|()| fs::read(&path).unwrap()).unwrap();
    let read = |name: &str| fs::read(in_project(name)).unwrap();
    let whole = |file: &[u8]| (0, file.len());

    let kinds = npy::read_archive(in_project("tests/data/npy/kinds.npz")).unwrap();
    let arrays = kinds.iter().map(|(_, tensor)| written(&|path| npy::write(path, tensor)));
    let arrays = Format::new(arrays, |file| (10, 10 + usize::from(file[8])));
    let header = |file: &[u8]| (8, 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let checkpoints = Format::new([read("tests/data/checkpoints/v1.safetensors")], header);
    let traces = Format::new([read("tests/data/traces/v1.json"), read("tests/data/traces/v2.json")], whole);
    let net = engine.load(small_net()).wait().unwrap();
    net.run().wait().unwrap();
    let profiles = Format::new([written(&|path| net.cost_profile().save(path))], whole);
    let settings = ["default", "cluster", "sim-server"].map(|name| {
        let text = String::from_utf8(read(&format!("configs/{name}.toml"))).unwrap();
        // The keys that are commented out come back, and the other comments go.
        let lines = text.lines().map(|line| line.trim_start_matches("# "));
        let is_key = |line: &&str| line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
        lines.filter(|line| line.starts_with('[') || is_key(line)).collect::<Vec<_>>().join("\n").into_bytes()
    });
    let settings = Format::new(settings, whole);

    Box::new(move |case| {
        let (_kept, dice) = (&folder, &mut case.dice);
        let kinds = ["array", "array", "archive", "archive", "checkpoint", "trace", "profile", "settings"];
        let kind = *dice.pick(&kinds);
        let mut bytes = match kind {
            "array" => arrays.array(dice),
            "archive" => arrays.archive(dice),
            "checkpoint" => checkpoints.checkpoint(dice),
            "trace" => traces.text(dice),
            "profile" => profiles.text(dice),
            _ => settings.text(dice),
        };
        if dice.one_in(12) {
            dice.damage(&mut bytes);
        }
        fs::write(&path, &bytes).unwrap();
        case.begin(kind, format_args!("b\"{}\"", bytes.escape_ascii()));
        let outcome = match kind {
            "array" => npy::read_with_limits(&path, &limits()).and_then(|tensor| npy::write("/dev/null", &tensor)),
            "archive" => npy::read_archive_with_limits(&path, &limits()).map(drop),
            "checkpoint" => engine.new_workspace().restore(&path).wait(),
            "trace" => use_trace(&path),
            "profile" => CostProfile::open_with_limits(&path, &limits()).map(|profile| {
                let load = engine.load(small_net()).cost_profile(profile).place_auto();
                case.note(load.wait().and_then(|net| net.run().wait()));
            }),
            _ => use_settings(&path),
        };
        case.note(outcome).map_or(REFUSED, |()| "read")
    })
}
