//! A loaded net as an op.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use ringmail::testing::{Fault, Sim};
use ringmail::{Batching, Device, ErrorKind, Graph, Tensor};

use crate::kit::*;
use crate::support::*;
use crate::*;

#[test]
fn results_come_in_the_order_of_the_items_on_one_worker() {
    let mut g = Graph::new();
    let x = g.input::<Tensor>("x");
    let y = g.closure("the earlier the slower", |cx| {
        let x = cx.input(0)?.clone();
        cx.sleep(ms(3u64.saturating_sub(numbers_in(&x)[0] as u64)));
        cx.set_output(0, x);
        Ok(())
    });
    y.input(x).output("y");
    for engine in [simulation(0).build().unwrap(), threads(1)] {
        let outer = engine.load(fans_out(&engine.load(g.clone()).max_runs(1).wait().unwrap())).wait().unwrap();
        for count in [0, 1, 4, 1000] {
            let items: Vec<_> = (0..count).map(|item| item as f32).collect();
            assert_eq!(ys(&finish(&engine, outer.run().input("x", floats(&items))).unwrap()), items);
        }
    }
}

#[test]
fn calls_batch_with_each_other_and_with_those_of_other_requests() {
    let (engine, rows, mut g) = (simulation(0).build().unwrap(), Arc::new(Mutex::new(Vec::new())), Graph::new());
    let (x, seen) = (g.input::<Tensor>("x"), rows.clone());
    g.map("y", x, move |x| {
        seen.lock().unwrap().push(x.len());
        x.clone()
    });
    let inner = engine.load(g).batching(Batching::new(8, ms(5))).wait().unwrap();
    let outer = engine.load(fans_out(&inner)).wait().unwrap();
    let requests = [&[1.0, 2.0, 3.0][..], &[4.0, 5.0]];
    let answers = finish(&engine, join_all(requests.map(|x| outer.run().input("x", floats(x)).into_future())));
    assert_eq!(Vec::from_iter(answers.iter().map(|answer| ys(answer.as_ref().unwrap()))), requests);
    assert_eq!(*rows.lock().unwrap(), [5]);
}

#[test]
fn a_long_list_has_only_so_many_calls_under_way() {
    let engine = simulation(0).build().unwrap();
    let inner = engine.load(slow_doubler("inner", Device::CPU, 10)).wait().unwrap();
    let outer = engine.load(fans_out(&inner)).wait().unwrap();
    let mut run = outer.run().input("x", floats(&[1.0; 5000])).into_future();
    assert!(engine.block_on(within(&engine, ms(5), &mut run)).is_none());
    assert_eq!(engine.runs_in_flight(), 1 + 256);
}

#[test]
fn a_model_keeps_its_limit_on_runs_however_full_the_engine_is() {
    let engine = simulation(1).max_runs(1).build().unwrap();
    let inner = engine.load(slow_doubler("inner", gpu(0), 10)).max_runs(2).max_queued(2).wait().unwrap();
    let outer = engine.load(fans_out(&inner)).wait().unwrap();
    // The direct requests take the model's permits, and wait for the engine's, which the outer run holds.
    let runs =
        [(&outer, 20), (&inner, 1), (&inner, 1)].map(|(net, items)| net.run().input("x", floats(&vec![1.0; items])));
    let mut runs = join_all(runs.map(IntoFuture::into_future));
    assert!(engine.block_on(within(&engine, ms(5), &mut runs)).is_none());
    assert_eq!((engine.runs_in_flight(), engine.runs_queued()), (1 + 2, 2));
    assert!(finish(&engine, runs).iter().all(Result::is_ok));
}

#[test]
fn a_failing_item_is_named_and_ends_the_others() {
    let engine = simulation(0).build().unwrap();
    let outer = engine.load(fans_out(&engine.load(touchy()).wait().unwrap())).wait().unwrap();
    let error = finish(&engine, outer.run().input("x", floats(&[f32::INFINITY, 1.0, -1.0]))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadInput);
    assert!(["ask", "item 2", "a row is negative"].iter().all(|words| error.to_string().contains(words)), "{error}");
    engine.block_on(engine.sleep(ms(5)));
    assert_eq!(engine.runs_in_flight(), 0);
}

