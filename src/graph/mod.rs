//! A net before it is loaded: read from a file, built in code, or both.

mod closures;
mod declared;
mod files;
mod include;
mod op_builder;

use std::any::Any;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use closures::ClosureInputs;
pub(crate) use declared::{Declared, FirstValue};
pub(crate) use files::read_file;
pub use include::Included;
pub use op_builder::OpBuilder;
use ringmail_actors::Rule;
use ringmail_graph::import::Interface;
use ringmail_graph::{Name, Net, OpDef};

use self::sealed::Named;
use crate::{BlobInfo, Limits, Pending, Result, Tensor, Value};

/// A list of ops over named blobs. It means what the ops do when run in order.
///
/// Mistakes, such as an unknown op type or a blob that nothing writes, are reported when it is loaded.
///
/// ```
/// use ringmail::{Engine, Graph, Tensor};
///
/// let mut g = Graph::new();
/// let x = g.input::<Tensor>("x");
/// let bias = g.state("bias", Tensor::from(vec![1.0f32, -5.0]));
/// let sum = g.op("Add").input(x).input(bias).output("sum");
/// g.op("Relu").input(sum).output("y");
///
/// let net = Engine::builder().build()?.load(g).wait()?;
/// let outputs = net.run().input("x", Tensor::from(vec![2.0f32, 2.0])).wait()?;
/// assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [3.0, 0.0]);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Graph {
    pub(crate) net: Net,
    /// The file it came from, for messages.
    pub(crate) source: Option<String>,
    data_files: Vec<PathBuf>,
    interface: Arc<Interface>,
    /// Blobs declared with `input`, which hide workspace blobs.
    pub(crate) inputs: Vec<Declared>,
    pub(crate) state: Vec<FirstValue>,
    /// The results of an ONNX model's nodes, which other nets' blobs in a shared workspace may be named like.
    pub(crate) private: Vec<Name>,
    pub(crate) inits: Vec<Graph>,
    /// The first misuse of the builder.
    pub(crate) mistake: Option<String>,
    /// The stamp and the name of each [`Blob`] given out, in order of stamp.
    handles: Vec<(u64, String)>,
    /// Every name in `handles` and in the first `ops_named` ops.
    names: HashSet<String>,
    ops_named: usize,
}

/// Names a blob of the [`Graph`] that gave it, and the type that the blob holds.
pub struct Blob<T = Tensor> {
    /// No other in the process has it, so a graph knows its own blobs, and those of the graph it was cloned from.
    stamp: u64,
    content: PhantomData<fn() -> T>,
}

static NEXT_STAMP: AtomicU64 = AtomicU64::new(0);

impl<T> Clone for Blob<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Blob<T> {}

impl<T> fmt::Debug for Blob<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob<{}>({})", std::any::type_name::<T>(), self.stamp)
    }
}

mod sealed {
    pub trait Named {
        fn name_in(&self, graph: &mut super::Graph) -> String;
    }
}

/// A [`Blob`], or a blob's name as text.
pub trait BlobName: sealed::Named {}

impl<N: sealed::Named> BlobName for N {}

impl<T> sealed::Named for Blob<T> {
    fn name_in(&self, graph: &mut Graph) -> String {
        let Ok(position) = graph.handles.binary_search_by_key(&self.stamp, |(stamp, _)| *stamp) else {
            let message = || format!("a Blob<{}> belongs to another graph", std::any::type_name::<T>());
            graph.mistake.get_or_insert_with(message);
            return String::new();
        };
        graph.handles[position].1.clone()
    }
}

impl<N: AsRef<str>> sealed::Named for N {
    fn name_in(&self, _: &mut Graph) -> String {
        self.as_ref().into()
    }
}

impl Graph {
    /// A graph with no ops.
    pub fn new() -> Graph {
        Graph::default()
    }

    /// Reads an ONNX model, or a Caffe2 `NetDef` in text or binary. They are told apart by content.
    ///
    /// A model's initializers go into the workspace at load. A model that needs
    /// what is not supported is refused, with a list of all that is missing. One that has nodes for
    /// [your own ops](crate::EngineBuilder::register_onnx) needs [`Engine::open`](crate::Engine::open) instead.
    pub fn open(path: impl AsRef<Path>) -> Result<Graph> {
        Graph::open_with_limits(path, &Limits::new())
    }

    /// As [`open`](Self::open), under other limits than the default ones.
    pub fn open_with_limits(path: impl AsRef<Path>, limits: &Limits) -> Result<Graph> {
        Graph::of_file(path.as_ref(), (&limits.0).into())
    }

    /// As [`open`](Self::open), for async code: awaiting it does not block the runtime.
    pub fn open_async(path: impl AsRef<Path>) -> Pending<Graph> {
        Graph::open_async_with_limits(path, &Limits::new())
    }

    /// As [`open_async`](Self::open_async), under other limits than the default ones.
    pub fn open_async_with_limits(path: impl AsRef<Path>, limits: &Limits) -> Pending<Graph> {
        let (path, limits) = (path.as_ref().to_owned(), limits.clone());
        Pending::new(false, move |place| place.block(move || Graph::open_with_limits(path, &limits)))
    }

    /// Reads the content of a file that [`open`](Self::open) would take. A model with external data needs its file.
    pub fn from_bytes(bytes: impl AsRef<[u8]>) -> Result<Graph> {
        Graph::from_bytes_with_limits(bytes, &Limits::new())
    }

