//! Products of bytes with packed weights. A convolution is one whose rows are its windows.
//!
//! The instructions multiply unsigned bytes by signed ones, so zero points are taken off afterwards:
//! `Σ (a - za)(b - zb) = Σ ab - za Σ (b - zb) - zb Σ a`.

use std::mem::MaybeUninit;
use std::ops::Range;

use ringmail_devices::fallible;

use super::Bytes;
use super::finish::Sums;
use super::panels::BytePanels;
use super::rows::{Rows, floor_of};
use super::tile::{Block, PANEL, TILE_ROWS};
use super::windows::Windows;
use crate::OpResult;
use crate::cpu::dense::team::{Team, even_part};
use crate::cpu::simd::{Level, dispatch};

/// The most rows that go through all panels together.
const BLOCK_ROWS: usize = 9 * TILE_ROWS;
/// The most columns whose sums are finished together.
pub(crate) const STRIP: usize = 8 * PANEL;
/// With this many blocks of rows for each thread, the columns need not be shared out.
const BLOCKS_PER_THREAD: usize = 6;

/// Takes finished sums. It gets each element once.
pub(crate) type TakeSums<'a> = dyn Fn(Sums<'_>) + Sync + 'a;

/// Multiplies each group of channels by its matrix of `b`, and adds any bias. The results lie side by side.
pub(crate) fn multiply(
    team: Team<'_>,
    a: Windows<'_>,
    b: &BytePanels,
    bias: Option<&[i32]>,
    take: &TakeSums<'_>,
) -> OpResult {
    if a.count() == 0 || b.matrices * b.columns == 0 {
        return Ok(());
    }
    assert!(a.taps() * (a.channels / b.matrices) == b.depth);
    let initial = first_sums(a.images, &b.totals, bias, [b.columns, b.columns.next_multiple_of(PANEL)])?;
    // What the floor takes off the rows is made up for by the sums of the packed weights.
    let (floor, mut floored) = (i32::from(floor_of(&a, b)), Vec::new());
    if floor != 0 {
        floored = fallible::collect(initial.iter().copied())?;
        subtract(&mut floored, -floor, &b.totals);
        subtract(&mut floored, (-floor).wrapping_mul(b.depth as i32), &b.zero_points);
    }
    Product { a, b, weights: b.weights()?, initial: &initial, floored: &floored, take }.share(team)
}

/// What each sum starts from: any bias, less the first zero point times the total of its weights.
///
/// The bias has `columns` numbers for each matrix, and the totals have `width`.
pub(super) fn first_sums(
    images: Bytes<'_>,
    totals: &[i32],
    bias: Option<&[i32]>,
    [columns, width]: [usize; 2],
) -> OpResult<Vec<i32>> {
    let zero = i32::from(images.unsigned_zero(0));
    let mut sums = fallible::collect(totals.iter().map(|total| total.wrapping_mul(-zero)))?;
    for (sums, bias) in sums.chunks_mut(width).zip(bias.unwrap_or_default().chunks(columns)) {
        sums.iter_mut().zip(bias).for_each(|(sum, &bias)| *sum = sum.wrapping_add(bias));
    }
    Ok(sums)
}

struct Product<'a> {
    a: Windows<'a>,
    b: &'a BytePanels,
    weights: &'a [i8],
    /// What the sums of each column of each panel start from, given the first row's zero point.
    initial: &'a [i32],
    /// The same for rows that are counted from a floor.
    floored: &'a [i32],
    take: &'a TakeSums<'a>,
}

