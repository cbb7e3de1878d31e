//! `Reshape`, `Flatten`, `Squeeze`, `ExpandDims` and `Unsqueeze`: ops that share their input's memory.

use ringmail_devices::{DType, Shape, Tensor, element_count};

use crate::checks::lists::{list_arg, resolve_axes};
use crate::checks::{bad_arg, bad_shape, missing_arg, resolve_axis};
use crate::cpu::product;
use crate::facts::{Axes, Axis, Deduced, Dim, Dims, Doubt, Fact, FactContext, Symbols};
use crate::traits::{Growth, Kind, NewShape, Traits};
use crate::{
    ArgKind, Inputs, Op, OpContext, OpError, OpResult, OpSpec, Registry, Schema, ShapeContext, ShapeContextInternals,
};

pub(super) fn register(registry: &mut Registry) {
    let reshape = Schema::new(1..=2, 1..=2)
        .summary("Gives a tensor a new shape, where 0 keeps a dimension and -1 takes the rest; also gives the old one.")
        .arg("shape", ArgKind::Ints)
        .arg("allowzero", ArgKind::Int);
    registry.add("Reshape", reshape.pure().in_place(0, 0).on_gpu().host_input(1).host_output(1), |spec| {
        let (wanted, allow_zero) = (list_arg(spec, "shape", 1)?, spec.args.flag("allowzero")?);
        match wanted {
            None if spec.inputs == 1 => Err(missing_arg("shape", "it or a second input")),
            Some(wanted) if !is_valid_request(&wanted) => {
                Err(bad_arg("shape", format_args!("{wanted:?}"), VALID_REQUEST))
            }
            wanted => Ok(Reshape { wanted, allow_zero }),
        }
    });

    let view = |inputs, summary| Schema::new(inputs, 1..=1).summary(summary).pure().on_gpu();
    let flatten = view(1..=1, "Makes a matrix of the dimensions before `axis` and those from it on.");
    registry.add("Flatten", flatten.arg("axis", ArgKind::Int), |spec| {
        Ok(Flatten { axis: spec.args.int("axis")?.unwrap_or(1) })
    });
    let squeeze = view(1..=2, "Removes dimensions of size 1: those in `dims` or a second input, or else all.");
    registry.add("Squeeze", squeeze.in_place(0, 0).arg("dims", ArgKind::Ints).host_input(1), |spec| {
        Ok(Squeeze { axes: sorted_dims(spec)? })
    });
    let expand = view(1..=1, "Adds dimensions of size 1, at the output's positions `dims`.");
    registry.add("ExpandDims", expand.in_place(0, 0).required_arg("dims", ArgKind::Ints), |spec| {
        Ok(Unsqueeze { axes: sorted_dims(spec)? })
    });
    let unsqueeze = view(1..=2, "Adds dimensions of size 1, at the output's positions in `axes` or a second input.");
    registry.add("Unsqueeze", unsqueeze.arg("axes", ArgKind::Ints).host_input(1), |spec| {
        Ok(Unsqueeze { axes: list_arg(spec, "axes", 1)? })
    });
}

/// As in Caffe2, a dimension may be listed twice.
fn sorted_dims(spec: OpSpec<'_>) -> OpResult<Option<Vec<i64>>> {
    let Some(mut dims) = list_arg(spec, "dims", 1)? else { return Ok(None) };
    if dims.is_empty() {
        return Err(bad_arg("dims", "empty", "at least one dimension"));
    }
    dims.sort_unstable();
    dims.dedup();
    Ok(Some(dims))
}

const VALID_REQUEST: &str = "sizes of 0 or more, and at most one -1";

fn is_valid_request(wanted: &[i64]) -> bool {
    wanted.iter().all(|&dim| dim >= -1) && wanted.iter().filter(|&&dim| dim == -1).count() <= 1
}

/// `Reshape`. Its optional second output holds the old shape.
#[derive(Clone, Debug)]
pub struct Reshape {
    /// The new shape, or `None` if input 1 holds it.
    pub wanted: Option<Vec<i64>>,
    /// Whether a 0 is a size, rather than keeping the old dimension. With `None` it is one for an empty tensor only.
    pub allow_zero: Option<bool>,
}

