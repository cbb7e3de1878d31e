//! Sessions: a loaded model, and what it declares.

use std::collections::HashMap;
use std::ffi::{c_char, c_void};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use ort_sys::{OrtApi, OrtSession, OrtTypeInfo};
use parking_lot::Mutex;
use ringmail::trace::Sampling;
use ringmail::{BlobInfo, Device, Engine, Graph, Load, Net};

use crate::c::{Handle, Ignored, Out, entries, release, slice};
use crate::convert;
use crate::engine::engine;
use crate::environment::Environment;
use crate::memory::hand_out_text;
use crate::model::{self, Source};
use crate::options::Options;
use crate::status::{Result, Status};
use crate::types::TypeInfo;

pub(crate) struct Session {
    engine: Engine,
    net: Net,
    /// The model without its weights.
    pub graph: Graph,
    placing: Placing,
    /// Nets on the same weights, each loaded when a run first lacks an input or gives one that has a default.
    variants: Mutex<HashMap<Variant, Net>>,
    sizes: HashMap<String, i64>,
    trace_prefix: Mutex<Option<PathBuf>>,
}

impl Handle<OrtSession> for Session {}

#[derive(PartialEq, Eq, Hash)]
struct Variant {
    /// These are named only if some of them have defaults.
    inputs: Option<Vec<String>>,
    /// These are named only if an input is missing.
    outputs: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
struct Placing {
    device: Option<Device>,
    threads: usize,
}

impl Placing {
    fn load(self, engine: &Engine, graph: Graph) -> Load {
        let mut load = engine.load(graph);
        if (1..std::thread::available_parallelism().map_or(1, usize::from)).contains(&self.threads) {
            load = load.max_parallel_ops(1).max_op_threads(self.threads);
        }
        self.device.into_iter().fold(load, Load::place)
    }
}

impl Session {
    fn new(environment: &Environment, source: Source<'_>, options: Option<&Options>) -> Result<Session> {
        let Options { threads, device, sizes, weights, data_files, trace_prefix } =
            options.cloned().unwrap_or_default();
        // SAFETY: the caller keeps these bytes until the session is made.
        let data_files = data_files.iter().map(|(name, bytes)| (&**name, unsafe { slice(bytes.cast(), bytes.len()) }));
        let engine = engine()?;
        let whole = model::read(&engine, source, &data_files.collect::<Vec<_>>())?;
        let graph = whole.without_weights();
        let placing = Placing { device, threads: if threads > 0 { threads } else { environment.threads } };
        let net = placing.load(&engine, whole).wait()?;
        if !weights.is_empty() {
            weights.into_iter().fold(net.workspace().swap(), |swap, (name, weight)| swap.set(name, weight)).wait()?;
        }
        if trace_prefix.is_some() {
            engine.tracer().start(Sampling::every_run())?;
        }
        Ok(Session {
            engine,
            net,
            graph,
            placing,
            variants: Mutex::default(),
            sizes,
            trace_prefix: trace_prefix.into(),
        })
    }

    /// The net that makes these outputs from the inputs that are given.
    pub fn net_for(&self, is_given: impl Fn(&str) -> bool, outputs: &[String]) -> Result<Net> {
        let (graph, is_wanted) = (&self.graph, |name: &str| outputs.iter().any(|wanted| wanted == name));
        let is_head = graph.declared_inputs().any(|input| !input.is_optional() && !is_given(input.name()))
            && !self.net.output_names().all(is_wanted);
        let defaulted = || graph.defaulted_inputs().filter(|input| is_given(input.name()));
        let has_defaulted = defaulted().next().is_some();
        if !is_head && !has_defaulted {
            return Ok(self.net.clone());
        }
        let inputs = graph.declared_inputs().filter(|input| !is_head || is_given(input.name())).chain(defaulted());
        let variant = Variant {
            inputs: has_defaulted.then(|| inputs.map(|input| input.name().into()).collect()),
            outputs: is_head
                .then(|| self.net.output_names().filter(|name| is_wanted(name)).map(String::from).collect()),
        };
        let mut variants = self.variants.lock();
        if let Some(net) = variants.get(&variant) {
            return Ok(net.clone());
        }
        let load = self.placing.load(&self.engine, graph.clone()).workspace(self.net.workspace());
        let net = variant.outputs.iter().fold(variant.inputs.iter().fold(load, Load::inputs), Load::outputs).wait()?;
        Ok(variants.entry(variant).or_insert(net).clone())
    }

