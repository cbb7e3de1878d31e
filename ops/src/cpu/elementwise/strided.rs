//! Copying the elements that strides pick from a tensor.

use ringmail_devices::{DType, Shape, Tensor, fallible};

use super::cells::{Cell, by_cell};
use super::walk::{Dim, Walk};
use super::{PIECE_LEN, rearrange};
use crate::cpu::dense::image::transpose_each;
use crate::cpu::dense::team::Team;
use crate::{OpContext, OpResult};

/// How many elements apart the neighbours along each axis of a row-major tensor are.
pub(crate) fn strides(shape: &[usize]) -> Shape {
    let mut strides = Shape::from_elem(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis];
    }
    strides
}

/// Some elements of a tensor, in the order of an output. There is none for an empty output.
pub struct Strided {
    /// Where the first lies.
    pub offset: usize,
    pub walk: Walk<1>,
}

impl Strided {
    /// From `offset` on, `lens` steps along each axis of the output, each of which moves by that axis's stride.
    pub(crate) fn stepping(offset: usize, lens: &[usize], strides: &[usize]) -> Option<Strided> {
        let dims = lens.iter().zip(strides).rev().map(|(&len, &step)| Dim { len, strides: [step] });
        (!lens.contains(&0)).then(|| Strided { offset, walk: Walk::new(dims) })
    }

    /// Whether they are all of a tensor's, in their order.
    pub(crate) fn is_all_of(&self, tensor: &Tensor) -> bool {
        self.walk.outer.is_empty() && self.walk.inner.strides == [1] && self.walk.inner.len == tensor.len()
    }

    /// All of a tensor of this shape, with axis `axes[i]` as axis `i`.
    pub fn transposed(shape: &[usize], axes: &[usize]) -> Option<Strided> {
        (!shape.contains(&0)).then(|| {
            let strides = strides(shape);
            let dims = axes.iter().rev().map(|&axis| Dim { len: shape[axis], strides: [strides[axis]] });
            Strided { offset: 0, walk: Walk::new(dims) }
        })
    }

    /// The box of `lens` whose first corner is `starts`, in a tensor of this shape.
    pub fn boxed(shape: &[usize], starts: &[usize], lens: &[usize]) -> Option<Strided> {
        if lens.contains(&0) {
            return None;
        }
        let strides = strides(shape);
        Strided::stepping(starts.iter().zip(&strides).map(|(start, stride)| start * stride).sum(), lens, &strides)
    }
}

/// The number, rows and columns of the source's matrices, if the walk transposes ones with no side below `least`.
pub fn as_matrices(Walk { inner: rows, outer }: &Walk<1>, least: usize) -> Option<[usize; 3]> {
    let (columns, count) = match outer[..] {
        [columns] => (columns, 1),
        [columns, batch] if batch.strides == [rows.len * columns.len] => (columns, batch.len),
        _ => return None,
    };
    let is_transposed = columns.strides == [1] && rows.strides == [columns.len];
    (is_transposed && rows.len.min(columns.len) >= least).then_some([count, rows.len, columns.len])
}

/// Sets an output to these elements of input 0. If they are all of it in order, the two share their memory.
pub(crate) fn select_output(
    cx: &mut OpContext<'_>,
    index: usize,
    shape: &[usize],
    elements: Option<Strided>,
) -> OpResult {
    let source = cx.input(0)?;
    if elements.as_ref().is_some_and(|elements| elements.is_all_of(source)) {
        cx.set_output(index, source.reshape(shape)?);
        return Ok(());
    }
    rearrange(cx, index, shape, |cx, source, output| select(cx, source, elements, output))
}

/// Writes these elements of `source` to `output`.
pub(crate) fn select(cx: &OpContext<'_>, source: &Tensor, elements: Option<Strided>, output: &mut Tensor) -> OpResult {
    let Some(Strided { offset, walk }) = elements else { return Ok(()) };
    match as_matrices(&walk, 8) {
        Some([count, rows, columns]) if source.dtype() == DType::F32 => {
            let matrices = &source.as_slice()?[offset..][..count * rows * columns];
            transpose_each(Team::of(cx), matrices, output.as_mut_slice()?, rows, columns)
        }
        _ => by_cell!(source.dtype(), copy_cells(cx, source, offset, &walk, output)),
    }
}

fn copy_cells<C: Cell>(
    cx: &OpContext<'_>,
    source: &Tensor,
    offset: usize,
    walk: &Walk<1>,
    output: &mut Tensor,
) -> OpResult {
    let source = C::read(source)?;
    cx.share_chunks(C::write(output)?, PIECE_LEN, |start, output| {
        walk.for_each_run(start, output, |run, [from]| {
            let mut from = offset.wrapping_add(from);
            match walk.inner.strides {
                [0] => fallible::fill(run, &source[from]),
                [1] => fallible::copy(run, &source[from..][..run.len()]),
                [stride] => run.iter_mut().try_for_each(|y| {
                    let x = &source[from];
                    from = from.wrapping_add(stride);
                    fallible::assign(y, x)
                }),
            }
        })
    })
}
