//! Attention that never writes out its scores.

use ringmail_devices::PageTable;
use ringmail_devices::queue::DevicePtr;
use smallvec::SmallVec;

use super::launch::{Grid, NULL, Operands, launch, source};
use super::pages::table_arg;
use ringmail_ops::builtin::nn::attention_plan::{AttentionPlan, Factor, Sequence, Stage, Step, Strided, Window};
use ringmail_ops::{GpuContext, OpError, OpResult};

pub(crate) const SOURCE: &str = source!("pages.cuh", "attention.cu");

// These follow attention.cu.
/// How many factors and steps there may be, together with the plan's own scale.
pub(crate) const MOST_STEPS: usize = 10;
const SLICE: usize = 128;
const KEY_GRAIN: usize = 128;
const TILE_THREADS: usize = 256;
const ROW_THREADS: usize = 512;
const STEP_WORDS: usize = 8;
type Problem = [u64; 84 + MOST_STEPS * STEP_WORDS];

/// Up to this many queries each get blocks of their own, as a tile would be mostly empty.
const FEW_QUERIES: usize = 4;
/// About how many blocks keep a large card busy. It is a constant so that the order of sums follows from shapes alone.
const ENOUGH_BLOCKS: usize = 128;
/// Cutting up fewer keys than this, or into more parts, would not repay the kernel that joins them.
const FEWEST_KEYS_TO_CUT: usize = 2 * KEY_GRAIN + 1;
const MOST_PARTS: usize = 32;
/// Longer parts would lose too much to rounding.
const LONGEST_PART: usize = 1 << 16;

/// How the work is cut among blocks.
struct Cut {
    /// The queries of a block.
    rows: usize,
    blocks: usize,
    parts: usize,
    part_len: usize,
}

impl Cut {
    fn of(&AttentionPlan { batch, heads, queries, keys, width, .. }: &AttentionPlan) -> Cut {
        let blocks = |rows: usize| batch * heads * queries.div_ceil(rows) * width.div_ceil(SLICE);
        let rows = match queries {
            ..=FEW_QUERIES => 1,
            _ if queries > 32 && blocks(64) >= ENOUGH_BLOCKS => 64,
            _ => 16,
        };
        let wanted = match keys {
            FEWEST_KEYS_TO_CUT.. => (ENOUGH_BLOCKS / blocks(rows).max(1)).clamp(1, MOST_PARTS),
            _ => 1,
        };
        let part_len = keys.div_ceil(wanted).clamp(1, LONGEST_PART).next_multiple_of(KEY_GRAIN);
        let parts = if blocks(rows) == 0 { 1 } else { keys.div_ceil(part_len).max(1) };
        Cut { rows, blocks: blocks(rows) * parts, parts, part_len }
    }
}

/// The kernels' `Kind`.
enum Kind {
    Multiply,
    Divide,
    Cap,
    Add,
    FillWhereFalse,
    FillWhereTrue,
}

/// The kernels' `Problem`, as far as it has been written.
struct Words<'a, 'c> {
    cx: &'a GpuContext<'c>,
    words: SmallVec<[u64; 256]>,
}

impl Words<'_, '_> {
    fn sizes(&mut self, sizes: &[usize]) {
        self.words.extend(sizes.iter().map(|&size| size as u64));
    }

    fn pointer(&mut self, input: Option<usize>) -> OpResult {
        self.words.push(input.map_or(Ok(NULL), |input| self.cx.input_ptr(input))?.address());
        Ok(())
    }

    fn input(&mut self, strided: Option<Strided>) -> OpResult {
        self.pointer(strided.map(|it| it.input))?;
        self.sizes(&strided.unwrap_or_default().strides);
        Ok(())
    }

    fn output(&mut self, output: Option<(usize, [usize; 4])>) -> OpResult {
        self.words.push(output.map_or(Ok(NULL), |(index, _)| self.cx.optional_output(index))?.address());
        self.sizes(&output.unwrap_or_default().1);
        Ok(())
    }

    fn sequence(&mut self, &Sequence { fresh, past, joined, dims }: &Sequence) -> OpResult {
        for part in [past.map(|(past, _)| past), Some(fresh)] {
            self.input(part)?;
            let table =
                |part: Strided| OpResult::Ok(table_arg(self.cx.input(part.input)?, self.cx.input_ptr(part.input)?));
            self.words.extend(part.map_or(Ok([0; 3]), table)?);
        }
        self.output(joined)?;
        let output = joined.map(|(index, _)| index).filter(|&index| index < self.cx.output_count());
        let table = |index| OpResult::Ok(table_arg(self.cx.output(index)?, self.cx.output_ptr(index)?));
        self.words.extend(output.map_or(Ok([0; 3]), table)?);
        self.sizes(&[past.map_or(0, |(_, rows)| rows)]);
        self.sizes(&dims);
        Ok(())
    }

