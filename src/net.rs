//! A loaded net, and one run of it.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringmail_actors::{LoadedNet, NonBlocking, OpCost, RunRequest, SessionRequest};
use ringmail_devices::{Failure, ValueInternals};

use crate::batch::Batcher;
use crate::graph::Declared;
use crate::input_rule::InputRule;
use crate::load::Site;
use crate::pairing::{Current, Pairing};
use crate::{
    BoxFuture, CancelToken, CostProfile, Error, ErrorKind, Outputs, Plan, Priority, Result, Stats, Value, Workspace,
    nearest_hint,
};

struct Inner {
    loaded: Arc<LoadedNet>,
    batcher: Option<Arc<Batcher>>,
    pairing: Pairing,
    workspace: Workspace,
    /// The position of each input, or `None` for one that is accepted but not used.
    inputs: HashMap<Arc<str>, Option<usize>>,
    /// What the net declares of each input, by position.
    input_rules: Vec<InputRule>,
    output_names: Arc<[Arc<str>]>,
    /// From the cost profile that it was loaded with.
    given_costs: Vec<OpCost>,
    /// Where its replicas are.
    sites: Vec<Site>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.workspace.engine.0.process().is_parent() {
            std::mem::forget(self.loaded.clone());
        }
    }
}

/// A net that is ready to run. Clones share it, and runs from any thread or task overlap on one copy of the weights.
///
/// Dropping the last clone unloads it, and frees its memory once its runs have drained.
///
/// ```
/// use ringmail::{Engine, Graph};
///
/// let mut g = Graph::new();
/// let n = g.input::<u64>("n");
/// g.map("square", n, |n| n * n);
/// let net = Engine::builder().build()?.load(g).wait()?;
///
/// let shared = net.clone();
/// let outputs = std::thread::spawn(move || shared.run().input("n", 3u64).wait()).join().unwrap()?;
/// assert_eq!(*outputs.get::<u64>("square")?, 9);
/// assert_eq!(net.stats().succeeded(), 1);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone)]
pub struct Net(Arc<Inner>);

impl Net {
    pub(crate) fn new(
        loaded: Arc<LoadedNet>,
        workspace: Workspace,
        batcher: Option<Arc<Batcher>>,
        pairing: Pairing,
        declared: Vec<Declared>,
        given_costs: Vec<OpCost>,
        sites: Vec<Site>,
    ) -> Net {
        let plan = loaded.plan();
        let unused = plan.unused_inputs.iter().map(|name| (name.clone(), None));
        let inputs = unused
            .chain(plan.inputs.iter().enumerate().map(|(position, port)| (port.name.clone(), Some(position))))
            .collect();
        let output_names = plan.outputs.iter().map(|port| port.name.clone()).collect();
        let mut declared: HashMap<_, _> = declared.into_iter().map(|input| (input.name.clone(), input)).collect();
        let rule_of = |name: &str| InputRule::new(name, declared.remove(name), &plan.program.net);
        let input_rules = plan.inputs.iter().map(|port| &*port.name).map(rule_of).collect();
        Net(Arc::new(Inner {
            loaded,
            batcher,
            pairing,
            workspace,
            inputs,
            input_rules,
            output_names,
            given_costs,
            sites,
        }))
    }

