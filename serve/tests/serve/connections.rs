//! Clients that are slow, too many or gone, and a server that stops.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::*;

pub async fn sent(client: &Client, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(client.address).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

pub async fn read_until(stream: &mut (impl AsyncRead + Unpin), words: &str) -> String {
    let mut bytes = Vec::new();
    while !String::from_utf8_lossy(&bytes).contains(words) {
        let len = soon(stream.read_buf(&mut bytes)).await.unwrap();
        assert!(len > 0, "expected {words:?} in {}", String::from_utf8_lossy(&bytes));
    }
    String::from_utf8_lossy(&bytes).into()
}

fn head(len: usize) -> String {
    format!("POST /v2/models/held/infer HTTP/1.1\r\nhost: a\r\ncontent-length: {len}\r\n\r\n")
}

#[tokio::test]
async fn a_client_that_goes_away_cancels_its_run() {
    let rig = Rig::start(HELD).await;
    let body = one_float(1.0).to_string();
    let stream = sent(&rig, &(head(body.len()) + &body)).await;
    until(async || rig.engine.runs_in_flight() == 1).await;
    drop(stream);
    until(async || rig.metric(r#"ringmail_runs_total{model="held",outcome="cancelled"}"#).await == 1.0).await;
    assert_eq!(rig.metric(r#"ringmail_requests_in_flight{model="held"}"#).await, 0.0);
}

#[tokio::test]
async fn bodies_that_are_cut_off_or_too_large_are_told_so() {
    let rig = Rig::start(&format!("limits = {{ body_mb = 1, text_body_mb = 1, all_bodies_mb = 1 }}\n{HELD}")).await;
    let mut cut = sent(&rig, &(head(100) + "{")).await;
    cut.shutdown().await.unwrap();
    assert!(read_until(&mut cut, "cut off").await.starts_with("HTTP/1.1 400"));
    assert!(read_until(&mut sent(&rig, &head(1 << 40)).await, "limits.body_mb").await.starts_with("HTTP/1.1 413"));
    rig.send("POST", "/v1/embeddings", vec![b' '; 8 << 20]).await.refused(413, "limits.text_body_mb");

    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packed, &vec![b' '; 2 << 20]).unwrap();
    let answer =
        rig.with("content-encoding", "gzip").send("POST", "/v2/models/held/infer", packed.finish().unwrap()).await;
    assert!([413, 429].contains(&answer.status), "{answer:?}");

    // All bodies together have a limit too, and one that is dropped gives its share back.
    let large = one_float(1.0).to_string() + &" ".repeat(600 << 10);
    let other = sent(&rig, &(head(large.len()) + &large)).await;
    until(async || rig.engine.runs_in_flight() == 1).await;
    rig.send("POST", "/v2/models/none/infer", large.clone()).await.refused(429, "limits.all_bodies_mb");
    drop(other);
    until(async || rig.send("POST", "/v2/models/none/infer", large.clone()).await.status == 404).await;
}

#[tokio::test]
async fn slow_clients_are_closed_but_one_that_waits_for_its_run_is_not() {
    let rig = Rig::start(&format!("limits.client_timeout_ms = 500\n{HELD}")).await;
    let waiting = rig.hold(3.0).await;
    let (silent, partial) = (sent(&rig, "").await, sent(&rig, "GET /v2 HTT").await);
    assert!(
        read_until(&mut sent(&rig, &(head(100) + "{")).await, "client_timeout_ms").await.starts_with("HTTP/1.1 408")
    );
    for mut stream in [silent, partial] {
        assert_eq!(soon(stream.read(&mut [0])).await.unwrap_or(0), 0);
    }
    rig.release(1);
    assert_eq!(waiting.await.unwrap().output(), [3.0]);
}

#[tokio::test]
async fn connections_beyond_the_limit_are_told_so() {
    let rig = Rig::start(&format!("limits.connections = 1\n{HELD}")).await;
    let waiting = rig.hold(1.0).await;
    rig.get("/v2").await.refused(429, "limits.connections");
    rig.release(1);
    waiting.await.unwrap().json();
    until(async || rig.get("/v2").await.status == 200).await;
}

#[tokio::test]
async fn a_stop_answers_what_is_under_way_and_takes_no_more() {
    let mut rig = Rig::start(&format!("limits.drain_timeout_ms = 1000000\n{HELD}")).await;
    let (waiting, _idle) = (rig.hold(2.0).await, sent(&rig, "").await);
    rig.stop();
    let ready = async || {
        tower::ServiceExt::oneshot(rig.server.router(), rig.request("GET", "/v2/health/ready", ().into())).await
    };
    until(async || ready().await.unwrap().status() == 503).await;
    rig.release(1);
    assert_eq!(waiting.await.unwrap().output(), [2.0]);
    rig.stopped().await;

    let mut rig = Rig::start(&format!("limits.drain_timeout_ms = 10\n{HELD}")).await;
    let body = one_float(1.0).to_string();
    let _stuck = sent(&rig, &(head(body.len()) + &body)).await;
    until(async || rig.engine.runs_in_flight() == 1).await;
    rig.stop();
    rig.stopped().await;
    until(async || rig.engine.runs_in_flight() == 0).await;
}

#[tokio::test]
async fn tls_is_a_setting() {
    let (files, script) = (Files::new(), format!("{DATA}/../../scripts/make-certificates.sh"));
    let made = std::process::Command::new(script).arg(files.path()).args(["server", "127.0.0.1"]).output();
    if !made.is_ok_and(|made| made.status.success()) {
        assert!(std::env::var_os("RINGMAIL_REQUIRE_EXTRAS").is_none(), "openssl is needed");
        return eprintln!("skipped: this needs openssl");
    }
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(files.path().join("authority.pem")).unwrap()).unwrap();
    let rig =
        Rig::with(files, builder(), &format!("tls = {{ certificate = 'server.pem', key = 'server.key' }}\n{HELD}"))
            .await;
    #[allow(deprecated, reason = "it is the server's too")]
    let config = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots).with_no_client_auth();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let mut stream = soon(connector.connect("127.0.0.1".try_into().unwrap(), sent(&rig, "").await)).await.unwrap();
    let request = "GET /v2 HTTP/1.1\r\nhost: a\r\n\r\n";
    stream.write_all(request.as_bytes()).await.unwrap();
    assert!(read_until(&mut stream, "ringmail").await.starts_with("HTTP/1.1 200"));

    let mut plain = Vec::new();
    _ = soon(sent(&rig, request).await.read_to_end(&mut plain)).await;
    assert!(!plain.starts_with(b"HTTP"));
}
