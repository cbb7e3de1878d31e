//! Ops that are Rust closures.

use std::any::Any;

use super::{Blob, Graph, OpBuilder};
use crate::{Inputs, Op, OpContext, OpResult, Schema};

mod sealed {
    pub trait Sealed {}
}

/// The blobs that a closure reads: `()`, one [`Blob`], a tuple of up to eight, or a `Vec` of one type.
pub trait ClosureInputs: sealed::Sealed + 'static {
    /// What the closure gets: a reference in place of each blob.
    type Refs<'a>;

    #[doc(hidden)]
    fn declare<'g>(&self, op: OpBuilder<'g>) -> OpBuilder<'g>;
    #[doc(hidden)]
    fn read<'a>(inputs: &'a Inputs<'_>) -> OpResult<Self::Refs<'a>>;
}

impl<T> sealed::Sealed for Blob<T> {}

impl<T: Any> ClosureInputs for Blob<T> {
    type Refs<'a> = &'a T;

    fn declare<'g>(&self, op: OpBuilder<'g>) -> OpBuilder<'g> {
        op.input(*self)
    }

    fn read<'a>(inputs: &'a Inputs<'_>) -> OpResult<&'a T> {
        inputs.get(0)
    }
}

impl<T> sealed::Sealed for Vec<Blob<T>> {}

impl<T: Any> ClosureInputs for Vec<Blob<T>> {
    type Refs<'a> = Vec<&'a T>;

    fn declare<'g>(&self, op: OpBuilder<'g>) -> OpBuilder<'g> {
        op.inputs(self.iter().copied())
    }

    fn read<'a>(inputs: &'a Inputs<'_>) -> OpResult<Vec<&'a T>> {
        (0..inputs.input_count()).map(|index| inputs.get(index)).collect()
    }
}

macro_rules! tuples {
    ($(($($T:ident $index:tt),*))*) => {$(
        impl<$($T),*> sealed::Sealed for ($(Blob<$T>,)*) {}

        impl<$($T: Any),*> ClosureInputs for ($(Blob<$T>,)*) {
            type Refs<'a> = ($(&'a $T,)*);

            fn declare<'g>(&self, op: OpBuilder<'g>) -> OpBuilder<'g> {
                op$(.input(self.$index))*
            }

            fn read<'a>(_inputs: &'a Inputs<'_>) -> OpResult<Self::Refs<'a>> {
                Ok(($(_inputs.get::<$T>($index)?,)*))
            }
        }
    )*};
}

tuples! {
    ()
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

struct Closure<F>(F);

impl<F: Fn(&mut OpContext<'_>) -> OpResult + Send + Sync + 'static> Op for Closure<F> {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        (self.0)(cx)
    }
}

impl Graph {
    /// Begins an op that is a closure over any named blobs. It runs on the CPU.
    pub fn closure(
        &mut self,
        name: impl Into<String>,
        run: impl Fn(&mut OpContext<'_>) -> OpResult + Send + Sync + 'static,
    ) -> OpBuilder<'_> {
        self.custom_op("Closure", Schema::new(.., ..).in_place_any(), Closure(run)).name(name)
    }

    /// Adds a closure that computes a new blob from others. The op is called `name`, and so is the blob if no other is.
    pub fn map<I: ClosureInputs, T: Any + Send + Sync>(
        &mut self,
        name: &str,
        inputs: I,
        compute: impl for<'a> Fn(I::Refs<'a>) -> T + Send + Sync + 'static,
    ) -> Blob<T> {
        self.try_map(name, inputs, move |refs| Ok(compute(refs)))
    }

    /// As [`map`](Self::map), for a closure that can fail its run.
    pub fn try_map<I: ClosureInputs, T: Any + Send + Sync>(
        &mut self,
        name: &str,
        inputs: I,
        compute: impl for<'a> Fn(I::Refs<'a>) -> OpResult<T> + Send + Sync + 'static,
    ) -> Blob<T> {
        let [blob] = self.try_map_many([name], inputs, move |refs| Ok([compute(refs)?]));
        blob
    }

    /// As [`try_map`](Self::try_map), for a closure that computes several blobs of one type.
    pub fn try_map_many<I: ClosureInputs, T: Any + Send + Sync, const N: usize>(
        &mut self,
        names: [&str; N],
        inputs: I,
        compute: impl for<'a> Fn(I::Refs<'a>) -> OpResult<[T; N]> + Send + Sync + 'static,
    ) -> [Blob<T>; N] {
        let blobs = names.map(|name| self.new_blob(name));
        let op = self.closure(*names.first().unwrap_or(&""), move |cx| {
            let values = compute(I::read(cx)?)?;
            values.into_iter().enumerate().for_each(|(index, value)| cx.set_output(index, value));
            Ok(())
        });
        blobs.into_iter().fold(inputs.declare(op), OpBuilder::writes).add();
        blobs
    }
}
