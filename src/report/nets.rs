//! The nets of a trace, and the names that tell them apart.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use ringmail_trace::{Recording, RunRecord};

use super::NetOverview;

/// In the order in which they were loaded.
pub(crate) struct Nets<'a>(BTreeMap<(u64, &'a str), NetOverview>);

fn key(run: &RunRecord) -> (u64, &str) {
    (run.net_id, &run.net.name)
}

impl<'a> Nets<'a> {
    pub fn of(recording: &'a Recording) -> Nets<'a> {
        let mut nets = BTreeMap::<_, Vec<&RunRecord>>::new();
        recording.runs.iter().for_each(|run| nets.entry(key(run)).or_default().push(run));
        let mut namesakes = HashMap::<&str, Vec<u64>>::new();
        nets.keys().for_each(|&(id, name)| namesakes.entry(name).or_default().push(id));
        let overview = |((id, name), mut runs): ((u64, &'a str), Vec<&RunRecord>)| {
            runs.sort_unstable_by_key(|run| run.end - run.asked);
            let (median, ids) = (runs[(runs.len() - 1) / 2], &namesakes[name]);
            let overview = NetOverview {
                name: if ids.len() == 1 {
                    name.into()
                } else {
                    format!("{name}#{}", ids.partition_point(|&it| it <= id))
                },
                runs: runs.len(),
                failed_runs: runs.iter().filter(|run| run.error.is_some()).count(),
                median: Duration::from_nanos(median.end - median.asked),
            };
            ((id, name), overview)
        };
        Nets(nets.into_iter().map(overview).collect())
    }

    /// That of a run, if the trace has any of its runs.
    pub fn find(&self, run: &'a RunRecord) -> Option<&NetOverview> {
        self.0.get(&key(run))
    }

    pub fn name_of(&self, run: &'a RunRecord) -> &str {
        self.find(run).map_or(&run.net.name, |net| &net.name)
    }

    pub fn list(&self) -> Vec<NetOverview> {
        self.0.values().cloned().collect()
    }
}
