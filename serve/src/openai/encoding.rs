//! `/v1/embeddings` and `/rerank`, which each run an encoder once for every text.

use std::sync::Arc;
use std::time::Instant;

use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, TryStreamExt};
use ringmail::Outputs;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::requests::{self, Input};
use crate::compute::{LIGHT_DATA, LIGHT_TEXT};
use crate::entry::Ticket;
use crate::error::{Kind, Result};
use crate::gate::{Call, json_response};
use crate::inference::Floats;
use crate::model::{Cut, Encoder, Tokens};
use crate::parameters::{Parameters, bad, unsupported};

/// Texts are tokenized so many at a time, so that other requests get their turns and one that is dropped stops.
const TEXTS_AT_A_TIME: usize = 64;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

#[derive(Deserialize)]
enum Direction {
    #[serde(alias = "left")]
    Left,
    #[serde(alias = "right")]
    Right,
}

fn cut(parameters: &mut Parameters) -> Result<Cut> {
    Ok(match (parameters.flag("truncate")?, parameters.take("truncation_direction")?) {
        (false, _) => Cut::Refuse,
        (true, Some(Direction::Left)) => Cut::Start,
        (true, Some(Direction::Right) | None) => Cut::End,
    })
}

/// Tokenizes every text before any runs, so that a request with one that is too long costs no run.
async fn tokenize<T: Send + 'static>(
    call: &Call,
    ticket: &Ticket,
    (name, texts): (&'static str, Vec<T>),
    is_light: bool,
    tokenize: impl Fn(&Encoder, T) -> Result<Tokens> + Send + Sync + 'static,
) -> Result<Vec<Tokens>> {
    let (count, most) = (texts.len(), call.server.settings.limits.texts.get());
    if count > most {
        let refusal = Kind::TooLarge.error(format_args!("`{name}` has {count} texts, and limits.texts is {most}"));
        return Err(refusal.in_parameter(name));
    }
    let (mut texts, tokenize, mut all) = (texts.into_iter().enumerate(), Arc::new(tokenize), Vec::new());
    while all.len() < count {
        let some: Vec<_> = texts.by_ref().take(TEXTS_AT_A_TIME).collect();
        let (model, tokenize) = (ticket.model.clone(), tokenize.clone());
        let one = move |(index, text)| {
            tokenize(model.encoder()?, text)
                .map_err(|why| why.about(format_args!("`{name}[{index}]`")).in_parameter(name))
        };
        let work = move || some.into_iter().map(one).collect::<Result<Vec<_>>>();
        all.extend(call.server.compute.run(is_light && count <= TEXTS_AT_A_TIME, work).await?);
    }
    Ok(all)
}

