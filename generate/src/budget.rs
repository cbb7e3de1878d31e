//! Reserves pages for a stream before it starts, so that it never lacks one later.
//!
//! A page here is one in each of the net's keys and values. Streams that share a page share the permit for it.

use std::sync::Arc;

use ringmail::{Net, Session};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A run that copies a shared page has both until it has succeeded.
const SPARE_PAGES: usize = 1;

/// The pages of a net that has a limit on them.
pub(crate) struct Budget {
    pages: usize,
    free: Arc<Semaphore>,
    /// Each stream that waits for pages has a clone.
    waiters: Arc<()>,
}

/// The permits of one stream.
#[derive(Default)]
pub(crate) struct Reservation {
    /// One for each of its first pages.
    first: Vec<Arc<OwnedSemaphorePermit>>,
    /// Those for all its other pages, from its admission to its end.
    rest: Option<OwnedSemaphorePermit>,
}

fn pages_for(positions: usize) -> usize {
    positions.div_ceil(Session::PAGE_LEN)
}

impl Budget {
    /// It is `None` if the net has no pages, or more than any machine could hold.
    pub fn of(net: &Net) -> Option<Budget> {
        let pages = net.page_capacity()? / Session::PAGE_LEN;
        let is_limited = u32::try_from(pages).is_ok() && pages <= Semaphore::MAX_PERMITS;
        is_limited.then(|| Budget { pages, free: Arc::new(Semaphore::new(pages)), waiters: Arc::default() })
    }

    /// The most positions that one stream can have.
    pub fn context(&self) -> usize {
        self.pages.saturating_sub(SPARE_PAGES) * Session::PAGE_LEN
    }

    /// Counts the caller among those who wait, until the result is dropped.
    pub fn note_waiter(&self) -> Arc<()> {
        self.waiters.clone()
    }

    pub fn has_waiters(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    /// Extends a reservation that has the first `read` positions to one for `limit`, if that takes no waiting.
    pub fn try_extend(&self, reservation: &mut Reservation, read: usize, limit: usize) -> bool {
        // A page that is not full may have to be copied.
        let full = read / Session::PAGE_LEN;
        let Ok(rest) = self.free.clone().try_acquire_many_owned((pages_for(limit) + SPARE_PAGES - full) as u32) else {
            return false;
        };
        reservation.first.truncate(full);
        reservation.rest = Some(rest);
        true
    }

    /// Waits in line for a reservation of this many positions. The caller must have no other, or two could wait for each other.
    pub async fn reserve(&self, limit: usize) -> Reservation {
        let rest = self.free.clone().acquire_many_owned((pages_for(limit) + SPARE_PAGES) as u32).await;
        Reservation { first: Vec::new(), rest: Some(rest.expect("the semaphore is never closed")) }
    }
}

impl Reservation {
    /// The permits for the pages of its first positions.
    pub fn share(&mut self, positions: usize) -> Reservation {
        let missing = pages_for(positions).saturating_sub(self.first.len());
        self.first.extend((0..missing).map_while(|_| self.rest.as_mut()?.split(1)).map(Arc::new));
        Reservation { first: self.first.iter().take(pages_for(positions)).cloned().collect(), rest: None }
    }

    /// Takes another's permits for these first positions, and gives up its own for them.
    pub fn adopt(&mut self, mut shared: Reservation, positions: usize) {
        if let Some(rest) = &mut self.rest {
            shared.first.truncate(positions / Session::PAGE_LEN);
            drop(rest.split(shared.first.len().saturating_sub(self.first.len())));
            shared.first.extend(self.first.iter().skip(shared.first.len()).cloned());
        }
        self.first = shared.first;
    }
}
