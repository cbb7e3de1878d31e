//! `TfIdfVectorizer`.

use std::collections::HashMap;

use ringmail_devices::{DType, Shape};

use crate::checks::tables::{ABSENT, Table, check_len, required_list_arg, vec_arg};
use crate::checks::{bad_arg, bad_shape, choice_arg, count_arg, counts_arg};
use crate::cpu::elementwise::{for_each_row, produce};
use crate::facts::{Axis, Deduced, FactContext};
use crate::{ArgKind, Args, Op, OpContext, OpResult, Registry, Schema, Stop};

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(1..=1, 1..=1).summary("Counts and weighs the known n-grams in each row of tokens.").pure();
    let names = "min_gram_length max_gram_length max_skip_count mode ngram_counts ngram_indexes pool_int64s pool_strings \
        weights";
    let schema = names.split_whitespace().fold(schema, |schema, name| schema.arg(name, ArgKind::Any));
    registry.add("TfIdfVectorizer", schema, |spec| Ngrams::new(spec.args));
}

struct Ngrams {
    /// It gives each known token a number.
    tokens: Table,
    /// The n-grams as a tree: from a node and a token's number to the next node. The root is 0.
    edges: HashMap<[u32; 2], u32>,
    /// For each node, the output that counts the n-gram which ends there, and the n-gram's weight.
    columns: Vec<Option<(usize, f32)>>,
    longest: usize,
    most_skipped: usize,
    /// Whether an n-gram counts once however often it comes.
    counts_once: bool,
    width: usize,
}

impl Ngrams {
    fn new(args: &Args) -> OpResult<Ngrams> {
        let pool = required_list_arg(args, &["pool_strings", "pool_int64s"])?;
        let tokens = Table::new(&pool)?;
        let numbers = tokens.find_in(&pool, &crate::stop::Never)?;
        let shortest = count_arg(args, "min_gram_length", 1)?.unwrap_or(1);
        let longest = count_arg(args, "max_gram_length", shortest)?.unwrap_or(shortest);
        let starts = counts_arg(args, "ngram_counts")?.unwrap_or_default();
        let indexes = counts_arg(args, "ngram_indexes")?.unwrap_or_default();
        let width = indexes.iter().max().map_or(0, |most| most.saturating_add(1));
        let modes = [("TF", (false, false)), ("IDF", (true, true)), ("TFIDF", (false, true))];
        let (counts_once, is_weighted) = choice_arg(args, "mode", &modes)?;
        // There is one for each n-gram in the order of the pool, or none.
        let weights: Vec<f32> = if is_weighted { vec_arg(args, &["weights"])? } else { Vec::new() };
        check_len("weights", weights.len(), if weights.is_empty() { 0 } else { indexes.len() })?;

        let (mut edges, mut columns, mut listed) = (HashMap::new(), vec![None], 0);
        for (len, (at, &start)) in (1..).zip(starts.iter().enumerate()) {
            let grams = numbers.get(start..starts.get(at + 1).copied().unwrap_or(numbers.len()));
            let misfit = || bad_arg("ngram_counts", start, format_args!("the start of whole {len}-grams in the pool"));
            for gram in grams.filter(|grams| grams.len() % len == 0).ok_or_else(misfit)?.chunks(len) {
                let mut step = |node, &token| {
                    *edges.entry([node, token]).or_insert_with(|| {
                        columns.push(None);
                        columns.len() as u32 - 1
                    })
                };
                let node = gram.iter().fold(0, &mut step);
                let weight = weights.get(listed).copied().unwrap_or(1.0);
                columns[node as usize] =
                    indexes.get(listed).map(|&column| (column, weight)).filter(|_| len >= shortest);
                listed += 1;
            }
        }
        check_len("ngram_indexes", indexes.len(), listed)?;
        let most_skipped = count_arg(args, "max_skip_count", 0)?.unwrap_or(0);
        Ok(Ngrams { tokens, edges, columns, longest, most_skipped, counts_once, width })
    }

    fn count(&self, stop: &dyn Stop, row: &[u32], counts: &mut [f32]) -> OpResult {
        counts.fill(0.0);
        let mut meter = stop.meter();
        let most_skipped = if self.longest > 1 { self.most_skipped.min(row.len()) } else { 0 };
        for (skipped, start) in (0..=most_skipped).flat_map(|skipped| (0..row.len()).map(move |at| (skipped, at))) {
            let mut node = 0;
            for (len, &token) in (1..=self.longest).zip(row[start..].iter().step_by(skipped + 1)) {
                meter.spend(40)?;
                let Some(&next) = self.edges.get(&[node, token]).filter(|_| token != ABSENT) else { break };
                node = next;
                // A single token is the same whatever is skipped.
                if let Some((column, weight)) = self.columns[node as usize].filter(|_| len > 1 || skipped == 0) {
                    counts[column] = if self.counts_once { weight } else { counts[column] + weight };
                }
            }
        }
        Ok(())
    }
}

impl Op for Ngrams {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (shape, len) = match *cx.input(0)?.shape() {
            [] => (Shape::from_slice(&[self.width]), 1),
            [len] => (Shape::from_slice(&[self.width]), len),
            [rows, len] => (Shape::from_slice(&[rows, self.width]), len),
            ref other => return Err(bad_shape(0, other, "2 dimensions at most")),
        };
        let numbers = self.tokens.find(cx, cx.input(0)?)?;
        produce(cx, 0, &shape, |cx, output| {
            let stop = cx.stop();
            for_each_row(cx, output, self.width, |row, counts| self.count(stop, &numbers[row * len..][..len], counts))
        })
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.set_type(0, Some(DType::F32));
        cx.dtype(0).map_or(Ok(()), |dtype| self.tokens.check(dtype))?;
        match cx.all_axes(0)?[..] {
            [] | [_] => cx.set_axes(0, [Axis::mixed(self.width)]),
            [rows, _] => cx.set_axes(0, [rows, Axis::mixed(self.width)]),
            _ => Err(cx.misfit(0, "2 dimensions at most")),
        }
    }
}