#[test]
fn lists_go_together_and_other_inputs_are_the_same_for_all() {
    let (engine, mut g) = (simulation(0).build().unwrap(), Graph::new());
    let inputs = ["a", "b", "c"].map(|name| g.input::<u32>(name));
    g.try_map_many(["sum", "product"], inputs.to_vec(), |all| Ok([all[0] + all[1] + all[2], all[0] * all[1] * all[2]]));
    let (inner, mut g) = (engine.load(g).wait().unwrap(), Graph::new());
    let (a, b, c) = (g.input::<Vec<u32>>("a"), g.input::<Vec<u32>>("b"), g.input::<u32>("c"));
    let call = g.call("both", &inner).each("a", a).input("c", c).each("b", b);
    let [sums, products] = call.outputs::<u32, 2>(["sum", "product"]);
    g.map("all", (sums, products), |(sums, products)| [sums.clone(), products.clone()]);
    let outer = engine.load(g).wait().unwrap();
    let run = |b: Vec<u32>| outer.run().input("a", vec![1u32, 2]).input("b", b).input("c", 10u32).wait();
    assert_eq!(run(vec![3, 4]).unwrap().get::<[Vec<u32>; 2]>("all").unwrap(), &[[14, 16], [30, 80]]);
    assert!(run(vec![3]).unwrap_err().to_string().contains("`b` has 1 items, expected 2"));
}

#[test]
fn a_wrong_name_is_refused_at_load() {
    let engine = simulation(0).build().unwrap();
    let inner = engine.load(doubler()).wait().unwrap();
    for (input, output, why) in [
        (Some("xx"), "y", "the call `ask`: the net has no input `xx`; the nearest is `x`"),
        (None, "y", "the call `ask`: the input `x` is missing"),
        (Some("x"), "yy", "the call `ask`: the net has no output `yy`; the nearest is `y`"),
    ] {
        let mut g = Graph::new();
        input.into_iter().fold(g.call("ask", &inner), |call, name| call.input(name, "x")).output::<Tensor>(output);
        assert_eq!(engine.load(g).wait().unwrap_err().to_string(), why);
    }
}

#[test]
fn the_test_kit_does_not_repeat_inner_runs() {
    for outer_of in [asks, calls_once, fans_out] {
        let sim = Sim::gpus(1).seeds(0..5).fault(Fault::fail_at_fence(gpu(0)).at_run(1));
        let scenario = sim.explore(async |engine| {
            let inner = engine.load(slow_doubler("inner", gpu(0), 1)).await?;
            let outer = engine.load(outer_of(&inner)).await?;
            for expected in [Ok(()), Err(ErrorKind::Op), Ok(())] {
                assert_eq!(kind(outer.run().input("x", floats(&[1.0])).await), expected);
            }
            assert_eq!(inner.stats().succeeded(), 2);
            Ok(())
        });
        scenario.unwrap();
    }
}

#[test]
fn the_test_kit_still_compares_what_is_before_and_after_a_call() {
    for (is_before, finding) in [(true, "`x` differed in the run"), (false, "the output `y` differs")] {
        let scenario = Sim::gpus(0).seeds([0]).explore(async |engine| {
            let (inner, mut g, calls) = (engine.load(doubler()).await?, Graph::new(), AtomicUsize::new(0));
            let unsteady = move |x: &Tensor| floats(&[numbers_in(x)[0] + calls.fetch_add(1, SeqCst) as f32]);
            let given = g.input::<Tensor>("given");
            let y = if is_before {
                let x = g.map("x", given, unsteady);
                g.call("ask", &inner).input("x", x).output("y")
            } else {
                let answer = g.call("ask", &inner).input("x", given).output("y");
                g.map("spoilt", answer, unsteady)
            };
            g.output("y", y);
            engine.load(g).await?.run().input("given", floats(&[1.0])).await?;
            Ok(())
        });
        let error = scenario.unwrap_err().to_string();
        assert!(error.contains(finding), "{error}");
    }
}

#[test]
fn a_net_that_calls_itself_without_end_fails() {
    let (engine, itself, mut g) = (threads(2), Arc::new(Mutex::new(None::<Net>)), Graph::new());
    let inner = itself.clone();
    let again = g.closure("again", move |cx| {
        let run = inner.lock().unwrap().as_ref().unwrap().run().into_future();
        cx.finish_later(async { Ok(run.await.map(|_| Vec::new())?) });
        Ok(())
    });
    again.add();
    let net = itself.lock().unwrap().insert(engine.load(g).wait().unwrap()).clone();
    assert!(finish(&engine, net.run()).unwrap_err().to_string().ends_with("runs are nested more than 1000 deep"));
    itself.lock().unwrap().take();
}

#[test]
fn outputs_that_are_not_asked_for_are_let_go_at_once() {
    let (engine, token, most) = (simulation(0).build().unwrap(), Arc::new(()), Arc::new(AtomicUsize::new(0)));
    let (mut g, seen) = (doubler(), most.clone());
    g.map("bulky", (), move |()| {
        seen.fetch_max(Arc::strong_count(&token), SeqCst);
        token.clone()
    });
    let outer = engine.load(fans_out(&engine.load(g).wait().unwrap())).wait().unwrap();
    finish(&engine, outer.run().input("x", floats(&[1.0; 1500]))).unwrap();
    assert!(most.load(SeqCst) <= 2 * 256, "{most:?}");
}
