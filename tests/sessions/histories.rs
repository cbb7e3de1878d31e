//! Seeded histories in which sessions start, step, fork, reset and end, with cancels, swaps, faults, short queues and few pages.
//!
//! `RINGMAIL_HISTORIES=10000` runs the full set, and `RINGMAIL_SEED` one of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures_util::future::{join, join_all};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{Fault, Sim};
use ringmail::{Batching, CancelToken, Device, Engine, ErrorKind, Net, Outputs, Priority, Run};

use crate::decoder::*;
use crate::kit::*;
use crate::nets::*;
use crate::support::*;

const WEIGHTS: [f32; 3] = [2.0, 0.5, 1.0];

type Endings = RefCell<BTreeMap<String, u64>>;

/// What a session would hold if it had run alone.
#[derive(Clone)]
struct Alone {
    log: Vec<f32>,
    /// Each weight that it may have begun with, and the total under that one.
    totals: Vec<(f32, f32)>,
}

impl Alone {
    fn new() -> Alone {
        Alone { log: Vec::new(), totals: WEIGHTS.map(|weight| (weight, 0.0)).into() }
    }

    fn step(&mut self, x: f32, answer: f32) {
        self.log.push(x);
        self.totals.iter_mut().for_each(|(weight, total)| *total = *total * *weight + x);
        self.totals.retain(|&(_, total)| total == answer);
        assert!(!self.totals.is_empty(), "no one weight makes {answer} of {:?}", self.log);
    }
}

fn seeds() -> std::ops::Range<u64> {
    let count = std::env::var("RINGMAIL_HISTORIES").map_or(200, |count| count.parse().unwrap());
    std::env::var("RINGMAIL_SEED").map_or(0..count, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap())
}

fn moment(random: &mut Pcg64Mcg) -> Duration {
    Duration::from_micros(random.random_range(0..5000))
}

/// What is wrong with a run's input.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    Refused,
    Endless,
}

/// Gives a run one of several fates, and gives its outputs if it succeeds.
async fn attempt(
    engine: &Engine,
    run: Run<'_>,
    flaw: Flaw,
    mut random: Pcg64Mcg,
    endings: &Endings,
) -> Option<Outputs> {
    let (token, patience) = (CancelToken::new(), moment(&mut random));
    let run = run.priority(*[Priority::Low, Priority::Normal, Priority::High].choose(&mut random).unwrap());
    let fate = random.random_range(0..if flaw == Flaw::Endless { 3 } else { 10 });
    let cancel = async {
        engine.sleep(patience).await;
        token.cancel();
    };
    let outcome = match fate {
        0 => Some(run.deadline(patience).await),
        1 => Some(join(run.cancel_with(&token).into_future(), cancel).await.0),
        2 => within(engine, patience, run).await,
        3 => Some(run.no_wait().await),
        _ => Some(run.await),
    };
    *endings.borrow_mut().entry(format!("{:?}", outcome.clone().map(kind))).or_default() += 1;
    let error = match outcome? {
        Ok(outputs) => return Some(outputs),
        Err(error) => error,
    };
    let has_cause = match error.kind() {
        ErrorKind::Deadline => fate == 0,
        ErrorKind::Cancelled => fate == 1,
        ErrorKind::BadInput | ErrorKind::Op => flaw == Flaw::Refused,
        ErrorKind::Overloaded => {
            fate == 3 || ["of this net queued", "pages in use"].iter().any(|full| error.to_string().contains(full))
        }
        kind => kind == ErrorKind::DeviceLost && error.device() == Some(gpu(0)),
    };
    assert!(has_cause, "a run has failed for no reason: {error:?}");
    None
}

/// One user, with a few sessions.
async fn user(engine: &Engine, net: &Net, mut random: Pcg64Mcg, file: &Path, endings: &Endings) {
    let mut sessions = vec![(net.session().unwrap(), Alone::new())];
    for _ in 0..random.random_range(1..20) {
        let chosen = random.random_range(0..sessions.len());
        let (session, alone) = &mut sessions[chosen];
        match random.random_range(0..14) {
            0 => {
                let fork = (session.fork(), alone.clone());
                sessions.push(fork);
            }
            1 => sessions[chosen] = (net.session().unwrap(), Alone::new()),
            2 => {
                session.reset();
                *alone = Alone::new();
            }
            3 => _ = net.workspace().swap().set("w", floats(&[*WEIGHTS.choose(&mut random).unwrap()])).await,
            4 if session.save(file).await.is_ok() => _ = session.restore(file).await,
            _ => {
                let count = *[1, 1, 1, 3].choose(&mut random).unwrap();
                let runs = (0..count).map(|_| {
                    let flawed = [(-1.0, Flaw::Refused), (f32::INFINITY, Flaw::Endless)];
                    let (x, flaw) = flawed
                        .get(random.random_range(0..8usize))
                        .copied()
                        .unwrap_or((random.random_range(1..7) as f32, Flaw::None));
                    let run = attempt(engine, step(session, x), flaw, Pcg64Mcg::from_rng(&mut random), endings);
                    async move { Some((x, y(&run.await?))) }
                });
                join_all(runs).await.into_iter().flatten().for_each(|(x, answer)| alone.step(x, answer));
                assert_eq!((session.steps(), session.length()), (alone.log.len() as u64, alone.log.len()));
            }
        }
    }
    for (session, alone) in sessions {
        match session.state("log") {
            Ok(_) => assert_eq!(state(&session, "log"), alone.log),
            Err(error) => assert_eq!(error.kind(), ErrorKind::DeviceLost),
        }
    }
}

