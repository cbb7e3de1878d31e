//! `ringmail plan`.

mod dot;
mod layout;
mod svg;
mod text;

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;

use ringmail::{Device, Load, Plan, PlannedBody, PlannedCopy};
use serde::Serialize;

use crate::failure::Outcome;
use crate::flags::PlanFlags;
use crate::load::load_with;
use crate::terminal::{micros, printable, write_json};

pub fn plan(flags: &PlanFlags, out: &mut impl Write) -> Outcome {
    let (_engine, _, plan) = load_with(&flags.load, None, false, &[], Load::plan)?;
    let report = Report::new(&plan);
    Ok(match flags {
        PlanFlags { json: true, .. } => write_json(out, &report),
        PlanFlags { dot: true, .. } => dot::write(out, &report),
        PlanFlags { svg: true, .. } => svg::write(out, &report),
        _ => text::write(out, &report),
    }?)
}

/// What every format shows. Its fields are the JSON keys.
#[derive(Serialize)]
struct Report<'a> {
    summary: Vec<DeviceReport>,
    parents: Vec<Vec<usize>>,
    chains: Vec<ChainReport<'a>>,
    copies: Vec<CopyReport<'a>>,
    ops: Vec<OpReport<'a>>,
    bodies: Vec<BodyReport<'a>>,
    #[serde(rename = "predicted_us", serialize_with = "as_micros")]
    predicted: Option<Duration>,
    predicted_runs_per_s: Option<f64>,
    predicted_bytes: std::collections::BTreeMap<String, usize>,
    notes: Vec<&'a str>,
    batching: Option<&'a str>,
    not_fused: Vec<Remark<'a>>,
    bounces: Vec<Remark<'a>>,
}

#[derive(Serialize)]
struct Remark<'a> {
    op: usize,
    why: &'a str,
}

#[derive(Serialize)]
struct DeviceReport {
    device: Device,
    ops: usize,
    steps: usize,
    weight_bytes: usize,
}

#[derive(Serialize)]
struct BodyReport<'a> {
    op: usize,
    path: &'a str,
    steps: Vec<StepReport<'a>>,
}

#[derive(Serialize)]
struct StepReport<'a> {
    device: Device,
    ops: Vec<&'a str>,
    copy_to: Option<Device>,
    outputs: Vec<&'a str>,
}

impl<'a> BodyReport<'a> {
    fn new(body: PlannedBody<'a>) -> BodyReport<'a> {
        let steps = body.steps().map(|step| StepReport {
            device: step.device(),
            ops: step.op_types().collect(),
            copy_to: step.copies_to(),
            outputs: step.outputs().collect(),
        });
        BodyReport { op: body.op(), path: body.path(), steps: steps.collect() }
    }
}

#[derive(Serialize)]
struct OpReport<'a> {
    #[serde(rename = "type")]
    op_type: &'a str,
    name: &'a str,
    inputs: Vec<&'a str>,
    outputs: Vec<&'a str>,
    device: Device,
    reason: String,
    /// `None` for an op that is folded or dropped.
    chain: Option<usize>,
    #[serde(rename = "predicted_start_us", serialize_with = "as_micros", skip_serializing_if = "Option::is_none")]
    start: Option<Duration>,
    #[serde(rename = "predicted_end_us", serialize_with = "as_micros", skip_serializing_if = "Option::is_none")]
    end: Option<Duration>,
}

#[derive(Serialize)]
struct ChainReport<'a> {
    device: Device,
    ops: &'a [usize],
}

#[derive(Serialize)]
struct CopyReport<'a> {
    blob: &'a str,
    from: Device,
    to: Device,
    reason: &'a str,
}

fn as_micros<S: serde::Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(micros).serialize(serializer)
}

