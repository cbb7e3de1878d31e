//! One use of attention, as far as shapes tell it. The plain op and the fused one both come to this, on any device.

use ringmail_devices::Shape;
use smallvec::SmallVec;

use crate::cpu::dense::attention::{Attention, Grid, ScoreStep};
pub use crate::cpu::dense::attention::{Stage, Zeroed};
use crate::cpu::dense::past::Past;
use crate::cpu::dense::team::Team;
use crate::{Inputs, OpResult};

/// An input whose elements are indexed by batch, head, row and column. A stride of zero broadcasts.
#[derive(Clone, Copy, Default)]
pub struct Strided {
    pub input: usize,
    pub strides: [usize; 4],
}

/// A multiplication or division by an input that holds one number.
#[derive(Clone, Copy)]
pub struct Factor {
    /// Its index.
    pub input: usize,
    /// Whether it is a division.
    pub divides: bool,
}

/// Something done to the scores.
#[derive(Clone, Copy)]
pub enum Step {
    Scale(Factor),
    /// `limit * tanh(score / limit)`
    Cap(f32),
    Add(Strided),
    /// Where the mask equals `when`, puts the number in input `value`, or else minus infinity.
    Fill {
        mask: Strided,
        when: bool,
        value: Option<usize>,
    },
}

/// Which keys each query sees.
#[derive(Clone, Copy)]
pub struct Window {
    /// How many keys the masks cover. The others are hidden.
    pub covered: usize,
    /// The position of the first query, unless there are `lengths`.
    pub past: usize,
    /// The input that says how many keys each batch has. The queries are then the last of those.
    pub lengths: Option<usize>,
    /// How far a query sees backwards and forwards.
    pub reach: [Option<i64>; 2],
    /// Whether the first query is at position zero if there are fewer keys than queries.
    pub pads_queries: bool,
}

/// `softmax(steps(scale * query * key^T)) * value`.
pub struct AttentionPlan {
    pub batch: usize,
    pub heads: usize,
    /// How many consecutive heads share their keys and values.
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    /// The length of a query and of a key.
    pub depth: usize,
    /// The length of a value.
    pub width: usize,
    pub query: Strided,
    pub scale: f32,
    /// They multiply the scale.
    pub factors: SmallVec<[Factor; 2]>,
    pub steps: SmallVec<[Step; 2]>,
    pub window: Option<Window>,
    pub zeroed: Zeroed,
    /// The shape of output 0.
    pub shape: Shape,
    /// Its strides by batch, head and query.
    pub strides: [usize; 3],
}

/// The keys or the values where they lie, for a kernel that joins the new ones to the past ones itself.
#[derive(Clone, Copy)]
pub struct Sequence {
    pub fresh: Strided,
    /// The earlier positions, and how many they are.
    pub past: Option<(Strided, usize)>,
    /// The output that gets both, and its strides.
    pub joined: Option<(usize, [usize; 4])>,
    /// The batches, heads, positions and features of both together.
    pub dims: [usize; 4],
}

impl Strided {
    fn grid<'a, T: ringmail_devices::Element>(self, inputs: &'a Inputs<'_>) -> OpResult<Grid<'a, T>> {
        Ok(Grid { data: inputs.slice(self.input)?, strides: self.strides })
    }
}

impl Factor {
    fn value(self, inputs: &Inputs<'_>) -> OpResult<f32> {
        inputs.single::<f32>(self.input).map(|value| if self.divides { value.recip() } else { value })
    }
}

impl Step {
    fn with_elements<'a>(self, inputs: &'a Inputs<'_>) -> OpResult<ScoreStep<'a>> {
        Ok(match self {
            Step::Scale(factor) => ScoreStep::Scale(factor.value(inputs)?),
            Step::Cap(limit) => ScoreStep::Cap(limit),
            Step::Add(bias) => ScoreStep::Add(bias.grid(inputs)?),
            Step::Fill { mask, when, value } => {
                let value = value.map_or(Ok(f32::NEG_INFINITY), |index| inputs.single(index))?;
                ScoreStep::Fill { mask: mask.grid(inputs)?, when, value }
            }
        })
    }
}

impl Window {
    fn keys(&self, row: usize, queries: usize, length: Option<i128>) -> std::ops::Range<usize> {
        let first = length.map_or(self.past as i128, |length| length - queries as i128);
        let position = row as i128 + if self.pads_queries { first.max(0) } else { first };
        let limit = self.reach[1].map(|forwards| position + i128::from(forwards) + 1);
        let end = limit.into_iter().chain(length).fold(self.covered as i128, i128::min).max(0);
        let start = self.reach[0].map_or(0, |backwards| position - i128::from(backwards)).clamp(0, end);
        start as usize..end as usize
    }
}

impl AttentionPlan {
    /// How many scores there are.
    pub(crate) fn score_count(&self) -> usize {
        [self.heads, self.queries, self.keys].into_iter().fold(self.batch, usize::saturating_mul)
    }

    /// Does the work on the CPU, given all keys and values. No size may be zero.
    pub(crate) fn run(
        &self,
        inputs: &Inputs<'_>,
        team: Team<'_>,
        [key, value]: [Past<'_>; 2],
        out: &mut [f32],
        scores: Option<(Stage, &mut [f32])>,
    ) -> OpResult {
        let &AttentionPlan { batch, heads, group, queries, keys, depth, width, mut scale, zeroed, .. } = self;
        for factor in &self.factors {
            scale *= factor.value(inputs)?;
        }
        let mut steps = SmallVec::<[ScoreStep<'_>; 4]>::new();
        for step in &self.steps {
            steps.push(step.with_elements(inputs)?);
        }
        let lengths = self.window.and_then(|window| window.lengths).map(|index| inputs.slice::<i64>(index));
        let lengths = lengths.transpose()?;
        let visible = self.window.map(|window| {
            move |batch: usize, row: usize| window.keys(row, queries, lengths.map(|lengths| lengths[batch].into()))
        });
        let (query, steps, visible) = (self.query.grid(inputs)?, &steps[..], visible.as_ref().map(|it| it as _));
        Attention { batch, heads, group, queries, keys, depth, width, query, key, value, scale, steps, visible, zeroed }
            .run(team, out, self.strides, scores)
    }
}
