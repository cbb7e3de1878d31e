//! How a simulated kernel follows a table of pages. Its twin sees the tensor in one piece.

use std::sync::Arc;

use super::memory::{Cell, Form, MemoryUse, Operand, poisoned};
use crate::pages::RowHeader;
use crate::{Device, ErrorKind, Failure, PAGE_LEN, PageTable, Tensor, TensorErrorInternals};

/// A [`PageTable`], less its words.
#[derive(Clone)]
pub(super) struct Listing {
    pub form: Form,
    offset: usize,
    stride: usize,
    is_past: bool,
}

/// One position of one row.
struct Place<'a> {
    header: RowHeader,
    row: usize,
    position: usize,
    /// The page that has it and its number there, unless it is outside the row's own positions.
    page: Option<(&'a Cell, usize)>,
}

impl Listing {
    pub fn new(table: &PageTable, form: Form) -> Listing {
        Listing { form, offset: table.offset, stride: table.stride, is_past: table.is_past }
    }

    fn visit(
        &self,
        words: &Operand,
        reader: Option<Device>,
        mut visit: impl FnMut(Place<'_>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (memory, words): (&Arc<MemoryUse>, _) = (words.owner()?, words.read(reader)?);
        let no_table = || poisoned("holds no table of pages");
        let words = words.as_tensor().and_then(|words| words.as_slice::<u64>().ok()).ok_or_else(no_table)?;
        for row in 0..self.form.shape[0] {
            let own = words.get(self.offset + row * self.stride..).and_then(|rest| rest.get(..self.stride));
            let (header, addresses) = own.and_then(RowHeader::split).ok_or_else(no_table)?;
            let len = if self.is_past { header.fresh } else { header.end } - header.start;
            let pages = addresses.iter().take(len.div_ceil(PAGE_LEN)).map(|&address| memory.page_at(address));
            let pages = pages.collect::<Result<Vec<_>, _>>()?;
            for position in 0..self.form.shape[2] {
                let own = position.checked_sub(header.start).filter(|&own| own < len);
                visit(Place { header, row, position, page: own.map(|own| (&*pages[own / PAGE_LEN], own % PAGE_LEN)) })?;
            }
        }
        Ok(())
    }

    /// Where each head's features of a position are: in the tensor in one piece, and in a page.
    fn heads(&self, place: &Place<'_>) -> impl Iterator<Item = [std::ops::Range<usize>; 2]> {
        let [heads, positions, width] = [1, 2, 3].map(|axis| self.form.shape[axis]);
        let (row, position, own) = (place.row, place.position, place.page.map_or(0, |(_, own)| own));
        let starts = move |head| [(row * heads + head) * positions + position, own * heads + head];
        (0..heads).map(move |head| starts(head).map(|start| start * width..(start + 1) * width))
    }

    pub fn read(&self, words: &Operand, reader: Option<Device>) -> Result<Tensor, Failure> {
        let mut dense = Tensor::zeros(self.form.dtype, &self.form.shape).map_err(|error| error.into_failure())?;
        let all = dense.as_mut_slice::<f32>().map_err(|error| error.into_failure())?;
        self.visit(words, reader, |place| {
            let Some((page, _)) = place.page else { return Ok(()) };
            page.with_floats(|page| self.heads(&place).for_each(|[to, from]| all[to].copy_from_slice(&page[from])))
        })?;
        Ok(dense)
    }

    /// Writes the new positions of `dense`. Its others must be as they are already.
    pub fn write(&self, words: &Operand, dense: &Tensor) -> Result<(), Failure> {
        let all = dense.as_slice::<f32>().map_err(|error| error.into_failure())?;
        let same = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits());
        self.visit(words, None, |place| {
            let (RowHeader { fresh, writes, .. }, mut heads) = (place.header, self.heads(&place));
            let is_right = match place.page {
                _ if !writes => true,
                None => heads.all(|[own, _]| all[own].iter().all(|&float| float == 0.0)),
                Some((page, _)) if place.position < fresh => {
                    page.with_floats(|page| heads.all(|[own, kept]| same(&all[own], &page[kept])))?
                }
                Some((page, _)) => {
                    page.with_floats(|page| heads.for_each(|[from, to]| page[to].copy_from_slice(&all[from])))?;
                    true
                }
            };
            let why = "pages on a GPU take new positions only right behind a session's own";
            if is_right { Ok(()) } else { Err(Failure::new(ErrorKind::Op, why)) }
        })
    }
}
