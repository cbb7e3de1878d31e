//! Cuts a tensor's elements into chunks and joins them again, so that devices can share the work of a collective.
//!
//! A tensor's shape travels as its **outline**: an empty tensor whose dimensions after the first are that shape. Being
//! empty, it takes no copy to get to another device.

use ringmail_devices::Shape;

use crate::builtin::caffe2::collectives::row_shape;
use crate::checks::bad_shape;
use crate::cpu::elementwise::join::join_inputs;
use crate::cpu::elementwise::rearrange;
use crate::cpu::elementwise::strided::{Strided, select_output};
use crate::traits::Traits;
use crate::{Inputs, Op, OpContext, OpError, OpResult, ShapeContext};

/// Gives one of `count` nearly equal runs of its input's elements as a vector, and as any second output the outline.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    /// Which run.
    pub index: usize,
    /// How many there are.
    pub count: usize,
}

impl Chunk {
    /// The chunk's length, and its elements.
    pub fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(usize, Option<Strided>)> {
        let len = inputs.input(0)?.len();
        let bound = |index: usize| (len as u128 * index as u128 / self.count as u128) as usize;
        let (start, end) = (bound(self.index), bound(self.index + 1));
        Ok((end - start, Strided::boxed(&[len], &[start], &[end - start])))
    }
}

fn outline(inputs: &Inputs<'_>) -> OpResult<Shape> {
    Ok([0].iter().chain(inputs.input(0)?.shape()).copied().collect())
}

impl Op for Chunk {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if cx.output_count() == 2 {
            cx.set_output(1, cx.alloc(cx.input(0)?.dtype(), &outline(cx)?)?);
        }
        let (len, elements) = self.plan(cx)?;
        select_output(cx, 0, &[len], elements)
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let dtype = cx.input(0)?.dtype();
        if cx.output_count() == 2 {
            cx.set_output(1, dtype, outline(cx)?);
        }
        cx.set_output(0, dtype, [self.plan(cx)?.0]);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits { reads_what_it_writes: true, ..Traits::default() }
    }
}

/// Joins chunks. They follow two outlines, which must be equal, and give the shape.
#[derive(Clone, Copy, Debug)]
pub struct JoinChunks {
    /// If the chunks make only one row of the outlined tensor, how many rows that must have.
    pub rows: Option<usize>,
}

impl JoinChunks {
    fn shape(&self, inputs: &Inputs<'_>) -> OpResult<Shape> {
        let (first, own) = (&inputs.input(0)?.shape()[1..], &inputs.input(1)?.shape()[1..]);
        if first != own {
            return Err(OpError::new(format!("its inputs have the shapes {first:?} and {own:?}, expected one shape")));
        }
        let shape = self.rows.map_or_else(|| Ok(first.into()), |rows| row_shape(first, rows))?;
        let (dtype, mut len) = (inputs.input(0)?.dtype(), 0);
        for index in 1..inputs.input_count() {
            len += inputs.input_of(index, dtype)?.len();
        }
        if len == crate::cpu::product(&shape) { Ok(shape) } else { Err(bad_shape(0, first, "the others' size")) }
    }
}

impl Op for JoinChunks {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        rearrange(cx, 0, &self.shape(cx)?, |cx, _, output| join_inputs(cx, 1, output))
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output(0, cx.input(0)?.dtype(), self.shape(cx)?);
        Ok(())
    }
}
