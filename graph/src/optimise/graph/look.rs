//! What patterns ask of a net: its nodes, and the facts about its versions.

use ringmail_devices::DType;
use ringmail_ops::facts::{Dim, Fact};
use ringmail_ops::traits::{Clamp, Kind, UnaryFunction};

use super::Graph;
use crate::ir::{NodeId, VersionId};
use crate::optimise::matching::{Found, Match, Miss, Site, expect};

/// Nodes.
impl Graph<'_> {
    /// The node, even if it could be folded.
    fn any_site(&self, id: NodeId) -> Found<Site<'_>> {
        let node = self.node(id);
        expect(self.current(id) == id && node.outputs.len() == 1 && !node.members.is_empty())?;
        let kind = match node.traits().kind {
            Kind::Binary(_) | Kind::Sum if node.inputs.len() != 2 => Kind::Other,
            _ if self.facts.is_plain(node) => Kind::Other,
            kind => kind,
        };
        Ok(Site { id, kind, inputs: &node.inputs, output: node.outputs[0] })
    }

    pub fn site(&self, id: NodeId) -> Found<Site<'_>> {
        let site = self.any_site(id)?;
        expect(!self.is_constant(site.output)).map(|()| site)
    }

    /// The node that writes a version.
    pub fn source(&self, version: VersionId) -> Found<Site<'_>> {
        self.site(self.writer(version).ok_or(Miss::Unlike)?)
    }

    /// Whether one node alone needs a version.
    fn is_private(&self, version: VersionId) -> bool {
        let mut readers = self.reader_ids(version);
        !self.is_kept(version) && readers.next().is_some_and(|first| readers.all(|other| other == first))
    }

    /// The node that writes a version for one reader alone, even if it could be folded.
    pub fn private_source(&self, version: VersionId) -> Found<Site<'_>> {
        expect(self.is_private(version))?;
        self.any_source(version)
    }

    /// The node that writes a version, even if it could be folded.
    pub fn any_source(&self, version: VersionId) -> Found<Site<'_>> {
        self.any_site(self.writer(version).ok_or(Miss::Unlike)?)
    }

    /// The nodes that read a version, and lie behind the node `after`.
    pub fn readers_behind(&self, version: VersionId, after: NodeId) -> impl Iterator<Item = Site<'_>> {
        /// Keeps the search linear in the size of the net.
        const MOST: usize = 16;
        let readers = &self.readers[version as usize];
        let behind = &readers[readers.partition_point(|&reader| reader <= after)..];
        behind.iter().take(MOST).filter_map(|&reader| self.site(self.current(reader)).ok())
    }

    /// The nodes that read the output of this one. A pattern that takes one of several is a near miss.
    pub fn readers(&self, site: Site<'_>) -> impl Iterator<Item = Site<'_>> {
        self.readers_behind(site.output, self.writers[site.output as usize].unwrap_or(0))
    }

    /// The first node of this kind that reads the output of this one.
    pub fn reader(&self, site: Site<'_>, kind: Kind<'_>) -> Found<Site<'_>> {
        self.readers(site).find(|reader| reader.kind == kind).ok_or(Miss::Unlike)
    }

    /// The only node that needs the output of this one, if it is on the same device and nothing waits in between. It suits the
    /// optional parts of a pattern.
    pub fn next(&self, site: Site<'_>) -> Found<Site<'_>> {
        expect(self.is_private(site.output))?;
        let next = self.readers(site).next().ok_or(Miss::Unlike)?;
        let waits_in_between = self.awaiters[site.id as usize].iter().any(|&awaiter| self.current(awaiter) < next.id);
        expect(self.is_beside(site.id, next.id) && !waits_in_between).map(|()| next)
    }

    /// The first node other than a member that reads what a member writes.
    pub fn first_reader_of(&self, matched: &Match) -> Found<Site<'_>> {
        let outputs = matched.members.iter().map(|&member| self.node(member).outputs[0]);
        let outsiders = outputs.filter_map(|output| self.reader_ids(output).find(|&reader| !matched.has(reader)));
        self.site(outsiders.min().ok_or(Miss::Unlike)?)
    }

    /// Whether two nodes are on one device and stream.
    pub fn is_beside(&self, a: NodeId, b: NodeId) -> bool {
        (self.node(a).device, self.node(a).stream) == (self.node(b).device, self.node(b).stream)
    }

    /// Whether a fusion that starts at `first` can read a version without waiting for work that it could have overlapped.
    pub fn is_early(&self, version: VersionId, first: Site<'_>) -> bool {
        let is_early = |writer| writer < first.id && self.is_beside(writer, first.id);
        self.is_constant(version) || self.writer(version).is_none_or(is_early)
    }

    /// A node's input at this index, unless it is absent.
    pub fn given(&self, site: Site<'_>, index: usize) -> Option<VersionId> {
        site.inputs.get(index).copied().filter(|&input| !self.ir.is_absent(input))
    }

    /// The inputs of a node that has one [fixed](Self::is_fixed) input and one other, with the other first.
    pub fn with_fixed(&self, site: Site<'_>) -> Found<(VersionId, VersionId)> {
        match *site.inputs {
            [left, right] if self.is_fixed(right) && !self.is_fixed(left) => Ok((left, right)),
            [left, right] if self.is_fixed(left) && !self.is_fixed(right) => Ok((right, left)),
            _ => Err(Miss::Unlike),
        }
    }

    /// The range to which a node limits floats, if that is what it does and the range is known.
    pub fn clamp_of(&self, site: Site<'_>) -> Option<Clamp> {
        let bound = |index, default| self.given(site, index).map_or(Some(default), |bound| self.float(bound));
        match site.kind {
            Kind::Unary(UnaryFunction::Clamp { low, high }) => Some(Clamp { low, high }),
            Kind::Clamp => Some(Clamp { low: bound(1, f32::MIN)?, high: bound(2, f32::MAX)? }),
            _ => None,
        }
    }
}

