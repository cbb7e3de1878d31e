//! The engine's errors, as the exceptions of `ringmail.errors`.

use std::fmt::Display;

use pyo3::prelude::*;
use ringmail::ErrorKind;

fn exception(class: &str, message: impl Display) -> PyErr {
    Python::attach(|py| {
        let made = py.import("ringmail.errors").and_then(|errors| errors.call_method1(class, (message.to_string(),)));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}

pub fn invalid(message: impl Display) -> PyErr {
    exception("InvalidArgument", message)
}

pub fn unsupported(message: impl Display) -> PyErr {
    exception("NotImplemented", message)
}

pub fn raise(error: impl Into<ringmail::Error>) -> PyErr {
    let error = error.into();
    let class = match error.kind() {
        ErrorKind::File => "InvalidProtobuf",
        ErrorKind::BadNet => "InvalidGraph",
        ErrorKind::BadInput | ErrorKind::Settings => "InvalidArgument",
        ErrorKind::NoDevice | ErrorKind::DeviceLost => "EPFail",
        ErrorKind::Op => "RuntimeException",
        ErrorKind::OutOfMemory => "OutOfMemory",
        ErrorKind::Overloaded => "Overloaded",
        ErrorKind::Deadline => "DeadlineExceeded",
        ErrorKind::Cancelled => "Cancelled",
        _ => "Fail",
    };
    exception(class, error)
}

/// For a file that cannot be written, which is no fault of a model.
pub fn cannot_write(error: ringmail::Error) -> PyErr {
    pyo3::exceptions::PyOSError::new_err(error.to_string())
}
