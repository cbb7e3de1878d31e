//! Reads the text of pages with RapidOCR's three models, as one request each.
//!
//! `cargo run --release --example ocr -- MODELS PAGE... [--gpus] [--trace FILE]`
//!
//! `MODELS` is the folder `models` of the Python package `rapidocr-onnxruntime`, and each page is a PNG or JPEG file.

mod pipeline;
mod pixels;
mod regions;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;
mod text;

use std::path::{Path, PathBuf};
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use ringmail::trace::Sampling;
use ringmail::{Device, Engine, Net};
use support::Result;

const PAGES_IN_FLIGHT: usize = 8;

/// The lines of a page, and how long its caller waited in seconds.
async fn read(ocr: &Net, page: &Path) -> Result<(Vec<String>, f64)> {
    let start = Instant::now();
    let lines = ocr.run().input("file", page.to_owned()).await?.take("lines")?;
    Ok((lines, start.elapsed().as_secs_f64()))
}

fn main() -> Result {
    let (mut paths, mut on_gpus, mut trace) = (Vec::new(), false, None);
    let mut args = std::env::args_os().skip(1);
    while let Some(arg) = args.next() {
        match arg.to_str() {
            Some("--gpus") => on_gpus = true,
            Some("--trace") => trace = Some(args.next().ok_or("--trace needs a file")?),
            _ => paths.push(PathBuf::from(arg)),
        }
    }
    let [models, pages @ ..] = &paths[..] else {
        return Err("usage: ocr MODELS PAGE... [--gpus] [--trace FILE]".into());
    };
    let (engine, devices) =
        if on_gpus { support::engine_with_gpus(None)? } else { (Engine::builder().build()?, [Device::CPU; 2]) };
    let ocr = pipeline::load(&engine, models, devices)?;
    if trace.is_some() {
        engine.tracer().start(Sampling::every_run())?;
    }

    let start = Instant::now();
    let answers = stream::iter(pages).map(|page| read(&ocr, page)).buffered(PAGES_IN_FLIGHT);
    let answers: Vec<_> = engine.block_on(answers.try_collect())?;
    let rate = pages.len() as f64 / start.elapsed().as_secs_f64();
    for (page, (lines, seconds)) in pages.iter().zip(answers) {
        println!("== {} ({seconds:.4} s)", page.display());
        lines.iter().for_each(|line| println!("{line}"));
    }
    println!("== {rate:.3} pages a second");
    Ok(trace.map_or(Ok(()), |file| engine.tracer().take().save(file))?)
}
