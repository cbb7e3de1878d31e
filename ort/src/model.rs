//! Reads the model of a session.

use std::fs;
use std::path::{Component, Path, PathBuf};

use ringmail::{Engine, Graph, Tensor};

use crate::status::{Result, Status};

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    File(&'a Path),
    Bytes(&'a [u8]),
}

/// `data_files` are the files of external data that the caller has in memory.
pub(crate) fn read(engine: &Engine, source: Source<'_>, data_files: &[(&Path, &[u8])]) -> Result<Graph> {
    match source {
        Source::Bytes(bytes) if is_copying_model(bytes) => Ok(copying_graph()),
        Source::Bytes(bytes) if bytes.get(4..8) == Some(b"ORTM") => Err(own_format()),
        Source::File(path) if path.extension().is_some_and(|extension| extension == "ort") => {
            Err(own_format().about(path.display()))
        }
        _ if !data_files.is_empty() => {
            let failed = |error| Status::failed(error).about("cannot write the external data to a temporary folder");
            let folder = tempfile::tempdir().map_err(failed)?;
            let model = write_folder(folder.path(), source, data_files).map_err(failed)?;
            Ok(engine.open(model).wait()?)
        }
        Source::Bytes(bytes) => Ok(engine.open_bytes(bytes)?),
        Source::File(path) => Ok(engine.open(path).wait()?),
    }
}

fn own_format() -> Status {
    Status::unsupported("models in ONNX Runtime's own format; use the `.onnx` file")
}

/// The engine reads external data only from beside a model's file, whose path this returns.
fn write_folder(folder: &Path, source: Source<'_>, data_files: &[(&Path, &[u8])]) -> std::io::Result<PathBuf> {
    for (name, bytes) in data_files {
        if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(std::io::Error::other(format!("`{}` must be relative, and without `..`", name.display())));
        }
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        fs::write(path, bytes)?;
    }
    let model = tempfile::Builder::new().prefix("model").tempfile_in(folder)?.into_temp_path().keep()?;
    match source {
        Source::File(path) => drop(fs::copy(path, &model)?),
        Source::Bytes(bytes) => fs::write(&model, bytes)?,
    }
    Ok(model)
}

/// Whether this is the model that `ort` runs to clone a tensor. It is in ONNX Runtime's own format, which the engine does not
/// read, and is always the same but for two bytes that hold the type. So its FNV-1a hash tells it.
fn is_copying_model(bytes: &[u8]) -> bool {
    const TYPE_AT: [usize; 2] = [544, 604];
    let fixed = bytes.iter().enumerate().map(|(at, &byte)| if TYPE_AT.contains(&at) { 0 } else { u64::from(byte) });
    let step = |hash: u64, byte: u64| (hash ^ byte).wrapping_mul(0x100_0000_01b3);
    bytes.len() == 1032 && fixed.fold(0xcbf2_9ce4_8422_2325, step) == 0xd9b2_4e9e_7c04_b322
}

fn copying_graph() -> Graph {
    let mut graph = Graph::new();
    let input = graph.input::<Tensor>("input");
    graph.output("output", input);
    graph
}
