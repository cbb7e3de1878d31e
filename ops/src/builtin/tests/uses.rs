//! Large uses of every built-in op, for the tests that stop them and that refuse them memory.

use std::collections::BTreeSet;
use std::sync::Arc;

use ringmail_devices::{Map, Tensor, Value};

use super::case::{Case, REGISTRY};
use super::notation::rows;
use crate::builtin::sequences::list::Sequence;
use crate::{Host, Op, OpResult, exec};

/// Enough parts for the list of them to be a large allocation.
const SEQUENCE_LEN: usize = 300;

/// One use of an op, ready to run.
pub struct Use {
    pub name: String,
    pub op_type: String,
    pub op: Arc<dyn Op>,
    pub inputs: Vec<Value>,
    pub outputs: usize,
}

impl Use {
    /// The uses in a table. A row may name several types, with slashes between them.
    pub fn all_in(table: &'static str) -> impl Iterator<Item = (&'static str, Use)> {
        rows(table).flat_map(|(line, row)| {
            let (types, args) = row.op.split_once(' ').unwrap_or((row.op, ""));
            types.split('/').map(move |op_type| {
                let name = format!("{op_type} {args} {}", &line[row.op.len()..]);
                (line, Use::new(name, Case::new(&format!("{op_type} {args}"), row.inputs.clone(), row.outputs)))
            })
        })
    }

    fn new(name: String, case: Case) -> Use {
        let op = case.create().unwrap_or_else(|error| panic!("{name}: {error}")).0;
        let mut inputs: Vec<_> = case.inputs.iter().cloned().map(Value::from).collect();
        if ["SequenceInsert", "SequenceErase", "SequenceAt", "SequenceLength", "ConcatFromSequence"]
            .contains(&&*case.op_type)
        {
            inputs[0] = Value::new(Sequence::new(vec![case.inputs[0].clone(); SEQUENCE_LEN]).unwrap());
        }
        if ["CastMap", "DictVectorizer"].contains(&&*case.op_type) {
            inputs[0] = Value::new(Map::new(case.inputs[0].clone(), case.inputs[0].clone()).unwrap());
        }
        Use { name, op_type: case.op_type, op, inputs, outputs: case.outputs }
    }

    pub fn run(&self, host: &dyn Host) -> OpResult<Vec<Value>> {
        exec::call(&*self.op, 0, &self.inputs, self.outputs, host)
    }
}

pub fn large_uses() -> impl Iterator<Item = Use> {
    Use::all_in(include_str!("large.txt")).map(|(_, found)| found)
}

/// Whether two runs gave the same bits.
pub fn are_same(left: &[Value], right: &[Value]) -> bool {
    let tensors = |values: &[Value]| -> Vec<Tensor> {
        let sequences = values.iter().filter_map(Value::get::<Vec<Tensor>>).flatten();
        values.iter().filter_map(Value::as_tensor).chain(sequences).cloned().collect()
    };
    let (left, right) = (tensors(left), tensors(right));
    let is_same = |(a, b): (&Tensor, &Tensor)| a == b || a.as_bytes().is_ok_and(|bytes| b.as_bytes() == Ok(bytes));
    left.len() == right.len() && left.iter().zip(&right).all(is_same)
}

#[test]
fn every_op_type_has_a_large_use() {
    let covered: BTreeSet<_> = large_uses().map(|found| found.op_type).collect();
    let missing: Vec<_> = REGISTRY.iter().map(|(name, _)| name).filter(|&name| !covered.contains(name)).collect();
    assert!(missing.is_empty(), "{missing:?} need a row in ops/src/builtin/tests/large.txt");
}
