//! Slices and splits of images that have their channels last, which keep that layout.

use ringmail_devices::{Layout, TensorInternals};

use crate::cpu::dense::team::Team;
use crate::cpu::elementwise::strided::{Strided, select};
use crate::traits::Parts;
use crate::{OpContext, OpResult};

pub(super) fn write(cx: &mut OpContext<'_>, parts: Parts) -> OpResult {
    for (index, (shape, elements)) in parts.into_iter().enumerate() {
        let (source, Strided { offset, walk }) = (cx.input(0)?, &elements);
        if walk.outer.is_empty() && walk.inner.strides == [1] && walk.inner.len == source.len() {
            cx.set_output(index, source.clone());
            continue;
        }
        let mut part = cx.alloc_output(index, source.dtype(), &shape)?.with_layout(Layout::ChannelsLast);
        match (walk.inner.strides, &walk.outer[..]) {
            // Some channels of each pixel. Threads take the pixels that they have in the layers on either side.
            ([1], [pixels]) => {
                let (from, size) = (source.as_bytes()?, source.byte_len() / source.len());
                let (len, [step]) = (walk.inner.len * size, pixels.strides);
                Team::of(cx).share_rows(part.as_mut_bytes()?, len, len / 4 + 16, &|first, to| {
                    for (pixel, to) in (first..).zip(to.chunks_exact_mut(len)) {
                        to.copy_from_slice(&from[offset.wrapping_add(pixel.wrapping_mul(step)) * size..][..len]);
                    }
                })?;
            }
            _ => select(cx, source, Some(elements), &mut part)?,
        }
        cx.set_output(index, part);
    }
    Ok(())
}
