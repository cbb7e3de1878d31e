//! From a graph to a net that can run.

use std::collections::HashSet;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use ringmail_actors::remote::PlaceRule;
use ringmail_actors::{LoadOptions, LoadedNet, OnOpStart, RunRequest};
use ringmail_devices::Failure;
use ringmail_graph::{Name, OpKind, Request};

use crate::batch::Batcher;
use crate::placement::Placing;
use crate::{
    Batching, BoxFuture, CostProfile, Device, Engine, Error, ErrorKind, Graph, Net, NetType, Observer, OpStart, Plan,
    Result, Tensor, Workspace, host_rules, mix_ups,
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
    options: LoadOptions,
    placing: Placing,
    cost_profile: Option<CostProfile>,
    batching: Option<Batching>,
    rules: Vec<PlaceRule>,
    replicas: Vec<String>,
}

fn owned(names: impl IntoIterator<Item = impl AsRef<str>>) -> impl Iterator<Item = String> {
    names.into_iter().map(|name| name.as_ref().into())
}

fn in_source(source: Option<&String>) -> impl Fn(Failure) -> Error {
    move |failure| Error::from_failure(source.into_iter().fold(failure, Failure::within))
}

/// The init nets and first values of a graph, in the order they apply.
fn take_setup(graph: &mut Graph) -> Vec<Graph> {
    let mut setup = Vec::new();
    for mut init in std::mem::take(&mut graph.inits) {
        setup.extend(take_setup(&mut init));
        setup.push(init);
    }
    let mut state = Graph::new();
    state.state = std::mem::take(&mut graph.state);
    setup.push(state);
    setup
}

fn names_set_by(setup: &[Graph]) -> impl Iterator<Item = Arc<str>> {
    let mut defs: Vec<_> = setup.iter().flat_map(|graph| &graph.net.ops).collect();
    // An `If` need not list what its branches write.
    let all = std::iter::from_fn(move || {
        let def = defs.pop()?;
        if let OpKind::If(branches) = &def.kind {
            defs.extend(branches.iter().flat_map(|branch| &branch.ops));
        }
        Some(def)
    });
    let written = all.flat_map(|def| &def.outputs).map(Name::as_str);
    written.chain(setup.iter().flat_map(|graph| &graph.state).map(|(name, _)| name.as_str())).map(Arc::from)
}

fn make_plan(engine: &Engine, graph: Graph, mut request: Request) -> Result<ringmail_graph::Plan> {
    let Graph { mut net, source, inputs, mistake, .. } = graph;
    if let Some(mistake) = mistake {
        return Err(Error::new(ErrorKind::BadNet, mistake));
    }
    let within_limits = engine.0.config().limits.check_net(&net);
    within_limits.map_err(|why| Failure::new(ErrorKind::BadNet, why)).map_err(in_source(source.as_ref()))?;
    net.external_inputs.extend(inputs.iter().cloned());
    request.inputs.extend(inputs);
    ringmail_graph::Plan::new(Arc::new(net), &engine.0.config().registry, &request).map_err(in_source(source.as_ref()))
}

impl Load {
    pub(crate) fn new(engine: Engine, graph: Graph) -> Load {
        Load {
            engine,
            graph,
            request: Request::default(),
            workspace: None,
            options: LoadOptions::default(),
            placing: Placing::default(),
            cost_profile: None,
            batching: None,
            rules: Vec::new(),
            replicas: Vec::new(),
        }
    }

    /// Runs this net once first. All that it writes goes into the workspace.
    pub fn init(self, init: Graph) -> Load {
        Load { graph: self.graph.with_init(init), ..self }
    }

    /// Uses a shared workspace instead of a new one.
    pub fn workspace(self, workspace: &Workspace) -> Load {
        Load { workspace: Some(workspace.clone()), ..self }
    }

    /// Names all the blobs that each run is given, apart from those declared with [`Graph::input`].
    ///
    /// They hide workspace blobs, such as the placeholder that a Caffe2 init net leaves for the image. Without this
    /// call, the inputs are the blobs that the net reads and the workspace lacks.
    pub fn inputs(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.request.inputs.extend(owned(names));
        self.request.inputs_are_complete = true;
        self
    }

    /// Names the blobs that runs return, each at its last version, in place of the graph's outputs.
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

    /// Caps how many of this net's runs are in flight, within the engine's own limit.
    pub fn max_runs(mut self, count: usize) -> Load {
        self.options.max_runs = Some(count);
        self
    }

