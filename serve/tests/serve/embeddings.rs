//! `/v1/embeddings` and `/rerank`.

use base64::Engine;
use futures_util::future::join_all;
use rand::{RngExt, SeedableRng};
use ringmail::{Graph, Tensor};
use serde_json::{Value, json};

use crate::rig::*;

const WORDS: [&str; 11] = ["[PAD]", "[UNK]", "the", "cat", "sleeps", "in", "sun", "a", "kitten", "rates", "bank"];

/// The vector of each of a text's tokens, from the library alone.
fn hidden(rig: &Rig, text: &str) -> Vec<Vec<f32>> {
    let net = rig.engine.load(Graph::from_bytes(data("encoder/model.onnx")).unwrap()).wait().unwrap();
    let ids: Vec<_> =
        text.split(' ').map(|word| WORDS.iter().position(|known| *known == word).unwrap() as i64).collect();
    let row = |row: Vec<i64>| Tensor::new([1, row.len()], row).unwrap();
    let run =
        net.run().input("attention_mask", row(vec![1; ids.len()])).input("token_type_ids", row(vec![0; ids.len()]));
    let outputs = run.input("input_ids", row(ids)).wait().unwrap();
    outputs.tensor("last_hidden_state").unwrap().as_slice().unwrap().chunks(8).map(Vec::from).collect()
}

fn unit(vector: Vec<f32>) -> Vec<f32> {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    vector.into_iter().map(|value| value / length).collect()
}

fn expected(rig: &Rig, text: &str) -> Vec<f32> {
    let tokens = hidden(rig, text);
    unit((0..8).map(|at| tokens.iter().map(|token| token[at]).sum()).collect())
}

async fn embed(client: &Client, request: Value) -> Vec<Vec<f32>> {
    let answer = client.post("/v1/embeddings", request).await.json();
    answer["data"].as_array().unwrap().iter().map(|item| floats(&item["embedding"])).collect()
}

#[tokio::test]
async fn texts_of_any_lengths_sent_together_each_get_their_own_embedding() {
    let rig = Rig::start(&format!("{EMBED}max_batch = 8\nmax_delay_us = 2000")).await;
    let mut dice = rand_pcg::Pcg64::seed_from_u64(1);
    let mut text = || Vec::from_iter((0..dice.random_range(1..20)).map(|_| WORDS[dice.random_range(2..11)])).join(" ");
    let requests: Vec<Vec<_>> = [1, 1, 2, 70, 1, 5, 1, 1].map(|count| (0..count).map(|_| text()).collect()).into();
    let answers = join_all(requests.iter().map(|texts| embed(&rig, json!({"model": "embed", "input": texts})))).await;
    for (texts, vectors) in requests.iter().zip(answers) {
        assert_eq!(texts.len(), vectors.len());
        texts.iter().zip(vectors).for_each(|(text, vector)| assert_close(&vector, &expected(&rig, text)));
    }
}

