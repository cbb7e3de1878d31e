//! From a graph to a net that can run: checking it, running its init nets, and planning it.

use std::collections::HashSet;
use std::sync::Arc;

use ringmail_actors::{Draft, LoadOptions, LoadedNet, Offer, Rule, RunRequest};
use ringmail_cluster::Hosts;
use ringmail_devices::Failure;
use ringmail_graph::infer::Weights;
use ringmail_graph::plan::Port;
use ringmail_graph::{Name, OpKind, Request};

use super::replicas::{self, Site};
use super::{Load, host_rules, placement};
use crate::batch::{Batcher, Layout};
use crate::graph::FirstValue;
use crate::pairing::Pairing;
use crate::{Batching, Engine, Error, ErrorKind, Graph, Net, Plan, Result, Workspace, mix_ups};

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
    // What this load has itself put in the workspace is not there to be kept.
    let replaced = setup.iter().flat_map(|graph| &graph.state).filter(|first| first.rule == Rule::Overwrite);
    let own: HashSet<_> = names_written_by(&setup).chain(replaced.map(|first| &*first.name)).collect();
    state.state.iter_mut().filter(|first| own.contains(&*first.name)).for_each(|first| first.rule = Rule::Overwrite);
    setup.push(state);
    // What the graph itself declares as state lasts, whichever op writes it.
    if !graph.private.is_empty() {
        let declared: HashSet<_> = names_set_by(&setup).collect();
        graph.private.retain(|name| !declared.contains(name.as_str()));
    }
    setup
}

fn names_written_by(setup: &[Graph]) -> impl Iterator<Item = &str> {
    let mut defs: Vec<_> = setup.iter().flat_map(|graph| &graph.net.ops).collect();
    // An `If` need not list what its branches write.
    let all = std::iter::from_fn(move || {
        let def = defs.pop()?;
        if let OpKind::If(branches) = &def.kind {
            defs.extend(branches.iter().flat_map(|branch| &branch.ops));
        }
        Some(def)
    });
    all.flat_map(|def| &def.outputs).map(Name::as_str)
}

fn names_set_by(setup: &[Graph]) -> impl Iterator<Item = Arc<str>> {
    let declared = setup.iter().flat_map(|graph| &graph.state).map(|first| first.name.as_str());
    names_written_by(setup).chain(declared).map(Arc::from)
}

/// With a `site`, the plan is for the replica there.
fn make_plan(
    engine: &Engine,
    mut graph: Graph,
    mut request: Request,
    site: Option<Site>,
) -> Result<ringmail_graph::Plan> {
    site.inspect(|site| site.take(&mut graph, &mut request));
    let Graph { mut net, source, inputs, private, mistake, .. } = graph;
    if let Some(mistake) = mistake {
        return Err(Error::new(ErrorKind::BadNet, mistake));
    }
    let within_limits = engine.0.config().limits.check_net(&net);
    within_limits.map_err(|why| Failure::new(ErrorKind::BadNet, why)).map_err(in_source(source.as_ref()))?;
    private.iter().for_each(|name| _ = request.workspace.remove(name.as_str()));
    net.external_inputs.extend(inputs.iter().map(|input| input.name.clone()));
    request.inputs.extend(inputs.into_iter().map(|input| input.name));
    let plan = ringmail_graph::Plan::new(Arc::new(net), &engine.0.config().registry, &request);
    let checked = plan.and_then(|plan| mix_ups::check_input_names(&plan).map(|()| plan));
    let plan = checked.map_err(in_source(source.as_ref()))?;
    site.map_or(Ok(()), |site| site.check(&plan)).map(|()| plan)
}

impl Load {
    /// Settles what the net's own settings, its sessions, its batching and its cost profile add to the options.
    fn complete_options(&mut self) -> Result<()> {
        self.options.max_parallel_ops = self.options.max_parallel_ops.or(self.graph.net.num_workers);
        self.request.is_batched = self.batching.is_some();
        self.request.varies_in_length = self.batching.as_ref().is_some_and(Batching::has_pads)
            && self.states.is_empty()
            && self.replicas.is_empty();
        self.request.rows = self.batching.as_ref().map(Batching::named_rows).unwrap_or_default();
        self.states.iter().for_each(|state| state.add_to(&mut self.request));
        if let Some(profile) = &self.cost_profile {
            self.options.costs = profile.costs_of(&self.graph.net)?;
        }
        Ok(())
    }

