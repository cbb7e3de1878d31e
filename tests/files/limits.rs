//! What is over a limit is refused by its name, and what is at the limit is taken.

use std::io::{Cursor, Write};

use ringmail::trace::Trace;
use ringmail::{CostProfile, DType, Engine, Graph, Limits, Outputs, Result, Settings, Tensor, npy};
use ringmail_graph::import::text_to_binary;

use crate::{assert_fails, with_file};

fn run_under(limits: Limits, net: &str) -> Result<Outputs> {
    Engine::builder().workers(1).limits(limits).build()?.load(Graph::from_bytes(net)?).wait()?.run().wait()
}

fn array_file(tensor: &Tensor) -> Vec<u8> {
    with_file("", |path| npy::write(&path, tensor).map(|()| std::fs::read(path).unwrap()).unwrap())
}

/// A net as text and in binary.
fn both_forms(text: &str) -> [Vec<u8>; 2] {
    [text.into(), text_to_binary(text.as_bytes()).unwrap()]
}

#[test]
fn the_settings_give_the_same_limits_as_the_builder() {
    let text = "[limits]\nfile_mb = 1\ntensor_mb = 2\nmessage_mb = 3\nops = 4\nnesting = 5";
    let limits = Limits::new().file_mb(1).tensor_mb(2).message_mb(3).ops(4).nesting(5);
    assert_eq!(text.parse::<Settings>().unwrap().limits(), limits);
    assert_fails("limits.nesting = 65".parse::<Settings>(), "`limits.nesting` is 65, expected 0 to 64");
    assert_fails(Engine::builder().limits(limits.tensor_mb(0)).build(), "`limits.tensor_mb` is 0");
}

#[test]
fn a_large_file_is_refused_by_every_reader() {
    let (limits, expected) =
        (&Limits::new().file_mb(1), "the file has 2 MB, over the limit of 1 MB (`limits.file_mb`)");
    let padded = |len| format!("{:len$}", "name: 'n'").into_bytes();
    let large = [padded(1 << 15), vec![b' '; (1 << 20) - (1 << 15) + 1]].concat();
    with_file(&large, |path| {
        assert_fails(Graph::open_with_limits(&path, limits), expected);
        assert_fails(npy::read_with_limits(&path, limits), expected);
        assert_fails(npy::read_archive_with_limits(&path, limits), expected);
        assert_fails(Trace::open_with_limits(&path, limits), expected);
        assert_fails(CostProfile::open_with_limits(&path, limits), expected);
        let engine = Engine::builder().workers(1).limits(limits.clone()).build().unwrap();
        assert_fails(engine.new_workspace().restore(&path).wait(), expected);
    });
    assert_fails(Graph::from_bytes_with_limits(&large, limits), expected);
    with_file(&large[..1 << 20], |path| Graph::open_with_limits(path, limits)).unwrap();
    if cfg!(unix) {
        assert_fails(Graph::open_with_limits("/dev/zero", limits), "the file has at least 2 MB");
        assert_fails(Settings::open("/dev/zero"), "expected settings in TOML");
    }
}

#[test]
fn an_archive_is_measured_before_it_is_unpacked() {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for name in ["a", "b"] {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(&array_file(&Tensor::zeros(DType::U8, [(1 << 20) + 1]).unwrap())).unwrap();
    }
    let bomb = archive.finish().unwrap().into_inner();
    assert!(bomb.len() < 10_000);
    let read = |limits| with_file(&bomb, |path| npy::read_archive_with_limits(path, &limits));
    assert_fails(read(Limits::new().file_mb(2)), "the file unpacks to 3 MB, over the limit of 2 MB");
    assert_fails(read(Limits::new().tensor_mb(1)), "array `a`: a tensor of uint8[1048577] would take 2 MB");
    assert_eq!(read(Limits::new().file_mb(3).tensor_mb(2)).unwrap().len(), 2);
}

#[test]
fn a_large_tensor_in_a_file_is_refused() {
    let limits = Limits::new().tensor_mb(1);
    let strings = array_file(&Tensor::zeros(DType::String, [20_000]).unwrap());
    assert_fails(with_file(strings, |path| npy::read_with_limits(path, &limits)), "20000 strings of up to 4 bytes");

    let engine = Engine::builder().workers(1).limits(limits.clone()).build().unwrap();
    let workspace = engine.new_workspace();
    workspace.swap().insert("w", Tensor::zeros(DType::F32, [300_000]).unwrap()).wait().unwrap();
    let restored = with_file("", |path| workspace.save(&path).wait().and_then(|()| workspace.restore(&path).wait()));
    assert_fails(restored, "`w`: a tensor of float32[300000] would take 2 MB");

    let given = format!("op {{ type: 'A' arg {{ name: 'values' floats: [{}0] }} }}", "0,".repeat(1 << 18));
    assert_fails(Graph::from_bytes_with_limits(given, &limits), "argument `values`: a tensor of float32[262145]");
}

