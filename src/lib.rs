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
//! Whatever takes time can be `.await`ed on any executor, or `.wait()`ed for on a plain thread. To add an op type,
//! implement [`Op`]. To test a program on simulated GPUs, use [`testing`].

mod batch;
mod checkpoint;
mod cluster;
mod cost_profile;
mod engine;
mod error;
mod file;
mod graph;
mod load;
mod net;
pub mod npy;
mod outputs;
mod pending;
mod placement;
mod plan;
mod report;
mod settings;
pub mod testing;
pub mod trace;
mod workspace;

pub use batch::Batching;
pub use cluster::Worker;
pub use cost_profile::CostProfile;
pub use engine::{ArgInfo, DeviceInfo, Engine, EngineBuilder, OpTypeInfo};
pub use error::{Error, Result};
pub use graph::{Blob, BlobName, ClosureInputs, Graph, Included, OpBuilder};
pub use load::Load;
pub use net::{Net, Run};
pub use outputs::Outputs;
pub use pending::Pending;
pub use plan::{Chain, Plan, PlannedOp, Transfer};
pub use ringmail_actors::remote::Usage;
pub use ringmail_actors::{CancelToken, Observer, OpStart, OpStop, Priority, RunInfo, SanityCheck, Stats};
pub use ringmail_devices::cuda::{DevicePtr, KernelArg, KernelCall};
pub use ringmail_devices::{Corruption, DType, Device, Element, ErrorKind, Tensor, TensorError, Value, bf16, f16};
pub use ringmail_graph::NetType;
use ringmail_ops::nearest_hint;
pub use ringmail_ops::{
    Arg, ArgKind, Args, GpuContext, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Schema, ShapeContext,
};
pub use settings::Settings;
pub use uuid::Uuid;
pub use workspace::{Swap, Workspace};

/// What `.await` turns a [`Load`], a [`Run`] or a [`Swap`] into.
type BoxFuture<T> = std::pin::Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/cluster.md")]
#[doc = include_str!("../docs/embedding.md")]
#[doc = include_str!("../docs/testing.md")]
struct Manual;
