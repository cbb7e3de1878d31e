//! One line about the values of a tensor.

use ringmail::{DType, Element, Tensor, bf16, f16};

/// All the values of a small tensor, or the first few and their range.
pub fn summary(tensor: &Tensor) -> String {
    match tensor.dtype() {
        DType::F32 => numbers::<f32>(tensor, f64::from),
        DType::F64 => numbers::<f64>(tensor, f64::from),
        DType::F16 => numbers::<f16>(tensor, f64::from),
        DType::BF16 => numbers::<bf16>(tensor, f64::from),
        DType::I8 => numbers::<i8>(tensor, f64::from),
        DType::I16 => numbers::<i16>(tensor, f64::from),
        DType::I32 => numbers::<i32>(tensor, f64::from),
        DType::I64 => numbers::<i64>(tensor, |value| value as f64),
        DType::U8 => numbers::<u8>(tensor, f64::from),
        DType::U16 => numbers::<u16>(tensor, f64::from),
        DType::U32 => numbers::<u32>(tensor, f64::from),
        DType::U64 => numbers::<u64>(tensor, |value| value as f64),
        DType::Bool => first_values(tensor.as_slice::<bool>().unwrap_or_default(), |value| value.to_string()),
        _ => {
            first_values(tensor.as_slice::<String>().unwrap_or_default(), |text| format!("{:?}", format!("{text:.40}")))
        }
    }
}

const ALL_SHOWN: usize = 8;

fn first_values<T>(values: &[T], show: impl Fn(&T) -> String) -> String {
    let (count, more) = if values.len() > ALL_SHOWN { (3, ", ...") } else { (ALL_SHOWN, "") };
    format!("[{}{more}]", values.iter().take(count).map(show).collect::<Vec<_>>().join(", "))
}

fn numbers<T: Element + Copy>(tensor: &Tensor, to_f64: fn(T) -> f64) -> String {
    let values = tensor.as_slice::<T>().unwrap_or_default();
    let is_float = matches!(T::DTYPE, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
    let show = |&value: &T| if is_float { rounded(to_f64(value)) } else { format!("{value:?}") };
    let mut text = first_values(values, show);
    if values.len() > ALL_SHOWN {
        let known = || values.iter().enumerate().filter(|&(_, &value)| !to_f64(value).is_nan());
        let by_value = |a: &(usize, &T), b: &(usize, &T)| to_f64(*a.1).total_cmp(&to_f64(*b.1));
        // Reversed, so that the first of equal maxima is named.
        if let Some(((_, min), (at, max))) = known().min_by(by_value).zip(known().rev().max_by(by_value)) {
            text += &format!("  min {}, max {} at {at}", show(min), show(max));
        }
        match values.len() - known().count() {
            0 => {}
            count => text += &format!("  {count} NaN"),
        }
    }
    text
}

/// Four significant digits.
fn rounded(value: f64) -> String {
    format!("{:?}", format!("{value:.3e}").parse().unwrap_or(value))
}
