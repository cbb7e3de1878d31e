//! Reads a `TensorProto`, in each of the ways that it may be stored, into the tensor's own memory.

use ringmail_devices::{DType, Tensor, element_count};
use ringmail_ops::builtin::{Narrow, converted};

use super::external::Location;
use super::nibbles::{self, INT4};
use super::proto::{Attribute, Decoder, Graph, Stored, Weights};
use super::wire::{Decoded, Span};
use crate::import::ImportError;
use crate::import::missing::Refusal;

/// The name of the type with this number in `TensorProto.DataType`, if it is one of the later ones.
fn later_name(number: i64) -> Option<&'static str> {
    const FROM_14: &str = "complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz \
        uint4 int4 float4e2m1 float8e8m0 uint2 int2 float6e2m3 float6e3m2";
    FROM_14.split(' ').zip(14..).find(|&(_, known)| known == number).map(|(name, _)| name)
}

/// The element type with this number.
pub(super) fn element_type(number: i64) -> Result<DType, Refusal> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    const FROM_1: [DType; 13] = [F32, U8, I8, U16, I16, I32, I64, DType::String, Bool, F16, F64, U32, U64];
    match number {
        1..=13 => Ok(FROM_1[number as usize - 1]),
        16 => Ok(BF16),
        _ => Err(match later_name(number) {
            Some(name) => Refusal::new(format_args!("the type {name}")),
            None => Refusal::new(format_args!("the type number {number}")),
        }),
    }
}

/// The type with this number, if it is one whose bits are held in bytes.
pub(super) fn narrow_type(number: i64) -> Option<Narrow> {
    later_name(number).and_then(Narrow::named)
}

/// Whether values of this type are held as float32 within a net.
pub(super) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// The type in which values of this type are held within a net.
pub(super) fn widened(dtype: DType) -> DType {
    if is_half(dtype) { DType::F32 } else { dtype }
}

/// What is wrong with a tensor, to follow its name.
struct Fault(String);

impl<E: std::error::Error> From<E> for Fault {
    fn from(error: E) -> Fault {
        Fault(format!("cannot be read: {error}"))
    }
}

impl Fault {
    fn about(self, name: &str, message: &Span) -> ImportError {
        let tensor = if name.is_empty() { "a tensor".into() } else { format!("the tensor `{name}`") };
        ImportError::in_binary(message.start as usize, format_args!("{tensor} {}", self.0))
    }
}

/// All of a tensor's message but its elements.
#[derive(Default)]
struct Header {
    name: String,
    dims: Vec<i64>,
    type_number: i64,
    raw: Option<Span>,
    is_segment: bool,
    is_external: bool,
    location: Location,
}

fn shape_of(dims: &[i64]) -> Result<Vec<usize>, Fault> {
    let shape: Result<_, _> = dims.iter().map(|&dim| usize::try_from(dim)).collect();
    shape.map_err(|_| Fault(format!("has the shape {dims:?}, expected sizes of 0 or more")))
}

/// The tensor of an attribute, with halves as float32. Only weights stay halves.
pub(super) fn attribute_of((name, stored): (String, Stored), message: &Span) -> Decoded<Attribute> {
    let widen = |tensor: Tensor| converted(&tensor, widened(tensor.dtype()));
    match stored.map(widen) {
        Ok(Ok(tensor)) => Ok(Attribute::Plain(tensor.into())),
        Ok(Err(error)) => Err(Fault(format!("cannot be read: {error}")).about(&name, message)),
        Err(refusal) => Ok(Attribute::Unsupported(refusal)),
    }
}

