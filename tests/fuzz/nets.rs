//! The targets `caffe2` and `onnx`: a net's file is read, planned and run.

#[path = "../onnx/writer.rs"]
#[allow(dead_code)]
pub mod writer;

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use ringmail::{CancelToken, Device, Engine, Graph, Tensor, npy};
use ringmail_graph::import::text_to_binary;
use writer::*;

use crate::{Case, REFUSED, Target, engine, in_project, limits, ops, protobuf, text};

/// A loop may rightly go on for ever.
const MOST_OPS_RUN: u32 = 2000;
const LARGEST_SAMPLE: usize = 16 << 10;

pub type Inputs = Vec<(String, Tensor)>;

struct Sample {
    name: String,
    content: Vec<u8>,
    inputs: Inputs,
}

/// The folders in `corpora` that hold a small `file`, and perhaps `inputs.npz`.
fn samples(corpora: impl IntoIterator<Item = PathBuf>, file: &str) -> Vec<Sample> {
    let folders = corpora.into_iter().flat_map(|corpus| fs::read_dir(corpus).unwrap());
    let mut folders: Vec<_> = folders.map(|entry| entry.unwrap().path()).collect();
    folders.sort();
    let open = |folder: PathBuf| {
        let content = fs::read(folder.join(file)).ok().filter(|content| content.len() <= LARGEST_SAMPLE)?;
        let inputs = Some(folder.join("inputs.npz")).filter(|path| path.exists());
        let inputs = inputs.map_or(Ok(Vec::new()), |path| npy::read_archive_with_limits(path, &limits())).ok()?;
        Some(Sample { name: folder.file_name()?.to_str()?.into(), content, inputs })
    };
    folders.into_iter().filter_map(open).collect()
}

/// Loads a graph in one of many ways, and runs it.
pub fn load_and_run(case: &mut Case, engine: &Engine, mut graph: Graph, mut inputs: Inputs) -> &'static str {
    let dice = &mut case.dice;
    // Only weights are packed, folded and fused.
    let weights = if dice.one_in(2) { inputs.split_off(inputs.len().min(1)) } else { Vec::new() };
    weights.into_iter().for_each(|(name, tensor)| _ = graph.state(name, tensor));
    let (token, started) = (CancelToken::new(), AtomicU32::new(0));
    let stop = token.clone();
    let load = engine.load(graph).inputs(inputs.iter().map(|(name, _)| name)).rename(dice.one_in(4));
    let load = load.on_op_start(move |_| {
        if started.fetch_add(1, Ordering::Relaxed) == MOST_OPS_RUN {
            stop.cancel();
        }
    });
    let load = match dice.below(8) {
        0 | 1 => load.place(Device::gpu(0)),
        2 => inputs.iter().fold(load.place_auto(), |load, (name, tensor)| load.example_input(name, tensor.clone())),
        _ => load,
    };
    let Some(net) = case.note(load.wait()) else { return "read" };
    let run = inputs.into_iter().fold(net.run().cancel_with(&token), |run, (name, tensor)| run.input(&name, tensor));
    case.note(run.wait()).map_or("planned", |_| "ran")
}

fn try_file(case: &mut Case, engine: &Engine, sample: &Sample, bytes: &[u8]) -> &'static str {
    let mut inputs = sample.inputs.clone();
    if case.dice.one_in(4) {
        ops::change_inputs(inputs.iter_mut().map(|(_, tensor)| tensor).collect(), &mut case.dice);
    }
    case.begin(&sample.name, format_args!("b\"{}\"\n{inputs:?}", bytes.escape_ascii()));
    match case.note(Graph::from_bytes_with_limits(bytes, &limits())) {
        None => REFUSED,
        // Running it could write traces to any folder.
        Some(_) if bytes.windows(7).any(|word| word == b"tracing") => "read",
        Some(graph) => load_and_run(case, engine, graph, inputs),
    }
}

/// What the recorded cases lack.
const RARE_FIELDS: &str = r#"name: "rare"
type: "async_scheduling"
num_workers: 2
op { type: "Constant" output: "a" arg { name: "value" t { dims: 2 data_type: INT16 raw_data: "\1\2\3\4" } } }
op { type: "Constant" output: "b" arg { name: "value" t { dims: [1, 2] data_type: 12 int32_data: [15360, 0] } } }
op { type: "Constant" output: "c" arg { name: "value" t { data_type: BOOL int32_data: 1 } } }
op { type: "GivenTensorStringFill" output: "s" arg { name: "shape" ints: 2 } arg { name: "values" strings: ["é", "\x41"] } }
op { type: "Spin" output: "d" control_input: "a" device_option { device_type: 1 device_id: 1 } }
op { type: "Sleep" output: "e" arg { name: "ms" i: 5 } device_option { node_name: "far" } engine: "CUDNN" }
op { type: "If" input: "c" output: "d" arg { name: "then_net" n { op { type: "Alias" input: "e" output: "d" } } } }
device_option { device_type: 0 }
"#;

