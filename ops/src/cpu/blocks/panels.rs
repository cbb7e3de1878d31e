//! Block weights in the order in which the kernels read them. A level of 4 bits still takes 4 bits.

use std::ops::Range;

use ringmail_devices::{DType, Recipe, Tensor, TensorError, TensorInternals, bf16, f16};

use super::stored::{BlockWeights, Blocks, ZeroPoints};
use crate::OpResult;
use crate::cpu::dense::compact::Compact;
use crate::cpu::dense::scratch::with_scratch;
use crate::cpu::dense::team::Team;
use crate::cpu::simd::halves::Stored;
use crate::cpu::simd::{Level, Vector, dispatch, prefetch};

/// How many columns a panel has. Panels of floats have as many.
pub(super) const PANEL: usize = 16;
/// How many steps of a sum one word holds, at four bits each and from the lowest bits up.
pub(super) const WORD_STEPS: usize = 8;
/// AVX2 adds up a run in halves of 16 bits, which 16 products of 15 and 127 cannot overflow.
pub(super) const LONG_RUN: usize = 32;
pub(super) const SHORT_RUN: usize = 16;
/// How many runs ahead the weights are asked for.
pub(super) const AHEAD: usize = 8;

/// One word for each column of a panel.
pub(super) type Words = [u32; PANEL];
/// One float for each.
pub(super) type Line = [f32; PANEL];

/// Levels of 8 bits lie in two planes, the low halves and then the high ones, so that one kernel serves all widths.
#[derive(Clone)]
pub(crate) struct BlockPanels {
    pub blocks: Blocks,
    /// By strand, panel, plane, run and column.
    words: Tensor,
    /// These two are by panel, block and column, and in 16 bits if that loses nothing.
    scales: Tensor,
    zero_points: Option<Tensor>,
}

/// Scales or zero points, by panel, block and column.
#[derive(Clone, Copy)]
enum PerBlock<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
}

impl<'a> PerBlock<'a> {
    fn of(all: &'a Tensor) -> OpResult<PerBlock<'a>> {
        Ok(match all.dtype() {
            DType::BF16 => PerBlock::Bf16(all.as_slice()?),
            DType::F16 => PerBlock::F16(all.as_slice()?),
            _ => PerBlock::F32(all.as_slice()?),
        })
    }

    /// Fills `lines` with those of a panel.
    #[inline]
    fn widen(self, level: Level, panel: usize, lines: &mut [Line]) {
        dispatch!(level, V => match self {
            PerBlock::F32(all) => widen::<V, _>(all, panel, lines),
            PerBlock::Bf16(all) => widen::<V, _>(all, panel, lines),
            PerBlock::F16(all) => widen::<V, _>(all, panel, lines),
        });
    }
}

#[inline(always)]
fn widen<V: Vector, S: Stored>(all: &[S], panel: usize, lines: &mut [Line]) {
    let len = lines.len() * PANEL;
    for (stored, line) in all[panel * len..][..len].as_chunks::<PANEL>().0.iter().zip(lines) {
        prefetch(stored.as_ptr().wrapping_add(len).cast());
        for column in (0..PANEL).step_by(V::LANES) {
            // SAFETY: a panel is a number of vectors across.
            unsafe { S::load::<V>(stored.as_ptr().add(column)).store(line.as_mut_ptr().add(column)) };
        }
    }
}

/// The weights of some columns. Those past the last column of the matrix are zeros.
pub(super) struct Panel<'a> {
    pub blocks: &'a Blocks,
    pub low: Plane<'a>,
    /// Only levels of 8 bits have this.
    pub high: Option<Plane<'a>>,
    /// These two have a line for each block.
    pub scales: &'a [Line],
    pub zero_points: &'a [Line],
}

/// How many steps make a run: those that a kernel takes at a time. Each block is a number of runs.
#[inline]
pub(super) fn run_len(block: usize) -> usize {
    if block.is_multiple_of(LONG_RUN) { LONG_RUN } else { SHORT_RUN }
}

/// Four bits of each weight of a panel.
#[derive(Clone, Copy)]
pub(super) struct Plane<'a> {
    /// From the first run of the first strand to the last of the last.
    pub words: &'a [Words],
    pub runs: usize,
    /// How far apart the words of a run are.
    pub stride: usize,
}

impl<'a> Plane<'a> {
    /// The words of a run, in order.
    #[inline(always)]
    pub fn run(self, run: usize) -> impl Iterator<Item = &'a Words> {
        self.words[run..].iter().step_by(self.stride)
    }
}

/// The dimensions of packed words. Each word of a run lies in a strand of its own, since a processor reads several streams
/// half as fast again as one.
#[derive(Clone, Copy)]
struct Strands {
    count: usize,
    panels: usize,
    planes: usize,
    runs: usize,
}

impl Strands {
    fn of(blocks: &Blocks) -> Strands {
        let (len, planes) = (run_len(blocks.block), blocks.bits.div_ceil(4));
        let runs = blocks.count() * (blocks.block / len);
        Strands { count: len / WORD_STEPS, panels: blocks.lines.div_ceil(PANEL), planes, runs }
    }

    #[inline]
    fn plane(self, words: &[u32], panel: usize, plane: usize) -> Plane<'_> {
        let Strands { count, panels, planes, runs } = self;
        let stride = panels * planes * runs;
        Plane {
            words: &words.as_chunks().0[(panel * planes + plane) * runs..][..(count - 1) * stride + runs],
            runs,
            stride,
        }
    }
}