    /// A replica has the whole net, so no rule applies to one.
    fn give_ops_hosts(&mut self) -> Result<()> {
        if !self.replicas.is_empty() {
            return Ok(());
        }
        host_rules::apply_rules(
            &mut self.graph.net,
            self.rules.iter().chain(&Hosts::of(&self.engine.0).settings().place),
        )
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
        let sites = replicas::sites(&self.engine, &self.replicas)?;
        let site = sites.get(replicas::shown(&sites)).copied();
        let named: HashSet<_> =
            self.graph.inputs.iter().map(|input| &input.name).chain(&self.request.inputs).cloned().collect();
        let values = placement::foresee(&self.engine, self.workspace.as_ref(), &setup);
        let weights: Weights = values.iter().collect();
        let request = Request { weights: weights.clone(), ..self.request };
        let plan = make_plan(&self.engine, self.graph, request, site)?;
        let is_guessed =
            |port: &Port| !named.contains(&*port.name) && !plan.program.net.input_types.contains_key(&*port.name);
        // Where weights are missing, they pass for inputs.
        let knows_inputs = plan.inputs.len() == 1 || !plan.inputs.iter().any(is_guessed);
        let mut mixing = None;
        if self.batching.is_some() || (knows_inputs && !plan.inputs.is_empty()) {
            mixing = plan.check_rows_apart(&weights, None).err();
        }
        Ok(Plan::new(Arc::new(plan), &values, mixing.as_ref(), self.batching.is_some()))
    }

    async fn sites(&mut self) -> Result<Vec<Site>> {
        let (engine, names) = (self.engine.clone(), std::mem::take(&mut self.replicas));
        if names.is_empty() {
            return Ok(Vec::new());
        }
        self.engine.0.compute(move || replicas::sites(&engine, &names)).await.map_err(Error::from_failure)?
    }

    pub(super) async fn load(mut self) -> Result<Net> {
        self.engine.0.process().check().map_err(Error::from_failure)?;
        self.give_ops_hosts()?;
        self.complete_options()?;
        let sites = self.sites().await?;
        let (shown, site) = (replicas::shown(&sites), sites.get(replicas::shown(&sites)).copied());
        let Load {
            engine,
            mut graph,
            mut request,
            workspace,
            held_blobs,
            mut options,
            placing,
            batching,
            states,
            page_budget,
            ..
        } = self;
        let is_shared = workspace.is_some();
        let workspace = workspace.unwrap_or_else(|| engine.new_workspace());
        if !engine.0.owns(&workspace.inner) {
            return Err(Error::new(ErrorKind::BadInput, "the workspace belongs to another engine"));
        }
        let mut names: HashSet<_> = workspace.inner.names().into_iter().collect();
        mix_ups::check_not_swapped(&graph, |name| names.contains(name))?;
        let setup = take_setup(&mut graph);
        names.extend(names_set_by(&setup));
        let declared = graph.inputs.clone();
        let named_outputs = request.outputs.clone().unwrap_or_default();
        let layout_of = |plan: &Arc<ringmail_graph::Plan>| {
            let pairing = Pairing::new(plan, &states, &named_outputs, page_budget)?;
            let layout = batching.as_ref().map(|batching| Layout::new(plan, &declared, &pairing.pairs, batching));
            Ok::<_, Error>((layout.transpose().map_err(Error::from_failure)?, pairing))
        };
        if setup.iter().any(|init| !init.net.ops.is_empty()) {
            // A net that is refused must not first have run a long init net.
            let trial = Request { workspace: names, ..request.clone() };
            let (planner, source, graph) = (engine.clone(), graph.source.clone(), graph.clone());
            let plan = engine
                .0
                .compute(move || make_plan(&planner, graph, trial, site))
                .await
                .map_err(Error::from_failure)??;
            if site.is_none() {
                engine.0.check_gpus(&plan.gpus).await.map_err(in_source(source.as_ref()))?;
            }
            layout_of(&Arc::new(plan))?;
        }
        let hidden = graph.inputs.iter().map(|input| &input.name).chain(&request.inputs);
        let half_weights = graph.net.half_weights.clone();
        let offer = Offer {
            held_blobs,
            half_weights,
            hidden: hidden.map(|name| name.as_str().into()).collect(),
            ..Offer::default()
        };
        let draft = set_up_all(&workspace, setup, offer, request.mirror_state).await?;
        // A load that is refused must not have changed a workspace that others have, so it is tried on a copy first.
        let preview =
            if is_shared { workspace.inner.preview(&draft).await.map_err(Error::from_failure)? } else { None };
        let (view, draft) = match preview {
            Some(inner) => (Workspace { inner, engine: engine.clone() }, Some(draft)),
            None => {
                (workspace.inner.adopt(draft).await.map(|()| workspace.clone()).map_err(Error::from_failure)?, None)
            }
        };
        if placing.is_auto {
            request.auto = Some(placing.gather(&engine, Some(&view), &[], &options).await?);
        }
        let (given_costs, source) = (options.costs.clone(), graph.source.clone());
        let mut plans = Vec::new();
        for &site in &sites {
            plans.push((site.device(), plan_for(&view, graph.clone(), request.clone(), Some(site)).await?));
        }
        let plan = match plans.get(shown) {
            Some((_, plan)) => plan.clone(),
            None => plan_for(&view, graph, request, None).await?,
        };
        if let Some(note) = plan.precision_note {
            tracing::warn!("{note}");
        }
        if let Some(overlap) = plan.forecast.as_ref().and_then(|forecast| forecast.overlap) {
            options.max_runs =
                options.max_runs.or(Some(overlap.runs).filter(|_| site.is_none() && !plan.gpus.is_empty()));
        }
        let (layout, pairing) = layout_of(&plan)?;
        let (runtime, own) = (&engine.0, workspace.inner.clone());
        let loaded = match draft.map(|draft| (draft, view.inner)) {
            draft if site.is_some() => LoadedNet::with_replicas(runtime, (plans, shown), own, draft, options).await,
            Some(draft) => LoadedNet::with_draft(runtime, plan, own, draft, options).await,
            None => LoadedNet::new(runtime, plan, own, options).await,
        };
        let loaded = loaded.map_err(in_source(source.as_ref()))?;
        let mut batcher = None;
        if let Some((layout, batching)) = layout.zip(batching.clone()) {
            let (own, net) = (engine.clone(), loaded.clone());
            // It fails only once the engine has shut down, as all of the net's runs then do.
            batcher = engine.0.compute(move || Batcher::new(own, net, layout, &batching)).await.ok();
        }
        Ok(Net::new(loaded, workspace, batcher, pairing, declared, given_costs, sites))
    }
}

