//! Connections over Zenoh.
//!
//! A worker has one session, which listens. A caller opens a session for each connection, with discovery off, so
//! frames go straight from host to host. A connection has an id, and under `ringmail/ID/` each side has a liveliness
//! token and a subscriber. The caller declares its pair first, the worker answers with its own, and speaks first.
//!
//! Zenoh panics if it is opened or closed on a current-thread runtime, and blocks a sender whose queue is full. So
//! each connection has a thread, which does both and sends the bulk lane. Small frames are sent by whoever has them:
//! the link's window for them is smaller than their queue, so that never blocks.

use std::any::Any;
use std::collections::HashMap;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use parking_lot::Mutex;
use ringmail_devices::HostName;
use serde_json::json;
use zenoh::bytes::ZBytes;
use zenoh::pubsub::Publisher;
use zenoh::qos::{CongestionControl, Priority};
use zenoh::sample::{Sample, SampleKind};
use zenoh::{Config, Session, Wait};

use super::{Accept, Frame, Inbox, Lane, Pipe, Transport};
use crate::remote::wire::LARGEST_FRAME;
use crate::remote::{ClusterSettings, Endpoint};

const CALLER: &str = "caller";
const WORKER: &str = "worker";

#[derive(Clone)]
pub(super) struct Zenoh(ClusterSettings);

/// Zenoh's errors end in, and nest, the places in its source that they come from.
fn plain(error: zenoh::Error) -> String {
    let text = error.to_string();
    let words = text.split(" at ").map(|piece| match piece.split_once(".rs:") {
        Some((_, rest)) => rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.').to_string(),
        None => format!(" at {piece}"),
    });
    words.collect::<String>().trim_start_matches(" at ").trim_end_matches(['!', '.']).into()
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<thread::JoinHandle<()>, String> {
    thread::Builder::new().name("ringmail-link".into()).spawn(work).map_err(|error| format!("no thread: {error}"))
}

impl Zenoh {
    pub fn new(settings: &ClusterSettings) -> Result<Zenoh, String> {
        for path in settings.tls.iter().flat_map(|tls| [&tls.authority, &tls.certificate, &tls.key]) {
            let text = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            if !String::from_utf8_lossy(&text).contains("-----BEGIN ") {
                return Err(format!("{} is not a PEM file", path.display()));
            }
        }
        Ok(Zenoh(settings.clone()))
    }

    fn open(&self, listen: Option<&Endpoint>, connect: Option<&Endpoint>) -> Result<Session, String> {
        let endpoints = |endpoint: Option<&Endpoint>| {
            let list = Vec::from_iter(endpoint.map(Endpoint::to_string));
            json!({ "endpoints": list, "timeout_ms": 0, "exit_on_failure": true })
        };
        let timeout = self.0.timeout_ms;
        let tls = self.0.tls.as_ref().map_or(json!({}), |tls| {
            let [authority, certificate, key] = [&tls.authority, &tls.certificate, &tls.key].map(|path| path.to_str());
            json!({
                "enable_mtls": true, "root_ca_certificate": authority, "close_link_on_expiration": true,
                "listen_certificate": certificate, "listen_private_key": key,
                "connect_certificate": certificate, "connect_private_key": key,
            })
        });
        let config = json!({
            "mode": "peer",
            "listen": endpoints(listen),
            "connect": endpoints(connect),
            "scouting": { "delay": 0, "multicast": { "enabled": false }, "gossip": { "enabled": false } },
            "transport": {
                "unicast": { "open_timeout": timeout, "accept_timeout": timeout },
                "link": {
                    "tls": tls,
                    "rx": { "max_message_size": 2 * LARGEST_FRAME },
                    "tx": {
                        "lease": timeout,
                        "keep_alive": 8,
                        "queue": {
                            "size": { "control": 16, "interactive_high": 16, "data": 16 },
                            "congestion_control": { "block": { "wait_before_close": timeout * 1000 } },
                        },
                    },
                },
            },
        });
        zenoh::open(Config::from_json5(&config.to_string()).map_err(plain)?).wait().map_err(plain)
    }
}

struct Connection {
    id: String,
    small: OnceLock<Publisher<'static>>,
    /// Dropping the sender ends the connection's thread.
    bulk: Mutex<Option<mpsc::Sender<Frame>>>,
    inbox: Mutex<Option<Arc<dyn Inbox>>>,
}

fn put(publisher: &Publisher<'_>, frame: Frame) {
    let mut payload = ZBytes::from(frame.bytes);
    if let Some(tail) = frame.tail {
        let mut joined = ZBytes::writer();
        joined.append(payload);
        joined.append(bytes::Bytes::from_owner(tail).into());
        payload = joined.finish();
    }
    // The link above finds out from the missing acknowledgement.
    let _ = publisher.put(payload).wait();
}

impl Pipe for Connection {
    fn send(&self, lane: Lane, frame: Frame) {
        match (lane, self.small.get()) {
            (Lane::Small, Some(publisher)) => put(publisher, frame),
            _ => _ = self.bulk.lock().as_ref().map(|bulk| bulk.send(frame)),
        }
    }

    fn close(&self) {
        self.bulk.lock().take();
    }
}

impl Connection {
    fn new(id: String) -> (Arc<Connection>, mpsc::Receiver<Frame>) {
        let (bulk, frames) = mpsc::channel();
        (
            Arc::new(Connection { id, small: OnceLock::new(), bulk: Mutex::new(Some(bulk)), inbox: Mutex::new(None) }),
            frames,
        )
    }

    fn key(&self, side: &str, what: &str) -> String {
        format!("ringmail/{}/{side}/{what}", self.id)
    }

    /// Frames that come meanwhile wait at the lock.
    fn attach(self: &Arc<Self>, accept: &Accept) {
        let mut inbox = self.inbox.lock();
        *inbox = Some(accept(self.clone()));
    }

    fn end(&self, why: String) {
        self.close();
        let inbox = self.inbox.lock().take();
        inbox.into_iter().for_each(|inbox| inbox.closed(why.clone()));
    }

    /// Declares one side, calls `ready`, and sends bulk frames until the connection is closed.
    fn serve(
        self: &Arc<Self>,
        session: &Session,
        (own, other): (&str, &str),
        frames: mpsc::Receiver<Frame>,
        ready: impl FnOnce(),
    ) -> zenoh::Result<()> {
        let connection = self.clone();
        let deliver = move |sample: Sample| {
            let inbox = connection.inbox.lock().clone();
            if let Some(inbox) = inbox {
                inbox.receive(&sample.payload().slices().collect::<smallvec::SmallVec<[_; 16]>>());
            }
        };
        let _subscriber = session.declare_subscriber(self.key(own, "frames")).callback(deliver).wait()?;
        let publisher = |priority| {
            let publisher = session.declare_publisher(self.key(other, "frames"));
            publisher.priority(priority).congestion_control(CongestionControl::Block).wait()
        };
        let (small, bulk) = (publisher(Priority::InteractiveHigh)?, publisher(Priority::Data)?);
        self.small.get_or_init(|| small);
        let _token = session.liveliness().declare_token(self.key(own, "alive")).wait()?;
        ready();
        frames.into_iter().take_while(|_| self.bulk.lock().is_some()).for_each(|frame| put(&bulk, frame));
        Ok(())
    }
}

const GONE: &str = "the connection ended";

/// Closes a worker's session when it is dropped.
struct Listening(Option<(mpsc::Sender<()>, thread::JoinHandle<()>)>);

impl Drop for Listening {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            ringmail_devices::pool::join_unless_current(thread);
        }
    }
}

