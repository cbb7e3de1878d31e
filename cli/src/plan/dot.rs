//! A plan as a graph for Graphviz.

use std::io::{self, Write};

use super::{Edge, Report, fill};

pub(super) fn write(out: &mut impl Write, report: &Report<'_>) -> io::Result<()> {
    writeln!(out, "digraph plan {{")?;
    writeln!(out, r#"  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];"#)?;
    for (index, op) in report.ops.iter().enumerate() {
        let [title, name] = op.caption(index).map(|line| escaped(&line));
        let (device, chain, colour) = (op.device, op.chain_in_words(), fill(op.device));
        writeln!(out, r#"  op{index} [label="{title}\n{name}\n{device}, {chain}", fillcolor="{colour}"];"#)?;
    }
    for (parent, child, edge) in report.edges() {
        let style = match edge {
            Edge::InChain => "bold",
            Edge::BetweenChains => "solid",
            Edge::BetweenDevices => "dashed",
        };
        writeln!(out, r#"  op{parent} -> op{child} [color="{}", style={style}];"#, edge.colour())?;
    }
    writeln!(out, "}}")
}

/// Graphviz expands both backslash escapes and HTML entities in a label.
fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;")
}
