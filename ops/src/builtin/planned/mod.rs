//! Ops that no net names. The planner adds them, or wraps a net's own in them.

mod as_stored;
mod at_launch;
mod chunks;
mod cut;
mod hoisted;
mod layout;
mod parts;
mod sizes;
mod widen;

pub use as_stored::AsStored;
pub use at_launch::AtLaunch;
pub use chunks::{Chunk, JoinChunks};
pub use cut::Cut;
pub use hoisted::{CheckHoisted, Hoisted};
pub use layout::{AnyLayout, ToStandard};
pub use sizes::{SizeList, Sizes};
pub use widen::WidenTable;
