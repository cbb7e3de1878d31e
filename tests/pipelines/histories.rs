//! Seeded histories of requests that fan out, with empty lists, items that fail, and callers that leave in the middle.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::Sim;
use ringmail::trace::Sampling;
use ringmail::{Batching, Engine, ErrorKind, Net, Priority};

use crate::kit::*;
use crate::support::*;
use crate::*;

/// A net that doubles each number, by way of one to three others.
async fn pipeline(engine: &Engine, random: &mut Pcg64Mcg) -> ringmail::Result<Net> {
    let mut g = touchy();
    g.op("Add").inputs(["y", "y"]).on(*[Device::CPU, gpu(0)].choose(random).unwrap()).output("y");
    let load = engine.load(g).max_runs(random.random_range(1..4));
    let mut net = if random.random() { load.batching(Batching::new(4, ms(2))) } else { load }.await?;
    for _ in 0..random.random_range(0..3) {
        net = engine.load([asks, calls_once, fans_out].choose(random).unwrap()(&net)).await?;
    }
    engine.load(fans_out(&net)).max_runs(random.random_range(1..6)).await
}

/// Makes one request, checks its answer, and says how it ended.
async fn request(engine: &Engine, net: &Net, mut random: Pcg64Mcg) -> String {
    let moment = |random: &mut Pcg64Mcg| Duration::from_micros(random.random_range(0..15_000));
    engine.sleep(moment(&mut random)).await;
    let count = random.random_range(0..7);
    let x: Vec<f32> = (0..count).map(|_| if random.random_bool(0.05) { -1.0 } else { random.random() }).collect();
    let priority = *[Priority::Low, Priority::Normal, Priority::High].choose(&mut random).unwrap();
    let (deadline, patience) = [(); 2].map(|()| random.random_bool(0.2).then(|| moment(&mut random))).into();
    let run =
        deadline.into_iter().fold(net.run().input("x", floats(&x)).priority(priority), |run, it| run.deadline(it));
    match within(engine, patience.unwrap_or(Duration::from_secs(1000)), run).await {
        None => {
            assert!(patience.is_some(), "it hangs");
            "dropped".into()
        }
        Some(Ok(outputs)) => {
            assert!(!x.contains(&-1.0));
            assert_eq!(ys(&outputs), Vec::from_iter(x.iter().map(|x| 2.0 * x)));
            if x.is_empty() { "empty" } else { "answered" }.into()
        }
        Some(Err(error)) => {
            let has_cause = match error.kind() {
                ErrorKind::BadInput => x.contains(&-1.0),
                kind => kind == ErrorKind::Deadline && deadline.is_some(),
            };
            assert!(has_cause, "{error:?}");
            format!("{:?}", error.kind())
        }
    }
}

#[test]
fn each_request_gets_its_answer_and_a_report_that_adds_up() {
    let endings = RefCell::new(BTreeSet::new());
    for seed in 0..std::env::var("RINGMAIL_HISTORIES").map_or(100, |count| count.parse().unwrap()) {
        let sim = Sim::gpus(1).seeds([seed]).engine(|engine| engine.workers(1 + seed as usize % 3));
        let scenario = sim.explore(async |engine| {
            let mut random = Pcg64Mcg::seed_from_u64(seed);
            let net = pipeline(&engine, &mut random).await?;
            engine.tracer().start(Sampling::trace_every_nth_batch(random.random_range(1..3)))?;
            let requests = (0..12).map(|_| request(&engine, &net, Pcg64Mcg::from_rng(&mut random)));
            let ended = join_all(requests).await;
            endings.borrow_mut().extend(ended);
            engine.sleep(ms(100)).await;
            assert_eq!((engine.runs_in_flight(), engine.runs_queued()), (0, 0));

            let trace = engine.tracer().take();
            let ids: BTreeSet<_> = trace.runs().map(|run| run.id()).collect();
            for run in trace.runs() {
                let mut parents = run.parent().into_iter().chain(run.members().filter_map(|member| member.parent));
                assert!(parents.all(|parent| ids.contains(&parent)));
                let report = trace.report_on(&run);
                assert_eq!(report.working + report.gaps.total(), run.makespan());
            }
            Ok(())
        });
        scenario.unwrap();
    }
    assert_eq!(Vec::from_iter(endings.into_inner()), ["BadInput", "Deadline", "answered", "dropped", "empty"]);
}
