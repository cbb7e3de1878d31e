//! The options of a session that make a difference here.

use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::path::PathBuf;
use std::ptr::{NonNull, slice_from_raw_parts};

use ort_sys::{OrtApi, OrtPrepackedWeightsContainer, OrtSessionOptions, OrtValue, os_char};
use ringmail::{Device, Tensor};

use crate::c::{Handle, Out, entries, list, release, slice};
use crate::value::Value;

#[derive(Clone, Default)]
pub(crate) struct Options {
    /// The most that one run may use, or 0 for all the engine's workers.
    pub threads: usize,
    pub device: Option<Device>,
    /// The sizes to report for free dimensions of these names.
    pub sizes: HashMap<String, i64>,
    /// These take the place of the model's own.
    pub weights: Vec<(String, Tensor)>,
    /// Files of external data, by name. The caller keeps their bytes until the session is made.
    pub data_files: Vec<(PathBuf, *const [u8])>,
    /// The start of the path of a trace.
    pub trace_prefix: Option<PathBuf>,
}

impl Handle<OrtSessionOptions> for Options {}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseSessionOptions = release::<Options, _>;
    entries! { api;
        fn CreateSessionOptions(out: Out<'a, *mut OrtSessionOptions>) {
            out.give(Options::default());
        }
        fn CloneSessionOptions(options: &'a Options, out: Out<'a, *mut OrtSessionOptions>) {
            out.give(options.clone());
        }
        fn SetIntraOpNumThreads(options: &'a mut Options, count: c_int) {
            options.threads = count.try_into().unwrap_or(0);
        }
        fn EnableProfiling(options: &'a mut Options, prefix: PathBuf) {
            options.trace_prefix = Some(prefix);
        }
        fn DisableProfiling(options: &'a mut Options) {
            options.trace_prefix = None;
        }
        fn AddFreeDimensionOverrideByName(options: &'a mut Options, name: String, size: i64) {
            options.sizes.insert(name, size);
        }
        fn AddInitializer(options: &'a mut Options, name: String, weight: &'a Value) {
            options.weights.push((name, weight.as_tensor()?.read()?));
        }
        fn AddExternalInitializers(
            options: &'a mut Options, names: *const *const c_char, weights: *const *const OrtValue, len: usize,
        ) {
            // SAFETY: the arrays hold `len` names and values.
            let (names, weights): (Vec<String>, Vec<&Value>) = unsafe { (list(names, len)?, list(weights, len)?) };
            for (name, weight) in names.into_iter().zip(weights) {
                options.weights.push((name, weight.as_tensor()?.read()?));
            }
        }
        fn AddExternalInitializersFromMemory(
            options: &'a mut Options, names: *const *const os_char, starts: *const *mut c_char, sizes: *const usize, len: usize,
        ) {
            // SAFETY: each array has `len` elements.
            let (names, starts, sizes) = unsafe { (list::<_, PathBuf>(names, len)?, slice(starts, len), slice(sizes, len)) };
            let contents = starts.iter().zip(sizes).map(|(start, &size)| slice_from_raw_parts(start.cast::<u8>(), size));
            options.data_files.extend(names.into_iter().zip(contents));
        }
        // Each session packs its own weights, so the container holds nothing.
        fn CreatePrepackedWeightsContainer(out: Out<'a, *mut OrtPrepackedWeightsContainer>) {
            out.set(NonNull::dangling().as_ptr());
        }
    }
}
