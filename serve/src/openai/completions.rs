//! `/v1/completions` and `/v1/chat/completions`.

use std::convert::Infallible;
use std::time::{Instant, SystemTime};

use axum::Json;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use ringmail_generate::{End, Message};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tracing::Instrument;

use super::requests::{self, Input};
use crate::entry::{Ticket, Usage};
use crate::error::{Result, invalid};
use crate::gate::{Api, Call};
use crate::generation::{self, Generation, Prompt, Sampling};
use crate::parameters::{Parameters, bad, unsupported};

/// OpenAI's default for a plain completion.
const USUAL_TOKENS: usize = 16;
/// The most answers to one request, over all its prompts.
const MOST_CHOICES: usize = 128;
/// These are about who asks and what is kept, and change no answer.
const HARMLESS: [&str; 7] =
    ["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"];

pub(super) async fn complete(call: Call) -> Result<Response> {
    let mut parameters = requests::parameters(&call).await?;
    let prompt = |input| match input {
        Input::Text(text) => Prompt::Text(text),
        Input::Ids(ids) => Prompt::Ids(ids),
    };
    let prompts = requests::inputs(&mut parameters, "prompt")?.into_iter().map(prompt).collect();
    for (name, neutral) in [("echo", json!(false)), ("best_of", json!(1)), ("suffix", json!(""))] {
        parameters.allow_only(name, &[neutral])?;
    }
    respond(call, parameters, prompts, false).await
}

pub(super) async fn chat(call: Call) -> Result<Response> {
    let mut parameters = requests::parameters(&call).await?;
    let messages = parameters.require::<Vec<Parameters>>("messages")?.into_iter().enumerate().map(|(index, fields)| {
        message(fields).map_err(|why| why.about(format_args!("`messages[{index}]`")).in_parameter("messages"))
    });
    let messages = messages.collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Err(bad("messages", "it is empty"));
    }
    parameters.allow_only("top_logprobs", &[json!(0)])?;
    parameters.allow_only("tools", &[json!([])])?;
    parameters.allow_only("tool_choice", &[json!("none"), json!("auto")])?;
    parameters.allow_only("response_format", &[json!({"type": "text"})])?;
    parameters.allow_only("modalities", &[json!(["text"])])?;
    respond(call, parameters, vec![Prompt::Chat(messages)], true).await
}

fn message(mut fields: Parameters) -> Result<Message> {
    let role = match &*fields.require::<String>("role")? {
        // OpenAI's newer word, which templates do not know.
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        _ => return Err(unsupported("role", ", except as system, developer, user or assistant")),
    };
    let text_of = |part: &Value| part["text"].as_str().filter(|_| part["type"] == "text").map(String::from);
    let content = match fields.require("content")? {
        Value::String(text) => Some(text),
        Value::Array(parts) => parts.iter().map(text_of).collect::<Option<Vec<_>>>().map(|texts| texts.join("\n")),
        _ => None,
    };
    fields.allow_only("tool_calls", &[json!([])])?;
    fields.allow_only("annotations", &[json!([])])?;
    fields.finish()?;
    Ok(Message::new(role, content.ok_or_else(|| unsupported("content", ", except as a string or parts of text"))?))
}

async fn respond(call: Call, mut parameters: Parameters, prompts: Vec<Prompt>, is_chat: bool) -> Result<Response> {
    let entry = requests::entry(&call, &mut parameters, |model| model.decoder().is_ok())?;
    let mut sampling = Sampling::take(&mut parameters, 1.0)?;
    if !is_chat {
        sampling.max_tokens.get_or_insert(USUAL_TOKENS.min(entry.settings.max_new_tokens.get()));
    }
    let (each, most) = (parameters.take("n")?.unwrap_or(1), MOST_CHOICES.min(entry.settings.max_requests.get()));
    let choices = prompts.len().saturating_mul(each);
    if !(1..=most).contains(&choices) {
        return Err(
            invalid(format_args!("the request asks for {choices} choices, expected 1 to {most}")).in_parameter("n")
        );
    }
    let is_stream = parameters.flag("stream")?;
    let with_usage = parameters.take::<Parameters>("stream_options")?.unwrap_or_default().flag("include_usage")?;
    for (name, neutral) in [("frequency_penalty", json!(0)), ("presence_penalty", json!(0)), ("logit_bias", json!({}))]
    {
        parameters.allow_only(name, &[neutral])?;
    }
    parameters.allow_only("logprobs", &[json!(false)])?;
    parameters.ignore(&HARMLESS);
    parameters.finish()?;

    let mut ticket = entry.admit(choices as u32)?;
    let tokens = generation::start(&call, &mut ticket, prompts, each, sampling).await?;
    let reply = Reply {
        id: format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, uuid::Uuid::new_v4().simple()),
        created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        started: Instant::now(),
        ticket,
        is_chat,
        choices,
    };
    if is_stream { reply.in_events(tokens, with_usage).await } else { reply.whole(tokens).await }
}

