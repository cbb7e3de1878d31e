//! `ringmail generate`.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::select_all;
use ringmail::Engine;
use ringmail_generate::{Folder, Generator, Message, Options, Tokens};
use serde_json::json;

use crate::failure::{Outcome, failed, refused};
use crate::flags::GenerateFlags;
use crate::load::engine_builder;
use crate::terminal::{Progress, printable, write_json};

/// A prompt's run and a token's run each come once before the timing.
const WARM_UP_TOKENS: usize = 2;

/// What the streams have given.
struct Written {
    ids: Vec<Vec<u32>>,
    texts: Vec<String>,
    /// Until each prompt had its first token.
    reading: Duration,
    /// From then on, and how many tokens came in that time.
    writing: (Duration, usize),
}

pub fn generate(flags: &GenerateFlags, out: &mut impl Write) -> Outcome {
    let folder = Folder::open(&flags.folder).map_err(refused)?;
    let folder = flags.model.iter().fold(folder, Folder::with_model);
    let (prompts, options) = (prompts(flags, &folder)?, options(flags));
    let engine = engine_builder(&flags.engine)?.build().map_err(refused)?;
    let generator = load(flags, &engine, &folder)?;
    let start = |options: &Options| {
        let start_one = |(number, prompt): (usize, &Vec<u32>)| {
            generator.generate(&prompt[..], options).map_err(|why| refused(about(number, prompts.len(), why)))
        };
        prompts.iter().enumerate().map(start_one).collect::<Outcome<Vec<_>>>()
    };
    let streams = start(&options)?;

    if flags.json {
        follow(&engine, start(&options.max_tokens(WARM_UP_TOKENS))?, |_| Ok(()))?;
        let Written { ids, texts, reading, writing } = follow(&engine, streams, |_| Ok(()))?;
        let rate = |(time, count): (Duration, usize)| (count > 0).then(|| count as f64 / time.as_secs_f64());
        let read = rate((reading, prompts.iter().map(Vec::len).sum()));
        write_json(
            out,
            &json!({ "ids": ids, "texts": texts, "prompt_tokens_per_s": read, "tokens_per_s": rate(writing) }),
        )?;
    } else if flags.prompt.is_some() {
        follow(&engine, streams, |text| Ok(write!(out, "{}", shown(text)).and_then(|()| out.flush())?))?;
        writeln!(out)?;
    } else {
        follow(&engine, streams, |_| Ok(()))?.ids.iter().try_for_each(|ids| writeln!(out, "{ids:?}"))?;
    }
    Ok(())
}

/// A model's text may lay itself out, but must not steer the terminal.
fn shown(text: &str) -> String {
    let show = |piece: &str| {
        let plain = piece.trim_end_matches(['\n', '\t']);
        format!("{}{}", printable(plain), &piece[plain.len()..])
    };
    text.split_inclusive(['\n', '\t']).map(show).collect()
}

fn about(number: usize, count: usize, why: ringmail_generate::Error) -> String {
    if count == 1 { why.to_string() } else { format!("prompt {number}: {why}") }
}

fn prompts(flags: &GenerateFlags, folder: &Folder) -> Outcome<Vec<Vec<u32>>> {
    let Some(text) = &flags.prompt else { return flags.ids.as_deref().map_or(Ok(Vec::new()), read_ids) };
    let prompt = if flags.chat { folder.chat(&[Message::user(text)]) } else { folder.encode(text) };
    Ok(vec![prompt.map_err(refused)?])
}

fn read_ids(path: &Path) -> Outcome<Vec<Vec<u32>>> {
    let text = std::fs::read(path).map_err(|why| refused(format!("cannot read {}: {why}", path.display())))?;
    serde_json::from_slice(&text).map_err(|why| {
        refused(format!("cannot read {} as a list of prompts, each a list of token ids: {why}", path.display()))
    })
}

fn options(flags: &GenerateFlags) -> Options {
    let options = Options::new().max_tokens(flags.new).ignore_eos(flags.ignore_eos);
    flags
        .stop
        .iter()
        .fold(options, Options::stop_string)
        .temperature(flags.temperature)
        .top_k(flags.top_k)
        .top_p(flags.top_p)
}

fn load(flags: &GenerateFlags, engine: &Engine, folder: &Folder) -> Outcome<Generator> {
    let _progress = Progress::start(format!("loading {}", flags.folder.display()), None);
    let loading = Generator::load_with(engine, folder, |load| {
        let load = flags.place.into_iter().fold(load, ringmail::Load::place).replicas(&flags.replica);
        flags.precision.into_iter().fold(load, ringmail::Load::precision)
    });
    engine.block_on(loading).map_err(refused)
}

/// Takes all streams to their ends together, and gives `show` each piece of text.
fn follow(engine: &Engine, streams: Vec<Tokens>, mut show: impl FnMut(&str) -> Outcome) -> Outcome<Written> {
    let (count, start) = (streams.len(), engine.now());
    let mut all = select_all((0..).zip(streams).map(|(number, tokens)| tokens.map(move |token| (number, token))));
    let (ids, texts) = (vec![Vec::new(); count], vec![String::new(); count]);
    let mut written = Written { ids, texts, reading: Duration::ZERO, writing: (Duration::ZERO, 0) };
    while let Some((number, token)) = engine.block_on(all.next()) {
        let (token, elapsed) = (token.map_err(|why| failed(about(number, count, why)))?, engine.now() - start);
        if written.ids[number].is_empty() {
            (written.reading, written.writing) = (elapsed, (Duration::ZERO, 0));
        } else {
            written.writing = (elapsed - written.reading, written.writing.1 + 1);
        }
        show(&token.text)?;
        written.ids[number].push(token.id);
        written.texts[number] += &token.text;
    }
    Ok(written)
}