    /// Gathers runs that come close together into one.
    pub fn batching(self, batching: Batching) -> Load {
        Load { batching: Some(batching), ..self }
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
    /// [`cost_profile`](Self::cost_profile). The [`Plan`] explains the choice.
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
        self.placing.is_auto = true;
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

    /// Settles what the net's own settings and its cost profile add to the options.
    fn complete_options(&mut self) -> Result<()> {
        self.options.max_parallel_ops = self.options.max_parallel_ops.or(self.graph.net.num_workers);
        if let Some(profile) = &self.cost_profile {
            self.options.costs = profile.costs_of(&self.graph.net)?;
        }
        Ok(())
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

    /// Puts the whole net on each of these hosts, apart from its closures. The net must write no state.
    ///
    /// Each run goes to the host with the fewest in flight, and starts again on another if its host is lost. Loading
    /// needs one of them to be up.
    pub fn replicas(mut self, hosts: impl IntoIterator<Item = impl AsRef<str>>) -> Load {
        self.replicas.extend(owned(hosts));
        self
    }

    fn give_ops_hosts(&mut self) -> Result<()> {
        self.options.replicas = host_rules::put_on_replicas(&mut self.graph.net, &self.replicas)?;
        host_rules::apply_rules(&mut self.graph.net, self.rules.iter().chain(&self.engine.0.config().cluster.place))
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
        ringmail_actors::block_on(self.load())
    }

    /// Only plans the net. That runs nothing, and needs neither weights nor the net's devices.
    pub fn plan(mut self) -> Result<Plan> {
        self.give_ops_hosts()?;
        self.request.for_show = true;
        self.request.workspace.extend(self.workspace.iter().flat_map(|workspace| workspace.inner.names()));
        self.complete_options()?;
        mix_ups::check_not_swapped(&self.graph, |name| self.request.workspace.contains(name))?;
        let setup = take_setup(&mut self.graph);
        self.request.workspace.extend(names_set_by(&setup));
        if self.placing.is_auto {
            let gathered = self.placing.gather(&self.engine, self.workspace.as_ref(), &setup, &self.options);
            self.request.auto = Some(ringmail_actors::block_on(gathered)?);
        }
        Ok(Plan(Arc::new(make_plan(&self.engine, self.graph, self.request)?)))
    }

    async fn load(mut self) -> Result<Net> {
        self.give_ops_hosts()?;
        self.complete_options()?;
        let Load { engine, mut graph, mut request, workspace, options, placing, batching, .. } = self;
        let workspace = workspace.unwrap_or_else(|| engine.new_workspace());
        if !workspace.inner.belongs_to(&engine.0) {
            return Err(Error::new(ErrorKind::BadInput, "the workspace belongs to another engine"));
        }
        let mut names: HashSet<_> = workspace.inner.names().into_iter().collect();
        mix_ups::check_not_swapped(&graph, |name| names.contains(name))?;
        let (setup, is_in_use) = (take_setup(&mut graph), !names.is_empty());
        names.extend(names_set_by(&setup));
        mix_ups::check_input_names(&graph.net, &request, |name| names.contains(name))?;
        let has_init_net = setup.iter().any(|init| !init.net.ops.is_empty());
        if has_init_net || (is_in_use && names_set_by(&setup).next().is_some()) {
            // A net that is refused must not first have run a long init net, or replaced the weights of others.
            let trial = Request { workspace: names, ..request.clone() };
            let (planner, source, graph) = (engine.clone(), graph.source.clone(), graph.clone());
            let plan =
                engine.0.compute(move || make_plan(&planner, graph, trial)).await.map_err(Error::from_failure)??;
            engine.0.check_gpus(&plan.gpus).await.map_err(in_source(source.as_ref()))?;
        }
        for setup in setup {
            set_up(&workspace, setup, request.mirror_state).await?;
        }
        if placing.is_auto {
            request.auto = Some(placing.gather(&engine, Some(&workspace), &[], &options).await?);
        }
        let given_costs = options.costs.clone();
        let loaded = load_into(&workspace, graph, request, options).await?;
        let batcher = batching.map(|batching| Batcher::new(engine, loaded.clone(), &batching)).transpose();
        Ok(Net::new(loaded, workspace, batcher.map_err(Error::from_failure)?, given_costs))
    }
}

async fn load_into(
    workspace: &Workspace,
    graph: Graph,
    mut request: Request,
    options: LoadOptions,
) -> Result<Arc<LoadedNet>> {
    request.workspace = workspace.inner.names().into_iter().collect();
    let (engine, source) = (workspace.engine.clone(), graph.source.clone());
    let runtime = &workspace.engine.0;
    let plan = runtime.compute(move || make_plan(&engine, graph, request)).await.map_err(Error::from_failure)??;
    LoadedNet::new(runtime, plan, workspace.inner.clone(), options).await.map_err(in_source(source.as_ref()))
}

/// Puts first values in the workspace, or runs an init net over it.
async fn set_up(workspace: &Workspace, mut setup: Graph, mirror_state: bool) -> Result<()> {
    if !setup.state.is_empty() {
        std::mem::take(&mut setup.state)
            .into_iter()
            .fold(workspace.swap(), |swap, (name, value)| swap.set(name, value))
            .await?;
    }
    if !setup.net.ops.is_empty() {
        let source = Some(setup.source.get_or_insert_with(|| "the init net".into()).clone());
        if let Some(input) = setup.inputs.first() {
            return Err(Error::new(
                ErrorKind::BadNet,
                format!("an init net takes no inputs, but `{input}` is declared as one"),
            ));
        }
        let request = Request { is_init: true, inputs_are_complete: true, mirror_state, ..Request::default() };
        let options = LoadOptions { max_parallel_ops: setup.net.num_workers, is_init: true, ..LoadOptions::default() };
        let init = load_into(workspace, setup, request, options).await?;
        init.run(RunRequest::default()).await.map_err(in_source(source.as_ref()))?;
    }
    Ok(())
}

impl IntoFuture for Load {
    type Output = Result<Net>;
    type IntoFuture = BoxFuture<Net>;

    fn into_future(self) -> BoxFuture<Net> {
        Box::pin(self.load())
    }
}
