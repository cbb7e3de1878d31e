//! The ops in which ONNX Runtime's tools write decoders. The answers follow from their definitions.

use ringmail::Tensor;

use crate::support::*;
use crate::writer::*;

fn grouped(line: &str) -> Message {
    node(&format!("com.microsoft.GroupQueryAttention {line}")).set("num_heads", int(2)).set("kv_num_heads", int(1))
}

/// Queries and keys are zero, so each result is the mean of the values that it sees.
fn step(values: &[f32], past: &[f32], last_keys: &[i32], total: i32) -> Vec<(&'static str, Tensor)> {
    let batch = last_keys.len();
    let packed: Vec<_> = values.iter().flat_map(|&value| [0.0, 0.0, 0.0, value]).collect();
    let cache = [batch, 1, past.len() / batch, 1];
    vec![
        ("x", floats(&[batch, values.len() / batch, 4], &packed)),
        ("k", floats(&cache, &vec![0.0; past.len()])),
        ("v", floats(&cache, past)),
        ("last", last_keys.to_vec().into()),
        ("total", Tensor::scalar(total)),
    ]
}

const STEP: &str = "x _ _ k v last total -> y keys values";

#[test]
fn each_batch_gets_its_new_keys_behind_its_own() {
    let model = model(graph("x k v last total", [grouped(STEP)], "y values"));
    let ragged = step(&[2.0, 5.0], &[1.0, 2.0, 3.0, 7.0, 99.0, 99.0], &[3, 1], 4);
    let cache = floats(&[2, 1, 4, 1], &[1.0, 2.0, 3.0, 2.0, 7.0, 5.0, 0.0, 0.0]);
    assert_gives(&model, &ragged, &[floats(&[2, 1, 2], &[2.0, 2.0, 6.0, 6.0]), cache]);
    // A cache with room to spare keeps its length.
    let roomy = step(&[3.0], &[1.0, 99.0, 99.0], &[1], 2);
    assert_gives(&model, &roomy, &[floats(&[1, 1, 2], &[2.0; 2]), floats(&[1, 1, 3, 1], &[1.0, 3.0, 0.0])]);
    let padded = step(&[1.0, 3.0], &[], &[0], 2);
    // A query that is only padding sees the real keys alone.
    assert_eq!(run(&model, &padded)[0].as_slice::<f32>().unwrap(), [1.0; 4]);
    assert_fails(try_run(&model, &step(&[1.0], &[1.0], &[2], 3)), "holds 3, expected at least 1 and below 3");
}

#[test]
fn a_local_window_counts_the_query_itself() {
    let model = model(graph("x k v last total", [grouped(STEP).set("local_window_size", int(2))], "y"));
    assert_gives(&model, &step(&[4.0, 8.0], &[99.0, 2.0], &[3], 4), &[floats(&[1, 2, 2], &[3.0, 3.0, 6.0, 6.0])]);
}

#[test]
fn what_would_change_the_answer_is_refused() {
    let refused = |node, words| assert_refused(&model(graph("x k v last total", [node], "y")), words);
    refused(grouped("x _ _ k v last total _ _ _ _ x -> y"), "the input `head_sink`");
    refused(grouped(STEP).set("smooth_softmax", int(1)), "`smooth_softmax` = 1");
    refused(node("com.microsoft.MatMulNBits x k v _ last -> y"), "the input `g_idx`");
    refused(node("com.microsoft.MultiHeadAttention x -> y"), "packed keys and values");
}

#[test]
fn one_position_is_that_of_the_first_row() {
    let model = model(graph("x at cos sin", nodes("com.microsoft.RotaryEmbedding x at cos sin -> y"), "y"));
    let tables = [("cos", floats(&[3, 1], &[9.0, 0.0, -1.0])), ("sin", floats(&[3, 1], &[9.0, 1.0, 0.0]))];
    for at in [vec![1i64].into(), Tensor::new([1, 2], vec![1i64, 2]).unwrap()] {
        let inputs = [&[("x", floats(&[1, 2, 2], &[1.0, 2.0, 3.0, 4.0])), ("at", at)], &tables[..]].concat();
        assert_gives(&model, &inputs, &[floats(&[1, 2, 2], &[-2.0, 1.0, -3.0, -4.0])]);
    }
}

