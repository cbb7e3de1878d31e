//! Generating with a tiny decoder, whose greedy tokens ONNX Runtime has recorded.

mod pages;

use std::fs;
use std::path::Path;

use futures_util::future::join_all;
use futures_util::{FutureExt, TryStreamExt};
use ringmail::{Device, Engine, ErrorKind, Load};
use ringmail_generate::{End, Folder, Generator, Message, Options, Result, Token, Tokens};
use tempfile::TempDir;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/decoder");
const EOS: u32 = 1;

fn recorded(name: &str) -> Vec<Vec<u32>> {
    serde_json::from_slice(&fs::read(Path::new(DATA).join(name)).unwrap()).unwrap()
}

fn twelve() -> Options {
    Options::new().max_tokens(12).ignore_eos(true)
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

fn text(tokens: &[Token]) -> String {
    tokens.iter().map(|token| &*token.text).collect()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "expected {words:?} in {error:?}");
}

/// A folder with only these of the decoder's files.
fn copy_of(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    names.iter().for_each(|name| _ = fs::copy(Path::new(DATA).join(name), folder.path().join(name)).unwrap());
    folder
}

struct Rig {
    engine: Engine,
    folder: Folder,
    generator: Generator,
}

impl Rig {
    fn new() -> Rig {
        Rig::on(Folder::open(DATA).unwrap(), Device::CPU).unwrap()
    }

    fn on(folder: Folder, device: Device) -> Result<Rig> {
        Rig::with(folder, |load| load.place(device))
    }

    fn with(folder: Folder, options: impl FnOnce(Load) -> Load) -> Result<Rig> {
        let engine = Engine::builder().simulate_gpus(1).virtual_time(true).seed(1).build()?;
        let generator = engine.block_on(Generator::load_with(&engine, &folder, options))?;
        Ok(Rig { engine, folder, generator })
    }

    fn rest(&self, tokens: &mut Tokens) -> Vec<Token> {
        self.engine.block_on(tokens.try_collect()).unwrap()
    }

    fn all(&self, prompt: &[u32], options: &Options) -> Vec<Token> {
        self.rest(&mut self.generator.generate(prompt, options).unwrap())
    }
}

#[test]
fn prompts_that_start_together_get_the_tokens_that_they_get_alone() {
    for (model, device) in
        ["model.onnx", "positions.onnx"].into_iter().flat_map(|it| [(it, Device::CPU), (it, Device::gpu(0))])
    {
        let rig = Rig::on(Folder::open(DATA).unwrap().with_model(model), device).unwrap();
        for chunk_len in [3, 256] {
            let start = |prompt: Vec<u32>| rig.generator.generate(prompt, &twelve().chunk_len(chunk_len)).unwrap();
            let streams = recorded("prompts.json").into_iter().map(|prompt| start(prompt).try_collect::<Vec<_>>());
            let got = Vec::from_iter(rig.engine.block_on(join_all(streams)).into_iter().map(|it| ids(&it.unwrap())));
            assert_eq!(got, recorded("greedy.json"), "{model} on {device} in chunks of {chunk_len}");
        }
    }
}

#[test]
fn the_pieces_of_text_add_up_to_that_of_all_tokens() {
    let rig = Rig::new();
    let prompt = rig.folder.encode("a café").unwrap();
    for seed in 0..12 {
        let tokens = rig.all(&prompt, &twelve().max_tokens(30).temperature(50.0).seed(seed));
        assert_eq!(text(&tokens), rig.folder.decode(&ids(&tokens)).unwrap());
    }
}

#[test]
fn a_seed_fixes_the_draws() {
    let (rig, warm) = (Rig::new(), twelve().temperature(2.0).top_k(20).top_p(0.95));
    let [first, again, other] = [7, 7, 8].map(|seed| rig.all(&[5], &warm.clone().seed(seed)));
    assert!(first == again && first != other);
    assert_ne!(rig.all(&[5], &warm), rig.all(&[5], &warm));
}

#[test]
fn a_stream_ends_for_the_first_reason_that_it_meets() {
    let (rig, prompt) = (Rig::new(), &recorded("prompts.json")[2]);
    let (whole, end) = (rig.all(prompt, &twelve()), |tokens: &[Token]| tokens.last().unwrap().end.unwrap());
    assert_eq!(end(&whole), End::MaxTokens);
    assert_eq!(rig.all(prompt, &twelve().max_tokens(0)), []);

    let stopped = rig.all(prompt, &twelve().stop_token(whole[0].id));
    assert_eq!((ids(&stopped), text(&stopped), end(&stopped)), (ids(&whole[..1]), String::new(), End::StopToken));
    let stop = text(&whole[4..7]);
    let cut = rig.all(prompt, &twelve().stop_string(&stop));
    assert_eq!((&*text(&cut), end(&cut)), (text(&whole).split(&stop).next().unwrap(), End::StopString));

    let full = rig.all(&[4; 46], &twelve());
    assert_eq!((full.len(), end(&full)), (3, End::Context));
    let mut drawn = (0..20).map(|seed| rig.all(prompt, &Options::new().temperature(50.0).seed(seed)));
    let ended = ids(&drawn.find(|tokens| end(tokens) == End::StopToken).unwrap());
    assert_eq!(ended.iter().position(|&id| id == EOS), Some(ended.len() - 1));
}

