//! The options for loading a net.

mod host_rules;
mod placement;
mod replicas;
mod steps;

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use placement::Placing;
pub(crate) use replicas::Site;
use ringmail_actors::{LoadOptions, NonBlocking, OnOpStart};
use ringmail_cluster::PlaceRule;
use ringmail_graph::Request;
use ringmail_graph::stack::try_with_room;

use crate::{
    Batching, BoxFuture, CostProfile, Device, Engine, Error, ErrorKind, Graph, HeldBlobs, Net, NetType, Observer,
    OpStart, Precision, Result, State, Tensor, Workspace,
};

/// The options for loading a graph. `.await` it or [`wait`](Self::wait) to get the [`Net`].
///
/// Loading checks the net, runs its init nets, plans it and packs its weights.
///
/// ```
/// use ringmail::{Engine, Graph};
///
/// let init = Graph::from_bytes(r#"op { type: "ConstantFill" output: "w" arg { name: "value" f: 2 } }"#)?;
/// let predict = Graph::from_bytes(r#"op { type: "Mul" input: ["x", "w"] output: "y" }"#)?;
/// let net = Engine::builder().build()?.load(predict).init(init).outputs(["y"]).wait()?;
/// assert!(net.input_names().eq(["x"]));
/// # Ok::<(), ringmail::Error>(())
/// ```
#[must_use = "nothing is loaded until this is awaited or waited for"]
pub struct Load {
    engine: Engine,
    graph: Graph,
    request: Request,
    workspace: Option<Workspace>,
    held_blobs: HeldBlobs,
    options: LoadOptions,
    placing: Placing,
    cost_profile: Option<CostProfile>,
    batching: Option<Batching>,
    states: Vec<State>,
    page_budget: Option<usize>,
    rules: Vec<PlaceRule>,
    replicas: Vec<String>,
}

fn owned(names: impl IntoIterator<Item = impl AsRef<str>>) -> impl Iterator<Item = String> {
    names.into_iter().map(|name| name.as_ref().into())
}

impl Engine {
    /// Begins to load a net. Set any options on the result, then `.await` it or `.wait()`.
    pub fn load(&self, graph: Graph) -> Load {
        Load::new(self.clone(), graph)
    }
}

impl Load {
    fn new(engine: Engine, graph: Graph) -> Load {
        Load {
            engine,
            graph,
            request: Request::default(),
            workspace: None,
            held_blobs: HeldBlobs::default(),
            options: LoadOptions::default(),
            placing: Placing::default(),
            cost_profile: None,
            batching: None,
            states: Vec::new(),
            page_budget: None,
            rules: Vec::new(),
            replicas: Vec::new(),
        }
    }

    /// Runs this net once first. All that it writes goes into the workspace.
    pub fn init(self, init: Graph) -> Load {
        Load { graph: self.graph.with_init(init), ..self }
    }

    /// Uses a shared workspace instead of a new one.
    ///
    /// A blob that it already holds is left alone if this load has the same first value for it, from an initializer, an init
    /// net or [`Graph::state`]. A different one is refused, unless [`held_blobs`](Self::held_blobs) says what to do.
    pub fn workspace(self, workspace: &Workspace) -> Load {
        Load { workspace: Some(workspace.clone()), ..self }
    }

