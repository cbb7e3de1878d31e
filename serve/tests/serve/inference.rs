//! The Open Inference Protocol over REST.

use futures_util::future::join_all;
use ringmail::{Graph, State, Tensor};
use serde_json::{Value, json};

use crate::rig::*;

const ECHO: &str = "models.echo.path = '$DATA/serving/echo.onnx'\n";
const IMAGE: &str = "models.image.path = '$DATA/serving/image.onnx'\n";

fn tensor(name: &str, datatype: &str, shape: Value, data: Value) -> Value {
    json!({"name": name, "datatype": datatype, "shape": shape, "data": data})
}

fn echo_inputs() -> Vec<Value> {
    vec![
        tensor("text", "BYTES", json!([2]), json!(["a \"quoted\", [é]", ""])),
        tensor("floats", "FP32", json!([4]), json!([0.1, "NaN", "-Infinity", 3.0])),
        tensor("halves", "FP16", json!([1]), json!([0.5])),
        tensor("flags", "BOOL", json!([2]), json!([true, false])),
        tensor("bytes", "INT8", json!([0]), json!([])),
        tensor("counts", "UINT64", json!([1]), json!([u64::MAX])),
    ]
}

#[tokio::test]
async fn tensors_of_any_type_and_size_come_back_as_they_were_sent() {
    let rig = Rig::start(ECHO).await;
    let answer = rig.post("/v2/models/echo/versions/1/infer", json!({"id": "7", "inputs": echo_inputs()})).await.json();
    let mut outputs = echo_inputs();
    outputs.iter_mut().for_each(|output| output["name"] = format!("{}_out", output["name"].as_str().unwrap()).into());
    assert_eq!(answer, json!({"model_name": "echo", "model_version": "1", "id": "7", "outputs": outputs}));
}

#[tokio::test]
async fn binary_and_json_tensors_mix_in_one_body() {
    let rig = Rig::start(ECHO).await;
    let mut inputs = echo_inputs();
    inputs[0] = json!({"name": "text", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 10}});
    let outputs = json!([{"name": "flags_out"}, {"name": "text_out", "parameters": {"binary_data": true}}]);
    let (head, strings) = (json!({"inputs": inputs, "outputs": outputs}).to_string(), b"\x02\0\0\0hi\0\0\0\0");
    let send = async |len: usize, tail: &[u8]| {
        let body = [head.as_bytes(), tail].concat();
        rig.with("inference-header-content-length", len).send("POST", "/v2/models/echo/infer", body).await
    };
    let answer = send(head.len(), strings).await;
    let len = answer.headers["inference-header-content-length"].to_str().unwrap().parse().unwrap();
    let outputs = serde_json::from_slice::<Value>(&answer.body[..len]).unwrap()["outputs"].take();
    assert_eq!(
        (&outputs[0]["data"], &outputs[1]["parameters"]["binary_data_size"]),
        (&json!([true, false]), &json!(10))
    );
    assert_eq!(&answer.body[len..], strings);

    send(head.len() + 11, strings).await.refused(400, "the body's length");
    send(head.len() - 1, strings).await.refused(400, "JSON");
    send(head.len(), &strings[..9]).await.refused(400, "only 9 bytes are left");
    send(head.len(), b"\x02\0\0\0hi\0\0\0\0!").await.refused(400, "belong to no input");
    send(head.len(), b"\xff\xff\xff\xffhi\0\0\0\0").await.refused(400, "past the end");
    send(head.len(), b"\x02\0\0\0\xff\xff\0\0\0\0").await.refused(400, "UTF-8");
}

fn image(level: f32) -> Value {
    let planes = [level, 1.0, 0.0].map(|value| vec![[value; 8]; 8]);
    tensor("pixels", "FP32", json!([1, 3, 8, 8]), json!([planes]))
}

