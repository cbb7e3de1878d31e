//! A GPU's actor. It queues each task on a stream as soon as the task's parents are queued, and never waits itself.

mod backlog;
pub(crate) mod fleet;
mod kernels;
mod launch;
mod pages;
mod queued_step;
mod replay;
mod streams;
#[cfg(test)]
mod tests;
pub(crate) mod weights;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use backlog::Backlog;
use kernels::GpuStream;
use launch::Launch;
use replay::Replays;
use ringmail_devices::pool::Flow;
use ringmail_devices::{Accelerator, Clock, Device, ErrorKind, Failure, Fence, Stream, Value};
use ringmail_graph::program::StepAction;
use streams::Streams;
use weights::Upload;

use super::fences::{Fences, Releases, after_fences};
use crate::control::shut_down;
use crate::executor::mailbox::{Behavior, Mailbox};
use crate::run::Run;
use crate::run::sanity::Origins;
use crate::state::entry::Entry;
use crate::state::gpus::KernelSources;

pub(crate) enum GpuMessage {
    /// Queue a task that has had all its releases, behind these fences.
    Start { run: Arc<Run>, task: u32, fences: Fences },
    /// One release of a task, with the fences that its stream must wait for.
    Launch { run: Arc<Run>, task: u32, fences: Fences },
    /// Go on with a task whose pause is over.
    Resume(Box<Launch>, Fence),
    /// Copy weights here, or go on with that. It brings the actor's own address.
    Upload(Box<Upload>, Mailbox<GpuMessage>),
    /// Compile kernels, and then complete the fence.
    Compile(Box<KernelSources>, Fence),
    /// A net that uses this GPU has been loaded.
    Expect(Arc<Flow>),
    /// A run of this flow has made room for tasks that are held back.
    Room(Arc<Flow>),
    /// Look for a stall. It brings the actor's own address, for the next look.
    CheckStall(Mailbox<GpuMessage>),
    /// The engine is shutting down, so give up any work that is left. The memory stays readable.
    Abandon,
    /// Give unused memory back.
    Trim,
}

/// A duty that tests make the actor neglect, to see that the simulator notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sabotage {
    Fence,
    Copy,
    Hold,
}

#[cfg(not(test))]
fn neglects(_: &Run, _: Sabotage) -> bool {
    false
}

#[cfg(test)]
fn neglects(run: &Run, duty: Sabotage) -> bool {
    *run.actors().sabotage.lock() == Some(duty)
}

pub(crate) struct GpuActor {
    device: Device,
    /// Before the GPU, whose libraries the recordings use until they are dropped.
    replays: Replays,
    gpu: Box<dyn Accelerator>,
    streams: Streams,
    /// By run and task.
    waiting: HashMap<(u64, u32), Releases>,
    backlog: Backlog<(Arc<Run>, u32, Fences)>,
    clock: Clock,
    stall_timeout: Duration,
    is_check_due: bool,
}

impl Behavior for GpuActor {
    type Message = GpuMessage;

    fn handle(&mut self, message: GpuMessage) {
        match message {
            GpuMessage::Start { run, task, fences } => self.launch_from(&run, task, fences),
            GpuMessage::Launch { run, task, fences } => {
                if let Some(fences) = self.release(&run, task, fences) {
                    self.launch_from(&run, task, fences);
                }
            }
            GpuMessage::Resume(launch, pause) => {
                if let Err(failure) = self.gpu.resume(launch.stream, launch.origin(), &pause) {
                    launch.run.control().fail(launch.origin().locate(failure));
                }
                let (run, mut ready) = (launch.run.clone(), VecDeque::new());
                self.advance(*launch, &mut ready);
                self.launch_all(&run, ready);
            }
            GpuMessage::Upload(upload, mailbox) => self.upload(upload, mailbox),
            GpuMessage::Compile(sources, done) => {
                let KernelSources { needed, spare } = *sources;
                match self.gpu.compile(Vec::from_iter(needed), Vec::from_iter(spare)) {
                    Some(compiled) => compiled.then(move |_| done.complete(Ok(()))),
                    None => done.complete(Ok(())),
                }
            }
            GpuMessage::Expect(flow) => _ = self.backlog.register(&flow),
            GpuMessage::Room(flow) => {
                while let Some((run, task, fences)) = self.backlog.next(&flow) {
                    self.launch_from(&run, task, fences);
                }
            }
            GpuMessage::CheckStall(mailbox) => self.check_stall(mailbox),
            GpuMessage::Abandon if self.streams.any_busy() => self.gpu.abandon(shut_down()),
            GpuMessage::Abandon => {}
            GpuMessage::Trim => {
                self.replays.trim();
                self.gpu.trim();
            }
        }
    }
}

