//! Reads what a graph declares of an input or an output.

use ringmail_devices::DType;
use ringmail_ops::builtin::Narrow;

use super::proto::{Declared, Decoder};
use super::tensor::{element_type, narrow_type};
use super::wire::{Decoded, Span};
use crate::import::missing::Refusal;
use crate::{Dimension, TensorType, ValueKind};

/// A type, with the narrow one that its bytes stand for.
type Typed = Result<(TensorType, Option<Narrow>), Refusal>;

/// An optional sequence of maps of tensors is as deep as a type gets.
const DEEPEST: usize = 3;

/// The type that holds `inner` in the way of this field of a `TypeProto`.
fn container(field: u64, keys: i64, inner: Typed) -> Typed {
    let (inner, None) = inner? else { return Err(Refusal::new("types of under 16 bits within other values")) };
    let kind = match (field, inner.kind) {
        _ if inner.is_optional => return Err(Refusal::new("optional values within others")),
        (9, _) => return Ok((TensorType { is_optional: true, ..inner }, None)),
        (4, ValueKind::Tensor) => ValueKind::Sequence,
        (4, ValueKind::Map { keys }) => ValueKind::SequenceOfMaps { keys },
        (5, ValueKind::Tensor) => match element_type(keys)? {
            keys @ (DType::I64 | DType::String) => ValueKind::Map { keys },
            other => return Err(Refusal::new(format_args!("maps with keys of {other}"))),
        },
        _ => return Err(Refusal::new("sequences or maps within others")),
    };
    Ok((TensorType { kind, ..inner }, None))
}

impl Decoder<'_> {
    pub fn declared(&mut self, message: Span) -> Decoded<Declared> {
        let (mut name, mut typed) = (String::new(), Ok(Default::default()));
        self.each_field(message, |this, field| match field.number {
            1 => this.reader.text(&field).map(|text| name = text),
            2 => this.value_type(field.span()?, 0).map(|read| typed = read),
            _ => Ok(()),
        })?;
        let narrow = typed.as_ref().ok().and_then(|(_, narrow)| *narrow);
        Ok(Declared { name, tensor_type: typed.map(|(declared, _)| declared), narrow })
    }

    fn value_type(&mut self, message: Span, depth: usize) -> Decoded<Typed> {
        let mut typed = Ok(Default::default());
        self.each_field(message, |this, outer| {
            typed = match outer.number {
                1 => this.tensor_type(outer.span()?)?,
                4 | 5 | 9 if depth == DEEPEST => Err(Refusal::new("sequences or maps within others")),
                4 | 5 | 9 => {
                    let (mut keys, mut inner) = (0, Ok(Default::default()));
                    this.each_field(outer.span()?, |this, field| match (outer.number, field.number) {
                        (5, 1) => field.int().map(|number| keys = number),
                        (5, 2) | (_, 1) => this.value_type(field.span()?, depth + 1).map(|read| inner = read),
                        _ => Ok(()),
                    })?;
                    container(outer.number, keys, inner)
                }
                7 => Err(Refusal::new("opaque values")),
                8 => Err(Refusal::new("sparse inputs and outputs")),
                _ => return Ok(()),
            };
            Ok(())
        })?;
        Ok(typed)
    }

    fn tensor_type(&mut self, message: Span) -> Decoded<Typed> {
        let (mut number, mut shape) = (0, None::<Vec<Dimension>>);
        self.each_field(message, |this, field| match field.number {
            1 => field.int().map(|value| number = value),
            2 => {
                let shape = shape.get_or_insert_default();
                this.each_field(field.span()?, |this, field| match field.number {
                    1 => this.dimension(field.span()?).map(|dimension| shape.push(dimension)),
                    _ => Ok(()),
                })
            }
            _ => Ok(()),
        })?;
        let narrow = narrow_type(number);
        let dtype = if narrow.is_some() { Some(Ok(DType::U8)) } else { (number != 0).then(|| element_type(number)) };
        Ok(dtype.transpose().map(|dtype| (TensorType { dtype, shape, ..TensorType::default() }, narrow)))
    }

    fn dimension(&mut self, message: Span) -> Decoded<Dimension> {
        let mut dimension = Dimension::Free(String::new());
        self.each_field(message, |this, field| {
            match field.number {
                // Some exporters write -1 for a free one.
                1 => usize::try_from(field.int()?).into_iter().for_each(|size| dimension = Dimension::Fixed(size)),
                2 => dimension = Dimension::Free(this.reader.text(&field)?),
                _ => {}
            }
            Ok(())
        })?;
        Ok(dimension)
    }
}