impl Reshape {
    /// The shape that a valid request gives to a tensor of shape `old`, if the sizes agree.
    fn requested_shape(&self, old: &[usize], wanted: &[i64]) -> Option<Shape> {
        let len = product(old);
        let dim = |(axis, &dim)| match dim {
            0 if !self.allow_zero.unwrap_or(len == 0) => old.get(axis).copied(),
            -1 => Some(1),
            dim => Some(dim as usize),
        };
        let mut shape: Shape = wanted.iter().enumerate().map(dim).collect::<Option<_>>()?;
        if let Some(axis) = wanted.iter().position(|&dim| dim == -1) {
            shape[axis] = match element_count(&shape).ok()? {
                // Beside an empty dimension any size fits, so take the one that the other dimensions suggest.
                0 if self.allow_zero.is_some() => without_zeros(old) / without_zeros(&shape),
                0 => 0,
                known => len / known,
            };
        }
        (element_count(&shape).ok()? == len).then_some(shape)
    }

    /// The new shape, and the type in which the old one is given: that of the request.
    fn plan(&self, inputs: &Inputs<'_>) -> OpResult<(Shape, DType)> {
        let old = inputs.input(0)?.shape();
        let resolve = |wanted: &[i64]| {
            let unfit = || OpError::input(0, format!("is {old:?}, which cannot be reshaped to {wanted:?}"));
            self.requested_shape(old, wanted).ok_or_else(unfit)
        };
        if let Some(wanted) = &self.wanted {
            return Ok((resolve(wanted)?, DType::I64));
        }
        let wanted = inputs.list(1)?;
        if !is_valid_request(&wanted) {
            return Err(OpError::input(1, format!("holds {wanted:?}, expected {VALID_REQUEST}")));
        }
        Ok((resolve(&wanted)?, inputs.input(1)?.dtype()))
    }
}

impl Reshape {
    /// The dimension that one number of the request gives, unless that is -1.
    fn deduce_dim(&self, symbols: &Symbols, data: &Fact, axis: usize, wanted: Dim) -> Deduced<Dim> {
        if !symbols.is_at_least(wanted, 0) && !data.dims.contains(&wanted) {
            return if symbols.counts_rows(wanted) { Err(Doubt::Unknown) } else { Ok(symbols.size()) };
        }
        if self.allow_zero == Some(true) || symbols.is_never_zero(wanted) {
            return Ok(wanted);
        }
        let kept = match (data.dims.get(axis), self.allow_zero) {
            (None, _) if !data.is_open => wanted,
            (Some(&old), Some(_)) => old,
            (Some(&old), None) => symbols.if_zero(element_total(symbols, data), Dim::ZERO, old),
            (None, _) => symbols.size(),
        };
        Ok(symbols.if_zero(wanted, kept, wanted))
    }

    /// What -1 stands for beside these dimensions, as in [`requested_shape`](Self::requested_shape).
    fn deduce_rest(&self, symbols: &Symbols, data: &Fact, others: &[Dim]) -> Dim {
        let divisor = symbols.product(others.iter().copied());
        let quotient = symbols.div(element_total(symbols, data), divisor);
        let without_zeros = |dims: &[Dim]| symbols.product(dims.iter().map(|&dim| symbols.max(dim, Dim::ONE)));
        let if_empty = match self.allow_zero {
            _ if symbols.is_never_zero(divisor) => return quotient,
            None => Dim::ZERO,
            Some(_) if data.is_open => symbols.size(),
            Some(_) => symbols.div(without_zeros(&data.dims), without_zeros(others)),
        };
        symbols.if_zero(divisor, if_empty, quotient)
    }
}

/// How many elements a tensor has.
fn element_total(symbols: &Symbols, data: &Fact) -> Dim {
    symbols.product(data.dims.iter().copied().chain(data.is_open.then(|| symbols.size())))
}

fn without_zeros(shape: &[usize]) -> usize {
    shape.iter().filter(|&&dim| dim > 0).product()
}

