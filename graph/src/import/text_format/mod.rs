//! A parser for protobuf's text format that fills plain structs.
//!
//! `prost-reflect` reads this format too, but it builds a dynamic tree of the whole file at about 30 MB/s, and has no
//! limit on nesting. A net of a million ops must be converted op by op as it is read.

mod scalars;

use std::fmt::Display;

pub(super) use scalars::integer;

use super::ImportError;
use crate::Limits;

pub(super) type Result<T = ()> = std::result::Result<T, ImportError>;

/// How deeply messages may nest. It is `prost`'s limit, so that both formats hold the same nets.
const MAX_DEPTH: usize = 100;

/// A message type.
pub(super) trait Fields {
    /// The type's name, for errors.
    const NAME: &'static str;
    /// The names of its fields, for errors.
    const FIELDS: &'static [&'static str];

    /// Parses what follows a field's name. Gives `false`, and consumes nothing, if there is no such field.
    fn field(&mut self, name: &str, parser: &mut Parser<'_>) -> Result<bool>;
}

/// What a field can hold.
pub(super) trait Value: Sized {
    /// Whether the colon after the field's name is optional.
    const IS_MESSAGE: bool = false;

    fn parse(parser: &mut Parser<'_>) -> Result<Self>;
}

/// A field of a struct: optional or repeated.
pub(super) trait Slot {
    fn fill(&mut self, parser: &mut Parser<'_>) -> Result;
}

impl<T: Value> Slot for Option<T> {
    fn fill(&mut self, parser: &mut Parser<'_>) -> Result {
        parser.optional(self, T::parse)
    }
}

impl<T: Value> Slot for Vec<T> {
    fn fill(&mut self, parser: &mut Parser<'_>) -> Result {
        parser.repeated(|_, value| {
            self.try_reserve(1).map_err(|_| ImportError::new("out of memory: a list in the file is too long"))?;
            self.push(value);
            Ok(())
        })
    }
}

impl<T: Value> Value for Box<T> {
    const IS_MESSAGE: bool = T::IS_MESSAGE;

    fn parse(parser: &mut Parser<'_>) -> Result<Box<T>> {
        T::parse(parser).map(Box::new)
    }
}

/// Implements [`Fields`] and [`Value`] for a struct, from the names in the text and the slots they fill.
/// `by` names a function that parses the value in place of its type.
macro_rules! text_message {
    (@fill $parser:ident, $slot:expr) => { $slot.fill($parser) };
    (@fill $parser:ident, $slot:expr, $parse:ident) => { $parser.optional(&mut $slot, $parse) };
    (
        $message:ident { $($($name:literal)|+ => $($slot:ident).+ $(by $parse:ident)?,)* }
        ignoring $($ignored:literal)*
    ) => {
        impl Fields for $message {
            const NAME: &'static str = stringify!($message);
            const FIELDS: &'static [&'static str] = &[$($($name,)+)* $($ignored,)*];

            fn field(&mut self, name: &str, parser: &mut Parser<'_>) -> Result<bool> {
                match name {
                    $($($name)|+ => text_message!(@fill parser, self$(.$slot)+ $(, $parse)?)?,)*
                    $($ignored)|* => parser.skip_field()?,
                    _ => return Ok(false),
                }
                Ok(true)
            }
        }

        impl Value for $message {
            const IS_MESSAGE: bool = true;

            fn parse(parser: &mut Parser<'_>) -> Result<Self> {
                parser.message()
            }
        }
    };
}
pub(super) use text_message;

/// A value or message of any type, checked for syntax only.
#[derive(Default)]
struct Skipped;

impl Fields for Skipped {
    const NAME: &'static str = "a message";
    const FIELDS: &'static [&'static str] = &[];

    fn field(&mut self, _: &str, parser: &mut Parser<'_>) -> Result<bool> {
        parser.skip_field().map(|()| true)
    }
}

impl Value for Skipped {
    const IS_MESSAGE: bool = true;

    fn parse(parser: &mut Parser<'_>) -> Result<Skipped> {
        match parser.peek() {
            Some(b'{' | b'<') => parser.message(),
            Some(b'"' | b'\'') => Vec::<u8>::parse(parser).map(|_| Skipped),
            _ => parser.token("a value", |_, _| Some(Skipped)),
        }
    }
}

/// A position in a text.
pub(super) struct Parser<'a> {
    text: &'a [u8],
    at: usize,
    depth: usize,
    /// The latest field's name, and where it starts.
    field: &'a str,
    field_start: usize,
    limits: Limits,
    /// The name of the message type that is an op, and how many of those have begun.
    ops: (&'static str, usize),
}