impl GpuActor {
    pub fn new(device: Device, gpu: Box<dyn Accelerator>, clock: Clock, stall_timeout: Duration) -> GpuActor {
        GpuActor {
            device,
            gpu,
            streams: Streams::default(),
            replays: Replays::default(),
            waiting: HashMap::new(),
            backlog: Backlog::default(),
            clock,
            stall_timeout,
            is_check_due: false,
        }
    }

    /// Counts one release of a task. Gives all its fences if it can now be queued.
    fn release(&mut self, run: &Arc<Run>, task: u32, fences: impl IntoIterator<Item = Fence>) -> Option<Fences> {
        let mut releases = self.waiting.remove(&(run.id(), task)).unwrap_or_default();
        releases.count += 1;
        releases.fences.extend(fences);
        if releases.count < run.task(task).waits {
            self.waiting.insert((run.id(), task), releases);
            return None;
        }
        if run.task(task).awaits_host {
            let device = self.device;
            after_fences(run.clone(), &releases.fences, move |run| {
                run.actors().gpu(device).send(GpuMessage::Start { run: run.clone(), task, fences: Fences::new() })
            });
            return None;
        }
        Some(releases.fences)
    }

    fn launch_from(&mut self, run: &Arc<Run>, first: u32, fences: Fences) {
        self.launch_all(run, VecDeque::from([(first, fences)]));
    }

    /// Queues these tasks, and then those on this device that they release.
    fn launch_all(&mut self, run: &Arc<Run>, mut ready: VecDeque<(u32, Fences)>) {
        let (device, flow) = (self.device, run.flow());
        while let Some((id, fences)) = ready.pop_front() {
            if let Some(upload) = self.awaited_upload(run, id) {
                let run = run.clone();
                upload.then(move |_| {
                    run.actors().gpu(device).send(GpuMessage::Start { run: run.clone(), task: id, fences })
                });
                continue;
            }
            let Some(queued) = self.backlog.admit(flow, run.id()) else {
                self.backlog.hold(flow, (run.id(), id), (run.clone(), id, fences));
                continue;
            };
            let stream = self.streams.for_task(run.task(id).stream, &queued, flow);
            for fence in fences.iter().filter(|_| !neglects(run, Sabotage::Fence)) {
                self.gpu.wait(stream, fence);
            }
            // SAFETY: the task has had all its releases, and is launched only this once.
            self.advance(unsafe { Launch::new(run, id, stream, queued) }, &mut ready);
        }
        self.watch_for_stalls(run.actors().gpu(device));
    }

    /// If the task would copy state here that is already on its way, what to wait for instead.
    fn awaited_upload(&self, run: &Run, task: u32) -> Option<Fence> {
        let steps = run.task(task).steps.clone().map(|step| run.step(step));
        let mut copies = steps.take_while(|step| matches!(step.action, StepAction::Copy(to) if !to.is_cpu()));
        let under_way = copies.find_map(|step| run.entry_of(run.program().slots_of(step).0[0])?.upload_to(self.device));
        under_way.filter(|_| !run.control().is_stopped())
    }

