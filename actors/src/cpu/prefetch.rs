//! Fetches what a task will touch while its first op runs. Much of that was last written on another core.

use crate::run::Run;

#[inline(always)]
fn for_reading<T>(place: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that the program can see, and every x86-64 has this one.
    unsafe {
        std::arch::x86_64::_mm_prefetch(std::ptr::from_ref(place).cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    let _ = place;
}

#[inline(always)]
fn for_writing<T>(place: &T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch changes nothing that the program can see. Processors that lack this one skip it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) place, options(readonly, nostack, preserves_flags));
    }
    let _ = place;
}

#[inline(always)]
pub(super) fn prefetch(run: &Run, task: u32, step: u32) {
    /// The processor has only so many fetches under way.
    const MOST: usize = 4;
    let Some(step) = run.program.steps.get(step as usize) else { return };
    let (inputs, outputs) = run.program.slots_of(step);
    if run.frame.counts_reads() {
        inputs.iter().take(MOST).for_each(|&slot| for_writing(&run.frame.slots[slot as usize]));
    }
    outputs.iter().take(MOST).for_each(|&slot| for_writing(&run.frame.slots[slot as usize]));
    for edge in run.pace.schedule.edges(task).iter().take(MOST) {
        for_writing(run.counter(edge));
        for_reading(run.task(edge.task));
    }
}
