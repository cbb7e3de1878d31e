//! Failures, as the C API reports them.

use std::ffi::c_char;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ort_sys::OrtErrorCode::{self, *};
use ort_sys::{OrtStatus, OrtStatusPtr, stub};
use ringmail::{Error, ErrorKind, TensorError};

pub(crate) type Result<T = ()> = std::result::Result<T, Status>;

pub(crate) struct Status(OrtErrorCode, String);

impl Status {
    pub fn failed(message: impl Display) -> Status {
        Status(ORT_FAIL, message.to_string())
    }

    pub fn invalid(message: impl Display) -> Status {
        Status(ORT_INVALID_ARGUMENT, message.to_string())
    }

    pub fn unsupported(what: impl Display) -> Status {
        Status(ORT_NOT_IMPLEMENTED, format!("ringmail's back end for `ort` does not support {what}"))
    }

    /// Says what the message is about.
    pub fn about(self, subject: impl Display) -> Status {
        Status(self.0, format!("{subject}: {}", self.1))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        let code = match error.kind() {
            ErrorKind::File | ErrorKind::BadNet => ORT_INVALID_GRAPH,
            ErrorKind::BadInput | ErrorKind::Settings => ORT_INVALID_ARGUMENT,
            ErrorKind::NoDevice | ErrorKind::DeviceLost => ORT_EP_FAIL,
            ErrorKind::Op => ORT_RUNTIME_EXCEPTION,
            _ => ORT_FAIL,
        };
        Status(code, error.to_string())
    }
}

impl From<TensorError> for Status {
    fn from(error: TensorError) -> Status {
        Error::from(error).into()
    }
}

/// How `work` ends. A panic is a failure too, as it must not unwind through the C API.
pub(crate) fn of(work: impl FnOnce() -> Result) -> OrtStatusPtr {
    let panicked = |_| Err(Status::failed("ringmail's back end for `ort` panicked"));
    match catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked) {
        Ok(()) => OrtStatusPtr::default(),
        Err(Status(code, message)) => stub::Error::new_sys(code, message.replace('\0', "\\0")),
    }
}

/// `GetErrorMessage`, which puts the one word of the entries that were left unfilled more clearly.
pub(crate) unsafe extern "system" fn message(status: *const OrtStatus) -> *const c_char {
    // SAFETY: every status of this table is made by `stub::Error`.
    let error = unsafe { stub::Error::cast_from_sys(status) };
    match error.message() {
        "Unimplemented" => c"ringmail's back end for `ort` does not support this part of ONNX Runtime's API".as_ptr(),
        _ => error.message_ptr(),
    }
}
