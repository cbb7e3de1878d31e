//! Inputs and outputs that are bound to a session ahead of its runs.

use std::collections::HashMap;

use ort_sys::{OrtApi, OrtIoBinding, OrtValue};
use parking_lot::Mutex;

use crate::c::{Handle, Ignored, Out, entries, release};
use crate::memory::hand_out;
use crate::run::{Request, RunOptions};
use crate::session::Session;
use crate::value::Value;

#[derive(Default)]
struct Binding {
    inputs: HashMap<String, Value>,
    /// In the order of binding, each with any value that it is to be written into.
    outputs: Vec<(String, Option<Value>)>,
    /// The outputs of the latest run.
    results: Mutex<Vec<Value>>,
}

impl Handle<OrtIoBinding> for Binding {}

impl Binding {
    fn bind_output(&mut self, name: String, place: Option<Value>) {
        match self.outputs.iter_mut().find(|(bound, _)| *bound == name) {
            Some(output) => output.1 = place,
            None => self.outputs.push((name, place)),
        }
    }
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseIoBinding = release::<Binding, _>;
    api.ClearBoundInputs = clear_inputs;
    api.ClearBoundOutputs = clear_outputs;
    entries! { api;
        fn CreateIoBinding(_session: Ignored, out: Out<'a, *mut OrtIoBinding>) {
            out.give(Binding::default());
        }
        fn BindInput(binding: &'a mut Binding, name: String, value: &'a Value) {
            binding.inputs.insert(name, value.clone());
        }
        fn BindOutput(binding: &'a mut Binding, name: String, value: &'a Value) {
            binding.bind_output(name, Some(value.clone()));
        }
        fn BindOutputToDevice(binding: &'a mut Binding, name: String, _memory: Ignored) {
            binding.bind_output(name, None);
        }
        fn RunWithBinding(session: &'a Session, options: Option<&'a RunOptions>, binding: &'a Binding) {
            let inputs = binding.inputs.iter().map(|(name, value)| (name.clone(), value));
            *binding.results.lock() = Request::new(options, inputs, binding.outputs.clone())?.run(session)?;
        }
        fn GetBoundOutputValues(binding: &'a Binding, _allocator: Ignored, out: Out<'a, *mut *mut OrtValue>, len: Out<'a, usize>) {
            let results = binding.results.lock();
            let handles: Vec<_> = results.iter().map(|value| Box::into_raw(Box::new(value.clone())).cast()).collect();
            out.set(hand_out(&handles)?);
            len.set(handles.len());
        }
    }
}

unsafe extern "system" fn clear_inputs(binding: *mut OrtIoBinding) {
    // SAFETY: the handle is a binding that nothing else is using.
    unsafe { &mut *binding.cast::<Binding>() }.inputs.clear();
}

unsafe extern "system" fn clear_outputs(binding: *mut OrtIoBinding) {
    // SAFETY: the handle is a binding that nothing else is using.
    let binding = unsafe { &mut *binding.cast::<Binding>() };
    binding.outputs.clear();
    binding.results.get_mut().clear();
}
