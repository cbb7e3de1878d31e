//! Nets that are refused, and runs that fail.

use std::error::Error as _;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use ringmail::{ErrorKind, Graph, OpError, Tensor, Value};

use crate::support::*;

#[test]
fn a_bad_net_is_refused_with_the_place_and_what_was_expected() {
    let cases = [
        (
            r#"op { type: "Rleu" input: "x" output: "y" }"#,
            "op 0 (Rleu, `y`): unknown op type `Rleu`; the nearest is `Relu`",
        ),
        (r#"op { type: "Relu" output: "y" }"#, "op 0 (Relu, `y`): has 0 inputs, expected 1"),
        (
            r#"op { type: "Relu" name: "act" input: "xx" output: "y" }"#,
            "op 0 (Relu, `act`): `xx` is missing: expected an input, a workspace blob from an init net, or an earlier op's \
             output; the input `x` is given but not read, so one of the two may be misspelt",
        ),
        (
            r#"op { type: "Softmax" input: "x" output: "x" }"#,
            "op 0 (Softmax, `x`): `x` is both input 0 and output 0, but the op allows none in place",
        ),
        (r#"op { type: "Sleep" arg { name: "ms" f: 1 } }"#, "op 0 (Sleep): argument `ms` is 1.0, expected an integer"),
        (
            r#"op { type: "Sleep" arg { name: "ms" i: 0 } }"#,
            "op 0 (Sleep): argument `ms` is 0, expected above 0 and under an hour",
        ),
        (
            r#"type: "dagg" op { type: "Spin" }"#,
            "unknown net type `dagg`; expected simple, async_simple, dag, async_dag, async_scheduling or parallel",
        ),
        (
            r#"op { type: "Spin" output: "out" } external_output: "outt""#,
            "cannot fetch `outt`: the net has no such blob; the nearest is `out`",
        ),
        (
            r#"op { type: "If" input: "x" arg { name: "then_net" n { op { type: "Spinn" } } } }"#,
            "op 0 (If), then_net: op 0 (Spinn): unknown op type `Spinn`; the nearest is `Spin`",
        ),
        (
            r#"type: "async_simple" op { type: "Spin" name: "a" } op { type: "Spin" name: "b" device_option { device_type: 1 } }"#,
            "an async_simple net needs one device, but op 0 (Spin, `a`) is on cpu and op 1 (Spin, `b`) is on gpu:0",
        ),
    ];
    let engine = threads(1);
    for (net, message) in cases {
        let error = engine.load(text(net)).inputs(["x"]).wait().unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::BadNet, message));
    }
}

#[test]
fn a_bad_input_is_named() {
    let mut g = text(
        r#"op { type: "FC" name: "fc1" input: ["data", "w", "b"] output: "y" } op { type: "Relu" input: "y" output: "y" }"#,
    );
    g.state("w", Tensor::new([1, 2], vec![1.0f32; 2]).unwrap());
    g.state("b", floats(&[0.0]));
    let net = threads(1).load(g).wait().unwrap();
    let message = |run: ringmail::Run<'_>| run.wait().unwrap_err().to_string();
    assert!(message(net.run()).starts_with("the input `data` is missing"));
    assert_eq!(message(net.run().input("date", ())), "the net has no input `date`; the nearest is `data`");
    assert!(message(net.run().input("w", ())).starts_with("`w` is a workspace blob, not an input"));
    let with = |data: Value| message(net.run().input("data", data));
    let place = "op 0 (FC, `fc1`) on cpu";
    assert_eq!(with(Value::new(1u8)), format!("{place}: `data` holds u8, expected a tensor"));
    assert_eq!(
        with(Tensor::new([1, 2], vec![1.0f64; 2]).unwrap().into()),
        format!("{place}: `data` is float64, expected float32")
    );
    assert!(
        with(Tensor::new([1, 3], vec![1.0f32; 3]).unwrap().into())
            .starts_with(&format!("{place}: `w` is [1, 2], expected"))
    );
}

