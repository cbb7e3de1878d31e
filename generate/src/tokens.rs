//! One stream of new tokens.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use ringmail::{ErrorKind, Health, Outputs};

use crate::decoder::NEXT;
use crate::error::{Error, Result};
use crate::options::Options;
use crate::past::Past;
use crate::reader::{Reader, Shared};
use crate::sampling::Sampler;
use crate::text::Text;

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
    /// The model's context is full, or the stream has all the pages that the budget allows.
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

/// The tokens that follow a prompt, as a [`Stream`]. It ends after the first error.
///
/// It works only while it is polled, and dropping it cancels the run in flight and frees its keys and values. If the net has
/// a budget of pages, its first poll reserves those for all the tokens that it may give, and waits for them if need be.
#[must_use = "nothing runs until this is polled"]
pub struct Tokens {
    /// The work for the next token, once it has begun. It is first, so that its run is cancelled before its pages are given up.
    work: Option<BoxFuture<'static, Result<Outputs>>>,
    reader: Reader,
    options: Options,
    /// The prompt and the new tokens.
    history: Vec<u32>,
    /// How often the work for the next token has failed.
    failures: usize,
    /// How many more it may give.
    left: usize,
    sampler: Sampler,
    text: Text,
}

impl Tokens {
    /// It goes on from as much of the prompt as `earlier` has read.
    pub(crate) fn new(
        shared: &Arc<Shared>,
        earlier: Option<&Past>,
        prompt: Vec<u32>,
        options: &Options,
    ) -> Result<Tokens> {
        shared.check(&prompt, options)?;
        // Without pages, taking over a start would copy it. With replicas, it would draw all streams to one.
        let can_share = shared.net.page_capacity().is_some() && shared.net.replicas().len() < 2;
        let scope = (options.shares_prefix && can_share).then(|| options.scope.clone());
        let reader = Reader { shared: shared.clone(), past: shared.pasts.add(scope, shared.net.session()?, &prompt) };
        if let Some(earlier) = earlier {
            let start = earlier.lock().start_for(&prompt)?;
            reader.past.lock().adopt(start);
            shared.make_spare(&reader.past);
        }
        let seed = options.seed.unwrap_or_else(|| shared.next_seed.fetch_add(1, Ordering::Relaxed));
        Ok(Tokens {
            work: (options.max_tokens > 0).then(|| reader.clone().read_prompt(prompt.clone(), options).boxed()),
            reader,
            options: options.clone(),
            text: Text::after(&prompt),
            history: prompt,
            failures: 0,
            left: options.max_tokens,
            sampler: Sampler::new(seed),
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
    /// The next turn of a chat is such a prompt. This stream can go on as well. Without pages it blocks while that start is copied.
    pub fn fork(&self, prompt: impl Into<Vec<u32>>, options: &Options) -> Result<Tokens> {
        Tokens::new(&self.reader.shared, Some(&self.reader.past), prompt.into(), options)
    }

    fn poll_token(&mut self, cx: &mut Context<'_>) -> Poll<Result<Token>> {
        loop {
            let outcome = ready!(self.work.get_or_insert_with(|| self.reader.clone().read(1).boxed()).poll_unpin(cx));
            self.work = None;
            if !outcome.as_ref().is_err_and(|error| self.resume_elsewhere(error)) {
                self.failures = 0;
                return Poll::Ready(self.choose(outcome?.tensor(NEXT)?.as_slice()?));
            }
        }
    }

    /// If a replica has failed the stream, has another read its history anew. Returns whether it did.
    fn resume_elsewhere(&mut self, error: &Error) -> bool {
        let (net, is_fault) =
            (&self.reader.shared.net, matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::OutOfMemory));
        self.failures += 1;
        let has_other = self.failures < net.replicas().len() && net.health() != Health::Down;
        // The others have only the new weights, and one text must not come from two models.
        let resumes = is_fault && has_other && !self.reader.past.lock().session.has_old_weights();
        if resumes {
            self.reader.past.lock().start_again();
            self.work = Some(self.reader.clone().read_admitted(self.history.clone(), self.options.chunk_len).boxed());
        }
        resumes
    }

    fn choose(&mut self, logits: &[f32]) -> Result<Token> {
        let Tokens { reader: Reader { shared, past }, options, .. } = self;
        if logits.len() != shared.decoder.vocabulary {
            let (len, expected) = (logits.len(), shared.decoder.vocabulary);
            return Err(Error::new(
                ErrorKind::BadNet,
                format_args!("the model gave {len} logits, expected {expected}"),
            ));
        }
        let id = self.sampler.choose(logits, options)?;
        self.history.push(id);
        past.lock().tokens.push(id);
        self.left -= 1;
        let ends_text = !options.ignores_eos && shared.folder.config().end_tokens.contains(&id);
        let is_stop = ends_text || options.stop_tokens.contains(&id);
        let ends = [
            (is_stop, End::StopToken),
            (self.left == 0, End::MaxTokens),
            (self.history.len() > shared.context(), End::Context),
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
        if !token.as_ref().is_ok_and(|token| token.end.is_none()) {
            self.left = 0;
            self.reader.shared.make_spare(&self.reader.past);
        }
        Poll::Ready(Some(token))
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens").field("len", &self.history.len()).field("left", &self.left).finish_non_exhaustive()
    }
}
