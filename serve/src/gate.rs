//! What every request goes through: its id, its key, the limits on its body, and its protocol's form of errors.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, EXPECT, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use http_body::Body as _;
use serde_json::{Value, json};
use tonic::Code;
use tracing::Instrument;

use crate::body::{self, Charge, Limit};
use crate::error::{Error, Kind, Result};
use crate::keys::Scope;
use crate::shared::Shared;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const LONGEST_ID: usize = 128;
/// For the routes that need no key. None of them has a use for a body.
const OPEN_LIMIT: Limit = Limit(1 << 10, "the limit for a check of health");

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Api {
    Inference,
    Grpc,
    OpenAi,
    Rerank,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// It needs no key.
    Open,
    /// The handler gets the whole body in its [`Call`].
    Whole,
    /// The handler reads the body itself.
    Stream,
}

/// What a handler knows of its request.
#[derive(Clone)]
pub(crate) struct Call {
    pub server: Arc<Shared>,
    pub scope: Scope,
    pub body: Bytes,
    /// The body's share of the budget.
    pub charge: Arc<Charge>,
}

/// A request that has this among its extensions is answered with it.
#[derive(Clone)]
pub(crate) struct Refusal(pub Error);

/// The status of each kind of error in HTTP and in gRPC, and its name for OpenAI's clients.
fn codes(kind: Kind) -> (StatusCode, Code, &'static str) {
    match kind {
        Kind::Invalid => (StatusCode::BAD_REQUEST, Code::InvalidArgument, "invalid_value"),
        Kind::TooLong => (StatusCode::BAD_REQUEST, Code::InvalidArgument, "context_length_exceeded"),
        Kind::NoKey => (StatusCode::UNAUTHORIZED, Code::Unauthenticated, "invalid_api_key"),
        Kind::Forbidden => (StatusCode::FORBIDDEN, Code::PermissionDenied, "forbidden"),
        Kind::NotFound => (StatusCode::NOT_FOUND, Code::NotFound, "model_not_found"),
        Kind::TooSlow => (StatusCode::REQUEST_TIMEOUT, Code::DeadlineExceeded, "request_timeout"),
        Kind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, Code::ResourceExhausted, "request_too_large"),
        Kind::Unsupported => (StatusCode::BAD_REQUEST, Code::Unimplemented, "unsupported_parameter"),
        Kind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, Code::ResourceExhausted, "rate_limit_exceeded"),
        Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, Code::Internal, "internal_error"),
        Kind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, Code::Unavailable, "unavailable"),
        Kind::Deadline => (StatusCode::GATEWAY_TIMEOUT, Code::DeadlineExceeded, "timeout"),
    }
}

pub(crate) fn grpc_status(error: &Error) -> tonic::Status {
    tonic::Status::new(codes(error.kind).1, error.to_string())
}

impl Api {
    fn name(self) -> &'static str {
        match self {
            Api::Inference => "inference",
            Api::Grpc => "grpc",
            Api::OpenAi => "openai",
            Api::Rerank => "rerank",
        }
    }

    fn status(self, error: &Error) -> StatusCode {
        if (self, error.kind) == (Api::Rerank, Kind::TooLong) {
            StatusCode::PAYLOAD_TOO_LARGE
        } else {
            codes(error.kind).0
        }
    }

    pub fn error_json(self, error: &Error) -> Value {
        let (message, (status, _, code)) = (error.to_string(), codes(error.kind));
        let [openai, rerank] = match error.kind {
            Kind::NoKey => ["authentication_error", "Validation"],
            Kind::Overloaded => ["rate_limit_error", "Overloaded"],
            _ if status.is_server_error() => ["server_error", "Backend"],
            _ => ["invalid_request_error", "Validation"],
        };
        match self {
            Api::OpenAi => {
                json!({"error": {"message": message, "type": openai, "param": error.parameter, "code": code}})
            }
            Api::Rerank => json!({"error": message, "error_type": rerank}),
            Api::Inference | Api::Grpc => json!({"error": message}),
        }
    }

    fn refuse(self, error: &Error) -> Response {
        if self == Api::Grpc {
            return grpc_status(error).into_http();
        }
        let mut response = (self.status(error), Json(self.error_json(error))).into_response();
        match error.kind {
            Kind::Overloaded => response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1")),
            Kind::NoKey => response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            _ => None,
        };
        response
    }
}

/// A handler's error travels in a response up to the gate, which writes it as the protocol does.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = (Api::Inference.status(&self), self.to_string()).into_response();
        response.extensions_mut().insert(self);
        response
    }
}

