//! Whatever the costs are believed to be, a grouped schedule keeps every wait and gives the sequential answer.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ringmail_devices::{Tensor, Value};
use ringmail_graph::interpret::{Blobs, Interpreter};
use ringmail_graph::program::Program;
use ringmail_graph::{Name, Net, OpDef, OpKind, Plan, Request};
use ringmail_ops::{Op, OpContext, OpError, OpResult, Registry, Schema, mix_seed};

use crate::config::Config;
use crate::control::priority::Priority;
use crate::engine::runtime::Runtime;
use crate::executor::drive::block_on;
use crate::net::LoadedNet;
use crate::net::request::{LoadOptions, RunRequest};
use crate::schedule::order::{Schedule, Weighed};
use crate::schedule::tests::name;

#[derive(Clone, Copy, PartialEq)]
enum Twist {
    FinishesLater,
    /// Blocks until this other op has run.
    Awaits(usize),
    Fails,
    Panics,
}

/// What the ops of one net share.
#[derive(Default)]
struct Fixture {
    parents: OnceLock<Vec<Vec<u32>>>,
    /// For each op, the latest round in which it has run.
    done: OnceLock<Vec<AtomicU64>>,
    round: AtomicU64,
    twist: parking_lot::Mutex<Option<(usize, Twist)>>,
}

/// Mixes its inputs into a tensor, and checks that it runs once and after all it must wait for.
struct Probe(usize, Arc<Fixture>);

impl Op for Probe {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (index, fixture) = (self.0, &*self.1);
        let (round, done) = (fixture.round.load(SeqCst), fixture.done.get().unwrap());
        assert!(
            fixture.parents.get().unwrap()[index].iter().all(|&parent| done[parent as usize].load(SeqCst) == round)
        );
        let mixed = (0..cx.input_count()).map(|input| cx.slice::<u64>(input).unwrap()[0]).fold(index as u64, mix_seed);
        // Small tensors stay in their slots, and large ones are freed by their last reader.
        let output = Tensor::from(vec![mixed; 1 + index % 2 * 200]);
        let twist = fixture.twist.lock().filter(|&(op, _)| op == index).map(|(_, twist)| twist);
        let began = Instant::now();
        match twist {
            Some(Twist::Fails) => return Err(OpError::new("as planned")),
            Some(Twist::Panics) => std::panic::resume_unwind(Box::new("as planned")),
            Some(Twist::FinishesLater) => cx.finish_later(async { Ok(vec![Value::from(output)]) }),
            Some(Twist::Awaits(other)) => {
                while done[other].load(SeqCst) != round {
                    assert!(began.elapsed() < Duration::from_secs(60), "op {other} was kept from idle workers");
                    cx.sleep(Duration::from_micros(200));
                }
                cx.set_output(0, output);
            }
            None => cx.set_output(0, output),
        }
        assert_ne!(done[index].swap(round, SeqCst), round, "op {index} ran twice");
        Ok(())
    }
}

/// A net over reused names, so that it has every kind of wait.
fn random_net(draw: &mut impl FnMut(usize) -> usize, fixture: &Arc<Fixture>) -> Net {
    let (schema, mut written) = (Arc::new(Schema::new(.., 1..=1).in_place_any()), Vec::<Name>::new());
    let (count, names) = (2 + draw(40), 3 + draw(60));
    let mut net = Net::default();
    for index in 0..count {
        let (reads, controls) = if index == 0 { (0, 0) } else { (draw(3), draw(5) / 4) };
        let mut pick = |count| (0..count).map(|_| written[draw(written.len())].clone()).collect();
        let (inputs, control_inputs) = (pick(reads), pick(controls));
        written.push(name(&draw(names)));
        net.ops.push(OpDef {
            kind: OpKind::Given(Arc::new(Probe(index, fixture.clone())), schema.clone()),
            outputs: vec![written[index].clone()],
            inputs,
            control_inputs,
            ..OpDef::default()
        });
    }
    net
}

fn random_schedule(draw: &mut impl FnMut(usize) -> usize, program: &Program) -> Schedule {
    let long = [20_000.0, 1e6][draw(2)];
    let costs: Vec<f32> = program.steps.iter().map(|_| if draw(6) == 0 { long } else { 10.0 }).collect();
    let weighed = Weighed::new(program, &costs);
    match draw(3) {
        0 => weighed.best(1, false).0,
        _ => weighed.led_by(&weighed.gather(1000.0, [40.0, 1000.0][draw(2)])),
    }
}

/// An op that `op` may wait for, as it does not descend from `op`.
fn independent_of(op: usize, parents: &[Vec<u32>]) -> Option<usize> {
    let mut descends = vec![false; parents.len()];
    for (index, own) in parents.iter().enumerate() {
        descends[index] = index == op || own.iter().any(|&parent| descends[parent as usize]);
    }
    descends.iter().rposition(|descends| !descends)
}

