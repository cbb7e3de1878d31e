//! Keys, addresses, settings, request ids, and the routes in another's router.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use ringmail_serve::{Listener, Server, Settings};
use serde_json::json;
use tower::ServiceExt;

use crate::rig::*;

#[tokio::test]
async fn with_a_key_only_health_is_open() {
    let files = Files::new().with("keys", "# the team's\nsecret\n");
    let rig = Rig::with(files, builder(), &format!("api_keys_file = 'keys'\n{EMBED}")).await;
    for path in ["/v2", "/v2/models/embed", "/v2/models/embed/ready", "/v1/models", "/metrics"] {
        rig.get(path).await.refused(401, "needs an API key");
        rig.keyed("secre").get(path).await.refused(401, "wrong");
        assert_eq!(rig.keyed("secret").with("origin", "null").get(path).await.status, 200);
    }
    assert_eq!(rig.post("/v1/embeddings", json!({"input": "a"})).await.refused(401, "key")["code"], "invalid_api_key");
    rig.keyed("secret").get("/v1/files").await.refused(404, "no route");
    for path in ["/health", "/v2/health/live", "/v2/health/ready"] {
        rig.get(path).await.json();
    }
}

#[tokio::test]
async fn with_no_key_web_pages_are_refused() {
    let request = json!({"input": "a"});
    Rig::start(EMBED)
        .await
        .with("origin", "null")
        .post("/v1/embeddings", request.clone())
        .await
        .refused(403, "web pages");
    Rig::start(&format!("insecure = true\n{EMBED}"))
        .await
        .with("origin", "null")
        .post("/v1/embeddings", request)
        .await
        .json();
}

#[tokio::test]
async fn settings_that_are_wrong_are_refused_by_name() {
    let (files, engine) = (Files::new().with("none", "\n"), builder().build().unwrap());
    for (text, words) in [
        ("", "nothing to serve"),
        ("models.m.poolling = 'mean'", "poolling"),
        ("models.m.pooling = 'mean'", "no path"),
        ("limits.connections = 0", "nonzero"),
        ("models.'a b'.path = 'm'", "cannot name a model"),
        ("models.m.path = 'absent'", "absent"),
        ("models.m.path = '$DATA/serving'", "the setting `file`"),
        ("api_keys_file = 'none'", "no API key"),
        (&VAD.replace("stateN", "other"), "other"),
    ] {
        let error = async { Server::new(&engine, files.settings(text)?).await }.await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let keyed = files.settings(EMBED).unwrap().api_key("");
    assert!(Server::new(&engine, keyed).await.unwrap_err().to_string().contains("API key"));
    assert!(!format!("{:?}", Settings::default().api_key("secret")).contains("secret"));
    let settings = files.settings("tls = { certificate = 'none', key = 'none' }").unwrap();
    assert!(Listener::bind("127.0.0.1:0", &settings).await.unwrap_err().to_string().contains("none"));
}

#[tokio::test]
async fn the_routes_mount_in_another_router() {
    let settings = Settings::open(format!("{DATA}/../../configs/serve.toml")).unwrap();
    let server = Server::new(&builder().build().unwrap(), settings).await.unwrap();
    assert_eq!(server.models(), ["chat", "embed", "vad"]);
    let own = Router::new().route("/health", get(async || "mine")).merge(server.router()).nest("/ai", server.router());
    for (path, status) in
        [("/health", 200), ("/v1/models/chat", 200), ("/ai/v2/models/vad", 200), ("/ai/v2/models/x", 404)]
    {
        let request = axum::http::Request::get(path).body(axum::body::Body::empty()).unwrap();
        assert_eq!(own.clone().oneshot(request).await.unwrap().status(), status, "{path}");
    }
}

#[tokio::test]
async fn a_request_has_an_id_in_its_answer_and_in_the_log() {
    let log = Arc::new(tempfile::NamedTempFile::new().unwrap());
    let logger = tracing_subscriber::fmt().with_ansi(false).with_writer(log.reopen().unwrap()).finish();
    // A subscriber for this thread alone can miss events that other tests' threads have come to first.
    tracing::subscriber::set_global_default(logger).unwrap();
    let rig = Rig::start(HELD).await;
    rig.release(1);
    let answer = rig.with("x-request-id", "mine-1").post("/v2/models/held/infer", one_float(1.0)).await;
    assert_eq!(answer.headers["x-request-id"], "mine-1");
    let made = rig.with("x-request-id", "not\tfit").get("/v2/models/none").await;
    let made = made.headers["x-request-id"].to_str().unwrap();
    let log = std::fs::read_to_string(log.path()).unwrap();
    let has = |id: &str, words: &str| log.lines().any(|line| line.contains(id) && line.contains(words));
    assert!(made.len() == 36 && has("mine-1", "status=200") && has(made, "no model"), "{log}");
}
