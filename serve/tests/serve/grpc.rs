//! The Open Inference Protocol over gRPC. Messages are written here field by field, apart from the server's own structs.

use std::future::poll_fn;
use std::pin::Pin;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http_body::Body as _;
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

/// The messages of the answer, or the status and the message of a call that fails, with how many it had.
async fn call(client: &Client, method: &str, body: impl Into<Body>) -> Result<Vec<Vec<u8>>, String> {
    let uri = format!("http://{}/inference.GRPCInferenceService/{method}", client.address);
    let request = client.with("content-type", "application/grpc").request("POST", &uri, body.into());
    let stream = TokioIo::new(TcpStream::connect(client.address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let (head, mut body) = soon(sender.send_request(request)).await.unwrap().into_parts();
    if let Some(status) = head.headers.get("grpc-status") {
        let message = head.headers["grpc-message"].to_str().unwrap().replace("%20", " ");
        return Err(format!("{}: {message}", status.to_str().unwrap()));
    }
    let (mut bytes, mut messages, mut trailers) = (Vec::new(), Vec::new(), None);
    while let Some(frame) = soon(poll_fn(|cx| Pin::new(&mut body).poll_frame(cx))).await {
        match frame.unwrap().into_data() {
            Ok(data) => bytes.extend(data),
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
    }
    let mut rest = &bytes[..];
    while let Some(([_, len @ ..], after)) = rest.split_first_chunk::<5>() {
        let message;
        (message, rest) = after.split_at(u32::from_be_bytes(*len) as usize);
        messages.push(message.to_vec());
    }
    match trailers.unwrap()["grpc-status"].to_str().unwrap() {
        "0" => Ok(messages),
        status => Err(format!("{status}: after {} messages", messages.len())),
    }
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

fn chunk(level: f32, starts: bool, ends: bool) -> Vec<u8> {
    let parameter = |name: &str, value: [u8; 2]| field(4, [field(1, name), field(2, value)].concat());
    let parameters = [
        parameter("sequence_id", [2 << 3, 5]),
        parameter("sequence_start", [1 << 3, starts.into()]),
        parameter("sequence_end", [1 << 3, ends.into()]),
    ];
    let samples = input("input", "FP32", &[1, 2], field(6, level.to_le_bytes().repeat(2)));
    let rate = input("sr", "INT64", &[], field(3, [0x80, 0x7d]));
    framed(&[field(1, "vad"), parameters.concat(), samples, rate].concat())
}

#[tokio::test]
async fn a_chunk_right_behind_the_end_of_its_sequence_is_refused() {
    let rig = Rig::start(VAD).await;
    let flags = [(true, false), (false, true), (false, false), (true, false), (false, false)];
    let answers = call(&rig, "ModelStreamInfer", flags.map(|(starts, ends)| chunk(0.5, starts, ends)).concat()).await;
    let is_refused = |bytes: &Vec<u8>| !Streamed::decode(&bytes[..]).unwrap().error.is_empty();
    assert_eq!(Vec::from_iter(answers.unwrap().iter().map(is_refused)), [false, false, true, false, false]);
}

#[tokio::test]
async fn a_stream_may_have_a_long_backlog_of_small_messages() {
    let rig = Rig::start(HELD).await;
    let (client, (sent, all_sent)) = (rig.client.clone(), tokio::sync::oneshot::channel());
    let messages = stream::repeat(framed(&held(1, &[0; 4]))).take(5000);
    let last = stream::once(async move { sent.send(()).map(|()| framed(&held(1, &[0; 4]))).unwrap() });
    let body = Body::from_stream(messages.chain(last).map(Ok::<_, std::convert::Infallible>));
    let answers = tokio::spawn(async move { call(&client, "ModelStreamInfer", body).await });
    soon(all_sent).await.unwrap();
    rig.release(5001);
    assert_eq!(answers.await.unwrap().unwrap().len(), 5001);
}

#[tokio::test]
async fn a_stream_keeps_its_sequence_in_order_and_goes_on_after_an_error() {
    // The stream has more requests in hand than the model has places.
    let rig = Rig::start(&format!("{VAD}max_requests = 3")).await;
    let levels: Vec<_> = (0..100).map(|step| (step as f32).sin()).collect();
    let mut requests: Vec<_> = (0..levels.len()).map(|index| chunk(levels[index], index == 0, false)).collect();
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
    assert_eq!(answers.await.unwrap().unwrap_err(), "14: after 1 messages");
    rig.stopped().await;
}
