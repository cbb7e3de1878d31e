//! The types of 8 bits or fewer that tensors lack. A tensor of uint8 holds their bits, one element in each byte.

use ringmail_devices::{DType, Shape};

use crate::checks::{bad_arg, choice_arg};
use crate::cpu::elementwise::wide::{Class, as_type};
use crate::cpu::elementwise::{PIECE_LEN, produce};
use crate::facts::{Deduced, FactContext};
use crate::traits::{Growth, Traits};
use crate::{ArgKind, Args, Op, OpContext, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let schema = |summary| Schema::new(1..=1, 1..=1).summary(summary).pure().required_arg("format", ArgKind::Text);
    let decode = schema("Reads each byte as the bits of a narrow type, giving float32, int8 or uint8.");
    registry.add("DecodeNarrow", decode, |spec| Narrow::from_args(spec.args).map(Decode));
    let encode = schema("Rounds each number to a narrow type, giving its bits in a byte.");
    registry.add("EncodeNarrow", encode.arg("saturate", ArgKind::Int).arg("round_mode", ArgKind::Text), |spec| {
        let (format, saturates) = (Narrow::from_args(spec.args)?, spec.args.flag("saturate")? != Some(false));
        let least_raised = choice_arg(spec.args, "round_mode", &[("up", 1), ("nearest", 1 << 51), ("down", 1 << 52)])?;
        Ok(Encode { format, saturates, least_raised })
    });
}

/// What a small float has beside finite numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Specials {
    None,
    /// The highest magnitude is NaN.
    LastIsNan,
    /// There is no minus zero, and its bits are NaN.
    MinusZeroIsNan,
    /// The highest exponent is for infinity and NaN.
    Ieee,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Integer {
        is_signed: bool,
    },
    Float {
        fraction_bits: u32,
        bias: i32,
        specials: Specials,
    },
    /// A power of two, with no sign and no zero.
    Exponent,
}

/// One such type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Narrow {
    /// As ONNX calls it.
    pub name: &'static str,
    /// How many bits an element has.
    pub bits: u32,
    form: Form,
}

const fn float(name: &'static str, bits: u32, fraction_bits: u32, bias: i32, specials: Specials) -> Narrow {
    Narrow { name, bits, form: Form::Float { fraction_bits, bias, specials } }
}

const fn integer(name: &'static str, bits: u32, is_signed: bool) -> Narrow {
    Narrow { name, bits, form: Form::Integer { is_signed } }
}

const ALL: [Narrow; 10] = [
    float("float8e4m3fn", 8, 3, 7, Specials::LastIsNan),
    float("float8e4m3fnuz", 8, 3, 8, Specials::MinusZeroIsNan),
    float("float8e5m2", 8, 2, 15, Specials::Ieee),
    float("float8e5m2fnuz", 8, 2, 16, Specials::MinusZeroIsNan),
    float("float4e2m1", 4, 1, 1, Specials::None),
    Narrow { name: "float8e8m0", bits: 8, form: Form::Exponent },
    integer("uint4", 4, false),
    integer("int4", 4, true),
    integer("uint2", 2, false),
    integer("int2", 2, true),
];

/// Two to a power that a float64 can hold.
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Narrow {
    /// The type of this name.
    pub fn named(name: &str) -> Option<Narrow> {
        ALL.into_iter().find(|known| known.name == name)
    }

    fn from_args(args: &Args) -> OpResult<Narrow> {
        let name = args.text("format")?.unwrap_or_default();
        Narrow::named(name).ok_or_else(|| bad_arg("format", name, "a type such as int4 or float8e4m3fn"))
    }

    /// The type that decoding gives.
    pub fn decoded_type(self) -> DType {
        match self.form {
            Form::Integer { is_signed: true } => DType::I8,
            Form::Integer { is_signed: false } => DType::U8,
            _ => DType::F32,
        }
    }

    /// The least and the greatest value, if it is a type of integer.
    pub fn limits(self) -> Option<[i64; 2]> {
        let Form::Integer { is_signed } = self.form else { return None };
        let least = if is_signed { -(1 << (self.bits - 1)) } else { 0 };
        Some([least, least + (1 << self.bits) - 1])
    }

    fn mask(self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    fn decode(self, code: u8) -> f64 {
        let (code, sign) = (code & self.mask(), 1u8 << (self.bits - 1));
        let (fraction_bits, bias, specials) = match self.form {
            Form::Integer { is_signed } if is_signed && code >= sign => return f64::from(code) - f64::from(2 * sign),
            Form::Integer { .. } => return code.into(),
            Form::Exponent => return if code == u8::MAX { f64::NAN } else { power_of_two(i32::from(code) - 127) },
            Form::Float { fraction_bits, bias, specials } => (fraction_bits, bias, specials),
        };
        let (size, one) = (code & !sign, 1 << fraction_bits);
        let (exponent, fraction) = (size >> fraction_bits, size % one);
        let magnitude = match specials {
            Specials::LastIsNan if size == sign - 1 => f64::NAN,
            Specials::MinusZeroIsNan if code == sign => return f64::NAN,
            Specials::Ieee if size >= sign - one => [f64::INFINITY, f64::NAN][usize::from(fraction > 0)],
            _ => {
                let step = power_of_two(i32::from(exponent.max(1)) - bias - fraction_bits as i32);
                f64::from(fraction + if exponent > 0 { one } else { 0 }) * step
            }
        };
        if code >= sign { -magnitude } else { magnitude }
    }
}

struct Decode(Narrow);

impl Op for Decode {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (codes, dtype) = (cx.slice::<u8>(0)?, self.0.decoded_type());
        let values: [f32; 256] = std::array::from_fn(|code| self.0.decode(code as u8) as f32);
        let mut output = cx.alloc_output(0, dtype, cx.input(0)?.shape())?;
        if dtype == DType::F32 {
            cx.share_chunks(output.as_mut_slice()?, PIECE_LEN, |start, output| {
                output.iter_mut().zip(&codes[start..]).for_each(|(y, &code)| *y = values[usize::from(code)]);
            })?;
        } else {
            let bytes = values.map(|value| value as i8 as u8);
            cx.share_chunks(output.as_mut_bytes()?, PIECE_LEN, |start, output| {
                output.iter_mut().zip(&codes[start..]).for_each(|(y, &code)| *y = bytes[usize::from(code)]);
            })?;
        }
        cx.set_output(0, output);
        Ok(())
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().growth(Growth::Converts)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.require_type(0, DType::U8)?;
        cx.set_pointwise(Some(self.0.decoded_type()))
    }
}

