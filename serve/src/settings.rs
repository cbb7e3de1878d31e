//! The server's settings, and each model's. `configs/serve.toml` explains each key.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use ringmail::{Device, Precision};
use serde::{Deserialize, Deserializer};

use crate::error::{Error, Result, in_file, invalid};
use crate::keys::Keys;

const LONGEST_NAME: usize = 200;

/// What a server offers, to whom, and within what limits. `configs/serve.toml` explains each key.
///
/// ```
/// let settings: ringmail_serve::Settings = "[models.embed]\npath = 'minilm'\npooling = 'mean'".parse()?;
/// let settings = settings.model("chat", "smollm2").api_key("a long random string");
/// # Ok::<(), ringmail_serve::Error>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Settings {
    pub(crate) api_keys_file: Option<PathBuf>,
    pub(crate) insecure: bool,
    pub(crate) load_by_request: bool,
    pub(crate) repository: Option<PathBuf>,
    pub(crate) tls: Option<Tls>,
    pub(crate) limits: Limits,
    pub(crate) models: BTreeMap<String, ModelSettings>,
    #[serde(skip)]
    pub(crate) keys: Keys,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// A count that cannot be zero, nor so large that sums of such counts overflow.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(transparent)]
pub(crate) struct Count(NonZero<u32>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    pub connections: Count,
    pub body_mb: Count,
    pub text_body_mb: Count,
    pub all_bodies_mb: Count,
    pub prompt_kb: Count,
    pub texts: Count,
    pub client_timeout_ms: Count,
    pub drain_timeout_ms: Count,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ModelSettings {
    pub path: Option<PathBuf>,
    pub file: Option<PathBuf>,
    pub init: Option<PathBuf>,
    pub place: Option<Device>,
    #[serde(deserialize_with = "precision")]
    pub precision: Option<Precision>,
    pub max_requests: Count,
    pub timeout_ms: Count,
    pub max_runs: Option<Count>,
    pub max_batch: Count,
    pub max_batch_tokens: Option<Count>,
    pub max_delay_us: u32,
    pub max_length: Option<Count>,
    pub pooling: Option<Mode>,
    pub normalize: Option<bool>,
    pub max_new_tokens: Count,
    pub pages_mb: Count,
    pub state: Vec<StateSettings>,
    pub max_sequences: Count,
    pub sequence_idle_ms: Count,
}

/// How the vectors of a text's tokens become one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Mode {
    Cls,
    Max,
    Mean,
    #[serde(alias = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    #[serde(alias = "weightedmean")]
    WeightedMean,
    #[serde(alias = "lasttoken")]
    LastToken,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StateSettings {
    pub input: String,
    pub output: String,
    pub row_axis: Option<usize>,
    pub append_axis: Option<usize>,
    #[serde(default)]
    pub set_once: bool,
}

fn precision<'de, D: Deserializer<'de>>(text: D) -> Result<Option<Precision>, D::Error> {
    String::deserialize(text)?.parse().map(Some).map_err(serde::de::Error::custom)
}

impl Count {
    const fn new(count: u32) -> Count {
        Count(NonZero::new(count).expect("a default is not zero"))
    }

    pub fn get(self) -> usize {
        self.0.get() as usize
    }

    /// The bytes in this many mebibytes.
    pub fn mb(self) -> usize {
        self.get().saturating_mul(1 << 20)
    }

    pub fn ms(self) -> Duration {
        Duration::from_millis(self.0.get().into())
    }
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            connections: Count::new(4096),
            body_mb: Count::new(64),
            text_body_mb: Count::new(4),
            all_bodies_mb: Count::new(1024),
            prompt_kb: Count::new(1024),
            texts: Count::new(2048),
            client_timeout_ms: Count::new(30_000),
            drain_timeout_ms: Count::new(25_000),
        }
    }
}

