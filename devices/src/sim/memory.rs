//! A simulated GPU's memory. It is poisoned until it is written, and again once it is freed.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::pages::Listing;
use crate::{DType, Device, DeviceMemory, ErrorKind, Failure, GpuPage, Health, Layout, PageTable, Shape, Tensor};
use crate::{TensorErrorInternals, TensorInternals, Value};

/// How much of a simulated GPU's memory is in use.
pub struct MemoryUse {
    device: Device,
    capacity: usize,
    used: AtomicUsize,
    /// By address. No address is used twice.
    pages: Mutex<HashMap<u64, Weak<Cell>>>,
    last_address: AtomicU64,
    pub(super) health: Health,
    /// What befalls each read by the host, if a fault strikes those.
    pub(super) on_read: OnceLock<Box<dyn Fn() -> Result<(), Failure> + Send + Sync>>,
}

enum Content {
    /// Memory is taken in stream order, when the work that writes it starts.
    Promised,
    Reserved,
    Written(Tensor),
    Freed,
}

pub(super) struct Cell {
    content: Mutex<Content>,
    bytes: usize,
    owner: Arc<MemoryUse>,
}

/// What a tensor owns. Queued work holds only the `Cell`, as a real kernel holds only an address.
struct Allocation {
    cell: Arc<Cell>,
    /// Only a page has one.
    address: Option<u64>,
}

pub(super) fn poisoned(what: &str) -> Failure {
    Failure::new(ErrorKind::Corrupted, format!("touched device memory that {what}"))
}

impl MemoryUse {
    pub(super) fn new(device: Device, capacity: usize) -> MemoryUse {
        let (used, pages, last_address, on_read) = Default::default();
        MemoryUse { device, capacity, used, pages, last_address, health: Health::new(device), on_read }
    }

    /// The GPU.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The bytes in use now.
    pub fn used_bytes(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    fn cell(self: &Arc<Self>, bytes: usize) -> Arc<Cell> {
        Arc::new(Cell { content: Mutex::new(Content::Promised), bytes, owner: self.clone() })
    }

    pub(super) fn allocate(self: &Arc<Self>, bytes: usize) -> Box<dyn DeviceMemory> {
        Box::new(Allocation { cell: self.cell(bytes), address: None })
    }

    pub(super) fn allocate_page(self: &Arc<Self>, shape: &[usize]) -> Result<GpuPage, Failure> {
        let address = self.last_address.fetch_add(1, Ordering::Relaxed) + 1;
        let floats = Tensor::on_device(DType::F32, shape, |bytes| {
            let cell = self.cell(bytes);
            self.pages.lock().insert(address, Arc::downgrade(&cell));
            Box::new(Allocation { cell, address: Some(address) })
        });
        Ok(GpuPage { floats: floats.map_err(|error| error.into_failure())?, address })
    }

    pub(super) fn page_at(&self, address: u64) -> Result<Arc<Cell>, Failure> {
        self.pages.lock().get(&address).and_then(Weak::upgrade).ok_or_else(|| poisoned("was already freed"))
    }

    pub(super) fn check_fits(&self, bytes: usize, used: usize) -> Result<(), Failure> {
        if used.saturating_add(bytes) <= self.capacity {
            return Ok(());
        }
        let message = format!("out of memory: needs {bytes} bytes, with {used} of {} in use", self.capacity);
        Err(Failure::new(ErrorKind::OutOfMemory, message).on(self.device))
    }
}

impl Cell {
    fn with_content<T>(&self, work: impl FnOnce(&mut Tensor) -> Option<T>) -> Result<T, Failure> {
        if self.owner.health.loss().is_some_and(|cause| cause.takes_memory()) {
            self.owner.health.check()?;
        }
        match &mut *self.content.lock() {
            Content::Written(tensor) => work(tensor).ok_or_else(|| poisoned("is of another size")),
            Content::Freed => Err(poisoned("was already freed")),
            Content::Promised | Content::Reserved => Err(poisoned("was not written yet")),
        }
    }

    fn read(&self, shape: &[usize]) -> Result<Tensor, Failure> {
        self.with_content(|tensor| tensor.reshape(shape).ok())
    }

    /// Reads or changes a page in place.
    pub fn with_floats<T>(&self, work: impl FnOnce(&mut [f32]) -> T) -> Result<T, Failure> {
        self.with_content(|tensor| tensor.as_mut_slice().ok().map(work))
    }
}

/// A tensor that shares no memory with any other.
fn unshared(mut tensor: Tensor) -> Result<Tensor, Failure> {
    tensor.as_mut_bytes().map_err(|error| Failure::new(ErrorKind::OutOfMemory, error))?;
    Ok(tensor)
}

impl DeviceMemory for Allocation {
    fn device(&self) -> Device {
        self.cell.owner.device
    }

    fn read(&self, dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        let tensor = self.peek(dtype, shape)?;
        self.cell.owner.on_read.get().map_or(Ok(()), |strike| strike()).map(|()| tensor)
    }

