//! Words for how a placement was chosen, and for why none fits.

use std::time::Duration;

use ringmail_devices::{ErrorKind, Failure};

use super::forecast::{Forecast, Memory};
use super::survey::{Basis, Survey};

fn size(bytes: f64) -> String {
    match bytes / 1024.0 {
        kib @ ..1024.0 => format!("{kib:.1} KiB"),
        kib => format!("{:.1} MiB", kib / 1024.0),
    }
}

/// `tried` has a name for each way that was tried, and its time if it fits.
pub(super) fn notes(survey: &Survey, tried: &[(String, Option<Duration>)], forecast: &Forecast) -> Vec<String> {
    let way = |(name, time): &(String, Option<Duration>)| match time {
        Some(time) => format!("{name}, {time:.3?}"),
        None => format!("{name}, too little memory"),
    };
    let bases = [
        (Basis::Measured, "measured"),
        (Basis::Stated, "stated"),
        (Basis::Estimated, "estimated from shapes"),
        (Basis::Guessed, "guessed, as shapes are unknown"),
    ];
    let counted = bases.into_iter().filter_map(|(basis, words)| {
        let count = survey.bases.iter().filter(|&&other| other == basis).count();
        (count > 0).then(|| format!("{count} {words}"))
    });
    let used = |memory: &Memory| format!("{}, {} of {}", memory.device, size(memory.needed()), size(memory.capacity));
    let lists: [(&str, Vec<String>); 3] = [
        (
            if forecast.overlap.is_some() { "Compared, by the time for each run" } else { "Compared" },
            tried.iter().map(way).collect(),
        ),
        ("Costs of ops", counted.collect()),
        ("Memory of one run", forecast.memory.iter().map(used).collect()),
    ];
    let lists = lists.into_iter().filter(|(_, items)| !items.is_empty());
    lists.map(|(title, items)| format!("{title}: {}.", items.join("; "))).collect()
}

pub(super) fn no_room(memory: &Memory) -> Failure {
    let message = format!(
        "no placement fits: the ops that are told to run on {} need {} there, and it has {}; leave some of them to \
         automatic placement",
        memory.device,
        size(memory.needed()),
        size(memory.capacity)
    );
    Failure::new(ErrorKind::OutOfMemory, message).on(memory.device)
}
