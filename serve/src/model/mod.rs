//! One loaded version of a model. Nothing here knows a protocol.

mod encoder;
mod folder;
mod options;
mod padding;
mod pooling;
mod signature;
mod tokenizer;

use std::path::Path;
use std::time::{Duration, SystemTime};

pub(crate) use encoder::Encoder;
use folder::{Files, TOKENIZER};
use padding::Padding;
pub(crate) use padding::floats;
use ringmail::{Engine, Graph, Health, Net};
use ringmail_generate::{Folder, Generator};
pub(crate) use signature::{Port, Signature};
pub(crate) use tokenizer::{Cut, Tokens};

use crate::compute::apart;
use crate::error::{Result, invalid};
use crate::settings::ModelSettings;

pub(crate) struct Model {
    pub net: Net,
    pub signature: Signature,
    /// The most rows that requests are gathered into, if they are.
    pub max_batch: Option<usize>,
    pub text: Text,
    pub loaded: SystemTime,
}

/// What a model can do with text.
pub(crate) enum Text {
    Encoder(Box<Encoder>),
    Decoder(Decoder),
    /// Nothing, for this reason.
    None(String),
}

#[derive(Clone)]
pub(crate) struct Decoder {
    pub generator: Generator,
    pub folder: Folder,
}

impl Model {
    pub async fn load(engine: &Engine, name: &str, path: &Path, settings: &ModelSettings) -> Result<Model> {
        let (path, file) = (path.to_owned(), settings.file.clone());
        let files = apart(move || Files::find(&path, file.as_deref())).await?;
        if let Some(folder) =
            files.folder.clone().filter(|folder| settings.state.is_empty() && folder.join(TOKENIZER).exists())
            && is_decoder(engine, &files.model).await?
        {
            let file = std::path::absolute(&files.model).map_err(invalid)?;
            let folder = apart(move || Ok(Folder::open(folder)?.with_model(file))).await?;
            let generator = Generator::load_with(engine, &folder, |load| options::decoder(engine, load, settings));
            let generator = generator.await?;
            let (net, text) = (generator.net().clone(), Text::Decoder(Decoder { generator, folder }));
            return Ok(Model {
                net,
                signature: Signature::of_decoder(),
                max_batch: None,
                text,
                loaded: SystemTime::now(),
            });
        }

        let mut model = Model::of_tensors(engine, name, &files.model, settings).await?;
        if let Some(folder) = files.folder {
            let (signature, settings) = (model.signature.clone(), settings.clone());
            model.text = match Encoder::misfit(&folder, &signature) {
                Some(why) => Text::None(why),
                None => Text::Encoder(Box::new(apart(move || Encoder::read(&folder, &signature, &settings)).await?)),
            };
        }
        Ok(model)
    }

    async fn of_tensors(engine: &Engine, name: &str, file: &Path, settings: &ModelSettings) -> Result<Model> {
        let open = async || -> Result<Graph> {
            let graph = engine.open(file).await?.with_name(name);
            Ok(if let Some(init) = &settings.init { graph.with_init(engine.open(init).await?) } else { graph })
        };
        let mut graph = open().await?;
        let declared = Signature::declared(&graph);
        let batching = options::batching(&declared, settings);
        let max_batch = batching.as_ref().map(|_| settings.max_batch.get());
        let load = |graph, batching| options::tensors(engine, engine.load(graph), &declared, settings, batching);
        let net = 'loaded: {
            if let Some((batching, padding)) = batching.clone().zip(Padding::of(&declared)) {
                let batching = padding.apply(batching.max_elements(options::batch_tokens(engine, settings)), &declared);
                match load(graph, Some(batching))?.await {
                    Ok(net) if net.plan().is_unpadded() || padding.is_harmless(&net, &declared).await => {
                        break 'loaded net;
                    }
                    _ => {
                        tracing::info!(model = name, "it cannot be padded, so only requests of one length share a run")
                    }
                }
                graph = open().await?;
            }
            load(graph, batching)?.await?
        };
        let signature = declared.of_net(&net, &settings.state);
        let text = Text::None("it was named by its file, and not by a folder with a tokenizer.json".into());
        Ok(Model { net, signature, max_batch, text, loaded: SystemTime::now() })
    }

    /// Why it cannot run, if it cannot.
    pub fn trouble(&self, engine: &Engine) -> Option<String> {
        // Of replicas, the plan shows just one.
        let plan = (self.net.health() == Health::Down).then(|| self.net.plan())?;
        let devices = engine.devices();
        let mut used = devices.iter().filter(|info| plan.summary().iter().any(|part| part.device == info.device()));
        let lost = used.find_map(|info| Some(format!("{} was lost: {}", info.device(), info.why_lost()?)));
        lost.or_else(|| Some("a host that it needs is down".into()))
    }

    pub fn encoder(&self) -> Result<&Encoder> {
        match &self.text {
            Text::Encoder(encoder) => Ok(encoder),
            Text::Decoder(_) => Err(invalid("this model generates text, and neither embeds nor ranks it")),
            Text::None(why) => Err(invalid(format_args!("this model takes no text, as {why}"))),
        }
    }

    pub fn decoder(&self) -> Result<&Decoder> {
        match &self.text {
            Text::Decoder(decoder) => Ok(decoder),
            _ => Err(invalid(
                "this model cannot generate text; that needs the folder of a decoder, with its tokenizer, exported with its past",
            )),
        }
    }

    /// When it was loaded, since 1970.
    pub fn created(&self) -> Duration {
        self.loaded.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }
}

async fn is_decoder(engine: &Engine, file: &Path) -> Result<bool> {
    let info = engine.inspect(file).await?;
    let has_input = |start: &str| info.inputs().any(|input| input.name().starts_with(start));
    Ok(has_input("past_key_values.")
        && !has_input("encoder_")
        && info.outputs().any(|output| output.name() == "logits"))
}
