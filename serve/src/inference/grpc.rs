//! The protocol's service over gRPC.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::{Buf, BufMut, Bytes};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::Grpc;
use tonic::{Status, Streaming};

use super::config::{self, ConfigResponse};
use super::messages::{Choice, IndexRequest, InferOutline, InferParameter, InferResponse};
use super::messages::{LoadRequest, ModelRequest, StreamResponse};
use super::proto::{self, decode, encode};
use super::{control, infer};
use crate::body::{Charge, next_chunk, too_slow};
use crate::entry::Ticket;
use crate::error::{Error, Kind, Result};
use crate::gate::{Access, Api, Call, grpc_status, guard};
use crate::shared::Shared;

const SERVICE: &str = "/inference.GRPCInferenceService";
/// How many of a stream's requests are under way at once.
const STREAM_WINDOW: usize = 32;
/// In gRPC's own check of health.
const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;

pub(super) fn routes(server: &Arc<Shared>) -> Router {
    // A message whose only field has the number 1 is encoded as that field's own type is.
    let live = async |call: Call, _| encode(&call.server.check_live().await.is_ok());
    let ready = async |call: Call, _| encode(&call.server.check_ready().await.is_ok());
    let check = async |call: Call, _| encode(&call.server.check_ready().await.map_or(NOT_SERVING, |()| SERVING));
    let health = Router::new()
        .route(&format!("{SERVICE}/ServerLive"), post(move |call, request| unary(call, request, live)))
        .route(&format!("{SERVICE}/ServerReady"), post(move |call, request| unary(call, request, ready)))
        .route("/grpc.health.v1.Health/Check", post(move |call, request| unary(call, request, check)));
    let any =
        |call, Path(method): Path<String>, request| unary(call, request, |call, bytes| answer(call, method, bytes));
    let calls = Router::new().route(&format!("{SERVICE}/{{method}}"), post(any));
    let streams = Router::new().route(&format!("{SERVICE}/ModelStreamInfer"), post(stream_infer));
    guard(health, server, Api::Grpc, Access::Open).merge(guard(calls, server, Api::Grpc, Access::Whole)).merge(guard(
        streams,
        server,
        Api::Grpc,
        Access::Stream,
    ))
}

async fn answer(call: Call, method: String, bytes: Bytes) -> Result<Vec<u8>> {
    let server = &*call.server;
    let entry = |bytes| decode(bytes).and_then(|ModelRequest { name, version }| control::find(server, &name, &version));
    match &*method {
        "ModelInfer" => encode(&run(&call, &proto::outline(&bytes)?, bytes).await?),
        "ServerMetadata" => encode(&control::server_metadata()),
        "ModelReady" => {
            let can_run = entry(bytes).and_then(|entry| server.check_model(&entry)).is_ok();
            encode(&(can_run && server.check_engine().await.is_ok()))
        }
        "ModelMetadata" => entry(bytes).and_then(|entry| encode(&config::metadata(&entry, &*entry.model()?))),
        "ModelConfig" => {
            let entry = entry(bytes)?;
            encode(&ConfigResponse { config: config::config(&entry, &*entry.model()?) })
        }
        "ModelStatistics" => {
            let ModelRequest { name, version } = decode(bytes)?;
            encode(&control::statistics(server, &name, &version)?)
        }
        "RepositoryIndex" => encode(&control::index(server, decode::<IndexRequest>(bytes)?.ready)),
        "RepositoryModelLoad" => {
            let LoadRequest { model_name, parameters } = decode(bytes)?;
            encode(&control::load(server, &model_name, !parameters.is_empty()).await?)
        }
        "RepositoryModelUnload" => encode(&control::unload(server, &decode::<LoadRequest>(bytes)?.model_name).await?),
        _ => Err(Kind::Unsupported.error(format_args!("the call {method:?} is not supported"))),
    }
}

async fn run(call: &Call, outline: &InferOutline, bytes: Bytes) -> Result<InferResponse> {
    let mut ticket = control::find(&call.server, &outline.model_name, &outline.model_version)?.admit(1)?;
    let request = proto::read_request(bytes)?;
    proto::response(outline, infer::infer(call, &mut ticket, request).await?)
}

/// A stream's request that is ready to run.
struct Admitted {
    ticket: Ticket,
    request: infer::Request,
    /// Dropping it lets the next request of its sequence in.
    boundary: Option<oneshot::Sender<()>>,
}

/// A stream's requests under way that start or end a sequence, each with that sequence's id.
#[derive(Default)]
struct Boundaries(Vec<(Value, oneshot::Receiver<()>)>);

impl Boundaries {
    /// Waits for a start or an end before this request, whose outcome decides which state the request gets.
    async fn pass(&mut self, request: &infer::Request) -> Option<oneshot::Sender<()>> {
        let parameters = &request.parameters.0;
        let id = parameters.get("sequence_id")?;
        self.0.retain_mut(|(_, done)| done.try_recv() == Err(TryRecvError::Empty));
        if let Some(index) = self.0.iter().position(|(known, _)| known == id) {
            _ = self.0.swap_remove(index).1.await;
        }
        let is_set = |name: &str| parameters.get(name).is_some_and(|flag| *flag == true);
        if !is_set("sequence_start") && !is_set("sequence_end") {
            return None;
        }
        let (boundary, done) = oneshot::channel();
        self.0.push((id.clone(), done));
        Some(boundary)
    }
}