/// Keeps two batches' worth of the texts in the engine, so that a request of thousands holds up others for only that long.
async fn run_all<T: Default + Clone>(
    ticket: &mut Ticket,
    texts: &[Tokens],
    read: fn(&Encoder, &Outputs, &Tokens) -> Result<T>,
) -> Result<Vec<T>> {
    let (started, encoder, window) =
        (Instant::now(), ticket.model.encoder()?, 2 * ticket.entry.settings.max_batch.get());
    // Texts of about one length waste less of a batch on padding.
    let mut waiting: Vec<usize> = (0..texts.len()).collect();
    waiting.sort_by_key(|&index| texts[index].ids.len());
    let (mut running, mut results) = (FuturesUnordered::new(), vec![T::default(); texts.len()]);
    loop {
        while let Some(index) = waiting.pop_if(|_| running.len() < window) {
            let run = encoder.run(&ticket.model.net, &texts[index])?.deadline(ticket.entry.settings.timeout_ms.ms());
            running.push(run.into_future().map(move |outputs| outputs.map(|outputs| (index, outputs))));
        }
        let Some((index, outputs)) = running.try_next().await? else { break };
        results[index] = read(encoder, &outputs, &texts[index])?;
    }
    ticket.usage.rows = texts.len();
    ticket.usage.prompt_tokens = texts.iter().map(|tokens| tokens.ids.len()).sum();
    ticket.succeed(started);
    Ok(results)
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(Floats<'a, f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
struct Embeddings<'a> {
    object: &'static str,
    model: &'a str,
    data: Vec<Embedding<'a>>,
    usage: serde_json::Value,
}

pub(super) async fn embed(call: Call) -> Result<Response> {
    let mut parameters = requests::parameters(&call).await?;
    let entry =
        requests::entry(&call, &mut parameters, |model| model.encoder().and_then(Encoder::check_embeds).is_ok())?;
    let mut ticket = entry.admit(1)?;
    ticket.model.encoder()?.check_embeds()?;
    let (inputs, cut) = (requests::inputs(&mut parameters, "input")?, cut(&mut parameters)?);
    let format = parameters.take("encoding_format")?.unwrap_or(Format::Float);
    let dimensions = parameters.take::<usize>("dimensions")?;
    parameters.ignore(&["user"]);
    parameters.finish()?;

    let one = move |encoder: &Encoder, input| match input {
        Input::Text(text) => encoder.tokenize(&text, cut),
        Input::Ids(ids) => encoder.take_ids(ids, cut),
    };
    let texts = tokenize(&call, &ticket, ("input", inputs), call.body.len() <= LIGHT_TEXT, one).await?;
    // Only a run shows how long the model's vectors are, and only training makes a part of one useful.
    if let Some(dimensions) = dimensions {
        let encoder = ticket.model.encoder()?;
        let outputs = encoder.run(&ticket.model.net, &texts[0])?.deadline(ticket.time_left()).await?;
        let width = encoder.embedding(&outputs, &texts[0])?.len();
        (dimensions == width)
            .then_some(())
            .ok_or_else(|| unsupported("dimensions", &format!(", except as {width}")))?;
    }
    let vectors = run_all(&mut ticket, &texts, Encoder::embedding).await?;

    let (tokens, bytes) = (ticket.usage.prompt_tokens, vectors.iter().map(Vec::len).sum::<usize>() * 16);
    let write = move || {
        let data = vectors.iter().enumerate().map(|(index, vector)| {
            let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
            let embedding = match format {
                Format::Float => Vector::Floats(Floats(vector)),
                Format::Base64 => Vector::Base64(BASE64_STANDARD.encode(bytes())),
            };
            Embedding { object: "embedding", index, embedding }
        });
        let (usage, mut out) = (json!({"prompt_tokens": tokens, "total_tokens": tokens}), Vec::new());
        out.try_reserve(bytes + 256)?;
        serde_json::to_writer(
            &mut out,
            &Embeddings { object: "list", model: &entry.name, data: data.collect(), usage },
        )?;
        Ok(json_response(out))
    };
    call.server.compute.run(bytes <= LIGHT_DATA, write).await
}

#[derive(Serialize)]
struct Rank<'a> {
    index: usize,
    score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
}

pub(super) async fn rerank(call: Call) -> Result<Response> {
    let mut parameters = requests::parameters(&call).await?;
    let entry =
        requests::entry(&call, &mut parameters, |model| model.encoder().and_then(Encoder::check_ranks).is_ok())?;
    let mut ticket = entry.admit(1)?;
    ticket.model.encoder()?.check_ranks()?;
    let (query, texts) = (parameters.require::<String>("query")?, parameters.require::<Vec<String>>("texts")?);
    let (cut, is_raw) = (cut(&mut parameters)?, parameters.flag("raw_scores")?);
    let returned = parameters.flag("return_text")?.then(|| texts.clone());
    parameters.finish()?;
    if texts.is_empty() {
        return Err(bad("texts", "it is empty"));
    }

    let is_light = call.body.len() + query.len() * texts.len() <= LIGHT_TEXT;
    let one = move |encoder: &Encoder, text: String| encoder.tokenize_pair(&query, &text, cut);
    let pairs = tokenize(&call, &ticket, ("texts", texts), is_light, one).await?;
    let mut scores: Vec<_> = run_all(&mut ticket, &pairs, Encoder::score).await?.into_iter().enumerate().collect();
    if scores.iter().any(|(_, score)| !score.is_finite()) {
        return Err(Kind::Internal.error("the model has given a score that is not a finite number"));
    }
    scores.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let rank = |(index, score): (usize, f32)| Rank {
        index,
        score: if is_raw { score } else { 1.0 / (1.0 + (-score).exp()) },
        text: returned.as_ref().map(|texts| &*texts[index]),
    };
    Ok(json_response(serde_json::to_vec(&scores.into_iter().map(rank).collect::<Vec<_>>())?))
}
