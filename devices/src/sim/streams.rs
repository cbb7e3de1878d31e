//! The simulated hardware: streams of commands that compete for a compute unit and two copy units.
//!
//! Only [`Hardware::queue`] and the queries come from the device's actor. All else happens in the clock's events, one
//! at a time, and no outside code runs under the lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::fault::FaultKind;
use super::injector::{Injector, Piece};
use super::{GpuProfile, MemoryUse};
use crate::{Clock, ErrorKind, Failure, Fence, Origin, Stream, Value};

/// What work does as it ends.
pub(super) type Effect = Box<dyn FnOnce() -> Result<(), Failure> + Send>;
/// Begins work at the given time, and says how long it takes. Its failures are already located.
type Start = Box<dyn FnOnce(Duration) -> Result<(Duration, Effect), Failure> + Send>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Compute,
    CopyIn,
    CopyOut,
}

impl Unit {
    fn piece(self, origin: &dyn Origin) -> Piece<'_> {
        if self == Unit::Compute { Piece::Kernel(origin) } else { Piece::Copy(origin) }
    }
}

pub(super) struct Work {
    pub unit: Unit,
    pub origin: Arc<dyn Origin>,
    pub start: Start,
}

pub(super) enum Command {
    Wait(Fence),
    Work(Work),
    Call(Effect),
    Delay(Duration),
    Release(Vec<Value>),
    Signal(Fence),
}

#[derive(Default)]
struct StreamState {
    commands: VecDeque<Command>,
    /// Whether an event, a fence or a unit will take the stream further.
    is_moving: bool,
    /// What the next fence will carry.
    failure: Option<Arc<Failure>>,
    /// The work under way, and when it should end.
    running: Option<(Arc<dyn Origin>, Duration)>,
}

struct UnitState {
    free: usize,
    ready: Vec<(Stream, Work)>,
}

struct State {
    streams: Vec<StreamState>,
    units: [UnitState; 3],
    random: Pcg64Mcg,
    lost: Option<Arc<Failure>>,
}

pub(super) struct Hardware {
    state: Mutex<State>,
    clock: Clock,
    memory: Arc<MemoryUse>,
    faults: Injector,
    longest_latency_ns: u64,
}

impl Hardware {
    pub fn new(
        profile: &GpuProfile,
        memory: Arc<MemoryUse>,
        faults: Injector,
        clock: Clock,
        seed: u64,
    ) -> Arc<Hardware> {
        let units = [profile.concurrent_kernels, 1, 1].map(|free| UnitState { free, ready: Vec::new() });
        let state = State { streams: Vec::new(), units, random: Pcg64Mcg::seed_from_u64(seed), lost: None };
        let longest_latency_ns = (profile.launch_latency_us * 2e3) as u64;
        Arc::new(Hardware { state: Mutex::new(state), clock, memory, faults, longest_latency_ns })
    }

    pub fn fails_launch(&self, unit: Unit, origin: &dyn Origin) -> bool {
        !self.faults.is_empty() && self.faults.fails_launch(unit.piece(origin), self.clock.now())
    }

    pub fn queue(self: &Arc<Self>, stream: Stream, command: Command) {
        let mut state = self.state.lock();
        if state.streams.len() <= stream {
            state.streams.resize_with(stream + 1, StreamState::default);
        }
        state.streams[stream].commands.push_back(command);
        if !std::mem::replace(&mut state.streams[stream].is_moving, true) {
            drop(state);
            self.advance_after(Duration::ZERO, stream);
        }
    }

    fn advance_after(self: &Arc<Self>, delay: Duration, stream: Stream) {
        let hardware = self.clone();
        self.clock.after(delay, move || hardware.advance(stream));
    }

    fn fail(&self, stream: Stream, failure: Arc<Failure>) {
        self.state.lock().streams[stream].failure.get_or_insert(failure);
    }

    /// Takes commands off a stream until one makes it wait.
    fn advance(self: &Arc<Self>, stream: Stream) {
        loop {
            let mut state = self.state.lock();
            let lost = state.lost.clone();
            let this = &mut state.streams[stream];
            let Some(command) = this.commands.pop_front() else {
                this.is_moving = false;
                return;
            };
            let failure = match command {
                Command::Signal(_) => this.failure.take(),
                _ => this.failure.clone(),
            };
            drop(state);
            let (is_lost, failure) = (lost.is_some(), failure.or(lost));
            match command {
                Command::Signal(fence) => fence.complete(failure.map_or(Ok(()), Err)),
                Command::Release(values) => drop(values),
                // A failed stream still waits, so that its fence means that all earlier work has ended.
                Command::Wait(fence) if !is_lost => match fence.outcome() {
                    Some(Ok(())) => {}
                    Some(Err(failure)) => self.fail(stream, failure.clone()),
                    None => {
                        self.state.lock().streams[stream].commands.push_front(Command::Wait(fence.clone()));
                        let hardware = self.clone();
                        return fence.then(move |_| hardware.advance_after(Duration::ZERO, stream));
                    }
                },
                Command::Wait(_) => {}
                _ if failure.is_some() => {}
                Command::Call(effect) => effect().unwrap_or_else(|failure| self.fail(stream, Arc::new(failure))),
                Command::Delay(duration) => return self.advance_after(duration, stream),
                Command::Work(work) => {
                    let latency = self.state.lock().random.random_range(0..=self.longest_latency_ns);
                    let hardware = self.clone();
                    self.clock.after(Duration::from_nanos(latency), move || {
                        let unit = work.unit;
                        hardware.state.lock().units[unit as usize].ready.push((stream, work));
                        hardware.dispatch(unit);
                    });
                    return;
                }
            }
        }
    }

