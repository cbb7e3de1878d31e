//! Runs the members of a batch together, and apart where one of them would spoil it for the others.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use ringmail_actors::{
    Due, Parent, Queueing, Reservation, RunRequest, RunTiming, SessionRequest, TracedBatch, TracedMember, first_of,
};
use ringmail_devices::{Failure, Paged, TensorInternals};
use ringmail_ops::builtin::planned::Unpadded;
use tokio::sync::Notify;

use super::{Batcher, Key, Member};
use crate::{DType, ErrorKind, Tensor, Value};

/// A run that takes this many times what is expected of it is taken to be held up by one of its members.
const OVERRUN: u32 = 3;
/// Shorter delays are the system's doing.
const LEAST_PATIENCE: Duration = Duration::from_millis(2);
/// For a net that has not been timed yet.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);

/// Copying so many bytes takes about as long as waking a worker.
const SMALL_COPY: usize = 128 << 10;

/// At most how many bytes joining or splitting these copies. Padding may make each as large as the largest.
fn size_of_copy<'a>(tensors: impl Iterator<Item = &'a Tensor> + Clone) -> usize {
    let tensors = tensors.filter(|tensor| Paged::anywhere(tensor).is_none());
    let size = |tensor: &Tensor| match tensor.dtype() {
        DType::String => usize::MAX,
        _ if !tensor.device().is_cpu() => usize::MAX,
        _ => tensor.byte_len(),
    };
    let rows = tensors.clone().map(|tensor| tensor.shape().first().copied().unwrap_or(1));
    let row_sizes = tensors.zip(rows.clone()).map(|(tensor, rows)| size(tensor) / rows.max(1));
    rows.fold(0, usize::saturating_add).saturating_mul(row_sizes.max().unwrap_or(0))
}

/// Members of one batch that are to share a run.
pub(super) struct Group {
    pub batcher: Arc<Batcher>,
    pub key: Key,
    pub members: Vec<Member>,
    /// When the batch stopped waiting for more.
    pub closed: Duration,
    pub member_left: Arc<Notify>,
    /// Whether they are padded to a bucket. They get another try without, as the net may have no room for that many positions.
    pub in_bucket: bool,
}

enum Outcome {
    /// Each member's.
    Answers(Vec<Vec<Value>>),
    NeedsRunEach,
}

impl Group {
    /// If the run fails in an op, each half is tried by itself, down to the member at fault.
    pub async fn answer(mut self, reservation: Result<Box<Reservation>, Failure>) {
        self.members.retain(|member| !member.reply.is_unwanted());
        let is_admitted = reservation.is_ok();
        let outcome = first_of(async { self.run(reservation?).await }, self.deserted()).await;
        let may_be_one_member = |failure: &Failure| match failure.kind {
            // Once it is admitted, that is for want of a page.
            ErrorKind::Overloaded => is_admitted && self.key.case.binding.is_some(),
            kind => matches!(kind, ErrorKind::Op | ErrorKind::BadInput | ErrorKind::OutOfMemory),
        };
        let mut members = std::mem::take(&mut self.members);
        match outcome {
            None => {}
            Some(Ok(Outcome::Answers(answers))) => {
                members.into_iter().zip(answers).for_each(|(member, answer)| member.reply.send(Ok(answer)));
            }
            Some(Ok(Outcome::NeedsRunEach)) => members.into_iter().for_each(|member| self.try_again(vec![member])),
            Some(Err(failure)) if members.len() > 1 && may_be_one_member(&failure) => {
                let later_half = members.split_off(members.len() / 2);
                [members, later_half].into_iter().for_each(|half| self.try_again(half));
            }
            Some(Err(failure)) if self.in_bucket && failure.kind == ErrorKind::Op => self.try_again(members),
            Some(Err(failure)) => members.into_iter().for_each(|member| member.reply.send(Err(failure.clone()))),
        }
    }

    fn try_again(&self, members: Vec<Member>) {
        let group = Group {
            batcher: self.batcher.clone(),
            key: self.key.clone(),
            members,
            closed: self.closed,
            member_left: self.member_left.clone(),
            in_bucket: false,
        };
        self.batcher.spawn(group.answer_later());
    }

