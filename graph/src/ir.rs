//! A net once every write has a version of its own. Rewrites and the later planning steps work on this.

use std::sync::Arc;

use ringmail_devices::Device;
use ringmail_ops::{Op, Schema};
use smallvec::SmallVec;

use crate::Name;

/// An index into [`Ir::versions`].
pub type VersionId = u32;
/// An index into [`Ir::nodes`].
pub type NodeId = u32;
/// A short list of indexes.
pub type Ids = SmallVec<[u32; 4]>;

/// One value that a blob holds. At most one node writes it.
#[derive(Clone, Debug)]
pub struct Version {
    /// The blob's name.
    pub name: Name,
    /// Whether it is needed after the ops have run: fetched, persisted, or the result of a branch.
    pub kept: bool,
    /// Whether it comes from outside and stays the same from run to run, until someone swaps it: a weight.
    pub constant: bool,
}

/// What a node does.
#[derive(Clone)]
pub enum Action {
    /// Runs an op. Rewrites recognise built-in ones by downcasting.
    Op(Arc<dyn Op>),
    /// Runs the first body if the first input is true, else the second.
    If(Box<[Body; 2]>),
    /// Runs the body as the op's [`Loop`](crate::Loop) says, whose body's outputs it has.
    Loop(Box<Body>),
}

/// One branch of an `If`, or the body of a `Loop`.
#[derive(Clone)]
pub struct Body {
    /// Its ops. Their `members` index the branch's own net.
    pub ir: Ir,
    /// For each input of the `If` node, the version by which the body knows it.
    pub inputs: Vec<VersionId>,
    /// For each output of the `If` node, the body's version that gives it.
    pub outputs: Vec<VersionId>,
}

/// One step of an [`Ir`].
#[derive(Clone)]
pub struct Node {
    /// What it does.
    pub action: Action,
    /// The schema of its op, unless the planner or a rewrite made it.
    pub schema: Option<Arc<Schema>>,
    /// The versions it reads. It waits for their writers.
    pub inputs: Ids,
    /// The versions it writes.
    pub outputs: Ids,
    /// Earlier nodes that it waits for although it reads nothing of theirs: control inputs and reused names.
    pub after: Ids,
    /// The net's own ops that it stands for, in order. Each op is a member of one node. A helper node that a rewrite
    /// added has none.
    pub members: Ids,
    /// The net's op that errors are reported under, unless the error names a member.
    pub origin: u32,
    /// Where it runs.
    pub device: Device,
    /// The stream it is pinned to.
    pub stream: Option<u32>,
    /// Whether, when all its inputs are constant, it may run once ahead of the runs and have its outputs cached.
    pub foldable: bool,
}

/// Nodes in an order in which they can run, and the versions they pass.
#[derive(Clone, Default)]
pub struct Ir {
    /// Each waits only for earlier ones.
    pub nodes: Vec<Node>,
    /// Those that no node writes come from outside, or are left over from a rewrite.
    pub versions: Vec<Version>,
}

impl Ir {
    /// Adds a version that is neither kept nor constant.
    pub fn add_version(&mut self, name: Name) -> VersionId {
        self.versions.push(Version { name, kept: false, constant: false });
        self.versions.len() as VersionId - 1
    }

    /// The node that writes each version.
    pub fn writers(&self) -> Vec<Option<NodeId>> {
        let mut writers = vec![None; self.versions.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            for &output in &node.outputs {
                writers[output as usize] = Some(id as NodeId);
            }
        }
        writers
    }
}
