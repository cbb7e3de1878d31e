//! A running server, and a plain client for it.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::{HeaderMap, Request};
use hyper_util::rt::TokioIo;
use ringmail::{Engine, EngineBuilder, Op, OpContext, OpResult, Schema};
use ringmail_serve::{Listener, Server, Settings};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinHandle;

pub const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data");
pub const EMBED: &str = "[models.embed]\npath = '$DATA/encoder'\npooling = 'mean'\nnormalize = true\n";
pub const CHAT: &str = "[models.chat]\npath = '$DATA/decoder'\n";
pub const VAD: &str =
    "[models.vad]\npath = '$DATA/sessions/detector.onnx'\nstate = [{ input = 'state', output = 'stateN' }]\n";
/// Its runs give back `x` as `y`, each once [`Rig::release`] lets it.
pub const HELD: &str = "[models.held]\npath = 'held.pbtxt'\nmax_runs = 8\n";
const PATIENCE: Duration = Duration::from_secs(120);

struct Hold(Arc<Semaphore>);

impl Op for Hold {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (releases, input) = (self.0.clone(), cx.value(0)?.clone());
        cx.finish_later(async move {
            releases.acquire().await?.forget();
            Ok(vec![input])
        });
        Ok(())
    }
}

/// The files of a test.
pub struct Files(TempDir);

impl Files {
    pub fn new() -> Files {
        Files(tempfile::tempdir().unwrap()).with("held.pbtxt", r#"op { type: "Hold" input: "x" output: "y" }"#)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    pub fn with(self, name: &str, content: impl AsRef<[u8]>) -> Files {
        self.write(name, content);
        self
    }

    /// A folder with one of the models in `tests/data`, and the encoder's tokenizer.
    pub fn with_encoder(self, folder: &str, model: &str) -> Files {
        self.with(&format!("{folder}/model.onnx"), data(model))
            .with(&format!("{folder}/tokenizer.json"), data("encoder/tokenizer.json"))
    }

    pub fn settings(&self, text: &str) -> ringmail_serve::Result<Settings> {
        self.write("serve.toml", text.replace("$DATA", DATA));
        Settings::open(self.path().join("serve.toml"))
    }
}

pub fn data(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(DATA).join(name)).unwrap()
}

pub fn builder() -> EngineBuilder {
    Engine::builder().workers(2).cuda_cards([])
}

pub struct Rig {
    pub engine: Engine,
    pub server: Server,
    pub files: Files,
    pub client: Client,
    releases: Arc<Semaphore>,
    stop: Option<oneshot::Sender<()>>,
    serving: JoinHandle<ringmail_serve::Result<()>>,
}

impl Rig {
    pub async fn start(settings: &str) -> Rig {
        Rig::with(Files::new(), builder(), settings).await
    }

    pub async fn with(files: Files, engine: EngineBuilder, settings: &str) -> Rig {
        let (releases, settings) = (Arc::new(Semaphore::new(0)), files.settings(settings).unwrap());
        let held = releases.clone();
        let engine =
            engine.register("Hold", Schema::new(1..=1, 1..=1), move |_| Ok(Hold(held.clone()))).build().unwrap();
        let listener = Listener::bind("127.0.0.1:0", &settings).await.unwrap();
        let (server, (stop, stopped)) = (Server::new(&engine, settings).await.unwrap(), oneshot::channel());
        let (own, client) = (server.clone(), Client { address: listener.address(), headers: Vec::new() });
        let serving = tokio::spawn(async move { own.serve(listener, async { drop(stopped.await) }).await });
        Rig { engine, server, files, client, releases, stop: Some(stop), serving }
    }

    pub fn release(&self, runs: usize) {
        self.releases.add_permits(runs);
    }

    /// Sends a request to the model `held`, and waits until it runs.
    pub async fn hold(&self, value: f32) -> JoinHandle<Answer> {
        let (client, before) = (self.client.clone(), self.engine.runs_in_flight());
        let request = tokio::spawn(async move { client.post("/v2/models/held/infer", one_float(value)).await });
        until(async || self.engine.runs_in_flight() > before).await;
        request
    }

    pub fn stop(&mut self) {
        self.stop = None;
    }

    pub async fn stopped(&mut self) {
        soon(&mut self.serving).await.unwrap().unwrap();
    }
}

impl std::ops::Deref for Rig {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

pub fn one_float(value: f32) -> Value {
    json!({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [value]}]})
}

/// Fails rather than hangs.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it has not happened in time")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Client {
    pub fn with(&self, name: &'static str, value: impl ToString) -> Client {
        Client { headers: [&self.headers[..], &[(name, value.to_string())]].concat(), ..*self }
    }

    pub fn keyed(&self, key: &str) -> Client {
        self.with("authorization", format!("Bearer {key}"))
    }

    pub fn request(&self, method: &str, uri: &str, body: Body) -> Request<Body> {
        let request = Request::builder().method(method).uri(uri);
        self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value)).body(body).unwrap()
    }

    pub async fn send(&self, method: &str, path: &str, body: impl Into<Body>) -> Answer {
        let request = self.request(method, path, body.into());
        soon(async {
            let stream = TokioIo::new(TcpStream::connect(self.address).await.unwrap());
            let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await.unwrap().into_parts();
            let body = to_bytes(Body::new(body), usize::MAX).await.unwrap();
            Answer { status: head.status.as_u16(), headers: head.headers, body }
        })
        .await
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.send("GET", path, ()).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, body.to_string()).await
    }

    /// The value of a series, such as `ringmail_sequences{model="vad"}`.
    pub async fn metric(&self, series: &str) -> f64 {
        let page = self.get("/metrics").await.text();
        page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).unwrap_or_else(|| panic!("{page}"))
    }
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text());
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Gives the error's JSON.
    #[track_caller]
    pub fn refused(&self, status: u16, words: &str) -> Value {
        assert!(self.status == status && self.text().contains(words), "expected {status} and {words:?}: {self:?}");
        serde_json::from_slice::<Value>(&self.body).unwrap()["error"].take()
    }

    /// The elements of the first output.
    #[track_caller]
    pub fn output(&self) -> Vec<f32> {
        floats(&self.json()["outputs"][0]["data"])
    }
}

pub fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

#[track_caller]
pub fn assert_close(given: &[f32], expected: &[f32]) {
    let is_close = given.len() == expected.len() && given.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close, "{given:?}, expected {expected:?}");
}
