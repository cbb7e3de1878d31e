//! The counter by which tasks release each other.

use crate::sync::atomic::{AtomicU32, Ordering};

/// Counts arrivals, and tells exactly one arriver that it was the last. It is then ready to count again.
#[derive(Default)]
pub struct Countdown(AtomicU32);

impl Countdown {
    /// Counts one of `expected` arrivals. The last one gets `true`, and sees all that the others did before theirs.
    #[inline]
    pub fn arrive(&self, expected: u32) -> bool {
        self.arrive_as(1, expected)
    }

    /// Counts `count` arrivals at once.
    #[inline]
    pub fn arrive_as(&self, count: u32, expected: u32) -> bool {
        if expected == count {
            return true;
        }
        // AcqRel: the others' writes to blobs must be seen by the task that they release.
        let last = self.0.fetch_add(count, Ordering::AcqRel) + count == expected;
        if last {
            // The next round starts only after this one's task has run, which orders it after this store.
            self.0.store(0, Ordering::Relaxed);
        }
        last
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    #[test]
    fn exactly_one_arriver_is_last_and_sees_every_write() {
        loom::model(|| {
            let shared = Arc::new((Countdown::default(), [0, 0, 0].map(UnsafeCell::new)));
            let parent = |index: usize| {
                let shared = shared.clone();
                move || {
                    let (countdown, blobs) = &*shared;
                    // SAFETY: loom fails the test if this races with another access.
                    blobs[index].with_mut(|blob| unsafe { *blob = 1 });
                    // SAFETY: as above.
                    countdown
                        .arrive(3)
                        .then(|| blobs.iter().map(|blob| blob.with(|blob| unsafe { *blob })).sum::<i32>())
                }
            };
            let others = [1, 2].map(|index| loom::thread::spawn(parent(index)));
            let mut sums = vec![parent(0)()];
            sums.extend(others.map(|thread| thread.join().unwrap()));
            assert_eq!(sums.into_iter().flatten().collect::<Vec<_>>(), [3]);
            assert_eq!([0; 3].map(|_| shared.0.arrive(3)), [false, false, true], "the next round");
        });
    }
}
