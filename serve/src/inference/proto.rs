//! Turns gRPC's messages for inference into requests, and answers into messages.

use bytes::Bytes;
use prost::Message;
use ringmail::{DType, Element, Tensor};
use serde_json::Value;

use super::binary;
use super::config::VERSION;
use super::infer::{Answer, LONGEST_ID, MOST_ITEMS, Request, Wanted, refuse_shared_memory};
use super::messages::{Choice, Contents, InferOutline, InferRequest, InferResponse, InferTensor, ParameterMap};
use super::types::{Header, name_of};
use crate::error::{Result, invalid};
use crate::parameters::Parameters;

pub(super) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(invalid)
}

pub(super) fn encode(message: &impl Message) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(message.encoded_len())?;
    message.encode(&mut bytes).map_err(invalid)?;
    Ok(bytes)
}

/// An empty message takes two bytes to send and hundreds to hold, so they are counted before they are read.
pub(super) fn outline(bytes: &Bytes) -> Result<InferOutline> {
    let outline: InferOutline = decode(bytes.clone())?;
    let most = outline.parameters.len().max(outline.inputs.len()).max(outline.outputs.len());
    if most > MOST_ITEMS || outline.id.len() > LONGEST_ID {
        return Err(invalid(format_args!(
            "expected up to {MOST_ITEMS} inputs, outputs and parameters, and an id of up to {LONGEST_ID} bytes"
        )));
    }
    Ok(outline)
}

fn parameters(map: ParameterMap) -> Parameters {
    let value = |choice| match choice {
        Choice::Bool(value) => Value::from(value),
        Choice::Int(value) => value.into(),
        Choice::Text(value) => value.into(),
        Choice::Float(value) => value.into(),
        Choice::Unsigned(value) => value.into(),
    };
    Parameters(map.into_iter().map(|(name, parameter)| (name, parameter.choice.map_or(Value::Null, value))).collect())
}

/// The narrow types of integers travel as wider ones.
fn convert<A: Copy + std::fmt::Display, B: Element + TryFrom<A>>(header: &Header, values: &[A]) -> Result<Tensor> {
    let refusal = |value| invalid(format_args!("{value} is no {}", name_of(Some(header.dtype))));
    header.collect(values.len(), values.iter().map(|&value| B::try_from(value).map_err(|_| refusal(value))))
}

fn from_contents(header: &Header, contents: &Contents) -> Result<Tensor> {
    match header.dtype {
        DType::Bool => convert::<_, bool>(header, &contents.bools),
        DType::I8 => convert::<_, i8>(header, &contents.ints),
        DType::I16 => convert::<_, i16>(header, &contents.ints),
        DType::I32 => convert::<_, i32>(header, &contents.ints),
        DType::I64 => convert::<_, i64>(header, &contents.int64s),
        DType::U8 => convert::<_, u8>(header, &contents.uints),
        DType::U16 => convert::<_, u16>(header, &contents.uints),
        DType::U32 => convert::<_, u32>(header, &contents.uints),
        DType::U64 => convert::<_, u64>(header, &contents.uint64s),
        DType::F32 => convert::<_, f32>(header, &contents.fp32s),
        DType::F64 => convert::<_, f64>(header, &contents.fp64s),
        DType::String => header.collect(contents.bytes.len(), contents.bytes.iter().map(|bytes| binary::text(bytes))),
        _ => Err(invalid("floats of 16 bits must be in raw_input_contents")),
    }
}

pub(super) fn read_request(bytes: Bytes) -> Result<Request> {
    let InferRequest { parameters: given, inputs, outputs, raw_input_contents: raw } = decode(bytes)?;
    if !raw.is_empty() && raw.len() != inputs.len() {
        return Err(invalid(format_args!("there are {} inputs, but {} raw_input_contents", inputs.len(), raw.len())));
    }
    let read = |(index, input): (usize, InferTensor)| {
        let InferTensor { name, datatype, shape, parameters: own, contents } = input;
        let tensor = refuse_shared_memory(&parameters(own)).and_then(|()| {
            let (header, contents) = (Header::new(&datatype, &shape)?, contents.unwrap_or_default());
            match raw.get(index) {
                Some(_) if contents.encoded_len() > 0 => Err(invalid("it has both contents and raw_input_contents")),
                Some(bytes) => binary::read(&header, bytes),
                None => from_contents(&header, &contents),
            }
        });
        let tensor = tensor.map_err(|error| error.about(format_args!("the input {name:?}")))?;
        Ok((name, tensor))
    };
    let outputs = outputs.into_iter().map(|output| Wanted::new(output.name, parameters(output.parameters)));
    Ok(Request {
        parameters: parameters(given),
        inputs: inputs.into_iter().enumerate().map(read).collect::<Result<_>>()?,
        outputs: outputs.collect::<Result<_>>()?,
    })
}

pub(super) fn response(outline: &InferOutline, answer: Answer) -> Result<InferResponse> {
    let (model_name, id) = (outline.model_name.clone(), outline.id.clone());
    let mut response = InferResponse { model_name, model_version: VERSION.into(), id, ..InferResponse::default() };
    for (Wanted { name, .. }, tensor) in answer {
        let (datatype, shape) = (name_of(Some(tensor.dtype())).into(), tensor.shape().iter().map(|&size| size as i64));
        response.outputs.push(InferTensor { name, datatype, shape: shape.collect(), ..InferTensor::default() });
        let mut bytes = Vec::new();
        binary::write(&tensor, &mut bytes)?;
        response.raw_output_contents.push(bytes);
    }
    Ok(response)
}
