//! Winograd's convolution along rows, for kernels of one dimension and any length or dilation.
//!
//! A tile is four outputs that are one dilation apart. The kernel is cut into chunks of four taps, so the inputs of a tile's
//! next chunk are those of a later tile, and each is transformed once. The points are 0, ±1, ±2 and ±1/2. An eighth, at
//! infinity, lets the last chunk have a fifth tap.

use std::ops::Range;
use std::sync::OnceLock;

use ringmail_devices::{Recipe, fallible};
use smallvec::SmallVec;

use crate::OpResult;
use crate::cpu::dense::bands::Band;
use crate::cpu::dense::compact::Compact;
use crate::cpu::dense::epilogue::Epilogue;
use crate::cpu::dense::filter::Filter;
use crate::cpu::dense::gemm::{self, Finish, Panels, Rows};
use crate::cpu::dense::outliers::{self, WeightPeaks};
use crate::cpu::dense::pointwise::Clamp;
use crate::cpu::dense::scratch::with_floats;
use crate::cpu::dense::team::{Team, even_part};
use crate::cpu::dense::tile::PANEL;
use crate::cpu::dense::window::{Axis, Span, Spans, Window};
use crate::cpu::simd::{Vector, dispatch};
use crate::shared_out::SharedOut;

/// The outputs of a tile, and the taps of a chunk.
const SIDE: usize = 4;
const MOST_POINTS: usize = 8;
/// Each finite point, and the factor that its weights get.
const POINTS: [[f64; 2]; 7] = [
    [0.0, 1.0],
    [1.0, -2.0 / 9.0],
    [-1.0, -2.0 / 9.0],
    [2.0, 1.0 / 90.0],
    [-2.0, 1.0 / 90.0],
    [0.5, 32.0 / 45.0],
    [-0.5, 32.0 / 45.0],
];
/// The most tiles that a thread takes through all steps together.
const BLOCK_TILES: usize = 96;
/// With fewer tiles in a row, reading the larger weights takes the time that the products save.
const FEWEST_TILES: usize = 24;
/// The most floats that the weights may grow to.
const MOST_TRANSFORMED: usize = 2 << 20;
/// They are kept beside the direct method's. So more than this are only for a row whose input and output take as much memory.
const FEW_TRANSFORMED: usize = 256 << 10;

fn transformed_len(taps: usize, inputs: usize, outputs: usize) -> usize {
    chunks(taps) * points(taps) * inputs * outputs
}

/// Weights that are transformed when the first long row comes, as many such layers only ever see short ones.
#[derive(Default)]
pub(crate) struct OnDemand(OnceLock<Option<RowWinograd>>);

impl OnDemand {
    /// It is `None` if the direct method is better for rows of any length.
    pub fn new(window: &Window, filter: Filter<'_>) -> Option<OnDemand> {
        let ((across, others), Filter { groups, inputs, outputs, taps, .. }) = (window.axes.split_last()?, filter);
        // A window of nothing but padding must give exactly nothing.
        let fits = across.stride == 1 && across.before.max(across.after) < across.reach();
        // With few channels the transforms cost more than the products save.
        let pays = taps >= 3 && inputs.min(outputs) >= PANEL && taps * inputs.min(outputs) >= 96;
        let is_small = transformed_len(taps, inputs, outputs) <= MOST_TRANSFORMED;
        (groups == 1 && others.iter().all(|&axis| axis == Axis::POINT) && fits && pays && is_small)
            .then(OnDemand::default)
    }

    /// The method for these spans, unless the direct one is better. That does not depend on the batch.
    pub fn get(&self, team: Team<'_>, direct: &Panels, [.., across]: &Spans) -> OpResult<Option<&RowWinograd>> {
        let (taps, inputs, outputs) = (across.axis.kernel, direct.depth / across.axis.kernel, direct.columns);
        let room = across.output.saturating_mul(inputs + outputs).max(FEW_TRANSFORMED);
        // Tiles overhang a row by up to four dilations.
        let is_short = across.output < SIDE * FEWEST_TILES.max(4 * across.axis.dilation);
        if is_short || transformed_len(taps, inputs, outputs) > room {
            return Ok(None);
        }
        if self.0.get().is_none() {
            let weights = Compact::Packed { panels: direct.clone(), transposed: true }.make()?;
            let data = weights.as_slice()?;
            let filter =
                Filter { data, channels_last: true, transposed: false, groups: 1, inputs, outputs, taps, scale: None };
            // Runs that come at once each transform the weights, rather than wait for one that may be stopped.
            let _ = self.0.set(RowWinograd::new(team, filter)?);
        }
        Ok(self.0.get().and_then(Option::as_ref))
    }
}

