//! Accepts connections, on which HTTP and gRPC share one port, and closes those that are too slow.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::header::ORIGIN;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use crate::error::{Kind, Result, in_file, invalid};
use crate::gate::Refusal;
use crate::settings::{Settings, Tls};
use crate::shared::Shared;

/// So many connections beyond the limit are told why they are refused. Any more are closed unread.
const EXCESS: usize = 64;
/// How long those have to hear it, and how long an idle connection has to close in good order.
const GRACE: Duration = Duration::from_secs(2);
const STREAMS_ON_A_CONNECTION: u32 = 1024;
const LONGEST_HEAD: usize = 64 << 10;
/// HTTP/2 closes a connection whose small unread frames, at up to 256 bytes each, come to half of its window. So that window
/// is far above a stream's, which a backlog of small messages may fill.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 64 << 20;
/// A write of up to so many bytes may be just HTTP/2's pings, which must not keep an idle connection open.
const LONGEST_PINGS: usize = 64;

/// An address that a server may listen on.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
}

fn acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|why| in_file(certificate, why))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(|why| in_file(key, why))?;
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds on any target")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private))
        .map_err(|why| invalid(format_args!("cannot use {} with {}: {why}", certificate.display(), key.display())))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Whether nothing but the address keeps strangers out.
fn is_unguarded(settings: &Settings) -> bool {
    settings.keys.count() == 0 && settings.api_keys_file.is_none() && !settings.insecure
}

pub(crate) fn check_address(address: SocketAddr, settings: &Settings) -> Result<()> {
    if is_unguarded(settings) && !address.ip().to_canonical().is_loopback() {
        return Err(invalid(format_args!(
            "{address} is not loopback, so anyone who can reach it could use the models; give an API key, or --insecure"
        )));
    }
    Ok(())
}

impl Listener {
    /// Takes an address such as `127.0.0.1:8000`, with TLS if the settings have it. Port 0 takes a free one.
    ///
    /// An address beyond loopback is refused unless the settings have an API key or are insecure.
    pub async fn bind(address: &str, settings: &Settings) -> Result<Listener> {
        let failed = |why: io::Error| invalid(format_args!("cannot listen on {address}: {why}"));
        let addresses: Vec<_> = tokio::net::lookup_host(address).await.map_err(failed)?.collect();
        addresses.iter().try_for_each(|&address| check_address(address, settings))?;
        let tls = settings.tls.as_ref().map(acceptor).transpose()?;
        let socket = TcpListener::bind(&addresses[..]).await.map_err(failed)?;
        Ok(Listener { address: socket.local_addr().map_err(failed)?, socket, tls })
    }

