//! Seeded histories in which callers drop and park futures, nest runs, swap, save, restore, load and drain, as devices fail.
//!
//! `RINGMAIL_HISTORIES=10000` runs the full set, and `RINGMAIL_SEED` one of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{Fault, Network, ScenarioResult, Sim};
use ringmail::{Batching, CancelToken, Device, Engine, ErrorKind, Graph, Load, Net, Priority, Tensor, Workspace};

use crate::kit::*;
use crate::support::*;

/// Far longer than any history takes, and far shorter than a row that never ends.
const FOR_EVER: Duration = Duration::from_secs(10_000);

/// What a caller has asked for. It checks its own answer.
type Request<'a> = Pin<Box<dyn Future<Output = Result<(), ErrorKind>> + 'a>>;

/// Nets that all give `2 x` as `y`, in their several ways, on one workspace.
struct Service {
    engine: Engine,
    workspace: Workspace,
    nets: Vec<(&'static str, Net)>,
    checkpoint: PathBuf,
    /// Every value of the blob `token` is a clone of this.
    token: Arc<()>,
}

/// Multiplies `x` by the weight `two`, after a while.
fn weighted(device: Device) -> Graph {
    let mut g = sleeps(device, 1, 2);
    let (two, x) = (g.state("two", floats(&[2.0])), g.input::<Tensor>("x"));
    let folded = g.op("Relu").input(two).output("folded");
    g.op("Mul").inputs([x, folded]).after("t").on(device).output("y");
    g
}

fn with_token(mut g: Graph) -> Graph {
    g.closure("look", |_| Ok(())).input("token").add();
    g
}

impl Service {
    async fn start(engine: Engine, random: &mut Pcg64Mcg, checkpoint: PathBuf) -> ringmail::Result<Service> {
        let (workspace, token) = (engine.new_workspace(), Arc::new(()));
        workspace.swap().insert("token", token.clone()).await?;
        let mut service = Service { engine, workspace, nets: Vec::new(), checkpoint, token };
        let batching = Batching::new(3, ms(1));
        let mut touchy = touchy();
        touchy.op("Add").inputs(["y", "y"]).output("y");
        let loads = [
            ("plain", service.load(with_token(weighted(Device::CPU))).max_runs(random.random_range(1..5))),
            ("on a GPU", service.load(with_token(weighted(gpu(0))))),
            ("on a worker", service.load(weighted(far("cpu")))),
            ("batched", service.load(touchy).batching(batching.clone())),
            ("writing", service.load(counting(with_token(doubler()), Device::CPU)).max_queued(3)),
            ("writing on a GPU", service.load(counting(doubler(), gpu(1))).mirror_state(true)),
        ];
        for (name, load) in loads {
            service.nets.push((name, load.await?));
        }
        for _ in 0..3 {
            let ask = asks(&service.nets.choose(random).unwrap().1);
            let (name, load) = match random.random_range(0..3) {
                0 => ("asking", service.load(ask)),
                1 => ("asking in batches", service.load(ask).batching(batching.clone())),
                _ => ("writing and asking", service.load(counting(ask, Device::CPU))),
            };
            service.nets.push((name, load.await?));
        }
        service.save().await?;
        Ok(service)
    }

    fn load(&self, graph: Graph) -> Load {
        self.engine.load(graph).workspace(&self.workspace).outputs(["y"])
    }

    fn save(&self) -> ringmail::Pending<()> {
        self.workspace.save_only(&self.checkpoint, ["two", "count"])
    }

