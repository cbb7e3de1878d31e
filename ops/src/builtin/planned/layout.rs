//! Lets ops that know nothing of layouts take images with their channels last, and converts those for all other ops.

use std::sync::Arc;

use ringmail_devices::{DType, Layout, Shape, Tensor, TensorInternals, Value, ValueInternals};
use smallvec::SmallVec;

use super::parts;
use crate::cpu::dense::image::join_channels;
use crate::cpu::elementwise::stored::{as_stored, from_stored, in_stored_order};
use crate::cpu::product;
use crate::images::{Images, Order, channels_last, to_standard};
use crate::traits::{Kind, Layouts, Permutation, Traits};
use crate::{ContextInternals, Inputs, Op, OpContext, OpResult, ShapeContext, ShapeContextInternals, exec};

fn brings_channels_to_front(permutation: &Permutation) -> bool {
    match permutation {
        Permutation::Axes(axes) => axes.len() > 2 && keeps_memory(axes, Layout::Standard, Layout::ChannelsLast),
        other => *other == Permutation::ChannelsToFront,
    }
}

/// Whether putting three or more axes in this order moves no element, if the layout changes too.
pub(super) fn keeps_memory(axes: &[usize], from: Layout, to: Layout) -> bool {
    let (mut before, mut after): (Shape, Shape) = ((0..axes.len()).collect(), axes.into());
    in_stored_order(from, &mut before);
    in_stored_order(to, &mut after);
    before == after
}

/// Input 0 transposed, if a change of layout does that.
fn relabelled(inputs: &Inputs<'_>, permutation: &Permutation) -> Option<Tensor> {
    let input = inputs.input_of(0, DType::F32).ok().filter(|input| input.shape().len() > 2)?;
    let axes = permutation.sources(input.shape().len()).ok()?;
    let to = if input.layout() == Layout::Standard { Layout::ChannelsLast } else { Layout::Standard };
    keeps_memory(&axes, input.layout(), to).then(|| from_stored(as_stored(input).ok()?, to).ok())?
}

/// Gives its input in the standard layout. Anything that already has it is passed on.
pub struct ToStandard;

impl Op for ToStandard {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let standard = to_standard(cx, cx.value(0)?.clone())?;
        cx.set_output(0, standard);
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let input = cx.input(0)?;
        let (dtype, shape) = (input.dtype(), Shape::from_slice(input.shape()));
        match input.layout() == Layout::ChannelsLast && shape[1] > 1 && product(&shape[2..]) > 1 {
            true => cx.set_output(0, dtype, shape),
            false => cx.set_view(0, 0, shape),
        }
        Ok(())
    }
}

enum Shortcut {
    /// The op goes element by element, so it can work on the tensors as they lie.
    Permute {
        broadcasts: bool,
    },
    JoinChannels,
    /// The op slices or splits its first input.
    TakeParts,
    /// The op may move the channels to where they already lie.
    Relabel(Permutation),
}

/// Runs a general op on inputs of any layout. Where the shortcut fails, the op gets them in the standard one.
pub struct AnyLayout {
    op: Arc<dyn Op>,
    shortcut: Shortcut,
}

impl AnyLayout {
    /// The op in this form, if it has a shortcut.
    pub fn wrap(op: &Arc<dyn Op>) -> Option<AnyLayout> {
        let shortcut = match op.traits() {
            Traits { layouts: Layouts::Pointwise { broadcasts }, .. } => Shortcut::Permute { broadcasts },
            Traits { layouts: Layouts::JoinsChannels, .. } => Shortcut::JoinChannels,
            Traits { kind: Kind::Transpose(permutation), .. } => Shortcut::Relabel(permutation.clone()),
            Traits { cuts: Some(_), .. } => Shortcut::TakeParts,
            _ => return None,
        };
        Some(AnyLayout { op: op.clone(), shortcut })
    }

