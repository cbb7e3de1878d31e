//! Rows of tensors on a GPU, seen as one tensor. Batches of sessions are joined and split so, and their state stays on its device.
//!
//! Nothing is copied until a run needs the rows in one piece. Until then they keep the whole of each tensor that they are from.

use std::any::Any;
use std::ops::Range;

use crate::{DType, Device, DeviceMemory, Failure, Shape, Tensor, TensorError, TensorErrorInternals, TensorInternals};

/// The memory of such a tensor.
pub struct JoinedRows {
    device: Device,
    axis: usize,
    /// Each is in one piece, on any device.
    parts: Vec<(Tensor, Range<usize>)>,
}

/// Bytes that go from one tensor to another.
#[derive(Clone)]
pub struct Piece {
    /// The index of their source.
    pub source: usize,
    /// Where they are there.
    pub from: Range<usize>,
    /// Where they start in the target.
    pub to: usize,
}

impl Piece {
    /// A tensor on the host that is made of pieces of others there.
    pub(crate) fn join(pieces: &[Piece], sources: &[Tensor], dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        let join = || {
            let mut whole = Tensor::zeros(dtype, shape)?;
            for Piece { source, from, to } in pieces {
                whole.as_mut_bytes()?[*to..][..from.len()].copy_from_slice(&sources[*source].as_bytes()?[from.clone()]);
            }
            Ok(whole)
        };
        join().map_err(TensorError::into_failure)
    }
}

impl JoinedRows {
    /// The rows that a tensor stands for, if any.
    pub fn of(tensor: &Tensor) -> Option<&JoinedRows> {
        (tensor.device_memory()? as &dyn Any).downcast_ref()
    }

    /// These rows of each tensor, one after another along `axis`.
    ///
    /// It is `None` unless one is on a GPU, they agree in all else, and each is in one piece or is all of such a tensor.
    pub fn join<'a>(axis: usize, given: impl Iterator<Item = (&'a Tensor, Range<usize>)>) -> Option<Tensor> {
        let (mut parts, mut first, mut count) = (Vec::<(Tensor, Range<usize>)>::new(), None, 0);
        let others = |tensor: &'a Tensor| (tensor.dtype(), &tensor.shape()[..axis], &tensor.shape()[axis + 1..]);
        for (tensor, rows) in given {
            if others(tensor) != others(first.get_or_insert(tensor)) || tensor.is_empty() || rows.is_empty() {
                return None;
            }
            count += rows.len();
            let alone = [(tensor.clone(), rows.clone())];
            let own = match JoinedRows::of(tensor) {
                Some(joined) if joined.axis == axis && rows.len() == tensor.shape()[axis] => &joined.parts[..],
                _ if tensor.is_in_one_piece() => &alone,
                _ => return None,
            };
            for (source, rows) in own {
                match parts.last_mut() {
                    Some((last, own)) if is_same(last, source) && own.end == rows.start => own.end = rows.end,
                    _ => parts.push((source.clone(), rows.clone())),
                }
            }
        }
        let device = parts.iter().map(|(source, _)| source.device()).find(|device| !device.is_cpu())?;
        let (mut shape, dtype) = (Shape::from(first?.shape()), first?.dtype());
        shape[axis] = count;
        match &parts[..] {
            // Sessions that meet again in the same order get the state of their last run as it is.
            [(whole, _)] if *whole.shape() == *shape => Some(whole.clone()),
            _ => Tensor::on_device(dtype, &shape, |_| Box::new(JoinedRows { device, axis, parts })).ok(),
        }
    }

    /// The tensors that the rows are from.
    pub fn sources(&self) -> impl Iterator<Item = &Tensor> {
        self.parts.iter().map(|(source, _)| source)
    }

    /// The copies that put them in one piece.
    pub fn pieces(&self) -> Vec<Piece> {
        let (first, mut pieces, mut to) = (&self.parts[0].0, Vec::new(), 0);
        let row_bytes = first.shape()[self.axis + 1..].iter().product::<usize>() * first.dtype().size();
        for outer in 0..first.shape()[..self.axis].iter().product() {
            for (source, (tensor, rows)) in self.parts.iter().enumerate() {
                let [start, end] =
                    [rows.start, rows.end].map(|row| (outer * tensor.shape()[self.axis] + row) * row_bytes);
                pieces.push(Piece { source, from: start..end, to });
                to += end - start;
            }
        }
        pieces
    }
}

fn is_same(a: &Tensor, b: &Tensor) -> bool {
    a.device_memory().zip(b.device_memory()).is_some_and(|(a, b)| std::ptr::addr_eq(a, b)) && a.shape() == b.shape()
}

impl DeviceMemory for JoinedRows {
    fn device(&self) -> Device {
        self.device
    }

    fn read(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        let sources = self.sources().map(Tensor::on_host).collect::<Result<Vec<_>, _>>()?;
        Piece::join(&self.pieces(), &sources, dtype, shape)
    }

    fn peek(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        let sources = self.sources().map(Tensor::peek).collect::<Result<Vec<_>, _>>()?;
        Piece::join(&self.pieces(), &sources, dtype, shape)
    }

    fn is_in_one_piece(&self) -> bool {
        false
    }
}
