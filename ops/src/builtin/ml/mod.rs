//! Classical machine learning: the ops of `ai.onnx.ml`. Where its specification leaves room, they do as ONNX Runtime does, since
//! that is what converters test their files against.

mod encoders;
mod features;
mod linear;
mod maps;
mod scores;
mod svm;
mod tree_args;
mod trees;

use std::borrow::Cow;

use ringmail_devices::{DType, Tensor};

use crate::checks::bad_shape;
use crate::cpu::elementwise::wide::{Class, as_type};
use crate::facts::{Axis, Deduced, Doubt, FactContext};
use crate::{ArgKind, OpContext, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    encoders::register(registry);
    features::register(registry);
    linear::register(registry);
    maps::register(registry);
    svm::register(registry);
    trees::register(registry);
}

/// The schema of an op of one input, which reads the arguments in `names` as it sees fit.
fn schema(outputs: usize, summary: &'static str, names: &'static str) -> Schema {
    let schema = Schema::new(1..=1, 1..=outputs).summary(summary).pure();
    names.split_whitespace().fold(schema, |schema, name| schema.arg(name, ArgKind::Any))
}

/// Input 0 as this type, and how many rows and features it has. A list is one row.
fn feature_rows<'a>(cx: &'a OpContext<'_>, dtype: DType) -> OpResult<(Cow<'a, Tensor>, [usize; 2])> {
    let input = Class::Number.input(cx, 0)?;
    let dims = match *input.shape() {
        [features] => [1, features],
        [rows, features] => [rows, features],
        ref other => return Err(bad_shape(0, other, "[rows, features]")),
    };
    Ok((as_type(cx, input, dtype)?, dims))
}

/// The axis of input 0's rows, as [`feature_rows`] finds them.
fn deduce_rows(cx: &FactContext<'_>) -> Deduced<Axis> {
    cx.require_class(0, Class::Number)?;
    match cx.all_axes(0)?[..] {
        [_] => Ok(Axis::UNIT),
        [rows, _] => Ok(rows),
        _ => Err(cx.misfit(0, "[rows, features]")),
    }
}

/// As [`deduce_rows`], for an op that needs this number of features.
fn deduce_rows_of(cx: &FactContext<'_>, features: usize) -> Deduced<Axis> {
    let rows = deduce_rows(cx)?;
    let own = cx.all_axes(0)?.last().ok_or(Doubt::Unknown)?.len;
    if own.differs_from(features.into()) { Err(cx.misfit(0, format_args!("{features} features"))) } else { Ok(rows) }
}

/// As [`feature_rows`] in float32, for an op that needs this number of features.
fn float_rows_of<'a>(cx: &'a OpContext<'_>, features: usize) -> OpResult<(Cow<'a, Tensor>, usize)> {
    match feature_rows(cx, DType::F32)? {
        (input, [rows, own]) if own == features => Ok((input, rows)),
        (input, _) => Err(bad_shape(0, input.shape(), format_args!("{features} features"))),
    }
}
