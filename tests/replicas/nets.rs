//! A net whose answers are easy to check, and ways to load it down.

use std::cell::Cell;

use futures_util::future::try_join_all;
use ringmail::{Engine, Graph, Net, Result, Tensor};

use crate::support::*;

/// Gives `y = x * w`, where `w` starts as 2. The op that does so is named `work`.
pub fn scaled() -> Graph {
    let mut g = Graph::new().with_name("scaled");
    let (x, w) = (g.input::<Tensor>("x"), g.state("w", floats(&[2.0])));
    g.op("Mul").inputs([x, w]).name("work").output("y");
    g
}

pub async fn ask(net: &Net, x: f32) -> Result<f32> {
    Ok(net.run().input("x", floats(&[x])).await?.tensor("y")?.as_slice::<f32>()?[0])
}

/// Has `callers` make `runs` between them, each as soon as its last has ended. Gives the runs in a second.
pub async fn rate(engine: &Engine, net: &Net, callers: usize, runs: usize) -> Result<f64> {
    let (start, made) = (engine.now(), Cell::new(0));
    let caller = async |_| {
        while made.get() < runs {
            let x = made.replace(made.get() + 1) as f32;
            assert_eq!(ask(net, x).await?, 2.0 * x);
        }
        Ok::<_, ringmail::Error>(())
    };
    try_join_all((0..callers).map(caller)).await?;
    Ok(runs as f64 / (engine.now() - start).as_secs_f64())
}

pub fn shares(net: &Net) -> Vec<u64> {
    net.replicas().iter().map(|replica| replica.succeeded()).collect()
}
