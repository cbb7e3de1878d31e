//! Turns a text, or a pair of them, into no more tokens than an encoder takes.

use std::path::Path;

use tokenizers::{Encoding, PostProcessor, TruncationDirection, TruncationParams};

use crate::error::{Error, Kind, Result, in_file, invalid};

/// Tokens are seldom longer than this on average, so it is a good first guess of how much text is needed.
const BYTES_A_TOKEN: usize = 8;
/// More tokens than cutting a text in the middle of a word can change.
const MARGIN: usize = 128;

/// What the caller wants done with a text that is too long.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cut {
    Refuse,
    End,
    Start,
}

pub(crate) struct Tokens {
    pub ids: Vec<u32>,
    /// Which text of a pair each is from.
    pub types: Vec<u32>,
}

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    max_length: usize,
}

fn failed(why: tokenizers::Error) -> Error {
    invalid(format_args!("cannot tokenize the text: {why}"))
}

impl Tokenizer {
    pub fn read(path: &Path, max_length: usize) -> Result<Tokenizer> {
        let mut inner = tokenizers::Tokenizer::from_file(path).map_err(|why| in_file(path, why))?;
        // A file may keep what it was trained with, and a text must not be cut in silence.
        inner.with_padding(None).with_truncation(None).map_err(|why| in_file(path, why))?;
        Ok(Tokenizer { inner, max_length })
    }

    fn too_long(&self) -> Error {
        let most = self.max_length;
        Kind::TooLong
            .error(format_args!("it has more than the model's {most} tokens; send \"truncate\": true to cut it"))
    }

    /// The tokens of enough of a text to fill the model, so that a book costs no more than a page.
    fn enough(&self, text: &str, cut: Cut) -> Result<Encoding> {
        let wanted = self.max_length + MARGIN;
        let mut len = wanted.saturating_mul(BYTES_A_TOKEN);
        loop {
            let part = match cut {
                Cut::Start => &text[text.ceil_char_boundary(text.len().saturating_sub(len))..],
                _ => &text[..text.floor_char_boundary(len)],
            };
            let encoding = self.inner.encode_fast(part, false).map_err(failed)?;
            if part.len() == text.len() || encoding.len() > wanted {
                return Ok(encoding);
            }
            len = len.saturating_mul(4);
        }
    }

    /// Of a pair that is too long, the longer text is cut first.
    pub fn encode(&self, text: &str, second: Option<&str>, cut: Cut) -> Result<Tokens> {
        let (mut first, mut second) = (self.enough(text, cut)?, second.map(|text| self.enough(text, cut)).transpose()?);
        let added = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(second.is_some()));
        let max_length = self.max_length.saturating_sub(added);
        if first.len() + second.as_ref().map_or(0, Encoding::len) > max_length {
            let direction = match cut {
                Cut::Refuse => return Err(self.too_long()),
                Cut::End => TruncationDirection::Right,
                Cut::Start => TruncationDirection::Left,
            };
            let params = TruncationParams { max_length, direction, ..TruncationParams::default() };
            (first, second) = tokenizers::truncate_encodings(first, second, &params).map_err(failed)?;
            second.iter_mut().chain([&mut first]).for_each(|encoding| drop(encoding.take_overflowing()));
        }
        second.iter_mut().for_each(|second| second.set_type_ids(vec![1; second.len()]));
        let all = self.inner.post_process(first, second, true).map_err(failed)?;
        self.fit(Tokens { ids: all.get_ids().into(), types: all.get_type_ids().into() }, Cut::Refuse)
    }

    /// Checks the length of what is already tokens.
    pub fn fit(&self, mut tokens: Tokens, cut: Cut) -> Result<Tokens> {
        let excess = tokens.ids.len().saturating_sub(self.max_length);
        match cut {
            _ if tokens.ids.is_empty() => return Err(invalid("it has no tokens")),
            Cut::Refuse if excess > 0 => return Err(self.too_long()),
            Cut::Start => drop(tokens.ids.drain(..excess)),
            _ => tokens.ids.truncate(self.max_length),
        }
        Ok(tokens)
    }
}