impl Product<'_> {
    fn share(&self, team: Team<'_>) -> OpResult {
        let (count, &BytePanels { matrices, depth, columns, .. }) = (self.a.count(), self.b);
        let blocks = count.div_ceil(block_rows(depth));
        let (panels, height) = (columns.div_ceil(PANEL), count.div_ceil(blocks));
        let (Team { level, stop, .. }, panel_cycles) = (team, height * (depth + 16) / 2);
        let fill = |rows: &mut Rows, item: usize| {
            rows.fill(level, &self.a, self.b, even_part(count, blocks, item / matrices), item % matrices)
        };

        if blocks * matrices >= BLOCKS_PER_THREAD * team.threads() {
            return team.share_among_teams(blocks * matrices, panels * panel_cycles, &|team, items| {
                let mut rows = Rows::new(team, self.b, height)?;
                stop.in_stretches(items, panels * panel_cycles, |mut items| {
                    items.try_for_each(|item| {
                        fill(&mut rows, item)?;
                        stop.in_stretches(0..panels, panel_cycles, |panels| {
                            self.multiply(level, &rows, item % matrices, panels)
                        })
                    })
                })
            });
        }

        // Several threads will need each row, so all are gathered first.
        let mut all = (0..blocks * matrices).map(|_| Rows::new(team, self.b, height)).collect::<OpResult<Vec<_>>>()?;
        team.share_rows(&mut all, 1, height * depth / 8, &|first, some| {
            (first..).zip(some).try_for_each(|(item, rows)| fill(rows, item))
        })?;
        // Pairs of panels, so that two threads seldom write to one cache line.
        let pairs = panels.div_ceil(2);
        team.share(all.len() * pairs, 2 * panel_cycles, &|mut items| {
            while !items.is_empty() {
                let (item, first) = (items.start / pairs, items.start % pairs);
                let count = items.len().min(pairs - first);
                self.multiply(level, &all[item], item % matrices, 2 * first..panels.min(2 * (first + count)))?;
                items.start += count;
            }
            OpResult::Ok(())
        })
    }

    /// Multiplies some rows by some panels of one matrix.
    fn multiply(&self, level: Level, rows: &Rows, matrix: usize, panels: Range<usize>) -> OpResult {
        let (b, depth, (a, stride)) = (self.b, self.b.depth.next_multiple_of(4), rows.words()?);
        let origin = matrix * b.columns.next_multiple_of(PANEL);
        let initial = if rows.floor == 0 { self.initial } else { self.floored };
        let mut room = Room([MaybeUninit::uninit(); _]);
        for first in panels.clone().step_by(STRIP / PANEL).map(|panel| panel * PANEL) {
            let packed = origin + first..origin + (first + STRIP).min(panels.end * PANEL);
            let (weights, initial) =
                (&self.weights[packed.start * depth..packed.end * depth], &initial[packed.clone()]);
            let are_short = b.are_short.get(packed.start / PANEL * (depth / 8)..).unwrap_or_default();
            let block = Block { a, stride, high_bits: &rows.high_bits, b: weights, depth, are_short, initial };
            let sums = block.run(rows.method, &mut room.0[..rows.numbers.len() * packed.len()]);
            if self.a.images.zero_points.len() > 1 || !b.zero_points.is_empty() {
                dispatch!(level, V => self.correct(sums, rows, packed.clone()));
            }
            let columns = matrix * b.columns + first..matrix * b.columns + b.columns.min(first + packed.len());
            (self.take)(Sums { rows: rows.numbers.clone(), columns, values: sums, stride: packed.len() });
        }
        Ok(())
    }

    /// Takes off what differs from row to row: the terms of the weights' zero points, and of the rows' own.
    #[inline(always)]
    fn correct(&self, sums: &mut [i32], rows: &Rows, packed: Range<usize>) {
        let (images, b) = (self.a.images, self.b);
        for (row, sums) in sums.chunks_mut(packed.len()).enumerate() {
            let more_zero =
                i32::from(images.unsigned_zero(rows.numbers.start + row)) - i32::from(images.unsigned_zero(0));
            if more_zero != 0 {
                subtract(sums, more_zero, &b.totals[packed.clone()]);
            }
            if let Some(&total) = rows.totals.get(row) {
                subtract(sums, total, &b.zero_points[packed.clone()]);
            }
        }
    }
}

/// For the sums of a block, starting on a cache line.
#[repr(align(64))]
struct Room([MaybeUninit<i32>; BLOCK_ROWS * STRIP]);

#[inline(always)]
fn subtract(sums: &mut [i32], factor: i32, by_column: &[i32]) {
    sums.iter_mut().zip(by_column).for_each(|(sum, term)| *sum = sum.wrapping_sub(term.wrapping_mul(factor)));
}

/// The weights are streamed once for each block of rows, which is therefore as long as the second-level cache allows.
fn block_rows(depth: usize) -> usize {
    const CACHED_BYTES: usize = 256 << 10;
    (CACHED_BYTES / depth.max(1) / TILE_ROWS * TILE_ROWS).clamp(4 * TILE_ROWS, BLOCK_ROWS)
}
