//! `ringmail inspect`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use ringmail::{BlobInfo, Dimension, Engine, ModelInfo, ValueKind};
use serde::Serialize;
use serde_json::Value;

use crate::failure::{Outcome, refused};
use crate::flags::InspectFlags;
use crate::load::read_settings;
use crate::terminal::{printable, write_json, write_table};

/// Its fields are the JSON keys.
#[derive(Serialize)]
struct Report<'a> {
    inputs: Vec<Blob<'a>>,
    outputs: Vec<Blob<'a>>,
    metadata: &'a BTreeMap<String, String>,
    ops: &'a BTreeMap<String, usize>,
    unsupported: &'a [String],
}

#[derive(Serialize)]
struct Blob<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<String>,
    dtype: Option<&'static str>,
    shape: Option<Vec<Value>>,
}

impl<'a> From<BlobInfo<'a>> for Blob<'a> {
    fn from(blob: BlobInfo<'a>) -> Blob<'a> {
        let size = |dimension: &Dimension| match dimension {
            Dimension::Fixed(size) => Value::from(*size),
            free => Value::from(free.to_string()),
        };
        let shape = blob.shape().map(|shape| shape.iter().map(size).collect());
        Blob { name: blob.name(), kind: kind_of(blob), dtype: blob.dtype().map(|dtype| dtype.name()), shape }
    }
}

/// What holds the elements, unless that is just a tensor.
fn kind_of(blob: BlobInfo<'_>) -> Option<String> {
    let kind = match blob.kind() {
        ValueKind::Sequence => "sequence".into(),
        ValueKind::Map { keys } => format!("map from {keys}"),
        ValueKind::SequenceOfMaps { keys } => format!("sequence of maps from {keys}"),
        _ => return blob.is_optional().then(|| "optional".into()),
    };
    Some(if blob.is_optional() { format!("optional {kind}") } else { kind })
}

pub fn inspect(flags: &InspectFlags, out: &mut impl Write) -> Outcome {
    let limits = read_settings(flags.config.as_deref())?.limits();
    let engine = Engine::builder().workers(1).limits(limits).build().map_err(refused)?;
    let info = engine.inspect(&flags.net).wait().map_err(refused)?;
    if !flags.json {
        return Ok(write_text(out, &info)?);
    }
    let report = Report {
        inputs: info.inputs().map(Blob::from).collect(),
        outputs: info.outputs().map(Blob::from).collect(),
        metadata: info.metadata(),
        ops: info.op_counts(),
        unsupported: info.unsupported(),
    };
    Ok(write_json(out, &report)?)
}

fn write_text(out: &mut impl Write, info: &ModelInfo) -> io::Result<()> {
    write_section(out, ["input", "type", "shape"], info.inputs().map(blob_row))?;
    write_section(out, ["output", "type", "shape"], info.outputs().map(blob_row))?;
    write_section(out, ["metadata", "value"], info.metadata().iter().map(|(key, value)| [key.clone(), cut(value)]))?;
    write_section(out, ["op", "count"], info.op_counts().iter().map(|(op, count)| [op.clone(), count.to_string()]))?;
    if info.unsupported().is_empty() {
        return writeln!(out, "All that it needs is supported.");
    }
    writeln!(out, "It needs what is not supported:")?;
    info.unsupported().iter().try_for_each(|what| writeln!(out, "  - {}", printable(what)))
}

fn write_section<const N: usize>(
    out: &mut impl Write,
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> io::Result<()> {
    if rows.len() == 0 {
        return Ok(());
    }
    write_table(out, std::iter::once(header.map(String::from)).chain(rows))?;
    writeln!(out)
}

fn blob_row(blob: BlobInfo<'_>) -> [String; 3] {
    let sizes = |shape: &[Dimension]| Vec::from_iter(shape.iter().map(Dimension::to_string)).join(", ");
    let shape = blob.shape().map_or("-".into(), |shape| format!("[{}]", sizes(shape)));
    let dtype = blob.dtype().map_or("-", |dtype| dtype.name());
    [blob.name().into(), kind_of(blob).map_or(dtype.into(), |kind| format!("{dtype} ({kind})")), shape]
}

/// Some models keep a whole vocabulary in their metadata.
fn cut(value: &str) -> String {
    const LONGEST: usize = 80;
    value.char_indices().nth(LONGEST).map_or_else(|| value.into(), |(end, _)| format!("{}…", &value[..end]))
}
