//! The models that a server has or may load.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use ringmail::Engine;

use crate::entry::Entry;
use crate::error::{Error, Kind, Result};
use crate::model::Model;
use crate::settings::{Settings, is_name};

pub(crate) struct Repository {
    engine: Engine,
    /// Each folder in it is a model that may be loaded.
    folder: Option<PathBuf>,
    entries: RwLock<BTreeMap<String, Arc<Entry>>>,
    /// Loads go one at a time, which bounds their memory and makes the last one win.
    changing: tokio::sync::Mutex<()>,
}

fn unknown(name: &str) -> Error {
    Kind::NotFound.error(format_args!("there is no model {name:?}"))
}

/// The folder of that name that lies directly in the repository. A link that leads elsewhere is none.
fn member(repository: &Path, name: &str) -> Option<PathBuf> {
    let path = Some(repository.join(name)).filter(|_| is_name(name) && !name.contains(['/', ':']))?;
    let real = path.canonicalize().ok()?;
    (real.is_dir() && real.starts_with(repository.canonicalize().ok()?)).then_some(path)
}

impl Repository {
    pub fn new(engine: &Engine, settings: &Settings) -> Result<Repository> {
        let mut entries = BTreeMap::new();
        for (name, model) in &settings.models {
            let path = model.path.clone().or_else(|| member(settings.repository.as_ref()?, name));
            let path = path.ok_or_else(|| unknown(name).about("in the repository"))?;
            entries.insert(name.clone(), Entry::new(name.clone(), path, model.clone()));
        }
        let (engine, folder) = (engine.clone(), settings.repository.clone());
        Ok(Repository { engine, folder, entries: RwLock::new(entries), changing: Default::default() })
    }

    pub fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        self.entries.read().get(name).cloned().ok_or_else(|| unknown(name))
    }

    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.entries.read().values().cloned().collect()
    }

    /// The entries that have a version, each with it.
    pub fn loaded(&self) -> Vec<(Arc<Entry>, Arc<Model>)> {
        self.entries().into_iter().filter_map(|entry| entry.current().ok().map(|model| (entry, model))).collect()
    }

    /// The names in the repository's folder that have never been loaded.
    pub fn others(&self) -> Vec<String> {
        let Some(folder) = &self.folder else { return Vec::new() };
        let names = folder.read_dir().into_iter().flatten().flatten().flat_map(|file| file.file_name().into_string());
        names.filter(|name| self.entry(name).is_err() && member(folder, name).is_some()).collect()
    }

    /// Reads a model's files afresh. Any version that it has serves until the new one is ready, and stays if that fails.
    pub async fn load(&self, name: &str) -> Result<()> {
        let _changing = self.changing.lock().await;
        let entry = self.entry(name).or_else(|unknown| {
            let path = self.folder.as_ref().and_then(|folder| member(folder, name)).ok_or(unknown)?;
            Ok::<_, Error>(Entry::new(name.into(), path, Default::default()))
        })?;
        let model = Model::load(&self.engine, name, &entry.path, &entry.settings).await;
        let model = model.map_err(|why| Kind::Invalid.error(format_args!("cannot load the model `{name}`: {why}")))?;
        entry.publish(Ok(Arc::new(model)));
        self.entries.write().insert(name.into(), entry);
        tracing::info!(model = name, "loaded");
        Ok(())
    }

    /// Requests under way are answered, and sequences are ended.
    pub async fn unload(&self, name: &str) -> Result<()> {
        let _changing = self.changing.lock().await;
        let entry = self.entry(name)?;
        entry.publish(Err("unloaded"));
        entry.sequences.clear();
        tracing::info!(model = name, "unloaded");
        Ok(())
    }
}
