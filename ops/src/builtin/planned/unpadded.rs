//! Runs a batch of requests that differ in length, with no padding.
//!
//! Each blob holds a value for each request. An op that [goes by rows](ByRows) runs once, on the rows of all the requests along
//! one axis, and any other op runs once for each request. So no op needs a mask to keep requests apart.

use std::sync::Arc;

use ringmail_devices::{DType, ErrorKind, Layout, Shape, Tensor, TensorInternals, Value, ValueInternals};
use smallvec::SmallVec;

use crate::cpu::product;
use crate::traits::{ByRows, Kind, Traits};
use crate::{ContextInternals, Op, OpContext, OpErrorInternals, OpResult, exec};

/// Each request's dimensions, apart from the last. They are equally many.
type Outer = Arc<[Shape]>;

#[derive(Clone)]
enum Form {
    Apart(Vec<Value>),
    /// The tensor has the requests' rank, and all their rows along its last axis but one.
    Joined(Tensor, Outer),
}

/// One blob of an unpadded batch.
#[derive(Clone)]
pub struct Unpadded(Form);

/// The shape of a tensor that has rows which can be copied as bytes.
fn rows_of(value: &Value) -> Option<(DType, &[usize], usize)> {
    let tensor = value.as_tensor().filter(|it| it.layout() == Layout::Standard && it.dtype() != DType::String)?;
    let (&width, outer) = tensor.shape().split_last()?;
    (!outer.is_empty() && !tensor.is_empty()).then_some((tensor.dtype(), outer, width))
}

/// The outer dimensions of the tensor that has all the requests' rows.
fn joined_dims(outer: &Outer) -> Shape {
    let mut dims = Shape::from_elem(1, outer[0].len() - 1);
    dims.push(outer.iter().map(|dims| product(dims)).sum());
    dims
}

impl Unpadded {
    /// The blob that has these values for the requests.
    pub fn of(values: Vec<Value>) -> Value {
        Value::new(Unpadded(Form::Apart(values)))
    }

    /// How many requests there are, if any of these values is such a blob.
    pub fn count_in<'a>(values: impl IntoIterator<Item = &'a Value>) -> Option<usize> {
        values.into_iter().find_map(Value::get).map(|Unpadded(form)| match form {
            Form::Apart(values) => values.len(),
            Form::Joined(_, outer) => outer.len(),
        })
    }

    /// How many bytes taking a value apart copies.
    pub fn joined_bytes(value: &Value) -> usize {
        if let Some(Unpadded(Form::Joined(rows, _))) = value.get() { rows.byte_len() } else { 0 }
    }

    /// For each of `count` requests, its own of all these values. One that is no such blob is the same for all.
    pub fn by_request(values: &[Value], count: usize) -> OpResult<Vec<Vec<Value>>> {
        Unpadded::take_apart(values.iter(), count, |dtype, shape| Ok(Tensor::zeros(dtype, shape)?))
    }

    fn take_apart<'a>(
        values: impl Iterator<Item = &'a Value>,
        count: usize,
        alloc: impl Fn(DType, &[usize]) -> OpResult<Tensor>,
    ) -> OpResult<Vec<Vec<Value>>> {
        let mut requests = vec![Vec::new(); count];
        for value in values {
            match value.get() {
                None => requests.iter_mut().for_each(|request| request.push(value.clone())),
                Some(Unpadded(Form::Apart(values))) => {
                    requests.iter_mut().zip(values).for_each(|(request, own)| request.push(own.clone()));
                }
                Some(Unpadded(Form::Joined(rows, outer))) => {
                    let (mut rest, width) = (rows.as_bytes()?, rows.shape().last().copied());
                    for (request, outer) in requests.iter_mut().zip(outer.iter()) {
                        let mut own = alloc(rows.dtype(), &outer.iter().copied().chain(width).collect::<Shape>())?;
                        let bytes;
                        (bytes, rest) = rest.split_at(own.byte_len());
                        own.as_mut_bytes()?.copy_from_slice(bytes);
                        request.push(own.into());
                    }
                }
            }
        }
        Ok(requests)
    }

    /// The requests' outer dimensions, if their rows are all alike.
    fn outer(&self) -> Option<Outer> {
        match &self.0 {
            Form::Joined(_, outer) => Some(outer.clone()),
            Form::Apart(values) => {
                let (dtype, first, width) = rows_of(values.first()?)?;
                let outer = |value| {
                    let own =
                        rows_of(value).filter(|own| (own.0, own.1.len(), own.2) == (dtype, first.len(), width))?;
                    Some(Shape::from_slice(own.1))
                };
                values.iter().map(outer).collect()
            }
        }
    }

    /// All the rows in one tensor, given what [`outer`](Self::outer) has said.
    fn joined(&self, cx: &OpContext<'_>, outer: &Outer) -> OpResult<Tensor> {
        let parts = match &self.0 {
            Form::Joined(rows, _) => return Ok(rows.clone()),
            Form::Apart(values) => values.iter().filter_map(Value::as_tensor),
        };
        let first = parts.clone().next().expect("a batch has a request");
        let mut shape = joined_dims(outer);
        shape.push(first.shape()[outer[0].len()]);
        let mut rows = cx.alloc(first.dtype(), &shape)?;
        let mut rest = rows.as_mut_bytes()?;
        for part in parts {
            let own;
            (own, rest) = rest.split_at_mut(part.byte_len());
            own.copy_from_slice(part.as_bytes()?);
        }
        Ok(rows)
    }
}

