//! Queues ops whose sessions' state is in pages, and puts state in one piece for those that need it so.
//!
//! Between steps a tensor lists its pages on the host. A kernel gets a [`PageTable`] in its place, which is in the GPU's memory. So a
//! recording has no page's address in it, and serves every run whose tensors have the same shapes.

use std::sync::Arc;

use ringmail_devices::{
    DType, ErrorKind, Failure, JoinedRows, Layout, Origin, PageBudget, PageTable, Paged, Tensor, TensorError,
    TensorErrorInternals, Value,
};
use ringmail_ops::PlannedOutput;
use ringmail_ops::traits::{Append, Kind, Paging};

use super::kernels::{GpuStream, Planned};
use super::queued_step::{Part, QueuedStep};

/// Only a step that adds this many positions is recorded. Prompts come in too many lengths.
const RECORDED_GROWTH: usize = 1;

/// The tensor, if it is in pages or stands for a table of them.
pub(super) fn in_pages(value: &Value) -> Option<&Tensor> {
    value.as_tensor().filter(|tensor| Paged::on_gpu(tensor).is_some() || PageTable::of(tensor).is_some())
}

/// Whether sessions keep this output of a step in pages.
fn is_kept_in_pages(at: &QueuedStep, output: usize) -> bool {
    let (_, written) = at.run.program().slots_of(at.run.step(at.step));
    written.get(output).is_some_and(|slot| at.run.binding().plan().paged_on_gpus.binary_search(slot).is_ok())
}

/// What a kernel gets, and what its step gives. The numbers are those of outputs.
struct Operands {
    inputs: Vec<Value>,
    tables: Vec<(usize, Tensor)>,
    grown: Vec<(usize, Tensor)>,
}

/// Where each of some paged tensors has its table among the words that a recording is given.
pub(super) struct Tables {
    /// The offset and the stride of each.
    places: Vec<(usize, usize)>,
    len: usize,
}

impl Tables {
    pub fn of(paged: &[Tensor]) -> Tables {
        let mut len = 0;
        let place = |tensor: &Tensor| {
            let (offset, stride) = (len, PageTable::stride_for(tensor.shape()[2] + RECORDED_GROWTH));
            len += tensor.shape()[0] * stride;
            (offset, stride)
        };
        Tables { places: paged.iter().map(place).collect(), len }
    }

    /// A tensor like the words, unless there are none.
    pub fn blank(&self) -> Option<Tensor> {
        Tensor::zeros(DType::U64, [self.len]).ok().filter(|words| !words.is_empty())
    }

    /// What stands for the tensor with this number while a recording is made.
    pub fn stand_in(&self, number: usize, words: &Tensor, shape: &[usize]) -> Option<Tensor> {
        let (offset, stride) = self.places[number];
        PageTable { words: words.clone(), offset, stride, is_past: true }.tensor(shape).ok()
    }

    /// The number of the tensor that this one stands for or has grown from, and by how much it has.
    pub fn source_of(&self, tensor: &Tensor) -> Option<(usize, usize)> {
        let table = PageTable::of(tensor)?;
        let number = self.places.iter().position(|&(offset, _)| offset == table.offset)?;
        Some((number, if table.is_past { 0 } else { RECORDED_GROWTH }))
    }

    /// Gives each tensor with as many more positions as `growth` says, and the words of their tables on the GPU.
    pub fn fill(
        &self,
        on: &mut GpuStream<'_>,
        origin: &Arc<dyn Origin>,
        paged: &[Tensor],
        growth: &[usize],
    ) -> Result<(Vec<Tensor>, Option<Tensor>), Failure> {
        let (mut words, mut grown) = (Vec::with_capacity(self.len), Vec::with_capacity(paged.len()));
        for ((tensor, &count), &(_, stride)) in paged.iter().zip(growth).zip(&self.places) {
            let pages = Paged::on_gpu(tensor).expect("these are the paged inputs");
            grown.push(on.grow(origin, pages, count, stride, &mut words)?);
        }
        Ok((grown, (!words.is_empty()).then(|| on.upload_words(origin, words)).transpose()?))
    }
}