pub fn caffe2(corpora: &[PathBuf]) -> Target {
    let mut samples = samples([in_project("tests/data/caffe2")].into_iter().chain(corpora.to_vec()), "net.pbtxt");
    samples.extend((0..8).map(|_| Sample { name: "rare".into(), content: RARE_FIELDS.into(), inputs: Vec::new() }));
    let as_text = |sample: &Sample| String::from_utf8_lossy(&sample.content).into_owned();
    let texts: Vec<_> = samples.iter().map(as_text).collect();
    let binaries: Vec<_> = samples.iter().map(|sample| text_to_binary(&sample.content).unwrap()).collect();
    let by_token = text::Mutator::new(texts.iter().map(String::as_str));
    let by_field = protobuf::Mutator::new(binaries.iter().map(Vec::as_slice));
    let engine = engine().host("far", "simulated").build().unwrap();
    Box::new(move |case| {
        let (number, dice) = (case.dice.below(samples.len()), &mut case.dice);
        let bytes = match dice.one_in(3) {
            true => by_field.mutate(&binaries[number], dice),
            false => text::as_saved(by_token.mutate(&texts[number], dice), dice),
        };
        try_file(case, &engine, &samples[number], &bytes)
    })
}

/// Models with bodies, functions, sequences and each way to store a tensor.
fn written_models() -> Vec<Sample> {
    let turn = graph("i c v", nodes("local.Leak v -> w"), "c w v");
    let side = |output| body(graph("", [], output));
    let scanned = graph("s r", nodes("Add s r -> t"), "t t");
    let control = [
        node("Loop n _ x -> y all").set("body", body(turn)),
        node("If go -> z").set("then_branch", side("x")).set("else_branch", side("bias")),
        node("Scan bias x -> sum sums").set("body", body(scanned)).set("num_scan_inputs", int(1)),
    ];
    let sequences = nodes("SplitToSequence x -> q; SequenceInsert q x -> p; SequenceAt p n -> y; SequenceErase p -> e");
    let joined = node("ConcatFromSequence e -> z").set("axis", int(0));
    let layers = [
        node("Reshape x listed -> image"),
        node("Conv image filter -> c").set("pads", ints(&[1, 1, 0, 0])),
        node("MaxPool c -> m").set("kernel_shape", ints(&[2, 2])),
        node("Flatten m -> f"),
        node("com.microsoft.BiasGelu f bias -> g"),
        node("MatMul g sparse -> y"),
        node("Resize c _ _ listed -> z").set("mode", message().int(20, 3).with(4, "linear")),
    ];
    let sparse = message().with(1, tensor("sparse", FLOAT, &[1]).float(4, 2.0));
    let sparse = sparse.with(2, tensor("", INT64, &[1]).int(7, 3)).ints(3, &[2, 2]);
    let mains = [
        graph("n go", control, "y all z sum sums"),
        graph("n go", sequences.into_iter().chain([joined]), "y z"),
        graph("n go", layers, "y z")
            .with(15, sparse)
            .weight("filter", Tensor::new([2, 1, 2, 2], vec![1f32; 8]).unwrap()),
    ];
    let leak = function("Leak", "a", [node("LeakyRelu a -> b").set("alpha", reference("by"))], "b");
    let inputs = [("x", Tensor::new([2, 2], vec![1f32; 4]).unwrap()), ("n", Tensor::scalar(2i64))];
    let inputs = inputs.into_iter().chain([("go", Tensor::scalar(true))]).map(|(name, tensor)| (name.into(), tensor));
    let sample = |(name, main): (&str, Message)| {
        let main = main.with(11, declared("x", FLOAT, "rows 2")).weight("bias", vec![1f32, 2.0]);
        let main = main.with(5, tensor("listed", INT64, &[4]).ints(7, &[1, 1, 2, 2]));
        let content = model(main).with(25, leak.clone().with(11, float(0.5).with(1, "by"))).0;
        Sample { name: name.into(), content, inputs: inputs.clone().collect() }
    };
    ["control", "sequences", "layers"].into_iter().zip(mains).map(sample).collect()
}

pub fn onnx(corpora: &[PathBuf]) -> Target {
    let written = written_models();
    let found = samples([in_project("tests/data")].into_iter().chain(corpora.to_vec()), "model.onnx");
    let by_field = protobuf::Mutator::new(written.iter().chain(&found).map(|sample| &sample.content[..]));
    let engine = engine().build().unwrap();
    Box::new(move |case| {
        let is_written = case.dice.one_in(5) || case.dice.below(written.len() + found.len()) < written.len();
        let sample = case.dice.pick(if is_written { &written } else { &found });
        let bytes = by_field.mutate(&sample.content, &mut case.dice);
        try_file(case, &engine, sample, &bytes)
    })
}