#[test]
fn an_op_cannot_make_a_larger_tensor() {
    let fill = |op: &str, args: &str| format!("op {{ type: '{op}' output: 'y' arg {{ name: 'shape' {args} }} }}");
    let small = || Limits::new().tensor_mb(1);
    // One is folded when the net is loaded, and the other is not.
    for op in ["ConstantFill", "UniformFill"] {
        run_under(small(), &fill(op, "ints: [512, 512]")).unwrap();
        assert_fails(
            run_under(small(), &fill(op, "ints: [512, 513]")),
            "a tensor of float32[512, 513] would take 2 MB",
        );
        assert_fails(run_under(Limits::new(), &fill(op, "ints: [100000, 100000]")), "over the limit of 8192 MB");
        assert_fails(run_under(Limits::new(), &fill(op, "ints: [4294967296, 4294967296]")), "too large");
    }
    let flags = fill("ConstantFill", "ints: 2000000 } arg { name: 'dtype' i: 5");
    assert_fails(run_under(small(), &flags), "a tensor of bool[2000000]");
}

#[test]
fn copies_of_a_long_string_count_in_full() {
    let words = |count: usize| {
        let value = format!("arg {{ name: 'value' s: '{}' }} arg {{ name: 'dtype' i: 4 }}", "x".repeat(100_000));
        format!("op {{ type: 'ConstantFill' output: 's' arg {{ name: 'shape' ints: {count} }} {value} }}")
    };
    let gather =
        "op { type: 'ConstantFill' output: 'i' arg { name: 'shape' ints: 1000000 } arg { name: 'value' i: 0 } }
        op { type: 'Gather' input: ['s', 'i'] output: 'y' }";
    for net in [words(1_000_000), words(1) + gather] {
        assert_fails(run_under(Limits::new(), &net), "1000000 strings of up to 100000 bytes would take");
    }
}

fn nested(depth: usize) -> String {
    let level = "op { type: 'If' input: 'c' arg { name: 'then_net' n { ";
    level.repeat(depth) + "op { type: 'Spin' }" + &"} } }".repeat(depth)
}

#[test]
fn ops_are_counted_with_those_in_bodies() {
    let expected = "the net has more than the limit of 4 ops (`limits.ops`)";
    for net in ["op { type: 'Spin' } ".repeat(5), nested(4)] {
        for file in both_forms(&net) {
            Graph::from_bytes_with_limits(&file, &Limits::new().ops(5)).unwrap();
            assert_fails(Graph::from_bytes_with_limits(&file, &Limits::new().ops(4)), expected);
        }
        assert_fails(run_under(Limits::new().ops(4), &net), expected);
    }
    for file in both_forms(&format!("op {{ type: 'Spin' {} }}", "arg { } ".repeat(1001))) {
        assert_fails(Graph::from_bytes(file), "argument count is over 1000");
    }
}

#[test]
fn nesting_is_bounded() {
    let expected = "nested more than 2 deep (`limits.nesting`)";
    for file in both_forms(&nested(3)) {
        Graph::from_bytes_with_limits(&file, &Limits::new().nesting(3)).unwrap();
        assert_fails(Graph::from_bytes_with_limits(&file, &Limits::new().nesting(2)), expected);
    }
    assert_fails(run_under(Limits::new().nesting(2), &nested(3)), expected);
    both_forms(&nested(32)).into_iter().for_each(|file| drop(Graph::from_bytes(file).unwrap()));
}

#[test]
fn an_op_cannot_be_made_to_keep_a_record_of_each_of_too_many_things() {
    let fill =
        |name, shape| format!("op {{ type: 'ConstantFill' output: '{name}' arg {{ name: 'shape' ints: {shape} }} }}");
    let parts = fill("x", "[1000000000, 0]") + "op { type: 'SplitToSequence' input: 'x' output: 'y' }";
    assert_fails(run_under(Limits::new(), &parts), "1000000000 parts would take");
    let bins = "op { type: 'RoIAlign' input: ['x', 'r'] output: 'y' arg { name: 'pooled_h' i: 100000000 } }";
    assert_fails(run_under(Limits::new(), &(fill("x", "[1, 1, 1, 1]") + &fill("r", "[1, 4]") + bins)), "at most 4096");
    let samples = bins.replace("pooled_h' i: 100000000", "sampling_ratio' i: 65536");
    assert_fails(
        run_under(Limits::new(), &(fill("x", "[1, 1, 1, 1]") + &fill("r", "[1, 4]") + &samples)),
        "at most 1024",
    );
}
