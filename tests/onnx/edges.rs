//! What a model's inputs and outputs can be, and which inputs a run needs.

use ringmail::{DType, Engine, Graph, Load, Map, Net, Result, Tensor, ValueKind, f16};

use crate::support::*;
use crate::writer::*;

fn load_with(graph: Message, options: impl FnOnce(Load) -> Load) -> Result<Net> {
    options(Engine::builder().workers(2).build()?.load(Graph::from_bytes(model(graph))?)).wait()
}

fn of_tensors(data_type: i64) -> Message {
    message().with(1, message().int(1, data_type))
}

fn sequence(of: Message) -> Message {
    message().with(4, message().with(1, of))
}

fn optional(of: Message) -> Message {
    message().with(9, message().with(1, of))
}

fn map(keys: i64, values: i64) -> Message {
    message().with(5, message().int(1, keys).with(2, of_tensors(values)))
}

fn typed(name: &str, kind: Message) -> Message {
    message().with(1, name).with(2, kind)
}

fn halves(values: &[f32]) -> Tensor {
    Vec::from_iter(values.iter().copied().map(f16::from_f32)).into()
}

fn list(values: &[f32]) -> Tensor {
    values.to_vec().into()
}

#[test]
fn a_sequence_comes_and_goes_as_a_list_in_its_declared_type() {
    let ops = nodes("SequenceAt s i -> x; Neg x -> y; SequenceInsert s y -> t");
    let [s, t] = ["s", "t"].map(|name| typed(name, sequence(of_tensors(HALF))));
    let net = load_with(graph("", ops, "").with(11, s).with(12, t).weight("i", Tensor::scalar(1i64)), |it| it).unwrap();
    let given = vec![halves(&[1.0]), halves(&[2.0, 3.0])];
    let outputs = net.run().input("s", given.clone()).wait().unwrap();
    assert_eq!(outputs.get::<Vec<Tensor>>("t").unwrap()[..], [given, vec![halves(&[-2.0, -3.0])]].concat());
    assert_fails(net.run().input("s", halves(&[1.0])).wait(), "`s` holds a tensor, expected a `Vec<Tensor>`");
    assert_fails(net.run().input("s", vec![list(&[1.0])]).wait(), "holds a tensor that is float32, expected float16");
}

#[test]
fn an_optional_input_may_be_left_out_and_an_empty_output_is_the_unit() {
    let branch = |line| body(graph("", nodes(line), "r"));
    let choice = node("If has -> y")
        .set("then_branch", branch("OptionalGetElement o -> x; Neg x -> n; Optional n -> r"))
        .set("else_branch", branch("Optional -> r"));
    let [o, y] = ["o", "y"].map(|name| typed(name, optional(of_tensors(FLOAT))));
    let graph = graph("", [node("OptionalHasElement o -> has"), choice], "").with(11, o).with(12, y);
    for names_none in [false, true] {
        let net = load_with(graph.clone(), |load| if names_none { load.inputs([""; 0]) } else { load }).unwrap();
        assert_eq!(net.run().input("o", list(&[2.0])).wait().unwrap().tensor("y").unwrap(), &list(&[-2.0]));
        for run in [net.run(), net.run().input("o", ())] {
            assert_eq!(run.wait().unwrap().get::<()>("y").ok(), Some(&()));
        }
    }
}

