//! From a net to a plan: versions and waits, placement, inference, optimising, folding, chains, copies and tasks.
//!
//! Planning reads no weight but the smallest. It is linear in the size of the net, and recurses only into bodies.
//!
//! ```
//! use ringmail_graph::{Net, OpDef, Plan, Request};
//! use ringmail_ops::Registry;
//!
//! let spin = |inputs: &[&str], output: &str| OpDef {
//!     op_type: "Spin".into(),
//!     inputs: inputs.iter().map(|&name| name.into()).collect(),
//!     outputs: vec![output.into()],
//!     ..OpDef::default()
//! };
//! // The third op rewrites `a`, so it waits for the first and for its reader.
//! let net = Net { ops: vec![spin(&[], "a"), spin(&["a"], "b"), spin(&[], "a")], ..Net::default() };
//! let plan = Plan::new(net.into(), &Registry::builtin(), &Request::default()).unwrap();
//! assert_eq!(plan.parents.of(2), [0, 1]);
//! assert_eq!(plan.chains[0].ops[..], [0, 1, 2]);
//! ```

pub mod auto;
mod bodies;
mod bounces;
mod bound;
mod boundary;
mod chains;
mod collectives;
mod copies;
mod cutter;
mod drafts;
pub(crate) mod fold;
mod gpu_tasks;
mod halves;
mod heads;
mod hoist;
pub mod hosts;
mod layout;
mod lists;
mod paging;
mod place;
mod placed;
pub(crate) mod refine;
mod revision;
mod segments;
mod shape_arithmetic;
mod summary;
mod tasks;
mod touched;
mod unpadded;
pub(crate) mod versions;

use std::collections::HashSet;
use std::sync::Arc;

pub use bounces::Bounce;
pub use bound::Bound;
pub use lists::Lists;
pub use place::Placement;
use placed::PlacedNet;
use ringmail_devices::{Device, Failure};
use ringmail_ops::{Registry, SchemaInternals};
use smallvec::SmallVec;
pub use summary::{DeviceShare, Summary};

use crate::infer::{self, Appended, InputKind, Mixing, NamedRows, RowAxes, Side, Weights};
pub use crate::ir::Port;
use crate::optimise::{self, NearMiss};
use crate::program::{Folded, Program};
use crate::stack::with_room;
use crate::{Net, NetType, Precision};

/// What the user wants of a net. It fixes the names of the inputs and outputs.
#[derive(Clone, Default)]
pub struct Request {
    /// Blobs that each run is given. They hide workspace blobs of the same name.
    pub inputs: Vec<String>,
    /// Whether `inputs` is all of them. If not, any other blob that has no source becomes an input.
    pub inputs_are_complete: bool,
    /// The blobs to fetch. By default the declared outputs, else those that no later op reads.
    pub outputs: Option<Vec<String>>,
    /// Blobs to fetch after those, unless they are among them.
    pub more_outputs: Vec<String>,
    /// The outputs that are left on the device that writes them.
    pub kept_on_device: Vec<String>,
    /// Blobs that a run can hand to a callback as soon as they are ready.
    pub early_outputs: Vec<String>,
    /// The names in the workspace.
    pub workspace: HashSet<Arc<str>>,
    /// What is known of those. A weight that is missing here has the plan [revised](Plan::revised) when it is first bound.
    pub weights: Weights,
    /// Whether runs may be batches, in which no input need have its declared number of rows.
    pub is_batched: bool,
    /// Whether the requests of a batch may differ in length, and have no state.
    pub varies_in_length: bool,
    /// Where rows are, if not on the first axis.
    pub rows: NamedRows,
    /// The state of sessions that grows.
    pub appended: Vec<Appended>,
    /// Whether this is an init net: every write persists, and nothing is rewritten.
    pub is_init: bool,
    /// Whether the plan is only for show, so that blobs with no source may be taken for weights.
    pub for_show: bool,
    /// Overrides the net's type.
    pub net_type: Option<NetType>,
    /// The device of ops that name none.
    pub place: Option<Device>,
    /// Has the planner choose the devices of those ops instead.
    pub auto: Option<Arc<auto::Auto>>,
    /// One of the placements that it then tries.
    pub choice: Option<Arc<auto::Choice>>,
    /// Whether to drop the waits that exist only because a name is reused.
    pub rename: bool,
    /// Whether to leave the ops exactly as they are.
    pub skip_rewrites: bool,
    /// The narrowest type for the operands of products, in place of the model's own.
    pub precision: Option<Precision>,
    /// Whether state written on a GPU is also copied to the host.
    pub mirror_state: bool,
}

/// A workspace blob that runs read.
#[derive(Clone, Debug)]
pub struct StateRead {
    /// The blob.
    pub port: Port,
    /// Whether the host needs it, wherever it lives.
    pub on_host: bool,
}

