//! Makes one vector of a text, as a folder of Sentence Transformers or the settings say.

use std::path::Path;

use ringmail::Outputs;
use serde::Deserialize;
use serde_json::Value;

use super::folder::read_json;
use super::padding::floats;
use super::signature::Signature;
use crate::error::{Kind, Result, in_file};
use crate::settings::{Mode, ModelSettings};

const POOLED: &str = "sentence_embedding";
const BY_TOKEN: [&str; 2] = ["token_embeddings", "last_hidden_state"];
/// The flags of a pooling module, in the order in which their results are joined.
const FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::Cls),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::MeanSqrtLen),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::LastToken),
];
/// The least length that a vector is divided by, as in PyTorch.
const EPSILON: f32 = 1e-12;

pub(super) struct Pooling {
    output: String,
    /// There are none if the output is pooled already.
    modes: Vec<Mode>,
    normalizes: bool,
}

/// What a folder's `modules.json` asks for.
#[derive(Default)]
struct Modules {
    modes: Vec<Mode>,
    normalizes: bool,
    /// A step that only the model itself can take, such as a dense layer.
    other: Option<String>,
}

impl Modules {
    fn read(folder: &Path, has_prompt: bool) -> Result<Modules> {
        let mut modules = Modules::default();
        for module in read_json(&folder.join("modules.json"))?.as_array().into_iter().flatten() {
            match module["type"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or_default() {
                "Transformer" => {}
                "Normalize" => modules.normalizes = true,
                "Pooling" => {
                    let path = folder.join(module["path"].as_str().unwrap_or_default()).join("config.json");
                    let config = read_json(&path)?;
                    modules.modes = modes(&config).map_err(|why| in_file(&path, why))?;
                    if modules.modes.is_empty() {
                        modules.other = Some(format!("a way of pooling that {} does not give", path.display()));
                    } else if has_prompt && config["include_prompt"] == false {
                        modules.other = Some("pooling without the prompt".into());
                    }
                }
                other => modules.other = Some(format!("a module `{other}`")),
            }
        }
        Ok(modules)
    }
}

fn modes(config: &Value) -> serde_json::Result<Vec<Mode>> {
    match &config["pooling_mode"] {
        Value::Null => Ok(FLAGS.iter().filter(|(flag, _)| config[flag] == true).map(|&(_, mode)| mode).collect()),
        several @ Value::Array(_) => Vec::deserialize(several),
        one => Mode::deserialize(one).map(|mode| vec![mode]),
    }
}

impl Pooling {
    /// The inner error says why the model gives no embeddings, which need not keep it from doing other things.
    pub fn read(
        folder: &Path,
        signature: &Signature,
        settings: &ModelSettings,
        has_prompt: bool,
    ) -> Result<Result<Pooling, String>> {
        let Modules { modes, normalizes, other } = Modules::read(folder, has_prompt)?;
        let normalizes = settings.normalize.unwrap_or(normalizes);
        let modes = settings.pooling.map(|mode| vec![mode]).or(other.is_none().then_some(modes)).unwrap_or_default();
        let named = BY_TOKEN.iter().find_map(|name| signature.output(name));
        let by_token = named.or_else(|| signature.outputs.iter().find(|port| port.rank() == Some(3)));
        Ok(match (by_token, signature.output(POOLED), other) {
            (Some(port), ..) if !modes.is_empty() => Ok(Pooling { output: port.name.clone(), modes, normalizes }),
            (_, Some(_), _) if settings.pooling.is_none() => {
                Ok(Pooling { output: POOLED.into(), modes: Vec::new(), normalizes })
            }
            (None, ..) => Err("it has no output with a vector for each token".into()),
            (.., Some(other)) => Err(format!(
                "its modules.json asks for {other}; export it with the output `{POOLED}`, or give the setting `pooling`"
            )),
            _ => Err(format!(
                "it has no modules.json and no output `{POOLED}`; give the setting `pooling`, such as \"mean\""
            )),
        })
    }

    /// The embedding of one text of so many tokens.
    pub fn apply(&self, outputs: &Outputs, tokens: usize) -> Result<Vec<f32>> {
        let tensor = outputs.tensor(&self.output)?;
        let values = floats(tensor)?;
        let mut vector = match (tensor.shape(), self.modes.is_empty()) {
            ([1, _], true) => values.into_owned(),
            (&[1, len, width], false) if len >= tokens && width > 0 => {
                self.modes.iter().flat_map(|&mode| pool(mode, &values[..tokens * width], width)).collect()
            }
            (shape, _) => {
                let output = &self.output;
                return Err(Kind::Internal.error(format_args!("`{output}` is {shape:?} for a text of {tokens} tokens")));
            }
        };
        if self.normalizes {
            let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(EPSILON);
            vector.iter_mut().for_each(|value| *value /= length);
        }
        Ok(vector)
    }
}

/// `values` has a vector for each of one or more tokens.
fn pool(mode: Mode, values: &[f32], width: usize) -> Vec<f32> {
    let count = (values.len() / width) as f32;
    let sum = |weight: fn(usize) -> f32, divisor: f32| {
        let mut sums = vec![0.0f32; width];
        for (position, token) in values.chunks(width).enumerate() {
            let weight = weight(position);
            sums.iter_mut().zip(token).for_each(|(sum, value)| *sum += weight * value);
        }
        sums.into_iter().map(|sum| sum / divisor).collect()
    };
    // Unlike `f32::max`, this keeps a NaN.
    let larger = |most: f32, &value: &f32| if value > most || value.is_nan() { value } else { most };
    match mode {
        Mode::Cls => values[..width].into(),
        Mode::LastToken => values[values.len() - width..].into(),
        Mode::Max => (0..width).map(|at| values[at..].iter().step_by(width).fold(f32::NEG_INFINITY, larger)).collect(),
        Mode::Mean => sum(|_| 1.0, count),
        Mode::MeanSqrtLen => sum(|_| 1.0, count.sqrt()),
        Mode::WeightedMean => sum(|position| (position + 1) as f32, count * (count + 1.0) / 2.0),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_mode_pools_as_its_name_says() {
        let tokens = [1.0, -8.0, 4.0, -2.0, 1.0, -4.0, 2.0, -6.0];
        assert_eq!(pool(Mode::Cls, &tokens, 2), [1.0, -8.0]);
        assert_eq!(pool(Mode::LastToken, &tokens, 2), [2.0, -6.0]);
        assert_eq!(pool(Mode::Max, &tokens, 2), [4.0, -2.0]);
        assert_eq!(pool(Mode::Mean, &tokens, 2), [2.0, -5.0]);
        assert_eq!(pool(Mode::MeanSqrtLen, &tokens, 2), [4.0, -10.0]);
        assert_eq!(pool(Mode::WeightedMean, &tokens, 2), [2.0, -4.8]);
        assert!(pool(Mode::Max, &[f32::NAN, 1.0], 1)[0].is_nan());
    }

    #[test]
    fn a_pooling_module_may_have_flags_or_names() {
        let flags =
            json!({"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true, "pooling_mode_lasttoken": false});
        assert_eq!(modes(&flags).unwrap(), [Mode::Cls, Mode::Mean]);
        assert_eq!(modes(&json!({"pooling_mode": "lasttoken"})).unwrap(), [Mode::LastToken]);
        assert_eq!(modes(&json!({"pooling_mode": ["mean", "max"]})).unwrap(), [Mode::Mean, Mode::Max]);
        assert!(modes(&json!({"pooling_mode": "median"})).is_err());
    }
}
