//! Joins requests' tensors along their axis of rows, and takes results apart again.

use std::sync::Arc;

use ringmail_actors::Pair;
use ringmail_devices::{Failure, PageBudget, Shape, TensorInternals};
use ringmail_graph::Plan;
use ringmail_graph::infer::{Bits, Extent, InputKind, RowAxes, Side};
use ringmail_graph::plan::Port;
use ringmail_ops::OpErrorInternals;
use ringmail_ops::builtin::planned::Unpadded;
use ringmail_ops::exec::contain_panic;
use ringmail_ops::facts::{Fact, SMALL_LEN};

use super::blocks::{assemble, cut_rows};
use super::options::{Batching, NamedAxis, Trim};
use super::ragged::{Axis, Ragged};
use super::room::Size;
use crate::graph::Declared;
use crate::{ErrorKind, Tensor, Value, nearest_hint};

/// What each input is like in all the requests of a batch.
pub(crate) type Kind = Vec<InputKind>;

const MOST_AXES: usize = 64;

pub(crate) struct Layout {
    plan: Arc<Plan>,
    axes: RowAxes,
    /// The axis of rows of the first input that has any.
    counted: Axis,
    /// The state of sessions. It alone may be on a GPU.
    pairs: Arc<[Pair]>,
    pads: Vec<Axis>,
    ragged: Option<Ragged>,
    trims: Vec<Trim<Axis>>,
}

pub(crate) fn position(ports: &[Port], role: &str, name: &str) -> Result<usize, String> {
    let hint = || nearest_hint(name, ports.iter().map(|port| &*port.name));
    ports.iter().position(|port| *port.name == *name).ok_or_else(|| format!("the net has no {role} `{name}`{}", hint()))
}

/// An axis that is to be padded or trimmed. `rows` gives each port's axis of rows.
fn find(
    ports: &[Port],
    role: &str,
    rows: impl Fn(usize) -> Option<usize>,
    (name, axis): &NamedAxis,
) -> Result<Axis, String> {
    let position = position(ports, role, name)?;
    match rows(position) {
        _ if *axis >= MOST_AXES => Err(format!("only the first {MOST_AXES} axes of `{name}` can be padded or trimmed")),
        Some(rows) if rows != *axis => Ok((position, *axis)),
        Some(_) => Err(format!("axis {axis} of `{name}` holds the rows, so it cannot be padded or trimmed")),
        None => Err(format!("`{name}` has no rows, so it cannot be padded or trimmed")),
    }
}

impl Layout {
    pub fn new(
        plan: &Arc<Plan>,
        declared: &[Declared],
        pairs: &Arc<[Pair]>,
        batching: &Batching,
    ) -> Result<Layout, Failure> {
        let layout = Layout::of(plan, declared, pairs, batching);
        layout.map_err(|why| Failure::new(ErrorKind::BadNet, format!("cannot batch: {why}")))
    }

