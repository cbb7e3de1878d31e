//! One part of a net on one worker: it is sent once for each session, and each weight once for its content.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use ringmail_actors::remote::{Entry, Named, Services};
use ringmail_actors::shut_down;
use ringmail_devices::{ErrorKind, Failure, Value};
use ringmail_graph::Plan;
use ringmail_trace::PartOutline;
use tokio::sync::oneshot;

use super::kept_tensor::{bring_near, version_at};
use crate::dialer::{Dialer, about};
use crate::session::Session;
use crate::wire::message::{Answer, ToWorker, Weight};
use crate::wire::part::{Options, WirePart};
use crate::wire::refusal::Refusal;
use crate::wire::values::{Codecs, Packed};

/// The part as the worker has it. Dropping it unloads it.
pub(super) struct Placed {
    pub session: Arc<Session>,
    id: u64,
    pub outline: OnceLock<Arc<PartOutline>>,
}

/// The part with one set of weights. Dropping it lets the worker free them.
pub(super) struct Bound {
    pub placed: Arc<Placed>,
    pub id: u64,
    weights: Vec<Weak<Entry>>,
}

impl Drop for Placed {
    fn drop(&mut self) {
        self.session.link.tell(&ToWorker::Unload { part: self.id });
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        self.placed.session.link.tell(&ToWorker::Unbind { binding: self.id });
    }
}

pub(super) struct Deployment {
    pub dialer: Arc<Dialer>,
    services: Arc<Services>,
    plan: Arc<Plan>,
    /// The place of its part among the plan's.
    part: usize,
    options: Options,
    bound: Mutex<Option<Arc<Bound>>>,
    /// Held while the worker is being prepared.
    placed: tokio::sync::Mutex<Option<Arc<Placed>>>,
}

/// A workspace version on the client. It blocks while it is copied from a GPU.
pub(super) fn pack_entry(codecs: &Codecs, (name, entry): &Named) -> Result<Packed, Failure> {
    let value: Value = entry.on_host(name)?;
    let unfit = |why: Refusal| {
        Failure::new(
            why.kind_or(ErrorKind::BadInput),
            format!("cannot send the workspace's `{name}` to a worker: {why}"),
        )
    };
    codecs.pack(&value).map_err(unfit)
}

impl Deployment {
    pub fn new(
        services: Arc<Services>,
        plan: Arc<Plan>,
        part: usize,
        dialer: Arc<Dialer>,
        options: Options,
    ) -> Arc<Deployment> {
        let (bound, placed) = Default::default();
        Arc::new(Deployment { dialer, services, plan, part, options, bound, placed })
    }

    /// The binding, if the worker is up and has exactly these weights.
    pub fn ready(&self, weights: &[Named]) -> Option<Arc<Bound>> {
        self.bound.lock().clone().filter(|bound| {
            !bound.placed.session.link.is_closed()
                && bound.weights.iter().zip(weights).all(|(own, (_, wanted))| own.as_ptr() == Arc::as_ptr(wanted))
        })
    }

    /// Starts to give the worker whatever it lacks. That goes on if the future is dropped, so that runs with short
    /// deadlines do not keep starting it afresh.
    pub fn prepare(self: &Arc<Self>, weights: &[Named]) -> impl Future<Output = Result<Arc<Bound>, Failure>> + use<> {
        let (deployment, weights, (done, outcome)) = (self.clone(), weights.to_vec(), oneshot::channel());
        self.services.spawn(async move {
            let bound = deployment.bind(weights).await;
            // The deployment may be the last to hold the workspace, which whoever is told may expect to be free.
            drop(deployment);
            let _ = done.send(bound);
        });
        async { outcome.await.unwrap_or_else(|_| Err(shut_down())) }
    }

    async fn place(&self, session: Arc<Session>) -> Result<Arc<Placed>, Failure> {
        let (plan, part, options) = (self.plan.clone(), self.part, self.options.clone());
        let send = move |_: &dyn ringmail_ops::Host| {
            let part = WirePart::new(&plan.workers[part], &plan.program.net, options);
            let part = Box::new(part.map_err(|why| Failure::new(ErrorKind::BadNet, why))?);
            let id = session.new_request();
            let reply = session.ask(id, &ToWorker::Load { request: id, part });
            Ok::<_, Failure>((Arc::new(Placed { session, id, outline: OnceLock::new() }), reply))
        };
        let (placed, reply) = self.services.on_worker(send).await??;
        reply.await.map(|_| placed)
    }

    async fn bind(&self, weights: Vec<Named>) -> Result<Arc<Bound>, Failure> {
        // Those who wait share one call to a worker that is down, rather than make one each in turn.
        let session = self.dialer.session().await?;
        let mut turn = self.placed.lock().await;
        if let Some(bound) = self.ready(&weights) {
            return Ok(bound);
        }
        let placed = match turn.clone().filter(|placed| Arc::ptr_eq(&placed.session, &session)) {
            Some(placed) => placed,
            None => turn.insert(self.place(session.clone()).await?).clone(),
        };
        for named in &weights {
            bring_near(named, &session).await?;
        }
        let weights = Arc::<[Named]>::from(weights);
        let (local, named, holder) = (self.dialer.local.clone(), weights.clone(), session.clone());
        let keys =
            self.services.on_worker(move |_| named.iter().map(|named| key_of(&local.codecs, named, &holder)).collect());
        let keys: Result<Vec<Weight>, Failure> = keys.await?;

        let (id, part) = (session.new_request(), placed.id);
        let bound =
            Arc::new(Bound { placed, id, weights: weights.iter().map(|(_, entry)| Arc::downgrade(entry)).collect() });
        if let (Answer::Missing(missing), _) =
            session.ask(id, &ToWorker::Bind { request: id, part, weights: keys? }).await?
        {
            let (reply, local) = (session.reply(id), self.dialer.local.clone());
            let send = move |index: u32| {
                let odd =
                    |why: &str| about(session.host, ErrorKind::Op, format_args!("cannot be sent a weight: {why}"));
                let named = weights.get(index as usize).ok_or_else(|| odd("it asked for one that the net lacks"))?;
                let Packed { form, tensor } = pack_entry(&local.codecs, named)?;
                session.link.send(&ToWorker::Weight { binding: id, index, form }, tensor, None).map_err(|why| odd(&why))
            };
            self.services.on_worker(move |_| missing.into_iter().try_for_each(send)).await??;
            reply.await.map(drop)?;
        }
        let outdated = self.bound.lock().replace(bound.clone());
        drop(outdated);
        Ok(bound)
    }
}

fn key_of(codecs: &Codecs, named: &Named, session: &Session) -> Result<Weight, Failure> {
    let entry = &named.1;
    Ok(match (version_at(entry, session), entry.digest.get()) {
        (Some(version), _) => Weight::Version(version),
        (None, Some(digest)) => Weight::Content(*digest),
        (None, None) => {
            let digest = pack_entry(codecs, named)?.digest();
            Weight::Content(*entry.digest.get_or_init(|| digest))
        }
    })
}
