//! The copy that a GPU makes of a tensor in pages, for a kernel that cannot follow their table.

use crate::{Op, OpContext, OpResult, ShapeContext};

/// Gives its input in one piece.
pub struct FromPages;

impl Op for FromPages {
    /// A simulated GPU has put the input in one piece already.
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        cx.set_output(0, cx.value(0)?.clone());
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output_like(0, 0)
    }
}