    fn step(&mut self, kind: Kind, mask: Option<Strided>, on_device: Option<usize>, number: f32) -> OpResult {
        self.words.push(kind as u64);
        self.input(mask)?;
        self.pointer(on_device)?;
        self.words.push(number.to_bits().into());
        Ok(())
    }

    fn steps(&mut self, plan: &AttentionPlan) -> OpResult {
        // Factors are multiplied together once, and steps are taken for each score.
        let scales = plan.steps.iter().take_while(|step| matches!(step, Step::Scale(_))).count();
        let (factors, count) = (1 + plan.factors.len() + scales, 1 + plan.factors.len() + plan.steps.len());
        self.sizes(&[factors, count]);
        self.step(Kind::Multiply, None, None, plan.scale)?;
        for step in plan.factors.iter().copied().map(Step::Scale).chain(plan.steps.iter().copied()) {
            match step {
                Step::Scale(Factor { input, divides }) => {
                    self.step(if divides { Kind::Divide } else { Kind::Multiply }, None, Some(input), 0.0)
                }
                Step::Cap(limit) => self.step(Kind::Cap, None, None, limit),
                Step::Add(bias) => self.step(Kind::Add, Some(bias), None, 0.0),
                Step::Fill { mask, when, value } => {
                    let kind = if when { Kind::FillWhereTrue } else { Kind::FillWhereFalse };
                    self.step(kind, Some(mask), value, f32::NEG_INFINITY)
                }
            }?;
        }
        self.words.extend(std::iter::repeat_n(0, MOST_STEPS.saturating_sub(count) * STEP_WORDS));
        Ok(())
    }
}

fn problem(
    cx: &GpuContext<'_>,
    plan: &AttentionPlan,
    sequences: &[Sequence; 2],
    cut: &Cut,
    partial: DevicePtr,
) -> OpResult<Problem> {
    let (mut words, [by_batch, by_head, by_query]) = (Words { cx, words: SmallVec::new() }, plan.strides);
    words.sizes(&[plan.batch, plan.heads, plan.group, plan.queries, plan.zeroed as usize]);
    words.input(Some(plan.query))?;
    words.output(Some((0, [by_batch, by_head, by_query, 1])))?;
    sequences.iter().try_for_each(|sequence| words.sequence(sequence))?;
    let window = plan.window.unwrap_or(Window {
        covered: plan.keys,
        past: 0,
        lengths: None,
        reach: [None; 2],
        pads_queries: false,
    });
    words.pointer(window.lengths)?;
    words.sizes(&[window.covered, window.past, window.pads_queries.into()]);
    words.words.extend(window.reach.map(|reach| reach.unwrap_or(-1).cast_unsigned()));
    words.steps(plan)?;
    words.sizes(&[cut.parts, cut.part_len]);
    words.words.push(partial.address());
    words.words[..].try_into().map_err(|_| OpError::new("has more scales and masks than a GPU can follow"))
}

/// Sets output 0 and the outputs of the keys and values. `scores` is a further output, and the stage that it gets.
pub(crate) fn attend(
    cx: &mut GpuContext<'_>,
    (plan, sequences): &(AttentionPlan, [Sequence; 2]),
    scores: Option<(usize, Stage)>,
) -> OpResult {
    let (cut, count) = (Cut::of(plan), cx.output(0)?.len());
    let partial = if cut.parts > 1 { cx.floats(&[count / plan.width, cut.parts, 2 + plan.width])? } else { NULL };
    let problem = problem(cx, plan, sequences, &cut, partial)?;

    // Further blocks join the keys and values to their pasts.
    let copied = |&Sequence { past, joined, dims: [.., rows, _], .. }: &Sequence| {
        let all = cx.output(joined?.0).ok()?.len();
        let in_pages = past.filter(|(past, _)| cx.input(past.input).is_ok_and(|it| PageTable::of(it).is_some()));
        Some(all - in_pages.map_or(0, |(_, past)| all / rows * past))
    };
    let threads = if cut.rows == 1 { ROW_THREADS } else { TILE_THREADS };
    let copiers = sequences.iter().filter_map(copied).map(|len| len.div_ceil(4 * threads)).max().unwrap_or(0);
    let grid = Grid::blocks(cut.blocks + copiers, threads);
    match cut.rows {
        1 => launch!(cx, grid, attend_by_1(problem)),
        16 => launch!(cx, grid, attend_by_16(problem)),
        _ => launch!(cx, grid, attend_by_64(problem)),
    }?;
    if cut.parts > 1 {
        launch!(cx, Grid::elements(count), join_attended(problem))?;
    }

    let Some((output, stage)) = scores else { return Ok(()) };
    let (stage, end) = match stage {
        Stage::Stepped(steps) => (0i32, 1 + plan.factors.len() + steps),
        Stage::Masked => (1, 0),
        Stage::Probabilities => (2, 0),
    };
    let grid = Grid::rows(cx.output(output)?.len() / plan.keys.max(1), plan.keys);
    launch!(cx, grid, write_scores(cx.output_ptr(output)?, problem, stage, end))
}
