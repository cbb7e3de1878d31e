//! The Open Inference Protocol over gRPC. Messages are written here field by field, apart from the server's own structs.

use axum::body::{Body, to_bytes};
use futures_util::{StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::TcpStream;

use crate::inference::steps;
use crate::rig::*;

#[derive(Message)]
struct Response {
    #[prost(string, tag = "3")]
    id: String,
    #[prost(bytes = "vec", repeated, tag = "6")]
    raw: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Streamed {
    #[prost(string, tag = "1")]
    error: String,
    #[prost(message, required, tag = "2")]
    response: Response,
}

fn field(number: u8, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encode_length_delimiter(bytes.as_ref().len(), &mut field).unwrap();
    [&field, bytes.as_ref()].concat()
}

fn input(name: &str, datatype: &str, shape: &[u8], contents: Vec<u8>) -> Vec<u8> {
    field(5, [field(1, name), field(2, datatype), field(3, shape), field(5, contents)].concat())
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// The messages of the answer, or the status and the message of a call that fails before it has any.
async fn call(client: &Client, method: &str, body: impl Into<Body>) -> Result<Vec<Vec<u8>>, String> {
    let uri = format!("http://{}/inference.GRPCInferenceService/{method}", client.address);
    let request = client.with("content-type", "application/grpc").request("POST", &uri, body.into());
    let stream = TokioIo::new(TcpStream::connect(client.address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let (head, body) = soon(sender.send_request(request)).await.unwrap().into_parts();
    if let Some(status) = head.headers.get("grpc-status") {
        let message = head.headers["grpc-message"].to_str().unwrap().replace("%20", " ");
        return Err(format!("{}: {message}", status.to_str().unwrap()));
    }
    let (body, mut messages) = (soon(to_bytes(Body::new(body), usize::MAX)).await.unwrap(), Vec::new());
    let mut rest = &body[..];
    while let Some(([_, len @ ..], after)) = rest.split_first_chunk::<5>() {
        let message;
        (message, rest) = after.split_at(u32::from_be_bytes(*len) as usize);
        messages.push(message.to_vec());
    }
    Ok(messages)
}

fn held(shape: u8, raw: &[u8]) -> Vec<u8> {
    [field(1, "held"), field(3, "mine"), input("x", "FP32", &[shape], Vec::new()), field(7, raw)].concat()
}

#[tokio::test]
async fn a_call_gets_its_answer_or_a_status_that_says_why_not() {
    let settings = format!("api_keys_file = 'keys'\nlimits.body_mb = 1\n{HELD}");
    let rig = Rig::with(Files::new().with("keys", "key"), builder(), &settings).await;
    let (client, value) = (rig.keyed("key"), 1.5f32.to_le_bytes());
    rig.release(1);
    let response =
        Response::decode(&call(&client, "ModelInfer", framed(&held(1, &value))).await.unwrap()[0][..]).unwrap();
    assert_eq!((&*response.id, &response.raw[..]), ("mine", &[value.to_vec()][..]));
    assert_eq!(call(&rig, "ServerReady", framed(&[])).await.unwrap(), [[8, 1]]);

    for (client, method, body, start, words) in [
        (&rig.client, "ModelInfer", framed(&held(1, &value)), "16:", "API key"),
        (&rig.client, "ModelStreamInfer", framed(&held(1, &value)), "16:", "API key"),
        (&client, "ModelInfer", framed(&held(2, &value)), "3:", "has 4 bytes"),
        (&client, "ModelInfer", framed(&field(1, "other")), "5:", "no model"),
        (&client, "ModelInfer", framed(&[0xff; 3]), "3:", "decode"),
        (&client, "ModelInfer", framed(&field(5, "").repeat(5000)), "3:", "4096 inputs"),
        (&client, "ModelInfer", framed(&held(1, &value))[..12].to_vec(), "13:", "EOF"),
        (&client, "ModelInfer", vec![0, 0xff, 0xff, 0xff, 0xff], "11:", "too large"),
        (&client, "ModelInfer", framed(&held(1, &vec![0; 2 << 20])), "8:", "limits.body_mb"),
        (&client, "RepositoryModelLoad", framed(&field(2, "held")), "7:", "load_by_request"),
        (&client, "CudaSharedMemoryRegister", framed(&[]), "12:", "not supported"),
    ] {
        let error = call(client, method, body).await.unwrap_err();
        assert!(error.starts_with(start) && error.contains(words), "{method}: {error}");
    }
}

#[tokio::test]
async fn a_stream_keeps_its_sequence_in_order_and_goes_on_after_an_error() {
    let rig = Rig::start(VAD).await;
    let levels: Vec<_> = (0..100).map(|step| (step as f32).sin()).collect();
    let request = |index: usize| {
        let parameter = |name: &str, value: [u8; 2]| field(4, [field(1, name), field(2, value)].concat());
        let parameters =
            [parameter("sequence_id", [2 << 3, 5]), parameter("sequence_start", [1 << 3, (index == 0).into()])];
        let samples = input("input", "FP32", &[1, 2], field(6, levels[index].to_le_bytes().repeat(2)));
        let rate = input("sr", "INT64", &[], field(3, [0x80, 0x7d]));
        framed(&[field(1, "vad"), parameters.concat(), samples, rate].concat())
    };
    let mut requests: Vec<_> = (0..levels.len()).map(request).collect();
    requests.insert(50, framed(&[field(1, "other"), field(3, "lost")].concat()));
    let answers = call(&rig, "ModelStreamInfer", requests.concat()).await.unwrap();
    let mut answers: Vec<_> = answers.iter().map(|bytes| Streamed::decode(&bytes[..]).unwrap()).collect();
    let failed = answers.remove(50);
    assert!(failed.error.contains("no model") && failed.response.id == "lost", "{failed:?}");
    let given = answers.iter().map(|answer| f32::from_le_bytes(answer.response.raw[0][..].try_into().unwrap()));
    assert_close(&given.collect::<Vec<_>>(), &steps(&rig, &levels));
}

#[tokio::test]
async fn a_stream_that_is_open_does_not_hold_up_a_stop() {
    let mut rig = Rig::start(&format!("limits.drain_timeout_ms = 1000000\n{HELD}")).await;
    let first = Ok::<_, std::convert::Infallible>(framed(&held(1, &[0; 4])));
    let (client, body) = (rig.client.clone(), Body::from_stream(stream::iter([first]).chain(stream::pending())));
    let answers = tokio::spawn(async move { call(&client, "ModelStreamInfer", body).await });
    until(async || rig.engine.runs_in_flight() == 1).await;
    rig.stop();
    rig.release(1);
    assert_eq!(answers.await.unwrap().unwrap().len(), 1);
    rig.stopped().await;
}
