//! `ringmail report`.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

use ringmail::trace::{Gap, NetOverview, OpGroup, PathPart, PathStep, Report, Trace, TracedRun};

use crate::failure::{Outcome, failed, refused};
use crate::flags::ReportFlags;
use crate::load::read_settings;
use crate::outputs::check_apart;
use crate::terminal::{Progress, counted, printable, write_json, write_table};

/// The most rows of a table that are printed without `--all`.
const SHOWN: usize = 20;

pub fn report(flags: &ReportFlags, out: &mut impl Write) -> Outcome {
    let progress = Progress::start(format!("reading {}", flags.trace.display()), None);
    check_apart(&[("--html", flags.html.as_deref())], flags.config.iter().chain([&flags.trace]))?;
    let limits = read_settings(flags.config.as_deref())?.limits();
    let trace = Trace::open_with_limits(&flags.trace, &limits).map_err(refused)?;
    let run = choose(&trace, flags.net.as_deref(), flags.run)
        .map_err(|why| refused(format!("{}: {why}", flags.trace.display())))?;
    if let Some(path) = &flags.html {
        trace.save_html(&run, path).map_err(failed)?;
    }
    let report = trace.report_on(&run);
    drop(progress);
    match flags.json {
        true => write_json(out, &report)?,
        false => write_text(out, &report, if flags.all { usize::MAX } else { SHOWN })?,
    }
    Ok(())
}

fn choose(trace: &Trace, net: Option<&str>, number: Option<u64>) -> Result<TracedRun, String> {
    let slowest = trace.slowest().map_err(|error| error.to_string())?;
    let runs = match net {
        Some(net) => trace.runs_of(net).map_err(|error| error.to_string())?,
        None => trace.runs().filter(|run| run.is_inner() == slowest.is_inner()).collect(),
    };
    let distance = |run: &TracedRun| number.map_or(0, |number| run.number().abs_diff(number));
    let run = runs.into_iter().max_by_key(|run| (Reverse(distance(run)), run.makespan())).unwrap_or(slowest);
    match number.filter(|&number| number != run.number()) {
        Some(number) => Err(format!("the trace has no run {number}; the nearest is {}", run.number())),
        None => Ok(run),
    }
}

/// "250 ms" or "1.234 µs".
fn time(time: Duration) -> String {
    let text = format!("{time:.3?}");
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    if time.is_zero() { "0".into() } else { format!("{} {unit}", number.trim_end_matches('0').trim_end_matches('.')) }
}

fn causes(gap: &Gap) -> String {
    let Gap { batch, admission, copy, busy_device, dependency, .. } = *gap;
    let all = [
        ("batch", batch),
        ("admission", admission),
        ("copy", copy),
        ("busy device", busy_device),
        ("dependency", dependency),
    ];
    let present = all.into_iter().filter(|(_, length)| !length.is_zero());
    present.map(|(cause, length)| format!("{cause} {}", time(length))).collect::<Vec<_>>().join(", ")
}

fn write_text(out: &mut impl Write, report: &Report, shown: usize) -> io::Result<()> {
    write_summary(out, report)?;
    let has_several_nets = report.trace.nets.len() > 1;
    if has_several_nets {
        let part = |it: &PathPart| [it.net.clone(), it.device.to_string(), time(it.working), causes(&it.gap)];
        let headings = ["net", "device", "in ops", "before them"];
        write_section(out, "Critical path by net and device", headings, report.parts.iter().map(part), usize::MAX)?;
    }
    write_path(out, &report.path, has_several_nets, shown)?;

    let group = |group: &OpGroup| [group.name.clone(), group.count.to_string(), time(group.total), time(group.on_path)];
    for (key, groups) in [("op type", &report.op_types), ("shard", &report.shards)] {
        let title = format!("Time per {key}");
        write_section(out, &title, [key, "ops", "time", "on the path"], groups.iter().map(group), shown)?;
    }
    let devices = report.devices.iter().map(|load| {
        [load.device.to_string(), time(load.busy), time(load.copying), format!("{:.0}%", load.load * 100.0)]
    });
    write_section(out, "Devices", ["device", "busy", "copying", "load"], devices, usize::MAX)?;
    if has_several_nets {
        let net =
            |it: &NetOverview| [it.name.clone(), it.runs.to_string(), it.failed_runs.to_string(), time(it.median)];
        write_section(out, "Nets", ["net", "runs", "failed", "median"], report.trace.nets.iter().map(net), usize::MAX)?;
    }
    let index = |op: Option<usize>| op.map(|op| op.to_string()).unwrap_or_default();
    let reused = report.reused_names.iter();
    let reused = reused.map(|wait| [wait.blob.clone(), index(wait.op), index(wait.waited_for), time(wait.delay)]);
    write_section(out, "Waits caused only by a reused name", ["name", "op", "waited for", "held up by"], reused, shown)
}

