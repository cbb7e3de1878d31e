//! What a stream has read, where other streams can find it and take over its start.

use std::sync::{Arc, Weak};

use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::{Mutex, MutexGuard};
use ringmail::{Outputs, Session};

use crate::budget::Reservation;
use crate::error::Result;

/// A run that reads some tokens. Whoever waits for it drives it, so nobody depends on another stream being polled.
pub(crate) type Step = Shared<BoxFuture<'static, Result<Outputs>>>;

/// A shorter start is read again, as it would share no whole page.
const LEAST_GAIN: usize = Session::PAGE_LEN;

pub(crate) struct Progress {
    pub session: Session,
    /// The prompt and the new tokens. The session has read the first `read` of them.
    pub tokens: Vec<u32>,
    pub read: usize,
    /// The latest run, and how many tokens the session has after it.
    pub step: Option<(WeakShared<BoxFuture<'static, Result<Outputs>>>, usize)>,
    pub reservation: Reservation,
    /// Whether the stream has not been admitted or has ended. Its pages then only save work, and give way to any that waits.
    pub is_spare: bool,
}

pub(crate) struct Past {
    /// Only streams of one scope find each other. One that has none is never found.
    scope: Option<Arc<str>>,
    progress: Mutex<Progress>,
}

/// The first tokens of a stream, for another to go on from.
pub(crate) struct Start {
    session: Session,
    read: usize,
    reservation: Reservation,
}

/// What other streams have for a prompt.
pub(crate) enum Offer {
    Read(Start),
    /// A run under way will have read more of it. Its stream's reservation must last as long.
    Coming(Step, Arc<Past>),
}

/// How many of the tokens that were `read` a stream for `prompt` can take over. Its logits come only from reading the last.
fn reusable(read: &[u32], prompt: &[u32]) -> usize {
    read.iter().zip(prompt).take(prompt.len().saturating_sub(1)).take_while(|(old, new)| old == new).count()
}

impl Progress {
    fn start(&mut self, read: usize) -> Result<Start> {
        Ok(Start { session: self.session.fork_at(read)?, read, reservation: self.reservation.share(read) })
    }

    /// As much of a prompt as it has read.
    pub fn start_for(&mut self, prompt: &[u32]) -> Result<Start> {
        self.start(reusable(&self.tokens[..self.read], prompt))
    }

    /// Goes on from there. It is no less than what it has read itself.
    pub fn adopt(&mut self, Start { session, read, reservation }: Start) {
        (self.session, self.read, self.step) = (session, read, None);
        self.reservation.adopt(reservation, read);
    }

    /// Forgets what it has read. It keeps its reservation, so that it need not wait behind streams that came later.
    pub fn start_again(&mut self) {
        self.session.reset();
        (self.read, self.step) = (0, None);
    }

    /// Gives up its pages, if they are spare.
    pub fn give_way(&mut self) {
        if self.is_spare {
            self.session.reset();
            (self.read, self.reservation) = (0, Reservation::default());
        }
    }
}

impl Past {
    pub fn lock(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock()
    }
}

/// Those of all the streams that are alive.
#[derive(Default)]
pub(crate) struct Pasts(Mutex<Vec<Weak<Past>>>);

impl Pasts {
    /// One that has read nothing of `prompt`.
    pub fn add(&self, scope: Option<Arc<str>>, session: Session, prompt: &[u32]) -> Arc<Past> {
        let reservation = Reservation::default();
        let progress = Progress { session, tokens: prompt.into(), read: 0, step: None, reservation, is_spare: true };
        let (past, mut all) = (Arc::new(Past { scope, progress: Mutex::new(progress) }), self.0.lock());
        all.retain(|past| past.strong_count() > 0);
        all.push(Arc::downgrade(&past));
        past
    }

    /// All but `own`.
    pub fn others(&self, own: &Past) -> Vec<Arc<Past>> {
        let is_other = |past: &&Weak<Past>| !std::ptr::eq(past.as_ptr(), own);
        self.0.lock().iter().filter(is_other).filter_map(Weak::upgrade).collect()
    }

    /// The best that the others of its scope have for a stream, which has this prompt.
    pub fn offer_for(&self, own: &Past, prompt: &[u32]) -> Option<Offer> {
        let least = own.lock().read + LEAST_GAIN;
        if own.scope.is_none() || prompt.len() <= least {
            return None;
        }
        let (mut best, mut coming) = (None::<(usize, Arc<Past>)>, None);
        for other in self.others(own).into_iter().filter(|other| other.scope == own.scope) {
            let progress = other.lock();
            let common = reusable(&progress.tokens, prompt);
            if common < least || progress.session.has_old_weights() {
                continue;
            }
            // A run's state stands before its own stream has been polled for the answer.
            let read = common.min(progress.session.length());
            if read >= best.as_ref().map_or(least, |(most, _)| most + 1) {
                best = Some((read, other.clone()));
            }
            let step = progress.step.as_ref().filter(|(_, end)| *end >= least).and_then(|(step, _)| step.upgrade());
            coming =
                coming.or(step.filter(|step| step.peek().is_none()).map(|step| Offer::Coming(step, other.clone())));
        }
        // The other may have given way since.
        best.and_then(|(read, other)| other.lock().start(read).ok()).map(Offer::Read).or(coming)
    }
}