    fn of(plan: &Arc<Plan>, declared: &[Declared], pairs: &Arc<[Pair]>, batching: &Batching) -> Result<Layout, String> {
        if let Some(Declared { name, type_name, .. }) = declared.iter().find(|input| !input.may_be_tensor()) {
            return Err(format!("the input `{name}` is declared as {type_name}, expected a tensor"));
        }
        if let Some(write) = plan.state_writes.first() {
            return Err(format!(
                "the net writes `{}`, and one batch would do so once for all its requests",
                write.port.name
            ));
        }
        if plan.inputs.is_empty() || !plan.early_outputs.is_empty() {
            return Err("the net must have an input, and no early outputs".into());
        }
        for (name, axis) in &batching.rows {
            let is_unused = plan.unused_inputs.iter().any(|unused| **unused == **name);
            if !is_unused && (axis.is_none() || position(&plan.outputs, "output", name).is_err()) {
                position(&plan.inputs, if axis.is_some() { "input or output" } else { "input" }, name)?;
            }
            if axis.is_some_and(|axis| axis >= MOST_AXES) {
                return Err(format!("the rows of `{name}` must be on one of the first {MOST_AXES} axes"));
            }
        }
        let axes = plan.row_axes();
        let with_rows = axes.inputs.iter().enumerate().find_map(|(input, axis)| Some((input, (*axis)?)));
        let input = |axis| find(&plan.inputs, "input", |input| axes.inputs[input], axis);
        let output = |axis| find(&plan.outputs, "output", |output| Some(axes.outputs[output]), axis);
        let mut ragged = None;
        if let Some(mask @ (name, _)) = &batching.mask {
            let axis =
                (!plan.unused_inputs.iter().any(|unused| **unused == **name)).then(|| input(mask)).transpose()?;
            match plan.padding_side(name) {
                Ok(side) => ragged = axis.map(|axis| Ragged::new(side, axis, pairs)),
                Err(why) => tracing::warn!("only sessions of one length share a run, as {}", why.escape_debug()),
            }
        }
        Ok(Layout {
            ragged,
            plan: plan.clone(),
            pairs: pairs.clone(),
            counted: with_rows.ok_or("the net must have an input with rows")?,
            pads: batching.pads.iter().map(input).collect::<Result<_, _>>()?,
            trims: batching
                .trims
                .iter()
                .map(|it| Ok(Trim { output: output(&it.output)?, input: input(&it.input)?, length: it.length.clone() }))
                .collect::<Result<_, String>>()?,
            axes,
        })
    }

    /// Whether any output is trimmed.
    pub fn trims(&self) -> bool {
        !self.trims.is_empty()
    }

    /// The number of rows of a request that has been [checked](Self::check).
    pub fn rows(&self, inputs: &[Tensor]) -> usize {
        inputs[self.counted.0].shape()[self.counted.1]
    }

    /// Whether each blob of a batch holds a value for each request.
    pub fn is_unpadded(&self) -> bool {
        self.plan.is_unpadded
    }

    /// The size of a request that has been checked.
    pub(super) fn size(&self, inputs: &[Tensor]) -> Size {
        let (input, _) = self.pads.first().copied().unwrap_or(self.counted);
        let is_padded = |axis| self.pads.contains(&(input, axis));
        Size::of(inputs[input].shape(), self.axes.inputs[input].unwrap_or(0), is_padded)
    }

    /// Checks one of a request's inputs. `earlier` are those before it.
    fn check_one(&self, value: &Value, earlier: &[Tensor]) -> Result<Tensor, String> {
        let (position, name) = (earlier.len(), &self.plan.inputs[earlier.len()].name);
        let needs = |what: &str| format!("the input `{name}` is {value:?}, but batching needs a host tensor of {what}");
        let Some(row_axis) = self.axes.inputs[position] else {
            let tensor = value.as_tensor().filter(|tensor| Fact::follows(tensor));
            return tensor.cloned().ok_or_else(|| needs(&format!("up to {SMALL_LEN} numbers, as it has no rows")));
        };
        let named_axes = self.pads.iter().chain(self.trims.iter().map(|trim| &trim.input));
        let rank = 1 + named_axes.filter(|(input, _)| *input == position).fold(row_axis, |last, it| last.max(it.1));
        let is_state = || self.pairs.iter().any(|pair| pair.input == position);
        let tensor = value.as_tensor().filter(|it| it.shape().len() >= rank && (it.device().is_cpu() || is_state()));
        let tensor = tensor.ok_or_else(|| needs(&format!("{rank} or more dimensions")))?;
        if position > self.counted.0 && tensor.shape()[row_axis] != self.rows(earlier) {
            let (rows, other, expected) =
                (tensor.shape()[row_axis], &self.plan.inputs[self.counted.0].name, self.rows(earlier));
            return Err(format!("the input `{name}` has {rows} rows, expected {expected} as `{other}` has"));
        }
        Ok(tensor.clone())
    }

