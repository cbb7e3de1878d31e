//! A decoder of one layer, in each of the ways that models are written.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::{Batching, Engine, Graph, Load, Net, Run, Session, State, Tensor};

use crate::writer::*;

/// Of one head of four features.
pub const PAGE_BYTES: usize = 32 * 4 * 4;
const TOKENS: usize = 16;

/// How a model is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    /// As Optimum traces it.
    Traced,
    /// With the standard `Attention`.
    Standard,
    /// With `GroupQueryAttention`.
    Grouped,
    /// It counts positions from the length of the past, so padding would shift them.
    Counting,
    /// Each row reads the first row's mask.
    Borrowing,
    /// It has no use for its mask.
    Unmasked,
}

/// Those that keep sessions of any lengths apart.
pub const USUAL: [Dialect; 3] = [Dialect::Traced, Dialect::Standard, Dialect::Grouped];

/// The mask as Optimum's exports make it.
fn mask_arithmetic(dialect: Dialect) -> Vec<Message> {
    let stride = if dialect == Dialect::Borrowing { "Sub all all -> offsets" } else { "Mul rows4 width -> offsets" };
    let casts =
        [node("Cast attention_mask -> flags").set("to", int(BOOL)), node("Flatten flags -> flat").set("axis", int(2))];
    let rest = nodes(&format!(
        "Shape past_k -> past_shape; Gather past_shape two -> past; Shape input_ids -> ids_shape; Gather ids_shape zero -> batch;
         Gather ids_shape one -> new; Add past new -> all; Range past all one -> fresh; Unsqueeze fresh axes013 -> fresh4;
         Range zero batch one -> rows; Unsqueeze rows axes123 -> rows4; Range zero all one -> keys; Unsqueeze keys axes012 -> keys4;
         LessOrEqual keys4 fresh4 -> causal; Shape flags -> mask_shape; Gather mask_shape one -> width; {stride};
         Add keys4 offsets -> picks; Gather flat picks -> picked; Shape picks -> picks_shape; Reshape picked open -> line;
         Reshape line picks_shape -> present; And causal present -> visible; Where visible nought hidden -> bias"
    ));
    [casts.into(), rest].concat()
}

/// One layer, with two heads that share their keys and values.
pub fn model_of(dialect: Dialect) -> Graph {
    let positions = if dialect == Dialect::Counting { "fresh" } else { "position_ids" };
    let mut ops = mask_arithmetic(dialect);
    ops.extend(nodes(&format!(
        "Gather words input_ids -> word; Gather places {positions} -> place; Add word place -> x;
         MatMul x wq -> q; MatMul x wk -> k; MatMul x wv -> v"
    )));
    let standard = |line| node(line).set("q_num_heads", int(2)).set("kv_num_heads", int(1));
    let turn = |line, axes: &[i64]| node(line).set("perm", ints(axes));
    let append = |line| node(line).set("axis", int(-2));
    ops.extend(match dialect {
        Dialect::Standard => vec![standard("Attention q k v bias past_k past_v -> mixed all_k all_v")],
        Dialect::Unmasked => vec![standard("Attention q k v _ past_k past_v -> mixed all_k all_v").set("is_causal", int(1))],
        Dialect::Grouped => vec![
            node("ReduceSum attention_mask axes1 -> count"),
            node("Sub count one -> last"),
            node("com.microsoft.GroupQueryAttention q k v past_k past_v last width -> mixed all_k all_v")
                .set("num_heads", int(2))
                .set("kv_num_heads", int(1)),
        ],
        _ => [
            nodes("Reshape q two_heads -> q4; Reshape k one_head -> k4; Reshape v one_head -> v4"),
            ["Transpose q4 -> qh", "Transpose k4 -> kh", "Transpose v4 -> vh"].map(|line| turn(line, &[0, 2, 1, 3])).into(),
            vec![append("Concat past_k kh -> all_k"), append("Concat past_v vh -> all_v")],
            vec![turn("Transpose all_k -> kt", &[0, 1, 3, 2])],
            nodes("MatMul qh kt -> scores; Add scores bias -> masked; Softmax masked -> shares; MatMul shares all_v -> heads"),
            vec![turn("Transpose heads -> side", &[0, 2, 1, 3]), node("Reshape side joined -> mixed")],
        ]
        .concat(),
    });
    ops.push(node("MatMul mixed wo -> logits"));
    let mut model = graph("", ops, "logits all_k all_v")
        .all(11, ["input_ids", "attention_mask", "position_ids"].map(|name| declared(name, INT64, "batch len")))
        .all(11, ["past_k", "past_v"].map(|name| declared(name, FLOAT, "batch 1 past 4")));
    let mut random = Pcg64Mcg::seed_from_u64(1);
    for (name, shape) in
        [("words", [TOKENS, 8]), ("places", [600, 8]), ("wq", [8, 8]), ("wk", [8, 4]), ("wv", [8, 4]), ("wo", [8, 3])]
    {
        let noise = (0..shape[0] * shape[1]).map(|_| random.random_range(-0.7..0.7f32));
        model = model.weight(name, Tensor::new(shape, noise.collect()).unwrap());
    }
    let lists: [(&str, &[i64]); 8] = [
        ("axes1", &[1]),
        ("axes012", &[0, 1, 2]),
        ("axes013", &[0, 1, 3]),
        ("axes123", &[1, 2, 3]),
        ("open", &[-1]),
        ("two_heads", &[0, 0, 2, 4]),
        ("one_head", &[0, 0, 1, 4]),
        ("joined", &[0, 0, 8]),
    ];
    model = lists.into_iter().fold(model, |model, (name, list)| model.weight(name, list.to_vec()));
    model =
        (0i64..).zip(["zero", "one", "two"]).fold(model, |model, (it, name)| model.weight(name, Tensor::scalar(it)));
    model = model.weight("nought", Tensor::scalar(0f32)).weight("hidden", Tensor::scalar(f32::NEG_INFINITY));
    Graph::from_bytes(model_at(23, model).with(8, message().with(1, "com.microsoft").int(2, 1))).unwrap()
}

