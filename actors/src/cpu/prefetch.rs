//! Fetches what a task will touch. Much of that was last written on another core, or has left the cache.
//!
//! A task leads to its step, that to its op and its list of slots, and that to the slots: four misses, one after the
//! other. A task's [`Leads`] let them overlap, and are themselves fetched while its parent runs.

use ringmail_graph::program::{Program, StepAction};

use super::schedule::Schedule;
use crate::run::Run;

/// Where a task's first step and its edges lie. The addresses are never read through.
#[repr(align(32))]
pub(super) struct Leads {
    op: usize,
    slot_list: usize,
    edges: usize,
    step: u32,
    output: u32,
}

impl Leads {
    pub fn of_each(program: &Program, schedule: &Schedule) -> Vec<Leads> {
        let of = |(id, task): (u32, &ringmail_graph::program::Task)| {
            let step = &program.steps[task.steps.start as usize];
            let (inputs, outputs) = program.slots_of(step);
            let op = if let StepAction::Op(op) = &step.action { std::sync::Arc::as_ptr(op).addr() } else { 0 };
            let (slot_list, edges) = (inputs.as_ptr().addr(), schedule.edges(id).as_ptr().addr());
            Leads { op, slot_list, edges, step: task.steps.start, output: outputs.first().copied().unwrap_or(0) }
        };
        (0..).zip(&program.tasks).map(of).collect()
    }
}

#[inline(always)]
fn for_reading<T>(place: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that the program can see, and every x86-64 has this one.
    unsafe {
        std::arch::x86_64::_mm_prefetch(place.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    let _ = place;
}

#[inline(always)]
fn for_writing<T>(place: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch changes nothing that the program can see. Processors that lack this one skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) place, options(readonly, nostack, preserves_flags));
    }
    let _ = place;
}

/// Call as soon as the task is known to be next.
#[inline(always)]
pub(super) fn follow_leads(run: &Run, task: u32) {
    let Some(leads) = run.pace.schedule.leads.get(task as usize) else { return };
    [leads.op, leads.slot_list, leads.edges].map(std::ptr::without_provenance::<u8>).into_iter().for_each(for_reading);
    for_reading(run.program.steps.as_ptr().wrapping_add(leads.step as usize));
    for_reading(run.pace.schedule.edge_bound(task));
    for_writing(run.frame.slots.as_ptr().wrapping_add(leads.output as usize));
}

#[inline(always)]
pub(super) fn prefetch(run: &Run, task: u32, step: u32) {
    /// The processor has only so many fetches under way.
    const MOST: usize = 4;
    let schedule = &*run.pace.schedule;
    if run.frame.counts_reads()
        && let Some(step) = run.program.steps.get(step as usize)
    {
        run.program.slots_of(step).0.iter().take(MOST).for_each(|&slot| for_reading(&run.frame.slots[slot as usize]));
    }
    for edge in schedule.edges(task).iter().take(2 * MOST) {
        for_writing(run.counter(edge));
        for_reading(run.program.tasks.as_ptr().wrapping_add(edge.task as usize));
        for_reading(schedule.leads.as_ptr().wrapping_add(edge.task as usize));
    }
}