async fn plan_for(
    workspace: &Workspace,
    graph: Graph,
    mut request: Request,
    site: Option<Site>,
) -> Result<Arc<ringmail_graph::Plan>> {
    let blobs = workspace.inner.in_place();
    request.workspace = blobs.iter().map(|(name, _)| name.clone()).collect();
    request.weights = blobs.iter().map(|(name, value)| (name, value)).collect();
    drop(blobs);
    let engine = workspace.engine.clone();
    let planned = workspace.engine.0.compute(move || make_plan(&engine, graph, request, site)).await;
    planned.map_err(Error::from_failure)?.map(Arc::new)
}

/// Makes, in a copy of the workspace, what a load's first values and init nets give.
async fn set_up_all(workspace: &Workspace, setup: Vec<Graph>, offer: Offer, mirror_state: bool) -> Result<Draft> {
    let mut draft = workspace.inner.draft(offer);
    let copy = Workspace { inner: draft.workspace.clone(), engine: workspace.engine.clone() };
    let held: HashSet<_> = copy.inner.names().into_iter().collect();
    for setup in setup {
        for FirstValue { name, value, .. } in setup.state.iter().filter(|first| first.rule == Rule::Start) {
            draft.offer.declared.insert(name.as_str().into());
            if let Some(name) = held.get(name.as_str()) {
                draft.offer.unused_defaults.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        set_up(&copy, setup, mirror_state).await?;
    }
    Ok(draft)
}

/// Puts first values in the workspace, or runs an init net over it.
async fn set_up(workspace: &Workspace, mut setup: Graph, mirror_state: bool) -> Result<()> {
    if !setup.state.is_empty() {
        std::mem::take(&mut setup.state)
            .into_iter()
            .fold(workspace.swap(), |swap, FirstValue { name, value, rule }| swap.with(&name, value, rule))
            .await?;
    }
    if !setup.net.ops.is_empty() {
        let source = Some(setup.source.get_or_insert_with(|| "the init net".into()).clone());
        if let Some(input) = setup.inputs.first() {
            return Err(Error::new(
                ErrorKind::BadNet,
                format!("an init net takes no inputs, but `{}` is declared as one", input.name),
            ));
        }
        let request = Request { is_init: true, inputs_are_complete: true, mirror_state, ..Request::default() };
        let options = LoadOptions { max_parallel_ops: setup.net.num_workers, is_init: true, ..LoadOptions::default() };
        let plan = plan_for(workspace, setup, request, None).await?;
        let init = LoadedNet::new(&workspace.engine.0, plan, workspace.inner.clone(), options).await;
        init.map_err(in_source(source.as_ref()))?
            .run(RunRequest::default())
            .await
            .map_err(in_source(source.as_ref()))?;
    }
    Ok(())
}
