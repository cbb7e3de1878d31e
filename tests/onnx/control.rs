//! `If`, `Loop` and `Scan`. The test kit compares each simulated run with the interpreter's.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ringmail::testing::Sim;
use ringmail::trace::Sampling;
use ringmail::{CancelToken, Device, Engine, ErrorKind, Graph, Tensor};

use crate::support::*;
use crate::writer::*;

fn scalar(value: f32) -> Tensor {
    Tensor::scalar(value)
}

fn choice(line: &str, then: Message, otherwise: Message) -> Message {
    node(line).set("then_branch", body(then)).set("else_branch", body(otherwise))
}

#[test]
fn branches_see_outer_values_and_keep_their_own() {
    let then = graph("", nodes("Add x w -> t; Mul t t -> r"), "r x").weight("w", scalar(1.0));
    let otherwise = graph("", nodes("Sub x w -> t"), "t w").weight("w", scalar(10.0));
    let model = model(graph("c x", [choice("If c -> a b", then, otherwise), node("Neg a -> t")], "t b"));
    let inputs = |holds: bool| [("c", Tensor::scalar(holds)), ("x", scalar(2.0))];
    assert_gives(&model, &inputs(true), &[scalar(-9.0), scalar(2.0)]);
    assert_gives(&model, &inputs(false), &[scalar(8.0), scalar(10.0)]);
}

/// Doubles `start`, a weight, and adds it while the total is below `limit`. Gives the total, and each turn's.
fn doubling(loop_inputs: &str) -> Message {
    let turn = nodes("Add total total -> twice; Add twice start -> next; Less next limit -> again");
    let turn = graph("i c total", turn, "again next")
        .with(12, declared("next", FLOAT, "1"))
        .with(12, declared("i", INT64, ""));
    let repeat = node(&format!("Loop {loop_inputs} start -> last each turns")).set("body", body(turn));
    model(graph("most go limit", [repeat], "last each turns").weight("start", vec![1f32]))
}

#[test]
fn a_loop_ends_at_its_count_or_its_condition() {
    for (loop_inputs, most, go, totals) in [
        ("most go", 2i64, true, &[3.0, 7.0][..]),
        ("most go", 9, true, &[3.0, 7.0, 15.0]),
        ("_ go", 0, true, &[3.0, 7.0, 15.0]),
        ("most _", 1, false, &[3.0]),
        ("most go", 9, false, &[]),
        ("most go", -1, true, &[]),
    ] {
        let inputs = [("most", Tensor::scalar(most)), ("go", Tensor::scalar(go)), ("limit", scalar(10.0))];
        let last = floats(&[1], &[*totals.last().unwrap_or(&1.0)]);
        let turns = Vec::from_iter(0..totals.len() as i64).into();
        assert_gives(&doubling(loop_inputs), &inputs, &[last, floats(&[totals.len(), 1], totals), turns]);
    }
}

fn nested() -> Message {
    let inner = graph("j d sum", nodes("Add sum x -> more"), "d more");
    let count = node("Loop i _ total -> counted").set("body", body(inner));
    let pick = choice("If is_small -> next", graph("", [count], "counted"), graph("", nodes("Neg total -> n"), "n"));
    let outer = graph("i c total", [node("Less i four -> is_small"), pick], "c next x");
    let repeat = node("Loop n _ x -> y copies").set("body", body(outer.weight("four", Tensor::scalar(4i64))));
    model(graph("n x", [repeat], "y copies"))
}

#[test]
fn loops_and_branches_nest() {
    let inputs = [("n", Tensor::scalar(5i64)), ("x", scalar(2.0))];
    assert_gives(&nested(), &inputs, &[scalar(-14.0), floats(&[5], &[2.0; 5])]);
}

#[test]
fn a_model_with_loops_can_be_included() {
    let mut g = Graph::new();
    let (n, x) = (g.state("turns", Tensor::scalar(4i64)), g.state("sum", scalar(1.0)));
    let mut part = g.include("part", Graph::from_bytes(nested()).unwrap());
    let outputs = [("y", part.bind("n", n).bind("x", x).output("y")), ("copies", part.output("copies"))];
    outputs.into_iter().for_each(|(name, blob)| g.output(name, blob));
    let outputs = load(g).run().wait().unwrap();
    assert_eq!(*outputs.tensor("y").unwrap(), scalar(7.0));
    assert_eq!(*outputs.tensor("copies").unwrap(), floats(&[4], &[1.0; 4]));
}

fn swapping() -> Message {
    let repeat = node("Loop n _ a b -> p q").set("body", body(graph("i c u v", [], "c v u")));
    model(graph("n", [repeat], "p q").weight("a", scalar(1.0)).weight("b", scalar(2.0)))
}

#[test]
fn many_turns_of_an_empty_body_need_no_deep_stack() {
    assert_eq!(run(&swapping(), &[("n", Tensor::scalar(20_001i64))]), [scalar(2.0), scalar(1.0)]);
}