struct Reply {
    id: String,
    created: u64,
    started: Instant,
    ticket: Ticket,
    is_chat: bool,
    choices: usize,
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

impl Reply {
    /// `field` is where a chat's text goes.
    fn choice(&self, index: usize, field: &str, text: &str, is_first: bool, end: Option<End>) -> Value {
        let reason = end.map(|end| if matches!(end, End::MaxTokens | End::Context) { "length" } else { "stop" });
        let mut choice = json!({"index": index, "logprobs": null, "finish_reason": reason});
        match (self.is_chat, is_first) {
            (true, true) => choice[field] = json!({"role": "assistant", "content": text}),
            (true, false) => choice[field] = json!({"content": text}),
            (false, _) => choice["text"] = text.into(),
        }
        choice
    }

    /// `object` is what a chat's is called.
    fn envelope(&self, object: &str, choices: Vec<Value>, with_usage: bool) -> Value {
        let object = if self.is_chat { object } else { "text_completion" };
        let model = &self.ticket.entry.name;
        let mut all =
            json!({"id": self.id, "object": object, "created": self.created, "model": model, "choices": choices});
        if with_usage {
            let Usage { prompt_tokens: read, new_tokens: new, .. } = self.ticket.usage;
            all["usage"] = json!({"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new});
        }
        all
    }

    async fn whole(mut self, mut tokens: Generation) -> Result<Response> {
        let mut texts = vec![(String::new(), None); self.choices];
        while let Some((index, token)) = tokens.try_next().await? {
            self.ticket.usage.new_tokens += 1;
            texts[index].0 += &token.text;
            texts[index].1 = token.end;
        }
        self.ticket.succeed(self.started);
        let choices =
            texts.iter().enumerate().map(|(index, (text, end))| self.choice(index, "message", text, true, *end));
        Ok(Json(self.envelope("chat.completion", choices.collect(), true)).into_response())
    }

    /// A task of its own takes the tokens, so a client that reads slowly holds only their text, and no place or page.
    async fn in_events(self, mut tokens: Generation, with_usage: bool) -> Result<Response> {
        // Until the first token, an error can still have its own status.
        let first = tokens.try_next().await?;
        let tokens = stream::iter(first.map(Ok)).chain(tokens).boxed();
        let (sender, mut events) = mpsc::unbounded_channel();
        let send_all = async move {
            tokio::select! {
                () = sender.closed() => {}
                last = self.send(tokens, with_usage, &sender) => {
                    _ = sender.send(last.unwrap_or_else(|error| event(&Api::OpenAi.error_json(&error))));
                }
            }
        };
        tokio::spawn(send_all.in_current_span());
        let body = Body::from_stream(stream::poll_fn(move |cx| events.poll_recv(cx)).map(Ok::<_, Infallible>));
        Ok(([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], body).into_response())
    }

    /// Gives the events that end the stream, once its place is free for the client's next request.
    async fn send(
        mut self,
        mut tokens: Generation,
        with_usage: bool,
        to: &mpsc::UnboundedSender<String>,
    ) -> Result<String> {
        const CHUNK: &str = "chat.completion.chunk";
        let mut is_first = vec![true; self.choices];
        while let Some((index, token)) = tokens.try_next().await? {
            self.ticket.usage.new_tokens += 1;
            if is_first[index] || !token.text.is_empty() || token.end.is_some() {
                let choice = self.choice(index, "delta", &token.text, std::mem::take(&mut is_first[index]), token.end);
                _ = to.send(event(&self.envelope(CHUNK, vec![choice], false)));
            }
        }
        self.ticket.succeed(self.started);
        let usage = with_usage.then(|| event(&self.envelope(CHUNK, Vec::new(), true)));
        Ok(usage.unwrap_or_default() + "data: [DONE]\n\n")
    }
}