#[test]
fn a_failed_run_starts_no_descendant_changes_no_state_and_harms_no_later_run() {
    struct Bomb(bool);
    impl Drop for Bomb {
        fn drop(&mut self) {
            assert!(!self.0, "in a drop");
        }
    }
    let ways = [
        ("error", "invalid digit found in string"),
        ("panic", "panicked: on purpose"),
        ("piece", "panicked: in a piece"),
        ("drop", "panicked: in a drop"),
        ("no output", "did not set output 0"),
        ("future", "later"),
        ("future panic", "panicked: later"),
        ("future count", "gave 0 outputs, expected 2"),
    ];
    for engine in [threads(1), threads(4), simulation(0).build().unwrap()] {
        let (descendant, mut g) = (Counter::default(), Graph::new());
        let (how, total) = (g.input::<&str>("how"), g.state("total", floats(&[1.0; 1000])));
        g.op("Add").inputs([total, total]).output(total);
        let risky = g.closure("risky", |cx| {
            let how = *cx.get::<&str>(0)?;
            match how {
                "error" => drop("x".parse::<i32>()?),
                "panic" => panic!("on purpose"),
                "piece" => cx.split(8, |piece| assert!(piece != 5, "in a piece")),
                "no output" => return Ok(()),
                "future" => cx.finish_later(async { Err(OpError::new("later")) }),
                "future panic" => cx.finish_later(async { panic!("later") }),
                "future count" => cx.finish_later(async { Ok(Vec::new()) }),
                _ => {}
            }
            cx.set_output(0, ());
            cx.set_output(1, Bomb(how == "drop"));
            Ok(())
        });
        let [done, _] = risky.input(how).after(total).outputs(["done", "unread"]);
        descendant.op(&mut g).input(done).output("end");
        let net = engine.load(g).outputs(["end"]).wait().unwrap();

        for (successes, (how, message)) in ways.into_iter().enumerate() {
            let error = net.run().input("how", how).wait().unwrap_err();
            assert_eq!(error.to_string(), format!("op 1 (Closure, `risky`) on cpu: {message}"));
            assert_eq!((error.kind(), error.op()), (ErrorKind::Op, Some(1)));
            assert_eq!(error.source().is_some_and(|source| source.is::<std::num::ParseIntError>()), how == "error");
            assert_eq!(net.workspace().tensor("total").unwrap(), floats(&[(1 << successes) as f32; 1000]));
            net.run().input("how", "well").wait().unwrap();
            assert_eq!(descendant.count(), successes + 1);
        }
    }
}

#[test]
fn a_failure_wakes_the_ops_that_wait() {
    for engine in [threads(2), simulation(0).build().unwrap()] {
        let mut g = Graph::new();
        g.state("state", ());
        g.op("Sleep").arg("ms", 3_000_000).output("state");
        g.closure("never", |cx| {
            cx.finish_later(std::future::pending());
            Ok(())
        })
        .add();
        let pause = g.op("Sleep").arg("ms", 5).output("pause");
        g.op("Spin").input(pause).arg("fail", true).add();
        let net = engine.load(g).wait().unwrap();
        // Writers go one at a time, so the second run starts only when the first has drained.
        for _ in 0..2 {
            assert_eq!(net.run().deadline(PATIENCE).wait().unwrap_err().op(), Some(3));
        }
    }
}

#[test]
fn a_deadline_a_dropped_future_and_shutdown_each_end_a_run() {
    let (started, after, mut g) = (Meeting::default(), Counter::default(), Graph::new());
    let starts = started.clone();
    let first = g.map("first", (), move |()| starts.arrive());
    let long = g.op("Sleep").input(first).arg("ms", 3_000_000).output("long");
    after.op(&mut g).input(long).add();
    let engine = threads(1);
    let net = engine.load(g).wait().unwrap();
    let start = |count| {
        let mut future = net.run().into_future();
        assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        started.wait_for(count);
        future
    };

    drop(start(1));
    let future = start(2);
    assert_eq!(net.run().deadline(ms(1)).wait().unwrap_err().kind(), ErrorKind::Deadline);
    engine.shutdown();
    assert_eq!(engine.block_on(future).unwrap_err().kind(), ErrorKind::Shutdown);
    assert_eq!(net.run().wait().unwrap_err().kind(), ErrorKind::Shutdown);
    assert_eq!(after.count(), 0);
}

#[test]
fn an_op_may_drop_the_last_handle_to_its_engine() {
    let (last_handle, dropped, mut g) =
        (Arc::new(Mutex::new(None::<ringmail::Engine>)), Meeting::default(), Graph::new());
    let (handle, go, done) = (last_handle.clone(), Meeting::default(), dropped.clone());
    let started = go.clone();
    g.map("drops", (), move |()| {
        started.arrive();
        started.wait_for(2);
        drop(handle.lock().unwrap().take());
        done.arrive();
    });
    let engine = threads(1);
    let mut future = engine.load(g).wait().unwrap().run().into_future();
    *last_handle.lock().unwrap() = Some(engine);
    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    go.wait_for(1);
    drop(future);
    go.arrive();
    dropped.wait_for(1);
}

#[test]
fn an_output_that_panics_as_a_failed_run_drops_it_harms_nothing() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in a drop");
        }
    }
    let (engine, mut g) = (threads(1), Graph::new());
    let bomb = g.map("bomb", (), |()| Bomb);
    g.op("Spin").arg("fail", 1).after(bomb).output("later");
    let net = engine.load(g).outputs(["bomb", "later"]).wait().unwrap();
    (0..3).for_each(|_| assert_eq!(net.run().wait().unwrap_err().kind(), ErrorKind::Op));
    // A failed run is answered before it has drained.
    let start = std::time::Instant::now();
    while engine.runs_in_flight() > 0 {
        assert!(start.elapsed() < PATIENCE, "a run never drained");
        std::thread::yield_now();
    }
}
