//! What a model's file says about itself.

use std::collections::BTreeMap;
use std::ffi::c_char;

use ort_sys::{OrtApi, OrtModelMetadata};
use ringmail::Origin;

use crate::c::{Handle, Ignored, Out, entries, release};
use crate::memory::{hand_out, hand_out_text};
use crate::session::Session;
use crate::status::Result;

struct Metadata {
    origin: Origin,
    custom: BTreeMap<String, String>,
}

impl Handle<OrtModelMetadata> for Metadata {}

type Text<'a> = Out<'a, *mut c_char>;

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseModelMetadata = release::<Metadata, _>;
    entries! { api;
        fn SessionGetModelMetadata(session: &'a Session, out: Out<'a, *mut OrtModelMetadata>) {
            out.give(Metadata { origin: session.graph.origin().clone(), custom: session.graph.metadata().clone() });
        }
        fn ModelMetadataGetProducerName(metadata: &'a Metadata, _allocator: Ignored, out: Text<'a>) {
            out.set(hand_out_text(&metadata.origin.producer)?);
        }
        fn ModelMetadataGetDomain(metadata: &'a Metadata, _allocator: Ignored, out: Text<'a>) {
            out.set(hand_out_text(&metadata.origin.domain)?);
        }
        fn ModelMetadataGetDescription(metadata: &'a Metadata, _allocator: Ignored, out: Text<'a>) {
            out.set(hand_out_text(&metadata.origin.description)?);
        }
        fn ModelMetadataGetGraphName(metadata: &'a Metadata, _allocator: Ignored, out: Text<'a>) {
            out.set(hand_out_text(&metadata.origin.graph_name)?);
        }
        fn ModelMetadataGetGraphDescription(metadata: &'a Metadata, _allocator: Ignored, out: Text<'a>) {
            out.set(hand_out_text(&metadata.origin.graph_description)?);
        }
        fn ModelMetadataGetVersion(metadata: &'a Metadata, out: Out<'a, i64>) {
            out.set(metadata.origin.version);
        }
        fn ModelMetadataLookupCustomMetadataMap(metadata: &'a Metadata, _allocator: Ignored, key: String, out: Text<'a>) {
            out.set(metadata.custom.get(&key).map_or(Ok(std::ptr::null_mut()), |text| hand_out_text(text))?);
        }
        fn ModelMetadataGetCustomMetadataMapKeys(
            metadata: &'a Metadata, _allocator: Ignored, out: Out<'a, *mut *mut c_char>, len: Out<'a, i64>,
        ) {
            let keys = metadata.custom.keys().map(|key| hand_out_text(key)).collect::<Result<Vec<_>>>()?;
            out.set(hand_out(&keys)?);
            len.set(keys.len() as i64);
        }
    }
}
