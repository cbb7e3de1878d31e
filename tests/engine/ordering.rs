//! Which ops wait, which overlap, and that each runs once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ringmail::{Device, Engine, Graph, NetType, Plan, Tensor};

use crate::support::*;

/// Each basic net's name, time, time with renaming, and the parents of its second and third op.
const BASICS: [(&str, f64, f64, [&[usize]; 2]); 5] = [
    ("independent", 200.0, 200.0, [&[0], &[]]),
    ("read-after-read", 250.0, 250.0, [&[0], &[0]]),
    ("write-after-write", 350.0, 200.0, [&[0], &[1]]),
    ("write-after-read", 350.0, 200.0, [&[0], &[0, 1]]),
    ("control-input", 350.0, 200.0, [&[0], &[0, 1]]),
];

fn chains(plan: &Plan) -> Vec<Vec<usize>> {
    plan.chains().map(|chain| chain.ops().to_vec()).collect()
}

#[test]
fn basic_nets_take_their_stated_virtual_time() {
    let engine = simulation(2).build().unwrap();
    let time = |load: ringmail::Load| time_run(&engine, &load.wait().unwrap());
    for (name, parallel, renamed, parents) in BASICS {
        let load = || engine.load(basic(name));
        assert_near(time(load()), parallel);
        assert_near(time(load().rename(true)), renamed);
        assert_near(time(load().net_type(NetType::Simple)), 350.0);
        assert_near(time(load().max_parallel_ops(1)), 350.0);
        let plan = load().plan().unwrap();
        assert_eq!([1, 2].map(|op| plan.parents(op).collect::<Vec<_>>()), parents, "{name}");
    }
    assert_near(time(engine.load(basic("one-stream"))), 350.0);
    assert_near(time(engine.load(basic("two-gpus"))), 4.0);
}

/// The basic nets' shape, as closures that log their start and end. Ops in `together` wait for each other.
fn logged(
    ops: [(Option<&str>, Option<&str>, &str); 3],
    together: &'static [usize],
    net_type: NetType,
) -> Vec<(usize, bool)> {
    let (log, meeting, mut g) = (Arc::new(std::sync::Mutex::new(Vec::new())), Meeting::default(), Graph::new());
    for (index, (input, control, output)) in ops.into_iter().enumerate() {
        let (log, meeting) = (log.clone(), meeting.clone());
        let op = g.closure("", move |cx| {
            log.lock().unwrap().push((index, false));
            if together.contains(&index) {
                meeting.arrive();
                meeting.wait_for(together.len());
            }
            // Gives an op that should be waiting the chance to start.
            cx.sleep(ms(2));
            cx.set_output(0, ());
            log.lock().unwrap().push((index, true));
            Ok(())
        });
        control.into_iter().fold(op.inputs(input), ringmail::OpBuilder::after).output(output);
    }
    threads(2).load(g).net_type(net_type).wait().unwrap().run().wait().unwrap();
    log.lock().unwrap().clone()
}

#[test]
fn threads_overlap_what_is_independent_and_order_each_hazard() {
    let (first, second) = ((None, None, "a"), (Some("a"), None, "b"));
    let in_order: Vec<_> = (0..3).flat_map(|op| [(op, false), (op, true)]).collect();
    let independent = [first, second, (None, None, "c")];
    let readers = [first, second, (Some("a"), None, "c")];
    assert_eq!(logged(independent, &[0, 2], NetType::Parallel).len(), 6);
    assert_eq!(logged(readers, &[1, 2], NetType::Parallel)[..2], in_order[..2]);
    for hazard in [[first, second, (None, None, "b")], [first, second, first], [first, (None, Some("a"), "b"), first]] {
        assert_eq!(logged(hazard, &[], NetType::Parallel), in_order);
    }
    for net in [independent, readers] {
        assert_eq!(logged(net, &[], NetType::Simple), in_order);
    }
}

#[test]
fn ops_that_were_tiny_overlap_once_they_wait_for_each_other() {
    let (meeting, mut g) = (Arc::new(std::sync::Mutex::new(None::<Meeting>)), Graph::new());
    let start = g.op("Spin").output("start");
    for _ in 0..2 {
        let meeting = meeting.clone();
        let meet = move |_: &mut ringmail::OpContext<'_>| {
            let meeting = meeting.lock().unwrap().clone();
            if let Some(meeting) = meeting {
                meeting.arrive();
                meeting.wait_for(2);
            }
            Ok(())
        };
        g.closure("", meet).input(start).add();
    }
    let engine = threads(2);
    let net = engine.load(g).wait().unwrap();
    for run in 0..200 {
        *meeting.lock().unwrap() = (run == 50 || run >= 150).then(Meeting::default);
        if run % 3 == 0 { engine.block_on(net.run().deadline(PATIENCE)) } else { net.run().wait() }.unwrap();
    }
}

