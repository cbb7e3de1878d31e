//! The trace file: Chrome trace JSON, with all that a report needs under `otherData`. `docs/tracing.md` describes it.

mod read;
mod tracks;
mod write;

pub use read::read_chrome;
use serde::{Deserialize, Serialize};
pub use tracks::{Track, Tracks};
pub use write::write_chrome;

use crate::record::Recording;

const FORMAT: &str = "ringmail";
/// Version 1 has no parents, batches or ids of nets.
const VERSION: u64 = 2;

#[derive(Serialize, Deserialize)]
struct OtherData<Net, Run> {
    format: String,
    version: u64,
    engine: Recording,
    nets: Vec<Net>,
    /// Each run, after the place of its net.
    runs: Vec<(usize, Run)>,
}