    fn run_permuted(&self, cx: &OpContext<'_>, rank: usize, broadcasts: bool) -> Option<Tensor> {
        let view = |index| {
            let tensor = cx.input(index).ok()?;
            let missing = rank.checked_sub(tensor.shape().len()).filter(|&missing| missing == 0 || broadcasts)?;
            let mut shape: Shape = std::iter::repeat_n(1, missing).chain(tensor.shape().iter().copied()).collect();
            let is_interleaved = match tensor.layout() {
                Layout::ChannelsLast => missing == 0,
                Layout::Standard => shape[1] == 1 || product(&shape[2..]) == 1,
            };
            shape[1..].rotate_left(1);
            tensor.reshape(shape).ok().filter(|_| is_interleaved).map(Value::from)
        };
        let views = (0..cx.input_count()).map(view).collect::<Option<SmallVec<[Value; 2]>>>()?;
        let outputs = exec::call(&*self.op, 0, &views, 1, cx.host()).ok()?;
        from_stored(outputs[0].as_tensor()?.clone(), Layout::ChannelsLast).ok()
    }
}

/// The shape of the inputs joined along their channels, if they are floats that fit together.
fn joined_shape(inputs: &Inputs<'_>, rank: usize) -> Option<Shape> {
    let mut joined = Shape::from_slice(inputs.input(0).ok()?.shape());
    let mut channels = 0i32;
    for index in 0..inputs.input_count() {
        let shape = inputs.input_of(index, DType::F32).ok()?.shape();
        if shape.len() != rank || shape[0] != joined[0] || shape[2..] != joined[2..] {
            return None;
        }
        channels = channels.checked_add(shape[1].try_into().ok()?)?;
    }
    joined[1] = channels as usize;
    Some(joined)
}

fn join(cx: &mut OpContext<'_>, shape: Shape) -> OpResult {
    let mut sizes = cx.alloc_output(1, DType::I32, &[cx.input_count()])?;
    for (index, size) in sizes.as_mut_slice::<i32>()?.iter_mut().enumerate() {
        *size = cx.input(index)?.shape()[1] as i32;
    }
    cx.set_output(1, sizes);
    Images { shape, order: Order::Nchw, layout: Layout::ChannelsLast }.produce(cx, 0, |cx, team, out| {
        let part = |index| Ok(Images::of(cx.input(index)?, Order::Nchw).view(cx.slice(index)?));
        join_channels(team, &(0..cx.input_count()).map(part).collect::<OpResult<SmallVec<[_; 8]>>>()?, out)
    })
}

impl Op for AnyLayout {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        if let Shortcut::Relabel(permutation) = &self.shortcut
            && let Some(view) = relabelled(cx, permutation)
        {
            cx.set_output(0, view);
            return Ok(());
        }
        let found = (0..cx.input_count()).find_map(|index| channels_last(cx.value(index).ok()?));
        let Some(rank) = found.map(|tensor| tensor.shape().len()) else { return self.op.run(cx) };
        match self.shortcut {
            Shortcut::JoinChannels => {
                if let Some(shape) = joined_shape(cx, rank) {
                    return join(cx, shape);
                }
            }
            Shortcut::TakeParts => {
                if let Some(parts) = self.op.traits().cuts.and_then(|op| op.parts_of_images(cx)) {
                    return parts::write(cx, parts);
                }
            }
            Shortcut::Relabel(_) => {}
            Shortcut::Permute { broadcasts } => {
                if let Some(output) = self.run_permuted(cx, rank, broadcasts) {
                    cx.set_output(0, output);
                    return Ok(());
                }
            }
        }
        let inputs = (0..cx.input_count()).map(|index| to_standard(cx, cx.value_or_unset(index)));
        let outputs = exec::call(&*self.op, 0, &inputs.collect::<OpResult<Vec<_>>>()?, cx.output_count(), cx.host())?;
        for (index, output) in outputs.into_iter().enumerate().filter(|(_, output)| output.is_set()) {
            cx.set_output(index, output);
        }
        Ok(())
    }

    fn writes_output(&self, index: usize) -> bool {
        self.op.writes_output(index)
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().layouts(match &self.shortcut {
            Shortcut::Relabel(permutation) if brings_channels_to_front(permutation) => Layouts::Starts(0..0),
            Shortcut::TakeParts => Layouts::Cuts,
            _ => Layouts::ALL,
        })
    }
}
