//! What a built-in op sees as it deduces facts about its outputs.

use std::cell::RefCell;
use std::fmt::Display;

use ringmail_devices::DType;

use super::axes::{Axes, Axis, AxisMap, AxisSource};
use super::fact::{Dims, Fact, SMALL_LEN};
use super::symbols::{Dim, Symbols};
use crate::OpError;
use crate::cpu::elementwise::wide::{Class, not_among};
use crate::plain_path::PlainPath;

/// Why a rule has stopped. What it has set by then still holds.
#[derive(Debug)]
pub enum Doubt {
    /// The op has none.
    NoRule,
    /// Too little is known of the inputs.
    Unknown,
    /// The op fails in every run.
    Fails(OpError),
}

impl From<OpError> for Doubt {
    fn from(error: OpError) -> Doubt {
        Doubt::Fails(error)
    }
}

/// What a rule, or a step of one, gives.
pub type Deduced<T = ()> = Result<T, Doubt>;

/// The facts about an op's inputs, and those about its outputs so far.
pub struct FactContext<'a> {
    /// The net's symbols.
    pub symbols: &'a Symbols,
    inputs: &'a [Option<&'a Fact>],
    outputs: RefCell<Vec<Fact>>,
    map: RefCell<AxisMap>,
}

impl<'a> FactContext<'a> {
    /// An optional input that is absent is `None`.
    pub fn new(symbols: &'a Symbols, inputs: &'a [Option<&'a Fact>], output_count: usize) -> FactContext<'a> {
        let map = AxisMap { outputs: (0..output_count).map(|_| Default::default()).collect(), ..AxisMap::default() };
        FactContext { symbols, inputs, outputs: vec![Fact::default(); output_count].into(), map: map.into() }
    }

    /// What the rule has said.
    pub fn finish(self) -> (Vec<Fact>, AxisMap) {
        (self.outputs.into_inner(), self.map.into_inner())
    }

    pub(crate) fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub(crate) fn output_count(&self) -> usize {
        self.outputs.borrow().len()
    }

    pub(crate) fn has_input(&self, index: usize) -> bool {
        self.fact(index).is_ok()
    }

    pub(crate) fn fact(&self, index: usize) -> Deduced<&'a Fact> {
        self.inputs.get(index).copied().flatten().ok_or(Doubt::Unknown)
    }

    /// The error for an input of the wrong shape.
    pub(crate) fn misfit(&self, index: usize, expected: impl Display) -> Doubt {
        self.complain(index, format_args!("expected {expected}"))
    }

    /// An error that gives an input's shape and then these words.
    pub(crate) fn complain(&self, index: usize, words: impl Display) -> Doubt {
        let shape = self.fact(index).map(|fact| fact.show_shape(self.symbols)).unwrap_or_default();
        OpError::input(index, format!("is {shape}, {words}")).into()
    }

    pub(crate) fn show(&self, dims: impl IntoIterator<Item = Dim>) -> String {
        Fact::new(None, dims).show_shape(self.symbols)
    }
}

/// Types.
impl FactContext<'_> {
    pub(crate) fn dtype(&self, index: usize) -> Option<DType> {
        self.fact(index).ok()?.dtype
    }

    /// Refuses an input that is known to have another type.
    pub(crate) fn require_type(&self, index: usize, dtype: DType) -> Deduced<Option<DType>> {
        match self.dtype(index) {
            Some(own) if own != dtype => Err(OpError::input(index, format!("is {own}, expected {dtype}")).into()),
            _ => Ok(Some(dtype)),
        }
    }

    /// Refuses an input that is known to have none of these types.
    pub(crate) fn require_among(&self, index: usize, dtypes: &[DType]) -> Deduced {
        match self.dtype(index) {
            Some(own) if !dtypes.contains(&own) => Err(not_among(index, own, dtypes).into()),
            _ => Ok(()),
        }
    }

    /// All that an op on float32 says if it leaves the rest to its shape rule.
    pub(crate) fn only_floats(&self) -> Deduced {
        self.require_type(0, DType::F32).and(Err(Doubt::NoRule))
    }

    /// The type of an input, which must be of this class.
    pub(crate) fn require_class(&self, index: usize, class: Class) -> Deduced<Option<DType>> {
        match self.dtype(index) {
            Some(own) if !class.holds(own) => Err(class.refusal(index, own).into()),
            own => Ok(own),
        }
    }

    /// The type that these inputs must share.
    pub(crate) fn common_type(&self, indexes: std::ops::Range<usize>) -> Deduced<Option<DType>> {
        let Some(dtype) = indexes.clone().find_map(|index| self.dtype(index)) else { return Ok(None) };
        indexes.into_iter().try_fold(None, |_, index| self.require_type(index, dtype))
    }

