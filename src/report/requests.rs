//! Which runs the ops of other runs have asked for.

use std::collections::{HashMap, HashSet};

use ringmail_trace::{Recording, RunRecord, Span};

use crate::Uuid;

/// A request of an op, and the run or the batch that answered it.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    op: Option<usize>,
    pub asked: u64,
    pub run: &'a RunRecord,
}

/// The requests of each run, by its id, and in order of their end.
pub(super) struct Requests<'a>(HashMap<Uuid, Vec<Request<'a>>>);

impl<'a> Requests<'a> {
    pub fn of(recording: &'a Recording) -> Requests<'a> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for run in &recording.runs {
            for (caller, asked) in run.callers() {
                all.entry(caller.id).or_default().push(Request { op: caller.op, asked, run });
            }
        }
        all.values_mut().for_each(|requests| requests.sort_by_key(|request| (request.run.end, request.asked)));
        Requests(all)
    }

    fn made_by(&self, run: &RunRecord) -> &[Request<'a>] {
        self.0.get(&run.id).map_or(&[], Vec::as_slice)
    }

    /// The requests that set a span's time, in order. The last is the one that ended last, and each other ended before the next was made.
    pub fn awaited_in(&self, run: &RunRecord, span: &Span) -> Vec<Request<'a>> {
        // A run that has failed leaves its inner runs to drain. Otherwise they end first, though a GPU's clock may be a little off.
        let mut until = if run.error.is_some() { u64::MAX } else { span.end + span.duration() / 50 };
        let is_own = |request: &&Request<'_>| {
            request.op.is_some_and(|op| run.node(span).ops.contains(&op))
                && (span.start..=span.end).contains(&request.asked)
        };
        let mut awaited = Vec::new();
        for request in self.made_by(run).iter().rev().filter(is_own) {
            if request.run.end <= until {
                awaited.push(*request);
                until = request.asked;
            }
        }
        awaited.reverse();
        awaited
    }

    /// A run, and all that it has led to.
    pub fn family(&self, run: &'a RunRecord) -> Vec<&'a RunRecord> {
        let (mut family, mut seen, mut next) = (vec![run], HashSet::from([run.id]), 0);
        while let Some(&run) = family.get(next) {
            family.extend(self.made_by(run).iter().map(|request| request.run).filter(|inner| seen.insert(inner.id)));
            next += 1;
        }
        family
    }
}
