//! Arguments that are lists of any type, and looking elements up in them.

use std::collections::HashMap;

use ringmail_devices::{DType, Tensor, TensorInternals, element_count, fallible};

use super::{bad_arg, missing_arg};
use crate::cpu::elementwise::cast::converted;
use crate::cpu::elementwise::wide::{Class, as_type};
use crate::{Arg, Args, ContextInternals, OpContext, OpError, OpResult, Stop};

/// The first of these arguments that is there and not empty, as a tensor of one dimension.
pub(crate) fn list_arg(args: &Args, names: &[&str]) -> OpResult<Option<Tensor>> {
    for (name, arg) in names.iter().filter_map(|name| Some((name, args.get(name)?))) {
        let text = |bytes: &Vec<u8>| String::from_utf8(bytes.clone()).map_err(|_| bad_arg(name, arg, "UTF-8"));
        let list: Tensor = match arg {
            Arg::Int(number) => vec![*number].into(),
            Arg::Float(number) => vec![*number].into(),
            Arg::Bytes(bytes) => vec![text(bytes)?].into(),
            Arg::Ints(numbers) => numbers.clone().into(),
            Arg::Strings(strings) => strings.iter().map(text).collect::<OpResult<Vec<_>>>()?.into(),
            Arg::Tensor(tensor) => tensor.reshape([tensor.len()])?,
        };
        if !list.is_empty() {
            return Ok(Some(list));
        }
    }
    Ok(None)
}

/// As [`list_arg`], for one that is needed.
pub(crate) fn required_list_arg(args: &Args, names: &[&str]) -> OpResult<Tensor> {
    list_arg(args, names)?.ok_or_else(|| missing_arg(names[0], "a list that is not empty"))
}

/// As [`list_arg`], converted. It is empty if there is none.
pub(crate) fn vec_arg<T: ringmail_devices::Element>(args: &Args, names: &[&str]) -> OpResult<Vec<T>> {
    let Some(list) = list_arg(args, names)? else { return Ok(Vec::new()) };
    let list = converted(&list, T::DTYPE).map_err(|_| bad_arg(names[0], list.dtype(), T::DTYPE))?;
    Ok(list.into_vec()?)
}

/// Refuses a list argument that has another length than `expected`.
pub(crate) fn check_len(name: &str, len: usize, expected: usize) -> OpResult {
    if len == expected { Ok(()) } else { Err(bad_arg(name, format_args!("a list of {len}"), expected)) }
}

/// The position of each key in a list. A key that is listed twice has the last.
pub(crate) struct Table {
    texts: HashMap<String, u32>,
    numbers: HashMap<u64, u32>,
    /// String, float64 or int64.
    dtype: DType,
}

/// What [`Table::find`] gives for an element that is no key.
pub(crate) const ABSENT: u32 = u32::MAX;

/// Equal floats have equal bits, and so have all NaNs.
fn float_key(number: f64) -> u64 {
    if number.is_nan() { f64::NAN } else { number + 0.0 }.to_bits()
}

impl Table {
    pub fn new(keys: &Tensor) -> OpResult<Table> {
        let mut table = Table { texts: HashMap::new(), numbers: HashMap::new(), dtype: DType::String };
        if keys.dtype() == DType::String {
            table.texts.extend(keys.as_slice::<String>()?.iter().cloned().zip(0..));
        } else if Class::Float.holds(keys.dtype()) {
            table.dtype = DType::F64;
            table.numbers.extend(converted(keys, DType::F64)?.into_vec()?.into_iter().map(float_key).zip(0..));
        } else {
            table.dtype = DType::I64;
            table.numbers.extend(converted(keys, DType::U64)?.into_vec::<u64>()?.into_iter().zip(0..));
        }
        Ok(table)
    }