pub fn decoder(engine: &Engine, dialect: Dialect) -> Load {
    let states = [State::appended("all_k", "past_k", 2), State::appended("all_v", "past_v", 2)];
    states.into_iter().fold(engine.load(model_of(dialect)), Load::session_state)
}

pub fn ragged() -> Batching {
    Batching::new(8, Duration::from_millis(1)).ragged("attention_mask", 1)
}

pub fn feed<'a>(run: Run<'a>, past: usize, tokens: &[i64]) -> Run<'a> {
    let row = |numbers: Vec<i64>| Tensor::new([1, numbers.len()], numbers).unwrap();
    let positions = (past as i64..).take(tokens.len()).collect();
    let run = run.input("input_ids", row(tokens.to_vec())).input("position_ids", row(positions));
    run.input("attention_mask", row(vec![1; past + tokens.len()]))
}

/// Checks the logits of the last tokens against one plain run over them all, in which no past has a part.
pub async fn check_logits(plain: &Net, tokens: &[i64], got: &Tensor) {
    let empty = Tensor::new([1, 1, 0, 4], Vec::<f32>::new()).unwrap();
    let outputs = feed(plain.run(), 0, tokens).input("past_k", empty.clone()).input("past_v", empty).await.unwrap();
    let (got, all) = (got.as_slice::<f32>().unwrap(), outputs.tensor("logits").unwrap().as_slice::<f32>().unwrap());
    let expected = &all[all.len() - got.len()..];
    assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?}, expected {expected:?}");
}

pub fn prompt(len: usize) -> Vec<i64> {
    (0..len).map(|at| ((at * at + len) % TOKENS) as i64).collect()
}

pub async fn read(session: &Session, tokens: &[i64]) -> ringmail::Result<Tensor> {
    feed(session.run(), session.length(), tokens).await?.tensor("logits").cloned()
}

/// Has sessions join and leave for this many steps of each that is there, and checks their last logits against `plain` if it is given.
///
/// No more than `most` are there at once, and none grows beyond 512 positions.
pub async fn come_and_go(net: &Net, plain: Option<&Net>, steps: usize, most: usize) {
    let (mut random, mut streams) = (Pcg64Mcg::seed_from_u64(2), Vec::<(Session, Vec<i64>)>::new());
    for _ in 0..steps {
        streams.retain(|(_, tokens)| tokens.len() < 512 && !random.random_bool(0.04));
        if streams.is_empty() || streams.len() < most && random.random_bool(0.2) {
            let (session, tokens) = (net.session().unwrap(), prompt([1, 7, 31, 250][random.random_range(0..4)]));
            read(&session, &tokens).await.unwrap();
            streams.push((session, tokens));
        } else if streams.len() < most && random.random_bool(0.05) {
            streams.push((streams[0].0.fork(), streams[0].1.clone()));
        }
        streams.iter_mut().for_each(|(_, tokens)| tokens.push(random.random_range(0..TOKENS as i64)));
        let steps = streams.iter().map(|(session, tokens)| read(session, &tokens[tokens.len() - 1..]));
        let logits = futures_util::future::try_join_all(steps).await.unwrap();
        let chosen = random.random_range(0..streams.len());
        if let Some(plain) = plain {
            check_logits(plain, &streams[chosen].1, &logits[chosen]).await;
        }
    }
}