impl<'a> Parser<'a> {
    /// Each `Op` in the text counts towards the limit on ops.
    pub(super) fn new<Op: Fields>(text: &'a [u8], limits: &Limits) -> Parser<'a> {
        Parser { text, at: 0, depth: 0, field: "", field_start: 0, limits: *limits, ops: (Op::NAME, 0) }
    }

    /// Parses the whole text as the fields of one message.
    pub(super) fn document(&mut self, message: &mut impl Fields) -> Result {
        while self.peek().is_some() {
            self.one_field(message, "a field name")?;
        }
        Ok(())
    }

    /// Where the latest field's name starts.
    pub(super) fn field_start(&self) -> usize {
        self.field_start
    }

    /// Parses the value of a field that may come only once.
    pub(super) fn optional<T: Value>(
        &mut self,
        slot: &mut Option<T>,
        parse: fn(&mut Parser<'_>) -> Result<T>,
    ) -> Result {
        if slot.is_some() {
            let message = format!("`{}` is given twice; expected it at most once", self.field);
            return Err(self.error_at(self.field_start, message));
        }
        self.colon::<T>()?;
        *slot = Some(parse(self)?);
        Ok(())
    }

    /// Parses one value or a list of them, and hands each to `take` with the offset where it starts.
    pub(super) fn repeated<T: Value>(&mut self, mut take: impl FnMut(usize, T) -> Result) -> Result {
        self.colon::<T>()?;
        let mut item = |parser: &mut Parser<'_>| {
            parser.peek();
            take(parser.at, T::parse(parser)?)
        };
        if !self.eat(b'[') {
            return item(self);
        }
        while !self.eat(b']') {
            item(self)?;
            if !self.eat(b',') && self.peek() != Some(b']') {
                return Err(self.expected("`,` or `]`"));
            }
        }
        Ok(())
    }

    /// Passes over what follows a field's name.
    pub(super) fn skip_field(&mut self) -> Result {
        self.repeated(|_, Skipped| Ok(()))
    }

    /// Parses a message in braces or angle brackets.
    pub(super) fn message<M: Fields + Default>(&mut self) -> Result<M> {
        let (close, expected) = match self.peek() {
            Some(b'{') => (b'}', "a field name or `}`"),
            Some(b'<') => (b'>', "a field name or `>`"),
            _ => return Err(self.expected(format!("`{{` after `{}`", self.field))),
        };
        if self.depth == MAX_DEPTH {
            return Err(self.error_at(self.at, format_args!("messages are nested more than {MAX_DEPTH} deep")));
        }
        if M::NAME == self.ops.0 {
            self.ops.1 += 1;
            self.limits.check_ops(self.ops.1).map_err(|why| self.error_at(self.at, why))?;
        }
        self.at += 1;
        self.depth += 1;
        let mut message = M::default();
        while !self.eat(close) {
            self.one_field(&mut message, expected)?;
        }
        self.depth -= 1;
        Ok(message)
    }

    fn one_field<M: Fields>(&mut self, message: &mut M, expected: &str) -> Result {
        if !self.peek().is_some_and(|byte| byte.is_ascii_alphabetic() || byte == b'_') {
            return Err(self.expected(expected));
        }
        self.field_start = self.at;
        self.field = self.take_while(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !message.field(self.field, self)? {
            return Err(self.unknown_field(M::NAME, M::FIELDS));
        }
        let _ = self.eat(b',') || self.eat(b';');
        Ok(())
    }

    fn colon<T: Value>(&mut self) -> Result {
        match self.eat(b':') || T::IS_MESSAGE {
            true => Ok(()),
            false => Err(self.expected(format!("`:` after `{}`", self.field))),
        }
    }

    /// Moves past spaces and comments, and gives the next byte.
    #[inline]
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                b' ' | b'\t'..=b'\r' => self.at += 1,
                b'#' => self.at += self.rest().iter().take_while(|byte| !matches!(byte, b'\n' | b'\r')).count(),
                byte => return Some(byte),
            }
        }
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    /// Takes the ASCII characters that are `wanted`.
    #[inline]
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        let rest = self.rest();
        let len = rest.iter().position(|&byte| !(byte.is_ascii() && wanted(byte))).unwrap_or(rest.len());
        self.at += len;
        // SAFETY: the bytes are ASCII.
        unsafe { str::from_utf8_unchecked(&rest[..len]) }
    }

    #[cold]
    fn error_at(&self, offset: usize, message: impl Display) -> ImportError {
        ImportError::in_text(self.text, offset, message)
    }

    #[cold]
    fn expected(&mut self, what: impl Display) -> ImportError {
        if self.peek().is_none() {
            return self.error_at(self.at, format_args!("expected {what}, but the file ends here; is it cut off?"));
        }
        let ahead = String::from_utf8_lossy(&self.rest()[..self.rest().len().min(SHOWN)]);
        let found = ahead.split(|c: char| c.is_ascii_whitespace()).next().unwrap_or_default();
        let found: String = found.chars().map(show_char).collect();
        self.error_at(self.at, format_args!("expected {what}, found `{found}`"))
    }

    #[cold]
    fn unknown_field(&mut self, message: &str, fields: &[&str]) -> ImportError {
        if self.peek().is_none() {
            return self.expected("a field and its value");
        }
        let name = &self.field[..self.field.len().min(SHOWN)];
        let nearest =
            fields.iter().map(|field| (strsim::damerau_levenshtein(&name.to_lowercase(), field), field)).min();
        let advice = match nearest {
            Some((distance, field)) if distance <= name.len().div_ceil(4) => format!("did you mean `{field}`?"),
            _ => format!("expected one of {}", fields.join(", ")),
        };
        self.error_at(self.field_start, format_args!("{message} has no field `{name}`; {advice}"))
    }
}

/// The most bytes of the text that an error quotes.
const SHOWN: usize = 40;

/// Spells out characters that cannot be seen, such as a no-break space.
fn show_char(c: char) -> String {
    if c.is_ascii_graphic() { c.into() } else { c.escape_debug().collect() }
}