impl GpuStream<'_> {
    fn grow(
        &mut self,
        origin: &Arc<dyn Origin>,
        paged: &Paged,
        count: usize,
        stride: usize,
        words: &mut Vec<u64>,
    ) -> Result<Tensor, Failure> {
        let grown = paged.grow(
            count,
            &mut |shape, start| self.gpu.alloc_page(self.stream, origin.clone(), shape, start),
            stride,
            words,
        );
        grown.map_err(|error| origin.locate(error.into_failure()))
    }

    fn upload_words(&mut self, origin: &Arc<dyn Origin>, words: Vec<u64>) -> Result<Tensor, Failure> {
        let words = Tensor::from(words);
        let copy = self.queue_copy_in(origin.clone(), &words)?;
        self.hold(vec![words.into(), copy.clone().into()]);
        Ok(copy)
    }

    /// Gives the tensor that has `count` more positions, which makes `positions`, and its table.
    fn list(
        &mut self,
        at: &Arc<QueuedStep>,
        paged: &Paged,
        count: usize,
        positions: usize,
    ) -> Result<(Tensor, PageTable), Failure> {
        let (origin, stride, mut words) =
            (&(at.clone() as Arc<dyn Origin>), PageTable::stride_for(positions), Vec::new());
        let grown = self.grow(origin, paged, count, stride, &mut words)?;
        Ok((grown, PageTable { words: self.upload_words(origin, words)?, offset: 0, stride, is_past: false }))
    }

    /// What a kernel gets for a tensor that it only reads.
    fn listed(&mut self, at: &Arc<QueuedStep>, tensor: &Tensor) -> Result<Tensor, Failure> {
        let Some(paged) = Paged::on_gpu(tensor) else { return Ok(tensor.clone()) };
        let (_, table) = self.list(at, paged, 0, tensor.shape()[2])?;
        table.tensor(tensor.shape()).map_err(|error| at.explain(error.into()))
    }

    /// A copy in one piece of a tensor in pages. The caller must hold both.
    pub fn queue_from_pages(&mut self, at: &QueuedStep, tensor: &Tensor) -> Result<Value, Failure> {
        let at = &QueuedStep::new(&at.run, at.step, Part::FromPages);
        let inputs = [Value::from(self.listed(at, tensor)?)];
        let planned = vec![Some(PlannedOutput::Computed(DType::F32, tensor.shape().into(), Layout::Standard))];
        let outputs = self.queue_kernel(at, &inputs, planned, &[]);
        self.hold(inputs.into());
        Ok(outputs?.swap_remove(0))
    }

    /// The output of this shape that has `past` at its start, and the table of both.
    fn append(
        &mut self,
        at: &Arc<QueuedStep>,
        budget: &Arc<PageBudget>,
        past: &Tensor,
        dims @ [_, _, positions, _]: [usize; 4],
    ) -> Result<(Tensor, PageTable), Failure> {
        let (count, explain) = (positions - past.shape()[2], |error: TensorError| at.explain(error.into()));
        if let Some(table) = PageTable::of(past).filter(|table| table.is_past && count == RECORDED_GROWTH) {
            let table = PageTable { is_past: false, ..table.clone() };
            return Ok((table.clone().tensor(&dims).map_err(explain)?, table));
        }
        if self.is_capturing {
            return Err(Failure::new(ErrorKind::Op, "this step is not to be recorded"));
        }
        match Paged::on_gpu(past) {
            Some(paged) => self.list(at, paged, count, positions),
            None => self.list(at, &Paged::empty_on(self.device, budget, dims).map_err(explain)?, positions, positions),
        }
    }

    /// As [`queue_kernel`](Self::queue_kernel), for a run that keeps state in the pages of `budget`.
    pub fn queue_kernel_on_pages(
        &mut self,
        at: &Arc<QueuedStep>,
        budget: &Arc<PageBudget>,
        inputs: &[Value],
        planned: Planned,
    ) -> Result<Vec<Value>, Failure> {
        let traits = at.op_and_outputs().0.traits();
        let appends = traits.paging.appends.map(|append| append.filter(|it| is_kept_in_pages(at, it.output)));
        if traits.kind == Kind::Sizes || appends == [None; 2] && inputs.iter().all(|it| in_pages(it).is_none()) {
            return self.queue_kernel(at, inputs, planned, &[]);
        }
        let mut own = Operands { inputs: inputs.to_vec(), tables: Vec::new(), grown: Vec::new() };
        let listed = self.list_operands(at, budget, &Paging { appends, ..traits.paging }, &planned, &mut own);
        let outputs = listed.and_then(|()| self.queue_kernel(at, &own.inputs, planned, &own.tables));
        let made = own.tables.iter().chain(&own.grown).map(|(_, tensor)| tensor.clone().into());
        self.hold(own.inputs.into_iter().chain(made).collect());
        let mut outputs = outputs?;
        own.grown.into_iter().for_each(|(output, all)| outputs[output] = all.into());
        Ok(outputs)
    }

    /// Takes the pages that a kernel appends to, and puts a table or a copy in place of each input that is in pages.
    fn list_operands(
        &mut self,
        at: &Arc<QueuedStep>,
        budget: &Arc<PageBudget>,
        paging: &Paging,
        planned: &Planned,
        own: &mut Operands,
    ) -> Result<(), Failure> {
        let explain = |error: TensorError| at.explain(error.into());
        for (index, input) in own.inputs.iter_mut().enumerate() {
            let Some(old) = input.as_tensor() else { continue };
            let append = paging.appends.into_iter().flatten().find(|append| append.past == index);
            let longer = append.and_then(|Append { output, .. }| Some((output, longer(old, planned.get(output)?)?)));
            let is_paged = in_pages(input).is_some();
            if let Some((output, dims)) = longer {
                let (all, table) = self.append(at, budget, old, dims)?;
                own.grown.push((output, all));
                own.tables.push((output, table.clone().tensor(&dims).map_err(explain)?));
                if is_paged {
                    *input = PageTable { is_past: true, ..table }.tensor(old.shape()).map_err(explain)?.into();
                }
            } else if is_paged && paging.reads.contains(&index) {
                *input = self.listed(at, old)?.into();
            } else if is_paged {
                *input = self.queue_from_pages(at, old)?;
            }
        }
        Ok(())
    }

    /// The tensor in one piece on this GPU, if it is [joined](JoinedRows) from others. The caller must hold both.
    pub fn queue_join(&mut self, origin: Arc<dyn Origin>, tensor: &Tensor) -> Result<Option<Tensor>, Failure> {
        let Some(rows) = JoinedRows::of(tensor) else { return Ok(None) };
        let mut sources = Vec::new();
        let mut queue = || {
            for source in rows.sources() {
                let is_here = source.device() == self.device;
                sources.push(if is_here { source.clone() } else { self.queue_copy_in(origin.clone(), source)? });
            }
            let locate = |failure| origin.locate(failure);
            let target = self.gpu.alloc(self.stream, tensor.dtype(), tensor.shape()).map_err(locate)?;
            self.gpu.copy_pieces(self.stream, origin.clone(), &sources, rows.pieces(), &target).map_err(locate)?;
            Ok(Some(target))
        };
        let joined = queue();
        self.hold(sources.into_iter().map(Value::from).collect());
        joined
    }
}

/// The dimensions of an output, if pages can hold it and it has more positions than `past`.
fn longer(past: &Tensor, output: &Option<PlannedOutput>) -> Option<[usize; 4]> {
    let Some(PlannedOutput::Computed(DType::F32, shape, _)) = output else { return None };
    let dims: [usize; 4] = shape[..].try_into().ok()?;
    (!dims.contains(&0) && *past.shape().get(2)? < dims[2]).then_some(dims)
}