#[test]
fn an_endless_loop_shares_its_worker_and_can_be_cancelled() {
    let engine = Engine::builder().workers(1).build().unwrap();
    let (started, has_started) = std::sync::mpsc::channel();
    let ops = AtomicUsize::new(0);
    let endless = engine.load(Graph::from_bytes(swapping()).unwrap()).on_op_start(move |_| {
        if ops.fetch_add(1, Ordering::Relaxed) == 0 {
            started.send(()).unwrap();
        }
    });
    let (endless, token) = (endless.wait().unwrap(), CancelToken::new());
    let run = |turns: i64| endless.run().input("n", Tensor::scalar(turns)).deadline(Duration::from_secs(60));
    std::thread::scope(|scope| {
        let long = scope.spawn(|| run(i64::MAX).cancel_with(&token).wait());
        has_started.recv_timeout(Duration::from_secs(60)).unwrap();
        let short = run(3).wait();
        token.cancel();
        assert_eq!(*short.unwrap().tensor("p").unwrap(), scalar(2.0));
        assert_eq!(long.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

#[test]
fn a_deadline_ends_a_loop_on_a_gpu_and_frees_its_memory() {
    let sim = Sim::gpus(1).seeds(0..3).op_cost("Add", Duration::from_millis(1));
    let explored = sim.explore(async |engine| {
        let net = engine.load(Graph::from_bytes(doubling("_ go"))?).place(Device::gpu(0)).await?;
        let run = net.run().input("go", Tensor::scalar(true)).input("limit", scalar(f32::MAX));
        let error = run.deadline(Duration::from_millis(20)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadline);
        Ok(())
    });
    explored.unwrap();
}

#[test]
fn a_trace_has_one_span_for_all_turns() {
    let engine = Engine::builder().virtual_time(true).op_cost("Less", Duration::from_millis(5)).build().unwrap();
    let net = engine.load(Graph::from_bytes(doubling("_ _")).unwrap()).wait().unwrap();
    engine.tracer().start(Sampling::every_run()).unwrap();
    net.run().input("limit", scalar(10.0)).wait().unwrap();
    let traced = engine.tracer().take().slowest().unwrap();
    let spans: Vec<_> = traced
        .events()
        .iter()
        .filter(|it| !it.op_type().is_empty())
        .map(|it| (it.op_type().to_string(), (it.end() - it.start()).as_millis()))
        .collect();
    assert_eq!(spans, [("Loop".to_string(), 15)]);
}

#[test]
fn errors_say_where_in_a_loop_they_arose() {
    let looping = |lines, outputs| {
        let repeat = node("Loop n _ x -> y").set("body", body(graph("i c v", nodes(lines), outputs)));
        model(graph("n x", [repeat], "y").weight("row", floats(&[1, 2], &[0.0; 2])))
    };
    let run = |model, n: Tensor| try_run(&model, &[("n", n), ("x", scalar(1.0))]);
    let twice = || Tensor::scalar(2i64);
    assert_fails(
        run(looping("Add v i -> w", "c w"), twice()),
        "op 0 (Loop, `y`), body, op 0 (Add, `w`) on cpu: `i` is int64",
    );
    assert_fails(
        run(looping("Neg v -> w", "w w"), twice()),
        "in turn 0, the body's `w` is float32[] [-1.0], expected one bool",
    );
    assert_fails(
        run(looping("Add v row -> w", "c w v"), twice()),
        "`v` is float32[1, 2], expected float32[] as before",
    );
    assert_fails(run(looping("Neg v -> w", "c w"), scalar(2.0)), "`n` is float32[] [2.0], expected one int64");
    assert_refused(&looping("Neg v -> w", "c"), "in `body`, there are 1 outputs, expected 1 more");
    assert_refused(&looping("Neg y -> w", "c w"), "`y` is missing");
}

#[test]
fn a_scan_slices_and_stacks_along_any_axis_in_either_direction() {
    let scan = node("Scan zero x x -> total sums differences")
        .set("body", body(graph("sum a b", nodes("Add sum a -> next; Sub a b -> d"), "next next d")))
        .set("num_scan_inputs", int(2))
        .set("scan_input_axes", ints(&[1, -1]))
        .set("scan_input_directions", ints(&[0, 1]))
        .set("scan_output_axes", ints(&[-1, 0]))
        .set("scan_output_directions", ints(&[0, 1]));
    let model = model(graph("x", [scan], "total sums differences").weight("zero", vec![0f32; 2]));
    let expected = [
        floats(&[2], &[6.0, 60.0]),
        floats(&[2, 3], &[1.0, 3.0, 6.0, 10.0, 30.0, 60.0]),
        floats(&[3, 2], &[2.0, 20.0, 0.0, 0.0, -2.0, -20.0]),
    ];
    assert_gives(&model, &[("x", floats(&[2, 3], &[1.0, 2.0, 3.0, 10.0, 20.0, 30.0]))], &expected);
    assert_fails(try_run(&model, &[("x", floats(&[1], &[0.0]))]), "expected a tensor with an axis 1");
}

#[test]
fn nesting_is_bounded() {
    let nest = |depth: usize| {
        let wrap = |inner, level| {
            graph("", [choice(&format!("If c -> y{level}"), inner, graph("", [], "c"))], &format!("y{level}"))
        };
        model((0..depth).fold(graph("", [], "c"), wrap).weight("c", Tensor::scalar(true)))
    };
    assert_eq!(run(&nest(32), &[]), [Tensor::scalar(true)]);
    assert_refused(&nest(33), "nested more than 32 deep");
    assert_refused(&nest(500), "nested more than 32 deep");
}
