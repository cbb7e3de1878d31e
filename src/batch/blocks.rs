//! Puts tensors into a larger one, and cuts parts out again. Pages and rows on a GPU are shared, and anything else is copied.

use ringmail_devices::{
    Failure, JoinedRows, Paged, Shape, TensorErrorInternals, TensorInternals, fallible, with_dtype,
};

use crate::{Element, ErrorKind, Tensor, TensorError};

/// A GPU copies rows piece by piece. With more pieces to a row than this, the way through the host is quicker.
const MOST_PIECES: usize = 64;

fn stays_on_gpu(tensor: &Tensor, row_axis: usize) -> bool {
    !tensor.device().is_cpu() && tensor.shape()[..row_axis].iter().product::<usize>() <= MOST_PIECES
}

/// Copies a block of shape `extent` from the start of one row-major array to the start of another.
fn copy_block<T: Element>(
    source: &[T],
    source_shape: &[usize],
    target: &mut [T],
    target_shape: &[usize],
    extent: &[usize],
) -> Result<(), TensorError> {
    let len = |shape: &[usize]| shape.iter().product::<usize>();
    if source_shape[1..] == extent[1..] && target_shape[1..] == extent[1..] {
        return fallible::copy(&mut target[..len(extent)], &source[..len(extent)]);
    }
    let rows = source.chunks(len(&source_shape[1..])).zip(target.chunks_mut(len(&target_shape[1..])));
    rows.take(extent[0])
        .try_for_each(|(from, to)| copy_block(from, &source_shape[1..], to, &target_shape[1..], &extent[1..]))
}

/// Copies a block of shape `extent` from one corner in `source` to another in `target`.
fn copy(
    (source, from): (&Tensor, &[usize]),
    (target, to): (&mut Tensor, &[usize]),
    extent: &[usize],
) -> Result<(), TensorError> {
    if extent.contains(&0) {
        return Ok(());
    }
    let (source, target_shape) = (source.read_once().map_err(TensorError::from_failure)?, Shape::from(target.shape()));
    let offset = |shape: &[usize], corner: &[usize]| shape.iter().zip(corner).fold(0, |sum, (len, at)| sum * len + at);
    with_dtype!(source.dtype(), T => {
        let (from, to) = (offset(source.shape(), from), offset(&target_shape, to));
        copy_block(&source.as_slice::<T>()?[from..], source.shape(), &mut target.as_mut_slice()?[to..], &target_shape, extent)
    })
}

fn cannot_copy(error: TensorError) -> Failure {
    Failure::new(error.kind_or(ErrorKind::BadInput), format!("cannot copy rows: {error}"))
}

/// Whether a block of this shape has all of a tensor's heads and features, and so can share its pages.
fn has_whole_positions(tensor: &Tensor, shape: &[usize]) -> bool {
    matches!((tensor.shape(), shape), ([_, own_heads, _, own_width], [_, heads, _, width]) if own_heads == heads && own_width == width)
}

/// A tensor of this shape that has each part at its corner, and zeros elsewhere. The parts follow each other along `axis`.
pub(super) fn assemble(parts: &[(&Tensor, Shape)], shape: &[usize], axis: usize) -> Result<Tensor, Failure> {
    let rows = parts.iter().map(|(part, _)| part.shape()[0]).fold(0, usize::saturating_add);
    if rows == shape[0] && parts.iter().all(|(part, _)| has_whole_positions(part, shape)) {
        let paged = Paged::join(parts.iter().map(|(part, corner)| (*part, corner[2])), shape[2]);
        if let Some(paged) = paged.map_err(cannot_copy)? {
            return Ok(paged);
        }
    }
    if parts.iter().any(|(part, _)| stays_on_gpu(part, axis))
        && let Some(joined) = JoinedRows::join(axis, parts.iter().map(|(part, _)| (*part, 0..part.shape()[axis])))
        && joined.shape() == shape
    {
        return Ok(joined);
    }
    let mut whole = Tensor::zeros(parts[0].0.dtype(), shape).map_err(cannot_copy)?;
    let origin = Shape::from_elem(0, shape.len());
    for (part, corner) in parts {
        copy((&part.on_host()?, &origin), (&mut whole, corner), part.shape()).map_err(cannot_copy)?;
    }
    Ok(whole)
}

/// The same as [`cut_out`]. Whole rows along `axis` stay on their GPU, where they keep all of the tensor alive.
pub(super) fn cut_rows(whole: &Tensor, corner: &[usize], shape: &[usize], axis: usize) -> Result<Tensor, Failure> {
    let rows = stays_on_gpu(whole, axis).then(|| (whole, corner[axis]..corner[axis] + shape[axis]));
    JoinedRows::join(axis, rows.into_iter())
        .filter(|rows| rows.shape() == shape)
        .map_or_else(|| cut_out(whole, corner, shape), Ok)
}

/// The part of a tensor that has this corner and this shape. It blocks while a tensor on a GPU is copied to the host.
pub(crate) fn cut_out(whole: &Tensor, corner: &[usize], shape: &[usize]) -> Result<Tensor, Failure> {
    if shape == whole.shape() {
        return Ok(whole.clone());
    }
    if let Some(paged) = Paged::anywhere(whole).filter(|_| has_whole_positions(whole, shape)) {
        let [rows, positions] = [0, 2].map(|axis| corner[axis]..corner[axis] + shape[axis]);
        if let Some(part) = paged.part(rows, positions).map_err(cannot_copy)? {
            return Ok(part);
        }
    }
    let (mut part, origin) =
        (Tensor::zeros(whole.dtype(), shape).map_err(cannot_copy)?, Shape::from_elem(0, shape.len()));
    copy((&whole.on_host()?, corner), (&mut part, &origin), shape).map_err(cannot_copy)?;
    Ok(part)
}
