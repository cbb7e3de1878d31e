//! Automatic placement: plans a net in a few ways, predicts a run of each, and keeps the fastest that fits.
//!
//! | Module | Job |
//! |---|---|
//! | `shapes`, `survey`, `machine` | From a net and its devices to a `problem` of plain numbers |
//! | `search`, `list`, `timeline` | List scheduling, which spreads the net |
//! | `stages` | Cuts the net into stages, for throughput |
//! | `choice` | Makes a plan follow a schedule, or keep to one device |
//! | `forecast`, `replay` | Predicts the time and memory of a finished plan |

mod choice;
mod forecast;
mod list;
mod machine;
mod notes;
mod problem;
mod replay;
mod search;
mod shapes;
mod stages;
mod survey;
mod timeline;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

pub use choice::Choice;
pub use forecast::{Forecast, Memory};
pub use machine::{Host, Machine};
use problem::{HOME, Problem};
use ringmail_devices::{Device, Failure, Value};
use ringmail_ops::Registry;
pub use survey::foresee_init;
use survey::{Basis, Survey};

use super::{Plan, Request};
use crate::{Net, NetType};

/// A spread net must be predicted to take under this share of one device's time, as predictions are a little off.
const WORTH_SPREADING: f64 = 0.98;
/// That share falls by up to this much, with the share of the ops whose costs are mere guesses.
const DOUBT: f64 = 0.3;
/// Ever warier views of how soon memory is freed. They are tried until a schedule fits.
const CAUTIONS: [f64; 4] = [0.0, 0.1, 0.4, 1.0];
/// For how many times what comes and goes in a stage its device has room. They are tried until the stages fit.
const STAGE_ROOMS: [f64; 5] = [8.0, 16.0, 4.0, 2.0, 1.0];

/// Blobs by name. Only the types and shapes of large tensors matter, and one that is unset is unknown.
pub type Values = HashMap<Arc<str>, Value>;

/// What automatic placement goes by.
pub struct Auto {
    /// The devices.
    pub machine: Machine,
    /// Whether the goal is the most runs in a second, and not the quickest run.
    pub is_for_throughput: bool,
    /// The weights, and an example of each input, as far as they are known.
    pub values: Values,
    /// What the user says ops cost, by name or by type.
    pub stated: HashMap<String, Duration>,
    /// What ops took, each on some device. It holds for all GPUs of that device's host.
    pub measured: Vec<(usize, Device, Duration)>,
}

struct Entrant {
    plan: Plan,
    forecast: Forecast,
    /// The lowest wins: by how many bytes it overflows, whether its memory is tight, and its time with any handicap.
    score: (f64, bool, f64),
}

struct Contest<'a> {
    net: &'a Arc<Net>,
    registry: &'a Registry,
    request: Request,
    is_for_throughput: bool,
    best: Option<Entrant>,
    tried: Vec<(String, Option<Duration>)>,
}

