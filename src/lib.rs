//! Runs operator nets on a CPU pool, GPUs and other hosts at once, with the answer of running them in order.
//!
//! Start an [`Engine`], describe a net as a [`Graph`] or open one from a file, load it, and run the [`Net`]:
//!
//! ```
//! use ringmail::{Engine, Graph};
//!
//! let mut g = Graph::new();
//! let text = g.input::<String>("text");
//! let words = g.map("words", text, |text| text.split_whitespace().count());
//! let letters = g.map("letters", text, |text| text.chars().filter(|c| c.is_alphabetic()).count());
//! let mean = g.map("mean", (letters, words), |(letters, words)| *letters as f64 / *words as f64);
//! g.output("mean", mean);
//!
//! let net = Engine::builder().build()?.load(g).wait()?;
//! let outputs = net.run().input("text", "two short words".to_string()).wait()?;
//! assert_eq!(*outputs.get::<f64>("mean")?, 13.0 / 3.0);
//! # Ok::<(), ringmail::Error>(())
//! ```
//!
//! Whatever takes time can be `.await`ed on any executor, or `.wait()`ed for on a plain thread.
//!
//! | To | Start from |
//! |---|---|
//! | Run a model or closures | [`Engine`], [`Graph`], [`Load`], [`Net`], [`Run`], [`Outputs`] |
//! | Learn what a model takes and gives | [`Engine::inspect`] |
//! | Hold data | [`Tensor`], [`Value`], [`npy`] |
//! | Carry state from run to run, for many streams | [`State`], [`Session`] |
//! | Swap, save or restore weights | [`Workspace`] |
//! | Add an op type | [`Op`], [`Schema`], [`EngineBuilder::register`], [`EngineBuilder::register_onnx`] |
//! | Use GPUs and other hosts | [`Device`], [`Load::place`], [`Load::replicas`], [`EngineBuilder::host`], [`Worker`] |
//! | See what happens | [`Plan`], [`trace`], [`Observer`], [`Stats`] |
//! | Test on simulated GPUs and hosts | [`testing`] |
//!
//! # Features
//!
//! All are off by default. `cluster` adds workers on other hosts, over TCP and TLS. The API is the same without it, but hosts
//! can only be simulated. `ndarray` adds conversions between a [`Tensor`] and that crate's arrays. `sim-tokio` lets the test kit hold
//! tokio's tasks and timers, and belongs among a package's `dev-dependencies`. CUDA needs no feature, as its libraries are loaded when
//! a net first asks for a GPU.
//!
//! # Stability
//!
//! What these pages show keeps working. Enums and structs may gain variants and fields, and traits may gain methods that
//! have a default. Hidden items and the crates named `ringmail-*` are internal, and may change in any release; so may the
//! wording of messages. The only other crates in the API are `half` 2, `serde` 1, `uuid` 1 and, with its feature, `ndarray` 0.17.

#![warn(missing_debug_implementations)]

mod batch;
mod call;
mod checkpoint;
mod cluster;
mod cost_profile;
mod engine;
mod error;
mod file;
mod graph;
mod health;
mod info;
mod input_rule;
mod limits;
mod load;
#[cfg(doctest)]
mod manual;
mod mix_ups;
mod model_info;
mod net;
pub mod npy;
mod outputs;
mod pairing;
mod pending;
mod plan;
mod report;
mod session;
mod settings;
pub mod testing;
pub mod trace;
mod weights;
mod workspace;

pub use batch::Batching;
pub use call::{Call, ForEach, Once};
pub use cluster::Worker;
pub use cost_profile::CostProfile;
pub use engine::{Engine, EngineBuilder};
pub use error::{Error, Result};
pub use graph::{Blob, BlobName, ClosureInputs, Graph, Included, OpBuilder};
#[doc(no_inline)]
pub use half::{bf16, f16};
pub use health::{Health, ReplicaInfo};
pub use info::{ArgInfo, DeviceInfo, GpuCalls, OpTypeInfo};
pub use limits::Limits;
pub use load::Load;
pub use model_info::{BlobInfo, ModelInfo};
pub use net::{Net, Run};
pub use outputs::Outputs;
pub use pairing::State;
pub use pending::Pending;
pub use plan::{DeviceSummary, Plan, PlannedBody, PlannedChain, PlannedCopy, PlannedOp, PlannedStep};
pub use ringmail_actors::{CancelToken, HeldBlobs, Observer, OpStart, OpStop, Priority, RunInfo, SanityCheck, Stats};
pub use ringmail_cluster::WorkerUsage;
pub use ringmail_cuda::CudaLibrary;
pub use ringmail_devices::queue::{DevicePtr, KernelArg, KernelCall};
pub use ringmail_devices::{
    Corruption, DType, Device, Element, ErrorKind, Map, ParseError, Tensor, TensorError, Value,
};
pub use ringmail_graph::import::Origin;
pub use ringmail_graph::{Dimension, NetType, Precision, ValueKind};
use ringmail_ops::nearest_hint;
pub use ringmail_ops::{
    Arg, ArgKind, Args, GpuContext, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Schema, ShapeContext,
};
pub use session::Session;
pub use settings::Settings;
#[doc(no_inline)]
pub use uuid::Uuid;
pub use workspace::{Swap, Workspace};

use testing::{Network, Sim, Stub};
ringmail_devices::opaque_debug!(
    EngineBuilder,
    Included<'g>,
    Load,
    Network,
    OpBuilder<'g>,
    Pending<T>,
    Run<'a>,
    Sim,
    Stub,
    Swap
);

/// What `.await` turns a [`Load`], a [`Run`] or a [`Swap`] into.
type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = Result<T>> + Send>>;
