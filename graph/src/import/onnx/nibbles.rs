//! Tables of int4 or uint4 that only `GatherBlockQuantized` reads. They become the packed bytes that it also takes.

use std::collections::HashMap;

use ringmail_devices::{DType, Tensor, TensorError};

use super::proto::{Attribute, Graph, Node};

const UINT4: i64 = 21;
pub(super) const INT4: i64 = 22;

/// The attributes by which a gather is told what the bytes of its table no longer say.
pub(super) const IS_UNSIGNED: &str = "table_is_uint4";
pub(super) const ODD_WIDTH: &str = "table_width";

/// The type and the columns of a tensor, if it is a matrix of nibbles.
pub(super) fn form(type_number: i64, dims: &[i64]) -> Option<(i64, i64)> {
    if let (UINT4 | INT4, &[_, columns]) = (type_number, dims) { Some((type_number, columns)) } else { None }
}

fn is_gather(node: &Node) -> bool {
    node.op_type == "GatherBlockQuantized" && node.domain == "com.microsoft"
}

/// For each name that is read, whether only gathers read it, as a table or its zero points.
pub(super) fn gathered(graph: &Graph) -> HashMap<&str, bool> {
    let (mut uses, mut graphs) = (HashMap::new(), vec![graph]);
    while let Some(graph) = graphs.pop() {
        uses.extend(graph.outputs.iter().map(|output| (output.name.as_str(), false)));
        for node in &graph.nodes {
            for (index, name) in node.inputs.iter().enumerate() {
                *uses.entry(name.as_str()).or_insert(true) &= is_gather(node) && [0, 3].contains(&index);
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

/// Gives the gathers of these tables their attributes. Each table has its [`form`].
pub(super) fn tell_gathers(graph: &mut Graph, tables: &HashMap<String, (i64, i64)>) {
    let mut graphs = vec![graph];
    while let Some(graph) = graphs.pop() {
        for node in &mut graph.nodes {
            if let Some(&(type_number, columns)) = node.inputs.first().and_then(|name| tables.get(name)) {
                let told = [
                    (type_number == UINT4).then_some((IS_UNSIGNED, 1)),
                    (columns % 2 == 1).then_some((ODD_WIDTH, columns)),
                ];
                node.attributes
                    .extend(told.into_iter().flatten().map(|(name, it)| (name.into(), Attribute::Plain(it.into()))));
            }
            for (_, attribute) in &mut node.attributes {
                if let Attribute::Graph(body) = attribute {
                    graphs.push(body);
                }
            }
        }
    }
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