    /// Says that these inputs, where they are given, and all outputs are float32.
    pub(crate) fn floats(&self, indexes: std::ops::Range<usize>) -> Deduced {
        (0..self.output_count()).for_each(|index| self.set_type(index, Some(DType::F32)));
        indexes.into_iter().try_for_each(|index| self.require_type(index, DType::F32).map(drop))
    }

    /// As [`floats`](Self::floats), for an op that takes the types of its plain path too.
    pub(crate) fn floats_or(&self, path: &PlainPath) -> Deduced {
        let dtype = path.taken_for(|index| self.dtype(index));
        if dtype.is_none() && path.inputs.clone().any(|index| self.dtype(index).is_some()) {
            return self.floats(path.inputs.clone());
        }
        self.set_type(0, dtype);
        (1..self.output_count()).for_each(|index| self.set_type(index, Some(DType::F32)));
        Ok(())
    }
}

/// Axes.
impl FactContext<'_> {
    /// An input's axes, as far as they are known.
    pub(crate) fn axes(&self, input: usize) -> Deduced<Axes> {
        let fact = self.fact(input)?;
        let source = |axis| AxisSource::Input { input, axis };
        let mut axes: Axes = (0..).zip(&fact.dims).map(|(axis, &len)| Axis { len, source: source(axis) }).collect();
        axes.is_open = fact.is_open;
        Ok(axes)
    }

    /// The axes of an input whose rank is known.
    pub(crate) fn all_axes(&self, input: usize) -> Deduced<Axes> {
        Some(self.axes(input)?).filter(|axes| !axes.is_open).ok_or(Doubt::Unknown)
    }

    /// The axes of an input that must have exactly `rank`.
    pub(crate) fn axes_of_rank(&self, input: usize, rank: usize) -> Deduced<Axes> {
        let mut axes = self.axes(input)?;
        self.reach(&mut axes, rank)?;
        axes.is_open = false;
        if axes.len() == rank { Ok(axes) } else { Err(self.misfit(input, format_args!("{rank} dimensions"))) }
    }

    /// Adds axes to an open shape, which the op needs to have `count` or more.
    pub(crate) fn reach(&self, axes: &mut Axes, count: usize) -> Deduced {
        if axes.is_open && count > SMALL_LEN {
            return Err(Doubt::Unknown);
        }
        while axes.is_open && axes.len() < count {
            axes.push(self.computed());
        }
        Ok(())
    }

    /// An axis of a length that only the run knows.
    pub(crate) fn computed(&self) -> Axis {
        Axis::mixed(self.symbols.size())
    }

    /// The position of an axis among these, which are input 0's. A negative one counts from the end.
    pub(crate) fn find_axis(&self, axes: &mut Axes, axis: i64) -> Deduced<usize> {
        self.find_axis_after_adding(axes, 0, axis)
    }

    /// As [`find_axis`](Self::find_axis), in a result that has `added` more.
    pub(crate) fn find_axis_after_adding(&self, axes: &mut Axes, added: usize, axis: i64) -> Deduced<usize> {
        if axes.is_open {
            let position = usize::try_from(axis).map_err(|_| Doubt::Unknown)?;
            self.reach(axes, position.saturating_add(1).saturating_sub(added))?;
        }
        let count = axes.len() + added;
        let position = usize::try_from(if axis < 0 { axis + count as i64 } else { axis }).ok();
        position.filter(|&it| it < count).ok_or_else(|| self.complain(0, format_args!("which has no axis {axis}")))
    }

    fn join(&self, a: Axis, b: Axis, len: Dim) -> Axis {
        let source = match (a.source, b.source) {
            (AxisSource::Input { .. }, AxisSource::Input { .. }) => {
                self.map.borrow_mut().joined.push((a.source, b.source));
                a.source
            }
            (kept, AxisSource::Repeated) | (AxisSource::Repeated, kept) => kept,
            (kept, _) if b.len == Dim::ONE => kept,
            (_, kept) if a.len == Dim::ONE => kept,
            _ => AxisSource::Mixed,
        };
        Axis { len, source }
    }

    /// One axis for two that must have the same length, unless they cannot.
    pub(crate) fn same(&self, a: Axis, b: Axis) -> Option<Axis> {
        (!a.len.differs_from(b.len)).then(|| self.join(a, b, a.len.min(b.len)))
    }

    /// The axis that two broadcast to, unless they cannot.
    pub(crate) fn broadcast_axis(&self, a: Axis, b: Axis) -> Option<Axis> {
        match (a.len, b.len) {
            (_, Dim::ONE) => Some(a),
            (Dim::ONE, _) => Some(b),
            _ => Some(self.join(a, b, self.symbols.broadcast(a.len, b.len)?)),
        }
    }

    /// The axes of these inputs, which must all have one shape.
    pub(crate) fn common_axes(&self, indexes: impl Iterator<Item = usize> + Clone) -> Deduced<Axes> {
        let model = indexes.clone().find(|&index| self.all_axes(index).is_ok()).unwrap_or(0);
        let mut axes = self.axes(model)?;
        for index in indexes.filter(|&index| index != model) {
            let own = if axes.is_open { self.axes(index)? } else { self.axes_of_rank(index, axes.len())? };
            for axis in 0..axes.len().min(own.len()) {
                axes[axis] =
                    self.same(axes[axis], own[axis]).ok_or_else(|| self.misfit(index, self.show(axes.lens())))?;
            }
        }
        Ok(axes)
    }

    /// What `a` and `b` broadcast to, as NumPy has it. An error is about the input `blamed`.
    pub(crate) fn broadcast(&self, a: &Axes, b: &Axes, blamed: usize) -> Deduced<Axes> {
        if a.is_open || b.is_open {
            return self.broadcast_open(a, b).or_else(|| self.broadcast_open(b, a)).ok_or(Doubt::Unknown);
        }
        let rank = a.len().max(b.len());
        let at = |axes: &Axes, axis: usize| (axis + axes.len()).checked_sub(rank).map_or(Axis::UNIT, |own| axes[own]);
        let axes = (0..rank).map(|axis| self.broadcast_axis(at(a, axis), at(b, axis))).collect::<Option<_>>();
        axes.ok_or_else(|| self.misfit(blamed, format_args!("a shape that broadcasts with {}", self.show(a.lens()))))
    }

    fn broadcast_open(&self, open: &Axes, other: &Axes) -> Option<Axes> {
        if other.is_empty() && !other.is_open {
            return Some(open.clone());
        }
        // In a batch, a closure's user vouches that its rows line up with other rows, and with no axis of a weight.
        let has_rows = |axis: &&Axis| self.symbols.counts_rows(axis.len);
        let rows = *open.first().filter(has_rows).filter(|_| open.is_open)?;
        let rows = match other.first().filter(has_rows) {
            Some(&others) => self.same(rows, others)?,
            None => Some(rows).filter(|_| !other.is_open)?,
        };
        Some(Axes::from([rows]).open())
    }

    /// Lines an input up with these axes, whose lengths stay. If that cannot be done, nothing is said of the map.
    pub(crate) fn line_up(&self, axes: &mut Axes, index: usize) {
        if self.axes(index).and_then(|own| self.broadcast(axes, &own, index)).is_err() {
            axes.mix_from(0);
        }
    }

    /// What all the inputs broadcast to.
    pub(crate) fn broadcast_inputs(&self) -> Deduced<Axes> {
        (1..self.input_count())
            .try_fold(self.axes(0)?, |so_far, index| self.broadcast(&so_far, &self.axes(index)?, index))
    }
}