/// A workspace blob that runs replace.
#[derive(Clone, Debug)]
pub struct StateWrite {
    /// The blob.
    pub port: Port,
    /// The slot of its copy on the host, if the run makes one.
    pub host_copy: Option<u32>,
}

/// Ops that are dispatched as a unit.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// Where its last op runs. Host ops may lead a chain on a GPU.
    pub device: Device,
    /// The net's own ops, in order.
    pub ops: SmallVec<[usize; 2]>,
}

/// A transfer of one blob version to one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Transfer {
    /// The blob's name.
    pub blob: Arc<str>,
    /// Where it is written. Blobs from outside the net count as on the CPU.
    pub from: Device,
    /// Where it is needed.
    pub to: Device,
    /// Who needs it there.
    pub reason: String,
}

/// Everything decided about a net before it runs.
pub struct Plan {
    /// What each run does.
    pub program: Arc<Program>,
    /// How freely its ops may overlap.
    pub net_type: NetType,
    /// What runs once ahead of them, in order.
    pub folded: Vec<Folded>,
    /// The weights and folded results that stay on GPUs.
    pub bound: Vec<Bound>,
    /// The blobs that each run must be given.
    pub inputs: Vec<Port>,
    /// For each input, whether the host reads it.
    pub inputs_on_host: Vec<bool>,
    /// Names that a run may be given although it has no use for them.
    pub unused_inputs: Vec<Arc<str>>,
    /// The blobs that each run returns.
    pub outputs: Vec<Port>,
    /// The slots of those that sessions can keep in pages on a GPU, in order.
    pub paged_on_gpus: Vec<u32>,
    /// The blobs that a run can hand over early.
    pub early_outputs: Vec<Arc<str>>,
    /// The workspace blobs that runs read, in order of slot.
    pub state_reads: Vec<StateRead>,
    /// The workspace blobs that runs replace.
    pub state_writes: Vec<StateWrite>,
    /// Each GPU in use, with words for one op that needs it.
    pub gpus: Vec<(Device, String)>,
    /// For each of the net's ops, those it waits for, before pruning and rewrites.
    pub parents: Lists,
    /// For each of the net's ops, where it runs and why.
    pub placements: Vec<Placement>,
    /// The chains of the outermost net.
    pub chains: Vec<Chain>,
    /// The copies of the outermost net.
    pub transfers: Vec<Transfer>,
    /// Each device's part, and the bodies.
    pub summary: Summary,
    /// What looks like a fusion and was left apart.
    pub near_misses: Vec<NearMiss>,
    /// What other hosts do in each run. `program` is then the client's part.
    pub workers: Vec<hosts::Part>,
    /// In a part with crossings, the slot that each run's [`PartLinks`](hosts::PartLinks) goes in.
    pub links: Option<u32>,
    /// What is expected of a run, if the ops were placed automatically.
    pub forecast: Option<auto::Forecast>,
    /// Whether a device, here or on a worker, may round operands to 16 bits.
    pub may_round_operands: bool,
    /// Whether its batches should be given as [`Unpadded`](ringmail_ops::builtin::planned::Unpadded) blobs. Any revision takes those too.
    pub is_unpadded: bool,
    /// Why the precision that was asked for changes nothing, if so.
    pub precision_note: Option<&'static str>,
    /// The whole net before it was optimised, if the plan is batched or for show.
    plain: Option<Arc<PlacedNet>>,
    revision: Option<revision::Revision>,
}

/// What giving versions to a net and to its bodies shares.
struct Planner<'a> {
    registry: &'a Registry,
    request: &'a Request,
    gpus: Vec<(Device, String)>,
}

impl Plan {
    /// Plans `net`. Every error says which op or blob is at fault.
    pub fn new(net: Arc<Net>, registry: &Registry, request: &Request) -> Result<Plan, Failure> {
        with_room(|| match &request.auto {
            Some(auto) => auto::plan(&net, registry, request, auto),
            None => Plan::build(net, registry, request, None),
        })
    }

