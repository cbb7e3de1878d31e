//! Reads requests' bodies within limits on their size, their time, and the memory of all of them together.

use std::future::poll_fn;
use std::io::Read;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{Body, Bytes};
use http_body::Body as _;

use crate::error::{Error, Kind, Result, invalid};

/// How long the rest of a refused body is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

/// The bytes that bodies may still take.
pub(crate) struct Budget(Arc<AtomicUsize>);

/// A share of the budget, which goes back when this is dropped.
pub(crate) struct Charge {
    left: Arc<AtomicUsize>,
    bytes: AtomicUsize,
}

impl Budget {
    pub fn new(bytes: usize) -> Budget {
        Budget(Arc::new(bytes.into()))
    }

    pub fn charge(&self) -> Charge {
        Charge { left: self.0.clone(), bytes: 0.into() }
    }
}

impl Charge {
    pub fn add(&self, bytes: usize) -> Result<()> {
        let taken = self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
        taken.map_err(|_| Kind::Overloaded.error("the requests in hand fill limits.all_bodies_mb; try again later"))?;
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.load(Relaxed) == 0
    }

    /// Moves all of it to a new charge.
    pub fn take(&self) -> Charge {
        Charge { left: self.left.clone(), bytes: self.bytes.swap(0, Relaxed).into() }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.left.fetch_add(*self.bytes.get_mut(), Relaxed);
    }
}

/// The most bytes of a body, and what says so.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub usize, pub &'static str);

impl Limit {
    pub fn check(self, len: u64) -> Result<()> {
        let Limit(most, setting) = self;
        match len <= most as u64 {
            true => Ok(()),
            false => Err(Kind::TooLarge.error(format_args!("the body is over {most} bytes, which is {setting}"))),
        }
    }
}

pub(crate) fn too_slow(timeout: Duration) -> Error {
    Kind::TooSlow.error(format_args!("the body has not arrived in {timeout:?}, which is limits.client_timeout_ms"))
}

pub(crate) async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>> {
    while let Some(frame) = poll_fn(|cx| Pin::new(&mut *body).poll_frame(cx)).await {
        if let Ok(chunk) = frame.map_err(|why| invalid(format_args!("the body is cut off: {why}")))?.into_data() {
            return Ok(Some(chunk));
        }
    }
    Ok(None)
}

/// Memory is taken as bytes arrive, so a length that lies costs nothing.
pub(crate) async fn read(body: &mut Body, limit: Limit, timeout: Duration, charge: &Charge) -> Result<Bytes> {
    let all = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = next_chunk(body).await? {
            append(&mut bytes, &chunk, limit, charge)?;
        }
        Ok(bytes.into())
    };
    tokio::time::timeout(timeout, all).await.map_err(|_| too_slow(timeout))?
}

fn append(bytes: &mut Vec<u8>, chunk: &[u8], limit: Limit, charge: &Charge) -> Result<()> {
    limit.check((bytes.len() + chunk.len()) as u64)?;
    charge.add(chunk.len())?;
    bytes.try_reserve(chunk.len())?;
    bytes.extend_from_slice(chunk);
    Ok(())
}

/// Undoes a `Content-Encoding`. The result has the same limit as a plain body.
pub(crate) fn expand(packed: &[u8], encoding: &[u8], limit: Limit, charge: &Charge) -> Result<Bytes> {
    let mut reader: Box<dyn Read> = match encoding {
        b"gzip" => Box::new(flate2::bufread::GzDecoder::new(packed)),
        b"deflate" => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        _ => return Err(Kind::Unsupported.error("the Content-Encoding must be gzip or deflate")),
    };
    let (mut bytes, mut chunk) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        match reader.read(&mut chunk).map_err(|why| invalid(format_args!("cannot decompress the body: {why}")))? {
            0 => return Ok(bytes.into()),
            len => append(&mut bytes, &chunk[..len], limit, charge)?,
        }
    }
}

/// Most clients send a whole body before they read. If the connection were closed on them, they would never see why.
pub(crate) fn discard(mut body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(tokio::time::timeout(
            LINGER,
            async move { while let Ok(Some(_)) = next_chunk(&mut body).await {} },
        ));
    }
}