fn chunks(taps: usize) -> usize {
    (taps - 1).div_ceil(SIDE)
}

fn points(taps: usize) -> usize {
    POINTS.len() + usize::from(taps % SIDE == 1)
}

pub(crate) struct RowWinograd {
    /// A matrix for each point, whose rows are indexed by chunk and input.
    panels: Panels,
    /// Whether each input channel counts in the search for outliers.
    live: Vec<bool>,
}

impl RowWinograd {
    /// It is `None` if a weight is an outlier.
    fn new(team: Team<'_>, filter: Filter<'_>) -> OpResult<Option<RowWinograd>> {
        let (Filter { inputs, outputs, taps, .. }, peaks) = (filter, WeightPeaks::new(filter)?);
        peaks.note(team.level, 0, 0..inputs, 0..outputs);
        let Some(live) = peaks.live_inputs()? else { return Ok(None) };
        // The weights are first put into lines, so that a line's outputs are transformed together.
        let (depth, mut plain) = (taps * inputs, team.floats(&[outputs.div_ceil(PANEL), taps, inputs, PANEL])?);
        let plain = plain.as_mut_slice::<f32>()?.as_chunks_mut::<PANEL>().0;
        team.share_rows(plain, depth, depth * PANEL, &|first, panels| {
            for (first, lines) in (first * PANEL..).step_by(PANEL).zip(panels.chunks_mut(depth)) {
                lines.fill([0.0; PANEL]);
                filter.fill_panel(0, first, PANEL.min(outputs - first), lines);
            }
        })?;
        let (plain, mut panels) = (&*plain, Panels::blank(team, points(taps), chunks(taps) * inputs, outputs)?);
        panels.fill(team, &|point, first, _, lines| {
            let factors: [f64; SIDE + 1] = std::array::from_fn(|tap| match POINTS.get(point) {
                Some([point, factor]) => factor * point.powi(tap as i32),
                None => f64::from(tap == SIDE),
            });
            for (chunk, lines) in lines.chunks_mut(inputs).enumerate() {
                let count = if chunk + 1 == chunks(taps) { taps - chunk * SIDE } else { SIDE };
                let plain = &plain[first / PANEL * depth + chunk * SIDE * inputs..];
                for (input, line) in lines.iter_mut().enumerate() {
                    let mut sums = [0.0; PANEL];
                    for (tap, factor) in factors[..count].iter().enumerate() {
                        let weights = &plain[tap * inputs + input];
                        sums = std::array::from_fn(|lane| sums[lane] + factor * f64::from(weights[lane]));
                    }
                    *line = sums.map(|sum| sum as f32);
                }
            }
        })?;
        Ok(Some(RowWinograd { panels, live }))
    }

    /// The numbers of the output pixels that an outlier would spoil. The image has channels last.
    pub(in crate::cpu::dense) fn spoilt(&self, team: Team<'_>, whole: &Band<'_>) -> OpResult<Vec<usize>> {
        let taps = whole.spans[2].axis.kernel;
        let mixed = (chunks(taps) - 1) * SIDE + points(taps);
        outliers::in_row_tiles(team, whole.image, &whole.spans, [SIDE, mixed], &self.live)
    }

