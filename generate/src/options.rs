//! How one stream chooses its tokens, and when it ends.

use std::num::NonZero;
use std::sync::Arc;

use crate::error::{Error, Result};

/// How one stream chooses its tokens, and when it ends.
///
/// By default it takes the likeliest token each time, until the model ends the text or its context is full.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) max_tokens: usize,
    pub(crate) temperature: f32,
    pub(crate) top_k: Option<NonZero<usize>>,
    pub(crate) top_p: f32,
    pub(crate) seed: Option<u64>,
    pub(crate) ignores_eos: bool,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) stop_strings: Vec<String>,
    pub(crate) chunk_len: usize,
    pub(crate) shares_prefix: bool,
    pub(crate) scope: Arc<str>,
    pub(crate) no_wait: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            max_tokens: usize::MAX,
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: None,
            ignores_eos: false,
            stop_tokens: Vec::new(),
            stop_strings: Vec::new(),
            chunk_len: 256,
            shares_prefix: true,
            scope: Arc::default(),
            no_wait: false,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Options {
        Options::default()
    }

    /// Ends after this many new tokens.
    pub fn max_tokens(self, max_tokens: usize) -> Options {
        Options { max_tokens, ..self }
    }

    /// Draws each token from the softmax of the logits over this number. Zero takes the likeliest.
    pub fn temperature(self, temperature: f32) -> Options {
        Options { temperature, ..self }
    }

    /// Draws only from this many of the likeliest tokens. Zero sets no limit.
    pub fn top_k(self, count: usize) -> Options {
        Options { top_k: NonZero::new(count), ..self }
    }

    /// Draws only from the fewest tokens that have this share of the probability, after any [`top_k`](Self::top_k).
    pub fn top_p(self, top_p: f32) -> Options {
        Options { top_p, ..self }
    }

    /// Fixes the draws. By default each stream takes a seed from the engine's, and from how many came before it.
    pub fn seed(self, seed: u64) -> Options {
        Options { seed: Some(seed), ..self }
    }

    /// Goes on after the tokens with which the model ends a text.
    pub fn ignore_eos(self, ignores_eos: bool) -> Options {
        Options { ignores_eos, ..self }
    }

    /// Also ends at this token, which is then the last, and has no text.
    pub fn stop_token(mut self, token: u32) -> Options {
        self.stop_tokens.push(token);
        self
    }

    /// Also ends where the new text first has this string, which is left out.
    pub fn stop_string(mut self, text: impl Into<String>) -> Options {
        self.stop_strings.push(text.into());
        self
    }

    /// Reads at most this many tokens of the prompt in one run. It is 256 by default.
    ///
    /// Streams that are reading their prompts at the same time divide that among them, down to 32 each.
    pub fn chunk_len(self, chunk_len: usize) -> Options {
        Options { chunk_len, ..self }
    }

    /// Whether it shares the pages of its first tokens with live streams of its [scope](Self::prefix_scope) that start with the same.
    ///
    /// It does by default, and then does not read those tokens again.
    pub fn share_prefix(self, shares_prefix: bool) -> Options {
        Options { shares_prefix, ..self }
    }

    /// Shares pages only with streams that have the same scope, which by default is empty.
    ///
    /// How soon a first token comes tells whether another stream of the scope starts the same way. So a server should give each of
    /// its clients' keys a scope of its own.
    pub fn prefix_scope(self, scope: impl Into<Arc<str>>) -> Options {
        Options { scope: scope.into(), ..self }
    }

    /// Ends as overloaded before its first token, rather than wait until other streams have freed the pages that it must reserve.
    pub fn no_wait(self, no_wait: bool) -> Options {
        Options { no_wait, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Options { temperature, top_p, .. } = *self;
        let fault = if !(temperature >= 0.0 && temperature.is_finite()) {
            format!("the temperature is {temperature}, expected a finite number of 0 or more")
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            format!("top-p is {top_p}, expected more than 0 and at most 1")
        } else if self.chunk_len == 0 {
            "the length of a chunk is 0, expected 1 or more".into()
        } else if self.stop_strings.iter().any(String::is_empty) {
            "a stop string is empty".into()
        } else {
            return Ok(());
        };
        Err(Error::bad_input(fault))
    }
}
