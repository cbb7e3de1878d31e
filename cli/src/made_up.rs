//! Makes up the inputs of a model that `bench` is not given.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringmail::{BlobInfo, DType, Dimension, Element, Graph, Limits, Tensor, TensorError, ValueKind, bf16, f16};

use crate::failure::{Outcome, refused};
use crate::load::Inputs;

/// Adds each declared input that `inputs` lacks. `dims` has the sizes that the user has named.
pub fn add_missing(graph: &Graph, dims: &[(String, usize)], limits: &Limits, inputs: &mut Inputs) -> Outcome {
    let sizes = free_sizes(graph, dims, inputs)?;
    let mut dice = Pcg64Mcg::seed_from_u64(0);
    for input in graph.declared_inputs() {
        let name = input.name();
        let (dtype, dimensions) = match (input.dtype(), input.shape()) {
            _ if inputs.contains_key(name) || input.kind() != ValueKind::Tensor => continue,
            (Some(dtype), Some(dimensions)) => (dtype, dimensions),
            (Some(_), None) => {
                return Err(refused(format!(
                    "cannot make up the input `{name}`, which has no shape; give it with --input"
                )));
            }
            (None, _) => continue,
        };
        let size = |dimension: &Dimension| match dimension {
            Dimension::Fixed(size) => *size,
            free => size_of_free(&free.to_string(), &sizes),
        };
        let shape: Vec<_> = dimensions.iter().map(size).collect();
        let made = limits.check_tensor(dtype, &shape).and_then(|()| make_up(name, dtype, &shape, &mut dice));
        let tensor = made.map_err(|error| refused(format!("cannot make up the input `{name}`: {error}")))?;
        tracing::info!("made up the input `{}` as {dtype}{shape:?}", name.escape_debug());
        inputs.insert(name.into(), tensor);
    }
    Ok(())
}

/// Exporters name some dimensions by a sum, such as `past_sequence_length + 1`.
fn terms(name: &str) -> impl Iterator<Item = &str> {
    name.split('+').map(str::trim)
}

fn size_of_free(name: &str, sizes: &BTreeMap<String, usize>) -> usize {
    let size = |term: &str| sizes.get(term).copied().or_else(|| term.parse().ok()).unwrap_or(1);
    sizes.get(name).copied().unwrap_or_else(|| terms(name).map(size).fold(0, usize::saturating_add))
}

/// The size of each free dimension that the user has named, or that a given input has.
fn free_sizes(graph: &Graph, dims: &[(String, usize)], inputs: &Inputs) -> Outcome<BTreeMap<String, usize>> {
    let (mut sizes, mut known) = (BTreeMap::new(), BTreeSet::new());
    for input in graph.declared_inputs() {
        let given = inputs.get(input.name()).map_or(&[][..], Tensor::shape);
        for (axis, name) in free_dimensions(input) {
            // Dimensions that have no name need not be equal.
            if let Some(&size) = given.get(axis).filter(|_| name != "?") {
                sizes.insert(name.clone(), size);
            }
            known.extend(terms(&name).filter(|term| term.parse::<usize>().is_err()).map(String::from));
            known.insert(name);
        }
    }
    for (position, (name, size)) in dims.iter().enumerate() {
        if dims[..position].iter().any(|(earlier, _)| earlier == name) {
            return Err(refused(format!("--dim {name} is given twice")));
        }
        if !known.contains(name) {
            let others = if known.is_empty() { "none".into() } else { Vec::from_iter(known).join(", ") };
            return Err(refused(format!("--dim {name}: no input has such a free dimension; the model has {others}")));
        }
        sizes.insert(name.clone(), *size);
    }
    Ok(sizes)
}

fn free_dimensions(input: BlobInfo<'_>) -> impl Iterator<Item = (usize, String)> {
    let dimensions = input.shape().into_iter().flatten().enumerate();
    dimensions.filter(|(_, size)| !matches!(size, Dimension::Fixed(_))).map(|(axis, free)| (axis, free.to_string()))
}

/// Floats are drawn from 0 to 1. Integers are 0, which is in range as an index, but a mask is all ones.
fn make_up(name: &str, dtype: DType, shape: &[usize], dice: &mut Pcg64Mcg) -> Result<Tensor, TensorError> {
    fn fill<T: Element>(tensor: &mut Tensor, next: impl FnMut() -> T) -> Result<(), TensorError> {
        tensor.as_mut_slice().map(|values| values.fill_with(next))
    }
    let mut tensor = Tensor::zeros(dtype, shape)?;
    let is_mask = name.to_lowercase().contains("mask");
    let mut float = || if is_mask { 1.0 } else { dice.random::<f32>() };
    match dtype {
        DType::F32 => fill(&mut tensor, float)?,
        DType::F64 => fill(&mut tensor, || f64::from(float()))?,
        DType::F16 => fill(&mut tensor, || f16::from_f32(float()))?,
        DType::BF16 => fill(&mut tensor, || bf16::from_f32(float()))?,
        DType::I64 if is_mask => fill(&mut tensor, || 1i64)?,
        DType::I32 if is_mask => fill(&mut tensor, || 1i32)?,
        DType::U8 if is_mask => fill(&mut tensor, || 1u8)?,
        DType::Bool if is_mask => fill(&mut tensor, || true)?,
        _ => {}
    }
    Ok(tensor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dimension_that_is_named_by_a_sum_has_that_size() {
        let sizes = BTreeMap::from([("past".into(), 9), ("new".into(), 4), ("given + 1".into(), 7)]);
        let names = ["past + new", "past+1", "past + other", "other", "given + 1"];
        assert_eq!(names.map(|name| size_of_free(name, &sizes)), [13, 10, 10, 1, 7]);
    }
}
