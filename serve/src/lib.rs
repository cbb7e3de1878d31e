//! Serves models to Triton's, KServe's and OpenAI's clients, over HTTP and gRPC on one port.
//!
//! It uses only the public APIs of [`ringmail`] and [`ringmail_generate`]. `docs/serving.md` lists the routes and the limits.
//!
//! ```no_run
//! use ringmail_serve::{Listener, Server, Settings};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = ringmail::Engine::builder().build()?;
//! let settings = Settings::default().model("embed", "all-MiniLM-L6-v2");
//! let listener = Listener::bind("127.0.0.1:8000", &settings).await?;
//! Server::new(&engine, settings).await?.serve(listener, std::future::pending()).await?;
//! # Ok(())
//! # }
//! ```

mod body;
mod compute;
mod entry;
mod error;
mod gate;
mod generation;
mod inference;
mod keys;
mod listener;
mod metrics;
mod model;
mod openai;
mod parameters;
mod repository;
mod sequences;
mod server;
mod settings;
mod shared;

pub use error::{Error, Result};
pub use listener::Listener;
pub use metrics::EngineMetrics;
pub use prometheus_client;
pub use server::Server;
pub use settings::Settings;

#[cfg(doctest)]
#[doc = include_str!("../../docs/serving.md")]
struct Manual;
