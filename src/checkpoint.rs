//! A workspace in a safetensors file.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use ringmail_actors::{Change, Rule, block_on};
use ringmail_devices::TensorLimit;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Error, Pending, Result, Tensor, Workspace, file};

const VERSION_KEY: &str = "ringmail_checkpoint";
const VERSION: &str = "1";
/// The header keeps its own metadata under this name.
const RESERVED_NAME: &str = "__metadata__";

const TYPES: [(DType, Dtype); 13] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

// Tensors' bytes are written as they are, and the format is little-endian.
const _: () = assert!(cfg!(target_endian = "little"));

impl Workspace {
    /// Writes every blob, as of one instant, to a safetensors file. Runs go on meanwhile.
    ///
    /// The file is replaced whole or not at all, even if the process is killed. A blob that is not a tensor of numbers
    /// is an error; leave it out with [`save_only`](Self::save_only).
    pub fn save(&self, path: impl AsRef<Path>) -> Pending<()> {
        self.save_chosen(path.as_ref(), None)
    }

    /// As [`save`](Self::save), for the blobs of these names.
    pub fn save_only(&self, path: impl AsRef<Path>, names: impl IntoIterator<Item = impl AsRef<str>>) -> Pending<()> {
        self.save_chosen(path.as_ref(), Some(names.into_iter().map(|name| name.as_ref().into()).collect()))
    }

    fn save_chosen(&self, path: &Path, names: Option<Vec<String>>) -> Pending<()> {
        let (workspace, path) = (self.clone(), path.to_owned());
        Pending::new(self.engine.is_virtual(), move || {
            let names = names.unwrap_or_else(|| workspace.names());
            let blobs = workspace.inner.get_together(&names).map_err(|name| workspace.no_such_blob(name))?;
            let blobs = blobs.collect::<Result<Vec<_>, _>>().map_err(Error::from_failure)?;
            let encode = || {
                let views = names.iter().zip(&blobs).map(|(name, value)| Ok((name, view(name, value)?)));
                let metadata = HashMap::from([(VERSION_KEY.into(), VERSION.into())]);
                safetensors::serialize(views.collect::<io::Result<HashMap<_, _>>>()?, Some(metadata))
                    .map_err(io::Error::other)
            };
            file::with_path("write", &path, |path| {
                encode().and_then(|bytes| file::replace(path, |sink| sink.write_all(&bytes)))
            })?;
            workspace.inner.note_checkpoint(&path);
            Ok(())
        })
    }

    /// Sets the blobs that a safetensors file holds, as one [`Swap`](crate::Swap). Other blobs stay as they are.
    ///
    /// The file may come from [`save`](Self::save) or from any other program. Each tensor must fit as for
    /// [`Swap::set`](crate::Swap::set), or be new to the workspace. If all are new while a loaded net reads the workspace,
    /// the file is taken to be another net's, and is refused.
    pub fn restore(&self, path: impl AsRef<Path>) -> Pending<()> {
        let (workspace, path) = (self.clone(), path.as_ref().to_owned());
        Pending::new(self.engine.is_virtual(), move || {
            let limits = &workspace.engine.0.config().limits;
            let tensors = file::with_path("read", &path, |path| decode(&file::read(path, limits)?, limits.tensor()))?;
            let change = |(name, tensor): (String, Tensor)| Change {
                name: name.into(),
                value: tensor.into(),
                rule: Rule::Restore,
            };
            let restored = block_on(workspace.inner.change(tensors.into_iter().map(change).collect()));
            restored.map_err(|failure| {
                Error::from_failure(failure.within(format_args!("cannot restore {}", path.display())))
            })?;
            workspace.inner.note_checkpoint(&path);
            Ok(())
        })
    }
}

fn view<'a>(name: &str, value: &'a crate::Value) -> io::Result<TensorView<'a>> {
    let stored_type =
        |tensor: &Tensor| TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()).map(|(_, stored)| *stored);
    match value.as_tensor().and_then(|tensor| Some((tensor, stored_type(tensor)?))) {
        _ if name == RESERVED_NAME => Err(io::Error::other(format!("the format cannot hold a blob named `{name}`"))),
        Some((tensor, stored)) => {
            TensorView::new(stored, tensor.shape().to_vec(), tensor.as_bytes().map_err(io::Error::other)?)
                .map_err(io::Error::other)
        }
        None => Err(io::Error::other(format!("`{name}` holds {value:?}, expected a tensor of numbers"))),
    }
}

fn decode(bytes: &[u8], limit: TensorLimit) -> io::Result<Vec<(String, Tensor)>> {
    // The header is JSON, after a length that may look like the start of any other format.
    if bytes.get(8) != Some(&b'{') && !(1..=8).contains(&bytes.len()) {
        file::check_not_mistaken(bytes, "a safetensors file")?;
    }
    let damaged = |error| io::Error::other(format!("it is cut off or not a safetensors file ({error})"));
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    if let Some(version) =
        header.metadata().as_ref().and_then(|metadata| metadata.get(VERSION_KEY)).filter(|version| *version != VERSION)
    {
        return Err(io::Error::other(format!(
            "it is a checkpoint of version {version:?}, expected {VERSION}; it needs a newer ringmail"
        )));
    }
    let to_tensor = |(name, view): (String, TensorView<'_>)| {
        let Some((dtype, _)) = TYPES.iter().find(|(_, stored)| *stored == view.dtype()) else {
            return Err(io::Error::other(format!(
                "`{name}` is of the type {}, which tensors cannot hold",
                view.dtype()
            )));
        };
        limit.check(*dtype, view.shape()).map_err(|error| io::Error::other(format!("`{name}`: {error}")))?;
        let mut tensor = Tensor::zeros(*dtype, view.shape()).map_err(io::Error::other)?;
        tensor.as_mut_bytes().map_err(io::Error::other)?.copy_from_slice(view.data());
        Ok((name, tensor))
    };
    SafeTensors::deserialize(bytes).map_err(damaged)?.tensors().into_iter().map(to_tensor).collect()
}
