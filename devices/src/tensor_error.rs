//! Why a tensor could not be made or read.

use std::{fmt, io};

use crate::{Device, ErrorKind, Failure};

/// A tensor was asked for something it cannot give, or could not be made.
///
/// If memory ran out, `?` turns it into an error of the kind [`ErrorKind::OutOfMemory`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorError(Cause);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Cause {
    /// With the bytes that were refused. It has no message yet, as there may be no memory for one until the caller has
    /// let go of its own.
    OutOfMemory(usize),
    Other(ErrorKind, Box<str>),
}

impl TensorError {
    #[cold]
    pub(crate) fn new(message: impl fmt::Display) -> TensorError {
        TensorError(Cause::Other(ErrorKind::BadInput, message.to_string().into()))
    }

    pub(crate) fn out_of_memory(bytes: usize) -> TensorError {
        TensorError(Cause::OutOfMemory(bytes))
    }

    fn is_out_of_memory(&self) -> bool {
        matches!(self.0, Cause::OutOfMemory(_) | Cause::Other(ErrorKind::OutOfMemory, _))
    }

    #[cold]
    pub(crate) fn not_on_host(device: Device) -> TensorError {
        TensorError::new(format_args!("the tensor is on {device}, expected it on the host"))
    }

    #[cold]
    pub(crate) fn too_large(shape: &[usize]) -> TensorError {
        TensorError::new(format_args!("a tensor of shape {shape:?} is too large"))
    }
}

/// What the engine's own crates need of the error. It is a trait so that it stays out of the public API.
#[doc(hidden)]
pub trait TensorErrorInternals {
    /// The error that keeps the kind and message of a failure.
    fn from_failure(failure: Failure) -> Self;
    /// The failure that has its kind and message.
    fn into_failure(self) -> Failure;
    /// [`ErrorKind::OutOfMemory`] if memory ran out, [`ErrorKind::Overloaded`] if pages did, and else `other`.
    fn kind_or(&self, other: ErrorKind) -> ErrorKind;
    /// The error of a file's reader or writer.
    fn into_io(self) -> io::Error;
}

impl TensorErrorInternals for TensorError {
    fn from_failure(failure: Failure) -> TensorError {
        TensorError(Cause::Other(failure.kind, failure.message.into()))
    }

    fn into_failure(self) -> Failure {
        Failure::new(if let Cause::Other(kind, _) = self.0 { kind } else { ErrorKind::OutOfMemory }, self)
    }

    fn kind_or(&self, other: ErrorKind) -> ErrorKind {
        match self.0 {
            Cause::Other(ErrorKind::Overloaded, _) => ErrorKind::Overloaded,
            _ if self.is_out_of_memory() => ErrorKind::OutOfMemory,
            _ => other,
        }
    }

    fn into_io(self) -> io::Error {
        let kind = if self.is_out_of_memory() { io::ErrorKind::OutOfMemory } else { io::ErrorKind::InvalidData };
        io::Error::new(kind, self)
    }
}

impl fmt::Display for TensorError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::OutOfMemory(bytes) => write!(f, "out of memory: cannot allocate {bytes} bytes"),
            Cause::Other(_, message) => f.write_str(message),
        }
    }
}

impl std::error::Error for TensorError {}