/// Elements.
impl FactContext<'_> {
    /// The elements of a list or a scalar of integers. They are new symbols if only their number is known.
    pub(crate) fn elements(&self, index: usize) -> Deduced<Dims> {
        let fact = self.fact(index)?;
        if fact.dtype.is_some_and(|dtype| !matches!(dtype, DType::I64 | DType::I32 | DType::Bool)) {
            return Err(Doubt::Unknown);
        }
        let len = fact.len().filter(|&len| len <= SMALL_LEN).ok_or(Doubt::Unknown)?;
        Ok(fact.elements().unwrap_or_else(|| (0..len).map(|_| self.symbols.integer()).collect()))
    }

    /// As [`elements`](Self::elements), for an input that only shapes the outputs.
    pub(crate) fn sizes(&self, index: usize) -> Deduced<Dims> {
        self.only_shapes(index);
        self.elements(index)
    }

    /// The numbers of an argument or, without one, of an optional input.
    pub(crate) fn list(&self, index: usize, arg: Option<&[i64]>) -> Deduced<Option<Dims>> {
        match arg {
            Some(numbers) => Ok(Some(numbers.iter().copied().map(Dim::Known).collect())),
            None => self.has_input(index).then(|| self.elements(index)).transpose(),
        }
    }

    /// As [`list`](Self::list), for numbers that must be known.
    pub(crate) fn numbers(&self, index: usize, arg: Option<&[i64]>) -> Deduced<Option<Vec<i64>>> {
        let known = |list: Dims| list.into_iter().map(Dim::known).collect::<Option<_>>().ok_or(Doubt::Unknown);
        self.list(index, arg)?.map(known).transpose()
    }

    /// Says that an input decides no more than the outputs' types and shapes.
    pub(crate) fn only_shapes(&self, index: usize) {
        self.map.borrow_mut().shaping_inputs.push(index);
    }

    /// Gives output 0 the elements that `function` makes of the inputs' elements, which broadcast, if all are known.
    pub(crate) fn combine_elements(&self, function: impl Fn(&[Dim]) -> Option<Dim>) -> Deduced {
        // Constants alone are left to the op itself.
        if self.inputs.iter().flatten().all(|input| input.symbolic_elements().is_none()) {
            return Ok(());
        }
        let lists = (0..self.input_count()).map(|index| self.fact(index).ok()?.elements()).collect::<Option<Vec<_>>>();
        let len = self.outputs.borrow()[0].len();
        let elements = lists.zip(len).and_then(|(lists, len)| {
            let operands = |at: usize| lists.iter().map(|list| list[at % list.len()]).collect::<Dims>();
            (0..len).map(|at| function(&operands(at))).collect()
        });
        self.set_elements(0, elements);
        Ok(())
    }
}

