//! Products of one input with constant matrices, each with the bias, residual and activation after it.

use ringmail_devices::{DType, Shape, Tensor};
use smallvec::SmallVec;

use super::operands::{repeating, require};
use crate::builtin::nn::charge_sums;
use crate::cpu::dense::gate::Gate;
use crate::cpu::dense::gemm::{Finish, Panels, Residual};
use crate::cpu::dense::linear;
use crate::cpu::dense::pointwise::Clamp;
use crate::cpu::dense::team::Team;
use crate::cpu::product;
use crate::shared_out::SharedOut;
use crate::traits::{ByRows, Traits};
use crate::{Inputs, Op, OpContext, OpResult};

/// What is applied to each result last. At most one of the two is set.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Activation {
    /// A range to limit it to.
    pub clamp: Option<Clamp>,
    /// GELU or SiLU.
    pub gate: Option<Gate>,
}

/// Checks the bias at this index and the residual after it, for a result of this shape.
pub(super) fn check_sums(inputs: &Inputs<'_>, bias: usize, shape: &[usize]) -> OpResult {
    require(repeating(inputs, bias, shape)?.is_none_or(|bias| Some(&bias.len()) == shape.last()))?;
    require(repeating(inputs, bias + 1, shape)?.is_none_or(|residual| residual.len() == product(shape)))
}

/// The bias at this index, the residual after it, and a clamp.
pub(super) fn finish<'a>(inputs: &'a Inputs<'_>, bias: usize, clamp: Option<Clamp>) -> OpResult<Finish<'a>> {
    let floats = |index| inputs.has_input(index).then(|| inputs.slice(index)).transpose();
    Ok(Finish { bias: floats(bias)?, residual: floats(bias + 1)?.map_or(Residual::None, Residual::Other), clamp })
}

/// The shape of the product of input 0 with a matrix of this depth and width.
pub(super) fn result_shape(inputs: &Inputs<'_>, [depth, columns]: [usize; 2]) -> OpResult<Shape> {
    let mut shape = Shape::from_slice(inputs.input(0)?.shape());
    require(shape.pop() == Some(depth) && depth > 0)?;
    shape.push(columns);
    crate::checks::sized(shape)
}

/// One product of a [`Linear`].
#[derive(Clone, Copy)]
pub struct Layer {
    /// Whether the weights are stored column by column.
    pub transposed: bool,
    /// What follows the bias and the residual.
    pub activation: Activation,
}

/// It has an output for each layer, and they run as one job.
///
/// After input 0, each layer has four: its weights, what [`PackFloats`](super::packing::PackFloats) has made of them, and an
/// optional bias and residual.
pub struct Linear(pub Vec<Layer>);

/// Where the inputs of the layer with this number start.
fn first_input(layer: usize) -> usize {
    1 + 4 * layer
}

const PACKED: usize = 1;
const BIAS: usize = 2;
const RESIDUAL: usize = 3;

impl Linear {
    /// The indexes of the weights, the bias and the residual of the layer with this number.
    pub fn inputs_of(layer: usize) -> [usize; 3] {
        [0, BIAS, RESIDUAL].map(|offset| first_input(layer) + offset)
    }

    /// The depth and width of a layer's weights, which are not read, as they may be a stand-in.
    fn dims(&self, inputs: &Inputs<'_>, layer: usize) -> OpResult<[usize; 2]> {
        let [rows, columns] = inputs.dims(first_input(layer), DType::F32, "a matrix")?;
        Ok(if self.0[layer].transposed { [columns, rows] } else { [rows, columns] })
    }
}

impl Op for Linear {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let is_empty = cx.slice::<f32>(0)?.is_empty();
        let mut shapes = SmallVec::<[Shape; 3]>::new();
        for layer in 0..self.0.len() {
            shapes.push(result_shape(cx, self.dims(cx, layer)?)?);
            check_sums(cx, first_input(layer) + BIAS, &shapes[layer])?;
            cx.get::<Panels>(first_input(layer) + PACKED)?;
        }

        // A residual gives its memory to the result.
        let mut results = SmallVec::<[(Tensor, bool); 3]>::new();
        for (layer, shape) in shapes.iter().enumerate() {
            let residual = first_input(layer) + RESIDUAL;
            results.push(match cx.has_input(residual).then(|| cx.take_input(residual)).flatten() {
                Some(taken) if taken.shape() == &shape[..] => (taken, true),
                Some(taken) => (taken.reshape(shape)?, true),
                None => (cx.alloc_output(layer, DType::F32, shape)?, false),
            });
        }
        let mut layers = SmallVec::<[_; 3]>::new();
        for (layer, (result, holds_residual)) in results.iter_mut().enumerate() {
            let (first, Activation { clamp, gate }) = (first_input(layer), self.0[layer].activation);
            let (weights, mut finish) = (cx.get::<Panels>(first + PACKED)?, finish(cx, first + BIAS, clamp)?);
            if *holds_residual {
                finish.residual = Residual::InPlace;
            }
            charge_sums(cx, result.len(), weights.depth);
            layers.push(linear::Layer { weights, finish, gate, out: SharedOut::new(result.as_mut_slice()?) });
        }
        if !is_empty {
            linear::multiply(Team::of(cx), cx.slice(0)?, &layers)?;
        }
        drop(layers);
        results.into_iter().enumerate().for_each(|(index, (result, _))| cx.set_output(index, result));
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().by_rows(ByRows::Products { bias: first_input(0) + BIAS, step: 4, count: self.0.len() })
    }
}
