//! Where the records of traced runs go.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use ringmail_trace::{FileStem, Sampling};

/// A loaded net, whichever plan it has.
pub(crate) struct TracedNet {
    id: u64,
    name: String,
    file_stem: OnceLock<FileStem>,
    /// The events that were dropped on the way to its next file.
    pub lost_for_files: AtomicU64,
}

impl TracedNet {
    pub fn new(id: u64, name: String) -> Arc<TracedNet> {
        Arc::new(TracedNet { id, name, file_stem: OnceLock::new(), lost_for_files: AtomicU64::new(0) })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// How its files are named.
    pub fn file_stem(&self) -> &FileStem {
        self.file_stem.get_or_init(|| FileStem::next(&self.name))
    }
}

/// Where a recorded run goes.
#[derive(Clone, Default)]
pub(crate) struct Destinations {
    pub memory: bool,
    /// The nets whose next files get it, each with the sampling that names the folder. An inner run goes with its outer one.
    pub files: Vec<(Arc<TracedNet>, Arc<Sampling>)>,
}

impl Destinations {
    pub fn is_empty(&self) -> bool {
        !self.memory && self.files.is_empty()
    }

    pub fn add(&mut self, more: &Destinations) {
        self.memory |= more.memory;
        for files in &more.files {
            if self.files.iter().all(|(net, _)| net.id != files.0.id) {
                self.files.push(files.clone());
            }
        }
    }
}