    /// Raises the process's soft limit on open files to fit `limits.connections`, or warns if the hard limit is too low.
    ///
    /// A connection that gets no file descriptor waits unanswered, where it should be refused.
    #[cfg(unix)]
    pub fn raise_file_limit(settings: &Settings) {
        /// For models, traces and the engine's own connections.
        const OTHER_FILES: usize = 1024;
        let needed = settings.limits.connections.get().saturating_add(EXCESS + OTHER_FILES) as libc::rlim_t;
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the pointer is to a live `rlimit`.
        if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 || limit.rlim_cur >= needed {
            return;
        }
        limit.rlim_cur = needed.min(limit.rlim_max);
        // SAFETY: as above.
        if unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } != 0 || limit.rlim_cur < needed {
            tracing::warn!("limits.connections needs {needed} open files, which is more than this process may have");
        }
    }

    /// The address, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) async fn serve(self, server: &Arc<Shared>, routes: Router, stop: impl Future<Output = ()>) {
        let (limits, mut stop, mut open) = (&server.settings.limits, pin!(stop), JoinSet::new());
        loop {
            let accepted = tokio::select! {
                biased;
                () = &mut stop => break,
                Some(_) = open.join_next() => continue,
                accepted = self.socket.accept() => accepted,
            };
            match accepted {
                Ok((stream, _)) if open.len() < limits.connections.get() + EXCESS => {
                    let is_excess = open.len() >= limits.connections.get();
                    let served = Connection { server: server.clone(), routes: routes.clone(), is_excess };
                    let served = served.serve(stream, self.tls.clone());
                    open.spawn(
                        async move { if is_excess { drop(timeout(GRACE, served).await) } else { served.await } },
                    );
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // Most likely there are no descriptors left, and some will be freed.
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        server.is_draining.send_replace(true);
        drop(self.socket);
        if timeout(limits.drain_timeout_ms.ms(), async { while open.join_next().await.is_some() {} }).await.is_err() {
            tracing::warn!("{} connections were cut off after limits.drain_timeout_ms", open.len());
            open.shutdown().await;
        }
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

struct Connection {
    server: Arc<Shared>,
    routes: Router,
    is_excess: bool,
}

impl Connection {
    async fn serve(self, stream: TcpStream, tls: Option<TlsAcceptor>) {
        // Without this, a small answer may wait 40 ms for an acknowledgement.
        _ = stream.set_nodelay(true);
        let Some(tls) = tls else { return self.speak(Box::new(stream)).await };
        let stream = tokio::select! {
            stream = timeout(self.server.settings.limits.client_timeout_ms.ms(), tls.accept(stream)) => stream,
            () = self.server.draining() => return,
        };
        if let Ok(Ok(stream)) = stream {
            self.speak(Box::new(stream)).await;
        }
    }

    fn refusal(&self, request: &hyper::Request<Incoming>) -> Option<Refusal> {
        if self.is_excess {
            return Some(Refusal(Kind::Overloaded.error("the server has as many connections as limits.connections")));
        }
        // Any page that a browser on this machine shows can reach loopback, and a browser names that page in each POST.
        (is_unguarded(&self.server.settings) && request.headers().contains_key(ORIGIN)).then(|| {
            Refusal(
                Kind::Forbidden.error("web pages are answered only by a server with an API key, or an insecure one"),
            )
        })
    }

    async fn speak(&self, stream: Box<dyn Stream>) {
        let (patience, activity) = (self.server.settings.limits.client_timeout_ms.ms(), Activity::new());
        let service = hyper::service::service_fn(|mut request: hyper::Request<Incoming>| {
            if let Some(refusal) = self.refusal(&request) {
                request.extensions_mut().insert(refusal);
            }
            let (routes, busy) = (self.routes.clone(), activity.busy());
            async move {
                let Ok(response) = routes.oneshot(request).await;
                Ok::<_, Infallible>(response.map(|body| Watched { body, activity: busy.0.clone(), busy: None }))
            }
        });
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().header_read_timeout(None).max_buf_size(4 * LONGEST_HEAD);
        builder.http2().timer(TokioTimer::new()).keep_alive_interval(patience).keep_alive_timeout(patience);
        builder.http2().max_concurrent_streams(STREAMS_ON_A_CONNECTION).max_header_list_size(LONGEST_HEAD as u32);
        builder.http2().initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        let socket = Socket { stream, activity: activity.clone(), unsent: None };
        let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
        let (grace, to_read) = tokio::select! {
            _ = &mut connection => return,
            () = activity.idle_for(patience, patience) => (GRACE.min(patience), GRACE.min(patience)),
            () = self.server.draining() => (GRACE, GRACE.max(patience)),
        };
        // This lets requests under way end, and tells the client to send no more.
        connection.as_mut().graceful_shutdown();
        drop(activity.busy());
        tokio::select! {
            _ = connection => {}
            () = activity.idle_for(grace, to_read) => {}
        }
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A connection's stream. It is active for as long as its client takes what is written.
struct Socket {
    stream: Box<dyn Stream>,
    activity: Activity,
    unsent: Option<Unsent>,
}

impl Socket {
    fn note<T>(&mut self, outcome: Poll<T>) -> Poll<T> {
        if outcome.is_pending() != self.unsent.is_some() {
            self.unsent = outcome.is_pending().then(|| self.activity.unsent(Bytes::new()));
        }
        outcome
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        if matches!(written, Poll::Ready(Ok(len)) if len > LONGEST_PINGS) {
            self.activity.0.lock().since = Instant::now();
        }
        self.note(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        self.note(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Whether a connection waits for the server or for its client, and since when.
#[derive(Clone)]
struct Activity(Arc<Mutex<Waits>>);

#[derive(Clone, Copy)]
struct Waits {
    /// The requests that wait for the server.
    busy: usize,
    /// The writes and the parts of answers that wait for the client to take them.
    unsent: usize,
    /// When a request last waited for the server, or the client last took some of an answer.
    since: Instant,
}

struct Busy(Activity);

/// Bytes that count as unsent until hyper drops them. The socket alone would not show those that wait for HTTP/2's window.
struct Unsent(Activity, Bytes);

impl Activity {
    fn new() -> Activity {
        Activity(Arc::new(Mutex::new(Waits { busy: 0, unsent: 0, since: Instant::now() })))
    }

    fn busy(&self) -> Busy {
        self.0.lock().busy += 1;
        Busy(self.clone())
    }

    fn unsent(&self, bytes: Bytes) -> Unsent {
        self.0.lock().unsent += 1;
        Unsent(self.clone(), bytes)
    }

    /// `to_read` takes the place of `patience` while the client has something left to take.
    async fn idle_for(&self, patience: Duration, to_read: Duration) {
        loop {
            let Waits { busy, unsent, since } = *self.0.lock();
            let left = if unsent > 0 { to_read } else { patience }.saturating_sub(since.elapsed());
            match busy {
                0 if left.is_zero() => return,
                0 => sleep(left.min(patience)).await,
                _ => sleep(patience).await,
            }
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut waits = self.0.0.lock();
        waits.busy -= 1;
        waits.since = Instant::now();
    }
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.1
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.0.lock().unsent -= 1;
    }
}

/// A response's body. It keeps its connection busy while its next part is being made, but not while the client fails to read.
struct Watched {
    body: Body,
    activity: Activity,
    busy: Option<Busy>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let (busy, frame) = (self.activity.busy(), Pin::new(&mut self.body).poll_frame(cx));
        self.busy = frame.is_pending().then_some(busy);
        frame.map_ok(|frame| frame.map_data(|bytes| Bytes::from_owner(self.activity.unsent(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_beyond_loopback_needs_a_key_or_the_owners_word() {
        let check = |address: &str, settings: &Settings| check_address(address.parse().unwrap(), settings).is_ok();
        let plain = Settings::default();
        assert!(["127.0.0.1:1", "127.0.0.2:1", "[::1]:1"].iter().all(|address| check(address, &plain)));
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            assert!(!check(address, &plain));
            assert!(check(address, &plain.clone().api_key("a")) && check(address, &plain.clone().insecure(true)));
        }
    }
}
