//! A stand-in for a net that is too slow to load and run under each of many seeds.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use crate::{
    BlobInfo, DType, Device, Dimension, Engine, Graph, Op, OpContext, OpError, OpResult, Outputs, Result, Schema,
    ShapeContext, Tensor,
};

type Answer = Arc<dyn Fn(&[Tensor]) -> OpResult<Vec<Tensor>> + Send + Sync>;

/// The size of an output along one axis.
#[derive(Clone, Copy)]
enum Size {
    Fixed(usize),
    /// That of an input, along an axis.
    Like(usize, usize),
}

/// One op that takes and gives what a net does, and takes as long in virtual time. It has no weights and computes nothing.
///
/// Make it once with [`Sim::stub`](super::Sim::stub), and load its [`graph`](Self::graph) under each seed. It runs on the
/// CPU and on simulated GPUs of this host.
///
/// ```
/// use ringmail::testing::Sim;
/// use ringmail::{Graph, Tensor};
///
/// let tokens = |rows: usize| Tensor::new([rows, 3], vec![1i64; rows * 3]).unwrap();
/// let names = ["input_ids", "attention_mask", "token_type_ids"];
/// let sim = Sim::gpus(2);
/// let stub = sim.stub(&Graph::open("tests/data/encoder/model.onnx")?, &names.map(|name| (name, tokens(1))))?;
///
/// sim.explore(async |engine| {
///     let net = engine.load(stub.graph()).replicas(["gpus"]).await?;
///     let outputs = names.iter().fold(net.run(), |run, name| run.input(name, tokens(5))).await?;
///     assert_eq!(outputs.tensor("last_hidden_state")?.shape()[..2], [5, 3]);
///     Ok(())
/// })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Stub {
    /// What the net declares, with no op and no weight.
    signature: Graph,
    inputs: Vec<String>,
    outputs: Vec<String>,
    op: StubOp,
}

#[derive(Clone)]
struct StubOp {
    outputs: Vec<(DType, Vec<Size>)>,
    cost: Duration,
    cost_per_row: Duration,
    answer: Option<Answer>,
}

/// Runs a net twice on the example, and gives the second run's outputs and time.
fn measure(engine: &Engine, graph: Graph, example: &[(&str, Tensor)]) -> Result<(Outputs, Duration)> {
    let device = engine.devices().get(1).map_or(Device::CPU, |gpu| gpu.device());
    let net = engine.load(graph).inputs(example.iter().map(|(name, _)| name)).place(device).wait()?;
    let run = || example.iter().fold(net.run(), |run, (name, tensor)| run.input(name, tensor.clone())).wait();
    let start = run().map(|_| engine.now())?;
    Ok((run()?, engine.now() - start))
}

fn axis_names(blob: BlobInfo<'_>) -> impl Iterator<Item = (usize, &str)> {
    blob.shape().unwrap_or_default().iter().enumerate().filter_map(|(axis, dimension)| match dimension {
        Dimension::Free(name) if !name.is_empty() => Some((axis, name.as_str())),
        _ => None,
    })
}

/// An axis follows that of an input if the net names them alike, or if both are first. The example must bear that out.
fn sizes(graph: &Graph, example: &[(&str, Tensor)], output: &str, shape: &[usize]) -> Vec<Size> {
    let declared = graph.declared_outputs().find(|blob| blob.name() == output);
    let size = |(axis, &size): (usize, &usize)| {
        let name = declared.into_iter().flat_map(axis_names).find(|&(named, _)| named == axis).map(|(_, name)| name);
        let named_alike = graph.declared_inputs().filter_map(|input| {
            let (along, _) = axis_names(input).find(|&(_, other)| Some(other) == name)?;
            Some((example.iter().position(|(given, _)| *given == input.name())?, along))
        });
        let is_free =
            declared.and_then(|blob| blob.shape()?.get(axis)).is_none_or(|it| matches!(it, Dimension::Free(_)));
        let mut sources = named_alike.chain((axis == 0 && is_free && !example.is_empty()).then_some((0, 0)));
        let source = sources.find(|&(input, along)| example[input].1.shape().get(along) == Some(&size));
        source.map_or(Size::Fixed(size), |(input, along)| Size::Like(input, along))
    };
    shape.iter().enumerate().map(size).collect()
}

