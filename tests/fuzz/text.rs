//! Changes text token by token. It suits protobuf's text format, JSON, TOML and the header of an array alike.

use std::collections::BTreeMap;

use crate::dice::Dice;

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.+-".contains(&byte) || !byte.is_ascii()
}

/// Words, quoted strings, runs of spaces, and other single characters.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(&first) = text.as_bytes().first() {
        let run = |is_part: fn(u8) -> bool| text.bytes().take_while(|&byte| is_part(byte)).count();
        let len = match first {
            b'"' | b'\'' => text[1..].find(char::from(first)).map_or(1, |end| end + 2),
            _ => run(is_word).max(run(|byte| byte.is_ascii_whitespace())).max(1),
        };
        tokens.push(&text[..len]);
        text = &text[len..];
    }
    tokens
}

fn is_value(token: &str) -> bool {
    token.bytes().next().is_some_and(|byte| is_word(byte) || b"\"'".contains(&byte))
}

/// Each value's place, after its key. The values of a list share the key of the list.
fn values<'a>(tokens: &[&'a str]) -> Vec<(&'a str, usize)> {
    let (mut key, mut values) = ("", Vec::new());
    for (at, &token) in tokens.iter().enumerate().filter(|(_, token)| is_value(token)) {
        match tokens[at + 1..].iter().find(|next| !next.trim().is_empty()) {
            Some(&(":" | "=" | "{")) => key = token,
            _ => values.push((key, at)),
        }
    }
    values
}

/// Each stretch in braces, with the word before it, and each line.
fn groups<'a>(tokens: &[&'a str]) -> Vec<(&'a str, std::ops::Range<usize>)> {
    let (mut open, mut groups, mut line) = (Vec::new(), Vec::new(), 0);
    for (at, &token) in tokens.iter().enumerate() {
        match token {
            "{" => open.push(if at >= 2 && tokens[at - 1] == " " && is_value(tokens[at - 2]) { at - 2 } else { at }),
            "}" => groups.extend(
                open.pop().map(|start| (tokens[start], start..at + 1 + usize::from(tokens.get(at + 1) == Some(&",")))),
            ),
            _ if token.contains('\n') => {
                let is_plain = !tokens[line..at].iter().any(|token| ["{", "}"].contains(token));
                groups.extend(is_plain.then_some(("", line..at + 1)));
                line = at + 1;
            }
            _ => {}
        }
    }
    groups
}

/// What the samples of one format have to lend each other.
#[derive(Default)]
pub struct Mutator {
    values: BTreeMap<String, Vec<String>>,
    groups: BTreeMap<String, Vec<String>>,
}

impl Mutator {
    pub fn new<'a>(samples: impl IntoIterator<Item = &'a str>) -> Mutator {
        let mut mutator = Mutator::default();
        for tokens in samples.into_iter().map(tokens) {
            for (key, at) in values(&tokens) {
                mutator.values.entry(key.into()).or_default().push(tokens[at].into());
            }
            for (key, range) in groups(&tokens) {
                mutator.groups.entry(key.into()).or_default().push(tokens[range].concat());
            }
        }
        for list in mutator.values.values_mut().chain(mutator.groups.values_mut()) {
            list.sort();
            list.dedup();
        }
        mutator
    }

    pub fn mutate(&self, text: &str, dice: &mut Dice) -> String {
        (0..dice.changes()).fold(text.into(), |text, _| self.change(&text, dice))
    }

    fn change(&self, text: &str, dice: &mut Dice) -> String {
        let tokens = tokens(text);
        let (values, groups) = (values(&tokens), groups(&tokens));
        let (range, new) = if !groups.is_empty() && dice.one_in(4) {
            let (key, range) = dice.pick(&groups).clone();
            let old = tokens[range.clone()].concat();
            let lent = self.groups.get(key).map_or("", |lent| dice.pick(lent).as_str());
            let new = match dice.below(5) {
                0 => String::new(),
                1 => old.repeat(2),
                2 => format!("{}{old}", tokens[dice.pick(&groups).1.clone()].concat()),
                3 => format!("{old} {lent}"),
                _ => lent.into(),
            };
            (range, new)
        } else if !values.is_empty() {
            // Numbers first, and every key alike, however long its lists are.
            let is_number = |&(_, at): &(&str, usize)| tokens[at].parse::<f64>().is_ok();
            let picks = [*dice.pick(&values), *dice.pick(&values)];
            let (key, at) = picks.into_iter().find(is_number).unwrap_or(picks[0]);
            let alike: Vec<_> = values.iter().filter(|(other, _)| *other == key).map(|&(_, at)| tokens[at]).collect();
            (at..at + 1, self.other_value(key, tokens[at], &alike, dice))
        } else {
            (0..0, String::new())
        };
        [tokens[..range.start].concat(), new, tokens[range.end..].concat()].concat()
    }

    fn other_value(&self, key: &str, old: &str, alike: &[&str], dice: &mut Dice) -> String {
        const ODD: [&str; 14] = [
            "\"\"",
            "'é'",
            r#""\u0000""#,
            r#""\377""#,
            r#""\ud800""#,
            "[]",
            "{}",
            "null",
            "true",
            "0x7f",
            "1e999",
            "-0",
            "18446744073709551615",
            "99999999999999999999",
        ];
        match (old.parse::<i64>(), old.parse::<f64>(), dice.below(12)) {
            (.., 0) => dice.pick(&ODD).to_string(),
            (Ok(old), ..) => dice.integer(old).to_string(),
            (_, Ok(_), _) => format!("{:?}", dice.float()).to_lowercase(),
            (.., 1..6) => dice.pick(alike).to_string(),
            _ => self.values.get(key).map_or(old, |lent| dice.pick(lent).as_str()).into(),
        }
    }
}

/// Text as it may reach a reader: mostly whole, and sometimes damaged or in another encoding.
pub fn as_saved(text: String, dice: &mut Dice) -> Vec<u8> {
    let mut bytes = match dice.below(30) {
        0 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        _ => text.into_bytes(),
    };
    if dice.one_in(8) {
        dice.damage(&mut bytes);
    }
    bytes
}
