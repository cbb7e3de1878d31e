//! Runs, and their options.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

use ort_sys::{OrtApi, OrtRunOptions, OrtValue, RunAsyncCallbackFn};
use parking_lot::Mutex;
use ringmail::CancelToken;

use crate::c::{FromC, Handle, Out, entries, list, release, slice, write_all};
use crate::convert::Data;
use crate::session::Session;
use crate::status::{self, Result, Status};
use crate::value::Value;

/// Another thread may stop the runs that use these, so all of it is locked.
#[derive(Default)]
pub(crate) struct RunOptions {
    token: Mutex<CancelToken>,
    notes: Mutex<Notes>,
}

/// These are kept only to be read back.
#[derive(Default)]
struct Notes {
    tag: CString,
    severity: Option<c_int>,
    verbosity: c_int,
    entries: HashMap<CString, CString>,
}

impl Handle<OrtRunOptions> for RunOptions {}

/// One run, with all that it needs of its caller's memory.
pub(crate) struct Request {
    inputs: Vec<(String, ringmail::Value)>,
    names: Vec<String>,
    /// For each output, any value of the caller's that it is to be written into.
    places: Vec<Option<Value>>,
    token: Option<CancelToken>,
}

impl Request {
    pub fn new<'a>(
        options: Option<&RunOptions>,
        inputs: impl IntoIterator<Item = (String, &'a Value)>,
        outputs: impl IntoIterator<Item = (String, Option<Value>)>,
    ) -> Result<Request> {
        let read = |(name, value): (String, &Value)| match value.read().and_then(Data::into_engine) {
            Ok(value) => Ok((name, value)),
            Err(status) => Err(status.about(format_args!("the input `{name}`"))),
        };
        let inputs = inputs.into_iter().map(read).collect::<Result<_>>()?;
        let (names, places) = outputs.into_iter().unzip();
        Ok(Request { inputs, names, places, token: options.map(|options| options.token.lock().clone()) })
    }

    /// # Safety
    /// Each pair of arrays is as long as the number with it, and holds names and values. Outputs may be null.
    unsafe fn from_arrays(
        options: Option<&RunOptions>,
        (input_names, inputs, given): (Names, *const *const OrtValue, usize),
        (output_names, outputs, wanted): (Names, *mut *mut OrtValue, usize),
    ) -> Result<Request> {
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            let places = list::<*const OrtValue, Option<&Value>>(outputs.cast(), wanted)?.into_iter();
            let inputs = list(input_names, given)?.into_iter().zip(list(inputs, given)?);
            Request::new(options, inputs, list(output_names, wanted)?.into_iter().zip(places.map(|it| it.cloned())))
        }
    }

    /// The outputs, in the order that they were asked for.
    pub fn run(self, session: &Session) -> Result<Vec<Value>> {
        let net = session.net_for(|name| self.inputs.iter().any(|(given, _)| given == name), &self.names)?;
        let run = self.inputs.into_iter().fold(net.run(), |run, (name, value)| run.input(&name, value));
        let outputs = self.token.iter().fold(run, |run, token| run.cancel_with(token)).wait()?;
        let values =
            self.names.iter().map(|name| outputs.value(name).cloned()).collect::<ringmail::Result<Vec<_>>>()?;
        // A tensor that nothing else shares is handed over with no copy.
        drop(outputs);
        let deliver = |value, place: Option<Value>| match (Data::from_engine(value)?, place) {
            (Data::Tensor(tensor), Some(place)) => place.as_tensor()?.write(tensor).map(|()| place),
            (_, Some(_)) => Err(Status::invalid("only a tensor can be written into a value that is given")),
            (data, None) => Value::new(data),
        };
        let delivered = values.into_iter().zip(self.places).map(|(value, place)| deliver(value, place));
        let named = delivered.zip(&self.names);
        named.map(|(value, name)| value.map_err(|status| status.about(format_args!("the output `{name}`")))).collect()
    }
}

type Names = *const *const c_char;

/// Puts a new handle in each place of `outputs` that is null.
///
/// # Safety
/// The array is as long as `values`.
unsafe fn hand_over(values: Vec<Value>, outputs: *mut *mut OrtValue) {
    let handle = |(value, &place): (Value, &*mut OrtValue)| match place.is_null() {
        true => Box::into_raw(Box::new(value)).cast(),
        false => place,
    };
    let len = values.len();
    // SAFETY: the caller vouches for the length.
    unsafe { write_all(outputs, len, values.into_iter().zip(slice(outputs, len)).map(handle).collect::<Vec<_>>()) }
}

