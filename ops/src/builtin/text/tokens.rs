//! Ops that cut each string into several: `StringSplit` and `Tokenizer`.

use ringmail_devices::{DType, Shape, Tensor, fallible};

use super::patterns::Pattern;
use crate::checks::count_arg;
use crate::checks::tables::{alloc_text, vec_arg};
use crate::facts::{Deduced, FactContext};
use crate::stop::Meter;
use crate::{ArgKind, Args, ContextInternals, Op, OpContext, OpError, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let split = Schema::new(1..=1, 1..=2).summary("Cuts each string at a delimiter, and counts the parts.").pure();
    registry.add("StringSplit", split.arg("delimiter", ArgKind::Text).arg("maxsplit", ArgKind::Int), |spec| {
        let most = spec.args.int("maxsplit")?.and_then(|cuts| usize::try_from(cuts).ok()).unwrap_or(usize::MAX);
        let rule = Rule::Delimiter(spec.args.text("delimiter")?.unwrap_or_default().into(), most);
        Ok(Cut { rule, least_chars: 0, has_marks: false, padding: String::new() })
    });
    let schema = Schema::new(1..=1, 1..=1).summary("Cuts each string into tokens, by regular expressions.").pure();
    let schema = schema.arg("separators", ArgKind::Any).arg("tokenexp", ArgKind::Text).arg("pad_value", ArgKind::Text);
    registry.add("Tokenizer", schema.arg("mark", ArgKind::Int).arg("mincharnum", ArgKind::Int), |spec| {
        Cut::tokenizer(spec.args)
    });
}

enum Rule {
    /// With the most cuts to make. An empty one stands for any run of spaces.
    Delimiter(String, usize),
    Characters,
    Matches(Pattern),
    /// Each cuts the tokens that those before it have left.
    Separators(Vec<Pattern>),
}

/// It gives the tokens along a new last axis, padded to the most that a string has, and how many each has.
struct Cut {
    rule: Rule,
    /// Shorter tokens are dropped.
    least_chars: usize,
    /// Whether a string's tokens come between the characters for the start and the end of a text.
    has_marks: bool,
    padding: String,
}

/// Where the character at `at` ends. At the end of the text that is beyond it.
fn after_char(text: &str, at: usize) -> usize {
    at + text[at..].chars().next().map_or(1, char::len_utf8)
}

impl Cut {
    fn tokenizer(args: &Args) -> OpResult<Cut> {
        let separators = vec_arg::<String>(args, &["separators"])?;
        let rule = match (&separators[..], args.text("tokenexp")?.unwrap_or_default()) {
            ([], "") => return Err(OpError::new("has neither `separators` nor `tokenexp`")),
            ([], ".") => Rule::Characters,
            ([only], _) if only.is_empty() => Rule::Characters,
            ([], expression) => Rule::Matches(Pattern::new("tokenexp", expression)?),
            (all, _) => Rule::Separators(all.iter().map(|it| Pattern::new("separators", it)).collect::<OpResult<_>>()?),
        };
        let (least_chars, has_marks) =
            (count_arg(args, "mincharnum", 1)?.unwrap_or(1), args.flag("mark")? == Some(true));
        Ok(Cut { rule, least_chars, has_marks, padding: args.text("pad_value")?.unwrap_or_default().into() })
    }

    fn is_long_enough(&self, token: &str) -> bool {
        token.chars().take(self.least_chars).count() == self.least_chars
    }

