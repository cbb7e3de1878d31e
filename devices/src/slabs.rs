//! Puts small weights side by side, so that they too are read from [huge pages](crate::huge_pages).
//!
//! A slab is filled once, from its start, and goes back to the system with the last of its tensors. Weights that are loaded together
//! are mostly dropped together, so little of one outlasts its use.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::buffer::Buffer;
use crate::huge_pages::SMALLEST as HAS_OWN_PAGES;
use crate::memory::Block;
use crate::{Tensor, TensorInternals};

/// Several huge pages, so that the end which no tensor fits is a small share.
const SLAB_BYTES: usize = 8 << 20;
/// A net whose weights are all smaller is not worth a huge page.
const FEWEST_BYTES: usize = 16 << 10;
const ALIGN: usize = 64;

/// The slab that is being filled, and how far it is.
static OPEN: Mutex<(Weak<Block>, usize)> = Mutex::new((Weak::new(), 0));

/// A slab, and where it has this many bytes that nothing else has.
fn take(bytes: usize) -> Option<(Arc<Block>, usize)> {
    // The child of a fork may find it locked for good.
    let (open, used) = &mut *OPEN.try_lock_for(std::time::Duration::from_millis(10))?;
    let slab = match open.upgrade().filter(|_| *used + bytes <= SLAB_BYTES) {
        Some(slab) => slab,
        None => {
            let slab = Arc::new(Block::zeroed(SLAB_BYTES).ok()?);
            (*open, *used) = (Arc::downgrade(&slab), 0);
            slab
        }
    };
    let start = std::mem::replace(used, (*used + bytes).next_multiple_of(ALIGN));
    Some((slab, start))
}

/// A copy of a tensor in a slab, if it is of a size to gain by that and there is memory.
pub(crate) fn copy_of(tensor: &Tensor) -> Option<Tensor> {
    let bytes = tensor.as_bytes().ok().filter(|bytes| (FEWEST_BYTES..HAS_OWN_PAGES).contains(&bytes.len()))?;
    let (slab, start) = take(bytes.len())?;
    // SAFETY: `take` has given these bytes of the slab to this caller alone.
    let part = |len| Ok(unsafe { Buffer::part_of(slab, start, len) });
    let mut copy = Tensor::with_buffer(tensor.dtype(), tensor.shape(), part).ok()?;
    copy.as_mut_bytes().ok()?.copy_from_slice(bytes);
    Some(copy.with_layout(tensor.layout()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_keep_their_elements_however_many_slabs_they_fill() {
        let original = |number: usize| Tensor::from(vec![number as u8; FEWEST_BYTES + number * 50_001]);
        let mut copies = Vec::from_iter((0..25).map(|number| (number, copy_of(&original(number)).unwrap())));
        copies.retain(|(number, _)| number % 3 > 0);
        for (number, copy) in copies {
            assert!(copy == original(number) && copy.as_ptr().addr().is_multiple_of(ALIGN));
        }
        assert!([FEWEST_BYTES - 1, HAS_OWN_PAGES].iter().all(|&len| copy_of(&vec![0u8; len].into()).is_none()));
    }
}
