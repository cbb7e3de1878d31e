//! The report on a request that goes through several nets.

use std::time::Duration;

use futures_util::future::join;
use ringmail::trace::{Report, Sampling, Trace};
use ringmail::{Batching, Device, Engine, Graph, Net, Tensor};

use crate::kit::*;
use crate::support::*;
use crate::*;

/// The trace of one request, and how long its caller waited.
fn traced(engine: &Engine, net: &Net, x: &[f32], deadline: Duration) -> (Trace, Duration) {
    engine.tracer().start(Sampling::every_run()).unwrap();
    let start = engine.now();
    let _ = net.run().input("x", floats(x)).deadline(deadline).wait();
    let waited = engine.now() - start;
    engine.block_on(engine.tracer().flush());
    (engine.tracer().take(), waited)
}

/// The nets and devices that have a millisecond or more of the path.
fn parts(report: &Report) -> Vec<(&str, Device, u128)> {
    assert_eq!(report.working + report.gaps.total(), report.makespan);
    let parts = report.parts.iter().map(|part| (&*part.net, part.device, part.working.as_millis()));
    parts.filter(|&(.., time)| time > 0).collect()
}

fn two_stages(engine: &Engine) -> Net {
    let detect = engine.load(slow_doubler("detect", gpu(0), 30)).wait().unwrap();
    let read = engine.load(slow_doubler("read", gpu(1), 10)).batching(Batching::new(8, ms(5))).wait().unwrap();
    let read_all = engine.load(fans_out(&read).with_name("lines")).wait().unwrap();
    let mut g = Graph::new().with_name("page");
    let x = g.input::<Tensor>("x");
    let found = g.call("detect", &detect).input("x", x).output::<Tensor>("y");
    // It overlaps the calls, and is not to be taken for them.
    sleep(&mut g, Device::CPU, 20).output("beside");
    let y = g.call("read", &read_all).input("x", found).output::<Tensor>("y");
    g.output("y", y);
    engine.load(g).outputs(["y", "beside"]).wait().unwrap()
}

#[test]
fn the_path_goes_through_inner_nets_and_names_their_devices() {
    let engine = simulation(2).build().unwrap();
    let (trace, waited) = traced(&engine, &two_stages(&engine), &[1.0, 2.0, 3.0], ms(1000));
    let report = trace.report().unwrap();
    assert_eq!((&*report.net, report.makespan, report.gaps.batch), ("page", waited, ms(5)));
    assert_eq!(parts(&report), [("detect", gpu(0), 30), ("read", gpu(1), 10)]);
    assert_eq!(report.critical_path[..2], [0, 2]);
    assert_eq!(Vec::from_iter(report.devices.iter().map(|load| load.device)), [Device::CPU, gpu(0), gpu(1)]);

    let nets = report.trace.nets.iter().map(|net| (&*net.name, net.runs, net.median.as_millis()));
    assert_eq!(Vec::from_iter(nets), [("detect", 1, 30), ("read", 1, 15), ("lines", 1, 15), ("page", 1, 45)]);
    assert_eq!(report.trace.median, waited);
    let (batch, lines) = (&trace.runs_of("read").unwrap()[0], &trace.runs_of("lines").unwrap()[0]);
    assert_eq!(Vec::from_iter(batch.members().map(|member| (member.rows, member.parent))), [(1, Some(lines.id())); 3]);
    assert_eq!(lines.parent(), Some(report.id));
    assert_eq!(trace.runs_of("reed").unwrap_err().to_string(), "the trace has no net `reed`; the nearest is `read`");

    let file = tempfile::NamedTempFile::new().unwrap();
    trace.save(file.path()).unwrap();
    assert!(Trace::open(file.path()).unwrap() == trace);
}

#[test]
fn a_file_of_version_2_gives_its_report() {
    let report =
        Trace::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/traces/v2.json")).unwrap().report().unwrap();
    assert_eq!(parts(&report), [("detect", gpu(0), 30), ("read", gpu(1), 10)]);
    assert_eq!((&*report.net, report.gaps.batch), ("page", ms(5)));
}

#[test]
fn a_request_that_misses_its_deadline_shows_the_inner_run_that_held_it() {
    let engine = simulation(2).build().unwrap();
    let (trace, waited) = traced(&engine, &two_stages(&engine), &[1.0], ms(25));
    let report = trace.report().unwrap();
    assert_eq!((report.error.is_some(), waited), (true, ms(25)));
    assert!(matches!(parts(&report)[..], [("detect", device, 24 | 25)] if device == gpu(0)), "{:?}", report.parts);
}