    /// The image has channels last.
    pub(in crate::cpu::dense) fn convolve(&self, team: Team<'_>, whole: Band<'_>) -> OpResult {
        let Band { image, spans: [.., span], epilogue, out, .. } = whole;
        let (panels, inputs, dilation) = (&self.panels, image.channels, span.axis.dilation);
        let (rows, threads) = (out.len() / (span.output * panels.columns), team.threads());
        assert_eq!(image.data.len(), rows * span.input * inputs);
        epilogue.finish.assert_fits(panels.columns, out);
        let job = Job { panels, input: image.data, inputs, span, epilogue, out: SharedOut::new(out) };
        let tiles = span.output.div_ceil(SIDE * dilation) * dilation;
        if rows * tiles < threads * BLOCK_TILES / 2 {
            return (0..rows).try_for_each(|row| job.compute(team, row, 0..tiles));
        }
        let blocks = tiles.div_ceil(BLOCK_TILES).next_multiple_of(threads.div_ceil(rows));
        let cycles = tiles / blocks * panels.matrices * panels.depth * panels.columns / 16;
        team.share_among_teams(rows * blocks, cycles, &|team, mut items| {
            items.try_for_each(|item| job.compute(team, item / blocks, even_part(tiles, blocks, item % blocks)))
        })
    }
}

/// One convolution, with lengths that `convolve` has checked.
#[derive(Clone, Copy)]
struct Job<'a> {
    panels: &'a Panels,
    input: &'a [f32],
    inputs: usize,
    span: Span,
    epilogue: Epilogue<'a>,
    out: SharedOut<'a>,
}