    /// Checks one request's inputs, and says what kind of batch they can join.
    pub fn check(&self, inputs: &[Value]) -> Result<(Vec<Tensor>, Kind), String> {
        let mut tensors = Vec::with_capacity(inputs.len());
        for value in inputs {
            tensors.push(self.check_one(value, &tensors)?);
        }
        let past = self.ragged.as_ref().and_then(|ragged| Some((ragged, ragged.past(&tensors)?)));
        let kind = |(position, tensor): (usize, &Tensor)| {
            let Some(row_axis) = self.axes.inputs[position] else { return InputKind::Shared(Bits(tensor.clone())) };
            let past = past.and_then(|(ragged, past)| Some((ragged.input_axis(position)?, past)));
            let extent = |(axis, &len): (usize, &usize)| match past {
                Some((along, past)) if along == axis => Extent::Past(len - past),
                _ if self.pads.contains(&(position, axis)) => Extent::Padded,
                _ => Extent::Fixed(len),
            };
            let others = tensor.shape().iter().enumerate().filter(|(axis, _)| *axis != row_axis);
            InputKind::Rows(tensor.dtype(), others.map(extent).collect())
        };
        let kind = tensors.iter().enumerate().map(kind).collect();
        Ok((tensors, kind))
    }

    /// What pads such requests to a bucket, if they have one.
    pub(super) fn bucket(&self, requests: impl IntoIterator<Item = impl AsRef<[Tensor]>>) -> Option<&Ragged> {
        self.ragged.as_ref().filter(|ragged| requests.into_iter().all(|inputs| ragged.has_bucket(inputs.as_ref())))
    }

    /// The budget of the state that is in pages on a GPU.
    pub fn gpu_pages(&self) -> Option<Arc<PageBudget>> {
        Pair::gpu_pages(&self.pairs)
    }

    /// The inputs of one run for all the requests, which may be `in_bucket`.
    pub fn join(&self, requests: &[Vec<Tensor>], in_bucket: bool) -> Result<Vec<Value>, Failure> {
        let ragged = self.ragged.as_ref().map(|ragged| (ragged, ragged.zeros(requests, in_bucket)));
        let join_one = |position: usize| {
            let first = &requests[0][position];
            let Some(axis) = self.axes.inputs[position].filter(|_| requests.len() > 1 || in_bucket) else {
                return Ok(first.clone().into());
            };
            if self.is_unpadded() {
                return Ok(Unpadded::of(requests.iter().map(|inputs| inputs[position].clone().into()).collect()));
            }
            let padded = ragged.as_ref().and_then(|(it, zeros)| Some((it.input_axis(position)?, it.side, zeros)));
            let origin = Shape::from_elem(0, first.shape().len());
            let (mut shape, mut parts) = (origin.clone(), Vec::with_capacity(requests.len()));
            for (request, inputs) in requests.iter().enumerate() {
                let (part, mut corner) = (&inputs[position], origin.clone());
                corner[axis] = shape[axis];
                if let Some((along, side, zeros)) = padded.filter(|(.., zeros)| zeros[request] > 0) {
                    corner[along] = if side == Side::Start { zeros[request] } else { 0 };
                    shape[along] = shape[along].max(part.shape()[along] + zeros[request]);
                }
                for (axis, len) in shape.iter_mut().enumerate() {
                    *len = corner[axis].saturating_add(part.shape()[axis]).max(*len);
                }
                parts.push((part, corner));
            }
            assemble(&parts, &shape, axis).map(Value::from)
        };
        (0..self.plan.inputs.len()).map(join_one).collect()
    }

    /// Says which output, if any, does not have a row for each row of the requests.
    pub fn misfit(&self, outputs: &[Value], requests: &[Vec<Tensor>]) -> Option<String> {
        let total: usize = requests.iter().map(|inputs| self.rows(inputs)).sum();
        let fits = |position: usize| {
            let is_state = || self.pairs.iter().any(|pair| pair.output == position);
            let tensor = outputs[position].as_tensor().filter(|tensor| tensor.device().is_cpu() || is_state());
            tensor.is_some_and(|tensor| tensor.shape().get(self.axes.outputs[position]) == Some(&total))
        };
        let position = (0..outputs.len()).find(|&position| !fits(position))?;
        Some(format!(
            "the output `{}` is not a host tensor with a row for each row given",
            self.plan.outputs[position].name
        ))
    }

