//! Loads each replica, and makes the handle.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ringmail_devices::{Device, ErrorKind, Failure};
use ringmail_graph::Plan;

use super::balance::{Balance, Probe};
use super::{Replica, Replicas};
use crate::admission::forecast::Forecast;
use crate::admission::permits::NetAdmission;
use crate::control::stats::Counters;
use crate::engine::runtime::Runtime;
use crate::net::LoadedNet;
use crate::net::request::LoadOptions;
use crate::remote::unreachable_at_load;
use crate::state::workspace::{Draft, Workspace};

impl LoadedNet {
    /// Loads a plan on each of these devices, as [`with_draft`](Self::with_draft) does if there is a draft.
    ///
    /// The plans write no state, and have the same inputs and outputs. The handle shows the one at `shown`.
    pub async fn with_replicas(
        runtime: &Runtime,
        (plans, shown): (Vec<(Device, Arc<Plan>)>, usize),
        workspace: Arc<Workspace>,
        draft: Option<(Draft, Arc<Workspace>)>,
        options: LoadOptions,
    ) -> Result<Arc<LoadedNet>, Failure> {
        let (services, count) = (runtime.services(), plans.len());
        let weights = draft.as_ref().map_or(&workspace, |(_, preview)| preview);
        let each = options.max_runs_per_replica.map(|each| each.max(1));
        let together = each.map(|each| each.saturating_mul(count));
        let limit = options.max_runs.into_iter().chain(together).min();
        let admission = NetAdmission::new(runtime.admission().clone(), None, limit, options.max_queued);
        let mut members = Vec::with_capacity(count);
        for (replica, (device, plan)) in plans.into_iter().enumerate() {
            let options = LoadOptions { replica: Some(replica), ..options.clone() };
            let net = LoadedNet::prepare(runtime, plan, workspace.clone(), weights, options).await?;
            // A tighter limit for the whole net must hold for sessions too.
            let own = each.filter(|_| limit == together);
            members.push(Replica { device, net, admission: own.map(|each| admission.with_own_limit(each)) });
        }
        services.driver().drive(deploy(&members, weights)).await?;

        let has_draft = draft.is_some();
        if let Some((draft, preview)) = draft {
            for Replica { net, .. } in &members {
                let bindings = net.context.bindings();
                bindings.start_from(services.driver().drive(bindings.binding_for(&preview)).await?);
            }
            drop(preview);
            workspace.adopt(draft).await?;
        }
        for Replica { net, .. } in &members {
            // A load that has changed a shared workspace must stand.
            net.join_workspace().await.or_else(|failure| if has_draft { Ok(()) } else { Err(failure) })?;
        }

        let probe = |replica: &Replica| -> Probe {
            let net = Arc::downgrade(&replica.net);
            Box::new(move || net.upgrade()?.why_down())
        };
        let most_each = each.unwrap_or(usize::MAX);
        let balance = Balance::new(services.clone(), members.iter().map(probe).collect(), most_each);
        Ok(Arc::new(LoadedNet {
            remote: None,
            admission,
            forecast: Forecast::new(members.iter().any(|replica| replica.net.forecast.has_window())),
            audit: members[shown].net.audit.clone(),
            is_init: false,
            is_leaf: members.iter().all(|member| member.net.is_leaf),
            counters: Counters::default(),
            runs: AtomicU64::new(0),
            context: members[shown].net.context.clone(),
            replicas: Some(Box::new(Replicas { members, balance })),
        }))
    }
}

/// Gives other hosts their parts. One that is down may join later, but one that refuses the net is an error.
async fn deploy(members: &[Replica], weights: &Workspace) -> Result<(), Failure> {
    let mut is_one_up = members.iter().any(|it| it.net.remote.is_none() && it.net.why_down().is_none());
    let (mut losses, mut sending) = (Vec::new(), Vec::new());
    let mut is_up = |outcome: Result<(), Failure>| match outcome {
        Err(failure) if failure.kind == ErrorKind::DeviceLost => {
            losses.push(failure);
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    };
    for parts in members.iter().filter_map(|replica| replica.net.remote.as_deref()) {
        if is_up(parts.connect(!is_one_up && sending.is_empty()).await)? {
            sending.push(parts.send(weights));
        }
    }
    for sent in sending {
        is_one_up |= is_up(sent.await)?;
    }
    if !is_one_up {
        let lost = || Failure::new(ErrorKind::DeviceLost, members[0].net.why_down().unwrap_or_default());
        return Err(losses.into_iter().next().map_or_else(lost, unreachable_at_load));
    }
    losses.iter().for_each(|loss| tracing::warn!("going on without a replica: {}", loss.message.escape_debug()));
    Ok(())
}