#[tokio::test]
async fn base64_and_token_ids_give_the_same_as_text() {
    let rig = Rig::start(EMBED).await;
    let answer = rig.post("/v1/embeddings", json!({"input": "The cat", "encoding_format": "base64"})).await.json();
    assert_eq!((&answer["model"], &answer["usage"]["prompt_tokens"]), (&json!("embed"), &json!(2)));
    let bytes = base64::prelude::BASE64_STANDARD.decode(answer["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let vector: Vec<_> = bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
    assert_close(&vector, &expected(&rig, "the cat"));
    for input in [json!([2, 3]), json!([[2, 3]])] {
        assert_eq!(embed(&rig, json!({"input": input, "dimensions": 8, "user": "me"})).await, [&vector[..]]);
    }
}

#[tokio::test]
async fn the_folder_says_how_to_pool_and_how_long_a_text_may_be() {
    let modules = |last: &str| json!([{"type": "sentence_transformers.models.Transformer"}, {"path": "p", "type": "a.Pooling"}, {"type": last}]);
    let mut files = Files::new();
    for (name, last) in [("first", "a.Normalize"), ("dense", "a.Dense")] {
        files = files
            .with_encoder(name, "encoder/model.onnx")
            .with(&format!("{name}/modules.json"), modules(last).to_string())
            .with(&format!("{name}/p/config.json"), r#"{"pooling_mode_cls_token": true}"#)
            .with(&format!("{name}/sentence_bert_config.json"), r#"{"max_seq_length": 3}"#);
    }
    let settings = "models.first.path = 'first'\nmodels.dense.path = 'dense'\nmodels.bare.path = '$DATA/encoder'";
    let rig = Rig::with(files, builder(), settings).await;
    let ask = async |request| rig.post("/v1/embeddings", request).await;
    ask(json!({"model": "bare", "input": "cat"})).await.refused(400, "the setting `pooling`");
    ask(json!({"model": "dense", "input": "cat"})).await.refused(400, "`Dense`");

    let long = format!("the cat sleeps {}in a bank", "sun ".repeat(100_000));
    let error = ask(json!({"model": "first", "input": ["cat", long]})).await.refused(400, "`input[1]`");
    assert_eq!((&error["code"], &error["param"]), (&json!("context_length_exceeded"), &json!("input")));
    for (direction, kept) in [("right", "the cat sleeps"), ("left", "in a bank")] {
        let request = json!({"model": "first", "input": long, "truncate": true, "truncation_direction": direction});
        assert_close(&embed(&rig, request).await[0], &unit(hidden(&rig, kept).remove(0)));
    }
}

#[tokio::test]
async fn a_model_that_padding_would_change_is_not_padded() {
    let files = Files::new().with_encoder("m", "serving/unmasked.onnx");
    let rig = Rig::with(files, builder(), "[models.m]\npath = 'm'\nmax_delay_us = 20000").await;
    assert_eq!(embed(&rig, json!({"input": ["cat", "the cat", "cat cat cat the"]})).await, [[2.0], [0.5], [1.25]]);
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name() {
    let rig = Rig::start(&format!("limits.texts = 2\n{EMBED}{CHAT}")).await;
    for (request, status, words) in [
        (json!({"input": "cat", "dimensions": 4}), 400, "`dimensions` is not supported, except as 8"),
        (json!({"input": "cat", "prompt_name": "query"}), 400, "`prompt_name` is not supported"),
        (json!({"input": "cat", "encoding_format": "int8"}), 400, "`encoding_format`"),
        (json!({"input": []}), 400, "empty"),
        (json!({"input": ""}), 400, "no tokens"),
        (json!({"input": [true]}), 400, "expected a string"),
        (json!({"input": [99]}), 400, "Gather"),
        (json!({"input": ["a", "a", "a"]}), 413, "limits.texts"),
        (json!({"input": "cat", "model": "chat"}), 400, "generates text"),
        (json!({"input": "cat", "model": "other"}), 404, "model_not_found"),
    ] {
        rig.post("/v1/embeddings", request).await.refused(status, words);
    }
    rig.post("/rerank", json!({"model": "embed", "query": "a", "texts": ["a"]})).await.refused(400, "cannot rank");
}

#[tokio::test]
async fn texts_are_ranked_by_their_scores_with_the_query() {
    let files = Files::new().with_encoder("m", "serving/ranker.onnx");
    let rig = Rig::with(files, builder(), &format!("{EMBED}[models.m]\npath = 'm'\nmax_length = 4")).await;
    // The model adds the words' values, and those of the second text twice: the is -1, cat 2, sun 1.5 and rates -2.
    let request =
        json!({"query": "the", "texts": ["rates", "cat sun", "cat"], "raw_scores": true, "return_text": true});
    let ranks = [(1, 6.0, "cat sun"), (2, 3.0, "cat"), (0, -5.0, "rates")];
    let ranks = ranks.map(|(index, score, text)| json!({"index": index, "score": score, "text": text}));
    assert_eq!(rig.post("/rerank", request).await.json(), json!(ranks));

    let mut long = json!({"query": "the", "texts": ["cat the the rates"]});
    rig.post("/rerank", long.clone()).await.refused(413, "truncate");
    long["truncate"] = true.into();
    assert_close(&floats(&json!([rig.post("/rerank", long).await.json()[0]["score"]])), &[0.268_941_4]);
}
