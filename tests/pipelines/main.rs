//! Nets that call nets, and batches of requests that differ in length.

mod calls;
mod histories;
mod inheriting;
#[allow(dead_code)]
#[path = "../accidents/kit.rs"]
mod kit;
mod lengths;
mod reports;
#[allow(dead_code)]
#[path = "../engine/support.rs"]
mod support;
#[allow(dead_code)]
#[path = "../support/transformer.rs"]
mod transformer;

use ringmail::{Device, Graph, Net, Outputs, Tensor};
use support::{floats, sleep};

/// Doubles `x` into `y`, in so many milliseconds.
fn slow_doubler(name: &str, device: Device, ms: i64) -> Graph {
    let mut g = Graph::new().with_name(name);
    let (x, slept) = (g.input::<Tensor>("x"), sleep(&mut g, device, ms).output("slept"));
    g.op("Add").inputs([x, x]).after(slept).on(device).output("y");
    g.output("y", "y");
    g
}

/// Gives as `y` what `inner` makes of `x`.
fn calls_once(inner: &Net) -> Graph {
    let mut g = Graph::new().with_name("outer");
    let x = g.input::<Tensor>("x");
    let y = g.call("ask", inner).input("x", x).output::<Tensor>("y");
    g.output("y", y);
    g
}

/// Gives as `y` what `inner` makes of each number of `x`.
fn fans_out(inner: &Net) -> Graph {
    let mut g = Graph::new().with_name("outer");
    let x = g.input::<Tensor>("x");
    let items = g.try_map("cut", x, |x| Ok(x.as_slice::<f32>()?.iter().map(|&it| floats(&[it])).collect::<Vec<_>>()));
    let answers = g.call("ask", inner).each("x", items).output::<Tensor>("y");
    let y = g.map("join", answers, |answers| Tensor::from(answers.iter().flat_map(numbers_in).collect::<Vec<_>>()));
    g.output("y", y);
    g
}

fn numbers_in(tensor: &Tensor) -> Vec<f32> {
    tensor.as_slice().unwrap().to_vec()
}

fn ys(outputs: &Outputs) -> Vec<f32> {
    numbers_in(outputs.tensor("y").unwrap())
}