impl Decoder<'_> {
    /// A tensor and its name.
    pub fn tensor(&mut self, message: Span) -> Decoded<(String, Stored)> {
        self.tensor_with(message, Weights::Read)
    }

    /// As [`tensor`](Self::tensor), unless weights are skipped.
    pub fn initializer(&mut self, message: Span) -> Decoded<(String, Stored)> {
        self.tensor_with(message, self.weights)
    }

    fn tensor_with(&mut self, message: Span, weights: Weights) -> Decoded<(String, Stored)> {
        let header = self.header(message.clone())?;
        let stored = match element_type(header.type_number) {
            Ok(_) if header.is_segment => Err(Refusal::new("tensors stored in segments")),
            Ok(dtype) if weights == Weights::Skipped => Ok(Tensor::empty(dtype)),
            Ok(dtype) => {
                let read = shape_of(&header.dims).and_then(|shape| self.elements(&header, dtype, &shape, &message));
                Ok(read.map_err(|it| it.about(&header.name, &message))?)
            }
            Err(refusal) => Err(refusal),
        };
        Ok((header.name, stored))
    }

    /// Reads those of these initializers, each given by its index and message, that are tables of nibbles for a gather.
    pub fn read_nibbles(&mut self, graph: &mut Graph, refused: Vec<(usize, Span)>) -> Decoded {
        let (uses, mut tables) = (nibbles::gathered(graph), Vec::new());
        let mut forms = std::collections::HashMap::new();
        for (index, message) in refused {
            let header = self.header(message.clone())?;
            let is_gathered = uses.get(&*header.name) == Some(&true) && !header.is_segment;
            if let Some(form) = nibbles::form(header.type_number, &header.dims).filter(|_| is_gathered) {
                forms.insert(header.name.clone(), form);
                tables.push((index, self.nibbles(&header, &message).map_err(|it| it.about(&header.name, &message))?));
            }
        }
        tables.into_iter().for_each(|(index, table)| graph.initializers[index].1 = Ok(table));
        nibbles::tell_gathers(graph, &forms);
        Ok(())
    }

    /// A tensor of a narrow type, with a byte for each element. One of another type gives nothing.
    pub fn narrow_tensor(&mut self, message: Span, weights: Weights) -> Decoded<Option<(Tensor, Narrow)>> {
        let header = self.header(message.clone())?;
        let Some(narrow) = narrow_type(header.type_number).filter(|_| !header.is_segment) else { return Ok(None) };
        let codes = match weights {
            Weights::Read => self.codes(&header, narrow.bits as usize, &message),
            Weights::Skipped => Ok(Tensor::empty(DType::U8)),
        };
        Ok(Some((codes.map_err(|it| it.about(&header.name, &message))?, narrow)))
    }

    fn codes(&mut self, header: &Header, bits: usize, message: &Span) -> Result<Tensor, Fault> {
        let (shape, per_byte) = (shape_of(&header.dims)?, 8 / bits);
        if per_byte == 1 {
            return self.elements(header, DType::U8, &shape, message);
        }
        let packed = self.elements(header, DType::U8, &[element_count(&shape)?.div_ceil(per_byte)], message)?;
        self.limits.tensor().check(DType::F32, &shape)?;
        let mut codes = Tensor::zeros(DType::U8, shape)?;
        for (codes, byte) in codes.as_mut_bytes()?.chunks_mut(per_byte).zip(packed.as_bytes()?) {
            codes.iter_mut().enumerate().for_each(|(at, code)| *code = (byte >> (at * bits)) % (1 << bits));
        }
        Ok(codes)
    }

    fn nibbles(&mut self, header: &Header, message: &Span) -> Result<Tensor, Fault> {
        let shape = shape_of(&header.dims)?;
        if self.weights == Weights::Skipped {
            return Ok(Tensor::empty(DType::U8));
        }
        let packed = self.elements(header, DType::U8, &[element_count(&shape)?.div_ceil(2)], message)?;
        Ok(nibbles::in_rows(packed.as_slice()?, [shape[0], shape[1]], header.type_number == INT4)?)
    }

    fn header(&mut self, message: Span) -> Decoded<Header> {
        let mut header = Header::default();
        self.each_field(message, |this, field| {
            match field.number {
                1 => this.reader.ints(&field, &mut |dim| header.dims.push(dim))?,
                2 => header.type_number = field.int()?,
                3 => header.is_segment = true,
                8 => header.name = this.reader.text(&field)?,
                9 => header.raw = Some(field.span()?).filter(|span| !span.is_empty()),
                13 => {
                    let mut pair = [String::new(), String::new()];
                    this.each_field(field.span()?, |this, field| match field.number {
                        1 | 2 => this.reader.text(&field).map(|text| pair[field.number as usize - 1] = text),
                        _ => Ok(()),
                    })?;
                    header.location.set(pair);
                }
                14 => header.is_external = field.int()? == 1,
                _ => {}
            }
            Ok(())
        })?;
        Ok(header)
    }

    /// A tensor to fill, unless it or the model as a whole would be too large.
    fn allocate(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor, Fault> {
        self.limits.tensor().check(widened(dtype), shape)?;
        self.unpacked = self.unpacked.saturating_add((element_count(shape)? * dtype.size()) as u64);
        let unpacked = self.unpacked.saturating_sub(self.data_files.bytes());
        let checked = self.limits.check_file("unpacks to at least", unpacked);
        checked.map_err(|why| Fault(format!("cannot be read: {why}")))?;
        Ok(Tensor::zeros(dtype, shape)?)
    }

    fn elements(&mut self, header: &Header, dtype: DType, shape: &[usize], message: &Span) -> Result<Tensor, Fault> {
        let count = element_count(shape)?;
        let bytes = (count as u64).saturating_mul(dtype.size() as u64);
        let unfit = |found: u64, expected: u64, unit: &str| {
            Fault(format!("has {found} {unit}, expected {expected} for {dtype}{shape:?}"))
        };
        // Each way checks the size against the file before it allocates.
        let mut tensor;
        if dtype == DType::String {
            self.limits.tensor().check_strings(count, 0)?;
            let (mut strings, mut found) = (Vec::new(), 0);
            self.each_field(message.clone(), |this, field| {
                found += usize::from(field.number == 6);
                if field.number == 6 && found <= count {
                    strings.push(this.reader.text(&field)?);
                }
                Ok(())
            })?;
            if found > count {
                return Err(unfit(found as u64, count as u64, "strings"));
            }
            return Ok(Tensor::new(shape, strings)?);
        } else if header.is_external {
            self.data_files.check(&header.location, bytes).map_err(Fault)?;
            tensor = self.allocate(dtype, shape)?;
            self.data_files.read(&header.location, tensor.as_mut_bytes()?).map_err(Fault)?;
        } else if let Some(raw) = &header.raw {
            if raw.end - raw.start != bytes {
                return Err(unfit(raw.end - raw.start, bytes, "bytes"));
            }
            tensor = self.allocate(dtype, shape)?;
            self.reader.read_at(raw.start, tensor.as_mut_bytes()?)?;
        } else {
            let may_fit = count as u64 <= message.end - message.start;
            tensor = if may_fit { self.allocate(dtype, shape)? } else { Tensor::empty(dtype) };
            let found = self.listed_elements(message.clone(), dtype, tensor.as_mut_bytes()?)?;
            if found != count {
                return Err(unfit(found as u64, count as u64, "elements"));
            }
        }
        let bytes = tensor.as_mut_bytes()?;
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        } else if cfg!(target_endian = "big") {
            bytes.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(tensor)
    }

    /// Counts the numbers in the list that `dtype` uses, and stores in `target` those that fit.
    fn listed_elements(&mut self, message: Span, dtype: DType, target: &mut [u8]) -> Decoded<usize> {
        let (width, mut filled) = (dtype.size(), 0);
        self.each_field(message, |this, field| match (field.number, dtype) {
            (4, DType::F32) | (10, DType::F64) => {
                let span = field.fixed(width as u64)?;
                let start = filled;
                filled += (span.end - span.start) as usize;
                target.get_mut(start..filled).map_or(Ok(()), |target| this.reader.read_at(span.start, target))
            }
            (_, DType::F32 | DType::F64) => Ok(()),
            (5 | 7 | 11, _) => this.reader.ints(&field, &mut |value| {
                if let Some(target) = target.get_mut(filled..filled + width) {
                    target.copy_from_slice(&value.to_le_bytes()[..width]);
                }
                filled += width;
            }),
            _ => Ok(()),
        })?;
        Ok(filled / width)
    }

    /// A `SparseTensorProto`, made dense.
    pub fn sparse_tensor(&mut self, message: Span) -> Decoded<(String, Stored)> {
        let (mut name, mut values, mut indices, mut dims) = (String::new(), None, None, Vec::new());
        self.each_field(message.clone(), |this, field| match field.number {
            1 => this.tensor(field.span()?).map(|read| (name, values) = (read.0, Some(read.1))),
            2 => this.tensor(field.span()?).map(|read| indices = read.1.ok()),
            3 => this.reader.ints(&field, &mut |dim| dims.push(dim)),
            _ => Ok(()),
        })?;
        let dense = match values {
            Some(Ok(values)) if values.dtype() == DType::String => Ok(Err(Refusal::new("sparse strings"))),
            Some(Ok(values)) => {
                let dense = shape_of(&dims).and_then(|shape| self.allocate(values.dtype(), &shape));
                dense
                    .and_then(|dense| scatter(dense, &values, &indices.unwrap_or(Tensor::empty(DType::I64)), &dims))
                    .map(Ok)
            }
            Some(Err(refusal)) => Ok(Err(refusal)),
            None => Err(Fault("is sparse, but has no values".into())),
        };
        dense.map_err(|fault| fault.about(&name, &message)).map(|stored| (name, stored))
    }
}

/// `indices` has, for each value, either its place in row-major order or its coordinates.
fn scatter(mut dense: Tensor, values: &Tensor, indices: &Tensor, dims: &[i64]) -> Result<Tensor, Fault> {
    let flat = [dense.len() as i64];
    let limits = match *indices.shape() {
        [count] if count == values.len() => &flat,
        [count, rank] if count == values.len() && rank == dims.len() && rank > 0 => dims,
        _ => return Err(Fault(format!("has indices of shape {:?} for {} values", indices.shape(), values.len()))),
    };
    let (width, target) = (values.dtype().size(), dense.as_mut_bytes()?);
    for (index, value) in indices.as_slice::<i64>()?.chunks(limits.len()).zip(values.as_bytes()?.chunks(width)) {
        let step = |place: i64, (at, &limit)| (0..limit).contains(at).then(|| place * limit + at);
        let place = index.iter().zip(limits).try_fold(0, step);
        let place = place.ok_or_else(|| Fault(format!("has the index {index:?}, expected one within {limits:?}")))?;
        target[place as usize * width..][..width].copy_from_slice(value);
    }
    Ok(dense)
}
