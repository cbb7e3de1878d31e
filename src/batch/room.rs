//! How much a batch holds, and whether a request belongs in it.

use ringmail_devices::Shape;

/// So many positions of padding cost less than another run would.
const FREE_PADDING: usize = 64;

/// The size of a request or of a batch, going by one of its inputs. A **position** is one place along all the padded axes of a row.
#[derive(Clone, Default)]
pub(super) struct Size {
    pub rows: usize,
    /// The longest that each padded axis is.
    pub lengths: Shape,
    /// Those that are not padding.
    pub positions: usize,
    /// The elements at each position.
    pub width: usize,
}

fn product(factors: impl IntoIterator<Item = usize>) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}

impl Size {
    /// That of a request whose input has this shape.
    pub fn of(shape: &[usize], row_axis: usize, is_padded: impl Fn(usize) -> bool) -> Size {
        let axes = || (0..shape.len()).filter(|&axis| axis != row_axis);
        let lengths: Shape = axes().filter(|&axis| is_padded(axis)).map(|axis| shape[axis]).collect();
        let width = product(axes().filter(|&axis| !is_padded(axis)).map(|axis| shape[axis]));
        let (rows, per_row) = (shape[row_axis], product(lengths.iter().copied()));
        Size { rows, positions: rows.saturating_mul(per_row), lengths, width }
    }

    /// The size of both together.
    pub fn plus(&self, other: &Size) -> Size {
        let longest = |(axis, &len): (usize, &usize)| self.lengths.get(axis).map_or(len, |&own| own.max(len));
        Size {
            rows: self.rows.saturating_add(other.rows),
            lengths: other.lengths.iter().enumerate().map(longest).collect(),
            positions: self.positions.saturating_add(other.positions),
            width: self.width.max(other.width),
        }
    }
}

/// What a batch may hold.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub max_rows: usize,
    pub max_elements: usize,
    pub is_padded: bool,
}

impl Room {
    /// The positions that a run computes.
    fn computed(&self, size: &Size) -> usize {
        if self.is_padded { product(size.lengths.iter().copied().chain([size.rows])) } else { size.positions }
    }

    fn elements(&self, size: &Size) -> usize {
        self.computed(size).saturating_mul(size.width)
    }

    /// Whether the lengths are so alike that padding adds no more than half to the work.
    pub fn is_even(&self, size: &Size) -> bool {
        self.computed(size).saturating_sub(size.positions) <= (size.positions / 2).max(FREE_PADDING)
    }

    pub fn holds(&self, size: &Size) -> bool {
        size.rows <= self.max_rows && self.elements(size) <= self.max_elements
    }

    pub fn is_filled_by(&self, size: &Size) -> bool {
        size.rows >= self.max_rows || self.elements(size) >= self.max_elements
    }
}
