//! More work than the engine can do.

use std::time::Duration;

use futures_util::future::{join, join_all, select};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::{Batching, Device, Engine, ErrorKind, Graph, Load, Net, Priority};

use crate::kit::*;
use crate::support::*;

const WORK_MS: i64 = 20;
const DEADLINE: Duration = Duration::from_millis(10 * WORK_MS as u64);
const SPAN: Duration = Duration::from_secs(4);

/// The requests that succeed, as a share of those that could, when they come at random at `load` times `per_second`.
fn share_of_capacity(engine: &Engine, net: &Net, per_second: f64, load: f64) -> f64 {
    let (mut random, end, mut runs) = (Pcg64Mcg::seed_from_u64(7), engine.now() + SPAN, Vec::new());
    while engine.now() < end {
        engine.block_on(engine.sleep(Duration::from_secs_f64(-random.random::<f64>().ln() / (per_second * load))));
        let run = net.input_names().fold(net.run(), |run, name| run.input(name, floats(&[1.0])));
        runs.push(park(run.deadline(DEADLINE)));
    }
    let outcomes: Vec<_> = runs.into_iter().map(|run| kind(finish(engine, run))).collect();
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Ok(()) | Err(ErrorKind::Deadline))));
    outcomes.iter().filter(|outcome| outcome.is_ok()).count() as f64 / (per_second * (SPAN + DEADLINE).as_secs_f64())
}

fn with_input(mut g: Graph) -> Graph {
    g.op("Relu").input("x").after("t").output("y");
    g.output("y", "y");
    g
}

#[test]
fn most_of_the_capacity_succeeds_under_overload_wherever_the_work_is_done() {
    let worker = far("cpu");
    type Make<'a> = &'a dyn Fn(&Engine) -> Load;
    // Each with how many requests can be under way at full speed.
    let kinds: [(&str, f64, Make<'_>); 11] = [
        ("one op", 2.0, &|engine| engine.load(sleeps(Device::CPU, 1, WORK_MS))),
        ("a chain", 2.0, &|engine| engine.load(sleeps(Device::CPU, 10, WORK_MS / 10))),
        ("one op on a GPU", 1.0, &|engine| engine.load(sleeps(gpu(0), 1, WORK_MS))),
        ("a chain on a GPU", 1.0, &|engine| engine.load(sleeps(gpu(0), 4, WORK_MS / 4))),
        ("a GPU, after a wait outside", 1.0, &|engine| {
            let (mut g, own) = (Graph::new(), engine.clone());
            let fetch = g.closure("fetch", move |cx| {
                let engine = own.clone();
                cx.finish_later(async move {
                    engine.sleep(ms(1)).await;
                    Ok(vec![floats(&[0.0]).into()])
                });
                Ok(())
            });
            let fetched = fetch.output("fetched");
            sleep(&mut g, gpu(0), WORK_MS).after(fetched).output("t");
            engine.load(g)
        }),
        ("another host", 2.0, &|engine| engine.load(sleeps(Device::CPU, 2, WORK_MS / 2)).place_ops(.., worker)),
        ("a writer", 1.0, &|engine| engine.load(counting(sleeps(Device::CPU, 1, WORK_MS), Device::CPU))),
        ("few places", 1.0, &|engine| engine.load(sleeps(Device::CPU, 1, WORK_MS)).max_runs(1)),
        ("an inner net", 2.0, &|engine| {
            engine.load(asks(&engine.load(with_input(sleeps(Device::CPU, 1, WORK_MS))).wait().unwrap()))
        }),
        ("an inner net, and work after it", 1.0, &|engine| {
            let mut g = asks(&engine.load(with_input(sleeps(Device::CPU, 1, WORK_MS))).wait().unwrap());
            sleep(&mut g, Device::CPU, WORK_MS).after("y").add();
            engine.load(g)
        }),
        ("batches", 8.0, &|engine| {
            let mut g = Graph::new();
            let work = |cx: &mut ringmail::OpContext<'_>| {
                cx.sleep(ms(WORK_MS as u64));
                cx.set_output(0, cx.input(0)?.clone());
                Ok(())
            };
            g.closure("work", work).input("x").output("y");
            engine.load(g).batching(Batching::new(4, ms(20)))
        }),
    ];
    for (name, width, make) in kinds {
        for load in [1.5, 3.0] {
            let engine = simulation(1).workers(2).host("far", "simulated").build().unwrap();
            let net = make(&engine).wait().unwrap();
            let share = share_of_capacity(&engine, &net, width * 1e3 / WORK_MS as f64, load);
            println!("{name} at {load}: {share:.2}");
            assert!(share >= 0.8, "{name} at {load} times its capacity: {share}");
        }
    }
}

