//! One inference, whichever way it came.

use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use ringmail::{DType, Run, Tensor};
use serde::Deserialize;

use super::types::name_of;
use crate::entry::Ticket;
use crate::error::{Kind, Result, invalid};
use crate::gate::Call;
use crate::generation::{self, Prompt, Sampling};
use crate::model::{Port, Signature, floats};
use crate::parameters::{Parameters, bad, unsupported};
use crate::sequences::{SequenceId, Turn};
use crate::settings::Count;

/// The most inputs, outputs or parameters of a request.
pub(super) const MOST_ITEMS: usize = 4096;
/// The most bytes of an id.
pub(super) const LONGEST_ID: usize = 1024;
/// The most classes of an output, over all its rows. Each is a string of its own.
const MOST_CLASSES: usize = 1 << 18;
/// The most positions that a sequence may append, unless the settings say otherwise.
const LONGEST_SEQUENCE: usize = 32_768;

pub(super) struct Request {
    pub parameters: Parameters,
    pub inputs: Vec<(String, Tensor)>,
    /// If there are none, all are wanted.
    pub outputs: Vec<Wanted>,
}

pub(super) struct Wanted {
    pub name: String,
    /// How many of the highest scores to give in place of the tensor.
    classes: usize,
    pub is_binary: Option<bool>,
}

pub(super) type Answer = Vec<(Wanted, Tensor)>;

/// A tensor in shared memory is not in the message, so to ignore that would be to lose it.
pub(super) fn refuse_shared_memory(parameters: &Parameters) -> Result<()> {
    parameters.0.keys().find(|name| name.starts_with("shared_memory")).map_or(Ok(()), |name| Err(unsupported(name, "")))
}

impl Wanted {
    pub fn new(name: String, mut parameters: Parameters) -> Result<Wanted> {
        refuse_shared_memory(&parameters)?;
        let classes = parameters.take("classification")?.unwrap_or(0);
        Ok(Wanted { name, classes, is_binary: parameters.take("binary_data")? })
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a whole number of 0 or more")]
enum GivenId {
    Number(u64),
    Text(String),
}

/// Finds the sequence that a request is part of. Also says whether the request is its last.
fn take_turn<'a>(call: &Call, ticket: &'a Ticket, parameters: &mut Parameters) -> Result<Option<(Turn<'a>, bool)>> {
    let id = match parameters.take("sequence_id")? {
        Some(GivenId::Text(id)) if id.len() > LONGEST_ID => return Err(bad("sequence_id", "it is too long")),
        Some(GivenId::Text(id)) if !id.is_empty() => Some(SequenceId::Text(id)),
        Some(GivenId::Number(id @ 1..)) => Some(SequenceId::Number(id)),
        _ => None,
    };
    let (starts, ends) = (parameters.flag("sequence_start")?, parameters.flag("sequence_end")?);
    let (settings, sequences) = (&ticket.entry.settings, &ticket.entry.sequences);
    let turn = match (id, settings.state.is_empty()) {
        (None, true) => return Ok(None),
        (None, false) => {
            return Err(bad("sequence_id", "this model has state, so each request needs one that is not 0"));
        }
        (Some(_), true) => {
            return Err(bad("sequence_id", "this model has no state; its setting `state` would pair some"));
        }
        (Some(id), false) if starts => sequences.start(call.scope, id, &ticket.model)?,
        (Some(id), false) => sequences.resume(call.scope, id)?,
    };
    let most = settings.max_length.map_or(LONGEST_SEQUENCE, Count::get);
    if turn.sequence.session.length() >= most {
        turn.end();
        return Err(Kind::TooLarge
            .error(format_args!("the sequence has reached the model's max_length of {most}, and is ended")));
    }
    Ok(Some((turn, ends)))
}

fn no_such(role: &str, name: &str, ports: &[Port]) -> crate::Error {
    let names: Vec<_> = ports.iter().map(|port| &*port.name).collect();
    invalid(format_args!("the model has no {role} {name:?}; it has {names:?}"))
}

fn no_tensor(name: &str) -> crate::Error {
    invalid(format_args!("the output `{name}` is a sequence or a map, and only tensors can be served"))
}

fn check_once<'a>(role: &str, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    names
        .find(|name| !seen.insert(*name))
        .map_or(Ok(()), |name| Err(invalid(format_args!("the {role} `{name}` is named twice"))))
}

impl Request {
    /// Checks what the engine would not, or not in the protocol's words, and names the outputs if the client has not.
    fn check(&mut self, signature: &Signature) -> Result<()> {
        for (name, tensor) in &mut self.inputs {
            let port = signature.input(name).ok_or_else(|| no_such("input", name, &signature.inputs))?;
            if port.dtype.is_some_and(|dtype| dtype != tensor.dtype()) {
                let (given, expected) = (name_of(Some(tensor.dtype())), name_of(port.dtype));
                return Err(invalid(format_args!("the input `{name}` is {given}, expected {expected}")));
            }
            // Triton has no scalars, so its clients send a list of one.
            if port.rank() == Some(0) && tensor.len() == 1 {
                *tensor = tensor.reshape([])?;
            }
        }
        if let Some(wanted) = self.outputs.iter().find(|wanted| signature.output(&wanted.name).is_none()) {
            if signature.unserved.contains(&wanted.name) {
                return Err(no_tensor(&wanted.name));
            }
            return Err(no_such("output", &wanted.name, &signature.outputs));
        }
        check_once("input", self.inputs.iter().map(|(name, _)| name))?;
        check_once("output", self.outputs.iter().map(|wanted| &wanted.name))?;
        if self.outputs.is_empty() {
            if let ([], [name, ..]) = (&signature.outputs[..], &signature.unserved[..]) {
                return Err(no_tensor(name));
            }
            let whole = |port: &Port| Wanted { name: port.name.clone(), classes: 0, is_binary: None };
            self.outputs = signature.outputs.iter().map(whole).collect();
        }
        Ok(())
    }
}

