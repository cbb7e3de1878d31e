//! What the importer knows of a value ahead of inference, where that decides which ops stand for a node.

use std::collections::HashMap;

use ringmail_devices::{DType, Tensor};
use ringmail_ops::Arg;
use ringmail_ops::builtin::Narrow;

use super::proto::{Attribute, Attributes, Declared};
use super::tensor::widened;
use crate::{Dimension, OpDef};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Hint {
    /// The type whose bits its bytes hold, if tensors lack that.
    pub narrow: Option<Narrow>,
    /// Whether it may stand for nothing in a `Concat`, with a shape that says nothing.
    pub may_be_placeholder: bool,
    /// Whether, as a mask, it has either a length or a row of flags for each batch.
    pub is_row_mask: bool,
}

impl Hint {
    pub fn of_input(input: &Declared) -> Hint {
        let declared = input.tensor_type.clone().unwrap_or_default();
        let shape = declared.shape.as_deref().unwrap_or_default();
        // Tokens, masks and a decoder's past have free dimensions too, and must keep all that the planner knows of a join.
        let is_open = matches!(declared.dtype.map(widened), Some(DType::F32 | DType::F64))
            && matches!(shape.len(), 2 | 3)
            && shape.iter().all(|size| matches!(size, Dimension::Free(_)));
        let may_be_placeholder = is_open || shape.len() != 4 && shape.contains(&Dimension::Fixed(0));
        Hint { narrow: input.narrow, may_be_placeholder, is_row_mask: shape.len() == 2 }
    }

    pub fn of_weight(tensor: &Tensor, narrow: Option<Narrow>) -> Hint {
        Hint { narrow, may_be_placeholder: tensor.is_empty(), is_row_mask: false }
    }
}

/// Only the blobs of which something is known are listed.
#[derive(Default)]
pub(super) struct Hints(HashMap<String, Hint>);

/// The ops whose outputs hold elements of their first input, or of all, whatever the type.
const MOVERS: [&str; 12] = [
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
];

/// Whether the op does the same to the bits of a narrow type as to its values.
pub(super) fn ignores_types(full_name: &str) -> bool {
    MOVERS.contains(&full_name) || matches!(full_name, "Shape" | "Size")
}

impl Hints {
    pub fn of(&self, blob: &str) -> Hint {
        self.0.get(blob).copied().unwrap_or_default()
    }

    pub fn set(&mut self, blob: &str, hint: Hint) {
        if hint != Hint::default() && !blob.is_empty() {
            self.0.insert(blob.into(), hint);
        }
    }

    /// Notes what follows for the outputs of a node.
    pub fn follow(&mut self, full_name: &str, def: &OpDef, attributes: &Attributes<'_>) {
        let first = def.inputs.first().map(|input| self.of(input)).unwrap_or_default();
        let hint = match (full_name, &attributes[..]) {
            ("Identity", _) => first,
            ("Cast", _) => Hint { narrow: None, ..first },
            ("Constant", [(_, Attribute::Plain(Arg::Tensor(tensor)))]) => Hint::of_weight(tensor, None),
            ("ReduceSum" | "com.microsoft.EmbedLayerNormalization" | "com.microsoft.QEmbedLayerNormalization", _) => {
                Hint { is_row_mask: true, ..Hint::default() }
            }
            _ if first.narrow.is_some() && MOVERS.contains(&full_name) => {
                Hint { narrow: first.narrow, ..Hint::default() }
            }
            _ => return,
        };
        def.outputs.iter().for_each(|output| self.set(output, hint));
    }
}
