//! A model that reads text, and gives its embedding or a score.

use std::borrow::Cow;
use std::path::Path;

use ringmail::{Net, Outputs, Run};
use serde_json::Value;

use super::folder::{TOKENIZER, read_json};
use super::padding::{IDS, feed, floats, takes_tokens};
use super::pooling::Pooling;
use super::signature::{Port, Signature};
use super::tokenizer::{Cut, Tokenizer, Tokens};
use crate::error::{Result, invalid};
use crate::settings::{Count, ModelSettings};

const SCORES: &str = "logits";
/// For a folder that does not say.
const USUAL_LENGTH: usize = 512;
/// Transformers writes a huge number where there is no limit.
const LONGEST: u64 = 1 << 24;
/// These count positions from 2, so their tables have two more rows than they take tokens.
const OFFSET_POSITIONS: [&str; 4] = ["roberta", "xlm-roberta", "camembert", "mpnet"];

pub(crate) struct Encoder {
    tokenizer: Tokenizer,
    inputs: Vec<Port>,
    /// The only length that the model takes, if it has one.
    fixed_length: Option<usize>,
    /// What Sentence Transformers puts before each text.
    prompt: String,
    is_lower_case: bool,
    pooling: Result<Pooling, String>,
    gives_scores: bool,
}

fn length(value: &Value) -> Option<usize> {
    value.as_u64().filter(|length| (1..=LONGEST).contains(length)).map(|length| length as usize)
}

/// The most tokens that a folder's `config.json` and `tokenizer_config.json` allow.
fn stated_length(folder: &Path) -> Result<Option<usize>> {
    let (model, tokenizer) =
        (read_json(&folder.join("config.json"))?, read_json(&folder.join("tokenizer_config.json"))?);
    let offset = if OFFSET_POSITIONS.iter().any(|name| model["model_type"] == *name) { 2 } else { 0 };
    let positions = length(&model["max_position_embeddings"]).map(|positions| positions.saturating_sub(offset));
    Ok(positions.into_iter().chain(length(&tokenizer["model_max_length"])).min())
}

impl Encoder {
    /// Why the model is no encoder, if it is none.
    pub(super) fn misfit(folder: &Path, signature: &Signature) -> Option<String> {
        if !folder.join(TOKENIZER).exists() {
            Some(format!("its folder has no {TOKENIZER}"))
        } else if let Some(port) = signature.inputs.iter().find(|port| !takes_tokens(port)) {
            Some(format!("a tokenizer cannot fill its input `{}`", port.name))
        } else {
            signature.input(IDS).is_none().then(|| format!("it has no input `{IDS}`"))
        }
    }

    pub(super) fn read(folder: &Path, signature: &Signature, settings: &ModelSettings) -> Result<Encoder> {
        let sentences = read_json(&folder.join("sentence_bert_config.json"))?;
        let prompts = read_json(&folder.join("config_sentence_transformers.json"))?;
        let prompt = prompts["default_prompt_name"].as_str().and_then(|name| prompts["prompts"][name].as_str());
        let prompt = prompt.unwrap_or_default().to_string();
        let fixed_length = signature.input(IDS).and_then(|ids| ids.fixed(1));
        let stated = settings.max_length.map(Count::get).or(length(&sentences["max_seq_length"]));
        let max_length = stated.or(stated_length(folder)?).into_iter().chain(fixed_length).min();
        let is_one_score = |port: &Port| port.rank().is_none_or(|rank| rank <= 2) && port.fixed(1).unwrap_or(1) == 1;
        Ok(Encoder {
            tokenizer: Tokenizer::read(&folder.join(TOKENIZER), max_length.unwrap_or(USUAL_LENGTH))?,
            inputs: signature.inputs.clone(),
            fixed_length,
            is_lower_case: sentences["do_lower_case"] == true,
            pooling: Pooling::read(folder, signature, settings, !prompt.is_empty())?,
            prompt,
            gives_scores: signature.output(SCORES).is_some_and(is_one_score),
        })
    }

    fn pooling(&self) -> Result<&Pooling> {
        self.pooling.as_ref().map_err(|why| invalid(format_args!("this model gives no embeddings, as {why}")))
    }

    pub fn check_embeds(&self) -> Result<()> {
        self.pooling().map(drop)
    }

    pub fn check_ranks(&self) -> Result<()> {
        let refusal = || invalid(format_args!("this model cannot rank, as it has no output `{SCORES}` with one score"));
        self.gives_scores.then_some(()).ok_or_else(refusal)
    }

    /// The tokens that Sentence Transformers would embed for a text.
    pub fn tokenize(&self, text: &str, cut: Cut) -> Result<Tokens> {
        let text = if self.prompt.is_empty() { Cow::from(text) } else { format!("{}{text}", self.prompt).into() };
        let text = if self.is_lower_case { text.to_lowercase().into() } else { text };
        self.tokenizer.encode(&text, None, cut)
    }

    pub fn tokenize_pair(&self, query: &str, text: &str, cut: Cut) -> Result<Tokens> {
        self.tokenizer.encode(query, Some(text), cut)
    }

    /// For a caller that has tokenized its text itself.
    pub fn take_ids(&self, ids: Vec<u32>, cut: Cut) -> Result<Tokens> {
        self.tokenizer.fit(Tokens { ids, types: Vec::new() }, cut)
    }

    /// Each text is a run of its own, so that it gets the answer that it would get alone. The engine gathers them.
    pub fn run<'a>(&self, net: &'a Net, Tokens { ids, types }: &Tokens) -> Result<Run<'a>> {
        feed(net.run(), &self.inputs, ids, types, self.fixed_length.unwrap_or(ids.len()))
    }

    pub fn embedding(&self, outputs: &Outputs, tokens: &Tokens) -> Result<Vec<f32>> {
        self.pooling()?.apply(outputs, tokens.ids.len())
    }

    pub fn score(&self, outputs: &Outputs, _: &Tokens) -> Result<f32> {
        match *floats(outputs.tensor(SCORES)?)? {
            [score] => Ok(score),
            ref scores => Err(invalid(format_args!("this model gives {} scores, and ranking needs one", scores.len()))),
        }
    }
}
