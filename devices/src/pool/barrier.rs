//! A pair of fences, of which one costs next to nothing and the other a system call.
//!
//! Between a light fence and a heavy one, the order is that of two sequentially consistent fences. The heavy side has
//! the kernel interrupt each of the process's running threads. Where it cannot, both sides use real fences.

use std::sync::atomic::{AtomicBool, compiler_fence};

use crate::sync::atomic::{Ordering, fence};

/// Set only once [`heavy`] would use the kernel.
static IS_LIGHT: AtomicBool = AtomicBool::new(false);

/// The cheap side.
#[derive(Clone, Copy)]
pub(super) struct LightFence(bool);

impl LightFence {
    #[inline]
    pub fn new() -> LightFence {
        LightFence(IS_LIGHT.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub fn is_light(self) -> bool {
        self.0
    }

    #[inline(always)]
    pub fn pass(self) {
        if self.0 { compiler_fence(Ordering::SeqCst) } else { fence(Ordering::SeqCst) }
    }
}

/// The costly side. Returns `false`, and has ordered nothing, if the kernel refuses what it once allowed.
///
/// The first call in a process may take some milliseconds.
#[cfg(all(target_os = "linux", not(loom), not(miri)))]
pub(super) fn heavy() -> bool {
    use std::sync::LazyLock;

    fn membarrier(command: libc::c_int) -> bool {
        // SAFETY: the call takes three integers, and touches none of our memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }

    static HAS_KERNEL_FENCE: LazyLock<bool> = LazyLock::new(|| {
        let is_registered = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
        IS_LIGHT.store(is_registered, Ordering::Relaxed);
        is_registered
    });
    fence(Ordering::SeqCst);
    !*HAS_KERNEL_FENCE || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}

#[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
pub(super) fn heavy() -> bool {
    fence(Ordering::SeqCst);
    true
}