/// A run whose caller has not waited, and what it left for the answer.
struct Later {
    session: *const Session,
    request: Request,
    outputs: *mut *mut OrtValue,
    callback: RunAsyncCallbackFn,
    user_data: *mut c_void,
}

// SAFETY: the C API lets any thread use these until it has made the callback.
unsafe impl Send for Later {}

impl Later {
    fn finish(self) {
        let len = self.request.names.len();
        // SAFETY: the session and the array last until the callback, and the array has a place for each output.
        let status = status::of(|| unsafe { self.request.run(&*self.session).map(|it| hand_over(it, self.outputs)) });
        let (outputs, len) = if status.0.is_null() { (self.outputs, len) } else { (std::ptr::null_mut(), 0) };
        if let Some(callback) = self.callback {
            // SAFETY: this is the one call that the caller expects.
            unsafe { callback(self.user_data, outputs, len, status) }
        }
    }
}

unsafe extern "system" fn config_entry(options: *const OrtRunOptions, key: *const c_char) -> *const c_char {
    // SAFETY: the caller gives a handle and a text.
    let (Ok(options), Ok(key)) = (unsafe { (<&RunOptions>::from_c(options), <&CStr>::from_c(key)) }) else {
        return std::ptr::null();
    };
    options.notes.lock().entries.get(key).map_or(std::ptr::null(), |value| value.as_ptr())
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseRunOptions = release::<RunOptions, _>;
    api.GetRunConfigEntry = config_entry;
    entries! { api;
        fn Run(
            session: &'a Session, options: Option<&'a RunOptions>, input_names: Names, inputs: *const *const OrtValue,
            given: usize, output_names: Names, wanted: usize, outputs: *mut *mut OrtValue,
        ) {
            // SAFETY: the arrays are as long as the caller says.
            unsafe {
                let request = Request::from_arrays(options, (input_names, inputs, given), (output_names, outputs, wanted))?;
                hand_over(request.run(session)?, outputs);
            }
        }
        fn RunAsync(
            session: &'a Session, options: Option<&'a RunOptions>, input_names: Names, inputs: *const *const OrtValue,
            given: usize, output_names: Names, wanted: usize, outputs: *mut *mut OrtValue, callback: RunAsyncCallbackFn,
            user_data: *mut c_void,
        ) {
            // SAFETY: the arrays are as long as the caller says.
            let request = unsafe { Request::from_arrays(options, (input_names, inputs, given), (output_names, outputs, wanted)) };
            let later = Later { session, request: request?, outputs, callback, user_data };
            // The callback may block or release the session, which none of the engine's threads should do.
            let thread = std::thread::Builder::new().name("ringmail-ort".into()).spawn(|| later.finish());
            thread.map_err(|error| Status::failed(error).about("cannot start a thread for the run"))?;
        }
        fn CreateRunOptions(out: Out<'a, *mut OrtRunOptions>) {
            out.give(RunOptions::default());
        }
        fn RunOptionsSetTerminate(options: &'a RunOptions) {
            options.token.lock().cancel();
        }
        fn RunOptionsUnsetTerminate(options: &'a RunOptions) {
            let mut token = options.token.lock();
            if token.is_cancelled() {
                *token = CancelToken::new();
            }
        }
        fn RunOptionsSetRunTag(options: &'a RunOptions, tag: &'a CStr) {
            options.notes.lock().tag = tag.into();
        }
        fn RunOptionsGetRunTag(options: &'a RunOptions, out: Out<'a, *const c_char>) {
            out.set(options.notes.lock().tag.as_ptr());
        }
        fn RunOptionsSetRunLogSeverityLevel(options: &'a RunOptions, level: c_int) {
            options.notes.lock().severity = Some(level);
        }
        fn RunOptionsGetRunLogSeverityLevel(options: &'a RunOptions, out: Out<'a, c_int>) {
            const WARNING: c_int = 2;
            out.set(options.notes.lock().severity.unwrap_or(WARNING));
        }
        fn RunOptionsSetRunLogVerbosityLevel(options: &'a RunOptions, level: c_int) {
            options.notes.lock().verbosity = level;
        }
        fn RunOptionsGetRunLogVerbosityLevel(options: &'a RunOptions, out: Out<'a, c_int>) {
            out.set(options.notes.lock().verbosity);
        }
        fn AddRunConfigEntry(options: &'a RunOptions, key: &'a CStr, value: &'a CStr) {
            options.notes.lock().entries.insert(key.into(), value.into());
        }
    }
}
