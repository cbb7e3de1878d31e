//! Regular expressions as RE2 reads them, and `RegexFullMatch`.

use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input, MatchKind};
use ringmail_devices::{DType, Shape};

use crate::checks::bad_arg;
use crate::cpu::elementwise::produce;
use crate::facts::{Deduced, FactContext};
use crate::{ArgKind, Op, OpContext, OpResult, Registry, Schema};

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(1..=1, 1..=1).summary("Tells which strings match a regular expression as a whole.");
    registry.add("RegexFullMatch", schema.pure().required_arg("pattern", ArgKind::Text), |spec| {
        Pattern::new("pattern", spec.args.text("pattern")?.unwrap_or_default()).map(FullMatch)
    });
}

/// Finds the leftmost match, and of those the longest.
pub(super) struct Pattern {
    first: Regex,
    longest: Regex,
}

/// The same expression for a reader to whom `\d`, `\s`, `\w` and `\b` are about all of Unicode, and to whom `[`, `&` and `~`
/// mean something within a class. To RE2 the first are about ASCII, and the others are plain.
fn translated(expression: &str) -> String {
    let (mut result, mut rest, mut is_in_class) = (String::new(), expression, false);
    while let Some(next) = rest.chars().next() {
        let named_end = (is_in_class && rest.starts_with("[:")).then(|| rest.find(":]")).flatten();
        let len = match next {
            '\\' => 1 + rest[1..].chars().next().map_or(0, char::len_utf8),
            '[' if !is_in_class => ["[^]", "[]", "["].into_iter().find(|it| rest.starts_with(it)).map_or(1, str::len),
            _ => named_end.map_or(next.len_utf8(), |end| end + 2),
        };
        let (token, after) = rest.split_at(len);
        result += match token {
            r"\d" => "[0-9]",
            r"\D" => "[^0-9]",
            r"\s" => r"[\t\n\f\r ]",
            r"\S" => r"[^\t\n\f\r ]",
            r"\w" => "[0-9A-Za-z_]",
            r"\W" => "[^0-9A-Za-z_]",
            r"\b" => r"(?-u:\b)",
            r"\B" => r"(?-u:\B)",
            r"\<" | r"\>" => &token[1..],
            "[" if is_in_class => r"\[",
            "&" => r"\&",
            "~" => r"\~",
            other => other,
        };
        (is_in_class, rest) = (if is_in_class { token != "]" } else { next == '[' }, after);
    }
    result
}

impl Pattern {
    /// `name` is that of the argument.
    pub fn new(name: &str, expression: &str) -> OpResult<Pattern> {
        let build = |kind| {
            let built = Regex::builder().configure(Regex::config().match_kind(kind)).build(&translated(expression));
            built.map_err(|_| bad_arg(name, crate::Arg::from(expression), "a regular expression of moderate size"))
        };
        Ok(Pattern { first: build(MatchKind::LeftmostFirst)?, longest: build(MatchKind::All)? })
    }

    /// The end of the longest match that starts at `start`.
    fn end(&self, text: &str, start: usize) -> Option<usize> {
        self.longest.search_half(&Input::new(text).range(start..).anchored(Anchored::Yes)).map(|end| end.offset())
    }

    /// The first match at `from` or after it.
    pub fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        let start = self.first.search(&Input::new(text).range(from..))?.start();
        Some(start..self.end(text, start)?)
    }
}

struct FullMatch(Pattern);

impl Op for FullMatch {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        produce(cx, 0, &Shape::from_slice(cx.input_of(0, DType::String)?.shape()), |cx, output| {
            let mut meter = cx.stop().meter();
            for (matches, text) in output.iter_mut().zip(cx.slice::<String>(0)?) {
                meter.spend(100 + 10 * text.len())?;
                *matches = self.0.end(text, 0) == Some(text.len());
            }
            Ok(())
        })
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.require_type(0, DType::String)?;
        cx.set_pointwise(Some(DType::Bool))
    }
}

#[test]
fn a_pattern_means_what_it_does_to_re2() {
    let found =
        |expression, text: &'static str| Pattern::new("", expression).unwrap().find(text, 0).map(|at| &text[at]);
    assert_eq!(found("a|ab|abc?", "xabcd"), Some("abc"));
    assert_eq!(found(r"\b\w+\b", "été"), Some("t"));
    assert_eq!(found(r"[\d\s]+", "٣ 12x"), Some(" 12"));
    assert_eq!(found(r"[][&&[:upper:]]+", "a[&B]c"), Some("[&B]"));
    assert_eq!(found(r"\p{L}+", "1été"), Some("été"));
}
