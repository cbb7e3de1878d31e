//! Layer and RMS normalisation, with the sum before them.

use ringmail_devices::DType;

use super::operands::{repeating_len, require};
use crate::checks::resolve_axis;
use crate::cpu::dense::rows::RowNorm;
use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::map_first;
use crate::cpu::product;
use crate::traits::{ByRows, Traits};
use crate::{Inputs, Op, OpContext, OpResult, ShapeContext};

/// The inputs are the tensor and, each optional, what is added to it first, the scale and the shift.
#[derive(Clone, Copy)]
pub struct Norm {
    /// The first axis of a row.
    pub axis: i64,
    /// How many axes a row has, if that is given. They must be the last.
    pub axis_count: Option<usize>,
    /// What is added to the variance.
    pub epsilon: f32,
    /// Whether the mean is subtracted.
    pub centres: bool,
}

impl Norm {
    /// The length of a row, if the other inputs hold whole rows that repeat.
    pub fn row_len(&self, inputs: &Inputs<'_>) -> OpResult<usize> {
        let shape = inputs.input_of(0, DType::F32)?.shape();
        let row = &shape[resolve_axis(self.axis, shape.len(), shape)?..];
        require(self.axis_count.is_none_or(|count| count == row.len()))?;
        let row_len = product(row);
        for index in 1..=3 {
            require(repeating_len(inputs, index, shape)?.is_none_or(|len| len >= row_len))?;
        }
        Ok(row_len)
    }
}

impl Op for Norm {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (row_len, &Norm { epsilon, centres, .. }) = (self.row_len(cx)?, self);
        map_first(cx, |cx, pass| {
            let floats = |index| cx.has_input(index).then(|| cx.slice(index)).transpose();
            let norm =
                RowNorm { row_len, epsilon, centres, residual: floats(1)?, scale: floats(2)?, shift: floats(3)? };
            norm.apply(Team::of(cx), pass, &mut [])
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        self.row_len(cx)?;
        cx.set_output_like(0, 0)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().by_rows(ByRows::Along(self.axis))
    }
}
