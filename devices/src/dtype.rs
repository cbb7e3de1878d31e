//! Element types.

use std::fmt;

use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a [`Tensor`](crate::Tensor) can hold.
pub trait Element: sealed::Sealed + Clone + Default + PartialEq + fmt::Debug + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! element_types {
    ($($variant:ident, $rust:ty, $name:literal;)*) => {
        /// The type of a tensor's elements. It prints as NumPy names it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
        }

        impl DType {
            /// NumPy's name for the type, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self { $(DType::$variant => $name,)* }
            }

            /// The bytes that one element takes in a tensor, not counting a string's text.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(DType::$variant => size_of::<$rust>(),)* }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

element_types! {
    F32, f32, "float32";
    F64, f64, "float64";
    F16, f16, "float16";
    BF16, bf16, "bfloat16";
    I8, i8, "int8";
    I16, i16, "int16";
    I32, i32, "int32";
    I64, i64, "int64";
    U8, u8, "uint8";
    U16, u16, "uint16";
    U32, u32, "uint32";
    U64, u64, "uint64";
    Bool, bool, "bool";
    String, String, "string";
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`.
#[macro_export]
macro_rules! with_dtype {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_dtype!(@arms $dtype, $T, $body, F32 f32, F64 f64, F16 $crate::f16, BF16 $crate::bf16, I8 i8,
            I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool bool, String String)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $rust;
                $body
            })*
            #[allow(unreachable_patterns)]
            other => unreachable!("with_dtype! lacks {other}"),
        }
    };
}
