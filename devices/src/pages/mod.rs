//! Keys and values that grow in pages, so that appending to them, sharing them and batching them copies no earlier position.
//!
//! A paged tensor is one of floats, by batch, head, position and feature. On the host it is [deferred](TensorInternals::deferred).
//! An op that knows of pages reads them in place. Any other gets the same elements, made when it asks.

mod gpu;
mod page;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use gpu::RowHeader;
pub use gpu::{NewPage, PageTable};
pub use page::{GpuPage, PAGE_LEN, PageBudget};
use page::{Hold, Memory};

use crate::{DType, Device, Recipe, Tensor, TensorError, TensorErrorInternals, TensorInternals, fallible};

type Result<T, E = TensorError> = std::result::Result<T, E>;

/// One of the batch. Its positions are `start` zeros, then those of its pages, and then zeros.
#[derive(Clone, Default)]
struct Row {
    /// All but the last are full.
    holds: Arc<Vec<Arc<Hold>>>,
    start: usize,
    /// Whether it only fills a batch, and gets the same new positions as the row before it.
    repeats: bool,
}

/// The pages of a tensor.
pub struct Paged {
    dims: [usize; 4],
    rows: Vec<Row>,
    budget: Arc<PageBudget>,
    device: Device,
}

/// Positions to append.
#[derive(Clone, Copy)]
pub struct Fresh<'a> {
    /// The features of each position lie together.
    pub floats: &'a [f32],
    /// By batch, head and position.
    pub strides: [usize; 3],
    /// How many positions there are.
    pub count: usize,
}

impl<'a> Fresh<'a> {
    /// The elements of a tensor that is by batch, head, position and feature.
    pub fn of(tensor: &'a Tensor) -> Result<Fresh<'a>> {
        let &[_, heads, count, width] = tensor.shape() else { return Err(TensorError::new("expected 4 dimensions")) };
        Ok(Fresh { floats: tensor.as_slice()?, strides: [heads * count * width, count * width, width], count })
    }
}

impl PageBudget {
    /// The same elements in pages, unless the tensor is empty, is of a kind that pages cannot hold, or is in this budget's already.
    pub fn store(self: &Arc<Self>, tensor: &Tensor) -> Result<Option<Tensor>> {
        let &[batch, heads, positions, width] = tensor.shape() else { return Ok(None) };
        let is_stored = Paged::of(tensor).is_some_and(|paged| Arc::ptr_eq(&paged.budget, self));
        if is_stored || tensor.is_empty() || tensor.dtype() != DType::F32 || !tensor.device().is_cpu() {
            return Ok(None);
        }
        let (empty, dense) = (Paged::empty_on(Device::CPU, self, [batch, heads, 0, width])?, tensor.read_once());
        empty.append(Fresh::of(&dense.map_err(TensorError::from_failure)?)?, |_| 0, positions)
    }
}

impl Row {
    fn end(&self) -> usize {
        self.start + self.holds.last().map_or(0, |last| (self.holds.len() - 1) * PAGE_LEN + last.len())
    }

    /// The holds on what lies before the position `end`, which is not before its start.
    fn holds_before(&self, end: usize) -> Result<Vec<Arc<Hold>>> {
        let len = end.min(self.end()) - self.start;
        let own = |(hold, first): (&Arc<Hold>, usize)| match len - first {
            left if left < hold.len() => Arc::new(hold.shortened(left)),
            _ => hold.clone(),
        };
        fallible::collect(self.holds.iter().zip((0..len).step_by(PAGE_LEN)).map(own))
    }
}

impl Paged {
    /// The pages of a tensor on the host, unless it has none, has been reshaped, or has had its elements made.
    pub fn of(tensor: &Tensor) -> Option<Arc<Paged>> {
        tensor.recipe::<Paged>().filter(|paged| paged.dims == tensor.shape())
    }

    /// The same on any device.
    pub fn anywhere(tensor: &Tensor) -> Option<Arc<Paged>> {
        Paged::of(tensor).or_else(|| Paged::on_gpu(tensor).cloned())
    }

    /// Rows of no positions, for a tensor with these other dimensions to grow from.
    pub fn empty_on(device: Device, budget: &Arc<PageBudget>, [batch, heads, _, width]: [usize; 4]) -> Result<Paged> {
        let rows = fallible::filled(Row::default(), batch)?;
        Ok(Paged { dims: [batch, heads, 0, width], rows, budget: budget.clone(), device })
    }

    fn tensor(&self, rows: Vec<Row>, positions: usize) -> Result<Tensor> {
        let (dims, device) = ([rows.len(), self.dims[1], positions, self.dims[3]], self.device);
        let paged = Paged { dims, rows, budget: self.budget.clone(), device };
        match device.is_cpu() {
            true => Tensor::deferred(DType::F32, &dims, paged),
            false => Tensor::on_device(DType::F32, &dims, |_| Box::new(gpu::OnGpu(Arc::new(paged)))),
        }
    }

