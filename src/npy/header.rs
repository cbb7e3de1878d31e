//! The header of an npy file: a Python dictionary with the type, order and shape.
//!
//! The npy crates parse it as a general Python literal, with no bound on size or nesting, and refuse the `3L` that
//! Python 2 wrote. Only three fixed keys are needed.

use std::io::{self, Read, Write};

use super::{invalid, read_start, wrong_format};
use crate::DType;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_RANK: usize = 64;
const MAX_HEADER_BYTES: u32 = 1 << 20;

const NUMBER_CODES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
];

/// How one element is stored.
#[derive(Clone, Copy)]
pub(super) enum Item {
    Number(DType),
    /// This many UTF-32 characters, padded with zeros.
    Chars(usize),
    /// This many bytes, padded with zeros.
    Bytes(usize),
}

impl Item {
    pub(super) fn size(self) -> usize {
        match self {
            Item::Number(dtype) => dtype.size(),
            Item::Chars(count) => count.saturating_mul(4),
            Item::Bytes(count) => count,
        }
    }

    fn parse(code: &str) -> io::Result<Item> {
        let width = |kind| code.strip_prefix(kind)?.parse().ok().filter(|&width| width > 0);
        let number = NUMBER_CODES.iter().find(|(known, _)| *known == code).map(|&(_, dtype)| Item::Number(dtype));
        number.or(width('U').map(Item::Chars)).or(width('S').map(Item::Bytes)).ok_or_else(|| {
            unsupported(&match code.chars().next() {
                Some('O') => "pickled Python objects".to_string(),
                Some('c') => "complex numbers".to_string(),
                Some('M' | 'm') => "dates or durations".to_string(),
                _ => format!("elements of type {code:.20?}"),
            })
        })
    }
}

fn unsupported(what: &str) -> io::Error {
    invalid(format!("the array holds {what}; expected real numbers, booleans or strings (convert it with `astype`)"))
}

pub(super) struct Header {
    pub(super) item: Item,
    /// Whether the byte order is not this machine's.
    pub(super) swapped: bool,
    pub(super) fortran_order: bool,
    pub(super) shape: Vec<usize>,
}

impl Header {
    /// Reads a header, and gives its length in bytes too.
    pub(super) fn read(source: &mut impl Read) -> io::Result<(Header, u64)> {
        let start = read_start(source)?;
        let cut_off = || invalid("the file is cut off inside the array's header");
        let length_bytes = match start.strip_prefix(MAGIC) {
            Some([1, _]) => 2,
            Some([2 | 3, _]) => 4,
            Some([major, minor]) => {
                return Err(invalid(format!("the npy version is {major}.{minor}; expected 1 to 3")));
            }
            _ if !start.is_empty() && start.iter().zip(MAGIC).all(|(a, b)| a == b) => return Err(cut_off()),
            _ => return Err(wrong_format(&start, source, "an npy array, as `numpy.save` writes")),
        };
        let mut fill = |bytes: &mut [u8]| {
            let at_end = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
            source.read_exact(bytes).map_err(|error| if at_end(&error) { cut_off() } else { error })
        };
        let mut length = [0; 4];
        fill(&mut length[..length_bytes])?;
        let length = u32::from_le_bytes(length);
        if length > MAX_HEADER_BYTES {
            return Err(invalid(format!("the header claims {length} bytes; expected at most {MAX_HEADER_BYTES}")));
        }
        let mut text = vec![0; length as usize];
        fill(&mut text)?;
        Ok((Header::parse(&String::from_utf8_lossy(&text))?, (start.len() + length_bytes + text.len()) as u64))
    }

    fn parse(text: &str) -> io::Result<Header> {
        let text = text.split_whitespace().collect::<String>().replace('"', "'");
        let after = |key: &str| text.split_once(&format!("'{key}':")).map_or("", |(_, value)| value);
        let damaged = |expected| invalid(format!("the array's header is damaged; expected {expected}"));
        if after("descr").starts_with(['[', '(']) {
            return Err(unsupported("records"));
        }
        let descr = between(after("descr"), '\'', '\'').ok_or_else(|| damaged("a type for 'descr'"))?;
        let fortran_order = match after("fortran_order") {
            value if value.starts_with("True") => true,
            value if value.starts_with("False") => false,
            _ => return Err(damaged("True or False for 'fortran_order'")),
        };
        let shape = between(after("shape"), '(', ')').and_then(|dims| {
            let dims = dims.split_terminator(',').map(|dim| dim.trim_end_matches('L').parse().ok());
            dims.collect::<Option<Vec<usize>>>().filter(|shape| shape.len() <= MAX_RANK)
        });
        Ok(Header {
            item: Item::parse(descr.trim_start_matches(['<', '>', '|', '=']))?,
            swapped: descr.starts_with(if cfg!(target_endian = "little") { '>' } else { '<' }),
            fortran_order,
            shape: shape.ok_or_else(|| damaged("a tuple of up to 64 sizes for 'shape'"))?,
        })
    }

    /// Writes the header of a row-major array in this machine's byte order.
    pub(super) fn write(sink: &mut (impl Write + ?Sized), item: Item, shape: &[usize]) -> io::Result<()> {
        if shape.len() > MAX_RANK {
            return Err(invalid(format!("the tensor has {} dimensions; NumPy allows {MAX_RANK}", shape.len())));
        }
        let code = match item {
            Item::Number(dtype) => {
                let code = NUMBER_CODES.iter().find(|(_, known)| *known == dtype);
                code.ok_or_else(|| invalid(format!("NumPy has no type for {dtype}")))?.0.to_string()
            }
            Item::Chars(count) => format!("U{count}"),
            Item::Bytes(count) => format!("S{count}"),
        };
        let order = if cfg!(target_endian = "little") { '<' } else { '>' };
        let dims: String = shape.iter().map(|dim| format!("{dim},")).collect();
        let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({dims}), }}");
        // The data starts at a multiple of 64 bytes, after the magic, the version, the length and a newline.
        let preamble = MAGIC.len() + 4;
        let length = (preamble + text.len() + 1).next_multiple_of(64) - preamble;
        sink.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes()].concat())?;
        writeln!(sink, "{text:0$}", length - 1)
    }
}

fn between(text: &str, open: char, close: char) -> Option<&str> {
    Some(text.strip_prefix(open)?.split_once(close)?.0)
}
