//! A request is recorded if its outer run is, and a batch if any of its members is.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use ringmail_devices::nanos;
use ringmail_trace::{Batch, Caller, Member};

use crate::destinations::Destinations;

/// An op of a recorded run, as it makes a request.
#[derive(Clone)]
pub(crate) struct RecordedCall {
    pub caller: Caller,
    pub asked: Duration,
    pub destinations: Destinations,
    /// Whether a record tells of the request, or will.
    pub has_record: Arc<AtomicBool>,
}

/// What decides whether a request is recorded.
#[derive(Clone, Default)]
pub(crate) enum Sampled {
    /// No op of this engine has made it.
    #[default]
    ByItself,
    /// An op has, of a run that is recorded or of one that is not.
    WithOuter(Option<RecordedCall>),
}

impl Sampled {
    pub fn call(&self) -> Option<&RecordedCall> {
        if let Sampled::WithOuter(call) = self { call.as_ref() } else { None }
    }
}

/// One request of a batch, as a trace knows it.
#[derive(Clone)]
pub struct TracedMember {
    pub(crate) rows: usize,
    pub(crate) asked: Duration,
    pub(crate) sampled: Sampled,
}

/// A batch, as a trace knows it.
#[derive(Clone)]
pub struct TracedBatch {
    /// When it stopped waiting for more members.
    pub closed: Duration,
    /// Its requests, in the order of their rows.
    pub members: Vec<TracedMember>,
}

/// Who has asked for a run.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Request(&'a Sampled),
    Batch(&'a TracedBatch),
}

impl<'a> Origin<'a> {
    fn requests(self) -> impl Iterator<Item = &'a Sampled> {
        let (request, members) = match self {
            Origin::Request(sampled) => (Some(sampled), &[][..]),
            Origin::Batch(batch) => (None, &batch.members[..]),
        };
        request.into_iter().chain(members.iter().map(|member| &member.sampled))
    }

    /// The requests that come from recorded runs.
    #[inline]
    pub fn calls(self) -> impl Iterator<Item = &'a RecordedCall> {
        self.requests().filter_map(Sampled::call)
    }

    /// Whether the engine's sampling has a say.
    pub fn is_outermost(self) -> bool {
        self.requests().any(|sampled| matches!(sampled, Sampled::ByItself))
    }

    /// When it was first asked for, if that is known here.
    pub fn asked(self) -> Option<Duration> {
        match self {
            Origin::Request(sampled) => sampled.call().map(|call| call.asked),
            Origin::Batch(batch) => batch.members.iter().map(|member| member.asked).min(),
        }
    }

    /// The run's parent, or else its members, for its record.
    pub fn describe(self) -> (Option<Caller>, Option<Batch>) {
        let parent = |sampled: &Sampled| sampled.call().map(|call| call.caller);
        let member = |it: &TracedMember| Member { rows: it.rows, asked: nanos(it.asked), parent: parent(&it.sampled) };
        match self {
            Origin::Request(sampled) => (parent(sampled), None),
            Origin::Batch(TracedBatch { closed, members }) => {
                (None, Some(Batch { closed: nanos(*closed), members: members.iter().map(member).collect() }))
            }
        }
    }
}
