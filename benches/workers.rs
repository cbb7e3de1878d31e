//! Times a net on two workers, beside itself as `simple`, on one worker and on eight. `scheduling.py` runs it.
//!
//!     cargo bench --bench workers -- SECONDS net NET [INPUTS.npz [INIT]]
//!     cargo bench --bench workers -- SECONDS numbers|vectors GRAPH.edges
//!
//! The four take turns every few milliseconds, so that a machine whose speed drifts treats them alike.
//!
//! `GRAPH.edges` holds "OPS EDGES NS" and then "PARENT CHILD" for each edge. Its ops are closures that pass real values,
//! and every answer is checked against a plain loop.

use std::time::{Duration, Instant};

use ringmail::{Engine, Graph, Load, Net, NetType, Outputs, Tensor, npy};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TURN: Duration = Duration::from_millis(10);
/// Enough for a net to have timed its ops and settled on a schedule.
const WARM_UP_RUNS: usize = 14;

/// What an op computes from its own number and its parents' values.
trait Passed: PartialEq + Send + Sync + Sized + 'static {
    fn combine<'a>(op: usize, parents: impl Iterator<Item = &'a Self>) -> Self;
}

impl Passed for u64 {
    fn combine<'a>(op: usize, parents: impl Iterator<Item = &'a u64>) -> u64 {
        parents.fold(op as u64, |mixed, parent| mixed.rotate_left(5).wrapping_add(*parent))
    }
}

impl Passed for Vec<u32> {
    fn combine<'a>(op: usize, parents: impl Iterator<Item = &'a Vec<u32>>) -> Vec<u32> {
        let mut sums = vec![op as u32; 256];
        for parent in parents {
            sums.iter_mut().zip(parent).for_each(|(sum, term)| *sum = sum.wrapping_add(*term));
        }
        sums
    }
}

fn read_parents(path: &str) -> Result<Vec<Vec<usize>>> {
    let numbers: Vec<usize> =
        std::fs::read_to_string(path)?.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?;
    let [ops @ 1..=usize::MAX, _, _, edges @ ..] = &numbers[..] else { return Err("expected OPS EDGES NS".into()) };
    let mut parents = vec![Vec::new(); *ops];
    for &[parent, child] in edges.as_chunks().0 {
        parents
            .get_mut(child)
            .filter(|_| parent < child)
            .ok_or("expected edges from earlier ops to later")?
            .push(parent);
    }
    Ok(parents)
}

fn median(mut values: Vec<f64>) -> f64 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

fn compare(
    length: Duration,
    load: impl Fn(&Engine) -> Load,
    inputs: &[(String, Tensor)],
    check: impl Fn(&Outputs),
) -> Result<()> {
    // The median microseconds of at least this many runs.
    let turn = |net: &Net, runs: usize| -> Result<f64> {
        let (mut times, began) = (Vec::new(), Instant::now());
        while times.len() < runs || began.elapsed() < TURN {
            let start = Instant::now();
            let outputs =
                inputs.iter().fold(net.run(), |run, (name, tensor)| run.input(name, tensor.clone())).wait()?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
            check(&outputs);
        }
        Ok(median(times))
    };
    let mut nets = Vec::new();
    for (workers, net_type) in
        [(2, NetType::Parallel), (2, NetType::Simple), (1, NetType::Parallel), (8, NetType::Parallel)]
    {
        let net =
            load(&Engine::builder().workers(workers).build()?).net_type(net_type).max_parallel_ops(workers).wait()?;
        turn(&net, WARM_UP_RUNS)?;
        nets.push(net);
    }
    let (mut rounds, began) = (Vec::new(), Instant::now());
    while rounds.len() < 3 || began.elapsed() < length {
        rounds.push(nets.iter().map(|net| turn(net, 3)).collect::<Result<Vec<_>>>()?);
    }
    let ratio = |top: usize, bottom: usize| median(rounds.iter().map(|times| times[top] / times[bottom]).collect());
    let report = serde_json::json!({
        "median_us": median(rounds.iter().map(|times| times[0]).collect()),
        "over_simple": ratio(0, 1),
        "over_one": ratio(0, 2),
        "eight_over_two": ratio(3, 0),
    });
    println!("{report}");
    Ok(())
}

fn closures<T: Passed>(length: Duration, parents: &[Vec<usize>]) -> Result<()> {
    let (mut graph, mut expected) = (Graph::new(), Vec::<T>::new());
    for (op, parents) in parents.iter().enumerate() {
        expected.push(T::combine(op, parents.iter().map(|&parent| &expected[parent])));
        let closure = graph.closure("", move |cx| {
            let value = T::combine(op, (0..cx.input_count()).filter_map(|input| cx.get(input).ok()));
            cx.set_output(0, value);
            Ok(())
        });
        closure.inputs(parents.iter().map(usize::to_string)).output(op.to_string());
    }
    let last = (parents.len() - 1).to_string();
    let check =
        |outputs: &Outputs| assert!(expected.last() == outputs.get(&last).ok(), "a plain loop's answer differs");
    compare(length, |engine| engine.load(graph.clone()).outputs([&last]), &[], check)
}

fn net_file(length: Duration, path: &str, more: &[String]) -> Result<()> {
    let inputs = more.first().map(npy::read_archive).transpose()?.unwrap_or_default();
    let graph = more.get(1).map(Graph::open).transpose()?.into_iter().fold(Graph::open(path)?, Graph::with_init);
    let load = |engine: &Engine| engine.load(graph.clone()).inputs(inputs.iter().map(|(name, _)| name));
    compare(length, load, &inputs, |_| ())
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [seconds, kind, path, more @ ..] = &words[..] else {
        eprintln!("nothing to time; expected SECONDS net|numbers|vectors FILE");
        return Ok(());
    };
    let length = Duration::try_from_secs_f64(seconds.parse()?)?;
    match kind.as_str() {
        "net" => net_file(length, path, more),
        "numbers" => closures::<u64>(length, &read_parents(path)?),
        "vectors" => closures::<Vec<u32>>(length, &read_parents(path)?),
        _ => Err(format!("`{kind}` is not a kind of graph; expected net, numbers or vectors").into()),
    }
}
