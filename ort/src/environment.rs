//! Environments. All that one holds is the size of a global pool of threads, as ringmail logs through `tracing`.

use std::ffi::{c_char, c_int};

use ort_sys::{OrtApi, OrtEnv, OrtThreadingOptions};

use crate::c::{Handle, Ignored, Out, entries, release};

#[derive(Clone, Copy, Default)]
pub(crate) struct Environment {
    /// For the sessions that have no number of their own. It is 0 for all the engine's workers.
    pub threads: usize,
}

impl Handle<OrtEnv> for Environment {}
impl Handle<OrtThreadingOptions> for Environment {}

extern "system" fn build_info() -> *const c_char {
    concat!("ringmail ", env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.GetBuildInfoString = build_info;
    api.ReleaseEnv = release::<Environment, _>;
    api.ReleaseThreadingOptions = release::<Environment, _>;
    entries! { api;
        fn CreateEnv(_level: Ignored, _name: Ignored, out: Out<'a, *mut OrtEnv>) {
            out.give(Environment::default());
        }
        fn CreateEnvWithCustomLogger(
            _logger: Ignored, _data: Ignored, _level: Ignored, _name: Ignored, out: Out<'a, *mut OrtEnv>,
        ) {
            out.give(Environment::default());
        }
        fn CreateEnvWithGlobalThreadPools(_level: Ignored, _name: Ignored, pool: &'a Environment, out: Out<'a, *mut OrtEnv>) {
            out.give(*pool);
        }
        fn CreateEnvWithCustomLoggerAndGlobalThreadPools(
            _logger: Ignored, _data: Ignored, _level: Ignored, _name: Ignored, pool: &'a Environment, out: Out<'a, *mut OrtEnv>,
        ) {
            out.give(*pool);
        }
        fn CreateThreadingOptions(out: Out<'a, *mut OrtThreadingOptions>) {
            out.give(Environment::default());
        }
        fn SetGlobalIntraOpNumThreads(pool: &'a mut Environment, count: c_int) {
            pool.threads = count.try_into().unwrap_or(0);
        }
    }
}