impl Default for ModelSettings {
    fn default() -> ModelSettings {
        ModelSettings {
            path: None,
            file: None,
            init: None,
            place: None,
            precision: None,
            max_requests: Count::new(256),
            timeout_ms: Count::new(60_000),
            max_runs: None,
            max_batch: Count::new(32),
            max_batch_tokens: None,
            max_delay_us: 0,
            max_length: None,
            pooling: None,
            normalize: None,
            max_new_tokens: Count::new(2048),
            pages_mb: Count::new(4096),
            state: Vec::new(),
            max_sequences: Count::new(1024),
            sequence_idle_ms: Count::new(60_000),
        }
    }
}

/// A name goes into paths of URLs, into headers and into logs, so it is kept plain.
pub(crate) fn is_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/@+".contains(&byte);
    (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_plain) && !name.starts_with(['.', '/'])
}

impl Settings {
    /// Reads a TOML file. Relative paths in it start at its folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Settings> {
        let path = path.as_ref();
        let text = std::fs::read_to_string(path).map_err(|why| in_file(path, why))?;
        let mut settings: Settings = text.parse().map_err(|why| in_file(path, why))?;
        let Settings { api_keys_file, repository, tls, models, .. } = &mut settings;
        let of_models = models.values_mut().flat_map(|model| model.path.iter_mut().chain(&mut model.init));
        let of_tls = tls.iter_mut().flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        for named in api_keys_file.iter_mut().chain(repository).chain(of_tls).chain(of_models) {
            *named = path.with_file_name("").join(&named);
        }
        Ok(settings)
    }

    /// Serves the model in this file or folder. Any settings that a file has given for the name still hold.
    pub fn model(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Settings {
        self.models.entry(name.into()).or_default().path = Some(path.into());
        self
    }

    /// Lets in those who send this key. Once there is any, only the checks of health are open to others.
    pub fn api_key(mut self, key: impl Into<String>) -> Settings {
        self.keys.add(key.into());
        self
    }

    /// Lets the server listen beyond loopback, and answer web pages, with no API key.
    pub fn insecure(self, is_on: bool) -> Settings {
        Settings { insecure: is_on, ..self }
    }

    /// Lets clients load and unload the models that the settings name, and those in their `repository`.
    pub fn load_by_request(self, is_on: bool) -> Settings {
        Settings { load_by_request: is_on, ..self }
    }

    /// Reads the file of keys, and checks what no single key of the settings shows.
    pub(crate) fn complete(mut self) -> Result<Settings> {
        if let Some(path) = &self.api_keys_file {
            self.keys.read(path)?;
        }
        self.keys.check()?;
        if let Some(folder) = &self.repository {
            folder.read_dir().map_err(|why| in_file(folder, why))?;
        }
        for (name, model) in &self.models {
            if !is_name(name) {
                let expected = format!("up to {LONGEST_NAME} letters, digits and any of ._-:/@+, with no . or / first");
                return Err(invalid(format_args!("{name:?} cannot name a model; expected {expected}")));
            }
            if model.path.is_none() && self.repository.is_none() {
                return Err(invalid(format_args!("the model `{name}` has settings, but no path")));
            }
        }
        if self.models.is_empty() && !(self.load_by_request && self.repository.is_some()) {
            return Err(invalid("there is nothing to serve; name a model and its path"));
        }
        if self.limits.body_mb.get().max(self.limits.text_body_mb.get()) > self.limits.all_bodies_mb.get() {
            return Err(invalid("limits.all_bodies_mb must be at least limits.body_mb and limits.text_body_mb"));
        }
        Ok(self)
    }
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Settings> {
        toml::from_str(text).map_err(invalid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_in_configs_has_the_defaults() {
        let settings = Settings::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../configs/serve.toml")).unwrap();
        assert_eq!(settings.limits, Limits::default());
        for model in settings.models.into_values() {
            let own = ModelSettings { path: None, pooling: None, normalize: None, state: Vec::new(), ..model };
            assert_eq!(own, ModelSettings::default());
        }
    }
}