    /// Begins a run. Give it its inputs, then `.await` it or `.wait()`.
    #[inline]
    pub fn run(&self) -> Run<'_> {
        let inputs = vec![Value::UNSET; self.0.loaded.first_plan().inputs.len()];
        let request = RunRequest { inputs, priority: ringmail_actors::inherited_priority(), ..RunRequest::default() };
        Run { net: self, session: None, request, mistake: None }
    }

    pub(crate) fn run_of<'a>(&'a self, session: &'a Arc<Current>) -> Run<'a> {
        Run { session: Some(session), ..self.run() }
    }

    pub(crate) fn pairing(&self) -> &Pairing {
        &self.0.pairing
    }

    pub(crate) fn sites(&self) -> &[Site] {
        &self.0.sites
    }

    pub(crate) fn loaded(&self) -> &LoadedNet {
        &self.0.loaded
    }

    /// The blobs that each run takes. It may leave out those that are optional or have an initializer.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.0.loaded.first_plan().inputs.iter().map(|port| &*port.name)
    }

    /// The blobs that each run returns.
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.0.output_names.iter().map(|name| &**name)
    }

    /// The net's weights and state.
    pub fn workspace(&self) -> &Workspace {
        &self.0.workspace
    }

    /// How the net's runs have ended so far, and how long they took. With batching, each request counts as a run.
    pub fn stats(&self) -> Stats {
        self.0.loaded.stats()
    }

    /// What the ops have taken in recent runs, added to any profile that the net was loaded with.
    ///
    /// Ops on a real GPU are timed only in runs that are traced, and ops on other hosts are not timed.
    pub fn cost_profile(&self) -> CostProfile {
        let costs = self.0.given_costs.iter().copied().chain(self.0.loaded.costs());
        CostProfile::new(&self.0.loaded.plan().program.net, costs)
    }

    /// How the net runs. Of [replicas](crate::Load::replicas) it shows one: the first GPU of this host, if there is any.
    pub fn plan(&self) -> Plan {
        let batcher = self.0.batcher.as_ref();
        let workspace = self.0.workspace.inner.in_place().into_iter().collect();
        Plan::new(self.0.loaded.plan(), &workspace, batcher.and_then(|batcher| batcher.mixing()), batcher.is_some())
    }

    async fn execute(&self, request: Result<RunRequest>, session: Option<&Current>) -> Result<Outputs> {
        let mut request = request?;
        let claim = session.map(|session| {
            let (step, claim) = session.get().step();
            request.session = Some(Box::new(SessionRequest { step: Some(step), ..Default::default() }));
            claim
        });
        let engine = &self.0.workspace.engine.0;
        // An op that blocked on a batch might hold the worker that the batch needs.
        let is_op_blocked = || engine.holds_worker() || (request.caller_blocks && engine.is_in_op());
        let values = match self.0.batcher.as_ref().filter(|_| claim.is_none() || !self.0.pairing.runs_singly) {
            Some(batcher) if !batcher.is_hopeless() && !is_op_blocked() => Box::pin(batcher.run(request)).await,
            _ => self.0.loaded.run(request).await,
        };
        let Some(claim) = claim else { return self.outputs(values) };
        claim.seen();
        Ok(self.0.pairing.outputs(values.map_err(Error::from_failure)?))
    }

    #[inline]
    fn outputs(&self, values: Result<Vec<Value>, Failure>) -> Result<Outputs> {
        Ok(Outputs::new(self.0.output_names.clone(), values.map_err(Error::from_failure)?))
    }

    pub(crate) fn most_batched_rows(&self) -> usize {
        self.0.batcher.as_ref().map_or(1, |batcher| batcher.max_rows())
    }

    /// The inputs that a run cannot leave out.
    pub(crate) fn needed_inputs(&self) -> impl Iterator<Item = &str> {
        self.input_names().zip(&self.0.input_rules).filter(|(_, rule)| rule.is_needed()).map(|(name, _)| name)
    }

    pub(crate) fn check_input_name(&self, name: &str) -> Result<()> {
        if self.0.inputs.contains_key(name) { Ok(()) } else { Err(self.unknown_input(name)) }
    }

    /// What a run takes for an input that it was not given.
    #[cold]
    fn default_input(&self, position: usize) -> Result<Value> {
        let (name, rule) = (&self.0.loaded.first_plan().inputs[position].name, &self.0.input_rules[position]);
        let missing = || "is missing: give it to the run or, if it is a weight, load an init net".to_string();
        let default = rule.default(name, &self.0.workspace).ok_or_else(missing);
        let admitted = default.and_then(|mut value| rule.admit(&mut value).map(|()| value));
        admitted.map_err(|why| Error::new(ErrorKind::BadInput, format!("the input `{name}` {why}")))
    }

    fn unknown_input(&self, name: &str) -> Error {
        let message = match self.0.workspace.inner.names().iter().any(|known| **known == *name) {
            true => {
                format!("`{name}` is a workspace blob, not an input; to give it to each run, name it in `Load::inputs`")
            }
            false => format!("the net has no input `{name}`{}", nearest_hint(name, self.input_names())),
        };
        Error::new(ErrorKind::BadInput, message)
    }
}

impl fmt::Debug for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: Vec<_> = self.input_names().collect();
        f.debug_struct("Net").field("inputs", &inputs).field("outputs", &self.0.output_names).finish_non_exhaustive()
    }
}

/// One run of a [`Net`] or of a [`Session`](crate::Session), not yet started. `.await` it or [`wait`](Self::wait) to get its [`Outputs`].
///
/// A run either succeeds and publishes all the state it wrote, or fails with one error and publishes none.
///
/// The future is `Send + 'static`, and starts the run when it is first polled. Dropping it cancels the run: no further
/// op starts, and the run's memory is freed once those under way have ended.
///
/// ```
/// use ringmail::{CancelToken, Engine, ErrorKind, Graph};
/// use std::time::Duration;
///
/// let slow = Graph::from_bytes(r#"op { type: "Sleep" arg { name: "ms" i: 3500000 } }"#)?;
/// let net = Engine::builder().build()?.load(slow).wait()?;
/// let late = net.run().deadline(Duration::from_millis(1)).wait();
/// assert_eq!(late.unwrap_err().kind(), ErrorKind::Deadline);
///
/// let token = CancelToken::new();
/// token.cancel();
/// assert_eq!(net.run().cancel_with(&token).wait().unwrap_err().kind(), ErrorKind::Cancelled);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[must_use = "nothing runs until this is awaited or waited for"]
pub struct Run<'a> {
    net: &'a Net,
    session: Option<&'a Arc<Current>>,
    request: RunRequest,
    mistake: Option<Error>,
}