fn write_dims(shape: &[usize], output: &mut Tensor) -> OpResult {
    if output.dtype() == DType::I64 {
        output.as_mut_slice::<i64>()?.iter_mut().zip(shape).for_each(|(y, &dim)| *y = dim as i64);
        return Ok(());
    }
    for (y, &dim) in output.as_mut_slice::<i32>()?.iter_mut().zip(shape) {
        *y = dim.try_into().map_err(|_| bad_shape(0, shape, "dimensions that fit int32"))?;
    }
    Ok(())
}

impl Op for Reshape {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (shape, dims_type) = self.plan(cx)?;
        let source = cx.input(0)?;
        let view = source.reshape(shape)?;
        if cx.output_count() == 2 {
            let mut old_shape = cx.alloc_output(1, dims_type, &[source.shape().len()])?;
            write_dims(source.shape(), &mut old_shape)?;
            cx.set_output(1, old_shape);
        }
        cx.set_output(0, view);
        Ok(())
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        let (shape, dims_type) = self.plan(cx)?;
        let old = cx.input(0)?.shape();
        if cx.output_count() == 2 {
            let mut old_shape = Tensor::zeros(dims_type, [old.len()])?;
            write_dims(old, &mut old_shape)?;
            cx.set_host_output(1, old_shape);
        }
        cx.set_view(0, 0, shape);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        let new_shape = Some(NewShape { wanted: self.wanted.as_deref(), allow_zero: self.allow_zero });
        Traits { new_shape, ..Traits::of(Kind::Reshape) }.growth(Growth::Converts)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        let (data, symbols) = (cx.fact(0)?, cx.symbols);
        cx.set_type(0, data.dtype);
        if !data.is_open {
            cx.set_list(1, if self.wanted.is_some() { Some(DType::I64) } else { cx.dtype(1) }, data.dims.clone())?;
        }
        cx.only_shapes(1);
        let wanted = cx.list(1, self.wanted.as_deref())?.ok_or(Doubt::Unknown)?;
        if !is_valid_request(&wanted.iter().filter_map(|dim| dim.known()).collect::<Vec<_>>()) {
            return Err(OpError::input(1, format!("holds {}, expected {VALID_REQUEST}", cx.show(wanted))).into());
        }
        let rest = wanted.iter().position(|&dim| dim == Dim::Known(-1));
        let dim = |(axis, &wanted)| {
            if Some(axis) == rest { Ok(Dim::ONE) } else { self.deduce_dim(symbols, data, axis, wanted) }
        };
        let mut dims = wanted.iter().enumerate().map(dim).collect::<Deduced<Dims>>()?;
        if let Some(rest) = rest {
            dims[rest] = self.deduce_rest(symbols, data, &dims);
        }
        if element_total(symbols, data).differs_from(symbols.product(dims.iter().copied())) {
            return Err(cx.complain(0, format_args!("which cannot be reshaped to {}", cx.show(wanted))));
        }
        cx.set_view(dims.into_iter().map(Axis::mixed).collect())
    }
}

/// `Flatten`.
#[derive(Clone, Copy, Debug)]
pub struct Flatten {
    /// The first axis that goes into the columns. It may be the rank, and a negative one counts from the end.
    pub axis: i64,
}

impl Flatten {
    fn kind(&self) -> Kind<'_> {
        Kind::Other
    }

    fn deduce_axes(&self, cx: &FactContext<'_>, mut axes: Axes) -> Deduced<Axes> {
        let axis = cx.find_axis_after_adding(&mut axes, usize::from(self.axis >= 0), self.axis)?;
        let columns = axes.lens().skip(axis).chain(axes.is_open.then(|| cx.symbols.size()));
        Ok([cx.symbols.product(axes.lens().take(axis)), cx.symbols.product(columns)].map(Axis::mixed).into())
    }

    fn shape(&self, _: &Inputs<'_>, old: &[usize]) -> OpResult<Shape> {
        let (before, after) = old.split_at(resolve_axis(self.axis, old.len() + usize::from(self.axis >= 0), old)?);
        Ok(Shape::from_slice(&[product(before), product(after)]))
    }
}

/// `Squeeze`.
#[derive(Clone, Debug)]
pub struct Squeeze {
    /// The axes to remove. With `None`, input 1 lists them; if there is no list, all of size 1 go.
    pub axes: Option<Vec<i64>>,
}

