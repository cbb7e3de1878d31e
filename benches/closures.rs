//! Times a graph of closures that pass real values, and prints a JSON line. `scheduling.py` runs it.
//!
//!     cargo bench --bench closures -- GRAPH.edges numbers|vectors parallel|simple SECONDS
//!
//! The file holds "OPS EDGES NS" and then "PARENT CHILD" for each edge. Every answer is checked against a plain loop.

use std::error::Error;
use std::time::{Duration, Instant};

use ringmail::{Engine, Graph, NetType};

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

fn read_parents(path: &str) -> Result<Vec<Vec<usize>>, Box<dyn Error>> {
    let numbers: Vec<usize> =
        std::fs::read_to_string(path)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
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

/// The median time of a run, in microseconds.
fn time<T: Passed>(parents: &[Vec<usize>], net_type: NetType, length: Duration) -> Result<f64, Box<dyn Error>> {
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
    let (last, engine) = ((parents.len() - 1).to_string(), Engine::builder().workers(2).build()?);
    let net = engine.load(graph).outputs([&last]).net_type(net_type).wait()?;
    let (mut times, began) = (Vec::new(), Instant::now());
    while times.len() < 20 || began.elapsed() < length {
        let start = Instant::now();
        let outputs = net.run().wait()?;
        times.push(start.elapsed());
        assert!(expected.last() == Some(outputs.get(&last)?), "the answer differs from a plain loop's");
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [path, values, net_type, seconds] = &words[..] else {
        eprintln!("nothing to time; expected GRAPH.edges numbers|vectors parallel|simple SECONDS");
        return Ok(());
    };
    let time = match values.as_str() {
        "numbers" => time::<u64>,
        "vectors" => time::<Vec<u32>>,
        _ => return Err(format!("`{values}` is not a kind of value; expected numbers or vectors").into()),
    };
    let median_us = time(&read_parents(path)?, net_type.parse()?, Duration::try_from_secs_f64(seconds.parse()?)?)?;
    println!(r#"{{"median_us":{median_us}}}"#);
    Ok(())
}
