//! Lets sessions whose pasts differ in length share a batch.
//!
//! On a GPU it also pads a decoding step to one of a few shapes, its **bucket**, so that the step's recording serves again.

use ringmail_actors::Pair;
use ringmail_devices::{Failure, Paged, TensorErrorInternals};
use ringmail_graph::infer::Side;

use crate::Tensor;

/// A tensor's position among the inputs or outputs, and one of its axes.
pub(super) type Axis = (usize, usize);

/// The fewest positions of a bucket. It has a power of two of them, and of rows.
const SHORTEST_BUCKET: usize = 256;

pub(super) struct Ragged {
    pub side: Side,
    is_on_gpu: bool,
    /// The axes of positions among the inputs. The mask's is last.
    inputs: Vec<Axis>,
    outputs: Vec<Axis>,
}

fn axis_of(axes: &[Axis], position: usize) -> Option<usize> {
    axes.iter().find(|(own, _)| *own == position).map(|(_, axis)| *axis)
}

impl Ragged {
    pub fn new(side: Side, mask: Axis, pairs: &[Pair]) -> Ragged {
        let axes = |pair: &Pair| pair.grows_along.map(|axis| ((pair.input, axis), (pair.output, axis)));
        let (mut inputs, outputs): (Vec<_>, _) = pairs.iter().filter_map(axes).unzip();
        inputs.push(mask);
        Ragged { side, is_on_gpu: Pair::gpu_pages(pairs).is_some(), inputs, outputs }
    }

    /// The length of a request's past, if it has one, the same in all its state, and a mask that covers it.
    ///
    /// State that belongs in pages on a GPU must be there, which after a restore takes a run.
    pub fn past(&self, inputs: &[Tensor]) -> Option<usize> {
        let len = |&(input, axis): &Axis| inputs[input].shape().get(axis).copied();
        let (mask, state) = self.inputs.split_last()?;
        let past = len(state.first()?).filter(|&past| past > 0 && len(mask) >= Some(past))?;
        let is_in_place = |&(input, _): &Axis| !self.is_on_gpu || Paged::on_gpu(&inputs[input]).is_some();
        state.iter().all(|axis| len(axis) == Some(past) && is_in_place(axis)).then_some(past)
    }

    /// Whether a request has one row and one new position on a GPU, so that a batch of such requests has a bucket.
    pub fn has_bucket(&self, inputs: &[Tensor]) -> bool {
        let Some(&(mask, axis)) = self.inputs.last().filter(|_| self.is_on_gpu) else { return false };
        let has_one_row = || inputs[self.inputs[0].0].shape()[0] == 1;
        self.past(inputs).is_some_and(|past| inputs[mask].shape()[axis] == past + 1 && has_one_row())
    }

    /// Repeats the last of such requests until their number is a bucket's.
    pub fn fill_bucket(&self, requests: &mut Vec<Vec<Tensor>>) -> Result<(), Failure> {
        let (count, Some(last)) = (requests.len(), requests.last()) else { return Ok(()) };
        if !count.is_power_of_two() {
            let repeat =
                |input: &Tensor| Paged::on_gpu(input).map_or_else(|| Ok(input.clone()), |paged| paged.repeated());
            let filler = last.iter().map(repeat).collect::<Result<_, _>>().map_err(|error| error.into_failure())?;
            requests.resize(count.next_power_of_two(), filler);
        }
        Ok(())
    }

    /// How many zeros each request of a batch gets, which may be `in_bucket`.
    pub fn zeros(&self, requests: &[Vec<Tensor>], in_bucket: bool) -> Vec<usize> {
        let pasts: Vec<_> = requests.iter().map(|inputs| self.past(inputs).unwrap_or(0)).collect();
        let longest = pasts.iter().copied().max().unwrap_or(0);
        let longest = if in_bucket { (longest + 1).next_power_of_two().max(SHORTEST_BUCKET) - 1 } else { longest };
        pasts.into_iter().map(|past| longest - past).collect()
    }

    pub fn input_axis(&self, input: usize) -> Option<usize> {
        axis_of(&self.inputs, input)
    }

    pub fn output_axis(&self, output: usize) -> Option<usize> {
        axis_of(&self.outputs, output)
    }
}