#[test]
fn a_run_is_shed_only_if_it_has_waited_and_others_want_its_time() {
    let engine = simulation(0).workers(1).build().unwrap();
    let net = engine.load(as_long_as_told()).wait().unwrap();
    let run = async |work_ms: u64, limit_ms| kind(net.run().input("ms", work_ms).deadline(ms(limit_ms)).await);
    (0..20).for_each(|_| finish(&engine, run(100, 120)).unwrap());
    assert_eq!(finish(&engine, join_all([run(1, 50), run(1, 50)])), [Ok(()); 2]);
    assert_eq!(finish(&engine, join_all([run(30, 1000), run(1, 50)])), [Ok(()); 2]);
    let shed = Err(ErrorKind::Deadline);
    assert_eq!(finish(&engine, join_all([run(30, 1000), run(100, 90), run(100, 150)])), [Ok(()), shed, Ok(())]);
}

#[test]
fn a_small_net_waits_for_one_heavy_op_whatever_the_flood() {
    for (callers, priority, uses_gpu) in [
        (64, Priority::Normal, false),
        (64, Priority::High, false),
        (64, Priority::Normal, true),
        (1500, Priority::Normal, false),
    ] {
        let (engine, mut heavy) = (simulation(1).workers(2).build().unwrap(), sleeps(Device::CPU, 20, 10));
        if uses_gpu {
            sleep(&mut heavy, gpu(0), 1).input("t").add();
        }
        let (heavy, small) = (engine.load(heavy).wait().unwrap(), engine.load(doubler()).wait().unwrap());
        let flood = join_all((0..callers).map(|_| heavy.run().priority(priority).into_future()));
        let trickle = async {
            for _ in 0..20 {
                engine.sleep(ms(33)).await;
                let start = engine.now();
                small.run().input("x", floats(&[1.0])).await.unwrap();
                assert!(engine.now() - start <= ms(11), "{:?} beside {callers} at {priority:?}", engine.now() - start);
            }
        };
        finish(&engine, select(flood, Box::pin(trickle)));
        assert_eq!(small.stats().succeeded(), 20);
    }
}

#[test]
fn on_threads_too_a_small_net_gets_the_next_worker_that_ends_an_op() {
    for priority in [Priority::Normal, Priority::High] {
        let (engine, began, may_end, steps) = (threads(1), Meeting::default(), Meeting::default(), Counter::default());
        let (mut heavy, (beginning, ending)) = (Graph::new(), (began.clone(), may_end.clone()));
        let first = move |cx: &mut ringmail::OpContext<'_>| {
            beginning.arrive();
            ending.wait_for(1);
            cx.sleep(ms(5));
            cx.set_output(0, floats(&[0.0]));
            Ok(())
        };
        heavy.closure("first", first).output("t");
        steps.op(&mut heavy).input("t").add();
        let (mut small, seen) = (Graph::new(), steps.clone());
        let x = small.input::<()>("x");
        small.map("seen", x, move |()| seen.count());
        let (heavy, small) = (engine.load(heavy).wait().unwrap(), engine.load(small).wait().unwrap());
        let _flood: Vec<_> = (0..64).map(|_| park(heavy.run().priority(priority))).collect();
        began.wait_for(1);
        let small = park(small.run().input("x", ()));
        may_end.arrive();
        assert_eq!(*finish(&engine, small).unwrap().get::<usize>("seen").unwrap(), 0);
    }
}

#[test]
fn a_flood_of_high_priority_lets_others_through_the_queue() {
    let engine = simulation(0).max_runs(1).build().unwrap();
    let net = engine.load(sleeps(Device::CPU, 1, 1)).wait().unwrap();
    let flood = join_all((0..100).map(|_| net.run().priority(Priority::High).into_future()));
    let ordinary = async { net.run().await.map(|_| engine.now()).unwrap() };
    let mut flood = park(flood);
    assert_eq!(finish(&engine, join(ordinary, &mut flood)).0, ms(18));
}

