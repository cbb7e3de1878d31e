//! Products of a few rows with a matrix as it is stored. They need no packing.

use super::gemm::Finish;
use super::team::{SharedOut, Team};
use crate::simd::{Vector, dispatch};

const ROWS: usize = 3;
const COLUMNS: usize = 4;

/// `out[i][j] = a[i] . b[j]` for rows of `depth` floats, which is not zero. It adds no residual.
pub(super) fn multiply(team: Team<'_>, a: &[f32], b: &[f32], depth: usize, finish: Finish<'_>, out: &mut [f32]) {
    let (rows, columns) = (a.len() / depth, b.len() / depth);
    let (level, out) = (team.level, SharedOut::new(out));
    team.share(columns.div_ceil(COLUMNS), (rows + 2) * depth / 2, &|groups| {
        for first in groups.map(|group| group * COLUMNS) {
            // The last group repeats its last column rather than have a kernel of its own.
            let b = std::array::from_fn(|step| &b[(first + step).min(columns - 1) * depth..][..depth]);
            for (block, a) in a.chunks(ROWS * depth).enumerate() {
                let sums = match a.len() / depth {
                    1 => dispatch!(level, V => dots::<V, 1>(a, b)),
                    2 => dispatch!(level, V => dots::<V, 2>(a, b)),
                    _ => dispatch!(level, V => dots::<V, ROWS>(a, b)),
                };
                for (row, sums) in (block * ROWS..rows).zip(sums) {
                    // SAFETY: these columns belong to this group alone.
                    let out = unsafe { out.slice(row * columns + first, COLUMNS.min(columns - first)) };
                    for ((column, out), sum) in (first..).zip(out).zip(sums) {
                        let sum = finish.bias.map_or(sum, |bias| sum + bias[column]);
                        *out = finish.clamp.map_or(sum, |clamp| clamp.apply_one(sum));
                    }
                }
            }
        }
    });
}

/// `out = a * b` for a row-major `b` with `depth` rows, which is not zero, as sums of those rows. It adds no residual.
pub(super) fn combine_rows(team: Team<'_>, a: &[f32], b: &[f32], depth: usize, finish: Finish<'_>, out: &mut [f32]) {
    /// Long enough for the processor to see that it reads on, and short enough for the sums to stay in cache.
    const BAND: usize = 1024;
    const STEPS: usize = 4;
    let (rows, columns, level, out) = (a.len() / depth, b.len() / depth, team.level, SharedOut::new(out));
    team.share(columns.div_ceil(BAND), (rows + 2) * depth * BAND / 8, &|bands| {
        for first in bands.map(|band| band * BAND) {
            let len = BAND.min(columns - first);
            // SAFETY: these columns belong to this band alone, and one row of them is used at a time.
            let sums = |row: usize| unsafe { out.slice(row * columns + first, len) };
            for row in 0..rows {
                match finish.bias {
                    Some(bias) => sums(row).copy_from_slice(&bias[first..first + len]),
                    None => sums(row).fill(0.0),
                }
            }
            for (k, row) in (0..depth).step_by(STEPS).flat_map(|k| (0..rows).map(move |row| (k, row))) {
                let (factors, b) = (&a[row * depth..][k..depth.min(k + STEPS)], &b[k * columns + first..]);
                dispatch!(level, V => add_rows::<V>(sums(row), factors, b, columns));
            }
            if let Some(clamp) = finish.clamp {
                (0..rows).flat_map(sums).for_each(|sum| *sum = clamp.apply_one(*sum));
            }
        }
    });
}

/// Adds the start of each of the first rows of `b`, times its factor.
#[inline(always)]
fn add_rows<V: Vector>(sums: &mut [f32], factors: &[f32], b: &[f32], stride: usize) {
    for (column, sums) in (0..).step_by(V::LANES).zip(sums.chunks_mut(V::LANES)) {
        let mut sum = V::read(sums);
        for (row, &factor) in factors.iter().enumerate() {
            sum = V::read(&b[row * stride + column..]).mul_add(V::splat(factor), sum);
        }
        sum.write(sums);
    }
}

#[inline(always)]
fn dots<V: Vector, const R: usize>(a: &[f32], b: [&[f32]; COLUMNS]) -> [[f32; COLUMNS]; ROWS] {
    let depth = a.len() / R;
    assert!(b.iter().all(|column| column.len() == depth));
    let mut sums = [[V::splat(0.0); COLUMNS]; R];
    let mut k = 0;
    while k + V::LANES <= depth {
        // SAFETY: a whole vector is left in each row.
        unsafe { accumulate(&mut sums, a.as_ptr(), &b, depth, k, V::LANES) };
        k += V::LANES;
    }
    if k < depth {
        // SAFETY: this is what is left of each row.
        unsafe { accumulate(&mut sums, a.as_ptr(), &b, depth, k, depth - k) };
    }
    let mut totals = [[0.0; COLUMNS]; ROWS];
    for row in 0..R {
        for column in 0..COLUMNS {
            totals[row][column] = sums[row][column].sum();
        }
    }
    totals
}

#[inline(always)]
unsafe fn accumulate<V: Vector, const R: usize>(
    sums: &mut [[V; COLUMNS]; R],
    a: *const f32,
    b: &[&[f32]; COLUMNS],
    depth: usize,
    k: usize,
    count: usize,
) {
    for column in 0..COLUMNS {
        // SAFETY: the caller says that each row has `count` floats from `k` on.
        unsafe {
            let weights = V::load_up_to(b[column].as_ptr().add(k), count);
            for (row, sums) in sums.iter_mut().enumerate() {
                sums[column] = V::load_up_to(a.add(row * depth + k), count).mul_add(weights, sums[column]);
            }
        }
    }
}
