//! The priorities of runs.

/// How urgent a run is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Admitted only when no other run waits.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Goes first, in the queue and on the CPU workers. Under a flood of such runs, others get one part in 17.
    High,
}