    /// Says what to do about blobs that the shared workspace already holds, and for which this load has first values.
    ///
    /// ```
    /// use ringmail::{Engine, Graph, HeldBlobs, Tensor};
    ///
    /// let engine = Engine::builder().build()?;
    /// let workspace = engine.new_workspace();
    /// let load = |weight: f32| {
    ///     let mut g = Graph::new();
    ///     g.state("w", Tensor::scalar(weight));
    ///     engine.load(g).workspace(&workspace)
    /// };
    /// load(1.0).wait()?;
    /// assert!(load(2.0).wait().is_err());
    /// load(2.0).held_blobs(HeldBlobs::Replace).wait()?;
    /// assert_eq!(workspace.tensor("w")?, Tensor::scalar(2.0f32));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn held_blobs(self, held_blobs: HeldBlobs) -> Load {
        Load { held_blobs, ..self }
    }

    /// Names all the blobs that each run is given, apart from those declared with [`Graph::input`].
    ///
    /// They hide workspace blobs, such as the placeholder that a Caffe2 init net leaves for the image. Without this
    /// call, the inputs are the blobs that the net reads and the workspace lacks. A name that the net neither declares nor
    /// reads is an error. A run may leave out one that has an ONNX initializer, and then gets the workspace's blob.
    pub fn inputs(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.request.inputs.extend(owned(names));
        self.request.inputs_are_complete = true;
        self
    }

    /// Names the blobs that runs return, each at its last version, in place of the graph's outputs.
    ///
    /// Runs then need only those inputs of an ONNX model that these depend on.
    pub fn outputs(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.request.outputs.get_or_insert_default().extend(owned(names));
        self
    }

    /// Leaves these outputs on the device that writes them, rather than copying them to the host.
    ///
    /// Such a tensor can be an input of any net of this engine, and is copied only if it is read elsewhere.
    /// [`Tensor::to_host`](crate::Tensor::to_host) gives its elements.
    pub fn keep_on_device(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.request.kept_on_device.extend(owned(names));
        self
    }

    /// Names blobs that a run can hand to a callback as soon as they are ready; see [`Run::on_ready`](crate::Run::on_ready).
    pub fn early_outputs(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.request.early_outputs.extend(owned(names));
        self
    }

    /// Overrides the net's type.
    pub fn net_type(mut self, net_type: NetType) -> Load {
        self.request.net_type = Some(net_type);
        self
    }

    /// Caps how many CPU ops of one run go at once, in place of the net's `num_workers`.
    pub fn max_parallel_ops(mut self, count: usize) -> Load {
        self.options.max_parallel_ops = Some(count);
        self
    }

    /// Caps how many workers share one CPU op. With [`max_parallel_ops`](Self::max_parallel_ops) at 1, that is how many a run uses.
    pub fn max_op_threads(mut self, count: usize) -> Load {
        self.options.max_op_threads = Some(count);
        self
    }

    /// Caps how many of this net's runs are in flight, within the engine's own limit.
    pub fn max_runs(mut self, count: usize) -> Load {
        self.options.max_runs = Some(count);
        self
    }

    /// As [`max_runs`](Self::max_runs), times the number of [`replicas`](Self::replicas) if there are any. A session's run then
    /// waits only for those of its own replica.
    pub fn max_runs_per_replica(mut self, count: usize) -> Load {
        self.options.max_runs_per_replica = Some(count);
        self
    }

    /// Caps how many of this net's runs may wait for their turn. Later ones fail at once as overloaded, so that a flood
    /// for one net does not fill the engine's queue.
    pub fn max_queued(mut self, count: usize) -> Load {
        self.options.max_queued = Some(count);
        self
    }

    /// Gathers runs that come close together into one.
    pub fn batching(self, batching: Batching) -> Load {
        Load { batching: Some(batching), ..self }
    }

    /// Has each [`Session`](crate::Session) of the net carry an output of one run to an input of its next.
    ///
    /// The net must write no blob of its workspace, and have no ops on other hosts.
    pub fn session_state(mut self, state: State) -> Load {
        self.states.push(state);
        self
    }

    /// Keeps sessions' keys and values in pages, of up to this many bytes in all. A run that finds no page fails as overloaded.
    ///
    /// That is [appended](State::appended) state of float32 that is by row, head, position and feature. A step then copies no
    /// earlier position, and forks share their pages. The pages are on the device whose ops append to them.
    pub fn pages(self, budget: usize) -> Load {
        Load { page_budget: Some(budget), ..self }
    }

    /// Puts ops that name no device on `device`, where they have a kernel for it.
    pub fn place(mut self, device: Device) -> Load {
        self.request.place = Some(device);
        self.placing.is_auto = false;
        self
    }

    /// Puts ops that name no device where one run is predicted to end soonest, within the memory of each GPU.
    ///
    /// It goes by the shapes of the weights and of each [`example_input`](Self::example_input), and by any
    /// [`cost_profile`](Self::cost_profile). The [`Plan`](crate::Plan) explains the choice.
    ///
    /// ```
    /// use ringmail::{Engine, Graph};
    ///
    /// let mut g = Graph::new();
    /// for name in ["a", "b", "c"] {
    ///     g.op("Sleep").arg("ms", 10).output(name);
    /// }
    /// let engine = Engine::builder().workers(1).simulate_gpus(2).virtual_time(true).build()?;
    /// let net = engine.load(g).place_auto().wait()?;
    /// assert_eq!(net.plan().predicted_time().map(|time| time.as_millis()), Some(10));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn place_auto(mut self) -> Load {
        (self.placing.is_auto, self.placing.is_for_throughput) = (true, false);
        self
    }

    /// As [`place_auto`](Self::place_auto), for the most runs in a second. It cuts the net into balanced stages that each fit
    /// their GPU, and runs overlap through them.
    ///
    /// Unless [`max_runs`](Self::max_runs) is given, it admits as many runs at once as keep the stages busy and fit their
    /// memory. A net that fits one GPU does better with [`replicas`](Self::replicas).
    ///
    /// ```
    /// use ringmail::{Engine, Graph};
    ///
    /// let mut g = Graph::new();
    /// (0..6).for_each(|_| _ = g.op("Sleep").input("t").arg("ms", 10).output("t"));
    /// let engine = Engine::builder().workers(1).simulate_gpus(3).virtual_time(true).build()?;
    /// let net = engine.load(g).place_for_throughput().wait()?;
    /// assert_eq!(net.plan().predicted_runs_per_s().map(f64::round), Some(50.0));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn place_for_throughput(mut self) -> Load {
        (self.placing.is_auto, self.placing.is_for_throughput) = (true, true);
        self
    }

    /// Shows [`place_auto`](Self::place_auto) a typical value of an input. Runs may still be given any.
    pub fn example_input(mut self, name: impl AsRef<str>, example: impl Into<Tensor>) -> Load {
        self.placing.examples.insert(name.as_ref().into(), example.into().into());
        self
    }

    /// Starts from measured costs rather than estimates, in placing ops and in ordering them. A profile of another net is
    /// an error.
    pub fn cost_profile(self, profile: CostProfile) -> Load {
        Load { cost_profile: Some(profile), ..self }
    }

    /// Puts the ops with these indexes on `device`, which is how a net that names no hosts is split over them.
    ///
    /// An op that names a host stays there, and one that names a device keeps it, on the host of `device`. Where ranges
    /// overlap the first wins, and all win over the rules in the settings.
    pub fn place_ops(mut self, ops: impl RangeBounds<usize>, device: Device) -> Load {
        let from = match ops.start_bound() {
            Bound::Included(&first) => Some(first),
            Bound::Excluded(before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let to = match ops.end_bound() {
            Bound::Included(&last) => Some(last),
            Bound::Excluded(end) => end.checked_sub(1),
            Bound::Unbounded => Some(usize::MAX),
        };
        if from.is_some() && to.is_some() {
            self.rules.push(PlaceRule { device: device.to_string(), net: None, from, to, name: None, op_type: None });
        }
        self
    }

    /// Puts the whole net on each of these, behind the one [`Net`]. It must write no blob of its workspace.
    ///
    /// Each is a device such as `gpu:0`, `cpu` or `tower/gpu:1`, a host's name, or `gpus` for every GPU of this host. A
    /// device takes the place of any GPU that the net names, and of [`place`](Self::place). Closures stay on this host.
    ///
    /// Each run goes where it should end soonest. If its replica is lost, hangs or is out of memory, it starts again on
    /// another, so an op with side effects may run twice. A [`Session`](crate::Session) stays with one replica of this
    /// host. Loading needs one replica to be up, and [`Net::health`] tells how they are doing.
    ///
    /// ```
    /// use ringmail::{Engine, Graph};
    ///
    /// let relu = Graph::from_bytes(r#"op { type: "Relu" input: "x" output: "y" }"#)?;
    /// let net = Engine::builder().simulate_gpus(2).build()?.load(relu).replicas(["gpus", "cpu"]).wait()?;
    /// assert!(net.replicas().iter().map(|replica| replica.name()).eq(["gpu:0", "gpu:1", "cpu"]));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn replicas(mut self, places: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.replicas.extend(owned(places));
        self
    }

    /// Drops the waits that exist only because a name is reused. More ops can then overlap, at some cost in memory.
    pub fn rename(mut self, is_on: bool) -> Load {
        self.request.rename = is_on;
        self
    }

    /// Whether to fuse ops, pack weights and choose layouts, which may change rounding in sums. It is on by default.
    pub fn rewrites(mut self, are_on: bool) -> Load {
        self.request.skip_rewrites = !are_on;
        self
    }

    /// The narrowest type in which convolutions and products with weights may take their operands. Sums stay in float32.
    ///
    /// On a GPU the default is the type in which the model stores those weights. A CPU computes in float32, unless this asks for
    /// bfloat16 and it has AVX-512 BF16. If that leaves the choice without effect, the [plan's notes](crate::Plan::notes) and a
    /// warning in the log say so.
    /// It has no effect if [`rewrites`](Self::rewrites) are off.
    pub fn precision(mut self, precision: Precision) -> Load {
        self.request.precision = Some(precision);
        self
    }

    /// Has each run and init net copy the state it writes on a GPU or a worker to this host too, so that losing the
    /// device does not lose it.
    pub fn mirror_state(mut self, is_on: bool) -> Load {
        self.request.mirror_state = is_on;
        self
    }

    /// Adds an observer of the net's runs and ops. To keep a hold on it, pass it in an `Arc`.
    pub fn observe(mut self, observer: impl Observer) -> Load {
        self.options.observers.push(Arc::new(observer));
        self
    }

    /// Adds an observer that calls `hook` as each op starts, on the worker or the GPU's actor that starts it. It should be quick.
    pub fn on_op_start(self, hook: impl Fn(&mut OpStart<'_>) + Send + Sync + 'static) -> Load {
        self.observe(OnOpStart(hook))
    }

    /// Loads the net, blocking this thread.
    pub fn wait(self) -> Result<Net> {
        ringmail_actors::block_on(self.load_with_room())
    }

    /// Loading goes into a net's bodies, on whatever stack it is polled from.
    fn load_with_room(self) -> impl Future<Output = Result<Net>> {
        let mut loading = Box::pin(self.load());
        let no_room =
            || Err(Error::new(ErrorKind::OutOfMemory, "there is no memory for the stack that a load needs")).into();
        std::future::poll_fn(move |cx| try_with_room(|| loading.as_mut().poll(cx)).unwrap_or_else(no_room))
    }
}

impl IntoFuture for Load {
    type Output = Result<Net>;
    type IntoFuture = BoxFuture<Net>;

    fn into_future(self) -> BoxFuture<Net> {
        NonBlocking::boxed(self.load_with_room())
    }
}