    fn random_run(&self, random: &mut Pcg64Mcg, token: &CancelToken) -> Request<'_> {
        let (name, net) = self.nets.choose(random).unwrap();
        let (is_touchy, usual) = (*name == "batched", random.random_range(0.0..100.0f32));
        let x = if is_touchy { *[usual, usual, usual, -1.0, f32::INFINITY].choose(random).unwrap() } else { usual };
        let priority = *[Priority::Low, Priority::Normal, Priority::Normal, Priority::High].choose(random).unwrap();
        let mut run = net.run().input("x", floats(&[x])).priority(priority);
        let (is_limited, is_hasty, is_cancelled) =
            (x.is_infinite() || random.random_bool(0.3), random.random_bool(0.1), random.random_bool(0.1));
        if is_limited {
            run = run.deadline(Duration::from_micros(random.random_range(0..20_000)));
        }
        run = if is_hasty { run.no_wait() } else { run };
        run = if is_cancelled { run.cancel_with(token) } else { run };
        Box::pin(async move {
            let error = match run.await {
                Ok(outputs) if y(&outputs) == 2.0 * x && x >= 0.0 => return Ok(()),
                Ok(outputs) => panic!("the net {name} makes {outputs:?} of {x}"),
                Err(error) => error,
            };
            let has_cause = match error.kind() {
                ErrorKind::Deadline => is_limited,
                ErrorKind::Cancelled => is_cancelled,
                ErrorKind::BadInput => x < 0.0,
                ErrorKind::Overloaded => {
                    is_hasty
                        || ["3 runs of this net", "the worker `far`"]
                            .iter()
                            .any(|full| error.to_string().contains(full))
                }
                ErrorKind::Op => error.to_string().contains("its own run writes"),
                ErrorKind::DeviceLost => error.device().is_some_and(|device| device != Device::CPU),
                kind => kind == ErrorKind::Shutdown,
            };
            assert!(has_cause, "the net {name} has failed for no reason: {error:?}");
            Err(error.kind())
        })
    }

    fn random_request(&self, random: &mut Pcg64Mcg, token: &CancelToken) -> Request<'_> {
        let chore: Pin<Box<dyn Future<Output = ringmail::Result<()>>>> = match random.random_range(0..20) {
            0 | 1 => self.workspace.swap().set("two", floats(&[2.0])).set("token", self.token.clone()).into_future(),
            2 => self.save().into_future(),
            3 => self.workspace.restore_only(&self.checkpoint, ["two"]).into_future(),
            4 => {
                let load = self.load(counting(weighted(Device::CPU), Device::CPU));
                Box::pin(async { load.await.map(drop) })
            }
            _ => return self.random_run(random, token),
        };
        Box::pin(async { kind(chore.await).inspect_err(|&kind| assert_eq!(kind, ErrorKind::Shutdown)) })
    }

    /// Every place is free, and every net works unless its device is lost.
    async fn check_is_as_new(&self, places: usize) {
        assert_eq!((self.engine.runs_in_flight(), self.engine.runs_queued()), (0, 0));
        let sleeper = self.engine.load(sleeps(Device::CPU, 1, 1)).await.unwrap();
        let all_at_once = join_all((0..places).map(|_| sleeper.run().no_wait().into_future())).await;
        assert!(all_at_once.iter().all(Result::is_ok), "a place is still held");
        for (name, net) in &self.nets {
            match net.run().input("x", floats(&[1.0])).no_wait().deadline(FOR_EVER).await {
                Ok(outputs) => assert_eq!(y(&outputs), 2.0),
                Err(error) if error.kind() == ErrorKind::DeviceLost => {
                    let lost = self.engine.devices().into_iter().find(|info| Some(info.device()) == error.device());
                    assert!(!lost.unwrap().is_healthy(), "{name}: {error}");
                }
                Err(error) => assert!(error.to_string().contains("its own run writes"), "{name}: {error}"),
            }
            self.engine.sleep(ms(100)).await;
        }
    }
}

