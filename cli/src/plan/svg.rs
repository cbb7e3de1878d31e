//! A plan as a drawing.

use std::io::{self, Write};

use super::layout::{Layout, Node};
use super::text::list;
use super::{Edge, Report, fill};
use crate::terminal::printable;

const MARGIN: f64 = 16.0;
const BOX_HEIGHT: f64 = 36.0;
/// The width of a character of the 11-pixel monospace font.
const CHAR_WIDTH: f64 = 6.7;
const LEGEND_LINE: f64 = 22.0;
const LEGEND_WIDTH: f64 = 480.0;
const DEVICES_PER_LINE: usize = 6;
const EDGES: [(Edge, &str); 3] =
    [(Edge::InChain, "in a chain"), (Edge::BetweenChains, "between chains"), (Edge::BetweenDevices, "between devices")];

pub(super) fn write(out: &mut impl Write, report: &Report<'_>) -> io::Result<()> {
    let captions: Vec<_> = report.ops.iter().enumerate().map(|(index, op)| op.caption(index)).collect();
    let widths: Vec<_> = captions.iter().map(|[title, name]| text_width(title).max(text_width(name)) + 16.0).collect();
    let layout = Layout::new(&report.parents, &widths);
    // Edges in a wide drawing need more height to be told apart.
    let drawing = Drawing { report, pitch: BOX_HEIGHT + (layout.width / 30.0).clamp(24.0, 160.0).round(), layout };

    let legend_height = LEGEND_LINE * (2 + report.devices().len().div_ceil(DEVICES_PER_LINE)) as f64;
    let width = drawing.layout.width.max(LEGEND_WIDTH) + 2.0 * MARGIN;
    let height = legend_height + drawing.layout.rows as f64 * drawing.pitch + MARGIN;
    let size = format!(r#"width="{width:.0}" height="{height:.0}""#);
    write!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0} {height:.0}""#)?;
    writeln!(out, r#" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="11">"#)?;
    writeln!(out, r#"<rect {size} fill="white"/>"#)?;
    write_legend(out, report)?;
    let left = (width - drawing.layout.width) / 2.0;
    writeln!(out, r#"<g transform="translate({left:.0} {:.0})" text-anchor="middle">"#, MARGIN + legend_height)?;
    drawing.write_edges(out)?;
    for (index, (caption, width)) in captions.iter().zip(widths).enumerate() {
        drawing.write_op(out, index, caption, width)?;
    }
    writeln!(out, "</g>\n</svg>")
}

fn write_legend(out: &mut impl Write, report: &Report<'_>) -> io::Result<()> {
    for (index, (edge, meaning)) in EDGES.into_iter().enumerate() {
        let (x, y) = (MARGIN + index as f64 * LEGEND_WIDTH / 3.0, MARGIN + 6.0);
        write!(out, r#"<path d="M{x} {y}h24" {}/>"#, stroke(edge))?;
        writeln!(out, r#"<text x="{}" y="{}">{meaning}</text>"#, x + 30.0, y + 4.0)?;
    }
    for (index, device) in report.devices().into_iter().enumerate() {
        let x = MARGIN + (index % DEVICES_PER_LINE) as f64 * LEGEND_WIDTH / DEVICES_PER_LINE as f64;
        let y = MARGIN + (1 + index / DEVICES_PER_LINE) as f64 * LEGEND_LINE;
        write!(out, r#"<rect x="{x}" y="{y}" width="24" height="12" rx="3" fill="{}" stroke="gray"/>"#, fill(device))?;
        writeln!(out, r#"<text x="{}" y="{}">{device}</text>"#, x + 30.0, y + 10.0)?;
    }
    Ok(())
}

struct Drawing<'a> {
    report: &'a Report<'a>,
    layout: Layout,
    /// From the top of one row to the top of the next.
    pitch: f64,
}

impl Drawing<'_> {
    fn top(&self, node: &Node) -> f64 {
        node.row as f64 * self.pitch
    }

    /// A curve from the bottom of one node to the top of another.
    fn curve(&self, from: &Node, to: &Node) -> String {
        let (start, end) = (self.top(from) + BOX_HEIGHT, self.top(to));
        format!("M{0:.0} {start}C{0:.0} {2} {1:.0} {2} {1:.0} {end}", from.x, to.x, (start + end) / 2.0)
    }

    fn write_edges(&self, out: &mut impl Write) -> io::Result<()> {
        let edges: Vec<_> = self.report.edges().collect();
        // A trunk looks like the edge that it is longest for.
        let mut trunks = vec![(0, Edge::InChain); self.report.ops.len()];
        for &(parent, child, edge) in &edges {
            if self.layout.op(child).row > trunks[parent].0 {
                trunks[parent] = (self.layout.op(child).row, edge);
            }
        }
        for (kind, _) in EDGES {
            writeln!(out, r#"<g fill="none" {}>"#, stroke(kind))?;
            for op in (0..trunks.len()).filter(|&op| trunks[op].1 == kind && !self.layout.trunk(op).is_empty()) {
                write!(out, r#"<path d=""#)?;
                let mut upper = self.layout.op(op);
                for waypoint in self.layout.trunk(op) {
                    write!(out, "{}v{BOX_HEIGHT}", self.curve(upper, waypoint))?;
                    upper = waypoint;
                }
                writeln!(out, r#""/>"#)?;
            }
            for &(parent, child, _) in edges.iter().filter(|(_, _, edge)| *edge == kind) {
                let curve = self.curve(self.layout.edge_start(parent, child), self.layout.op(child));
                writeln!(out, r#"<path d="{curve}"/>"#)?;
            }
            writeln!(out, "</g>")?;
        }
        Ok(())
    }

    fn write_op(&self, out: &mut impl Write, index: usize, [title, name]: &[String; 2], width: f64) -> io::Result<()> {
        let (op, node) = (&self.report.ops[index], self.layout.op(index));
        let tooltip = [
            format!("op {index} ({}) {}", op.op_type, op.name),
            format!("reads {}", list(&op.inputs)),
            format!("writes {}", list(&op.outputs)),
            format!("{} on {}: {}", op.chain_in_words(), op.device, op.reason),
        ];
        let tooltip = tooltip.map(|line| escaped(&printable(&line))).join("\n");
        write!(out, r#"<g transform="translate({:.0} {})"><title>{tooltip}</title>"#, node.x, self.top(node))?;
        write!(out, r#"<rect x="{:.0}" width="{width:.0}" height="{BOX_HEIGHT}" rx="5""#, -width / 2.0)?;
        write!(out, r#" fill="{}" stroke="gray"/>"#, fill(op.device))?;
        writeln!(
            out,
            r#"<text y="15" font-weight="bold">{}</text><text y="29">{}</text></g>"#,
            escaped(title),
            escaped(name)
        )
    }
}

fn stroke(edge: Edge) -> String {
    let style = match edge {
        Edge::InChain => r#"stroke-width="2.2""#,
        Edge::BetweenChains => r#"stroke-width="1.2""#,
        Edge::BetweenDevices => r#"stroke-width="1.5" stroke-dasharray="5 3""#,
    };
    format!(r#"stroke="{}" {style}"#, edge.colour())
}

/// East Asian scripts and emoji, which start at U+2E80, take two cells.
fn text_width(text: &str) -> f64 {
    text.chars().map(|c| if c < '\u{2e80}' { CHAR_WIDTH } else { 2.0 * CHAR_WIDTH }).sum()
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
