//! The allocator, and descriptions of memory. Values are always on the host, wherever a net runs.

use std::alloc::Layout;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use ort_sys::{OrtAllocator, OrtAllocatorType, OrtApi, OrtMemType, OrtMemoryInfo, OrtMemoryInfoDeviceType};

use crate::c::{self, Handle, Ignored, Out, entries, release, write_all};
use crate::status::{Result, Status};

#[derive(PartialEq)]
struct MemoryInfo {
    allocator: OrtAllocatorType,
    id: c_int,
    kind: OrtMemType,
}

impl Handle<OrtMemoryInfo> for MemoryInfo {}

const HOST_NAME: &CStr = c"Cpu";
static HOST: MemoryInfo =
    MemoryInfo { allocator: OrtAllocatorType::OrtDeviceAllocator, id: 0, kind: OrtMemType::OrtMemTypeDefault };

/// Every allocator that is handed out is this one, so releasing one does nothing.
static ALLOCATOR: OrtAllocator = OrtAllocator {
    Alloc: Some(allocate),
    Free: Some(free),
    Info: Some(info),
    // SAFETY: the three functions that must be there are.
    ..unsafe { OrtAllocator::default() }
};

/// A block is aligned to this, and this much before it holds its layout.
const HEADER: usize = 64;

extern "system" fn allocate(_: *mut OrtAllocator, size: usize) -> *mut c_void {
    let Ok(layout) = Layout::from_size_align(size.saturating_add(HEADER), HEADER) else { return null_mut() };
    // SAFETY: the layout is not empty, and what it gives has room for the header.
    unsafe {
        let start = std::alloc::alloc(layout);
        if start.is_null() {
            return null_mut();
        }
        start.cast::<Layout>().write(layout);
        start.add(HEADER).cast()
    }
}

unsafe extern "system" fn free(_: *mut OrtAllocator, block: *mut c_void) {
    if !block.is_null() {
        // SAFETY: the block is from `allocate`, which wrote its header.
        unsafe {
            let start = block.byte_sub(HEADER);
            std::alloc::dealloc(start.cast(), start.cast::<Layout>().read());
        }
    }
}

extern "system" fn info(_: *const OrtAllocator) -> *const OrtMemoryInfo {
    (&raw const HOST).cast()
}

fn block(size: usize) -> Result<*mut c_void> {
    let block = Some(allocate(null_mut(), size)).filter(|block| !block.is_null());
    block.ok_or_else(|| Status::failed(format!("out of memory for {size} bytes")))
}

/// A copy that the caller frees through the allocator. It is null if there are no items.
pub(crate) fn hand_out<T: Copy>(items: &[T]) -> Result<*mut T> {
    if items.is_empty() {
        return Ok(null_mut());
    }
    let start = block(size_of_val(items))?.cast();
    // SAFETY: the block has room for them all, and is aligned for any type that the API has.
    unsafe { write_all(start, items.len(), items.iter().copied()) };
    Ok(start)
}

pub(crate) fn hand_out_text(text: &str) -> Result<*mut c_char> {
    Ok(hand_out(c::text(text).as_bytes_with_nul())?.cast())
}

unsafe extern "system" fn device_type(_: *const OrtMemoryInfo, out: *mut OrtMemoryInfoDeviceType) {
    // SAFETY: the caller gives a place for the result.
    unsafe { out.write(OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU) }
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseMemoryInfo = release::<MemoryInfo, _>;
    api.MemoryInfoGetDeviceType = device_type;
    entries! { api;
        fn GetAllocatorWithDefaultOptions(out: Out<'a, *mut OrtAllocator>) {
            out.set((&raw const ALLOCATOR).cast_mut());
        }
        fn CreateAllocator(_session: Ignored, _memory: Ignored, out: Out<'a, *mut OrtAllocator>) {
            out.set((&raw const ALLOCATOR).cast_mut());
        }
        fn AllocatorAlloc(_allocator: Ignored, size: usize, out: Out<'a, *mut c_void>) {
            out.set(block(size)?);
        }
        fn AllocatorFree(allocator: *mut OrtAllocator, block: *mut c_void) {
            // SAFETY: there is only one allocator, so the block is its own.
            unsafe { free(allocator, block) }
        }
        fn AllocatorGetInfo(_allocator: Ignored, out: Out<'a, *const OrtMemoryInfo>) {
            out.lend(&HOST);
        }
        fn GetTensorMemoryInfo(_value: Ignored, out: Out<'a, *const OrtMemoryInfo>) {
            out.lend(&HOST);
        }
        fn SessionGetMemoryInfoForInputs(_session: Ignored, out: *mut *const OrtMemoryInfo, len: usize) {
            // SAFETY: the array has room for `len`.
            unsafe { write_all(out, len, std::iter::repeat(info(&ALLOCATOR))) }
        }
        fn CreateMemoryInfo(
            name: &'a CStr, allocator: OrtAllocatorType, id: c_int, kind: OrtMemType, out: Out<'a, *mut OrtMemoryInfo>,
        ) {
            if name != HOST_NAME {
                return Err(Status::unsupported(format!("values in the memory {name:?}; keep them on the CPU")));
            }
            out.give(MemoryInfo { allocator, id, kind });
        }
        fn CompareMemoryInfo(one: &'a MemoryInfo, other: &'a MemoryInfo, out: Out<'a, c_int>) {
            out.set(if one == other { 0 } else { -1 });
        }
        fn MemoryInfoGetName(_memory: Ignored, out: Out<'a, *const c_char>) {
            out.set(HOST_NAME.as_ptr());
        }
        fn MemoryInfoGetId(memory: &'a MemoryInfo, out: Out<'a, c_int>) {
            out.set(memory.id);
        }
        fn MemoryInfoGetMemType(memory: &'a MemoryInfo, out: Out<'a, OrtMemType>) {
            out.set(memory.kind);
        }
        fn MemoryInfoGetType(memory: &'a MemoryInfo, out: Out<'a, OrtAllocatorType>) {
            out.set(memory.allocator);
        }
    }
    api.SessionGetMemoryInfoForOutputs = api.SessionGetMemoryInfoForInputs;
}