#[test]
fn in_any_histories_each_session_gets_what_it_gets_alone() {
    let seeds = seeds();
    let (endings, folder) = (Endings::default(), tempfile::tempdir().unwrap());
    for seed in seeds.clone() {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let fault = [Fault::lose, Fault::hang].choose(&mut random).unwrap()(gpu(0)).at_run(random.random_range(0..60));
        let workers = random.random_range(1..4);
        let sim =
            Sim::gpus(1).seeds([seed]).compare(false).fault(fault.optional()).engine(|engine| engine.workers(workers));
        let scenario = async |engine: Engine| {
            let mut random = random.clone();
            let load = summing(&engine, *[Device::CPU, gpu(0)].choose(&mut random).unwrap());
            let mut load = load.max_runs(random.random_range(1..5)).max_queued(random.random_range(2..20));
            if random.random_bool(0.6) {
                load = load.batching(Batching::new(random.random_range(1..6), moment(&mut random) / 4));
            }
            let net = load.await?;
            let files: Vec<_> =
                (0..random.random_range(1..8)).map(|user| folder.path().join(user.to_string())).collect();
            let users = files.iter().map(|file| user(&engine, &net, Pcg64Mcg::from_rng(&mut random), file, &endings));
            within(&engine, Duration::from_secs(10_000), join_all(users)).await.expect("a caller was not answered");
            engine.sleep(Duration::from_secs(10_000)).await;
            assert_eq!((engine.runs_in_flight(), engine.runs_queued()), (0, 0));
            Ok(())
        };
        // It also checks that the sessions have left nothing in the GPU's memory.
        sim.explore(scenario).unwrap();
    }
    let endings = endings.into_inner();
    println!("{endings:?}");
    assert!(seeds.count() < 200 || endings.len() == 7, "some endings never came up: {endings:?}");
}

/// One user of a decoder. A swap gives the net other weights that are equal, and so another binding.
async fn reader(engine: &Engine, [net, plain]: [&Net; 2], mut random: Pcg64Mcg, endings: &Endings) {
    let mut sessions = vec![(net.session().unwrap(), Vec::new())];
    for _ in 0..random.random_range(1..12) {
        let chosen = random.random_range(0..sessions.len());
        let (session, tokens) = &mut sessions[chosen];
        match random.random_range(0..12) {
            0 | 1 => {
                let length = random.random_range(0..=tokens.len());
                let fork = (session.fork_at(length).unwrap(), tokens[..length].to_vec());
                sessions.push(fork);
            }
            2 => sessions[chosen] = (net.session().unwrap(), Vec::new()),
            3 => _ = net.workspace().swap().set("wo", plain.workspace().tensor("wo").unwrap()).await,
            _ => {
                let count = if tokens.is_empty() {
                    random.random_range(1..40)
                } else {
                    *[1, 1, 1, 5].choose(&mut random).unwrap()
                };
                let (mut more, mut flaw): (Vec<i64>, _) =
                    ((0..count).map(|_| random.random_range(0..16)).collect(), Flaw::None);
                if random.random_bool(0.1) {
                    (more[0], flaw) = (1000, Flaw::Refused);
                }
                let run = feed(session.run(), tokens.len(), &more);
                if let Some(outputs) = attempt(engine, run, flaw, Pcg64Mcg::from_rng(&mut random), endings).await {
                    tokens.extend(more);
                    check_logits(plain, tokens, outputs.tensor("logits").unwrap()).await;
                }
                assert_eq!(session.length(), tokens.len());
            }
        }
    }
}

#[test]
fn in_any_histories_each_decoder_gets_what_it_gets_alone_and_no_page_is_left() {
    let endings = Endings::default();
    for seed in seeds().filter(|seed| seed % 4 == 0) {
        let scenario = async |engine: Engine| {
            let mut random = Pcg64Mcg::seed_from_u64(seed);
            let dialect = *USUAL.choose(&mut random).unwrap();
            let mut load = decoder(&engine, dialect).pages(random.random_range(2..30) * PAGE_BYTES);
            load = load.place(*[Device::CPU, gpu(0)].choose(&mut random).unwrap());
            if random.random_bool(0.8) {
                load = load.batching(ragged()).max_runs(random.random_range(1..3));
            }
            let (net, plain) = (load.await?, decoder(&engine, dialect).await?);
            let readers = (0..random.random_range(1..7))
                .map(|_| reader(&engine, [&net, &plain], Pcg64Mcg::from_rng(&mut random), &endings));
            within(&engine, Duration::from_secs(10_000), join_all(readers)).await.expect("a caller was not answered");
            engine.sleep(Duration::from_secs(10_000)).await;
            assert_eq!((engine.runs_in_flight(), engine.runs_queued(), net.page_bytes()), (0, 0, 0));
            Ok(())
        };
        let sim = Sim::gpus(1).seeds([seed]).compare(false).op_cost("MatMul", Duration::from_micros(300));
        sim.fault(Fault::lose(gpu(0)).at_run(seed % 70).optional()).explore(scenario).unwrap();
    }
    println!("{endings:?}");
}
