//! Pools of channels-last bytes.

use std::ops::Range;

use ringmail_devices::fallible;

use super::Bytes;
use super::finish::Levels;
use super::windows::Windows;
use crate::OpResult;
use crate::cpu::dense::team::Team;
use crate::cpu::dense::window::{Cursor, Span, under_window};
use crate::cpu::simd::dispatch;

/// About how many sums are finished together.
const BLOCK_SUMS: usize = 2048;

/// How the bytes under a window become one number.
trait Reduction {
    type Out;

    /// The result for the `N` channels from `channel` on. Each tap lies at `start` plus its offset.
    fn reduce<const N: usize>(&self, start: usize, taps: &[usize], channel: usize) -> [Self::Out; N];
}

#[inline(always)]
fn lanes<T, const N: usize>(values: &[T], start: usize) -> &[T; N] {
    values[start..].first_chunk().expect("the channels exist")
}

struct Largest<'a>(Bytes<'a>);

impl Reduction for Largest<'_> {
    type Out = u8;

    #[inline(always)]
    fn reduce<const N: usize>(&self, start: usize, taps: &[usize], channel: usize) -> [u8; N] {
        let (mut largest, sign_bit) = ([0; N], self.0.sign_bit());
        for &offset in taps {
            let bytes = lanes::<_, N>(self.0.data, start + offset + channel);
            largest.iter_mut().zip(bytes).for_each(|(largest, byte)| *largest = (byte ^ sign_bit).max(*largest));
        }
        largest.iter_mut().for_each(|byte| *byte ^= sign_bit);
        largest
    }
}

/// A sum of bytes less their zero point.
struct Total<'a>(Bytes<'a>);

impl Reduction for Total<'_> {
    type Out = i32;

    #[inline(always)]
    fn reduce<const N: usize>(&self, start: usize, taps: &[usize], channel: usize) -> [i32; N] {
        let (mut sums, sign_bit) = ([-(taps.len() as i32) * i32::from(self.0.unsigned_zero(0)); N], self.0.sign_bit());
        for &offset in taps {
            let bytes = lanes::<_, N>(self.0.data, start + offset + channel);
            sums.iter_mut().zip(bytes).for_each(|(sum, byte)| *sum += i32::from(byte ^ sign_bit));
        }
        sums
    }
}

/// Fills `out` with the results of the windows from `first` on.
#[inline(always)]
fn slide<R: Reduction>(windows: &Windows<'_>, reduction: &R, first: usize, out: &mut [R::Out]) -> OpResult {
    let (spans, channels) = (&windows.spans, windows.channels);
    let [depth, height, width] = spans.map(|span| span.input);
    let pixel_at = |image: usize, [z, y, x]: [usize; 3]| ((image * depth + z) * height + y) * width + x;
    let mut cursor = Cursor::new(spans.map(|span| span.output), first);
    // Neighbouring windows nearly always have the same taps.
    let (mut taps, mut listed): (Vec<usize>, Option<[Range<usize>; 3]>) = (Vec::new(), None);
    for out in out.chunks_exact_mut(channels) {
        let (mut inside, mut corner) = ([0..0, 0..0, 0..0], [0; 3]);
        for (axis, span) in spans.iter().enumerate() {
            inside[axis] = span.taps(cursor.at[axis]);
            corner[axis] = span.place(cursor.at[axis], inside[axis].start).unwrap_or(0);
        }
        let start = pixel_at(cursor.image, corner) * channels;
        if listed.as_ref() != Some(&inside) {
            taps.clear();
            fallible::reserve(&mut taps, inside.iter().map(Range::len).product())?;
            under_window(spans, cursor.at, |_, place| taps.push(pixel_at(cursor.image, place) * channels - start));
            listed = Some(inside);
        }
        let mut channel = 0;
        channel = in_lanes::<R, 32>(reduction, start, &taps, channel, out);
        channel = in_lanes::<R, 8>(reduction, start, &taps, channel, out);
        in_lanes::<R, 1>(reduction, start, &taps, channel, out);
        cursor.advance();
    }
    Ok(())
}

/// Computes `N` channels at a time from `first` on, and gives the first that is left.
#[inline(always)]
fn in_lanes<R: Reduction, const N: usize>(
    reduction: &R,
    start: usize,
    taps: &[usize],
    first: usize,
    out: &mut [R::Out],
) -> usize {
    let mut channel = first;
    for out in out[first..].as_chunks_mut::<N>().0 {
        *out = reduction.reduce(start, taps, channel);
        channel += N;
    }
    channel
}

/// Roughly how long one window takes.
fn cycles(windows: &Windows<'_>, lanes: usize) -> usize {
    windows.taps().saturating_mul(windows.channels.div_ceil(lanes)).saturating_add(20)
}

/// The largest byte under each window, or the least that there is if it covers no pixel.
pub(crate) fn maxima(team: Team<'_>, windows: Windows<'_>, out: &mut [u8]) -> OpResult {
    let (level, largest) = (team.level, Largest(windows.images));
    team.share_rows(
        out,
        windows.channels,
        cycles(&windows, 16),
        &|first, out| dispatch!(level, V => slide(&windows, &largest, first, out)),
    )
}

/// The mean under each window, times `factor`, as bytes.
pub(crate) fn means(
    team: Team<'_>,
    windows: Windows<'_>,
    count_padding: bool,
    factor: f32,
    levels: Levels,
    out: &mut [u8],
) -> OpResult {
    let (level, Windows { spans, channels, .. }, total) = (team.level, windows, Total(windows.images));
    let together = BLOCK_SUMS.div_ceil(channels.max(1));
    let along = |(span, at): (&Span, usize)| if count_padding { span.padded_taps(at) } else { span.taps(at).len() };
    team.share_rows(out, channels, cycles(&windows, 4), &|first, out| {
        let mut sums = fallible::filled(0, out.len().min(together * channels))?;
        let mut cursor = Cursor::new(spans.map(|span| span.output), first);
        for (first, out) in (first..).step_by(together).zip(out.chunks_mut(together * channels)) {
            let sums = &mut sums[..out.len()];
            dispatch!(level, V => slide(&windows, &total, first, sums))?;
            dispatch!(level, V => for (out, sums) in out.chunks_mut(channels).zip(sums.chunks(channels)) {
                let cells = spans.iter().zip(cursor.at).map(along).product::<usize>() as f32;
                out.iter_mut().zip(sums).for_each(|(out, &sum)| *out = levels.round(sum as f32 / cells * factor) as u8);
                cursor.advance();
            });
        }
        OpResult::Ok(())
    })
}