/// Outputs. One that the net does not list is ignored.
impl FactContext<'_> {
    fn change(&self, index: usize, change: impl FnOnce(Fact) -> Fact) {
        if let Some(output) = self.outputs.borrow_mut().get_mut(index) {
            *output = change(std::mem::take(output));
        }
    }

    pub(crate) fn set_type(&self, index: usize, dtype: Option<DType>) {
        self.change(
            index,
            |fact| if fact.is_open { Fact::open(dtype, fact.dims) } else { Fact::new(dtype, fact.dims) },
        );
    }

    pub(crate) fn set_axes(&self, index: usize, axes: impl Into<Axes>) -> Deduced {
        let axes = axes.into();
        self.change(index, |fact| {
            if axes.is_open { Fact::open(fact.dtype, axes.lens()) } else { Fact::new(fact.dtype, axes.lens()) }
        });
        if let Some(sources) = self.map.borrow_mut().outputs.get_mut(index) {
            *sources = axes.iter().map(|axis| axis.source).collect();
        }
        Ok(())
    }

    /// Gives an output, whose type and shape are set, its elements.
    pub(crate) fn set_elements(&self, index: usize, elements: Option<Dims>) {
        self.change(index, |fact| {
            let bits = if fact.dtype == Some(DType::I32) { 32 } else { 64 };
            let fits = |elements: &Dims| elements.iter().all(|&element| self.symbols.fits_bits(element, bits));
            match elements.filter(fits) {
                Some(elements) => fact.with_elements(elements),
                None => fact,
            }
        });
    }

    /// Sets an output to a list of integers.
    pub(crate) fn set_list(&self, index: usize, dtype: Option<DType>, elements: Dims) -> Deduced {
        self.set_type(index, dtype);
        self.set_axes(index, [Axis::mixed(elements.len())])?;
        self.set_elements(index, Some(elements));
        Ok(())
    }

    /// Gives output 0 this type and the shape of input 0, whose elements it takes one by one.
    pub(crate) fn set_pointwise(&self, dtype: Option<DType>) -> Deduced {
        self.set_type(0, dtype);
        self.set_axes(0, self.axes(0)?)
    }

    /// Gives output 0 the shape of input 0, and says that the op works across the listed axes, or all from those on.
    pub(crate) fn set_across(&self, listed: &[i64], and_after: bool) -> Deduced {
        let mut axes = self.axes(0)?;
        for &axis in listed {
            match self.find_axis(&mut axes, axis) {
                Ok(first) if and_after => axes.mix_from(first),
                Ok(axis) => axes.mix(axis),
                Err(Doubt::Unknown) => axes.mix_from(0),
                Err(doubt) => return Err(doubt),
            }
        }
        self.set_axes(0, axes)
    }

    /// Gives output 0 the type and shape of input 0, and says that any element may depend on any other.
    pub(crate) fn set_like_first(&self) -> Deduced {
        self.set_fact(0, self.fact(0)?.without_content());
        Ok(())
    }

    /// Gives output 0 the elements of input 0, in their order, under these axes.
    pub(crate) fn set_view(&self, axes: Axes) -> Deduced {
        self.map.borrow_mut().regroups = true;
        self.set_axes(0, axes)?;
        self.set_elements(0, self.fact(0)?.symbolic_elements().map(Dims::from));
        Ok(())
    }

    /// Says all of an output at once.
    pub(crate) fn set_fact(&self, index: usize, fact: Fact) {
        self.change(index, |_| fact);
    }

    /// Makes output 0 the same as input 0.
    pub(crate) fn pass_on(&self) -> Deduced {
        self.set_axes(0, self.axes(0)?)?;
        self.set_fact(0, self.fact(0)?.clone());
        Ok(())
    }
}
