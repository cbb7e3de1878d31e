//! The protocol's element types and shapes.

use ringmail::DType;

use crate::error::{Result, invalid};

pub(super) const MOST_AXES: usize = 32;

/// Each type with its name in the protocol. In a model's config it has the number of its place here, from 1.
const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "UINT8"),
    (DType::U16, "UINT16"),
    (DType::U32, "UINT32"),
    (DType::U64, "UINT64"),
    (DType::I8, "INT8"),
    (DType::I16, "INT16"),
    (DType::I32, "INT32"),
    (DType::I64, "INT64"),
    (DType::F16, "FP16"),
    (DType::F32, "FP32"),
    (DType::F64, "FP64"),
    (DType::String, "BYTES"),
    (DType::BF16, "BF16"),
];
const UNKNOWN: &str = "INVALID";

/// Zero if the protocol has no such type.
pub(super) fn number_of(dtype: Option<DType>) -> i32 {
    TYPES.iter().position(|(known, _)| Some(*known) == dtype).map_or(0, |place| place as i32 + 1)
}

pub(super) fn name_of(dtype: Option<DType>) -> &'static str {
    TYPES.iter().find(|(known, _)| Some(*known) == dtype).map_or(UNKNOWN, |(_, name)| name)
}

/// What a config's JSON calls the type of this number.
pub(super) fn config_name(number: i32) -> String {
    match (1..).zip(TYPES).find(|(known, _)| *known == number).map_or(UNKNOWN, |(_, (_, name))| name) {
        "BYTES" => "TYPE_STRING".into(),
        name => format!("TYPE_{name}"),
    }
}

/// The type and the shape that a request states for a tensor. Nothing is allocated until its data is seen to fit them.
pub(super) struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub len: usize,
}

impl Header {
    pub fn new(datatype: &str, shape: &[i64]) -> Result<Header> {
        let (dtype, _) = TYPES.into_iter().find(|(_, name)| *name == datatype).ok_or_else(|| {
            invalid(format_args!(
                "the datatype is {datatype:?}, expected one of {}",
                TYPES.map(|(_, name)| name).join(", ")
            ))
        })?;
        if shape.len() > MOST_AXES {
            return Err(invalid(format_args!("the shape has {} axes, expected at most {MOST_AXES}", shape.len())));
        }
        let sizes = shape.iter().map(|&size| usize::try_from(size)).collect::<Result<Vec<_>, _>>();
        let sizes = sizes.map_err(|_| invalid(format_args!("the shape is {shape:?}, expected no negative size")))?;
        let len = sizes.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
        let len = len.ok_or_else(|| invalid(format_args!("the shape {shape:?} has too many elements")))?;
        Ok(Header { dtype, shape: sizes, len })
    }

    pub fn check_len(&self, len: usize) -> Result<()> {
        match len == self.len {
            true => Ok(()),
            false => {
                Err(invalid(format_args!("it has {len} elements, but the shape {:?} has {}", self.shape, self.len)))
            }
        }
    }

    /// Makes the tensor of exactly so many elements.
    pub fn collect<T: ringmail::Element>(
        &self,
        len: usize,
        elements: impl Iterator<Item = Result<T>>,
    ) -> Result<ringmail::Tensor> {
        self.check_len(len)?;
        let mut all = Vec::new();
        all.try_reserve_exact(len)?;
        for element in elements {
            all.push(element?);
        }
        Ok(ringmail::Tensor::new(&self.shape, all)?)
    }
}
