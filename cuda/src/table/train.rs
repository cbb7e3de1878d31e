//! The kernels of ops for training and timing.

use ringmail_devices::queue::DevicePtr;
use ringmail_ops::builtin::caffe2::collectives::AllReduce;
use ringmail_ops::builtin::planned::{Chunk, JoinChunks};
use ringmail_ops::builtin::random::dropout::Dropout;
use ringmail_ops::builtin::timing::{Sleep, Spin};
use ringmail_ops::builtin::train::losses::{AveragedLoss, LabelCrossEntropy};
use ringmail_ops::builtin::train::softmax_loss::{Backward, Forward};
use ringmail_ops::builtin::train::updates::{MomentumUpdate, ReluGradient};
use ringmail_ops::{GpuContextInternals, GpuKernels};

use crate::device::OCCUPY_SOURCE;
use crate::kernels::{arithmetic, cast, movement, softmax, training};

pub(super) fn register(kernels: &mut GpuKernels) {
    kernels.add(&[softmax::SOURCE], |_: &LabelCrossEntropy, cx| {
        softmax::cross_entropy(cx, LabelCrossEntropy::plan(cx)?.1)
    });
    kernels.add(&[softmax::SOURCE], |_: &AveragedLoss, cx| softmax::mean(cx));
    kernels.add(&[softmax::SOURCE], |op: &Forward, cx| {
        let (_, rows, classes) = op.0.plan(cx)?;
        softmax::loss(cx, &op.0, rows, classes)
    });
    kernels.add(&[softmax::SOURCE], |op: &Backward, cx| {
        let (_, rows, classes) = op.plan(cx)?;
        softmax::loss_gradient(cx, &op.0, rows, classes)
    });
    kernels.add(&[training::SOURCE], |_: &ReluGradient, cx| training::relu_gradient(cx));
    kernels.add(&[training::SOURCE], |op: &MomentumUpdate, cx| training::momentum_update(cx, op.decay, op.nesterov));
    kernels.add(&[training::SOURCE], |op: &Dropout, cx| training::dropout(cx, op.ratio, op.scale()));
    kernels.add(&[arithmetic::SOURCE, cast::SOURCE, movement::SOURCE], |_: &AllReduce, cx| arithmetic::sum(cx));
    kernels.add(&[movement::SOURCE], |op: &Chunk, cx| movement::select(cx, 0, op.plan(cx)?.1));
    kernels.add(&[movement::SOURCE], |_: &JoinChunks, cx| movement::join_inputs(cx, 1));
    kernels.add(&[OCCUPY_SOURCE], |op: &Sleep, cx| {
        let times = if cx.output_count() == 0 { DevicePtr::default() } else { cx.output_ptr(0)? };
        // SAFETY: the shape rule made the output two `int64`s.
        unsafe { cx.occupy(op.0, times) }
    });
    kernels.add(&[OCCUPY_SOURCE], |op: &Spin, cx| {
        // SAFETY: nothing is written.
        unsafe { cx.occupy(op.duration, DevicePtr::default()) }?;
        op.outcome()
    });
}
