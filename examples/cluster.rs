//! Starts two worker processes, and runs a net that is split over them as a pipeline.
//!
//! ```text
//! client --x--> left: layers 0 and 1 --hidden--> right: layers 2 and 3 --y--> client
//! ```
//!
//! Each worker is this program again. A service becomes one the same way, with whatever op types it registers.

#[expect(dead_code)]
mod support;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use futures_util::future::try_join_all;
use ringmail::{Engine, Graph, Tensor};
use support::{Result, bias, check_against_cpu, random, showing_load, weights};

const LAYERS: usize = 4;
const BATCHES: usize = 16;
const WIDTH: usize = 128;

/// Serves until the parent closes standard input, as it does by ending.
fn be_a_worker(name: &str) -> Result {
    let worker = Engine::builder().build()?.serve(name, "tcp/127.0.0.1:0")?;
    println!("{}", worker.endpoint());
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}

fn start_worker(name: &str) -> Result<(Child, String)> {
    let mut child =
        Command::new(std::env::current_exe()?).arg(name).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(child.stdout.take().ok_or("the worker has no output")?);
    let endpoint = output.lines().next().ok_or("the worker did not start")??;
    println!("The worker `{name}` listens on {endpoint}.");
    Ok((child, endpoint))
}

/// Two ops a layer, and no word of hosts.
fn model() -> Graph {
    let mut g = Graph::new();
    let mut x = g.input::<Tensor>("x");
    for layer in 0..LAYERS {
        let (w, b) =
            (g.state(format!("w{layer}"), weights(WIDTH, WIDTH, layer)), g.state(format!("b{layer}"), bias(WIDTH)));
        x = g.op("FC").inputs([x, w, b]).output(format!("layer{layer}"));
        g.op("Relu").input(x).output(x);
    }
    g.output("y", x);
    g
}

fn main() -> Result {
    if let Some(name) = std::env::args().nth(1) {
        return be_a_worker(&name);
    }
    let ((mut left, left_endpoint), (mut right, right_endpoint)) = (start_worker("left")?, start_worker("right")?);
    let engine = Engine::builder().host("left", left_endpoint).host("right", right_endpoint).build()?;
    let halves = engine
        .load(model())
        .place_ops(..LAYERS, "left/cpu".parse()?)
        .place_ops(LAYERS..2 * LAYERS, "right/cpu".parse()?);
    let (split, whole) = (halves.wait()?, engine.load(model()).wait()?);

    let batches: Vec<_> = (0..BATCHES).map(|batch| random([8, WIDTH], 1.0, batch)).collect();
    let runs = batches.iter().map(|x| split.run().input("x", x.clone()).into_future());
    let answers = showing_load(&engine, || engine.block_on(try_join_all(runs)))??;
    for (answer, x) in answers.iter().zip(batches) {
        check_against_cpu(answer.tensor("y")?, whole.run().input("x", x).wait()?.tensor("y")?)?;
    }
    println!("All {BATCHES} answers match those of one host.");

    engine.shutdown();
    left.wait().and(right.wait())?;
    Ok(())
}
