//! The command line's contract: flags, JSON keys, exit statuses and messages.

mod bench;
mod containers;
mod errors;
#[path = "../../../tests/support/extras.rs"]
mod extras;
mod folder;
#[cfg(feature = "generate")]
mod generate;
mod inspect;
mod list;
mod manual;
mod overwriting;
mod page;
mod placement;
mod plan;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod trace;

const ADD: &str = "op { type: 'Add' input: ['x', 'w'] output: 'sum' } op { type: 'Relu' input: 'sum' output: 'y' }";
const INIT: &str =
    "op { type: 'GivenTensorFill' output: 'w' arg { name: 'shape' ints: 2 } arg { name: 'values' floats: [1, -5] } }";
const FAILING: &str = "op { type: 'Spin' name: 'doomed' output: 'a' arg { name: 'fail' i: 1 } }";