    /// A table in which a key that is listed twice has the first position, and NaN is no key.
    pub fn of_first_equal(keys: &Tensor) -> OpResult<Table> {
        let mut table = Table::new(keys)?;
        if table.dtype == DType::F64 {
            table.numbers.remove(&float_key(f64::NAN));
        }
        let lasts = table.find_in(&converted(keys, table.dtype)?, &crate::stop::Never)?;
        let mut firsts = vec![ABSENT; lasts.len()];
        for (at, &last) in lasts.iter().enumerate().rev().filter(|(_, last)| **last != ABSENT) {
            firsts[last as usize] = at as u32;
        }
        table.texts.values_mut().chain(table.numbers.values_mut()).for_each(|at| *at = firsts[*at as usize]);
        Ok(table)
    }

    pub fn holds_text(&self) -> bool {
        self.dtype == DType::String
    }

    /// Refuses elements of this type in input 0, if they cannot be keys.
    pub fn check(&self, dtype: DType) -> OpResult {
        if (dtype == DType::String) == self.holds_text() {
            return Ok(());
        }
        let expected = if self.holds_text() { "string" } else { "a type of number" };
        Err(OpError::input(0, format!("is {dtype}, expected {expected}")))
    }

    /// The position of each element of a tensor from input 0, or [`ABSENT`].
    pub fn find(&self, cx: &OpContext<'_>, elements: &Tensor) -> OpResult<Vec<u32>> {
        self.check(elements.dtype())?;
        self.find_in(&*as_type(cx, elements, self.dtype)?, cx.stop())
    }

    /// As [`find`](Self::find), for elements that are strings, float64 or int64, as the keys are.
    pub fn find_in(&self, elements: &Tensor, stop: &dyn Stop) -> OpResult<Vec<u32>> {
        let mut meter = stop.meter();
        let mut found = fallible::filled(ABSENT, elements.len())?;
        for (at, found) in found.iter_mut().enumerate() {
            let (position, len) = match self.dtype {
                DType::String => elements.as_slice::<String>().map(|all| (self.texts.get(&all[at]), all[at].len()))?,
                DType::F64 => (self.numbers.get(&float_key(elements.as_slice()?[at])), 0),
                _ => (self.numbers.get(&(elements.as_slice::<i64>()?[at] as u64)), 0),
            };
            meter.spend(60 + len)?;
            *found = position.copied().unwrap_or(ABSENT);
        }
        Ok(found)
    }
}

/// A tensor of empty strings, which will be given texts of up to `longest` bytes.
pub(crate) fn alloc_text(cx: &OpContext<'_>, shape: &[usize], longest: usize) -> OpResult<Tensor> {
    cx.host().memory().tensor_limit().check_strings(element_count(shape)?, longest)?;
    Ok(Tensor::zeros(DType::String, shape)?)
}

/// A tensor whose elements are those of `source` at the positions that `position` gives, and zero or empty where it gives none.
pub(crate) fn pick(
    cx: &OpContext<'_>,
    source: &Tensor,
    shape: &[usize],
    position: &dyn Fn(usize) -> Option<usize>,
) -> OpResult<Tensor> {
    let mut meter = cx.stop().meter();
    if source.dtype() == DType::String {
        let (mut picked, source) = (alloc_text(cx, shape, source.longest_string())?, source.as_slice::<String>()?);
        for (at, text) in picked.as_mut_slice::<String>()?.iter_mut().enumerate() {
            *text = fallible::string(position(at).map_or("", |position| &source[position]))?;
            meter.spend(50 + text.len())?;
        }
        return Ok(picked);
    }
    let (mut picked, width, source) = (cx.alloc(source.dtype(), shape)?, source.dtype().size(), source.as_bytes()?);
    for (at, element) in picked.as_mut_bytes()?.chunks_exact_mut(width).enumerate() {
        meter.spend(20)?;
        match position(at) {
            Some(position) => element.copy_from_slice(&source[position * width..][..width]),
            None => element.fill(0),
        }
    }
    Ok(picked)
}
