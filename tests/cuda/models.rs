//! Whole models.

use ringmail::testing::{Comparison, compare_kernels};

use crate::machine::{Machine, with_gpus};
use crate::transformer::{batches, block};

#[test]
fn a_transformer_block_gives_the_cpu_answers() {
    Machine::any().run(|| {
        let engine = with_gpus(1).build().unwrap();
        for ids in batches() {
            assert_eq!(compare_kernels(&engine, &block(), &[("ids", ids)], 1e-4).unwrap(), Comparison::Matched);
        }
    });
}