#[test]
fn a_fork_gives_what_a_new_stream_would() {
    let (rig, prompts) = (Rig::new(), recorded("prompts.json"));
    let mut first = rig.generator.generate(&prompts[2][..], &twelve()).unwrap();
    rig.rest(&mut first);
    for prompt in [[first.history(), &[3, 4]].concat(), first.history()[..9].into(), prompts[3].clone()] {
        assert_eq!(rig.rest(&mut first.fork(&prompt[..], &twelve()).unwrap()), rig.all(&prompt, &twelve()));
    }
}

#[test]
fn dropping_a_stream_ends_its_work_and_dropping_a_wait_loses_nothing() {
    let (rig, prompts) = (Rig::new(), recorded("prompts.json"));
    let [mut kept, mut dropped] = [2, 3].map(|number| rig.generator.generate(&prompts[number][..], &twelve()).unwrap());
    assert!(kept.next().now_or_never().is_none() && dropped.next().now_or_never().is_none());
    drop(dropped);
    assert_eq!(ids(&rig.rest(&mut kept)), recorded("greedy.json")[2]);
    rig.engine.block_on(rig.engine.sleep(std::time::Duration::from_secs(1)));
    assert_eq!([rig.engine.runs_in_flight(), rig.engine.runs_queued()], [0; 2]);
    drop(kept);
    assert_eq!(rig.generator.net().page_bytes(), 0);
}

#[test]
fn a_chat_follows_the_template() {
    let folder = Folder::open(DATA).unwrap();
    let chat = folder.chat(&[Message::user(" hi "), Message::assistant("ho")]).unwrap();
    assert_eq!(chat, folder.encode("<s>u:hi</s>a:ho</s>a:").unwrap());
    assert_fails(folder.chat(&[Message::system("")]), ErrorKind::BadInput, "no system messages");

    let endless = copy_of(&["tokenizer.json"]);
    assert_fails(Folder::open(&endless).unwrap().chat(&[]), ErrorKind::File, "has no chat template");
    let loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    fs::write(endless.path().join("chat_template.jinja"), loops).unwrap();
    assert_fails(Folder::open(&endless).unwrap().chat(&[]), ErrorKind::BadInput, "the chat template fails");
}

#[test]
fn bad_prompts_and_options_are_refused() {
    let rig = Rig::new();
    let refused = |prompt: &[u32], options, words| {
        assert_fails(rig.generator.generate(prompt, &options), ErrorKind::BadInput, words)
    };
    refused(&[], twelve(), "the prompt is empty");
    refused(&[2; 49], twelve(), "has 49 tokens, but the model's context holds 48");
    refused(&[2, 32], twelve(), "the token 32 at position 1, expected tokens below 32");
    refused(&[2], twelve().temperature(f32::NAN), "the temperature is NaN");
    refused(&[2], twelve().top_p(0.0), "top-p is 0");
    refused(&[2], twelve().chunk_len(0), "a chunk is 0");
    refused(&[2], twelve().stop_string(""), "a stop string is empty");
}

#[test]
fn only_text_needs_a_tokenizer() {
    let bare = copy_of(&["model.onnx", "genai_config.json"]);
    let rig = Rig::on(Folder::open(&bare).unwrap(), Device::CPU).unwrap();
    assert_eq!(ids(&rig.all(&recorded("prompts.json")[0], &twelve())), recorded("greedy.json")[0]);
    assert_fails(rig.folder.encode("a"), ErrorKind::File, "has no tokenizer; expected it in tokenizer.json");
    assert_fails(rig.generator.generate([2], &twelve().stop_string("a")), ErrorKind::File, "has no tokenizer");
}

#[test]
fn a_folder_without_a_decoder_says_so() {
    let (empty, load) = (copy_of(&[]), |path: &Path| Rig::on(Folder::open(path)?, Device::CPU).map(drop));
    assert_fails(load(empty.path()), ErrorKind::File, "has no model");
    assert_fails(load(&empty.path().join("absent")), ErrorKind::File, "absent");
    assert_fails(load(&Path::new(DATA).join("../encoder")), ErrorKind::BadNet, "the input `token_type_ids`");
    assert_fails(load(copy_of(&["model.onnx"]).path()), ErrorKind::BadNet, "[batch, heads, positions, features]");
    fs::write(empty.path().join("config.json"), "{").unwrap();
    assert_fails(load(empty.path()), ErrorKind::File, "config.json");
}
