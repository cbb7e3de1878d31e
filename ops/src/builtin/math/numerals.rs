//! Casts between strings and numbers.

use ringmail_devices::{DType, Tensor};

use crate::checks::tables::alloc_text;
use crate::cpu::elementwise::wide::{Class, as_type, wide_type};
use crate::{OpContext, OpError, OpResult};

/// The most bytes that a number takes as text.
const LONGEST: usize = 20;

/// A float with eight significant digits, as C's `%.8g` writes it.
fn float_text(number: f64) -> String {
    const DIGITS: i32 = 8;
    if !number.is_finite() {
        return if number.is_nan() { "NaN" } else { ["INF", "-INF"][usize::from(number < 0.0)] }.into();
    }
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_string(),
        false => digits.into(),
    };
    let scientific = format!("{number:.*e}", DIGITS as usize - 1);
    let (digits, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    match exponent.parse().unwrap_or(0) {
        exponent @ -4..DIGITS => trimmed(&format!("{number:.*}", (DIGITS - 1 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trimmed(digits)),
    }
}

/// Each number of a tensor as text. True is `1`.
pub(super) fn to_text(cx: &OpContext<'_>, numbers: &Tensor) -> OpResult<Tensor> {
    let dtype = if Class::Float.holds(numbers.dtype()) { DType::F64 } else { wide_type(numbers.dtype()) };
    let (wide, mut texts) = (as_type(cx, numbers, dtype)?, alloc_text(cx, numbers.shape(), LONGEST)?);
    cx.stop().in_chunks(texts.as_mut_slice::<String>()?, 500, |start, texts| {
        for (at, text) in (start..).zip(texts) {
            *text = match dtype {
                DType::F64 => float_text(wide.as_slice()?[at]),
                DType::U64 => wide.as_slice::<u64>()?[at].to_string(),
                _ => wide.as_slice::<i64>()?[at].to_string(),
            };
        }
        OpResult::Ok(())
    })?;
    Ok(texts)
}

/// The number in each string of input 0, as this type. An integer takes what is before the point.
pub(super) fn from_text(cx: &OpContext<'_>, to: DType) -> OpResult<Tensor> {
    let (texts, mut meter) = (cx.slice::<String>(0)?, cx.stop().meter());
    let dtype = if Class::Integer.holds(to) { DType::I64 } else { DType::F64 };
    let mut wide = cx.alloc(dtype, cx.input(0)?.shape())?;
    for (at, text) in texts.iter().map(|text| text.trim()).enumerate() {
        meter.spend(50 + 4 * text.len())?;
        let complaint = || OpError::input(0, format!("has no number as its element {at}"));
        let float = || text.parse::<f64>().map_err(|_| complaint());
        if dtype == DType::F64 {
            wide.as_mut_slice()?[at] = float()?;
        } else {
            let whole = text.parse::<i128>().or_else(|_| float().map(|number| number as i128))?;
            wide.as_mut_slice()?[at] = whole as i64;
        }
    }
    Ok(as_type(cx, &wide, to)?.into_owned())
}
