//! One stream of new tokens.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use ringmail::{ErrorKind, Health, Outputs, Session};

use crate::decoder::{Decoder, NEXT};
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::options::Options;
use crate::prefixes::{Offer, Prefixes, reusable};
use crate::sampling::Sampler;
use crate::text::Text;

/// Shorter chunks would use the weights too little.
const SHORTEST_SHARE: usize = 32;

type Step = BoxFuture<'static, Result<(Outputs, usize)>>;

/// Why a stream has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The model has ended the text, or has given one of the stop tokens.
    StopToken,
    /// The text has come to one of the stop strings.
    StopString,
    /// It has as many tokens as were asked for.
    MaxTokens,
    /// The model's context is full.
    Context,
}

/// One new token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// The text that has become certain with it. Part of a character, or what may start a stop string, comes with a later
    /// token. It is empty if the folder has no tokenizer.
    pub text: String,
    /// Why it is the last, if it is.
    pub end: Option<End>,
}

/// What all streams of one generator share.
pub(crate) struct Shared {
    pub folder: Folder,
    pub decoder: Decoder,
    pub next_seed: AtomicU64,
    pub prefixes: Prefixes,
    /// Each stream that is reading its prompt has a clone.
    pub readers: Arc<()>,
}

impl Shared {
    fn context(&self) -> usize {
        self.folder.config().context.unwrap_or(usize::MAX)
    }

    fn check(&self, prompt: &[u32], options: &Options) -> Result<()> {
        options.check()?;
        if !options.stop_strings.is_empty() {
            self.folder.tokenizer()?;
        }
        let (len, context, vocabulary) = (prompt.len(), self.context(), self.decoder.vocabulary);
        let fault = if len == 0 {
            "the prompt is empty, expected at least one token".into()
        } else if len > context {
            format!("the prompt has {len} tokens, but the model's context holds {context}")
        } else if let Some(at) = prompt.iter().position(|&token| token as usize >= vocabulary) {
            format!("the prompt has the token {} at position {at}, expected tokens below {vocabulary}", prompt[at])
        } else {
            return Ok(());
        };
        Err(Error::bad_input(fault))
    }
}

/// The tokens that follow a prompt, as a [`Stream`]. It ends after the first error.
///
/// It works only while it is polled, and dropping it cancels the run in flight and frees its keys and values.
#[must_use = "nothing runs until this is polled"]
pub struct Tokens {
    shared: Arc<Shared>,
    options: Options,
    session: Session,
    /// The prompt and the new tokens. The session has read the first `read` of them.
    history: Vec<u32>,
    read: usize,
    failures: usize,
    /// How many more it may give.
    left: usize,
    sampler: Sampler,
    text: Text,
    /// The run in flight, which reads the next chunk.
    step: Option<Step>,
    /// It counts among the readers until its first token.
    reading: Option<Arc<()>>,
    _offer: Option<Arc<Offer>>,
}