#[test]
fn grouped_schedules_keep_every_wait_and_give_the_sequential_answer_whatever_an_op_does() {
    let registry = Registry::default();
    for workers in [1, 2, 4] {
        let runtime = Runtime::new(Config { workers, max_runs: Some(2), ..Config::default() }).unwrap();
        for seed in workers as u64 * 100..workers as u64 * 100 + 40 {
            let (mut draws, fixture) = (0.., Arc::new(Fixture::default()));
            let mut draw = |bound: usize| mix_seed(seed, draws.next().unwrap()) as usize % bound;
            let def = Arc::new(random_net(&mut draw, &fixture));
            let plan = Plan::new(def.clone(), &registry, &Request::default()).unwrap();
            let parents = fixture.parents.get_or_init(|| plan.parents.iter().map(Vec::from).collect());
            let done = fixture.done.get_or_init(|| def.ops.iter().map(|_| AtomicU64::new(0)).collect());
            let mut expected = Blobs::new();
            fixture.round.store(1, SeqCst);
            Interpreter::new(&registry, &block_on).run(&def, &mut expected, 0).unwrap();

            let net =
                block_on(LoadedNet::new(&runtime, Arc::new(plan), runtime.new_workspace(), LoadOptions::default()))
                    .unwrap();
            for round in 2..10 {
                net.tuner().fix(random_schedule(&mut draw, &net.plan().program));
                let op = draw(def.ops.len());
                let awaits = independent_of(op, parents).filter(|_| workers > 1).map(Twist::Awaits);
                let twists =
                    [None, Some(Twist::FinishesLater), awaits, awaits, Some(Twist::Fails), Some(Twist::Panics)];
                let twist = twists[draw(twists.len())];
                *fixture.twist.lock() = twist.map(|twist| (op, twist));
                fixture.round.store(round, SeqCst);
                let answer = block_on(net.run(RunRequest { caller_blocks: draw(2) == 0, ..RunRequest::default() }));
                block_on(runtime.drained());
                if let Some(Twist::Fails | Twist::Panics) = twist {
                    let failure = answer.unwrap_err();
                    assert!(
                        failure.op == Some(op) && failure.message.ends_with("as planned"),
                        "seed {seed}: {failure:?}"
                    );
                    continue;
                }
                for (port, value) in net.plan().outputs.iter().zip(answer.unwrap()) {
                    assert_eq!(value.as_tensor(), expected[&*port.name].as_tensor(), "seed {seed}");
                }
                assert!(done.iter().all(|done| done.load(SeqCst) == round), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_group_makes_way_for_an_urgent_run_and_then_goes_on() {
    /// Logs its number. Op 1 first has an urgent run queued.
    struct Logs(usize, Arc<parking_lot::Mutex<Vec<usize>>>, Option<Arc<LoadedNet>>);
    impl Op for Logs {
        fn run(&self, _: &mut OpContext<'_>) -> OpResult {
            self.1.lock().push(self.0);
            if let Some(urgent) = self.2.clone() {
                let request = RunRequest { priority: Priority::High, caller_blocks: true, ..RunRequest::default() };
                let (queued, is_queued) = std::sync::mpsc::channel();
                std::thread::spawn(move || {
                    let mut run = std::pin::pin!(urgent.run(request));
                    block_on(std::future::poll_fn(|cx| {
                        let polled = run.as_mut().poll(cx);
                        _ = queued.send(());
                        polled
                    }))
                });
                is_queued.recv_timeout(Duration::from_secs(60)).unwrap();
            }
            Ok(())
        }
    }

    let (runtime, log) =
        (Runtime::new(Config { workers: 1, max_runs: Some(2), ..Config::default() }).unwrap(), Arc::default());
    let load = |ops: Vec<(usize, Option<Arc<LoadedNet>>)>| {
        let given = |(number, urgent)| {
            OpKind::Given(Arc::new(Logs(number, Arc::clone(&log), urgent)), Schema::new(.., ..).into())
        };
        let ops = ops.into_iter().map(|op| OpDef { kind: given(op), ..OpDef::default() }).collect();
        let plan = Plan::new(Net { ops, ..Net::default() }.into(), &Registry::default(), &Request::default()).unwrap();
        block_on(LoadedNet::new(&runtime, Arc::new(plan), runtime.new_workspace(), LoadOptions::default())).unwrap()
    };
    let net = load(vec![(0, None), (1, Some(load(vec![(9, None)]))), (2, None), (3, None)]);
    net.tuner().fix(Weighed::new(&net.plan().program, &[1.0; 4]).best(1, false).0);
    block_on(net.run(RunRequest::default())).unwrap();
    assert_eq!(*log.lock(), [0, 1, 9, 2, 3]);
}