/// The word of a plane with this number, from the levels of a line.
fn gather_word(blocks: &Blocks, levels: &[u8], plane: usize, word: usize) -> u32 {
    if blocks.bits == 4 {
        return u32::from_le_bytes(levels.as_chunks().0[word]);
    }
    let nibble = |step| u32::from(blocks.level(levels, word * WORD_STEPS + step) >> (4 * plane) & 15);
    (0..WORD_STEPS).fold(0, |word, step| word | nibble(step) << (4 * step))
}

/// What `number` gives for each line and block, in the order of panels.
fn per_block(team: Team<'_>, blocks: Blocks, number: impl Fn(usize, usize) -> f32 + Sync) -> OpResult<Tensor> {
    let mut all = team.floats(&[blocks.lines.div_ceil(PANEL), blocks.count(), PANEL])?;
    team.share_rows(all.as_mut_slice()?, PANEL, 8 * PANEL, &|first, rows: &mut [f32]| {
        for (row, numbers) in (first..).zip(rows.chunks_mut(PANEL)) {
            let (panel, block) = (row / blocks.count(), row % blocks.count());
            for (line, to) in (panel * PANEL..).zip(numbers) {
                *to = if line < blocks.lines { number(line, block) } else { 0.0 };
            }
        }
    })?;
    Ok(all)
}

impl BlockPanels {
    /// Each line of the weights has whole blocks.
    pub fn new(team: Team<'_>, weights: BlockWeights<'_>) -> OpResult<BlockPanels> {
        let blocks = weights.blocks;
        let Strands { count, panels, planes, runs } = Strands::of(&blocks);
        let mut words = team.tensor(DType::U32, &[count, panels, planes, runs, PANEL])?;
        team.share_rows(words.as_mut_slice()?, runs * PANEL, 8 * runs * PANEL, &|first, rows: &mut [u32]| {
            for (row, words) in (first..).zip(rows.chunks_mut(runs * PANEL)) {
                let (strand, panel, plane) = (row / planes / panels, row / planes % panels, row % planes);
                for (column, line) in (panel * PANEL..).take(PANEL).enumerate() {
                    let levels = (line < blocks.lines).then(|| weights.line(line));
                    for (run, to) in words.as_chunks_mut::<PANEL>().0.iter_mut().enumerate() {
                        to[column] =
                            levels.map_or(0, |levels| gather_word(&blocks, levels, plane, run * count + strand));
                    }
                }
            }
        })?;
        let scales = per_block(team, blocks, |line, block| weights.scale(line, block))?;
        let zero_points = match weights.zero_points {
            ZeroPoints::Middle => None,
            _ => Some(per_block(team, blocks, |line, block| weights.zero_point(line, block))?),
        };
        Ok(BlockPanels { blocks, words, scales, zero_points })
    }

    /// The same with less to read, for weights that serve many runs.
    pub fn narrowed(self) -> BlockPanels {
        let narrow = |floats: Tensor| match floats.as_slice().ok().and_then(Compact::in_halves) {
            Some(Compact::Halves(halves)) => halves.settled(),
            _ => floats.settled(),
        };
        let BlockPanels { blocks, words, scales, zero_points } = self;
        BlockPanels { blocks, words: words.settled(), scales: narrow(scales), zero_points: zero_points.map(narrow) }
    }

    /// Calls `work` with each of these panels, after its number.
    #[inline]
    pub(super) fn for_each(
        &self,
        level: Level,
        panels: Range<usize>,
        mut work: impl FnMut(usize, &Panel<'_>) -> OpResult,
    ) -> OpResult {
        let (blocks, count, strands) = (&self.blocks, self.blocks.count(), Strands::of(&self.blocks));
        let (words, all_scales) = (self.words.as_slice()?, PerBlock::of(&self.scales)?);
        let all_zero_points = self.zero_points.as_ref().map(PerBlock::of).transpose()?;
        with_scratch(2 * count * PANEL, |lines| {
            let (scales, zero_points) = lines.as_chunks_mut().0.split_at_mut(count);
            zero_points.fill([blocks.middle(); PANEL]);
            for panel in panels {
                all_scales.widen(level, panel, scales);
                all_zero_points.into_iter().for_each(|all| all.widen(level, panel, zero_points));
                let (low, high) =
                    (strands.plane(words, panel, 0), (strands.planes > 1).then(|| strands.plane(words, panel, 1)));
                work(panel, &Panel { blocks, low, high, scales, zero_points })?;
            }
            OpResult::Ok(())
        })
    }
}

/// The levels as the model stored them.
impl Recipe for BlockPanels {
    fn make(&self) -> Result<Tensor, TensorError> {
        let Blocks { bits, lines, line_bytes, .. } = self.blocks;
        let (words, strands) = (self.words.as_slice()?, Strands::of(&self.blocks));
        let mut levels = Tensor::zeros(DType::U8, [lines, line_bytes])?;
        for (line, bytes) in levels.as_mut_slice::<u8>()?.chunks_mut(line_bytes).enumerate() {
            for number in 0..strands.planes {
                let plane = strands.plane(words, line / PANEL, number);
                let nibbles = |words: &Words| {
                    let word = words[line % PANEL];
                    (0..WORD_STEPS).map(move |step| (word >> (4 * step)) as u8 & 15)
                };
                for (position, nibble) in (0..plane.runs).flat_map(|run| plane.run(run)).flat_map(nibbles).enumerate() {
                    bytes[position * bits / 8] |= nibble << (4 * number + position * bits % 8);
                }
            }
        }
        Ok(levels)
    }
}
