//! A loaded decoder.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringmail::{Batching, Engine, ErrorKind, Load, Net};

use crate::budget::Budget;
use crate::decoder::Decoder;
use crate::error::{Error, Result};
use crate::folder::Folder;
use crate::options::Options;
use crate::reader::Shared;
use crate::tokens::Tokens;

/// The most streams that share a run.
const BATCH_ROWS: usize = 32;
/// How long a run waits for the streams of the one before it, which are choosing their tokens.
const BATCH_WAIT: Duration = Duration::from_millis(2);

/// A loaded decoder, which serves any number of streams at once from one copy of its weights. Clones share it.
#[derive(Clone)]
pub struct Generator {
    shared: Arc<Shared>,
}

impl Generator {
    /// Loads the folder's model on the CPU.
    pub async fn load(engine: &Engine, folder: &Folder) -> Result<Generator> {
        Generator::load_with(engine, folder, |load| load).await
    }

    /// As [`load`](Self::load), with further options, as in `|load| load.place(gpu)` or `|load| load.pages(budget)`.
    pub async fn load_with(engine: &Engine, folder: &Folder, options: impl FnOnce(Load) -> Load) -> Result<Generator> {
        let path = folder.model()?;
        let no_decoder = |why| Error::new(ErrorKind::BadNet, format!("cannot generate with {}: {why}", path.display()));
        let (decoder, graph, states) = Decoder::new(engine.open(path).await?, folder.config()).map_err(no_decoder)?;
        let load = states.into_iter().fold(engine.load(graph), Load::session_state);
        let batching = Batching::new(BATCH_ROWS, BATCH_WAIT);
        let batching = decoder.mask().into_iter().fold(batching, |batching, mask| batching.ragged(mask, 1));
        // With one run at a time, streams that step at once come to share it, and so read the weights once.
        let net = options(load.pages(usize::MAX).batching(batching).max_runs_per_replica(1)).await?;
        let (engine, folder, next_seed) = (engine.clone(), folder.clone(), engine.seed().into());
        let (budget, (pasts, readers)) = (Budget::of(&net), Default::default());
        Ok(Generator { shared: Arc::new(Shared { engine, net, folder, decoder, next_seed, pasts, budget, readers }) })
    }

    /// The tokens that follow a prompt, from [`Folder::encode`] or [`Folder::chat`].
    ///
    /// It refuses a prompt that is empty, is longer than the model's context or the budget of pages, or has a token that the model lacks.
    pub fn generate(&self, prompt: impl Into<Vec<u32>>, options: &Options) -> Result<Tokens> {
        Tokens::new(&self.shared, None, prompt.into(), options)
    }

    /// The net that it runs, for its plan and its statistics.
    pub fn net(&self) -> &Net {
        &self.shared.net
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator").field("folder", &self.shared.folder).finish_non_exhaustive()
    }
}
