//! Lays a recording's spans out on tracks, on each of which none overlap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use ringmail_devices::Device;

use crate::record::{Recording, Span};

/// A CPU worker, a GPU stream, or a row for ops that wait for futures.
pub struct Track {
    /// Its device.
    pub device: Device,
    /// Its name within the device.
    pub name: String,
    /// Whether it is a row for ops that wait.
    pub is_awaited: bool,
}

/// The tracks of a recording.
pub struct Tracks {
    /// The tracks, device by device.
    pub all: Vec<Track>,
    /// For each run and each of its spans, the place of its track.
    pub of: Vec<Vec<u32>>,
}

impl Tracks {
    /// Lays out a recording.
    pub fn new(recording: &Recording) -> Tracks {
        let mut of: Vec<Vec<u32>> =
            recording.runs.iter().map(|run| run.spans.iter().map(|span| span.lane).collect()).collect();
        give_rows_to_awaited(recording, &mut of);

        // Tracks are numbered as they are met, and then again in their order.
        let mut places = BTreeMap::new();
        for (run, rows) in recording.runs.iter().zip(&mut of) {
            for (span, row) in run.spans.iter().zip(rows) {
                let next = places.len() as u32;
                *row = *places.entry((run.node(span).device, span.lane == Span::AWAITED, *row)).or_insert(next);
            }
        }
        let mut in_order = vec![0; places.len()];
        places.values().zip(0..).for_each(|(&met, place)| in_order[met as usize] = place);
        of.iter_mut().flatten().for_each(|row| *row = in_order[*row as usize]);

        let track = |(device, is_awaited, row): (Device, bool, u32)| {
            let kind = match (is_awaited, device.gpu_index().is_none()) {
                (true, _) => "awaiting",
                (false, true) => "worker",
                (false, false) => "stream",
            };
            Track { device, name: format!("{kind} {row}"), is_awaited }
        };
        Tracks { all: places.into_keys().map(track).collect(), of }
    }
}

fn give_rows_to_awaited(recording: &Recording, rows: &mut [Vec<u32>]) {
    let mut awaited = Vec::new();
    for (run, record) in recording.runs.iter().enumerate() {
        let spans = record.spans.iter().enumerate().filter(|(_, span)| span.lane == Span::AWAITED);
        awaited.extend(spans.map(|(place, span)| (span.start, span.end, run, place)));
    }
    awaited.sort_unstable();
    let mut free_at = BinaryHeap::new();
    for (start, end, run, place) in awaited {
        let free = free_at.peek().filter(|&&Reverse((time, _))| time <= start).map(|&Reverse((_, row))| row);
        let row = free.inspect(|_| _ = free_at.pop()).unwrap_or(free_at.len() as u32);
        free_at.push(Reverse((end, row)));
        rows[run][place] = row;
    }
}
