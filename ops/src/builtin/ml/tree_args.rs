//! Reads trees from the lists in which ONNX has them, and gives all their tests the one form that a [`Forest`] has.

use std::collections::HashMap;

use crate::checks::bad_arg;
use crate::checks::tables::{check_len, vec_arg};
use crate::cpu::forest::{Forest, Source};
use crate::{Arg, Args, OpError, OpResult};

/// In the order of their numbers.
const MODES: [&str; 7] =
    ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"];
const MEMBER: usize = 6;

/// A number that is worked out once for each row, from one feature, and that branches compare with their thresholds.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Probe {
    pub feature: usize,
    kind: ProbeKind,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum ProbeKind {
    Plain,
    /// For branches that send NaN the way of the low values.
    Negated,
    /// 0 for a feature that is among the floats with these bits, or that is NaN if the flag is set. Otherwise 1.
    Among(Vec<u64>, bool),
}

impl Probe {
    #[inline]
    pub fn of(&self, feature: f64) -> f64 {
        match &self.kind {
            ProbeKind::Plain => feature,
            ProbeKind::Negated => -feature,
            ProbeKind::Among(_, has_nan) if feature.is_nan() => (!has_nan).into(),
            ProbeKind::Among(members, _) => members.binary_search(&(feature + 0.0).to_bits()).is_err().into(),
        }
    }
}

/// What a leaf adds to one score.
#[derive(Clone, Copy)]
pub(super) struct Vote {
    pub target: usize,
    pub weight: f64,
}

pub(super) struct Trees {
    pub forest: Forest,
    pub probes: Vec<Probe>,
    pub votes: Vec<Vote>,
}

/// The lists about branches that both forms of file have, and the probes so far.
struct Branches {
    features: Vec<i64>,
    thresholds: Vec<f64>,
    is_nan_true: Vec<bool>,
    probes: HashMap<Probe, u32>,
}

/// A list that must have `len` items.
fn column<T: ringmail_devices::Element>(args: &Args, names: &[&str], len: usize) -> OpResult<Vec<T>> {
    let list = vec_arg(args, names)?;
    check_len(names[0], list.len(), len).map(|()| list)
}

/// The highest number below `limit`. Nothing is at most the NaN that stands in if there is none.
fn below(limit: f64) -> f64 {
    if limit == f64::NEG_INFINITY { f64::NAN } else { limit.next_down() }
}

impl Branches {
    fn new(args: &Args, thresholds: &[&str], len: usize) -> OpResult<Branches> {
        let mut is_nan_true = vec_arg(args, &["nodes_missing_value_tracks_true"])?;
        is_nan_true.resize(len, false);
        let (features, thresholds) = (column(args, &["nodes_featureids"], len)?, column(args, thresholds, len)?);
        Ok(Branches { features, thresholds, is_nan_true, probes: HashMap::new() })
    }

