//! Generates text with a decoder, from a folder as Optimum or ONNX Runtime GenAI leaves it.
//!
//! It is a thin layer over the public API of [`ringmail`]: each stream of tokens is one [`Session`](ringmail::Session).
//!
//! ```no_run
//! use ringmail::Engine;
//! use ringmail_generate::{Folder, Generator, Message, Options};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let (engine, folder) = (Engine::builder().build()?, Folder::open("SmolLM2-135M-Instruct")?);
//! let generator = Generator::load(&engine, &folder).await?;
//! let prompt = folder.chat(&[Message::user("What is a mailbox?")])?;
//! let mut tokens = generator.generate(prompt, &Options::new().max_tokens(100))?;
//! while let Some(token) = tokens.next().await {
//!     print!("{}", token?.text);
//! }
//! # Ok(())
//! # }
//! ```

mod budget;
mod chat;
mod config;
mod decoder;
mod error;
mod folder;
mod generator;
mod options;
mod past;
mod reader;
mod sampling;
mod text;
mod tokens;

pub use chat::Message;
pub use error::{Error, Result};
pub use folder::Folder;
pub use generator::Generator;
pub use options::Options;
pub use tokens::{End, Token, Tokens};

#[cfg(doctest)]
#[doc = include_str!("../../docs/generating.md")]
struct Manual;
