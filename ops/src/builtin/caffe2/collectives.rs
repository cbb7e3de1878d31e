//! Caffe2's collectives, each as one op. The planner spreads one whose blobs are on several GPUs over those.

use ringmail_devices::Shape;

use crate::builtin::identity::{pass_on, plan_passing_on};
use crate::builtin::math::sums::Sum;
use crate::checks::{bad_arg, bad_shape, count_arg, sized};
use crate::cpu::elementwise::join::join_inputs;
use crate::cpu::elementwise::strided::{Strided, select};
use crate::traits::{Collective, Kind, Traits};
use crate::{ArgKind, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let collective = |summary| Schema::new(1.., 1..).summary(summary).in_place_any();
    registry.add("NCCLAllreduce", collective("Gives every output the sum of the inputs."), |spec| {
        check_one_output_each(spec).map(|()| AllReduce)
    });
    registry.add(
        "NCCLAllGather",
        collective("Gives every output the inputs, stacked along a new first axis."),
        |spec| check_one_output_each(spec).map(|()| AllGather),
    );
    registry.add("NCCLReduceScatter", collective("Gives each output its own row of the sum of the inputs."), |spec| {
        check_one_output_each(spec).map(|()| ReduceScatter)
    });
    let broadcast = collective("Gives every output the input at position `root`.").arg("root", ArgKind::Int);
    registry.add("NCCLBroadcast", broadcast.on_gpu(), |spec| {
        check_one_output_each(spec)?;
        match count_arg(spec.args, "root", 0)?.unwrap_or(0) {
            root if root < spec.inputs => Ok(Broadcast { root }),
            root => Err(bad_arg("root", root, format_args!("the position of one of the {} inputs", spec.inputs))),
        }
    });
}

fn check_one_output_each(spec: OpSpec<'_>) -> OpResult {
    if spec.inputs == spec.outputs {
        return Ok(());
    }
    Err(OpError::new(format!("expected an output for each of the {} inputs, got {}", spec.inputs, spec.outputs)))
}

/// `NCCLAllreduce`: every output is the sum of the inputs, from first to last.
#[derive(Clone, Copy, Debug)]
pub struct AllReduce;

impl Op for AllReduce {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let total = Sum::total(cx)?;
        (0..cx.output_count()).for_each(|output| cx.set_output(output, total.clone()));
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        Sum::check(cx)?;
        (0..cx.output_count()).try_for_each(|output| cx.set_output_like(output, 0))
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Collective(Collective::AllReduce))
    }
}

/// `NCCLAllGather`: every output has a row for each input.
struct AllGather;

impl AllGather {
    fn shape(inputs: &Inputs<'_>) -> OpResult<Shape> {
        let first = Sum::check(inputs)?;
        sized([inputs.input_count()].iter().chain(first.shape()).copied().collect())
    }
}

impl Op for AllGather {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let mut all = cx.alloc(cx.input(0)?.dtype(), &AllGather::shape(cx)?)?;
        join_inputs(cx, 1, &mut all)?;
        (0..cx.output_count()).for_each(|output| cx.set_output(output, all.clone()));
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (dtype, shape) = (cx.input(0)?.dtype(), AllGather::shape(cx)?);
        (0..cx.output_count()).for_each(|output| cx.set_output(output, dtype, &shape));
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Collective(Collective::AllGather))
    }
}

/// The shape of one row of a tensor, which must have this many.
pub(crate) fn row_shape(shape: &[usize], rows: usize) -> OpResult<Shape> {
    let row = shape.strip_prefix(&[rows]).map(Shape::from_slice);
    row.ok_or_else(|| bad_shape(0, shape, format_args!("{rows} rows, one for each output")))
}

/// `NCCLReduceScatter`: each output is one row of the sum of the inputs, from first to last.
struct ReduceScatter;

impl Op for ReduceScatter {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (rows, shape) = (cx.output_count(), row_shape(Sum::check(cx)?.shape(), cx.output_count())?);
        let total = Sum::total(cx)?;
        let len = total.len() / rows;
        (0..rows).try_for_each(|row| {
            let elements = Strided::boxed(&[total.len()], &[row * len], &[len]);
            let mut output = cx.alloc_output(row, total.dtype(), &shape)?;
            select(cx, &total, elements, &mut output).map(|()| cx.set_output(row, output))
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let first = Sum::check(cx)?;
        let (dtype, shape) = (first.dtype(), row_shape(first.shape(), cx.output_count())?);
        (0..cx.output_count()).for_each(|output| cx.set_output(output, dtype, &shape));
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Collective(Collective::ReduceScatter))
    }
}

/// `NCCLBroadcast`: every output is one of the inputs.
#[derive(Clone, Copy, Debug)]
pub struct Broadcast {
    /// The position of that input.
    pub root: usize,
}

impl Op for Broadcast {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        (0..cx.output_count()).try_for_each(|output| pass_on(cx, self.root, output))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        (0..cx.output_count()).try_for_each(|output| plan_passing_on(cx, self.root, output))
    }

    fn traits(&self) -> Traits<'_> {
        Traits::of(Kind::Collective(Collective::Broadcast(self.root)))
    }
}