/// Plays one history, and counts how its requests ended.
async fn play(service: Service, mut random: Pcg64Mcg, places: usize, endings: &RefCell<BTreeMap<String, u64>>) {
    let (engine, token, parked) = (&service.engine, CancelToken::new(), RefCell::new(Vec::new()));
    let note =
        |ending: Option<Result<(), ErrorKind>>| *endings.borrow_mut().entry(format!("{ending:?}")).or_default() += 1;
    let moment = |random: &mut Pcg64Mcg| Duration::from_micros(random.random_range(0..25_000));
    let (cancel_at, restart_at) = (moment(&mut random), random.random_bool(0.2).then(|| moment(&mut random)));
    let mut callers: Vec<Pin<Box<dyn Future<Output = ()>>>> = Vec::new();
    for _ in 0..random.random_range(1..60) {
        let (mut request, start) = (service.random_request(&mut random, &token), moment(&mut random));
        let (fate, patience, parked) = (random.random_range(0..5), moment(&mut random) / 4, &parked);
        callers.push(Box::pin(async move {
            engine.sleep(start).await;
            match fate {
                0 => note(within(engine, patience, request).await),
                1 => match std::future::poll_fn(|cx| Poll::Ready(request.as_mut().poll(cx))).await {
                    Poll::Ready(ending) => note(Some(ending)),
                    Poll::Pending => parked.borrow_mut().push(request),
                },
                _ => note(Some(request.await)),
            }
        }));
    }
    callers.push(Box::pin(async {
        engine.sleep(cancel_at).await;
        token.cancel();
    }));
    if let Some(restart_at) = restart_at {
        callers.push(Box::pin(async move {
            engine.sleep(restart_at).await;
            let network = Network::of(engine);
            network.kill("far");
            network.restart("far");
        }));
    }
    let drain = random.random_bool(0.25).then(|| (moment(&mut random), moment(&mut random)));
    if let Some((start, patience)) = drain {
        callers.push(Box::pin(async move {
            engine.sleep(start.max(restart_at.unwrap_or_default() + ms(1))).await;
            engine.drain(patience).await;
        }));
    }
    let mut everyone = join_all(callers);
    if within(engine, FOR_EVER, &mut everyone).await.is_none() {
        // Once the engine has stopped, its clock can no longer tell a hang.
        assert!(drain.is_some() && engine.now() < FOR_EVER, "a caller was not answered");
        everyone.await;
    }

    if drain.is_some() {
        assert_eq!((engine.runs_in_flight(), engine.runs_queued()), (0, 0));
        assert_eq!(kind(service.nets[0].1.run().input("x", floats(&[1.0])).await), Err(ErrorKind::Shutdown));
        service.save().await.unwrap();
    } else {
        engine.sleep(FOR_EVER).await;
        service.check_is_as_new(places).await;
    }
    for mut request in parked.take() {
        // It needs no more than a few turns of its own.
        note(Some(if drain.is_some() { request.await } else { within(engine, FOR_EVER, &mut request).await.unwrap() }));
    }
    if drain.is_none() {
        service.workspace.swap().set("token", Arc::new(())).await.unwrap();
        assert_eq!(Arc::strong_count(&service.token), 1, "a replaced value is still held");
    }
}

#[test]
fn after_any_accidents_every_caller_has_its_answer_and_the_engine_is_as_new() {
    let count = std::env::var("RINGMAIL_HISTORIES").map_or(200, |count| count.parse().unwrap());
    let seeds =
        std::env::var("RINGMAIL_SEED").map_or(0..count, |seed| seed.parse().map(|seed| seed..seed + 1).unwrap());
    let (endings, folder) = (RefCell::default(), tempfile::tempdir().unwrap());
    for seed in seeds.clone() {
        let mut random = Pcg64Mcg::seed_from_u64(seed);
        let (workers, max_runs) =
            (random.random_range(1..4), *[None, Some(1), Some(2), Some(5)].choose(&mut random).unwrap());
        let mut sim = Sim::gpus(2).hosts(["far"]).seeds([seed]).compare(false);
        sim = sim.engine(|engine| {
            max_runs.into_iter().fold(engine.workers(workers), |engine, count| engine.max_runs(count))
        });
        for device in [gpu(0), gpu(1)] {
            let fault =
                [Fault::lose, Fault::hang].choose(&mut random).unwrap()(device).at_run(random.random_range(0..12));
            sim = sim.fault(fault.optional());
        }
        let scenario = async |engine: Engine| -> ScenarioResult {
            let mut random = random.clone();
            let service = Service::start(engine, &mut random, folder.path().join("checkpoint")).await?;
            play(service, random, max_runs.unwrap_or(8), &endings).await;
            Ok(())
        };
        sim.explore(scenario).unwrap();
    }
    let endings = endings.into_inner();
    println!("{endings:?}");
    assert!(seeds.count() < 200 || endings.len() == 9, "some endings never came up: {endings:?}");
}