#[test]
fn attention_adds_its_bias_and_masks_its_past() {
    let node = node("com.microsoft.MultiHeadAttention z z v b m _ p p -> y keys values").set("num_heads", int(1));
    let inputs = [
        ("z", floats(&[1, 1, 1], &[0.0])),
        ("v", floats(&[1, 1, 1], &[5.0])),
        ("b", floats(&[3], &[0.0, 0.0, 1.0])),
        ("m", Tensor::new([1, 3], vec![0i32, 1, 1]).unwrap()),
        ("p", floats(&[1, 1, 2, 1], &[99.0, 2.0])),
    ];
    let expected = [floats(&[1, 1, 1], &[4.0]), floats(&[1, 1, 3, 1], &[99.0, 2.0, 6.0])];
    assert_gives(&model(graph("z v b m p", [node], "y values")), &inputs, &expected);
}

#[test]
fn keys_and_values_that_are_split_into_heads_get_no_bias() {
    let node = node("com.microsoft.MultiHeadAttention q k k b -> y").set("num_heads", int(2));
    let keys = floats(&[1, 2, 2, 1], &[1.0, 2.0, 3.0, 4.0]);
    let inputs =
        [("q", floats(&[1, 1, 2], &[0.0; 2])), ("k", keys), ("b", floats(&[6], &[0.0, 99.0, 5.0, 5.0, 7.0, 7.0]))];
    assert_gives(&model(graph("q k b", [node], "y")), &inputs, &[floats(&[1, 1, 2], &[1.5, 4.0])]);
}

#[test]
fn a_table_of_nibbles_is_read_for_its_gather_alone() {
    let gather = |line: &str| node(&format!("com.microsoft.GatherBlockQuantized {line}"));
    let with_table = |nodes: Vec<Message>, data_type| {
        let table = tensor("t", data_type, &[2, 2]).with(9, [0x21, 0xf7]);
        let zero_points = tensor("z", data_type, &[2, 1]).with(9, [0x31]);
        let graph = graph("i", nodes, "y").with(5, table).weight("s", floats(&[2, 1], &[1.0, 2.0]));
        (graph.clone(), graph.with(5, zero_points))
    };
    let picks = [("i", Tensor::from(vec![1i64, 0]))];
    let signed = model(with_table(vec![gather("t i s -> y")], 22).0);
    assert_gives(&signed, &picks, &[floats(&[2, 2], &[14.0, -2.0, 1.0, 2.0])]);
    assert_fails(try_run(&signed, &[("i", vec![2i64].into())]), "holds 2 at position 0");
    let unsigned = model(with_table(vec![gather("t i s z -> y")], 21).1);
    assert_gives(&unsigned, &picks, &[floats(&[2, 2], &[8.0, 24.0, 0.0, 1.0])]);
    let from_zero = model(with_table(vec![gather("t i s -> y")], 21).0);
    assert_gives(&from_zero, &picks, &[floats(&[2, 2], &[14.0, 30.0, 1.0, 2.0])]);
    let odd = graph("i", [gather("t i s -> y")], "y").with(5, tensor("t", 22, &[2, 3]).with(9, [0x21, 0xf7, 0x43]));
    let odd = model(odd.weight("s", floats(&[2, 1], &[1.0, 2.0])));
    assert_gives(&odd, &picks, &[floats(&[2, 3], &[-2.0, 6.0, 8.0, 1.0, 2.0, 7.0])]);
    assert_refused(&model(with_table(vec![gather("t i s -> y"), node("Identity t -> u")], 22).0), "the type int4");
}
