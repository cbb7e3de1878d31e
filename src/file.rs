//! Opens and replaces files, pipes included.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Cursor, Read, Seek, Write};
use std::path::Path;

pub(crate) use ringmail_graph::import::Source;

use crate::{Error, ErrorKind, Result};

pub(crate) trait Sink: Write + Seek {}
impl<T: Write + Seek> Sink for T {}

/// The file's content and its length.
pub(crate) fn open(path: &Path) -> io::Result<(Box<dyn Source>, u64)> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() {
        return Ok((Box::new(BufReader::new(file)), metadata.len()));
    }
    let mut bytes = Vec::new();
    let len = file.read_to_end(&mut bytes)?;
    Ok((Box::new(Cursor::new(bytes)), len as u64))
}

/// Gives `path` the content that `write` makes, all of it or none.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|metadata| !metadata.is_file()) {
        // Renaming would replace a pipe or `/dev/null` itself.
        let mut bytes = Cursor::new(Vec::new());
        write(&mut bytes)?;
        return fs::write(path, bytes.into_inner());
    }
    // A link keeps pointing at the file.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().unwrap_or(&path);
    fs::metadata(folder)?;
    let temporary = tempfile::Builder::new().prefix(".ringmail").make_in(folder, |path| File::create_new(path))?;
    if let Some(metadata) = existing {
        // Renaming would also pass over the file's own write protection.
        File::options().write(true).open(&path)?;
        temporary.as_file().set_permissions(metadata.permissions())?;
    }
    let mut sink = BufWriter::new(temporary.as_file());
    write(&mut sink)?;
    sink.into_inner()?.sync_data()?;
    temporary.persist(&path)?;
    Ok(())
}

/// Does `action`, and says in its error what could not be done to which file.
pub(crate) fn with_path<T>(verb: &str, path: &Path, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    action(path).map_err(|error| Error::new(ErrorKind::File, format!("cannot {verb} {}: {error}", path.display())))
}