impl Tokens {
    /// `session` has read the first `read` tokens of the prompt, which are not all.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        session: Session,
        read: usize,
        prompt: Vec<u32>,
        options: &Options,
    ) -> Result<Tokens> {
        shared.check(&prompt, options)?;
        let seed = options.seed.unwrap_or_else(|| shared.next_seed.fetch_add(1, Ordering::Relaxed));
        Ok(Tokens {
            shared: shared.clone(),
            options: options.clone(),
            reading: Some(shared.readers.clone()),
            _offer: options.shares_prefix.then(|| shared.prefixes.offer(&session, &prompt)),
            session,
            text: Text::after(&prompt),
            history: prompt,
            read,
            failures: 0,
            left: options.max_tokens,
            sampler: Sampler::new(seed),
            step: None,
        })
    }

    /// The next token, or `None` after the last. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<Token>> {
        StreamExt::next(self).await
    }

    /// The prompt, and the tokens that have been given so far.
    pub fn history(&self) -> &[u32] {
        &self.history
    }

    /// A stream for another prompt, which need not read again the start that it shares with this one's history.
    ///
    /// The next turn of a chat is such a prompt. This stream can go on as well. On a GPU it blocks while that start is copied.
    pub fn fork(&self, prompt: impl Into<Vec<u32>>, options: &Options) -> Result<Tokens> {
        let prompt = prompt.into();
        let read = reusable(&self.history[..self.read], &prompt);
        Tokens::new(&self.shared, self.session.fork_at(read)?, read, prompt, options)
    }

    /// Reads the next tokens, and tells how many the session then has.
    fn read_chunk(&self) -> Step {
        let (shared, session, past, most) =
            (self.shared.clone(), self.session.clone(), self.read, self.options.chunk_len);
        // Chunks of one length share a run, for which all other streams wait.
        let readers = (Arc::strong_count(&shared.readers) - 1).next_power_of_two();
        let len = (most / readers).max(SHORTEST_SHARE).min(most).min(self.history.len() - past);
        let chunk = self.history[past..][..len].to_vec();
        async move { Ok((shared.decoder.feed(session.run(), past, &chunk)?.await?, past + len)) }.boxed()
    }

    fn poll_token(&mut self, cx: &mut Context<'_>) -> Poll<Result<Token>> {
        loop {
            let mut step = self.step.take().unwrap_or_else(|| self.read_chunk());
            let Poll::Ready(outcome) = step.poll_unpin(cx) else {
                self.step = Some(step);
                return Poll::Pending;
            };
            if outcome.as_ref().is_err_and(|error| self.resume_elsewhere(error)) {
                continue;
            }
            let outputs;
            (outputs, self.read) = outcome?;
            if self.read == self.history.len() {
                return Poll::Ready(self.choose(outputs.tensor(NEXT)?.as_slice()?));
            }
        }
    }

    /// If a replica has failed the stream, has another read its history anew. Returns whether it did.
    fn resume_elsewhere(&mut self, error: &Error) -> bool {
        let (net, is_fault) =
            (self.session.net(), matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::OutOfMemory));
        self.failures += 1;
        let resumes = is_fault && self.failures < net.replicas().len() && net.health() != Health::Down;
        if resumes {
            self.session.reset();
            self.read = 0;
        }
        resumes
    }

    fn choose(&mut self, logits: &[f32]) -> Result<Token> {
        let Tokens { shared, options, .. } = self;
        if logits.len() != shared.decoder.vocabulary {
            let (len, expected) = (logits.len(), shared.decoder.vocabulary);
            return Err(Error::new(
                ErrorKind::BadNet,
                format_args!("the model gave {len} logits, expected {expected}"),
            ));
        }
        let id = self.sampler.choose(logits, options)?;
        self.history.push(id);
        self.left -= 1;
        let ends_text = !options.ignores_eos && shared.folder.config().end_tokens.contains(&id);
        let is_stop = ends_text || options.stop_tokens.contains(&id);
        let ends = [
            (is_stop, End::StopToken),
            (self.left == 0, End::MaxTokens),
            (self.read == shared.context(), End::Context),
        ];
        let end = ends.into_iter().find_map(|(holds, end)| holds.then_some(end));
        if !shared.folder.has_tokenizer() {
            return Ok(Token { id, text: String::new(), end });
        }
        let (text, is_cut) =
            self.text.add(&shared.folder, (!is_stop).then_some(id), end.is_some(), &options.stop_strings)?;
        Ok(Token { id, text, end: if is_cut { Some(End::StopString) } else { end } })
    }
}

impl Stream for Tokens {
    type Item = Result<Token>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Token>>> {
        if self.left == 0 {
            return Poll::Ready(None);
        }
        let token = ready!(self.poll_token(cx));
        self.reading = None;
        if !token.as_ref().is_ok_and(|token| token.end.is_none()) {
            self.left = 0;
        }
        Poll::Ready(Some(token))
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens").field("len", &self.history.len()).field("read", &self.read).finish_non_exhaustive()
    }
}
