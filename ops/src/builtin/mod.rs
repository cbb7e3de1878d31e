//! The built-in op types, by family. They implement the same [`Op`](crate::Op) trait as users' ops.

pub mod caffe2;
mod detection;
pub mod fill;
pub mod fused;
mod identity;
pub mod index;
pub mod math;
mod ml;
pub mod nn;
pub mod planned;
pub mod random;
mod recurrent;
pub mod reduce;
pub mod resample;
mod sequences;
pub mod shape;
mod signal;
#[cfg(any(test, feature = "test-cases"))]
pub mod tests;
mod text;
pub mod timing;
pub mod train;

pub use crate::cpu::elementwise::cast::converted;
pub use fill::constants::Constant;
pub use identity::Identity;
pub use math::cast::Cast;
pub use math::narrow::Narrow;
pub use nn::gated::Gated;
pub use nn::rows::Gelu;
pub use recurrent::PackRecurrent;

use crate::Registry;

impl Registry {
    /// All the built-in op types.
    pub fn builtin() -> Registry {
        let mut registry = Registry::default();
        caffe2::register(&mut registry);
        detection::register(&mut registry);
        fill::register(&mut registry);
        identity::register(&mut registry);
        index::register(&mut registry);
        math::register(&mut registry);
        ml::register(&mut registry);
        nn::register(&mut registry);
        random::register(&mut registry);
        recurrent::register(&mut registry);
        reduce::register(&mut registry);
        resample::register(&mut registry);
        sequences::register(&mut registry);
        shape::register(&mut registry);
        signal::register(&mut registry);
        text::register(&mut registry);
        timing::register(&mut registry);
        train::register(&mut registry);
        registry.close_args();
        registry
    }
}
