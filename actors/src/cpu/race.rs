//! Settles by trial which of two schedules is faster, and looks again at longer and longer intervals.
//!
//! What several workers gain depends on what else the machine does. So while they are in the lead, some runs are **spot
//! checks**, and a few in a row that are slower than one worker was bring the next race forward.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::schedule::Schedule;

/// The runs that each side gets, in a row. The median counts, as the first finds other caches warm.
const HEATS: usize = 5;
/// After this many runs, a rival whose best is this many times slower gets no more.
const HOPELESS: [(usize, f64); 2] = [(1, 3.0), (2, 1.4)];
/// A rival must be this much faster to take over.
const MARGIN: f64 = 0.98;
/// The fewest and most runs between two races.
const REST: (u64, u64) = (64, 8192);
/// Every so many runs is a spot check.
const SPOT_EVERY: u64 = 4;
/// How many must fail in a row.
const STRIKES: u32 = 3;

/// One timed run of a race, or a spot check.
#[derive(Clone, Copy)]
pub(super) struct Heat {
    /// The race's `start`, by which a heat that ends after its race is told apart.
    race: u64,
    pub is_rival: bool,
    is_spot_check: bool,
}

pub(super) struct Race {
    pub rival: Arc<Schedule>,
    /// Whether the schedule that began as the rival, which is the one for several workers, is in the lead.
    pub is_upset: bool,
    /// The number of its first run.
    start: u64,
    rest: u64,
    begun: usize,
    /// In seconds, of the current schedule and of the rival.
    times: [SmallVec<[f64; HEATS]>; 2],
    /// The loser's median in the last race.
    beaten: f64,
    strikes: u32,
}

fn median(times: &mut [f64]) -> f64 {
    *times.select_nth_unstable_by(times.len() / 2, f64::total_cmp).1
}

impl Race {
    pub fn new(rival: Arc<Schedule>, is_upset: bool, start: u64) -> Race {
        Race {
            rival,
            is_upset,
            start,
            rest: REST.0,
            begun: 0,
            times: Default::default(),
            beaten: f64::INFINITY,
            strikes: 0,
        }
    }

    /// The heat that the run with this number is, if any.
    #[inline]
    pub fn begin_heat(&mut self, number: u64) -> Option<Heat> {
        if number < self.start {
            let check = Heat { race: self.start, is_rival: false, is_spot_check: true };
            return (self.is_upset && number.is_multiple_of(SPOT_EVERY)).then_some(check);
        }
        (self.begun < 2 * HEATS).then(|| {
            self.begun += 1;
            Heat { race: self.start, is_rival: self.begun > HEATS, is_spot_check: false }
        })
    }

    /// A heat's run was stopped, so its time says nothing. The race is held anew, soon.
    pub fn void_heat(&mut self, heat: Heat, runs: u64) {
        if heat.race == self.start && !heat.is_spot_check {
            (self.start, self.begun, self.times) = (runs + REST.0 / 2, 0, Default::default());
        }
    }

    /// Notes a heat's time. If that decides the race, the winner goes in `current`. `runs` have begun so far.
    pub fn end_heat(&mut self, heat: Heat, time: Duration, current: &mut Arc<Schedule>, runs: u64) {
        if heat.race != self.start {
            return;
        }
        if heat.is_spot_check {
            self.strikes = if time.as_secs_f64() * MARGIN > self.beaten { self.strikes + 1 } else { 0 };
            if self.strikes >= STRIKES && runs < self.start {
                (self.start, self.rest) = (runs, REST.0);
            }
            return;
        }
        self.times[usize::from(heat.is_rival)].push(time.as_secs_f64());
        let [own, rival] = &mut self.times;
        if own.len() < HEATS {
            return;
        }
        let (own, best) = (median(own), rival.iter().copied().fold(f64::INFINITY, f64::min));
        let is_hopeless = HOPELESS.iter().any(|&(heats, factor)| rival.len() >= heats && best > factor * own);
        if !is_hopeless && rival.len() < HEATS {
            return;
        }
        let rival = median(rival);
        (self.beaten, self.strikes) = (own.max(rival), 0);
        if rival < MARGIN * own {
            std::mem::swap(current, &mut self.rival);
            self.is_upset ^= true;
        }
        self.rest = (self.rest * if is_hopeless { 4 } else { 2 }).min(REST.1);
        (self.start, self.begun, self.times) = (runs + self.rest / 2, 0, Default::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Races with these microseconds for each side in turn. Gives whether the rival won, and how many runs it had.
    fn outcome(own: [u64; HEATS], rival: [u64; HEATS]) -> (bool, usize) {
        let (mut current, mut race) = (Arc::default(), Race::new(Arc::default(), false, 0));
        let (challenger, mut runs) = (race.rival.clone(), 0);
        while let Some(heat) = race.begin_heat(runs as u64).filter(|heat| !heat.is_spot_check) {
            let time = if heat.is_rival { rival } else { own }[runs % HEATS];
            runs += 1;
            race.end_heat(heat, Duration::from_micros(time), &mut current, runs as u64);
        }
        assert_eq!(Arc::ptr_eq(&current, &challenger), race.is_upset);
        (race.is_upset, runs - HEATS)
    }

    #[test]
    fn the_usual_time_wins_and_a_hopeless_rival_is_cut_short() {
        assert_eq!(outcome([100; 5], [250, 60, 60, 300, 60]), (true, 5));
        assert_eq!(outcome([100; 5], [130, 60, 130, 60, 130]), (false, 5));
        assert_eq!(outcome([100; 5], [99; 5]), (false, 5));
        assert_eq!(outcome([100; 5], [150; 5]), (false, 2));
        assert_eq!(outcome([900, 100, 100, 100, 900], [400; 5]), (false, 1));
    }

    #[test]
    fn a_stopped_run_decides_nothing() {
        let (mut current, mut race) = (Arc::default(), Race::new(Arc::default(), false, 0));
        for run in 0..REST.0 {
            match race.begin_heat(run) {
                Some(heat) if run == HEATS as u64 => race.void_heat(heat, run + 1),
                Some(heat) => {
                    let time = Duration::from_micros(if heat.is_rival || heat.is_spot_check { 60 } else { 100 });
                    race.end_heat(heat, time, &mut current, run + 1);
                }
                None => {}
            }
        }
        assert!(race.is_upset);
    }

    #[test]
    fn several_workers_lose_their_lead_soon_after_they_slow_down() {
        let (alone, spread) = (Arc::default(), Arc::<Schedule>::default());
        let (mut current, mut race) = (alone, Race::new(spread.clone(), false, 0));
        let mut slow_runs = 0;
        for run in 0..3000 {
            let heat = race.begin_heat(run);
            let is_spread =
                Arc::ptr_eq(if heat.is_some_and(|it| it.is_rival) { &race.rival } else { &current }, &spread);
            let time = if !is_spread {
                100
            } else if run < 2500 {
                60
            } else {
                200
            };
            slow_runs += usize::from(time == 200);
            assert!(is_spread || heat.is_some() || run >= 2500, "run {run}");
            heat.into_iter().for_each(|heat| race.end_heat(heat, Duration::from_micros(time), &mut current, run + 1));
        }
        assert!(slow_runs < 30, "{slow_runs}");
    }
}
