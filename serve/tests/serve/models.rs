//! Loading, replacing and unloading models, their queues, and their health.

use std::cell::Cell;

use futures_util::future::join_all;
use ringmail::Device;
use ringmail::testing::Fault;
use serde_json::json;

use crate::inference::{step, steps};
use crate::rig::*;

fn scale(factor: f32) -> String {
    format!(r#"op {{ type: "Scale" input: "x" output: "y" arg {{ name: "scale" f: {factor:?} }} }}"#)
}

#[tokio::test]
async fn a_model_is_replaced_under_load_without_failing_a_request() {
    let files = Files::new().with("m.pbtxt", scale(1.0));
    let rig = Rig::with(files, builder(), "load_by_request = true\nmodels.m.path = 'm.pbtxt'").await;
    let (loaded, answered) = (Cell::new(1.0), Cell::new(0));
    let callers = join_all((0..4).map(async |_| {
        while loaded.get() < 6.0 {
            let (before, answer) = (loaded.get(), rig.post("/v2/models/m/infer", one_float(1.0)).await.output()[0]);
            assert!((before..=loaded.get() + 1.0).contains(&answer), "{answer} after version {before}");
            answered.set(answered.get() + 1);
        }
    }));
    let replace = async {
        for factor in [2.0, 3.0, 4.0, 5.0, 6.0] {
            let enough = answered.get() + 8;
            until(async || answered.get() >= enough).await;
            rig.files.write("m.pbtxt", "op {");
            rig.post("/v2/repository/models/m/load", json!({})).await.refused(400, "m.pbtxt");
            rig.files.write("m.pbtxt", scale(factor));
            assert_eq!(rig.send("POST", "/v2/repository/models/m/load", ()).await.status, 200);
            loaded.set(factor);
        }
    };
    tokio::join!(callers, replace);
    assert_eq!(rig.post("/v2/models/m/infer", one_float(1.0)).await.output(), [6.0]);
}

#[tokio::test]
async fn a_sequence_outlives_a_replacement_and_a_request_outlives_an_unload() {
    let rig = Rig::start(&format!("{VAD}{HELD}")).await;
    let mut given = step(&rig, json!(1), 0.5, &["start"]).await.output();
    rig.server.load("vad").await.unwrap();
    given.extend(step(&rig, json!(1), 0.25, &[]).await.output());
    assert_close(&given, &steps(&rig, &[0.5, 0.25]));

    until(async || rig.engine.runs_in_flight() == 0).await;
    let waiting = rig.hold(4.0).await;
    rig.server.unload("held").await.unwrap();
    rig.post("/v2/models/held/infer", one_float(1.0)).await.refused(404, "unloaded");
    rig.get("/v2/models/held/ready").await.refused(503, "unloaded");
    rig.release(1);
    assert_eq!(waiting.await.unwrap().output(), [4.0]);
    assert_eq!(rig.get("/v1/models").await.json()["data"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn loading_by_request_is_off_unless_asked_for_and_stays_in_the_repository() {
    let rig = Rig::start(HELD).await;
    rig.post("/v2/repository/models/held/unload", json!({})).await.refused(403, "load_by_request");

    let model = data("serving/image.onnx");
    let files = Files::new().with("models/image/net.onnx", &model).with("outside/model.onnx", &model);
    #[cfg(unix)]
    std::os::unix::fs::symlink("../outside", files.path().join("models/link")).unwrap();
    let absolute = files.path().join("outside").to_str().unwrap().replace('/', "%2F");
    let rig = Rig::with(files, builder(), "load_by_request = true\nrepository = 'models'").await;
    let index = async || rig.send("POST", "/v2/repository/index", ()).await.json();
    assert_eq!(
        index().await,
        json!([{"name": "image", "version": "1", "state": "UNAVAILABLE", "reason": "not loaded"}])
    );
    for name in ["..%2Foutside", "image%2F..%2F..%2Foutside", "%2E%2E", "link", &absolute] {
        rig.post(&format!("/v2/repository/models/{name}/load"), json!({})).await.refused(404, "no model");
    }
    let load = "/v2/repository/models/image/load";
    rig.post(load, json!({"parameters": {"config": "{}"}})).await.refused(400, "no parameters");
    assert_eq!(rig.post(load, json!({})).await.status, 200);
    assert_eq!(index().await[0]["state"], "READY");
}

#[tokio::test]
async fn a_full_queue_refuses_at_once_and_keeps_no_other_model_out() {
    let rig = Rig::start(&format!("{EMBED}{HELD}max_requests = 2")).await;
    let waiting = [rig.hold(1.0).await, rig.hold(2.0).await];
    let refusal = rig.post("/v2/models/held/infer", one_float(3.0)).await;
    assert!(refusal.refused(429, "max_requests").is_string() && refusal.headers.contains_key("retry-after"));
    rig.post("/v1/embeddings", json!({"model": "embed", "input": "cat"})).await.json();
    rig.get("/health").await.json();
    rig.release(2);
    assert_eq!(
        Vec::from_iter(join_all(waiting).await.into_iter().map(|answer| answer.unwrap().output())),
        [[1.0], [2.0]]
    );

    let mut hurried = one_float(1.0);
    hurried["parameters"] = json!({"timeout": 1000});
    rig.post("/v2/models/held/infer", hurried).await.refused(504, "deadline");
    for (outcome, count) in [("succeeded", 2.0), ("refused", 1.0), ("failed", 1.0)] {
        assert_eq!(rig.metric(&format!(r#"ringmail_requests_total{{model="held",outcome="{outcome}"}}"#)).await, count);
    }
    assert_eq!(rig.metric(r#"ringmail_run_seconds_bucket{le="+Inf",model="held"}"#).await, 2.0);
}

#[tokio::test]
async fn health_says_when_a_gpu_is_lost_or_the_engine_has_stopped() {
    let engine = builder().simulate_gpus(1).fault(Fault::lose(Device::gpu(0)));
    let settings = "models.gpu.path = 'm.pbtxt'\nmodels.cpu = { path = 'm.pbtxt', place = 'cpu' }";
    let rig = Rig::with(Files::new().with("m.pbtxt", scale(2.0)), engine, settings).await;
    assert_eq!(rig.get("/v2/health/ready").await.json(), json!({"ready": true}));
    rig.post("/v2/models/gpu/infer", one_float(1.0)).await.refused(503, "gpu:0");
    for path in ["/v2/health/ready", "/v2/health/live", "/v2/models/gpu/ready"] {
        rig.get(path).await.refused(503, "gpu:0 was lost");
    }
    assert_eq!(rig.post("/v2/models/cpu/infer", one_float(1.0)).await.output(), [2.0]);
    rig.get("/v2/models/cpu/ready").await.json();
    rig.engine.shutdown();
    rig.get("/v2/models/cpu/ready").await.refused(503, "the engine runs nothing");
}

#[tokio::test]
async fn a_model_is_on_every_gpu_and_outlives_one() {
    let engine = builder().simulate_gpus(2).fault(Fault::lose(Device::gpu(0)));
    let rig = Rig::with(Files::new().with("m.pbtxt", scale(2.0)), engine, "models.m.path = 'm.pbtxt'").await;
    for _ in 0..4 {
        assert_eq!(rig.post("/v2/models/m/infer", one_float(1.0)).await.output(), [2.0]);
    }
    assert!(!rig.engine.devices()[1].is_healthy());
    assert_eq!(rig.get("/v2/health/ready").await.json(), json!({"ready": true}));
}