    /// As [`from_bytes`](Self::from_bytes), under other limits than the default ones.
    pub fn from_bytes_with_limits(bytes: impl AsRef<[u8]>, limits: &Limits) -> Result<Graph> {
        Graph::of_bytes(bytes.as_ref(), (&limits.0).into())
    }

    /// Names the net, for traces, their files and the rules that place ops on hosts.
    pub fn with_name(mut self, name: impl Into<String>) -> Graph {
        self.net.name = name.into();
        self
    }

    /// Adds a net to run once when this one is loaded. All that it writes goes into the workspace.
    pub fn with_init(mut self, init: Graph) -> Graph {
        self.inits.push(init);
        self
    }

    /// The files of external data that were read with the model.
    pub fn data_files(&self) -> impl Iterator<Item = &Path> {
        self.data_files.iter().map(PathBuf::as_path)
    }

    /// The inputs that its file declares, without those that have an initializer.
    pub fn declared_inputs(&self) -> impl ExactSizeIterator<Item = BlobInfo<'_>> {
        self.interface.inputs.iter().map(BlobInfo)
    }

    /// The inputs that its file declares with an initializer as their default.
    pub fn defaulted_inputs(&self) -> impl ExactSizeIterator<Item = BlobInfo<'_>> {
        self.interface.defaulted_inputs.iter().map(BlobInfo)
    }

    /// The outputs that its file declares.
    pub fn declared_outputs(&self) -> impl ExactSizeIterator<Item = BlobInfo<'_>> {
        self.interface.outputs.iter().map(BlobInfo)
    }

    /// The `metadata_props` of the ONNX model that it was read from.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.interface.metadata
    }

    /// The producer, version and description of the ONNX model that it was read from.
    pub fn origin(&self) -> &crate::Origin {
        &self.interface.origin
    }

    /// The net's own cap on how many CPU ops of one run go at once: a Caffe2 net's `num_workers`.
    pub fn max_parallel_ops(&self) -> Option<usize> {
        self.net.num_workers
    }

    /// A handle for the blob of this name, such as one that a file's op writes.
    pub fn blob<T>(&mut self, name: impl Into<String>) -> Blob<T> {
        let name = name.into();
        self.names.insert(name.clone());
        let stamp = NEXT_STAMP.fetch_add(1, Ordering::Relaxed);
        self.handles.push((stamp, name));
        Blob { stamp, content: PhantomData }
    }

    /// Declares a blob that each run is given. It must hold a `T`, unless that is [`Value`], which stands for anything.
    pub fn input<T: Any + Send + Sync>(&mut self, name: impl Into<String>) -> Blob<T> {
        let name = name.into();
        self.inputs.push(Declared::new::<T>(name.clone()));
        self.blob(name)
    }

    /// Declares a workspace blob, such as a weight, with its first value. What ops write to it lasts.
    ///
    /// A [shared workspace](crate::Load::workspace) that has the blob already keeps its own value, which must be
    /// of the same type. But if an earlier load gave it another tensor as its first value, this load is refused.
    pub fn state<T: Any + Send + Sync>(&mut self, name: impl Into<String>, initial: T) -> Blob<T> {
        let name = name.into();
        self.state.push(FirstValue { name: name.clone(), value: Value::new(initial), rule: Rule::Start });
        self.blob(name)
    }

    /// Gives `target` the value of `source` from here on. This is how a closure's result becomes the new state.
    ///
    /// ```
    /// use ringmail::{Engine, Graph};
    ///
    /// let mut g = Graph::new();
    /// let count = g.state("count", 0u64);
    /// let next = g.map("next", count, |count| count + 1);
    /// g.assign(count, next);
    ///
    /// let net = Engine::builder().build()?.load(g).wait()?;
    /// net.run().wait()?;
    /// assert_eq!(net.workspace().value("count")?.get(), Some(&1u64));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn assign<T>(&mut self, target: Blob<T>, source: Blob<T>) {
        let (target, source) = (target.name_in(self), source.name_in(self));
        if target != source {
            self.net.ops.push(alias(source, target));
        }
    }

    /// Declares that runs return `blob` under `name`. With none declared, they return the blobs that no op reads.
    pub fn output(&mut self, name: impl Into<String>, blob: impl BlobName) {
        let (name, blob) = (name.into(), blob.name_in(self));
        if name != blob {
            self.net.ops.push(alias(blob, name.clone()));
        }
        self.net.external_outputs.push(name);
    }

    pub(crate) fn name_of(&mut self, blob: impl BlobName) -> String {
        blob.name_in(self)
    }

    /// A blob that no op has used, called `wish` if that is free.
    pub(crate) fn new_blob<T>(&mut self, wish: &str) -> Blob<T> {
        let name = self.unused_name(wish);
        self.blob(name)
    }

    /// `wish`, or that with a number added if a blob already has the name.
    fn unused_name(&mut self, wish: &str) -> String {
        let new_ops = &self.net.ops[self.ops_named..];
        self.names.extend(new_ops.iter().flat_map(|def| def.inputs.iter().chain(&def.outputs)).map(Name::to_string));
        self.ops_named = self.net.ops.len();
        let numbered = (self.ops_named..).map(|number| format!("{wish}#{number}"));
        [wish.to_string()]
            .into_iter()
            .chain(numbered)
            .find(|name| !self.names.contains(name))
            .expect("the numbers have no end")
    }
}

fn alias(from: String, to: String) -> OpDef {
    OpDef { op_type: "Alias".into(), inputs: vec![from.into()], outputs: vec![to.into()], ..OpDef::default() }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("name", &self.net.name).field("ops", &self.net.ops.len()).finish_non_exhaustive()
    }
}