/// Its sequence's run is asked for when this is first polled, so requests that are polled in order run in order.
pub(super) async fn infer(call: &Call, ticket: &mut Ticket, mut request: Request) -> Result<Answer> {
    let asked = request.parameters.take("timeout")?.filter(|&micros| micros > 0).map(Duration::from_micros);
    let (started, deadline) = (Instant::now(), ticket.time_left().min(asked.unwrap_or(Duration::MAX)));
    let turn = take_turn(call, ticket, &mut request.parameters)?;
    request.check(&turn.as_ref().map_or(&ticket.model, |(turn, _)| &turn.sequence.model).signature)?;
    if ticket.model.decoder().is_ok() {
        drop(turn);
        return generate(call, ticket, request, asked).await;
    }
    let Request { inputs, outputs: wanted, .. } = request;
    let rows = inputs.iter().find_map(|(name, tensor)| {
        ticket.model.max_batch.and(ticket.model.signature.input(name)?.free(0)).and(tensor.shape().first().copied())
    });
    let run = turn.as_ref().map_or_else(|| ticket.model.net.run(), |(turn, _)| turn.sequence.session.run());
    let run = inputs.into_iter().fold(run, |run: Run<'_>, (name, tensor)| run.input(&name, tensor));
    let outputs = run.deadline(deadline).await?;
    turn.into_iter().for_each(|(turn, is_last)| turn.succeed(is_last));

    let pick = |wanted: Wanted| {
        let tensor = outputs.tensor(&wanted.name)?.to_host()?;
        let tensor = if wanted.classes > 0 { classify(&tensor, wanted.classes)? } else { tensor };
        Ok((wanted, tensor))
    };
    let answer = wanted.into_iter().map(pick).collect::<Result<_>>()?;
    ticket.usage.rows = rows.unwrap_or(1);
    ticket.succeed(started);
    Ok(answer)
}

async fn generate(call: &Call, ticket: &mut Ticket, request: Request, limit: Option<Duration>) -> Result<Answer> {
    let Request { mut parameters, inputs, outputs } = request;
    let sampling = Sampling::take(&mut parameters, 0.0)?;
    parameters.ignore(&["priority", "binary_data_output", "triton_enable_empty_final_response"]);
    parameters.finish()?;
    let Some([prompt]) = inputs.first().map(|(_, tensor)| tensor.as_slice::<String>()).transpose()? else {
        return Err(invalid("the input `text_input` must have one string"));
    };
    let mut tokens = generation::start(call, ticket, vec![Prompt::Text(prompt.clone())], 1, sampling).await?;
    let (started, mut text) = (Instant::now(), String::new());
    let all = async {
        while let Some((_, token)) = tokens.try_next().await? {
            ticket.usage.new_tokens += 1;
            text += &token.text;
        }
        Ok::<_, crate::Error>(())
    };
    let all = tokio::time::timeout(limit.unwrap_or(Duration::MAX), all).await;
    all.map_err(|_| Kind::Deadline.error("the request's timeout has passed"))??;
    ticket.succeed(started);
    Ok(outputs.into_iter().map(|wanted| (wanted, Tensor::from(vec![text.clone()]))).collect())
}

/// The highest scores along the last axis, each as `SCORE:INDEX`.
fn classify(tensor: &Tensor, classes: usize) -> Result<Tensor> {
    let is_float = matches!(tensor.dtype(), DType::F32 | DType::F64 | DType::F16 | DType::BF16);
    let Some((&width, rows)) = tensor.shape().split_last().filter(|(width, _)| is_float && **width > 0) else {
        return Err(bad("classification", "the output must have floats along its last axis"));
    };
    let classes = classes.min(width);
    let count = tensor.len() / width * classes;
    if count > MOST_CLASSES {
        return Err(bad(
            "classification",
            format_args!("it asks for {count} classes over all rows, expected up to {MOST_CLASSES}"),
        ));
    }
    let (scores, mut best, mut top) = (floats(tensor)?, Vec::new(), Vec::new());
    best.try_reserve_exact(count)?;
    top.try_reserve_exact(2 * classes.min(count))?;
    for row in scores.chunks(width) {
        let by_score = |a: &usize, b: &usize| row[*b].total_cmp(&row[*a]).then(a.cmp(b));
        for index in 0..width {
            // The lower half goes whenever the list is full, so that its memory does not grow with the width.
            if top.len() == 2 * classes {
                top.select_nth_unstable_by(classes, by_score);
                top.truncate(classes);
            }
            top.push(index);
        }
        top.sort_unstable_by(by_score);
        best.extend(top.drain(..).take(classes).map(|index| format!("{:.6}:{index}", row[index])));
    }
    Ok(Tensor::new([rows, &[classes]].concat(), best)?)
}