#[test]
fn maps_go_in_and_come_out() {
    let ops = [
        node("ai.onnx.ml.DictVectorizer m -> row").set("int64_vocabulary", ints(&[9, 4, 5])),
        node("ai.onnx.ml.ZipMap row -> maps").set("classlabels_int64s", ints(&[1, 2, 3])),
        node("ai.onnx.ml.CastMap m -> sorted"),
    ];
    let graph = graph("", ops, "sorted").with(11, typed("m", map(INT64, FLOAT)));
    let graph = graph.with(12, typed("maps", sequence(map(INT64, FLOAT))));
    let opened = Graph::from_bytes(model(graph.clone())).unwrap();
    let kinds = Vec::from_iter(opened.declared_inputs().chain(opened.declared_outputs()).map(|it| it.kind()));
    let keys = DType::I64;
    assert_eq!(kinds, [ValueKind::Map { keys }, ValueKind::Tensor, ValueKind::SequenceOfMaps { keys }]);

    let net = load_with(graph, |it| it).unwrap();
    let pairs = |keys: [i64; 3], values| Map::new(keys.to_vec().into(), list(values)).unwrap();
    let outputs = net.run().input("m", pairs([4, 9, 0], &[1.0, 2.0, 3.0])).wait().unwrap();
    assert_eq!(outputs.get::<Vec<Map>>("maps").unwrap(), &[pairs([1, 2, 3], &[2.0, 1.0, 0.0])]);
    assert_eq!(outputs.tensor("sorted").unwrap(), &floats(&[1, 3], &[3.0, 1.0, 2.0]));
    let by_name = Map::new(vec!["a".to_string()].into(), list(&[1.0])).unwrap();
    assert_fails(net.run().input("m", by_name).wait(), "`m` has keys of string, expected int64");
}

#[test]
fn an_input_with_a_default_is_given_in_some_runs_and_in_its_declared_type() {
    let graph = graph("x", nodes("Add x a -> y"), "y").with(11, declared("a", HALF, "n")).weight("a", halves(&[1.0]));
    let opened = Graph::from_bytes(model(graph.clone())).unwrap();
    assert_eq!(Vec::from_iter(opened.defaulted_inputs().map(|it| (it.name(), it.dtype()))), [("a", Some(DType::F16))]);
    let net = load_with(graph, |load| load.inputs(["x", "a"])).unwrap();
    let sum = |given: Option<Tensor>| {
        let run = given.into_iter().fold(net.run(), |run, a| run.input("a", a));
        run.input("x", list(&[10.0])).wait().unwrap().tensor("y").unwrap().clone()
    };
    assert_eq!(sum(Some(halves(&[2.0, 3.0]))), list(&[12.0, 13.0]));
    assert_eq!([sum(None), sum(Some(list(&[5.0])))], [list(&[11.0]), list(&[15.0])]);
    net.workspace().swap().set("a", halves(&[7.0])).wait().unwrap();
    assert_eq!(sum(None), list(&[17.0]));
    assert_fails(net.run().wait(), "the input `x` is missing");
}

#[test]
fn a_scalar_may_be_given_as_a_list_of_one() {
    let model = model(graph("", nodes("Neg x -> y"), "y").with(11, declared("x", FLOAT, "")));
    assert_gives(&model, &[("x", list(&[2.0]))], &[Tensor::scalar(-2f32)]);
    assert_fails(try_run(&model, &[("x", list(&[2.0, 3.0]))]), "`x` is [2], expected []");
}

#[test]
fn one_head_needs_only_its_own_inputs() {
    let branch = || body(graph("", nodes("Neg noise -> r"), "r"));
    let mut ops = nodes("Neg a -> left; RandomNormalLike b -> noise; Add left noise -> both");
    ops.push(node("If c -> right").set("then_branch", branch()).set("else_branch", branch()));
    let graph = graph("a b c", ops, "left both right");
    for named in [false, true] {
        let options = |load: Load| if named { load.inputs(["a"]) } else { load }.outputs(["left"]);
        let net = load_with(graph.clone(), options).unwrap();
        assert_eq!(Vec::from_iter(net.input_names()), ["a"]);
        for run in [net.run(), net.run().input("b", list(&[0.0]))] {
            assert_eq!(run.input("a", list(&[2.0])).wait().unwrap().tensor("left").unwrap(), &list(&[-2.0]));
        }
    }
    let short = load_with(graph, |load| load.inputs(["a"]).outputs(["both"]));
    assert_fails(short, "op 1 (RandomNormalLike, `noise`): `b` is missing");
}

#[test]
fn an_initializer_may_be_listed_twice_only_with_the_same_bits() {
    let twice =
        |second| model(graph("", nodes("Neg w -> y"), "y").weight("w", list(&[0.0])).weight("w", list(&[second])));
    assert_eq!(run(&twice(0.0), &[]), [list(&[0.0])]);
    assert_refused(&twice(-0.0), "`w` is given a value twice");
}
