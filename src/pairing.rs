//! How the user pairs outputs with inputs, and what a plan makes of that.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;
use ringmail_actors::{Pair, Session, SessionState};
use ringmail_devices::{PAGE_LEN, PageBudget};
use ringmail_graph::infer::Appended;
use ringmail_graph::{Plan, Request, TensorType};

use crate::batch::position;
use crate::{DType, Dimension, Error, ErrorKind, Outputs, Result, Tensor, Value, nearest_hint};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Update {
    Replaced,
    /// Along this axis.
    Appended(usize),
    SetOnce,
}

/// An output of a net that a [`Session`](crate::Session)'s next run gets as an input.
///
/// Give each to [`Load::session_state`](crate::Load::session_state). A session's runs do not return the output, unless
/// [`Load::outputs`](crate::Load::outputs) names it.
///
/// ```
/// use ringmail::State;
///
/// let recurrent = State::replaced("stateN", "state").row_axis(1);
/// let keys = State::appended("present.0.key", "past_key_values.0.key", 2);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct State {
    output: String,
    input: String,
    update: Update,
    first: Option<Value>,
    row_axis: usize,
}

impl State {
    fn new(output: String, input: String, update: Update) -> State {
        State { output, input, update, first: None, row_axis: 0 }
    }

    /// State that each run replaces, such as that of a recurrent net.
    pub fn replaced(output: impl Into<String>, input: impl Into<String>) -> State {
        State::new(output.into(), input.into(), Update::Replaced)
    }

    /// State that grows along `axis`, such as a decoder's keys. The output is the input followed by what is new.
    pub fn appended(output: impl Into<String>, input: impl Into<String>, axis: usize) -> State {
        State::new(output.into(), input.into(), Update::Appended(axis))
    }

    /// State that a session's first run sets, such as an encoder's keys. What later runs give for it is ignored.
    pub fn set_once(output: impl Into<String>, input: impl Into<String>) -> State {
        State::new(output.into(), input.into(), Update::SetOnce)
    }

    /// What a session's first run gets: a [`Tensor`], or any other Rust value.
    ///
    /// By default it is zeros of the shape that the net declares, with one row. State that is appended to starts empty along its
    /// axis, and state that is set once along each free axis.
    pub fn first(self, value: impl Any + Send + Sync) -> State {
        State { first: Some(Value::new(value)), ..self }
    }

    /// Says that the input and the output have their rows along this axis, and not the first.
    pub fn row_axis(self, row_axis: usize) -> State {
        State { row_axis, ..self }
    }

    /// Asks the planner for the input and the output.
    pub(crate) fn add_to(&self, request: &mut Request) {
        request.inputs.push(self.input.clone());
        request.more_outputs.push(self.output.clone());
        if !request.outputs.iter().flatten().any(|name| *name == self.output) {
            request.kept_on_device.push(self.output.clone());
        }
        if let Update::Appended(axis) = self.update {
            request.appended.push(Appended { input: self.input.clone(), output: self.output.clone(), axis });
        }
        if self.row_axis != 0 {
            request.rows.extend([&self.input, &self.output].map(|name| (name.clone(), Some(self.row_axis))));
        }
    }

    fn first_value(&self, declared: Option<&TensorType>) -> Result<Value, String> {
        if let Some(first) = &self.first {
            return Ok(first.clone());
        }
        let size = |(axis, dimension): (usize, &Dimension)| match dimension {
            Dimension::Fixed(size) => Some(*size),
            _ if axis == self.row_axis => Some(1),
            _ => [Update::Appended(axis), Update::SetOnce].contains(&self.update).then_some(0),
        };
        let shape = |declared: &TensorType| declared.shape.as_ref()?.iter().enumerate().map(size).collect();
        let (dtype, shape): (_, Vec<_>) = declared.and_then(|it| it.dtype.zip(shape(it))).ok_or_else(|| {
            format!("the net does not declare the whole shape of `{}`, so it needs `State::first`", self.input)
        })?;
        Tensor::zeros(dtype, shape).map(Value::from).map_err(|error| format!("`{}`: {error}", self.input))
    }
}

/// All the state of one net's sessions.
pub(crate) struct Pairing {
    pub pairs: Arc<[Pair]>,
    pub first: SessionState,
    pub pages: Option<Arc<PageBudget>>,
    /// Whether each input is state.
    is_state: Vec<bool>,
    /// Whether a session's runs return each output.
    is_returned: Vec<bool>,
    pub output_names: Arc<[Arc<str>]>,
    /// Whether sessions stay out of batches. Padding a past that is on a GPU and not in pages would cost more than they save.
    pub runs_singly: bool,
    /// Why the net can have no sessions, if so.
    pub obstacle: Option<String>,
}

fn obstacle(plan: &Plan) -> Option<String> {
    let written = plan.state_writes.first().map(|write| format!("it writes `{}` in its workspace", write.port.name));
    written.or_else(|| (!plan.workers.is_empty()).then(|| "it has ops on other hosts".into()))
}