    fn peek(&self, _dtype: DType, shape: &[usize]) -> Result<Tensor, Failure> {
        if self.address.is_none() {
            return unshared(self.cell.read(shape)?);
        }
        let start = self.cell.with_floats(|floats| floats[..shape.iter().product()].to_vec())?;
        Tensor::new(shape, start).map_err(|error| error.into_failure())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Cell { content, bytes, owner } = &*self.cell;
        if let Some(address) = self.address {
            owner.pages.lock().remove(&address);
        }
        if !matches!(std::mem::replace(&mut *content.lock(), Content::Freed), Content::Promised) {
            owner.used.fetch_sub(*bytes, Ordering::Relaxed);
        }
    }
}

/// All of a tensor but its elements.
#[derive(Clone, PartialEq)]
pub(super) struct Form {
    pub dtype: DType,
    pub shape: Shape,
    pub layout: Layout,
}

impl Form {
    pub fn of(tensor: &Tensor) -> Form {
        Form { dtype: tensor.dtype(), shape: Shape::from_slice(tensor.shape()), layout: tensor.layout() }
    }
}

/// A value as queued work refers to it.
#[derive(Clone)]
pub(super) enum Operand {
    Host(Value),
    Device(Arc<Cell>, Form),
    /// With the words of its table.
    Paged(Box<(Operand, Listing)>),
}

impl Operand {
    pub fn of(value: &Value) -> Operand {
        value.as_tensor().map_or_else(|| Operand::Host(value.clone()), Operand::of_tensor)
    }

    pub fn of_tensor(tensor: &Tensor) -> Operand {
        if let Some(table) = PageTable::of(tensor) {
            return Operand::Paged(Box::new((Operand::of_tensor(&table.words), Listing::new(table, Form::of(tensor)))));
        }
        match tensor.device_memory().and_then(|memory| (memory as &dyn Any).downcast_ref::<Allocation>()) {
            Some(Allocation { cell, .. }) => Operand::Device(cell.clone(), Form::of(tensor)),
            None => Operand::Host(tensor.clone().into()),
        }
    }

    /// The memory of the GPU that has it.
    pub fn owner(&self) -> Result<&Arc<MemoryUse>, Failure> {
        if let Operand::Device(cell, _) = self { Ok(&cell.owner) } else { Err(poisoned("is on the host")) }
    }

    /// Checks that [`read`](Self::read) would still work. Pages are checked as they are read and written.
    pub fn check(&self, reader: Device) -> Result<(), Failure> {
        let memory = if let Operand::Paged(paged) = self { &paged.0 } else { self };
        memory.read(Some(reader)).map(drop)
    }

    /// The value, sharing the device's memory. A kernel passes its own device, as it can reach no other.
    pub fn read(&self, reader: Option<Device>) -> Result<Value, Failure> {
        match self {
            Operand::Host(value) => Ok(value.clone()),
            Operand::Device(cell, ..) if reader.is_some_and(|reader| reader != cell.owner.device) => {
                Err(poisoned(&format!("is on {}", cell.owner.device)))
            }
            Operand::Device(cell, form) => Ok(cell.read(&form.shape)?.with_layout(form.layout).into()),
            Operand::Paged(paged) => paged.1.read(&paged.0, reader).map(Value::from),
        }
    }

    /// The tensor, in memory of its own.
    pub fn read_copy(&self) -> Result<Tensor, Failure> {
        unshared(self.read(None)?.try_into_inner().map_err(|_| poisoned("holds no tensor"))?)
    }

    /// Takes the memory of an output.
    pub fn reserve(&self) -> Result<(), Failure> {
        let Operand::Device(cell, ..) = self else { return Ok(()) };
        let mut content = cell.content.lock();
        if !matches!(*content, Content::Promised) {
            return Err(poisoned("was already freed"));
        }
        // Only the device's own events add to `used`, so it cannot rise between these two lines.
        cell.owner.check_fits(cell.bytes, cell.owner.used_bytes())?;
        cell.owner.used.fetch_add(cell.bytes, Ordering::Relaxed);
        *content = Content::Reserved;
        Ok(())
    }

    /// What a twin has given for the output with this index, if that is what its shape rule said.
    pub fn accept(&self, index: usize, result: Value) -> Result<Tensor, Failure> {
        let expected = match self {
            Operand::Device(_, form) => Some(form.clone()),
            Operand::Paged(paged) => Some(paged.1.form.clone()),
            Operand::Host(empty) => empty.as_tensor().map(Form::of),
        };
        match (result.as_tensor(), expected) {
            (Some(tensor), Some(form)) if Form::of(tensor) == form => Ok(tensor.clone()),
            (_, form) => {
                let said = form.map(|form| format!("{}{:?}", form.dtype, form.shape)).unwrap_or_default();
                Err(Failure::new(
                    ErrorKind::Op,
                    format!("output {index} is {result:?}, but its shape rule said {said}"),
                ))
            }
        }
    }

    /// Fills a reserved output.
    pub fn write(&self, tensor: Tensor) -> Result<(), Failure> {
        let cell = match self {
            Operand::Host(_) => return Ok(()),
            Operand::Device(cell, _) => cell,
            Operand::Paged(paged) => return paged.1.write(&paged.0, &tensor),
        };
        let tensor = unshared(tensor)?;
        let mut content = cell.content.lock();
        if !matches!(*content, Content::Reserved) {
            return Err(poisoned("was already freed"));
        }
        *content = Content::Written(tensor);
        Ok(())
    }
}
