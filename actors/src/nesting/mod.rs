//! What a run or a swap that an op asks for knows of the op's own run.

pub(crate) mod calls;
pub(crate) mod current;
pub(crate) mod lineage;
pub(crate) mod parent;
pub(crate) mod sampling;
