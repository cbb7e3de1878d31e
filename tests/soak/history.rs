//! One history: its engine, what happens in it, and what must hold afterwards.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, join4};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{Network, ScenarioResult, Sim, SimError};
use ringmail::{CancelToken, Engine, Graph, SanityCheck, Swap, Tensor, Workspace};

use crate::accidents::{Accidents, GPUS, HOSTS, START, moment};
use crate::nets::{Keeps, Model, weights};
use crate::requests::{Callers, Ledger, within};
use crate::tally::Tally;

const LEAST_RUNS: usize = 20;
/// Far longer than any stall or timeout.
const FOR_EVER: Duration = Duration::from_secs(600);
/// By then a failed run has drained, as a GPU that hangs has been given up and a silent host too.
const SETTLED: Duration = Duration::from_secs(8);

fn swap(workspace: &Workspace, version: u32, token: &Arc<()>) -> Swap {
    let [a, b] = weights(version).map(Tensor::scalar);
    workspace.swap().insert("a", a).insert("b", b).insert("token", token.clone())
}

/// Every request is counted once, and nothing is left in flight.
fn check_books(model: &Model, ledger: &Ledger, tally: &Tally) -> ScenarioResult {
    let (stats, answered) = (model.net.stats(), ledger.answered.get());
    let ended = stats.succeeded() + stats.failed() + stats.cancelled() + stats.timed_out() + stats.rejected();
    assert_eq!((ended, stats.succeeded()), (ledger.made.get(), answered), "{}: {stats:?}", model.name);
    for replica in model.net.replicas() {
        assert_eq!(replica.runs_in_flight(), 0, "{replica:?} still has a run");
        tally.add("replica: failed a run", replica.faults());
    }
    if model.keeps == Keeps::Count {
        let count = model.net.workspace().tensor(&model.name)?.as_slice::<f32>()?[0] as u64;
        let expected = answered..=answered + ledger.dropped.get();
        assert!(expected.contains(&count), "{} has counted {count} runs, expected {expected:?}", model.name);
    }
    Ok(())
}

async fn scenario(engine: &Engine, accidents: &Accidents, random: &mut Pcg64Mcg, tally: &Tally) -> ScenarioResult {
    let (workspace, token) = (engine.new_workspace(), Arc::new(()));
    swap(&workspace, 0, &token).await?;
    let mut targets = Vec::new();
    for index in 0..random.random_range(1..4) {
        let model =
            Model::load((engine, &workspace), format!("net{index}"), accidents.has_hosts, random, tally).await?;
        targets.push((model, Ledger::default()));
    }
    engine.sleep(START - engine.now()).await;

    let callers = Callers { engine, accidents, tally, token: CancelToken::new(), swaps: Default::default() };
    let (mut calls, mut left) = (Vec::new(), random.random_range(LEAST_RUNS..2 * LEAST_RUNS));
    while left > 0 {
        let (count, (model, ledger)) = (random.random_range(1..5).min(left), &targets[calls.len() % targets.len()]);
        calls.push(callers.call((model, ledger), count, Pcg64Mcg::from_rng(random)));
        left -= count;
    }
    let (cancel_at, pauses) =
        (moment(random), Vec::from_iter((0..random.random_range(0..4)).map(|_| moment(random) / 2)));
    let cancel = async {
        engine.sleep(cancel_at).await;
        callers.token.cancel();
    };
    let swaps = async {
        for (pause, version) in pauses.into_iter().zip(1..) {
            engine.sleep(pause).await;
            callers.swaps[0].set(version);
            swap(&workspace, version, &token).await.unwrap();
            callers.swaps[1].set(version);
            tally.add("swap", 1);
        }
    };
    let everything = join4(join_all(calls), cancel, swaps, accidents.befall_host(engine, tally));
    within(engine, FOR_EVER, everything).await.ok_or("a caller was not answered")?;

    engine.sleep(SETTLED).await;
    assert_eq!((engine.runs_in_flight(), engine.runs_queued()), (0, 0));
    targets.iter().try_for_each(|(model, ledger)| check_books(model, ledger, tally))?;
    swap(&workspace, 0, &Arc::new(())).await?;
    assert_eq!(Arc::strong_count(&token), 1, "a replaced value is still held");
    drop((targets, workspace));
    if accidents.has_hosts {
        // A worker keeps the state of a client that it has lost, until that calls again.
        let mut g = Graph::new();
        g.op("Spin").on("a/cpu".parse()?).add();
        engine.load(g).await?;
        engine.sleep(START).await;
        for (host, usage) in HOSTS.map(|host| (host, Network::of(engine).usage(host))) {
            assert_eq!((usage.nets, usage.runs, usage.state_bytes), (0, 0, 0), "the host {host} still has {usage:?}");
        }
        // Their connections would be probed for all the time that the kit then lets pass.
        HOSTS.iter().for_each(|host| Network::of(engine).kill(host));
    }
    Ok(())
}

pub fn play(seed: u64, tally: &Tally) -> Result<(), SimError> {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let accidents = Accidents::draw(&mut random);
    let (workers, cost) = (random.random_range(1..4), Duration::from_micros(random.random_range(100..3000)));
    // Work that the sanity checker watches is never replayed.
    let checks = if random.random_bool(0.3) { SanityCheck::Always } else { SanityCheck::Off };
    let sim =
        Sim::gpus(GPUS).seeds([seed]).op_cost("Mul", cost).hosts(HOSTS.into_iter().filter(|_| accidents.has_hosts));
    let sim = sim.engine(|engine| engine.workers(workers).sanity_check(checks).stall_timeout(START));
    let sim = accidents.faults.iter().fold(sim, |sim, (fault, ..)| sim.fault(fault.clone()));
    sim.explore(async |engine| scenario(&engine, &accidents, &mut random.clone(), tally).await)?;
    for (fault, name, _) in &accidents.faults {
        tally.add(format!("fault struck: {name}"), fault.strike_count().min(1));
    }
    Ok(())
}
