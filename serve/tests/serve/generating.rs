//! `/v1/completions` and `/v1/chat/completions`.

use futures_util::future::join_all;
use ringmail_generate::{Folder, Generator, Message, Options};
use serde_json::{Value, json};

use crate::rig::*;

fn events(answer: &Answer) -> Vec<Value> {
    assert_eq!(answer.headers["content-type"], "text/event-stream");
    let text = answer.text();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

async fn greedy(rig: &Rig, prompt: impl FnOnce(&Folder) -> Vec<u32>, count: usize) -> String {
    let folder = Folder::open(format!("{DATA}/decoder")).unwrap();
    let generator = Generator::load(&rig.engine, &folder).await.unwrap();
    let (mut tokens, mut text) =
        (generator.generate(prompt(&folder), &Options::new().max_tokens(count)).unwrap(), String::new());
    while let Some(token) = tokens.next().await {
        text += &token.unwrap().text;
    }
    text
}

#[tokio::test]
async fn prompts_sent_together_each_get_what_the_generator_gives_them_alone() {
    let rig = Rig::start(CHAT).await;
    let prompts: Vec<Vec<u32>> = serde_json::from_slice(&data("decoder/prompts.json")).unwrap();
    let ask = |prompt| rig.post("/v1/completions", json!({"prompt": prompt, "max_tokens": 12, "temperature": 0}));
    let (singly, all) = tokio::join!(join_all(prompts.iter().map(|prompt| ask(json!(prompt)))), ask(json!(prompts)));
    for (index, (prompt, answer)) in prompts.iter().zip(singly).enumerate() {
        let (text, answer) = (greedy(&rig, |_| prompt.clone(), 12).await, answer.json());
        assert_eq!(answer["choices"], json!([{"index": 0, "text": text, "finish_reason": "length", "logprobs": null}]));
        let usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": 12, "total_tokens": prompt.len() + 12});
        assert_eq!((&answer["usage"], &all.json()["choices"][index]["text"]), (&usage, &json!(text)));
    }
}

#[tokio::test]
async fn a_chat_is_the_same_whole_and_streamed() {
    let rig = Rig::start(CHAT).await;
    let text = greedy(&rig, |folder| folder.chat(&[Message::user("hello")]).unwrap(), 6).await;
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "hello"}]}]);
    let mut request =
        json!({"messages": messages, "max_completion_tokens": 6, "temperature": 0, "presence_penalty": 0.0});
    let whole = rig.post("/v1/chat/completions", request.clone()).await.json();
    assert_eq!(whole["choices"][0]["message"], json!({"role": "assistant", "content": text}));

    (request["stream"], request["stream_options"]) = (json!(true), json!({"include_usage": true}));
    let mut events = events(&rig.post("/v1/chat/completions", request.clone()).await);
    assert_eq!(events.pop().unwrap()["usage"], whole["usage"]);
    let choices: Vec<_> = events.iter().map(|event| &event["choices"][0]).collect();
    assert_eq!(String::from_iter(choices.iter().map(|choice| choice["delta"]["content"].as_str().unwrap())), text);
    assert_eq!(
        (&choices[0]["delta"]["role"], &choices.last().unwrap()["finish_reason"]),
        (&json!("assistant"), &json!("length"))
    );

    (request["stream"], request["stop"]) = (json!(false), json!(text[1..2]));
    let stopped = rig.post("/v1/chat/completions", request).await.json();
    assert_eq!(stopped["choices"][0]["message"]["content"], text[..text.find(&text[1..2]).unwrap()]);
    assert_eq!(stopped["choices"][0]["finish_reason"], "stop");
}

#[tokio::test]
async fn a_seed_repeats_the_draws_and_choices_differ() {
    let rig = Rig::start(CHAT).await;
    let request = json!({"prompt": "abc", "n": 2, "seed": -5, "temperature": 50, "ignore_eos": true});
    let (first, second) =
        (rig.post("/v1/completions", request.clone()).await, rig.post("/v1/completions", request).await);
    let choices = &first.json()["choices"];
    assert!(*choices == second.json()["choices"] && choices[0]["text"] != choices[1]["text"], "{choices}");
    assert_eq!(first.json()["usage"]["completion_tokens"], 32);
}

#[tokio::test]
async fn what_would_change_the_answer_is_refused_before_a_stream_starts() {
    let rig = Rig::start(&format!("limits.prompt_kb = 1\n{CHAT}max_new_tokens = 20")).await;
    for (name, value, status, words) in [
        ("frequency_penalty", json!(0.5), 400, "`frequency_penalty` is not supported"),
        ("logprobs", json!(true), 400, "`logprobs`"),
        ("tools", json!([{"type": "function"}]), 400, "`tools`"),
        ("response_format", json!({"type": "json_object"}), 400, "`response_format`"),
        ("min_p", json!(0.1), 400, "`min_p`"),
        ("max_tokens", json!(21), 400, "max_new_tokens"),
        ("temperature", json!(-1), 400, "temperature"),
        ("n", json!(1000), 400, "choices"),
        ("messages", json!([{"role": "user", "content": [{"type": "image_url"}]}]), 400, "`content`"),
        ("messages", json!([{"role": "system", "content": "a"}]), 400, "no system messages"),
        ("messages", json!([{"role": "user", "content": "a".repeat(100)}]), 400, "context"),
        ("messages", json!([{"role": "user", "content": "a".repeat(2000)}]), 413, "limits.prompt_kb"),
    ] {
        let mut request = json!({"messages": [{"role": "user", "content": "a"}], "stream": true});
        request[name] = value;
        rig.post("/v1/chat/completions", request).await.refused(status, words);
    }
}

#[tokio::test]
async fn a_dropped_stream_stops_and_frees_its_place_and_its_pages() {
    let mut files = Files::new().with("m/genai_config.json", r#"{"model": {"decoder": {"head_size": 16}}}"#);
    for name in ["model.onnx", "tokenizer.json"] {
        files = files.with(&format!("m/{name}"), data(&format!("decoder/{name}")));
    }
    let rig = Rig::with(files, builder(), "[models.m]\npath = 'm'\nmax_requests = 200").await;
    let request = json!({"prompt": "a", "stream": true, "max_tokens": 40, "n": 128, "ignore_eos": true}).to_string();
    let head = format!("POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", request.len());
    let mut stream = crate::connections::sent(&rig, &(head + &request)).await;
    crate::connections::read_until(&mut stream, "data: ").await;
    drop(stream);
    until(async || rig.metric(r#"ringmail_requests_total{model="m",outcome="failed"}"#).await == 1.0).await;
    assert!(rig.metric(r#"ringmail_tokens_total{model="m",kind="new"}"#).await < 40.0 * 128.0);
    assert_eq!(rig.metric(r#"ringmail_requests_in_flight{model="m"}"#).await, 0.0);
    until(async || rig.metric(r#"ringmail_page_bytes{model="m"}"#).await == 0.0).await;
}