impl Squeeze {
    fn kind(&self) -> Kind<'_> {
        Kind::Other
    }

    fn deduce_axes(&self, cx: &FactContext<'_>, mut axes: Axes) -> Deduced<Axes> {
        let Some(listed) = cx.numbers(1, self.axes.as_deref())? else {
            cx.fact(0)?.len().ok_or(Doubt::Unknown)?;
            axes.retain(|axis| axis.len != Dim::ONE);
            return Ok(axes);
        };
        let mut listed = listed.into_iter().map(|axis| cx.find_axis(&mut axes, axis)).collect::<Deduced<Vec<_>>>()?;
        listed.sort_unstable();
        listed.dedup();
        for axis in listed.into_iter().rev() {
            if axes.remove(axis).len.differs_from(Dim::ONE) {
                return Err(cx.misfit(0, format_args!("size 1 on axis {axis}")));
            }
        }
        Ok(axes)
    }

    fn shape(&self, inputs: &Inputs<'_>, old: &[usize]) -> OpResult<Shape> {
        let Some(axes) = inputs.list_or(1, &self.axes)? else {
            return Ok(old.iter().copied().filter(|&dim| dim != 1).collect());
        };
        let mut axes = resolve_axes(&axes, old.len(), old)?;
        if let Some(axis) = axes.iter().find(|&&axis| old[axis] != 1) {
            return Err(bad_shape(0, old, format_args!("size 1 on axis {axis}")));
        }
        axes.sort_unstable();
        Ok((0..old.len()).filter(|axis| axes.binary_search(axis).is_err()).map(|axis| old[axis]).collect())
    }
}

/// `Unsqueeze` and `ExpandDims`.
#[derive(Clone, Debug)]
pub struct Unsqueeze {
    /// The output's new axes, or `None` if input 1 lists them. A negative one counts from the end.
    pub axes: Option<Vec<i64>>,
}

impl Unsqueeze {
    fn kind(&self) -> Kind<'_> {
        Kind::Unsqueeze(self.axes.as_deref())
    }

    fn deduce_axes(&self, cx: &FactContext<'_>, mut axes: Axes) -> Deduced<Axes> {
        let listed = cx.numbers(1, self.axes.as_deref())?.ok_or(Doubt::Unknown)?;
        let find = |&axis: &i64| cx.find_axis_after_adding(&mut axes, listed.len(), axis);
        let mut positions = listed.iter().map(find).collect::<Deduced<Vec<_>>>()?;
        positions.sort_unstable();
        for position in positions {
            cx.reach(&mut axes, position)?;
            // Only an axis that is listed twice can lie beyond the end.
            (position <= axes.len()).then(|| axes.insert(position, Axis::UNIT)).ok_or(Doubt::Unknown)?;
        }
        Ok(axes)
    }

    fn shape(&self, inputs: &Inputs<'_>, old: &[usize]) -> OpResult<Shape> {
        let axes = inputs.needed_list(1, &self.axes)?;
        let mut shape = Shape::from_elem(0, old.len() + axes.len());
        resolve_axes(&axes, shape.len(), old)?.into_iter().for_each(|axis| shape[axis] = 1);
        shape.iter_mut().filter(|dim| **dim == 0).zip(old).for_each(|(dim, &len)| *dim = len);
        Ok(shape)
    }
}

/// Implements [`Op`] for types that give input 0 another `shape`.
macro_rules! view_ops {
    ($($op:ty),*) => {$(
        impl Op for $op {
            fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
                let source = cx.input(0)?;
                cx.set_output(0, source.reshape(self.shape(cx, source.shape())?)?);
                Ok(())
            }

            fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
                cx.set_view(0, 0, self.shape(cx, cx.input(0)?.shape())?);
                Ok(())
            }

            fn traits(&self) -> Traits<'_> {
                Traits::of(self.kind()).growth(Growth::Converts)
            }

            fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
                cx.set_type(0, cx.dtype(0));
                cx.set_view(self.deduce_axes(cx, cx.axes(0)?)?)
            }
        }
    )*};
}
view_ops!(Flatten, Squeeze, Unsqueeze);
