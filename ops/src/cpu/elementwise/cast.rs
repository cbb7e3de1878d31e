//! Converting between element types.
//!
//! Elements pass through blocks of a 64-bit type that holds them exactly, so the number of loops grows with the
//! number of types and not with its square.

use ringmail_devices::{DType, Element, Tensor, bf16, f16, with_dtype};

use super::PIECE_LEN;
use crate::{OpContext, OpError, OpResult};

const BLOCK_LEN: usize = 256;

#[derive(Clone, Copy)]
enum Block<'a> {
    Floats(&'a [f64]),
    Signed(&'a [i64]),
    Unsigned(&'a [u64]),
}

trait Convert: Element {
    /// Calls `sink` with at most [`BLOCK_LEN`] elements, widened.
    fn widen(elements: &[Self], sink: &mut dyn FnMut(Block<'_>));
    fn narrow(block: Block<'_>, output: &mut [Self]);
}

#[inline]
fn map_into<A: Copy, B>(source: &[A], output: &mut [B], convert: impl Fn(A) -> B) {
    output.iter_mut().zip(source).for_each(|(y, &x)| *y = convert(x));
}

macro_rules! convert {
    ($($($rust:ty),* => $block:ident, |$x:ident| $from_float:expr, $from_integer:expr;)*) => {$($(
        impl Convert for $rust {
            fn widen(elements: &[Self], sink: &mut dyn FnMut(Block<'_>)) {
                let mut wide = [Default::default(); BLOCK_LEN];
                map_into(elements, &mut wide, Into::into);
                sink(Block::$block(&wide[..elements.len()]));
            }

            fn narrow(block: Block<'_>, output: &mut [Self]) {
                match block {
                    Block::Floats(wide) => map_into(wide, output, |$x| $from_float),
                    Block::Signed(wide) => map_into(wide, output, |$x| $from_integer),
                    Block::Unsigned(wide) => map_into(wide, output, |$x| $from_integer),
                }
            }
        }
    )*)*};
}

// A float is cut towards zero, and an integer that does not fit wraps. Halves are made from `f32` on every device.
// NaN becomes the least int32 or int64, as on x86, so that a missing value is not taken for category 0.
convert! {
    f32, f64 => Floats, |x| x as Self, x as Self;
    f16, bf16 => Floats, |x| Self::from_f32(x as f32), Self::from_f32(x as f32);
    i8, i16, u8, u16, u32 => Signed, |x| x as i64 as Self, x as Self;
    i32, i64 => Signed, |x| if x.is_nan() { Self::MIN } else { x as i64 as Self }, x as Self;
    u64 => Unsigned, |x| x as Self, x as Self;
    bool => Signed, |x| x != 0.0, x != 0;
}

/// Only here to complete `with_dtype!`: [`with_reader`] refuses strings before any element is touched.
impl Convert for String {
    fn widen(_: &[String], _: &mut dyn FnMut(Block<'_>)) {}
    fn narrow(_: Block<'_>, _: &mut [String]) {}
}

/// Given a start and a length, hands over that block of a tensor.
type Reader<'a> = dyn Fn(usize, usize, &mut dyn FnMut(Block<'_>)) + Sync + 'a;

fn with_reader(source: &Tensor, to: DType, work: &mut dyn FnMut(&Reader<'_>) -> OpResult) -> OpResult {
    if source.dtype() == DType::String || to == DType::String {
        return Err(OpError::new(format!("cannot convert {} to {to}", source.dtype())));
    }
    with_dtype!(source.dtype(), T => {
        let elements = source.as_slice::<T>()?;
        work(&|start, len, sink| T::widen(&elements[start..][..len], sink))
    })
}

fn convert_from<T: Convert>(read: &Reader<'_>, start: usize, output: &mut [T]) {
    for (number, output) in output.chunks_mut(BLOCK_LEN).enumerate() {
        read(start + number * BLOCK_LEN, output.len(), &mut |block| T::narrow(block, output));
    }
}

/// Converts `source` into `output`, which has as many elements. With a context, the work is shared among threads.
pub(crate) fn cast(cx: Option<&OpContext<'_>>, source: &Tensor, output: &mut Tensor) -> OpResult {
    // Quantised nets convert the sums of each product, which is worth a loop without the wide step.
    if let (Some(cx), DType::I32, DType::F32) = (cx, source.dtype(), output.dtype()) {
        let sums = source.as_slice::<i32>()?;
        return cx
            .share_chunks(output.as_mut_slice()?, PIECE_LEN, |start, to| map_into(&sums[start..], to, |x| x as f32));
    }
    with_reader(source, output.dtype(), &mut |read| {
        with_dtype!(output.dtype(), T => match (cx, output.as_mut_slice::<T>()?) {
            (Some(cx), output) => cx.share_chunks(output, PIECE_LEN, |start, to| convert_from(read, start, to))?,
            (None, output) => convert_from(read, 0, output),
        });
        Ok(())
    })
}

/// `source` as another type, for arguments and small inputs: it cannot be stopped. It is shared if it has that type
/// already.
pub fn converted(source: &Tensor, dtype: DType) -> OpResult<Tensor> {
    if source.dtype() == dtype {
        return Ok(source.clone());
    }
    let mut output = Tensor::zeros(dtype, source.shape())?;
    cast(None, source, &mut output)?;
    Ok(output)
}
