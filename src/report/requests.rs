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

/// The requests of each run, by its id. They are in order of their op, and then of their end.
pub(super) struct Requests<'a>(HashMap<Uuid, Vec<Request<'a>>>);

impl<'a> Requests<'a> {
    pub fn of(recording: &'a Recording) -> Requests<'a> {
        let mut all = HashMap::<_, Vec<_>>::new();
        for run in &recording.runs {
            for (caller, asked) in run.callers() {
                all.entry(caller.id).or_default().push(Request { op: caller.op, asked, run });
            }
        }
        all.values_mut()
            .for_each(|requests| requests.sort_by_key(|request| (request.op, request.run.end, request.asked)));
        Requests(all)
    }

    fn made_by(&self, run: &RunRecord) -> &[Request<'a>] {
        self.0.get(&run.id).map_or(&[], Vec::as_slice)
    }

    /// The requests that set a span's time, in order. The last is the one that ended last, and each other ended before the next was made.
    pub fn awaited_in(&self, run: &RunRecord, span: &Span) -> Vec<Request<'a>> {
        // A run that has failed leaves its inner runs to drain. Otherwise they end first, though a GPU's clock may be a little off.
        let mut until = if run.error.is_some() { u64::MAX } else { span.end + span.duration() / 50 };
        // An op that makes requests is never fused with another.
        let (all, Some(&op)) = (self.made_by(run), run.node(span).ops.first()) else { return Vec::new() };
        let own = &all[all.partition_point(|it| it.op < Some(op))..all.partition_point(|it| it.op <= Some(op))];
        let mut awaited = Vec::new();
        for request in own.iter().rev().filter(|request| (span.start..=span.end).contains(&request.asked)) {
            if request.run.end <= until {
                awaited.push(*request);
                until = request.asked;
            }
        }
        awaited.reverse();
        awaited
    }

    /// A span's time, less its waits for other runs.
    pub fn own_time(&self, run: &RunRecord, span: &Span) -> u64 {
        let waits = self.awaited_in(run, span).into_iter().map(|it| it.run.end.min(span.end).saturating_sub(it.asked));
        waits.fold(span.duration(), u64::saturating_sub)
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
