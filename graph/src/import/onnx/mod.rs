//! ONNX models. `proto` reads a file's messages, `convert` turns its graphs into nets, and `lower` knows each op.

mod control;
mod convert;
mod describe;
mod edges;
mod emit;
mod external;
mod functions;
mod hints;
mod lower;
mod nibbles;
mod order;
mod proto;
mod tensor;
mod types;
mod wire;

pub use emit::registered_name;
pub use lower::onnx_op_types;
use proto::{Decoder, Model, Weights};
use wire::Reader;

use super::release::Folder;
use super::{Description, ImportError, Imported, Options, Source};

/// Whether field 1 is a number, as a model's `ir_version` is. A Caffe2 net has its name there.
pub(super) fn is_model(source: &mut dyn Source) -> bool {
    const FIELDS_LOOKED_AT: usize = 256;
    let Ok(mut reader) = Reader::new(source) else { return false };
    let mut rest = 0..reader.len();
    let mut fields = std::iter::from_fn(|| reader.next_field(&mut rest).ok()?).take(FIELDS_LOOKED_AT);
    fields.find(|field| field.number == 1).is_some_and(|field| field.int().is_ok())
}

/// Reads a model. Without the `folder` of its file, it can have no external data.
pub(super) fn read(
    source: &mut dyn Source,
    folder: Option<&mut Folder>,
    options: Options<'_>,
) -> Result<Imported, ImportError> {
    let model = decode(source, folder, options, Weights::Read)?;
    let convert::Conversion { net, state, missing } = convert::convert(&model, options)?;
    missing.into_result()?;
    let private = describe::results_of_nodes(&net);
    Ok(Imported { net, state, private, interface: describe::interface(&model), data_files: Vec::new() })
}

pub(super) fn describe(
    source: &mut dyn Source,
    folder: Option<&mut Folder>,
    options: Options<'_>,
) -> Result<Description, ImportError> {
    let model = decode(source, folder, options, Weights::Skipped)?;
    let unsupported = convert::convert(&model, options)?.missing.into_list();
    Ok(Description { interface: describe::interface(&model), op_counts: describe::op_counts(&model), unsupported })
}

fn decode(
    source: &mut dyn Source,
    folder: Option<&mut Folder>,
    options: Options<'_>,
    weights: Weights,
) -> Result<Model, ImportError> {
    Decoder::new(Reader::new(source)?, external::DataFiles::in_folder(folder), options.limits, weights).model()
}
