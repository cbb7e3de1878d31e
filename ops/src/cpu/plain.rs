//! Plain loops for the types that have no kernels of their own.

use std::ops::Add;

/// Folds the pairs of two lists with `step`, in eight sums that a compiler can keep in vectors.
#[inline(always)]
pub(crate) fn sum_pairs<T: Copy + Default + Add<Output = T>>(
    left: &[T],
    right: &[T],
    step: impl Fn(T, T, T) -> T,
) -> T {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [T::default(); 8];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| step(sums[lane], left[lane], right[lane]));
    }
    let total = sums.into_iter().fold(T::default(), Add::add);
    left_rest.iter().zip(right_rest).fold(total, |sum, (&left, &right)| step(sum, left, right))
}