    fn separate<'a>(&self, pattern: &Pattern, texts: &[&'a str], meter: &mut Meter<'_>) -> OpResult<Vec<&'a str>> {
        let mut tokens = Vec::new();
        for text in texts {
            let mut start = 0;
            while start <= text.len() {
                meter.spend(200 + text.len() - start)?;
                let gap = pattern.find(text, start).unwrap_or(text.len()..text.len());
                fallible::extend(&mut tokens, Some(&text[start..gap.start]).filter(|it| self.is_long_enough(it)))?;
                start = if gap.is_empty() { after_char(text, gap.start) } else { gap.end };
            }
        }
        Ok(tokens)
    }

    /// Adds the tokens of `text`.
    fn cut<'a>(&self, text: &'a str, tokens: &mut Vec<&'a str>, meter: &mut Meter<'_>) -> OpResult {
        meter.spend(50 + 4 * text.len())?;
        match &self.rule {
            Rule::Delimiter(delimiter, most) if delimiter.is_empty() => {
                let (mut rest, mut cuts_left) = (text.trim_matches(' '), *most);
                while !rest.is_empty() {
                    let (token, after) = rest.split_once(' ').filter(|_| cuts_left > 0).unwrap_or((rest, ""));
                    fallible::push(tokens, token)?;
                    (rest, cuts_left) = (after.trim_start_matches(' '), cuts_left.saturating_sub(1));
                }
            }
            Rule::Delimiter(..) if text.is_empty() => {}
            Rule::Delimiter(delimiter, most) => {
                fallible::extend(tokens, text.splitn(most.saturating_add(1), delimiter))?
            }
            Rule::Characters => fallible::extend(tokens, text.split_inclusive(|_| true))?,
            Rule::Matches(pattern) => {
                let mut start = 0;
                while let Some(found) = (start <= text.len()).then(|| pattern.find(text, start)).flatten() {
                    meter.spend(200 + text.len() - start)?;
                    let token = Some(&text[found.clone()]).filter(|token| self.is_long_enough(token));
                    start = if token.is_some() { found.end } else { after_char(text, found.start) };
                    fallible::extend(tokens, token)?;
                }
            }
            Rule::Separators(patterns) => {
                let parts = patterns.iter().try_fold(vec![text], |parts, it| self.separate(it, &parts, meter))?;
                fallible::extend(tokens, parts)?;
            }
        }
        Ok(())
    }
}

impl Op for Cut {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (texts, mut meter) = (cx.slice::<String>(0)?, cx.stop().meter());
        let (mut tokens, mut counts) = (Vec::new(), fallible::with_capacity::<Vec<i64>>(texts.len())?);
        for text in texts {
            let before = tokens.len();
            self.cut(text, &mut tokens, &mut meter)?;
            counts.push((tokens.len() - before) as i64);
        }
        let most = counts.iter().copied().max().unwrap_or(0) as usize;
        let marks: [&[&str]; 2] = if self.has_marks && most > 0 { [&["\u{2}"], &["\u{3}"]] } else { [&[], &[]] };
        let (width, mut shape) = (most + 2 * marks[0].len(), Shape::from_slice(cx.input(0)?.shape()));
        shape.push(width);
        // The tokens together are no longer than the input.
        let bytes = tokens.iter().map(|token| token.len()).sum();
        cx.host().memory().tensor_limit().check_scratch("the tokens", bytes)?;
        let (mut output, mut tokens) = (alloc_text(cx, &shape, self.padding.len())?, tokens.into_iter());
        for (row, &count) in output.as_mut_slice::<String>()?.chunks_mut(width.max(1)).zip(&counts) {
            let own =
                marks[0].iter().copied().chain(tokens.by_ref().take(count as usize)).chain(marks[1].iter().copied());
            for (text, token) in row.iter_mut().zip(own.chain(std::iter::repeat(&*self.padding))) {
                meter.spend(50 + token.len())?;
                *text = fallible::string(token)?;
            }
        }
        let counts = Tensor::new(&shape[..shape.len() - 1], counts)?;
        cx.set_output(0, output);
        cx.set_output(1, counts);
        Ok(())
    }

    /// The padding depends on every string, so no axis keeps its rows apart.
    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, cx.require_type(0, DType::String)?);
        cx.set_type(1, Some(DType::I64));
        let mut axes = cx.all_axes(0)?;
        cx.set_axes(1, axes.clone())?;
        axes.mix_from(0);
        axes.push(cx.computed());
        cx.set_axes(0, axes)
    }
}
