//! Dense rows times packed weights, with what follows done while the results are in cache.

use super::gate::Gate;
use super::gemm::{Finish, Panels};
use super::team::{SharedOut, Team, even_part};
use super::tile::{Block, PANEL, TILE_ROWS, strip_width};
use crate::OpResult;

/// The most rows that go through all panels together.
const BLOCK_ROWS: usize = 132;
/// The most columns that are computed before the gate is applied to them.
const GATED_COLUMNS: usize = 128;

/// `out = gate(finish(a * b))`. No size is zero.
pub(crate) fn multiply(
    team: Team<'_>,
    a: &[f32],
    b: &Panels,
    finish: Finish<'_>,
    gate: Option<Gate>,
    out: &mut [f32],
) -> OpResult {
    let (rows, depth) = (a.len() / b.depth, b.depth);
    assert!(b.matrices == 1 && rows * b.columns == out.len());
    finish.assert_fits(b.columns, out);
    let (level, panels, out, width) = (team.level, b.floats()?, SharedOut::new(out), strip_width(team.level));
    let (blocks, strips) = (rows.div_ceil(block_rows(depth)), b.columns.div_ceil(width));
    let starts: [usize; BLOCK_ROWS] = std::array::from_fn(|row| row * depth);
    let most_strips = if gate.is_some() { GATED_COLUMNS / width } else { strips };
    team.share(blocks * strips, rows / blocks * (depth + 8) * width / 16, &|mut items| {
        while !items.is_empty() {
            let (rows, strip) = (even_part(rows, blocks, items.start / strips), items.start % strips);
            let count = items.len().min(strips - strip).min(most_strips);
            let (first, end) = (strip * width, b.columns.min((strip + count) * width));
            let corner = rows.start * b.columns + first;
            let block = Block {
                a: a[rows.start * depth..].as_ptr(),
                starts: &starts[..rows.len()],
                segments: &[0],
                run: depth,
                b: panels[first * depth..].as_ptr(),
                columns: end - first,
                next_b: panels[end.next_multiple_of(PANEL) * depth % panels.len()..].as_ptr(),
                out: out.at(corner),
                out_stride: b.columns,
                bias: finish.bias_at(first),
                residual: finish.residual_at(out, corner),
                clamp: finish.clamp,
            };
            // SAFETY: the assertions above bound every access, and no two items share an element of `out`.
            unsafe {
                block.run(level);
                if let Some(gate) = gate {
                    (0..rows.len()).for_each(|row| gate.apply(level, out.slice(corner + row * b.columns, end - first)));
                }
            }
            items.start += count;
        }
    });
    Ok(())
}

/// The weights are streamed once for each block of rows, which is therefore as long as the second-level cache allows.
fn block_rows(depth: usize) -> usize {
    const CACHED_FLOATS: usize = 50 << 10;
    (CACHED_FLOATS / depth / TILE_ROWS * TILE_ROWS).clamp(6 * TILE_ROWS, BLOCK_ROWS)
}
