//! Tables of int4 or uint4 that only `GatherBlockQuantized` reads. They become the packed bytes that it also takes.

use std::collections::HashMap;

use ringmail_devices::{DType, Tensor, TensorError};

use super::proto::{Attribute, Graph};

const UINT4: i64 = 21;
pub(super) const INT4: i64 = 22;

/// What gathers need of a tensor of nibbles, for its bytes to mean the same.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// Absent zero points are 0 for uint4, but 8 for packed bytes.
    sign: bool,
    /// A table's rows cannot be padded, as its zero points' can.
    whole_bytes: bool,
}

impl Needs {
    pub fn are_met(self, type_number: i64, dims: &[i64]) -> bool {
        let has_type = type_number == INT4 || type_number == UINT4 && !self.sign;
        has_type && matches!(dims, [_, columns] if !self.whole_bytes || columns % 2 == 0)
    }
}

/// The needs of each name that only gathers read, as a table or its zero points.
pub(super) fn gathered(graph: &Graph) -> HashMap<&str, Option<Needs>> {
    let (mut uses, mut graphs) = (HashMap::new(), vec![graph]);
    while let Some(graph) = graphs.pop() {
        uses.extend(graph.outputs.iter().map(|output| (output.name.as_str(), None)));
        for node in &graph.nodes {
            let is_gather = node.op_type == "GatherBlockQuantized" && node.domain == "com.microsoft";
            let has_zero_points = node.inputs.get(3).is_some_and(|name| !name.is_empty());
            for (index, name) in node.inputs.iter().enumerate() {
                let own = Needs { sign: !has_zero_points, whole_bytes: index == 0 };
                let own = (is_gather && [0, 3].contains(&index)).then_some(own);
                let all = uses.entry(name.as_str()).or_insert(own);
                *all = all.zip(own).map(|(all, own)| Needs {
                    sign: all.sign || own.sign,
                    whole_bytes: all.whole_bytes || own.whole_bytes,
                });
            }
            for (_, attribute) in &node.attributes {
                if let Attribute::Graph(body) = attribute {
                    graphs.push(body);
                }
            }
        }
    }
    uses
}

/// A matrix of nibbles, made unsigned, with each row starting on a byte.
pub(super) fn in_rows(packed: &[u8], [rows, columns]: [usize; 2], is_signed: bool) -> Result<Tensor, TensorError> {
    let mut matrix = Tensor::zeros(DType::U8, [rows, columns.div_ceil(2)])?;
    let nibble = |at: usize| (packed[at / 2] >> (at % 2 * 4) & 15) ^ if is_signed { 8 } else { 0 };
    for (row, bytes) in matrix.as_mut_slice::<u8>()?.chunks_mut(columns.div_ceil(2).max(1)).enumerate() {
        (0..columns).for_each(|column| bytes[column / 2] |= nibble(row * columns + column) << (column % 2 * 4));
    }
    Ok(matrix)
}
