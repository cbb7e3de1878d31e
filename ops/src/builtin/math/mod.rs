//! Element-wise arithmetic, functions, logic and conversion.

pub mod arithmetic;
pub mod binary;
pub mod cast;
pub mod logic;
pub mod narrow;
mod numerals;
pub mod quantise;
pub mod sums;
pub mod unary;

use ringmail_devices::DType;

use crate::Registry;

pub(super) fn register(registry: &mut Registry) {
    arithmetic::register(registry);
    binary::register(registry);
    cast::register(registry);
    logic::register(registry);
    narrow::register(registry);
    quantise::register(registry);
    sums::register(registry);
    unary::register(registry);
}

/// The types for which arithmetic has loops of its own.
const NUMBERS: &[DType] = &[DType::F32, DType::F64, DType::I32, DType::I64];

/// Calls a function that is generic over `Number` with the type, one of [`NUMBERS`], of input 0.
macro_rules! by_number {
    ($cx:expr, $function:ident($($argument:expr),*)) => {
        match $cx.input(0)?.dtype() {
            ringmail_devices::DType::F32 => $function::<f32>($($argument),*),
            ringmail_devices::DType::F64 => $function::<f64>($($argument),*),
            ringmail_devices::DType::I32 => $function::<i32>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}
use by_number;
