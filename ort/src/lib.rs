//! A back end that puts programs written for the [`ort`](https://docs.rs/ort) crate on ringmail.
//!
//! Turn on `ort`'s feature `alternative-backend`, and make this call before any other use of it:
//!
//! ```
//! ort::set_api(ringmail_ort::api());
//! ```
//!
//! The program then links no ONNX Runtime. The page `docs/ort.md` of ringmail's manual says what is supported.

mod binding;
mod c;
mod convert;
mod engine;
mod environment;
mod memory;
mod metadata;
mod missing;
mod model;
mod options;
mod providers;
mod run;
mod session;
mod status;
mod tensors;
mod types;
mod value;

pub use engine::{engine, set_engine};

#[cfg(doctest)]
#[doc = include_str!("../../docs/ort.md")]
struct Manual;

/// The table of functions to give to `ort::set_api`.
pub fn api() -> ort_sys::OrtApi {
    // Its entries accept most of the options that only tune ONNX Runtime, and fail otherwise.
    let mut api = ort_sys::stub::api();
    let parts = [
        binding::fill,
        environment::fill,
        memory::fill,
        metadata::fill,
        missing::fill,
        options::fill,
        providers::fill,
        run::fill,
        session::fill,
        tensors::fill,
        types::fill,
        value::fill,
    ];
    parts.into_iter().for_each(|fill| fill(&mut api));
    api.GetErrorMessage = status::message;
    api
}