    /// The branch with this index in the lists. It leads to `yes` if its test holds.
    fn branch(&mut self, at: usize, mode: usize, members: &[f64], [yes, no]: [u32; 2]) -> OpResult<Source> {
        let (given, limit, is_nan_true) = (self.features[at], self.thresholds[at], self.is_nan_true[at]);
        let feature = usize::try_from(given).map_err(|_| bad_arg("nodes_featureids", given, "0 or more"))?;
        let among = |members: &[f64], has_nan| {
            let mut bits = Vec::from_iter(members.iter().map(|member| (member + 0.0).to_bits()));
            bits.sort_unstable();
            ProbeKind::Among(bits, has_nan)
        };
        let (kind, threshold, children) = match (MODES[mode], is_nan_true) {
            ("BRANCH_MEMBER", _) => (among(members, is_nan_true), 0.0, [yes, no]),
            ("BRANCH_EQ", _) => (among(&[limit], is_nan_true), 0.0, [yes, no]),
            ("BRANCH_NEQ", _) => (among(&[limit], false), 0.0, [no, yes]),
            _ if limit.is_nan() => (among(&[], is_nan_true), 0.0, [yes, no]),
            ("BRANCH_LEQ", false) => (ProbeKind::Plain, limit, [yes, no]),
            ("BRANCH_LT", false) => (ProbeKind::Plain, below(limit), [yes, no]),
            ("BRANCH_GTE", false) => (ProbeKind::Negated, -limit, [yes, no]),
            ("BRANCH_GT", false) => (ProbeKind::Negated, below(-limit), [yes, no]),
            // The others ask for the opposite, which NaN fails.
            ("BRANCH_LEQ", true) => (ProbeKind::Negated, below(-limit), [no, yes]),
            ("BRANCH_LT", true) => (ProbeKind::Negated, -limit, [no, yes]),
            ("BRANCH_GTE", true) => (ProbeKind::Plain, below(limit), [no, yes]),
            _ => (ProbeKind::Plain, limit, [no, yes]),
        };
        let next = self.probes.len() as u32;
        Ok(Source::Branch { probe: *self.probes.entry(Probe { feature, kind }).or_insert(next), threshold, children })
    }

    fn finish(self, sources: &[Source], roots: &[u32], votes: Vec<Vote>) -> OpResult<Trees> {
        let forest = Forest::new(sources, roots).map_err(|why| OpError::new(format!("its trees {why}")))?;
        let mut probes = Vec::from_iter(self.probes);
        probes.sort_unstable_by_key(|(_, number)| *number);
        Ok(Trees { forest, probes: probes.into_iter().map(|(probe, _)| probe).collect(), votes })
    }
}

/// The votes in two lists, for `width` scores.
fn votes(args: &Args, targets: &str, weights: &[&str], width: usize) -> OpResult<Vec<Vote>> {
    let listed = vec_arg::<i64>(args, &[targets])?;
    let vote = |(&given, weight): (&i64, f64)| match usize::try_from(given) {
        // Adding zero clears the sign of a zero, which marks a score without votes.
        Ok(target) if target < width => Ok(Vote { target, weight: weight + 0.0 }),
        _ => Err(bad_arg(targets, format_args!("a list with {given}"), format_args!("numbers below {width}"))),
    };
    listed.iter().zip(column(args, weights, listed.len())?).map(vote).collect()
}

impl Trees {
    /// From the form in which each node has the ids of its tree and of itself. The lists of votes start with `prefix`.
    pub fn with_ids(args: &Args, prefix: &str, width: usize) -> OpResult<Trees> {
        let Some(Arg::Strings(modes)) = args.get("nodes_modes") else {
            return Err(bad_arg("nodes_modes", "no list of names", "one"));
        };
        let ids = |name: &str, len| column::<i64>(args, &[name], len);
        let (len, of_votes) = (modes.len(), |name| format!("{prefix}_{name}"));
        let (trees, nodes) = (ids("nodes_treeids", len)?, ids("nodes_nodeids", len)?);
        let children = [ids("nodes_truenodeids", len)?, ids("nodes_falsenodeids", len)?];
        let places: HashMap<(i64, i64), u32> = trees.iter().copied().zip(nodes).zip(0..).collect();
        if places.len() < len {
            return Err(OpError::new("its trees list a node twice"));
        }
        let place = |tree: i64, node: i64| {
            places.get(&(tree, node)).copied().ok_or_else(|| OpError::new(format!("its tree {tree} lacks node {node}")))
        };

        let votes = votes(args, &of_votes("ids"), &[&of_votes("weights"), &of_votes("weights_as_tensor")], width)?;
        let voters = ids(&of_votes("treeids"), votes.len())?.into_iter().zip(ids(&of_votes("nodeids"), votes.len())?);
        let voters = voters.map(|(tree, node)| place(tree, node)).collect::<OpResult<Vec<_>>>()?;
        let mut votes = Vec::from_iter(voters.into_iter().zip(votes));
        votes.sort_by_key(|(voter, _)| *voter);
        // As in ONNX Runtime, a regressor with one target takes only a leaf's first vote. skl2onnx relies on that.
        if prefix == "target" && width == 1 {
            votes.dedup_by_key(|(voter, _)| *voter);
        }

        let mut branches = Branches::new(args, &["nodes_values", "nodes_values_as_tensor"], len)?;
        let (mut sources, mut end) = (Vec::with_capacity(len), 0);
        for (at, mode) in modes.iter().enumerate() {
            let start = end;
            end += votes[start..].iter().take_while(|(voter, _)| *voter as usize == at).count();
            sources.push(match MODES[..MEMBER].iter().position(|known| known.as_bytes() == mode) {
                Some(mode) => {
                    let children = [place(trees[at], children[0][at])?, place(trees[at], children[1][at])?];
                    branches.branch(at, mode, &[], children)?
                }
                None if mode == b"LEAF" => Source::Leaf(start as u32..end as u32),
                None => return Err(bad_arg("nodes_modes", Arg::Bytes(mode.clone()), "LEAF or a kind of branch")),
            });
        }
        // A tree's root is the first of its nodes.
        let mut seen = std::collections::HashSet::new();
        let roots = Vec::from_iter(trees.iter().zip(0..).filter(|(tree, _)| seen.insert(**tree)).map(|(_, at)| at));
        branches.finish(&sources, &roots, votes.into_iter().map(|(_, vote)| vote).collect())
    }