#[test]
fn ready_chains_go_in_the_order_of_their_longest_paths() {
    let mut g = Graph::new();
    // Two workers need over 60 ms unless `head` and `long` go first.
    for (name, after, duration_ms) in [
        ("a", None, 15),
        ("b", None, 15),
        ("c", None, 15),
        ("head", None, 5),
        ("short", Some("head"), 15),
        ("long", Some("head"), 55),
    ] {
        sleep(&mut g, Device::CPU, duration_ms).inputs(after).output(name);
    }
    for seed in 0..5 {
        let engine = simulation(0).workers(2).seed(seed).build().unwrap();
        assert_near(time_run(&engine, &engine.load(g.clone()).wait().unwrap()), 60.0);
    }
}

#[test]
fn each_op_runs_once_in_each_of_100_runs() {
    let cpu = Device::CPU;
    // A diamond with a tail on the CPU, and the shape of `two-gpus`.
    let diamond: &[(&[&str], &str, Device)] =
        &[(&[], "a", cpu), (&["a"], "b", cpu), (&["a"], "c", cpu), (&["a"], "d", cpu), (&["b", "c"], "a", cpu)];
    let two_gpus: &[(&[&str], &str, Device)] =
        &[(&[], "a", cpu), (&["a"], "b", gpu(0)), (&["b"], "c", gpu(0)), (&["c"], "d", gpu(1))];
    let engine = Engine::builder().workers(4).simulate_gpus(2).build().unwrap();
    for shape in [diamond, two_gpus] {
        let mut g = Graph::new();
        let add = |&(inputs, output, device): &(&[&str], &str, Device)| {
            let counter = Counter::default();
            counter.op(&mut g).inputs(inputs).pin(device).output(output);
            counter
        };
        let counters: Vec<_> = shape.iter().map(add).collect();
        let net = engine.load(g).wait().unwrap();
        for run in 1..=100 {
            if run % 2 == 0 { net.run().wait() } else { engine.block_on(net.run().deadline(PATIENCE)) }.unwrap();
            assert!(counters.iter().all(|counter| counter.count() == run));
        }
    }
}

#[test]
fn no_more_ops_go_at_once_than_the_pool_or_the_net_allows() {
    for (workers, cap, callers) in [(4, 2, 1), (2, 8, 3), (1, 8, 3)] {
        let (busy, most, mut g) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)), Graph::new());
        for _ in 0..12 {
            let (busy, most) = (busy.clone(), most.clone());
            let op = move |cx: &mut ringmail::OpContext<'_>| {
                most.fetch_max(busy.fetch_add(1, SeqCst) + 1, SeqCst);
                cx.sleep(ms(1));
                busy.fetch_sub(1, SeqCst);
                Ok(())
            };
            g.closure("", op).add();
        }
        let net = threads(workers).load(g).max_parallel_ops(cap).wait().unwrap();
        std::thread::scope(|scope| (0..callers).for_each(|_| drop(scope.spawn(|| net.run().wait().unwrap()))));
        assert!((1..=workers.min(cap)).contains(&most.load(SeqCst)), "{workers} workers, a cap of {cap}");
    }
}

#[test]
fn idle_workers_take_pieces_of_one_op() {
    let mut g = Graph::new();
    let op = g.closure("", |cx| {
        let (meeting, mut data) = (Meeting::default(), vec![0usize; 5]);
        cx.split_chunks(&mut data, 2, |offset, chunk| {
            meeting.arrive();
            meeting.wait_for(3);
            chunk.fill(offset);
        });
        cx.set_output(0, data);
        Ok(())
    });
    op.output("data");
    let outputs = threads(3).load(g).wait().unwrap().run().wait().unwrap();
    assert_eq!(outputs.get::<Vec<usize>>("data").unwrap(), &[0, 0, 2, 2, 4]);
}

#[test]
fn redundant_waits_do_not_break_chains() {
    for length in [2, 300] {
        let mut g = Graph::new();
        let start = g.op("Spin").output("start");
        let inner = (0..length).fold(start, |blob, index| g.op("Spin").input(blob).output(format!("b{index}")));
        g.op("Spin").inputs([inner, start]).output("residual");
        assert_eq!(chains(&threads(1).load(g).plan().unwrap()), [(0..length + 2).collect::<Vec<_>>()]);
    }
}

#[test]
fn host_ops_lead_a_chain_that_never_leaves_its_gpu() {
    let plan = threads(1).load(basic("two-gpus")).plan().unwrap();
    assert_eq!(chains(&plan), [vec![0, 1, 2], vec![3]]);
    assert_eq!(plan.chains().map(|chain| chain.device()).collect::<Vec<_>>(), [gpu(0), gpu(1)]);
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let mut g = Graph::new();
    let x = g.input::<Tensor>("x");
    (0..50_000).for_each(|_| _ = g.op("Alias").input(x).output("y"));
    let outputs = threads(2).load(g).wait().unwrap().run().input("x", floats(&[1.0])).wait().unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &floats(&[1.0]));
}
