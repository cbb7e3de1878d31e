//! Importers: the only code that knows a net file's format.

mod caffe2;
mod error;
mod interface;
mod missing;
mod onnx;
mod origin;
mod release;
mod sniff;
mod text_format;

use std::io::{Read, Seek};

pub use caffe2::text_to_binary;
pub use error::ImportError;
pub use interface::{Description, Interface};
pub use onnx::{onnx_op_types, registered_name};
pub use origin::Origin;
use release::Folder;
pub use release::Release;
use ringmail_devices::Tensor;
use ringmail_ops::Registry;
pub use sniff::{decode_text, mistaken_for, without_bom};

use crate::stack::with_room;
use crate::{Limits, Name, Net};

/// A file's content.
pub trait Source: Read + Seek {}
impl<T: Read + Seek> Source for T {}

/// What a file holds.
pub struct Imported {
    /// The net.
    pub net: Net,
    /// The weights, which belong in the workspace.
    pub state: Vec<(String, Tensor)>,
    /// The blobs that are the net's own, whatever a workspace holds under their names.
    pub private: Vec<Name>,
    /// What the file declares.
    pub interface: Interface,
    /// The files of external data that were read.
    pub data_files: Vec<std::path::PathBuf>,
}

/// How a file is read.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// How large it may be.
    pub limits: &'a Limits,
    /// The op types of the engine that it is for, if that is known. Otherwise it may use the built-in ones.
    pub registry: Option<&'a Registry>,
}

impl<'a> From<&'a Limits> for Options<'a> {
    fn from(limits: &'a Limits) -> Options<'a> {
        Options { limits, registry: None }
    }
}

/// Reads an ONNX model or a Caffe2 net, told apart by content. If it is a file's, `source` was opened from `release`.
pub fn read(source: &mut dyn Source, release: Option<Release>, options: Options<'_>) -> Result<Imported, ImportError> {
    read_whole(source, release, |source, mut folder| {
        let imported = if onnx::is_model(source) {
            onnx::read(source, folder.as_deref_mut(), options)?
        } else {
            let net = read_all_of_caffe2(source, options.limits)?;
            Imported {
                interface: caffe2::interface(&net),
                net,
                state: Vec::new(),
                private: Vec::new(),
                data_files: Vec::new(),
            }
        };
        options.limits.check_net(&imported.net).map_err(ImportError::new)?;
        Ok(Imported { data_files: folder.map(|folder| folder.files()).unwrap_or_default(), ..imported })
    })
}

/// Describes what [`read`] would read, and passes over a model's initializers. What is not supported is no error.
pub fn describe(
    source: &mut dyn Source,
    release: Option<Release>,
    options: Options<'_>,
) -> Result<Description, ImportError> {
    read_whole(source, release, |source, folder| {
        if onnx::is_model(source) {
            return onnx::describe(source, folder, options);
        }
        let net = read_all_of_caffe2(source, options.limits)?;
        Ok(caffe2::describe(&net, &options.registry.cloned().unwrap_or_else(Registry::builtin)))
    })
}

fn read_whole<T>(
    source: &mut dyn Source,
    release: Option<Release>,
    read: impl FnOnce(&mut dyn Source, Option<&mut Folder>) -> Result<T, ImportError>,
) -> Result<T, ImportError> {
    with_room(|| match release {
        Some(release) => release.read_whole(source, |source, folder| read(source, Some(folder))),
        None => read(source, None),
    })
}

fn read_all_of_caffe2(source: &mut dyn Source, limits: &Limits) -> Result<Net, ImportError> {
    let mut bytes = Vec::new();
    let read = source.rewind().and_then(|()| source.read_to_end(&mut bytes));
    read.map_err(|error| ImportError::new(error.to_string()))?;
    read_caffe2(&bytes, limits)
}

/// Reads a Caffe2 `NetDef`, in protobuf's text or binary format.
///
/// ```
/// let net = ringmail_graph::import::read_net(br#"op { type: "Relu" input: "x" output: "y" }"#).unwrap();
/// assert_eq!(net.ops[0].outputs, ["y"]);
/// ```
pub fn read_net(bytes: &[u8]) -> Result<Net, ImportError> {
    with_room(|| read_caffe2(bytes, &Limits::default()))
}

fn read_caffe2(bytes: &[u8], limits: &Limits) -> Result<Net, ImportError> {
    let content = without_bom(bytes)?;
    if let Some(what) = sniff::other_than_a_net(&content) {
        let message = format!("the file is {what}; expected an ONNX model or a Caffe2 net, text or binary");
        return Err(ImportError::new(message));
    }
    // Neither format has a signature, so the guess only decides which is tried first, and whose error is shown.
    if sniff::has_bom(bytes) {
        caffe2::read_text(&content, limits)
    } else if sniff::looks_binary(&content) {
        caffe2::read_binary(&content, limits).or_else(|error| caffe2::read_text(&content, limits).map_err(|_| error))
    } else {
        caffe2::read_text(&content, limits)
            .or_else(|error| caffe2::read_binary(&content, limits).ok().filter(is_plausible).ok_or(error))
    }
}

/// Broken text can be a valid binary message by accident, but it then has no ops and a piece of the text as its name.
fn is_plausible(net: &Net) -> bool {
    let is_name_char = |c: char| c.is_alphanumeric() || "_-./".contains(c);
    !net.ops.is_empty() || (!net.name.is_empty() && net.name.chars().all(is_name_char))
}

#[cfg(test)]
mod tests;
