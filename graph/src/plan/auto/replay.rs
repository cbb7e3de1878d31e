//! Plays work through on units that each do a few things at once, as the engine's devices do.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::plan::Lists;

pub struct Work {
    pub unit: usize,
    /// The time from its parents' end until it asks for the unit.
    pub delay: f64,
    /// Work that takes no time needs no unit.
    pub time: f64,
    /// A unit takes the highest first, and of equals the one that has waited longest.
    pub priority: f64,
}

/// Times are never negative, so they are in the order of their bits.
type Bits = u64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Ends,
    Asks,
}

/// The start and end of each piece of work. `free` says how many each unit does at once.
pub fn replay(works: &[Work], parents: &Lists, mut free: Vec<usize>) -> Vec<(f64, f64)> {
    let children = parents.reversed();
    let mut waits: Vec<usize> = parents.iter().map(<[u32]>::len).collect();
    let event = |time: f64, event: Event, id: usize| Reverse((time.to_bits(), event, id));
    let roots = (0..works.len()).filter(|&id| waits[id] == 0);
    let mut events: BinaryHeap<_> = roots.map(|id| event(works[id].delay, Event::Asks, id)).collect();
    let mut queues = vec![BinaryHeap::<(Bits, Reverse<(Bits, usize)>)>::new(); free.len()];
    let (mut spans, mut stirred) = (vec![(0.0, 0.0); works.len()], Vec::new());
    while let Some(Reverse((bits, what, id))) = events.pop() {
        let (now, work) = (f64::from_bits(bits), &works[id]);
        match what {
            Event::Asks if work.time == 0.0 => {
                spans[id] = (now, now);
                events.push(event(now, Event::Ends, id));
            }
            Event::Asks => queues[work.unit].push((work.priority.to_bits(), Reverse((bits, id)))),
            Event::Ends => {
                free[work.unit] += usize::from(work.time > 0.0);
                for child in children.of(id).iter().map(|&child| child as usize) {
                    waits[child] -= 1;
                    events.extend((waits[child] == 0).then(|| event(now + works[child].delay, Event::Asks, child)));
                }
            }
        }
        stirred.push(work.unit);
        // Units choose only once all that happens at this instant is known.
        if events.peek().is_some_and(|Reverse((next, ..))| *next == bits) {
            continue;
        }
        for unit in stirred.drain(..) {
            while free[unit] > 0
                && let Some((_, Reverse((_, id)))) = queues[unit].pop()
            {
                free[unit] -= 1;
                spans[id] = (now, now + works[id].time);
                events.push(event(spans[id].1, Event::Ends, id));
            }
        }
    }
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_takes_what_is_ready_by_priority() {
        let work = |delay, time, priority| Work { unit: 0, delay, time, priority };
        let works = [work(0.0, 2.0, 1.0), work(0.0, 3.0, 2.0), work(0.0, 1.0, 9.0), work(1.0, 0.0, 0.0)];
        let mut parents = Lists::default();
        [&[][..], &[], &[1], &[1]].into_iter().for_each(|list| parents.push(list));
        assert_eq!(replay(&works, &parents, vec![1]), [(4.0, 6.0), (0.0, 3.0), (3.0, 4.0), (4.0, 4.0)]);
    }
}