#[test]
fn a_row_that_never_ends_holds_up_its_batch_mates_only_until_it_times_out() {
    for (is_warm, mates_limit_ms) in [(false, None), (false, Some(400)), (true, None), (true, Some(100))] {
        let engine = simulation(0).workers(2).build().unwrap();
        let net = engine.load(touchy()).batching(Batching::new(8, ms(1))).wait().unwrap();
        let run = |x: f32| net.run().input("x", floats(&[x]));
        if is_warm {
            finish(&engine, run(0.0)).unwrap();
        }
        let mate = |x| mates_limit_ms.into_iter().fold(run(x), |run, limit| run.deadline(ms(limit)));
        let runs = [mate(1.0), run(f32::INFINITY).deadline(ms(100)), mate(2.0), mate(3.0)];
        let answers = finish(&engine, join_all(runs.map(IntoFuture::into_future)));
        let answers: Vec<_> =
            answers.iter().map(|answer| answer.as_ref().map(y).map_err(|error| error.kind())).collect();
        assert_eq!(answers, [Ok(1.0), Err(ErrorKind::Deadline), Ok(2.0), Ok(3.0)], "{is_warm} {mates_limit_ms:?}");
    }
}

#[test]
fn a_batch_that_is_on_time_is_not_run_again_when_a_member_leaves() {
    let (engine, runs, mut g) = (simulation(0).build().unwrap(), Counter::default(), Graph::new());
    let counter = runs.clone();
    let work = move |cx: &mut ringmail::OpContext<'_>| {
        ringmail::Op::run(&counter, cx)?;
        cx.sleep(ms(50));
        cx.set_output(0, cx.input(0)?.clone());
        Ok(())
    };
    g.closure("work", work).input("x").output("y");
    let net = engine.load(g).batching(Batching::new(8, ms(1))).wait().unwrap();
    for round in 1..=2 {
        let run = |limit| net.run().input("x", floats(&[1.0])).deadline(ms(limit)).into_future();
        let outcomes = finish(&engine, join_all([run(10), run(1000), run(1000)]));
        assert_eq!(outcomes.into_iter().map(kind).collect::<Vec<_>>(), [Err(ErrorKind::Deadline), Ok(()), Ok(())]);
        assert_eq!(runs.count(), round);
    }
}

/// Takes as many milliseconds as its input says.
fn as_long_as_told() -> Graph {
    let mut g = Graph::new();
    let work = |cx: &mut ringmail::OpContext<'_>| {
        cx.sleep(ms(*cx.get::<u64>(0)?));
        Ok(())
    };
    g.closure("work", work).input("ms").add();
    g
}

#[test]
fn batches_on_a_gpu_keep_most_of_their_capacity_under_overload() {
    for (rows, gap) in [(2, 2), (4, 2), (2, 5), (8, 1)] {
        let engine = simulation(1).op_cost("Relu", ms(WORK_MS as u64)).build().unwrap();
        let mut g = Graph::new();
        g.op("Relu").input("x").on(gpu(0)).output("y");
        let net = engine.load(g).batching(Batching::new(rows, ms(rows as u64 * gap))).wait().unwrap();
        let ask = |_| {
            engine.block_on(engine.sleep(ms(gap)));
            park(net.run().input("x", floats(&[1.0])).deadline(DEADLINE))
        };
        let runs: Vec<_> = (0..SPAN.as_millis() as u64 / gap).map(ask).collect();
        let successes = runs.into_iter().filter_map(|run| finish(&engine, run).ok()).count();
        let share = successes as f64 / (rows as f64 * (SPAN + DEADLINE).div_duration_f64(ms(WORK_MS as u64)));
        assert!(share > 0.75, "{share:.2} with {rows} rows and a request each {gap} ms");
    }
}

#[test]
fn runs_that_become_slower_under_overload_soon_succeed_again() {
    let engine = simulation(0).workers(2).build().unwrap();
    let net = engine.load(as_long_as_told()).wait().unwrap();
    let successes = [10u64, 10, 40, 40, 40].map(|work_ms| {
        let send = |_| {
            engine.block_on(engine.sleep(Duration::from_secs(1) / 300));
            park(net.run().input("ms", work_ms).deadline(DEADLINE))
        };
        (0..300).map(send).collect::<Vec<_>>()
    });
    let successes = successes.map(|runs| runs.into_iter().filter_map(|run| finish(&engine, run).ok()).count());
    // Two workers can end 50 of the slower runs in a second.
    assert!(successes[3..].iter().all(|&count| count >= 40), "{successes:?}");
}

