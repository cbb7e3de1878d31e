//! Depthwise convolution of channels-last bytes, read where they lie.
//!
//! The inner loop takes [`WIDTH`] channels of two taps at a time. Where fewer channels are left, it reads on into the next pixel,
//! and has weights of zero for those.

use std::ops::Range;

use ringmail_devices::fallible;

use super::finish::Sums;
use super::lanes::{PairSums, WIDTH, in_pair_order};
use super::product::{TakeSums, first_sums};
use super::windows::Windows;
use super::{Bytes, widen};
use crate::OpResult;
use crate::cpu::dense::team::Team;
use crate::cpu::dense::window::{Segment, Segments, rows_under};
use crate::cpu::simd::{Vector, dispatch};

/// About how many sums are finished together.
const SEGMENT_LEN: usize = 4096;
/// The offset of a tap that lies in the padding. It stays beyond any image when a pixel's offset is added.
const PADDING: usize = usize::MAX / 2;

/// The weights less their zero points.
pub(crate) struct DepthwiseWeights {
    /// For each [`WIDTH`] channels and each two taps, in the order that [`PairSums`] takes.
    pairs: Vec<[[i16; 2]; WIDTH]>,
    /// For each channel.
    totals: Vec<i32>,
}

impl DepthwiseWeights {
    pub fn new(weights: Bytes<'_>, channels: usize, taps: usize) -> OpResult<DepthwiseWeights> {
        let weight = |channel: usize, tap: usize| match channel < channels && tap < taps {
            true => {
                let zero = weights.zero_points[channel % weights.zero_points.len()];
                widen(weights.data[channel * taps + tap], weights.signed) - zero
            }
            false => 0,
        };
        let count = taps.div_ceil(2);
        let pair = |number: usize| {
            let (first, tap) = (number / count * WIDTH, number % count * 2);
            std::array::from_fn(|place| [tap, tap + 1].map(|tap| weight(first + in_pair_order(place), tap)))
        };
        let total = |channel| (0..taps).fold(0i32, |total, tap| total.wrapping_add(weight(channel, tap).into()));
        Ok(DepthwiseWeights {
            pairs: fallible::collect((0..channels.div_ceil(WIDTH) * count).map(pair))?,
            totals: fallible::collect((0..channels.next_multiple_of(WIDTH)).map(total))?,
        })
    }
}

/// Adds up the weighted bytes under each window, less their zero point, and adds any bias.
pub(super) fn convolve(
    team: Team<'_>,
    windows: Windows<'_>,
    weights: &DepthwiseWeights,
    bias: Option<&[i32]>,
    take: &TakeSums<'_>,
) -> OpResult {
    if windows.count() == 0 || windows.channels == 0 {
        return Ok(());
    }
    let initial = first_sums(windows.images, &weights.totals, bias, [windows.channels, weights.totals.len()])?;
    let padded = &Padded::new(windows.images);
    let (job, level, stride) =
        (Job { windows, padded, pairs: &weights.pairs, initial: &initial }, team.level, initial.len());
    let width = (SEGMENT_LEN / stride).clamp(1, windows.spans[2].output);
    let segments = Segments::new(&windows.spans, width);
    let cycles = (width * stride / 16).saturating_mul(windows.taps().saturating_add(6));
    team.share(segments.count(windows.count()), cycles, &|numbers| {
        let mut sums = fallible::filled(0, width * stride)?;
        let mut offsets = fallible::filled(PADDING, windows.taps().next_multiple_of(2))?;
        for segment in segments.iter(numbers) {
            let (rows, sums) = (segment.first..segment.first + segment.columns.len(), &mut sums[..]);
            dispatch!(level, V => job.fill::<V>(&segment, &mut offsets, sums));
            take(Sums { values: &sums[..rows.len() * stride], rows, columns: 0..windows.channels, stride });
        }
        OpResult::Ok(())
    })
}

#[derive(Clone, Copy)]
struct Job<'a> {
    windows: Windows<'a>,
    padded: &'a Padded<'a>,
    pairs: &'a [[[i16; 2]; WIDTH]],
    /// What the sums of each channel start from.
    initial: &'a [i32],
}

impl Job<'_> {
    #[inline(always)]
    fn fill<V: Vector>(self, segment: &Segment, offsets: &mut [usize], sums: &mut [i32]) {
        let (Windows { spans, channels, .. }, Range { start, end }) = (&self.windows, segment.columns.clone());
        let (across, mut x) = (&spans[2], start);
        let inner = across.inner();
        while x < end {
            // Windows that lie within their rows have the same taps in the padding.
            let count = if inner.contains(&x) { inner.end.min(end) - x } else { 1 };
            offsets.fill(PADDING);
            for (row, window_row) in rows_under(spans, segment) {
                for (tap, offset) in
                    offsets[window_row * across.axis.kernel..][..across.axis.kernel].iter_mut().enumerate()
                {
                    *offset = across.place(x, tap).map_or(PADDING, |place| (row * across.input + place) * channels);
                }
            }
            let sums = &mut sums[(x - start) * self.initial.len()..][..count * self.initial.len()];
            self.fill_run::<V>(offsets.as_chunks().0, sums);
            x += count;
        }
    }

    /// Fills the sums of neighbouring windows, the first of which has its taps at these offsets.
    #[inline(always)]
    fn fill_run<V: Vector>(self, offsets: &[[usize; 2]], sums: &mut [i32]) {
        let Windows { images, channels, spans, .. } = self.windows;
        let (padded, sign_bit) = (self.padded, images.sign_bit());
        let (initials, step) = (self.initial.as_chunks::<WIDTH>().0, spans[2].axis.stride.wrapping_mul(channels));
        for (chunk, (initial, pairs)) in initials.iter().zip(self.pairs.chunks_exact(offsets.len())).enumerate() {
            let mut at = chunk * WIDTH;
            for out in sums.as_chunks_mut::<WIDTH>().0[chunk..].iter_mut().step_by(initials.len()) {
                let mut totals = PairSums::ZERO;
                for ([first, second], weights) in offsets.iter().zip(pairs) {
                    let bytes = [padded.read(first + at), padded.read(second + at)];
                    totals.add::<V>(bytes, sign_bit, weights);
                }
                totals.store(initial, out);
                at = at.wrapping_add(step);
            }
        }
    }
}

/// Images that go on with padding, however far they are read.
struct Padded<'a> {
    data: &'a [u8],
    /// The first place from which fewer than [`WIDTH`] bytes are left.
    edge: usize,
    /// Those bytes, and then padding.
    tail: [u8; 2 * WIDTH],
}

impl Padded<'_> {
    fn new(images: Bytes<'_>) -> Padded<'_> {
        let (data, mut tail) = (images.data, [images.unsigned_zero(0) ^ images.sign_bit(); 2 * WIDTH]);
        let edge = (data.len() + 1).saturating_sub(WIDTH);
        tail[..data.len() - edge].copy_from_slice(&data[edge..]);
        Padded { data, edge, tail }
    }

    #[inline(always)]
    fn read(&self, at: usize) -> [u8; WIDTH] {
        let from = match at < self.edge {
            true => self.data.as_ptr().wrapping_add(at),
            false => self.tail[(at - self.edge).min(WIDTH)..].as_ptr(),
        };
        // SAFETY: either place has that many bytes from it on.
        unsafe { from.cast::<[u8; WIDTH]>().read() }
    }
}
