//! What the requests of several routes have in common.

use std::sync::Arc;

use serde_json::Value;

use crate::compute::LIGHT_DATA;
use crate::entry::Entry;
use crate::error::Result;
use crate::gate::Call;
use crate::model::Model;
use crate::parameters::{Parameters, bad};

/// A text, or the tokens that its sender has made of one.
pub(super) enum Input {
    Text(String),
    Ids(Vec<u32>),
}

pub(super) async fn parameters(call: &Call) -> Result<Parameters> {
    let body = call.body.clone();
    call.server.compute.run(body.len() <= LIGHT_DATA, move || Ok(serde_json::from_slice(&body)?)).await
}

/// The model that a request names. It need name none if only one is fit for it.
pub(super) fn entry(call: &Call, parameters: &mut Parameters, is_fit: fn(&Model) -> bool) -> Result<Arc<Entry>> {
    let repository = &call.server.repository;
    if let Some(name) = parameters.take::<String>("model")? {
        return repository.entry(&name).map_err(|error| error.in_parameter("model"));
    }
    let mut loaded = repository.loaded();
    // A lone model is left to say why it is not fit.
    if loaded.len() > 1 {
        loaded.retain(|(_, model)| is_fit(model));
    }
    match &loaded[..] {
        [(entry, _)] => Ok(entry.clone()),
        _ => Err(bad("model", format_args!("it is missing, and {} models are fit for this route", loaded.len()))),
    }
}

/// Takes one input or a list of them.
pub(super) fn inputs(parameters: &mut Parameters, name: &str) -> Result<Vec<Input>> {
    let input = |value| match value {
        Value::String(text) => Ok(Input::Text(text)),
        ids => serde_json::from_value(ids)
            .map(Input::Ids)
            .map_err(|_| bad(name, "expected a string, a list of token ids, or a list of either")),
    };
    match parameters.0.remove(name) {
        None => Err(bad(name, "it is missing")),
        Some(Value::Array(all)) if all.is_empty() => Err(bad(name, "it is empty")),
        Some(Value::Array(all)) if !all[0].is_number() => all.into_iter().map(input).collect(),
        Some(one) => Ok(vec![input(one)?]),
    }
}
