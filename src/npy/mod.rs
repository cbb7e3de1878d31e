//! Reads and writes NumPy's `.npy` arrays and `.npz` archives.
//!
//! Arrays of numbers, booleans and strings are read in either byte order and either memory order, compressed or not.
//! Pickled, structured and complex arrays are refused. A write that fails leaves an existing file as it was.
//!
//! ```
//! use ringmail::{Tensor, npy};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("inputs.npz");
//! let image = Tensor::new([2, 2], vec![0.0f32, 0.25, 0.5, 1.0])?;
//! npy::write_archive(&path, [("image", &image)])?;
//! assert_eq!(npy::read_archive(&path)?, [("image".to_string(), image)]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod archive;
mod array;
mod header;

use std::io::{self, Read};
use std::path::Path;

use crate::file::{self, with_path};
use crate::{Limits, Result, Tensor};

/// Reads the array in a `.npy` file.
pub fn read(path: impl AsRef<Path>) -> Result<Tensor> {
    read_with_limits(path, &Limits::new())
}

/// As [`read`], under other limits than the default ones.
pub fn read_with_limits(path: impl AsRef<Path>, limits: &Limits) -> Result<Tensor> {
    with_path("read", path.as_ref(), |path| {
        let (mut source, len) = file::open(path, &limits.0)?;
        array::read(&mut source, len, limits.0.tensor())
    })
}

/// Reads the arrays in a `.npz` file, with their names, in the file's order.
pub fn read_archive(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    read_archive_with_limits(path, &Limits::new())
}

/// As [`read_archive`], under other limits than the default ones.
pub fn read_archive_with_limits(path: impl AsRef<Path>, limits: &Limits) -> Result<Vec<(String, Tensor)>> {
    with_path("read", path.as_ref(), |path| archive::read(file::open(path, &limits.0)?.0, &limits.0))
}

/// Writes a `.npy` file. NumPy has no `bfloat16`, so that is written as `float32`.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    with_path("write", path.as_ref(), |path| file::replace(path, |sink| array::write(sink, tensor)))
}

/// Writes an uncompressed `.npz` file. The names must differ.
pub fn write_archive<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<()> {
    with_path("write", path.as_ref(), |path| file::replace(path, |sink| archive::write(sink, arrays)))
}

fn invalid(message: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.to_string())
}

/// The error for a file that begins with `start` and goes on in `source`, which is not how `expected` begins.
fn wrong_format(start: &[u8], source: impl Read, expected: &str) -> io::Error {
    let mut longer = start.to_vec();
    let checked = source.take(256).read_to_end(&mut longer).and_then(|_| file::check_not_mistaken(&longer, expected));
    checked.err().unwrap_or_else(|| invalid(format!("the file is in another format; expected {expected}")))
}

/// The first few bytes, or fewer if that is all.
fn read_start(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    source.take(8).read_to_end(&mut start)?;
    Ok(start)
}