/// Answers callers as their tokens come and go.
fn answer_callers(session: &Session, accept: Accept) -> zenoh::Result<impl Sized + use<>> {
    let (own_session, connections) = (session.clone(), Mutex::new(HashMap::<String, Arc<Connection>>::new()));
    let on_token = move |token: Sample| {
        let Some(id) = token.key_expr().split('/').nth(1).filter(|id| id.chars().all(|c| c.is_ascii_hexdigit())) else {
            return;
        };
        if token.kind() == SampleKind::Delete {
            let gone = connections.lock().remove(id);
            return gone.into_iter().for_each(|connection| connection.end(GONE.into()));
        }
        let (connection, frames) = Connection::new(id.into());
        if !Arc::ptr_eq(connections.lock().entry(id.into()).or_insert(connection.clone()), &connection) {
            return;
        }
        let (session, accept) = (own_session.clone(), accept.clone());
        let serving = spawn(move || {
            let served = connection.serve(&session, (WORKER, CALLER), frames, || connection.attach(&accept));
            connection.end(served.map_or_else(plain, |()| GONE.into()));
        });
        if let Err(why) = serving {
            tracing::warn!("cannot answer a caller: {why}");
        }
    };
    let callers = format!("ringmail/*/{CALLER}/alive");
    session.liveliness().declare_subscriber(callers).history(true).callback(on_token).wait()
}

impl Transport for Zenoh {
    fn listen(&self, _: HostName, at: &Endpoint, accept: Accept) -> Result<(Endpoint, Box<dyn Any + Send>), String> {
        let mut at = at.clone();
        if let Endpoint::Socket { address, port, .. } = &mut at {
            // This finds a free port for port 0, and otherwise gives the system's own words for a busy one.
            let bound = TcpListener::bind(format!("{address}:{port}")).and_then(|trial| trial.local_addr());
            *port = bound.map_err(|error| error.to_string())?.port();
        }
        let ((started, outcome), (stop, stopped)) = (mpsc::channel(), mpsc::channel::<()>());
        let (zenoh, endpoint) = (self.clone(), at.clone());
        let thread = spawn(move || {
            let listen = || {
                let session = zenoh.open(Some(&endpoint), None)?;
                let callers = answer_callers(&session, accept).map_err(plain)?;
                // Neither channel's other end has more to say once it is gone.
                let _ = (started.send(Ok(())), stopped.recv());
                drop(callers);
                session.close().wait().map_err(plain)
            };
            let _ = started.send(listen());
        })?;
        outcome.recv().map_err(|_| "Zenoh did not start")??;
        Ok((at, Box::new(Listening(Some((stop, thread))))))
    }

    fn dial(&self, _: HostName, at: &Endpoint, accept: Accept) {
        let (connection, frames) = Connection::new(uuid::Uuid::new_v4().simple().to_string());
        connection.attach(&accept);
        let (zenoh, at, own) = (self.clone(), at.clone(), connection.clone());
        let call = move || {
            let session = zenoh.open(None, Some(&at))?;
            let watcher = own.clone();
            let on_token = move |token: Sample| {
                if token.kind() == SampleKind::Delete {
                    watcher.end(GONE.into());
                }
            };
            let watch = session.liveliness().declare_subscriber(own.key(WORKER, "alive")).history(true);
            let _watching = watch.callback(on_token).wait().map_err(plain)?;
            let served = own.serve(&session, (CALLER, WORKER), frames, || ());
            served.and(session.close().wait()).map_err(plain)
        };
        let ender = connection.clone();
        if let Err(why) = spawn(move || ender.end(call().err().unwrap_or_else(|| GONE.into()))) {
            connection.end(why);
        }
    }
}