    /// From the form of `TreeEnsemble`, in which branches and leaves are listed apart, and name each other by position.
    pub fn by_position(args: &Args, width: usize) -> OpResult<Trees> {
        let (modes, members) = (vec_arg::<i64>(args, &["nodes_modes"])?, vec_arg(args, &["membership_values"])?);
        let (len, votes) = (modes.len(), votes(args, "leaf_targetids", &["leaf_weights"], width)?);
        let place = |name: &str, position: i64, is_leaf: bool| {
            let (first, count) = if is_leaf { (len, votes.len()) } else { (0, len) };
            let found = usize::try_from(position).ok().filter(|&position| position < count);
            let outside =
                || bad_arg(name, format_args!("a list with {position}"), format_args!("numbers below {count}"));
            found.map(|position| (first + position) as u32).ok_or_else(outside)
        };
        let children = |[ids, leaves]: [&str; 2]| {
            let pairs = column(args, &[ids], len)?.into_iter().zip(column(args, &[leaves], len)?);
            pairs.map(|(position, is_leaf)| place(ids, position, is_leaf)).collect::<OpResult<Vec<_>>>()
        };
        let yes = children(["nodes_truenodeids", "nodes_trueleafs"])?;
        let no = children(["nodes_falsenodeids", "nodes_falseleafs"])?;

        let mut branches = Branches::new(args, &["nodes_splits"], len)?;
        let (mut sets, mut sources) = (members.split(|member: &f64| member.is_nan()), Vec::new());
        for (at, &given) in modes.iter().enumerate() {
            let mode = usize::try_from(given).ok().filter(|&mode| mode < MODES.len());
            let mode = mode.ok_or_else(|| bad_arg("nodes_modes", given, "0 to 6"))?;
            let set = if mode == MEMBER { sets.next() } else { Some(&[][..]) };
            let set = set.ok_or_else(|| bad_arg("membership_values", "too short", "a set for each such branch"))?;
            sources.push(branches.branch(at, mode, set, [yes[at], no[at]])?);
        }
        sources.extend((0..votes.len() as u32).map(|leaf| Source::Leaf(leaf..leaf + 1)));
        let roots = vec_arg(args, &["tree_roots"])?.into_iter().map(|root| place("tree_roots", root, false));
        let roots = roots.collect::<OpResult<Vec<_>>>()?;
        branches.finish(&sources, &roots, votes)
    }
}