impl Run<'_> {
    /// Gives an input: a [`Tensor`](crate::Tensor), a [`Value`] or any other Rust value. It is moved, not copied.
    /// If a name is given twice, the later value counts.
    pub fn input(mut self, name: &str, value: impl Any + Send + Sync) -> Self {
        match self.net.0.inputs.get(name) {
            Some(Some(position)) if self.is_state(*position) => {
                let message = format!("`{name}` is the session's state; `Session::fork_with` gives it another value");
                self.mistake.get_or_insert(Error::new(ErrorKind::BadInput, message));
            }
            Some(Some(position)) => {
                self.request.inputs[*position] = Value::new(value);
                if let Err(why) = self.net.0.input_rules[*position].admit(&mut self.request.inputs[*position]) {
                    self.mistake.get_or_insert(Error::new(ErrorKind::BadInput, format!("the input `{name}` {why}")));
                }
            }
            Some(None) => {}
            None => self.mistake = self.mistake.or_else(|| Some(self.net.unknown_input(name))),
        }
        self
    }

    #[inline]
    fn is_state(&self, input: usize) -> bool {
        self.session.is_some() && self.net.0.pairing.is_state(input)
    }

    /// Fails the run if it has not ended this long after it is started, time spent queueing included.
    pub fn deadline(mut self, limit: Duration) -> Self {
        self.request.limits.deadline = Some(limit);
        self
    }

    /// Fails the run when `token` is cancelled.
    pub fn cancel_with(mut self, token: &CancelToken) -> Self {
        self.request.limits.cancel = Some(token.clone());
        self
    }

    /// Sets the run's place in the queue. Runs that write one workspace, or are of one session, keep their order all the same.
    ///
    /// A run that an op starts has the priority of the op's own run, unless it is given one.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.request.priority = priority;
        self
    }

    /// Fails the run as overloaded if it cannot be admitted at once.
    pub fn no_wait(mut self) -> Self {
        self.request.no_wait = true;
        self
    }

    /// Calls `callback` on a CPU worker as soon as the blob `name` is on the host. The run may still fail afterwards.
    ///
    /// The blob must be among the net's [`early_outputs`](crate::Load::early_outputs).
    pub fn on_ready(mut self, name: &str, callback: impl FnOnce(&Value) + Send + 'static) -> Self {
        let early = &self.net.0.loaded.first_plan().early_outputs;
        self.request.callbacks.resize_with(early.len(), || None);
        if let Some(position) = early.iter().position(|known| **known == *name) {
            let earlier = self.request.callbacks[position].take();
            self.request.callbacks[position] = Some(Box::new(|value| {
                earlier.into_iter().for_each(|earlier| earlier(value));
                callback(value);
            }));
        } else {
            let message = format!("`{name}` cannot have a callback unless it is named in `Load::early_outputs`");
            self.mistake.get_or_insert(Error::new(ErrorKind::BadInput, message));
        }
        self
    }

    /// Runs the net, blocking this thread.
    ///
    /// If the run is on the CPU alone, writes no state and has no deadline or token, this thread takes a worker's place and
    /// runs ops itself, which saves waking one.
    pub fn wait(mut self) -> Result<Outputs> {
        self.request.caller_blocks = true;
        let (net, session) = (self.net, self.session.map(|session| &**session));
        match net.0.batcher.is_some() || session.is_some() {
            true => ringmail_actors::block_on(Box::pin(net.execute(self.into_request(), session))),
            false => net.outputs(net.0.loaded.run_blocking(self.into_request()?)),
        }
    }

    #[inline(always)]
    fn into_request(mut self) -> Result<RunRequest> {
        if let Some(mistake) = self.mistake {
            return Err(mistake);
        }
        for input in 0..self.request.inputs.len() {
            if !self.request.inputs[input].is_set() && !self.is_state(input) {
                self.request.inputs[input] = self.net.default_input(input)?;
            }
        }
        Ok(self.request)
    }
}

impl IntoFuture for Run<'_> {
    type Output = Result<Outputs>;
    type IntoFuture = BoxFuture<Outputs>;

    fn into_future(mut self) -> BoxFuture<Outputs> {
        // An op may hand the future to another task, and wait for that.
        self.request.parent = self.net.0.workspace.engine.0.parent_of_future();
        let (net, session, request) = (self.net.clone(), self.session.cloned(), self.into_request());
        NonBlocking::boxed(async move { net.execute(request, session.as_deref()).await })
    }
}
