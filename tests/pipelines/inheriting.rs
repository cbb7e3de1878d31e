//! What a run that an op starts takes from the op's own run.

use std::sync::{Arc, Mutex};

use futures_util::future::{join, join_all};
use ringmail::trace::{Sampling, Trace};
use ringmail::{CancelToken, Device, Engine, ErrorKind, Graph, Net, Priority, Run, Tensor};

use crate::kit::*;
use crate::support::*;
use crate::*;

/// When a request ends that is made just after ten others of 10 ms, on a device that takes one at a time.
fn end_of_late_request(device: Device, outer_of: Option<fn(&Net) -> Graph>, priority: Priority) -> u128 {
    let engine = simulation(1).workers(1).build().unwrap();
    let mut g = Graph::new();
    let x = g.input::<Tensor>("x");
    g.op("Add").name("work").inputs([x, x]).on(device).output("y");
    let engine = if device.is_cpu() { engine } else { simulation(1).op_cost("work", ms(10)).build().unwrap() };
    let inner = engine.load(if device.is_cpu() { slow_doubler("inner", device, 10) } else { g });
    let inner = inner.max_runs(1).wait().unwrap();
    let net = outer_of.map_or(inner.clone(), |outer_of| engine.load(outer_of(&inner)).wait().unwrap());
    let (run, start) = (|| net.run().input("x", floats(&[1.0])), engine.now());
    let late = async {
        engine.sleep(ms(1)).await;
        run().priority(priority).await.unwrap();
        (engine.now() - start).as_millis()
    };
    finish(&engine, join(join_all((0..10).map(|_| run().into_future())), late)).1
}

#[test]
fn an_urgent_request_overtakes_others_through_an_outer_net() {
    for device in [Device::CPU, gpu(0)] {
        let direct = end_of_late_request(device, None, Priority::High);
        assert_eq!(direct, 20);
        for outer_of in [asks, calls_once, fans_out] {
            let urgent = end_of_late_request(device, Some(outer_of), Priority::High);
            assert!(urgent <= direct, "it ends at {urgent} ms on {device}");
            assert!(end_of_late_request(device, Some(outer_of), Priority::Normal) >= 110);
        }
    }
}

type Started = Arc<Mutex<Option<<Run<'static> as IntoFuture>::IntoFuture>>>;

/// An outer net of 10 ms whose op starts a run of 100 ms, and leaves it to the test.
fn hands_over(engine: &Engine, adjust: fn(Run<'_>) -> Run<'_>) -> (Net, Started) {
    let inner = engine.load(sleeps(Device::CPU, 100, 1)).wait().unwrap();
    let (started, mut g) = (Started::default(), Graph::new());
    let to_test = started.clone();
    let asked = g.map("ask", (), move |()| *to_test.lock().unwrap() = Some(adjust(inner.run()).into_future()));
    sleep(&mut g, Device::CPU, 10).after(asked).output("slept");
    (engine.load(g).wait().unwrap(), started)
}

fn ending_of_inner(of_outer: impl Fn(Run<'_>) -> Run<'_>, of_inner: fn(Run<'_>) -> Run<'_>) -> Result<(), ErrorKind> {
    let engine = simulation(0).build().unwrap();
    let (outer, started) = hands_over(&engine, of_inner);
    let inner = async {
        engine.sleep(ms(1)).await;
        let run = started.lock().unwrap().take().unwrap();
        kind(run.await)
    };
    finish(&engine, join(of_outer(outer.run()).into_future(), inner)).1
}

#[test]
fn a_run_that_is_handed_to_another_task_has_the_outer_limits_unless_it_sets_its_own() {
    assert_eq!(ending_of_inner(|outer| outer, |inner| inner), Ok(()));
    assert_eq!(ending_of_inner(|outer| outer.deadline(ms(50)), |inner| inner), Err(ErrorKind::Deadline));
    assert_eq!(ending_of_inner(|outer| outer.deadline(ms(50)), |inner| inner.deadline(ms(500))), Ok(()));
    let with_own_limits: fn(Run<'_>) -> Run<'_> = |inner| inner.deadline(ms(500)).cancel_with(&CancelToken::new());
    assert_eq!(ending_of_inner(|outer| outer.deadline(ms(5)), with_own_limits), Ok(()));
    assert_eq!(ending_of_inner(|outer| outer.deadline(ms(5)), |it| it.deadline(ms(500))), Err(ErrorKind::Cancelled));
}

#[test]
fn inner_runs_are_recorded_exactly_when_their_outer_run_is() {
    let engine = simulation(0).build().unwrap();
    let inner = engine.load(slow_doubler("inner", Device::CPU, 1)).wait().unwrap();
    let outer = engine.load(fans_out(&inner)).wait().unwrap();
    engine.tracer().start(Sampling::trace_every_nth_batch(4)).unwrap();
    (0..8).for_each(|_| drop(outer.run().input("x", floats(&[1.0; 3])).wait().unwrap()));
    let trace = engine.tracer().take();
    let (outer_runs, inner_runs) = (trace.runs_of("outer").unwrap(), trace.runs_of("inner").unwrap());
    assert_eq!(Vec::from_iter(outer_runs.iter().map(|run| run.number())), [0, 4]);
    let parents = outer_runs.iter().flat_map(|run| [Some(run.id()); 3]);
    assert_eq!(Vec::from_iter(inner_runs.iter().map(|run| run.parent())), Vec::from_iter(parents));
}

#[test]
fn inner_runs_go_to_the_file_of_their_outer_run() {
    let (engine, folder) = (simulation(0).build().unwrap(), tempfile::tempdir().unwrap());
    let inner = engine.load(slow_doubler("inner", Device::CPU, 1)).wait().unwrap();
    let outer = engine.load(fans_out(&inner)).wait().unwrap();
    engine.tracer().start(Sampling::every_run().tracing_filepath(folder.path())).unwrap();
    outer.run().input("x", floats(&[1.0; 3])).wait().unwrap();
    engine.shutdown();
    let files: Vec<_> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 1, "{files:?}");
    let nets = Trace::open(&files[0]).unwrap().nets();
    assert_eq!(Vec::from_iter(nets.iter().map(|net| (&*net.name, net.runs))), [("inner", 3), ("outer", 1)]);
}