impl Job<'_> {
    /// Computes some tiles of a row. No other call may have any of them.
    fn compute(&self, team: Team<'_>, row: usize, tiles: Range<usize>) -> OpResult {
        let (level, inputs, Axis { kernel, dilation, .. }) = (team.level, self.inputs, self.span.axis);
        let (points, outputs) = (self.panels.matrices, self.panels.columns);
        // A spare line keeps the tiles in different cache sets.
        let [input_len, sum_len] =
            [inputs, outputs].map(|channels| (points * channels).next_multiple_of(PANEL) | PANEL);
        let inputs_len = (tiles.len() + (chunks(kernel) - 1) * dilation) * input_len;
        let mut segments: SmallVec<[usize; 8]> = fallible::with_capacity(chunks(kernel))?;
        segments.extend((0..chunks(kernel)).map(|chunk| chunk * dilation * input_len));
        with_floats(team, &[inputs_len + tiles.len() * sum_len], |scratch| {
            let (data, sums) = scratch.split_at_mut(inputs_len);
            team.share_rows(data, input_len, 2 * inputs, &|first, to| {
                dispatch!(level, V => self.transform_inputs::<V>(row, tiles.start + first, to, input_len));
            })?;
            let grid = [(1, 0), (1, 0), (1, 0), (tiles.len(), input_len)];
            let rows = Rows { data, grid, picked: None, segments: &segments, run: inputs, matrix_step: inputs };
            gemm::multiply(team, &rows, self.panels, Finish::default(), sums, sum_len)?;
            let sums = &*sums;
            team.share(tiles.len(), 2 * outputs, &|own| {
                let (sums, own) =
                    (&sums[own.start * sum_len..own.end * sum_len], tiles.start + own.start..tiles.start + own.end);
                // SAFETY: no two tiles share an output.
                unsafe {
                    dispatch!(level, V => self.transform_outputs::<V>(row, own.start, sums, sum_len));
                    self.for_each_stretch(row, own, |values| self.epilogue.activate(level, values));
                }
            })
        })
    }

    /// The first output of each tile from this one on.
    #[inline(always)]
    fn starts(&self, first: usize) -> impl Iterator<Item = usize> + use<> {
        let dilation = self.span.axis.dilation;
        let (mut corner, mut phase) = (first / dilation * dilation * SIDE, first % dilation);
        std::iter::repeat_with(move || {
            let start = corner + phase;
            (corner, phase) = if phase + 1 < dilation { (corner, phase + 1) } else { (corner + SIDE * dilation, 0) };
            start
        })
    }

    /// Fills `to` with a tile at each `tile_len` floats, indexed by point and input.
    #[inline(always)]
    fn transform_inputs<V: Vector>(self, row: usize, first: usize, to: &mut [f32], tile_len: usize) {
        let (Job { inputs, span, .. }, has_last) = (self, self.panels.matrices == MOST_POINTS);
        let (row, dilation) = (&self.input[row * span.input * inputs..][..span.input * inputs], span.axis.dilation);
        for (to, start) in to.chunks_exact_mut(tile_len).zip(self.starts(first)) {
            let (left, mut channel) = (span.start(start), 0);
            let cells = Cells { row, first: (left as usize).wrapping_mul(inputs), step: dilation * inputs };
            // SAFETY: only the channels that exist are touched, and `to` has a row of them for each point.
            unsafe {
                if left >= 0 && left as usize + (MOST_POINTS - 1) * dilation < span.input {
                    while channel + V::LANES <= inputs {
                        store_points(cells.load::<V, true>(channel, V::LANES), has_last, to, inputs, channel, V::LANES);
                        channel += V::LANES;
                    }
                }
                while channel < inputs {
                    let count = inputs - channel;
                    store_points(cells.load::<V, false>(channel, count), has_last, to, inputs, channel, count);
                    channel += V::LANES;
                }
            }
        }
    }

    /// Stores the tiles whose sums are each `tile_len` floats, indexed by point and output.
    ///
    /// # Safety
    /// Their outputs are the caller's to write.
    #[inline(always)]
    unsafe fn transform_outputs<V: Vector>(self, row: usize, first: usize, sums: &[f32], tile_len: usize) {
        let (outputs, width, dilation) = (self.panels.columns, self.span.output, self.span.axis.dilation);
        for (sums, start) in sums.chunks_exact(tile_len).zip(self.starts(first)) {
            let (at, mut channel) = ((row * width + start) * outputs, 0);
            // SAFETY: only the channels that exist are touched, of pixels within the row.
            unsafe {
                if start + (SIDE - 1) * dilation < width {
                    while channel + V::LANES <= outputs {
                        self.store_tile::<V>(sums, at, SIDE, channel, V::LANES);
                        channel += V::LANES;
                    }
                }
                while channel < outputs {
                    self.store_tile::<V>(
                        sums,
                        at,
                        width.saturating_sub(start).div_ceil(dilation),
                        channel,
                        outputs - channel,
                    );
                    channel += V::LANES;
                }
            }
        }
    }

    /// Stores up to `count` channels of up to `pixels` outputs of a tile, of which the first is at `at`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn store_tile<V: Vector>(self, sums: &[f32], at: usize, pixels: usize, channel: usize, count: usize) {
        let Job { panels, span, epilogue: Epilogue { finish, .. }, out, .. } = self;
        let (step, mut values) = (span.axis.dilation * panels.columns, [V::splat(0.0); MOST_POINTS]);
        // SAFETY: the caller vouches for the channels and the pixels, and the sums have a row for each point.
        unsafe {
            for point in 0..MOST_POINTS {
                if point < POINTS.len() || panels.matrices == MOST_POINTS {
                    values[point] = V::load_up_to(sums.as_ptr().add(point * panels.columns + channel), count);
                }
            }
            let (results, bias, residual) =
                (from_points(values), finish.bias_at(channel), finish.residual_at(out, at + channel));
            let bias = if bias.is_null() { V::splat(0.0) } else { V::load_up_to(bias, count) };
            for pixel in 0..SIDE {
                if pixel < pixels {
                    let mut result = results[pixel] + bias;
                    if !residual.is_null() {
                        result = result + V::load_up_to(residual.add(pixel * step), count);
                    }
                    finish
                        .clamp
                        .unwrap_or(Clamp::NONE)
                        .apply(result)
                        .store_up_to(out.at(at + channel + pixel * step), count);
                }
            }
        }
    }

    /// Calls `visit` with stretches of the output that cover these tiles.
    ///
    /// # Safety
    /// Their outputs are the caller's to write.
    unsafe fn for_each_stretch(&self, row: usize, mut tiles: Range<usize>, visit: impl Fn(&mut [f32])) {
        let (dilation, width, outputs) = (self.span.axis.dilation, self.span.output, self.panels.columns);
        while let Some(start) = self.starts(tiles.start).next().filter(|_| !tiles.is_empty()) {
            // Tiles of all phases have their outputs side by side.
            let whole = if tiles.start.is_multiple_of(dilation) { tiles.len() / dilation * dilation } else { 0 };
            let count = if whole > 0 { whole } else { tiles.len().min(dilation - tiles.start % dilation) };
            let (stretches, len) = if whole > 0 { (1, SIDE * count) } else { (SIDE, count) };
            for x in (0..stretches).map(|number| start + number * dilation).filter(|&x| x < width) {
                // SAFETY: the caller's promise.
                visit(unsafe { self.out.slice((row * width + x) * outputs, len.min(width - x) * outputs) });
            }
            tiles.start += count;
        }
    }
}

