//! Seeded choices, and the numbers that tend to break things.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

const LARGE: [i64; 14] = [
    255,
    1000,
    30_000,
    65_536,
    250_000,
    1_000_000,
    i32::MAX as i64,
    1 << 31,
    1 << 32,
    1 << 40,
    1 << 55,
    1 << 62,
    i64::MAX - 1,
    i64::MAX,
];
const FLOATS: [f32; 13] =
    [0.0, -0.0, 0.5, 1.0, 3.0, -1.0, 1e-30, 1e4, 3e9, 1e30, -1e30, f32::INFINITY, f32::NEG_INFINITY];

#[derive(Clone)]
pub struct Dice(Pcg64Mcg);

impl Dice {
    pub fn new(seed: u64) -> Dice {
        Dice(Pcg64Mcg::seed_from_u64(seed))
    }

    /// A number below `end`, or 0.
    pub fn below(&mut self, end: usize) -> usize {
        self.0.random_range(0..end.max(1))
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// The list must not be empty.
    pub fn pick<'a, T>(&mut self, list: &'a [T]) -> &'a T {
        &list[self.below(list.len())]
    }

    /// How many changes to make: mostly one or two.
    pub fn changes(&mut self) -> usize {
        *self.pick(&[1, 1, 1, 2, 2, 3, 5])
    }

    pub fn large(&mut self) -> i64 {
        *self.pick(&LARGE)
    }

    /// An integer to take the place of `old`.
    pub fn integer(&mut self, old: i64) -> i64 {
        match self.below(10) {
            0 => old.wrapping_add(1),
            1 => old.wrapping_sub(1),
            2 => 0,
            3..6 => self.below(12) as i64 - 3,
            6..9 => self.large(),
            _ => -self.large() - 1,
        }
    }

    pub fn float(&mut self) -> f32 {
        if self.one_in(10) { f32::NAN } else { *self.pick(&FLOATS) }
    }

    /// A change that knows nothing of the format.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        let at = self.below(bytes.len());
        let end = bytes.len().min(at + 1 + self.below(16));
        match self.below(5) {
            _ if bytes.is_empty() => bytes.push(self.0.random()),
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            3 => bytes[at] = *self.pick(b"\0\x7f\x80\xff\\\"'{}[]<>#\n"),
            _ => bytes[at] ^= 1 << self.below(8),
        }
    }

    /// Changes one of the little-endian numbers that `bytes` may hold, at a multiple of `step`.
    pub fn change_number(&mut self, bytes: &mut [u8], step: usize) {
        let at = self.below(bytes.len() / step) * step;
        let rest = &mut bytes[at..];
        let new = match (self.below(4), self.integer(rest.first().copied().unwrap_or(0).into()).to_le_bytes()) {
            (0, _) => self.float().to_le_bytes().to_vec(),
            (1, integer) => integer[..4].to_vec(),
            (_, integer) => integer[..if step == 1 { 2 } else { 8 }].to_vec(),
        };
        rest.iter_mut().zip(new).for_each(|(byte, new)| *byte = new);
    }
}