impl Pairing {
    /// `named_outputs` are those that the user has asked for by name.
    pub fn new(plan: &Plan, states: &[State], named_outputs: &[String], budget: Option<usize>) -> Result<Pairing> {
        let pairing = Pairing::of(plan, states, named_outputs, budget);
        pairing.map_err(|why| Error::new(ErrorKind::BadNet, format!("the net cannot have sessions: {why}")))
    }

    fn of(plan: &Plan, states: &[State], named_outputs: &[String], budget: Option<usize>) -> Result<Pairing, String> {
        let obstacle = obstacle(plan);
        if let Some(why) = obstacle.clone().filter(|_| !states.is_empty()) {
            return Err(why);
        }
        let (mut is_state, mut is_returned) = (vec![false; plan.inputs.len()], vec![true; plan.outputs.len()]);
        let pages = budget.map(PageBudget::new);
        let (mut pairs, mut values) = (Vec::new(), Vec::new());
        for state in states {
            let input = position(&plan.inputs, "input", &state.input)?;
            let output = position(&plan.outputs, "output", &state.output)?;
            if std::mem::replace(&mut is_state[input], true) {
                return Err(format!("the input `{}` is paired twice", state.input));
            }
            is_returned[output] = named_outputs.contains(&state.output);
            let own_pages = pages.clone().filter(|_| state.update == Update::Appended(2) && state.row_axis == 0);
            let pair = Pair {
                name: plan.inputs[input].name.clone(),
                input,
                output,
                declared: plan.program.net.input_types.get(&*state.input).cloned(),
                is_set_once: state.update == Update::SetOnce,
                grows_along: if let Update::Appended(axis) = state.update { Some(axis) } else { None },
                pages: own_pages.clone().filter(|_| plan.gpus.is_empty()),
                gpu_pages: own_pages.filter(|_| plan.paged_on_gpus.contains(&plan.outputs[output].slot)),
            };
            if pair.grows_along == Some(state.row_axis) {
                return Err(format!("`{}` cannot grow along axis {}, which holds its rows", pair.name, state.row_axis));
            }
            let first = state.first_value(pair.declared.as_ref())?;
            values.push(pair.keep(&first).map_err(|failure| failure.message)?);
            pairs.push(pair);
        }
        let returned = plan.outputs.iter().zip(&is_returned).filter(|(_, is_returned)| **is_returned);
        let output_names = returned.map(|(port, _)| port.name.clone()).collect();
        let dense = pairs.iter().find(|pair| !plan.gpus.is_empty() && pair.grows_along.is_some() && !pair.is_paged());
        if let Some(Pair { name, .. }) = dense.filter(|_| pages.is_some()) {
            let why = "pages on a GPU need an op there to append to it, and no other device to read it";
            tracing::warn!("the state {name:?} is not in pages, so sessions run singly: {why}");
        }
        let runs_singly = dense.is_some();
        let first = SessionState { values: values.into(), binding: None, steps: 0 };
        Ok(Pairing { pairs: pairs.into(), first, pages, is_state, is_returned, output_names, runs_singly, obstacle })
    }

    #[inline]
    pub fn is_state(&self, input: usize) -> bool {
        self.is_state[input]
    }

    /// For how many positions the budget has pages, in all of a session's state that is kept in any.
    pub fn page_capacity(&self) -> Option<usize> {
        let page_bytes = |(pair, first): (&Pair, &Value)| {
            let first = first.as_tensor().filter(|first| pair.is_paged() && first.dtype() == DType::F32)?;
            let &[rows, heads, _, width] = first.shape() else { return None };
            ringmail_devices::byte_count(DType::F32, &[rows, heads, PAGE_LEN, width]).ok()
        };
        let bytes = self.pairs.iter().zip(&*self.first.values).filter_map(page_bytes).fold(0, usize::saturating_add);
        Some(self.pages.as_ref()?.limit().checked_div(bytes)? * PAGE_LEN)
    }

    /// The position of the pair that has this input.
    pub fn find(&self, name: &str) -> Result<usize> {
        self.pairs.iter().position(|pair| *pair.name == *name).ok_or_else(|| {
            let hint = nearest_hint(name, self.pairs.iter().map(|pair| &*pair.name));
            Error::new(ErrorKind::BadInput, format!("the session has no state `{name}`{hint}"))
        })
    }

    /// What a session's run returns of all the net's outputs.
    pub fn outputs(&self, mut values: Vec<Value>) -> Outputs {
        let mut is_returned = self.is_returned.iter();
        values.retain(|_| is_returned.next() == Some(&true));
        Outputs::new(self.output_names.clone(), values)
    }
}

/// What a session's clones share. A reset puts another in its place, so that runs which have started keep theirs.
pub(crate) struct Current(Mutex<Arc<Session>>);

impl Current {
    pub fn new(session: Arc<Session>) -> Current {
        Current(Mutex::new(session))
    }

    pub fn get(&self) -> Arc<Session> {
        self.0.lock().clone()
    }

    pub fn set(&self, session: Arc<Session>) {
        let _dropped_outside_the_lock = std::mem::replace(&mut *self.0.lock(), session);
    }
}
