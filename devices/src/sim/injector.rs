//! Decides which fault, if any, strikes a piece of one simulated GPU's work.

use std::time::Duration;

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::fault::{Fault, FaultKind};
use crate::Origin;

/// Work that a fault may strike.
#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    Kernel(&'a dyn Origin),
    Copy(&'a dyn Origin),
    /// A copy to the host that is in no stream.
    Read,
}

/// How far one fault has got.
struct Course {
    /// When it began or will, unless that is to be at its first strike.
    start: Option<Duration>,
    strikes: u64,
}

pub(super) struct Injector {
    faults: Vec<Fault>,
    /// Its draws are its own, so that a fault which does not strike changes no history.
    state: Mutex<(Vec<Course>, Pcg64Mcg)>,
}

impl Injector {
    pub fn new(faults: Vec<Fault>, seed: u64) -> Injector {
        let mut random = Pcg64Mcg::seed_from_u64(!seed);
        let mut draw =
            |(first, last): (Duration, Duration)| first + last.saturating_sub(first).mul_f64(random.random());
        let courses = faults.iter().map(|fault| Course { start: fault.start.map(&mut draw), strikes: 0 }).collect();
        Injector { faults, state: Mutex::new((courses, random)) }
    }

    pub fn is_empty(&self) -> bool {
        self.faults.is_empty()
    }

    /// Whether work fails as it is queued.
    pub fn fails_launch(&self, piece: Piece<'_>, now: Duration) -> bool {
        self.first(piece, now, |kind| kind == FaultKind::FailLaunch).is_some()
    }

    /// What befalls work as it starts.
    pub fn at_start(&self, piece: Piece<'_>, now: Duration) -> Option<FaultKind> {
        self.first(piece, now, |kind| kind != FaultKind::FailLaunch || matches!(piece, Piece::Read))
    }

    /// Strikes with the first fault that matches, if it is of a kind whose moment this `is_due`.
    fn first(&self, piece: Piece<'_>, now: Duration, is_due: impl Fn(FaultKind) -> bool) -> Option<FaultKind> {
        let (courses, random) = &mut *self.state.lock();
        for (fault, course) in self.faults.iter().zip(courses).filter(|(fault, _)| fault.is_aimed_at(piece)) {
            let lasts = |start: Duration| start <= now && fault.lasts.is_none_or(|lasts| now - start < lasts);
            if !course.start.is_none_or(lasts) || fault.most_strikes.is_some_and(|most| course.strikes >= most) {
                continue;
            }
            if !is_due(fault.kind) {
                // One that is sure to strike as the work starts goes before those that follow it.
                if fault.chance.is_none() && fault.kind != FaultKind::FailLaunch {
                    return None;
                }
            } else if fault.chance.is_none_or(|chance| random.random::<f64>() < chance) {
                (course.start, course.strikes) = (course.start.or(Some(now)), course.strikes + 1);
                fault.strikes.add();
                let left = course.start.zip(fault.lasts).map(|(start, lasts)| lasts - (now - start));
                return Some(left.filter(|_| fault.kind == FaultKind::Hang).map_or(fault.kind, FaultKind::Delay));
            }
        }
        None
    }
}
