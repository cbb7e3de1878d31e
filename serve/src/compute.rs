//! Keeps long work, such as tokenizing a book, off the threads that serve connections.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::error::{Kind, Result};

/// Tokenizing so many bytes takes about a millisecond.
pub(crate) const LIGHT_TEXT: usize = 2 << 10;
/// So does reading or writing so many bytes of JSON or of tensors.
pub(crate) const LIGHT_DATA: usize = 128 << 10;

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Runs work that may block on a thread apart.
pub(crate) async fn apart<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|why| Kind::Internal.error(why))?
}

/// Limits how much heavy work goes on at once, and so its memory.
pub(crate) struct Compute(Arc<Semaphore>);

impl Compute {
    pub fn new() -> Compute {
        Compute(Arc::new(Semaphore::new(cores())))
    }

    /// Light work is done at once, as that is quicker than waking another thread.
    pub async fn run<T: Send + 'static>(
        &self,
        is_light: bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if is_light {
            return work();
        }
        let permit = self.0.clone().acquire_owned().await;
        // The work cannot be stopped, so it keeps the permit even if its client has gone.
        apart(move || (work(), permit).0).await
    }
}
