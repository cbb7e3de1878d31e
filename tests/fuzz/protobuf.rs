//! Changes any binary protobuf message field by field, and keeps the lengths around the change right.

use std::collections::BTreeMap;

use crate::dice::Dice;
use crate::nets::writer::message;

#[derive(Clone, Debug, PartialEq, PartialOrd, Eq, Ord)]
enum Content {
    Varint(u64),
    /// Four or eight bytes.
    Fixed(Vec<u8>),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

type Field = (u64, Content);

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let len = rest.iter().take(10).position(|&byte| byte < 0x80)? + 1;
    Some(rest.split_off(..len)?.iter().rev().fold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f)))
}

/// With no schema at hand, whatever parses as a message and is not text is taken for one.
fn parse(mut rest: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let key = varint(&mut rest).filter(|key| (1..32).contains(&(key >> 3)))?;
        let content = match key & 7 {
            0 => Content::Varint(varint(&mut rest)?),
            1 => Content::Fixed(rest.split_off(..8)?.into()),
            5 => Content::Fixed(rest.split_off(..4)?.into()),
            2 => {
                let len = varint(&mut rest)? as usize;
                let bytes = rest.split_off(..len)?;
                let inner = (!bytes.iter().all(u8::is_ascii_graphic)).then(|| parse(bytes)).flatten();
                inner.filter(|inner| encode(inner) == bytes).map_or(Content::Bytes(bytes.into()), Content::Message)
            }
            _ => return None,
        };
        fields.push((key >> 3, content));
    }
    Some(fields)
}

fn encode(fields: &[Field]) -> Vec<u8> {
    let add = |so_far: crate::nets::writer::Message, (number, content): &Field| match content {
        Content::Varint(value) => so_far.int(*number, *value as i64),
        Content::Fixed(bytes) => {
            let mut longer = so_far.varint(number << 3 | if bytes.len() == 4 { 5 } else { 1 });
            longer.0.extend(bytes);
            longer
        }
        Content::Bytes(bytes) => so_far.with(*number, bytes),
        Content::Message(fields) => so_far.with(*number, encode(fields)),
    };
    fields.iter().fold(message(), add).0
}

/// The numbers of a field and of the two around it, which mostly tell its type.
type Kind = [u64; 3];

/// Visits each field with its kind and the indexes that lead to it.
fn walk<'a>(
    fields: &'a [Field],
    outer: Kind,
    path: &mut Vec<usize>,
    visit: &mut impl FnMut(Kind, &[usize], &'a Content),
) {
    for (index, (number, content)) in fields.iter().enumerate() {
        let kind = [outer[1], outer[2], *number];
        path.push(index);
        visit(kind, path, content);
        if let Content::Message(inner) = content {
            walk(inner, kind, path, visit);
        }
        path.pop();
    }
}

/// What the samples of one format have to lend each other.
pub struct Mutator(BTreeMap<Kind, Vec<Content>>);

impl Mutator {
    pub fn new<'a>(samples: impl IntoIterator<Item = &'a [u8]>) -> Mutator {
        let mut lent = BTreeMap::<_, Vec<_>>::new();
        for fields in samples.into_iter().filter_map(parse) {
            let keep = &mut |kind, _: &[usize], content: &Content| lent.entry(kind).or_default().push(content.clone());
            walk(&fields, [0; 3], &mut Vec::new(), keep);
        }
        Mutator(lent)
    }

    pub fn mutate(&self, bytes: &[u8], dice: &mut Dice) -> Vec<u8> {
        let mut fields = parse(bytes).unwrap_or_default();
        (0..dice.changes()).for_each(|_| self.change(&mut fields, dice));
        let mut bytes = encode(&fields);
        if dice.one_in(12) {
            dice.damage(&mut bytes);
        }
        bytes
    }

    fn change(&self, fields: &mut Vec<Field>, dice: &mut Dice) {
        let mut places = Vec::new();
        walk(fields, [0; 3], &mut Vec::new(), &mut |kind, path, content| places.push((kind, path.to_vec(), content)));
        if places.is_empty() {
            return;
        }
        // A changed name mostly gets a file refused at once, so numbers go first.
        let is_numeric = |content: &Content| match content {
            Content::Bytes(bytes) => !bytes.iter().all(u8::is_ascii_graphic),
            other => !matches!(other, Content::Message(_)),
        };
        let picks = [(); 3].map(|()| dice.pick(&places));
        let (kind, path, _) = picks.into_iter().find(|place| is_numeric(place.2)).unwrap_or(picks[0]).clone();
        let alike: Vec<_> = places.iter().filter(|place| place.0 == kind).collect();
        let near = dice.pick(&alike).2.clone();
        let lent = self.0.get(&kind).map_or(&near, |lent| dice.pick(lent)).clone();

        let (&index, outer) = path.split_last().unwrap();
        let siblings = outer.iter().fold(fields, |fields, &index| match &mut fields[index].1 {
            Content::Message(inner) => inner,
            _ => unreachable!("only a message has fields"),
        });
        let (number, is_numeric) = (siblings[index].0, is_numeric(&siblings[index].1));
        match (dice.below(12), &mut siblings[index].1) {
            (0, _) => drop(siblings.remove(index)),
            (1, _) => siblings.insert(index, (number, near)),
            (2, _) => siblings.insert(index, (number, lent)),
            (3, content) => *content = lent,
            (_, Content::Varint(value)) => *value = dice.integer(*value as i64) as u64,
            (_, Content::Fixed(bytes)) => dice.change_number(bytes, 8),
            (roll, Content::Bytes(bytes)) if is_numeric => dice.change_number(bytes, if roll < 6 { 4 } else { 8 }),
            (4, Content::Bytes(bytes)) => bytes.clear(),
            (roll, content) => *content = if roll < 9 { near } else { lent },
        }
    }
}