/// Lets a pure op take the blobs of an unpadded batch, as well as ordinary ones.
pub struct PerRequest {
    op: Arc<dyn Op>,
    by_rows: ByRows,
}

impl PerRequest {
    /// The op in this form.
    pub fn new(op: Arc<dyn Op>) -> PerRequest {
        let by_rows = match op.traits() {
            Traits { kind: Kind::Unary(_) | Kind::Gate(_) | Kind::Binary(_), .. } => ByRows::Along(-1),
            traits => traits.by_rows,
        };
        PerRequest { op, by_rows }
    }

    /// The requests' outer dimensions, if running the op once on all their rows is right and saves time.
    fn common_outer(&self, inputs: &[Value]) -> Option<Outer> {
        let mut own = inputs.iter().filter_map(Value::get::<Unpadded>);
        let is_worth_it = match self.by_rows {
            ByRows::No => false,
            ByRows::Along(_) => own.clone().any(|input| matches!(input.0, Form::Joined(..))),
            ByRows::Products { .. } => inputs[0].get::<Unpadded>().is_some(),
        };
        let outer = own.next().filter(|_| is_worth_it)?.outer()?;
        // What all requests share must be the same for every row.
        let is_one_row = |input: &Value| match input.as_tensor().and_then(|it| it.shape().split_last()) {
            Some((_, dims)) => dims.len() <= outer[0].len() && product(dims) == 1,
            None => true,
        };
        let fits = match self.by_rows {
            ByRows::Along(axis) => [-1, outer[0].len() as i64].contains(&axis) && inputs.iter().all(is_one_row),
            ByRows::Products { bias, step, count } => {
                inputs[bias..].chunks(step).take(count).flat_map(|own| own.iter().take(2)).all(is_one_row)
            }
            ByRows::No => false,
        };
        (fits && own.all(|input| input.outer().as_ref() == Some(&outer))).then_some(outer)
    }

    /// It is `None` if the op refuses the rows or gives others, as the expansion of a fusion may for odd weights.
    fn run_joined(&self, cx: &OpContext<'_>, inputs: &[Value], outer: Outer) -> OpResult<Option<Vec<Value>>> {
        let join = |input: &Value| match input.get::<Unpadded>() {
            Some(own) => own.joined(cx, &outer).map(Value::from),
            None => Ok(input.clone()),
        };
        let inputs = inputs.iter().map(join).collect::<OpResult<SmallVec<[Value; 8]>>>()?;
        let outputs = match exec::call(&*self.op, 0, &inputs, cx.output_count(), cx.host()) {
            Err(error) if error.kind() == ErrorKind::Op => return Ok(None),
            outputs => outputs?,
        };
        let expected = joined_dims(&outer);
        let joined = |output: &Value| {
            let rows = output.as_tensor().filter(|_| rows_of(output).is_some_and(|(_, dims, _)| *dims == *expected))?;
            Some(Value::new(Unpadded(Form::Joined(rows.clone(), outer.clone()))))
        };
        Ok(outputs.iter().map(joined).collect())
    }

    fn run_apart(&self, cx: &OpContext<'_>, inputs: &[Value], count: usize) -> OpResult<Vec<Value>> {
        let mut outputs = vec![Vec::with_capacity(count); cx.output_count()];
        for inputs in Unpadded::take_apart(inputs.iter(), count, |dtype, shape| cx.alloc(dtype, shape))? {
            let own = exec::call(&*self.op, 0, &inputs, outputs.len(), cx.host())?;
            outputs.iter_mut().zip(own).for_each(|(all, own)| all.push(own));
        }
        Ok(outputs.into_iter().map(|all| if all[0].is_set() { Unpadded::of(all) } else { Value::UNSET }).collect())
    }
}

impl Op for PerRequest {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let count = Unpadded::count_in((0..cx.input_count()).filter_map(|index| cx.value(index).ok()));
        let Some(count) = count else { return self.op.run(cx) };
        let inputs: SmallVec<[Value; 8]> = (0..cx.input_count()).map(|index| cx.value_or_unset(index)).collect();
        let joined = self.common_outer(&inputs).map(|outer| self.run_joined(cx, &inputs, outer)).transpose()?;
        let outputs = joined.flatten().map_or_else(|| self.run_apart(cx, &inputs, count), Ok)?;
        for (index, output) in outputs.into_iter().enumerate().filter(|(_, output)| output.is_set()) {
            cx.set_output(index, output);
        }
        Ok(())
    }

    fn writes_output(&self, index: usize) -> bool {
        self.op.writes_output(index)
    }

    fn traits(&self) -> Traits<'_> {
        self.op.traits()
    }
}