pub(crate) fn json_response(body: impl Into<Bytes>) -> Response {
    ([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], body.into()).into_response()
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Call> {
        parts.extensions.remove().ok_or_else(|| Kind::Internal.error("the route has no gate"))
    }
}

#[derive(Clone)]
struct Gate {
    server: Arc<Shared>,
    api: Api,
    access: Access,
}

/// Puts routes behind the gate.
pub(crate) fn guard(routes: Router, server: &Arc<Shared>, api: Api, access: Access) -> Router {
    routes.route_layer(middleware::from_fn_with_state(Gate { server: server.clone(), api, access }, pass))
}

/// The client's own, if it is fit for a log.
fn request_id(headers: &HeaderMap) -> String {
    let is_fit = |id: &&str| (1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_fit);
    given.map_or_else(|| uuid::Uuid::new_v4().to_string(), String::from)
}

async fn pass(State(gate): State<Gate>, request: Request, next: Next) -> Response {
    let (start, id, uri) = (Instant::now(), request_id(request.headers()), request.uri().clone());
    let answer = async { Ok(next.run(gate.admit(request).await?).await) };
    let mut answer = pin!(answer.instrument(tracing::info_span!("request", id)));
    let panicked = |_| Poll::Ready(Err(Kind::Internal.error("the server has failed on this request")));
    let answer =
        poll_fn(|cx| catch_unwind(AssertUnwindSafe(|| answer.as_mut().poll(cx))).unwrap_or_else(panicked)).await;
    let answer = answer.and_then(|mut response: Response| response.extensions_mut().remove().map_or(Ok(response), Err));

    let status = answer.as_ref().map_or_else(|error| gate.api.status(error), Response::status).as_u16();
    *gate.server.responses.lock().entry((gate.api.name(), status)).or_default() += 1;
    let (path, time) = (uri.path(), start.elapsed());
    match &answer {
        Err(error) if error.kind == Kind::Internal => tracing::warn!(id, path, status, ?time, "{error}"),
        Err(error) => tracing::info!(id, path, status, ?time, "{error}"),
        Ok(_) => tracing::info!(id, path, status, ?time, "answered"),
    }
    let mut response = answer.unwrap_or_else(|error| gate.api.refuse(&error));
    response.headers_mut().extend(HeaderValue::try_from(id).ok().map(|id| (REQUEST_ID, id)));
    response
}

impl Gate {
    fn limit(&self) -> Limit {
        let limits = &self.server.settings.limits;
        match self.api {
            _ if self.access == Access::Open => OPEN_LIMIT,
            Api::Inference | Api::Grpc => Limit(limits.body_mb.mb(), "limits.body_mb"),
            Api::OpenAi | Api::Rerank => Limit(limits.text_body_mb.mb(), "limits.text_body_mb"),
        }
    }

    /// All that can be refused before the body is read.
    fn check(&self, parts: &Parts, body: &Body) -> Result<Scope> {
        if let Some(Refusal(error)) = parts.extensions.get() {
            return Err(error.clone());
        }
        let scope = match self.access {
            Access::Open => Scope::default(),
            _ => self.server.settings.keys.scope(parts.headers.get(AUTHORIZATION).map(HeaderValue::as_bytes))?,
        };
        self.limit().check(body.size_hint().lower())?;
        Ok(scope)
    }

    async fn admit(&self, request: Request) -> Result<Request> {
        let (mut parts, mut body) = request.into_parts();
        let (server, limit) = (self.server.clone(), self.limit());
        let scope = match self.check(&parts, &body) {
            Ok(scope) => scope,
            // Such a client waits to be told to send its body.
            Err(error) if parts.headers.contains_key(EXPECT) => return Err(error),
            Err(error) => {
                body::discard(body);
                return Err(error);
            }
        };
        let (charge, mut bytes) = (Arc::new(server.budget.charge()), Bytes::new());
        if self.access != Access::Stream && !body.is_end_stream() {
            let read = body::read(&mut body, limit, server.settings.limits.client_timeout_ms.ms(), &charge).await;
            let rest = std::mem::take(&mut body);
            bytes = read.inspect_err(|_| body::discard(rest))?;
        }
        if let Some(encoding) = parts.headers.remove(CONTENT_ENCODING).filter(|name| name != "identity") {
            let charge = charge.clone();
            bytes =
                server.compute.run(false, move || body::expand(&bytes, encoding.as_bytes(), limit, &charge)).await?;
        }
        parts.extensions.insert(Call { server, scope, body: bytes, charge });
        Ok(Request::from_parts(parts, body))
    }
}