impl Stub {
    pub(super) fn of(engine: &Engine, graph: &Graph, example: &[(&str, Tensor)]) -> Result<Stub> {
        let (results, time) = measure(engine, graph.clone(), example)?;
        let outputs: Vec<String> = results.iter().map(|(name, _)| name.into()).collect();
        let form = |name: &String| results.tensor(name).map(|it| (it.dtype(), sizes(graph, example, name, it.shape())));
        let forms = outputs.iter().map(form).collect::<Result<_>>()?;
        let op = StubOp { outputs: forms, cost: Duration::ZERO, cost_per_row: Duration::ZERO, answer: None };

        let inputs: Vec<String> = example.iter().map(|(name, _)| name.to_string()).collect();
        let mut signature = graph.clone();
        (signature.state, signature.inits, signature.private) = Default::default();
        let net = &mut signature.net;
        (net.ops, net.initializers, net.half_weights) = (Vec::new(), HashSet::new(), HashSet::new());
        (net.external_inputs, net.external_outputs) = (inputs.clone(), outputs.clone());

        let stub = Stub { signature, inputs, outputs, op };
        // The stub's inputs and outputs are copied as the net's were.
        let (_, copying) = measure(engine, stub.graph(), example)?;
        Ok(stub.cost(time.saturating_sub(copying)))
    }

    /// What a run takes, in place of what the net took for the example.
    pub fn cost(mut self, cost: Duration) -> Stub {
        self.op.cost = cost;
        self
    }

    /// What a run takes on top of that for each row of its first input, so that a larger batch is slower.
    pub fn cost_per_row(mut self, cost: Duration) -> Stub {
        self.op.cost_per_row = cost;
        self
    }

    /// Computes the outputs, which are otherwise zeros. They must have the net's order, types and shapes.
    ///
    /// The inputs are in the order of the example.
    pub fn answer(mut self, answer: impl Fn(&[Tensor]) -> OpResult<Vec<Tensor>> + Send + Sync + 'static) -> Stub {
        self.op.answer = Some(Arc::new(answer));
        self
    }

    /// The graph to load in the net's place. It has the net's name, and one op, named `stub`.
    pub fn graph(&self) -> Graph {
        let mut graph = self.signature.clone();
        let op = graph.custom_op("Stub", Schema::new(.., ..).in_place_any().on_gpu(), self.op.clone()).name("stub");
        self.outputs.iter().fold(op.inputs(&self.inputs), |op, output| op.writes(output)).add();
        graph
    }
}

fn shape_of(sizes: &[Size], inputs: &crate::Inputs<'_>) -> OpResult<Vec<usize>> {
    let size = |size: &Size| match *size {
        Size::Fixed(size) => Ok(size),
        Size::Like(input, axis) => {
            let size = inputs.input(input)?.shape().get(axis).copied();
            size.ok_or_else(|| OpError::input(input, format!("has no axis {axis}, which the stub's example had")))
        }
    };
    sizes.iter().map(size).collect()
}

impl Op for StubOp {
    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        for (index, (dtype, sizes)) in self.outputs.iter().enumerate() {
            cx.set_output(index, *dtype, shape_of(sizes, cx)?);
        }
        Ok(())
    }

    fn expected_time(&self) -> Option<Duration> {
        Some(self.cost)
    }

    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let inputs: Vec<_> = (0..cx.input_count()).map(|index| cx.input(index).cloned()).collect::<OpResult<_>>()?;
        let rows = inputs.first().and_then(|input| input.shape().first()).map_or(1, |&rows| rows as u32);
        cx.sleep(self.cost.saturating_add(self.cost_per_row.saturating_mul(rows)));
        let mut answers = self.answer.as_ref().map(|answer| answer(&inputs)).transpose()?.map(Vec::into_iter);
        for (index, (dtype, sizes)) in self.outputs.iter().enumerate() {
            let shape = shape_of(sizes, cx)?;
            let output = match answers.as_mut().map(Iterator::next) {
                None => Tensor::zeros(*dtype, shape)?,
                Some(Some(given)) if (given.dtype(), given.shape()) == (*dtype, &shape) => given,
                Some(given) => {
                    let message = format!("the stub's answer {index} is {given:?}, expected {dtype}{shape:?}");
                    return Err(OpError::new(message));
                }
            };
            cx.set_output(index, output);
        }
        Ok(())
    }
}
