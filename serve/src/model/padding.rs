//! Lets texts of different lengths share a run, if the model hides the padding with a mask.

use ringmail::{Batching, DType, Net, Outputs, Run, Tensor};

use super::signature::{Port, Signature};
use crate::error::Result;

pub(super) const IDS: &str = "input_ids";
pub(super) const MASK: &str = "attention_mask";
const TYPES: &str = "token_type_ids";
const POSITIONS: &str = "position_ids";
const TOKEN_AXIS: usize = 1;

/// Tokens that any vocabulary has, and the length to which they are padded.
const SAMPLE: ([u32; 3], usize) = ([4, 5, 6], 7);
/// How far sums in another order may move a result, as a share of the output's largest.
const ROUNDING: f32 = 5e-3;

/// Whether an input is one of those that a tokenizer fills.
pub(super) fn takes_tokens(port: &Port) -> bool {
    [IDS, MASK, TYPES, POSITIONS].contains(&&*port.name) && port.rank().is_none_or(|rank| rank == 2)
}

/// Gives a run one text, with zeros after it up to `len`.
pub(super) fn feed<'a>(mut run: Run<'a>, inputs: &[Port], ids: &[u32], types: &[u32], len: usize) -> Result<Run<'a>> {
    for port in inputs {
        let number = |at: usize| match &*port.name {
            _ if at >= ids.len() => 0,
            IDS => ids[at],
            MASK => 1,
            TYPES => types.get(at).copied().unwrap_or(0),
            _ => at as u32,
        };
        let row = (0..len).map(number);
        let tensor = match port.dtype {
            Some(DType::I32) => Tensor::new([1, len], row.map(|number| number as i32).collect()),
            Some(DType::F32) => Tensor::new([1, len], row.map(|number| number as f32).collect()),
            Some(DType::Bool) => Tensor::new([1, len], row.map(|number| number != 0).collect()),
            _ => Tensor::new([1, len], row.map(i64::from).collect()),
        };
        run = run.input(&port.name, tensor?);
    }
    Ok(run)
}

/// The elements of a tensor of any type of floats.
pub(crate) fn floats(tensor: &Tensor) -> Result<std::borrow::Cow<'_, [f32]>> {
    let mut all = Vec::new();
    if tensor.dtype() != DType::F32 {
        all.try_reserve_exact(tensor.len())?;
    }
    match tensor.dtype() {
        DType::F16 => all.extend(tensor.as_slice::<ringmail::f16>()?.iter().map(|value| value.to_f32())),
        DType::BF16 => all.extend(tensor.as_slice::<ringmail::bf16>()?.iter().map(|value| value.to_f32())),
        DType::F64 => all.extend(tensor.as_slice::<f64>()?.iter().map(|&value| value as f32)),
        _ => return Ok(tensor.as_slice::<f32>()?.into()),
    }
    Ok(all.into())
}

pub(super) struct Padding {
    /// The axes of outputs that have a position for each token.
    trims: Vec<(String, usize)>,
}

impl Padding {
    /// There is one if the model takes only tokens and their mask, and declares which outputs grow with them.
    pub fn of(signature: &Signature) -> Option<Padding> {
        let tokens = signature.input(IDS)?.free(TOKEN_AXIS)?;
        signature.input(MASK)?;
        if !signature.inputs.iter().all(|port| takes_tokens(port) && port.free(TOKEN_AXIS).is_some()) {
            return None;
        }
        let mut trims = Vec::new();
        for port in &signature.outputs {
            let axes = (1..port.rank()?).filter(|&axis| port.free(axis) == Some(tokens));
            trims.extend(axes.map(|axis| (port.name.clone(), axis)));
        }
        Some(Padding { trims })
    }

    pub fn apply(&self, batching: Batching, signature: &Signature) -> Batching {
        let padded = signature.inputs.iter().fold(batching, |batching, port| batching.pad(&port.name, TOKEN_AXIS));
        self.trims.iter().fold(padded, |batching, (output, axis)| batching.trim(output, *axis, IDS, TOKEN_AXIS))
    }

    /// The engine takes it on trust that padding changes no answer. It does in a model that convolves its tokens, or takes
    /// their mean without the mask, so this runs a sample with and without it.
    pub async fn is_harmless(&self, net: &Net, signature: &Signature) -> bool {
        let (ids, len) = SAMPLE;
        let run = async |len| -> Result<Outputs> { Ok(feed(net.run(), &signature.inputs, &ids, &[], len)?.await?) };
        let (Ok(plain), Ok(padded)) = (run(ids.len()).await, run(len).await) else { return false };
        signature.outputs.iter().all(|port| match (plain.tensor(&port.name), padded.tensor(&port.name)) {
            (Ok(plain), Ok(padded)) => self.agree(&port.name, plain, padded),
            _ => false,
        })
    }

    fn agree(&self, output: &str, plain: &Tensor, padded: &Tensor) -> bool {
        let (short, long) = (plain.shape(), padded.shape());
        let is_trimmed = |axis| self.trims.iter().any(|(name, trimmed)| name == output && *trimmed == axis);
        let fits = |axis: usize| match is_trimmed(axis) {
            true => [short[axis], long[axis]] == [SAMPLE.0.len(), SAMPLE.1],
            false => short[axis] == long[axis],
        };
        if short.len() != long.len() || !(0..short.len()).all(fits) {
            return false;
        }
        let (Ok(values), Ok(others)) = (floats(plain), floats(padded)) else { return plain == padded };
        let counterpart = |mut at: usize| {
            let (mut offset, mut stride) = (0, 1);
            for (short, long) in short.iter().zip(long).rev() {
                (offset, stride, at) = (offset + at % short * stride, stride * long, at / short);
            }
            others[offset]
        };
        let allowed = ROUNDING * values.iter().fold(0.0f32, |most, value| most.max(value.abs()));
        values.iter().enumerate().all(|(at, value)| (value - counterpart(at)).abs() <= allowed)
    }
}