#[tokio::test]
async fn wrong_requests_get_clear_errors_and_harm_none_beside_them() {
    let rig = Rig::start(IMAGE).await;
    let with = |field: &str, value: Value| {
        let mut input = image(0.0);
        input[field] = value;
        json!({"inputs": [input]})
    };
    let wrong = [
        (with("shape", json!([1, 3, 8, 9])), "has 192 elements"),
        (with("shape", json!([1, 3, 4, 16])), "pixels"),
        (with("shape", json!([-1, 3, 8, 8])), "negative"),
        (with("shape", json!([1u64 << 62, 8, 8])), "too many elements"),
        (with("datatype", json!("FP64")), "is FP64, expected FP32"),
        (with("datatype", json!("INT8")), "0.0 is no INT8"),
        (with("datatype", json!("FLOAT")), "expected one of"),
        (with("name", json!("picture")), "no input"),
        (with("parameters", json!({"shared_memory_region": "a"})), "not supported"),
        (json!({"inputs": []}), "pixels"),
        (json!({"inputs": [image(0.0), image(0.0)]}), "twice"),
        (json!({"inputs": [image(0.0)], "outputs": [{"name": "logits"}]}), "no output"),
        (json!({"inputs": [image(0.0)], "parameters": {"sequence_id": 1}}), "no state"),
    ];
    let rig = &rig;
    join_all(wrong.into_iter().enumerate().map(async |(index, (request, words))| {
        let (level, path) = (index as f32, "/v2/models/image/infer");
        let (bad, good) = tokio::join!(rig.post(path, request), rig.post(path, json!({"inputs": [image(level)]})));
        bad.refused(400, words);
        assert_close(&good.output(), &[level, level / 2.0 + 2.0, (0.25 - level).max(0.0), 0.0]);
    }))
    .await;
    rig.post("/v2/models/image/versions/2/infer", json!({})).await.refused(404, "only the version 1");
    let counts = rig.get("/v2/models/image/stats").await.json()["model_stats"][0].take();
    let count = |stage: &str| counts["inference_stats"][stage]["count"].clone();
    assert_eq!([counts["inference_count"].clone(), count("success"), count("fail")], [13, 13, 13]);
}

#[tokio::test]
async fn metadata_and_config_describe_what_a_request_takes() {
    let rig = Rig::start(&format!("{IMAGE}{VAD}")).await;
    let metadata = rig.get("/v2/models/image").await.json();
    assert_eq!(metadata["inputs"], json!([{"name": "pixels", "datatype": "FP32", "shape": [-1, 3, 8, 8]}]));
    let config = rig.get("/v2/models/image/config").await.json();
    assert_eq!(config["output"], json!([{"name": "scores", "data_type": "TYPE_FP32", "dims": [4]}]));
    assert_eq!(config["max_batch_size"], 32);

    let config = rig.get("/v2/models/vad/config").await.json();
    let names = |side: &str| Vec::from_iter(config[side].as_array().unwrap().iter().map(|port| port["name"].clone()));
    assert!(names("input") == ["input", "sr"] && names("output") == ["output"], "{config}");
    assert_eq!(config["input"][1]["dims"], json!([1]));
    assert!(config["max_batch_size"] == 0 && config["sequence_batching"].is_object(), "{config}");

    let request = json!({"inputs": [image(6.0)], "outputs": [{"name": "scores", "parameters": {"classification": 2}}]});
    assert_eq!(
        rig.post("/v2/models/image/infer", request).await.json()["outputs"][0]["data"],
        json!(["6.000000:0", "5.000000:1"])
    );
}

pub async fn step(client: &Client, id: Value, level: f32, flags: &[&str]) -> Answer {
    let inputs = [
        tensor("input", "FP32", json!([1, 2]), json!([level, level])),
        tensor("sr", "INT64", json!([1]), json!([16000])),
    ];
    let mut request = json!({"inputs": inputs, "parameters": {"sequence_id": id}});
    flags.iter().for_each(|flag| request["parameters"][format!("sequence_{flag}")] = true.into());
    client.post("/v2/models/vad/infer", request).await
}

/// What a session of the library gives for these levels.
pub fn steps(rig: &Rig, levels: &[f32]) -> Vec<f32> {
    let load = rig.engine.load(Graph::from_bytes(data("sessions/detector.onnx")).unwrap());
    let session = load.session_state(State::replaced("stateN", "state").row_axis(1)).wait().unwrap().session().unwrap();
    let step = |&level: &f32| {
        let run = session.run().input("input", Tensor::new([1, 2], vec![level; 2]).unwrap());
        run.input("sr", Tensor::scalar(16_000i64)).wait().unwrap().tensor("output").unwrap().as_slice::<f32>().unwrap()
            [0]
    };
    levels.iter().map(step).collect()
}

