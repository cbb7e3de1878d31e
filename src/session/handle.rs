//! The handle of a session.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use ringmail_actors::{Pair, SessionState};
use ringmail_devices::{Shape, TensorInternals};

use crate::batch::cut_out;
use crate::pairing::Current;
use crate::{Error, ErrorKind, Net, Result, Run, Value};

/// One stream of requests, with the state that its runs carry from one to the next. Clones share it.
///
/// Its runs go one at a time, in the order in which they start. Those of different sessions overlap, and share runs if the net has
/// [`batching`](crate::Load::batching). A run that fails, is cancelled, is dropped or misses its deadline leaves the state as
/// it was. From its first successful run until it is reset, a session keeps the weights that it began with.
///
/// Dropping the last clone frees the state, once its runs have ended.
///
/// ```
/// use ringmail::{Engine, Graph, State, Tensor};
///
/// let add = Graph::from_bytes(r#"op { type: "Add" input: ["total", "x"] output: "sum" }"#)?;
/// let total = State::replaced("sum", "total").first(Tensor::scalar(0i64));
/// let net = Engine::builder().build()?.load(add).session_state(total).outputs(["sum"]).wait()?;
///
/// let session = net.session()?;
/// session.run().input("x", Tensor::scalar(2i64)).wait()?;
/// let fork = session.fork();
/// let outputs = session.run().input("x", Tensor::scalar(3i64)).wait()?;
/// assert_eq!(*outputs.tensor("sum")?, Tensor::scalar(5i64));
/// assert_eq!(fork.state("total")?.as_tensor(), Some(&Tensor::scalar(2i64)));
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone)]
pub struct Session {
    pub(super) net: Net,
    current: Arc<Current>,
}

impl Net {
    /// Starts a session, with the first value of each [`State`](crate::State). That copies no tensor.
    ///
    /// It fails only if the net writes its workspace or has ops on other hosts.
    pub fn session(&self) -> Result<Session> {
        match &self.pairing().obstacle {
            Some(why) => Err(Error::new(ErrorKind::BadNet, format!("the net cannot have sessions: {why}"))),
            None => Ok(Session::new(self, self.pairing().first.clone())),
        }
    }

    /// How many bytes of [pages](crate::Load::pages) its sessions have now.
    pub fn page_bytes(&self) -> usize {
        self.pairing().pages.as_ref().map_or(0, |pages| pages.used())
    }

    /// For how many positions its budget of pages has room, in all its sessions together. It is `None` if no state is in pages.
    ///
    /// A session takes [`Session::PAGE_LEN`] of them at a time. It takes that many more during a run, if it must copy a page that it shares.
    pub fn page_capacity(&self) -> Option<usize> {
        self.pairing().page_capacity()
    }
}

impl Session {
    /// The positions in a [page](crate::Load::pages).
    pub const PAGE_LEN: usize = ringmail_devices::PAGE_LEN;

    fn new(net: &Net, state: SessionState) -> Session {
        let current = Current::new(ringmail_actors::Session::new(net.pairing().pairs.clone(), state));
        Session { net: net.clone(), current: Arc::new(current) }
    }

    pub(super) fn snapshot(&self) -> SessionState {
        self.current.get().state()
    }

    /// Has runs that start from now on begin with `state`.
    pub(super) fn start_from(&self, state: SessionState) {
        self.current.set(ringmail_actors::Session::new(self.net.pairing().pairs.clone(), state));
    }

    /// Begins a run. Give it the inputs that are not state, then `.await` it or `.wait()`.
    pub fn run(&self) -> Run<'_> {
        self.net.run_of(&self.current)
    }

    /// The net that it runs.
    pub fn net(&self) -> &Net {
        &self.net
    }

    /// The blobs that each run must be given.
    pub fn input_names(&self) -> impl Iterator<Item = &str> {
        self.net.input_names().enumerate().filter(|(input, _)| !self.net.pairing().is_state(*input)).map(|it| it.1)
    }

    /// The blobs that each run returns.
    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.net.pairing().output_names.iter().map(|name| &**name)
    }

    /// How many successful runs have made its state.
    pub fn steps(&self) -> u64 {
        self.snapshot().steps
    }

    /// Whether it keeps weights that a swap has replaced since its first successful run.
    pub fn has_old_weights(&self) -> bool {
        self.snapshot().binding.is_some_and(|own| !self.net.loaded().is_current(&own))
    }

    /// How long its appended state is, along the axis on which that grows. It is the least if they differ, and 0 if there is none.
    pub fn length(&self) -> usize {
        let state = self.snapshot();
        let length = |(pair, value): (&Pair, &Value)| Some(value.as_tensor()?.shape()[pair.grows_along?]);
        self.net.pairing().pairs.iter().zip(&*state.values).filter_map(length).min().unwrap_or(0)
    }

    /// What the next run would get as the input `name`. If that is on a GPU, this blocks while it is copied to the host.
    pub fn state(&self, name: &str) -> Result<Value> {
        let value = self.snapshot().values[self.net.pairing().find(name)?].clone();
        let Some(tensor) = value.as_tensor() else { return Ok(value) };
        self.check_process()?;
        tensor.read_once().map(Value::from).map_err(Error::from_failure)
    }

    /// A forked child must not touch a GPU.
    fn check_process(&self) -> Result<()> {
        self.net.workspace().engine.0.process().check().map_err(Error::from_failure)
    }

    /// Goes back to the first values, and lets the next run take the workspace's current weights.
    ///
    /// Runs that have already started go on with the old state, which is freed when they end.
    pub fn reset(&self) {
        self.start_from(self.net.pairing().first.clone());
    }

    /// Another session with the same weights, and the state that the latest successful run has left. That copies no tensor.
    pub fn fork(&self) -> Session {
        Session::new(&self.net, self.snapshot())
    }

    /// As [`fork`](Self::fork), with another value for the state that is the input `name`.
    pub fn fork_with(&self, name: &str, value: impl Any + Send + Sync) -> Result<Session> {
        let (position, value, mut state) = (self.net.pairing().find(name)?, Value::new(value), self.snapshot());
        Arc::make_mut(&mut state.values)[position] =
            self.net.pairing().pairs[position].keep(&value).map_err(Error::from_failure)?;
        Ok(Session::new(&self.net, state))
    }

    /// As [`fork`](Self::fork), with only the first `length` positions of the state that is appended to.
    ///
    /// [Pages](crate::Load::pages) are shared. Otherwise it blocks while the positions are copied. Other state is kept as it is.
    pub fn fork_at(&self, length: usize) -> Result<Session> {
        self.check_process()?;
        let cut = |(pair, value): (&Pair, &Value)| {
            let Some((axis, tensor)) = pair.grows_along.zip(value.as_tensor()) else { return Ok(value.clone()) };
            let mut shape = Shape::from(tensor.shape());
            match std::mem::replace(&mut shape[axis], length) {
                own if own < length => {
                    let message =
                        format!("cannot fork at {length}, as the state `{}` has a length of {own}", pair.name);
                    Err(Error::new(ErrorKind::BadInput, message))
                }
                _ => {
                    let part = cut_out(tensor, &Shape::from_elem(0, shape.len()), &shape);
                    part.and_then(|part| pair.keep(&part.into())).map_err(Error::from_failure)
                }
            }
        };
        let state = self.snapshot();
        let values = self.net.pairing().pairs.iter().zip(&*state.values).map(cut).collect::<Result<_>>()?;
        Ok(Session::new(&self.net, SessionState { values, ..state }))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("net", &self.net).field("steps", &self.steps()).finish_non_exhaustive()
    }
}
