//! Pages on a GPU. The host keeps the lists of them and takes the new ones, and kernels fill them by way of a table.
//!
//! Whoever queues such a kernel holds the longer tensor until the work has ended. No other tensor can then reach the positions that
//! it writes, even if its run has failed and the next has begun.

use std::any::Any;
use std::sync::Arc;

use super::page::{GpuPage, Hold, Memory, PAGE_LEN};
use super::{Paged, Result, Row};
use crate::{DType, Device, DeviceMemory, ErrorKind, Failure, Tensor, TensorError};
use crate::{TensorErrorInternals, TensorInternals, fallible};

/// Makes a page of this shape. It starts with a copy of this many floats of another, if one is given.
pub type NewPage<'a> = dyn FnMut([usize; 3], Option<(&Tensor, usize)>) -> Result<GpuPage, Failure> + 'a;

/// The memory of a paged tensor on a GPU.
pub(super) struct OnGpu(pub Arc<Paged>);

/// What a kernel gets in place of a paged tensor: a list of its pages, in the GPU's memory.
///
/// Each row has `stride` words: the four of its `RowHeader`, and then the address of each page.
#[derive(Clone)]
pub struct PageTable {
    /// It may hold other tables too.
    pub words: Tensor,
    /// Where this one starts there.
    pub offset: usize,
    /// The words of a row.
    pub stride: usize,
    /// Whether the tensor is the one that was appended to, whose rows end before their new positions.
    pub is_past: bool,
}

/// How a row of a [`PageTable`] starts. Positions outside `start..end` are zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowHeader {
    /// The first position in its first page.
    pub start: usize,
    /// Where its new positions start.
    pub fresh: usize,
    /// Where they end.
    pub end: usize,
    /// Whether they are its own to write, and not those of a row that it repeats.
    pub writes: bool,
}

impl RowHeader {
    /// How many words it takes.
    pub const WORDS: usize = 4;

    fn words(self) -> [u64; RowHeader::WORDS] {
        [self.start, self.fresh, self.end, self.writes.into()].map(|number| number as u64)
    }

    /// The header of a row, and the addresses of its pages.
    pub(crate) fn split(row: &[u64]) -> Option<(RowHeader, &[u64])> {
        let (header, pages) = row.split_first_chunk()?;
        let [start, fresh, end, writes] = header.map(|word| word as usize);
        Some((RowHeader { start, fresh, end, writes: writes != 0 }, pages))
    }
}

impl PageTable {
    /// The words that a row needs for this many positions.
    pub fn stride_for(positions: usize) -> usize {
        RowHeader::WORDS + positions.div_ceil(PAGE_LEN)
    }

    /// The table that a tensor stands for, if any.
    pub fn of(tensor: &Tensor) -> Option<&PageTable> {
        (tensor.device_memory()? as &dyn Any).downcast_ref()
    }

    /// A tensor of floats that stands for it.
    pub fn tensor(self, shape: &[usize]) -> Result<Tensor> {
        Tensor::on_device(DType::F32, shape, |_| Box::new(self))
    }
}

impl DeviceMemory for PageTable {
    fn device(&self) -> Device {
        self.words.device()
    }

    fn read(&self, _: DType, _: &[usize]) -> Result<Tensor, Failure> {
        Err(Failure::new(ErrorKind::BadInput, "only a kernel can read a table of pages"))
    }

    fn is_in_one_piece(&self) -> bool {
        false
    }
}

impl Paged {
    /// The pages of a tensor on a GPU, if it has any.
    pub fn on_gpu(tensor: &Tensor) -> Option<&Arc<Paged>> {
        let OnGpu(paged) = (tensor.device_memory()? as &dyn Any).downcast_ref()?;
        Some(paged)
    }

    /// The tensor in which each row on a GPU has `count` more positions, which a kernel must write. Its table is added to `words`.
    pub fn grow(
        &self,
        count: usize,
        new_page: &mut NewPage<'_>,
        stride: usize,
        words: &mut Vec<u64>,
    ) -> Result<Tensor> {
        let ([_, heads, positions, width], mut rows) =
            (self.dims, fallible::with_capacity::<Vec<Row>>(self.rows.len())?);
        let mut page = |last: Option<&Hold>| {
            let start = last.map(|last| (&last.on_gpu().floats, last.len() * heads * width));
            let page = new_page([PAGE_LEN, heads, width], start).map_err(TensorError::from_failure)?;
            Ok(Memory::Gpu(Box::new(page)))
        };
        for old in &self.rows {
            let repeated = rows.last().filter(|_| old.repeats).cloned();
            let writes = repeated.is_none();
            let row = repeated.map_or_else(|| self.lengthen(old, old.end(), count, &mut page, |_, _, _| ()), Ok)?;
            let header = RowHeader { start: row.start, fresh: old.end(), end: row.end(), writes };
            let pages = row.holds.iter().map(|hold| hold.on_gpu().address).chain(std::iter::repeat(0));
            assert!(RowHeader::WORDS + row.holds.len() <= stride);
            fallible::extend(words, header.words().into_iter().chain(pages).take(stride))?;
            rows.push(row);
        }
        self.tensor(rows, positions + count)
    }

    /// The same elements, for a row of a batch that has all the inputs of the row before it, and so needs no pages of its own.
    pub fn repeated(&self) -> Result<Tensor> {
        self.tensor(self.rows.iter().map(|row| Row { repeats: true, ..row.clone() }).collect(), self.dims[2])
    }

    fn download(&self, read: impl Fn(&dyn DeviceMemory, &[usize]) -> Result<Tensor, Failure>) -> Result<Tensor> {
        let ([_, heads, positions, width], mut dense) = (self.dims, Tensor::zeros(DType::F32, self.dims)?);
        for (row, all) in self.rows.iter().zip(dense.as_mut_slice::<f32>()?.chunks_mut(heads * positions * width)) {
            for (first, hold) in (row.start..).step_by(PAGE_LEN).zip(row.holds.iter()) {
                // Another session may be writing the rest of the page.
                let memory = hold.on_gpu().floats.device_memory().expect("a page is not empty");
                let page = read(memory, &[hold.len(), heads, width]).map_err(TensorError::from_failure)?;
                for (number, features) in page.as_slice::<f32>()?.chunks(width).enumerate() {
                    all[(number % heads * positions + first + number / heads) * width..][..width]
                        .copy_from_slice(features);
                }
            }
        }
        Ok(dense)
    }
}

impl DeviceMemory for OnGpu {
    fn device(&self) -> Device {
        self.0.device
    }

    fn read(&self, dtype: DType, _: &[usize]) -> Result<Tensor, Failure> {
        self.0.download(|page, shape| page.read(dtype, shape)).map_err(|error| error.into_failure().on(self.0.device))
    }

    fn peek(&self, dtype: DType, _: &[usize]) -> Result<Tensor, Failure> {
        self.0.download(|page, shape| page.peek(dtype, shape)).map_err(|error| error.into_failure().on(self.0.device))
    }

    fn is_in_one_piece(&self) -> bool {
        false
    }
}
