//! Why a run took the time it did.

mod findings;
mod load;
mod nets;
pub(crate) mod page;
mod path;
mod replay;
mod requests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

pub use findings::{DeviceLoad, Gap, NetOverview, OpGroup, Overview, PathPart, PathStep, Report, ReusedName};
pub(crate) use nets::Nets;
use path::Path;
use requests::Requests;
use ringmail_trace::{Node, NodeKind, Recording, RunRecord, WaitKind};

pub(crate) fn analyse(recording: &Recording, run: &RunRecord) -> Report {
    let (requests, nets) = (Requests::of(recording), Nets::of(recording));
    let (path, family) = (Path::of(recording, &requests, &nets, run), requests.family(run));
    let critical = path::critical_spans(run).into_iter().map(|(_, span)| run.node(span)).filter(|node| !node.is_copy());
    let mut critical_path: Vec<usize> = critical.flat_map(|node| node.ops.iter().copied()).collect();
    // The ops of a branch all count as their `If`.
    critical_path.dedup();

    let makespan = Duration::from_nanos(run.end - run.asked);
    let replay = |workers, keeps_reuse| replay::time(run, workers, keeps_reuse).min(makespan);
    let (as_it_was, unhindered) = (replay(run.net.workers, true), replay(usize::MAX, true));
    // A replay leaves out hand-overs, which more workers would not shorten, and other runs, which they would make room for.
    let queued_on_cpu = |is_counted: &dyn Fn(&RunRecord) -> bool| -> Duration {
        let steps = path.steps.iter().zip(&path.spans).filter(|(_, (own, _))| is_counted(own));
        steps.filter(|(step, _)| step.device.gpu_index().is_none()).map(|(step, _)| step.gap.busy_device).sum()
    };
    let workers_save = as_it_was.saturating_sub(unhindered).max(queued_on_cpu(&|_| true));
    // It also takes an op's wait for inner runs to be as long as it was.
    let least = unhindered.saturating_sub(queued_on_cpu(&|own| own.id != run.id));
    Report {
        net: nets.name_of(run).into(),
        run: run.number,
        id: run.id,
        error: run.error.clone(),
        makespan,
        critical_path,
        working: path.steps.iter().map(|step| step.duration).sum(),
        gaps: path.gaps,
        devices: load::of(&family, run.net.workers, makespan),
        op_types: groups(&family, &requests, &path, |node| Some(node.op_type.clone())),
        shards: groups(&family, &requests, &path, |node| node.shard.map(|shard| shard.to_string())),
        parts: path.parts(),
        path: path.steps,
        workers: run.net.workers,
        best_time: (makespan - workers_save).max(least),
        renaming_saves: as_it_was.saturating_sub(replay(run.net.workers, false)),
        reused_names: reused_names(run),
        trace: overview(recording, &nets, run),
    }
}

fn groups(
    runs: &[&RunRecord],
    requests: &Requests<'_>,
    path: &Path<'_>,
    key: impl Fn(&Node) -> Option<String>,
) -> Vec<OpGroup> {
    let mut groups = BTreeMap::new();
    for (run, span) in runs.iter().flat_map(|run| run.spans.iter().map(move |span| (run, span))) {
        let Some(name) = key(run.node(span)).filter(|_| !run.node(span).is_copy()) else { continue };
        let new =
            |name: &String| OpGroup { name: name.clone(), count: 0, total: Duration::ZERO, on_path: Duration::ZERO };
        let group = groups.entry(name).or_insert_with_key(new);
        group.count += 1;
        group.total = group.total.saturating_add(Duration::from_nanos(requests.own_time(run, span)));
    }
    for (step, (run, span)) in path.steps.iter().zip(&path.spans) {
        if let Some(group) = span.and_then(|span| key(run.node(span))).and_then(|name| groups.get_mut(&name)) {
            group.on_path += step.duration;
        }
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.total));
    groups
}

fn reused_names(run: &RunRecord) -> Vec<ReusedName> {
    let (sources, mut reused) = (run.sources(), Vec::new());
    for span in run.spans.iter().filter(|span| run.node(span).kind == NodeKind::Op) {
        let Some((wait, source)) = sources.last(span.step).filter(|(wait, _)| wait.kind == WaitKind::Reuse) else {
            continue;
        };
        let needed = sources.of(span.step).filter(|(wait, _)| wait.kind != WaitKind::Reuse);
        let could_start = needed.map(|(_, source)| source.end).fold(run.start, u64::max);
        reused.push(ReusedName {
            blob: wait.blob.clone(),
            op: run.node(span).ops.first().copied(),
            waited_for: run.net.steps[wait.step].ops.last().copied(),
            delay: Duration::from_nanos(source.end.saturating_sub(could_start)),
        });
    }
    reused.sort_by_key(|wait| Reverse(wait.delay));
    reused
}

fn overview<'a>(recording: &Recording, nets: &Nets<'a>, reported: &'a RunRecord) -> Overview {
    let runs: Vec<&RunRecord> = recording.runs.iter().map(|run| &**run).collect();
    let ends = runs.iter().map(|run| run.asked).min().zip(runs.iter().map(|run| run.end).max());
    let span = Duration::from_nanos(ends.map_or(0, |(first, last)| last - first));
    let devices = load::of(&runs, recording.workers, span);
    let mut gpus = devices.iter().filter_map(|load| load.device.gpu_index());
    Overview {
        runs: runs.len(),
        failed_runs: runs.iter().filter(|run| run.error.is_some()).count(),
        median: nets.find(reported).map_or(Duration::ZERO, |net| net.median),
        nets: nets.list(),
        span,
        dropped_events: recording.dropped_events,
        simulated: recording.virtual_time || gpus.any(|index| (index as usize) < recording.simulated_gpus),
        devices,
    }
}
