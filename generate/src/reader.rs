//! Brings a stream to its next logits: admits it, takes over what others have read of its prompt, and reads the rest.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::FutureExt;
use ringmail::{Engine, ErrorKind, Net, Outputs, Session};

use crate::budget::Budget;
use crate::decoder::Decoder;
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::options::Options;
use crate::past::{Offer, Past, Pasts};

/// Shorter chunks would use the weights too little.
const SHORTEST_SHARE: usize = 32;
/// The pages of a stream that was dropped are free only once its run has drained. A stream that has reserved them tries again so
/// often, and gives up only if sessions that are no streams keep them.
const RETRY_AFTER: Duration = Duration::from_millis(2);
const MOST_RETRIES: usize = 15_000;

/// What all streams of one generator share.
pub(crate) struct Shared {
    pub engine: Engine,
    pub net: Net,
    pub folder: Folder,
    pub decoder: Decoder,
    pub next_seed: AtomicU64,
    pub pasts: Pasts,
    pub budget: Option<Budget>,
    /// Each stream that is reading its prompt has a clone.
    pub readers: Arc<()>,
}

impl Shared {
    /// The most positions that a stream can have.
    pub fn context(&self) -> usize {
        let limits = self.folder.config().context.into_iter().chain(self.budget.as_ref().map(Budget::context));
        limits.min().unwrap_or(usize::MAX)
    }

    pub fn check(&self, prompt: &[u32], options: &Options) -> Result<()> {
        options.check()?;
        if !options.stop_strings.is_empty() {
            self.folder.tokenizer()?;
        }
        let (len, vocabulary) = (prompt.len(), self.decoder.vocabulary);
        let fault = if len == 0 {
            "the prompt is empty, expected at least one token".into()
        } else if let Some(context) = self.folder.config().context.filter(|&context| len > context) {
            format!("the prompt has {len} tokens, but the model's context holds {context}")
        } else if len > self.context() {
            format!("the prompt has {len} tokens, but the budget of pages holds {}", self.context())
        } else if let Some(at) = prompt.iter().position(|&token| token as usize >= vocabulary) {
            format!("the prompt has the token {} at position {at}, expected tokens below {vocabulary}", prompt[at])
        } else {
            return Ok(());
        };
        Err(Error::bad_input(fault))
    }

    /// Has a stream that reads no more, or not yet, keep only the pages that it has, and those only while no other waits for any.
    pub fn make_spare(&self, past: &Past) {
        let progress = &mut *past.lock();
        (progress.reservation, progress.is_spare) = (progress.reservation.share(progress.read), true);
        if self.budget.as_ref().is_some_and(Budget::has_waiters) {
            progress.give_way();
        }
    }
}

/// One stream's side of that.
#[derive(Clone)]
pub(crate) struct Reader {
    pub shared: Arc<Shared>,
    pub past: Arc<Past>,
}

impl Reader {
    /// Gives the outputs for the last token of the prompt. The stream counts among the readers from now, except while it waits.
    pub fn read_prompt(self, prompt: Vec<u32>, options: &Options) -> impl Future<Output = Result<Outputs>> + use<> {
        let limit = prompt.len().saturating_add(options.max_tokens.saturating_sub(1)).min(self.shared.context());
        let (reading, chunk_len, may_wait) = (self.shared.readers.clone(), options.chunk_len, !options.no_wait);
        async move {
            if let Some(Offer::Read(start)) = self.shared.pasts.offer_for(&self.past, &prompt) {
                self.past.lock().adopt(start);
                self.shared.make_spare(&self.past);
            }
            drop(reading);
            self.admit(limit, may_wait).await?;
            self.read_admitted(prompt, chunk_len).await
        }
    }

    /// The same, for a stream that has its pages.
    pub async fn read_admitted(self, prompt: Vec<u32>, chunk_len: usize) -> Result<Outputs> {
        let mut reading = None;
        loop {
            match self.shared.pasts.offer_for(&self.past, &prompt) {
                Some(Offer::Read(start)) => self.past.lock().adopt(start),
                Some(Offer::Coming(step, _other)) => {
                    reading.take();
                    // If it fails, this stream reads those tokens itself.
                    let _ = step.await;
                }
                None => {
                    reading.get_or_insert_with(|| self.shared.readers.clone());
                    // Chunks of one length share a run, for which all other streams wait.
                    let readers = (Arc::strong_count(&self.shared.readers) - 1).next_power_of_two();
                    let outputs = self.clone().read((chunk_len / readers).max(SHORTEST_SHARE).min(chunk_len)).await?;
                    if self.past.lock().read == prompt.len() {
                        return Ok(outputs);
                    }
                }
            }
        }
    }

    /// Reserves pages for this many positions.
    async fn admit(&self, limit: usize, may_wait: bool) -> Result<()> {
        let Some(budget) = &self.shared.budget else {
            self.past.lock().is_spare = false;
            return Ok(());
        };
        let admit_at_once = || {
            let progress = &mut *self.past.lock();
            progress.is_spare = !budget.try_extend(&mut progress.reservation, progress.read, limit);
            !progress.is_spare
        };
        if admit_at_once() {
            return Ok(());
        }
        let _waiting = budget.note_waiter();
        self.shared.pasts.others(&self.past).iter().for_each(|other| other.lock().give_way());
        if admit_at_once() {
            return Ok(());
        }
        self.past.lock().give_way();
        if !may_wait {
            let why = format!("overloaded, as other streams have reserved the pages for its {limit} positions");
            return admit_at_once().then_some(()).ok_or_else(|| Error::new(ErrorKind::Overloaded, why));
        }
        let reservation = budget.reserve(limit).await;
        let mut progress = self.past.lock();
        (progress.reservation, progress.is_spare) = (reservation, false);
        Ok(())
    }

    /// Reads up to this many more tokens in one run.
    pub async fn read(self, most: usize) -> Result<Outputs> {
        let (step, end) = {
            let mut progress = self.past.lock();
            let (read, end) = (progress.read, progress.tokens.len().min(progress.read.saturating_add(most)));
            let run = run(self.shared.clone(), progress.session.clone(), read, progress.tokens[read..end].into());
            let step = run.boxed().shared();
            progress.step = step.downgrade().map(|step| (step, end));
            (step, end)
        };
        let outputs = step.await?;
        self.past.lock().read = end;
        Ok(outputs)
    }
}

async fn run(shared: Arc<Shared>, session: Session, past: usize, tokens: Vec<u32>) -> Result<Outputs> {
    let mut retries = if shared.budget.is_some() { MOST_RETRIES } else { 0 };
    loop {
        match shared.decoder.feed(session.run(), past, &tokens)?.await {
            Err(error) if error.kind() == ErrorKind::Overloaded && retries > 0 => retries -= 1,
            outcome => return Ok(outcome?),
        }
        shared.engine.sleep(RETRY_AFTER).await;
    }
}
