//! The C side of the table: its handles and arguments, and the macro that makes its entries.
//!
//! All of this rests on the C API's rules, which `ort` keeps: a handle is one that this table gave out and that has not been
//! released, text ends with a NUL, and an array is as long as its caller says.

use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::path::PathBuf;

use ort_sys::os_char;

use crate::status::{Result, Status};

/// Marks what lies behind a pointer to the opaque type `C`.
pub(crate) trait Handle<C>: Sized {}

/// An argument of an entry, made from the `Raw` one that the table declares.
pub(crate) trait FromC<Raw>: Sized {
    /// # Safety
    /// `raw` keeps the C API's rules, and what it points to outlives the result.
    unsafe fn from_c(raw: Raw) -> Result<Self>;
}

/// An argument that makes no difference here.
pub(crate) struct Ignored;

/// Where a result goes.
pub(crate) struct Out<'a, T>(&'a mut MaybeUninit<T>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) {
        self.0.write(value);
    }
}

impl<C> Out<'_, *mut C> {
    /// Hands out a new handle, for [`release`] to free.
    pub fn give(self, object: impl Handle<C>) {
        self.set(Box::into_raw(Box::new(object)).cast());
    }
}

impl<C> Out<'_, *const C> {
    /// Hands out a handle that something else owns.
    pub fn lend(self, object: &impl Handle<C>) {
        self.set(std::ptr::from_ref(object).cast());
    }
}

/// The entry that frees a handle from [`Out::give`].
pub(crate) unsafe extern "system" fn release<T: Handle<C>, C>(handle: *mut C) {
    if !handle.is_null() {
        // SAFETY: the handle is a boxed `T`, and is released once.
        drop(unsafe { Box::from_raw(handle.cast::<T>()) });
    }
}

/// Every argument that is passed as a pointer, and must be there.
macro_rules! pointers {
    ($([$($generics:tt)*] $raw:ident: $from:ty => $to:ty = $conversion:expr;)*) => {$(
        impl<$($generics)*> FromC<$from> for $to {
            unsafe fn from_c($raw: $from) -> Result<Self> {
                if $raw.is_null() {
                    return Err(Status::invalid("an argument is a null pointer"));
                }
                // SAFETY: the pointer is not null, and the caller vouches for what it points to.
                Ok(unsafe { $conversion })
            }
        }
    )*};
}

pointers! {
    [T: Handle<C>, C] raw: *const C => &T = &*raw.cast();
    [T: Handle<C>, C] raw: *mut C => &T = &*raw.cast();
    [T: Handle<C>, C] raw: *mut C => &mut T = &mut *raw.cast();
    [T] raw: *mut T => Out<'_, T> = Out(&mut *raw.cast());
    [] raw: *const c_char => &CStr = CStr::from_ptr(raw);
    [] raw: *const c_char => String = CStr::from_ptr(raw).to_string_lossy().into_owned();
    [] raw: *const os_char => PathBuf = path(raw);
}

impl<T: Handle<C>, C> FromC<*const C> for Option<&T> {
    unsafe fn from_c(raw: *const C) -> Result<Self> {
        // SAFETY: the caller vouches for the handle, unless it is null.
        Ok(unsafe { raw.cast::<T>().as_ref() })
    }
}

impl<T: Copy> FromC<T> for T {
    unsafe fn from_c(raw: T) -> Result<T> {
        Ok(raw)
    }
}

impl<Raw> FromC<Raw> for Ignored {
    unsafe fn from_c(_: Raw) -> Result<Ignored> {
        Ok(Ignored)
    }
}

/// # Safety
/// `start` points to text that ends with a NUL.
unsafe fn path(start: *const os_char) -> PathBuf {
    // SAFETY: nothing is read past the NUL.
    let units = unsafe { slice(start, (0..).take_while(|&at| *start.add(at) != 0).count()) };
    #[cfg(windows)]
    let text: std::ffi::OsString = std::os::windows::ffi::OsStringExt::from_wide(units);
    #[cfg(unix)]
    let text: std::ffi::OsString =
        std::os::unix::ffi::OsStringExt::from_vec(units.iter().map(|unit| unit.to_ne_bytes()[0]).collect());
    text.into()
}

/// # Safety
/// `start` points to `len` elements, unless that is 0.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// An array of arguments.
///
/// # Safety
/// As for [`slice`], and for [`FromC::from_c`] of each element.
pub(crate) unsafe fn list<Raw: Copy, T: FromC<Raw>>(start: *const Raw, len: usize) -> Result<Vec<T>> {
    // SAFETY: the caller vouches for it.
    unsafe { slice(start, len).iter().map(|&raw| T::from_c(raw)).collect() }
}

/// Fills the start of an array with as many items as it has room for.
///
/// # Safety
/// `start` points to room for `len` elements.
pub(crate) unsafe fn write_all<T>(start: *mut T, len: usize, items: impl IntoIterator<Item = T>) {
    // SAFETY: each index is below `len`.
    items.into_iter().zip(0..len).for_each(|(item, index)| unsafe { start.add(index).write(item) });
}

/// Text as C reads it, which is up to any NUL.
pub(crate) fn text(text: &str) -> CString {
    CString::new(text.split('\0').next().unwrap_or_default()).unwrap_or_default()
}

/// Makes entries of the table, each from a body whose arguments are [`FromC`], and that may fail with `?`.
///
/// An entry is generic in its raw arguments, so that putting it in the table infers them, and checks them against the body's.
macro_rules! entries {
    ($api:ident; $(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $body:block)*) => {$({
        #[allow(non_camel_case_types, clippy::extra_unused_lifetimes, reason = "each argument names its own type")]
        unsafe extern "system" fn entry<'a, $($arg),*>($($arg: $arg),*) -> ort_sys::OrtStatusPtr
        where
            $($type: $crate::c::FromC<$arg>),*
        {
            $crate::status::of(|| {
                // SAFETY: the entry's caller keeps the C API's rules.
                $(let $arg: $type = unsafe { $crate::c::FromC::from_c($arg) }?;)*
                $body;
                Ok(())
            })
        }
        $api.$name = entry;
    })*};
}

/// Makes entries that only ever give one answer. Their arguments are named just to be counted.
macro_rules! answer {
    ($api:ident; $result:expr; $($name:ident($($arg:ident),*)),* $(,)?) => {$({
        #[allow(non_camel_case_types, reason = "each argument names its own type")]
        extern "system" fn entry<$($arg),*>($(_: $arg),*) -> ort_sys::OrtStatusPtr {
            $crate::status::of(|| $result)
        }
        $api.$name = entry;
    })*};
}

pub(crate) use {answer, entries};