    fn defaulted(&self, index: usize) -> Result<BlobInfo<'_>> {
        let missing = || Status::invalid(format!("there is no overridable initializer {index}"));
        self.graph.defaulted_inputs().nth(index).ok_or_else(missing)
    }

    fn input(&self, index: usize) -> Result<BlobInfo<'_>> {
        self.graph.declared_inputs().nth(index).ok_or_else(|| Status::invalid(format!("there is no input {index}")))
    }

    fn output(&self, index: usize) -> Result<BlobInfo<'_>> {
        self.graph.declared_outputs().nth(index).ok_or_else(|| Status::invalid(format!("there is no output {index}")))
    }

    fn type_of(&self, blob: BlobInfo<'_>) -> TypeInfo {
        convert::declared_type(blob, &self.sizes)
    }

    /// Returns the path of the trace, which is empty if none was asked for.
    fn end_trace(&self) -> Result<String> {
        let Some(prefix) = self.trace_prefix.lock().take() else { return Ok(String::new()) };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (path, tracer) = (format!("{}_{}.json", prefix.display(), now.as_millis()), self.engine.tracer());
        tracer.stop();
        tracer.take().save(&path)?;
        Ok(path)
    }
}

pub(crate) fn fill(api: &mut OrtApi) {
    api.ReleaseSession = release::<Session, _>;
    entries! { api;
        fn CreateSession(env: &'a Environment, path: PathBuf, options: Option<&'a Options>, out: Out<'a, *mut OrtSession>) {
            out.give(Session::new(env, Source::File(&path), options)?);
        }
        fn CreateSessionWithPrepackedWeightsContainer(
            env: &'a Environment, path: PathBuf, options: Option<&'a Options>, _packed: Ignored, out: Out<'a, *mut OrtSession>,
        ) {
            out.give(Session::new(env, Source::File(&path), options)?);
        }
        fn CreateSessionFromArray(
            env: &'a Environment, bytes: *const c_void, len: usize, options: Option<&'a Options>, out: Out<'a, *mut OrtSession>,
        ) {
            // SAFETY: the model has `len` bytes.
            out.give(Session::new(env, Source::Bytes(unsafe { slice(bytes.cast(), len) }), options)?);
        }
        fn CreateSessionFromArrayWithPrepackedWeightsContainer(
            env: &'a Environment, bytes: *const c_void, len: usize, options: Option<&'a Options>, _packed: Ignored,
            out: Out<'a, *mut OrtSession>,
        ) {
            // SAFETY: the model has `len` bytes.
            out.give(Session::new(env, Source::Bytes(unsafe { slice(bytes.cast(), len) }), options)?);
        }
        fn SessionGetInputCount(session: &'a Session, out: Out<'a, usize>) {
            out.set(session.graph.declared_inputs().len());
        }
        fn SessionGetOutputCount(session: &'a Session, out: Out<'a, usize>) {
            out.set(session.graph.declared_outputs().len());
        }
        fn SessionGetOverridableInitializerCount(session: &'a Session, out: Out<'a, usize>) {
            out.set(session.graph.defaulted_inputs().len());
        }
        fn SessionGetOverridableInitializerName(
            session: &'a Session, index: usize, _allocator: Ignored, out: Out<'a, *mut c_char>,
        ) {
            out.set(hand_out_text(session.defaulted(index)?.name())?);
        }
        fn SessionGetOverridableInitializerTypeInfo(session: &'a Session, index: usize, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(session.type_of(session.defaulted(index)?));
        }
        fn SessionGetInputName(session: &'a Session, index: usize, _allocator: Ignored, out: Out<'a, *mut c_char>) {
            out.set(hand_out_text(session.input(index)?.name())?);
        }
        fn SessionGetOutputName(session: &'a Session, index: usize, _allocator: Ignored, out: Out<'a, *mut c_char>) {
            out.set(hand_out_text(session.output(index)?.name())?);
        }
        fn SessionGetInputTypeInfo(session: &'a Session, index: usize, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(session.type_of(session.input(index)?));
        }
        fn SessionGetOutputTypeInfo(session: &'a Session, index: usize, out: Out<'a, *mut OrtTypeInfo>) {
            out.give(session.type_of(session.output(index)?));
        }
        fn SessionEndProfiling(session: &'a Session, _allocator: Ignored, out: Out<'a, *mut c_char>) {
            out.set(hand_out_text(&session.end_trace()?)?);
        }
    }
}