fn write_summary(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let whole = &report.trace;
    let net = if report.net.is_empty() { String::new() } else { format!(" of `{}`", printable(&report.net)) };
    let clock = if whole.simulated { " (simulated)" } else { "" };
    let workers = counted(report.workers, "CPU worker", "CPU workers");
    writeln!(out, "Run {}{net} took {}{clock} on {workers}.", report.run, time(report.makespan))?;
    if let Some(error) = &report.error {
        writeln!(out, "It failed: {}", printable(error))?;
    }
    if whole.runs > 1 {
        let (runs, failed_runs, median) = (whole.runs, whole.failed_runs, time(whole.median));
        let about = match whole.nets.len() {
            1 => format!(", with a median of {median}"),
            nets => format!(" of {nets} nets"),
        };
        writeln!(out, "The trace has {runs} runs{about}; {failed_runs} failed.")?;
    }
    if whole.dropped_events > 0 {
        writeln!(out, "The tracer dropped {} events of other runs.", whole.dropped_events)?;
    }
    let gaps = if report.gaps.total().is_zero() { "none".into() } else { causes(&report.gaps) };
    writeln!(out, "The ops on its critical path took {}. Gaps: {gaps}.", time(report.working))?;
    writeln!(out, "More workers could reach {} at best.", time(report.best_time))?;
    match report.renaming_saves {
        Duration::ZERO if report.reused_names.is_empty() => Ok(()),
        Duration::ZERO => writeln!(out, "Renaming (--rename) would save nothing on {workers}."),
        saved => writeln!(out, "Renaming (--rename) would save {}.", time(saved)),
    }
}

/// Of a long path it shows the steps that took the longest, gaps included, still in order.
fn write_path(out: &mut impl Write, path: &[PathStep], names_nets: bool, shown: usize) -> io::Result<()> {
    let mut steps: Vec<_> = path.iter().enumerate().collect();
    steps.sort_by_key(|(_, step)| Reverse(step.duration + step.gap.total()));
    steps[..shown.min(path.len())].sort_by_key(|&(place, _)| place);
    let rows = steps.into_iter().map(|(_, step)| {
        let ops = step.ops.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let ops = if names_nets { format!("{} run {}: {ops}", step.net, step.run) } else { ops };
        let reuse = step.reused_name.iter().map(|name| format!("held by the reused name `{name}`"));
        let notes: Vec<_> = [causes(&step.gap)].into_iter().chain(reuse).filter(|note| !note.is_empty()).collect();
        let (device, start, duration) = (step.device.to_string(), time(step.start), time(step.duration));
        [ops, step.op_type.clone(), step.name.clone(), device, start, duration, notes.join("; ")]
    });
    write_section(out, "Critical path", ["op", "type", "name", "device", "start", "time", "before it"], rows, shown)
}

fn write_section<const N: usize>(
    out: &mut impl Write,
    title: &str,
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
    shown: usize,
) -> io::Result<()> {
    let count = rows.len();
    if count == 0 {
        return Ok(());
    }
    let cut =
        if count > shown { format!(": the longest {shown} of {count}; --all shows the rest") } else { String::new() };
    writeln!(out, "\n{title}{cut}")?;
    write_table(out, [headings.map(String::from)].into_iter().chain(rows.take(shown)))
}