    /// The stretches of one head's positions, each with the number of its first. Any others are zeros. An axis of length one
    /// broadcasts.
    pub fn stretches(&self, batch: usize, head: usize) -> impl Iterator<Item = (usize, &[f32])> {
        let (row, head) = (&self.rows[batch % self.dims[0]], head % self.dims[1]);
        (row.start..).step_by(PAGE_LEN).zip(row.holds.iter().map(move |hold| hold.read(head, self.dims[3])))
    }

    /// Sets `all` to the positions of one head.
    pub fn gather(&self, batch: usize, head: usize, all: &mut [f32]) {
        let (row, width) = (&self.rows[batch % self.dims[0]], self.dims[3]);
        all[..row.start * width].fill(0.0);
        self.stretches(batch, head).for_each(|(first, own)| all[first * width..][..own.len()].copy_from_slice(own));
        all[row.end() * width..].fill(0.0);
    }

    /// The memory of a page on the host, which starts with the positions of `last`.
    fn host_page(&self, last: Option<&Hold>) -> Result<Memory> {
        let [_, heads, _, width] = self.dims;
        let mut floats: Vec<_> = fallible::with_capacity(heads * PAGE_LEN * width)?;
        for head in 0..heads {
            floats.extend(last.map_or(&[][..], |last| last.read(head, width)).iter().copied().map(UnsafeCell::new));
            floats.resize_with((head + 1) * PAGE_LEN * width, UnsafeCell::default);
        }
        Ok(Memory::Host(floats))
    }

    /// A row with its own positions up to `at`, and then `count` more. `new_page` is as [`host_page`](Self::host_page).
    ///
    /// `write` gets each hold that is the first to reach some of those, their places in it, and how many came before them.
    fn lengthen(
        &self,
        row: &Row,
        at: usize,
        count: usize,
        mut new_page: impl FnMut(Option<&Hold>) -> Result<Memory>,
        mut write: impl FnMut(&mut Hold, Range<usize>, usize),
    ) -> Result<Row> {
        let bytes = crate::byte_count(DType::F32, &[self.dims[1], PAGE_LEN, self.dims[3]])?;
        let (mut holds, mut done) = (row.holds_before(at)?, 0);
        while done < count {
            let last = holds.pop_if(|last| last.len() < PAGE_LEN);
            let kept = last.as_ref().map_or(0, |last| last.len());
            let len = PAGE_LEN.min(kept + count - done);
            let mut hold = match last.as_ref().and_then(|last| last.lengthened(len)) {
                Some(longer) => longer,
                None => {
                    let charge = self.budget.charge(bytes)?;
                    Hold::new(new_page(last.as_deref())?, len, charge)
                }
            };
            write(&mut hold, kept..len, done);
            fallible::push(&mut holds, Arc::new(hold))?;
            done += len - kept;
        }
        Ok(Row { holds: Arc::new(holds), start: row.start, repeats: false })
    }

    /// A tensor of this many `positions`, in which each row has its own up to `at(row)`, then the fresh ones, and then zeros.
    ///
    /// It is `None` if that would leave zeros between a row's positions. Only a last page that another tensor has appended to is copied.
    pub fn append(&self, fresh: Fresh<'_>, at: impl Fn(usize) -> usize, positions: usize) -> Result<Option<Tensor>> {
        let ([_, heads, _, width], Fresh { floats, strides, count }) = (self.dims, fresh);
        let fits = |(batch, row): (usize, &Row)| {
            (row.start..=row.end()).contains(&at(batch)) && at(batch) + count <= positions
        };
        if !self.rows.iter().enumerate().all(fits) {
            return Ok(None);
        }
        let mut rows: Vec<_> = fallible::with_capacity(self.rows.len())?;
        for (batch, row) in self.rows.iter().enumerate() {
            let write = |hold: &mut Hold, places: Range<usize>, done: usize| {
                for head in 0..heads {
                    for (place, position) in places.clone().zip(done..) {
                        let start = batch * strides[0] + head * strides[1] + position * strides[2];
                        // SAFETY: the hold has just been made, as the first to reach these places.
                        unsafe { hold.write(head, place, width, &floats[start..][..width]) };
                    }
                }
            };
            rows.push(self.lengthen(row, at(batch), count, |last| self.host_page(last), write)?);
        }
        self.tensor(rows, positions).map(Some)
    }