    /// Starts ready work, chosen by the seed, while the unit has room.
    fn dispatch(self: &Arc<Self>, unit: Unit) {
        loop {
            let mut guard = self.state.lock();
            let State { units, random, lost, .. } = &mut *guard;
            let UnitState { free, ready } = &mut units[unit as usize];
            if ready.is_empty() || (*free == 0 && lost.is_none()) {
                return;
            }
            let (stream, work) = ready.swap_remove(random.random_range(0..ready.len()));
            let is_lost = lost.is_some();
            drop(guard);
            if !is_lost {
                self.start(stream, work);
            }
        }
    }

    fn start(self: &Arc<Self>, stream: Stream, Work { unit, origin, start }: Work) {
        let now = self.clock.now();
        let fault = (!origin.is_stopped()).then(|| self.faults.at_start(unit.piece(&*origin), now)).flatten();
        let injected = |kind, what: &str| origin.locate(Failure::new(kind, format!("{what} (an injected fault)")));
        let started = match fault {
            _ if origin.is_stopped() => Err(origin.locate(Failure::new(ErrorKind::Cancelled, "its run had stopped"))),
            Some(FaultKind::FailAtFence) => Err(injected(ErrorKind::Op, "failed on the device")),
            Some(FaultKind::OutOfMemory) => Err(injected(ErrorKind::OutOfMemory, "out of memory")),
            Some(FaultKind::Lose) => return self.abandon(injected(ErrorKind::DeviceLost, "the device was lost")),
            Some(FaultKind::Hang) => {
                self.state.lock().streams[stream].running = Some((origin, now));
                return;
            }
            _ => start(now),
        };
        let (duration, effect) = match started {
            Ok(started) => started,
            Err(failure) => {
                self.fail(stream, Arc::new(failure));
                return self.advance_after(Duration::ZERO, stream);
            }
        };
        let slowed = |factor: f64| Duration::from_nanos((duration.as_nanos() as f64 * factor) as u64);
        let due = now.saturating_add(if let Some(FaultKind::Slow(factor)) = fault { slowed(factor) } else { duration });
        let mut state = self.state.lock();
        state.units[unit as usize].free -= 1;
        state.streams[stream].running = Some((origin, due));
        drop(state);
        let extra = if let Some(FaultKind::Delay(extra)) = fault { extra } else { Duration::ZERO };
        let hardware = self.clone();
        self.clock.at(due.saturating_add(extra), move || hardware.finish(stream, unit, now, effect));
    }

    fn finish(self: &Arc<Self>, stream: Stream, unit: Unit, started: Duration, effect: Effect) {
        let mut state = self.state.lock();
        // Nothing is running on a lost device.
        let Some((origin, _)) = state.streams[stream].running.take() else { return };
        state.units[unit as usize].free += 1;
        drop(state);
        origin.ran(stream, started, self.clock.now());
        if let Err(failure) = effect() {
            self.fail(stream, Arc::new(origin.locate(failure)));
        }
        self.advance(stream);
        self.dispatch(unit);
    }

    /// Does to a read by the host, which is in no stream, what any fault does.
    pub fn strike_read(self: &Arc<Self>) -> Result<(), Failure> {
        let Some(fault) = self.faults.at_start(Piece::Read, self.clock.now()) else { return Ok(()) };
        let device = self.memory.device();
        let injected =
            |kind, what: &str| Failure::new(kind, format!("on {device}: {what} (an injected fault)")).on(device);
        let loss = match fault {
            FaultKind::Slow(_) => return Ok(()),
            FaultKind::Delay(_) if self.clock.is_virtual() => return Ok(()),
            FaultKind::Delay(duration) => {
                std::thread::sleep(duration);
                return Ok(());
            }
            FaultKind::FailLaunch | FaultKind::FailAtFence => return Err(injected(ErrorKind::Op, "the copy failed")),
            FaultKind::OutOfMemory => return Err(injected(ErrorKind::OutOfMemory, "out of memory")),
            FaultKind::Hang => injected(ErrorKind::DeviceLost, "the copy stalled, so the device was given up"),
            FaultKind::Lose => injected(ErrorKind::DeviceLost, "the device was lost"),
        };
        self.memory.health.lose(loss.clone());
        self.abandon_soon(loss.clone());
        Err(loss)
    }

    pub fn most_overdue(&self) -> Option<(Arc<dyn Origin>, Duration)> {
        let state = self.state.lock();
        let (origin, due) =
            state.streams.iter().filter_map(|stream| stream.running.as_ref()).min_by_key(|(_, due)| *due)?;
        Some((origin.clone(), self.clock.now().checked_sub(*due)?))
    }

    pub fn abandon_soon(self: &Arc<Self>, cause: Failure) {
        let hardware = self.clone();
        self.clock.after(Duration::ZERO, move || hardware.abandon(cause));
    }

    fn abandon(self: &Arc<Self>, cause: Failure) {
        let mut state = self.state.lock();
        state.lost = Some(self.memory.health.lose(cause));
        let running: Vec<_> = state.streams.iter_mut().map(|stream| stream.running.take()).collect();
        let ready: Vec<_> = state.units.iter_mut().map(|unit| std::mem::take(&mut unit.ready)).collect();
        drop(state);
        drop(ready);
        (0..running.len()).for_each(|stream| self.advance(stream));
    }
}
