//! The callers of one history. Each checks its own answers and errors.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64Mcg;
use ringmail::{CancelToken, Engine, ErrorKind, Outputs, Priority, Run};

use crate::accidents::{Accidents, moment};
use crate::nets::{Keeps, Model, row};
use crate::tally::Tally;

pub async fn within<F: IntoFuture>(engine: &Engine, limit: Duration, future: F) -> Option<F::Output> {
    match select(pin!(future.into_future()), pin!(engine.sleep(limit))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

/// What has become of the requests to one net.
#[derive(Default)]
pub struct Ledger {
    pub made: Cell<u64>,
    pub answered: Cell<u64>,
    /// These may have succeeded unseen.
    pub dropped: Cell<u64>,
}

pub struct Callers<'a> {
    pub engine: &'a Engine,
    pub accidents: &'a Accidents,
    pub tally: &'a Tally,
    pub token: CancelToken,
    /// How many swaps have begun, and how many have ended.
    pub swaps: [Cell<u32>; 2],
}

fn number(outputs: &Outputs, name: &str) -> f32 {
    let tensor = outputs.tensor(name).unwrap();
    assert_eq!(tensor.shape(), [1, 1]);
    tensor.as_slice::<f32>().unwrap()[0]
}

impl Callers<'_> {
    /// Makes a request under random limits, and gives any answer with the version of the weights that made it.
    async fn request(
        &self,
        (model, ledger): (&Model, &Ledger),
        run: Run<'_>,
        kept_version: Option<u32>,
        random: &mut Pcg64Mcg,
    ) -> Option<(Outputs, u32)> {
        let x = random.random_range(1..50) as f32;
        let priority = *[Priority::Low, Priority::Normal, Priority::Normal, Priority::High].choose(random).unwrap();
        let [is_limited, is_hasty, is_cancelled, is_dropped] =
            [0.2, 0.1, 0.1, 0.1].map(|odds| random.random_bool(odds));
        let mut run = run.input("x", row(x)).priority(priority);
        run = if is_limited { run.deadline(moment(random) / 2) } else { run };
        run = if is_hasty { run.no_wait() } else { run };
        run = if is_cancelled { run.cancel_with(&self.token) } else { run };

        let oldest = self.swaps[1].get();
        ledger.made.update(|count| count + 1);
        let outcome = if is_dropped { within(self.engine, moment(random) / 4, run).await } else { Some(run.await) };
        let error = match outcome {
            None => {
                self.tally.add("request: dropped", 1);
                ledger.dropped.update(|count| count + 1);
                return None;
            }
            Some(Ok(outputs)) => {
                self.tally.add("request: answered", 1);
                ledger.answered.update(|count| count + 1);
                let (y, versions) =
                    (number(&outputs, "y"), kept_version.map_or(oldest..=self.swaps[0].get(), |it| it..=it));
                let version = versions.clone().find(|&version| model.answer(x, version) == y);
                let wrong = || panic!("{} makes {y} of {x}, which fits no weights in {versions:?}", model.name);
                return Some((outputs, version.unwrap_or_else(wrong)));
            }
            Some(Err(error)) => error,
        };
        self.tally.add(format!("request: {:?}", error.kind()), 1);
        let has_spare = || model.net.replicas().iter().any(|replica| !self.accidents.has_harmed(replica.device()));
        let has_cause = match error.kind() {
            ErrorKind::Deadline => is_limited,
            ErrorKind::Cancelled => is_cancelled,
            ErrorKind::Overloaded => {
                is_hasty || model.has_short_queue || error.device().is_some_and(|it| it.host().is_some())
            }
            ErrorKind::Op => self.accidents.explain(&error),
            _ => self.accidents.explain(&error) && (model.keeps == Keeps::Sum || !has_spare()),
        };
        assert!(has_cause, "{} has failed for no reason: {error:?}, with {:?}", model.name, model.net.replicas());
        None
    }

    /// Makes `count` requests, one after another, in a session if the net has any.
    pub async fn call(&self, target: (&Model, &Ledger), count: usize, mut random: Pcg64Mcg) {
        let (model, random) = (target.0, &mut random);
        self.engine.sleep(moment(random)).await;
        if model.keeps != Keeps::Sum {
            for _ in 0..count {
                self.request(target, model.net.run(), None, random).await;
            }
            return;
        }
        let (mut session, mut sum, mut kept_version) = (model.net.session().unwrap(), 0.0, None);
        for _ in 0..count {
            if let Some((outputs, version)) = self.request(target, session.run(), kept_version, random).await {
                (sum, kept_version) = (sum + number(&outputs, "y"), Some(version));
                assert_eq!(number(&outputs, "sum"), sum, "a session of {} has lost count", model.name);
            }
            match random.random_range(0..10) {
                0 => {
                    self.tally.add("session: reset", 1);
                    session.reset();
                    (sum, kept_version) = (0.0, None);
                }
                1 => {
                    self.tally.add("session: fork", 1);
                    session = session.fork();
                }
                _ => {}
            }
        }
    }
}