    /// Each request's own outputs of an unpadded batch.
    pub fn split_unpadded(&self, outputs: &[Value], requests: &[Vec<Tensor>]) -> Result<Vec<Vec<Value>>, Failure> {
        let answers = Unpadded::by_request(outputs, requests.len()).map_err(|it| Failure::new(it.kind(), it))?;
        let trimmed = |(answer, request): (Vec<Value>, &[Vec<Tensor>])| match self.misfit(&answer, request) {
            None => self.split(&answer, request, false, false).map(|mut answers| answers.remove(0)),
            Some(_) => Ok(answer),
        };
        answers.into_iter().zip(requests.chunks(1)).map(trimmed).collect()
    }

    /// The length that a request's output is cut to.
    fn trimmed_length(&self, trim: &Trim<Axis>, inputs: &[Tensor]) -> Result<usize, Failure> {
        let (name, given) = (&self.plan.outputs[trim.output.0].name, inputs[trim.input.0].shape()[trim.input.1]);
        let failed = |error| Failure::new(ErrorKind::Op, format!("the function that trims `{name}` {error}"));
        contain_panic(|| Ok((trim.length)(given))).map_err(failed)
    }

    /// Each request's share of a run's outputs, of which none is a [`misfit`](Self::misfit).
    ///
    /// If they are `of_sessions`, their state stays on its GPU.
    pub fn split(
        &self,
        outputs: &[Value],
        requests: &[Vec<Tensor>],
        in_bucket: bool,
        of_sessions: bool,
    ) -> Result<Vec<Vec<Value>>, Failure> {
        let mut answers = vec![Vec::new(); requests.len()];
        let ragged = self.ragged.as_ref().map(|ragged| (ragged, ragged.zeros(requests, in_bucket)));
        for (position, output) in outputs.iter().filter_map(Value::as_tensor).enumerate() {
            let too_short = |wanted: usize, axis: usize| {
                let (name, shape) = (&self.plan.outputs[position].name, output.shape());
                let why = format!("the output `{name}` is {shape:?}, expected at least {wanted} along axis {axis}");
                Failure::new(ErrorKind::BadNet, format!("cannot batch: {why}"))
            };
            let padded = ragged.as_ref().and_then(|(it, zeros)| Some((it.output_axis(position)?, it.side, zeros)));
            let output = &if requests.len() > 1 && !of_sessions { output.on_host()? } else { output.clone() };
            let (mut corner, row_axis) = (Shape::from_elem(0, output.shape().len()), self.axes.outputs[position]);
            for (request, (inputs, answer)) in requests.iter().zip(&mut answers).enumerate() {
                let mut shape = Shape::from(output.shape());
                shape[row_axis] = self.rows(inputs);
                if let Some((axis, side, zeros)) = padded {
                    let own = shape.get(axis).and_then(|len| len.checked_sub(zeros[request]));
                    shape[axis] = own.ok_or_else(|| too_short(zeros[request], axis))?;
                    corner[axis] = if side == Side::Start { zeros[request] } else { 0 };
                }
                for trim in self.trims.iter().filter(|trim| trim.output.0 == position) {
                    let (axis, wanted) = (trim.output.1, self.trimmed_length(trim, inputs)?);
                    let dim = shape.get_mut(axis).filter(|dim| **dim >= wanted);
                    *dim.ok_or_else(|| too_short(wanted, axis))? = wanted;
                }
                answer.push(cut_rows(output, &corner, &shape, row_axis)?.into());
                corner[row_axis] += shape[row_axis];
            }
        }
        Ok(answers)
    }

    /// The outputs that belong in pages.
    pub fn paged<'a>(&'a self, outputs: &'a [Value]) -> impl Iterator<Item = &'a Tensor> + Clone {
        self.pairs.iter().filter(|pair| pair.pages.is_some()).filter_map(|pair| outputs[pair.output].as_tensor())
    }

    /// Puts those in pages, as their session would otherwise do on whichever thread answers it.
    pub fn page(&self, mut outputs: Vec<Value>) -> Result<Vec<Value>, Failure> {
        for pair in self.pairs.iter().filter(|pair| pair.pages.is_some()) {
            outputs[pair.output] = pair.keep(&outputs[pair.output])?;
        }
        Ok(outputs)
    }
}
