//! Writing positions into pages, and reading them out again.

use ringmail_devices::queue::DevicePtr;
use ringmail_devices::{PageTable, Tensor};
use ringmail_ops::builtin::nn::cache::Appending;
use ringmail_ops::{GpuContext, GpuContextInternals, OpError, OpResult};

use super::launch::{Grid, NULL, Operands, launch, source};

pub(crate) const SOURCE: &str = source!("pages.cuh", "pages.cu");

/// The kernels' `Table`, for a tensor at this address.
pub(super) fn table_arg(tensor: &Tensor, address: DevicePtr) -> [u64; 3] {
    let words = |table: &PageTable| [address.address(), table.stride as u64, if table.is_past { 1 } else { 2 }];
    PageTable::of(tensor).map_or([0; 3], words)
}

/// Whether output 0 is in pages.
pub(crate) fn has_paged_output(cx: &GpuContext<'_>) -> bool {
    cx.output(0).is_ok_and(|output| PageTable::of(output).is_some())
}

fn dims(tensor: &Tensor) -> OpResult<[usize; 4]> {
    tensor.shape().try_into().map_err(|_| OpError::new("pages hold only tensors of 4 dimensions"))
}

/// Sets output 0 to input 0, which is in pages.
pub(crate) fn read(cx: &mut GpuContext<'_>) -> OpResult {
    let ((y, table, _), [batch, heads, positions, len]) = (cx.first_pair()?, dims(cx.input(0)?)?);
    let (from, grid) = (table_arg(cx.input(0)?, table), Grid::elements(batch * heads * positions * len.div_ceil(4)));
    launch!(cx, grid, read_pages(y, from, batch, heads, positions, len))
}

/// Fills output 0, which is in pages. The numbers are the inputs that have the new positions, the past, and where each row ends.
pub(crate) fn append(
    cx: &mut GpuContext<'_>,
    plan: Appending,
    [new, old]: [usize; 2],
    ends: Option<usize>,
) -> OpResult {
    let Appending { dims: [batch, heads, room, len], past, fresh, strides: [by_batch, by_head, by_row] } = plan;
    let (old, count, past) = match PageTable::of(cx.input(old)?) {
        Some(_) => (NULL, room - past, 0),
        None => (cx.input_ptr(old)?, room, past),
    };
    let (y, x) = (table_arg(cx.output(0)?, cx.output_ptr(0)?), cx.input_ptr(new)?);
    let misplaced = |index| {
        move |end| {
            OpError::input(
                index,
                format!("holds {end}, but pages on a GPU take new positions only right behind a session's own"),
            )
        }
    };
    let (fault, ends) = match ends {
        Some(index) => (cx.flag(misplaced(index))?, cx.input_ptr(index)?),
        None => (NULL, NULL),
    };
    let grid = Grid::elements(batch * heads * count * len.div_ceil(4));
    launch!(
        cx,
        grid,
        append_to_pages(y, x, old, ends, batch, heads, count, len, past, fresh, by_batch, by_head, by_row, fault)
    )
}

/// The same for a `Concat` of a past and new positions.
pub(crate) fn concat(cx: &mut GpuContext<'_>) -> OpResult {
    let (dims @ [_, heads, room, len], fresh) = (dims(cx.output(0)?)?, dims(cx.input(1)?)?[2]);
    append(
        cx,
        Appending { dims, past: room - fresh, fresh, strides: [heads * fresh * len, fresh * len, len] },
        [1, 0],
        None,
    )
}
