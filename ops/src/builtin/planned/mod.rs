//! Ops that no net names. The planner adds them, or wraps a net's own in them.

mod as_stored;
mod at_launch;
mod chunks;
mod cut;
mod from_pages;
mod hoisted;
mod layout;
mod parts;
mod sizes;
mod unpadded;
mod widen;

pub use as_stored::AsStored;
pub use at_launch::AtLaunch;
pub use chunks::{Chunk, JoinChunks};
pub use cut::Cut;
pub use from_pages::FromPages;
pub use hoisted::{CheckHoisted, Hoisted};
pub use layout::{AnyLayout, ToStandard};
pub use sizes::{SizeList, Sizes};
pub use unpadded::{PerRequest, Unpadded};
pub use widen::WidenTable;
