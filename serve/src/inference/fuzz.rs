//! Damaged requests must be refused or read as what they say, and never panic. `RINGMAIL_FUZZ_CASES` sets how many are tried.

use prost::Message;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use ringmail::{DType, Tensor};
use serde_json::json;

use super::infer::Request;
use super::messages::{InferRequest, InferTensor};
use super::types::{Header, name_of};
use super::{binary, json, proto, rest};

const TYPES: [&str; 14] = [
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64", "BYTES",
    "BF16",
];
const LIES: [i64; 8] = [-1, 0, 1, 7, 1 << 31, 1 << 32, 1 << 62, i64::MAX];

fn cases() -> u64 {
    std::env::var("RINGMAIL_FUZZ_CASES").map_or(3000, |count| count.parse().unwrap())
}

fn pick<T: Copy>(dice: &mut Pcg64, all: &[T]) -> T {
    all[dice.random_range(0..all.len())]
}

fn any_tensor(dice: &mut Pcg64) -> Tensor {
    let sizes: Vec<i64> = (0..dice.random_range(0..4)).map(|_| dice.random_range(0..4)).collect();
    let Header { dtype, shape, len } = Header::new(pick(dice, &TYPES), &sizes).unwrap();
    match dtype {
        DType::String => {
            let letters = ['a', '"', '\\', ',', ']', '[', ' ', '\n', '\0', 'é', '🙂'];
            let mut string = || (0..dice.random_range(0..5)).map(|_| pick(dice, &letters)).collect::<String>();
            Tensor::new(shape, (0..len).map(|_| string()).collect()).unwrap()
        }
        DType::Bool => Tensor::new(shape, (0..len).map(|_| dice.random::<bool>()).collect()).unwrap(),
        _ => {
            let mut tensor = Tensor::zeros(dtype, shape).unwrap();
            tensor.as_mut_bytes().unwrap().fill_with(|| dice.random());
            tensor
        }
    }
}

fn bytes_of(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = Vec::new();
    binary::write(tensor, &mut bytes).unwrap();
    bytes
}

fn shape_of(tensor: &Tensor) -> Vec<i64> {
    tensor.shape().iter().map(|&size| size as i64).collect()
}

fn damage(dice: &mut Pcg64, bytes: &mut Vec<u8>) {
    for _ in 0..dice.random_range(0..3) {
        let at = dice.random_range(0..=bytes.len());
        match dice.random_range(0..4) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, dice.random()),
            2 => bytes.iter_mut().skip(at).take(4).for_each(|byte| *byte = 0xff),
            _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << dice.random_range(0..8)),
        }
    }
}

/// Reads tensors as both protocols send them. If `is_damaged`, their sizes may lie, and their bytes be spoilt.
fn send(dice: &mut Pcg64, tensors: &[Tensor], is_damaged: bool) -> [(Option<Request>, usize); 2] {
    let (mut heads, mut message) = (Vec::new(), InferRequest::default());
    for (index, tensor) in tensors.iter().enumerate() {
        let (name, datatype, bytes) = (format!("x{index}"), name_of(Some(tensor.dtype())), bytes_of(tensor));
        let mut state = |size: i64| if is_damaged && dice.random_ratio(1, 8) { pick(dice, &LIES) } else { size };
        let (size, shape) = (state(bytes.len() as i64), Vec::from_iter(shape_of(tensor).into_iter().map(state)));
        heads.push(
            json!({"name": name, "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}),
        );
        message.inputs.push(InferTensor { name, datatype: datatype.into(), shape, ..InferTensor::default() });
        message.raw_input_contents.push(bytes.into());
    }
    let head = json!({"inputs": heads}).to_string().into_bytes();
    let mut parts = [head, message.raw_input_contents.concat(), message.encode_to_vec()];
    parts.iter_mut().filter(|_| is_damaged).for_each(|part| damage(dice, part));
    let [head, tail, message] = parts;
    let (len, message) = (message.len(), message.into());
    [
        (rest::read_request(&head, &tail).ok().map(|(_, request)| request), tail.len()),
        (proto::outline(&message).and_then(|_| proto::read_request(message)).ok(), len),
    ]
}

#[test]
fn binary_tensors_arrive_as_they_were_sent_and_damaged_ones_never_outgrow_their_bytes() {
    let (mut refused, mut read) = (0, 0);
    for seed in 0..cases() {
        let dice = &mut Pcg64::seed_from_u64(seed);
        let tensors: Vec<_> = (0..dice.random_range(1..4)).map(|_| any_tensor(dice)).collect();
        let facts = |tensor: &Tensor| (tensor.dtype(), shape_of(tensor), bytes_of(tensor));
        for (request, _) in send(dice, &tensors, false) {
            let inputs = request.unwrap_or_else(|| panic!("seed {seed} was refused")).inputs;
            assert!(inputs.iter().map(|(_, tensor)| facts(tensor)).eq(tensors.iter().map(facts)), "seed {seed}");
        }
        for (request, sent) in send(dice, &tensors, true) {
            let Some(request) = request else {
                refused += 1;
                continue;
            };
            read += 1;
            assert!(
                request.inputs.iter().map(|(_, tensor)| bytes_of(tensor).len()).sum::<usize>() <= sent,
                "seed {seed}"
            );
        }
    }
    assert!(refused > cases() / 2 && read > cases() / 10, "{refused} refused, {read} read");
}

#[test]
fn tensors_in_json_lose_no_bit_and_damaged_ones_do_not_panic() {
    let text_of = |tensor: &Tensor| {
        let mut text = Vec::new();
        json::write(tensor, &mut text).unwrap();
        text
    };
    for seed in 0..cases() {
        let dice = &mut Pcg64::seed_from_u64(seed);
        let tensor = any_tensor(dice);
        let (header, mut text) =
            (Header::new(name_of(Some(tensor.dtype())), &shape_of(&tensor)).unwrap(), text_of(&tensor));
        let back = json::read(&header, serde_json::from_slice(&text).unwrap()).unwrap();
        // All NaNs have one spelling.
        let has_nan = text.windows(3).any(|word| word == b"NaN");
        assert!(text_of(&back) == text && (has_nan || bytes_of(&back) == bytes_of(&tensor)), "seed {seed}");
        damage(dice, &mut text);
        if let Ok(Ok(read)) = serde_json::from_slice(&text).map(|data| json::read(&header, data)) {
            assert_eq!(read.shape(), tensor.shape(), "seed {seed}");
        }
    }
}