struct Encode {
    format: Narrow,
    /// Whether a float that is too large becomes the largest one, and not infinity or NaN.
    saturates: bool,
    /// For a power of two: the least fraction of a float64 that is rounded up.
    least_raised: u64,
}

impl Encode {
    fn power(&self, number: f64) -> u8 {
        let (exponent, fraction) = ((number.abs().to_bits() >> 52) as i32 - 1023, number.to_bits() % (1 << 52));
        match exponent + 127 + i32::from(fraction >= self.least_raised) {
            code if !number.is_nan() && (self.saturates || (0..255).contains(&code)) => code.clamp(0, 254) as u8,
            _ => u8::MAX,
        }
    }

    /// A float that an integer cannot hold becomes zero, as in ONNX's reference.
    fn code(&self, number: f64) -> u8 {
        let (fraction_bits, bias, specials) = match self.format.form {
            Form::Exponent => return self.power(number),
            Form::Integer { .. } => {
                let code = number as i64 as u8 & self.format.mask();
                return if self.format.decode(code) == number.trunc() { code } else { 0 };
            }
            Form::Float { fraction_bits, bias, specials } => (fraction_bits, bias, specials),
        };
        let (sign, one) = (1u8 << (self.format.bits - 1), 1u8 << fraction_bits);
        // The largest finite magnitude, the one for what is beyond it, and that of NaN.
        let [largest, beyond, nan] = match specials {
            Specials::None => [sign - 1, sign - 1, 0],
            Specials::LastIsNan => [sign - 2, sign - 1, sign - 1],
            Specials::MinusZeroIsNan => [sign - 1, sign, sign],
            Specials::Ieee => [sign - one - 1, sign - one, sign - one / 2],
        };
        let exponent = ((number.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - bias, 64);
        let steps = (number.abs() * power_of_two(fraction_bits as i32 - exponent)).round_ties_even();
        let size = match f64::from((exponent + bias - 1) << fraction_bits) + steps {
            size if size.is_nan() => nan,
            size if size <= largest.into() => size as u8,
            _ if self.saturates => largest,
            _ => beyond,
        };
        let has_sign = number.is_sign_negative() && (size > 0 || specials != Specials::MinusZeroIsNan);
        if has_sign { size | sign } else { size }
    }
}

impl Op for Encode {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let input = Class::NumberOrBool.input(cx, 0)?;
        let wraps = self.format.limits().is_some() && !Class::Float.holds(input.dtype());
        produce(cx, 0, &Shape::from_slice(input.shape()), |cx, output: &mut [u8]| {
            let input = as_type(cx, cx.input(0)?, if wraps { DType::U8 } else { DType::F64 })?;
            cx.share_chunks(output, PIECE_LEN / 4, |start, output| {
                if wraps {
                    output.iter_mut().zip(&input.as_bytes()?[start..]).for_each(|(y, x)| *y = x & self.format.mask());
                } else {
                    output.iter_mut().zip(&input.as_slice()?[start..]).for_each(|(y, &x)| *y = self.code(x));
                }
                OpResult::Ok(())
            })
        })
    }

    fn traits(&self) -> Traits<'_> {
        Traits::default().growth(Growth::Converts)
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.require_class(0, Class::NumberOrBool)?;
        cx.set_pointwise(Some(DType::U8))
    }
}

#[test]
fn every_code_comes_back_and_a_tie_goes_to_the_even_one() {
    for format in ALL {
        let encode = Encode { format, saturates: false, least_raised: 1 };
        for code in 0..=format.mask() {
            let [value, next] = [code, code.wrapping_add(1)].map(|code| format.decode(code));
            assert!(encode.code(value) == code || format.decode(encode.code(value)).is_nan() && value.is_nan());
            if matches!(format.form, Form::Float { .. }) && value >= 0.0 && next > value && next.is_finite() {
                let middle = (value + next) / 2.0;
                let codes = [middle.next_down(), middle, middle.next_up()].map(|number| encode.code(number));
                assert!(codes == [code, code + code % 2, code + 1] || value.is_sign_negative(), "{format:?} {code}");
            }
        }
    }
}