    /// It is boxed because it is recursive.
    fn answer_later(self) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            // These have been admitted once, and must not be refused for another's fault.
            let binding = self.members.first().and_then(|member| member.binding.clone());
            let admitted = self.batcher.reserve(&self.key, binding.as_deref(), Queueing::Always);
            if let Some(reservation) = first_of(admitted, self.deserted()).await {
                self.answer(reservation).await;
            }
        })
    }

    async fn deserted(&self) {
        loop {
            let member_left = self.member_left.notified();
            if self.members.iter().all(|member| member.reply.is_unwanted()) {
                return;
            }
            member_left.await;
        }
    }

    async fn run(&self, reservation: Box<Reservation>) -> Result<Outcome, Failure> {
        let Group { batcher, key, members, .. } = self;
        let (net, priority, is_alone) = (&batcher.net, key.priority, members.len() == 1);
        let binding = members.first().and_then(|member| member.binding.as_ref());
        // State that grows is of a new kind at each step, so a proof for one session would serve only once.
        let needs_proof = !is_alone || binding.is_none() || batcher.layout.trims() || self.in_bucket;
        let may_share = async || if needs_proof { batcher.may_share(key, binding).await } else { Ok(false) };
        let is_proved = may_share().await?;
        if !is_proved && !is_alone {
            return Ok(Outcome::NeedsRunEach);
        }
        let mut requests = Vec::from_iter(members.iter().map(|member| member.inputs.clone()));
        let bucket = batcher.layout.bucket(&requests).filter(|_| self.in_bucket && is_proved);
        bucket.map_or(Ok(()), |bucket| bucket.fill_bucket(&mut requests))?;
        let (requests, in_bucket, of_sessions) = (Arc::new(requests), bucket.is_some(), binding.is_some());
        let is_unpadded = batcher.layout.is_unpadded();
        let size = if is_alone || is_unpadded { 0 } else { size_of_copy(requests.iter().flatten()) };
        let (own, parts) = (batcher.clone(), requests.clone());
        let inputs = self.copy(size, move || own.layout.join(&parts, in_bucket)).await?;
        let timing = match is_unpadded {
            true => net.timing(&Vec::from_iter(requests.iter().flatten().cloned().map(Value::from)), self.due()),
            false => net.timing(&inputs, self.due()),
        };
        let traced = |member: &Member| TracedMember::new(member.size.rows, member.asked, member.parent.as_deref());
        let request = RunRequest {
            inputs,
            priority,
            reservation: Some(reservation),
            parent: Parent::of_batch(members.iter().filter_map(|member| member.parent.as_deref())),
            batch: Some(Box::new(TracedBatch { closed: self.closed, members: members.iter().map(traced).collect() })),
            timing: Some(timing.clone()),
            session: binding.map(|it| {
                Box::new(SessionRequest {
                    binding: Some(it.clone()),
                    gpu_pages: batcher.layout.gpu_pages(),
                    ..Default::default()
                })
            }),
            ..RunRequest::default()
        };
        let Some(outputs) = first_of(net.run(request), self.held_up(&timing)).await.transpose()? else {
            return Ok(Outcome::NeedsRunEach);
        };
        if !is_unpadded {
            // The run may have had other weights than were checked.
            let is_apart = may_share().await?;
            let misfit = batcher.layout.misfit(&outputs, &requests);
            misfit.iter().filter(|_| is_apart).for_each(|why| batcher.proof.disprove(why));
            if misfit.is_some() || !is_apart {
                return if is_alone && !in_bucket { self.page(vec![outputs]).await } else { Ok(Outcome::NeedsRunEach) };
            }
        }
        let (own, ended) = (batcher.clone(), batcher.engine.now());
        let joined = outputs.iter().map(Unpadded::joined_bytes).sum();
        let size = size_of_copy(outputs.iter().filter_map(Value::as_tensor)).saturating_add(joined);
        let split = move || match is_unpadded {
            true => own.layout.split_unpadded(&outputs, &requests),
            false => own.layout.split(&outputs, &requests, in_bucket, of_sessions),
        };
        let answers = self.copy(size, split).await?;
        timing.note_handing_out(batcher.engine.now() - ended);
        self.page(answers).await
    }

    /// Puts in pages what belongs there, of the answers to sessions.
    async fn page(&self, answers: Vec<Vec<Value>>) -> Result<Outcome, Failure> {
        let batcher = self.batcher.clone();
        let size = size_of_copy(answers.iter().flat_map(|answer| batcher.layout.paged(answer)));
        if size == 0 || self.key.case.binding.is_none() {
            return Ok(Outcome::Answers(answers));
        }
        let page = move || answers.into_iter().map(|answer| batcher.layout.page(answer)).collect();
        self.copy(size, page).await.map(Outcome::Answers)
    }

    /// Does a small copy here, as the workers may be in long ops, and a large one on a worker.
    async fn copy<T: Send + 'static>(
        &self,
        size: usize,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        if size <= SMALL_COPY { work() } else { self.batcher.net.compute(self.key.priority, work).await? }
    }

    /// What the run is shed by, if all the members have deadlines. None loses more than the batch's delay by it.
    fn due(&self) -> Option<Due> {
        let dues: Vec<Due> = self.members.iter().map(|member| member.due).collect::<Option<_>>()?;
        let (earliest, latest) = (*dues.iter().min()?, *dues.iter().max()?);
        Some(earliest.max(Due { at: latest.at.saturating_sub(self.batcher.max_delay), ..latest }))
    }

    /// Ends once the run has gone on for so long that the members should try their luck alone.
    async fn held_up(&self, timing: &RunTiming) {
        let engine = &self.batcher.engine;
        loop {
            let (member_left, now) = (self.member_left.notified(), engine.now());
            let began = timing.began().unwrap_or(now);
            let Some(patience) = self.patience(timing, began) else {
                member_left.await;
                continue;
            };
            match patience.saturating_sub(now - began.min(now)) {
                Duration::ZERO => return,
                rest => _ = first_of(member_left, engine.sleep(rest)).await,
            }
        }
    }

    /// A slow run is left alone until a member has left, or half the time to a deadline has passed.
    fn patience(&self, timing: &RunTiming, began: Duration) -> Option<Duration> {
        let waiting = || self.members.iter().filter(|member| !member.reply.is_unwanted());
        let half_times = || waiting().filter_map(|member| member.due).map(|due| due.at.saturating_sub(began) / 2);
        let half_time = half_times().min();
        let too_long = timing.longest_expected().map(|expected| expected.saturating_mul(OVERRUN));
        let patience = match self.members.len() {
            1 => return None,
            all if waiting().count() == all => half_time?.max(too_long.or(half_times().max())?),
            _ => too_long.unwrap_or(FIRST_PATIENCE.min(half_time.unwrap_or(Duration::MAX))),
        };
        Some(patience.max(LEAST_PATIENCE))
    }
}