/// It waits for a place, as a refusal would leave a gap before the requests that the client has sent behind it.
async fn admit(call: &Call, outline: &InferOutline, bytes: Bytes, boundaries: &mut Boundaries) -> Result<Admitted> {
    let entry = control::find(&call.server, &outline.model_name, &outline.model_version)?;
    let ticket = entry.admit_in_turn().await?;
    let request = proto::read_request(bytes)?;
    let boundary = boundaries.pass(&request).await;
    Ok(Admitted { ticket, request, boundary })
}

/// A request that fails gets a message that says so, and the stream goes on.
///
/// Nothing is awaited before the run is asked for, which keeps a stream's requests in order.
async fn run_in_stream(
    call: Call,
    outline: InferOutline,
    admitted: Result<Admitted>,
    _charge: Charge,
) -> Result<Vec<u8>> {
    let run = async {
        let Admitted { mut ticket, request, boundary } = admitted?;
        let answer = infer::infer(&call, &mut ticket, request).await;
        drop(boundary);
        proto::response(&outline, answer?)
    };
    let (mut response, error_message) = match run.await {
        Ok(response) => (response, String::new()),
        Err(error) => (proto::response(&outline, Vec::new())?, error.to_string()),
    };
    response.parameters.insert("triton_final_response".into(), InferParameter { choice: Some(Choice::Bool(true)) });
    encode(&StreamResponse { error_message, infer_response: Some(response) })
}

async fn stream_infer(call: Call, request: Request) -> Response {
    let request = request.map(|body| metered(call.clone(), body));
    let service = tower::service_fn(|request: tonic::Request<Streaming<Bytes>>| {
        std::future::ready(Ok(tonic::Response::new(answers(call.clone(), request.into_inner()))))
    });
    framing(&call).streaming(service, request).await.into_response()
}

/// Admits a stream's requests one at a time, and runs several at once.
fn answers(call: Call, messages: Streaming<Bytes>) -> BoxStream<'static, Result<Vec<u8>, Status>> {
    let (draining, is_cut) = (call.server.draining(), Arc::new(AtomicBool::new(false)));
    let cut = is_cut.clone();
    let messages = messages.take_until(draining.map(move |()| cut.store(true, Relaxed))).boxed();
    let runs = stream::try_unfold(
        (call, messages, Boundaries::default()),
        |(call, mut messages, mut boundaries)| async move {
            let Some(bytes) = messages.try_next().await? else { return Ok::<_, Status>(None) };
            let (charge, outline, own) = (call.charge.take(), proto::outline(&bytes), call.clone());
            let next = match outline {
                Ok(outline) => Ok((admit(&call, &outline, bytes, &mut boundaries).await, outline)),
                Err(error) => Err(error),
            };
            // A message that cannot be read ends the stream only in its turn, after the answers before it.
            let run = async move {
                let (admitted, outline) = next?;
                run_in_stream(own, outline, admitted, charge).await
            };
            Ok(Some((run.map(|answer| answer.map_err(|error| grpc_status(&error))), (call, messages, boundaries))))
        },
    );
    // The status OK would tell the client that all its requests were answered.
    let last = stream::poll_fn(move |_| {
        Poll::Ready(is_cut.swap(false, Relaxed).then(|| Err(Status::unavailable("the server is stopping"))))
    });
    runs.try_buffered(STREAM_WINDOW).chain(last).boxed()
}

/// Charges a stream's bytes to the budget as they come. It may be silent between messages, but not in the middle of one.
fn metered(call: Call, body: Body) -> Body {
    let patience = call.server.settings.limits.client_timeout_ms.ms();
    let chunks = stream::try_unfold((call, body), move |(call, mut body)| async move {
        let chunk = loop {
            match tokio::time::timeout(patience, next_chunk(&mut body)).await {
                Ok(chunk) => break chunk?,
                Err(_) if call.charge.is_empty() => {}
                Err(_) => return Err(too_slow(patience)),
            }
        };
        call.charge.add(chunk.as_ref().map_or(0, Bytes::len))?;
        Ok(chunk.map(|chunk| (chunk, (call, body))))
    });
    Body::from_stream(chunks.map_err(|error: Error| grpc_status(&error)))
}

async fn unary<F>(call: Call, request: Request, answer: impl FnOnce(Call, Bytes) -> F) -> Result<Response>
where
    F: Future<Output = Result<Vec<u8>>>,
{
    let (mut answer, mut failure) = (Some(answer), None);
    let mut once = Some(&mut failure);
    let service = tower::service_fn(|request: tonic::Request<Bytes>| {
        let started = answer.take().map(|answer| answer(call.clone(), request.into_inner())).zip(once.take());
        async move {
            let (answer, failure) = started.ok_or_else(|| Status::internal("a unary call has one message"))?;
            answer.await.map(tonic::Response::new).map_err(|error| grpc_status(failure.insert(error)))
        }
    });
    let response = framing(&call).unary(service, request.map(|_| Body::from(call.body.clone()))).await;
    // The gate counts and logs an error, and then writes it as tonic has.
    failure.map_or(Ok(response.into_response()), Err)
}

fn framing(call: &Call) -> Grpc<Undecoded> {
    Grpc::new(Undecoded)
        .accept_compressed(CompressionEncoding::Gzip)
        .accept_compressed(CompressionEncoding::Deflate)
        .max_decoding_message_size(call.server.settings.limits.body_mb.mb())
}

/// Leaves tonic the framing alone, so that a request can be refused before its tensors are read.
struct Undecoded;

impl Codec for Undecoded {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Undecoded;
    type Decoder = Undecoded;

    fn encoder(&mut self) -> Undecoded {
        Undecoded
    }

    fn decoder(&mut self) -> Undecoded {
        Undecoded
    }
}

impl Encoder for Undecoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Undecoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