impl Contest<'_> {
    /// Plans the net as chosen, and keeps the plan if it is the best so far. If it has room enough, gives the time
    /// that counts: that of a run, or from the end of one run to that of the next.
    fn enter(&mut self, choice: Choice) -> Result<Option<Duration>, Failure> {
        let bases = &choice.survey.bases;
        let guessed = bases.iter().filter(|&&basis| basis == Basis::Guessed).count() as f64 / bases.len().max(1) as f64;
        let handicap =
            if choice.sole.is_some() || choice.is_staged { 1.0 } else { 1.0 / (WORTH_SPREADING - DOUBT * guessed) };
        self.request.choice = Some(Arc::new(choice));
        let mut plan = Plan::build(self.net.clone(), self.registry, &self.request, None)?;
        let mut forecast = plan.forecast.take().expect("a plan that follows a choice has a forecast");
        forecast.overlap = forecast.overlap.take().filter(|_| self.is_for_throughput);
        let overflow = forecast.memory.iter().map(|memory| memory.needed() - memory.capacity).fold(0.0, f64::max);
        let is_tight = forecast.memory.iter().any(Memory::is_tight);
        let time = forecast.overlap.map_or(forecast.time, |overlap| overlap.interval);
        let score = (overflow, is_tight, time.as_nanos() as f64 * handicap);
        if self.best.as_ref().is_none_or(|best| score < best.score) {
            self.best = Some(Entrant { plan, forecast, score });
        }
        Ok((!is_tight).then_some(time))
    }

    /// Tries the CPU, one GPU of each kind and size, and each device that the user has put ops on.
    fn try_sole_devices(&mut self, survey: &Arc<Survey>) -> Result<(), Failure> {
        let Problem { jobs, processors, .. } = &survey.problem;
        let (named, mut seen): (HashSet<usize>, _) =
            (jobs.iter().filter_map(|job| job.fixed).collect(), HashSet::new());
        for (at, processor) in processors.iter().enumerate().filter(|(_, processor)| processor.is_open) {
            if !seen.insert((processor.kind, processor.capacity.to_bits())) && !named.contains(&at) {
                continue;
            }
            let (choice, device) = (Choice::sole(survey, at), survey.devices[at]);
            let is_hopeless = |best: &Entrant| !best.score.1 && choice.least_time() > best.score.2;
            if device.host().is_none() || !self.best.as_ref().is_some_and(is_hopeless) {
                let time = self.enter(choice)?;
                self.tried.push((format!("on {device}"), time));
            }
        }
        Ok(())
    }

    /// Tries stages on this host's GPUs, and on those of all hosts. Returns whether any fit.
    fn try_stages(&mut self, survey: &Arc<Survey>) -> Result<bool, Failure> {
        let is_open_gpu =
            |&at: &usize| survey.devices[at].gpu_index().is_some() && survey.problem.processors[at].is_open;
        let all: Vec<usize> = (0..survey.devices.len()).filter(is_open_gpu).collect();
        let local = all.iter().take_while(|&&at| survey.devices[at].host().is_none()).count();
        let mut ways = vec![("in stages", &all[..local]), ("in stages over hosts", &all[..])];
        ways.dedup_by_key(|(_, devices)| devices.len());
        let mut any_fit = false;
        for (name, devices) in ways.into_iter().filter(|(_, devices)| devices.len() > 1) {
            let mut time = None;
            for bookings in
                STAGE_ROOMS.iter().filter_map(|&room| stages::cut(&survey.problem, &survey.constants, devices, room))
            {
                time = self.enter(Choice::staged(survey, bookings))?;
                if time.is_some() {
                    break;
                }
            }
            any_fit |= time.is_some();
            self.tried.push((name.into(), time));
        }
        Ok(any_fit)
    }

    /// Returns whether the schedule used other hosts.
    fn try_spreading(&mut self, survey: &Arc<Survey>, problem: &Problem) -> Result<bool, Failure> {
        let (mut time, mut uses_other_hosts) = (None, false);
        for caution in CAUTIONS {
            let choice = Choice::spread(survey, search::search(problem, caution));
            uses_other_hosts = choice.uses_other_hosts();
            time = self.enter(choice)?;
            if time.is_some() {
                break;
            }
        }
        self.tried.push((if uses_other_hosts { "spread over hosts" } else { "spread" }.into(), time));
        Ok(uses_other_hosts)
    }
}

pub(super) fn plan(net: &Arc<Net>, registry: &Registry, request: &Request, auto: &Auto) -> Result<Plan, Failure> {
    let request = Request { place: None, auto: None, ..request.clone() };
    let survey = Arc::new(Survey::new(net, registry, &request, auto)?);
    let mut contest =
        Contest { net, registry, request, is_for_throughput: auto.is_for_throughput, best: None, tried: Vec::new() };
    let may_spread = survey.net_type != NetType::AsyncSimple && survey.devices.len() > 1;
    let has_stages = may_spread && auto.is_for_throughput && contest.try_stages(&survey)?;
    if may_spread && !has_stages && contest.try_spreading(&survey, &survey.problem)? {
        // On this host alone the order can be kept, which may be worth more than the others' help.
        let mut local = survey.problem.clone();
        local.processors.iter_mut().zip(&survey.devices).for_each(|(at, device)| at.is_open &= device.host().is_none());
        let is_local = |at: usize| survey.devices[at].host().is_none();
        if local.jobs.iter().all(|job| is_local(job.fixed.unwrap_or(HOME))) {
            contest.try_spreading(&survey, &local)?;
        }
    }
    contest.try_sole_devices(&survey)?;

    let Entrant { plan, mut forecast, .. } = contest.best.expect("the CPU is always tried");
    if let Some(memory) = forecast.memory.iter().find(|memory| memory.needed() > memory.capacity) {
        return Err(notes::no_room(memory));
    }
    forecast.notes = notes::notes(&survey, &contest.tried, &forecast);
    Ok(plan.adjusted(move |plan| Plan { forecast: Some(forecast.clone()), ..plan }))
}
