//! A recorded run as a list of typed events.

use std::time::Duration;

use ringmail_devices::Device;

use crate::record::{Node, NodeKind, RunRecord, Sources, Span};

/// What an [`Event`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// The whole run, from its caller's request until it had drained.
    Run,
    /// The run waited for its batch and for admission or, if the event has a device, a step that was ready waited to start.
    Queue,
    /// A chain of two or more ops, from the start of its first to the end of its last.
    Chain,
    /// An op, or several fused.
    Op,
    /// Work that is not one of the net's ops: a change of layout, or the callback for an early output.
    Helper,
    /// A copy between devices.
    Copy,
    /// A wait across devices, from the end of what was waited for to the start of the step that waited.
    Wait,
}

/// Something that took time in a run. Times are on the engine's clock, and on a GPU they are the device's own.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    kind: EventKind,
    start: u64,
    end: u64,
    lane: Option<u32>,
    node: Option<&'a Node>,
}

impl<'a> Event<'a> {
    /// What it stands for.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// When it started.
    pub fn start(&self) -> Duration {
        Duration::from_nanos(self.start)
    }

    /// When it ended.
    pub fn end(&self) -> Duration {
        Duration::from_nanos(self.end)
    }

    /// The device of its step. For a queue or a wait that is the step that waited, and for a chain its last.
    pub fn device(&self) -> Option<Device> {
        self.node.map(|node| node.device)
    }

    /// The CPU worker or the GPU stream that it took up.
    pub fn stream(&self) -> Option<usize> {
        self.lane.map(|lane| lane as usize)
    }

    /// The ops of its step, by their index in the net. An op inside a branch has that of its `If`.
    pub fn ops(&self) -> &'a [usize] {
        self.node.map_or(&[], |node| &node.ops)
    }

    /// The type of its step's op. Fused types are joined by `+`.
    pub fn op_type(&self) -> &'a str {
        self.node.map_or("", |node| &node.op_type)
    }

    /// The name of its step's op, or else of the blob that the step writes or copies.
    pub fn name(&self) -> &'a str {
        self.node.map_or("", |node| &node.name)
    }

    /// The place of its step's chain among the plan's.
    pub fn chain(&self) -> Option<usize> {
        self.node?.chain
    }

    /// The shard of its step's op.
    pub fn shard(&self) -> Option<u64> {
        self.node?.shard
    }
}

impl RunRecord {
    /// The first and last span of each chain that ran more than one.
    pub(super) fn chains(&self) -> Vec<(usize, (&Span, &Span))> {
        let mut members: Vec<_> = self.spans.iter().filter_map(|span| Some((self.node(span).chain?, span))).collect();
        members.sort_by_key(|&(chain, _)| chain);
        let chains = members.chunk_by(|a, b| a.0 == b.0).filter(|chain| chain.len() > 1);
        chains.map(|chain| (chain[0].0, (chain[0].1, chain[chain.len() - 1].1))).collect()
    }

    /// The spans that `span` waited for across devices. A copy counts as on neither side.
    pub fn far_sources<'a>(&'a self, sources: &Sources<'a>, span: &Span) -> impl Iterator<Item = &'a Span> {
        let node = self.node(span);
        let is_far = move |source: &Node| source.device != node.device || source.is_copy() || node.is_copy();
        sources.of(span.step).map(|(_, source)| source).filter(move |source| is_far(self.node(source)))
    }

    /// All its events, in order of start.
    pub fn events(&self) -> Vec<Event<'_>> {
        let event = |kind, start: u64, end, span: Option<&Span>| {
            let node = span.map(|span| self.node(span));
            Event { kind, start: start.min(end), end, lane: None, node }
        };
        let mut events = vec![event(EventKind::Run, self.asked, self.end, None)];
        events.push(event(EventKind::Queue, self.asked, self.start, None));
        let chains = self.chains().into_iter();
        events.extend(chains.map(|(_, (first, last))| event(EventKind::Chain, first.start, last.end, Some(last))));
        let sources = self.sources();
        for span in &self.spans {
            let far = self.far_sources(&sources, span);
            events.extend(far.map(|source| event(EventKind::Wait, source.end, span.start, Some(span))));
            events.push(event(EventKind::Queue, sources.ready(span), span.start, Some(span)));
            let kind = match self.node(span).kind {
                NodeKind::Op => EventKind::Op,
                NodeKind::CopyIn | NodeKind::CopyOut => EventKind::Copy,
                NodeKind::Helper | NodeKind::Callback | NodeKind::Join => EventKind::Helper,
            };
            let lane = Some(span.lane).filter(|&lane| lane != Span::AWAITED);
            events.push(Event { lane, ..event(kind, span.start, span.end, Some(span)) });
        }
        events.retain(|event| event.kind != EventKind::Queue || event.start < event.end);
        events.sort_by_key(|event| event.start);
        events
    }
}