/// The pixels of a row that a tile mixes.
#[derive(Clone, Copy)]
struct Cells<'a> {
    row: &'a [f32],
    /// The offset of the first. In the padding before the row it has wrapped around.
    first: usize,
    step: usize,
}

impl Cells<'_> {
    /// Up to `count` channels, which must exist, of each. If `INNER`, none may lie in the padding.
    #[inline(always)]
    unsafe fn load<V: Vector, const INNER: bool>(self, channel: usize, count: usize) -> [V; MOST_POINTS] {
        let mut cells = [V::splat(0.0); MOST_POINTS];
        for (number, cell) in cells.iter_mut().enumerate() {
            let at = self.first.wrapping_add(number * self.step);
            if INNER || at < self.row.len() {
                // SAFETY: the pixel lies within the row, and the caller vouches for its channels.
                *cell = unsafe { V::load_up_to(self.row.as_ptr().add(at + channel), count) };
            }
        }
        cells
    }
}

/// Stores the values at the points, as up to `count` channels of rows of `to`, which must exist.
#[inline(always)]
unsafe fn store_points<V: Vector>(
    cells: [V; MOST_POINTS],
    has_last: bool,
    to: &mut [f32],
    row_len: usize,
    channel: usize,
    count: usize,
) {
    for (point, value) in to_points(cells).iter().enumerate() {
        if point < POINTS.len() || has_last {
            // SAFETY: the caller's promise.
            unsafe { value.store_up_to(to.as_mut_ptr().add(point * row_len + channel), count) };
        }
    }
}

/// The last cell is only needed for the last point.
#[inline(always)]
fn to_points<V: Vector>([d0, d1, d2, d3, d4, d5, d6, d7]: [V; MOST_POINTS]) -> [V; MOST_POINTS] {
    // The even and the odd part of the values at 1, 2 and 1/2. At their negatives the odd part changes its sign.
    let even = [
        d4.mul_add(V::splat(-4.25), d2 + d6),
        d4.mul_add(V::splat(-1.25), d2.mul_add(V::splat(0.25), d6)),
        d4.mul_add(V::splat(-5.0), d2.mul_add(V::splat(4.0), d6)),
    ];
    let middle = d3 * V::splat(-2.5);
    let odd = [
        d3.mul_add(V::splat(-4.25), d1 + d5),
        d1.mul_add(V::splat(0.5), d5.mul_add(V::splat(2.0), middle)),
        d1.mul_add(V::splat(2.0), d5.mul_add(V::splat(0.5), middle)),
    ];
    [
        (d4 - d2).mul_add(V::splat(5.25), d0 - d6),
        even[0] + odd[0],
        even[0] - odd[0],
        even[1] + odd[1],
        even[1] - odd[1],
        even[2] + odd[2],
        even[2] - odd[2],
        (d3 - d5).mul_add(V::splat(5.25), d7 - d1),
    ]
}

/// Output `j` is the sum over the points of each value times its point to the power of `j`.
#[inline(always)]
fn from_points<V: Vector>([m0, m1, m2, m3, m4, m5, m6, m7]: [V; MOST_POINTS]) -> [V; SIDE] {
    let (even, odd) = ([m1 + m2, m3 + m4, m5 + m6], [m1 - m2, m3 - m4, m5 - m6]);
    [
        (m0 + even[0]) + (even[1] + even[2]),
        odd[2].mul_add(V::splat(0.5), odd[1].mul_add(V::splat(2.0), odd[0])),
        even[2].mul_add(V::splat(0.25), even[1].mul_add(V::splat(4.0), even[0])),
        odd[2].mul_add(V::splat(0.125), odd[1].mul_add(V::splat(8.0), odd[0] + m7)),
    ]
}
