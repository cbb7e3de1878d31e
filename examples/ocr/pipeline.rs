//! The pipeline: find the lines of a page, turn each the right way up, and read it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringmail::{Batching, Device, Engine, Graph, Net, Tensor};

use crate::pixels::Page;
use crate::regions::{self, Region};
use crate::support::Result;
use crate::text::Alphabet;

/// A net that takes a `file` and gives its `lines`. The first device finds them, and the second reads them.
pub fn load(engine: &Engine, models: &Path, [finding, reading]: [Device; 2]) -> Result<Net> {
    let open = |name: &str, file: &str| Graph::open(models.join(file)).map(|graph| graph.with_name(name));
    let detector = engine.load(open("detect", "ch_PP-OCRv4_det_infer.onnx")?).place(finding).wait()?;
    let batching = Batching::new(if reading.is_cpu() { 1 } else { 16 }, Duration::from_millis(2));
    let classifier = open("classify", "ch_ppocr_mobile_v2.0_cls_infer.onnx")?;
    let classifier = engine.load(classifier).place(reading).batching(batching.clone()).wait()?;
    let recogniser = open("recognise", "ch_PP-OCRv4_rec_infer.onnx")?;
    let alphabet = Alphabet::new(recogniser.metadata().get("character").ok_or("the recogniser has no alphabet")?);
    let batching = batching.pad("x", 3).trim_with("softmax_11.tmp_0", 1, "x", 3, |width| width / 8);
    let recogniser = engine.load(recogniser).place(reading).batching(batching).wait()?;

    // One line, so that each is read as soon as it is upright, and its scores are let go as soon as they are text.
    let mut g = Graph::new().with_name("line");
    let (page, region) = (g.input::<Page>("page"), g.input::<Region>("region"));
    let small = g.try_map("cut", (page, region), |(page, region)| page.for_classifier(region));
    let sides = g.call("classify", &classifier).input("x", small).output::<Tensor>("save_infer_model/scale_0.tmp_1");
    let upright = g.try_map("turn", (page, region, sides), |(page, region, sides)| {
        page.for_recogniser(&if sides.as_slice::<f32>()?[1] > 0.9 { region.upside_down() } else { *region })
    });
    let scores = g.call("recognise", &recogniser).input("x", upright).output::<Tensor>("softmax_11.tmp_0");
    g.try_map("text", scores, move |scores| alphabet.spell(scores));
    let line = engine.load(g).wait()?;

    let mut g = Graph::new().with_name("page");
    let file = g.input::<PathBuf>("file");
    let page = g.try_map("decode", file, |file| Page::open(file));
    let whole = g.try_map("scale", page, |page| page.for_detector());
    let map = g.call("detect", &detector).input("x", whole).output::<Tensor>("sigmoid_0.tmp_0");
    let regions = g.try_map("regions", (page, map), |(page, map)| regions::find(map, page.size()));
    let texts = g.call("read", &line).input("page", page).each("region", regions).output::<Option<String>>("text");
    g.map("lines", texts, |texts| texts.iter().flatten().cloned().collect::<Vec<_>>());
    Ok(engine.load(g).wait()?)
}