#[tokio::test]
async fn each_sequence_of_each_key_has_its_own_state() {
    let rig =
        Rig::with(Files::new().with("keys", "one\ntwo"), builder(), &format!("api_keys_file = 'keys'\n{VAD}")).await;
    let callers = [("one", json!(1)), ("two", json!(1)), ("one", json!("1")), ("one", json!(2))];
    let rig = &rig;
    join_all(callers.into_iter().enumerate().map(async |(index, (key, id))| {
        let (client, levels, mut given) =
            (rig.keyed(key), [0.1, -0.2, 0.3].map(|level| level + index as f32 / 4.0), Vec::new());
        for (level, flags) in levels.into_iter().zip([&["start"][..], &[], &["end"]]) {
            given.extend(step(&client, id.clone(), level, flags).await.output());
            let wrong = json!({"inputs": [], "parameters": {"sequence_id": id, "sequence_end": true}});
            assert_eq!(client.post("/v2/models/vad/infer", wrong).await.status, 400);
        }
        assert_close(&given, &steps(rig, &levels));
        step(&client, id, 0.0, &[]).await.refused(400, "sequence_start");
    }))
    .await;
    step(&rig.keyed("one"), json!(0), 0.0, &["start"]).await.refused(400, "has state");
}

#[tokio::test]
async fn sequences_are_limited_in_number_and_in_idle_time() {
    let rig = Rig::start(&format!("{VAD}max_sequences = 1")).await;
    let failed_start = json!({"inputs": [], "parameters": {"sequence_id": 9, "sequence_start": true}});
    assert_eq!(rig.post("/v2/models/vad/infer", failed_start).await.status, 400);
    let first = step(&rig, json!(1), 0.5, &["start"]).await.output();
    step(&rig, json!(2), 0.5, &["start"]).await.refused(429, "max_sequences");
    assert_eq!(step(&rig, json!(1), 0.5, &["start", "end"]).await.output(), first);
    assert_eq!(step(&rig, json!(2), 0.5, &["start"]).await.output(), first);

    let rig = Rig::start(&format!("{VAD}sequence_idle_ms = 10")).await;
    step(&rig, json!(1), 0.5, &["start"]).await.json();
    until(async || rig.metric(r#"ringmail_sequences{model="vad"}"#).await == 0.0).await;
    step(&rig, json!(1), 0.5, &[]).await.refused(400, "idle");
}

#[tokio::test]
async fn a_start_that_fails_leaves_the_open_sequence_with_its_id() {
    let rig = Rig::start(VAD).await;
    let mut given = step(&rig, json!(1), 0.5, &["start"]).await.output();
    let failed_start = json!({"inputs": [], "parameters": {"sequence_id": 1, "sequence_start": true}});
    assert_eq!(rig.post("/v2/models/vad/infer", failed_start).await.status, 400);
    given.extend(step(&rig, json!(1), 0.25, &[]).await.output());
    assert_close(&given, &steps(&rig, &[0.5, 0.25]));
}

#[tokio::test]
async fn lists_and_classes_are_limited() {
    let (rig, path) = (Rig::start(HELD).await, "/v2/models/held/infer");
    rig.post(path, json!({"inputs": [tensor("x", "FP32", json!(vec![1; 33]), json!([0]))]}))
        .await
        .refused(400, "32 axes");
    rig.post(path, json!({"inputs": [], "outputs": vec![json!({"name": "y"}); 4097]}))
        .await
        .refused(400, "4096 inputs");
    let classify = |scores: Vec<u8>, classes: usize| {
        let outputs = json!([{"name": "y", "parameters": {"classification": classes}}]);
        json!({"inputs": [tensor("x", "FP32", json!([scores.len()]), json!(scores))], "outputs": outputs})
    };
    rig.release(2);
    let best = rig.post(path, classify(vec![1, 7, 2, 3, 7, 0, 9, 4, 7], 2)).await.json();
    assert_eq!(best["outputs"][0]["data"], json!(["9.000000:6", "7.000000:1"]));
    rig.post(path, classify(vec![0; 300_000], 300_000)).await.refused(400, "300000 classes");
}

#[tokio::test]
async fn an_output_that_is_no_tensor_is_left_out_and_refused_by_name() {
    let rig = Rig::start("models.m.path = '$DATA/onnx/logistic/model.onnx'").await;
    let metadata = rig.get("/v2/models/m").await.json();
    assert!(!metadata["outputs"].to_string().contains("output_probability"), "{metadata}");
    let (input, path) = (&metadata["inputs"][0], "/v2/models/m/infer");
    let width = input["shape"][1].as_u64().unwrap() as usize;
    let inputs = [tensor(input["name"].as_str().unwrap(), "FP32", json!([1, width]), json!(vec![0; width]))];
    assert_eq!(rig.post(path, json!({"inputs": inputs})).await.json()["outputs"][0]["name"], "output_label");
    let request = json!({"inputs": inputs, "outputs": [{"name": "output_probability"}]});
    rig.post(path, request).await.refused(400, "only tensors");
}