/// Versions.
impl Graph<'_> {
    pub fn fact(&self, version: VersionId) -> &Fact {
        self.facts.of(version)
    }

    /// The blob's name, in the quotes of a message.
    pub fn name(&self, version: VersionId) -> String {
        format!("`{}`", self.ir.versions[version as usize].name)
    }

    /// The blob's name and its shape, for a message.
    pub fn describe(&self, version: VersionId) -> String {
        format!("{} is {}", self.name(version), self.fact(version).show_shape(self.symbols))
    }

    /// Whether it is needed after the run.
    pub fn is_kept(&self, version: VersionId) -> bool {
        self.ir.versions[version as usize].kept
    }

    /// Whether it is there ahead of the runs, so that it can be packed.
    pub fn is_constant(&self, version: VersionId) -> bool {
        self.constant[version as usize]
    }

    /// Whether it is the same in every run.
    pub fn is_fixed(&self, version: VersionId) -> bool {
        self.is_constant(version) || self.fact(version).peek().is_some()
    }

    /// Whether it holds float32, for all that is known.
    pub fn may_be_floats(&self, version: VersionId) -> bool {
        self.fact(version).dtype.is_none_or(|dtype| dtype == DType::F32)
    }

    /// The float in a constant that has just one. The plan then relies on it.
    pub fn float(&self, version: VersionId) -> Option<f32> {
        let fact = Some(self.fact(version)).filter(|fact| fact.len() == Some(1))?;
        Some(fact.value()?.as_slice().ok()?[0])
    }

    /// As [`float`](Self::float), for a float or an integer that is broadcast to `tensor` and must add no dimension to it.
    pub fn scalar(&self, version: VersionId, tensor: VersionId) -> Found<f32> {
        let fact = self.fact(version);
        let integer = || Some(fact.elements().filter(|elements| elements.len() == 1)?[0].known()? as f32);
        let number = self.float(version).or_else(integer).filter(|_| fact.dims.len() <= self.fact(tensor).dims.len());
        number.ok_or_else(|| Miss::Near(format!("{} is not known to be one constant number", self.name(version))))
    }

    /// The constant integers of an argument or, without one, of the node's input at this index.
    pub fn integers(&self, site: Site<'_>, index: usize, arg: Option<&[i64]>) -> Option<Vec<i64>> {
        match self.given(site, index) {
            Some(input) => self.fact(input).elements()?.into_iter().map(Dim::known).collect(),
            None => arg.map(Vec::from),
        }
    }

    /// Whether two versions have one shape, for all that is known.
    pub fn may_match(&self, a: VersionId, b: VersionId) -> bool {
        let ranks = self.fact(a).rank().zip(self.fact(b).rank());
        ranks.is_none_or(|(rank, other)| rank == other)
            && self.repeating_dims(a, b).is_some()
            && self.repeating_dims(b, a).is_some()
            && ranks.is_none_or(|_| self.repeating_dims(a, b) == self.repeating_dims(b, a))
    }

    /// If `part` broadcasts to `whole` only by repeating as a whole, for all that is known: at most how many of the last
    /// dimensions it has.
    pub fn repeating_dims(&self, part: VersionId, whole: VersionId) -> Option<usize> {
        let (part, whole) = (self.fact(part), self.fact(whole));
        if part.is_open {
            return Some(usize::MAX);
        }
        let own = &part.dims[part.dims.iter().take_while(|&&dim| dim == Dim::ONE).count()..];
        let fits = |(&own, &other): (&Dim, &Dim)| !own.differs_from(other) && (own == Dim::ONE) == (other == Dim::ONE);
        let repeats = whole.is_open
            || part.dims.len() <= whole.dims.len() && own.iter().rev().zip(whole.dims.iter().rev()).all(fits);
        repeats.then_some(own.len())
    }
}
