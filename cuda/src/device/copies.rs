//! Copies between the host and cards. The host's side is always pinned, or the driver would block the actor.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::api::call;
use super::card::RawStream;
use super::download::Download;
use super::graphs::Node;
use super::memory::Allocation;
use super::pinned::Pinned;
use super::session::Session;
use ringmail_devices::{ErrorKind, Failure, Piece, Stream, Tensor, TensorInternals};

/// How copies come from another card.
pub(super) enum Route {
    Direct,
    /// With a stream on that card for each of this one's.
    ThroughHost(HashMap<Stream, RawStream>),
}

impl Session {
    /// # Safety
    /// `target` has room for `bytes`, and is this work's to write in the order of `stream`.
    pub unsafe fn upload(&mut self, stream: Stream, target: u64, bytes: &[u8]) -> Result<(), Failure> {
        let staging = Pinned::holding(&self.resources, bytes)?;
        if self.capture.is_none() {
            // SAFETY: the caller's promise.
            return unsafe { self.upload_staged(stream, target, staging, bytes.len()) };
        }
        // The graph gets them once, and copies them on the device in each launch.
        let constant = self.allocate_from_pool(stream, bytes.len())?;
        // SAFETY: the memory is new, and large enough.
        unsafe { self.upload_staged(stream, constant.address, staging, bytes.len()) }?;
        let capture = self.capture.as_mut().expect("it is under way");
        capture.nodes.push(Node::Copy { to: target, from: constant.address, bytes: bytes.len() });
        capture.fixtures.constants.push(constant);
        Ok(())
    }

    unsafe fn upload_staged(
        &mut self,
        stream: Stream,
        target: u64,
        staging: Pinned,
        bytes: usize,
    ) -> Result<(), Failure> {
        let (lane, source) = (&mut self.lanes[stream], staging.start());
        lane.keep(staging);
        let _entered = lane.stream.card.enter()?;
        // SAFETY: the lane keeps the source, and the caller vouches for the target.
        Ok(unsafe { call!(driver::cuMemcpyHtoDAsync_v2(target, source, bytes, lane.stream.raw())) }?)
    }

    /// Queues a copy into `target`, which is new and as large as `source`.
    pub fn copy_in(&mut self, stream: Stream, source: &Tensor, target: &Tensor) -> Result<(), Failure> {
        let (to, bytes) = (self.address(target)?, target.byte_len());
        assert_eq!(source.byte_len(), bytes, "a copy's two sides are of one size");
        let Some(from) = Allocation::of(source) else {
            let on_host = source.on_host()?;
            let content = on_host.as_bytes().map_err(|error| Failure::new(ErrorKind::BadInput, error))?;
            // SAFETY: the target is new, and as large.
            return unsafe { self.upload(stream, to, content) };
        };
        from.owner.health.check()?;
        let (card, peer, lane) = (&self.resources.card, &from.owner.card, &mut self.lanes[stream]);
        let route = self.routes.entry(peer.info.handle).or_insert_with(|| {
            let is_direct = self.settings.peer_copies && (card.is(peer) || card.connect_to(peer));
            if is_direct { Route::Direct } else { Route::ThroughHost(HashMap::new()) }
        });
        let Route::ThroughHost(helpers) = route else {
            let (_entered, raw) = (card.enter()?, lane.stream.raw());
            // SAFETY: the target is new and as large, and the actor holds the source.
            let copied = unsafe {
                match card.is(peer) {
                    true => call!(driver::cuMemcpyDtoDAsync_v2(to, from.address, bytes, raw)),
                    false => {
                        call!(driver::cuMemcpyPeerAsync(to, card.context.0, from.address, peer.context.0, bytes, raw))
                    }
                }
            };
            // Either card's sticky error may surface here. If it is this one's, the next mark finds that out.
            return copied.map_err(|error| Failure::from(error).on(from.owner.device));
        };
        // A call in the other card's context may give that card's sticky error.
        let of_peer = |failure: Failure| failure.on(from.owner.device);
        let helper = match helpers.entry(stream) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => room.insert(RawStream::new(peer).map_err(of_peer)?),
        };
        // This stream has waited for the source's writer, and the helper takes that over.
        let ready = self.resources.events.record(&lane.stream, false)?;
        ready.precede(helper).map_err(of_peer)?;
        let download = Download::queue(&self.resources, helper, from.address, source.dtype(), source.shape());
        let download = download.map_err(of_peer)?;
        let landed = from.owner.events.record(helper, false).map_err(of_peer);
        let landed = landed.and_then(|event| event.precede(&lane.stream).map(|()| event));
        // The staging memory must not be used again while the helper may write to it.
        lane.keep((ready, landed.inspect_err(|_| drop(helper.spin()))?));
        // SAFETY: the target is new, and as large.
        unsafe { self.upload_staged(stream, to, download.staging, bytes) }
    }

    /// Queues copies from tensors on this card into `target`, which is new.
    pub fn copy_pieces(
        &mut self,
        stream: Stream,
        sources: &[Tensor],
        pieces: &[Piece],
        target: &Tensor,
    ) -> Result<(), Failure> {
        let (_entered, raw) = (self.resources.card.enter()?, self.lanes[stream].stream.raw());
        for Piece { source, from, to } in pieces {
            assert!(from.end <= sources[*source].byte_len() && to + from.len() <= target.byte_len());
            let (start, to) =
                (self.address(&sources[*source])? + from.start as u64, self.address(target)? + *to as u64);
            // SAFETY: the piece lies within both tensors. The target is new, and the actor holds the source.
            unsafe { call!(driver::cuMemcpyDtoDAsync_v2(to, start, from.len(), raw)) }?;
        }
        Ok(())
    }

    /// Queues a copy to the host. The result must be handed to the lane.
    pub fn download(&mut self, stream: Stream, source: &Tensor) -> Result<Download, Failure> {
        let (address, resources) = (self.address(source)?, self.resources.clone());
        Download::queue(&resources, &self.lanes[stream].stream, address, source.dtype(), source.shape())
    }
}
