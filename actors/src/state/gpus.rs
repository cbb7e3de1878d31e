//! Gets GPUs ready for a binding: its weights there, and its plan's kernels compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use ringmail_devices::{Device, Fence};
use ringmail_graph::program::{Program, StepAction};
use ringmail_graph::stack::deeper;
use ringmail_ops::GpuKernels;
use ringmail_ops::builtin::planned::FromPages;

use super::entry::Named;

/// The kernels that a plan has for one GPU.
#[derive(Default)]
pub(crate) struct KernelSources {
    pub needed: BTreeSet<Arc<str>>,
    /// Those of the ops that run only if a fused op refuses its inputs.
    pub spare: BTreeSet<Arc<str>>,
}

/// What bindings ask of the GPUs' actors.
pub(crate) trait Gpus: Send + Sync {
    /// Whether they have kernels to compile.
    fn are_real(&self) -> bool;
    fn compile(&self, device: Device, sources: KernelSources) -> Fence;
    fn upload(&self, device: Device, weights: Vec<Named>) -> Fence;
    /// Has them give their unused memory back to the system.
    fn trim(&self);
}

/// Trims the GPUs when it is dropped, if their engine is still there.
pub(super) struct TrimOnDrop(pub Weak<dyn Gpus>);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|gpus| gpus.trim());
    }
}

/// Adds the sources of a program's kernels, and of those in its bodies.
pub(super) fn list_sources(program: &Program, kernels: &GpuKernels, sources: &mut BTreeMap<Device, KernelSources>) {
    for (step, details) in program.steps.iter().zip(&program.details) {
        step.action.branches().iter().for_each(|body| deeper(|| list_sources(&body.program, kernels, sources)));
        let device = program.tasks[details.task as usize].device;
        let (StepAction::Op(op), false) = (&step.action, device.is_cpu()) else { continue };
        let KernelSources { needed, spare } = sources.entry(device).or_default();
        let add = |to: &mut BTreeSet<Arc<str>>, op| {
            for source in kernels.sources(op) {
                to.extend((!to.contains(&*source)).then(|| source.into()));
            }
        };
        add(needed, &**details.fusion.as_ref().map_or(op, |fusion| &fusion.op));
        details.fusion.iter().flat_map(|fusion| &fusion.members).for_each(|member| add(spare, &*member.op));
    }
}

/// Adds the source of the kernels that fill pages and read them, for each GPU that has a kernel.
pub(super) fn list_paging_sources(kernels: &GpuKernels, sources: &mut BTreeMap<Device, KernelSources>) {
    for KernelSources { needed, .. } in sources.values_mut() {
        needed.extend(kernels.sources(&FromPages).into_iter().map(Arc::from));
    }
}
