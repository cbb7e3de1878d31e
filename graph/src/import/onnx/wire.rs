//! Protobuf's wire format, read from a stream. A field's bytes stay in the file until they are asked for, so that
//! weights can go straight to their tensors.

use std::io::{self, BufRead, BufReader, Read, SeekFrom};
use std::ops::Range;

use ringmail_devices::check_room;

use crate::import::{ImportError, Source};

pub(super) type Decoded<T = ()> = Result<T, ImportError>;

/// A stretch of the file.
pub(super) type Span = Range<u64>;

enum Payload {
    Varint(u64),
    /// Four or eight bytes.
    Fixed(Span),
    Delimited(Span),
}

pub(super) struct Field {
    pub number: u64,
    offset: u64,
    payload: Payload,
}

pub(super) fn damaged(offset: u64, what: impl std::fmt::Display) -> ImportError {
    ImportError::in_binary(offset as usize, format_args!("the ONNX model is damaged: {what}"))
}

impl Field {
    fn is_not(&self, expected: &str) -> ImportError {
        damaged(self.offset, format_args!("expected {expected} in field {}", self.number))
    }

    pub fn int(&self) -> Decoded<i64> {
        if let Payload::Varint(value) = self.payload { Ok(value as i64) } else { Err(self.is_not("an integer")) }
    }

    /// Where a message or a text lies.
    pub fn span(&self) -> Decoded<Span> {
        if let Payload::Delimited(span) = &self.payload { Ok(span.clone()) } else { Err(self.is_not("bytes")) }
    }

    /// Where one number of `width` bytes lies, or a packed list of them.
    pub fn fixed(&self, width: u64) -> Decoded<Span> {
        match &self.payload {
            Payload::Fixed(span) if span.end - span.start == width => Ok(span.clone()),
            Payload::Delimited(span) if (span.end - span.start) % width == 0 => Ok(span.clone()),
            _ => Err(self.is_not("floats")),
        }
    }
}

pub(super) struct Reader<'a> {
    source: BufReader<&'a mut dyn Source>,
    position: u64,
    len: u64,
    /// How many bytes have been read as numbers and text, rather than skipped or put in tensors.
    pub decoded_bytes: usize,
}

fn unreadable(error: io::Error) -> ImportError {
    ImportError::new(error.to_string())
}

impl<'a> Reader<'a> {
    pub fn new(source: &'a mut dyn Source) -> Decoded<Reader<'a>> {
        let len = source.seek(SeekFrom::End(0)).map_err(unreadable)?;
        source.rewind().map_err(unreadable)?;
        Ok(Reader { source: BufReader::new(source), position: 0, len, decoded_bytes: 0 })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    fn seek(&mut self, position: u64) -> Decoded {
        self.source.seek_relative(position.wrapping_sub(self.position) as i64).map_err(unreadable)?;
        self.position = position;
        Ok(())
    }

    fn overrun(&self, offset: u64, end: u64, wanted: impl std::fmt::Display) -> ImportError {
        match end == self.len {
            true => ImportError::in_binary(offset as usize, format_args!("the file is cut off: expected {wanted}")),
            false => damaged(offset, format_args!("a message ends early; expected {wanted}")),
        }
    }

    fn varint(&mut self, end: u64) -> Decoded<u64> {
        let (start, mut value) = (self.position, 0);
        for shift in (0..64).step_by(7) {
            let byte = self.source.fill_buf().map_err(unreadable)?.first().copied().filter(|_| self.position < end);
            let byte = byte.ok_or_else(|| self.overrun(start, end, "a number"))?;
            self.source.consume(1);
            self.position += 1;
            self.decoded_bytes += 1;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(damaged(start, "a number has more than 10 bytes"))
    }

    /// Takes the first field off what is left of a message.
    pub fn next_field(&mut self, rest: &mut Span) -> Decoded<Option<Field>> {
        if rest.is_empty() {
            return Ok(None);
        }
        let Span { start: offset, end } = *rest;
        self.seek(offset)?;
        let key = self.varint(end)?;
        let (number, wire_type) = (key >> 3, key & 7);
        let len = match wire_type {
            _ if number == 0 => return Err(damaged(offset, "expected a field, but its number is 0")),
            0 => {
                let payload = Payload::Varint(self.varint(end)?);
                rest.start = self.position;
                return Ok(Some(Field { number, offset, payload }));
            }
            1 => 8,
            2 => self.varint(end)?,
            5 => 4,
            _ => return Err(damaged(offset, format_args!("expected a field, but its wire type is {wire_type}"))),
        };
        let left = end - self.position;
        if len > left {
            return Err(self.overrun(offset, end, format_args!("{len} bytes, but only {left} are left")));
        }
        let span = self.position..self.position + len;
        rest.start = span.end;
        let payload = if wire_type == 2 { Payload::Delimited(span) } else { Payload::Fixed(span) };
        Ok(Some(Field { number, offset, payload }))
    }

    /// Fills `target` with the bytes from `start` on.
    pub fn read_at(&mut self, start: u64, target: &mut [u8]) -> Decoded {
        self.seek(start)?;
        self.position += target.len() as u64;
        self.source.read_exact(target).map_err(unreadable)
    }

    fn read_span(&mut self, span: Span) -> Decoded<Vec<u8>> {
        let len = (span.end - span.start) as usize;
        check_room(len).map_err(|error| ImportError::in_binary(span.start as usize, error))?;
        let mut bytes = vec![0; len];
        self.decoded_bytes += bytes.len();
        self.read_at(span.start, &mut bytes).map(|()| bytes)
    }

    pub fn bytes(&mut self, field: &Field) -> Decoded<Vec<u8>> {
        self.read_span(field.span()?)
    }

    pub fn text(&mut self, field: &Field) -> Decoded<String> {
        String::from_utf8(self.bytes(field)?).map_err(|_| field.is_not("UTF-8 text"))
    }

    /// Appends one float, or a packed list of them.
    pub fn floats(&mut self, field: &Field, list: &mut Vec<f32>) -> Decoded {
        list.extend(self.read_span(field.fixed(4)?)?.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        Ok(())
    }

    /// Visits one integer, or a packed list of them.
    pub fn ints(&mut self, field: &Field, visit: &mut dyn FnMut(i64)) -> Decoded {
        let Payload::Delimited(span) = &field.payload else { return field.int().map(visit) };
        self.seek(span.start)?;
        while self.position < span.end {
            visit(self.varint(span.end)? as i64);
        }
        Ok(())
    }
}