    /// Puts a fence on a stream, behind which these workspace versions have their copies here.
    fn fence(&mut self, stream: Stream, copies: Vec<(Arc<Entry>, Value)>) -> Fence {
        let fence = self.gpu.fence(stream);
        self.streams.note_tail(stream, fence.clone());
        copies.into_iter().for_each(|(entry, copy)| entry.keep_copy(self.device, copy, &fence));
        fence
    }

    /// Queues a task up to its next pause or its end, and adds the tasks that are then ready.
    fn advance(&mut self, mut launch: Launch, ready: &mut VecDeque<(u32, Fences)>) {
        let (device, stream, run) = (self.device, launch.stream, launch.run.clone());
        let pause = launch.advance(&mut GpuStream::new(self.gpu.as_mut(), device, stream), &mut self.replays);
        let fence = self.fence(stream, std::mem::take(&mut launch.uploads));
        if let Some(pause) = pause {
            return fence.then(move |outcome| {
                if let Err(failure) = outcome {
                    run.control().fail(Failure::clone(failure));
                }
                let resume = GpuMessage::Resume(Box::new(launch), pause.clone());
                pause.then(move |_| run.actors().gpu(device).send(resume));
            });
        }
        run.actors().announce(&run, launch.task, Some(&fence));
        for &child in run.program().local_children(run.task(launch.task)) {
            ready.extend(self.release(&run, child, [fence.clone()]).map(|fences| (child, fences)));
        }
        let queued = launch.queued;
        fence.then(move |outcome| {
            if let Err(failure) = outcome {
                run.control().fail(Failure::clone(failure));
            }
            if queued.end_task() {
                run.actors().gpu(device).send(GpuMessage::Room(run.flow().clone()));
            }
            run.end_task();
        });
    }

    fn upload(&mut self, mut upload: Box<Upload>, mailbox: Mailbox<GpuMessage>) {
        let (device, stream) = (self.device, self.streams.for_weights());
        let mut round = upload.advance(&mut GpuStream::new(self.gpu.as_mut(), device, stream));
        let fence = self.fence(stream, round.copies);
        if round.outcome.as_ref().is_err_and(|failure| failure.kind == ErrorKind::OutOfMemory) && !upload.has_made_room
        {
            self.replays.clear();
            (upload.has_made_room, round.pause) = (true, self.gpu.make_room());
            round.outcome = if round.pause.is_some() { Ok(()) } else { round.outcome };
        }
        self.watch_for_stalls(&mailbox);
        fence.then(move |copied| {
            let outcome = copied.clone().and(round.outcome.map_err(Arc::new));
            if outcome.is_err() || upload.weights.is_empty() {
                return upload.done.complete(outcome);
            }
            let go_on = move || mailbox.send(GpuMessage::Upload(upload, mailbox.clone()));
            match round.pause {
                Some(pause) => pause.then(|_| go_on()),
                None => go_on(),
            }
        });
    }

    fn watch_for_stalls(&mut self, mailbox: &Mailbox<GpuMessage>) {
        if !std::mem::replace(&mut self.is_check_due, true) {
            self.check_stall_after(self.stall_timeout, mailbox.clone());
        }
    }

    fn check_stall_after(&self, delay: Duration, mailbox: Mailbox<GpuMessage>) {
        self.clock.after(delay, move || mailbox.send(GpuMessage::CheckStall(mailbox.clone())));
    }

    fn check_stall(&mut self, mailbox: Mailbox<GpuMessage>) {
        self.is_check_due = false;
        let overrun = match self.gpu.most_overdue() {
            Some((origin, overrun)) if overrun >= self.stall_timeout => {
                let message = format!("stalled for {:?}, so the device was given up", self.stall_timeout);
                return self.gpu.abandon(origin.locate(Failure::new(ErrorKind::DeviceLost, message)));
            }
            Some((_, overrun)) => overrun,
            None => Duration::ZERO,
        };
        if self.streams.any_busy() {
            self.is_check_due = true;
            self.check_stall_after(self.stall_timeout - overrun, mailbox);
        }
    }
}
