//! Finds the files in a model's folder.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Result, in_file, invalid};

pub(super) const TOKENIZER: &str = "tokenizer.json";
/// Where exporters leave a model.
const MODEL_FILES: [&str; 4] =
    ["model.onnx", "onnx/model.onnx", "decoder_model_merged.onnx", "onnx/decoder_model_merged.onnx"];

pub(super) struct Files {
    pub model: PathBuf,
    /// There is none if the model was named by its file.
    pub folder: Option<PathBuf>,
}

/// The contents of a file, which are null if there is no such file.
pub(super) fn read_json(path: &Path) -> Result<Value> {
    match std::fs::read(path) {
        Err(error) if error.kind() == NotFound => Ok(Value::Null),
        bytes => serde_json::from_slice(&bytes.map_err(|why| in_file(path, why))?).map_err(|why| in_file(path, why)),
    }
}

impl Files {
    /// `file` chooses among a folder's models.
    pub fn find(path: &Path, file: Option<&Path>) -> Result<Files> {
        if !path.metadata().map_err(|why| in_file(path, why))?.is_dir() {
            return match file {
                Some(_) => {
                    Err(invalid(format_args!("the setting `file` needs a folder, but {} is none", path.display())))
                }
                None => Ok(Files { model: path.into(), folder: None }),
            };
        }
        let genai = read_json(&path.join("genai_config.json"))?;
        let named = file.or(genai["model"]["decoder"]["filename"].as_str().map(Path::new)).map(|name| path.join(name));
        let usual = named.or_else(|| MODEL_FILES.iter().map(|name| path.join(name)).find(|file| file.is_file()));
        Ok(Files { model: usual.map_or_else(|| only_model(path), Ok)?, folder: Some(path.into()) })
    }
}

fn only_model(folder: &Path) -> Result<PathBuf> {
    let files = folder.read_dir().map_err(|why| in_file(folder, why))?.flatten().map(|entry| entry.path());
    let models: Vec<_> = files.filter(|file| file.extension() == Some("onnx".as_ref())).collect();
    let [model] = <[PathBuf; 1]>::try_from(models).map_err(|models| {
        let (folder, count) = (folder.display(), models.len());
        invalid(format_args!(
            "{folder} has no model.onnx, and {count} other ONNX files; name one with the setting `file`"
        ))
    })?;
    Ok(model)
}