#[test]
fn the_wait_for_a_batch_is_part_of_the_makespan() {
    let engine = simulation(0).build().unwrap();
    let net = engine.load(slow_doubler("", Device::CPU, 1)).batching(Batching::new(8, ms(50))).wait().unwrap();
    engine.tracer().start(Sampling::every_run()).unwrap();
    let later = async {
        engine.sleep(ms(20)).await;
        net.run().input("x", floats(&[1.0, 2.0])).await
    };
    let _ = finish(&engine, join(net.run().input("x", floats(&[1.0])).into_future(), later));
    let trace = engine.tracer().take();
    let report = trace.report().unwrap();
    assert_eq!((report.makespan.as_millis(), report.gaps.batch, report.working.as_millis()), (51, ms(50), 1));
    let members = trace.slowest().unwrap().members().map(|it| (it.rows, it.latency.as_millis())).collect::<Vec<_>>();
    assert_eq!(members, [(1, 51), (2, 31)]);
}

#[test]
fn calls_that_wait_for_room_on_a_gpu_blame_the_device() {
    let (engine, mut g) = (simulation(1).op_cost("Add", ms(10)).build().unwrap(), Graph::new());
    g.op("Add").inputs(["x", "x"]).on(gpu(0)).output("y");
    let outer = engine.load(fans_out(&engine.load(g).wait().unwrap())).wait().unwrap();
    let report = traced(&engine, &outer, &[1.0; 50], ms(1000)).0.report().unwrap();
    assert_eq!((report.working + report.gaps.busy_device + ms(1)).as_millis() / 10, 50, "{:?}", report.gaps);
    assert!(report.op_types.iter().all(|group| group.name == "Add" || group.total < ms(1)), "{:?}", report.op_types);
}

#[test]
fn calls_one_after_another_are_all_on_the_path_and_nets_of_one_name_are_told_apart() {
    let engine = simulation(0).build().unwrap();
    let nets = [3, 7].map(|ms| engine.load(slow_doubler("model", Device::CPU, ms)).wait().unwrap());
    let mut g = Graph::new();
    let op = g.closure("by hand", move |cx| {
        let (nets, mut x) = (nets.clone(), cx.value(0)?.clone());
        cx.sleep(ms(2));
        cx.finish_later(async move {
            for net in nets {
                x = net.run().input("x", x).await?.value("y")?.clone();
            }
            Ok(vec![x])
        });
        Ok(())
    });
    op.input("x").output("y");
    let report = traced(&engine, &engine.load(g).wait().unwrap(), &[1.0], ms(1000)).0.report().unwrap();
    assert_eq!(parts(&report), [("", Device::CPU, 2), ("model#1", Device::CPU, 3), ("model#2", Device::CPU, 7)]);
}

#[test]
fn an_op_that_blocks_is_followed_too() {
    let engine = threads(1);
    let (inner, mut g) = (engine.load(slow_doubler("inner", Device::CPU, 1)).wait().unwrap(), Graph::new());
    let x = g.input::<Tensor>("x");
    g.try_map("twice", x, move |x| Ok([(); 2].map(|()| inner.run().input("x", x.clone()).wait().is_ok())));
    let report = traced(&engine, &engine.load(g).wait().unwrap(), &[1.0], PATIENCE).0.report().unwrap();
    let sleeps = report.path.iter().filter(|step| step.op_type == "Sleep").map(|step| (&*step.net, step.run));
    assert_eq!(Vec::from_iter(sleeps), [("inner", 0), ("inner", 1)]);
    assert_eq!(report.working + report.gaps.total(), report.makespan);
}

#[test]
fn a_call_that_ends_in_a_queue_names_the_net_that_it_waited_for() {
    let engine = simulation(1).build().unwrap();
    let inner = engine.load(slow_doubler("busy", gpu(0), 100)).max_runs(1).wait().unwrap();
    let outer = engine.load(calls_once(&inner)).wait().unwrap();
    let mut earlier = outer.run().input("x", floats(&[1.0])).into_future();
    engine.block_on(within(&engine, ms(1), &mut earlier));
    let report = traced(&engine, &outer, &[1.0], ms(55)).0.report().unwrap();
    let waited = report.parts.iter().find(|part| part.net == "busy").unwrap();
    assert_eq!((report.working.as_millis(), waited.device), (0, gpu(0)));
    assert!(waited.gap.admission > ms(54), "{waited:?}");
}
