//! Numbers, enum names and quoted strings.

use super::{Parser, Result, Value};

impl Parser<'_> {
    /// Reads a number or a bare word. `convert` gets whether a minus sign came first, and the rest.
    pub(in crate::import) fn token<T>(&mut self, kind: &str, convert: impl Fn(bool, &str) -> Option<T>) -> Result<T> {
        self.peek();
        let start = self.at;
        let negative = self.eat(b'-');
        self.peek();
        let word = self.take_while(|byte| byte.is_ascii_alphanumeric() || b"_.+-".contains(&byte));
        let is_word = !word.is_empty() && !word.starts_with('-');
        is_word.then(|| convert(negative, word)).flatten().ok_or_else(|| {
            self.at = start;
            let field = self.field;
            self.expected(format_args!("{kind} for `{field}`"))
        })
    }

    /// Appends the string that starts at the opening quote.
    fn quoted(&mut self, bytes: &mut Vec<u8>) -> Result {
        let (start, quote) = (self.at, self.text[self.at]);
        self.at += 1;
        loop {
            let rest = self.rest();
            let Some(plain) = rest.iter().position(|&byte| byte == quote || byte == b'\\' || byte == b'\n') else {
                return Err(self.error_at(start, "the file ends inside this string; is it cut off?"));
            };
            bytes.extend_from_slice(&rest[..plain]);
            self.at += plain + 1;
            match rest[plain] {
                b'\n' => return Err(self.error_at(start, "expected this string to be closed on the same line")),
                b'\\' if self.rest().is_empty() => {}
                b'\\' => {
                    let backslash = self.at - 1;
                    let message = r"expected an escape such as \n, \033, \x1b or \u00e9; write a backslash as \\";
                    self.escape(bytes).ok_or_else(|| self.error_at(backslash, message))?;
                }
                _ => return Ok(()),
            }
        }
    }

    /// Appends what the escape after a backslash stands for.
    fn escape(&mut self, bytes: &mut Vec<u8>) -> Option<()> {
        let letter = *self.rest().first()?;
        self.at += usize::from(!letter.is_ascii_digit());
        bytes.push(match letter {
            b'a' => 0x07,
            b'b' => 0x08,
            b'f' => 0x0c,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'v' => 0x0b,
            b'\\' | b'\'' | b'"' | b'?' => letter,
            b'0'..=b'7' => self.digits(8, 1, 3)?.try_into().ok()?,
            b'x' | b'X' => self.digits(16, 1, 2)? as u8,
            b'u' | b'U' => {
                let c = self.code_point(if letter == b'u' { 4 } else { 8 })?;
                bytes.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
                return Some(());
            }
            _ => return None,
        });
        Some(())
    }

    fn code_point(&mut self, digits: usize) -> Option<char> {
        let first = self.digits(16, digits, digits)?;
        if !(0xd800..0xdc00).contains(&first) || !self.rest().starts_with(br"\u") {
            return char::from_u32(first);
        }
        self.at += 2;
        char::decode_utf16([first as u16, self.digits(16, 4, 4)? as u16]).next()?.ok()
    }

    fn digits(&mut self, radix: u32, least: usize, most: usize) -> Option<u32> {
        let digits = self.rest().iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
        let (count, value) = digits.fold((0, 0), |(count, value), digit| (count + 1, value * radix + digit));
        self.at += count;
        (count >= least).then_some(value)
    }
}

/// A decimal, octal or hexadecimal integer, if it fits `T`.
pub(in crate::import) fn integer<T: TryFrom<i128>>(negative: bool, word: &str) -> Option<T> {
    let (digits, radix) = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&word[2..], 16),
        [b'0', _, ..] => (&word[1..], 8),
        _ => (word, 10),
    };
    let size = i128::from(u64::from_str_radix(digits, radix).ok()?);
    T::try_from(if negative { -size } else { size }).ok()
}

impl Value for i64 {
    fn parse(parser: &mut Parser<'_>) -> Result<i64> {
        parser.token("a 64-bit integer", integer)
    }
}

impl Value for i32 {
    fn parse(parser: &mut Parser<'_>) -> Result<i32> {
        parser.token("a 32-bit integer", integer)
    }
}

impl Value for u32 {
    fn parse(parser: &mut Parser<'_>) -> Result<u32> {
        parser.token("an unsigned 32-bit integer", integer)
    }
}

impl Value for f64 {
    fn parse(parser: &mut Parser<'_>) -> Result<f64> {
        parser.token("a number", |negative, word| {
            // An integer with a leading zero is octal, which a float cannot be.
            if matches!(word.as_bytes(), [b'0', b'0'..=b'9', ..]) {
                return None;
            }
            let size: f64 = word.parse().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok())?;
            Some(if negative { -size } else { size })
        })
    }
}

impl Value for f32 {
    /// Rounds twice, as protobuf does, so that a file gives the bits it gave Caffe2.
    fn parse(parser: &mut Parser<'_>) -> Result<f32> {
        f64::parse(parser).map(|value| value as f32)
    }
}

impl Value for Vec<u8> {
    /// Strings that follow each other are joined.
    fn parse(parser: &mut Parser<'_>) -> Result<Vec<u8>> {
        let at_quote = |parser: &mut Parser<'_>| matches!(parser.peek(), Some(b'"' | b'\''));
        if !at_quote(parser) {
            let field = parser.field;
            return Err(parser.expected(format_args!("a string in straight quotes for `{field}`")));
        }
        let mut bytes = Vec::new();
        while at_quote(parser) {
            parser.quoted(&mut bytes)?;
        }
        Ok(bytes)
    }
}

impl Value for String {
    fn parse(parser: &mut Parser<'_>) -> Result<String> {
        parser.peek();
        let start = parser.at;
        String::from_utf8(Vec::parse(parser)?)
            .map_err(|_| parser.error_at(start, "expected this string to be UTF-8; save the file as UTF-8"))
    }
}
