//! Counts a binary net's ops and arguments before any is decoded. Decoded, each takes a hundred times its least size.

use prost::encoding::{WireType, decode_key, decode_varint};

use super::argument::check_arg_count;
use crate::Limits;

/// No net lies deeper, as the decoder takes 100 messages within each other, and each body is three.
const DEEPEST: usize = 34;

/// The number of each field, and its content if it has a length. It ends at any damage, which the decoder reports.
fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (tag, wire_type) = decode_key(&mut rest).ok()?;
        let len = match wire_type {
            WireType::Varint => decode_varint(&mut rest).ok().map(|_| 0)?,
            WireType::LengthDelimited => usize::try_from(decode_varint(&mut rest).ok()?).ok()?,
            WireType::SixtyFourBit => 8,
            WireType::ThirtyTwoBit => 4,
            WireType::StartGroup | WireType::EndGroup => 0,
        };
        let content = rest.split_off(..len)?;
        Some((tag, if wire_type == WireType::LengthDelimited { content } else { &[] }))
    })
}

pub(super) fn check_counts(net: &[u8], limits: &Limits) -> Result<(), String> {
    Census { limits, ops: 0 }.net(net, 0)
}

struct Census<'a> {
    limits: &'a Limits,
    ops: usize,
}

impl Census<'_> {
    fn net(&mut self, net: &[u8], depth: usize) -> Result<(), String> {
        let mut args = 0;
        fields(net).try_for_each(|(tag, content)| match tag {
            2 => self.op(content, depth),
            6 => self.argument(content, &mut args, depth),
            _ => Ok(()),
        })
    }

    fn op(&mut self, op: &[u8], depth: usize) -> Result<(), String> {
        self.ops += 1;
        self.limits.check_ops(self.ops)?;
        let mut args = 0;
        fields(op).filter(|&(tag, _)| tag == 5).try_for_each(|(_, argument)| self.argument(argument, &mut args, depth))
    }

    fn argument(&mut self, argument: &[u8], count: &mut usize, depth: usize) -> Result<(), String> {
        *count += 1;
        check_arg_count(*count).map_err(|why| format!("an op's {why}"))?;
        // The decoder skips a net that follows floats, so weights need no second pass.
        let is_float = |&(tag, content): &(u32, &[u8])| tag == 5 && content.is_empty();
        let fields = fields(argument).take_while(|field| !is_float(field));
        fields.filter(|&(tag, _)| tag == 8 && depth < DEEPEST).try_for_each(|(_, net)| self.net(net, depth + 1))
    }
}
