//! A plan as tables.

use std::fmt::Display;
use std::io::{self, Write};
use std::iter::once;

use indicatif::HumanBytes;

use super::{BodyReport, Report};
use crate::terminal::{counted, printable, write_table};

pub(super) fn write(out: &mut impl Write, report: &Report<'_>) -> io::Result<()> {
    let ops = counted(report.ops.len(), "op", "ops");
    let chains = counted(report.chains.len(), "chain", "chains");
    let copies = counted(report.copies.len(), "copy", "copies");
    writeln!(out, "{ops} in {chains} on {}, with {copies}\n", list(report.devices()))?;
    let rows = report.summary.iter().map(|part| {
        let weights = HumanBytes(part.weight_bytes as u64);
        [part.device.to_string(), part.ops.to_string(), part.steps.to_string(), weights.to_string()]
    });
    write_table(out, once(["device", "ops", "steps", "weights"].map(String::from)).chain(rows))?;
    writeln!(out)?;
    if let Some(time) = report.predicted {
        writeln!(out, "A run is predicted to take {time:.3?}, once the weights are on their devices.")?;
    }
    if let Some(rate) = report.predicted_runs_per_s {
        writeln!(out, "When runs overlap, {rate:.1} are predicted to end in each second.")?;
    }
    if report.predicted.is_some() || !report.notes.is_empty() {
        report.notes.iter().try_for_each(|note| writeln!(out, "{note}"))?;
        writeln!(out)?;
    }
    if let Some(note) = report.batching {
        writeln!(out, "{}\n", printable(note))?;
    }

    let header = ["op", "type", "waits for", "chain", "device", "why there", "writes", "reads"].map(String::from);
    let rows = report.ops.iter().zip(&report.parents).enumerate().map(|(index, (op, parents))| {
        [
            index.to_string(),
            op.op_type.to_string(),
            ranges(parents),
            list(op.chain),
            match op.start.zip(op.end) {
                Some((start, end)) => format!("{} at {start:.1?} for {:.1?}", op.device, end - start),
                None => op.device.to_string(),
            },
            op.reason.clone(),
            list(&op.outputs),
            list(&op.inputs),
        ]
    });
    write_table(out, once(header).chain(rows))?;

    writeln!(out)?;
    let chains = report.chains.iter().enumerate();
    let rows = chains.map(|(index, chain)| [index.to_string(), chain.device.to_string(), ranges(chain.ops)]);
    write_table(out, once(["chain", "device", "ops"].map(String::from)).chain(rows))?;

    if !report.copies.is_empty() {
        writeln!(out)?;
        let copies = report.copies.iter();
        let rows =
            copies.map(|copy| [copy.blob.into(), copy.from.to_string(), copy.to.to_string(), copy.reason.into()]);
        write_table(out, once(["copy of", "from", "to", "why"].map(String::from)).chain(rows))?;
    }
    for (title, remarks) in [("Bounces to the CPU in mid-run", &report.bounces), ("Not fused", &report.not_fused)] {
        if !remarks.is_empty() {
            writeln!(out, "\n{title}:")?;
            remarks.iter().try_for_each(|remark| writeln!(out, "  {}", printable(remark.why)))?;
        }
    }
    report.bodies.iter().try_for_each(|body| write_body(out, body))
}

fn write_body(out: &mut impl Write, body: &BodyReport<'_>) -> io::Result<()> {
    writeln!(out, "\n{}", printable(body.path))?;
    let rows = body.steps.iter().enumerate().map(|(index, step)| {
        let work = step.copy_to.map_or_else(|| list(&step.ops), |to| format!("copy to {to}"));
        [index.to_string(), work, step.device.to_string(), list(&step.outputs)]
    });
    write_table(out, once(["step", "ops", "device", "writes"].map(String::from)).chain(rows))
}

pub(super) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".into() } else { items.join(", ") }
}

/// Such as "0, 2, 3, 7-12".
fn ranges(indexes: &[usize]) -> String {
    list(indexes.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => list(run),
    }))
}
