//! Execution providers. CUDA's stands for the engine's GPUs, whether they are real or simulated.

use std::ffi::{c_char, c_int};

use ort_sys::{OrtApi, OrtCUDAProviderOptionsV2};
use ringmail::Device;

use crate::c::{Handle, Out, answer, entries, list, release};
use crate::engine::engine;
use crate::options::Options;
use crate::status::{Result, Status};

struct Cuda(Device);

impl Handle<OrtCUDAProviderOptionsV2> for Cuda {}

/// The lists that are handed out are this one, and its end.
const NAMES: &[*const c_char; 2] = &[c"CUDAExecutionProvider".as_ptr(), c"CPUExecutionProvider".as_ptr()];

fn check(gpu: Device) -> Result {
    let engine = engine()?;
    match engine.devices().iter().any(|info| info.device() == gpu) {
        true => Ok(()),
        false => Err(Status::failed(engine.why_no_cuda().unwrap_or("there is no such device")).about(gpu)),
    }
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseCUDAProviderOptions = release::<Cuda, _>;
    answer!(api; Ok(()); ReleaseAvailableProviders(names, len));
    entries! { api;
        fn GetAvailableProviders(out: Out<'a, *mut *mut c_char>, len: Out<'a, c_int>) {
            let names = &NAMES[usize::from(check(Device::gpu(0)).is_err())..];
            out.set(names.as_ptr().cast_mut().cast());
            len.set(names.len() as c_int);
        }
        fn CreateCUDAProviderOptions(out: Out<'a, *mut OrtCUDAProviderOptionsV2>) {
            out.give(Cuda(Device::gpu(0)));
        }
        fn UpdateCUDAProviderOptions(cuda: &'a mut Cuda, keys: *const *const c_char, values: *const *const c_char, len: usize) {
            // SAFETY: both arrays hold `len` texts.
            let (keys, values): (Vec<String>, Vec<String>) = unsafe { (list(keys, len)?, list(values, len)?) };
            if let Some((_, index)) = keys.iter().zip(&values).find(|(key, _)| *key == "device_id") {
                let bad = |_| Status::invalid(format!("`device_id` is {index:?}, expected the number of a GPU"));
                cuda.0 = Device::gpu(index.parse().map_err(bad)?);
            }
        }
        fn SessionOptionsAppendExecutionProvider_CUDA_V2(options: &'a mut Options, cuda: &'a Cuda) {
            check(cuda.0)?;
            options.device.get_or_insert(cuda.0);
        }
    }
}