    /// With `part`, `net` lists that part of a whole net.
    fn build(
        net: Arc<Net>,
        registry: &Registry,
        request: &Request,
        part: Option<(&hosts::Part, &Arc<Net>)>,
    ) -> Result<Plan, Failure> {
        let net_type = place::net_type(&net, request)?;
        let mut planner = Planner::new(registry, request);

        let mut boundary = boundary::Boundary::new(&net, request);
        let mut versioned = planner.version(&net, &mut boundary)?;
        let mut ports = boundary.finish(&mut versioned)?;
        let versions::Versioned { mut ir, parents, mut placements, bodies, blobs, writers } = versioned;
        drop((blobs, writers));
        if let Some(choice) = &request.choice {
            choice.place(&net, &mut ir, &mut placements, &mut planner.gpus);
            shape_arithmetic::keep_on_host(&net, &mut ir, &mut placements);
        }
        let split = hosts::split(&net, &ir, &ports, net_type, request)?;
        if let Some((part, _)) = part {
            part.add_waits(&mut ir);
        }
        planner.attach_bodies(&net, &mut ir, bodies)?;
        if let Some((part, _)) = part {
            part.renumber(&mut ir);
        }
        if split.is_none() && part.is_none() {
            heads::drop_other_inputs(&mut ir, &mut ports, &net, request);
        }
        boundary::check_given(&net, request, &ir, &ports)?;
        let (net, is_part) = (part.map_or(net, |(_, whole)| whole.clone()), part.is_some());
        halves::widen_weights(&mut ir, &net, &ports.state_reads);
        // The placed net may last as long as the plan, and must not keep old weights alive.
        let kept_request =
            Arc::new(Request { weights: Weights::default(), workspace: HashSet::new(), auto: None, ..request.clone() });
        let placed = PlacedNet {
            net,
            net_type,
            ir,
            ports,
            parents,
            placements,
            gpus: planner.gpus,
            gpu_kernels: registry.gpu_kernels().clone(),
            request: kept_request,
            is_part,
        };
        let plan = Plan::from_placed(placed, &request.weights)?;
        match split {
            Some((client, workers)) => client.plan(plan, workers, registry, request),
            None => Ok(plan),
        }
    }

    fn from_placed(mut placed: PlacedNet, weights: &Weights) -> Result<Plan, Failure> {
        let Request { skip_rewrites, is_batched, for_show, .. } = *placed.request;
        let mut analysis = None;
        if placed.has_known_ops() {
            if !skip_rewrites {
                optimise::drop_dead_nodes(&mut placed.ir);
            }
            let found = placed.analyse(placed.first_premises(weights));
            if !placed.is_part {
                placed.refuse_failing_op(&found)?;
            }
            placed.keep_strings_on_cpu(&found);
            analysis = (!skip_rewrites).then_some(found);
        }
        let is_revisable = analysis.is_some() && !placed.ports.state_reads.is_empty();
        let keeps_plain = (is_batched || for_show) && !placed.ports.inputs.is_empty();
        if !is_revisable && !keeps_plain {
            return Ok(placed.finish(analysis).0);
        }
        let placed = Arc::new(placed);
        let plan = match analysis {
            Some(analysis) if is_revisable => Plan::revisable(placed.clone(), analysis),
            analysis => PlacedNet::clone(&placed).finish(analysis).0,
        };
        Ok(plan.adjusted(move |plan| Plan { plain: keeps_plain.then(|| placed.clone()), ..plan }))
    }

    /// Checks that the net keeps the rows of a batch apart, for inputs of these kinds or else of any that it declares.
    ///
    /// Only a plan that has inputs, and is batched or for show, can tell.
    pub fn check_rows_apart(&self, weights: &Weights, kinds: Option<&[InputKind]>) -> Result<(), Mixing> {
        let Some(PlacedNet { ir, net, ports, request, .. }) = self.plain.as_deref() else {
            return Err(Mixing { why: "the net has no input".into(), is_certain: true });
        };
        let ports = [&ports.inputs[..], &ports.state_reads, &ports.outputs];
        with_room(|| infer::check_apart((ir, net), ports, (&self.row_axes(), &request.appended), weights, kinds))
    }

    /// Where pasts of different lengths get the zeros that the input `mask` hides, or why they cannot share a batch.
    pub fn padding_side(&self, mask: &str) -> Result<Side, String> {
        let PlacedNet { ir, net, ports, request, .. } = self.plain.as_deref().ok_or("the net has no input")?;
        infer::padding::side((ir, net), [&ports.inputs, &ports.outputs], &request.appended, mask)
    }

    /// Where its inputs and outputs have their rows, if it has inputs and is batched or for show.
    pub fn row_axes(&self) -> RowAxes {
        let of = |it: &PlacedNet| RowAxes::new(&it.net, &it.request.rows, &it.ports.inputs, &it.ports.outputs);
        self.plain.as_deref().map(of).unwrap_or_default()
    }

    /// Whether runs call the user's own ops or callbacks on this host's CPU.
    pub fn calls_users_code(&self) -> bool {
        let has_own_op = |program: &Arc<Program>| {
            let is_op_here =
                |step: u32| program.device_of(step) == Device::CPU && program.steps[step as usize].crossing().is_none();
            let schemas = (0..).zip(&program.details).filter(|&(step, _)| is_op_here(step));
            schemas.filter_map(|(_, details)| details.schema.as_ref()).any(|schema| !schema.is_built_in())
        };
        !self.early_outputs.is_empty() || has_own_op(&self.program) || self.summary.bodies.iter().any(has_own_op)
    }

    /// Whether runs replace blobs of the workspace.
    #[inline]
    pub fn writes_state(&self) -> bool {
        !self.state_writes.is_empty()
    }
}

impl<'a> Planner<'a> {
    fn new(registry: &'a Registry, request: &'a Request) -> Planner<'a> {
        Planner { registry, request, gpus: Vec::new() }
    }
}