#[test]
fn quick_runs_are_not_shed_for_what_slow_ones_with_longer_deadlines_take() {
    let engine = simulation(0).workers(1).build().unwrap();
    let net = engine.load(as_long_as_told()).wait().unwrap();
    let run = async |work_ms: u64, limit_ms| kind(net.run().input("ms", work_ms).deadline(ms(limit_ms)).await);
    (0..8).for_each(|_| assert_eq!([run(2, 100), run(100, 2000)].map(|run| finish(&engine, run)), [Ok(()); 2]));
    assert_eq!(finish(&engine, join_all([run(50, 2000), run(2, 100), run(2, 100)])), [Ok(()); 3]);
}

#[test]
fn a_flood_on_a_gpu_keeps_another_net_there_waiting_for_a_few_runs_only() {
    let engine = simulation(1).build().unwrap();
    let [heavy, small] = [20, 1].map(|ms| engine.load(sleeps(gpu(0), 1, ms)).wait().unwrap());
    let flood = park(join_all((0..64).map(|_| heavy.run().into_future())));
    for _ in 0..8 {
        finish(&engine, small.run().deadline(ms(100))).unwrap();
    }
    assert!(finish(&engine, flood).iter().all(Result::is_ok));
    assert!(engine.now() < ms(64 * 20 + 20), "the GPU idled: {:?}", engine.now());
}

#[test]
fn a_net_whose_runs_hold_every_place_leaves_another_some_of_its_own() {
    let engine = simulation(1).workers(8).build().unwrap();
    let [stuck, other] =
        [(gpu(0), 10_000), (Device::CPU, 10)].map(|(on, ms)| engine.load(sleeps(on, 1, ms)).wait().unwrap());
    let _flood: Vec<_> = (0..1100).map(|_| park(stuck.run())).collect();
    assert!(
        finish(&engine, join_all((0..8).map(|_| other.run().deadline(ms(15)).into_future()))).iter().all(Result::is_ok)
    );
}

#[test]
fn a_finished_batch_is_handed_out_before_the_next_batches_of_inner_runs_begin() {
    const WIDTH: usize = 1 << 16;
    let (engine, mut g, log) = (threads(1), Graph::new(), Counter::default());
    let begun = log.clone();
    let work = move |cx: &mut ringmail::OpContext<'_>| {
        ringmail::Op::run(&begun, cx)?;
        cx.sleep(ms(30));
        cx.set_output(0, cx.input(0)?.clone());
        Ok(())
    };
    g.closure("work", work).input("x").output("y");
    let outer = engine.load(asks(&engine.load(g).batching(Batching::new(1, ms(1))).wait().unwrap())).wait().unwrap();
    let row = ringmail::Tensor::new([1, WIDTH], vec![0f32; WIDTH]).unwrap();
    let runs: Vec<_> = (0..40).map(|_| park(outer.run().input("x", row.clone()))).collect();
    finish(&engine, futures_util::future::select_all(runs)).0.unwrap();
    assert!(log.count() < 20, "{} batches had begun", log.count());
}

#[test]
fn requests_that_never_end_cost_later_ones_nothing() {
    for (is_batched, uses_gpu) in [(false, false), (true, false), (false, true)] {
        let (engine, mut g) = (simulation(1).workers(2).build().unwrap(), touchy());
        if uses_gpu {
            sleep(&mut g, gpu(0), 1).after("y").add();
        }
        let load = engine.load(g).outputs(["y"]);
        let net = if is_batched { load.batching(Batching::new(64, ms(1))) } else { load }.wait().unwrap();
        for round in 0..5 {
            let run = |x: f32| net.run().input("x", floats(&[x])).deadline(ms(100)).into_future();
            let outcomes = finish(&engine, join_all([f32::INFINITY].into_iter().chain([1.0; 30]).map(run)));
            let successes = outcomes.iter().filter(|outcome| outcome.is_ok()).count();
            assert_eq!(successes, 30, "in round {round}, batched: {is_batched}, on a GPU: {uses_gpu}");
            finish(&engine, engine.sleep(ms(10)));
        }
    }
}

#[test]
fn a_newcomer_on_a_gpu_does_not_wait_for_the_whole_of_a_flood() {
    let engine = simulation(1).build().unwrap();
    let net = engine.load(sleeps(gpu(0), 1, 20)).wait().unwrap();
    let _flood: Vec<_> = (0..200).map(|_| park(net.run())).collect();
    finish(&engine, engine.sleep(ms(1)));
    finish(&engine, net.run().priority(Priority::High).deadline(ms(18 * 20))).unwrap();
}