    /// The rows of all the parts, each after its number of zeros, in a tensor of this many `positions`.
    ///
    /// It is `None` unless they are all paged on one device. They must have the same heads and features, and fit.
    pub fn join<'a>(parts: impl Iterator<Item = (&'a Tensor, usize)>, positions: usize) -> Result<Option<Tensor>> {
        let (mut rows, mut last) = (Vec::new(), None::<Arc<Paged>>);
        for (part, zeros) in parts {
            let is_beside = |part: &Arc<Paged>| last.as_ref().is_none_or(|last| last.device == part.device);
            let Some(part) = Paged::anywhere(part).filter(is_beside) else { return Ok(None) };
            fallible::extend(&mut rows, part.rows.iter().map(|row| Row { start: row.start + zeros, ..row.clone() }))?;
            last = Some(part);
        }
        last.map(|last| last.tensor(rows, positions)).transpose()
    }

    /// Some positions of some rows. It is `None` unless the positions before them are zeros.
    pub fn part(&self, rows: Range<usize>, positions: Range<usize>) -> Result<Option<Tensor>> {
        let mut own: Vec<_> = fallible::with_capacity(rows.len())?;
        for row in &self.rows[rows] {
            if !(positions.start..=positions.end).contains(&row.start) {
                return Ok(None);
            }
            let is_whole = row.end() <= positions.end;
            let holds = if is_whole { row.holds.clone() } else { Arc::new(row.holds_before(positions.end)?) };
            own.push(Row { holds, start: row.start - positions.start, repeats: false });
        }
        self.tensor(own, positions.len()).map(Some)
    }
}

impl Recipe for Paged {
    fn make(&self) -> Result<Tensor> {
        let ([_, heads, positions, width], mut dense) = (self.dims, Tensor::zeros(DType::F32, self.dims)?);
        for (number, all) in dense.as_mut_slice()?.chunks_mut(positions * width).enumerate() {
            self.gather(number / heads, number % heads, all);
        }
        Ok(dense)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const PAGE_BYTES: usize = 2 * PAGE_LEN * 3 * 4;

    /// Two heads of three features, which all follow from the numbers.
    fn dense(numbers: &[usize]) -> Tensor {
        let head = |head: usize| {
            numbers.iter().flat_map(move |it| [1usize, 2, 3].map(|feature| (it * (head + feature)) as f32))
        };
        Tensor::new([1, 2, numbers.len(), 3], head(0).chain(head(3)).collect()).unwrap()
    }

    fn append(old: &Tensor, at: usize, numbers: &[usize]) -> Result<Tensor> {
        Ok(Paged::of(old).unwrap().append(Fresh::of(&dense(numbers))?, |_| at, at + numbers.len())?.unwrap())
    }

    #[test]
    fn no_version_changes_however_others_are_made_from_it_and_dropped() {
        let budget = PageBudget::new(usize::MAX);
        let mut versions = vec![(budget.store(&dense(&[1])).unwrap().unwrap(), vec![1])];
        for step in 2..400usize {
            let dice = |sides: usize| (step * step * 2_654_435_761 + sides * step) / 7 % sides;
            let (old, numbers) = &versions[dice(versions.len())];
            let at = if dice(3) == 0 { dice(numbers.len()) } else { numbers.len() };
            let fresh: Vec<_> = (0..[1, 1, 5, 70][dice(4)]).map(|it| step * 100 + it).collect();
            versions.push((append(old, at, &fresh).unwrap(), [&numbers[..at], &fresh].concat()));
            if versions.len() > 4 {
                versions.swap_remove(dice(5));
            }
            versions.iter().for_each(|(tensor, numbers)| assert_eq!(tensor.read_once().unwrap(), dense(numbers)));
        }
        drop(versions);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn a_last_page_is_copied_only_while_another_version_has_appended_to_it() {
        let budget = PageBudget::new(2 * PAGE_BYTES);
        let first = budget.store(&dense(&[1; PAGE_LEN + 1])).unwrap().unwrap();
        let second = append(&first, PAGE_LEN + 1, &[2]).unwrap();
        let refusal = append(&first, PAGE_LEN + 1, &[3]).unwrap_err();
        assert_eq!(refusal.kind_or(ErrorKind::Op), ErrorKind::Overloaded);
        drop(second);
        append(&first, PAGE_LEN + 1, &[3]).unwrap();
        assert_eq!(budget.used(), 2 * PAGE_BYTES);
    }

    #[test]
    fn rows_are_joined_among_zeros_and_taken_apart_again() {
        let budget = PageBudget::new(usize::MAX);
        let [short, long] = [&[1][..], &[2, 3, 4]].map(|numbers| budget.store(&dense(numbers)).unwrap().unwrap());
        let both = Paged::of(&Paged::join([(&short, 1), (&long, 0)].into_iter(), 3).unwrap().unwrap()).unwrap();
        let part = |row: usize, positions| both.part(row..row + 1, positions).unwrap();
        assert_eq!(
            [part(0, 0..3), part(0, 1..2), part(1, 0..2)],
            [&[0, 1, 0][..], &[1], &[2, 3]].map(|it| Some(dense(it)))
        );
        assert_eq!((part(1, 1..3), budget.used()), (None, 2 * PAGE_BYTES));
    }
}
