//! What can go wrong, for the server's owner and for a client.

use std::fmt;
use std::path::Path;

use ringmail::ErrorKind;

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each protocol has its own status for each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Invalid,
    /// A text has more tokens than the model takes.
    TooLong,
    NoKey,
    Forbidden,
    NotFound,
    /// The client has taken too long to send.
    TooSlow,
    TooLarge,
    Unsupported,
    Overloaded,
    Internal,
    Unavailable,
    Deadline,
}

/// Why settings were refused, a model could not be loaded, or a request has failed.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) kind: Kind,
    message: String,
    /// The request's parameter that is at fault.
    pub(crate) parameter: Option<String>,
}

/// A message may quote a request, which may be huge, and gRPC sends it in a header.
const LONGEST_MESSAGE: usize = 1000;

fn shortened(text: impl fmt::Display) -> String {
    let mut text = text.to_string();
    if text.len() > LONGEST_MESSAGE {
        let (head, tail) = (LONGEST_MESSAGE / 2, text.len() - LONGEST_MESSAGE / 2);
        text.replace_range(text.floor_char_boundary(head)..text.ceil_char_boundary(tail), " ... ");
    }
    text
}

impl Kind {
    pub fn error(self, message: impl fmt::Display) -> Error {
        Error { kind: self, message: shortened(message), parameter: None }
    }
}

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Kind::Invalid.error(message)
}

pub(crate) fn in_file(path: &Path, why: impl fmt::Display) -> Error {
    invalid(format_args!("cannot read {}: {why}", path.display()))
}

impl Error {
    /// Puts what it is about before the message.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Error {
        Error { message: shortened(format_args!("{subject}: {}", self.message)), ..self }
    }

    pub(crate) fn in_parameter(self, name: &str) -> Error {
        Error { parameter: Some(shortened(name)), ..self }
    }

    fn of_engine(kind: ErrorKind, message: impl fmt::Display) -> Error {
        let kind = match kind {
            // An op fails for what it is given, such as a token that is not in the table, so trying again is no use.
            ErrorKind::BadInput | ErrorKind::Op => Kind::Invalid,
            ErrorKind::Overloaded => Kind::Overloaded,
            ErrorKind::Deadline => Kind::Deadline,
            ErrorKind::Shutdown | ErrorKind::OutOfMemory | ErrorKind::DeviceLost => Kind::Unavailable,
            _ => Kind::Internal,
        };
        kind.error(message)
    }
}

impl From<ringmail::Error> for Error {
    fn from(error: ringmail::Error) -> Error {
        Error::of_engine(error.kind(), error)
    }
}

impl From<ringmail_generate::Error> for Error {
    fn from(error: ringmail_generate::Error) -> Error {
        Error::of_engine(error.kind(), error)
    }
}

impl From<ringmail::TensorError> for Error {
    fn from(error: ringmail::TensorError) -> Error {
        ringmail::Error::from(error).into()
    }
}

impl From<std::collections::TryReserveError> for Error {
    fn from(_: std::collections::TryReserveError) -> Error {
        Kind::Unavailable.error("the server has no memory for this request")
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Error {
        invalid(format_args!("cannot read the request's JSON: {error}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
