//! Starts a decoder's streams for a request of any protocol.

use futures_util::stream::{self, BoxStream, select_all};
use futures_util::{StreamExt, TryStreamExt};
use ringmail_generate::{Message, Options, Token};
use serde::Deserialize;

use crate::compute::LIGHT_TEXT;
use crate::entry::Ticket;
use crate::error::{Error, Kind, Result, invalid};
use crate::gate::Call;
use crate::parameters::{Parameters, bad};

/// Each is looked for after every token.
const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;

pub(crate) enum Prompt {
    Text(String),
    Ids(Vec<u32>),
    Chat(Vec<Message>),
}

/// How a request's streams choose their tokens, and when they end.
pub(crate) struct Sampling {
    pub max_tokens: Option<usize>,
    seed: Option<u64>,
    options: Options,
}

/// The tokens of all of a request's streams as they come, each with its stream's index. Dropping it cancels their runs.
pub(crate) type Generation = BoxStream<'static, Result<(usize, Token)>>;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Several(Vec<String>),
}

impl Sampling {
    /// `temperature` is the protocol's default.
    pub fn take(parameters: &mut Parameters, temperature: f32) -> Result<Sampling> {
        let stops = match parameters.take("stop")? {
            Some(Stops::One(stop)) => vec![stop],
            Some(Stops::Several(stops)) => stops,
            None => Vec::new(),
        };
        if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
            return Err(bad("stop", format_args!("expected up to {MOST_STOPS} strings of up to {LONGEST_STOP} bytes")));
        }
        let options = Options::new()
            .temperature(parameters.take("temperature")?.unwrap_or(temperature))
            .top_p(parameters.take("top_p")?.unwrap_or(1.0))
            // Clients write -1 or 0 for no limit.
            .top_k(parameters.take::<isize>("top_k")?.unwrap_or(0).max(0) as usize)
            .ignore_eos(parameters.flag("ignore_eos")?);
        let older = parameters.take("max_tokens")?;
        Ok(Sampling {
            max_tokens: parameters.take("max_completion_tokens")?.or(older),
            seed: parameters.take::<i128>("seed")?.map(|seed| seed as u64),
            options: stops.into_iter().fold(options, Options::stop_string),
        })
    }
}

impl Prompt {
    fn bytes(&self) -> usize {
        match self {
            Prompt::Text(text) => text.len(),
            Prompt::Ids(_) => 0,
            // A template puts some text around each message, however short.
            Prompt::Chat(messages) => messages.iter().map(|it| it.role.len() + it.content.len() + 32).sum(),
        }
    }
}

/// Starts `each` streams for every prompt.
pub(crate) async fn start(
    call: &Call,
    ticket: &mut Ticket,
    prompts: Vec<Prompt>,
    each: usize,
    sampling: Sampling,
) -> Result<Generation> {
    let decoder = ticket.model.decoder()?.clone();
    let most = ticket.entry.settings.max_new_tokens.get();
    let max_tokens = sampling.max_tokens.unwrap_or(most);
    if !(1..=most).contains(&max_tokens) {
        return Err(bad("max_tokens", format_args!("expected 1 to {most}, which is the model's max_new_tokens")));
    }
    let (bytes, most_kb) =
        (prompts.iter().map(Prompt::bytes).sum::<usize>(), call.server.settings.limits.prompt_kb.get());
    if bytes.div_ceil(1 << 10) > most_kb {
        return Err(Kind::TooLarge.error(format_args!("the prompt is over {most_kb} KiB, which is limits.prompt_kb")));
    }
    let tokenize = move |prompt| match prompt {
        Prompt::Text(text) => decoder.folder.encode(&text),
        Prompt::Ids(ids) => Ok(ids),
        Prompt::Chat(messages) => decoder.folder.chat(&messages),
    };
    let tokenize_all = move || prompts.into_iter().map(tokenize).collect::<Result<Vec<_>, _>>().map_err(invalid);
    let prompts = call.server.compute.run(bytes <= LIGHT_TEXT, tokenize_all).await?;

    // How soon a stream answers tells of the other prompts whose starts it has taken over.
    let options = sampling.options.max_tokens(max_tokens).prefix_scope(call.scope.name());
    let mut streams = Vec::new();
    for (index, prompt) in prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, each)).enumerate() {
        let seed = sampling.seed.map(|seed| seed.wrapping_add((index % each) as u64));
        let options = seed.into_iter().fold(options.clone(), Options::seed);
        let tokens = decoder.generator.generate(&prompt[..], &options)?;
        streams.push(tokens.map_ok(move |token| (index, token)).map_err(Error::from));
    }
    ticket.usage.rows = streams.len();
    ticket.usage.prompt_tokens = prompts.iter().map(Vec::len).sum();
    // The wait for pages has no other limit.
    let (mut tokens, time_left) = (select_all(streams).boxed(), ticket.time_left());
    let all = async move {
        let first = tokio::time::timeout(time_left, tokens.next()).await;
        let first = first.map_err(|_| Kind::Deadline.error("no token has come within the model's timeout_ms"))?;
        Ok::<_, Error>(stream::iter(first).chain(tokens))
    };
    Ok(stream::once(all).try_flatten().boxed())
}