impl<'a> Report<'a> {
    fn new(plan: &'a Plan) -> Report<'a> {
        let mut chain_of = vec![None; plan.ops().len()];
        for (index, chain) in plan.chains().enumerate() {
            chain.ops().iter().for_each(|&op| chain_of[op] = Some(index));
        }
        let ops = plan.ops().zip(chain_of).map(|(op, chain)| OpReport {
            op_type: op.op_type(),
            name: op.name(),
            inputs: op.inputs().collect(),
            outputs: op.outputs().collect(),
            device: op.device(),
            reason: op.reason(),
            chain,
            start: op.predicted_span().map(|span| span.start),
            end: op.predicted_span().map(|span| span.end),
        });
        let copy = |copy: PlannedCopy<'a>| CopyReport {
            blob: copy.blob(),
            from: copy.from(),
            to: copy.to(),
            reason: copy.reason(),
        };
        let summary = plan.summary().iter().map(|part| DeviceReport {
            device: part.device,
            ops: part.ops,
            steps: part.steps,
            weight_bytes: part.weight_bytes,
        });
        Report {
            summary: summary.collect(),
            bodies: plan.bodies().map(BodyReport::new).collect(),
            parents: (0..ops.len()).map(|op| plan.parents(op).collect()).collect(),
            chains: plan.chains().map(|chain| ChainReport { device: chain.device(), ops: chain.ops() }).collect(),
            not_fused: plan.near_misses().map(|(op, why)| Remark { op, why }).collect(),
            bounces: plan.bounces().map(|(op, why)| Remark { op, why }).collect(),
            copies: plan.copies().map(copy).collect(),
            ops: ops.collect(),
            predicted: plan.predicted_time(),
            predicted_runs_per_s: plan.predicted_runs_per_s(),
            predicted_bytes: plan.predicted_memory().map(|(device, bytes)| (device.to_string(), bytes)).collect(),
            notes: plan.notes().collect(),
            batching: plan.batching_note(),
        }
    }

    /// The devices that run an op, the CPU first.
    fn devices(&self) -> BTreeSet<Device> {
        self.ops.iter().map(|op| op.device).collect()
    }

    /// Each wait as (parent, child), with its kind.
    fn edges(&self) -> impl Iterator<Item = (usize, usize, Edge)> {
        let pairs = self
            .parents
            .iter()
            .enumerate()
            .flat_map(|(child, parents)| parents.iter().map(move |&parent| (parent, child)));
        pairs.map(|(parent, child)| {
            let (from, to) = (&self.ops[parent], &self.ops[child]);
            let edge = match (from.device == to.device, from.chain.is_some() && from.chain == to.chain) {
                (false, _) => Edge::BetweenDevices,
                (true, true) => Edge::InChain,
                (true, false) => Edge::BetweenChains,
            };
            (parent, child, edge)
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    InChain,
    BetweenChains,
    BetweenDevices,
}

impl Edge {
    fn colour(self) -> &'static str {
        match self {
            Edge::InChain => "#24292f",
            Edge::BetweenChains => "#8c959f",
            Edge::BetweenDevices => "#cf222e",
        }
    }
}

impl OpReport<'_> {
    fn chain_in_words(&self) -> String {
        self.chain.map_or("no chain".into(), |chain| format!("chain {chain}"))
    }

    /// The two lines in an op's box: its index and type, then its name or else its first output.
    fn caption(&self, index: usize) -> [String; 2] {
        const LONGEST: usize = 32;
        let name = self.outputs.first().filter(|_| self.name.is_empty()).unwrap_or(&self.name);
        [format!("{index} {}", self.op_type).as_str(), name].map(|line| {
            let line = printable(line);
            // The end of a long name usually says more than its start.
            match line.char_indices().nth_back(LONGEST) {
                Some((at, cut)) => format!("…{}", &line[at + cut.len_utf8()..]),
                None => line.into_owned(),
            }
        })
    }
}

/// The background of a device's ops.
fn fill(device: Device) -> &'static str {
    const GPUS: [&str; 8] = ["#b6e3ff", "#aceebb", "#ffd8b5", "#ecd8ff", "#fae17d", "#ffd3eb", "#b0efe8", "#ffcecb"];
    device.gpu_index().map_or("#eef1f4", |index| GPUS[index as usize % GPUS.len()])
}
