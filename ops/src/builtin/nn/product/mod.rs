//! Matrix products: their schemas, and the sizes that all of them work out.

pub mod batched;
mod broadcast;
pub mod flattened;
pub mod gemm;
mod wide;

pub(crate) use batched::{BatchMatMul, Batched};
pub(crate) use broadcast::{broadcast_dims, broadcast_to, source_position};
pub(crate) use flattened::FullyConnected;
use flattened::{FullyConnectedGradient, MatMul};
pub(crate) use gemm::Gemm;

use crate::checks::bad_shape;
use crate::cpu::dense::matmul::Matrix;
use crate::{ArgKind, Args, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let schema = |inputs, outputs, summary, args: &[&'static str]| {
        let schema = Schema::new(inputs..=inputs, outputs).summary(summary);
        args.iter().fold(schema, |schema, &name| schema.arg(name, ArgKind::Int))
    };
    let transposes =
        |args: &Args| OpResult::Ok([args.flag("trans_a")? == Some(true), args.flag("trans_b")? == Some(true)]);

    let summary = "Multiplies by transposed weights, and adds a bias.";
    registry.add("FC", schema(3, 1..=1, summary, &["axis", "axis_w"]), |spec| FullyConnected::new(spec.args));

    let summary =
        "Gives the gradients of the weights, bias and input of `FC`, from its input, weights and output gradient.";
    registry.add("FCGradient", schema(3, 2..=3, summary, &["axis", "axis_w"]), |spec| {
        FullyConnected::new(spec.args).map(FullyConnectedGradient)
    });

    let summary = "Multiplies two tensors, each flattened to a matrix.";
    registry.add("MatMul", schema(2, 1..=1, summary, &["axis_a", "axis_b", "trans_a", "trans_b"]), move |spec| {
        let axes = [spec.args.int("axis_a")?.unwrap_or(1), spec.args.int("axis_b")?.unwrap_or(1)];
        Ok(MatMul { axes, transposes: transposes(spec.args)? })
    });

    let summary = "Multiplies the matrices in the last two dimensions of two tensors.";
    let flags = ["trans_a", "trans_b", "broadcast", "scalar_dot"];
    registry.add("BatchMatMul", schema(2, 1..=1, summary, &flags).pure(), move |spec| {
        let is_set = |name| spec.args.flag(name).map(|flag| flag == Some(true));
        let transposes = transposes(spec.args)?;
        Ok(BatchMatMul { transposes, broadcast: is_set("broadcast")?, scalar_dot: is_set("scalar_dot")? })
    });

    let gemm = Schema::new(2..=3, 1..=1).summary("Gives `alpha * A * B + beta * C`, where `B` is one matrix.").pure();
    let gemm = gemm.arg("trans_a", ArgKind::Int).arg("trans_b", ArgKind::Int);
    registry.add("Gemm", gemm.arg("alpha", ArgKind::Float).arg("beta", ArgKind::Float), move |spec| {
        let (alpha, beta) = (spec.args.float("alpha")?.unwrap_or(1.0), spec.args.float("beta")?.unwrap_or(1.0));
        Ok(Gemm { product: BatchMatMul::numpy(transposes(spec.args)?), alpha, beta })
    });
}

/// The sizes of a product: `rows` by `depth` times `depth` by `columns`.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Sizes {
    /// From the operands as they are stored. The error is about `right`, the index and shape of the second.
    fn of(right: (usize, &[usize]), mut a: [usize; 2], mut b: [usize; 2], transposes: [bool; 2]) -> OpResult<Sizes> {
        a.rotate_left(transposes[0].into());
        b.rotate_left(transposes[1].into());
        if a[1] != b[0] {
            let (mut expected, shape) = ([a[1], b[1]], right.1);
            expected.rotate_left(transposes[1].into());
            let form = if shape.len() == 2 { "" } else { "matrices of " };
            return Err(bad_shape(right.0, shape, format_args!("{form}{expected:?}")));
        }
        Ok(Sizes { rows: a[0], depth: a[1], columns: b[1] })
    }

    pub fn dims(self) -> [usize; 3] {
        [self.rows, self.depth, self.columns]
    }

    fn operands<'a>(self, a: &'a [f32], b: &'a [f32], transposes: [bool; 2]) -> (Matrix<'a>, Matrix<'a>) {
        let Sizes { rows, depth, columns } = self;
        let a = Matrix { data: &a[..rows * depth], rows, columns: depth, transposed: transposes[0] };
        (a, Matrix { data: &b[..depth * columns], rows: depth, columns, transposed: transposes[1] })
    }
}
