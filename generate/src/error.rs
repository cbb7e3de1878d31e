//! What can go wrong.

use std::fmt;
use std::path::Path;

use ringmail::ErrorKind;

/// The result of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;

/// An error of the engine, or one in a folder, a prompt or the options.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error { kind, message: message.to_string() }
    }

    pub(crate) fn bad_input(message: impl fmt::Display) -> Error {
        Error::new(ErrorKind::BadInput, message)
    }

    pub(crate) fn in_file(path: &Path, why: impl fmt::Display) -> Error {
        Error::new(ErrorKind::File, format_args!("cannot read {}: {why}", path.display()))
    }

    /// `File` for a folder, `BadNet` for a model that is no decoder, `BadInput` for a prompt or an option, and else the engine's.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<ringmail::Error> for Error {
    fn from(error: ringmail::Error) -> Error {
        Error::new(error.kind(), error)
    }
}

impl From<ringmail::TensorError> for Error {
    fn from(error: ringmail::TensorError) -> Error {
        ringmail::Error::from(error).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
