//! The state of one stream of requests, which each of its runs takes from the last.
//!
//! The state is ordinary inputs and outputs of the net. A run reads immutable values, and only its success replaces them.

use std::sync::Arc;

use parking_lot::Mutex;
use ringmail_devices::{ErrorKind, Failure, PageBudget, TensorErrorInternals, Value};
use ringmail_graph::TensorType;

use super::binding::Binding;
use crate::admission::semaphore::Semaphore;

/// An output that a session's next run gets as an input.
pub struct Pair {
    /// The input's name.
    pub name: Arc<str>,
    /// The input's position in the plan.
    pub input: usize,
    /// The output's.
    pub output: usize,
    /// What the net declares of the input. The plan relies on it.
    pub declared: Option<TensorType>,
    /// Whether only the first run sets it.
    pub is_set_once: bool,
    /// The axis along which runs append to it, if they do.
    pub grows_along: Option<usize>,
    /// The budget of its pages, if it is kept in any on the host.
    pub pages: Option<Arc<PageBudget>>,
    /// The same on a GPU, where it is the runs that put it in pages.
    pub gpu_pages: Option<Arc<PageBudget>>,
}

/// What a session holds between two runs.
#[derive(Clone)]
pub struct SessionState {
    /// The value of each pair.
    pub values: Arc<[Value]>,
    /// The weights that made them, once a run has succeeded.
    pub binding: Option<Arc<Binding>>,
    /// How many runs have succeeded.
    pub steps: u64,
}

struct Ledger {
    state: SessionState,
    issued: u64,
    /// The step that last took its turn, until its caller has had the answer or has gone.
    latest: Option<u64>,
    /// The state before that step, once it has succeeded.
    before: Option<SessionState>,
}

/// A session's state, and the line in which its runs wait.
pub struct Session {
    pairs: Arc<[Pair]>,
    line: Arc<Semaphore>,
    /// It holds users' values, which must be dropped outside the lock.
    ledger: Mutex<Ledger>,
}

/// One run of a session.
#[derive(Clone)]
pub struct Step {
    session: Arc<Session>,
    number: u64,
}

/// The caller's hold on a step. Dropping it before the answer is [`seen`](Self::seen) takes the step back, unless a later one
/// has had its turn.
pub struct Claim {
    step: Step,
    is_seen: bool,
}

impl Pair {
    /// Whether it belongs in pages, on any device.
    pub fn is_paged(&self) -> bool {
        self.pages.is_some() || self.gpu_pages.is_some()
    }

    /// The budget that those of these pairs share which are in pages on a GPU.
    pub fn gpu_pages(pairs: &[Pair]) -> Option<Arc<PageBudget>> {
        pairs.iter().find_map(|pair| pair.gpu_pages.clone())
    }

    /// Checks a value, and gives it as a session keeps it. That copies one which belongs in pages and is not in them.
    pub fn keep(&self, value: &Value) -> Result<Value, Failure> {
        self.check(value)?;
        let paged = self.pages.as_ref().zip(value.as_tensor()).map_or(Ok(None), |(pages, tensor)| pages.store(tensor));
        let paged = paged.map_err(|error| {
            Failure::new(error.kind_or(ErrorKind::BadInput), format!("cannot keep the state `{}`: {error}", self.name))
        })?;
        Ok(paged.map_or_else(|| value.clone(), Value::from))
    }

    /// Refuses a value that the net cannot take as this input.
    fn check(&self, value: &Value) -> Result<(), Failure> {
        let mut checked = self.declared.as_ref().map_or(Ok(()), |declared| declared.check(value));
        if let Some(axis) = self.grows_along.filter(|&axis| value.as_tensor().is_none_or(|it| it.shape().len() <= axis))
        {
            checked = checked.and(Err(format!("is {value:?}, expected a tensor that can grow along axis {axis}")));
        }
        checked.map_err(|why| Failure::new(ErrorKind::BadInput, format!("the state `{}` {why}", self.name)))
    }
}

impl Session {
    /// `state` has a checked value for each pair.
    pub fn new(pairs: Arc<[Pair]>, state: SessionState) -> Arc<Session> {
        let ledger = Mutex::new(Ledger { state, issued: 0, latest: None, before: None });
        Arc::new(Session { pairs, line: Semaphore::new(1), ledger })
    }

    /// What its latest successful run has left.
    pub fn state(&self) -> SessionState {
        self.ledger.lock().state.clone()
    }

    /// Numbers a run. It gets its place in the line as it starts.
    pub fn step(self: Arc<Self>) -> (Step, Claim) {
        let mut ledger = self.ledger.lock();
        ledger.issued += 1;
        let number = ledger.issued;
        drop(ledger);
        let step = Step { session: self, number };
        (step.clone(), Claim { step, is_seen: false })
    }
}

impl Step {
    /// No other session has it while this one lasts.
    pub fn session_id(&self) -> usize {
        Arc::as_ptr(&self.session).addr()
    }

    pub(crate) fn gpu_pages(&self) -> Option<Arc<PageBudget>> {
        Pair::gpu_pages(&self.session.pairs)
    }

    /// Its one permit is the turn to run.
    pub(crate) fn line(&self) -> &Arc<Semaphore> {
        &self.session.line
    }

    /// Puts the state among the inputs of a run whose turn it is.
    pub(crate) fn begin(&self, inputs: &mut [Value]) -> SessionState {
        let mut ledger = self.session.ledger.lock();
        ledger.latest = Some(self.number);
        let (state, _final_now) = (ledger.state.clone(), ledger.before.take());
        drop(ledger);
        self.session.pairs.iter().zip(&*state.values).for_each(|(pair, value)| inputs[pair.input] = value.clone());
        state
    }

    /// Takes the next state from the outputs of a run that began with `old`.
    pub(crate) fn commit(&self, old: &SessionState, outputs: &[Value]) -> Result<(), Failure> {
        let next = |(pair, kept): (&Pair, &Value)| {
            let value = if pair.is_set_once && old.steps > 0 { kept } else { &outputs[pair.output] };
            pair.keep(value).map_err(|failure| failure.within("after the run"))
        };
        let values = self.session.pairs.iter().zip(&*old.values).map(next).collect::<Result<_, _>>()?;
        let state = SessionState { values, binding: old.binding.clone(), steps: old.steps.saturating_add(1) };
        let mut ledger = self.session.ledger.lock();
        if ledger.latest == Some(self.number) {
            ledger.before = Some(std::mem::replace(&mut ledger.state, state));
        }
        Ok(())
    }
}

impl Claim {
    /// The caller has its answer, so the step stands.
    pub fn seen(mut self) {
        self.is_seen = true;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut ledger = self.step.session.ledger.lock();
        if ledger.latest.take_if(|latest| *latest == self.step.number).is_some() {
            let mut unwanted = ledger.before.take();
            if let Some(before) = unwanted.as_mut().filter(|_| !self.is_seen) {
                std::mem::swap(&mut ledger.state, before);
            }
            drop(ledger);
        }
    }
}
